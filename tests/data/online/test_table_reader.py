import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.online.files import RecordFiles
from tests.data.online.reading import check_resumes, raw_records, read, save, texts

FORMS = pytest.mark.parametrize("form", ["parquet", "file", "stream"])


def write(folder, table, form, rows=4):
    path = folder / ("a.parquet" if form == "parquet" else "a.arrow")
    if form == "parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        with (pa.ipc.new_file if form == "file" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=rows)
    return path


@FORMS
@pytest.mark.parametrize("block_bytes", [1, 500, 1 << 20])
def test_blocks_give_every_row_once_and_resume(tmp_path, form, block_bytes):
    rows = [f"{number:03}" for number in range(14)]
    path = write(tmp_path, pa.table({"id": range(14), "Text ": rows}), form)
    assert read(path, columns=["text"], block_bytes=block_bytes) == [{"text": row} for row in rows]
    files = RecordFiles(path, block_bytes=block_bytes)
    assert [files.origin(raw).record for raw in reversed(raw_records(files))] == list(range(14, 0, -1))
    if block_bytes == 1:
        assert len(files.blocks) == (1 if form == "stream" else 4)
    check_resumes(files)


@FORMS
def test_structs_do_not_gain_the_keys_of_other_rows(tmp_path, form):
    records = [
        {"messages": [{"role": "user", "content": "a"}], "tools": [{"properties": {"city": {"type": "string"}}}]},
        {
            "messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
            "tools": [{"properties": {"n": {"min": 0}}}],
        },
        {"messages": [], "tools": None},
    ]
    assert read(write(tmp_path, pa.Table.from_pylist(records), form)) == records


@FORMS
def test_values_are_plain_enough_to_send_between_ranks(tmp_path, form):
    columns = {
        "day": ([datetime.date(2024, 1, 2)], None, "2024-01-02"),
        "time": ([1], pa.timestamp("ns"), "1970-01-01 00:00:00.000000001"),
        "price": ([decimal.Decimal("1.50")], None, "1.50"),
        "map": ([[("a", 1)]], pa.map_(pa.string(), pa.int8()), {"a": 1}),
        "kind": (["x"], pa.dictionary(pa.int8(), pa.string()), "x"),
        "json": (['{"a": null}'], pa.json_(), {"a": None}),
        "image": ([{"bytes": b"\xff", "path": None}], None, {"bytes": b"\xff"}),
    }
    table = pa.table({name: pa.array(values, kind) for name, (values, kind, _) in columns.items()})
    assert read(write(tmp_path, table, form)) == [{name: column[2] for name, column in columns.items()}]


@FORMS
@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_only_the_oversized_row_is_refused(tmp_path, form, kind):
    rows = ["a" * 20, "x" * 5000, "b" * 20]
    a, bad, b = texts(write(tmp_path, pa.table({"text": pa.array(rows, kind)}), form), max_record_bytes=1000)
    assert (a, b) == (rows[0], rows[2])
    assert bad.startswith("row 2: it is over data.max_record_bytes")


def test_nested_views_are_weighed_by_their_own_text(tmp_path):
    rows = [[{"content": f"{number:050}"}] for number in range(300)]
    table = pa.table({"text": pa.array(rows, pa.large_list(pa.struct({"content": pa.string_view()})))})
    assert texts(write(tmp_path, table, "file", rows=300), max_record_bytes=1000) == rows


def test_a_cell_that_is_not_utf8_is_one_bad_record(tmp_path):
    table = pa.table({"text": pa.array([b"a", b"\xff", b"b"]).view(pa.string())})
    assert [text[:6] for text in texts(write(tmp_path, table, "parquet"))] == ["a", "row 2:", "b"]


@FORMS
def test_a_wrong_column_fails_at_once(tmp_path, form):
    with pytest.raises(ConfigError, match=r"no column content. Its columns are id, contents. Did you mean contents"):
        RecordFiles(write(tmp_path, pa.table({"id": [1], "contents": ["a"]}), form), columns=["content"])


@FORMS
@pytest.mark.parametrize("kept", [0, -30])
def test_a_truncated_table_is_an_error(tmp_path, form, kept):
    path = write(tmp_path, pa.table({"text": ["a" * 50] * 9}), form)
    with pytest.raises(DataError, match="is not a whole"):
        read(save(tmp_path, path.name, path.read_bytes()[:kept]))


@FORMS
def test_an_empty_table_has_no_records(tmp_path, form):
    assert texts(write(tmp_path, pa.table({"text": pa.array([], pa.string())}), form)) == []


def test_a_stream_whose_writer_never_finished_draws_a_warning(tmp_path, caplog):
    path = write(tmp_path, pa.table({"text": ["12345678"]}), "stream")
    assert texts(path) == ["12345678"] and not caplog.text
    assert texts(save(tmp_path, "b.arrow", path.read_bytes()[:-8])) == ["12345678"]
    assert "b.arrow has no end-of-stream mark" in caplog.text
