"""The folder that a task writes its results to, which files there are a job's own, and how a task is run."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from hydra.errors import HydraException

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.migrations.configs import is_of_earlier_order
from hyper_parallel.trainer.config.composition import keys_of

TRAIN_TASK = "hyper_parallel.tasks.train.run"
RECORD = ".run.json"
# What jobs replace or remove in their folder, beside a training run's `model`, `adapter` and `checkpoints`.
_JOB_FILES = ("config.yaml", "summary.json", "metrics.jsonl", "plan.html", "inspect.html", ".hydra", RECORD)
_EXPORTED = ".exported.json"

Task = TypeVar("Task", bound=Callable[..., Any])

_folder: ContextVar[Path] = ContextVar("run_folder")
_on_accept: ContextVar[Callable[[], None] | None] = ContextVar("on_accept", default=None)


def run_folder() -> Path:
    """The running job's folder: rank 0's Hydra output folder, the same on every rank."""
    try:
        return _folder.get()
    except LookupError:
        raise RuntimeError("No job is running. Call the task inside `with use_run_folder(path):`.") from None


@contextmanager
def use_run_folder(path: str | Path) -> Iterator[Path]:
    """Create the folder, and make `run_folder` return it inside the block."""
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    token = _folder.set(folder)
    try:
        yield folder
    finally:
        _folder.reset(token)


@contextmanager
def when_accepted(action: Callable[[], None]) -> Iterator[None]:
    """Inside the block, the first call of `accept_job` runs `action`."""
    token = _on_accept.set(action)
    try:
        yield
    finally:
        _on_accept.reset(token)


def accept_job() -> None:
    """Say that the task's checks have passed, so that its config may replace an earlier job's in the run folder."""
    if (action := _on_accept.get()) is not None:
        _on_accept.set(None)
        action()


def checks_first(task: Task) -> Task:
    """Mark a task that calls `accept_job` itself. Until it does, an earlier job's files in the folder are kept."""
    task.checks_first = True  # type: ignore[attr-defined]
    return task


def single_process(task: Task) -> Task:
    """Mark a task that runs once: `launcher.nproc` starts no ranks for it, and under torchrun only rank 0 runs it."""
    task.is_single_process = True  # type: ignore[attr-defined]
    return task


class RunRecord(NamedTuple):
    """What a resume needs to know beside the config.

    overridden: the keys that the run's commands have set.
    model: the `model_digest`, since the config has no name that came from the environment.
    """

    overridden: Sequence[str] = ()
    model: str | None = None


def model_digest(cfg: Any) -> str:
    return fingerprint(str(cfg.get("model", {}).get("name")))


def read_record(folder: Path) -> RunRecord:
    """The folder's record. An earlier release left only Hydra's list of the last command's overrides."""
    with suppress(OSError, ValueError, TypeError, LookupError):
        fields = json.loads((folder / RECORD).read_bytes())
        return RunRecord(fields["overridden"], fields["model"])
    with suppress(OSError, TypeError, yaml.YAMLError, HydraException):
        return RunRecord(keys_of(yaml.safe_load((folder / ".hydra" / "overrides.yaml").read_bytes())))
    return RunRecord()


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.yaml if it has the form of a job's, and else an empty dict."""
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        if all("_target_" in config[name] for name in ("task", "packing", "dataloader")):
            return dict(config)
    return {}


def _has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*/manifest.json"))


def folder_for(task: str, folder: Path) -> Path:
    """Where a task writes: `folder`, or if that holds a training run, a folder inside it with the task's name."""
    is_shipped = task.startswith("hyper_parallel.")
    is_training = read_config(folder).get("task", {}).get("_target_") == TRAIN_TASK
    if task != TRAIN_TASK and (is_training or (is_shipped and _has_checkpoints(folder))):
        return folder / task.removesuffix(".run").rpartition(".")[2]
    return folder


def check_is_ours(folder: Path) -> None:
    """Refuse a folder in which a job would replace a file that no job wrote."""
    found = [name for name in _JOB_FILES if (folder / name).exists()]
    # A config with nothing beside it may be a user's copy.
    has_config = read_config(folder) and (len(found) > 1 or (folder / ".lock").exists() or _has_checkpoints(folder))
    if not has_config and "config.yaml" in found:
        found = ["config.yaml"]
    elif has_config or _has_checkpoints(folder) or read_config(folder / ".hydra"):
        return
    if found:
        raise ConfigError(
            f"{folder / found[0]} was not written by a run, and this job would replace it. "
            "Choose another hydra.run.dir, or move it."
        )


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if not path.is_dir() and path.name != _EXPORTED)
    return {str(path.relative_to(folder)): path.lstat().st_size for path in files}


def mark_exported(model: Path) -> None:
    """List the files of a model's folder in it, which allows a later export to replace them."""
    (model / _EXPORTED).write_text(json.dumps(_sizes(model)), encoding="utf-8")


def check_model_is_ours(run: Path, inputs: Sequence[Any] = (), folder: str = "model") -> None:
    """Refuse to replace `run/folder` if it holds one of the run's `inputs`, or any file that no export wrote."""
    model, advice = run / folder, "Choose another hydra.run.dir, or move it."
    if not model.exists():
        return
    for name in inputs:
        if name and Path(str(name)).expanduser().resolve().is_relative_to(model.resolve()):
            raise ConfigError(f"The run reads {name}, and would replace {model} with what it trains. {advice}")
    try:
        exported = json.loads((model / _EXPORTED).read_bytes())
    except (OSError, ValueError):
        exported = _earlier_export(run) if folder == "model" else {}
    foreign = [model / name for name, size in _sizes(model).items() if exported.get(name) != size]
    if foreign or model.is_symlink() or not model.is_dir():
        raise ConfigError(
            f"{min(foreign, default=model)} was not written by a run, and this one would replace {model}. {advice}"
        )


def _earlier_export(run: Path) -> dict[str, int]:
    """The files in `run/model` that an earlier release exported. It did not list them."""
    config = read_config(run)
    is_pretrained = str(config.get("model", {}).get("_target_")).endswith(".build_pretrained_model")
    if not (is_pretrained and is_of_earlier_order(config) and _has_checkpoints(run)):
        return {}
    endings = (".json", ".safetensors", ".jinja", ".model", "merges.txt", "vocab.txt")
    return {name: size for name, size in _sizes(run / "model").items() if name.endswith(endings)}
