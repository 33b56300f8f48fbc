"""Which entries running jobs use. A process lists its own in a file, and holds that file's lock until it ends."""

import fcntl
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FOLDER, _GATE = ".leases", ".gate.lock"

# By cache: the descriptor, which forked workers share, and what it lists.
_leases: dict[Path, tuple[int, set[str]]] = {}


def lease(cache: Path, entry: str) -> None:
    """From now on, nothing prunes `kind/key` while this process lives."""
    if cache in _leases and not os.fstat(_leases[cache][0]).st_nlink:  # the whole cache was purged
        del _leases[cache]
    if cache in _leases and entry in _leases[cache][1]:
        return
    # A cache that is read-only, full or without locks can still be read.
    with suppress(OSError), _gate(cache, fcntl.LOCK_SH):
        descriptor, entries = _leases.get(cache) or _leases.setdefault(cache, (_free_file(cache), set()))
        os.write(descriptor, f"{entry}\n".encode())
        entries.add(entry)
        os.utime(cache / entry)  # for the order of eviction


@contextmanager
def leased_entries(cache: Path) -> Iterator[set[str]]:
    """Those in use. Nobody takes a lease during the block."""
    with _gate(cache, fcntl.LOCK_EX):
        entries: set[str] = set()
        for path in (cache / _FOLDER).glob(".job-*.lock"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    entries.update(file.read().splitlines())
        yield entries


@contextmanager
def _gate(cache: Path, mode: int) -> Iterator[None]:
    (cache / _FOLDER).mkdir(parents=True, exist_ok=True)
    with (cache / _FOLDER / _GATE).open("a+b") as gate:
        fcntl.flock(gate, mode)
        try:
            yield
        finally:
            fcntl.flock(gate, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile


def _free_file(cache: Path) -> int:
    """Files of ended processes are used again, so that they do not pile up."""
    for number in itertools.count():
        path = cache / _FOLDER / f".job-{socket.gethostname()}-{os.getuid()}-{number}.lock"
        with path.open("ab") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            return os.dup(file.fileno())
    raise AssertionError
