import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import DataError


def test_callers_that_come_together_share_one_build(tmp_path):
    barrier, builds = threading.Barrier(4), []

    def build(folder):
        builds.append(folder)
        (folder / "a").write_text("whole")
        assert not (tmp_path / "kind" / "key").exists()

    def ask(_):
        barrier.wait()
        return (cached_folder(tmp_path, "kind", "key", build) / "a").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["whole"] * 4
    assert len(builds) == 1


@pytest.mark.parametrize("resume", [False, True])
def test_a_failed_build_is_never_served_and_is_handed_on_only_when_asked(tmp_path, resume):
    def fail(folder):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(DataError, match=r"No space left.*cache_dir"):
        cached_folder(tmp_path, "kind", "key", fail, resume=resume)
    folder = cached_folder(tmp_path, "kind", "key", lambda folder: (folder / "rest").touch(), resume=resume)
    assert {path.name for path in folder.iterdir()} == ({"half", "rest"} if resume else {"rest"})


def test_a_cache_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="set cache_dir"):
        cached_folder(tmp_path / "file", "kind", "key", print)
