import pytest

from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.transform import Transform, skip_limit
from tests.data.online.reading import save


def repeat(record):
    if record["n"] < 0:
        raise RecordError("it is negative")
    return [{"input_ids": [record["n"]]}] * record["n"]


def test_errors_of_parsing_and_of_the_transform_name_their_line(tmp_path):
    path = save(tmp_path, "a.jsonl", '{"n": 2}\noops\n\n{"n": -1}\n{"n": 0}\n')
    dataset = TransformedDataset(IndexedRecords(RecordFiles(path), tmp_path / "cache"), repeat, on_error="skip")
    none, negative, broken, two = dataset.load([3, 2, 1, 0])
    assert (none, two, dataset.max_skipped) == ([], [{"input_ids": [2]}] * 2, 1000)
    assert str(negative) == f"line 4 of {path}: it is negative"
    assert str(broken).startswith(f"line 2 of {path}: it is not valid JSON")


def test_splits_of_any_dataset_are_disjoint_and_complete():
    parts = [TransformedDataset(range(10), None, split=[7, 2, 1], split_name=x) for x in ("train", "valid", "test")]
    assert [sample for part in parts for (sample,) in part.load(range(len(part)))] == list(range(10))
    assert parts[1].origin(0).record == 8
    assert len({part.fingerprint() for part in parts}) == 3


def test_the_fingerprint_follows_the_records():
    first, same, other = (TransformedDataset([{"n": n}], repeat).fingerprint() for n in (1, 1, 2))
    assert first == same != other


def test_a_batch_method_gets_the_good_records_together():
    class Counter:
        def batch(self, records):
            return [{"of": len(records)} if record else None for record in records]

    error = RecordError("bad")
    assert Transform(Counter()).apply([1, error, 0]) == [[{"of": 2}], error, []]


def test_rows_of_a_datasets_table_lose_the_nulls_that_arrow_added():
    import datasets

    rows = [{"tools": [{"x": 1}]}, {"tools": [{"y": 2}]}]
    assert TransformedDataset(datasets.Dataset.from_list(rows), None).load([0, 1]) == [[row] for row in rows]


@pytest.mark.parametrize(
    ("records", "cause"), [({"train": [1]}, "split=train"), (iter([1]), "map-style"), ([], "no records")]
)
def test_what_is_not_a_dataset_is_refused(records, cause):
    with pytest.raises((ConfigError, DataError), match=cause):
        TransformedDataset(records, None)


def test_the_skip_limit_is_zero_unless_skipping_is_asked_for():
    assert (skip_limit("raise", 5), skip_limit("skip", 5)) == (0, 5)
    with pytest.raises(ConfigError, match="Did you mean skip"):
        skip_limit("skipp", 5)
