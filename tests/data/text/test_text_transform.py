import json
import logging
import pickle

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from hyper_parallel.data.constants import IGNORE_INDEX, ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text import build_text_transform
from tests.data.text.corpora import ROUTES, members_of, open_corpus, samples_of, stock, targets_of, write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer

QA = {"question": "the weather?", "answer": "sunny"}
CHAT_FILES = {
    "dpo_en_demo.json": 300,
    "glaive_toolcall_en_demo.json": 300,
    "glaive_toolcall_zh_demo.json": 300,
    "gsm8k_test.jsonl": 1319,
    "kto_en_demo.json": 300,
    "retail_tool_calls.jsonl": 103,
    "self_instruct_human.jsonl": 427,
    "t0_ropes_prompt_completion.jsonl": 200,
}


def read_records(path):
    with path.open(encoding="utf-8") as file:
        return json.load(file) if path.suffix == ".json" else list(map(json.loads, file))


def decoded(tokenizer, samples):
    """The one sample's text, and that of its targets."""
    (sample,) = samples
    ids, labels = sample["input_ids"], sample.get("labels", sample["input_ids"])
    assert (labels == ids)[labels != IGNORE_INDEX].all()
    return tokenizer.decode(ids), tokenizer.decode(ids[labels != IGNORE_INDEX])


@pytest.mark.parametrize(("adds", "start"), [(None, ""), ("<s> $A", "<s>"), ("<s> $A </s>", "<s>")])
def test_a_document_has_its_start_and_its_end_once(adds, start):
    tokenizer = byte_tokenizer(adds)
    transform = build_text_transform("text", tokenizer=tokenizer)
    for text in ("the answer", f"{start}the answer", "the answer</s>"):
        assert decoded(tokenizer, transform({"text": text}))[0] == f"{start}the answer</s>"


def test_saved_truncation_and_padding_are_ignored_and_later_calls_of_the_tokenizer_change_nothing():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    transform = build_text_transform("text", tokenizer=tokenizer)
    for _ in range(2):
        assert decoded(tokenizer, transform({"text": "one two three"}))[0] == "one two three</s>"
        tokenizer("x", truncation=True, max_length=1)


@pytest.mark.slow
def test_real_text_has_the_tokenizers_own_ids(gpt2, shared_data):
    records = read_records(shared_data / "text/c4_demo.jsonl")[:50]
    outcomes = build_text_transform("text", tokenizer=gpt2).batch(records)
    expected = [[*gpt2.encode(record["text"], verbose=False), gpt2.eos_token_id] for record in records]
    assert [sample["input_ids"].tolist() for (sample,) in outcomes] == expected


def test_a_python_tokenizer_serves_text_and_chat():
    tokenizer = ByT5Tokenizer()
    assert decoded(tokenizer, build_text_transform("text", tokenizer=tokenizer)({"text": "é"}))[0] == "é</s>"
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    assert decoded(tokenizer, transform(QA))[1] == "sunny<|im_end|>"
    assert transform.fingerprint() == pickle.loads(pickle.dumps(transform)).fingerprint()


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({" TEXT": "yes", "id": 1}, None),
        ({"body": "yes", ONLINE_SOURCE_PATH_KEY: "a.jsonl"}, None),
        ({"text": "no", "Body": "yes"}, "body"),
        ({"Text": "no", "text": "yes"}, None),
    ],
)
def test_the_text_column_is_found(tokenizer, record, key):
    assert decoded(tokenizer, build_text_transform("text", tokenizer=tokenizer, text_key=key)(record))[0] == "yes</s>"


@pytest.mark.parametrize(
    ("record", "key", "cause"),
    [
        ({"title": "a", "body": "b"}, None, r"no column text; its columns are title, body\. Set data\.text_key"),
        ({"contents": "a"}, "content", "Did you mean contents"),
        ({"labels": "positive"}, None, "no column text"),
        ({"Text": "a", "TEXT": "b"}, None, "could both be text"),
        ({"text": 7}, None, "of type int"),
        ({"text": None}, None, "is null"),
        ({"messages": []}, None, "data=chat"),
        ({"text": "a\ud83d"}, None, "surrogate"),
        ("text", None, "must be an object"),
    ],
)
def test_a_bad_text_record_names_its_cause(tokenizer, record, key, cause):
    with pytest.raises(RecordError, match=cause):
        build_text_transform("text", tokenizer=tokenizer, text_key=key)(record)


@pytest.mark.parametrize(
    ("kind", "good", "empty", "bad"),
    [
        ("text", {"text": "yes"}, {"text": " \n"}, {"text": "\udc00"}),
        ("chat", QA, QA | {"answer": ""}, QA | {"answer": "\udc00"}),
        ("identity", {"input_ids": [5, 6]}, {"input_ids": []}, {"input_ids": [0.5]}),
    ],
)
def test_a_batch_keeps_each_outcome_in_its_place_also_after_pickling(tokenizer, kind, good, empty, bad):
    original = build_text_transform(kind, tokenizer=tokenizer, chat_template="chatml")
    (expected,) = original(good)
    transform = pickle.loads(pickle.dumps(original))
    error, nothing, (tokenised,), (sample,) = transform.batch([bad, empty, {"input_ids": [7, 8]}, good])
    assert isinstance(error, RecordError) and nothing == [] and tokenised["input_ids"].tolist() == [7, 8]
    np.testing.assert_equal(sample, expected)
    assert transform.fingerprint() == original.fingerprint()


def test_tokenised_records_lose_their_padding_and_fold_masks_into_labels():
    transform = build_text_transform("identity")
    record = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    np.testing.assert_equal(transform(record), [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    assert transform({"input_ids": [5, 6], "labels": [5, -100]}) == []


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [[1], [2, 3]]}, "flat list"),
        ({"input_ids": "1 2"}, "flat list"),
        ({"input_ids": [1, -1]}, "hold -1"),
        ({"input_ids": [1, 99999]}, "hold 99999"),
        ({"text": "a"}, "no input_ids; its columns are text"),
    ],
)
def test_a_bad_tokenised_record_names_its_cause(tokenizer, record, cause):
    with pytest.raises(RecordError, match=cause):
        build_text_transform("identity", tokenizer=tokenizer)(record)


def test_the_end_of_turn_is_a_target_when_it_is_also_the_padding(tokenizer):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="plain")
    assert decoded(tokenizer, transform(QA)) == ("User: the weather?\n\nAssistant: sunny</s>", " sunny</s>")


@pytest.mark.parametrize("completion", [" sunny", " sunny</s>"])
def test_a_base_model_joins_a_prompt_and_its_completion_as_they_are(completion):
    tokenizer = byte_tokenizer(adds="<s> $A")
    transform = build_text_transform("chat", tokenizer=tokenizer)
    assert decoded(tokenizer, transform({"prompt": "It is", "completion": completion})) == (
        "<s>It is sunny</s>",
        " sunny</s>",
    )
    with pytest.raises(ConfigError, match="chatml or plain"):
        transform(QA)


def test_a_base_model_takes_message_lists_through_a_built_in_and_trains_on_the_completion_alone(tokenizer):
    turns = [{"role": role, "content": str(at)} for at, role in enumerate(["user", "assistant"] * 2)]
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")
    assert decoded(tokenizer, transform({"prompt": turns[:3], "completion": turns[3:]}))[1] == "3<|im_end|>"


def test_media_points_to_the_omni_format(tokenizer):
    record = {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}
    with pytest.raises(RecordError, match="data=omni"):
        build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml")(record)


def test_each_setting_that_changes_samples_changes_the_fingerprint(tokenizer):
    chat = {"kind": "chat", "chat_template": "chatml"}
    settings = [{"kind": "text"}, {"kind": "text", "text_key": "body"}, {"kind": "identity"}, {"kind": "chat"}, chat]
    settings += [chat | more for more in ({"chat_template": "plain"}, {"train_on": "last"}, {"keys": {"prompt": "q"}})]
    assert len({build_text_transform(tokenizer=tokenizer, **each).fingerprint() for each in settings}) == len(settings)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "txt"}, "Did you mean text"),
        ({"kind": "chat", "train_on": "asistant"}, "Did you mean assistant"),
        ({"kind": "text", "trainon": "all"}, "Did you mean train_on"),
        ({"kind": "text", "tokenizer": None}, r"tokenizer\.name"),
    ],
)
def test_a_bad_setting_is_refused_at_once(tokenizer, options, cause):
    with pytest.raises(ConfigError, match=cause):
        build_text_transform(**{"tokenizer": tokenizer} | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAT_FILES)
def test_every_row_of_a_real_chat_file_gives_a_sample_with_no_keys(smollm, shared_data, name):
    records = read_records(shared_data / "chat" / name)
    outcomes = build_text_transform("chat", tokenizer=smollm, on_unrendered="warn").batch(records)
    assert len(records) == CHAT_FILES[name]
    assert [len(samples) for samples in outcomes] == [record.get("label", True) for record in records]


@pytest.mark.slow
def test_real_conversations_have_the_tokenizers_own_ids_and_their_answers_as_targets(smollm, shared_data):
    records = [each for each in read_records(shared_data / "chat/kto_en_demo.json") if each["label"]][:60]
    for record, samples in zip(records, build_text_transform("chat", tokenizer=smollm).batch(records), strict=True):
        assert samples[0]["input_ids"].tolist() == smollm.apply_chat_template(record["messages"], return_dict=False)
        answers = [message["content"] for message in record["messages"] if message["role"] == "assistant"]
        assert decoded(smollm, samples)[1].split() == "".join(f"{answer}<|im_end|>" for answer in answers).split()


@pytest.mark.slow
def test_calls_that_a_template_cannot_render_are_counted_and_their_empty_turns_are_not_trained(
    smollm, shared_data, caplog, monkeypatch
):
    monkeypatch.setattr(logger, "propagate", True)
    records = read_records(shared_data / "chat/retail_tool_calls.jsonl")[:12]
    transform = build_text_transform("chat", tokenizer=smollm, on_unrendered="warn")
    with caplog.at_level(logging.WARNING, logger.name):
        outcomes = transform.batch(records)
    assert transform.unrendered == {"tool calls": 12, "tools": 12}
    assert len(set(caplog.messages)) == 2 and "tool calls in 10" in caplog.messages[-1]
    for record, samples in zip(records, outcomes, strict=True):
        answers = [each["content"] for each in record["messages"] if each["role"] == "assistant" and "content" in each]
        assert decoded(smollm, samples)[1] == "".join(f"{answer}<|im_end|>" for answer in answers)
    with pytest.raises(RecordError, match="leaves out its tool calls and tools"):
        build_text_transform("chat", tokenizer=smollm, on_unrendered="error")(records[0])
    strict = build_text_transform("chat", tokenizer=smollm, on_unrendered="error", chat_template="chatml")
    assert '{"name": "find_user_id_by_email", "arguments": {"email"' in decoded(smollm, strict(records[0]))[1]


MESSAGES = [
    {"role": "user", "content": "Tide?"},
    {"role": "assistant", "content": "High.", "reasoning_content": "Full moon."},
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "<think>\nSix hours on.\n</think>\n\nNoon."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Checked."},
    {"role": "user", "content": "Thanks."},
]


@pytest.mark.parametrize("route", ROUTES)
def test_each_turn_is_trained_as_it_was_generated(tmp_path, tokenizer, route):
    path = write_lines(tmp_path / "chat.jsonl", [{"messages": MESSAGES}])
    options = {"tokenizer": tokenizer, "chat_template": stock("qwen3"), "on_unrendered": "error"}
    dataset = open_corpus("chat", path, tmp_path, route, train_on="each_turn", **options)
    (group,) = samples_of(dataset)
    assert dataset.has_groups and not dataset.has_pairs and not group["is_pair"]
    turns = members_of(group)
    assert [targets_of(tokenizer, turn) for turn in turns] == [
        [f"<think>\n{reasoning}\n</think>\n\n{answer}"]
        for reasoning, answer in [("Full moon.", "High."), ("Six hours on.", "Noon."), ("Checked.", "Yes.")]
    ]
    with open(stock("qwen3")) as file:
        source = file.read()
    assert [tokenizer.decode(turn["input_ids"]) for turn in turns] == [
        tokenizer.apply_chat_template(MESSAGES[:stop], chat_template=source, tokenize=False) for stop in (2, 4, 6)
    ]


def test_a_flagged_turn_gets_no_sample(tokenizer):
    messages = [MESSAGES[0], MESSAGES[1] | {"weight": 0}, MESSAGES[2], {"role": "assistant", "content": "Noon."}]
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template="chatml", train_on="each_turn")
    (group,) = transform({"messages": messages})
    assert [targets_of(tokenizer, turn) for turn in members_of(group)] == [["Noon."]]
    assert transform({"messages": messages[:3]}) == []


def test_a_template_that_drops_a_turns_own_reasoning_is_still_reported(tokenizer):
    options = {"chat_template": stock("qwen2_5"), "train_on": "each_turn", "on_unrendered": "error"}
    with pytest.raises(RecordError, match="leaves out its reasoning"):
        build_text_transform("chat", tokenizer=tokenizer, **options)({"messages": MESSAGES})
