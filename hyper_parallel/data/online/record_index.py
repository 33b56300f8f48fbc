"""Random access to the records of raw files."""

import json
import os
from array import array
from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.online.blocks import RawRecord
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.splits import FileSplit, Selection
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.data.storage.local import explained
from hyper_parallel.data.storage.memory_map import map_files

INDEX_VERSION = 1

# Where a record's bytes are: in its own file, or in the copy, as they were or as an encoded dict.
_IN_FILE, _COPIED, _ENCODED = range(3)
_FIELDS = 5


def _strip(value: Any, path: list[Any], blobs: list[tuple[list[Any], bytes]]) -> Any:
    """Replace each bytes value in `value` by None, and add it to `blobs` with its path."""
    if isinstance(value, bytes):
        blobs.append((path, value))
        return None
    if isinstance(value, dict):
        return {key: _strip(item, [*path, key], blobs) for key, item in value.items()}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_strip(item, [*path, key], blobs) for key, item in enumerate(value)]
    return value


def _encode(record: dict[str, Any]) -> bytes:
    """Encode a record as a line of JSON, followed by its bytes values."""
    blobs: list[tuple[list[Any], bytes]] = []
    text = json.dumps([_strip(record, [], blobs), [(path, len(blob)) for path, blob in blobs]], ensure_ascii=False)
    return b"".join([text.encode(errors="surrogatepass"), b"\n", *(blob for _, blob in blobs)])


def _decode(data: bytes) -> dict[str, Any]:
    start = data.index(b"\n") + 1
    record, paths = json.loads(data[:start])
    for (*parents, key), size in paths:
        owner = record
        for parent in parents:
            owner = owner[parent]
        owner[key] = data[start : start + size]
        start += size
    return dict(record)


class IndexedRecords:
    """Reads any record by its number, bad ones included, using an index that one pass builds in the cache.

    Uncompressed JSON and text are read where they lie. Other formats cannot reach one record without decoding many,
    so their records are copied, uncompressed, beside the index. A read then costs one record in any format.
    The index takes 40 bytes a record. When a file's size or version changes, it is made again.
    """

    def __init__(self, files: RecordFiles, cache_dir: str | None = None) -> None:
        self.files = files
        key = fingerprint(INDEX_VERSION, files.cache_key(), *["logs"] * files.options.reads_logs)
        self._folder = cached_folder(
            cache_dir or default_cache_dir(), "records", key, self._build, needs=lambda _: ("index", "records")
        )
        self._count = os.path.getsize(self._folder / "index") // (8 * _FIELDS)
        self._table: np.ndarray | None = None

    def _build(self, folder: Path) -> None:
        with open(folder / "index", "wb") as index, open(folder / "records", "wb") as copy:
            copied = 0
            for block in self.files.blocks:
                plain = self.files.formats[block.file].compression is None
                for (file, place, data), _ in self.files.read_block(block):
                    if plain and isinstance(data, bytes):
                        entry = (file, place, _IN_FILE, place, len(data))
                    else:
                        kind, data = (_COPIED, data) if isinstance(data, bytes) else (_ENCODED, _encode(data))
                        entry = (file, place, kind, copied, len(data))
                        copied += copy.write(data)
                    index.write(array("q", entry))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def __len__(self) -> int:
        return self._count

    def _entries(self) -> np.ndarray:
        if self._table is None:
            size = 8 * _FIELDS * self._count
            self._table = map_files([(str(self._folder / "index"), size)])[0][:size].view(np.int64).reshape(-1, _FIELDS)
        return self._table

    def _entry(self, index: int) -> list[int]:
        index = range(self._count)[index]
        return list(self._entries()[index].tolist())

    def first_records(self) -> list[int]:
        """The number of each file's first record, followed by the total number of records."""
        return [bisect_left(self._entries()[:, 0], file) for file in range(len(self.files.files) + 1)]

    def select(self, rule: FileSplit) -> Selection:
        """The records of one split."""
        if not rule.goes_by_file:
            return rule.of_ranges((), len(self))
        return rule.select([file.path for file in self.files.files], np.diff(self.first_records()).tolist())

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self._entries()[indices, -1]

    def read(self, indices: Any) -> list[RawRecord]:
        """The raw records, for `files.parse`. Those in remote files are fetched together."""
        entries = [self._entry(index) for index in indices]
        files = self.files.files
        ranges = [(files[file], start, start + size) for file, _, kind, start, size in entries if kind == _IN_FILE]
        fetched = iter(self.files.storage.read_ranges(ranges) if ranges else ())
        records = []
        with explained(str(path := self._folder / "records")), open(path, "rb", buffering=0) as copy:
            for file, place, kind, start, size in entries:
                data = next(fetched) if kind == _IN_FILE else os.pread(copy.fileno(), size, start)
                if len(data) != size:
                    changed = files[file].path if kind == _IN_FILE else copy.name
                    raise DataError(f"{changed} is shorter than when it was indexed. Delete {self._folder}.")
                records.append(RawRecord(file, place, _decode(data) if kind == _ENCODED else data))
        return records

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The parsed record. A bad one raises a `RecordError` that gives the cause but not the location."""
        return self.files.parse(self.read([index])[0])

    def origin(self, index: int) -> Origin:
        return self.files.origin(self._entry(index))

    def where(self, index: int) -> str:
        return self.files.where(self._entry(index))

    def fingerprint(self) -> str:
        return fingerprint(self.files.fingerprint(), self._count)

    def cache_key(self) -> str:
        return self.files.cache_key()
