"""Paths and URLs: naming a file and its version, keeping credentials out of names, and listing `data.path`."""

import os
import posixpath
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from hyper_parallel.data.errors import ConfigError, DataError, StoreError
from hyper_parallel.data.held_out import SplitEntry, named_for_other_splits
from hyper_parallel.data.logger import warn_once

WEB_PROTOCOLS = ("http", "https")


class FileInfo(NamedTuple):
    """A file as it was when it was found. `stamp` is its modification time or ETag."""

    path: str
    size: int
    stamp: str


Location = str | os.PathLike[str]


File = FileInfo | Location


def is_remote(path: File) -> bool:
    return re.match(r"(?!file://)[A-Za-z][\w+.:-]*://", name_of(path)) is not None


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def changed(path: str) -> DataError:
    """The error for a file that has changed during the run."""
    return StoreError(f"{redact(path)} changed during the run. Restore it, or start again; give new data a new name.")


def name_of(file: File) -> str:
    return file.path if isinstance(file, FileInfo) else os.fspath(file)


def absolute(file: File) -> str:
    return os.path.abspath(os.path.expanduser(name_of(file).removeprefix("file://")))


def full_name(path: Location) -> str:
    """The path in the form of `FileInfo.path`: an absolute path, or a URL with no trailing slash."""
    return name_of(path).rstrip("/") if is_remote(path) else absolute(path)


_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|token|credential|^auth(orization)?$|cookie|connection_string|key$|access_key"
)
# gcsfs takes the name of a login method where it also takes a token.
_LOGIN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")
# A bare name before @ is a token on the web, but a container or a login name elsewhere.
# A password may hold slashes, and is told from a port by not being a number.
_LOGIN = re.compile(r"(https?://)[^/\s]+@|(://)[^/\s:\[]*:(?!\d*/)\S*@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"/]*=[^\s'\"]*")
_SIGNED = re.compile(r"://[^\s?]*\?(\S*&)?[\w-]*(sig|signature|token|key|secret|password|credential)=", re.IGNORECASE)
_ADVICE = (
    "It would be saved with the run's config. Remove it, and leave credentials where the client looks for them: "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile (+storage.options.profile=NAME), or the client's own file."
)


def redact(text: str) -> str:
    """`text` without the login and the query of any URL in it."""
    return _QUERY.sub(r"\1***", _LOGIN.sub(r"\1\2***@", text))


def check_urls(option: str, value: Any) -> None:
    """Refuse a URL that holds a password or a signature, anywhere in nested mappings and lists."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            check_urls(f"{option}.{name}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        for item in value:
            check_urls(option, item)
    elif isinstance(value, str) and (_LOGIN.search(value) or _SIGNED.search(value)):
        raise ConfigError(f"{option} holds a URL with a credential ({redact(value)}). {_ADVICE}")


def check_options(options: Any, option: str = "storage.options") -> None:
    """Refuse client options that hold a credential. The message never shows the value."""
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise ConfigError(f"{option} must be a mapping, such as +{option}.endpoint_url=URL.")
    for name, value in options.items():
        if isinstance(value, Mapping) and not _SECRET_NAME.search(str(name).lower()):
            check_options(value, f"{option}.{name}")
        elif _SECRET_NAME.search(str(name).lower()) and value not in (None, True, False, *_LOGIN_METHODS):
            raise ConfigError(f"{option}.{name} holds a credential. {_ADVICE}")
    check_urls(option, options)


def check_no_credentials(config: Mapping[str, Any]) -> None:
    """Check a whole config of plain values, before anything prints or saves it."""
    storage = config.get("storage")
    if isinstance(storage, Mapping):
        check_options(storage.get("options"))
    check_urls("", config)


T = TypeVar("T")
# Is called with the error for each missing or damaged item. If it returns, the listing continues without the item.
OnFault = Callable[[DataError], object]


def stop_at(fault: DataError) -> NoReturn:
    """The default `OnFault`, which raises the error."""
    raise fault


def spelled_length(entry: str) -> int:
    """The length of the folder that `entry` names before its first wildcard. Every match begins with it."""
    return len(posixpath.dirname(re.split(r"[*?[]", full_name(entry) + "/")[0]))


class PathListing(Generic[T]):
    """Expands `data.path` to the items that it names, each once. An item is a file, or files that belong together.

    paths_of: gives an item's paths, with its data file first.
    expected: describes a valid path, for the error message.
    twice: gives the error message for an item that two entries name.
    are_documents: each file is a document, so only the names of .txt files tell of a split, and `test.py` does not.
    """

    def __init__(
        self,
        paths_of: Callable[[T], Sequence[str]],
        expected: str,
        twice: Callable[[T], str],
        are_documents: bool = False,
    ) -> None:
        self._are_documents = are_documents
        self._paths_of, self._expected, self._twice = paths_of, expected, twice
        self._real_folder = cache(os.path.realpath)

    def gather(self, path: Any, find: Callable[[str], list[T]], on_fault: OnFault) -> list[T]:
        """The items that `find` returns for the path, or for each entry of a list of paths, in order.

        A folder or a glob gives none of another split's files, unless it holds nothing else.
        """
        find = cache(find)
        entries = [path] if isinstance(path, str | os.PathLike) else path
        is_list = isinstance(entries, Sequence) and entries
        if not is_list or not all(isinstance(entry, str | os.PathLike) and entry for entry in entries):
            raise ConfigError(f"data.path={path!r} must be {self._expected}")
        items: dict[str, T] = {}
        for entry in [os.fspath(entry) for entry in entries]:
            try:
                found = self._of_its_split(entry, self._without_links(entry, find(entry)), find)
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

    def _of_its_split(self, entry: str, found: list[T], find: Callable[[str], list[T]]) -> list[T]:
        split_name, held_out = (entry.split_name, entry.held_out) if isinstance(entry, SplitEntry) else ("train", ())
        if split_name is None:
            return found
        claimed: set[str] = set()
        for other in held_out:
            with suppress(DataError):  # it is reported when that split is opened
                theirs = self._named_as(other, find(other), is_train=False)[0]
                claimed.update(self._real(self._paths_of(item)[0]) for item in theirs)
        own, others = self._named_as(entry, found, split_name == "train")
        if unclaimed := [path for item in others if self._real(path := self._paths_of(item)[0]) not in claimed]:
            warn_once(
                f"data.path={entry}: left out {len(unclaimed)} files that are named for another split than "
                f"{split_name}, such as {unclaimed[0]!r}. To read them here, name them in a list. To validate on them, "
                "set data.path={train: ..., valid: ...}."
            )
        return [item for item in own if self._real(self._paths_of(item)[0]) not in claimed] or own if claimed else own

    def _named_as(self, entry: str, found: list[T], is_train: bool) -> tuple[list[T], list[T]]:
        """The items that may be of this split by their names, and the others."""
        shared = spelled_length(entry)
        names = [self._paths_of(item)[0][shared:] for item in found]
        if self._are_documents:
            names = [name if ".txt" in name.lower() else "" for name in names]
        is_other = named_for_other_splits(names, is_train, needs_train=self._are_documents)
        own = [item for item, other in zip(found, is_other, strict=True) if not other]
        return (own, [item for item, other in zip(found, is_other, strict=True) if other]) if own else (found, [])

    def _without_links(self, entry: str, found: list[T]) -> list[T]:
        """Keep one name for each item, the one with the fewest symlinks, so that adding a link changes no row."""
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
