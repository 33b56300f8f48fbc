"""Planning that needs the tokens themselves: fitting a group into one row, and sharing the beginnings in a row."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import target_mask, to_array
from hyper_parallel.data.groups import cut_lengths, member_lengths, members
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.packing.prefixes import pack_shared, sort_by_prefix, tree_cost, tree_size
from hyper_parallel.distributed_data.schema import Bins

_READ_AT_ONCE = 1024


def compact_sample(sample: Any) -> dict[str, Any]:
    """A sample reduced to what planning needs: its ids, its targets and its grouping."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise ConfigError("Groups and packing.share_prefixes need samples that are dicts with input_ids.")
    small = {"input_ids": to_array(sample["input_ids"]).astype(np.int32), "loss_mask": target_mask(sample)}
    return small | {"group_lengths": sample.get("group_lengths"), "is_pair": bool(sample.get("is_pair"))}


class PrefixIndex:
    """The tokens of the `wanted` samples of a window, by their places in it."""

    def __init__(self, read: Callable[..., Sequence[Any]], window: Window, wanted: np.ndarray, shares: bool) -> None:
        self._shares = shares
        self._samples: dict[int, dict[str, Any]] = {}
        for first in range(0, len(wanted), _READ_AT_ONCE):
            places = wanted[first : first + _READ_AT_ONCE]
            samples = read(*window.spans(places, np.zeros_like(places), window.metadata.tokens[places]))
            self._samples |= dict(zip(places.tolist(), map(compact_sample, samples), strict=True))

    def _parts(self, place: int, name: str, start: int, stop: int) -> list[np.ndarray]:
        sample = self._samples[place]
        values = np.ones(len(sample["input_ids"]), bool) if sample[name] is None else sample[name]
        if sample["group_lengths"] is None:
            return [values[start:stop]]
        whole = zip(members(values, member_lengths(sample)), cut_lengths(sample, stop).tolist(), strict=True)
        return [each[:length] for each, length in whole if length]

    def size(self, place: int, start: int, stop: int) -> int:
        """The places that a span of the sample fills in a row."""
        parts = self._parts(place, "input_ids", start, stop)
        return tree_size(parts) if self._shares and len(parts) > 1 else sum(map(len, parts))

    def extent(self, place: int, by_member: bool) -> int:
        """The places that the whole sample fills in a row, or with `by_member` the length of its longest member."""
        tokens = len(self._samples[place]["input_ids"])
        return max(map(len, self._parts(place, "input_ids", 0, tokens))) if by_member else self.size(place, 0, tokens)

    def longest_fit(self, place: int, seq_len: int) -> int:
        """The most tokens of a group that a row can hold. It is 0 for a pair if that leaves a side with no target."""
        sample = self._samples[place]
        whole = range(len(sample["input_ids"]) + 1)
        stop = int(cut_lengths(sample, bisect_right(whole, seq_len, key=partial(self.size, place, 0)) - 1).sum())
        targets = self.targets(place, stop)
        return 0 if sample["is_pair"] and (len(targets) < 2 or not all(targets)) else stop

    def targets(self, place: int, stop: int) -> list[int]:
        """The targets in each member of a group that is cut to `stop` tokens."""
        return [int(mask[1:].sum()) for mask in self._parts(place, "loss_mask", 0, stop)]

    def rows(self, pieces: Sequence[np.ndarray], seq_len: int, strategy: str) -> np.ndarray:
        """The row of each piece, given as places, starts and stops."""
        spans = list(zip(*(column.tolist() for column in pieces), strict=True))
        stems = []
        for place, start, stop in spans:
            parts = self._parts(place, "input_ids", start, stop)
            stems.append(parts[0][: sort_by_prefix(parts).common[1:].min()] if len(parts) > 1 else parts[0])
        return pack_shared(stems, np.array([self.size(*span) for span in spans], np.int64), seq_len, strategy)

    def shared(self, bins: Bins, cost_model: Callable[..., np.ndarray]) -> Bins:
        """The bins with each row's shared tokens, and its cost after sharing."""
        spans = list(zip(bins.indices.tolist(), bins.starts.tolist(), bins.stops.tolist(), strict=True))
        widths, costs = np.empty((2, bins.rows), np.int64)
        for row, (first, stop) in enumerate(pairwise(bins.row_starts.tolist())):
            parts = [part for place, *span in spans[first:stop] for part in self._parts(place, "input_ids", *span)]
            widths[row], costs[row] = tree_size(parts), tree_cost(parts, cost_model)
        return bins._replace(costs=costs, shared=bins.tokens - widths)


def fit_group(sample: Any, kept: int, planner: Any) -> tuple[int, int, int]:
    """The length that a group is judged by, and the tokens and targets that stay.

    kept: what its whole length alone would leave.
    """
    tokens, first = len(sample["input_ids"]), np.zeros(1, np.int64)
    index = PrefixIndex(lambda *_: [sample], Window(first, Metadata(first + tokens)), first, planner.share_prefixes)
    if (size := index.extent(0, planner.goes_by_model)) <= planner.limit:
        kept = tokens
    elif 0 < kept < tokens:
        kept = index.longest_fit(0, planner.limit)
    return size, kept, sum(index.targets(0, kept))
