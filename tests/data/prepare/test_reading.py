"""Entries of the first reading are made here by a transform that reads as it did, under the same key."""

import shutil

import pytest

from hyper_parallel.data import prepare
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.inputs import FileInput
from hyper_parallel.data.text import build_text_transform, text_transform
from tests.data.text.corpora import open_corpus, samples_of, targets_of, write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer

GOOD, BAD = ({"prompt": "2+2?", "completion": text, "label": text == "4", "source": "sums"} for text in "45")


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def as_the_first_release(monkeypatch, folder, build):
    reader = text_transform.ConversationReader
    with monkeypatch.context() as patch:
        patch.setattr(text_transform, "ConversationReader", lambda *_, **__: reader({"label": False}))
        build()
    (path,) = folder.rglob("reading.json")
    path.unlink()
    shutil.rmtree(path.with_name(".receipts"))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("records", "entries"), [([GOOD, GOOD], 1), ([GOOD, BAD, GOOD], 2)])
def test_an_older_entry_serves_only_if_it_was_read_right(
    tokenizer, tmp_path, monkeypatch, logged, records, entries, is_large
):
    path = write_lines(tmp_path / "a.jsonl", records)
    as_the_first_release(monkeypatch, tmp_path, lambda: open_corpus("chat", path, tmp_path, tokenizer=tokenizer))
    monkeypatch.setattr(prepare, "_COMPARED_EACH_TIME", 0 if is_large else 1000)
    for is_first in (True, False):
        logged.clear()
        samples = samples_of(open_corpus("chat", path, tmp_path, tokenizer=tokenizer))
        assert [targets_of(tokenizer, sample) for sample in samples] == [["4"], ["4"]]
        assert len(list(tmp_path.glob("cache/prepared/[!.]*"))) == entries
        said = " ".join(logged)
        assert ("misread this data, as at line 2 of" in said) == (entries == 2)
        assert ("Comparing it" in said) == (is_large and is_first)
        assert f"source ({len(records)} records)" in said


def test_a_misread_folder_is_not_passed_off_as_prepared(tokenizer, tmp_path, monkeypatch):
    def write():
        transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
        Preparation(FileInput(RecordFiles(path)), transform).write(str(tmp_path / "out"), workers=1)

    path = write_lines(tmp_path / "a.jsonl", [GOOD, BAD])
    as_the_first_release(monkeypatch, tmp_path, write)
    with pytest.raises(ConfigError, match=r"misread this data, as at line 2 of.*Delete it"):
        write()
