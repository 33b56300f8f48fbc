"""Byte ranges: which requests to make for many of them."""

from collections.abc import Iterable
from typing import Any

# One request at most. Longer ranges are fetched in parts, side by side.
PART_BYTES = 8 << 20
# Unwanted bytes between two ranges are fetched to save a request: short gaps first, up to a share of the wanted bytes.
_MAX_GAP_BYTES = 256 << 10
_MAX_WASTE = 0.25


def merge_ranges(ranges: Iterable[tuple[Any, int, int]]) -> list[tuple[Any, int, int]]:
    """Sorted, disjoint (file, start, stop) spans. Each non-empty range lies within one, and they waste at most 25%."""
    spans: list[tuple[Any, int, int]] = []
    for file, start, stop in sorted(item for item in ranges if item[2] > item[1]):
        if spans and spans[-1][0] == file and start <= spans[-1][2]:
            spans[-1] = (file, spans[-1][1], max(stop, spans[-1][2]))
        else:
            spans.append((file, start, stop))

    allowance = _MAX_WASTE * sum(stop - start for _, start, stop in spans)
    gaps = [(spans[i][1] - spans[i - 1][2], i) for i in range(1, len(spans)) if spans[i][0] == spans[i - 1][0]]
    bridged = set()
    for gap, position in sorted(gaps):
        allowance -= gap
        if gap > _MAX_GAP_BYTES or allowance < 0:
            break
        bridged.add(position)

    merged: list[tuple[Any, int, int]] = []
    for position, (file, start, stop) in enumerate(spans):
        merged.append((file, merged.pop()[1] if position in bridged else start, stop))
    return merged


def split_range(start: int, stop: int) -> list[tuple[int, int]]:
    """The requests for one span."""
    return [(first, min(first + PART_BYTES, stop)) for first in range(start, stop, PART_BYTES)]
