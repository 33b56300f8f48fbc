import json
import shutil

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, UserError
from hyper_parallel.data.vocabulary import Vocabulary
from tests.stored.cases import HERE


def unchanged(sample):
    return sample


def tokenise(record, tokenizer):
    return {"input_ids": tokenizer.encode(record["text"])}


def texts():
    return [{"text": "w1 w2"}]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """`unmasked` was prepared with `tokenizer`, and `other` with another."""
    monkeypatch.chdir(shutil.copytree(HERE / "v1", tmp_path / "copy"))
    manifest = shutil.copytree(tmp_path / "copy/unmasked", tmp_path / "copy/other") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"vocab_fingerprint": "another"}))


def build(*overrides):
    return hp.build_dataloader(hp.compose_config([*overrides, "cache_dir=cache", "packing.seq_len=8"]))


@pytest.mark.parametrize(
    "source",
    [
        "type:indexed,path:unmasked",
        "type:indexed,path:unmasked,data_transform:{_target_:tests.data.test_vocabulary.unchanged}",
        "_target_:tests.data.test_vocabulary.texts,data_transform:{_target_:tests.data.test_vocabulary.tokenise}",
    ],
)
def test_a_blend_refuses_sources_of_different_vocabularies_with_or_without_a_transform(folders, source):
    blend = ["data=blend", f"+data.sources.a={{{source}}}", "tokenizer.name=tokenizer"]
    assert build(*blend, "+data.sources.b={type:indexed,path:unmasked}").source.vocab_fingerprint
    with pytest.raises(ConfigError, match=r"sources\.a and data\.sources\.b use different tokenizers"):
        build(*blend, "+data.sources.b={type:indexed,path:other}")


@pytest.mark.parametrize("data", [["data.path=[unmasked,other]"], ["data=gpt", "data.path=[1,unmasked,1,other]"]])
def test_corpora_of_different_vocabularies_are_not_read_together(folders, data):
    with pytest.raises(UserError, match="different vocabularies"):
        build(*data)


def test_a_merge_keeps_what_holds_for_every_part():
    parts = {"a": Vocabulary(10, 0, "x", "f", {-200: 7}), "b": Vocabulary(12, None, "x", None, {-300: 8})}
    assert Vocabulary.merge(parts) == (12, None, "x", "f", {-200: 7, -300: 8}, None)
    assert Vocabulary.merge(parts | {"c": Vocabulary()}, unanimous=False)[:3] == (None, 0, "x")
    with pytest.raises(ConfigError, match="a gives the media placeholder -200 the id 7, and c the id 9"):
        Vocabulary.merge(parts | {"c": Vocabulary(media_token_ids={-200: 9})})
