import errno
import os

import pytest

from hyper_parallel.data.disk import atomic_file, publish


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
