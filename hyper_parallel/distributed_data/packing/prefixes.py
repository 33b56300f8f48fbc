"""Packs samples with common prefixes, which a row stores once. Saved states depend on every choice made here."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hyper_parallel.distributed_data.packing import pack_lengths

PREFIXES_VERSION = 1
# Bundles pack less tightly than samples, so samples are bundled only if that saves one token in this many.
_MIN_SAVING = 16


class PrefixOrder(NamedTuple):
    """Sequences sorted so that those with a common prefix are adjacent.

    order: their indices, in that order.
    common: how many leading tokens each shares with the one before it.
    """

    order: np.ndarray
    common: np.ndarray


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> PrefixOrder:
    keys = [sequence.astype(">u4").tobytes() for sequence in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = [common_length(sequences[one], sequences[other]) for one, other in pairwise(order)]
    return PrefixOrder(np.array(order, np.int64), np.array([0, *common][: len(order)], np.int64))


def common_with_previous(prefixes: PrefixOrder, places: np.ndarray) -> np.ndarray:
    """For ascending `places` in the sorted order, the length of the prefix that each shares with the previous one."""
    bounds = np.stack([places[:-1] + 1, places[1:] + 1], axis=1).ravel()
    return np.append(0, np.minimum.reduceat(np.append(prefixes.common, 0), bounds)[::2]) if len(bounds) else places * 0


def lay_out_tree(prefixes: PrefixOrder, lengths: Sequence[int]) -> tuple[list[np.ndarray], np.ndarray]:
    """Put sequences in one row, in that order, with their common prefixes once.

    Returns the places of each sequence's tokens, and each place's predecessor, or -1 for a first token.
    """
    parents = np.arange(sum(lengths) - prefixes.common.sum()) - 1
    paths, path, end = [parents[:0]] * len(lengths), parents[:0], 0
    for number, common in zip(prefixes.order.tolist(), prefixes.common.tolist(), strict=True):
        own = np.arange(end, end := end + lengths[number] - common)
        parents[own[:1]] = path[common - 1] if common else -1
        paths[number] = path = np.concatenate([path[:common], own])
    return paths, parents


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    """The number of tokens in the sequences, with each shared token counted once."""
    return sum(map(len, sequences)) - int(sort_by_prefix(sequences).common.sum())


def tree_cost(sequences: Sequence[np.ndarray], cost_model: Callable[..., np.ndarray]) -> int:
    """The total cost of the sequences, minus the cost of each prefix that is shared with an earlier one."""
    one_row = np.array([0, len(sequences)])
    lengths, common = np.array(list(map(len, sequences)), np.int64), sort_by_prefix(sequences).common
    return int(cost_model(lengths, one_row, None)[0] - cost_model(common, one_row, None)[0])


class Bundle(NamedTuple):
    """Items that must go into one row, and an upper bound on the tokens that they take there."""

    items: list[int]
    size: int


def bundle(prefixes: PrefixOrder, sizes: np.ndarray, most: int, strategy: str = "tight") -> list[Bundle]:
    """Bundle items by common prefix, from the longest prefixes to the shortest, up to `most` tokens a bundle.

    An item is a sample, or a group with the prefix that all its samples share. An item over `most` stays alone.
    """
    # Open branches of the prefix tree, from the root down: each one's depth, and the bundles below it.
    path: list[tuple[int, list[Bundle]]] = [(0, [])]
    for item, following in zip(prefixes.order.tolist(), [*prefixes.common[1:].tolist(), 0], strict=False):
        below = [Bundle([item], int(sizes[item]))]
        while path[-1][0] > following:
            depth, earlier = path.pop()
            below = _merge_bundles([*earlier, *below], depth, max(following, path[-1][0]), most, strategy)
        if path[-1][0] < following:
            path.append((following, []))
        path[-1][1].extend(below)
    return sorted(path[0][1], key=lambda each: min(each.items))


def _merge_bundles(bundles: list[Bundle], depth: int, above: int, most: int, strategy: str) -> list[Bundle]:
    """Merge bundles that share `depth` leading tokens, of which `above` are shared with their neighbours too."""
    fitting = [each for each in bundles if each.size <= most]
    own = np.array([each.size - depth for each in fitting], np.int64)
    if (
        len(fitting) < 2
        or depth >= most
        or (depth - above) * _MIN_SAVING * len(own) < own.sum() + (depth - above) * len(own)
    ):
        return bundles
    # One that adds no token fits anywhere.
    rows = np.zeros(len(own), np.int64)
    if own.sum() > most - depth:
        rows[own > 0] = pack_lengths(own[own > 0], most - depth, strategy)
    merged = [Bundle([], depth + int(size)) for size in np.bincount(rows, own)]
    for each, row in zip(fitting, rows.tolist(), strict=True):
        merged[row].items.extend(each.items)
    return merged + [each for each in bundles if each.size > most]


def pack_shared(prefixes: Sequence[np.ndarray], sizes: np.ndarray, seq_len: int, strategy: str = "tight") -> np.ndarray:
    """Return the row of each item, given its prefix and its size, from 1 to `seq_len`."""
    bundles = bundle(sort_by_prefix(prefixes), sizes, seq_len, strategy)
    row_of = np.empty(len(sizes), np.int64)
    rows = pack_lengths(np.array([each.size for each in bundles], np.int64), seq_len, strategy)
    for each, row in zip(bundles, rows.tolist(), strict=True):
        row_of[each.items] = row
    return row_of
