"""Packing samples that begin alike, whose common tokens a row holds once. Stored states depend on its choices."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hyper_parallel.distributed_data.packing import pack_lengths

PREFIXES_VERSION = 1
# Samples are tied together for a common stretch only if that saves this part of their tokens: ties pack less tightly.
_WORTH = 16


class Sorted(NamedTuple):
    """`order` lists sequences so that those with a common beginning are together.

    common: how many tokens each, in that order, has in common with the one before.
    """

    order: np.ndarray
    common: np.ndarray


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> Sorted:
    keys = [sequence.astype(">u4").tobytes() for sequence in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = [common_length(sequences[one], sequences[other]) for one, other in pairwise(order)]
    return Sorted(np.array(order, np.int64), np.array([0, *common][: len(order)], np.int64))


def common_with_previous(stems: Sorted, places: np.ndarray) -> np.ndarray:
    """For rising places in the sorted order, what each has in common with the one before it among them."""
    bounds = np.stack([places[:-1] + 1, places[1:] + 1], axis=1).ravel()
    return np.append(0, np.minimum.reduceat(np.append(stems.common, 0), bounds)[::2]) if len(bounds) else places * 0


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    """Their tokens, with each shared one counted once."""
    return sum(map(len, sequences)) - int(sort_by_prefix(sequences).common.sum())


def tree_cost(sequences: Sequence[np.ndarray], cost_model: Callable[..., np.ndarray]) -> int:
    """A sequence costs what it does whole, less what its shared beginning does."""
    one_row = np.array([0, len(sequences)])
    lengths, common = np.array(list(map(len, sequences)), np.int64), sort_by_prefix(sequences).common
    return int(cost_model(lengths, one_row, None)[0] - cost_model(common, one_row, None)[0])


class Bundle(NamedTuple):
    """Items that go into one row, and their tokens there at most."""

    items: list[int]
    size: int


def bundle(stems: Sorted, sizes: np.ndarray, most: int, strategy: str = "tight") -> list[Bundle]:
    """Tie together items whose stems begin alike, from the longest common beginnings to the shortest.

    An item is a sample, or a group whose stem is what all its samples share. One of over `most` tokens stays alone.
    """
    # Open branches of the stems' tree, from the root down: each one's depth, and the bundles below it.
    path: list[tuple[int, list[Bundle]]] = [(0, [])]
    for item, following in zip(stems.order.tolist(), [*stems.common[1:].tolist(), 0], strict=False):
        below = [Bundle([item], int(sizes[item]))]
        while path[-1][0] > following:
            depth, earlier = path.pop()
            below = _tie([*earlier, *below], depth, max(following, path[-1][0]), most, strategy)
        if path[-1][0] < following:
            path.append((following, []))
        path[-1][1].extend(below)
    return sorted(path[0][1], key=lambda each: min(each.items))


def _tie(bundles: list[Bundle], depth: int, above: int, most: int, strategy: str) -> list[Bundle]:
    """All have `depth` tokens in common, of which `above` are common to their neighbours too."""
    fitting = [each for each in bundles if each.size <= most]
    own = np.array([each.size - depth for each in fitting], np.int64)
    if (
        len(fitting) < 2
        or depth >= most
        or (depth - above) * _WORTH * len(own) < own.sum() + (depth - above) * len(own)
    ):
        return bundles
    # One that adds no token fits anywhere.
    rows = np.zeros(len(own), np.int64)
    if own.sum() > most - depth:
        rows[own > 0] = pack_lengths(own[own > 0], most - depth, strategy)
    tied = [Bundle([], depth + int(size)) for size in np.bincount(rows, own)]
    for each, row in zip(fitting, rows.tolist(), strict=True):
        tied[row].items.extend(each.items)
    return tied + [each for each in bundles if each.size > most]


def pack_shared(stems: Sequence[np.ndarray], sizes: np.ndarray, seq_len: int, strategy: str = "tight") -> np.ndarray:
    """The row of each item. `sizes` are from 1 to `seq_len`."""
    bundles = bundle(sort_by_prefix(stems), sizes, seq_len, strategy)
    row_of = np.empty(len(sizes), np.int64)
    rows = pack_lengths(np.array([each.size for each in bundles], np.int64), seq_len, strategy)
    for each, row in zip(bundles, rows.tolist(), strict=True):
        row_of[each.items] = row
    return row_of
