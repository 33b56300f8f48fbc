import pytest

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.text import build_text_transform
from tests.data.text.corpora import ROUTES, members_of, open_corpus, samples_of, stock, targets_of, write_lines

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
