"""Records whose meaning only an option can settle are refused before the first step, with their count."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.text import build_text_transform
from hyper_parallel.migrations.former_reading import restore_readings
from tests.data.text.corpora import ROUTES, open_corpus, samples_of, write_lines

BARE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CALLS = {"messages": [Q, A | {"tool_calls": [{"name": "f"}]}]}
ROUTE_OPTIONS = {
    "cached": "data=chat",
    "uncached": "data=chat data.cache=false",
    "stream": "data=stream data.kind=chat",
}
# A record, what is said of two of them, and the options with how many samples each gives of those two and one more.
UNDECIDED = [
    (CALLS, "leaves out tool calls in 2 records", {"data.on_unrendered=warn": 3}),
    ({"messages": [Q, A | {"reasoning": "r"}]}, "leaves out reasoning in 2 records", {}),
    ({"messages": [Q, A], "label": 0}, "0 in 2 records", {"+data.keys.label=label": 1, "+data.keys.label=false": 3}),
    ({"prompt": "[INST] q [/INST]", "completion": "a"}, "templated in 2 records", {"data.special_tokens=text": 3}),
]
# A record, the slot that is in doubt, and what is read when each column is named for it.
UNDECIDED_COLUMNS = [
    ({"problem": "q", "solution": "4", "response": "5"}, "completion", {"response": "q 5", "solution": "q 4"}),
    ({"prompt": "q", "output": "4", "chosen": "5"}, "completion", {"output": "q 4", "chosen": "q 5"}),
    ({"prompt": "q", "response": "It is 5", "answer": "4"}, "completion", {"answer": "q 4"}),
    ({"prompt": "q", "question": "r", "output": "a"}, "prompt", {"prompt": "q a", "question": "r a"}),
    ({"prompt": "", "task": "Say a", "output": "a"}, "prompt", {"task": "Say a a", "prompt": "a"}),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("record", "said", "choices"), UNDECIDED)
def test_they_are_refused_until_an_option_decides(tokenizer, tmp_path, route, record, said, choices):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [Q, A]}, record, record])
    (tmp_path / "bare.jinja").write_text(BARE)

    def count_samples(option):
        overrides = [*ROUTE_OPTIONS[route].split(), f"data.path={path}", f"cache_dir={tmp_path}/cache", option]
        config = hp.compose_config([*overrides, f"data.model_assets.chat_template={tmp_path}/bare.jinja"])
        with hp.build_dataloader(config, tokenizer=tokenizer) as loader:
            return sum(int((batch["input_ids"] == 2).sum()) for batch in loader) // 2

    with pytest.raises(DataError, match=said) as error:
        count_samples("data.on_error=skip")
    assert all(option in str(error.value) for option in choices)
    assert {option: count_samples(option) for option in choices} == choices


def words_of(tokenizer, record, **options):
    (sample,) = build_text_transform("chat", tokenizer=tokenizer, chat_template=BARE, **options)(record)
    return " ".join(re.sub(r"<\|im_start\|>\w+|<\|im_end\|>", "", tokenizer.decode(sample["input_ids"])).split())


@pytest.mark.parametrize(("record", "slot", "choices"), UNDECIDED_COLUMNS)
def test_columns_that_could_fill_one_slot_are_refused_until_one_is_named(tokenizer, record, slot, choices):
    with pytest.raises(DataError) as error:
        words_of(tokenizer, record)
    assert all(f"+data.keys.{slot}={column}" in str(error.value) for column in choices)
    assert {column: words_of(tokenizer, record, keys={slot: column}) for column in choices} == choices


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"problem": "q", "solution": "Four", "answer": "2 + 2"}, "q Four"),
        ({"problem": "q", "response": "So 4", "answer": 4}, "q So 4"),
        ({"prompt": [Q | {"content": "Solve r"}], "problem": "r", "output": "a"}, "Solve r a"),
        (
            {"messages": [Q, A], "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            "q a",
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "response": "b"}, "q a"),
        ({"prompt": "", "output": "a", "id": "x17"}, "a"),
    ],
)
def test_columns_whose_meaning_is_settled_need_no_option(tokenizer, record, words):
    assert words_of(tokenizer, record) == words


def test_a_lone_column_with_a_usual_name_is_a_header(tokenizer, tmp_path):
    (path := tmp_path / "a.csv").write_text("Sentence\nOne.\n")
    dataset = open_corpus("text", path, tmp_path, tokenizer=tokenizer)
    assert dataset.refusal is None and len(dataset) == 1


def test_a_mask_of_an_unknown_name_is_refused_unless_the_record_has_another_or_it_is_a_field(tmp_path):
    record = {"input_ids": [5, 6, 7], "response_mask": [0, 0, 1], "special_tokens_mask": [1, 0, 0]}
    path = write_lines(tmp_path / "a.jsonl", [record] * 2)
    dataset = open_corpus("text", path, tmp_path)
    assert "response_mask looks like a loss mask in 2 records" in dataset.refusal and "special" not in dataset.refusal
    restore_readings(dataset, None)
    assert dataset.refusal is None
    assert open_corpus("text", path, tmp_path, fields={"response_mask": "token"}).refusal is None
    pq.write_table(pa.Table.from_pylist([record] * 2), table := tmp_path / "a.parquet")
    assert "response_mask looks like a loss mask in 2 records" in open_corpus("text", table, tmp_path).refusal
    assert open_corpus("text", table, tmp_path, fields={"response_mask": "token"}).refusal is None
    assert build_text_transform("identity")(record | {"labels": [-100, 6, 7]})[0]["labels"].tolist() == [-100, 6, 7]


@pytest.mark.parametrize("route", ROUTES)
def test_an_arrow_stream_that_was_cut_between_two_batches_is_refused(tokenizer, tmp_path, route):
    table, whole, cut = pa.table({"text": ["12345678"]}), tmp_path / "whole.arrow", tmp_path / "cut.arrow"
    with pa.ipc.new_stream(whole, table.schema) as writer:
        writer.write_table(table)
    cut.write_bytes(whole.read_bytes()[:-8])
    assert open_corpus("text", whole, tmp_path, route, tokenizer=tokenizer).refusal is None
    dataset = open_corpus("text", tmp_path / "*.arrow", tmp_path, route, tokenizer=tokenizer)
    assert "1 of 2 Arrow files have no end-of-stream mark" in dataset.refusal and "cut.arrow" in dataset.refusal
    restore_readings(dataset, None)
    assert dataset.refusal is None and len(samples_of(dataset)) == 2


@pytest.mark.parametrize("train_on", ["assistant", "each_turn", "all"])
@pytest.mark.parametrize(("opening", "stop"), [("<|{{ m.role }}|>", "<|user|>"), ("{{ m.role }}:", "</s>")])
def test_a_last_answer_that_the_template_leaves_open_is_closed(tokenizer, opening, stop, train_on):
    source = "{% for m in messages %}" + opening + "{{ m.content }}{% endfor %}"
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=source, train_on=train_on)
    (sample,) = transform({"messages": [Q, A]})
    labels = sample.get("labels", sample["input_ids"])
    assert tokenizer.decode(labels[labels >= 0]).endswith("a" + stop)


@pytest.mark.parametrize("route", ROUTES)
def test_a_run_of_an_earlier_release_keeps_its_open_answers_and_its_guesses(tokenizer, tmp_path, route):
    path = write_lines(tmp_path / "a.jsonl", [{"problem": "q", "solution": "4", "response": "5"}])
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    dataset = open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, chat_template=source)
    assert dataset.refusal
    restore_readings(dataset, None)
    assert dataset.refusal is None
    assert tokenizer.decode(samples_of(dataset)[0]["input_ids"]) == "<|user|>q<|assistant|>5"


@pytest.mark.parametrize("route", ["uncached", "stream"])
def test_one_beyond_the_first_records_stops_the_run_too(tokenizer, tmp_path, route):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [Q, A]}] * 512 + [CALLS])
    dataset = open_corpus("chat", path, tmp_path, route, tokenizer=tokenizer, chat_template=BARE, on_error="skip")
    with pytest.raises(DataError, match=r"line 513 of .*data\.on_unrendered=warn"):
        samples_of(dataset)


def test_a_prepared_folder_is_not_finished_with_them(tokenizer, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [CALLS])
    corpus = open_corpus("chat", path, tmp_path, tokenizer=tokenizer, chat_template=BARE).corpus
    with pytest.raises(DataError, match="tool calls in 1 record"):
        corpus.preparation().write(str(tmp_path / "out"), workers=1)
    assert not (tmp_path / "out/manifest.json").exists()


def test_dropping_the_reasoning_of_earlier_turns_is_no_loss(tokenizer):
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=BARE)
    assert len(transform({"messages": [Q, A | {"reasoning": "r"}, Q, A]})) == 1 and not transform.unrendered


def test_an_option_that_the_template_does_not_read_is_refused(tokenizer):
    transform = build_text_transform("chat", tokenizer=tokenizer, chat_template=BARE, template_options={"thinks": True})
    with pytest.raises(DataError, match=r"does not read these data\.template_options: thinks"):
        transform({"messages": [Q, A]})
