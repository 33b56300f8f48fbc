"""Dolma's tokeniser shuffles documents across its files. The .csv beside each file says which line each came from."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from hyper_parallel.data.attributes.sql import Column
from hyper_parallel.data.attributes.tables import AttributeTable, Rows
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo

ID: Column = ("id",)
# A row is a document's start, end, id, source file and line, which counts from 1.
_TYPES = {"f2": pa.string(), "f3": pa.dictionary(pa.int32(), pa.string()), "f4": pa.int64()}


def find_origins(tokens: str | None, storage: Storage) -> FileInfo | None:
    """The .csv of a token file, if it has one."""
    paths = [tokens[:-4] + ending for ending in (".csv.gz", ".csv")] if tokens and tokens.endswith(".npy") else []
    return next((storage.info(path) for path in paths if storage.exists(path)), None)


def read_origins(file: FileInfo, storage: Storage) -> pa.Table:
    """Each document's `id`, `source` and `line`."""
    try:
        table = csv.read_csv(
            storage.local_path(file),
            csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=_TYPES, include_columns=list(_TYPES), null_values=[]),
        )
    except pa.ArrowException as error:
        raise DataError(
            f"{file.path} does not give each document's id, source and line ({str(error)[:160]!r}), by which its "
            "attributes are found. Name a file of attributes as each token file, with its rows in that file's order."
        ) from None
    return table.rename_columns(["id", "source", "line"]).unify_dictionaries().combine_chunks()


class ScatteredRows(NamedTuple):
    """The rows of a token file's `size` documents, which lie anywhere in the attributes of its source files.

    tables: by the name that `origins` has for each source file.
    """

    origins: FileInfo
    storage: Storage
    tables: Mapping[str, AttributeTable]
    size: int

    @property
    def parts(self) -> list[Rows]:
        return [Rows(table, 0, table.rows) for table in self.tables.values()]

    def read(self, column: Column, start: int, stop: int) -> Iterator[pa.Array]:
        origins = read_origins(self.origins, self.storage).slice(start, stop - start)
        sources, found, places = origins["source"].combine_chunks(), [], []
        for number, source in enumerate(sources.dictionary.to_pylist()):
            if len(own := np.flatnonzero(sources.indices.to_numpy() == number)):
                table, documents = self.tables[source], origins.take(own)
                self._check(table, documents)
                found.append(pa.table({"value": _take(table, column, documents["line"].to_numpy() - 1)}))
                places.append(own)
        if found:
            values = pa.concat_tables(found, promote_options="permissive")["value"]
            yield from values.take(np.concatenate(places).argsort()).chunks

    def _check(self, table: AttributeTable, documents: pa.Table) -> None:
        rows = documents["line"].to_numpy() - 1
        is_wrong = (rows < 0) | (rows >= table.rows)
        if not is_wrong.any() and table.has(ID):
            ids = _take(table, ID, rows).cast(pa.string())
            is_wrong = pc.not_equal(ids, documents["id"]).fill_null(False).to_numpy()
        for at in np.flatnonzero(is_wrong)[:1].tolist():
            raise DataError(
                f"{self.origins.path} has the document {documents['id'][at].as_py()[:200]!r} on line {rows[at] + 1:,} "
                f"of its source, and {table.name} does not have it in that row. Tag the files that were tokenised."
            )


def _take(table: AttributeTable, column: Column, rows: np.ndarray) -> pa.ChunkedArray:
    first = int(rows.min())
    values = pa.chunked_array(table.read(column, first, int(rows.max()) + 1)).take(rows - first)
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
