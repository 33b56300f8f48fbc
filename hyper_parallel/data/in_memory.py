"""Records that a program holds, in a list or a `datasets.Dataset`, known to caches and states by their content."""

import base64
import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.map_style import is_from_datasets, without_nulls

_ROWS_A_READ = 256


def holds_records(dataset: Any) -> bool:
    return type(dataset) in (list, tuple) or (is_from_datasets(dataset) and type(dataset).__name__ == "Dataset")


class MemoryRecords:
    """Beside records, a list may hold bare texts, lists of messages, or lists of token ids.

    The key costs a pass over the records. `datasets`' own fingerprint would not do: it follows a dataset's history, is
    random where a step could not be hashed, and stays the same when a function's globals change.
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
        return self._record(self._rows[index])

    def _record(self, row: Any) -> Any:
        if self._is_table:
            return {key: without_nulls(value) for key, value in row.items()}
        if isinstance(row, str):
            return {"text": row}
        if isinstance(row, Mapping) or not hasattr(row, "__len__"):
            return row
        return {"messages" if len(row) and isinstance(row[0], Mapping) else "input_ids": row}

    def _lines(self) -> Iterator[bytes]:
        rows = self._rows
        if self._is_stored:  # as Arrow holds them, so that no image is decoded
            tables = rows.with_format("arrow", rows.format["columns"]).iter(_ROWS_A_READ)
            rows = (row for table in tables for row in table.to_pylist())
        for number, row in enumerate(rows, 1):
            try:
                yield json.dumps(self._record(row), default=_as_json).encode() + b"\n"
            except (TypeError, ValueError) as error:
                raise ConfigError(
                    f"Record {number} of the dataset cannot be recognised by its content ({error}). "
                    "Keep to text, numbers, bytes, arrays and images, in lists and dicts."
                ) from None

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
        """A file of them in the cache, for a builder that reads only files. Bytes and images become data: URLs."""

        def write(folder: Path) -> None:
            with open(folder / "records.jsonl", "wb") as file:
                file.writelines(self._lines())

        return str(cached_folder(cache_dir, "objects", self._digest, write) / "records.jsonl")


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
