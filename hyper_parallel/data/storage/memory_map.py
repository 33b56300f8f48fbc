"""Maps many files into one array, counts a process's mappings, and names a file that shrinks while it is mapped."""

import ctypes
import mmap
import os
import signal
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage.local import explained
from hyper_parallel.data.storage.paths import FileInfo, changed

# A read looks at up to this many files, in turn: asking a shared disk about thousands each time would be too slow.
_CHECKED_AT_ONCE = 4


def _allowed_mappings() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_bytes())
    return 65_530


# Half of the system's limit is left to libraries, threads and the allocator.
MAX_MAPPED_FILES = _allowed_mappings() // 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.signal.argtypes, _libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
_former_action = ctypes.create_string_buffer(256)  # room for any system's struct sigaction
_handling_in = 0


class MappedFile(NamedTuple):
    """A file as it was when it was mapped."""

    path: str
    size: int
    inode: int

    def fault(self) -> str | None:
        """An error message if the file has shrunk, or None. Deleting or replacing a file does not harm its mapping."""
        with suppress(OSError):
            status = os.stat(self.path)
            if status.st_ino == self.inode and status.st_size < self.size:
                return (
                    f"{self.path} has shrunk from {self.size:,} to {status.st_size:,} bytes during the run. "
                    "Restore it, and resume from the last checkpoint."
                )
        return None


class MapWatch:
    """Watches the files of one mapping for truncation, for as long as the mapping exists."""

    def __init__(self, region: mmap.mmap, files: Sequence[MappedFile]) -> None:
        self.files, self._turn = files, 0
        _watches[region] = self
        _mapped.add(len(files))
        weakref.finalize(region, _mapped.add, -len(files)).atexit = False
        _handle_bus_errors()

    def check(self, reads: int) -> None:
        """Raise a `StoreError` if one of the next few files has shrunk. The SIGBUS handler catches what this misses."""
        if _handling_in != os.getpid():
            _handle_bus_errors()
        for _ in range(min(len(self.files), _CHECKED_AT_ONCE, 1 + reads // 16)):
            self._turn += 1
            if fault := self.files[self._turn % len(self.files)].fault():
                raise StoreError(fault)


class _Count:
    """The files that are mapped. A mapping may be collected in any thread and at any time, so this takes no lock."""

    value = 0

    def add(self, count: int) -> None:
        self.value += count


def has_room_for(files: int) -> bool:
    """Whether so many more files may be mapped and kept."""
    return not files or _mapped.value + files <= MAX_MAPPED_FILES


_mapped = _Count()
_watches: "weakref.WeakKeyDictionary[mmap.mmap, MapWatch]" = weakref.WeakKeyDictionary()


# Not through the signal module, whose handlers run only after the read has returned, which it never does.
@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    try:
        files = {file for watch in list(_watches.values()) for file in watch.files}
        if faults := sorted(filter(None, map(MappedFile.fault, files))):
            os.write(2, "".join(f"Error: {printable(fault)}\n" for fault in faults[:10]).encode())
            os._exit(1)
    finally:
        _libc.sigaction(number, _former_action, None)
        # The former handler may hand it back to this one. Zeros are the system's default.
        _former_action.raw = bytes(len(_former_action))
        signal.raise_signal(number)


def _handle_bus_errors() -> None:
    """Install the SIGBUS handler. It is repeated often, because libraries and DataLoader workers replace it."""
    global _handling_in
    _handling_in, action = os.getpid(), ctypes.create_string_buffer(len(_former_action))
    _libc.sigaction(signal.SIGBUS, None, action)
    ours = ctypes.cast(_on_bus_error, ctypes.c_void_p).value
    if _libc.signal(signal.SIGBUS, ours) != ours:
        _former_action.raw = action.raw


_MAP_FIXED = 0x10  # Linux and macOS agree; the mmap module does not export it
_mmap = _libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


def map_files(files: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[int]]:
    """Map each (path, size) into one read-only byte array, page-aligned. Return the array and each file's offset.

    One array lets one kernel call read from any number of files. They are unmapped with its last view.
    """
    memory, _ = map_watched([FileInfo(path, size, "") for path, size in files])
    # A miss reads up to megabytes around itself, which warms files that fit in memory. In those that do not,
    # a shuffle evicts all that unread, so there each miss reads one page.
    if len(memory) > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        never_read_around(memory)
    return memory, page_starts([size for _, size in files])[:-1].tolist()


def map_array(path: str | Path) -> np.memmap:
    """The read-only array in a .npy file, with its `filename`. Unlike NumPy's own mapping, it holds no descriptor."""
    header = np.lib.format.open_memmap(path, "r")
    memory, _ = map_watched([FileInfo(str(path), header.offset + header.nbytes, "")])
    array = np.ndarray(header.shape, header.dtype, memory, header.offset, header.strides).view(np.memmap)
    array.filename = header.filename
    return array


def never_read_around(memory: np.ndarray) -> None:
    """Turn off the operating system's read-ahead, so that a page fault reads only its own page."""
    _advise(memory, mmap.MADV_RANDOM)


@contextmanager
def page_by_page(memory: np.ndarray) -> Iterator[None]:
    """Turn off read-ahead inside the block, to look at a few scattered bytes of mapped files."""
    never_read_around(memory)
    try:
        yield
    finally:
        _advise(memory, mmap.MADV_NORMAL)


def _advise(memory: np.ndarray, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), advice)


def page_starts(sizes: Sequence[int]) -> np.ndarray:
    """Where files of these sizes begin if each begins a page, and then where the last one's pages end."""
    return np.cumsum(-(-np.array([0, *sizes], np.int64) // mmap.PAGESIZE) * mmap.PAGESIZE)


def map_watched(files: Sequence[FileInfo]) -> tuple[np.ndarray, MapWatch]:
    """Like `map_files`, but it leaves read-ahead to the caller, and checks each file's stamp unless that is empty."""
    *starts, end = page_starts([file.size for file in files]).tolist()
    try:
        # Address space only: pages that cannot be written are not charged as memory.
        region = mmap.mmap(-1, end or mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    except OSError as error:
        raise DataError(f"Cannot map {end:,} bytes of indexed files: {error.strerror}. Raise `ulimit -v`.") from error
    memory, mapped = np.frombuffer(region, np.uint8), []
    address = memory.ctypes.data
    for file, start in zip(files, starts, strict=True):
        try:
            mapped.append(_map_at(address + start, *file))
        except OSError:
            with explained(file.path):
                raise
    return memory, MapWatch(region, mapped)


def _map_at(address: int, path: str, size: int, stamp: str) -> MappedFile:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if status.st_size != size or stamp not in ("", str(status.st_mtime_ns)):
            raise changed(path)
        if size and _mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
    return MappedFile(path, size, status.st_ino)
