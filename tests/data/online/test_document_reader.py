import gzip
from codecs import BOM_UTF8

import pytest

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from tests.data.online.reading import check_resumes, raw_records, save, texts

TEXT = "\n  one\ntwo \n \t\n\nthree\n"


@pytest.mark.parametrize("name", ["a.TXT", "a.md.gz", "Makefile"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", [b"", BOM_UTF8])
def test_documents_are_the_same_however_the_file_was_saved(tmp_path, name, end, mark):
    content = mark + TEXT.replace("\n", end).encode()
    path = save(tmp_path, name, gzip.compress(content) if name.endswith(".gz") else content)
    for document, expected, lines in (("paragraph", ["  one\ntwo ", "three"], [2, 6]), ("file", [TEXT], [1])):
        files = RecordFiles(path, document=document, block_bytes=4)
        assert texts(path, document=document) == expected
        assert [record["text"] for record in IndexedRecords(files, str(tmp_path / "cache"))] == expected
        assert [files.origin(raw).record for raw in raw_records(files)] == lines
        check_resumes(files)


def test_a_folder_gives_its_prose_and_source_code_and_names_the_rest(tmp_path, logged):
    for name in ("a.py", "b/__init__.py", "c.md", "LICENSE", "README.md", "package.json", "d.zzz"):
        save(tmp_path, name, name)
    assert texts(tmp_path, document="file") == ["a.py", "b/__init__.py", "c.md"]
    assert "passed over 4 files" in logged[0]
    assert texts(f"{tmp_path}/*.zzz", document="file") == ["d.zzz"]


def test_a_document_over_the_limit_is_one_bad_record(tmp_path):
    path = save(tmp_path, "a.txt", "one\n\n" + "long line " * 9 + "\nmore\n\nlast")
    first, bad, last = texts(path, document="paragraph", max_record_bytes=20)
    assert (first, last) == ("one", "last") and bad.startswith("line 3: it is over data.max_record_bytes")


def test_records_are_not_cut_into_documents(tmp_path):
    with pytest.raises(ConfigError, match="holds records"):
        RecordFiles(save(tmp_path, "a.jsonl", "{}"), document="file")
    with pytest.raises(ConfigError, match="Did you mean paragraph"):
        RecordFiles(save(tmp_path, "a.txt", "a"), document="paragraphs")


def test_a_csv_without_a_header_numbers_its_columns(tmp_path):
    path = save(tmp_path, "a.csv", BOM_UTF8 + b'"1","one, two"\r\n2,three\r\n')
    files = RecordFiles(path, columns=["column_2"], csv_header_line=0)
    assert [files.parse(raw)["column_2"] for raw in raw_records(files)] == ["one, two", "three"]
    check_resumes(files)
