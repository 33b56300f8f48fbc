import cProfile
import os
import pickle
import pstats
import shutil
from dataclasses import astuple, dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.online.blocks import ReadOptions
from hyper_parallel.data.online.files import FileBlock, RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.splits import split_paths
from hyper_parallel.data.storage import Storage
from tests.data.online.reading import raw_records, read, save, texts
from tests.object_store import store as store

ROWS = {
    "text/c4_demo.jsonl": 300,
    "text/wiki_demo.txt": 30,
    "text/cc_en_head-0174.jsonl.gz": 10,
    "text/web_en.parquet": 100,
    "text/commoncrawl_wide.parquet": 100,
    "text/banking77_test.csv": 3080,
    "chat/retail_tool_calls.jsonl": 103,
    "chat/kto_en_demo.json": 300,
    "chat/glaive_toolcall_en_demo.json": 300,
    "chat/glaive_toolcall_zh_demo.json": 300,
    "chat/gsm8k_test.jsonl": 1319,
    "chat/self_instruct_human.jsonl": 427,
    "chat/t0_ropes_prompt_completion.jsonl": 200,
}


@pytest.mark.parametrize("name", ROWS)
def test_real_files_give_their_row_counts(shared_data, name):
    records = read(shared_data / name, block_bytes=50_000)
    assert len(records) == ROWS[name]
    assert all(isinstance(record, dict) for record in records)


def test_blocks_places_and_offsets_are_pinned(tmp_path):
    save(tmp_path, "a.txt", "ab\n\ncdef\ng")
    save(tmp_path, "b.txt", "")
    save(tmp_path, "c.csv", "text\nh\n")
    files = pickle.loads(pickle.dumps(RecordFiles(tmp_path, block_bytes=4)))
    assert list(files.blocks) == [
        FileBlock(0, 0, 4, 4),
        FileBlock(0, 4, 8, 4),
        FileBlock(0, 8, 10, 2),
        FileBlock(2, 0, 7, 7),
    ]
    found = [[(raw.place, offset) for raw, offset in files.read_block(block)] for block in files.blocks]
    assert found == [[(0, 3)], [(4, 9)], [(9, 10)], [(5, 7)]]


def test_the_blocks_of_a_huge_file_are_found_without_reading_it(tmp_path):
    path = save(tmp_path, "a.jsonl", '{"text": "a"}\n')
    os.truncate(path, 1 << 40)
    files = RecordFiles(path)
    assert len(files.blocks) == 1 << 18
    assert list(files.read_block(files.blocks[-2])) == []


def test_a_folder_passes_over_what_is_not_data_and_says_so_when_unsure(tmp_path, caplog):
    for name in ["b/2.txt", "_1.txt", ".hidden.txt", "README.md", "LICENSE.txt", "_SUCCESS", "cat.JPG", "part-0"]:
        save(tmp_path / ".cache", name, name)
    assert texts(tmp_path / ".cache") == ["_1.txt", "b/2.txt"]
    assert "part-0" in caplog.text and "LICENSE.txt" in caplog.text and "README" not in caplog.text


@pytest.mark.parametrize("name", ["b.jsonl.bz2", "b.xlsx", "b.parquet.gz", "b.jsonl.1"])
def test_data_that_cannot_be_read_is_never_passed_over(tmp_path, name):
    save(tmp_path, "a.txt", "a")
    for path in (tmp_path, save(tmp_path, name, "b")):
        with pytest.raises(ConfigError, match=name):
            RecordFiles(path)


def test_a_list_keeps_its_order_and_refuses_gaps_and_repeats(tmp_path):
    a, b = save(tmp_path, "a.txt", "a"), save(tmp_path, "b.txt", "b")
    assert texts([b, tmp_path / "a*"]) == ["b", "a"]
    with pytest.raises(DataError, match=r"c\* matches no file"):
        RecordFiles([a, tmp_path / "c*"])
    with pytest.raises(ConfigError, match="twice"):
        RecordFiles([a, tmp_path])


def test_a_folders_held_out_files_are_left_out_and_named(tmp_path, caplog):
    save(tmp_path, "train-0.txt", "a")
    save(tmp_path, "test-0.txt", "b")
    assert texts(tmp_path) == ["a"] and "left out 1 files that are named for another split" in caplog.text


def test_folders_saved_by_datasets_give_their_rows_and_keep_splits_apart(tmp_path):
    import datasets

    rows = [{"text": "a", "tools": [{"x": 1}]}, {"text": "b", "tools": [{"y": 2}]}, {"text": "c", "tools": []}]
    dataset = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "mapped"})
    assert read(tmp_path / "train") == rows
    with pytest.raises(ConfigError, match=r"DatasetDict, whose splits \(test, train\)"):
        RecordFiles(tmp_path)
    (tmp_path / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match="which is missing"):
        RecordFiles(tmp_path / "train")


def test_moving_keeps_the_fingerprint_and_touching_changes_the_cache_key(tmp_path):
    (tmp_path / "old").mkdir()
    path = save(tmp_path / "old", "a.csv", "text\na\n")
    before = RecordFiles(path)
    fingerprint, key = before.fingerprint(), before.cache_key()
    assert RecordFiles(path, csv_quotes=False).fingerprint() != fingerprint
    moved = shutil.move(tmp_path / "old", tmp_path / "new") / "a.csv"
    assert RecordFiles(moved).cache_key() == key
    os.utime(moved, ns=(1, 1))
    assert RecordFiles(moved).fingerprint() == fingerprint
    assert RecordFiles(moved).cache_key() != key


def test_a_path_for_each_split_is_read_whole():
    paths = {"train": "a", "valid": ["b"]}
    assert split_paths(paths, None, "valid") == (["b"], None, "train")
    assert split_paths("a", [9, 1], "valid") == ("a", [9, 1], "valid")
    with pytest.raises(EmptySplitError):
        split_paths(paths, None, "test")
    with pytest.raises(ConfigError, match="Did you mean valid"):
        split_paths({"validation": "a"}, None, "train")
    with pytest.raises(ConfigError, match="nothing to divide"):
        split_paths(paths, [9, 1], "train")


@pytest.mark.parametrize(
    "option", [{"max_record_bytes": 0}, {"csv_delimiter": "::"}, {"csv_header_line": 9}, {"csv_quotes": "no"}]
)
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises(ConfigError, match=f"data.{next(iter(option))}"):
        raw_records(RecordFiles(save(tmp_path, "a.csv", "text\na\n"), **option))


def test_an_object_store_gives_the_same_blocks_and_records_as_a_disk(tmp_path, store):
    folder, table = tmp_path / "corpus", pa.table({"text": ["e", "f", "g"]})
    save(folder, "1.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    save(folder, "2.txt.zst", pa.compress(b"c\n", "zstd", asbytes=True))
    save(folder, "3.csv", "text\nd\n")
    save(folder, "README.md", "words")
    pq.write_table(table, folder / "4.parquet", row_group_size=2)
    with pa.ipc.new_file(folder / "5.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    local = RecordFiles(folder, block_bytes=16)
    remote = RecordFiles(store.upload(folder, "s3"), storage=store.storage(), block_bytes=16)
    assert list(remote.blocks) == list(local.blocks)
    assert raw_records(remote) == raw_records(local)
    assert remote.fingerprint() == local.fingerprint()
    records = IndexedRecords(remote, tmp_path / "cache")
    assert "".join(records[index]["text"] for index in range(len(records))) == "abcdefgefg"


def test_a_new_read_option_changes_no_fingerprint_until_it_is_set(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class LaterOptions(ReadOptions):
        encoding: str = "utf-8"

    def keys(**later):
        files = RecordFiles(path)
        files.options = LaterOptions(*astuple(files.options), **later)
        return files.fingerprint(), files.cache_key()

    path = save(tmp_path, "a.csv", "text\na\n")
    monkeypatch.setattr(Storage, "version", lambda *_: "1")
    released = "3ec61f475130bd37ec9183b1", "ae715dddabb43ae3dc8fe706"
    assert (RecordFiles(path).fingerprint(), RecordFiles(path).cache_key()) == keys() == released
    assert not set(keys(encoding="latin-1")) & set(released)


def test_json_named_like_a_note_is_read_by_its_glob_and_named_when_a_folder_passes_it_over(tmp_path, caplog):
    stems = ["a", "citation", "license", "notice"]
    for stem in [*stems, "dataset_info"]:
        save(tmp_path, f"{stem}.json", f'{{"text": "{stem}"}}')
    for pattern in ("*.json", "**/*.json", "*.json*"):
        assert texts(tmp_path / pattern) == stems
    assert not caplog.text
    assert texts(tmp_path) == ["a"]
    assert all(words in caplog.text for words in ("3 files", "citation.json", "license.json", "notice.json"))


def test_every_file_that_a_folder_passes_over_is_counted(tmp_path, caplog):
    for name in ["a.txt", "_temporary/b.txt", "README.md", "cat.png", "_SUCCESS"]:
        save(tmp_path, name, "a")
    with caplog.at_level("INFO", logger.name):
        assert texts(tmp_path) == ["a"]
    assert "_temporary/b.txt" in caplog.text and "3 files that hold no records" in caplog.text


def test_ten_times_the_files_take_ten_times_the_work_to_list_fingerprint_and_index(tmp_path):
    def calls(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            (folder / f"{number}.jsonl").write_text(f'{{"text": "{number}"}}\n')
        with cProfile.Profile() as profile:
            records = IndexedRecords(RecordFiles(folder), str(tmp_path / "cache"))
            assert records.first_records()[-1] == len(records.read(range(count))) == count
        return pstats.Stats(profile).total_calls

    calls(1)  # so that imports are not counted
    assert calls(400) < 10.5 * calls(40)
