import json
import os
import shutil

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError, RecordError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.registry import build_dataset
from hyper_parallel.data.text import PlaintextTransform, build_tokenizer
from tests.word_records import Words, numbered_texts, texts_of, write_records

TEXTS = numbered_texts(40)
SHARED_FILES = {
    "text": ["banking77_test.csv", "c4_demo.jsonl", "cc_en_head-0174.jsonl.gz", "commoncrawl_wide.parquet"],
    "chat": ["glaive_toolcall_en_demo.json", "glaive_toolcall_zh_demo.json", "gsm8k_test.jsonl", "kto_en_demo.json"],
}
SHARED_FILES["text"] += ["web_en.parquet", "wiki_demo.txt"]
SHARED_FILES["chat"] += ["retail_tool_calls.jsonl", "self_instruct_human.jsonl", "t0_ropes_prompt_completion.jsonl"]
ONE_OF_EACH_FORMAT = ["banking77_test.csv", "cc_en_head-0174.jsonl.gz", "commoncrawl_wide.parquet", "wiki_demo.txt"]
ONE_OF_EACH_FORMAT += ["kto_en_demo.json"]


@pytest.fixture(scope="module")
def tokenizer(cache_dir):
    return build_tokenizer(demo_tokenizer(cache_dir))


@pytest.fixture
def build(tmp_path):
    return lambda name="text", **options: build_dataset(name, cache_dir=str(tmp_path / "cache"), **options)


def entries(tmp_path):
    return len(list((tmp_path / "cache").glob("prepared/[!.]*")))


def batches(*overrides, split="train"):
    with hp.build_dataloader(hp.compose_config(list(overrides)), split) as loader:
        return [{key: value.tolist() for key, value in batch.items()} for batch in loader]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=() if name in ONE_OF_EACH_FORMAT else pytest.mark.exhaustive)
        for kind, names in SHARED_FILES.items()
        for name in names
    ],
)
def test_every_real_file_gives_batches(shared_data, cache_dir, kind, name):
    overrides = [f"data={kind}", f"data.path={shared_data / kind / name}", f"cache_dir={cache_dir}"]
    overrides += [
        f"tokenizer.name={demo_tokenizer(cache_dir)}",
        "packing.seq_len=16384",
        "dataloader.global_batch_size=1",
    ]
    overrides += ["data.text_key=contents"] * (name == "commoncrawl_wide.parquet")
    overrides += ["data.model_assets.chat_template=chatml"] * (kind == "chat")
    with hp.build_dataloader(hp.compose_config(overrides)) as loader:
        targets = tokens = 0
        for batch in loader:
            assert batch["num_items_in_batch"] == torch.count_nonzero(batch["labels"] != -100) > 0
            targets, tokens = targets + int(batch["num_items_in_batch"]), tokens + int(batch["packing_length"].sum())
        stored = loader.source.pairs[0].manifest.totals()
    assert (tokens, stored["dropped"]) == (stored["tokens"], 150 * (name == "kto_en_demo.json"))
    assert targets < 0.9 * tokens if kind == "chat" else targets > 0.9 * tokens


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_cached_and_uncached_data_give_the_same_batches(tmp_path, cache_dir, kind, split):
    records = [{"text": text, "prompt": text, "completion": text[:9]} for text in TEXTS]
    lines = [json.dumps(record) for record in records]
    lines[3], lines[7], lines[35] = "{broken", "", json.dumps({"text": "", "messages": []})
    for name, part in (("a", lines[:25]), ("b", lines[25:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(part))
    common = [f"data={kind}", f"data.path={tmp_path}/*.jsonl", f"cache_dir={tmp_path}/cache", "data.on_error=skip"]
    common += [f"tokenizer.name={demo_tokenizer(cache_dir)}", "data.split=[3,1]", "packing.window=16"]
    common += ["packing.seq_len=64", "dataloader.global_batch_size=2"]
    cached = batches(*common, split=split)
    assert cached and cached == batches(*common, "data.cache=false", split=split)


def test_the_key_holds_the_data_and_the_transform_and_nothing_else(build, tmp_path):
    path, transform = write_records(tmp_path / "a.jsonl", TEXTS), Words()
    build(path=path, data_transform=transform)
    build(path=path, data_transform=transform, split=[1, 1], split_name="valid", on_error="skip")
    assert transform.seen == TEXTS and entries(tmp_path) == 1
    build(path=path, data_transform=Words(2))
    assert entries(tmp_path) == 2


def test_an_edit_that_keeps_the_size_and_escapes_the_sample_is_not_served_stale(build, tmp_path):
    texts = numbered_texts(3000, first=2000)
    path = write_records(tmp_path / "a.jsonl", texts)
    build(path=path, data_transform=Words())
    stamp = path.stat().st_mtime_ns
    texts[500] = texts[500].replace("2", "3")
    os.utime(write_records(path, texts), ns=(stamp + 1, stamp + 1))
    assert build(path=path, data_transform=Words())[500]["input_ids"][0] == int(texts[500].split()[0])


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_corpus_keeps_its_fingerprint_and_is_named_where_it_is_now(build, tmp_path, move):
    (tmp_path / "a").mkdir()
    before = build(path=write_records(tmp_path / "a/a.jsonl", TEXTS), data_transform=Words())
    after = build(path=move(tmp_path / "a", tmp_path / "b"), data_transform=Words())
    assert after.fingerprint() == before.fingerprint()
    assert after.origin(4) == (str(tmp_path / "b/a.jsonl"), 5, None)
    assert entries(tmp_path) == (1 if move is shutil.move else 2)


def test_a_cache_made_by_skipping_does_not_hide_bad_records_later(build, tmp_path):
    path = write_records(tmp_path / "a.jsonl", ["1 2", "bad"])
    assert build(path=path, data_transform=Words(), on_error="skip").skipped_records == 1
    with pytest.raises(RecordError, match="line 2 of"):
        build(path=path, data_transform=Words())


def test_a_transform_without_a_fingerprint_of_its_own_is_not_cached(build, tmp_path, tokenizer):
    class Inherits(PlaintextTransform):
        pass

    path = write_records(tmp_path / "a.jsonl", TEXTS)
    for transform in (lambda record: [], Inherits(tokenizer)):
        with pytest.raises(ConfigError, match=r"data\.cache=false"):
            build(path=path, data_transform=transform)
        assert isinstance(build(path=path, data_transform=transform, cache=False), TransformedDataset)


def test_the_tokenizer_and_template_are_in_the_key_of_a_users_transform(build, tmp_path, tokenizer):
    path = write_records(tmp_path / "a.jsonl", TEXTS)
    for assets in ({}, {"tokenizer": tokenizer}, {"tokenizer": tokenizer, "chat_template": "plain"}):
        build(path=path, data_transform=Words(), **assets)
    assert entries(tmp_path) == 3


def test_every_route_describes_the_tokenizer_alike(build, tmp_path, tokenizer, cache_dir):
    options = {"path": write_records(tmp_path / "a.jsonl", TEXTS), "tokenizer": tokenizer}
    cached = build(**options)
    datasets = [
        cached,
        IndexedDataset(cached.pairs[0].prefix),
        build(**options, cache=False),
        build("stream", **options),
    ]
    datasets.append(build_dataset("indexed", cache_dir=cache_dir))
    (facts,) = {(each.vocab_size, each.pad_id, each.tokenizer_name, each.vocab_fingerprint) for each in datasets}
    assert facts[:3] == (2048, 1, demo_tokenizer(cache_dir)) and facts[3]


def test_folders_of_different_vocabularies_are_not_joined(build, tmp_path, tokenizer):
    first = build(path=write_records(tmp_path / "a.jsonl", TEXTS), tokenizer=tokenizer).pairs[0].prefix
    manifest = shutil.copytree(os.path.dirname(first), tmp_path / "other") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"vocab_fingerprint": "other"}))
    with pytest.raises(DataError, match="different vocabularies"):
        IndexedDataset([first, tmp_path / "other"])


def test_token_ids_need_no_tokenizer_and_text_does(build, tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}')
    dataset = build("chat", path=tmp_path / "ids.jsonl")
    assert (texts_of(dataset), dataset.vocab_size, dataset.index_files[0].dtype) == (["-1 -2 3"], 4, "uint8")
    with pytest.raises(ConfigError, match=r"tokenizer\.name"):
        build(path=write_records(tmp_path / "a.jsonl", TEXTS))


def test_a_split_without_data_is_known_before_any_work(build, tmp_path):
    for path in (tmp_path / "missing", {"train": "missing"}):
        with pytest.raises(EmptySplitError):
            build(path=path, split_name="valid")
    path = {"train": "missing", "valid": write_records(tmp_path / "a.jsonl", TEXTS)}
    assert texts_of(build(path=path, split_name="valid", data_transform=Words())) == TEXTS


def test_a_source_is_cached_only_when_it_has_a_sound_key(build):
    class Keyed(list):
        def cache_key(self):
            return self[-1]["text"]

    texts = numbered_texts(700)
    records = [{"text": text} for text in texts]
    assert isinstance(build(source=records, data_transform=Words()), TransformedDataset)
    dataset = build(source=Keyed(records), data_transform=Words())
    assert texts_of(dataset) == texts and dataset.origin(699) == (None, 700, None)
    assert texts_of(build(source=Keyed([*records[:-1], {"text": "1 2"}]), data_transform=Words()))[-1] == "1 2"
    with pytest.raises(ConfigError, match="both set"):
        build(source=records, path="a.jsonl")


def test_a_dataset_of_the_datasets_library_is_a_source_from_the_command_line(tmp_path, cache_dir):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved")
    common = ["data=text", f"cache_dir={tmp_path}/cache", f"tokenizer.name={demo_tokenizer(cache_dir)}"]
    source = ["+data.source._target_=datasets.load_from_disk", f"+data.source.dataset_path={tmp_path}/saved"]
    from_source = batches(*common, *source)
    assert entries(tmp_path) == 1
    assert from_source == batches(*common, f"data.path={write_records(tmp_path / 'a.jsonl', TEXTS)}")


def test_what_the_template_left_out_is_reported_again_from_the_cache(build, tmp_path, tokenizer, monkeypatch):
    messages = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "Rain."}]
    tools = [{"type": "function", "function": {"name": "forecast", "description": "Weather.", "parameters": {}}}]
    (tmp_path / "a.jsonl").write_text((json.dumps({"messages": messages, "tools": tools}) + "\n") * 3)
    build("chat", path=tmp_path / "a.jsonl", tokenizer=tokenizer)
    warnings = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))
    build("chat", path=tmp_path / "a.jsonl", tokenizer=tokenizer)
    assert len(warnings) == 1 and "tools in 3" in warnings[0]


@pytest.mark.parametrize("options", [{"train_on": "last"}, {"kind": "chat", "text_key": "body"}])
def test_an_option_of_another_kind_of_stream_is_refused(build, tokenizer, tmp_path, options):
    with pytest.raises(ConfigError, match=r"is not used under data\.kind="):
        build("stream", path=write_records(tmp_path / "a.jsonl", TEXTS), tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("chat", {"train_on": "last", "data_transform": Words()}, "data.train_on is not passed to data.data_transform"),
        ("text", {"text_key": "body", "data_transform": Words()}, "data.text_key is not passed to data.data_transform"),
        ("stream", {"kind": "chat", "train_on": "last"}, None),
        ("stream", {"text_key": "text"}, None),
        ("chat", {"data_transform": Words()}, None),
    ],
)
def test_an_option_that_no_transform_is_given_is_warned_of(build, tokenizer, tmp_path, logged, name, options, warning):
    warn_once.cache_clear()
    build(name, path=write_records(tmp_path / "a.jsonl", TEXTS), tokenizer=tokenizer, **options)
    assert [each.partition(". ")[0] for each in logged if each.startswith("data.")] == [warning] * bool(warning)
