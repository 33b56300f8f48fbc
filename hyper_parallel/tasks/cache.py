"""`task=cache`: list `cache_dir`, prune it, or give it a cap."""

import math
import time
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import CacheEntry, leased_entries, list_entries, prune, read_cap, write_cap
from hyper_parallel.data.disk import disk_errors, format_size, read_size
from hyper_parallel.data.errors import check_integer, check_number
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage import Storage
from hyper_parallel.trainer.run_folder import single_process

_DAY = 86400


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
    limits = [read_size("task.keep", keep), read_size("task.cap", cap)]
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
        f"{printable(str(cache))}: {len(entries):,} entries, {format_size(_total(entries))}, "
        f"of which {format_size(in_use)} in use. "
        f"{'No cap' if held_to is None else f'Its cap is {format_size(held_to)}'}."
    )
    if keep_bytes < math.inf or unused_days is not None:
        print(f"Removed {len(removed):,} entries, {format_size(_total(removed))}.")
    return summary | {"removed": len(removed), "removed_bytes": _total(removed)}


def _print_largest(entries: list[CacheEntry], leased: set[str], shown: int) -> None:
    for entry in sorted(entries, key=lambda entry: -entry.size)[:shown]:
        used = "in use" if entry.name in leased else f"used {(time.time() - entry.used) / _DAY:.1f} days ago"
        note = " (unfinished)" * entry.path.name.endswith(".partial")
        print(f"{format_size(entry.size):>10}  {used:<22}{printable(entry.name)}{note}")
    if len(entries) > shown:
        print(f"and {len(entries) - shown:,} smaller ones; task.shown lists more.")


def _total(entries: list[CacheEntry]) -> int:
    return sum(entry.size for entry in entries)
