import json
import shutil
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, UserError
from hyper_parallel.data.vocabulary import Vocabulary
from tests.data.indexed.token_files import datatrove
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


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["data.path=unmasked", "model=pretrained", "model.name=tokenizer"], None),
        (["data.path=ours.ds", "tokenizer.name=./tokenizer"], None),
        (["data.path=other", "model=pretrained", "model.name=tokenizer"], "the model is tokenizer"),
        (["data=gpt", "data.path=other", "tokenizer.name=tokenizer"], "tokenizer.name is tokenizer"),
        (["data.path=[theirs.ds,unmasked]"], "theirs.ds was written with absent"),
        (["data.path=[theirs.ds,ours.ds]"], "theirs.ds was written with absent"),
        (
            ["data=blend", "+data.sources={a:{type:indexed,path:theirs.ds},b:{type:text}}", "tokenizer.name=tokenizer"],
            "data.sources.b was tokenised with .*theirs.ds was written with absent",
        ),
    ],
)
def test_a_run_is_refused_if_what_is_known_of_its_tokenizers_differs(folders, options, words):
    for stem, name in (("ours", "tokenizer/tokenizer.json"), ("theirs", "absent")):
        datatrove(stem, [[1, 2, 3]])
        Path(f"{stem}.ds.metadata").write_text(f"{name}|2\n3\n1 kT")
    if words:
        with pytest.raises(ConfigError, match=rf"tokenizers differ: .*{words}.*tokenizer.check=false"):
            next(iter(build(*options)))
    with build(*options, f"tokenizer.check={not words}") as loader:
        assert next(iter(loader))["input_ids"].shape == (1, 8)


def test_sources_of_different_vocabularies_can_be_vouched_for(folders):
    sources = "+data.sources={a:{type:indexed,path:unmasked},b:{type:indexed,path:other}}"
    assert build("data=blend", sources, "tokenizer.check=false").source_names == ["a", "b"]
