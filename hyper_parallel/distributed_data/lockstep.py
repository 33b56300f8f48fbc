"""`packing.balance=lockstep`: a step's samples in other rows, so that the ranks' k-th micro-batches cost alike."""

import numpy as np

from hyper_parallel.distributed_data.micro_batch_balance import balance_micro_steps
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.schema import Bins, sum_by_row


def level_step(bins: Bins, planner: Planner, seq_len: int, ranks: int, micro_batch_size: int) -> Bins:
    """Repack one step's rows, which are in the order of their ranks. The result is never slower in lockstep.

    Rows without `details` stay whole, and only change places.
    """
    shape = -1, ranks, micro_batch_size
    # Here rows are by rank, and in `balance_micro_steps` by micro-step.
    in_waves = np.arange(bins.rows).reshape(shape).swapaxes(0, 1).ravel()
    by_rank, depth = np.argsort(in_waves), bins.rows // (ranks * micro_batch_size)
    if bins.details is None:
        items = np.stack([np.ones_like(bins.costs), np.zeros_like(bins.costs), bins.costs], axis=1)
        levelled = bins.take(
            np.argsort(by_rank[balance_micro_steps(items, in_waves, (1, 0), depth, ranks, micro_batch_size)])
        )
    elif len(bins.indices):
        items, limits = _items(bins, planner, seq_len)
        rows = balance_micro_steps(
            items, in_waves.repeat(np.diff(bins.row_starts)), limits, depth, ranks, micro_batch_size
        )
        levelled = _regrouped(bins, by_rank[rows], planner)
    else:
        return bins
    # A row's cost need not be the sum of its samples'.
    return min(levelled, bins, key=lambda each: each.costs[by_rank].reshape(shape).sum(axis=2).max(axis=1).sum())


def _items(bins: Bins, planner: Planner, seq_len: int) -> tuple[np.ndarray, tuple[int, int]]:
    """The samples and a row's limits, for `balance_micro_steps`. A sample that is over either fills a row."""
    assert bins.details is not None
    lengths, (_, patches, encoder_cost) = bins.stops - bins.starts, bins.details.T
    room, most_patches = seq_len // planner.pad_multiple, planner.max_patches or 0
    weights = patches if most_patches else np.zeros_like(patches)
    sizes = np.where(weights > most_patches, room, np.minimum(-(-lengths // planner.pad_multiple), room))
    costs = planner.cost_model(lengths, np.arange(len(lengths) + 1), encoder_cost if encoder_cost.any() else None)
    return np.stack([sizes, np.minimum(weights, most_patches), np.asarray(costs, np.int64)], 1), (room, most_patches)


def _regrouped(bins: Bins, rows: np.ndarray, planner: Planner) -> Bins:
    """With each sample moved to its entry of `rows`."""
    order = np.argsort(rows, kind="stable")
    moved = bins.select(rows[order].searchsorted(np.arange(bins.rows + 1)), order, slice(None))
    assert moved.details is not None
    lengths, (targets, _, encoder_cost) = moved.stops - moved.starts, moved.details.T
    costs = planner.cost_model(lengths, moved.row_starts, encoder_cost if encoder_cost.any() else None)
    return moved._replace(
        tokens=sum_by_row(lengths, moved.row_starts),
        targets=sum_by_row(targets, moved.row_starts),
        costs=np.asarray(costs, np.int64),
    )
