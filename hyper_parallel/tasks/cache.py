"""`task=cache`: list `cache_dir`, prune it, or give it a cap."""

import math
import re
import time
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import CacheEntry, leased_entries, list_entries, prune, read_cap, write_cap
from hyper_parallel.data.disk import disk_errors
from hyper_parallel.data.errors import ConfigError, check_integer, check_number
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage import Storage
from hyper_parallel.trainer.run_folder import single_process

_DAY = 86400
_PREFIXES = ("", "K", "M", "G", "T", "P")


@single_process
def run(
    args: Any,
    keep: str | float | None = None,
    unused_days: float | None = None,
    cap: str | float | None = None,
    shown: int = 20,
) -> dict[str, Any]:
    """List the largest entries of `cache_dir`, after pruning it by `keep`, `unused_days` and `cap`."""
    cache = Path(Storage(cache_dir=args.cache_dir).cache_dir)
    check_integer("task.shown", shown, least=0)
    check_number("task.unused_days", 0 if unused_days is None else unused_days, zero=True)
    limits = [None if size is None else _bytes(name, size) for name, size in (("keep", keep), ("cap", cap))]
    keep_bytes = min((limit for limit in limits if limit is not None), default=math.inf)
    removed: list[CacheEntry] = []
    leased: set[str] = set()
    with disk_errors(cache, "cache_dir"):
        if cap is not None:
            write_cap(cache, limits[1])
        if cache.is_dir():
            if keep_bytes < math.inf or unused_days is not None:
                removed, _ = prune(cache, keep_bytes, math.inf if unused_days is None else unused_days * _DAY)
            with leased_entries(cache) as leased:
                pass
    entries, held_to = list_entries(cache), read_cap(cache)
    summary = {"entries": len(entries), "bytes": _total(entries), "cap": held_to}
    summary["bytes_in_use"] = in_use = _total([entry for entry in entries if entry.name in leased])
    _print_largest(entries, leased, shown)
    print(
        f"{printable(str(cache))}: {len(entries):,} entries, {_size(_total(entries))}, of which {_size(in_use)} "
        f"in use. {'No cap' if held_to is None else f'Its cap is {_size(held_to)}'}."
    )
    if keep_bytes < math.inf or unused_days is not None:
        print(f"Removed {len(removed):,} entries, {_size(_total(removed))}.")
    return summary | {"removed": len(removed), "removed_bytes": _total(removed)}


def _print_largest(entries: list[CacheEntry], leased: set[str], shown: int) -> None:
    for entry in sorted(entries, key=lambda entry: -entry.size)[:shown]:
        used = "in use" if entry.name in leased else f"used {(time.time() - entry.used) / _DAY:.1f} days ago"
        note = " (unfinished)" * entry.path.name.endswith(".partial")
        print(f"{_size(entry.size):>10}  {used:<22}{printable(entry.name)}{note}")
    if len(entries) > shown:
        print(f"and {len(entries) - shown:,} smaller ones; task.shown lists more.")


def _bytes(name: str, size: Any) -> int | None:
    if size == "none":
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d*)?(?:E\+?\d\d?)?) ?(?:([KMGTP])(I)?)?B?", str(size).upper())):
        raise ConfigError(f"task.{name}={size} must be a size, such as 500GB or 2TiB, or none.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _PREFIXES.index(found[2] or ""))


def _total(entries: list[CacheEntry]) -> int:
    return sum(entry.size for entry in entries)


def _size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{bool(power):d}f} {_PREFIXES[power]}B"
