import os
import pickle
import resource
import shutil
import struct
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.constants import INDEX_DTYPE_CODES
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from tests.object_store import store as store

DTYPES = list(INDEX_DTYPE_CODES.values())


def write(prefix, documents, dtype="uint16"):
    with IndexedWriter(prefix, dtype) as writer:
        for document in documents:
            writer.add_document(np.array(document, np.int64))
    return str(prefix)


def write_index(prefix, lengths, starts, code=8, itemsize=2):
    """The format, spelled out apart from the writer. The .bin is a hole of the right size."""
    ends = np.cumsum(lengths, dtype=np.int64) * itemsize
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(starts)))
        file.write(np.array(lengths, "<i4").tobytes())
        file.write((ends - np.array(lengths, np.int64) * itemsize).astype("<i8").tobytes())
        file.write(np.array(starts, "<i8").tobytes())
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(ends[-1])
    return str(prefix)


def patch(path, at, content):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(content)


def contents(dataset):
    return [dataset[index]["input_ids"].tolist() for index in range(len(dataset))]


@st.composite
def document(draw):
    if draw(st.booleans()):
        tokens = draw(st.lists(st.integers(0, 127), max_size=20))
        return tokens, None, draw(st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)))
    sequences = draw(st.lists(st.lists(st.integers(0, 127), max_size=7), max_size=3))
    return [token for sequence in sequences for token in sequence], [len(each) for each in sequences], None


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(document(), max_size=5)), min_size=1, max_size=4), st.data()
)
def test_any_spans_of_any_files_equal_plain_slices(tmp_path_factory, files, data):
    folder = tmp_path_factory.mktemp("pairs")
    # A few dtypes at a time: every pair of them is another compilation.
    files = [*((dtype if len(files) == 1 else ("uint8", "int32", "float32")[len(dtype) % 3], d) for dtype, d in files)]
    files.append((files[0][0], [([1, 2], None, None)]))
    for number, (dtype, documents) in enumerate(files):
        with IndexedWriter(folder / str(number), dtype) as writer:
            for tokens, lengths, mask in documents:
                writer.add_document(np.array(tokens, np.int64), lengths, mask=mask)
    documents = [each for _, documents in files for each in documents]
    dataset = IndexedDataset(folder)
    dataset.check()
    assert len(dataset) == len(documents)

    indices = data.draw(st.lists(st.integers(0, len(documents) - 1), max_size=12))
    cuts = [sorted(data.draw(st.tuples(*[st.integers(0, len(documents[i][0]))] * 2))) for i in indices]
    spans = np.array(indices, np.int64), *np.array(cuts, np.int64).reshape(-1, 2).T
    tokens = [documents[i][0][start:stop] for i, (start, stop) in zip(indices, cuts, strict=True)]
    masked = [documents[i][2] is not None for i in indices]
    masks = [(documents[i][2] or [True] * stop)[start:stop] for i, (start, stop) in zip(indices, cuts, strict=True)]

    metadata, read = dataset.metadata(spans[0]), dataset.read_tokens(*spans)
    assert metadata.tokens.tolist() == [len(documents[i][0]) for i in indices]
    assert ([False] * len(indices) if metadata.masked is None else metadata.masked.tolist()) == masked
    assert read.tokens.dtype.kind in "iu"
    assert [read.tokens[a:b].tolist() for a, b in pairwise(read.offsets)] == tokens
    assert [read.mask[a:b].tolist() for a, b in pairwise(read.offsets)] == masks if any(masked) else read.mask is None
    assert dataset.count_targets(*spans).tolist() == [sum(mask[1:]) for mask in masks]
    for sample, ids, mask, has_mask in zip(dataset.read(*spans), tokens, masks, masked, strict=True):
        labels = {"labels": np.where(mask, ids, -100).tolist()} if has_mask else {}
        assert {key: value.tolist() for key, value in sample.items()} == {"input_ids": ids, **labels}


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_keeps_its_largest_id(tmp_path, dtype):
    largest = 2**24 if dtype.startswith("float") else np.iinfo(dtype).max
    assert contents(IndexedDataset(write(tmp_path / "a", [[0, largest], []], dtype))) == [[0, largest], []]


def test_mixed_dtypes_are_read_in_one_that_holds_both(tmp_path):
    write(tmp_path / "a", [[65535]], "uint16")
    write(tmp_path / "b", [[2**31 - 1]], "int32")
    assert IndexedDataset(tmp_path).read_tokens([1, 0], [0, 0], [1, 1]).tokens.tolist() == [2**31 - 1, 65535]


def test_the_sequence_view_has_an_item_for_each_sequence(tmp_path):
    with IndexedWriter(tmp_path / "a", "uint16") as writer:
        writer.add_document([1, 2, 3], [2, 1], modes=[0, 1])
        writer.add_document([4])
    dataset = IndexedDataset(tmp_path / "a", unit="sequence")
    assert contents(dataset) == [[1, 2], [3], [4]]
    assert dataset.index_files[0].modes.tolist() == [0, 1, 0]
    assert contents(IndexedDataset(tmp_path / "a")) == [[1, 2, 3], [4]]


def test_offsets_and_documents_reach_past_four_gigabytes(tmp_path):
    most = 2**31 - 1
    prefix = write_index(tmp_path / "sparse", [most, most, most, 3], [0, 3, 4])
    patch(f"{prefix}.bin", 6 * most - 2, np.array([6, 7, 8, 9], "<u2").tobytes())
    dataset = IndexedDataset(prefix)
    assert dataset.metadata(np.arange(2)).tokens.tolist() == [3 * most, 3]
    assert dataset.read_tokens([1, 0], [0, 3 * most - 2], [3, 3 * most]).tokens.tolist() == [7, 8, 9, 0, 6]
    assert dataset.largest_token_id(100) == (9, False)


def test_opening_a_billion_documents_allocates_next_to_nothing(tmp_path):
    count = 10**9
    with open(tmp_path / "a.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        file.seek(34 + 20 * count)
        file.write(struct.pack("<q", count))
    (tmp_path / "a.bin").touch()
    tracemalloc.start()
    dataset = IndexedDataset(tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset) == count
    assert peak < 1 << 20


@pytest.mark.parametrize("shards", [300, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_many_shards_need_no_open_files(tmp_path, shards):
    index = (tmp_path / f"{write(tmp_path / '0000', [[0, 0], [0]])}.idx").read_bytes()
    for number in range(1, shards):
        (tmp_path / f"{number:04}.idx").write_bytes(index)
        (tmp_path / f"{number:04}.bin").write_bytes(np.full(3, number, "<u2").tobytes())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        dataset = IndexedDataset(tmp_path)
        order = np.random.default_rng(0).permutation(2 * shards)
        tokens = dataset.read_tokens(order, np.zeros_like(order), np.ones_like(order)).tokens
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tokens.tolist() == (order // 2).tolist()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux lists a process's mappings there")
def test_closing_unmaps_and_a_later_read_or_a_copy_opens_again(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    dataset = IndexedDataset(write(tmp_path / "a", [[1] * 50_000, [2]]))
    assert is_mapped()
    assert len(pickle.dumps(dataset)) < 5000
    assert pickle.loads(pickle.dumps(dataset))[1]["input_ids"].tolist() == [2]
    dataset.close()
    assert not is_mapped()
    assert dataset[1]["input_ids"].tolist() == [2]


def test_a_pair_replaced_while_closed_is_refused(tmp_path):
    dataset = IndexedDataset(write(tmp_path / "a", [[1, 2]]))
    dataset.close()
    write(tmp_path / "a", [[1, 2, 3]])
    with pytest.raises(DataError, match="changed"):
        dataset[0]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "a", [[1], [2]])
    write(tmp_path / "empty", [])
    write(tmp_path / "v1.5" / "b.c", [[3], [4]])
    return tmp_path


@pytest.mark.parametrize(
    ("path", "tokens"),
    [
        *[(name, [1, 2]) for name in ("a", "a.bin", "a.idx", "*.bin", "[a]", "a*")],
        *[(name, [3, 4]) for name in ("v1.5", "v1.5/", "v1.5/b.c", "v*", "*/*.idx")],
        *[(name, [1, 2, 3, 4]) for name in (".", "**", "**/*.idx", "*")],
        (["v1.5", "empty", "a"], [3, 4, 1, 2]),
        ({"train": "v1.5", "valid": "a"}, [3, 4]),
    ],
)
def test_every_way_of_naming_pairs_finds_them(folder, monkeypatch, path, tokens):
    monkeypatch.chdir(folder)
    assert contents(IndexedDataset(path)) == [[token] for token in tokens]


def test_wrong_paths_say_what_is_wrong(folder, monkeypatch):
    monkeypatch.chdir(folder)
    os.symlink("v1.5", "link")
    (folder / "raw.jsonl").write_text("{}")
    for path, kind, message in [
        (["a", "a.bin"], ConfigError, "twice"),
        (["v1.5", "link"], ConfigError, "twice"),
        ([0.3, "a"], ConfigError, "data=blend"),
        ([], ConfigError, "must be a prefix"),
        ("b", DataError, "matches nothing"),
        ("raw.jsonl", DataError, "data=text"),
        ("empty", DataError, "holds no documents"),
    ]:
        with pytest.raises(kind, match=message):
            IndexedDataset(path)
    os.remove("a.idx")
    with pytest.raises(DataError, match=r"a\.idx is missing"):
        IndexedDataset(".")


def test_splits_cut_the_documents_of_all_files_in_order(folder):
    parts = [IndexedDataset(folder, split=[1, 2, 1], split_name=name) for name in ("train", "valid", "test")]
    assert [contents(part) for part in parts] == [[[1]], [[2], [3]], [[4]]]
    assert parts[1].origin(1) == (str(folder / "v1.5" / "b.c.bin"), 1, None)
    assert len({part.fingerprint() for part in parts}) == 3
    assert parts[0].largest_token_id() == (4, True)
    with pytest.raises(EmptySplitError):
        IndexedDataset(folder, split_name="valid")


def test_the_fingerprint_follows_the_documents_and_not_the_files(folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    same, changed = write(other / "same", [[1], [2], [3], [4]], "int32"), write(other / "changed", [[1], [2], [3], [5]])
    assert IndexedDataset(folder).fingerprint() == IndexedDataset(same).fingerprint() == "0bd7d3ac8350618214681e0b"
    assert IndexedDataset(changed).fingerprint() != IndexedDataset(same).fingerprint()


def test_reads_outside_the_data_are_refused(folder):
    dataset = IndexedDataset(folder, split=[1, 1])
    for index, start, stop in [(2, 0, 1), (-1, 0, 1), (0, 0, 2), (0, -1, 1), (0, 1, 0)]:
        with pytest.raises(IndexError):
            dataset.read_tokens([index], [start], [stop])


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("bin", lambda data: data[:-2], r"a\.bin is truncated"),
        ("bin", lambda data: data + b"ab", r"a\.bin does not match"),
        ("idx", lambda data: data[:-1], r"a\.idx is truncated"),
        ("idx", lambda data: data[:20], r"a\.idx is truncated"),
        ("idx", lambda data: b"", r"a\.idx is truncated"),
        ("idx", lambda data: data + b"abc", r"a\.idx is damaged"),
        ("idx", lambda data: b"TNTIDX" + data[6:], "not a Megatron index"),
        ("idx", lambda data: data[:9] + b"\2" + data[10:], "index version 2"),
        ("idx", lambda data: data[:17] + b"\x09" + data[18:], "9 is not the code of a dtype"),
        ("idx", lambda data: data[:-10] + bytes(8) + data[-2:], "do not run from sequence 0 to 2"),
        ("mask", lambda data: data[:-1], r"a\.mask is truncated"),
        ("mask", lambda data: b"", "not a loss mask"),
        ("mask", lambda data: data[:8] + b"\2" + data[9:], "mask version 2"),
        ("mask", lambda data: data[:24] + b"\5" + data[25:], r"a\.mask does not match"),
    ],
)
def test_a_truncated_or_mismatched_pair_is_refused_at_opening(tmp_path, ending, change, message):
    with IndexedWriter(tmp_path / "a", "uint16") as writer:
        writer.add_documents([1, 2, 3], [2, 1], mask=[0, 1, 1])
    file = tmp_path / f"a.{ending}"
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(DataError, match=message):
        IndexedDataset(tmp_path / "a")


def test_no_flipped_bit_of_the_lengths_or_offsets_gives_a_wrong_document(tmp_path):
    documents = [[1, 2, 3], [4, 5], [], [6, 7, 8, 9], [10]]
    prefix = write(tmp_path / "a", documents)
    good = (tmp_path / "a.idx").read_bytes()
    for at in range(34, 34 + 12 * len(documents)):
        for bit in (0, 1, 2, 7):
            patch(f"{prefix}.idx", at, bytes([good[at] ^ 1 << bit]))
            with pytest.raises(DataError, match=r"a\.idx"):
                IndexedDataset(prefix).check()
            with suppress(DataError):
                dataset = IndexedDataset(prefix)
                for index, document in enumerate(documents):
                    with suppress(DataError):
                        assert dataset[index]["input_ids"].tolist() == document
        patch(f"{prefix}.idx", at, good[at : at + 1])


@pytest.mark.parametrize(
    ("entries", "wrong"), [([90], [49, 50]), ([-1], [49, 50]), ([2**62], [49, 50]), ([0] * 20, range(49, 70))]
)
def test_damaged_document_starts_are_found_when_read(tmp_path, entries, wrong):
    prefix = write_index(tmp_path / "a", [2] * 100, range(101))
    patch(f"{prefix}.idx", 34 + 1200 + 8 * 50, np.array(entries, "<i8").tobytes())
    dataset = IndexedDataset(prefix)
    assert dataset.metadata(np.arange(40)).tokens.tolist() == [2] * 40
    for index in wrong:
        with pytest.raises(DataError, match=f"damaged at document {index + 1}"):
            dataset.metadata(np.array([index]))


@pytest.mark.parametrize(("dtype", "value"), [("int16", -3), ("int64", -100), ("float32", 1.5), ("float64", np.nan)])
def test_a_value_that_is_no_token_id_is_refused(tmp_path, dtype, value):
    prefix = write(tmp_path / "a", [[1], [], [2, 3]], dtype)
    patch(f"{prefix}.bin", np.dtype(dtype).itemsize, np.array(value, dtype).tobytes())
    with pytest.raises(DataError, match=rf"Document 3 of .*a\.bin holds {value}"):
        IndexedDataset(prefix).read_tokens([0, 1, 2], [0, 0, 0], [1, 0, 2])


def test_whole_documents_are_counted_without_their_masks_and_check_compares_the_two(tmp_path):
    with IndexedWriter(tmp_path / "a", "uint16") as writer:
        writer.add_document([1, 2, 3, 4], mask=[1, 0, 1, 1])
    patch(tmp_path / "a.mask", 32, b"\0")
    dataset = IndexedDataset(tmp_path / "a")
    assert dataset.count_targets([0], [0], [4]).tolist() == [2]
    with pytest.raises(DataError, match="marks 0 targets and counts 2"):
        dataset.check()


def test_a_remote_read_is_one_call_for_ranges_even_beside_local_pairs(store, tmp_path, monkeypatch):
    write(tmp_path / "far" / "a", [[1, 2, 3], []])
    with IndexedWriter(tmp_path / "far" / "b", "int32") as writer:
        writer.add_document([70_000, 5], mask=[0, 1])
    url, storage, calls = store.upload(tmp_path / "far", "s3"), store.storage(), []
    shutil.rmtree(tmp_path / "far")
    dataset = IndexedDataset([url, write(tmp_path / "near", [[9]])], storage=storage)
    read = type(storage).read_ranges
    monkeypatch.setattr(type(storage), "read_ranges", lambda self, ranges: calls.append(ranges) or read(self, ranges))
    spans = dataset.read_tokens([2, 3, 1, 0], [0, 0, 0, 1], [2, 1, 0, 3])
    assert spans.tokens.tolist() == [70_000, 5, 9, 2, 3]
    assert spans.mask.tolist() == [False, True, True, True, True]
    assert [[(start, stop) for _, start, stop in ranges] for ranges in calls] == [[(0, 8), (2, 6)]]
    assert contents(IndexedDataset(f"{url}/a", storage=store.storage(mode="download"))) == [[1, 2, 3], []]


def test_the_real_pair_opens(shared_data):
    dataset = IndexedDataset(shared_data / "megatron")
    lengths = dataset.metadata(np.arange(len(dataset))).tokens
    assert (len(dataset), lengths.sum(), lengths.min(), lengths.max()) == (1000, 1_361_845, 193, 21_809)
    assert set(dataset.read_tokens(np.arange(1000), lengths - 1, lengths).tokens) == {4999}
    assert (dataset.vocab_size, dataset.largest_token_id()) == (None, (4999, True))


def test_a_whole_window_of_metadata_equals_what_was_written(tmp_path):
    lengths = np.arange(20_000) % 7
    masked = lengths % 2 == 1
    with IndexedWriter(tmp_path / "a", "uint16") as writer:
        writer.add_documents(np.ones(lengths.sum()), lengths, mask=np.ones(lengths.sum()), masked=masked)
    order = np.random.default_rng(0).permutation(20_000)
    metadata = IndexedDataset(tmp_path / "a").metadata(order)
    assert np.array_equal(metadata.tokens, lengths[order]) and np.array_equal(metadata.masked, masked[order])


def test_a_pair_that_has_lost_its_mask_is_refused_even_without_a_manifest(tmp_path):
    with IndexedWriter(tmp_path / "chats", "uint16") as writer:
        writer.add_document([5, 6, 7], mask=[0, 0, 1])
    (tmp_path / "chats.mask").unlink()
    with pytest.raises(DataError, match=r"chats\.mask is missing"):
        IndexedDataset(str(tmp_path / "chats"))
