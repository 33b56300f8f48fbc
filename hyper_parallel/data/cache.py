"""Folders in `cache_dir` that are built once and appear whole or not at all."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hyper_parallel.data.atomic import publish
from hyper_parallel.data.errors import StoreError
from hyper_parallel.data.logger import logger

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


def cached_folder(
    cache_dir: str | Path, kind: str, key: str, build: Callable[[Path], object], *, resume: bool = False
) -> Path:
    """The folder `cache_dir/kind/key`, which `build(temp_folder)` fills the first time, under a file lock.

    With `resume`, what a failed or killed build left in the temporary folder is handed to the next one.
    """
    folder = Path(cache_dir).expanduser().absolute() / kind / key
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".{key}.partial")
    with disk_errors(folder.parent, "cache_dir"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_name(f".{key}.lock"), folder):
            if folder.is_dir():
                return folder
            if not resume:
                shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(exist_ok=True)
            try:
                build(partial)
                publish({partial: folder})
            except BaseException:
                if not resume:
                    shutil.rmtree(partial, ignore_errors=True)
                raise
    return folder


@contextmanager
def _locked(path: Path, folder: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process to build %s", folder)
        lock.acquire(poll_interval=0.25)
    try:
        yield
    finally:
        lock.release()
