import gzip
import os
import pickle
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from tests.data.online.reading import save


def test_every_format_is_read_by_number_and_bad_records_keep_theirs(tmp_path):
    folder = tmp_path / "corpus"
    save(folder, "1.jsonl", '\ufeff{"text": "0"}\n\noops\n{"text": "2"}')
    save(folder, "2.json", '[{"text": "3"},\n {"text": "4"}]')
    save(folder, "3.txt.gz", gzip.compress(b"5\n6\n"))
    save(folder, "4.csv", "text\n7\nx,y\n")
    pq.write_table(pa.table({"text": ["9", "10"]}), folder / "5.parquet")
    records = pickle.loads(pickle.dumps(IndexedRecords(RecordFiles(folder, block_bytes=8), tmp_path / "cache")))
    assert len(records) == 11
    for index in [10, 0, 4, 2, 9, 3, 6, 5, 7]:
        assert records[index]["text"] == str(index)
    for index in (1, 8):
        assert records.where(index).startswith("line 3 of ")
        with pytest.raises(RecordError):
            records[index]
    assert records.origin(10)[:2] == (str(folder / "5.parquet"), 2)
    with pytest.raises(IndexError):
        records[11]


def test_media_in_one_row_group_is_decoded_once_and_never_held_whole(tmp_path, monkeypatch):
    rows = [{"images": [{"bytes": bytes([n]) * 100_000}], "ids": [n, 2], "note": "a\nb"} for n in range(160)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", write_batch_size=4)
    files = RecordFiles(tmp_path / "a.parquet")
    tracemalloc.start()
    try:
        IndexedRecords(files, tmp_path / "cache")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    monkeypatch.delattr(RecordFiles, "read_block")
    records = IndexedRecords(files, tmp_path / "cache")
    for index in (159, 3, 80):
        assert rows[index].items() <= records[index].items()


def test_an_edited_file_is_indexed_again(tmp_path):
    path = save(tmp_path, "a.txt", "a\nbc\n")
    assert IndexedRecords(RecordFiles(path), tmp_path / "cache")[0]["text"] == "a"
    os.utime(save(tmp_path, "a.txt", "ab\nc\n"), ns=(1, 1))
    assert IndexedRecords(RecordFiles(path), tmp_path / "cache")[0]["text"] == "ab"
