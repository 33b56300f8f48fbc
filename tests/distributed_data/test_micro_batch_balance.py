from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.hashing import fingerprint, hash_integers
from hyper_parallel.distributed_data import micro_batch_balance
from hyper_parallel.distributed_data.micro_batch_balance import BALANCE_VERSION, balance_micro_steps
from hyper_parallel.distributed_data.packing import pack_lengths, swaps
from hyper_parallel.distributed_data.packing.swaps import row_room, row_totals, swap_items


def packed(count, seq_len, ranks, micro_batch_size=1, cap=0, strategy="tight", key=0, scale=1):
    """The arguments of `balance_micro_steps` for a few long items among many short ones."""
    dice = (hash_integers(np.arange(3 * count), key) >> np.uint64(44)).astype(np.int64).reshape(3, -1)
    sizes, weights = dice[0] % np.maximum(seq_len >> dice[1] % 5, 1) + 1, dice[2] % (cap // 3 + 1)
    rows = pack_lengths(sizes, seq_len, strategy, **({"weights": weights, "max_weight": cap} if cap else {}))
    items = np.stack([sizes, weights, (sizes + 2 * sizes**2 // seq_len + weights) * scale], axis=1)
    return items, rows, (seq_len, cap), int(rows.max()) // (ranks * micro_batch_size) + 1, ranks, micro_batch_size


def time_of(rows, items, _, limits, depth, ranks, micro_batch_size):
    assert rows.min() >= 0 and row_room(items, rows, depth * ranks * micro_batch_size, limits).min() >= 0
    return row_totals(items[:, 2], rows // micro_batch_size, depth * ranks).reshape(depth, ranks).max(axis=1).sum()


@given(
    st.integers(1, 150),
    st.integers(1, 500),
    st.integers(1, 6),
    st.integers(1, 3),
    st.sampled_from([0, 30]),
    st.sampled_from(["tight", "greedy", "none"]),
    st.integers(0, 99),
)
def test_rows_keep_both_limits_and_the_micro_steps_never_take_longer(
    count, seq_len, ranks, micro_batch_size, cap, strategy, key
):
    problem = packed(count, seq_len, ranks, micro_batch_size, cap, strategy, key)
    assert time_of(balance_micro_steps(*problem), *problem) <= time_of(problem[1], *problem)


def test_huge_costs_are_balanced_as_well_as_small_ones():
    small, huge = packed(200, 4096, 8), packed(200, 4096, 8, scale=1 << 38)
    assert time_of(balance_micro_steps(*huge), *small) < 1.01 * time_of(balance_micro_steps(*small), *small)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3), st.integers(0, 1)), min_size=2, max_size=7))
def test_two_full_rows_make_the_best_of_all_swaps(entries):
    # Subsets of one row have unlike sizes, so that the table forgets none.
    items = np.array([(size * 128 + (1 << at), weight, size**2) for at, (size, weight, _) in enumerate(entries)])
    items = np.concatenate([items, [(items[:2, 0].sum(), 0, 9000)]])
    rows = np.array([1, 1, *(row for *_, row in entries[2:]), 0])
    rooms, excess = np.array([[0, 2], [0, 2]]), row_totals(items[:, 2], rows, 2)
    sizes, weights = (row_totals(items[:, column], rows, 2) for column in (0, 1))
    best = min(
        row_totals(items[:, 2], each, 2).max()
        for each in map(np.array, product((0, 1), repeat=len(items)))
        if (row_totals(items[:, 0], each, 2) == sizes).all() and (row_totals(items[:, 1], each, 2) <= weights + 2).all()
    )
    swap_items(items, rows, rooms, excess, np.array([0]), np.array([[1]]))
    assert (row_totals(items[:, 0], rows, 2) == sizes).all() and (row_totals(items[:, 2], rows, 2) == excess).all()
    assert excess.max() == best


@pytest.mark.parametrize("cap", [0, 60])
def test_the_kernels_give_the_same_rows_as_plain_python(monkeypatch, cap):
    """Uncompiled, they also check every index."""
    problem = packed(36, 60, 3, cap=cap)
    compiled = balance_micro_steps(*problem)
    for module in micro_batch_balance, swaps:
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                monkeypatch.setattr(module, name, value.py_func)
    assert balance_micro_steps(*problem).tolist() == compiled.tolist()
    assert time_of(compiled, *problem) < time_of(problem[1], *problem)


def test_version_one_keeps_its_rows():
    problems = packed(400, 32768, 16), packed(300, 999, 4, 2, 90), packed(200, 4096, 8, strategy="greedy")
    assert (BALANCE_VERSION, fingerprint([balance_micro_steps(*each).tolist() for each in problems])) == (
        1,
        "f4c36789865d900d4478820a",
    )
