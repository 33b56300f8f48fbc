import gzip
import json
import tracemalloc
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.online import text_reader as text_reader
from hyper_parallel.data.online.files import RecordFiles
from tests.data.online.reading import check_resumes, raw_records, save, texts

COMPRESSORS = {"gz": gzip.compress, "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@settings(max_examples=150)
@given(st.text("ab é\n\r", max_size=50), st.integers(1, 30), st.integers(1, 12), st.sampled_from([4, 100]))
def test_blocks_of_any_size_give_every_line_exactly_once(tmp_path, text, block_bytes, chunk_bytes, limit):
    lines = enumerate(text.encode().splitlines(keepends=True), 1)
    expected = [(n, line if len(line) <= limit else None) for n, line in lines if line.strip() or len(line) > limit]
    with patch.object(text_reader, "CHUNK_BYTES", chunk_bytes):
        files = RecordFiles(save(tmp_path, "a.txt", text), block_bytes=block_bytes, max_record_bytes=limit)
        found = [(files.origin(x).record, x.data if isinstance(x.data, bytes) else None) for x in raw_records(files)]
        assert found == expected
        assert sum(block.size for block in files.blocks) == len(text.encode())
        check_resumes(files)


def test_text_lines_keep_their_spaces_and_lose_marks_and_ends(tmp_path):
    path = save(tmp_path, "a.TXT", "\ufeff\r\n  007 \r\n\r\nNA\rone\u2028line\x0c\0\n\ufeffjoined")
    assert texts(path) == ["  007 ", "NA", "one\u2028line\x0c\0", "joined"]


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_an_archive_of_several_members_is_read_whole_and_resumes(tmp_path, ending):
    members = [b'{"text": "a"}\n\n{"te', b'xt": "b"}\n', b"", b'oops\n{"text": "c"}']
    path = save(tmp_path, f"a.JSONL.{ending.upper()}", b"".join(map(COMPRESSORS[ending], members)))
    a, b, bad, c = texts(path, block_bytes=4)
    assert (a, b, c) == ("a", "b", "c")
    assert bad.startswith("line 4: it is not valid JSON")
    check_resumes(RecordFiles(path))


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("kept", [0, 3, 9000, -1])
def test_a_truncated_archive_is_an_error_and_not_a_bad_record(tmp_path, ending, kept):
    whole = COMPRESSORS[ending]("".join(f"{n * n * 7919}\n" for n in range(5000)).encode())
    with pytest.raises(DataError, match=f"a.txt.{ending} is not a whole"):
        raw_records(RecordFiles(save(tmp_path, f"a.txt.{ending}", whole[:kept])))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text\nabc\n".encode("utf-16"), "Save it as UTF-8"),
        ("text\nabc\n".encode("utf-16-le"), "Save it as UTF-8"),
        (gzip.compress(b"text", mtime=0), "Add .gz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_utf8_text_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause):
        RecordFiles(save(tmp_path, name, content))


def test_a_line_in_another_encoding_is_one_bad_record(tmp_path):
    found = texts(save(tmp_path, "a.txt", "a\ncafé\nb".encode("cp1252")))
    assert found == ["a", r"line 2: it is not UTF-8 text, near 'caf\xe9\n'. Save the file as UTF-8.", "b"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.txt", "a\n%s\nb\n"),
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n{"text": "b"}\n'),
        ("a.json", '[{"text": "a"}, {"text": "%s"}, {"text": "b"}]'),
        ("a.csv", 'text\na\n"%s\nmore"\nb\n'),
    ],
)
def test_an_oversized_record_is_refused_without_being_held(tmp_path, name, form):
    path = save(tmp_path, name, form % ("x" * (12 << 20)))
    tracemalloc.start()
    try:
        a, bad, b = texts(path, max_record_bytes=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (a, b) == ("a", "b")
    assert "over data.max_record_bytes=1000" in bad
    assert peak < 6 << 20


def test_a_message_names_the_byte_where_counting_lines_would_take_long(tmp_path):
    path = save(tmp_path, "a.jsonl", json.dumps({"text": "a"}) + "\n")
    with open(path, "r+b") as file:
        file.seek(1 << 29)
        file.write(b"\noops\n")
    files = RecordFiles(path)
    ((raw, _),) = files.read_block(files.blocks[-1])
    assert files.where(raw) == f"the record at byte {(1 << 29) + 1} of {path}"


@pytest.mark.parametrize(
    ("name", "layout"), [("a.txt", "\n".join), ("a.csv", "\n".join), ("a.json", lambda rows: f"[{','.join(rows)}]")]
)
def test_records_of_a_file_of_megabytes_keep_their_numbers_in_any_order_of_asking(tmp_path, name, layout):
    rows = [json.dumps({"text": f"{number}" + "x" * 400_000}) for number in range(10)]
    files = RecordFiles(save(tmp_path, name, layout(rows)))
    raws, first = raw_records(files), 2 if name == "a.csv" else 1
    order = [4, 8, 0, 7, 3, 5, 8]
    assert [files.origin(raws[at]).record for at in order] == [at + first for at in order]
