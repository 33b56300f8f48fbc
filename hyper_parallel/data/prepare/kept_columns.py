"""`task.keep_columns`: stores columns of the records beside their tokens, as attributes.

Each input file gets one Parquet file, with a row for each record. That does not depend on how the tokens are cut into
shards, so columns can be added to a finished folder without tokenising it again.
"""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from hyper_parallel.data.attributes.sql import FILE, LENGTH, Column, distinct_columns
from hyper_parallel.data.attributes.tables import AttributeTable, RecordTables, write_columns
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.layout import kept_columns_path
from hyper_parallel.data.prepare.inputs import Input
from hyper_parallel.data.prepare.output import OutputFolder
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.workers import ordered_map


class KeptColumns:
    """Making it checks that the input has these columns. A dot in a name leads into a column, as in `metadata.url`."""

    def __init__(self, source: Input, names: Any, storage: Storage) -> None:
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Sequence) or not all(isinstance(name, str) and name for name in names):
            raise ConfigError("task.keep_columns must be a list of column names, such as [quality,metadata.language].")
        self._columns: list[Column] = distinct_columns(tuple(name.split(".")) for name in names)
        for (name,) in {LENGTH, FILE}.intersection(self._columns):
            raise ConfigError(f"task.keep_columns names {name}, which every document has already. Leave it out.")
        self._source, self._tables = source, RecordTables(source.records, self._columns, storage)
        self._tables.check_columns("task.keep_columns")

    def write(self, output: OutputFolder, key: str, workers: int, rank: int, ranks: int) -> None:
        """Write this rank's files, but for those that have these columns already. `key` is that of the dataset."""
        notes, storage = {"key": key, "columns": list(map(list, self._columns))}, output.storage

        def is_written(path: str) -> bool:
            try:
                return AttributeTable.of_parquet(storage.info(path), storage).notes == notes
            except DataError:
                return False

        def write(number: int) -> None:
            if not is_written(path := kept_columns_path(output.path, number)):
                with tempfile.NamedTemporaryFile(prefix=".", dir=output.local) as file:
                    batches, name = self._tables.batches(number), self._source.names[number] or "the dataset"
                    write_columns(batches, self._columns, notes, file.name, name)
                    storage.put(file.name, path)

        output.local.mkdir(parents=True, exist_ok=True)
        numbers = range(rank, len(self._source.names), ranks)
        written = ordered_map(write, numbers, workers, "Run again to go on from the finished files.")
        with ProgressDisplay(len(numbers)) as progress, closing(written):
            for done, _ in enumerate(written, 1):
                progress.show(f"Keeping columns: file {done:,} of {len(numbers):,}", done)
