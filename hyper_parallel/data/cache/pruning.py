"""Listing a cache, and removing the entries that were used longest ago."""

import math
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.data.atomic import atomic_file
from hyper_parallel.data.cache.inventory import INVENTORY
from hyper_parallel.data.cache.leases import leased_entries
from hyper_parallel.data.logger import logger, warn_once

_CAP, _TRASH = ".cap", ".trash"
# `cache_dir` may hold a user's files too. Entries without an inventory are known by their kind and their hash.
_KINDS = "compared|demo|gpt|objects|omni|plans|prepared|records|samples|splits|tokens"
_ENTRY = re.compile(rf"({_KINDS})/(.*-)?[0-9a-f]{{16,}}")

# By cache: the bytes that this process has added since it last measured it.
_added: dict[Path, float] = {}


class Entry(NamedTuple):
    """`name` is `kind/key`, also for a build that is not finished. `used` is when a job last opened it."""

    path: Path
    name: str
    size: int
    used: float


def list_entries(cache: Path) -> list[Entry]:
    """Those used longest ago first."""
    entries = []
    for path in cache.glob("[!.]*/*"):
        name = f"{path.parent.name}/{path.name.removeprefix('.').removesuffix('.partial')}"
        with suppress(FileNotFoundError, PermissionError):  # just finished or removed, or another user's
            if path.is_dir() and not path.is_symlink() and (_ENTRY.fullmatch(name) or (path / INVENTORY).exists()):
                files = [Path(folder, file) for folder, _, names in os.walk(path) for file in names]
                entries.append(Entry(path, name, sum(file.lstat().st_size for file in files), path.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.used)


def prune(cache: Path, keep_bytes: float = math.inf, unused_seconds: float = math.inf) -> tuple[list[Entry], int]:
    """Remove entries until both limits hold, but none that is in use. Gives them, and the bytes that are left."""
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
    for folder in trash.glob("*"):
        shutil.rmtree(folder, ignore_errors=True)
    return removed, left


def read_cap(cache: Path) -> int | None:
    """It lies in the cache, and so binds every job that shares it."""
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


def hold_to_cap(cache: Path, added: int) -> None:
    """After a build. Measuring a cache is slow, so a process does it again only once it has added 1% of the cap."""
    if (cap := read_cap(cache)) is None:
        return
    _added[cache] = _added.get(cache, math.inf) + added
    if _added[cache] < cap / 100:
        return
    _added[cache] = 0
    try:
        removed, left = prune(cache, cap)
    except OSError as error:
        warn_once(f"Cannot hold {cache} to its cap: {error.strerror}. Run task=cache as a user who may write there.")
        return
    if removed:
        logger.info("Removed %d unused entries from %s, to hold its cap of %s bytes.", len(removed), cache, f"{cap:,}")
    if left > cap:
        warn_once(f"Running jobs use more of {cache} than its cap of {cap:,} bytes. Raise it: task=cache task.cap=...")
