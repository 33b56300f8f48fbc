"""More shards than a process may keep mapped, and what the cache remembers of them."""

import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter, pair_table
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.storage import Storage, memory_map
from tests.corpus import take_steps
from tests.object_store import store as store

SHARDS = 20


def write(prefix, number, masked=False):
    """Thirty documents, of which some are empty and some have two sequences. Returns each one's tokens and mask."""
    random, documents = np.random.default_rng(number), []
    with IndexedWriter(prefix, "int32" if number % 2 else "uint16") as writer:
        for length in random.choice([0, 2, 9, 40, 1500], 30, p=[0.1, 0.3, 0.3, 0.25, 0.05]).tolist():
            tokens, mask = random.integers(0, 60_000, length), random.random(length) < 0.5 if masked else None
            parts = [1, length - 1] if length == 9 and not masked else None
            writer.add_document(tokens, lengths=parts, mask=mask)
            documents.append((tokens, mask))
    return documents


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for number in range(SHARDS):
        write(folder / f"{number:02}", number)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "pairs"))


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(memory_map, "MAX_MAPPED_FILES", 0)


def open_pairs(path, folder, **options):
    return IndexedDataset(path, storage=Storage(cache_dir=folder.parent / "cache"), **options)


def read_all(dataset):
    indices = np.arange(len(dataset))
    return dataset.read_tokens(indices, 0 * indices, dataset.metadata(indices).tokens).tokens.tolist()


def test_shards_that_are_not_mapped_give_their_spans_masks_and_targets(tmp_path, no_room):
    documents = [each for number in range(3) for each in write(tmp_path / f"{number}", number, masked=number == 1)]
    dataset, random = IndexedDataset(tmp_path), np.random.default_rng(0)
    dataset.check()
    indices = random.integers(0, len(documents), 200)
    starts, stops = np.sort([random.integers(0, len(documents[index][0]) + 1, 2) for index in indices]).T
    tokens, offsets, mask = dataset.read_tokens(indices, starts, stops)
    targets = dataset.count_targets(indices, starts, stops)
    for at, (index, start, stop) in enumerate(zip(indices, starts, stops, strict=True)):
        ids, own = documents[index]
        own = np.ones(len(ids), bool) if own is None else own
        assert tokens[offsets[at] : offsets[at + 1]].tolist() == ids[start:stop].tolist()
        assert mask[offsets[at] : offsets[at + 1]][1:].tolist() == own[start + 1 : stop].tolist()
        assert targets[at] == own[start + 1 : stop].sum()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux lists a process's mappings there")
@pytest.mark.parametrize("kind", ["blend", "gpt"])
def test_all_sources_together_stay_within_the_limits_and_give_the_same_steps(folder, monkeypatch, kind):
    def run():
        with hp.build_dataloader(cfg) as loader:
            steps = take_steps(loader, 3)
            return steps, Path("/proc/self/maps").read_text().count(str(folder.parent))

    sources = [f"+data.sources.s{n}={{type:indexed,path:'{folder}/?[{n}{n + 5}].idx'}}" for n in range(5)]
    corpora = [f"data.path=[{','.join(f'{folder}/{number:02}' for number in range(SHARDS))}]"]
    options = [f"cache_dir={folder.parent}/cache", "packing.seq_len=64", *(sources if kind == "blend" else corpora)]
    cfg = hp.compose_config([f"data={kind}", *options])
    expected, mappings = run()
    assert mappings >= 2 * SHARDS
    monkeypatch.setattr(memory_map, "MAX_MAPPED_FILES", 10)
    monkeypatch.setattr(memory_map, "_mapped", type(memory_map._mapped)())
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), Path("/proc/self/maps").read_text()
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, limits[1]))
    try:
        steps, mappings = run()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert steps == expected and 0 < mappings <= 10 + before.count(str(folder.parent))


@pytest.mark.parametrize("name", ["07.bin", "07.idx"])
@pytest.mark.parametrize("change", ["cut", "replaced", "deleted"])
def test_a_shard_that_changes_while_it_is_not_mapped_is_named(folder, no_room, name, change):
    dataset, content = open_pairs(folder, folder), (folder / name).read_bytes()
    (folder / name).unlink()
    if change != "deleted":
        (folder / name).write_bytes(content[:-4] if change == "cut" else bytes(len(content)))
    with pytest.raises(DataError, match=f"{name} (changed during the run|does not exist)"):
        read_all(dataset)


@pytest.mark.parametrize("mode", ["range", "download"])
def test_remote_shards_that_are_not_mapped_are_fetched_when_they_are_read(folder, no_room, store, mode):
    for file in folder.glob("*[!01].*"):
        file.unlink()
    storage = store.storage(mode=mode, cache_dir=folder.parent / "cache")
    dataset = pickle.loads(pickle.dumps(IndexedDataset(store.upload(folder), storage=storage)))
    assert read_all(dataset) == read_all(dataset) == read_all(open_pairs(folder, folder))


@pytest.mark.parametrize("path", ["", "*.idx"], ids=["folder", "glob"])
def test_a_second_start_reads_no_shard_and_learns_the_same(folder, monkeypatch, no_room, path):
    def start():
        dataset = open_pairs(folder / path, folder, split=[9, 1])
        shards = dataset.shards()
        return dataset.pairs, dataset.count_tokens(), dataset.fingerprint(), shards[:2], shards.identify()

    with monkeypatch.context() as patch:
        patch.setattr(pair_table, "MANY_SHARDS", 1000)
        uncached = start()
    assert start() == uncached
    monkeypatch.setattr(pair_table, "map_watched", None)
    monkeypatch.setattr("hyper_parallel.data.storage.file_set.FileSet.read", None)
    assert start() == uncached


@pytest.mark.parametrize("path", ["", "*.idx"], ids=["folder", "glob"])
def test_what_was_remembered_of_shards_is_never_stale(folder, path):
    def identify():
        return open_pairs(folder / path, folder).shards().identify()

    before, status = identify(), (folder / "03.bin").stat()
    (folder / "03.bin").write_bytes(bytes(status.st_size))
    os.utime(folder / "03.bin", ns=(status.st_atime_ns, status.st_mtime_ns))
    write(folder / "20", 20)
    after = identify()
    assert [number for number, each in enumerate(after) if each not in before] == [3, 20]
    os.truncate(folder / "05.bin", 8)
    with pytest.raises(DataError, match=r"05\.bin is truncated"):
        identify()
    (folder / "05.bin").unlink()
    with pytest.raises(DataError, match=r"05\.bin is missing"):
        identify()


def test_a_cache_that_is_damaged_or_cannot_be_written_is_passed_by(folder):
    expected = open_pairs(folder, folder).fingerprint()
    for file in (folder.parent / "cache").rglob("content"):
        file.write_bytes(bytes(file.stat().st_size))
    assert open_pairs(folder, folder).fingerprint() == expected
    assert IndexedDataset(folder, storage=Storage(cache_dir=folder / "00.bin" / "cache")).fingerprint() == expected


def test_the_indexes_of_many_token_files_are_listed_once_and_come_back_when_pruned(tmp_path, no_room, monkeypatch):
    def read():
        return read_all(open_pairs(folder, folder, token_options=TokenOptions(eod_id=0)))

    (folder := tmp_path / "tokens").mkdir()
    expected = [token for number in range(SHARDS) for token in (number + 1, 0, 7, 7, 0)]
    for number in range(SHARDS):
        np.save(folder / f"{number:02}.npy", np.array(expected[5 * number :][:5], np.uint16))
    assert read() == expected
    shutil.rmtree(next((tmp_path / "cache" / "tokens").glob("[!.]*")))
    assert read() == expected
    monkeypatch.setattr("hyper_parallel.data.indexed.token_index.index_tokens", None)
    assert read() == expected


def test_where_and_a_split_by_hash_hold_no_descriptor_and_choose_the_same_from_the_cache(folder):
    def run():
        before = len(os.listdir("/dev/fd"))
        with hp.build_dataloader(cfg) as loader:
            return take_steps(loader, 2), len(os.listdir("/dev/fd")) - before

    options = ["data.where='length > 2'", "data.split=[9,1]", "data.split_by=hash", "packing.seq_len=64"]
    cfg = hp.compose_config([f"data.path={folder}", f"cache_dir={folder.parent}/cache", *options])
    steps, _ = run()
    shutil.rmtree(folder.parent / "cache" / "splits")
    assert run() == (steps, 0) and not (folder.parent / "cache" / "splits").exists()
