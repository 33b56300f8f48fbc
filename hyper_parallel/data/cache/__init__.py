"""Folders in `cache_dir` that are built once and appear whole or not at all."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hyper_parallel.data.atomic import publish
from hyper_parallel.data.cache.inventory import INVENTORY, Needs, lost_files, write_inventory
from hyper_parallel.data.cache.leases import lease
from hyper_parallel.data.cache.pruning import hold_to_cap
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
    cache_dir: str | Path,
    kind: str,
    key: str,
    build: Callable[[Path], object],
    *,
    resume: bool = False,
    needs: Needs | None = None,
) -> Path:
    """The folder `cache_dir/kind/key`, which `build(temp_folder)` fills the first time, under a file lock.

    One that has lost a file is built again. It is not pruned while this process lives.
    With `resume`, what a failed or killed build or a purge left in the folder is handed to the next build.
    """
    cache = Path(cache_dir).expanduser().absolute()
    folder = cache / kind / key
    lease(cache, f"{kind}/{key}")
    if folder.is_dir() and not lost_files(folder, needs):
        return folder
    partial = folder.with_name(f".{key}.partial")
    with disk_errors(folder.parent, "cache_dir"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_name(f".{key}.lock"), folder):
            if folder.is_dir():
                if not (lost := lost_files(folder, needs)):
                    return folder
                logger.warning("The cache entry %s has lost %s, so it is built again.", folder, lost[0])
                shutil.rmtree(partial, ignore_errors=True)
                folder.rename(partial)
                for name in (*lost, INVENTORY):
                    (partial / name).unlink(missing_ok=True)
            if not resume:
                shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(exist_ok=True)
            try:
                build(partial)
                size = write_inventory(partial)
                publish({partial: folder})
            except BaseException:
                if not resume:
                    shutil.rmtree(partial, ignore_errors=True)
                raise
    hold_to_cap(cache, size)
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
