import gzip
import os
import pickle
import shutil
import tracemalloc
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError, EmptyDataError, StateError, UserError
from hyper_parallel.data.indexed import token_index
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.text.build_dataset import build_indexed_text_dataset
from hyper_parallel.tasks.cli import run_job
from tests.data.indexed.test_reader import contents, patch, write
from tests.data.indexed.token_files import EOD, WRITERS, datatrove, documents, dolma, llmc, nanogpt, numpy
from tests.object_store import store as store
from tests.tasks.configs import compose

DOCUMENTS = documents()
TOKENS = sum(map(len, DOCUMENTS))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "corpus [1]").mkdir()
    return tmp_path / "corpus [1]"


@pytest.fixture
def read(tmp_path):
    return lambda path, **options: build_indexed_text_dataset(path=path, cache_dir=str(tmp_path / "cache"), **options)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_is_the_dataset_that_our_own_is(tmp_path, folder, read, monkeypatch, writer, dtype):
    monkeypatch.setattr(token_index, "_LOCAL_BYTES", 64)
    wanted = [*DOCUMENTS, [np.iinfo(dtype).max % 300_000, EOD]]
    options = writer(folder / "a", wanted[:15], dtype) | writer(folder / "b", wanted[15:], dtype)
    before = sorted(folder.iterdir())
    dataset = read(folder, **options)
    assert contents(dataset) == contents(pickle.loads(pickle.dumps(dataset))) == wanted
    assert dataset.fingerprint() == read(write(tmp_path / "own", wanted, "int32")).fingerprint()
    origin = dataset.origin(16)
    assert origin.record == 2 and origin.file.startswith(f"{folder}/b.")
    assert sorted(folder.iterdir()) == before
    dataset.check()


def test_the_files_that_the_real_tools_wrote(shared_data, read):
    shuffled, first = (contents(read(shared_data / "tokens" / name)) for name in ("datatrove", "dolma"))
    assert (len(shuffled), sum(map(len, shuffled)), len(first)) == (300, 161_482, 100)
    assert {each[-1] for each in shuffled} == {EOD} and all(each in shuffled for each in first)


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize(("writer", "ending"), [(datatrove, ".ds"), (dolma, ".npy"), (llmc, ".bin")])
def test_every_way_of_naming_a_file_finds_its_index(folder, read, monkeypatch, writer, ending, case):
    options = writer(folder / "a", DOCUMENTS)
    for file in list(folder.iterdir()):
        file.rename(folder / f"a{case(file.name[1:])}")
    monkeypatch.chdir(folder)
    name = f"a{case(ending)}"
    for path in [".", "*", name, folder / name, f"*{case(ending)}", f"{name[:-1]}?", *["a"] * (case is str.lower)]:
        assert contents(read(path, **options)) == DOCUMENTS, path
    with pytest.raises(ConfigError, match="twice"):
        read([".", name], **options)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_indexes_and_metadata_may_have_any_line_end_and_a_byte_order_mark(folder, read, end):
    datatrove(folder / "a", DOCUMENTS)
    (folder / "a.ds.metadata").write_bytes(
        b"\xef\xbb\xbf" + end.join([b"C:\\a|b\\gpt2|2", b"%d" % TOKENS, b"1 kT", b""])
    )
    dolma(folder / "b", DOCUMENTS)
    text = b"\xef\xbb\xbf" + gzip.decompress((folder / "b.csv.gz").read_bytes()).replace(b"\r\n", end) + end
    (folder / "b.csv.gz").write_bytes(gzip.compress(text[:50]) + gzip.compress(text[50:]))
    shutil.copy(folder / "b.npy", folder / "c.npy")
    (folder / "c.csv").write_bytes(text.rstrip())
    assert contents(read(folder)) == DOCUMENTS * 3
    (folder / "c.csv").write_bytes(text.decode("utf-8-sig").encode("utf-16"))
    with pytest.raises(DataError, match=r"c\.csv .* not UTF-8"):
        read(folder)


def test_a_width_or_an_end_token_that_the_file_does_not_settle_is_asked_for(folder, read):
    nanogpt(folder / "narrow", [*DOCUMENTS, [1, EOD, 2][: 2 + TOKENS % 2]])
    nanogpt(folder / "wide", DOCUMENTS, "uint32")
    llmc(folder / "headed", DOCUMENTS)
    dolma(folder / "lone", DOCUMENTS)
    (folder / "lone.csv.gz").unlink()
    for name, options, message in [
        ("narrow", {"eod_id": EOD}, r"narrow\.idx is missing.*set data\.token_dtype"),
        ("lone", {"eod_id": EOD}, r"lone\.csv\.gz is missing.*set data\.token_dtype"),
        ("narrow", {"token_dtype": "uint16"}, r"narrow\.bin has no index.*Set data\.eod_id"),
        ("narrow", {"token_dtype": "uint32", "eod_id": EOD}, r"narrow\.bin does not hold uint32"),
        ("wide", {"token_dtype": "uint16", "eod_id": EOD}, r"wide\.bin does not hold uint16"),
        ("headed", {"token_dtype": "uint32", "eod_id": EOD}, r"headed\.bin says that it holds uint16"),
        ("headed", {"eod_id": 128_000}, r"occurs nowhere in .*headed\.bin"),
        ("headed", {"eod_id": -1}, r"data\.eod_id=-1"),
        ("headed", {"eod_id": "<eos>"}, "must be an integer"),
        ("headed", {"token_dtype": "float32"}, "is not one of"),
    ]:
        with pytest.raises(UserError, match=message):
            read(folder / name, **options)
    assert contents(read(folder / "lone", token_dtype="uint32", eod_id=EOD)) == DOCUMENTS


def test_documents_end_at_the_end_token_with_each_row_and_with_the_file(folder, read, monkeypatch):
    monkeypatch.setattr(token_index, "_LOCAL_BYTES", 8)
    ids = np.array([9, 1, 2, 9, 9, 3, 4, 5, 6], np.uint16)
    for name, array in {"flat": ids, "rows": ids.reshape(3, 3), "column": ids[:, None]}.items():
        np.save(folder / name, array)
    for name in ("flat", "column"):
        assert contents(read(folder / name, eod_id=9)) == [[9], [1, 2, 9], [9], [3, 4, 5, 6]]
        assert contents(read(folder / name, eod_id="none")) == [ids.tolist()]
    assert contents(read(folder / "rows", eod_id=9)) == [[9], [1, 2], [9], [9], [3], [4, 5, 6]]
    assert contents(read(folder / "rows", eod_id="none")) == ids.reshape(3, 3).tolist()


def test_a_loss_file_says_which_tokens_are_targets(folder, read, monkeypatch):
    monkeypatch.setattr(token_index, "_LOCAL_BYTES", 8)
    datatrove(folder / "a", [[1, 2, 3], [4, 5, 6, 7, 8, 9], [10, 11]])
    (folder / "a.ds.loss").write_bytes(bytes([1, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1]))
    dataset = read(folder / "a.ds")
    assert ["labels" in dataset[index] for index in range(3)] == [False, True, False]
    assert dataset[1]["labels"].tolist() == [-100, -100, 6, 7, 8, -100]
    dataset.check()
    for content in (bytes(10), bytes(10) + b"\7"):
        (folder / "a.ds.loss").write_bytes(content)
        with pytest.raises(DataError, match=r"a\.ds\.loss"):
            read(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.npy", np.ones(4), "holds float64"),
        ("b.npy", np.array([{}]), "holds object"),
        ("b.npy", np.ones((2, 2, 2), int), "has the shape"),
        ("b.npy", np.ones(4, ">u2"), "is big-endian"),
        ("b.npy", np.ones((2, 3), int).T, "is big-endian, in Fortran order"),
        ("labels_mask_part_0.npy", b"\1\1", "holds labels or a mask"),
        ("b.bin", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("b.bin", b"PK\3\4", "is a zip archive"),
        ("b.bin", np.int32(20240522).tobytes(), "is an evaluation set"),
        ("b.ds.zst", b"", "is compressed"),
        ("b.ds.index", b"", "is there"),
        ("b.IDX", b"", "and its .bin are read as a pair only"),
    ],
)
def test_what_is_not_tokens_is_refused_by_name(folder, read, name, content, message):
    datatrove(folder / "a", DOCUMENTS)
    (folder / name).write_bytes(content) if isinstance(content, bytes) else np.save(folder / name, content)
    with pytest.raises(DataError, match=f"{name} {message}"):
        read(folder, token_dtype="uint16", eod_id=EOD)


def olmo_sft(folder, part=0, mask_name="labels_mask", save=np.ndarray.tofile):
    """Writes DOCUMENTS as open-instruct does, with each one's last token as its only target."""
    dolma(folder / f"token_ids_part_{part:04}", DOCUMENTS, "uint32")
    mask = np.concatenate([np.arange(len(each)) == len(each) - 1 for each in DOCUMENTS])
    save(mask, folder / f"{mask_name}_part_{part:04}.npy")


def targets(path, tmp_path, **options):
    dataset = build_indexed_text_dataset(path=str(path), cache_dir=str(tmp_path / "cache"), **options)
    indices = np.arange(len(dataset))
    samples = dataset.read(indices, np.zeros_like(indices), dataset.metadata(indices).tokens)
    return [[id for id in sample.get("labels", sample["input_ids"])[1:].tolist() if id != -100] for sample in samples]


LAST_TOKENS = [list(each[1:][-1:]) for each in DOCUMENTS]


@pytest.mark.parametrize("entry", [".", "token_ids_part_*.npy", "*.npy"])
def test_olmos_label_masks_are_found_however_its_tokens_are_named(folder, tmp_path, monkeypatch, entry):
    monkeypatch.chdir(folder)
    olmo_sft(folder)
    olmo_sft(folder, 1, "label_mask", lambda mask, path: np.save(path, mask))
    assert targets(entry, tmp_path) == LAST_TOKENS * 2
    assert targets(folder / "token_ids_part_0001.npy", tmp_path) == LAST_TOKENS


@pytest.mark.parametrize("dtype", ["uint16", "int64"])
def test_a_mask_goes_with_tokens_that_have_a_header(folder, tmp_path, dtype):
    olmo_sft(folder)
    np.save(folder / "token_ids_part_0000.npy", np.concatenate(DOCUMENTS).astype(dtype))
    assert targets(folder, tmp_path) == LAST_TOKENS


def test_a_label_mask_that_is_missing_short_or_wide_is_refused(folder, tmp_path):
    olmo_sft(folder)
    olmo_sft(folder, 1)
    mask = folder / "labels_mask_part_0001.npy"
    for spoil, message in [
        (lambda: os.truncate(mask, TOKENS - 1), "not one for each of"),
        (lambda: np.save(mask, np.ones(TOKENS, np.int32)), "holds int32"),
        (mask.unlink, r"token_ids_part_0001\.npy has no loss mask"),
    ]:
        spoil()
        with pytest.raises(DataError, match=message):
            targets(folder / "token_ids_part_0001.npy", tmp_path)


def test_a_file_or_an_index_cut_in_half_is_not_taken_for_another_width(folder, read):
    even = [each[:-1] * 50 for each in DOCUMENTS[:1]] * 2
    dolma(folder / "a", even, "uint32")
    os.truncate(folder / "a.npy", os.path.getsize(folder / "a.npy") // 2)
    datatrove(folder / "b", even, "uint16")
    os.remove(folder / "b.ds.metadata")
    assert contents(read(folder / "b")) == even
    os.truncate(folder / "b.ds.index", 8)
    for name in ("a.npy", "b.ds"):
        with pytest.raises(DataError, match=f"{name} has the size of .* truncated"):
            read(folder / name)


def test_what_may_be_a_mistake_is_said(tmp_path, folder, read, logged):
    datatrove(folder / "train", [[1, 2], [], [3]])
    datatrove(folder / "val", DOCUMENTS)
    (folder / "unused.npy").write_bytes(bytes(4000))
    (folder / "unused.csv.gz").write_bytes(gzip.compress(b""))
    (folder / "void.bin").write_bytes(np.pad(np.array([20240520, 1, 0], "<i4"), (0, 253)).tobytes())
    llmc(folder / "with", DOCUMENTS)
    llmc(folder / "without", [[1, 2, 3]])
    assert len(read(folder, eod_id=EOD)) == 3 + len(DOCUMENTS) + 1
    for words in ("named for another split", "1 documents are empty", "no document in", "does not occur in"):
        assert sum(words in message for message in logged) == 1, words
    with pytest.raises(EmptyDataError):
        read(folder / "unused.npy")


def test_a_folder_of_pairs_is_read_as_pairs_alone(folder, read, logged):
    warn_once.cache_clear()
    write(folder / "a", DOCUMENTS)
    np.save(folder / "a_train_indexmap_doc_idx.npy", np.arange(3))
    datatrove(folder / "b", DOCUMENTS)
    assert contents(read(folder, eod_id=EOD, token_dtype="uint16")) == DOCUMENTS
    for words in ("passed over 1 files such as", "data.eod_id is not used", "data.token_dtype is not used"):
        assert any(words in message for message in logged), words
    assert contents(read([folder, folder / "b.ds"])) == DOCUMENTS * 2
    nanogpt(folder / "c", DOCUMENTS)
    with pytest.raises(DataError, match=r"c\.idx is missing"):
        read(folder, eod_id=EOD, token_dtype="uint16")


def test_a_file_is_indexed_once_and_again_when_it_changes(folder, read, monkeypatch):
    options, reads, read_ranges = llmc(folder / "a", DOCUMENTS), [], Storage.read_ranges
    monkeypatch.setattr(Storage, "read_ranges", lambda *given: reads.append(given) or read_ranges(*given))
    read(folder, **options)
    count = len(reads)
    assert contents(read(folder, **options)) == DOCUMENTS and len(reads) == count > 0
    llmc(folder / "a", DOCUMENTS[::-1])
    os.utime(folder / "a.bin", ns=(1, 1))
    assert contents(read(folder, **options)) == DOCUMENTS[::-1]


# The bytes of each file that are a header or an index.
PARTS = [
    (datatrove, "a.ds", 0),
    (datatrove, "a.ds.index", None),
    (datatrove, "a.ds.metadata", None),
    (dolma, "a.npy", 0),
    (dolma, "a.csv.gz", None),
    (llmc, "a.bin", 12),
    (numpy, "a.npy", 128),
]


@pytest.mark.parametrize(("writer", "name", "header"), PARTS)
@settings(max_examples=15)
@given(data=st.data())
def test_damage_names_the_file_in_bounded_memory_and_never_gives_other_tokens(
    tmp_path_factory, writer, name, header, data
):
    folder = tmp_path_factory.mktemp("damaged")
    options = writer(folder / "a", DOCUMENTS)
    size = os.path.getsize(folder / name)
    is_cut = header == 0 or data.draw(st.booleans())
    if is_cut:
        os.truncate(folder / name, data.draw(st.integers(0, size - 1)))
    else:
        at = data.draw(st.integers(0, (header or size) - 1))
        damage = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(8), b"9" * 8]))
        patch(folder / name, at, damage[: (header or size) - at])
    found = None
    with suppress(UserError):  # imports and compiling are not what is measured
        build_indexed_text_dataset(path=folder, cache_dir=str(folder / ".warm"), **options)[0]
    tracemalloc.start()
    try:
        found = contents(build_indexed_text_dataset(path=folder, cache_dir=str(folder / ".cache"), **options))
    except UserError as error:
        assert f"{folder}/{name}" in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 << 20
    if found is not None and name == "a.ds.index":
        # It has no checksum, so an end that moves between its neighbours cannot be seen.
        assert not is_cut and list(chain(*found)) == list(chain(*DOCUMENTS))
    elif found is not None:
        assert found == DOCUMENTS


def test_a_long_row_of_a_small_archive_is_refused_before_it_is_held(folder, read):
    dolma(folder / "a", DOCUMENTS)
    (folder / "a.csv.gz").write_bytes(gzip.compress(b"0,1,") + gzip.compress(b"a" * (1 << 24), 1) * 256)
    with pytest.raises(DataError, match=r"a\.csv\.gz is cut or damaged"):
        read(folder)


@pytest.fixture
def mixed(tmp_path):
    """The same documents as files of every format, and as one pair."""
    (tmp_path / "theirs").mkdir()
    for number, writer in enumerate(WRITERS):
        writer(tmp_path / "theirs" / str(number), DOCUMENTS[8 * number : 8 * number + 8], "uint16")
    write(tmp_path / "ours", DOCUMENTS)
    common = [f"cache_dir={tmp_path}/cache", "packing.seq_len=32", "dataloader.global_batch_size=2"]

    def config(path, *overrides):
        options = {"eod_id": EOD} | ({} if path == "ours" else {"token_dtype": "uint16"})
        values = {"path": path if "://" in path else tmp_path / path, **options}
        if "data=blend" not in overrides:
            return compose([*common, *(f"data.{name}={value}" for name, value in values.items()), *overrides])
        source = ",".join(f"{name}:{value}" for name, value in values.items())
        sources = [f"+data.sources.a={{type:indexed,{source}}}", "+data.sources.b={type:dummy,num_samples:9}"]
        return compose([*common, *sources, *overrides])

    return config


def plain(batches):
    return [{name: value.tolist() for name, value in batch.items()} for batch in batches]


def everything(cfg, split="train"):
    with hp.build_dataloader(cfg, split=split) as loader:
        return plain(loader)


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.split=[3,1]", "data.split_by=position"],
        ["data=blend"],
        ["data=gpt", "data.split=[3,1]", "data.eod_mask_loss=true"],
    ],
)
def test_loaders_give_the_batches_of_our_own_format_and_a_state_moves_between(mixed, overrides):
    with hp.build_dataloader(mixed("ours", *overrides)) as loader:
        start = plain(islice(loader, 4))
        state = loader.state_dict()
        rest = plain(islice(loader, 8))
    with hp.build_dataloader(mixed("theirs", *overrides)) as loader:
        assert plain(islice(loader, 4)) == start
    with hp.build_dataloader(mixed("theirs", *overrides)) as loader:
        loader.load_state_dict(state)
        assert plain(islice(loader, 8)) == rest != []


@pytest.mark.slow
def test_exclude_hash_splits_and_gpt_take_them_from_a_store_as_our_own_from_a_disk(mixed, store, tmp_path):
    url, hashed = store.upload(tmp_path / "theirs"), ["data.split=[3,1]", "data.split_by=hash"]
    theirs = "data.exclude=[{file:0.ds,record:2},{file:1.npy},{file:2.bin,record:8},{file:3.bin,record:1}]"
    ours = ",".join(f"{{file:ours.bin,record:{number}}}" for number in [2, *range(9, 17), 24, 25])
    wanted = everything(mixed("ours", *hashed, f"data.exclude=[{ours}]"))
    assert everything(mixed(url, *hashed, theirs, *store.overrides)) == wanted != everything(mixed("ours", *hashed))
    for overrides in (hashed, ["data=gpt", "data.split=[3,1]", "data.reset_position_ids=true"]):
        wanted = everything(mixed("ours", *overrides), "valid")
        assert everything(mixed(url, *overrides, *store.overrides), "valid") == wanted != []


def test_gpt_says_when_its_corpora_end_in_another_token(tmp_path, folder, logged):
    paths = [folder / "a.ds", folder / "b.ds"]
    for path in paths:
        datatrove(path.with_suffix(""), DOCUMENTS)
    options = {"path": paths, "seq_len": 32, "eod_mask_loss": True, "cache_dir": str(tmp_path / "cache")}
    build_gpt_dataset(eod_id=EOD, **options)
    assert not logged
    build_gpt_dataset(eod_id=2, **options)
    assert len(logged) == 1 and f"all end in {EOD}" in logged[0]


def test_a_state_is_refused_after_the_documents_are_cut_otherwise(mixed):
    with hp.build_dataloader(mixed("theirs")) as one, hp.build_dataloader(mixed("theirs", "data.eod_id=none")) as other:
        next(iter(one))
        with pytest.raises(StateError):
            other.load_state_dict(one.state_dict())


@pytest.mark.slow
def test_plan_inspect_and_verify_read_them(mixed, tmp_path):
    plans = [run_job(mixed(path, "task=plan", "model=none"), tmp_path / f"plan-{path}") for path in ("ours", "theirs")]
    assert plans[0]["steps"] == plans[1]["steps"] and plans[1]["tokens"] == TOKENS
    run_job(mixed("theirs", "task=inspect"), tmp_path / "inspect")
    assert "theirs/" in (tmp_path / "inspect" / "inspect.html").read_text()
    summary = run_job(mixed("theirs", "task=verify"), tmp_path / "whole")
    assert summary["fit"] and summary["tokens"] == TOKENS
    for name in ("0.ds", "2.bin"):
        os.truncate(tmp_path / "theirs" / name, 20)
    summary = run_job(mixed("theirs", "task=verify"), tmp_path / "cut")
    assert [each["count"] for each in summary["findings"]] == [2] and summary["samples"] == 24


@pytest.mark.slow
def test_a_store_gives_the_same_documents_and_its_tokens_stay_there(mixed, store, tmp_path):
    url, options = store.upload(tmp_path / "theirs"), {"eod_id": EOD, "token_dtype": "uint16"}
    storage = store.storage(cache_dir=tmp_path / "ranges")
    assert contents(build_indexed_text_dataset(path=url, storage=storage, **options)) == DOCUMENTS
    assert contents(build_indexed_text_dataset(path=f"{url}/*.ds", storage=storage)) == DOCUMENTS[:8]
    assert [file.name for file in (tmp_path / "ranges").rglob("copy-*")] == ["copy-1.csv.gz"]
    storage = store.storage(cache_dir=tmp_path / "copies", mode="download")
    assert contents(build_indexed_text_dataset(path=url, storage=storage, **options)) == DOCUMENTS
