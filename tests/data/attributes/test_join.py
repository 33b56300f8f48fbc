"""`join_by` makes one document of each run of documents with one value."""

import json
import pickle
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.attributes import with_attributes
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.storage import Storage
from hyper_parallel.tasks.cli import run_job
from tests.corpus import take_steps, tokens_of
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
    write_rows,
)
from tests.word_records import Words, prepare, texts_of

pytest.importorskip("duckdb")

SMALL = ("packing.seq_len=16", "dataloader.global_batch_size=4")


def repo(n):
    """Runs of four, one of which goes on into the second shard. A value comes back later, and some are null."""
    return None if 60 <= n < 64 else f"r{n // 4 % 5}"


GROUPS = [list(own) for _, own in groupby(range(100), lambda n: repo(n) or n)]


def joined(numbers):
    return [n + 1 for n in numbers for _ in range(length(n))]


def with_repo(n):
    return record(n) | {"repo": repo(n), "stars": n // 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), make=with_repo)


@pytest.mark.parametrize("kind", ["pairs", "cached", "uncached"])
@pytest.mark.sweep(every=2)
def test_consecutive_documents_with_one_value_are_one(folder, kind):
    data = dataset(folder, kind, join_by="repo", where="true")
    assert samples(data) == samples(pickle.loads(pickle.dumps(data))) == list(map(joined, GROUPS))
    assert samples(dataset(folder, kind, join_by="file")) == list(map(joined, SHARDS))
    assert copies(data, "length > 20", "stars % 3") == {
        own[0]: own[0] // 4 % 3 for own in GROUPS if len(joined(own)) > 20 and own[0] // 4 % 3
    }


@pytest.mark.parametrize("split_by", [None, "hash"])
@pytest.mark.sweep(every=2)
def test_a_joined_document_lies_in_one_split(folder, split_by):
    options = {"join_by": "repo", "split": [5, 3, 2], "split_by": split_by}
    splits = [samples(dataset(folder, "pairs", name, **options)) for name in ("train", "valid", "test")]
    assert sorted(each for split in splits for each in split) == list(map(joined, GROUPS))


@pytest.mark.parametrize("kind", ["pairs", "uncached"])
@pytest.mark.sweep(every=2)
def test_only_the_documents_that_where_chooses_are_joined(folder, kind):
    data = dataset(folder, kind, join_by="repo", where="quality > 0.7")
    kept = [own for group in GROUPS if (own := [n for n in group if quality(n) > 0.7])]
    found = copies(data, "quality > 0.7")
    assert [each for each in samples(data) if each[0] - 1 in found] == list(map(joined, kept))
    assert list(copies(data, "quality > 0.7 and stars < 3")) == [own[0] for own in kept if own[0] < 12]
    with pytest.raises(ConfigError, match=r"would join other documents than data.where does, as at record 2 of"):
        copies(data, "quality > 0.3")


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Some documents have masks, some records give none or two, and prepared shards end inside groups."""
    folder = tmp_path_factory.mktemp("masked")
    texts = [["", f"-{n} {n} {n}", f"{n} {n}|{n} -{n}", f"{n} {n} {n}"][n % 4] for n in range(1, 41)]
    write_rows(folder / "a.jsonl", [{"text": text, "repo": at // 5} for at, text in enumerate(texts)])
    prepare(str(folder / "a.jsonl"), folder / "out", Words(), shard_bytes=300, keep_columns=["repo"])
    data = with_attributes(IndexedDataset(str(folder / "out")), storage=Storage(cache_dir=folder), join_by="repo")
    return data, [" ".join(texts[at : at + 5]).replace("|", " ").split() for at in range(0, 40, 5)]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 16), st.integers(0, 16)), max_size=6))
def test_any_span_has_its_members_tokens_and_targets(masked, spans):
    data, words = masked
    assert texts_of(data) == list(map(" ".join, words))
    spans = [(index, *sorted(min(end, len(words[index])) for end in ends)) for index, *ends in spans]
    expected = [list(map(int, words[index][start:stop])) for index, start, stop in spans]
    columns = np.array(spans, np.int64).reshape(-1, 3).T
    assert [each["input_ids"].tolist() for each in data.read(*columns)] == [list(map(abs, own)) for own in expected]
    assert data.count_targets(*columns).tolist() == [sum(word > 0 for word in own[1:]) for own in expected]


@pytest.mark.parametrize("kind", ["pairs", "uncached"])
@pytest.mark.sweep(every=2)
def test_members_are_one_sample_and_any_of_them_excludes_it(folder, kind):
    file = "s1.bin" if kind == "pairs" else "s1.jsonl"
    overrides = "packing.seq_len=64", "dataloader.provenance=true"
    cfg = config(folder, kind, *overrides, join_by="repo", exclude=[{"file": file, "record": 2}])
    found = []
    with hp.build_dataloader(cfg) as loader:
        for batch in loader:
            for number, origin in enumerate(loader.origins(batch)):
                found.append(ids := batch["input_ids"][batch["token_sample"] == number].tolist())
                assert SHARDS[int(origin.file.rpartition("/s")[2][0])][origin.record - 1] == ids[0] - 1
    assert sorted(found) == [joined(own) for own in GROUPS if 31 not in own]


@pytest.mark.exhaustive
def test_a_run_goes_on_with_a_new_shard_unless_that_changes_a_joined_document(tmp_path):
    def loader(name, shards):
        write_corpus(tmp_path / name, shards, with_repo)
        return hp.build_dataloader(config(tmp_path / name, "pairs", *SMALL, join_by="repo"))

    with loader("first", [range(20), range(20, 42)]) as first:
        before, state = take_steps(first, 1), json.loads(json.dumps(first.state_dict()))
    with loader("more", [range(20), range(20, 42), range(44, 60)]) as more:
        more.load_state_dict(state)
        assert tokens_of(before + take_steps(more)) == joined([*range(42), *range(44, 60)])
    with loader("longer", [range(20), range(20, 42), range(42, 60)]) as longer, pytest.raises(StateError, match="s1"):
        longer.load_state_dict(state)


@pytest.mark.parametrize("kind", ["pairs", "uncached"])
@pytest.mark.sweep(every=2)
def test_inspect_and_locate_name_each_members_own_record(folder, tmp_path, kind):
    file = "s1.bin" if kind == "pairs" else "s1.jsonl"
    cfg = config(folder, kind, *SMALL, "task=locate", f"task.file={file}", "task.record=2", join_by="repo")
    pieces = sorted(run_job(cfg, tmp_path / "locate")["pieces"], key=lambda piece: piece["start"])
    assert {(piece["file"].rpartition("/")[2], piece["record"]) for piece in pieces} == {(file, 2)}
    assert [token for piece in pieces for token in range(piece["start"], piece["stop"])] == list(range(length(31)))
    cfg = config(folder, kind, *SMALL, "task=inspect", f"task.step={pieces[0]['step']}", join_by="repo")
    shown = [sample for row in run_job(cfg, tmp_path / "inspect")["rows"] for sample in row["samples"]]
    names = ("file", "record", "start", "stop")
    assert [pieces[0][name] for name in names] in [[sample[name] for name in names] for sample in shown]


@pytest.mark.parametrize(
    ("join_by", "message"), [("rep", "Did you mean repo"), ("length", "name of a column"), ("metadata", "has lists")]
)
@pytest.mark.sweep(every=3)
def test_a_wrong_column_is_refused(folder, join_by, message):
    with pytest.raises(ConfigError, match=message):
        dataset(folder, "pairs", join_by=join_by)


def test_sources_that_join_one_split_corpus_differently_are_refused(folder):
    source = {"type": "text", "path": f"{folder}/jsonl", "split": [9, 1]}
    cfg = hp.compose_config(["data=blend", f"cache_dir={folder}/cache", *SMALL])
    cfg.data.sources = {"a": source | {"where": "stars < 9", "join_by": "repo"}, "b": source | {"where": "stars >= 9"}}
    with pytest.raises(ConfigError, match=r"held-out data would be trained on.* with one join_by"):
        next(iter(hp.build_dataloader(cfg)))
