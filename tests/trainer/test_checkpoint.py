import json
from pathlib import Path

import pytest
import torch

from hyper_parallel.data.errors import StateError
from hyper_parallel.trainer import checkpoint
from hyper_parallel.trainer.checkpoint import Checkpoint, choose_checkpoint, list_checkpoints, save_checkpoint


def trainable(width=2):
    model = torch.nn.Linear(width, 2)
    return model, torch.optim.AdamW(model.parameters())


def save(run, step, **options):
    return save_checkpoint(run, step, {"cursor": step}, *trainable(), **options)


def test_the_manifest_is_pinned(tmp_path):
    path = save_checkpoint(tmp_path, 7, {"cursor": 7}, None, None)
    assert path == tmp_path / "checkpoints" / "step-00000007"
    expected = {"version": 1, "step": 7, "resumed_from": None, "files": {}, "loader": {"cursor": 7}}
    assert json.loads((path / "manifest.json").read_text()) == expected
    with pytest.raises(StateError, match="saved with model=none"):
        Checkpoint.read(path).load_weights(*trainable())


def test_resume_takes_a_checkpoint_or_a_run_or_its_checkpoints_folder(tmp_path):
    first, last = save(tmp_path / "old", 1), save(tmp_path / "old", 2)
    for resume, expected in ((first, first), (tmp_path / "old", last), (last.parent, last)):
        assert choose_checkpoint(tmp_path / "new", str(resume)).path == expected
    assert choose_checkpoint(tmp_path / "new", None) is None
    with pytest.raises(StateError, match="holds no checkpoint"):
        choose_checkpoint(tmp_path / "new", str(tmp_path))


def test_a_restarted_command_prefers_its_own_work_and_two_histories_are_never_mixed(tmp_path):
    old = str(save(tmp_path / "old", 1))
    first, own = save(tmp_path / "new", 2, resumed_from=old), save(tmp_path / "new", 3, resumed_from=old)
    for resume in (old, None, str(tmp_path / "new")):
        assert choose_checkpoint(tmp_path / "new", resume).path == own
    with pytest.raises(StateError, match=r"new hydra.run.dir"):
        choose_checkpoint(tmp_path / "new", str(first))


def test_a_failed_write_leaves_the_earlier_checkpoints_and_no_new_one(tmp_path, monkeypatch):
    first = save(tmp_path, 1)

    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StateError, match="No space left"):
        patch.setattr(checkpoint, "save_file", full)
        save(tmp_path, 2, keep=1)
    assert list_checkpoints(tmp_path) == [first]
    last = save(tmp_path, 2, keep=1)
    assert list(last.parent.iterdir()) == [last]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", '{"version": 2}', "checkpoint version 2"),
        ("manifest.json", '{"version": 1}', "damaged: its manifest lacks 'step'"),
        ("manifest.json", "[", "damaged"),
        ("model.safetensors", "", "damaged: model.safetensors has 0 bytes"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused_by_name(tmp_path, name, content, message):
    path = save(tmp_path, 1)
    Path(path, name).write_text(content)
    with pytest.raises(StateError, match=message):
        Checkpoint.read(path)


def test_a_checkpoint_with_a_later_key_asks_for_an_upgrade(tmp_path):
    manifest = save(tmp_path, 1) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"later": 1}))
    with pytest.raises(StateError, match=r"^\S+ was written by a newer release.*'later'. Upgrade"):
        Checkpoint.read(manifest.parent)


def test_weights_of_another_shape_are_refused(tmp_path):
    with pytest.raises(StateError, match="another model's: size mismatch for weight"):
        Checkpoint.read(save(tmp_path, 1)).load_weights(*trainable(width=3))
