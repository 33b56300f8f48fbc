"""Asks the operating system to load exactly the pages that a read will touch, all at once.

Otherwise each page fault waits for the disk, and reads up to megabytes around itself that a shuffled read never uses.
`madvise` costs a system call per span, which is too slow when the pages are in memory already. So a few spans are tried
first, and the rest are advised only if those caused disk reads. `mincore` cannot be used instead: it reports every page
as resident in a file that the user neither owns nor may write.
"""

import mmap
import resource
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.storage.file_set import THIS_THREAD, FileSet, getrusage
from hyper_parallel.data.storage.memory_map import never_read_around

_PAGE, _WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
# Linux cuts one piece of advice to the device's read-ahead window, which is this by default.
_ADVISED_BYTES = 128 << 10
# The spans that are tried: more where this thread has used the disk since the last read began.
_TRIED, _TRIED_AFTER_DISK = 4, 64
# Spans are often asked for twice in a row: ahead, and by the read itself.
_REPEAT_NANOSECONDS = 10**9
# What is kept of the last request. `_TOUCHED` only keeps the compiler from leaving out a load.
_FILE, _STOP, _DIGEST, _TIME, _DISK_USE, _TOUCHED = range(6)
# For `TrackingReadAhead`: the fewest spans that it takes on, and the pages after which it forgets all.
_LARGE_READ, _REMEMBERED_PAGES = 1024, 1 << 17

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


class Column(NamedTuple):
    """An array in each file. Entry i begins `bits` * i bits after byte `at`, which is negative where a file has none.

    before, after: the bytes around a span that are read with it.
    """

    at: np.ndarray | int
    bits: np.ndarray | int
    before: int = 0
    after: int = 0


def _as_table(columns: Sequence[Column], files: int) -> np.ndarray:
    """The columns as [files, columns, fields]."""
    table = np.empty((files, len(columns), 4), np.int64)
    for number, column in enumerate(columns):
        for field, values in enumerate(column):
            table[:, number, field] = values
    return table


class DiskWatch:
    """Tells whether any thread of this process has read from a disk, or waited for a mapped page."""

    _count = -1

    def was_used(self) -> bool:
        """Whether the disk was used since the last call. The first call returns True."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._count = self._count, usage.ru_majflt + usage.ru_inblock
        return self._count != before


@kernel
def _own_disk_use(usage: np.ndarray) -> int:
    """What `DiskWatch` counts, for this thread. `usage` is room for a struct rusage."""
    getrusage(THIS_THREAD, usage.ctypes.data)
    return usage[9] + usage[11]


@kernel
def _advise(memory: np.ndarray, start: int, stop: int) -> None:
    for at in range(start - start % _PAGE, stop, _ADVISED_BYTES):
        _madvise(memory.ctypes.data + at, min(stop - at, _ADVISED_BYTES), _WILLNEED)


@kernel
def _bytes_of(column: np.ndarray, first: int, stop: int) -> tuple[int, int]:
    at, bits, before, after = column[0], column[1], column[2], column[3]
    if at < 0 or stop <= first:
        return 0, 0
    return at + (first * bits >> 3) - before, at + ((stop * bits + 7) >> 3) + after


@kernel
def _spans_of(columns: np.ndarray, files: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The byte ranges of the entries as [2, ranges], with a range for each column of each span."""
    width = columns.shape[1]
    spans = np.empty((2, len(files) * width), np.int64)
    for i in range(len(files)):
        for column in range(width):
            at = i * width + column
            spans[0, at], spans[1, at] = _bytes_of(columns[files[i], column], firsts[i], firsts[i] + counts[i])
    return spans


@kernel
def _is_new(files: np.ndarray, firsts: np.ndarray, counts: np.ndarray, last: np.ndarray, now: int) -> bool:
    """False if the request repeats the previous one, or continues it sequentially."""
    is_scan, digest = True, 0
    for i in range(len(files)):
        is_scan &= files[i] == last[_FILE] and firsts[i] == last[_STOP]
        last[_FILE], last[_STOP] = files[i], firsts[i] + counts[i]
        digest = (digest * 31 + (files[i] << 40) + (counts[i] << 20) + firsts[i]) % (1 << 56)
    if digest == last[_DIGEST] and now - last[_TIME] < _REPEAT_NANOSECONDS:
        return False
    last[_DIGEST], last[_TIME] = digest, now
    return not is_scan


@kernel
def _find_missing(
    memory: np.ndarray,
    columns: np.ndarray,
    files: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    last: np.ndarray,
    now: int,
) -> np.ndarray:
    """Advise a few spans. If they caused disk reads, return the byte ranges of all spans as [2, ranges]."""
    usage, nothing = np.empty(32, np.int64), np.empty((2, 0), np.int64)
    if not _is_new(files, firsts, counts, last, now):
        return nothing
    before, width = _own_disk_use(usage), columns.shape[1]
    tried = min(_TRIED if before == last[_DISK_USE] else _TRIED_AFTER_DISK, len(files))
    last[_DISK_USE], middles, is_cold = before, np.full(tried * width, -1), False
    for number in range(len(middles)):
        i = number // width * len(files) // tried
        start, stop = _bytes_of(columns[files[i], number % width], firsts[i], firsts[i] + counts[i])
        if stop > start:
            _advise(memory, start, stop)
            middles[number] = (start + stop) // 2
        if number == _TRIED * width and _own_disk_use(usage) != before:
            is_cold = True
            break
    if not is_cold:
        if tried == len(files):
            return nothing
        # Some file systems, as under FUSE, count no reads. There a wait for one shows it.
        for middle in middles:
            last[_TOUCHED] += memory[middle] if middle >= 0 else 0
        if _own_disk_use(usage) == before:
            return nothing
    return _spans_of(columns, files, firsts, counts)


@kernel
def _advise_all(memory: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Advise each run of pages once. `starts` and `stops` are sorted separately, which keeps the bytes they cover."""
    first = 0
    for i in range(len(starts)):
        if i + 1 == len(starts) or starts[i + 1] // _PAGE > (stops[i] + _PAGE - 1) // _PAGE:
            _advise(memory, starts[first], stops[i])
            first = i + 1


class ReadAhead:
    """Reads ahead in `columns` of mapped files, which are all read at the same entries.

    Sequential reads are left to the operating system's own read-ahead, which is faster for them.
    """

    def __init__(self, memory: np.ndarray, columns: Sequence[Column], files: int = 1) -> None:
        self._memory, self._columns = memory, _as_table(columns, files)
        self._last = np.full(6, -1)

    def request(self, files: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
        """Start reading `counts` entries from `firsts` in each of `files`. They must all exist."""
        spans = _find_missing(self._memory, self._columns, files, firsts, counts, self._last, time.monotonic_ns())
        if spans.size:
            spans.sort()
            _advise_all(self._memory, spans[0], spans[1])


@kernel
def _note_pages(
    columns: np.ndarray, files: np.ndarray, firsts: np.ndarray, counts: np.ndarray, seen: np.ndarray, pages: np.ndarray
) -> tuple[int, np.ndarray]:
    """Fill `pages` with those of the spans that have no bit in `seen`, and then set those bits.

    Returns how many there are, or -1 if they do not fit, and which spans have none of them.
    """
    found, is_old = 0, np.ones(len(files), np.bool_)
    for i in range(len(files)):
        for column in range(columns.shape[1]):
            start, stop = _bytes_of(columns[files[i], column], firsts[i], firsts[i] + counts[i])
            for page in range(start // _PAGE, min((stop + _PAGE - 1) // _PAGE, 4 * len(seen))):
                # Of a page's two bits, the second says that it is new in this very call.
                bits = np.int64(seen[page >> 2]) >> 2 * (page & 3) & 3
                is_old[i] &= bits == 1
                if not bits and found < len(pages):
                    seen[page >> 2] |= 3 << 2 * (page & 3)
                    pages[found] = page
                    found += 1
        if found == len(pages):
            break
    for page in pages[:found]:
        seen[page >> 2] &= 255 ^ 2 << 2 * (page & 3)
    return (found if found < len(pages) else -1), is_old


class TrackingReadAhead(ReadAhead):
    """Reads ahead in a large index, and remembers the pages that it has read.

    A stratified shuffle reads a few new pages among many recent ones, so trying a few spans would miss them.
    """

    def __init__(self, memory: np.ndarray, columns: Sequence[Column], files: int) -> None:
        super().__init__(memory, columns, files)
        self._seen, self._count = np.empty(0, np.uint8), 0

    def request(self, files: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
        if len(files) < _LARGE_READ or (firsts[1:_TRIED] == firsts[: _TRIED - 1] + counts[: _TRIED - 1]).all():
            return super().request(files, firsts, counts)
        if not 0 < self._count <= _REMEMBERED_PAGES:
            self._seen, self._count = np.zeros(len(self._memory) // _PAGE // 4 + 1, np.uint8), 0
            # Short of memory, a page may go again before it is touched. Reading around it would evict the others.
            never_read_around(self._memory)
        pages = np.empty(len(files) // 2, np.int64)
        found, is_old = _note_pages(self._columns, files, firsts, counts, self._seen, pages)
        self._count += len(pages) if found < 0 else found
        if found < 0:
            return super().request(files, firsts, counts)
        super().request(files[is_old], firsts[is_old], counts[is_old])
        starts = np.sort(pages[:found]) * _PAGE
        _advise_all(self._memory, starts, starts + _PAGE - 1)


class ColumnReader:
    """Gives kernels the entries of `columns` in a `FileSet`, whether or not that is mapped. Columns have `rows` files.

    read_ahead: what reads ahead in a mapped set.
    """

    def __init__(
        self, files: FileSet, columns: Sequence[Column], rows: int, read_ahead: type[ReadAhead] = ReadAhead
    ) -> None:
        self._files, self._columns = files, _as_table(columns, rows)
        self._at = self._columns[:, :, 0].copy()
        self._ahead = None if files.memory is None else read_ahead(files.memory, columns, rows)

    def request(self, rows: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
        """Start reading `counts` entries from `firsts` in each of `rows`. They must all exist."""
        if self._ahead is not None:
            self._ahead.request(rows, firsts, counts)

    def read(
        self, rows: np.ndarray, firsts: np.ndarray, counts: np.ndarray, ahead: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bytes that hold those entries, and as [spans, columns] the byte there at which entry 0 would begin.

        Only those entries may be looked at. With `ahead` they are requested first.
        """
        at = self._at.take(rows, axis=0)
        if self._files.memory is None:
            memory, shifts = self._files.read(*_spans_of(self._columns, rows, firsts, counts))
            return memory, at + shifts.reshape(at.shape)
        if ahead:
            self.request(rows, firsts, counts)
        return self._files.memory, at
