"""From `data.path` to what it names, each thing once. A format says what one entry of the path holds."""

import os
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.storage.paths import full_name, is_remote

T = TypeVar("T")
# Is given each missing or damaged thing. If it returns, the listing goes on without that thing.
OnFault = Callable[[DataError], object]
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|valid|validation|dev|test)(?![a-z])")


def stop_at(fault: DataError) -> NoReturn:
    raise fault


def spelled_length(entry: str) -> int:
    """How much of each path that `entry` finds is the folder that the user spelled out."""
    return len(posixpath.dirname(re.split(r"[*?[]", full_name(entry) + "/")[0]))


def warn_of_splits(entry: str, paths: Iterable[str]) -> None:
    """Where files that are named for training and for validation would be read as one."""
    shared = spelled_length(entry)
    words = {word for path in paths for word in _SPLIT_WORD.findall(path[shared:].lower())}
    if "train" in words and len(words) > 1:
        warn_once(
            f"data.path={entry} reads files named {' and '.join(sorted(words))} as one dataset. "
            "To keep them apart, set data.path={train: ..., valid: ...}."
        )


class Listing(Generic[T]):
    """One listing of a path.

    paths_of: an item's files, the one with its data first.
    expected: what a path must be, for the message.
    twice: the message for an item that two entries name.
    """

    def __init__(self, paths_of: Callable[[T], Sequence[str]], expected: str, twice: Callable[[T], str]) -> None:
        self._paths_of, self._expected, self._twice = paths_of, expected, twice
        self._real_folder = cache(os.path.realpath)

    def gather(self, path: Any, find: Callable[[str], list[T]], on_fault: OnFault) -> list[T]:
        """What `find` gives for the path, or for each of a list in its order."""
        entries = [path] if isinstance(path, str | os.PathLike) else path
        is_list = isinstance(entries, Sequence) and entries
        if not is_list or not all(isinstance(entry, str | os.PathLike) and entry for entry in entries):
            raise ConfigError(f"data.path={path!r} must be {self._expected}")
        items: dict[str, T] = {}
        for entry in [os.fspath(entry) for entry in entries]:
            try:
                found = self._without_links(entry, find(entry))
            except DataError as error:
                on_fault(error)
                continue
            for item in found:
                name = self._paths_of(item)[0]
                if (real := self._real(name)) in items:
                    other = self._paths_of(items[real])[0]
                    raise ConfigError(self._twice(item) + f" A link makes it the same as {other}." * (other != name))
                items[real] = item
        return list(items.values())

    def _without_links(self, entry: str, found: list[T]) -> list[T]:
        """Of the names for one item, the one through the fewest links stays, so adding a link changes no row."""
        names: dict[Hashable, list[T]] = {}
        for item in found:
            names.setdefault(tuple(map(self._real, self._paths_of(item))), []).append(item)
        extra = {item_path for same in names.values() if len(same) > 1 for item_path in self._by_links(same)[1:]}
        if extra:
            warn_once(
                f"data.path={entry}: passed over {len(extra)} links to files that it reads under another name, "
                f"such as {min(extra)!r}. To repeat data, use data=blend."
            )
        return [item for item in found if self._paths_of(item)[0] not in extra]

    def _by_links(self, same: list[T]) -> list[str]:
        paths = (self._paths_of(item)[0] for item in same)
        return sorted(paths, key=lambda path: sum(map(Path.is_symlink, (Path(path), *Path(path).parents))))

    def _real(self, path: str) -> str:
        if is_remote(path):
            return path
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(self._real_folder(folder), name)
