"""`where` and `repeats` in a stream, which has no index: records are evaluated as they are read."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from hyper_parallel.data.attributes.copies import record_lengths, round_copies, with_bad_records
from hyper_parallel.data.attributes.sql import FILE, LENGTH, Column, Query
from hyper_parallel.data.attributes.tables import RecordTables, columns_of
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.online.blocks import FileBlock, RawRecord
from hyper_parallel.data.online.stream import StreamDataset


class StreamCopies:
    """How often a stream's records come in a pass. Making it reads the first records, to check the columns."""

    def __init__(self, stream: StreamDataset, query: Query, seed: int) -> None:
        self._stream, self._query, self._seed = stream, query, seed
        self._columns = [column for column in query.columns if column not in (LENGTH, FILE)]
        tables = RecordTables(stream.files, self._columns, stream.files.storage)
        self._files = tables.records
        # Each lane is in one block at a time.
        self._of_block = lru_cache(2 * stream.interleave)(self._read_block)
        self._table = lru_cache(2 * stream.interleave)(tables.table)
        self._share_key = lru_cache(1024)(self._identify)
        tables.check_columns(query.name, [*LENGTH, *FILE])

    def _read_block(self, block: FileBlock) -> tuple[np.ndarray, dict[Column, pa.ChunkedArray]]:
        """The places of a table's records and their columns, which its raw records do not hold."""
        files = self._files
        if files.formats[block.file].name == "parquet":
            table = self._table(block.file)
            rows = table.first_row(block.start), table.first_row(block.stop)
            parts = {column: list(table.read(column, *rows)) for column in self._columns}
            return np.arange(*rows), {column: pa.chunked_array(own) for column, own in parts.items()}
        places = []

        def parse(raw: RawRecord) -> object:
            places.append(raw.place)
            return files.parse_each([raw])[0]

        records = (parse(raw) for raw, _ in files.read_block(block))
        arrays = columns_of(records, self._columns, files.files[block.file].path)
        return np.array(places), arrays

    def _identify(self, file: int) -> int:
        return derive_seed(self._files.storage.fingerprint([self._files.files[file]])) >> 2

    def copies(self, block: FileBlock, records: Sequence[RawRecord]) -> np.ndarray:
        """The copies of some records of one block. A bad record has one."""
        if not records:
            return np.empty(0, np.int64)
        files, path, places = self._files, self._files.files[block.file].path, np.array([raw[1] for raw in records])
        if not self._columns:
            arrays = {}
        elif files.formats[block.file].name in ("json", "text"):
            arrays = columns_of(files.parse_each(records), self._columns, path)
        else:
            known, columns = self._of_block(block)
            rows = known.searchsorted(places)
            arrays = {column: _take(array, rows) for column, array in columns.items()}
        arrays[FILE] = pa.repeat(path, len(records))
        if LENGTH in self._query.columns:
            arrays[LENGTH] = record_lengths(self._stream.load, records)
        values, _ = self._query.evaluate(arrays, len(records), path)
        subject = f"In {path}, {self._query.name}"
        copies = round_copies(values, lambda: places + self._share_key(block.file), self._seed, subject)
        return with_bad_records(copies, arrays).astype(np.int64)


def _take(array: pa.Array | pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    taken = array.slice(rows.min(), np.ptp(rows) + 1).take(rows - rows.min())
    return taken.combine_chunks() if isinstance(taken, pa.ChunkedArray) else taken
