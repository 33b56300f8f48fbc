"""Lists the objects behind fsspec URLs, reads them by byte ranges, and downloads them."""

import glob
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.storage.client import (
    S3_PROTOCOLS,
    Client,
    MissingObjectError,
    get_s3_object,
    list_s3_folder,
    stamp_of,
)
from hyper_parallel.data.storage.paths import WEB_PROTOCOLS, FileInfo, changed, protocol_of, redact

T = TypeVar("T")
# A URL, and what its store says of it.
RemoteEntry = tuple[str, Mapping[str, Any]]
# Stores of plain keys, where one name can be both an object and a folder.
_KEYED_PROTOCOLS = (*S3_PROTOCOLS, "msc", "gs", "gcs")
_FOLDER = {"type": "directory"}


class ObjectStore:
    """The remote half of `Storage`. Bytes read from a `FileInfo` always come from that version of the object.

    On s3:// each range request has an If-Match header. Elsewhere each object that was read is checked afterwards with
    one HEAD request.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def info(self, url: str) -> FileInfo:
        details = self._details(url)
        if _is_folder(details):
            raise MissingObjectError(f"{redact(url)} is a folder. Name a file.")
        return _file_info(url, details)

    def exists(self, url: str) -> bool:
        return any(not _is_folder(details) for _, details in self._entry(url))

    def find(self, url: str) -> list[FileInfo]:
        wants_folder, url = url.endswith("/"), url if url.endswith("://") else url.rstrip("/")
        is_glob = glob.has_magic(url) and protocol_of(url) not in WEB_PROTOCOLS
        if is_glob and glob.has_magic(url.split("/")[2]):
            raise DataError(f"{redact(url)} has a wildcard in its bucket or profile. List each one in the path.")
        entries = self._named(url, wants_folder)
        if not entries and is_glob:
            entries = self._matches(url)
        files = [entry for entry in self._with_all_below(entries) if not _is_folder(entry[1])]
        return sorted({_file_info(*entry) for entry in files})

    def read_whole(self, url: str) -> bytes:
        """The object's current content, in one request."""
        if protocol_of(url) in S3_PROTOCOLS:
            return self._client.request(url, get_s3_object)[0]
        return self._client.request(url, lambda system, path: bytes(system.cat_file(path)))

    def read_ranges(self, ranges: Sequence[tuple[FileInfo, int, int]]) -> list[bytes]:
        spans = merge_ranges(ranges)
        groups = [[(file, *part) for part in split_range(start, stop)] for file, start, stop in spans]
        parts = iter(self._map(lambda request: self._fetch(*request), [item for group in groups for item in group]))
        self._confirm({file for file, _, _ in spans})
        fetched = [b"".join(islice(parts, len(group))) for group in groups]
        starts = [(file, start) for file, start, _ in spans]

        def cut(file: FileInfo, start: int, stop: int) -> bytes:
            span = bisect_right(starts, (file, start)) - 1
            return fetched[span][start - starts[span][1] : stop - starts[span][1]]

        return [cut(file, start, stop) if stop > start else b"" for file, start, stop in ranges]

    def download(self, file: FileInfo, target: Path) -> None:
        with open(target, "wb") as stream:

            def copy(part: tuple[int, int]) -> None:
                data, position = memoryview(self._fetch(file, *part)), part[0]
                while data:
                    written = os.pwrite(stream.fileno(), data, position)
                    data, position = data[written:], position + written

            self._map(copy, split_range(0, file.size))
        self._confirm([file])

    def upload(self, local_path: str, url: str) -> None:
        self._client.request(url, lambda system, path: system.put_file(local_path, path), "write")

    def _fetch(self, file: FileInfo, start: int, stop: int) -> bytes:
        def whole(data: bytes) -> bytes:
            if stop - start < len(data) == file.size:
                raise StoreError(f"The server of {redact(file.path)} ignores byte ranges. Name a copy of the file.")
            if len(data) != stop - start:
                raise OSError(f"asked for {stop - start:,} bytes and got {len(data):,}")
            return data

        def get_version(system: Any, path: str) -> bytes:
            data, stamp = get_s3_object(system, path, Range=f"bytes={start}-{stop - 1}", IfMatch=f'"{file.stamp}"')
            if stamp not in ("", file.stamp):  # a store that ignores If-Match
                raise changed(file.path)
            return whole(data)

        def get_latest(system: Any, path: str) -> bytes:
            try:
                return whole(bytes(system.cat_file(path, start=start, end=stop)))
            except Exception:
                # A range of an object that has shrunk fails in many ways, none of which says so.
                _check_unchanged(file, system.info(path))
                raise

        return self._client.request(file.path, get_version if _is_conditional(file) else get_latest)

    def _confirm(self, files: Iterable[FileInfo]) -> None:
        """Raise if an object has changed, where the read itself could not ask for a version."""
        unconfirmed = [file for file in files if not _is_conditional(file)]
        self._map(lambda file: _check_unchanged(file, self._details(file.path)), unconfirmed)

    def _details(self, url: str) -> Mapping[str, Any]:
        return self._client.request(url, lambda system, path: system.info(path))

    def _entry(self, url: str) -> list[RemoteEntry]:
        try:
            return [(url, self._details(url))]
        except MissingObjectError:
            return []

    def _named(self, url: str, wants_folder: bool) -> list[RemoteEntry]:
        """The object or the folder at `url`, or both. Where both exist, the store's `info` reports only the object."""
        entries = self._entry(url)
        if not entries or _is_folder(details := entries[0][1]) or protocol_of(url) not in _KEYED_PROTOCOLS:
            return entries
        # Naming a file of data costs no listing.
        is_data = details["size"] and "." in url.rpartition("/")[2] and not wants_folder
        if is_data or not self._children([(url, _FOLDER)]):
            return entries
        return [(url, _FOLDER), *(entries if details["size"] and not wants_folder else ())]

    def _children(self, entries: Sequence[RemoteEntry]) -> list[RemoteEntry]:
        """The entries of each folder in `entries`.

        fsspec's `find` and `glob` are not used: they pass over a folder whose listing fails, and msc's versions use
        threads that do not survive a fork.
        """

        def children(url: str) -> list[RemoteEntry]:
            def listing(system: Any, path: str) -> list[tuple[str, Mapping[str, Any]]]:
                if protocol_of(url) in S3_PROTOCOLS:
                    return list_s3_folder(system, url.partition("://")[2])
                items = [(item["name"].strip("/"), item) for item in system.ls(path, detail=True)]
                return [(name.rpartition("/")[2], item) for name, item in items if name != path.strip("/")]

            items = self._client.request(url, listing, "list")
            # Some tools store a folder as an empty object of its own name, with or without the slash.
            markers = {"", *(name for name, item in items if _is_folder(item))}
            kept = [(name, item) for name, item in items if _is_folder(item) or item["size"] or name not in markers]
            found = [(f"{url}/{name}", item) for name, item in kept if name]
            # As on a disk, `a//b` lies in `a`.
            return found + (children(f"{url}/") if any(not name and _is_folder(item) for name, item in kept) else [])

        listings = self._map(children, [url for url, details in entries if _is_folder(details)])
        return [entry for listing in listings for entry in listing]

    def _with_all_below(self, entries: list[RemoteEntry]) -> list[RemoteEntry]:
        found = []
        while entries:
            found += entries
            entries = [entry for entry in self._children(entries) if _name_matches(entry[0], "*")]
        return found

    def _matches(self, pattern: str) -> list[RemoteEntry]:
        """The entries that the pattern would match on a local disk. Only folders that can hold a match are listed."""
        parts = pattern.split("/")
        fixed = next(position for position, part in enumerate(parts) if glob.has_magic(part))
        entries = self._named("/".join(parts[:fixed]), wants_folder=True)
        for part in parts[fixed:]:
            if part == "**":
                entries = self._with_all_below([entry for entry in entries if _is_folder(entry[1])])
            else:
                entries = [entry for entry in self._children(entries) if _name_matches(entry[0], part)]
        return entries

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if len(items) <= 1:
            return [function(item) for item in items]
        # Threads that last one call leave nothing for a fork to break, and cost little beside a request.
        with ThreadPoolExecutor(self._client.concurrency, "storage") as pool:
            return list(pool.map(function, items))


def _is_conditional(file: FileInfo) -> bool:
    return protocol_of(file.path) in S3_PROTOCOLS and bool(file.stamp)


def _is_folder(details: Mapping[str, Any]) -> bool:
    return details["type"] == "directory"


def _name_matches(url: str, pattern: str) -> bool:
    name = url.rpartition("/")[2]
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def _file_info(url: str, details: Mapping[str, Any]) -> FileInfo:
    if details.get("size") is None:
        raise DataError(f"The server of {redact(url)} does not give its size. Download it, and name the copy.")
    return FileInfo(url, int(details["size"]), stamp_of(details))


def _check_unchanged(file: FileInfo, details: Mapping[str, Any]) -> None:
    if _file_info(file.path, details) != file:
        raise changed(file.path)


# One request at most. Longer ranges are fetched in parts, side by side.
PART_BYTES = 8 << 20
# Unwanted bytes between two ranges are fetched to save a request: short gaps first, up to a share of the wanted bytes.
_MAX_GAP_BYTES = 256 << 10
_MAX_WASTE = 0.25


def merge_ranges(ranges: Iterable[tuple[Any, int, int]]) -> list[tuple[Any, int, int]]:
    """Merge ranges into sorted, disjoint (file, start, stop) spans that fetch at most 25% more than is wanted."""
    spans: list[tuple[Any, int, int]] = []
    for file, start, stop in sorted(item for item in ranges if item[2] > item[1]):
        if spans and spans[-1][0] == file and start <= spans[-1][2]:
            spans[-1] = (file, spans[-1][1], max(stop, spans[-1][2]))
        else:
            spans.append((file, start, stop))

    allowance = _MAX_WASTE * sum(stop - start for _, start, stop in spans)
    gaps = [(spans[i][1] - spans[i - 1][2], i) for i in range(1, len(spans)) if spans[i][0] == spans[i - 1][0]]
    bridged = set()
    for gap, position in sorted(gaps):
        allowance -= gap
        if gap > _MAX_GAP_BYTES or allowance < 0:
            break
        bridged.add(position)

    merged: list[tuple[Any, int, int]] = []
    for position, (file, start, stop) in enumerate(spans):
        merged.append((file, merged.pop()[1] if position in bridged else start, stop))
    return merged


def split_range(start: int, stop: int) -> list[tuple[int, int]]:
    """Split a span into requests of at most `PART_BYTES`."""
    return [(first, min(first + PART_BYTES, stop)) for first in range(start, stop, PART_BYTES)]


_FIRST_READ_BYTES = 64 << 10


class RangedFile(AbstractBufferedFile):
    """A read-only file over `fetch(start, stop)`. Its read-ahead grows only while reads are sequential."""

    # fsspec's own would ask a file system, and there is none here.
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        # The cache adds no fixed block to a request, and keeps all that `_fetch_range` gives it.
        super().__init__(None, "", block_size=0, cache_type="readahead", size=size)
        self.blocksize = _FIRST_READ_BYTES  # the step in which `readline` searches
        self._fetch, self._ahead, self._fetched_to = fetch, 0, 0

    def _fetch_range(self, start: int, end: int) -> bytes:
        doubled = 2 * self._ahead if start == self._fetched_to else 0
        ahead = min(max(doubled, _FIRST_READ_BYTES), PART_BYTES)
        data = self._fetch(start, min(max(end, start + ahead), self.size))
        self._ahead, self._fetched_to = ahead, start + len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except ValueError as error:  # Decoders expect what a local file raises.
            raise OSError(f"cannot seek to byte {offset}: {error}") from None

    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer)  # fsspec calls it `b`

    def readall(self) -> bytes:
        return self.read()
