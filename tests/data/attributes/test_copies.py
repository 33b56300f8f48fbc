"""`where` and `repeats` give each document the copies that plain Python would, in every kind of dataset."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.attributes import select_documents, with_attributes
from hyper_parallel.data.attributes.sql import Query
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.storage import Storage
from hyper_parallel.trainer.build import LoaderParts
from tests.data.attributes.corpora import (
    SHARDS,
    config,
    copies,
    dataset,
    length,
    quality,
    record,
    samples,
    write_corpus,
    write_pair,
    write_rows,
)

pytest.importorskip("duckdb")

WHERE, REPEATS = "quality > 0.3 and lang = 'en' and length < 8", "case when quality > 0.8 then 3 else 1 end"
EXPECTED = {n: 3 if quality(n) > 0.8 else 1 for n in range(0, 100, 2) if quality(n) > 0.3 and length(n) < 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def pairs(folder):
    storage = Storage(cache_dir=folder / "cache")
    return with_attributes(IndexedDataset(str(folder / "pairs")), storage=storage, attributes=folder / "scores")


@pytest.mark.parametrize(
    ("kind", "path"),
    [("pairs", "pairs")] + [(kind, path) for kind in ("cached", "uncached", "stream") for path in ("jsonl", "parquet")],
)
@pytest.mark.sweep(every=3)
def test_every_kind_of_dataset_gives_the_same_copies(folder, kind, path):
    data = dataset(folder, kind, path=str(folder / path))
    assert copies(data, WHERE, REPEATS) == EXPECTED
    assert list(copies(data, "site = 'b' and n < 20")) == list(range(1, 20, 3))
    assert list(copies(data, "file like '%/s1.%'")) == list(SHARDS[1])


@pytest.mark.exhaustive
def test_records_in_memory_have_their_own_columns(folder):
    for cache in (True, False):
        data = LoaderParts(config(folder, "cached", path=None, cache=cache), dataset=list(map(record, range(100))))
        assert copies(data.dataset(), WHERE, REPEATS) == EXPECTED


@pytest.mark.parametrize(
    ("kind", "split_by"), [("pairs", None), ("pairs", "hash"), ("uncached", None), ("cached", None)]
)
@pytest.mark.sweep(every=4)
def test_a_documents_split_does_not_depend_on_where(folder, kind, split_by):
    options = {"split": [6, 3, 1], "split_by": split_by}
    for name in ("train", "valid"):
        owned = {ids[0] - 1 for ids in samples(dataset(folder, kind, name, **options))}
        data = dataset(folder, kind, name, where=WHERE, repeats=REPEATS, **options)
        assert copies(data, WHERE, REPEATS) == {n: count for n, count in EXPECTED.items() if n in owned}
        assert (data.source_limits.where, data.source_limits.repeats) == (WHERE, REPEATS if name == "train" else None)


def test_the_totals_count_documents_and_tokens(folder):
    found = select_documents(pairs(folder), WHERE, REPEATS, 0)
    tokens = [sum(map(length, range(100))), sum(map(length, EXPECTED)), sum(length(n) * c for n, c in EXPECTED.items())]
    assert tuple(found.totals) == (100, 0, *tokens)
    assert found.counts == [len(EXPECTED), *[list(EXPECTED.values()).count(3)] * 2]


@given(st.integers(1, 1000), st.integers(0, 999))
def test_the_documents_with_more_than_some_copies_are_listed(folder, most, copy):
    found, expected = select_documents(pairs(folder), None, f"n * 37 % {most + 1}", 0), np.arange(100) * 37 % (most + 1)
    assert found.copies(np.arange(100)).tolist() == expected.tolist()
    for level in (0, copy % most, copy):
        assert found.chosen(level).tolist() == np.flatnonzero(expected > level).tolist()


def test_a_null_or_a_nan_chooses_nothing_and_is_counted(tmp_path, logged):
    scores = {3: None, 4: float("nan"), 5: None}
    write_corpus(tmp_path, [range(8)], lambda n: record(n) | {"quality": scores.get(n, n / 10)})
    for data in (pairs(tmp_path), dataset(tmp_path, "cached")):
        for where, repeats in (("quality > 0.15", None), ("not quality <= 0.15", "1"), (None, "quality > 0.15")):
            found = select_documents(data, where, repeats, 0)
            assert (found.chosen().tolist(), found.totals.nulls) == ([2, 6, 7], 3)
        assert list(copies(data, "quality is null")) == [3, 4, 5]
    assert any("gives null for 3 documents" in message for message in logged)


@pytest.mark.parametrize("kind", ["stream", "pairs", "cached"])
@pytest.mark.sweep(every=3)
def test_a_fraction_is_a_seeded_share_that_other_shards_and_thresholds_do_not_move(tmp_path, kind):
    shards = [range(400), range(400, 800)]
    both = dataset(write_corpus(tmp_path / "both", shards), kind)
    share = copies(both, None, "0.3")
    assert 200 < len(share) < 280
    assert {n - 400 for n in share if n >= 400} != {n for n in share if n < 400}
    assert copies(both, None, "0.3", seed=1) != share
    assert share.keys() < copies(both, None, "0.5").keys()
    assert copies(both, "quality > 0.5", "2.3") == {n: 2 + (n in share) for n in range(800) if quality(n) > 0.5}
    moved = dataset(write_corpus(tmp_path / "moved", shards[1:]), kind)
    assert copies(moved, None, "0.3") == {n: 1 for n in share if n >= 400}


def test_only_an_added_or_rescored_shard_is_evaluated(tmp_path, monkeypatch):
    evaluated, evaluate = set(), Query.evaluate
    monkeypatch.setattr(Query, "evaluate", lambda *given: evaluated.add(given[-1][-2:]) or evaluate(*given))

    def select():
        evaluated.clear()
        return select_documents(pairs(tmp_path), "quality > 0.5", None, 0).fingerprints

    write_corpus(tmp_path)
    first = select()
    assert evaluated == {"s0", "s1", "s2"}
    assert (select(), evaluated) == (first, set())
    write_pair(tmp_path / "pairs" / "a0", range(100, 103))
    write_rows(tmp_path / "scores" / "a0.parquet", [{"quality": 1.0}] * 3)
    assert (select()[1:], evaluated) == (first, {"a0"})
    write_rows(tmp_path / "scores" / "s1.parquet", [{"quality": 1.0}] * 11)
    assert ([old == new for old, new in zip(first, select()[1:], strict=True)], evaluated) == ([1, 0, 1], {"s1"})
    shutil.rmtree(tmp_path / "cache")
    assert select()[1] == first[0]


@pytest.mark.parametrize("kind", ["uncached", "stream"])
@pytest.mark.sweep(every=2)
def test_where_does_not_hide_a_record_that_cannot_be_parsed(tmp_path, kind):
    path = write_rows(tmp_path / "jsonl" / "a.jsonl", [record(0), record(1)])
    path.write_text(path.read_text() + "{broken\n")
    found = select_documents(data := dataset(tmp_path, kind, on_error="skip"), "n = 1", None, 0)
    block = data.files.blocks[0] if kind == "stream" else None
    given = (block, [raw for raw, _ in data.files.read_block(block)]) if block else (np.arange(3),)
    assert found.copies(*given).tolist() == [0, 1, 1]


@pytest.mark.parametrize("repeats", ["-1", "1001", "'nan'::double"])
def test_repeats_outside_their_bounds_are_refused(folder, repeats):
    with pytest.raises(ConfigError, match="must be from 0 to 1000"):
        select_documents(pairs(folder), None, repeats, 0)


@pytest.mark.parametrize("option", ["attributes", "join_by"])
@pytest.mark.sweep(every=2)
def test_a_stream_refuses_what_needs_record_numbers(folder, option):
    with pytest.raises(ConfigError, match=f"data.{option} needs each record's number"):
        dataset(folder, "stream", **{option: "n"})


@pytest.mark.exhaustive
def test_cached_samples_with_fields_have_their_records_columns(folder):
    data = LoaderParts(config(folder, "cached", "+fields.quality=sample", split=[1, 1]), "valid").dataset()
    assert copies(data, WHERE, REPEATS) == {n: EXPECTED[n] for ids in samples(data) if (n := ids[0] - 1) in EXPECTED}
