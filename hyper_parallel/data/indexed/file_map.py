"""Many files mapped side by side into one array, holding no file descriptor."""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.map_watch import Mapped, MapWatch

_MAP_FIXED = 0x10  # Linux and macOS agree; the mmap module does not export it
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


def map_files(files: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[int]]:
    """Read-only bytes that hold each (path, size) from a page boundary on, and where each begins.

    One array lets one kernel call read from any number of files. They are unmapped with its last view.
    """
    return map_watched(files)[:2]


def map_watched(files: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[int], MapWatch]:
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
    # A miss reads up to megabytes around itself, which warms a corpus that fits in memory. In one that does not,
    # a shuffle evicts all that unread, so there each miss reads one page.
    if end > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        for (path, size), start in zip(files, starts, strict=True):
            if size and not path.endswith((".idx", ".mask")):
                region.madvise(mmap.MADV_RANDOM, start, size)
    return memory, starts, MapWatch(region, mapped)


def _map_at(address: int, path: str, size: int) -> Mapped:
    with open(path, "rb", buffering=0) as file:
        if (status := os.fstat(file.fileno())).st_size != size:
            raise DataError(f"{path} changed size while it was in use. Start again once it is written.")
        if size and _mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Mapped(path, size, status.st_ino)
