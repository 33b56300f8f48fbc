"""A long plan is made once, on several threads, and gives what the plain one does."""

import os
import threading

import numpy as np
import pytest

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import spread
from hyper_parallel.data.indexed.hash_split import HashSplitDataset
from hyper_parallel.data.indexed.reader import IndexedDataset
from hyper_parallel.data.indexed.writer import IndexedWriter
from hyper_parallel.data.mixture import pool_size
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.splits import HashSplit
from hyper_parallel.data.storage import Storage
from hyper_parallel.distributed_data import seek_index
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.schema import sum_by_row
from hyper_parallel.distributed_data.simulator import Simulator
from tests.corpus import make_loader, some_lengths, take_steps

PHASES = [{"start": 3000, "global_batch_size": 4}, {"start": 6000, "seq_len": 12}]
CASES = {
    "lone": {},
    "phases": {"phases": PHASES, "drop_last": True},
    "regrouped": {"balance": "window", "skip_steps": [3, 70]},
    "exclusion": {
        "limits": {"exclude": [{"file": "a.bin", "record": n} for n in range(1, 60)]},
        "sampler_type": "single",
    },
    "blend": {"weights": {"a": 3, "b": 1}, "phases": PHASES},
    "schedule": {"weights": {"a": 3, "b": [[0, 1], [9000, 4]]}},
}


def write(prefix, lengths):
    with IndexedWriter(prefix, np.uint16) as writer:
        for length in lengths:
            writer.add_document(np.arange(length))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for seed, name in enumerate("ab"):
        write(folder / name, some_lengths(900, seed=seed))
    return folder


@pytest.fixture
def opened(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(seek_index, "STRIDE", 100)
    monkeypatch.setattr(pool_size, "POOL_RECORDS", 70)
    monkeypatch.setattr(pool_size, "MIN_POOL_RECORDS", 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)

    def opened(weights=None, path=folder / "a", limits=None, cache=tmp_path / "cache", **options):
        storage = Storage(cache_dir=str(cache))
        dataset = IndexedDataset(str(path), storage=storage)
        if weights:
            dataset = BlendDataset({"a": dataset, "b": IndexedDataset(str(folder / "b"), storage=storage)}, weights)
        if limits:
            dataset.source_limits = read_limits("data", **limits)
        return make_loader(dataset, **{"window": 32, **options})

    return opened


@pytest.fixture
def planned(monkeypatch):
    """The thread of each window that is packed."""
    threads, plan = [], Planner.pack
    monkeypatch.setattr(Planner, "pack", lambda *given: threads.append(threading.current_thread()) or plan(*given))
    return threads


def state_after(loader, blocks, step):
    block = next(block for block in blocks if block.start.step + block.steps >= step)
    return loader.schedule.order.state(block.cursor(step - block.start.step)).to_dict()


def plainly(loader):
    at = loader.cursor
    while True:
        for block in loader.schedule.blocks(at, loader.source):
            yield block
        at = block.cursor(block.steps)


def far(loader, step):
    """Whether the replay began at a kept cursor, once it has proved to give the state that the plain plan does."""
    blocks = Simulator(loader).blocks(loader.cursor, step)
    first = next(blocks)
    found = state_after(loader, (block for part in ([first], blocks) for block in part), step)
    assert found == state_after(loader, plainly(loader), step)
    return first.start.step > loader.step


@pytest.mark.parametrize("case", CASES)
def test_the_length_and_a_far_step_are_planned_once_and_are_those_of_the_plain_plan(case, opened, planned):
    loader = opened(**CASES[case])
    length = len(loader)
    assert threading.main_thread() not in planned
    planned.clear()
    assert len(opened(**CASES[case], dp_rank=1, dp_size=2)) == length // 2 and not planned
    assert length == sum(1 for _ in loader)
    assert far(opened(**CASES[case]), 60) and far(opened(**CASES[case]), 250)
    planned.clear()
    next(Simulator(loader := opened(**CASES[case])).blocks(loader.cursor, 250))
    assert len(planned) < 4


def test_a_resumed_run_uses_the_kept_cursors_of_its_start_unless_it_has_left_their_way(opened, planned):
    loader, changed = opened(), opened(global_batch_size=4)
    length = len(loader)
    take_steps(loader, 30), take_steps(changed, 30)
    resumed = opened()
    resumed.load_state_dict(loader.state_dict())
    planned.clear()
    assert len(resumed) == length and len(planned) < 8
    assert far(resumed, 70)
    resumed.load_state_dict(changed.state_dict())
    assert not far(resumed, 70) and far(resumed, 70)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"seq_len": 15},
        {"window": 31},
        {"strategy": "greedy"},
        {"oversized": "drop"},
        {"global_batch_size": 4},
        {"balance": "window"},
        {"sampler_type": "single"},
        {"phases": PHASES},
        {"limits": {"exclude": [{"file": "a.bin", "record": 5}]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_have_kept_cursors_of_their_own(change, opened):
    len(opened())
    assert not far(opened(**change), 40)


def test_an_edit_that_no_fingerprint_sees_is_planned_anew(opened, tmp_path):
    lengths, states = some_lengths(3000), []
    for pair in ([9, 3], [3, 9]):
        write(tmp_path / "c", [5, 5, 5, *pair, *lengths])
        loader = opened(path=tmp_path / "c")
        assert not far(loader, 40)
        states.append(loader.state_dict())
    assert states[0] == states[1]


def test_tokens_that_change_under_the_same_index_are_planned_anew(opened, tmp_path):
    """Shared prefixes and a split by hash go by the tokens, of which a fingerprint sees few."""
    write(tmp_path / "c", [8] * 600)
    sharing = {"planner": Planner(seq_len=16, window=32, share_prefixes=True), "global_batch_size": 2}
    sharing["constructor"] = build_constructor(FieldPacker(), RowCollator(), seq_len=16, share_prefixes=True)

    def loaders(splits):
        whole = opened(path=tmp_path / "c").source
        half = HashSplitDataset(whole, HashSplit(0, 0.5), splits)
        return PackingDataLoader(whole, **sharing), make_loader(half, window=32, global_batch_size=1)

    tokens = np.memmap(tmp_path / "c.bin", np.uint16).reshape(600, 8)
    tokens[:, -1] = np.arange(600)
    before = list(map(len, loaders(tmp_path / "splits")))
    unprobed = np.setdiff1d(np.arange(600), [*spread(600, 64), *spread(600, 4)])
    tokens[unprobed, 0] = 100 + unprobed
    for loader, length in zip(loaders(tmp_path / "pruned"), before, strict=True):
        assert len(loader) == sum(1 for _ in loader) != length


def test_steps_that_a_users_cost_model_groups_are_not_kept(opened):
    def loader(dear):
        def costs(lengths, row_starts, encoder_cost):
            return sum_by_row(lengths + 50 * (lengths == dear), row_starts)

        planner = Planner(seq_len=16, window=200, balance="window", cost_model=costs)
        return PackingDataLoader(opened().source, planner=planner, global_batch_size=4)

    len(loader(5))
    assert not far(loader(9), 120)


def test_a_damaged_or_unwritable_cache_only_costs_time(opened, tmp_path, logged):
    length = len(opened())
    for path in (tmp_path / "cache/plans").glob("*/[!.]*.json"):
        path.write_text(path.read_text().replace('"bins": ', '"bins": 1'))
    assert not far(opened(), 60) and len(opened()) == length
    (tmp_path / "file").touch()
    assert len(opened(cache=tmp_path / "file/cache")) == length
    assert any("This plan is not kept" in message for message in logged)


def test_damage_in_a_window_that_is_planned_ahead_is_raised_only_there(opened, tmp_path):
    write(tmp_path / "c", some_lengths(3000))
    loader = opened(path=tmp_path / "c", sampler_type="single")
    loader.state_dict()
    with (tmp_path / "c.idx").open("r+b") as file:
        file.seek(34 + 4 * 1500)
        file.write(b"\xff" * 4)

    def steps(threads):
        reached = 0
        with pytest.raises(DataError, match="damaged at document 1501"):
            for block in loader.schedule.blocks(loader.cursor, loader.source, threads=threads):
                reached += block.steps
        return reached

    assert steps(4) == steps(1) > 40
