"""Files, wherever they are: on a local disk, or behind an fsspec URL such as s3:// or msc://."""

import glob
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hyper_parallel.data.errors import DataError, check_choice
from hyper_parallel.data.hashing import fingerprint, spread

MODES = ("range", "download")
# A fingerprint's bounded sample. Stored states depend on these.
_SAMPLED_FILES, _PROBES, _PROBE_BYTES = 16, 4, 4096


class FileInfo(NamedTuple):
    """A file as it was when it was found. `stamp` is its modification time or ETag."""

    path: str
    size: int
    stamp: str


Location = str | os.PathLike[str]
File = FileInfo | Location


def default_cache_dir() -> str:
    return os.path.expanduser(os.environ.get("HYPER_PARALLEL_CACHE") or "~/.cache/hyper_parallel")


def is_remote(path: File) -> bool:
    return re.match(r"(?!file://)[A-Za-z][\w+.-]*://", _name(path)) is not None


def _name(file: File) -> str:
    return file.path if isinstance(file, FileInfo) else os.fspath(file)


def _absolute(file: File) -> str:
    return os.path.abspath(os.path.expanduser(_name(file).removeprefix("file://")))


@contextmanager
def _explained(path: str, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise DataError(f"{path} does not exist. Check the path.") from None
        raise DataError(f"Cannot {verb} {path}: {error.strerror or error}.") from None


def _walk(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder above
        return
    with _explained(folder):
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    for entry in entries:
        yield from _walk(entry.path, (*parents, real)) if entry.is_dir() else [entry.path]


class Storage:
    """Finds, reads and publishes files. A `file` is a `FileInfo` or a path."""

    def __init__(
        self, options: Mapping[str, Any] | None = None, mode: str = "range", cache_dir: Location | None = None
    ) -> None:
        check_choice("storage.mode", mode, MODES)
        self.options = dict(options or {})
        self.mode = mode
        self.cache_dir = _absolute(cache_dir or default_cache_dir())

    def info(self, path: File) -> FileInfo:
        """The file as it is now. Raises `DataError` where it is missing or denied."""
        path = _absolute(path)
        with _explained(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file. Name a file.")
        return FileInfo(path, status.st_size, str(status.st_mtime_ns))

    def exists(self, path: File) -> bool:
        """Whether a file, not a folder, is at `path`."""
        return os.path.isfile(_absolute(path))

    def find(self, path: Location) -> list[FileInfo]:
        """The files that a path, a folder or a glob names, sorted. Folders and wildcards pass over hidden names."""
        literal = _absolute(path)
        if os.path.lexists(literal):
            matches = [literal]
        else:
            # Globbing before making it absolute keeps a bracket in the working folder's name literal.
            pattern = os.path.expanduser(_name(path).removeprefix("file://"))
            matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
        names = {name for match in matches for name in (_walk(match) if os.path.isdir(match) else [match])}
        return [self.info(name) for name in sorted(names)]

    def open(self, file: File) -> BinaryIO:
        """A seekable binary file."""
        path = self.local_path(file)
        with _explained(path):
            return open(path, "rb")

    def read_bytes(self, file: File) -> bytes:
        with self.open(file) as stream:
            return stream.read()

    def read_ranges(self, ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
        """Exactly the bytes `start` to `stop` of each file."""
        parts = []
        for file, start, stop in ranges:
            with self.open(file) as stream:
                stream.seek(start)
                parts.append(stream.read(stop - start))
            if len(parts[-1]) != stop - start:
                raise DataError(f"{_name(file)} ends before byte {stop:,}. It is damaged, or changed during the run.")
        return parts

    def is_ranged(self, file: File) -> bool:
        """Whether reads of this file are requests for byte ranges."""
        return self.mode == "range" and is_remote(file)

    def local_path(self, file: File) -> str:
        """The file itself, or a copy made once per node in the cache."""
        return _absolute(file)

    def put(self, local_path: Location, path: Location) -> None:
        """Copy a finished local file to a path or URL, where it appears whole or not at all."""
        target = Path(_absolute(path))
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        with _explained(str(target), "write"):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(local_path, partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    def fingerprint(self, files: Sequence[FileInfo]) -> str:
        """From sizes and a bounded sample of content, so it is the same wherever the files are moved."""
        ranges = []
        for position in spread(len(files), _SAMPLED_FILES):
            file = files[position]
            if file.size <= _PROBES * _PROBE_BYTES:
                ranges.append((file, 0, file.size))
            else:
                starts = spread(file.size - _PROBE_BYTES + 1, _PROBES).tolist()
                ranges += [(file, start, start + _PROBE_BYTES) for start in starts]
        return fingerprint([file.size for file in files], *self.read_ranges(ranges))
