"""Parquet and Arrow files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hyper_parallel.data.errors import DataError, UserError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.online.blocks import FAULT_KEY, Cuts, EvenCuts, FileBlock, ReadOptions, whole_file
from hyper_parallel.data.online.columns import select_columns
from hyper_parallel.data.online.listing import FileFormat
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.memory_map import map_files
from hyper_parallel.data.storage.paths import FileInfo

# About how much of a table is turned into Python objects at a time.
_SLICE_BYTES = 256 << 10
_SLICE_ROWS = 256
# An Arrow place is a batch number above a row in that batch, since a footer does not give the batches' lengths.
_ROW_BITS = 32


def _plain_value(value: Any, kind: pa.DataType) -> Any:
    """A value as JSON would hold it, with bytes allowed. Dates, times and decimals become text."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        # A struct has the keys of every row, so a null stands for a key that this row did not have.
        return {x.name: _plain_value(value[x.name], x.type) for x in kind if value[x.name] is not None}
    if pa.types.is_map(kind):
        return {str(key): _plain_value(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return value if _is_plain(kind.value_type) else [_plain_value(item, kind.value_type) for item in value]
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    return value if isinstance(value, str | bytes | int | float | list) else str(value)


def _is_plain(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _is_plain(kind.value_type)
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.bool_())
    return bool(types.is_integer(kind) or types.is_floating(kind) or kind in texts)


def _dense(kind: pa.DataType) -> pa.DataType:
    """The type without dictionaries and views, whose slices report the size of all the values that they share."""
    types = pa.types
    if types.is_dictionary(kind):
        return _dense(kind.value_type)
    if types.is_struct(kind):
        return pa.struct([field.with_type(_dense(field.type)) for field in kind])
    if (types.is_list(kind) or types.is_large_list(kind)) and _dense(kind.value_type) != kind.value_type:
        return pa.large_list(_dense(kind.value_type))
    if types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if types.is_binary_view(kind) else kind


class TableReader:
    """The base of the Parquet and Arrow readers. It selects columns, and converts rows to dicts in small slices."""

    def __init__(self, file: FileInfo, form: FileFormat, storage: Storage, options: ReadOptions) -> None:
        self.file, self.form, self.storage, self.options = file, form, storage, options
        self._names: list[str] = []

    def check(self) -> None:
        raise NotImplementedError

    def column_names(self) -> list[str]:
        """All of the table's column names, including those that are not read."""
        self.check()
        return self._names

    def number(self, place: int) -> int:
        return place + 1

    def where(self, place: int) -> str:
        return f"row {self.number(place)}"

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            if self.form.name == "arrow" and not self.storage.is_ranged(self.file):
                # A record batch may be a whole table, and mapping it spares holding it.
                memory, _ = map_files([(self.storage.local_path(self.file), self.file.size)])
                source = pa.BufferReader(pa.py_buffer(memory[: self.file.size]))
            else:
                source = self.storage.open(self.file)
            with source:
                yield source
        except UserError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(
                f"{self.file.path} is not a whole {self.form.name.capitalize()} file: {str(error)[:200]!r}. "
                "Copy it again, or leave it out."
            ) from None

    def _rows(self, batch: pa.RecordBatch, columns: dict[str, str]) -> Iterator[dict[str, Any]]:
        size, count = batch.nbytes, batch.num_rows
        if count > 1 and size > min(2 * _SLICE_BYTES, self.options.max_record_bytes):
            step = max(min(count * _SLICE_BYTES // size, count // 2), 1)
            for first in range(0, count, step):
                yield from self._rows(batch.slice(first, step), columns)
        elif size > self.options.max_record_bytes:
            yield self.options.oversized()
        else:
            try:
                values = [self._values(batch.column(name)) for name in columns]
            except (ValueError, OverflowError, RecursionError) as error:
                if count == 1:
                    yield {FAULT_KEY: f"it holds a value that cannot be read: {str(error)[:120]!r}"}
                else:
                    for row in range(count):
                        yield from self._rows(batch.slice(row, 1), columns)
            else:
                names = list(columns.values())
                yield from (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))

    @staticmethod
    def _values(column: pa.Array) -> list[Any]:
        kind = column.type
        if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
            column = column.cast(pa.string())
        values = column.to_pylist()
        return values if _is_plain(column.type) else [_plain_value(value, kind) for value in values]

    def _records(self, batch: pa.RecordBatch, columns: dict[str, str], first: int) -> Iterator[dict[str, Any]]:
        """The batch's rows from `first` on."""
        for start in range(first, batch.num_rows, _SLICE_ROWS):
            arrays = [batch.column(name).slice(start, _SLICE_ROWS) for name in columns]
            arrays = [x if (dense := _dense(x.type)) == x.type else pa.concat_arrays([x]).cast(dense) for x in arrays]
            yield from self._rows(pa.record_batch(arrays, names=list(columns)), columns)


class ParquetReader(TableReader):
    """A block is a run of row groups, and a place is a row's number."""

    @cached_property
    def _footer(self) -> tuple[pq.FileMetaData, dict[str, str], list[int]]:
        """The metadata, the columns to read, and each row group's first row."""
        with self._open() as source:
            table = pq.ParquetFile(source)
            metadata, names = table.metadata, table.schema_arrow.names
        self._names, firsts = names, [0]
        for group in range(metadata.num_row_groups):
            firsts.append(firsts[-1] + metadata.row_group(group).num_rows)
        return metadata, select_columns(names, self.options.columns, self.file.path) if firsts[-1] else {}, firsts

    def check(self) -> None:
        _ = self._footer

    def count_rows(self) -> int:
        return self._footer[2][-1]

    def cuts(self) -> Cuts:
        metadata, _, firsts = self._footer
        cuts, start, size = [], 0, 0
        for stop in range(1, len(firsts)):
            size += metadata.row_group(stop - 1).total_byte_size
            if firsts[stop] > firsts[start] and (size >= self.options.block_bytes or firsts[stop] == firsts[-1]):
                cuts.append((start, stop, self.file.size * (firsts[stop] - firsts[start]) // firsts[-1]))
                start, size = stop, 0
        return cuts

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        metadata, columns, firsts = self._footer
        with self._open() as source:
            # With a buffer size and no pre-buffering, pages are read as they are needed, and not a row group at once.
            table = pq.ParquetFile(source, metadata=metadata, buffer_size=_SLICE_BYTES, pre_buffer=False)
            for group in range(block.start, block.stop):
                place, stop = firsts[group], firsts[group + 1]
                if stop <= max(offset, place):
                    continue
                row_bytes = metadata.row_group(group).total_byte_size // (stop - place) + 1
                rows = min(max(_SLICE_BYTES // row_bytes, 1), _SLICE_ROWS)
                for batch in table.iter_batches(rows, [group], list(columns), use_threads=False):
                    passed = min(max(offset - place, 0), batch.num_rows)
                    place += passed
                    for record in self._records(batch, columns, passed):
                        yield place, record, place + 1
                        place += 1


class ArrowReader(TableReader):
    """A block is a run of record batches. A file in the stream format has no list of batches, so it is one block."""

    def __init__(self, file: FileInfo, form: FileFormat, storage: Storage, options: ReadOptions) -> None:
        super().__init__(file, form, storage, options)
        self._firsts = [0]
        self._is_finished = True

    @cached_property
    def _layout(self) -> tuple[int | None, dict[str, str]]:
        """The number of batches, or None for a stream, and the columns to read."""
        with self._open() as source:
            is_file = source.read(6) == b"ARROW1"
            source.seek(0)
            reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
            count, names = reader.num_record_batches if is_file else None, reader.schema.names
            source.seek(self.file.size - 8)
            # The format lets a stream end after any batch, but a writer that finished leaves this mark.
            if not is_file and source.read(8) != b"\xff" * 4 + bytes(4):
                self._is_finished = False
                warn_once(f"{self.file.path} has no end-of-stream mark, so it may have been cut short.")
        self._names = names
        return count, select_columns(names, self.options.columns, self.file.path)

    def check(self) -> None:
        _ = self._layout

    def is_finished(self) -> bool:
        self.check()
        return self._is_finished

    def cuts(self) -> Cuts:
        count, size = self._layout[0], self.file.size
        if count is None:
            return whole_file(size)
        return EvenCuts(count, max(self.options.block_bytes * count // size, 1), size)

    def _batches(self, start: int, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self._open() as source:
            if self._layout[0] is None:
                yield from (x for x in enumerate(pa.ipc.open_stream(source, options=options)) if x[0] >= start)
            else:
                reader = pa.ipc.open_file(source, options=options)
                yield from ((number, reader.get_batch(number)) for number in range(start, stop))

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        columns = self._layout[1]
        for number, batch in self._batches(max(offset >> _ROW_BITS, block.start), block.stop):
            try:
                # Arrow trusts the offsets in a file, and would read outside it by damaged ones.
                batch = batch.select(list(columns))
                batch.validate(full=True)
            except pa.ArrowException as error:
                raise DataError(f"{self.file.path} is damaged: {str(error)[:200]!r}. Copy it again.") from None
            place = max(number << _ROW_BITS, offset)
            for record in self._records(batch, columns, place - (number << _ROW_BITS)):
                yield place, record, place + 1
                place += 1

    def number(self, place: int) -> int:
        wanted, row = divmod(place, 1 << _ROW_BITS)
        firsts = list(self._firsts)
        if wanted >= len(firsts):
            for number, batch in self._batches(len(firsts) - 1, wanted):
                firsts.append(firsts[-1] + batch.num_rows)
                if number + 1 == wanted:
                    break
            self._firsts = firsts
        return firsts[wanted] + row + 1
