"""A record over the size limit is refused at once, and a TSV row that may be several is never taken for one."""

import gzip

import pytest

from hyper_parallel.data.errors import RecordError
from tests.data.text.corpora import ROUTES, open_corpus, samples_of
from tests.data.text.tokenizers_offline import byte_tokenizer

STARTS = {"jsonl": '{"text": "a"}\n{"text": "', "json": '[{"text": "a"},\n{"text": "', "csv": "text\n", "txt": "a\n"}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.txt.gz", "a.jsonl", "a.csv"])
def test_the_rest_of_an_oversized_record_is_not_read(tokenizer, tmp_path, name, route):
    """The archive is cut short, which reading on would report instead."""
    data = STARTS[name.split(".")[1]].encode() + b"a" * (8 << 20)
    (tmp_path / name).write_bytes(gzip.compress(data, 1)[:-100] if name.endswith(".gz") else data)
    with pytest.raises(RecordError, match=r"(line|record) 2 of .* over data\.max_record_bytes=1000\. .*on_error=skip"):
        samples_of(open_corpus("text", tmp_path / name, tmp_path, route, tokenizer=tokenizer, max_record_bytes=1000))


@pytest.mark.parametrize("before", ["", "7\t"])
def test_two_stray_quotes_do_not_merge_the_rows_of_a_tsv(tokenizer, tmp_path, before):
    rows, path = ['"Well, he said', "a plain row", 'a nail of 5"'], tmp_path / "a.tsv"
    path.write_text("id\t" * bool(before) + "text\n" + "".join(f"{before}{row}\n" for row in rows))

    def read(**options):
        samples = samples_of(open_corpus("text", path, tmp_path, tokenizer=tokenizer, **options))
        return [tokenizer.decode(sample["input_ids"][:-1]) for sample in samples]

    assert read(csv_quotes=False) == rows and len(read(csv_quotes=True)) == 1
    with pytest.raises(RecordError, match=r"line 2 of .* runs to line 4.*data\.csv_quotes=false"):
        read()
    path.write_text('id\ttext\n7\t"one\ntwo"\n')
    assert read() == ["one\ntwo"]
