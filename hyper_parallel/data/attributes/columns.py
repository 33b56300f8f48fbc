"""Finds the rows of attributes that belong to each shard of a dataset, and reads them by document."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hyper_parallel.data.attributes.dolma import ID, ScatteredRows, find_origins, read_origins
from hyper_parallel.data.attributes.sql import FILE, LENGTH, Column, distinct_columns
from hyper_parallel.data.attributes.tables import (
    IS_BAD,
    Arrays,
    AttributeTable,
    RecordTables,
    Rows,
    attribute_file,
    copy_to_cache,
    no_such_column,
    side_by_side,
)
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.layout import AttributeFiles, RecordLayout, RecordRun, RecordShard
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.listing import file_format
from hyper_parallel.data.storage.paths import FileInfo

# What a file's name may have beside the part that it shares with its attributes.
_ENDINGS = re.compile(
    r"(_\w+?_document|\.(attributes|parquet|jsonl?|ndjson|arrow|feather|[ct]sv|txt|tar|bin|m?ds|npy"
    r"|gz|gzip|zstd?|bz2|br|snappy))+$",
    re.IGNORECASE,
)
_NOT_ATTRIBUTES = re.compile(r"_.*|manifest\.json|reading\.json|dataset_infos?\.json|state\.json")
# datatrove shuffles the documents that it tokenises or merges, and does not note where they came from.
_SHUFFLED = re.compile(r"(?<!unshuffled)\.ds$", re.IGNORECASE)
_ADVICE = " Give files of attributes in `attributes`, or store columns with task=prepare task.keep_columns=[...]."


class ShardRows(NamedTuple):
    """The rows that hold a shard's values of one column: one for each record, or one for each document."""

    parts: Sequence[Rows]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def read(self, column: Column, start: int, stop: int) -> Iterator[pa.Array]:
        for table, first, size in self.parts:
            if start < size and stop > 0:
                yield from table.read(column, first + max(start, 0), first + min(stop, size))
            start, stop = start - size, stop - size


RowsOfShard = Callable[[int], ShardRows | ScatteredRows]


class DocumentColumns:
    """Some columns of a dataset's documents. Each comes from the `attributes` that have it, or else from the records.

    Making it lists the files, and reads none. `subject` is what messages say names the columns.
    """

    def __init__(
        self, layout: RecordLayout, files: AttributeFiles, columns: Sequence[Column], option: str, subject: str
    ) -> None:
        self._layout, self._storage, self._option, self._subject = layout, files.storage, option, subject
        self._wants_file = FILE in columns
        self._columns = [column for column in columns if column not in (LENGTH, FILE)]
        self._entries = [self._list(path) for path in files.paths]
        # The first run of each file of records.
        self._sources: dict[tuple[str | None, str | None], RecordRun] = {}
        for run in (run for shard in layout.shards for run in shard.runs):
            self._sources.setdefault((run.file, run.kept), run)

    def _list(self, path: str) -> list[AttributeTable]:
        may_be_dolma = any((shard.name or "").endswith(".npy") for shard in self._layout.shards)
        tables = [
            attribute_file(file, distinct_columns(self._columns + [ID] * may_be_dolma), self._storage)
            for file in self._storage.find(path)
            if (form := file_format(file.path)) is not None
            and form.name not in ("text", "tar")
            and not _NOT_ATTRIBUTES.fullmatch(file.path.rpartition("/")[2])
        ]
        if not tables:
            raise DataError(f"{self._option}.attributes={path} matches no Parquet or JSON Lines file.")
        return tables

    @cached_property
    def _kept(self) -> dict[str | None, AttributeTable]:
        """The files that `task.keep_columns` wrote, by path."""
        folders = {run.kept.rpartition("/")[0] for run in self._sources.values() if run.kept}
        files = (file for folder in sorted(folders) for file in self._storage.find(f"{folder}/"))
        wanted = {run.kept for run in self._sources.values()}
        return {file.path: AttributeTable.of_parquet(file, self._storage) for file in files if file.path in wanted}

    @property
    def stamp(self) -> Any:
        """JSON values that change with any file that may be read. Raw files are in their shards' stamps."""
        kept = self._kept.values() if self._columns and self._layout.records is None else ()
        return [[table.stamp for table in tables] for tables in (*self._entries, kept)]

    def _own_tables(self, columns: Sequence[Column]) -> list[AttributeTable]:
        """The table of each file of records, or none if the dataset knows no columns of its own."""
        records = self._layout.records
        if records is not None:
            tables = RecordTables(records, columns, self._storage)
            paths = [file.path for file in records.files] if isinstance(records, RecordFiles) else [None]
            numbers = {path: number for number, path in enumerate(paths)}
            return [tables.table(numbers[file]) for file, _ in self._sources]
        for run in self._sources.values() if self._kept else ():
            if run.kept not in self._kept:
                raise DataError(
                    f"{run.file} has no kept columns, and other files of {self._option} have. Run its task=prepare "
                    "again with task.keep_columns, which tokenises nothing again, or copy the whole folder."
                )
        return [self._kept[run.kept] for run in self._sources.values()] if self._kept else []

    @cached_property
    def _rows(self) -> dict[Column, RowsOfShard]:
        """For each column, what gives its rows for the shard of a number."""
        rows = {}
        copy_to_cache(table for tables in self._entries for table in tables if self._columns)
        for column in self._columns:
            having = [tables for tables in self._entries if any(table.has(column) for table in tables)]
            if having:
                rows[column] = self._match(having, column)
        if rest := [column for column in self._columns if column not in rows]:
            copy_to_cache(own := self._own_tables(rest))
            for column in rest:
                if not any(table.has(column) for table in own):
                    firsts = [tables[0] for tables in (*self._entries, own) if tables]
                    names = [*(name for table in firsts for name in table.names), *LENGTH, *FILE]
                    raise no_such_column(self._subject, column, names, "" if firsts else _ADVICE)
            rows |= dict.fromkeys([*rest, IS_BAD], self._by_source(own))
        return rows

    def _match(self, entries: list[list[AttributeTable]], column: Column) -> RowsOfShard:
        """Match files to shards or to files of records by their names, or else in order."""
        tables = [table for own in entries for table in own]
        if len({_path(table.name)[0] for table in tables}) < len(tables):  # perhaps several sets in one folder
            tables = [table for table in tables if table.has(column)]
        shards, sources = self._layout.shards, list(self._sources.values())
        kinds: list[tuple[Any, list[str | None], list[Any]]] = [
            (self._by_source, [run.file for run in sources], [(run.total,) for run in sources]),
            (self._by_shard, [shard.name for shard in shards], [(each.records, each.documents) for each in shards]),
        ]
        lacking = None
        for by, names, _ in kinds:
            found = _match_names(names, tables)
            if None not in found:
                return by(found)
            lacking = lacking or (any(found) and names[found.index(None)])
        if not lacking and (by_origins := self._by_origins(tables)):
            return by_origins
        for name in () if lacking else filter(_SHUFFLED.search, (shard.name or "" for shard in shards)):
            raise DataError(
                f"datatrove may have shuffled the documents of {name}, so the rows of {tables[0].name} cannot be "
                "matched to them in order. If the rows are in the token files' order, name each file of attributes "
                "as its token file. Otherwise tokenise with task=prepare, which keeps the order."
            )
        is_listed = len(entries) == len(tables)
        in_order = [(by, names, sizes) for by, names, sizes in kinds if len(names) == len(tables)]
        if in_order and not lacking:
            fitting = (kind for kind in in_order if all(t.rows in own for t, own in zip(tables, kind[2], strict=True)))
            by, names, _ = next(fitting, in_order[0])
            if not is_listed:
                self._check_order(tables, _order_by_numbers(names))
            return by(tables)
        total = sum(table.rows for table in tables)
        for sizes in ([shard.records for shard in shards], [shard.documents for shard in shards]):
            if sum(sizes) == total and not in_order:
                if not is_listed:
                    self._check_order(tables, list(range(len(tables))))
                return _end_to_end(tables, sizes)
        if lacking:
            raise DataError(f"{self._option}.attributes has no file for {lacking}, and has one for other shards.")
        ends = list(accumulate(shard.records for shard in shards))
        short = next((shard for shard, end in zip(shards, ends, strict=True) if end > total), shards[-1])
        raise DataError(
            f"{self._option}.attributes has {total:,} rows with {'.'.join(column)} in {len(tables):,} files, such as "
            f"{tables[0].name}, and the data has {ends[-1]:,} documents in {len(shards):,} shards, so they do not "
            f"match at {short.name or 'the end'}. Give one file with that column for each shard, or one for all."
        )

    def _check_order(self, tables: Sequence[AttributeTable], expected: list[int]) -> None:
        """A listing puts 10 before 9, and 09 before 10, which would pair files wrongly if only one side is padded."""
        if _order_by_numbers([table.name for table in tables]) != expected:
            raise DataError(
                f"{self._option}.attributes has files such as {tables[0].name}, whose numbers sort otherwise than the "
                "shards do, as when 10 comes before 9. Name them as the shards, or list them in the shards' order."
            )

    def _by_origins(self, tables: Sequence[AttributeTable]) -> RowsOfShard | None:
        """For Dolma's token files: match tables by name to the files that their documents came from."""
        shards, storage = self._layout.shards, self._storage
        if not any(self._origins):
            return None
        for shard in (shard for shard, found in zip(shards, self._origins, strict=True) if found is None):
            raise DataError(f"{shard.name} has no .csv.gz, by which attributes are found, and other token files have.")
        origins = [found for found in self._origins if found is not None]
        names = sorted({name for _, own in origins for name in own})
        by_name: dict[str, Any] = dict(zip(names, _match_names(names, tables), strict=True))
        for name in (name for name in names if by_name[name] is None):
            raise DataError(
                f"{self._option}.attributes has no file named as {name[:300]!r}, which the token files were made from."
            )
        return lambda at: ScatteredRows(
            origins[at][0], storage, {name: by_name[name] for name in origins[at][1]}, shards[at].documents
        )

    @cached_property
    def _origins(self) -> list[tuple[FileInfo, list[str]] | None]:
        """For each shard that Dolma wrote, its .csv and the source files that this names."""
        files = (find_origins(shard.name, self._storage) for shard in self._layout.shards)
        return [file and (file, read_origins(file, self._storage)["source"].unique().to_pylist()) for file in files]

    def _check_count(self, table: AttributeTable, name: str | None, *counts: int) -> None:
        if table.rows not in counts:
            raise DataError(
                f"{name or 'The dataset'} has {counts[-1]:,} documents, and its attributes in {table.name} have "
                f"{table.rows:,} rows. Each needs a row, in order, even one that is empty or held out."
            )

    def _by_source(self, tables: Sequence[Any]) -> Callable[[int], ShardRows]:
        by_source = dict(zip(self._sources, tables, strict=True))

        def rows(number: int) -> ShardRows:
            runs = self._layout.shards[number].runs
            for run in runs:
                self._check_count(by_source[run.file, run.kept], run.file, run.total)
            return ShardRows([Rows(by_source[run.file, run.kept], run.first, run.size) for run in runs])

        return rows

    def _by_shard(self, tables: Sequence[Any]) -> Callable[[int], ShardRows]:
        def rows(number: int) -> ShardRows:
            shard, table = self._layout.shards[number], tables[number]
            self._check_count(table, shard.name, shard.records, shard.documents)
            return ShardRows([Rows(table, 0, table.rows)])

        return rows

    def shard_stamp(self, number: int) -> Any:
        """JSON values that change with the rows of one shard, and with no others. It checks their count."""
        return [[(table.stamp, *span) for table, *span in rows(number).parts] for rows in self._rows.values()]

    def read(self, number: int, start: int, stop: int, bad: bool = False) -> Iterator[Arrays]:
        """The columns of a shard's documents `start` to `stop`, in batches, each with its number of documents.

        bad: add `IS_BAD`, where the records were parsed.
        """
        shard, columns = self._layout.shards[number], {}
        records = record_numbers(shard)
        for column, rows_of in self._rows.items():
            if column != IS_BAD or bad:
                rows = rows_of(number)
                if records is None or rows.size == shard.documents:
                    columns[column] = rows.read(column, start, stop)
                elif start < stop:
                    own = records[start:stop]
                    columns[column] = _by_document(rows.read(column, int(own[0]), int(own[-1]) + 1), own)
        names = pa.array([run.file for run in shard.runs], pa.string())
        for arrays, size in side_by_side(columns, stop - start):
            if self._wants_file:
                runs = np.zeros(size, np.int64) + locate_records(shard, records, start, start + size)[0]
                arrays[FILE] = pa.DictionaryArray.from_arrays(runs, names) if shard.name else pa.nulls(size)
            yield arrays, size
            start += size


def record_numbers(shard: RecordShard) -> np.ndarray | None:
    """Each document's record in the shard, or None if each record gave one."""
    return shard.record_numbers() if shard.record_numbers and shard.documents != shard.records else None


def locate_records(shard: RecordShard, records: np.ndarray | None, start: int, stop: int) -> tuple[Any, np.ndarray]:
    """For a shard's documents `start` to `stop`: the run that each lies in, and its record's number in that run's file.

    Where the shard has one run, that is given as one 0 for all.
    """
    numbers = np.arange(start, stop) if records is None else records[start:stop].copy()
    starts = np.cumsum([0, *(run.size for run in shard.runs[:-1])])
    runs = starts[1:].searchsorted(numbers, "right") if len(starts) > 1 else 0
    numbers += (np.array([run.first for run in shard.runs]) - starts)[runs]
    return runs, numbers


def _by_document(arrays: Iterator[pa.Array], records: np.ndarray) -> Iterator[pa.Array]:
    first = int(records[0])
    for array in arrays:
        yield array.take(records[slice(*records.searchsorted([first, first + len(array)]))] - first)
        first += len(array)


def _path(name: str) -> list[str]:
    """A file's name without its endings, and then its folders, from the innermost."""
    *folders, base = name.split("/")
    return [_ENDINGS.sub("", base[-255:]), *reversed(folders)]


def _order_by_numbers(names: Sequence[str | None]) -> list[int]:
    """The places of the names in the order of the numbers that they hold, where they are listed in that of text."""
    texts = [name or "" for name in names]
    if texts != sorted(texts):
        return list(range(len(texts)))
    return sorted(range(len(texts)), key=lambda at: re.sub(r"\d+", lambda digits: digits[0].zfill(20), texts[at]))


def _match_names(names: Sequence[str | None], tables: Sequence[AttributeTable]) -> list[AttributeTable | None]:
    """The table that has each name. Where names repeat, as many folders count as it takes to tell them apart."""
    paths, table_paths = [_path(name or "") for name in names], [_path(table.name) for table in tables]
    for depth in range(1, max(map(len, paths)) + 1):
        by_path, keys = defaultdict(list), [tuple(path[:depth]) for path in paths]
        for path, table in zip(table_paths, tables, strict=True):
            by_path[tuple(path[:depth])].append(table)
        if len(set(keys)) == len(keys) and all(len(by_path[key]) <= 1 for key in keys):
            return [next(iter(by_path[key]), None) for key in keys]
    return [None] * len(names)


def _end_to_end(tables: Sequence[AttributeTable], sizes: Sequence[int]) -> Callable[[int], ShardRows]:
    """For tables that are cut elsewhere than the shards, which have these sizes."""
    edges, firsts = np.cumsum([0, *sizes]).tolist(), np.cumsum([0, *(table.rows for table in tables)])

    def rows(number: int) -> ShardRows:
        start, stop = edges[number : number + 2]
        numbers = range(int(firsts.searchsorted(start, "right")) - 1, int(firsts.searchsorted(stop)))
        spans = ((at, max(start - int(firsts[at]), 0), min(stop, int(firsts[at + 1]))) for at in numbers)
        return ShardRows([Rows(tables[at], low, high - int(firsts[at]) - low) for at, low, high in spans])

    return rows
