import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.text import build_text_transform
from tests.data.text.corpora import ROUTES, open_corpus, samples_of, write_lines

IDS = [11, 12, 13, 21, 22]
TEXT = "the user asks the assistant: what is the weather in Paris?"


def as_lists(samples):
    return [{name: values.tolist() for name, values in sample.items()} for sample in samples]


@pytest.mark.parametrize(
    "more",
    [
        {"seq_lengths": [3, 2]},
        {"Seq_Lens": "[3, 2]"},
        {"cu_seqlens": [0, 3, 5]},
        {"seq_start_id": [0, 3]},
        {"position_ids": [0, 1, 2, 0, 1], "labels": [-100, 12, 13, -100, 22]},
        {"position_ids": [2, 3, 4, 2, 3], "labels": IDS},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0], "seq_lengths": [4, 3]},
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 1, 1, 1, 0], "seq_lengths": [3, 2]},
    ],
    ids=str,
)
def test_a_packed_row_keeps_its_boundaries(more):
    samples = build_text_transform("identity")({"input_ids": IDS} | more)
    assert as_lists(samples) == [{"input_ids": IDS[:3]}, {"input_ids": IDS[3:]}]


def test_packed_conversations_keep_their_masks_and_wrong_boundaries_are_refused():
    transform = build_text_transform("identity")
    samples = transform({"input_ids": IDS, "seq_lengths": [3, 2], "completion_mask": [0, 0, 1, 0, 1]})
    assert [sample["labels"] for sample in as_lists(samples)] == [[-100, -100, 13], [-100, 22]]
    assert len(transform({"input_ids": IDS, "position_ids": [0, 1, 2, 3, 4], "seq_lengths": 5})) == 1
    with pytest.raises(RecordError, match="seq_lengths do not divide its 5"):
        transform({"input_ids": IDS, "seq_lengths": [3, 3]})


@pytest.mark.parametrize("route", ROUTES)
def test_a_table_hands_over_its_boundaries_and_labels_that_equal_the_ids_mean_plain_text(tmp_path, route):
    pq.write_table(pa.table({"input_ids": [IDS], "labels": [IDS], "seq_lengths": [[3, 2]]}), tmp_path / "a.parquet")
    samples = samples_of(open_corpus("text", tmp_path / "a.parquet", tmp_path, route))
    assert as_lists(samples) == [{"input_ids": IDS[:3]}, {"input_ids": IDS[3:]}]


def test_an_array_that_is_left_behind_is_a_warning(tmp_path, logged):
    open_corpus("text", write_lines(tmp_path / "a.jsonl", [{"input_ids": IDS, "scores": [0, 0, 1, 1, 1]}]), tmp_path)
    assert "reach no model: scores (1 record)" in logged[-1]


def test_ids_in_a_cell_are_ids():
    assert as_lists(build_text_transform("identity")({"input_ids": json.dumps(IDS), "labels": ""})) == [
        {"input_ids": IDS}
    ]


@pytest.mark.parametrize(
    ("kind", "source", "trusting", "anew"),
    [
        ("text", {"text": TEXT}, {"text_key": "input_ids"}, {"text_key": "text"}),
        ("chat", {"prompt": "q", "completion": TEXT}, {"keys": {"messages": False}}, {"keys": {"prompt": "prompt"}}),
    ],
)
def test_ids_beside_their_text_are_used_unless_another_tokenizer_made_them(tokenizer, kind, source, trusting, anew):
    def read(ids, **options):
        transform = build_text_transform(kind, tokenizer=tokenizer, chat_template="chatml", **options)
        return transform(source | {"input_ids": ids})[0]["input_ids"].tolist(), transform.record_warnings.counts

    own = tokenizer.encode(TEXT)
    for ids in (own, own[:5], own[4:], tokenizer.encode(f"<s>A long system prompt. {TEXT}</s>")):
        used, notes = read(ids)
        assert used == ids and any(each.startswith("ids_used") for each in notes)
    foreign = [(7 * each + 3) % len(tokenizer) for each in own]
    with pytest.raises(RecordError, match="another tokenizer"):
        read(foreign)
    assert read(foreign, **trusting)[0] == foreign
    assert TEXT in tokenizer.decode(read(foreign, **anew)[0])
