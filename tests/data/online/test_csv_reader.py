import csv
import gzip
import io
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.online import text_reader as text_reader
from hyper_parallel.data.online.files import RecordFiles
from tests.data.online.reading import check_resumes, read, save, texts

CELL = st.text('a",;\t\né \0', max_size=5)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(CELL, CELL), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
    st.booleans(),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, rows, delimiter, quoting, end, chunk_bytes, compress):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows([("text", "b"), *rows])
    content = text.getvalue().encode()
    path = save(tmp_path, "a.csv.gz", gzip.compress(content)) if compress else save(tmp_path, "a.csv", content)
    with patch.object(text_reader, "CHUNK_BYTES", chunk_bytes):
        assert read(path, csv_quotes=True) == [{"text": a, "b": b} for a, b in rows if (a + b).strip()]
        check_resumes(RecordFiles(path))


@pytest.mark.parametrize(
    "content",
    [
        '\ufefftext,id\r\n"a, b\r\nc",1\r\n007,2\r\n',
        'text,id\r"a, b\rc",1\r007,2',
        ' TEXT ; Id\n"a, b\nc";1\n\n;\n007;2\n;\n',
        'sep=;\nid;text\n1;"a, b\nc"\n2;007\n',
        'Export of text, 2024\n\nid,text\n1,"a, b\nc"\n2,007\n',
        'Export,\n,\nid,text\n1,"a, b\nc"\n2,007\n',
        'id, text\n1, "a, b\nc"\n2, 007\n',
        ',text,,\n0,"a, b\nc",,\n1,007,,\n',
        'text,id\n"a, b\nc",1,\n007,2,\n',
        'text,id\n"a, b\nc",1\ntext,id\n007,2\n',
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, content):
    assert texts(save(tmp_path, "a.CSV", content)) == ["a, b\nc", "007"]


def test_cells_stay_text_however_they_look_and_however_long(tmp_path):
    cells = ["NA", "null", "1e5", "01/02/2024", "TRUE", "", '5" nail', "x" * 300_000]
    assert texts(save(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))) == cells


@pytest.mark.parametrize("content", ["sentence,labels\na,1\n", "sentence,labels\ntext,1\n"])
def test_a_missing_column_fails_at_once_and_lists_the_columns(tmp_path, content):
    with pytest.raises(ConfigError, match=r"no column text. Its columns are sentence, labels"):
        RecordFiles(save(tmp_path, "a.csv", content), columns=["text", "input_ids", "labels"])


def test_the_only_column_is_read_unless_another_was_named(tmp_path):
    path = save(tmp_path, "a.csv", "body\na\n")
    assert read(path, columns=["text"]) == [{"body": "a"}]
    with pytest.raises(ConfigError, match="Did you mean body"):
        RecordFiles(path, columns=["bdy"])


def test_a_wanted_column_that_comes_twice_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="2 columns named 'text'"):
        RecordFiles(save(tmp_path, "a.csv", "text,text\na,b\n"), columns=["text"])


@pytest.mark.parametrize("after", ['"c",3\n', "c,3\n"])
def test_an_unclosed_quote_costs_its_own_line_only(tmp_path, after):
    path = save(tmp_path, "a.csv", 'text,id\n"a,1\nb,2\n' + after)
    bad, *rest = texts(path)
    assert bad.startswith("line 2: a quoted cell is not closed")
    assert rest == ["b", "c"]
    check_resumes(RecordFiles(path))


def test_an_unclosed_quote_that_runs_past_the_size_limit_stops_the_file(tmp_path):
    with pytest.raises(DataError, match=r"line 2 of .* not closed"):
        texts(save(tmp_path, "a.csv", 'text,id\n"a,1\n' + "b,2\n" * 50), max_record_bytes=40)


def test_a_row_of_the_wrong_width_names_its_line(tmp_path):
    found = texts(save(tmp_path, "a.csv", 'text,id\n"a\nb",1\nc,d,2\ne\nf,3\n'))
    assert [text[:22] for text in found] == ["a\nb", "line 4: it has 3 cells", "line 5: it has 1 cells", "f"]


def test_options_settle_what_a_file_cannot_tell(tmp_path):
    path = save(tmp_path, "a.csv", 'Title\ntext:n\n"Hi" he said:1\n')
    options = {"columns": None, "csv_delimiter": ":", "csv_header_line": 2}
    assert "data.csv_header_line" in read(path, csv_delimiter=":", csv_header_line=1)[0]
    assert "data.csv_quotes=false" in texts(path, **options)[0]
    assert texts(path, csv_quotes=False, **options) == ['"Hi" he said']


@pytest.mark.parametrize("title", ["", "Export\n", "Export;\n;\nby month\n\n"])
def test_a_title_is_passed_over_with_a_warning_when_no_column_is_named(tmp_path, caplog, title):
    assert read(save(tmp_path, "a.csv", title + "Question ;answer\na;b\n")) == [{"Question": "a", "answer": "b"}]
    assert ("passed over" in caplog.text) == bool(title)


def test_spaces_around_quotes_are_dropped_and_those_in_a_cell_are_kept(tmp_path):
    path = save(tmp_path, "a.csv", 'text,b\n  "x, ""y"" ,\n, ""z"" " , 5" \n"a" "b",c\n')
    good, bad = read(path)
    assert good == {"text": 'x, "y" ,\n, "z" ', "b": ' 5" '}
    assert bad.startswith("line 4: a quoted cell is not closed, or has text after its end")


def test_bytes_that_are_not_utf8_spoil_only_their_own_cell(tmp_path):
    good, bad = texts(save(tmp_path, "a.csv", b'text,b\n"\xc3\xa9",\xff\n"\xff",a\n'))
    assert good == "é" and bad.startswith("line 3: it is not UTF-8")


def test_the_cell_limit_of_the_process_is_neither_felt_nor_changed(tmp_path):
    before = csv.field_size_limit(5)
    try:
        assert texts(save(tmp_path, "a.csv", f'text\n"{"x" * 300_000}"\n')) == ["x" * 300_000]
    finally:
        assert csv.field_size_limit(before) == 5
    assert before == 128 << 10


def test_a_row_that_leaves_a_cell_open_is_not_taken_for_the_header(tmp_path):
    assert read(save(tmp_path, "a.csv", 'text;\n"l\nm";a\nb;"l\nm"\n')) == [{"text": "l\nm"}, {"text": "b"}]


def test_a_quoted_name_that_holds_another_delimiter_does_not_choose_it(tmp_path):
    assert texts(save(tmp_path, "a.csv", '"text"|"a, b"\n"c"|"d"\n')) == ["c"]
