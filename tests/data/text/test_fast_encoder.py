"""fastokens against the tokenizer's own ids, and what a job does when the two differ."""

import json
import logging
import multiprocessing
import os
import random
import sys
from itertools import pairwise

import numpy as np
import psutil
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, UserError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.logger import logger
from hyper_parallel.data.prepare.fastokens_switch import SWITCH, switched_off
from hyper_parallel.data.text import build_text_transform, fast_encoder
from hyper_parallel.data.text.build_dataset import build_online_chat_mapping_dataset
from hyper_parallel.data.text.encoder import Encoder
from hyper_parallel.data.text.fast_encoder import PATTERNS
from tests.word_records import prepare, write_records

fastokens = pytest.importorskip("fastokens")

ATOMS = [
    *" \t\n\r\x0b\x1f\x85\xa0\u2028\u3000\u180e\0\x04'/!.sStTaZ019٣²\u017f\u212aİǅéя中ー한\u1100\u1161\u0301\u0323🙂<>",
    *["  ", "\r\n", "'ll", "'\u017f", " the", "1234", "\U00040000", " " * 40, "a" * 70, "中文" * 12],
    *["<|endoftext|>", "<|im_start|>", "<a>", "><", "</s>"],
]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLITS = {
    "gpt2": GPT2,
    "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]),
} | {
    name: pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns), BYTES])
    for name, patterns in PATTERNS.items()
}


def random_texts(count):
    rng = random.Random(0)
    return [
        "".join(rng.choices(rng.sample(ATOMS, rng.choice([3, 20])), k=rng.choice([2, 9, 40]))) for _ in range(count)
    ]


def revealing(pre_tokenizer=GPT2, normalizer=None, added=(), model=None, **options):
    """Any two bytes that the atoms put side by side merge, so a split in another place gives other ids."""
    ((spelt, _),) = BYTES.pre_tokenize_str("".join(random_texts(300)))
    merges = list(dict.fromkeys(pairwise(spelt)))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges, **model or {}))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **options)


def own_ids(tokenizer, texts):
    return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]


def our_ids(tokenizer, texts):
    return [ids.tolist() for ids in Encoder(tokenizer).each(texts)]


class Spy:
    """The real fastokens, but for what `fault` does to the texts that hold `marker`."""

    def __init__(self):
        self.real, self.texts, self.marker, self.fault = fastokens.Tokenizer, [], None, str.upper

    def from_json_str(self, rules):
        self.inner = self.real.from_json_str(rules)
        return self

    def encode_batch_flat(self, texts, *options):
        self.texts += texts
        texts = [self.fault(text) if self.marker and self.marker in text else text for text in texts]
        return self.inner.encode_batch_flat(texts, *options)


@pytest.fixture(autouse=True)
def spy(monkeypatch, caplog):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(fast_encoder, "_checked_tokenizers", {})
    monkeypatch.setattr(fast_encoder, "_COMPARED_FIRST", 1000)
    monkeypatch.setattr(fastokens, "Tokenizer", spy := Spy())
    fast_encoder._log_once.cache_clear()
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, logger.name):
        yield spy


def assert_fast_and_alike(tokenizer, spy, count=300):
    texts = random_texts(count)
    assert our_ids(tokenizer, texts) == own_ids(tokenizer, texts)
    assert set(texts) <= set(spy.texts)


@pytest.mark.parametrize("family", SPLITS)
def test_each_family_gets_its_own_ids_from_fastokens(family, spy):
    assert_fast_and_alike(revealing(SPLITS[family], normalizers.NFC() if "qwen" in family else None), spy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_real_tokenizers_get_their_own_ids_even_for_bytes_that_they_lack(name, request, spy):
    assert_fast_and_alike(request.getfixturevalue(name), spy)


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_tokens_that_overlap_are_found_as_the_tokenizer_finds_them(flag, splits, spy):
    added = [AddedToken("<a>", normalized=False, special=True), AddedToken("><", **{"normalized": False, flag: True})]
    assert_fast_and_alike(revealing(added=added, split_special_tokens=splits), spy)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"normalizer": normalizers.NFKC()}, "the normalizer NFKC"),
        ({"pre_tokenizer": pre_tokenizers.Metaspace()}, "does not split text as"),
        ({"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\s"), "isolated"), BYTES])}, "split"),
        ({"model": {"dropout": 1.0}}, "dropout"),
    ],
)
def test_any_other_tokenizer_keeps_its_own_library_and_the_log_says_why_once(options, reason, spy, caplog):
    tokenizer, texts = revealing(**options), random_texts(20)
    assert our_ids(tokenizer, texts) == our_ids(tokenizer, texts) == own_ids(tokenizer, texts)
    (message,) = caplog.messages
    assert "runs without fastokens" in message and reason in message and not spy.texts


def test_without_the_package_the_ids_are_the_same(tokenizer, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert our_ids(tokenizer, ATOMS) == own_ids(tokenizer, ATOMS)
    assert "fastokens is not installed" in caplog.text


def test_the_switch_keeps_fastokens_out_and_changes_no_fingerprint(tokenizer, spy, monkeypatch):
    named = build_text_transform("text", tokenizer=tokenizer).fingerprint()
    monkeypatch.setenv(SWITCH, "0")
    assert our_ids(tokenizer, ATOMS) == own_ids(tokenizer, ATOMS) and not spy.texts
    assert build_text_transform("text", tokenizer=tokenizer).fingerprint() == named
    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(ConfigError, match=f"{SWITCH}=off is not one of 0, 1"):
        our_ids(tokenizer, ATOMS)


@pytest.mark.parametrize("marker", ["   ", "\x1c", "\u0301", "٣", "<|im_end|>"])
def test_a_fault_on_an_awkward_string_is_found_before_any_record(marker, tokenizer, spy, caplog):
    spy.marker, spy.fault, texts = marker, lambda text: text.replace(marker, ""), [f"mine{marker}"]
    assert our_ids(tokenizer, texts) == own_ids(tokenizer, texts)
    assert texts[0] not in spy.texts and "in place of" in caplog.text


def test_a_text_on_which_fastokens_panics_gets_its_ids_from_the_tokenizer(tokenizer, spy):
    def panic(_):
        raise type("PanicException", (BaseException,), {})

    spy.marker, spy.fault, texts = "zebra", panic, ["one", "a zebra", "two", "three", "zebra"]
    assert our_ids(tokenizer, texts) == own_ids(tokenizer, texts)


def test_chat_has_the_same_masks_with_and_without_it(tokenizer, spy):
    texts = [f"x{text}" for text in random_texts(80) if "<" not in text]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairwise(texts)]
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    made = transform.batch(records)
    assert sum(text.startswith("<|im_start|>user") for text in spy.texts) == len(records)
    with switched_off():
        np.testing.assert_equal(made, transform.batch(records))


def _encode_long_texts():
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    before = psutil.Process().num_threads()
    for split in SPLITS.values():
        our_ids(revealing(split), ["a" * 1000, "some words " * 7000])
    assert psutil.Process().num_threads() == before


@pytest.mark.slow
def test_no_family_starts_threads_which_a_fork_would_lose():
    child = multiprocessing.get_context("fork").Process(target=_encode_long_texts)
    child.start()
    child.join()
    assert child.exitcode == 0


# Far past the first records, of which all are compared.
LATE = [f"record {at} {'a zebra' if at >= 900 else 'the user'}" for at in range(1500)]


def stored(folder):
    dataset = IndexedDataset(folder)
    return [dataset[at]["input_ids"][:-1].tolist() for at in range(len(dataset))]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_preparing_begins_again_when_a_late_record_differs(workers, tokenizer, spy, tmp_path, caplog):
    # The first shards have a wrong record too, which is not among those compared.
    spy.marker, texts = "zebra", [*LATE[:700], "one zebra", *LATE[700:]]
    path, transform = write_records(tmp_path / "a.jsonl", texts), build_text_transform("text", tokenizer=tokenizer)
    prepare(path, tmp_path / "out", transform, shard_bytes=10_000, workers=workers)
    assert stored(tmp_path / "out") == own_ids(tokenizer, texts)
    assert "begins 'record" in caplog.text and "again from the start" in caplog.text
    assert os.environ[SWITCH] == "1"


def test_shards_of_a_rank_that_has_ended_do_not_count_once_another_finds_a_mismatch(tokenizer, spy, tmp_path):
    spy.marker, texts = "zebra", [*LATE[:700], "one zebra", *LATE[700:]]
    first = write_records(tmp_path / "raw" / "a.jsonl", texts[:900])
    write_records(tmp_path / "raw" / "b.jsonl", texts[900:])

    def run(rank):
        transform = build_text_transform("text", tokenizer=tokenizer)
        options = {"shard_bytes": os.path.getsize(first), "workers": 1, "rank": rank, "ranks": 2}
        return prepare(tmp_path / "raw", tmp_path / "out", transform, **options)

    assert run(0) is None and "one zebra" in spy.texts and not list(tmp_path.glob("out/.receipts/doubt*"))
    assert run(1) is None
    assert run(0) is not None
    assert stored(tmp_path / "out") == own_ids(tokenizer, texts)


def test_a_cache_of_whole_samples_begins_again_too(tokenizer, spy, tmp_path, caplog):
    spy.marker, path = "zebra", tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"prompt": "Say.", "completion": text}) + "\n" for text in LATE[895:905]))
    options = {"tokenizer": tokenizer, "chat_template": "chatml", "train_on": "each_turn", "cache_dir": str(tmp_path)}
    dataset = build_online_chat_mapping_dataset(path=str(path), **options)
    assert LATE[904] in tokenizer.decode(dataset[9]["input_ids"]) and "again from the start" in caplog.text


def stream(tokenizer, tmp_path, texts, *overrides):
    path = write_records(tmp_path / "a.jsonl", texts)
    config = hp.compose_config(["data=stream", f"data.path={path}", "packing.seq_len=4096", *overrides])
    with hp.build_dataloader(config, tokenizer=tokenizer) as loader:
        return [batch["input_ids"].tolist() for batch in loader]


@pytest.mark.slow
def test_a_stream_whose_first_records_differ_runs_without_fastokens(tokenizer, spy, tmp_path, caplog):
    spy.marker = "zebra"
    batches = stream(tokenizer, tmp_path, LATE[899:1000])
    assert "again from the start" in caplog.text
    spy.marker = None
    assert batches and batches == stream(tokenizer, tmp_path, LATE[899:1000])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_stops_at_a_late_mismatch_and_does_not_skip_it(workers, tokenizer, spy, tmp_path):
    spy.marker = "zebra"
    with pytest.raises(UserError, match=rf"^fastokens does not match .* a zebra.* Set {SWITCH}=0"):
        stream(tokenizer, tmp_path, LATE, "data.on_error=skip", f"dataloader.num_workers={workers}")
