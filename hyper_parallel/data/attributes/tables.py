"""Reads columns, by their paths, from one file of attributes or of records.

Parquet is read where it lies. From any other file the columns are copied to Parquet once, so that a sweep over a
threshold parses no JSON again.
"""

import copy
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hyper_parallel.data.attributes.sql import Column, nest
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import ConfigError, DataError, UserError, suggest
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.online.columns import SAMPLED_RECORDS, list_names
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.transformed import TransformedDataset, source_key
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo
from hyper_parallel.data.workers import ordered_map

# Raise it when the same files would give other columns or other copies.
ATTRIBUTES_VERSION = 1
BATCH_ROWS = 1 << 20
# A column of a copied file that is true for the records that could not be parsed.
IS_BAD: Column = ("__bad_record__",)
# Dolma and datatrove put their tags in these, so a name is looked for within them too.
_CONTAINERS = ("attributes", "metadata")
_PARSED_RECORDS, _CONVERTED_RECORDS = 256, 1 << 15
# A column that none of these first records of these files has is taken to be misspelt.
_SEARCHED_FILES, _SEARCHED_RECORDS = 16, 4096
_BYTES_WORTH_WORKERS = 4 << 20
_NOTES = b"hyper_parallel"
_ABSENT = object()

# Arrow arrays of one length, and that length.
Arrays = tuple[dict[Column, Any], int]


def _key(names: Iterable[Any], name: str) -> Any:
    """The one of these names that is `name`, or else equals it but for case, or None."""
    return name if name in names else next((each for each in names if str(each).casefold() == name.casefold()), None)


def _paths(column: Column) -> list[Column]:
    return [column, *((container, *column) for container in _CONTAINERS)]


def _value(record: Any, paths: Sequence[Column]) -> Any:
    """The value at the first of these paths that a record has."""
    for path in paths:
        value = record
        for name in path:
            if not isinstance(value, (dict, Mapping)) or (key := _key(value, name)) is None:
                break
            value = value[key]
        else:
            return None if isinstance(value, dict) and not value else value
    return _ABSENT


def _names_in(records: Iterable[Any]) -> list[str]:
    """The records' columns, and those one level within them."""
    names: dict[str, None] = {}
    for record in records:
        for name, value in record.items() if isinstance(record, Mapping) else ():
            names |= dict.fromkeys([f"{name}.{key}" for key in value] if isinstance(value, Mapping) else [str(name)])
    return [name for name in names if name != ONLINE_SOURCE_PATH_KEY]


def columns_of(records: Iterable[Any], columns: Sequence[Column], place: str) -> dict[Column, pa.Array]:
    """`IS_BAD`, and those of the columns that any record has. A bad record is given as its error."""
    paths = list(map(_paths, columns))
    rows = [[isinstance(record, Exception), *(_value(record, own) for own in paths)] for record in records]
    arrays = {}
    for column, values in zip((IS_BAD, *columns), zip(*rows, strict=True), strict=False):
        if any(value is not _ABSENT for value in values):
            with _one_type(place, column):
                arrays[column] = _array([None if value is _ABSENT else value for value in values])
    return arrays


def _array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:  # 64-bit hashes
        return pa.array(values, pa.uint64())


@contextmanager
def _one_type(place: str, column: Column | None = None) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        subject = f"The column {list_names(['.'.join(column)])}" if column else "A column"
        raise DataError(
            f"{subject} of {place} has values of more than one type, such as text and numbers: {str(error)[:200]!r}. "
            "Give it one type, with null for a missing value."
        ) from None


def no_such_column(subject: str, column: Column, names: Iterable[str], advice: str = "") -> ConfigError:
    name, names = ".".join(column), list(dict.fromkeys(names))
    known = [name for name in names if name.isprintable() and len(name) <= 200]
    shown = ", ".join(known[:100]) + (f" and {len(names) - 100} more" if len(names) > 100 else "")
    bare = [name.partition(".")[2] for name in known if name.partition(".")[0] in _CONTAINERS]
    return ConfigError(
        f"{subject} names the column {list_names([name])}, which the data does not have. "
        f"Its columns are {shown or 'none'}.{suggest(name, known + bare)}{advice}"
    )


def _with_columns(files: RecordFiles, columns: Sequence[Column]) -> RecordFiles:
    """The same records, with these columns too."""
    wider = copy.copy(files)
    if files.options.columns is not None:
        names = (*files.options.columns, *(column[0] for column in columns), *_CONTAINERS)
        wider.options = replace(files.options, columns=tuple(dict.fromkeys(names)))
    return wider


def write_columns(batches: Iterable[Arrays], always: Sequence[Column], notes: Any, out: Any, place: str) -> None:
    """Write batches as one Parquet file. They may differ in their columns and types, so they wait in a temporary file.

    always: the columns that it has even if no batch does.
    notes: JSON values, which `AttributeTable` gives back.
    """
    with tempfile.TemporaryFile() as spill, _one_type(place):
        schemas = [pa.table(nest(dict.fromkeys(always, pa.nulls(0)))).schema]
        for arrays, rows in batches:
            table = pa.table(nest(dict.fromkeys(always, pa.nulls(rows)) | arrays))
            schemas.append(table.schema)
            with pa.ipc.new_stream(spill, table.schema) as stream:
                stream.write_table(table)
        schema = pa.unify_schemas(schemas, promote_options="permissive").with_metadata({_NOTES: json.dumps(notes)})
        spill.seek(0)
        with pq.ParquetWriter(out, schema, compression="zstd") as writer:
            for _ in schemas[1:]:
                tables = [schema.empty_table(), pa.ipc.open_stream(spill).read_all()]
                writer.write_table(pa.concat_tables(tables, promote_options="permissive"))


class _Footer(NamedTuple):
    schema: pa.Schema
    first_rows: np.ndarray


class AttributeTable:
    """A file whose columns are read by row. Making one reads nothing.

    stamp: JSON values that change with the file, or None if there are none.
    opener: gives its content as Parquet.
    copied_bytes: what the first use of `opener` may have to parse, to copy its columns to the cache.
    """

    def __init__(self, name: str, stamp: Any, opener: Callable[[], BinaryIO], copied_bytes: int = 0) -> None:
        self.name, self.stamp, self.opener, self.copied_bytes = name, stamp, opener, copied_bytes

    @classmethod
    def of_parquet(cls, file: FileInfo, storage: Storage) -> "AttributeTable":
        return cls(file.path, [file.path, file.size, storage.version(file)], partial(storage.open, file))

    @contextmanager
    def _open(self, **options: Any) -> Iterator[pq.ParquetFile]:
        with self.opener() as source:
            try:
                yield pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20, **options)
            except UserError:
                raise
            except (pa.ArrowException, OSError) as error:
                raise DataError(
                    f"{self.name} is not a whole Parquet file: {str(error)[:200]!r}. Copy it again."
                ) from None

    @cached_property
    def _footer(self) -> _Footer:
        with self._open() as table:
            sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
            return _Footer(table.schema_arrow, np.cumsum([0, *sizes]))

    @property
    def rows(self) -> int:
        return self.first_row(-1)

    def first_row(self, group: int) -> int:
        return int(self._footer.first_rows[group])

    @property
    def notes(self) -> dict[str, Any]:
        """What `write_columns` stored, if it wrote this file."""
        return dict(json.loads((self._footer.schema.metadata or {}).get(_NOTES, "{}")))

    @property
    def names(self) -> list[str]:
        """Its columns, for a message. A copy has those of its original."""
        fields = (each for field in self._footer.schema for each in field.flatten())
        return self.notes.get("names") or [field.name for field in fields if field.name != IS_BAD[0]]

    def _locate(self, column: Column) -> tuple[Column, Column] | None:
        """The column's path in the schema, and the keys that then lead through maps."""
        for path in _paths(column):
            kind, found = pa.struct(self._footer.schema), list[str]()
            for name in path:
                if not pa.types.is_struct(kind) or (key := _key([field.name for field in kind], name)) is None:
                    break
                kind, found = kind[key].type, [*found, key]
            is_key = pa.types.is_map(kind) and len(found) == len(path) - 1 and path == column
            if len(found) == len(path) or is_key:
                return tuple(found), path[len(found) :]
        return None

    def has(self, column: Column) -> bool:
        return self._locate(column) is not None

    def read(self, column: Column, start: int, stop: int) -> Iterator[pa.Array]:
        """Rows `start` to `stop` of a column, in parts. They are null if the file lacks it, and so is a NaN."""
        if (located := self._locate(column)) is None or start == stop:
            yield from (pa.nulls(min(stop - first, BATCH_ROWS)) for first in range(start, stop, BATCH_ROWS))
            return
        (path, keys), firsts = located, self._footer.first_rows
        groups = range(int(firsts.searchsorted(start, "right")) - 1, int(firsts.searchsorted(stop)))
        row, kind = int(firsts[groups.start]), self._footer.schema.field(path[0]).type
        with self._open(read_dictionary=path if kind in (pa.string(), pa.large_string()) else None) as table:
            for batch in table.iter_batches(_batch_rows(table, path), groups, [".".join(path)], use_threads=False):
                array = batch.column(path[0]).slice(max(start - row, 0), max(stop - max(row, start), 0))
                array = pc.struct_field(array, list(path[1:])) if path[1:] else array
                array = pc.map_lookup(array, keys[0], "first") if keys else array
                if len(array):
                    yield _without_nan(array)
                if (row := row + batch.num_rows) >= stop:
                    return


class Rows(NamedTuple):
    """`size` rows of a table, from `start` on."""

    table: AttributeTable
    start: int
    size: int


def _batch_rows(table: pq.ParquetFile, path: Column) -> int:
    """Fewer rows at a time for a column of long values, such as the text itself."""
    group = table.metadata.row_group(0)
    chunks = (group.column(at) for at in range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.startswith(".".join(path)))
    return min(BATCH_ROWS, max((64 << 20) * group.num_rows // (size + 1), 1024))


def _without_nan(array: pa.Array) -> pa.Array:
    """DuckDB ranks NaN above every number, so a missing score would pass any threshold."""
    if not pa.types.is_floating(array.type):
        return array
    array = array.cast(pa.float32()) if array.type == pa.float16() else array
    is_nan = pc.is_nan(array)
    return pc.if_else(is_nan, None, array) if is_nan.true_count else array


class RecordTables:
    """The own columns of raw records: a table for each file of a `RecordFiles`, or one for a map-style dataset.

    records: those that were given, with these columns among the ones that are read.
    is_strict: a bad record is refused. Otherwise its columns are null.
    """

    def __init__(self, records: Any, columns: Sequence[Column], storage: Storage, is_strict: bool = False) -> None:
        self.records = _with_columns(records, columns) if isinstance(records, RecordFiles) else records
        self._columns, self._storage, self._is_strict = list(columns), storage, is_strict

    def table(self, number: int) -> AttributeTable:
        records, size = self.records, 0
        stamp: Any
        if isinstance(records, RecordFiles):
            table = AttributeTable.of_parquet(records.files[number], records.storage)
            if self._is_parquet(number):
                return table
            name, stamp = table.name, [table.stamp, records.options.identity(), self._is_strict]
            size = records.files[number].size
        else:
            name, key = "the dataset", source_key(records)
            stamp = key and [type(records).__qualname__, key]
        content: list[bytes] = []

        def opener() -> BinaryIO:
            if stamp is not None:
                key = fingerprint(ATTRIBUTES_VERSION, stamp, self._columns)
                return open(cached_folder(self._storage.cache_dir, "attributes", key, build) / "columns.parquet", "rb")
            if not content:
                self._copy(number, name, out := io.BytesIO())
                content.append(out.getvalue())
            return io.BytesIO(content[0])

        def build(folder: Path) -> None:
            self._copy(number, name, folder / "columns.parquet")

        return AttributeTable(name, stamp, opener, size)

    def _parse(self, number: int) -> Iterator[Any]:
        records = self.records
        if not isinstance(records, RecordFiles):
            reader = TransformedDataset(records, None)
            for first in range(0, len(reader), _PARSED_RECORDS):
                yield from reader.read_records(range(first, min(first + _PARSED_RECORDS, len(reader))))
            return
        blocks = records.blocks[slice(*records.blocks.firsts[number : number + 2])]
        raws = (raw for block in blocks for raw, _ in records.read_block(block))
        while some := list(islice(raws, _PARSED_RECORDS)):
            for raw, record in zip(some, records.parse_each(some), strict=True):
                if self._is_strict and isinstance(record, Exception):
                    raise DataError(f"{records.where(raw)}: {record} Each document needs its row of attributes.")
                yield record

    def _is_parquet(self, number: int) -> bool:
        return isinstance(self.records, RecordFiles) and self.records.formats[number].name == "parquet"

    def _names(self, number: int) -> list[str]:
        """The columns of a file, or of its first records."""
        if self._is_parquet(number):
            return self.table(number).names
        unread = self.records.unread_columns if isinstance(self.records, RecordFiles) else []
        return _names_in(islice(self._parse(number), SAMPLED_RECORDS)) + unread

    def check_columns(self, subject: str, known: Sequence[str] = ()) -> None:
        """Refuse a column that the first records of some files lack. `known` are other columns, for the message."""
        absent = self._columns
        for number in spread(len(self.records.files) if isinstance(self.records, RecordFiles) else 1, _SEARCHED_FILES):
            if self._is_parquet(number):
                absent = [column for column in absent if not self.table(number).has(column)]
                continue
            records = islice(self._parse(number), _SEARCHED_RECORDS)
            while absent and (record := next(records, _ABSENT)) is not _ABSENT:
                absent = [column for column in absent if _value(record, _paths(column)) is _ABSENT]
        for column in absent:
            raise no_such_column(subject, column, [*self._names(0), *known])

    def batches(self, number: int, bad: bool = False) -> Iterator[Arrays]:
        """A file's columns, with no copy in the cache. `bad` adds `IS_BAD`."""
        table = self.table(number)
        if self._is_parquet(number):
            yield from side_by_side({each: table.read(each, 0, table.rows) for each in self._columns}, table.rows)
            return
        records = self._parse(number)
        while arrays := columns_of(islice(records, _CONVERTED_RECORDS), self._columns, table.name):
            yield arrays, len(arrays[IS_BAD] if bad else arrays.pop(IS_BAD))

    def _copy(self, number: int, name: str, out: Any) -> None:
        write_columns(self.batches(number, bad=True), [IS_BAD], {"names": self._names(number)}, out, name)


def attribute_file(file: FileInfo, columns: Sequence[Column], storage: Storage) -> AttributeTable:
    """A file of attributes in any format of records. It is not opened until its table is read."""

    @cache
    def table() -> AttributeTable:
        return RecordTables(RecordFiles(file.path, storage=storage), columns, storage, is_strict=True).table(0)

    own = AttributeTable.of_parquet(file, storage)
    if file.path.lower().endswith(".parquet"):
        return own
    return AttributeTable(own.name, own.stamp, lambda: table().opener(), file.size)


def copy_to_cache(tables: Iterable[AttributeTable]) -> None:
    """Make the copies that these tables need, on all cores."""
    waiting = [table for table in tables if table.copied_bytes]
    workers = core_count() if sum(table.copied_bytes for table in waiting) > _BYTES_WORTH_WORKERS else 1
    done = ordered_map(lambda at: waiting[at].opener().close(), range(len(waiting)), workers, "Run again.")
    with ProgressDisplay(len(waiting)) as progress, closing(done):
        for at, _ in done:
            progress.show(f"Reading attributes: file {at + 1:,} of {len(waiting):,}", at + 1)


def side_by_side(columns: Mapping[Column, Iterator[pa.Array]], rows: int) -> Iterator[Arrays]:
    """Columns that each come in parts of any size, as batches of equal size, each with its number of rows."""
    heads = dict.fromkeys(columns, pa.nulls(0))
    while rows:
        heads = {column: head if len(head) else next(columns[column]) for column, head in heads.items()}
        size = min(rows, BATCH_ROWS, *map(len, heads.values()))
        yield {column: head.slice(0, size) for column, head in heads.items()}, size
        heads, rows = {column: head.slice(size) for column, head in heads.items()}, rows - size
