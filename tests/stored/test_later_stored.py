"""What `v2_more` holds must open in every later release. Never edit it to make this pass."""

import json
import shutil

import pytest

import hyper_parallel as hp
from hyper_parallel.distributed_data.replay import Replay
from hyper_parallel.tasks.cli import run_job
from tests.runs import read_metrics
from tests.stored.later_cases import AFTER, BEFORE, CACHED, LATER, LOADERS, SHARDED, close_landmarks, lay_out, open_case
from tests.stored.more_cases import next_digests


def read(name):
    return json.loads((LATER / f"{name}.json").read_text())


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with lay_out(tmp_path_factory.mktemp("inputs")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_starts_and_resumes_as_it_did(name, tmp_path):
    stored = read(f"loaders/{name}")
    with open_case(name, tmp_path) as loader:
        assert next_digests(loader, BEFORE) == stored["before"]
        next_digests(loader, 2)
        loader.load_state_dict(stored["state"])
        assert next_digests(loader, AFTER) == stored["after"]


@pytest.mark.parametrize("name", CACHED)
def test_a_stored_cache_entry_is_found_and_not_built_again(name, tmp_path):
    stored = read(f"loaders/{name}")
    cache_dir = shutil.copytree(LATER / "caches" / name, tmp_path / "cache")
    before = written(cache_dir / CACHED[name])
    with open_case(name, cache_dir) as loader:
        loader.load_state_dict(stored["state"])
        assert next_digests(loader, AFTER) == stored["after"]
    assert before and written(cache_dir / CACHED[name]) == before


def test_a_stored_plan_gives_the_length_and_a_far_step_without_planning(tmp_path, logged):
    stored = read("loaders/plan")
    with close_landmarks(), open_case("plan", shutil.copytree(LATER / "caches/plan", tmp_path / "cache")) as loader:
        assert len(loader) == stored["length"]
        assert not any("Planning" in message for message in logged)
        landmark = next(Replay(loader).blocks(loader.cursor, 6)).start
        assert landmark.step > 0
        loader.load_state_dict(loader.schedule.state(landmark).to_dict())
        assert next_digests(loader, 4) == (stored["before"] + stored["after"])[2 * landmark.step :][:4]


def test_the_shards_of_two_ranks_train_on_in_one_process_as_they_did(tmp_path):
    run_job(hp.compose_config([*SHARDED, f"train.resume={LATER}/sharded"]), tmp_path)
    hashes, losses = zip(*read("sharded"), strict=True)
    assert tuple(read_metrics(tmp_path, "row_hash")) == hashes
    assert read_metrics(tmp_path, "loss") == pytest.approx(losses, abs=1e-4)
