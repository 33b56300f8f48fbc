"""Records that a program passes as an object: a list, a `datasets.Dataset`, or anything that can be iterated."""

import base64
import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.disk import disk_errors
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.online.transformed import is_from_datasets, without_nulls

# An iterable that gives more is taken to be endless.
MAX_ITERATED_RECORDS, MAX_ITERATED_BYTES = 10_000_000, 16 << 30
_ROWS_A_READ = 256
_FILE_NAME = "records.jsonl"


def holds_records(dataset: Any) -> bool:
    """Whether it is a list, a tuple or a `datasets.Dataset`, whose items are taken as raw records."""
    return type(dataset) in (list, tuple) or (is_from_datasets(dataset) and type(dataset).__name__ == "Dataset")


class MemoryRecords:
    """Records in a list or a `datasets.Dataset`. A list may also hold texts, lists of messages or lists of ids.

    The fingerprint takes a pass over the records. That of `datasets` is not used: it follows a dataset's history, is
    random if a step could not be hashed, and does not change when a function's globals do.
    """

    def __init__(self, dataset: Any) -> None:
        if not len(dataset):
            raise DataError("The dataset is empty.")
        self._is_table = is_from_datasets(dataset)
        self._is_stored = self._is_table and dataset.format["type"] != "custom"
        if self._is_stored:
            dataset = dataset.with_format(None, dataset.format["columns"])
        # A copy of a list, so that a later append or shuffle does not reach a running loader.
        self._rows: Any = dataset if self._is_table else list(dataset)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return _as_record(self._rows[index], self._is_table)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _lines(self) -> Iterator[bytes]:
        rows = self._rows
        if self._is_stored:  # as Arrow holds them, so that no image is decoded
            tables = rows.with_format("arrow", rows.format["columns"]).iter(_ROWS_A_READ)
            rows = (row for table in tables for row in table.to_pylist())
        return _json_lines(rows, self._is_table)

    @cached_property
    def _digest(self) -> str:
        hasher = hashlib.blake2b(digest_size=12)
        for line in self._lines():
            hasher.update(line)
        return hasher.hexdigest()

    def cache_key(self) -> str:
        return self._digest

    def fingerprint(self) -> str:
        return self._digest

    def saved(self, cache_dir: str) -> str:
        """Save the records as JSONL in the cache, for a builder that needs files.

        Bytes and images become data: URLs.
        """

        def write(folder: Path) -> None:
            with open(folder / _FILE_NAME, "wb") as file:
                file.writelines(self._lines())

        return str(cached_folder(cache_dir, "objects", self._digest, write) / _FILE_NAME)


def save_iterable(dataset: Iterable[Any], cache_dir: str, keeps_order: bool) -> str:
    """Read an iterable to its end, and return the JSONL file in the cache that has its records.

    Only its records can say whether it is what an earlier start has saved. Unless it `keeps_order`, the same records in
    any order find that file, so a run resumes exactly, and keeps its splits, even if the iterable shuffles itself.
    """
    cache, count, digest = Path(cache_dir).expanduser(), 0, 0
    with disk_errors(cache, "cache_dir"):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache) as spool:
            for count, line in enumerate(_json_lines(dataset, is_from_datasets(dataset)), 1):
                spool.write(line)
                if count > MAX_ITERATED_RECORDS or spool.tell() > MAX_ITERATED_BYTES:
                    raise ConfigError(
                        f"The iterable dataset has not ended after {count - 1:,} records. The limits are "
                        f"{MAX_ITERATED_RECORDS:,} records and {MAX_ITERATED_BYTES >> 30} GiB. Pass a part of it, as "
                        "dataset.take(n) gives, or name its files in data.path with data=stream."
                    )
                digest += int.from_bytes(hashlib.blake2b(b"%d" % (count * keeps_order) + line, digest_size=16).digest())
            if not count:
                raise DataError("The dataset is empty. A generator can be read only once: make one for each loader.")

            def write(folder: Path) -> None:
                spool.seek(0)
                with open(folder / _FILE_NAME, "wb") as file:
                    shutil.copyfileobj(spool, file)

            return str(cached_folder(cache, "objects", fingerprint("iterable", str(digest)), write) / _FILE_NAME)


def _as_record(row: Any, is_from_table: bool) -> Any:
    if is_from_table:
        return {key: without_nulls(value) for key, value in row.items()}
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, Mapping) or not hasattr(row, "__len__"):
        return row
    return {"messages" if len(row) and isinstance(row[0], Mapping) else "input_ids": row}


def _json_lines(rows: Iterable[Any], is_from_table: bool) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        try:
            yield json.dumps(_as_record(row, is_from_table), default=_as_json).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"Record {number} of the dataset cannot be recognised by its content ({error}). "
                "Keep to text, numbers, bytes, arrays and images, in lists and dicts."
            ) from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__.startswith("PIL."):
        value.save(file := io.BytesIO(), "PNG" if value.mode in ("1", "L", "P", "RGB", "RGBA") else "TIFF")
        value = file.getvalue()
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__module__.partition(".")[0] in ("datetime", "decimal", "pathlib", "uuid", "pandas"):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
