import json
import logging
import os
import signal
import sys

import pytest

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.logger import logger
from hyper_parallel.tasks.cli import main
from hyper_parallel.trainer.checkpoint import list_checkpoints
from hyper_parallel.trainer.run_folder import run_folder, single_process
from tests.runs import BIGRAM, ROOT, SMALL, command, is_gone, read_metrics, train, wait_until


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    for each in (logger, logging.getLogger()):
        for name in ("level", "propagate"):
            monkeypatch.setattr(each, name, getattr(each, name))
        monkeypatch.setattr(each, "handlers", [])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        code = 0
        try:
            main(str(ROOT / "conf"))
        except SystemExit as exit:
            code = exit.code
        output = "".join(capsys.readouterr())
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run


@single_process
def own_task(args, exit_code=0):
    return {"seed": args.seed, "folder": str(run_folder()), "process": os.getpid(), "exit_code": exit_code}


def faulty_task():
    return {}["a fault"]


def test_help_lists_examples_groups_and_options(cli):
    code, output = cli("--help")
    assert code == 0
    assert all(words in output for words in ("launcher.nproc=2", "model: none, pretrained, tiny", "max_steps: null"))


def test_a_task_of_ones_own_gets_the_config_and_the_folder_and_sets_the_exit_code(cli, tmp_path):
    task = "task._target_=tests.tasks.test_cli.own_task"
    assert cli(task, "+task.exit_code=3", "seed=5", "launcher.nproc=2")[0] == 3
    (path,) = tmp_path.glob("outputs/*/*/summary.json")
    expected = {"seed": 5, "folder": str(path.parent), "process": os.getpid(), "exit_code": 3}
    assert json.loads(path.read_text()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.max_step=1", "Did you mean max_steps?\n"),
        ("+train.max_step=1", "Did you mean max_steps?"),
        ("--data.path corpus", "no dashes, as data.path=VALUE"),
        ("data.path=a=b", """quote it twice: data.path='"a=b"'"""),
        ("seed=1,2", "To sweep over it, add --multirun"),
        ("data.path=nowhere", "data.path=nowhere matches nothing"),
        ("data=chat data.path=chats.jsonl", "Set tokenizer.name"),
        ("dataloader.micro_batch_size=5", "Sizes that fit: 20, 25, 30."),
        ("data=dummy train.max_steps=1 train.resume=outputs", "outputs/day/time?"),
        ("seed=${nowhere}", "nowhere"),
        ("hydra.run.dir=${nowhere}", "nowhere"),
        ("model._target_=no.such", "model._target_=no.such"),
        ("--config-dir nowhere", "nowhere"),
    ],
)
def test_a_mistake_ends_in_its_fix_and_no_traceback(cli, tmp_path, arguments, words):
    (tmp_path / "chats.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n')
    (tmp_path / "outputs/day/time/checkpoints").mkdir(parents=True)
    code, output = cli(*arguments.split())
    assert code == 1 and words in output and len(output.splitlines()) <= 2, output


def test_a_flag_may_stand_between_overrides(cli):
    code, output = cli("seed=1", "-m", "train.max_step=1,2")
    assert code == 1 and output.endswith("Did you mean max_steps?\n"), output


@pytest.mark.parametrize("flag", [["--local_rank=1"], ["--local-rank=1"], ["--local_rank", "1"]])
def test_the_flag_of_older_launchers_gives_the_local_rank(cli, monkeypatch, flag):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"})
    code, output = cli(*flag, "seed=7", "--cfg", "job")
    assert code == 0 and "seed: 7" in output and os.environ["LOCAL_RANK"] == "1"


def test_what_a_terminal_would_obey_in_a_message_is_written_out(cli):
    output = cli("data.path='a\x1b[2Jb\u202ec'")[1]
    assert r"a\x1b[2Jb\u202ec" in output and "\x1b" not in output


def test_a_fault_keeps_its_traceback_and_a_mistake_shows_one_on_request(cli, monkeypatch):
    code, output = cli("task._target_=tests.tasks.test_cli.faulty_task")
    assert code == 1 and "Traceback" in output and "a fault" in output
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    output = cli("launcher.nproc=0")[1]
    assert "Traceback" in output and "launcher.nproc=0" in output
    assert "Traceback" in cli("train.max_step=1")[1]


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_credential_is_refused_before_it_is_printed_or_saved(cli, tmp_path, flags):
    code, output = cli(*flags, "+storage.options.secret=opensesame")
    assert code == 1 and "storage.options.secret" in output and "opensesame" not in output
    assert not list(tmp_path.iterdir())


def guarded_records(token, password=None):
    if not token.endswith("sesame") or password not in (None, "from-a-file"):
        raise DataError(f"The server refuses {token}.")
    return [{"input_ids": list(range(32))}] * 50


GUARDED = ["data=text", f"+data.source._target_={__name__}.guarded_records", "model=none", "packing.seq_len=32"]


def everything_in(folder):
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")).decode(
        errors="replace"
    )


@pytest.mark.slow
def test_no_secret_of_a_sweep_reaches_a_file_a_name_or_the_output(cli, tmp_path, monkeypatch):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/a.yaml").write_text("# @package _global_\ndata: {source: {password: from-a-file}}")
    sweep = ["-m", "+data.source.token=opensesame,sesame-wrong", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    monkeypatch.setattr("hyper_parallel.tasks.sweep.can_draw", lambda: False)
    sweep += ["+experiment=a", "--config-dir=mine", "hydra.sweep.dir=sweep", "cache_dir=sweep/cache"]
    code, output = cli(*GUARDED, *sweep, "train.max_steps=1")
    written = output + everything_in(tmp_path / "sweep")
    assert code == 1 and "The server refuses ***." in output and (tmp_path / "sweep/sweep.csv").exists(), output
    assert "sesame" not in written and "from-a-file" not in written


def test_a_resume_asks_for_a_secret_that_was_not_saved_and_reads_a_variable_again(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OWN", "other-sesame")
    output = cli(*GUARDED, "+data.source.token=opensesame", "train.max_steps=1", "hydra.run.dir=run")[1]
    resume = ["hydra.run.dir=run", "train.trust_run=true"]
    code, refusal = cli(*resume)
    assert code == 1 and "data=text ++data.source.token=VALUE" in refusal
    output += cli(*resume, "data=text", "++data.source.token=${oc.env:OWN}", "train.max_steps=2")[1]
    assert "reads your environment: data.source.token=${oc.env:OWN}" in cli(*GUARDED, "hydra.run.dir=run")[1]
    output += cli(*resume, "train.max_steps=3")[1]
    assert read_metrics(tmp_path / "run", "step") == [1, 2, 3] and "sesame" not in output + everything_in(tmp_path)


def test_a_requeued_slurm_job_goes_on_in_each_commands_default_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    for restarts in (0, 1):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        monkeypatch.setenv("STEPS", str(restarts + 1))
        for _ in range(2):
            code, output = cli(*SMALL, "model=none", "train.max_steps=${oc.env:STEPS}")
            assert code == 0 and ("Resuming after step 1" in output) == bool(restarts), output
    assert [read_metrics(folder, "step") for folder in tmp_path.glob("outputs/2*/*")] == [[1, 2], [1, 2]]


@pytest.mark.sweep(every=2)
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_worker_or_a_sigterm_to_every_process_saves_the_last_step(tmp_path, number):
    options = [*BIGRAM, "dataloader.num_workers=2", "train.max_steps=1000000", "train.save_every=null"]
    options += ["packing.seq_len=2048"]  # a worker then waits in the middle of sending a result
    with command(tmp_path, *SMALL, *options, "data.num_samples=100000", "hydra.run.dir=run") as process:
        wait_until(lambda: read_metrics(tmp_path / "run"), process)
        workers = process.children()
        for member in workers[:1] if number == signal.SIGKILL else [*workers, process]:
            member.send_signal(number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == (1 if number == signal.SIGKILL else 143) and "Traceback" not in output, output
    step = read_metrics(tmp_path / "run", "step")[-1]
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == [f"step-{step:08}"]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_sweep_starts_ranks_for_each_job_and_goes_on_after_one_rank_fails(tmp_path):
    sweep = ["-m", "launcher.nproc=2", "+model.failing_rank=1,null", "train.max_steps=3", "hydra.sweep.dir=sweep"]
    with command(tmp_path, *SMALL, *BIGRAM, *sweep) as process:
        output = process.communicate(timeout=240)[0]
    assert process.returncode == 1 and output.count("\nError: row 17 of a.jsonl") == 1, output
    assert "Traceback" not in output, output
    assert [path.parent.name for path in tmp_path.glob("sweep/*/summary.json")] == ["1"]
    assert json.loads((tmp_path / "sweep/1/summary.json").read_text())["ranks"] == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sigterm_to_the_whole_process_group_saves_on_all_ranks_with_loader_workers(tmp_path):
    options = ["launcher.nproc=2", "dataloader.num_workers=1", "train.max_steps=1000000", "train.save_every=null"]
    options += ["model=none", "data.num_samples=1000000", "hydra.run.dir=run"]
    with command(tmp_path, *SMALL, *options, fresh=True) as process:
        wait_until(lambda: read_metrics(tmp_path / "run"), process)
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGTERM)
        output = process.communicate(timeout=240)[0]
        wait_until(lambda: all(map(is_gone, family)), seconds=60)
    assert process.returncode == 143 and "train.resume=" in output and "Traceback" not in output, output
    step = read_metrics(tmp_path / "run", "step")[-1]
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == [f"step-{step:08}"]
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == step


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_torchrun_a_killed_rank_is_restarted_and_the_run_resumes_in_its_one_folder(tmp_path):
    options = [*BIGRAM, "train.max_steps=100", "train.save_every=5"]
    with command(tmp_path, *SMALL, *options, torchrun=["--nproc-per-node=2", "--max-restarts=1"]) as process:
        wait_until(lambda: list(tmp_path.glob("outputs/*/*/checkpoints/step-*")), process)
        process.children()[-1].kill()
        output = process.communicate(timeout=240)[0]
    assert process.returncode == 0 and "Resuming after step" in output, output
    (folder,) = tmp_path.glob("outputs/*/*")
    train(tmp_path / "unbroken", *options)
    assert read_metrics(folder, "row_hash") == read_metrics(tmp_path / "unbroken", "row_hash")
    assert read_metrics(folder, "loss") == pytest.approx(read_metrics(tmp_path / "unbroken", "loss"), abs=1e-4)
