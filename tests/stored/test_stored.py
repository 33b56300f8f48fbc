"""What each released format version wrote must open in this one. Never edit a version's folder to make this pass."""

import json
import shutil

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import UserError
from hyper_parallel.tasks.cli import run_job
from tests.runs import read_metrics
from tests.stored.cases import FOLLOWING, HERE, TRAINING, next_batches, open_loader

STATES = sorted(HERE.glob("v*/states/*.json"))


@pytest.mark.parametrize("path", STATES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_a_stored_state_gives_the_batches_that_followed_it(path, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    stored = json.loads(path.read_text())
    with open_loader(stored["overrides"], tmp_path) as loader:
        loader.load_state_dict(stored["state"])
        assert next_batches(loader, FOLLOWING) == stored["batches"]


@pytest.mark.parametrize("version", sorted({path.parents[1] for path in STATES}), ids=lambda path: path.name)
def test_a_stored_checkpoint_trains_on_as_it_did(version, tmp_path, monkeypatch):
    monkeypatch.chdir(version)
    run_job(hp.compose_config([*TRAINING, "train.max_steps=5", "train.resume=checkpoint"]), tmp_path)
    hashes, losses = zip(*json.loads((version / "steps.json").read_text()), strict=True)
    assert tuple(read_metrics(tmp_path, "row_hash")) == hashes
    assert read_metrics(tmp_path, "loss") == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("folder", ["prepared", "checkpoint"])
def test_a_newer_format_is_refused_by_name(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "v1", tmp_path / "copy"))
    manifest = tmp_path / "copy" / folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99.*[Uu]pgrade"):
        run_job(hp.compose_config([*TRAINING, "train.resume=checkpoint"]), tmp_path / "run")
