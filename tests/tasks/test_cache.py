import os
import time

import pytest

import hyper_parallel as hp
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.cli import run_job
from tests.holder import other_process


def cache_task(tmp_path, *options):
    return run_job(hp.compose_config(["task=cache", f"cache_dir={tmp_path}/cache", *options]), tmp_path / "run")


def left(tmp_path):
    return "".join(sorted(path.name[0] for path in tmp_path.glob("cache/records/[!.]*")))


@pytest.fixture(autouse=True)
def entries(tmp_path):
    """Of 1,000 bytes each, last used 30, 20 and 10 days ago; and folders of the user's."""
    for name, days in {"records/" + "a" * 24: 30, "records/" + "b" * 24: 20, "records/" + "c" * 24: 10}.items():
        (tmp_path / "cache" / name).mkdir(parents=True)
        (tmp_path / "cache" / name / "index").write_bytes(bytes(1000))
        os.utime(tmp_path / "cache" / name, (time.time() - days * 86400,) * 2)
    own = [tmp_path / "cache" / name for name in ("thesis/drafts", f"samples/run-{'1' * 24}", ".trash/old")]
    for folder in own:
        folder.mkdir(parents=True)
        (folder / "notes.txt").touch()
    yield
    assert all((folder / "notes.txt").exists() for folder in own)


def test_listing_removes_nothing(tmp_path, capsys):
    summary = cache_task(tmp_path)
    assert (summary["entries"], summary["bytes"], left(tmp_path)) == (3, 3000, "abc")
    assert "1.0 KB  used 30.0 days ago" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "kept"), [("keep=2KB", "bc"), ("keep=1.5KiB", "c"), ("keep=0", ""), ("unused_days=15", "c")]
)
def test_pruning_takes_what_was_used_longest_ago(tmp_path, option, kept):
    assert cache_task(tmp_path, f"task.{option}")["removed"] == 3 - len(kept)
    assert left(tmp_path) == kept


@pytest.mark.slow
def test_what_a_running_job_uses_stays_until_it_is_killed(tmp_path):
    code = f"from hyper_parallel.data.cache import cached_folder as f; f('{tmp_path}/cache', 'records', 'a' * 24, None)"
    with other_process(code):
        assert cache_task(tmp_path, "task.keep=0")["bytes_in_use"] == 1000
        assert left(tmp_path) == "a"
    cache_task(tmp_path, "task.keep=0")
    assert left(tmp_path) == ""


def test_every_build_holds_the_cache_to_its_cap_but_keeps_what_is_in_use(tmp_path, logged):
    def use(name):
        cached_folder(tmp_path / "cache", "records", name * 24, lambda folder: (folder / "x").write_bytes(bytes(1000)))

    assert cache_task(tmp_path, "task.cap=3500")["cap"] == 3500
    use("a")
    use("d")
    assert left(tmp_path) == "acd"
    use("e")
    use("f")
    assert left(tmp_path) == "adef" and "Running jobs use more" in logged[-1]
    assert cache_task(tmp_path, "task.cap=none")["cap"] is None


def test_a_mistyped_size_removes_nothing(tmp_path):
    with pytest.raises(ConfigError, match=r"task\.keep=5 gigs must be a size"):
        cache_task(tmp_path, "task.keep='5 gigs'", "task.unused_days=0")
    assert left(tmp_path) == "abc"
