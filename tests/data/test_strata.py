"""The shuffle of very large sources: a bijection, with few blocks in use, that mixes as well as the plain one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data import permutation
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.permutation import BLOCK, permute, stratified, unstratified
from hyper_parallel.data.samplers import STRATA
from tests.corpus import Measured, make_loader, run_job, some_lengths, tokens_of

SIZE = 10**10 + 12_345


@given(st.integers(1, 9), st.integers(1, 9000), st.integers(0, 2**62))
def test_every_record_comes_once_in_whatever_parts_it_is_asked_for(count, more, key):
    size = 2 * BLOCK * count + more
    order = stratified(np.arange(size), size, count, key)
    assert np.array_equal(np.sort(order), np.arange(size))
    some = permute(np.arange(99), size, key)
    assert np.array_equal(stratified(some, size, count, key), order[some])


def test_the_order_is_pinned_and_the_kernels_equal_their_source(monkeypatch):
    positions = np.array([0, 1, 2, 10**9, SIZE - 1])
    assert stratified(positions, SIZE, STRATA, 7).tolist() == [8082329425, 15149365, 7383486496, 6913225954, 3938603494]
    compiled = stratified(np.arange(3500), 3500, 3, 7)
    for name in ("_turns", "_place"):
        monkeypatch.setattr(permutation, name, getattr(permutation, name).py_func)
    assert np.array_equal(stratified(np.arange(3500), 3500, 3, 7), compiled)


def test_a_pool_of_ten_billion_records_lies_in_few_pages():
    positions = 7 * 10**9 + np.arange(1 << 18)
    assert len(np.unique(stratified(positions, SIZE, STRATA, 1) // BLOCK)) < 2.3 * STRATA
    assert len(np.unique(permute(positions, SIZE, 1) // BLOCK)) > 15 * STRATA


@pytest.mark.parametrize("run", [1, 100, 10**4, 10**6, 10**8])
def test_a_batch_is_as_fair_a_sample_as_under_the_plain_shuffle_however_the_source_is_sorted(run):
    def spread(indices):
        """Of a trait that runs of neighbours share, over batches of 4,096 at 400 places of the pass."""
        traits = permute(indices // run, 1 << 34, 3) % 2
        return traits.reshape(-1, 4096).mean(axis=1).std()

    positions = (np.arange(400)[:, None] * (SIZE // 400) + np.arange(4096)).ravel()
    assert spread(stratified(positions, SIZE, STRATA, 1)) < 1.15 * spread(permute(positions, SIZE, 1))


def test_neighbours_lie_far_apart_and_company_does_not_last():
    count, size = 256, 10**6
    first, second = (stratified(np.arange(size), size, count, key) for key in (1, 2))
    when = np.argsort(first)
    gaps = np.abs(np.diff(when))
    assert np.median(gaps) > 100 * count and (gaps < count).mean() < 0.005
    assert (
        abs(np.corrcoef(when, np.argsort(second))[0, 1]) < 0.05
        and abs(np.corrcoef(first, np.arange(size))[0, 1]) < 0.01
    )
    # Two strata that follow each other in one round seldom do so again.
    owners = first[: 100 * count] * count // size
    assert len(np.unique(owners[1:] * count + owners[:-1])) > 0.75 * len(owners)


def test_a_run_in_strata_delivers_every_token_once_across_a_resume_that_keeps_them():
    lengths = some_lengths(2100, 20)
    head, state = run_job(lambda: Measured(lengths), most=3, strata=2, global_batch_size=64)
    tail, _ = run_job(lambda: Measured(lengths), 2, state, strata=2, global_batch_size=64)
    assert tokens_of(head + tail) == list(range(sum(lengths)))
    assert head != run_job(lambda: Measured(lengths), most=3, global_batch_size=64)[0]
    with pytest.raises(StateError, match=r"dataloader\.sampler\.strata was 2"):
        run_job(lambda: Measured(lengths), state=state)


@pytest.mark.parametrize(("options", "is_local"), [({}, True), ({"strata": None}, False)])
def test_a_large_source_is_stratified_unless_that_is_turned_off(options, is_local):
    loader = make_loader(DummyDataset(num_samples=SIZE, max_length=16), **options)
    indices = next(loader.schedule.blocks(loader.cursor, loader.source)).bins.indices
    assert (len(np.unique(indices // BLOCK)) < len(indices) / 2) == is_local


@pytest.mark.parametrize(("size", "count"), [(5, 0), (70_001, 0), (8192, 4), (9001, 7), (500_000_003, 1 << 14)])
def test_a_shuffle_can_be_undone(size, count):
    positions = np.unique(np.concatenate([np.arange(min(size, 9000)), np.arange(max(size - 9000, 0), size)]))
    if count:
        undone = unstratified(stratified(positions, size, count, 3), size, count, 3)
    else:
        undone = permute(permute(positions, size, 3), size, 3, inverse=True)
    assert np.array_equal(undone, positions)
