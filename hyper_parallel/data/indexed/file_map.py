"""Many files mapped side by side into one array, holding no file descriptor."""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.map_watch import Mapped, MapWatch

_MAP_FIXED = 0x10  # Linux and macOS agree; the mmap module does not export it
_libc = ctypes.CDLL(None, use_errno=True)
_mmap = _libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


def map_files(files: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[int]]:
    """Read-only bytes that hold each (path, size) from a page boundary on, and where each begins.

    One array lets one kernel call read from any number of files. They are unmapped with its last view.
    """
    memory, starts, _ = map_watched(files)
    # A miss reads up to megabytes around itself, which warms files that fit in memory. In those that do not,
    # a shuffle evicts all that unread, so there each miss reads one page.
    if len(memory) > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        never_read_around(memory)
    return memory, starts


def never_read_around(memory: np.ndarray) -> None:
    """From now on a miss reads only its own page."""
    _advise(memory, mmap.MADV_RANDOM)


@contextmanager
def page_by_page(memory: np.ndarray) -> Iterator[None]:
    """For a look at a few scattered bytes of `map_watched`'s files: meanwhile a miss reads only its own page."""
    never_read_around(memory)
    try:
        yield
    finally:
        _advise(memory, mmap.MADV_NORMAL)


def _advise(memory: np.ndarray, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), advice)


def map_watched(files: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[int], MapWatch]:
    """As `map_files`, for a reader that says itself what to read ahead."""
    starts, end = [], 0
    for _, size in files:
        starts.append(end)
        end += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        # Address space only: pages that cannot be written are not charged as memory.
        region = mmap.mmap(-1, end + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    except OSError as error:
        raise DataError(f"Cannot map {end:,} bytes of indexed files: {error.strerror}. Raise `ulimit -v`.") from error
    memory, mapped = np.frombuffer(region, np.uint8), []
    for (path, size), start in zip(files, starts, strict=True):
        try:
            mapped.append(_map_at(memory.ctypes.data + start, path, size))
        except OSError as error:
            raise DataError(f"Cannot map {path}: {error.strerror}.") from error
    return memory, starts, MapWatch(region, mapped)


def _map_at(address: int, path: str, size: int) -> Mapped:
    with open(path, "rb", buffering=0) as file:
        if (status := os.fstat(file.fileno())).st_size != size:
            raise DataError(f"{path} changed size while it was in use. Start again once it is written.")
        if size and _mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Mapped(path, size, status.st_ino)
