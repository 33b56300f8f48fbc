from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.hashing import fingerprint, hash_integers
from hyper_parallel.distributed_data.packing import levels, pack_lengths, trades
from hyper_parallel.distributed_data.packing.levels import LEVELS_VERSION, level_waves
from hyper_parallel.distributed_data.packing.trades import rooms_of, totals, trade


def packed(count, seq_len, ranks, together=1, cap=0, strategy="tight", key=0, scale=1):
    """The arguments of `level_waves` for a few long items among many short ones."""
    dice = (hash_integers(np.arange(3 * count), key) >> np.uint64(44)).astype(np.int64).reshape(3, -1)
    sizes, weights = dice[0] % np.maximum(seq_len >> dice[1] % 5, 1) + 1, dice[2] % (cap // 3 + 1)
    rows = pack_lengths(sizes, seq_len, strategy, **({"weights": weights, "max_weight": cap} if cap else {}))
    items = np.stack([sizes, weights, (sizes + 2 * sizes**2 // seq_len + weights) * scale], axis=1)
    return items, rows, (seq_len, cap), int(rows.max()) // (ranks * together) + 1, ranks, together


def time_of(rows, items, _, limits, depth, ranks, together):
    assert rows.min() >= 0 and rooms_of(items, rows, depth * ranks * together, limits).min() >= 0
    return totals(items[:, 2], rows // together, depth * ranks).reshape(depth, ranks).max(axis=1).sum()


@given(
    st.integers(1, 150),
    st.integers(1, 500),
    st.integers(1, 6),
    st.integers(1, 3),
    st.sampled_from([0, 30]),
    st.sampled_from(["tight", "greedy", "none"]),
    st.integers(0, 99),
)
def test_rows_keep_both_limits_and_the_waves_never_take_longer(count, seq_len, ranks, together, cap, strategy, key):
    problem = packed(count, seq_len, ranks, together, cap, strategy, key)
    assert time_of(level_waves(*problem), *problem) <= time_of(problem[1], *problem)


def test_huge_costs_are_levelled_as_well_as_small_ones():
    small, huge = packed(200, 4096, 8), packed(200, 4096, 8, scale=1 << 38)
    assert time_of(level_waves(*huge), *small) < 1.01 * time_of(level_waves(*small), *small)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3), st.integers(0, 1)), min_size=2, max_size=7))
def test_two_full_rows_make_the_best_of_all_trades(entries):
    # Subsets of one row have unlike sizes, so that the table forgets none.
    items = np.array([(size * 128 + (1 << at), weight, size**2) for at, (size, weight, _) in enumerate(entries)])
    items = np.concatenate([items, [(items[:2, 0].sum(), 0, 9000)]])
    rows = np.array([1, 1, *(row for *_, row in entries[2:]), 0])
    rooms, leads = np.array([[0, 2], [0, 2]]), totals(items[:, 2], rows, 2)
    sizes, weights = (totals(items[:, column], rows, 2) for column in (0, 1))
    best = min(
        totals(items[:, 2], each, 2).max()
        for each in map(np.array, product((0, 1), repeat=len(items)))
        if (totals(items[:, 0], each, 2) == sizes).all() and (totals(items[:, 1], each, 2) <= weights + 2).all()
    )
    trade(items, rows, rooms, leads, np.array([0]), np.array([[1]]))
    assert (totals(items[:, 0], rows, 2) == sizes).all() and (totals(items[:, 2], rows, 2) == leads).all()
    assert leads.max() == best


@pytest.mark.parametrize("cap", [0, 60])
def test_the_kernels_give_the_same_rows_as_plain_python(monkeypatch, cap):
    """Uncompiled, they also check every index."""
    problem = packed(36, 60, 3, cap=cap)
    compiled = level_waves(*problem)
    for module in levels, trades:
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                monkeypatch.setattr(module, name, value.py_func)
    assert level_waves(*problem).tolist() == compiled.tolist()
    assert time_of(compiled, *problem) < time_of(problem[1], *problem)


def test_version_one_keeps_its_rows():
    problems = packed(400, 32768, 16), packed(300, 999, 4, 2, 90), packed(200, 4096, 8, strategy="greedy")
    assert (LEVELS_VERSION, fingerprint([level_waves(*each).tolist() for each in problems])) == (
        1,
        "f4c36789865d900d4478820a",
    )
