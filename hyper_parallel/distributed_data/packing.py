"""Which row each sample goes to."""

import numpy as np
from numpy.typing import ArrayLike

from hyper_parallel.data.errors import check_choice, check_integer
from hyper_parallel.data.kernel import kernel

STRATEGIES = ("tight", "best_fit", "greedy", "none")
PACKING_VERSION = 1


def pack_lengths(
    lengths: ArrayLike,
    seq_len: int,
    strategy: str = "tight",
    *,
    weights: ArrayLike | None = None,
    max_weight: int | None = None,
) -> np.ndarray:
    check_choice("packing", strategy, STRATEGIES)
    check_integer("packing.seq_len", seq_len)
    sizes = np.ascontiguousarray(lengths, dtype=np.int64)
    if sizes.size and not 1 <= sizes.min() <= sizes.max() <= seq_len:
        raise ValueError(f"lengths must be from 1 to seq_len={seq_len}.")
    if strategy == "none" or not sizes.size:
        return np.arange(len(sizes))
    if strategy == "greedy" or max_weight is not None:
        loads = np.zeros_like(sizes) if weights is None else np.ascontiguousarray(weights, dtype=np.int64)
        return _greedy(sizes, seq_len, loads, max_weight or 0)
    return _best_fit(sizes, np.argsort(-sizes, kind="stable"), seq_len)


@kernel
def _greedy(lengths: np.ndarray, seq_len: int, weights: np.ndarray, max_weight: int) -> np.ndarray:
    rows = np.empty(len(lengths), np.int64)
    row = tokens = weight = 0
    for sample in range(len(lengths)):
        tokens += lengths[sample]
        weight += weights[sample]
        if tokens > seq_len or weight > max_weight:
            row += 1
            tokens, weight = lengths[sample], weights[sample]
        rows[sample] = row
    return rows


@kernel
def _best_fit(lengths: np.ndarray, order: np.ndarray, seq_len: int) -> np.ndarray:
    rows = np.empty(len(lengths), np.int64)
    below = np.empty(len(lengths), np.int64)
    top = np.full(seq_len + 1, -1, np.int64)
    opened = 0
    for sample in order:
        room = lengths[sample]
        while room < seq_len and top[room] < 0:
            room += 1
        if room == seq_len:
            row = opened
            opened += 1
        else:
            row = top[room]
            top[room] = below[row]
        rows[sample] = row
        room -= lengths[sample]
        below[row] = top[room]
        top[room] = row
    return rows
