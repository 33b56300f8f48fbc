"""Token ids in folders that Mosaic's writer wrote, in each of the forms that llm-foundry has used."""

import pickle

import numpy as np
import pytest

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from hyper_parallel.data.indexed.writer import IndexedWriter
from hyper_parallel.data.text.build_dataset import build_indexed_text_dataset
from tests.corpus import run_job, tokens_of
from tests.data.indexed.test_reader import contents
from tests.data.mds.records import EOD, LABELLED, LONG_ROW, ROWS, TEXTS
from tests.data.mds.test_records import FOLDERS, copy_of, edit_index, unpack
from tests.data.online.reading import read as records
from tests.object_store import store as store

DOCUMENTS = [part.tolist() for row in ROWS for part in np.split(row, np.flatnonzero(row == EOD) + 1) if len(part)]
NO = -100


@pytest.fixture
def read(tmp_path):
    def dataset(path, **options):
        return build_indexed_text_dataset(path=str(FOLDERS / path), cache_dir=str(tmp_path / "cache"), **options)

    return dataset


def copies(tmp_path):
    return len(list(tmp_path.rglob("tokens.bin")))


def fields(dataset):
    samples = (dataset[at] for at in range(len(dataset)))
    return [{name: np.asarray(values).tolist() for name, values in sample.items()} for sample in samples]


def write_pair(prefix):
    with IndexedWriter(prefix, "int32") as writer:
        for document in DOCUMENTS:
            writer.add_document(document)
    return prefix


@pytest.mark.parametrize("name, copied", [("tokens", 0), ("tokens_bytes", 0), ("merged", 2)])
def test_concatenated_samples_are_the_documents_that_a_pair_of_them_is(tmp_path, read, name, copied):
    dataset = read(name, eod_id=EOD)
    assert contents(dataset) == contents(pickle.loads(pickle.dumps(dataset))) == DOCUMENTS
    assert dataset.count_tokens() == ROWS.size and copies(tmp_path) == copied
    assert dataset.fingerprint() == read(write_pair(tmp_path / "ours")).fingerprint()
    assert dataset.origin(1)[:2] == (str(min((FOLDERS / name).rglob("shard.*"))), 2)
    assert contents(read(name, eod_id="none")) == ROWS.tolist()


def test_samples_are_never_taken_for_documents_unasked(read):
    with pytest.raises(ConfigError, match=r"several documents in each sample. Set data.eod_id"):
        read("tokens")
    with pytest.raises(ConfigError, match=r"data.eod_id=999 occurs nowhere"):
        read("tokens", eod_id=999)


def test_an_array_says_its_dtype_and_bytes_of_another_width_are_noticed(tmp_path, read):
    assert contents(read("tokens_wide", eod_id="none")) == [LONG_ROW.tolist()] * 2
    assert contents(read("tokens_uint16", eod_id="none", token_dtype="uint16")) == [LONG_ROW.tolist()]
    assert not copies(tmp_path)
    with pytest.raises(DataError, match=r"Sample 1 of .* read as int64; set data.token_dtype"):
        read("tokens_uint16", eod_id="none")
    with pytest.raises(DataError, match=r"every second id .* read as int32"):
        read("tokens_bytes", eod_id=EOD, token_dtype="int32")


def test_turns_train_on_their_responses_and_end_once_in_the_end_token(read):
    assert fields(read("turns", eod_id=EOD)) == [
        {"input_ids": [10, 11, 12, 13, 14, EOD], "labels": [NO, NO, NO, 13, 14, EOD]},
        {"input_ids": [20, 21, 22, EOD, 23, 24, 25, EOD], "labels": [NO, NO, 22, EOD, NO, 24, 25, EOD]},
        {"input_ids": [30, 31, 32, 33, EOD], "labels": [NO, NO, 32, 33, EOD]},
    ]
    with pytest.raises(ConfigError, match="eos_token_id"):
        read("turns")


@pytest.mark.parametrize(
    "name, eod_id, copied", [("turn_bytes", "none", 0), ("turn_bytes", EOD, 1), ("turn_arrays", "none", 1)]
)
def test_a_prompt_and_a_response_in_two_columns_are_one_turn(tmp_path, read, name, eod_id, copied):
    end = [EOD] * (eod_id == EOD)
    assert fields(read(name, eod_id=eod_id)) == [
        {"input_ids": [10, 11, 12, 13, 14, *end], "labels": [NO, NO, NO, 13, 14, *end]},
        {"input_ids": [20, 21, 22, EOD], "labels": [NO, NO, 22, EOD]},
        {"input_ids": [30, 31, 32, 33, *end], "labels": [NO, NO, 32, 33, *end]},
    ]
    assert copies(tmp_path) == copied


def test_labels_that_repeat_the_ids_are_a_mask_over_tokens_in_place(tmp_path, read):
    dataset = read("labelled", eod_id=EOD)
    assert fields(dataset) == LABELLED and not copies(tmp_path)
    assert dataset.count_targets(np.array([0, 1, 1]), np.array([0, 0, 2]), np.array([5, 9, 6])).tolist() == [2, 5, 2]
    dataset.check()
    assert fields(read("first_masked", eod_id=EOD)) == [{"input_ids": [5, EOD]}, {"input_ids": [7, 8]}]


@pytest.mark.parametrize(
    "name, message",
    [
        ("shifted", "do not shift"),
        ("tagged", "each label must be the id"),
        ("packed", "column 'position_ids'"),
        ("padded_prompt", "marks padding"),
        ("text", "data=text"),
        ("pickled", "pickled"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, message):
    with pytest.raises((ConfigError, DataError), match=message):
        read(name, eod_id=EOD)


def test_other_token_files_beside_a_dataset_are_not_passed_over(tmp_path, read):
    copy_of("tokens", tmp_path / "all" / "mds")
    write_pair(tmp_path / "all" / "ours")
    assert contents(read(tmp_path / "all", eod_id=EOD)) == DOCUMENTS * 2


def test_gpt_cuts_the_same_windows_as_from_a_pair(tmp_path):
    options = {"seq_len": 8, "eod_id": EOD, "split": None, "cache_dir": str(tmp_path / "cache")}
    paths = FOLDERS / "tokens", write_pair(tmp_path / "ours")
    theirs, ours = (fields(build_gpt_dataset(path=str(path), **options)) for path in paths)
    assert theirs == ours != []


def test_a_run_resumes_after_its_shards_are_unpacked_and_one_is_added(tmp_path, read):
    folder = copy_of("merged", tmp_path / "corpus")
    index, added = (folder / "index.json").read_bytes(), (folder / "1").rename(tmp_path / "1")
    edit_index(folder, list.pop)
    head, state = run_job(lambda: read(folder, eod_id=EOD), most=1, global_batch_size=2)
    added.rename(folder / "1")
    with pytest.raises(DataError, match="merge_index"):
        read(folder, eod_id=EOD)
    (folder / "index.json").write_bytes(index)
    unpack(folder / "0/shard.00000.mds.zstd")
    rest, _ = run_job(lambda: read(folder, eod_id=EOD), ranks=2, state=state, global_batch_size=2)
    assert tokens_of(head + rest) == sorted(ROWS.ravel().tolist())


@pytest.mark.exhaustive
def test_a_store_gives_the_same_documents_and_records(tmp_path, store):
    for name in ("tokens", "merged", "labelled", "text", "text_br"):
        copy_of(name, tmp_path / "up" / name)
    url, storage = store.upload(tmp_path / "up"), store.storage(cache_dir=tmp_path / "cache")
    for entry in ("tokens", "merged/index.json", "tokens/*.mds"):
        assert contents(build_indexed_text_dataset(path=f"{url}/{entry}", storage=storage, eod_id=EOD)) == DOCUMENTS
    assert fields(build_indexed_text_dataset(path=f"{url}/labelled", storage=storage)) == LABELLED
    assert records(f"{url}/text", storage=storage) == records(f"{url}/text_br", storage=storage) == TEXTS
    assert copies(tmp_path) == 2 and not list(tmp_path.rglob("copy-*.mds"))
