"""What an unlucky run keeps."""

import gzip
import io
import json
import resource
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError, UserError
from hyper_parallel.tasks.cli import main, run_job
from hyper_parallel.trainer.checkpoint import Checkpoint, list_checkpoints
from hyper_parallel.trainer.run_folder import accept_job
from tests.ranks import run_ranks
from tests.runs import BIGRAM, ROOT, SMALL, command, is_gone, read_metrics, train, wait_until


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "mistake", ["seed=7", "train.resume=absent", "data.vocab_size=65", "dataloader.num_workers=-1"]
)
def test_a_refused_resume_writes_nothing(tmp_path, mistake):
    train(tmp_path, *BIGRAM, "train.max_steps=2")
    before = contents(tmp_path)
    with pytest.raises(UserError):
        train(tmp_path, *BIGRAM, "train.max_steps=4", mistake)
    assert contents(tmp_path) == before
    train(tmp_path, *BIGRAM, "train.max_steps=4")
    assert "max_steps: 4" in (tmp_path / "config.yaml").read_text()


def test_hydras_own_record_waits_for_the_checks_too(tmp_path, monkeypatch, logged):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["train.py", *SMALL, "model=none", f"hydra.run.dir={tmp_path}", *options])
        main(str(ROOT / "conf"))

    run("train.max_steps=2")
    before = contents(tmp_path)
    with pytest.raises(SystemExit):
        run("seed=7")
    assert contents(tmp_path) == before
    run("train.max_steps=4")
    assert "train.max_steps=4" in (tmp_path / ".hydra" / "overrides.yaml").read_text()


def train_on_shard(shard, folder):
    options = ["data=stream", "data.kind=identity", f"data.path={shard}", "packing.seq_len=32", "packing.window=20"]
    options += ["dataloader.global_batch_size=6", "train.hash_rows=true", "model.layers=1", "model.vocab_size=64"]
    run_job(hp.compose_config(options), folder)


def fail_on_shard(shard, folder):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DataError, match=f"{shard} is not a whole gzip"):
        patch.setattr("hyper_parallel.data.online.json_reader.CHUNK_BYTES", 256)
        patch.setattr("hyper_parallel.data.online.text_reader.CHUNK_BYTES", 256)
        train_on_shard(shard, folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_damaged_shard_leaves_a_checkpoint_from_which_the_mended_run_equals_an_unbroken_one(tmp_path, ranks):
    lines = [json.dumps({"input_ids": [(n * n + at) % 64 for at in range(3 + n % 20)]}) + "\n" for n in range(300)]
    whole, shard = gzip.compress("".join(lines).encode(), 0), tmp_path / "a.jsonl.gz"
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    shard.write_bytes(whole[:-1000])
    if ranks == 1:
        fail_on_shard(shard, broken)
    else:
        run_ranks(ranks, fail_on_shard, shard, broken)
    assert Checkpoint.read(list_checkpoints(broken)[-1]).step == len(read_metrics(broken)) > 3
    shard.write_bytes(whole)
    for folder in (broken, unbroken):
        train_on_shard(shard, folder)
    assert read_metrics(broken, "row_hash") == read_metrics(unbroken, "row_hash")
    assert read_metrics(broken, "loss") == pytest.approx(read_metrics(unbroken, "loss"), abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_frozen_rank_ends_the_others_with_the_name_of_the_timeout(tmp_path):
    options = [*BIGRAM, "train.max_steps=1000000", "dataloader.exchange_timeout=4", "hydra.run.dir=run"]
    with command(tmp_path, *SMALL, *options, torchrun=["--nproc-per-node=2"]) as process:
        wait_until(lambda: read_metrics(tmp_path / "run"), process)
        other, frozen = process.children()
        frozen.suspend()
        wait_until(lambda: is_gone(other), seconds=60)
        frozen.kill()
        output = process.communicate()[0]
    assert process.returncode == 1 and "has not answered for dataloader.exchange_timeout=4 s" in output, output


@pytest.mark.parametrize(("room", "named"), [(8000, "step-00000004"), (300, "metrics.jsonl")])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(tmp_path, room, named, monkeypatch, logged):
    train(tmp_path, *BIGRAM, "train.max_steps=2")
    before, limits = contents(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def accept_and_fill():
        accept_job()
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    monkeypatch.setattr("hyper_parallel.tasks.train.accept_job", accept_and_fill)
    with (
        pytest.raises(UserError, match=f"Cannot write .*{named}"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        try:
            train(tmp_path, *BIGRAM, "train.max_steps=4")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.undo()
    assert before.items() <= contents(tmp_path / "checkpoints").items()
    assert train(tmp_path, *BIGRAM, "train.max_steps=4")["step"] == 4
    assert read_metrics(tmp_path, "step") == [1, 2, 3, 4]


def test_a_failure_in_validation_saves_the_step_before_it(tmp_path, monkeypatch):
    def fail(*_):
        raise DataError("valid.jsonl is gone.")

    monkeypatch.setattr("hyper_parallel.trainer.loop.validation_loss", fail)
    with pytest.raises(DataError, match="is gone"):
        train(tmp_path, *BIGRAM, "data.split=[8,2]", "train.eval_every=2")
    assert read_metrics(tmp_path, "step") == [1, 2] and Checkpoint.read(list_checkpoints(tmp_path)[-1]).step == 2
