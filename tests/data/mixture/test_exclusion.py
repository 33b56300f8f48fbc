"""An exclusion removes its document and moves nothing else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from tests.corpus import Measured, Unmeasured, make_loader, rows_of, run_job, some_lengths, take_steps, tokens_of
from tests.shards import documents, tokens_in, write_shard

LENGTHS = some_lengths(90, 40)
EDGES = np.cumsum([0, *LENGTHS])


def without(dataset, records):
    dataset = as_dataset(dataset)
    dataset.source_limits = read_limits("data", exclude=[{"record": record + 1} for record in records])
    return dataset


def batches_by_step(loader):
    """Each step's micro-batches, by the step's number."""
    steps = {}
    for step in loader.steps():
        batches = list(step)
        steps[loader.step] = batches
    return steps


@given(
    st.sampled_from([Measured, Unmeasured]),
    st.lists(st.integers(0, 89), min_size=1, max_size=6, unique=True),
    st.sampled_from(["tight", "concat", "none"]),
    st.sampled_from(["none", "step", "window", "lockstep"]),
    st.booleans(),
)
def test_every_other_token_keeps_its_step_and_its_row(kind, records, strategy, balance, is_blend):
    options = {"strategy": strategy, "balance": balance, "window": 25, "skip_steps": [3]}
    options["phases"] = [{"start": 500, "seq_len": 24}, {"start": 1100, "global_batch_size": 4}]
    gone = {token for record in records for token in range(*EDGES[record : record + 2])}

    def run(excluded):
        dataset = without(kind(LENGTHS), excluded)
        dataset = BlendDataset({"a": dataset, "b": Measured([7] * 30, first=10**6)}) if is_blend else dataset
        loader = make_loader(dataset, **options)
        return batches_by_step(loader), loader

    (whole, plain), (less, loader) = run([]), run(records)
    expected = {
        number: [tuple(token for token in row if token not in gone) for batch in step for row in rows_of(batch)]
        for number, step in whole.items()
    }
    assert {number: [row for batch in step for row in rows_of(batch)] for number, step in less.items()} == {
        number: rows for number, rows in expected.items() if any(rows)
    }
    for step in less.values():
        assert step[0]["num_items_in_batch"] == max(sum(int((each["labels"] != -100).sum()) for each in step), 1)
    assert loader.tokens_seen == plain.tokens_seen
    assert loader.stats.tokens + loader.stats.dropped_tokens == loader.stats.tokens_read == plain.stats.tokens_read


@pytest.mark.parametrize("balance", ["step", "lockstep"])
def test_an_exclusion_on_resume_leaves_each_rank_its_other_samples(balance):
    options = {"balance": balance, "dp_size": 2, "dp_rank": 1, "skip_steps": [5]}
    _, state = run_job(lambda: Measured(LENGTHS), most=2, balance=balance)
    steps = []
    for records in ([], [int(np.argmax(LENGTHS))]):
        loader = make_loader(without(Measured(LENGTHS), records), **options)
        loader.load_state_dict(state)
        steps.append(take_steps(loader))
    gone = range(*EDGES[records[0] : records[0] + 2])
    assert (
        steps[1] == [[tuple(each for each in row if each not in gone) for row in step] for step in steps[0]] != steps[0]
    )


def test_a_step_that_holds_only_excluded_documents_is_passed_over():
    def open_loader():
        return make_loader(without(Measured([16] * 10), [2, 3]), global_batch_size=2, sampler_type="single")

    loader, resumed = open_loader(), open_loader()
    assert len(loader) == 8 and list(batches_by_step(loader)) == [1, 3, 4, 5]
    take_steps(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == 8


def test_data_that_is_all_excluded_is_refused():
    with pytest.raises(DataError, match="exclude names them all"):
        take_steps(make_loader(without(Measured([5] * 3), range(3))))


def test_a_document_that_is_too_long_can_be_excluded_where_it_would_be_an_error():
    loader = make_loader(without(Measured([5, 99, 5]), [1]), oversized="error")
    assert sum(map(len, take_steps(loader)[0])) == 10


def test_a_row_that_shared_a_prefix_with_an_excluded_sample_holds_that_prefix_itself():
    samples = [{"input_ids": np.array([1, 2, 3, 4, 10 + number, 20 + number])} for number in range(3)]
    constructor = build_constructor(FieldPacker(), RowCollator(), seq_len=16, share_prefixes=True)
    planner = Planner(seq_len=16, share_prefixes=True)
    loader = PackingDataLoader(without(samples, [0]), planner=planner, constructor=constructor, global_batch_size=1)
    (batch,) = loader
    assert batch["packing_length"].tolist() == [8] and batch["num_items_in_batch"] == 10
    assert (loader.stats.tokens, loader.stats.shared_tokens, loader.stats.padding) == (12, 4, 8)


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Gives the tokens that these lists remove from two sources, whose files differ only in their top folder."""
    monkeypatch.chdir(tmp_path)
    for shard, name in enumerate(["v1", "v2"]):
        (tmp_path / name / "train").mkdir(parents=True)
        write_shard(tmp_path / name / "train/part", documents("a", shard))

    def removed(on_unmatched="raise", **lists):
        limits = {name: read_limits(name, exclude=own, on_unmatched=on_unmatched) for name, own in lists.items()}
        blend = BlendDataset({name: IndexedDataset(name) for name in ("v1", "v2")}, limits=limits)
        return sorted({*tokens_in("a", [0, 1])} - {*tokens_of(take_steps(make_loader(blend)))})

    return removed


def test_an_entry_removes_its_own_document_whatever_its_source_is_called_and_in_whichever_list(versions):
    entry, document = {"file": "v1/train/part.bin", "record": 2}, documents("a", 0)[1]
    assert versions(v1=[entry | {"source": "renamed"}]) == document
    assert versions(v2=[entry | {"source": "v1"}]) == document
    assert versions(v1=[entry], v2=[entry]) == document


@pytest.mark.parametrize(
    ("file", "record"), [("v1/train/part.bin", 2), ("/moved/train/part.bin", 2), ("v2/train/part.bin", 99), (None, 2)]
)
def test_an_entry_that_names_no_document_of_its_source_is_refused(versions, file, record):
    entries = [{"file": file, "record": record}]
    with pytest.raises(ConfigError, match=r"1 of the entries of data.sources.v2.exclude name nothing.*on_unmatched"):
        versions(v2=entries)
    assert versions("skip", v2=entries) == []


def test_an_entry_that_fits_a_file_of_each_of_two_sources_is_refused(versions):
    entries = [{"file": "train/part.bin", "record": 2}]
    with pytest.raises(ConfigError, match=r"may mean .*v1/train/part.bin or .*v2/train/part.bin"):
        versions(v1=entries, v2=entries)
