import json

import pytest

from hyper_parallel.data.errors import DataError, NewerFormatError
from hyper_parallel.data.indexed import IndexedDataset
from tests.word_records import Words, numbered_texts, prepare, write_records

NEWER = r"newer release.*'later'. Upgrade"


@pytest.fixture
def folder(tmp_path):
    prepare(write_records(tmp_path / "a.jsonl", numbered_texts(3)), tmp_path / "out", Words())
    return tmp_path / "out"


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("part", [lambda manifest: manifest, lambda manifest: manifest["shards"][0]])
def test_a_manifest_with_a_later_key_asks_for_an_upgrade(tmp_path, folder, part):
    rewrite(folder / "manifest.json", lambda manifest: part(manifest).update(later=1))
    with pytest.raises(NewerFormatError, match=NEWER):
        IndexedDataset(folder)
    with pytest.raises(NewerFormatError, match=NEWER):
        prepare(tmp_path / "a.jsonl", folder, Words())


def test_a_manifest_with_a_garbled_key_is_damaged(folder):
    rewrite(folder / "manifest.json", lambda manifest: manifest.update(sourcez=manifest.pop("sources")))
    with pytest.raises(DataError, match="is damaged"):
        IndexedDataset(folder)


@pytest.mark.parametrize("part", [lambda receipt: receipt, lambda receipt: receipt["shard"]])
def test_a_receipt_with_a_later_key_asks_for_an_upgrade(tmp_path, folder, part):
    (folder / "manifest.json").unlink()
    rewrite(next(folder.glob(".receipts/p*")), lambda receipt: part(receipt).update(later=1))
    with pytest.raises(NewerFormatError, match=NEWER):
        prepare(tmp_path / "a.jsonl", folder, Words())
