"""Naming a mapped file that has shrunk. A read past its end is a SIGBUS, and no exception."""

import ctypes
import mmap
import os
import signal
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from hyper_parallel.data.errors import StoreError
from hyper_parallel.data.logger import printable

# A read looks at this many files, in turn: asking a shared disk about thousands each time would be too slow.
_CHECKED_AT_ONCE = 8

_libc = ctypes.CDLL(None)
_libc.signal.argtypes, _libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
_former_action = ctypes.create_string_buffer(256)  # room for any system's struct sigaction
_handling_in = 0


class Mapped(NamedTuple):
    path: str
    size: int
    inode: int

    def fault(self) -> str | None:
        """A file that was deleted or replaced is still whole in the mapping."""
        with suppress(OSError):
            status = os.stat(self.path)
            if status.st_ino == self.inode and status.st_size < self.size:
                return (
                    f"{self.path} has shrunk from {self.size:,} to {status.st_size:,} bytes during the run. "
                    "Restore it, and resume from the last checkpoint."
                )
        return None


class MapWatch:
    """The files of one mapping, for as long as it lives."""

    def __init__(self, region: mmap.mmap, files: Sequence[Mapped]) -> None:
        self.files, self._turn = files, 0
        _watches[region] = self
        _handle_bus_errors()

    def check(self) -> None:
        """Raise while that is still possible. The handler is for what this misses."""
        if _handling_in != os.getpid():
            _handle_bus_errors()
        for _ in range(min(len(self.files), _CHECKED_AT_ONCE)):
            self._turn += 1
            if fault := self.files[self._turn % len(self.files)].fault():
                raise StoreError(fault)


_watches: "weakref.WeakKeyDictionary[mmap.mmap, MapWatch]" = weakref.WeakKeyDictionary()


# Not through the signal module, whose handlers run only after the read has returned, which it never does.
@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    try:
        files = {file for watch in list(_watches.values()) for file in watch.files}
        if faults := sorted(filter(None, map(Mapped.fault, files))):
            os.write(2, "".join(f"Error: {printable(fault)}\n" for fault in faults[:10]).encode())
            os._exit(1)
    finally:
        _libc.sigaction(number, _former_action, None)
        # The former handler may hand it back to this one. Zeros are the system's default.
        _former_action.raw = bytes(len(_former_action))
        signal.raise_signal(number)


def _handle_bus_errors() -> None:
    """For each mapping and each process, since libraries and a DataLoader's workers install handlers of their own."""
    global _handling_in
    _handling_in, action = os.getpid(), ctypes.create_string_buffer(len(_former_action))
    _libc.sigaction(signal.SIGBUS, None, action)
    ours = ctypes.cast(_on_bus_error, ctypes.c_void_p).value
    if _libc.signal(signal.SIGBUS, ours) != ours:
        _former_action.raw = action.raw
