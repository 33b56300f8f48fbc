import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hyper_parallel as hp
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
    assert {path.name for path in folder.glob("[!.]*")} == ({"half", "rest"} if resume else {"rest"})


def test_a_cache_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="set cache_dir"):
        cached_folder(tmp_path / "file", "kind", "key", print)


def two_files(folder):
    (folder / "a").write_text("whole")
    (folder / "deep").mkdir()
    (folder / "deep" / "b").write_text("whole")


@pytest.mark.parametrize("damage", ["deleted", "cut short", "emptied", "deleted with the inventory"])
def test_an_entry_that_lost_a_file_is_built_again_once(tmp_path, damage, logged):
    folder = cached_folder(tmp_path, "kind", "key", two_files)
    (folder / "deep" / "b").write_text("w") if damage == "cut short" else (folder / "deep" / "b").unlink()
    for name in {"emptied": ["a", ".inventory.json"], "deleted with the inventory": [".inventory.json"]}.get(
        damage, []
    ):
        (folder / name).unlink()
    needs = None if damage == "emptied" else lambda _: ["a", "deep/b"]
    for _ in range(2):
        assert cached_folder(tmp_path, "kind", "key", two_files, needs=needs) == folder
    assert (folder / "deep" / "b").read_text() == "whole"
    assert len(logged) == 1 and f"{folder} has lost" in logged[0]


@pytest.mark.parametrize("with_inventory", [True, False])
@pytest.mark.parametrize(
    ("options", "lost"),
    [([], "*.bin"), ([], "*.idx"), ([], "manifest.json"), ([], "*"), (["data.cache=false"], "records")],
)
def test_a_purged_corpus_gives_the_same_rows(tmp_path, options, lost, with_inventory):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"input_ids": list(range(n, 2 * n))}) + "\n" for n in range(2, 30)))
    config = hp.compose_config(["data=text", f"data.path={path}", f"cache_dir={tmp_path}/cache", *options])

    def rows():
        with hp.build_dataloader(config) as loader:
            return [batch["input_ids"].tolist() for batch in loader]

    before = rows()
    purged = [file for file in tmp_path.glob(f"cache/[pr]*/*/**/{lost}") if file.is_file()]
    assert purged
    for file in purged + ([] if with_inventory else list(tmp_path.rglob(".inventory.json"))):
        file.unlink(missing_ok=True)
    assert rows() == before
