import errno
import os

import pytest

import hyper_parallel as hp
from hyper_parallel.data.disk import atomic_file, locked_folder, publish
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.cli import run_job
from tests.holder import other_process
from tests.runs import train


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.disk._PATIENCE_SECONDS", 0)


def holding(folder, *place):
    imports = "from pathlib import Path; from hyper_parallel.data.disk import locked_folder"
    return other_process(f"{imports}; lock = locked_folder(Path('{folder}'), '', *{place}); lock.__enter__()")


@pytest.mark.slow
def test_a_second_job_leaves_a_run_folder_alone_until_the_first_is_killed(tmp_path):
    with holding(tmp_path), pytest.raises(ConfigError, match=f"Another job is writing to hydra.run.dir={tmp_path}"):
        train(tmp_path, "model=none")
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    assert train(tmp_path, "model=none", "train.max_steps=1")["step"] == 1


@pytest.mark.slow
def test_ranks_of_one_job_share_an_output_and_another_job_does_not(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    options = ["task=prepare", "data=text", f"data.path={tmp_path}/a.jsonl", f"task.output={tmp_path}/out"]
    config = hp.compose_config([*options, "task.workers=1", f"cache_dir={tmp_path}/cache"])
    with holding(tmp_path / "out", 1, 3, ".receipts/.job.lock"):
        for rank in (0, 2):
            with locked_folder(tmp_path / "out", "task.output", rank, 3, ".receipts/.job.lock"):
                pass
        with pytest.raises(ConfigError, match=r"Another job is writing to task\.output"):
            run_job(config, tmp_path / "run")
    assert run_job(config, tmp_path / "run")["finished"]


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_file_is_replaced_whole_or_left_as_it_was(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "a") as partial:
        partial.write_text("ha")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": "old"}
    with atomic_file(tmp_path / "a") as partial:
        partial.write_text("new")
        assert (tmp_path / "a").read_text() == "old"
    assert contents(tmp_path) == {"a": "new"}


def test_a_disk_that_says_late_that_it_is_full_costs_no_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("new", "old", "stale"):
        (tmp_path / name).write_text(name)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        publish({tmp_path / "new": tmp_path / "old"}, stale=[tmp_path / "stale"])
    assert contents(tmp_path) == {"new": "new", "old": "old", "stale": "stale"}
    publish({tmp_path / "new": tmp_path / "old"}, stale=[tmp_path / "stale"])
    assert contents(tmp_path) == {"old": "new"}
