"""Byte ranges: which requests to make for many of them, and a file that reads by them."""

import io
from collections.abc import Callable, Iterable
from typing import Any

# One request at most. Longer ranges are fetched in parts, side by side.
PART_BYTES = 8 << 20
# Unwanted bytes between two ranges are fetched to save a request: short gaps first, up to a share of the wanted bytes.
_MAX_GAP_BYTES = 256 << 10
_MAX_WASTE = 0.25
_FIRST_READ_BYTES = 64 << 10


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


class RangedFile(io.RawIOBase):
    """A read-only file over `fetch(start, stop)`. It reads further ahead only while it is read straight on."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._position = self._held_start = self._ahead = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: bytes(self._take(self._size)), b""))

    def _take(self, count: int) -> memoryview:
        if count == 0 or self._position >= self._size:
            return memoryview(b"")
        offset = self._position - self._held_start
        if not 0 <= offset < len(self._held):
            doubled = 2 * self._ahead if offset == len(self._held) else 0
            self._ahead = min(max(doubled, _FIRST_READ_BYTES), PART_BYTES)
            stop = min(self._position + max(count, self._ahead), self._size)
            self._held, self._held_start, offset = memoryview(self._fetch(self._position, stop)), self._position, 0
        data = self._held[offset : offset + count]
        self._position += len(data)
        return data
