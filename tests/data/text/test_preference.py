import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.registry import build_dataset
from hyper_parallel.data.text.preference import PreferenceTransform
from tests.data.text.corpora import CASES, ROUTES, members_of, open_corpus, samples_of, stock, targets_of, write_lines


def says(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, Q2 = says("user", "Tide?"), says("assistant", "High."), says("user", "When?")
GOOD, BAD = says("assistant", "At noon."), says("assistant", "At no time.")
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height.", "parameters": {}}}]
CONVERSATIONS = [
    {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": [says("system", "Be brief."), Q, A, Q2], "chosen": [GOOD], "rejected": [says("assistant", "")]},
    {"prompt": [Q], "chosen": [A, Q2, GOOD], "rejected": [BAD]},
    {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD], "tools": json.dumps(TOOLS)},
    {"prompt": [Q], "chosen": [says("assistant", "<think>\nMoon.\n</think>\n\nNoon.")], "rejected": [BAD]},
    {"prompt": [Q, A], "chosen": [Q2, GOOD], "rejected": [Q2, BAD]},
    {"chosen": [Q, A, Q2, GOOD], "rejected": [Q, A, Q2, BAD]},
    {"chosen": [Q, A, Q2, GOOD], "rejected": [Q, BAD, Q2, GOOD]},
    {"chosen": [Q, A, Q2, GOOD], "rejected": [Q, A]},
]
TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    {"prompt": "The sky is ", "chosen": "blue.<|endoftext|>", "rejected": ""},
    {"prompt": "The sky is bl", "chosen": "ue.", "rejected": " ack."},
    {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    {"chosen": "The sky is blue.", "rejected": "The sky is blue. Or not."},
    {"chosen": "\n\nHuman: Tide?\n\nAssistant: High.", "rejected": "\n\nHuman: Tide?\n\nAssistant: Low."},
]


def as_trl_reads(record, tokenizer):
    """Each side's ids, and its targets."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    pytest.importorskip("accelerate").PartialState(cpu=True)
    args, trainer = SimpleNamespace(dataset_num_proc=None, max_length=None), SimpleNamespace(_tokenizer=tokenizer)
    records = datasets.Dataset.from_list([record]).to_iterable_dataset()
    (row,) = trl.DPOTrainer._prepare_dataset(trainer, records, tokenizer, args, "train")
    return [(row["prompt_ids"] + row[side], row[side]) for side in ("chosen_ids", "rejected_ids")]


def as_we_read(record, transform):
    (pair,) = transform(record)
    return [(side["input_ids"].tolist(), side["labels"][side["labels"] != -100].tolist()) for side in members_of(pair)]


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3"])
def test_conversations_have_the_ids_and_targets_of_trl(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = Path(stock(template)).read_text()
    transform = PreferenceTransform(tokenizer, on_unrendered="warn")
    for record in CONVERSATIONS:
        assert as_we_read(record, transform) == as_trl_reads(record, tokenizer), record


@pytest.mark.slow
def test_bare_texts_have_the_ids_and_targets_of_trl_where_tokens_merge(gpt2):
    transform = PreferenceTransform(gpt2)
    for record in TEXTS:
        assert as_we_read(record, transform) == as_trl_reads(record, gpt2), record


def answers(tokenizer, pair):
    return ["".join(targets_of(tokenizer, side)).removesuffix("<|im_end|>\n") for side in members_of(pair)]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Tide?", "chosen": "At noon.", "rejected": "At no time."},
        {"instruction": "Tide?", "input": "", "chosen": "At noon.", "rejected": "At no time."},
        {"question": "Tide?", "chosen": GOOD, "rejected": BAD},
        {"prompt": "Tide?", "messages": [Q, GOOD], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"messages": [Q, GOOD], "rejected_response": "At no time."},
        {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"chosen": "\n\nHuman: Tide?\n\nAssistant: At noon.", "rejected": "\n\nHuman: Tide?\n\nAssistant: At no time."},
    ],
    ids=" ".join,
)
def test_every_shape_gives_the_same_pair(tokenizer, record):
    transform = PreferenceTransform(tokenizer, "chatml")
    assert as_we_read(record, transform) == as_we_read(CONVERSATIONS[0], transform)
    assert answers(tokenizer, *transform(record)) == ["At noon.", "At no time."]


@pytest.mark.parametrize("route", ROUTES)
def test_only_what_follows_the_history_is_a_target(tmp_path, tokenizer, route, logged):
    path = CASES / "preference_history.jsonl"
    pairs = open_corpus("preference", path, tmp_path, route, tokenizer=tokenizer, chat_template="chatml")
    assert pairs.has_pairs and pairs.has_groups
    assert [answers(tokenizer, pair) for pair in samples_of(pairs)] == [["Elm.", "Spoon."], ["Cod.", "Brick."]]
    said = "\n".join(logged)
    assert "rejected → rejected" in said and "⟦Spoon." in said and "unused" not in said.lower()


@pytest.mark.parametrize("route", ROUTES)
def test_equal_sides_are_left_out_and_said_once(tmp_path, tokenizer, route, logged):
    equal = [{"prompt": [Q], "chosen": [A], "rejected": [A]}, {"chosen": [Q, A], "rejected": [Q, A]}]
    path = write_lines(tmp_path / "pairs.jsonl", [*equal, CONVERSATIONS[0], {"chosen": "Hi.", "rejected": "Hi."}])
    pairs = open_corpus("preference", path, tmp_path, route, tokenizer=tokenizer, chat_template="chatml")
    assert len(samples_of(pairs)) == 1
    assert sum("are the same in 3 records" in line for line in logged) == 1
    assert not any("task=verify names" in line for line in logged)


def test_bare_texts_take_a_template_only_when_it_is_named(tmp_path, tokenizer, logged):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = PreferenceTransform(tokenizer, "chatml").template.source
    path = write_lines(tmp_path / "pairs.jsonl", TEXTS[:1])
    (joined,) = samples_of(open_corpus("preference", path, tmp_path, tokenizer=tokenizer))
    assert tokenizer.decode(members_of(joined)[0]["input_ids"]).endswith("The sky is blue." + tokenizer.eos_token)
    assert any("chat_template=tokenizer" in line for line in logged)
    (wrapped,) = samples_of(open_corpus("preference", path, tmp_path, tokenizer=tokenizer, chat_template="tokenizer"))
    assert "<|im_start|>user\nThe sky is<|im_end|>" in tokenizer.decode(wrapped["input_ids"])


def test_a_flagged_turn_after_the_history_is_no_target(tokenizer):
    record = {"prompt": [Q], "chosen": [A | {"weight": 0}, Q2, GOOD], "rejected": [BAD]}
    (pair,) = PreferenceTransform(tokenizer, "chatml")(record)
    assert targets_of(tokenizer, members_of(pair)[0]) == ["At noon."]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "chosen": None, "rejected": "b"}, "no chosen and rejected"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "no chosen and rejected"),
        ({"messages": [Q, A]}, "no chosen and rejected"),
        ({"chosen": [Q, GOOD], "rejected": [Q2, BAD]}, "differ from their first message"),
        ({"chosen": "Yes.", "rejected": "No."}, "data.keys.prompt"),
    ],
)
def test_a_record_that_is_no_pair_is_a_bad_one(tmp_path, tokenizer, record, message):
    path = write_lines(tmp_path / "pairs.jsonl", [CONVERSATIONS[0], record])
    with pytest.raises(RecordError, match=f"line 2 of .*pairs.jsonl: .*{message}"):
        open_corpus("preference", path, tmp_path, tokenizer=tokenizer, chat_template="chatml")


def test_a_real_file_gives_a_pair_for_each_record(tmp_path, tokenizer, shared_data):
    records = json.loads((shared_data / "chat" / "dpo_en_demo.json").read_text())[:40]
    pairs = build_dataset("preference", source=records, cache=False, tokenizer=tokenizer, chat_template="chatml")
    expected = [[record[side]["value"] for side in ("chosen", "rejected")] for record in records]
    assert [answers(tokenizer, pair) for pair in samples_of(pairs)] == [each for each in expected if each[0] != each[1]]


def test_pairs_blend_only_with_pairs(tmp_path, tokenizer):
    path = str(write_lines(tmp_path / "pairs.jsonl", CONVERSATIONS[:1]))

    def blend(*kinds):
        sources = {name: {"type": kind, "path": path} for name, kind in zip("ab", kinds, strict=True)}
        options = {"tokenizer": tokenizer, "chat_template": "chatml"}
        return build_dataset("blend", sources=sources, cache_dir=str(tmp_path), source_options=options)

    assert blend("preference", "preference").has_pairs and not blend("chat", "chat").has_groups
    with pytest.raises(ConfigError, match=r"data\.sources\.b holds preference pairs and data\.sources\.a does not"):
        blend("chat", "preference")


def test_train_on_is_refused_for_a_stream_of_pairs(tmp_path, tokenizer):
    with pytest.raises(ConfigError, match="train_on=last does not apply"):
        open_corpus("preference", CASES / "openai_preference.jsonl", tmp_path, "stream", train_on="last")
