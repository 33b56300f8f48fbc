"""One job at a time in a folder."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import warn_once

_BYTES = 1 << 30
# A job that was just killed may take a moment to be gone.
_PATIENCE_SECONDS = 2


@contextmanager
def locked_folder(folder: Path, option: str, rank: int = 0, ranks: int = 1, name: str = ".lock") -> Iterator[None]:
    """Refuse if another process has the folder. The system frees the lock when this one ends, whatever its workers do.

    Each rank locks its share of one file's bytes, so a job's ranks pass each other and meet those of any other job.
    """
    first, stop = _BYTES * rank // ranks, _BYTES * (rank + 1) // ranks
    with ExitStack() as stack:
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            pass  # Whatever has to write there will say why it cannot.
        else:
            stack.callback(os.close, descriptor)
            _acquire(descriptor, first, stop, f"{option}={folder}")
        yield


def _acquire(descriptor: int, first: int, stop: int, place: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, stop - first, first)
            return
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Another job is writing to {place}. Wait for it to end, or choose another folder. "
                    "The lock of a job that was killed frees itself."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            warn_once(f"Cannot lock {place}: {error.strerror}. See to it that only one job writes there.")
            return
