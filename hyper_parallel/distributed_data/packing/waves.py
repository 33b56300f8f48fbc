"""Packing one step for ranks that wait for each other at every micro-batch. A wave is the k-th row of all ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.distributed_data.packing import pack_lengths
from hyper_parallel.distributed_data.packing.levels import fill_waves, level_waves
from hyper_parallel.distributed_data.packing.prefixes import Sorted, bundle, common_with_previous, sort_by_prefix
from hyper_parallel.distributed_data.packing.trades import totals

# In sixteenths of the tokens: the largest items, which go into waves by size. The rest then level the rows.
_LARGE_SHARES = (0, 4, 8, 10, 12, 13, 14, 15)
# A further wave must save this part of the step's time.
_WORTH = 50
_BUNDLE_SIZES = 8


class Waves(NamedTuple):
    """Item i goes to row `rows[i]`, which is micro-batch `row // ranks` of rank `row % ranks`.

    depth: how many waves there are.
    time: the sum over the waves of their costliest row.
    """

    rows: np.ndarray
    depth: int
    time: int


def pack_waves(sizes: np.ndarray, costs: np.ndarray, seq_len: int, ranks: int) -> Waves:
    """As few waves as will do, each of rows that cost alike. Sizes are from 1 to `seq_len`."""
    tight = pack_lengths(sizes, seq_len)
    by_cost = np.argsort(np.argsort(-np.bincount(tight, costs), kind="stable"))
    fewest = -(-len(by_cost) // ranks)
    best = _timed(by_cost[tight], costs, fewest, ranks)
    order = np.argsort(-costs, kind="stable")
    in_order, ends = (sizes[order], costs[order]), np.cumsum(sizes[order])
    for count in (fewest, fewest + 1):
        for share in _LARGE_SHARES:
            firsts = np.searchsorted(ends, np.arange(count + 1) * (int(ends[-1]) * share // 16) // count, "right")
            rows = np.empty(len(order), np.int64)
            if fill_waves(*in_order, firsts, seq_len, ranks, rows):
                found = _timed(rows[np.argsort(order)], costs, count, ranks)
                if found.time < best.time - (best.time // _WORTH if count > best.depth else 0):
                    best = found
        if best.time <= -(-int(costs.sum()) // ranks) * (_WORTH + 1) // _WORTH:
            return best
    items = np.stack([sizes, np.zeros_like(sizes), costs], axis=1)
    return _timed(level_waves(items, best.rows, (seq_len, 0), best.depth, ranks), costs, best.depth, ranks)


def pack_shared_waves(
    sequences: Sequence[np.ndarray], cost_model: Callable[..., np.ndarray], seq_len: int, ranks: int
) -> Waves:
    """The same for samples whose common beginnings count once in a row.

    Large bundles share the most and small ones balance best, so several sizes are tried.
    """
    stems, lengths = sort_by_prefix(sequences), np.array(list(map(len, sequences)), np.int64)
    ranked = np.argsort(stems.order)
    # What all begin with is in every row, so it is set aside; but each keeps a token.
    root = min(int(stems.common[1:].min(initial=seq_len)), int(lengths.min()) - 1)
    above = Sorted(stems.order, np.maximum(stems.common - root, 0))

    def cost_of(items: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Of each run of `items`, which are in sorted order within it."""
        common = common_with_previous(stems, ranked[items])
        common[starts[:-1]] = root
        return np.asarray(cost_model(lengths[items], starts, None) - cost_model(common, starts, None), np.int64)

    def grouped(owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        items = np.lexsort((ranked, owners))
        return items, np.append(np.unique(owners[items], return_index=True)[1], len(items))

    best, most, fixed = None, seq_len - root, int(cost_model(np.array([root]), np.arange(2), None)[0])
    for _ in range(_BUNDLE_SIZES):
        bundles, owners = bundle(above, lengths - root, most), np.empty(len(lengths), np.int64)
        for number, each in enumerate(bundles):
            owners[each.items] = number
        sizes = np.array([each.size for each in bundles], np.int64)
        found = pack_waves(sizes, cost_of(*grouped(owners)), seq_len - root, ranks)
        items, starts = grouped(rows := found.rows[owners])
        costs = cost_of(items, starts) + fixed
        found = _timed(rows[items[starts[:-1]]], costs, found.depth, ranks)._replace(rows=rows)
        if best is None or found.time < best.time - (best.time // _WORTH if found.depth > best.depth else 0):
            best = found
        if len(bundles) == len(lengths) or found.time * ranks <= int(costs.sum()) * (_WORTH + 1) // _WORTH:
            break
        most = max(len(each.items) > 1 and each.size for each in bundles) * 2 // 3
    assert best is not None
    return best


def _timed(rows: np.ndarray, costs: np.ndarray, count: int, ranks: int) -> Waves:
    return Waves(rows, count, int(totals(costs, rows, count * ranks).reshape(count, ranks).max(axis=1).sum()))
