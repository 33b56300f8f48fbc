"""A file's name and version, on a disk or in a store."""

import os
import re
from typing import NamedTuple

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.storage.secrets import redact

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
    return StoreError(f"{redact(path)} changed during the run. Restore it, or start again; give new data a new name.")


def name_of(file: File) -> str:
    return file.path if isinstance(file, FileInfo) else os.fspath(file)


def absolute(file: File) -> str:
    return os.path.abspath(os.path.expanduser(name_of(file).removeprefix("file://")))


def full_name(path: Location) -> str:
    """As `FileInfo.path` spells it: an absolute path, or a URL with no slash at its end."""
    return name_of(path).rstrip("/") if is_remote(path) else absolute(path)
