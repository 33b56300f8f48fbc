import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.registry import build_dataset
from tests.data.text.corpora import CASES, ROUTES, open_corpus, samples_of, write_lines

FIELDS = {"reward": "sample", "top": "token"}
RECORDS = [
    {"input_ids": [5, 6, 7], "Reward": 0.5, "top": [[1, 2], [3, 4], [5, 6]], "url": "a"},
    {"input_ids": [8, 9, 10], "Reward": -1.0, "top": [[7, 8], [9, 10]], "url": "b"},
]


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    else:
        write_lines(path, records)
    return path


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "arrow", "csv"])
def test_columns_become_fields_in_every_format(tmp_path, tokenizer, route, ending, logged):
    path = write(tmp_path / f"a.{ending}", RECORDS)
    samples = samples_of(open_corpus("text", path, tmp_path, route, tokenizer=tokenizer, fields=FIELDS))
    assert [(each["reward"].item(), each["top"].tolist()) for each in samples] == [
        (record["Reward"], record["top"]) for record in RECORDS
    ]
    said = "\n".join(logged)
    assert "Unused columns: url." in said and "reward → fields.reward" in said and "Arrays beside" not in said


def test_a_field_beside_text_is_read_from_a_table(tmp_path, tokenizer):
    path = write(tmp_path / "a.parquet", [{"body": "Hi.", "id": 1, "reward": 2}])
    dataset = open_corpus("text", path, tmp_path, tokenizer=tokenizer, text_key="body", fields={"reward": "sample"})
    assert [each["reward"] for each in samples_of(dataset)] == [2]


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_a_declared_label_keeps_the_records_that_it_rejects(tmp_path, tokenizer, ending, logged):
    records = list(map(json.loads, (CASES / "kto_label.jsonl").read_text().splitlines()))
    path = write(tmp_path / f"a.{ending}", records)
    dataset = open_corpus("chat", path, tmp_path, tokenizer=tokenizer, fields={"label": "sample"})
    assert [each["label"].item() for each in samples_of(dataset)] == [False, True]
    assert not any("not trained on" in line for line in logged)


def test_token_values_follow_their_tokens_out_of_a_padded_and_packed_row(tmp_path):
    record = {"input_ids": [0, 1, 2, 3, 4, 5, 6], "attention_mask": [0, 1, 1, 2, 2, 3, 3]}
    record |= {"loss_mask": [0, 0, 1, 0, 0, 0, 1], "old": [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0], "reward": 3}
    path, fields = write(tmp_path / "a.jsonl", [record]), {"old": "token", "reward": "sample"}
    samples = samples_of(open_corpus("text", path, tmp_path, fields=fields))
    assert [(each["input_ids"].tolist(), each["old"].tolist(), each["reward"]) for each in samples] == [
        ([1, 2], [0.5, 1.0], 3),
        ([5, 6], [2.5, 3.0], 3),
    ]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Reward": None}, "its Reward is empty"),
        ({"Reward": "high"}, "its reward cannot be read"),
        ({"Reward": [1, 2]}, r"its reward has the shape \(2,\)"),
        ({"top": [[1, 2]]}, "its top has 1 values.* 3 tokens, or of its 2 targets"),
        ({"top": [[1, 2], [3]]}, "its top must hold only numbers"),
        ({"top": [[1, 2], [3, None]]}, "its top must hold only numbers"),
        ({"top": 4}, r"its top has shape \(\)"),
    ],
    ids=str,
)
def test_a_missing_or_misshapen_value_is_a_bad_record(tmp_path, route, change, message):
    path = write(tmp_path / "a.jsonl", [*RECORDS, RECORDS[0] | change])
    with pytest.raises(RecordError, match=f"line 3 of .*a.jsonl: {message}"):
        raise samples_of(open_corpus("text", path, tmp_path, route, fields=FIELDS))[-1]


def test_a_misspelt_field_lists_the_columns(tmp_path):
    with pytest.raises(RecordError, match=r"no column rewards, which fields\.rewards declares; its columns are"):
        open_corpus("text", write(tmp_path / "a.jsonl", RECORDS), tmp_path, fields={"rewards": "sample"})


class Halves:
    columns = ("input_ids",)

    def fingerprint(self):
        return "1"

    def __call__(self, record):
        return [{"input_ids": ids, "half": at} for at, ids in enumerate(np.array_split(record["input_ids"] * 2, 2))]


@pytest.mark.parametrize("route", ROUTES)
def test_fields_come_from_a_users_transform_or_pass_around_it(tmp_path, route):
    path, fields = write(tmp_path / "a.parquet", RECORDS), {"half": "sample", "reward": "sample"}
    samples = samples_of(open_corpus("text", path, tmp_path, route, data_transform=Halves(), fields=fields))
    assert [(each["half"], each["reward"]) for each in samples] == [(0, 0.5), (1, 0.5), (0, -1), (1, -1)]


@pytest.mark.parametrize("route", ROUTES)
def test_a_fingerprint_knows_the_fields_and_is_unchanged_without_them(tmp_path, route):
    path = write(tmp_path / "a.jsonl", RECORDS)
    choices = (None, {}, {"reward": "sample"}, FIELDS)
    prints = [open_corpus("text", path, tmp_path, route, fields=fields).fingerprint() for fields in choices]
    assert prints[0] == prints[1] and len(set(prints)) == 3


@pytest.mark.parametrize("kind", ["indexed", "gpt", "dummy", "omni"])
def test_data_without_columns_refuses_fields(kind):
    with pytest.raises(ConfigError, match=rf"fields\.reward is declared, and data={kind} cannot"):
        build_dataset(kind, fields={"reward": "sample"})


@pytest.mark.parametrize("route", ROUTES)
def test_the_one_column_beside_a_field_is_not_taken_for_a_missing_text(route, tokenizer, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "yes", "score": 1}, {"id": "doc-2", "score": 2}])
    options = {"tokenizer": tokenizer, "fields": {"score": "sample"}, "on_error": "skip"}
    dataset = open_corpus("text", path, tmp_path, route, **options)
    samples = [each for each in samples_of(dataset) if not isinstance(each, Exception)]
    assert [tokenizer.decode(each["input_ids"]) for each in samples] == ["yes</s>"]
