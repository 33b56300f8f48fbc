"""The loader's state in the checkpoints of torch.distributed.checkpoint and of transformers."""

import itertools
import json
import os
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hyper_parallel as hp
from hyper_parallel.data.errors import StateError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.tasks.inspect.past import read_state
from tests.runs import ROOT, SMALL
from tests.tasks.configs import compose

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_dcp(state, folder, **others):
    model = OrderedDict(format=torch.ones(2), weight=torch.ones(3, dtype=torch.bfloat16))
    dcp.save({"model": model, "train": {"step": 7, "format": "x"}, "dataloader": state, **others}, checkpoint_id=folder)


def save_transformers(state, folder):
    from transformers import TrainerState

    folder.mkdir(parents=True)
    saved = TrainerState()
    saved.stateful_callbacks["hyper_parallel_loader"] = state
    saved.save_to_json(folder / "trainer_state.json")


@pytest.fixture(scope="module")
def state():
    """Of a run that went on with 4 rows a step, after two steps of 6."""
    first, second = (
        hp.build_dataloader(hp.compose_config([*SMALL, f"dataloader.global_batch_size={rows}"])) for rows in (6, 4)
    )
    with first, second:
        list(itertools.islice(first, 12))
        second.load_state_dict(first.state_dict())
        list(itertools.islice(second, 4))
        return second.state_dict()


@pytest.mark.parametrize("save", [save_dcp, pytest.param(save_transformers, marks=pytest.mark.exhaustive)])
def test_inspect_and_locate_follow_the_changes_that_a_checkpoint_records(tmp_path, state, save):
    def run(*overrides):
        given = [*SMALL, "dataloader.global_batch_size=4", f"task.state={tmp_path}/saved"]
        return run_job(compose([*overrides, *given]), tmp_path / overrides[0])

    save(state, tmp_path / "saved")
    assert len(run("task=inspect", "task.step=2")["rows"]) == 6
    pieces = run("task=locate", "task.record=1")["pieces"] + run("task=locate", "task.record=2")["pieces"]
    assert [each["status"] for each in pieces] == ["trained" if each["step"] <= 3 else "to come" for each in pieces]


@pytest.mark.parametrize(("save", "name"), [(save_dcp, "checkpoint/step-"), (save_transformers, "checkpoint-")])
def test_a_runs_folder_gives_its_latest_checkpoint_that_has_a_state(tmp_path, state, save, name):
    save(state | {"step": 1}, tmp_path / f"{name}9")
    save(state, tmp_path / f"{name}10")
    dcp.save({"weight": torch.ones(1)}, checkpoint_id=tmp_path / f"{name}11")
    assert read_state(tmp_path, "task.state") == state
    with pytest.raises(StateError, match="model alone"):
        read_state(tmp_path / f"{name}11", "task.state")


@pytest.mark.parametrize("save", [save_dcp, save_transformers])
def test_the_state_of_an_earlier_release_is_read_whole(tmp_path, save):
    state = json.loads((ROOT / "tests/stored/v2/checkpoint/manifest.json").read_text())["loader"]
    save(state, tmp_path / "saved")
    assert read_state(tmp_path / "saved", "task.state") == state


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def change_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_pickle_that_would_call_a_function_calls_nothing(tmp_path, state):
    call = MakesFolder(tmp_path / "called")
    save_dcp(state, tmp_path / "index", other={"format": call})
    change_metadata(tmp_path / "index", lambda metadata: setattr(metadata, "planner_data", call))
    assert read_state(tmp_path / "index", "task.state") == state
    save_dcp(state | {"window": call}, tmp_path / "item")
    with pytest.raises(StateError, match="damaged"):
        read_state(tmp_path / "item", "task.state")
    (tmp_path / "item/.metadata").write_bytes(pickle.dumps(call))
    with pytest.raises(StateError, match="cannot read"):
        read_state(tmp_path / "item", "task.state")
    assert not (tmp_path / "called").exists()
    dcp.FileSystemReader(tmp_path / "index").read_metadata()
    assert (tmp_path / "called").exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("relative_path", "../other.distcp", "outside its folder"),
        ("relative_path", "gone.distcp", "No such file"),
        ("length", 1 << 40, "over 64 MiB"),
        ("length", 10, "not a zip file"),
        ("transform_descriptors", ["stream.zstd/1"], "without that extension"),
    ],
)
def test_an_item_that_cannot_be_read_is_refused(tmp_path, state, name, value, message):
    save_dcp(state, tmp_path)
    change_metadata(tmp_path, lambda metadata: [setattr(each, name, value) for each in metadata.storage_data.values()])
    with pytest.raises(StateError, match=message):
        read_state(tmp_path, "task.state")


def test_the_states_of_two_loaders_are_named_and_not_chosen_from(tmp_path, state):
    save_dcp(state, tmp_path, valid=state | {"step": 0})
    with pytest.raises(StateError, match=r"several loaders \(dataloader, valid\)"):
        read_state(tmp_path, "task.state")
