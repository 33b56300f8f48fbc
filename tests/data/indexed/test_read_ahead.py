import ctypes
import gc
import mmap
import os

import numpy as np
import pytest

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter, mapped_pairs
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from hyper_parallel.data.indexed.read_ahead import Column, ReadAhead, _note_pages
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.storage import Storage
from tests.corpus import make_loader, take_steps

DOCUMENTS, LENGTH, PAGE = 4000, 700, mmap.PAGESIZE
# Each token is its own place in the .bin.
TOKENS = np.arange(DOCUMENTS * LENGTH, dtype=np.int32)


def resident(path):
    with open(path, "rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    flags = np.zeros(-(-len(memory) // PAGE), np.uint8)
    address, vector = (ctypes.c_void_p(array.ctypes.data) for array in (memory, flags))
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(memory)), vector) == 0
    return set(np.flatnonzero(flags & 1).tolist())


def evict(*paths):
    if not hasattr(os, "posix_fadvise"):
        pytest.skip("This system cannot evict a file from the page cache.")
    gc.collect(1)
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if resident(path):
            pytest.skip("This file system keeps its files in memory, or does not show which pages are there.")


def pages_of(tokens, first_byte=0, bits=32):
    return set(((first_byte + np.asarray(tokens, np.int64) * bits // 8) // PAGE).tolist())


def write(prefix, masked=False):
    with IndexedWriter(prefix, np.int32) as writer:
        writer.add_documents(TOKENS, [LENGTH] * DOCUMENTS, mask=TOKENS % 3 > 0 if masked else None)
    return str(prefix)


def read_whole(dataset, indices):
    return dataset.read_tokens(indices, np.zeros_like(indices), dataset.metadata(indices).tokens)


def some(count, among=DOCUMENTS):
    return np.random.default_rng(count).choice(among, count, replace=False)


@pytest.mark.parametrize("count", [1, 30, 300])
def test_a_cold_read_loads_the_pages_of_its_tokens_and_no_others(tmp_path, count):
    prefix = write(tmp_path / "a")
    evict(f"{prefix}.bin")
    tokens = read_whole(IndexedDataset(prefix), some(count)).tokens
    assert np.array_equal(tokens, TOKENS.reshape(-1, LENGTH)[some(count)].ravel())
    assert resident(f"{prefix}.bin") == pages_of(tokens)


def test_so_does_one_that_follows_warm_reads_and_one_that_finds_half_its_pages(tmp_path):
    prefix = write(tmp_path / "a")
    dataset = IndexedDataset([prefix, write(tmp_path / "warm")])
    for _ in range(3):
        read_whole(dataset, DOCUMENTS + some(100))
    evict(f"{prefix}.bin")
    tokens = np.concatenate([read_whole(dataset, some(count)).tokens for count in (1500, 1000)])
    assert resident(f"{prefix}.bin") == pages_of(tokens)


def test_a_long_span_is_loaded_whole_and_no_further(tmp_path):
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_document(TOKENS)
    evict(tmp_path / "a.bin")
    tokens = IndexedDataset(str(tmp_path / "a")).read_tokens(*np.array([[0], [5000], [2_000_000]])).tokens
    assert resident(tmp_path / "a.bin") == pages_of(tokens) == pages_of(range(5000, 2_000_000))


def test_a_cold_lookup_loads_only_its_entries_of_the_index(tmp_path):
    count = 500_000
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_documents(TOKENS[:count], np.ones(count, np.int64))
    evict(tmp_path / "a.idx")
    dataset, indices = IndexedDataset(str(tmp_path / "a")), some(100, count)
    opened = resident(tmp_path / "a.idx")
    assert len(opened) <= 4
    assert dataset.metadata(indices).tokens.tolist() == [1] * 100
    entries = [(0, 4, range(4)), (4, 8, range(16)), (12, 8, range(-8, 24))]
    needed = [34 + at * count + size * indices + byte for at, size, around in entries for byte in around]
    assert resident(tmp_path / "a.idx") == opened | pages_of(np.concatenate(needed), bits=8)


def test_a_mask_is_read_as_sparingly(tmp_path):
    prefix = write(tmp_path / "a", masked=True)
    evict(f"{prefix}.mask")
    dataset = IndexedDataset(prefix)
    tokens, _, mask = read_whole(dataset, some(10))
    assert np.array_equal(mask, tokens % 3 > 0)
    firsts = some(5) * LENGTH
    assert dataset.count_targets(some(5), np.zeros(5, np.int64), np.full(5, 4)).tolist() == [2] * 5
    counts = range((32 + len(TOKENS) // 8) // PAGE, len(TOKENS))
    bits = {page for page in resident(f"{prefix}.mask") if page not in counts}
    assert bits <= {0} | pages_of([*tokens, *firsts, *firsts + 3], 32, bits=1)


def test_another_tools_token_file_is_read_as_sparingly(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS.reshape(-1, LENGTH))
    storage = Storage(cache_dir=str(tmp_path / "cache"))
    dataset = IndexedDataset(str(tmp_path / "a.npy"), storage=storage, token_options=TokenOptions(eod_id="none"))
    dataset.close()
    evict(tmp_path / "a.npy")
    assert pages_of(read_whole(dataset, some(100)).tokens, 128) == resident(tmp_path / "a.npy")


def test_a_scan_is_left_to_the_kernels_own_read_ahead(tmp_path):
    prefix = write(tmp_path / "a")
    evict(f"{prefix}.bin")
    dataset = IndexedDataset(prefix)
    tokens = np.concatenate([read_whole(dataset, np.arange(first, first + 100)).tokens for first in (0, 100, 200)])
    assert np.array_equal(tokens, TOKENS[: 300 * LENGTH])
    assert resident(f"{prefix}.bin") > pages_of(tokens)


def test_every_source_of_a_cold_blend_starts_reading_before_any_is_waited_for(tmp_path):
    calls = []

    class Noting(IndexedDataset):
        def read_ahead(self, *spans):
            calls.append("ahead")
            super().read_ahead(*spans)

        def read_tokens(self, *spans):
            calls.append("read")
            return super().read_tokens(*spans)

    prefixes = {name: write(tmp_path / name) for name in "ab"}
    evict(*(f"{prefix}.bin" for prefix in prefixes.values()))
    blend = BlendDataset({name: Noting(prefix) for name, prefix in prefixes.items()})
    for count in 100, 200:
        indices, slots = some(count), np.arange(count) % 2
        tokens = blend.read_tokens(indices | slots << 40, np.zeros(count, np.int64), np.full(count, LENGTH)).tokens
        assert np.array_equal(tokens, TOKENS.reshape(-1, LENGTH)[indices].ravel())
    assert calls == ["ahead", "ahead", "read", "read"] * 2


@pytest.mark.parametrize("corpora", [1, 2])
def test_megatrons_samples_are_the_same_cold_and_load_only_their_pages(tmp_path, corpora):
    prefixes = [write(tmp_path / name) for name in "ab"[:corpora]]
    dataset = build_gpt_dataset(path=prefixes, seq_len=1024, cache_dir=str(tmp_path / "cache"))
    warm = read_whole(dataset, np.arange(100)).tokens
    dataset.close()
    evict(*(f"{prefix}.bin" for prefix in prefixes))
    assert np.array_equal(read_whole(dataset, np.arange(100)).tokens, warm)
    assert set().union(*(resident(f"{prefix}.bin") for prefix in prefixes)) == pages_of(warm)


def test_a_cold_loader_gives_the_same_steps_from_a_small_part_of_the_file(tmp_path):
    prefix = write(tmp_path / "a")

    def steps():
        dataset = IndexedDataset(prefix)
        dataset.tokens_per_read = 1 << 15
        with make_loader(dataset, seq_len=2048) as loader:
            return take_steps(loader, 4)

    warm = steps()
    evict(f"{prefix}.bin")
    assert steps() == warm
    needed = pages_of([token for step in warm for row in step for token in row])
    assert needed <= (loaded := resident(f"{prefix}.bin")) and len(loaded) <= 1.5 * len(needed)


@pytest.mark.parametrize("seed", range(4))
def test_the_pages_that_are_asked_for_equal_a_plain_count(tmp_path, seed):
    (path := tmp_path / "a").write_bytes(bytes(2000 * PAGE))
    evict(path)
    random = np.random.default_rng(seed)
    at, bits = np.array([9, -1, 900 * PAGE + 3]), np.array([1, 8, 64])
    files, firsts, counts = random.integers(0, [[3], [400_000], [1500]], (3, 200))
    counts[::7] = 0
    with open(path, "rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    ReadAhead(memory, [Column(at, bits, before=8, after=16)], 3).request(files, firsts, counts)
    expected = set()
    for file, first, count in zip(files, firsts, counts, strict=True):
        if at[file] >= 0 and count:
            start, stop = at[file] + first * bits[file] // 8 - 8, at[file] - (first + count) * -bits[file] // 8 + 16
            expected.update(range(start // PAGE, (stop - 1) // PAGE + 1))
    assert not memory[np.array(sorted(expected)) * PAGE].any()
    assert resident(path) == expected


def test_a_few_new_pages_of_a_large_index_among_many_old_ones_are_loaded_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_pairs, "_LARGE_INDEX", 0)
    count = 500_000
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_documents(np.zeros(count, np.int32), np.ones(count, np.int64))
    evict(tmp_path / "a.idx")
    dataset, old = IndexedDataset(str(tmp_path / "a")), some(4000, 5000)
    dataset.metadata(old)
    before = resident(tmp_path / "a.idx")
    indices = np.insert(old, 1001, 300_100)
    assert dataset.metadata(indices).tokens.sum() == 4001
    assert resident(tmp_path / "a.idx") - before == {(34 + 4 * 300_100) // PAGE}
    dataset.read_tokens(old, 0 * old, 0 * old)
    before = resident(tmp_path / "a.idx") - {(34 + 4 * 300_100) // PAGE}
    dataset.read_tokens(indices, 0 * indices, 0 * indices)
    entries = [34 + 4 * 300_100, 34 + 4 * count + 8 * 300_100, 34 + 12 * count + 8 * 300_100]
    assert resident(tmp_path / "a.idx") - before == {entry // PAGE for entry in entries}


def test_the_compiled_memory_of_pages_equals_its_source():
    columns, firsts = np.array([[[0, 64, 8, 16], [10**6, 32, 0, 0]]]), some(300, 10**5)
    found = []
    for note in (_note_pages, _note_pages.py_func):
        seen, pages = np.zeros(200, np.uint8), np.zeros(250, np.int64)
        calls = [
            note(columns, part * 0, part, part * 0 + 1, seen, pages) for part in (firsts[:40], firsts[:80], firsts)
        ]
        found.append([[count, old.tolist()] for count, old in calls] + [seen.tolist(), pages.tolist()])
    assert found[0] == found[1] and all(found[0][1][1][:40]) and not all(found[0][1][1])


def test_a_page_of_a_large_index_that_is_missed_brings_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_pairs, "_LARGE_INDEX", 0)
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_documents(np.zeros(500_000, np.int32), np.ones(500_000, np.int64))
    evict(tmp_path / "a.idx")
    dataset = IndexedDataset(str(tmp_path / "a"))
    dataset.metadata(some(4000, 5000))
    before = resident(tmp_path / "a.idx")
    monkeypatch.setattr(ReadAhead, "request", lambda *_: None)
    assert dataset.metadata(np.array([300_100])).tokens.tolist() == [1]
    assert len(resident(tmp_path / "a.idx") - before) == 1


@pytest.mark.parametrize("length", [0, 2, 4])
def test_a_damaged_length_in_a_large_index_is_found_by_the_plan_or_by_the_read(tmp_path, monkeypatch, length):
    monkeypatch.setattr(mapped_pairs, "_LARGE_INDEX", 0)
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_documents(np.arange(300), np.full(100, 3))
    with (tmp_path / "a.idx").open("r+b") as file:
        file.seek(34 + 4 * 50)
        file.write(length.to_bytes(4, "little"))
    with pytest.raises(DataError, match="damaged at document 51"):
        take_steps(make_loader(IndexedDataset(str(tmp_path / "a"))))
