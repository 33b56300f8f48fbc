"""The command line: a Hydra application that runs `task`, in this process or on ranks."""

import json
import os
import signal
import sys
import traceback
from argparse import ArgumentParser
from contextlib import suppress
from datetime import datetime, timedelta
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override, setup_globals
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.disk import atomic_file, disk_errors, locked_folder
from hyper_parallel.data.errors import ConfigError, UserError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import enable_logging, global_rank, printable
from hyper_parallel.data.storage.paths import check_no_credentials, redact
from hyper_parallel.distributed_data.slurm import step_task
from hyper_parallel.trainer.config import composition, secrets
from hyper_parallel.trainer.config.composition import explain
from hyper_parallel.trainer.config.target import Target
from hyper_parallel.trainer.launch.ranks import connect, launched_ranks, share_text
from hyper_parallel.trainer.run_folder import (
    RECORD,
    RunRecord,
    accept_job,
    check_is_ours,
    folder_for,
    model_digest,
    use_run_folder,
    when_accepted,
)

JobSummary = dict[str, Any]

_STOPPED = {128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)}
TRACEBACK_VARIABLE = "HYPER_PARALLEL_TRACEBACK"
CONFIG_ERRORS = (UserError, HydraException, OmegaConfBaseException, yaml.YAMLError)


def main(config_path: str = "pkg://hyper_parallel.conf") -> None:
    """Run the command in `sys.argv`. A failed job, or a mistake, ends the process with its exit code."""
    # Read when torch is imported. Threads that spin make CPU training 20 times slower once the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    exit_codes = []

    @hydra.main(config_path=config_path, config_name="config", version_base="1.3")
    def job(cfg: DictConfig) -> JobSummary:
        summary = _run_reporting(cfg, is_merged=False)
        exit_codes.append(summary.get("exit_code", 0))
        # A sweep goes on after a failed job, but not after a signal.
        if exit_codes[-1] in _STOPPED:
            sys.exit(exit_codes[-1])
        return summary

    composition.register()
    # Hydra is made to raise what it would print with a traceback, so the user's wish for one moves to our variable.
    environment = {"HYDRA_FULL_ERROR": "1"}
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        environment[TRACEBACK_VARIABLE] = "1"
    with env_override(environment):
        try:
            arguments, variables = secrets.move_to_environment(_overrides_first(_without_local_rank(sys.argv[1:])))
            composition.check_no_group_is_added(arguments)
            # Hydra would write `.hydra` before any check, and with the secrets. The job writes it once it is accepted.
            sys.argv[1:] = ["hydra.output_subdir=null", *arguments]
            # The default folder is named by this time, so Hydra makes the same one on each rank and after a restart.
            started = share_text("started", _first_start(arguments))
            with env_override({"HYPER_PARALLEL_STARTED": started, **variables}):
                job()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            # Jobs report their own errors. What is left comes from flags, config files and making the output folder.
            report_error(error, (*CONFIG_ERRORS, OSError, ValueError))
            sys.exit(1)
    if any(exit_codes):
        sys.exit(max(exit_codes))


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Take out the flag that DeepSpeed's launcher and `torch.distributed.launch` add for each rank."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--local_rank", "--local-rank", type=int, default=-1)
    parsed, others = parser.parse_known_args(arguments)
    if parsed.local_rank >= 0:
        os.environ.setdefault("LOCAL_RANK", str(parsed.local_rank))
    return others


def _overrides_first(arguments: list[str]) -> list[str]:
    """Move the flags behind the overrides, since Hydra refuses one between two, and explain an unknown flag."""
    parsed, others = get_args_parser().parse_known_args(arguments)
    for flag in (each.partition("=")[0] for each in others if each.startswith("-")):
        key = flag.lstrip("-").replace("-", "_")
        raise ConfigError(f"{flag} is not a flag. Write a setting with no dashes, as {key}=VALUE; --help lists them.")
    return sorted(arguments, key=lambda argument: argument not in (*parsed.overrides, *others))


def _first_start(arguments: list[str]) -> str:
    """The time that names the default folder: now, or after a Slurm requeue, when the job first ran this command."""
    now, job = f"{datetime.now():%Y-%m-%d/%H-%M-%S-%f}", os.environ.get("SLURM_JOB_ID")
    has_folder = any(each.startswith(("hydra.run.dir=", "hydra.sweep.dir=")) for each in arguments)
    if job is None or has_folder or (launched_ranks() is not None and global_rank() != 0):
        return now
    path = Path("outputs", ".slurm", f"{job}-{fingerprint(os.environ.get('SLURM_CLUSTER_NAME'), arguments)}.json")
    starts: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        starts = json.loads(path.read_bytes())
    # A script may run one command several times. Each goes on in the folder that it had before the requeue.
    earlier = max(starts.values(), key=len, default=[])
    own = starts.setdefault(os.environ.get("SLURM_RESTART_COUNT", "0"), [])
    own.append(earlier[len(own)] if len(own) < len(earlier) else now)
    with suppress(OSError):  # the default folder cannot be made either, and Hydra says so if it is wanted
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as partial:
            partial.write_text(json.dumps(starts))
    return own[-1]


class CredentialGuard(Callback):
    """Refuses a store's credential before Hydra prints the overrides, and keeps secrets out of `multirun.yaml`."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            check_no_credentials(OmegaConf.to_container(config))  # type: ignore[arg-type]
        except ConfigError as error:
            # Hydra turns a callback's exception into a warning.
            sys.exit(describe_error(error))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.on_run_start(config)
        # These values are only saved, as each job composes its own config.
        for key, value in secrets.values_in(OmegaConf.to_container(config)):
            if (key[0] != "hydra" or key[1] == "job") and secrets.is_literal_secret(key, value):
                reduce(getitem, key[:-1], config)[key[-1]] = MISSING


def run_job(cfg: DictConfig, folder: str | Path) -> JobSummary:
    """Run the task in this process. Rank 0 writes the config before it and its summary afterwards.

    A job that resumes a run has that run's settings, except those that `cfg` overrides.
    """
    from hyper_parallel.trainer.run_settings import resumed_config

    cfg = resumed_config(cfg, Path(folder))
    secrets.remember(cfg)
    return _run_task(cfg, Path(folder))


def _run_task(cfg: DictConfig, folder: Path) -> JobSummary:
    task = _task(cfg)
    with use_run_folder(folder_for(task.to_dict()["_target_"], folder)) as folder:
        if global_rank() != 0:
            return {} if _is_single_process(task) else task.build(args=cfg) or {}
        check_is_ours(folder)
        with locked_folder(folder, "hydra.run.dir"), when_accepted(lambda: _begin_record(cfg, folder)):
            earlier = _read_summary(path := folder / "summary.json")
            if not (getattr(task.callable, "checks_first", False) and (folder / "config.yaml").exists()):
                accept_job()
            summary = task.build(args=cfg) or {}
            kept = earlier if _adds_nothing(summary, earlier) else summary
            texts = {key: secrets.scrub(text) for key, text in secrets.values_in(kept) if isinstance(text, str)}
            _write(path, json.dumps(secrets.replace_values(kept, texts), indent=2, default=str) + "\n")
        return summary


def _begin_record(cfg: DictConfig, folder: Path) -> None:
    _write(folder / "config.yaml", OmegaConf.to_yaml(secrets.without_secrets(secrets.resolve_public(cfg))))
    _write(folder / RECORD, json.dumps(RunRecord(composition.overridden_keys(cfg), model_digest(cfg))._asdict()))
    (folder / "summary.json").unlink(missing_ok=True)
    whole: Any = HydraConfig.instance().cfg
    if whole is not None and whole.hydra.output_subdir is None:
        for name, part in {"config": cfg, "hydra": whole}.items():
            hidden = secrets.without_secrets(OmegaConf.to_container(part, enum_to_str=True))
            _write(folder / ".hydra" / f"{name}.yaml", OmegaConf.to_yaml(hidden))
        _write(folder / ".hydra" / "overrides.yaml", OmegaConf.to_yaml(whole.hydra.overrides.task))


def _read_summary(path: Path) -> JobSummary:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _adds_nothing(summary: JobSummary, earlier: JobSummary) -> bool:
    """Whether a finished run was started again, as a job queue may do, and trained no further step."""
    has_finished = earlier.get("steps") and "step" in earlier and "exit_code" not in earlier
    return bool(has_finished) and (summary.get("steps"), summary.get("step")) == (0, earlier["step"])


def _run_reporting(cfg: DictConfig, is_merged: bool) -> JobSummary:
    """Run one Hydra job. A failure is printed, and returned as the summary's `exit_code`.

    is_merged: `cfg` has the settings of the run that it resumes already.
    """
    try:
        from hyper_parallel.trainer.build import check_config  # imports torch, which --help does not need
        from hyper_parallel.trainer.run_settings import resumed_config

        enable_logging()
        hydra_config: Any = HydraConfig.get()
        folder = share_text(f"folder/{hydra_config.job.get('num', 0)}", hydra_config.runtime.output_dir)
        if not is_merged:
            composition.set_overridden_keys(cfg, composition.keys_of(hydra_config.overrides.task))
            cfg = resumed_config(cfg, Path(folder))
        secrets.remember(cfg)
        check_config(cfg)
        nproc, ranks = cfg.launcher.nproc, launched_ranks()
        if ranks is None and nproc > 1 and not _is_single_process(_task(cfg)):
            return _run_on_ranks(cfg, nproc)
        if ranks is not None and nproc not in (1, ranks):
            starter = "srun" if step_task().total == ranks else "torchrun"
            raise ConfigError(f"launcher.nproc={nproc}, but {starter} has started {ranks} ranks. Leave it out.")
        summary = _run_task(cfg, Path(folder))
        if summary.get("exit_code") in _STOPPED:
            # Wait for rank 0's summary: once one rank has exited with an error code, the launcher ends the others.
            share_text("stopped", "")
        return summary
    except Exception as error:
        report_error(error)
        if launched_ranks() is not None:
            _leave(1)
        return {"exit_code": 1}


def _run_on_ranks(cfg: DictConfig, nproc: int) -> JobSummary:
    from hyper_parallel.trainer.launch.launcher import RanksFailed, launch

    try:
        return launch(nproc, _run_rank, cfg, HydraConfig.instance().cfg, preload=_slow_imports(cfg))
    except RanksFailed as error:
        if str(error):
            print(f"Error: {error}", file=sys.stderr)
        return {"exit_code": error.exit_code}


def _slow_imports(cfg: DictConfig) -> list[str]:
    modules, model = [__name__, "hyper_parallel.trainer.build"], cfg.model._target_
    if cfg.task._target_ == "hyper_parallel.tasks.train.run" and not model.endswith(".no_model"):
        # Any optimizer imports torch._dynamo.
        modules.append("transformers.modeling_utils" if model.startswith("hyper_parallel.") else "torch._dynamo")
    return modules


def _run_rank(cfg: DictConfig, hydra_config: DictConfig) -> JobSummary:
    setup_globals()
    composition.register()
    HydraConfig.instance().set_config(hydra_config)
    try:
        summary = _run_reporting(cfg, is_merged=True)
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT)
    if summary.get("exit_code") in _STOPPED:
        # After a signal the agent no longer collects results, and a rank that returned one would wait for it.
        _leave(summary["exit_code"])
    return summary


def _leave(exit_code: int) -> NoReturn:
    """Exit at once: the other ranks may be waiting in a collective, and so may this rank's threads."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)


def _task(cfg: DictConfig) -> Target[Any]:
    return Target.from_config(cfg.task, "task", shipped=tuple)


def _is_single_process(task: Target[Any]) -> bool:
    return getattr(task.callable, "is_single_process", False)


def _write(path: Path, text: str) -> None:
    with disk_errors(path, "hydra.run.dir"):
        path.parent.mkdir(exist_ok=True)
        with atomic_file(path) as partial:
            partial.write_text(text, encoding="utf-8")


def describe_error(error: BaseException, mistakes: tuple[type[BaseException], ...] = CONFIG_ERRORS) -> str:
    """The text to print: a short message for one of the user's `mistakes`, and a traceback for any other error."""
    if not isinstance(error, mistakes) or os.environ.get(TRACEBACK_VARIABLE):
        return printable(secrets.scrub("".join(traceback.format_exception(error)).rstrip()))
    text = str(explain(error) if isinstance(error, HydraException | OmegaConfBaseException) else error)
    return f"Error: {printable(redact(secrets.scrub(text.strip())))}"


def report_error(error: BaseException, mistakes: tuple[type[BaseException], ...] = CONFIG_ERRORS) -> None:
    """Print the error, unless another rank failed first. This one is then a duplicate or a broken connection."""
    stores = connect() if connect.cache_info().currsize else None
    # The store is gone if the process that held it has died.
    with suppress(RuntimeError):
        if stores is not None and stores.attempt.add("failures", 1) > 1:
            stores.attempt.wait(["reported"], timedelta(seconds=10))
            return
    print(describe_error(error, mistakes), file=sys.stderr, flush=True)
    with suppress(RuntimeError):
        if stores is not None:
            stores.attempt.set("reported", "")
