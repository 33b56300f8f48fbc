"""The list of an entry's files, by which a purged one is told from a whole one."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

INVENTORY = ".inventory.json"

# The files that an entry must have. It may read one of them to tell, and raise FileNotFoundError.
Needs = Callable[[Path], Iterable[str]]


def write_inventory(folder: Path) -> int:
    """Gives the bytes of the files. Hidden ones only serve the build."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    sizes = {str(name): (folder / name).stat().st_size for name in names if not str(name).startswith(".")}
    (folder / INVENTORY).write_text(json.dumps(sizes))
    return sum(sizes.values())


def lost_files(folder: Path, needs: Needs | None) -> list[str]:
    """Those that are missing or cut short. `needs` stands in for an inventory that was purged, or never written."""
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
