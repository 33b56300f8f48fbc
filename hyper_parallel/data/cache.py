"""The cache in `cache_dir`: folders that are built once and appear atomically, their leases, and pruning."""

import fcntl
import itertools
import json
import math
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache as once
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from hyper_parallel.data.disk import atomic_file, disk_errors, publish
from hyper_parallel.data.errors import StoreError
from hyper_parallel.data.logger import logger, warn_once


def cached_folder(
    cache_dir: str | Path,
    kind: str,
    key: str,
    build: Callable[[Path], object],
    *,
    resume: bool = False,
    needs: "Needs | None" = None,
) -> Path:
    """Return the folder `cache_dir/kind/key`. If it is missing, `build(temp_folder)` fills it under a file lock.

    An entry that has lost a file is built again. The entry is not pruned while this process lives. With `resume`, the
    next build starts from the files that a failed build or a purge left behind.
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
    enforce_cap(cache, size)
    return folder


# What is learnt of fewer shards takes about as long to learn again as to read from the cache.
MANY_SHARDS = 16


def cached_bytes(cache_dir: str | Path, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` learns of many shards, kept with a checksum. It only saves time, so a failing cache is passed by."""
    make = once(make)

    def build(folder: Path) -> None:
        (folder / "content").write_bytes(zlib.compress(make(), 0))

    try:
        return zlib.decompress((cached_folder(cache_dir, "shards", key, build) / "content").read_bytes())
    except (OSError, StoreError, zlib.error):
        return make()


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


INVENTORY = ".inventory.json"

# Lists the files that an entry must have. It may read one of them to find out, and raise FileNotFoundError.
Needs = Callable[[Path], Iterable[str]]


def write_inventory(folder: Path) -> int:
    """Record the size of each file in an entry, and return their total. Hidden files are left out."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    sizes = {str(name): (folder / name).stat().st_size for name in names if not str(name).startswith(".")}
    (folder / INVENTORY).write_text(json.dumps(sizes))
    return sum(sizes.values())


def lost_files(folder: Path, needs: Needs | None) -> list[str]:
    """The files of an entry that are missing or too short. Without an inventory, `needs` says which must exist."""
    sizes: Mapping[str, int]
    try:
        sizes = json.loads((folder / INVENTORY).read_bytes())
    except (FileNotFoundError, ValueError):
        try:
            sizes = dict.fromkeys(needs(folder) if needs else (), 0)
        except FileNotFoundError as error:
            return [Path(error.filename).name]
        if not any(names for _, _, names in os.walk(folder)):
            return ["every file"]
    return [name for name, size in sizes.items() if _size(folder / name) < size]


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return -1


_FOLDER, _GATE = ".leases", ".gate.lock"

# For each cache: the descriptor of this process's lease file, which forked workers share, and the entries in it.
_leases: dict[Path, tuple[int, set[str]]] = {}


def lease(cache: Path, *names: str) -> None:
    """Protect each entry `kind/key` from pruning for as long as this process lives."""
    if cache in _leases and not os.fstat(_leases[cache][0]).st_nlink:  # the whole cache was purged
        del _leases[cache]
    if cache in _leases and _leases[cache][1].issuperset(names):
        return
    # A cache that is read-only, full or without locks can still be read.
    with suppress(OSError), _gate(cache, fcntl.LOCK_SH):
        descriptor, entries = _leases.get(cache) or _leases.setdefault(cache, (_free_file(cache), set()))
        os.write(descriptor, "".join(f"{name}\n" for name in names).encode())
        entries.update(names)
        for name in names:
            os.utime(f"{cache}/{name}")  # for the order of eviction


@contextmanager
def leased_entries(cache: Path) -> Iterator[set[str]]:
    """Yield the names of the entries that running processes use. No new lease is granted inside the block."""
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
    """Lock a lease file and return its descriptor. Files of ended processes are reused, so they do not pile up."""
    for number in itertools.count():
        path = cache / _FOLDER / f".job-{socket.gethostname()}-{os.getuid()}-{number}.lock"
        with path.open("ab") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            return os.dup(file.fileno())
    raise AssertionError


_CAP, _TRASH = ".cap", ".trash"
_KINDS = "attributes|compared|gpt|objects|omni|plans|prepared|records|samples|shards|splits|tokens"
_ENTRY = re.compile(rf"demo/.*|({_KINDS})/(.*-)?[0-9a-f]{{16,}}")
# The first release wrote no inventory. Its entries are known by their files.
_FIRST_FILES = {
    "gpt": r"\w+\.npy",
    "objects": r"copy-.*",
    "omni": r"(columns|places|spans)\.npy|summary\.json",
    "prepared": r"\.receipts|manifest\.json|prepared-\d+-\d+\.\w+",
    "records": r"index|records",
}

# For each cache: the bytes that this process has added since it last measured it.
_added: dict[Path, float] = {}


class CacheEntry(NamedTuple):
    """A folder in the cache. `name` is `kind/key`, even for an unfinished build. `used` is when it was last opened."""

    path: Path
    name: str
    size: int
    used: float


def list_entries(cache: Path) -> list[CacheEntry]:
    """The entries of the cache, least recently used first."""
    entries = []
    for path in cache.glob("[!.]*/*"):
        name = f"{path.parent.name}/{path.name.removeprefix('.').removesuffix('.partial')}"
        with suppress(FileNotFoundError, PermissionError):  # just finished or removed, or another user's
            if path.is_dir() and not path.is_symlink() and _is_entry(path, name):
                files = [Path(folder, file) for folder, _, names in os.walk(path) for file in names]
                entries.append(
                    CacheEntry(path, name, sum(file.lstat().st_size for file in files), path.stat().st_mtime)
                )
    return sorted(entries, key=lambda entry: entry.used)


def _is_entry(path: Path, name: str) -> bool:
    """Whether a build made the folder. `cache_dir` may hold a user's folders too, under any name."""
    if not _ENTRY.fullmatch(name):
        return False
    is_partial = path.name.startswith(".") and path.name.endswith(".partial")
    if is_partial or (path / INVENTORY).exists():
        return True
    pattern, files = _FIRST_FILES.get(path.parent.name), os.listdir(path)
    return bool(pattern and files and all(re.fullmatch(pattern, file) for file in files))


def prune(cache: Path, keep_bytes: float = math.inf, unused_seconds: float = math.inf) -> tuple[list[CacheEntry], int]:
    """Remove entries that are not in use until both limits hold. Return the removed entries and the bytes left."""
    entries, removed, trash = list_entries(cache), [], cache / _TRASH
    left, oldest = sum(entry.size for entry in entries), time.time() - unused_seconds
    with leased_entries(cache) as leased:
        for entry in entries:
            if (left > keep_bytes or entry.used < oldest) and entry.name not in leased:
                trash.mkdir(exist_ok=True)
                # Renamed first, so that a kill leaves no half of an entry, and no job waits for the deleting.
                with suppress(FileNotFoundError):
                    entry.path.rename(trash / uuid.uuid4().hex)
                    removed.append(entry)
                left -= entry.size
    for folder in trash.glob("[0-9a-f]" * 32):
        shutil.rmtree(folder, ignore_errors=True)
    return removed, left


def read_cap(cache: Path) -> int | None:
    """The cache's size limit in bytes, or None. It is stored in the cache, so it applies to every job there."""
    with suppress(FileNotFoundError, ValueError):
        return int((cache / _CAP).read_bytes())
    return None


def write_cap(cache: Path, size: int | None) -> None:
    if size is None:
        (cache / _CAP).unlink(missing_ok=True)
        return
    cache.mkdir(parents=True, exist_ok=True)
    with atomic_file(cache / _CAP) as partial:
        partial.write_text(f"{size}\n")


def enforce_cap(cache: Path, added: int) -> None:
    """Prune the cache to its cap after a build of `added` bytes.

    Measuring a cache is slow, so a process repeats it only after it has added 1% of the cap.
    """
    if (cap := read_cap(cache)) is None:
        return
    _added[cache] = _added.get(cache, math.inf) + added
    if _added[cache] < cap / 100:
        return
    _added[cache] = 0
    try:
        removed, left = prune(cache, cap)
    except OSError as error:
        warn_once(f"Cannot prune {cache} to its cap: {error.strerror}. Run task=cache as a user who may write there.")
        return
    if removed:
        logger.info(
            "Removed %d unused entries from %s, to stay within its cap of %s bytes.", len(removed), cache, f"{cap:,}"
        )
    if left > cap:
        warn_once(f"Running jobs use more of {cache} than its cap of {cap:,} bytes. Raise it: task=cache task.cap=...")
