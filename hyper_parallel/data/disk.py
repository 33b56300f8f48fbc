"""Writing to a local disk safely: atomic renames, a lock for each output folder, a full disk, and sizes."""

import errno
import fcntl
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hyper_parallel.data.errors import ConfigError, StoreError
from hyper_parallel.data.logger import warn_once


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(targets: Mapping[Path, Path], stale: Iterable[Path] = ()) -> None:
    """Flush each finished file or folder, delete the `stale` files, and then rename each to its target, in order."""
    # A network disk may report that it is full only now, and a power cut must not leave whole names on empty files.
    for partial in targets:
        for file in filter(Path.is_file, (partial, *partial.rglob("*"))):
            sync(file)
    for file in stale:
        file.unlink(missing_ok=True)
    for partial, target in targets.items():
        partial.replace(target)


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `target` unless the block raises."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        publish({partial: target})
    finally:
        partial.unlink(missing_ok=True)


_BYTES = 1 << 30
# A job that was just killed may take a moment to be gone.
_PATIENCE_SECONDS = 2


@contextmanager
def locked_folder(folder: Path, option: str, rank: int = 0, ranks: int = 1, name: str = ".lock") -> Iterator[None]:
    """Lock an output folder, or raise a `ConfigError` if another job holds it.

    Each rank locks its own range of one file's bytes, so the ranks of a job do not block each other, but do block any
    other job. Unlike `filelock`'s, these POSIX locks are not inherited by forked workers, so they end with this
    process.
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
            warn_once(f"Cannot lock {place}: {error.strerror}. Make sure that only one job writes there.")
            return


_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST}


@contextmanager
def disk_errors(folder: str | Path, option: str) -> Iterator[None]:
    """Turn a full or unwritable disk into an error that names the option which chose it."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        raise StoreError(
            f"Cannot write to {folder}: {error}. Make room there, or set {option} to another folder, and run again."
        ) from error


_PREFIXES = ("", "K", "M", "G", "T", "P")


def read_size(option: str, size: str | float | None) -> int | None:
    """The bytes that a size such as 500GB stands for. None for None and for `none`."""
    if size in (None, "none"):
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d*)?(?:E\+?\d\d?)?) ?(?:([KMGTP])(I)?)?B?", str(size).upper())):
        raise ConfigError(f"{option}={size} must be a size, such as 500GB or 2TiB, or none.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _PREFIXES.index(found[2] or ""))


def format_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{bool(power):d}f} {_PREFIXES[power]}B"
