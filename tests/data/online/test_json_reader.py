import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.online import json_reader as json_reader
from hyper_parallel.data.online.files import RecordFiles
from tests.data.online.reading import check_resumes, raw_records, read, save, texts

WORDS = st.text('a"\\[]{},é\n ', max_size=6)
VALUES = WORDS | st.integers() | st.none() | st.lists(WORDS | st.dictionaries(WORDS, WORDS, max_size=2), max_size=2)


@settings(max_examples=80)
@given(
    st.lists(st.dictionaries(WORDS, VALUES, min_size=1, max_size=3), max_size=4),
    st.sampled_from(["array", "indented array", "objects", "lines"]),
    st.sampled_from(["a.json", "a.jsonl"]),
    st.sampled_from(["", "\ufeff", "\n "]),
    st.integers(1, 20),
)
def test_every_layout_gives_the_records_under_either_ending(tmp_path, records, layout, name, lead, chunk_bytes):
    text = {
        "array": json.dumps(records),
        "indented array": json.dumps(records, indent=1, ensure_ascii=False).replace("\n", "\r\n"),
        "objects": "\n".join(json.dumps(record, indent=2) for record in records),
        "lines": "\n".join(map(json.dumps, records)),
    }[layout]
    path = save(tmp_path, name, lead + text)
    with patch.object(json_reader, "CHUNK_BYTES", chunk_bytes):
        assert read(path, block_bytes=16) == records
        files = RecordFiles(path, block_bytes=16)
        check_resumes(files)
        if layout != "lines":
            assert [files.origin(raw).record for raw in raw_records(files)] == list(range(1, len(records) + 1))


def test_records_keep_their_own_shape(tmp_path):
    records = [{"text": "1.0", "tools": [{"a": None}, {"b": 2}]}, {"text": "2024-01-02", "late": True}]
    assert read(save(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records))), columns=["text"]) == records


def test_keys_match_in_any_case_unless_two_could_be_meant(tmp_path):
    path = save(tmp_path, "a.jsonl", '{" Text": "a"}\n{"TEXT": "x", "text": "b"}\n{"TEXT": "x", "Text": "y"}')
    assert read(path, columns=["text"]) == [{"text": "a"}, {"TEXT": "x", "text": "b"}, {"TEXT": "x", "Text": "y"}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("\0\0\x1b[2J" + "x" * 5000, r"near '\x00\x00\x1b[2J"),
        ('"bare"', "must be a JSON object"),
        ('{"text": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ('{"text": ' + "[" * 100_000, "nested more than 100"),
        (r'{"text": "\ud83d alone"}', "half of a surrogate pair"),
        ('{"text": ' + "9" * 5000 + "}", "thousands of digits"),
    ],
    ids=lambda value: value[:12].encode("unicode_escape").decode(),
)
def test_a_bad_line_is_one_bad_record_with_a_short_printable_message(tmp_path, line, cause):
    a, bad, b = texts(save(tmp_path, "a.jsonl", '{"text": "a"}\n\n' + line + '\n{"text": "\\ud83d\\ude00\\u0000"}'))
    assert (a, b) == ("a", "😀\0")
    assert bad.startswith("line 3: ") and cause in bad
    assert bad.isprintable() and len(bad) < 200


def test_a_bad_element_of_an_array_is_one_bad_record(tmp_path):
    found = texts(save(tmp_path, "a.json", '[{"text": "a"}, 12, "x", {"text": oops}, null, {"text": "b"},]'))
    assert [text.partition(":")[0] for text in found] == ["a", "record 2", "record 3", "record 4", "record 5", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"text": "a"}', "cut short"),
        ('[{"text": "a"}, {"text": "b', "record 2: .*cut short"),
        ('[{"text": "a},\n{"text": "b"}]', "record 1: a quote is not closed"),
        ('[{"text": "a"}}, {"text": "b"}]', "never opened"),
        ('[{"text": "a"}] more', "follows the end"),
    ],
)
def test_broken_brackets_stop_the_file_and_swallow_nothing(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, "a.json", text))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_wrapper_object_is_named_as_the_cause(tmp_path, indent):
    path = save(tmp_path, "a.json", json.dumps({"version": 1, "docs": [{"text": "a"}] * 9}, indent=indent))
    assert "wraps a list of records under 'docs'" in texts(path)[0]
    assert "may wrap" in texts(path, max_record_bytes=50)[0]
    assert "under 'data'" in read(save(tmp_path, "b.json", json.dumps({"data": [{"a": 1}]}, indent=indent)))[0]
    assert read(save(tmp_path, "c.json", json.dumps({"messages": [{"a": 1}]}, indent=indent))) == [
        {"messages": [{"a": 1}]}
    ]
