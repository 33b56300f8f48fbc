"""With more ranks than one line holds. Real processes use lines of two."""

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hyper_parallel.data.serialization import encode
from hyper_parallel.distributed_data import peers as peers_module
from hyper_parallel.distributed_data.peers import Peers, compress_table, decompress_table
from tests.corpus import join_ranks, run_job
from tests.distributed_data.test_exchange import OPTIONS, Watched, _fail, _freeze, _train
from tests.ranks import run_ranks


@pytest.mark.parametrize("size", [2, 16, 17, 47, 256, 257, 275, 4096, 4099])
def test_a_parcel_reaches_any_rank_and_no_rank_has_over_15_neighbours_a_digit(size):
    for sender in {0, size // 2, size - 2, size - 1}:
        assert sum(len(line.ranks) - 1 for line in peers_module.lines_of(sender, size)) <= 15 * len(f"{size - 1:x}")
        for receiver in {*range(0, size, 1 + size // 200), size - 1}:
            holder = sender
            for level in [*range(len(peers_module.lines_of(0, size)))] * peers_module.count_sweeps(size):
                line = peers_module.lines_of(holder, size)[level]
                holder = line.ranks[line.toward(receiver)]
            assert holder == receiver


@given(arrays(np.int64, st.tuples(st.integers(0, 20), st.integers(1, 3))), st.booleans())
def test_a_squeezed_table_is_the_same_again(table, is_sorted):
    table = np.sort(table, axis=0) if is_sorted else table
    assert np.array_equal(decompress_table(compress_table(table)), table)


def test_a_record_of_plain_text_costs_under_two_bytes():
    table = np.zeros((10_000, 6), np.int64)
    table[:, 0], table[:, 4], table[:, 5] = np.random.default_rng(0).lognormal(6, 1.1, 10_000), np.arange(10_000), -1
    assert len(encode(compress_table(table))) < 20_000


def _on_lines_of(width, function, *arguments):
    peers_module.GRID_WIDTH = width
    return function(*arguments)


def _talk_and_train():
    rank, size = dist.get_rank(), dist.get_world_size()
    peers = Peers(range(size), 60)
    swapped = peers.swap([[rank, to] if (rank + to) % 3 else [] for to in range(size)])
    gathered = peers.gather([None, [], f"from {rank}"][rank % 3])
    (joined,) = peers.join(np.full((rank % 3, 2), rank))
    return swapped, gathered, joined[:, 1].tolist(), _train(None, None, {"global_batch_size": size})[:2]


@pytest.mark.slow
def test_ranks_on_a_grid_hear_each_other_and_deliver_what_one_process_would():
    size, width = 7, 2
    swapped, gathered, joined, trained = zip(*run_ranks(size, _on_lines_of, width, _talk_and_train), strict=True)
    assert list(swapped) == [[[rank, to] if (rank + to) % 3 else [] for rank in range(size)] for to in range(size)]
    assert list(gathered) == [[[None, [], f"from {rank}"][rank % 3] for rank in range(size)]] * size
    assert list(joined) == [[1, 2, 2, 4, 5, 5]] * size
    steps, states = zip(*trained, strict=True)
    assert (join_ranks(steps), states[-1]) == run_job(Watched, **OPTIONS | {"global_batch_size": size})


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("reader", "the disk is on fire"), ("rank", "Another rank died")])
def test_a_fault_ends_a_rank_that_is_no_neighbour_of_the_one_that_failed(fault, message):
    errors = run_ranks(3, _on_lines_of, 2, _fail, fault, may_die=[1] if fault == "rank" else (), timeout=50)
    assert message in errors[0] and message in errors[2]


@pytest.mark.slow
def test_a_frozen_rank_times_out_a_rank_that_is_not_its_neighbour():
    errors = run_ranks(3, _on_lines_of, 2, _freeze, 1, may_die=[1], timeout=60)
    assert "exchange_timeout=2 s" in errors[0] and "exchange_timeout=2 s" in errors[2]
