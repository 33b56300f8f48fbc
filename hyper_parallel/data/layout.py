"""How a dataset's documents lie in shards, and which records of which files they were made from.

Attributes have a row for each record whatever its split, so a layout describes all of a dataset's files.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


class AttributeFiles(NamedTuple):
    """The entries of a dataset's `attributes` option, and the `Storage` that reads them and has the cache."""

    paths: tuple[str, ...]
    storage: Any


class RecordRun(NamedTuple):
    """`size` consecutive records of a file that has `total`, from record `first` on, counting from 0.

    kept: for a file that was prepared, where `task.keep_columns` would have written its columns.
    """

    file: str | None
    first: int
    size: int
    total: int
    kept: str | None = None


class RecordShard(NamedTuple):
    """Consecutive documents, and the records that gave them.

    stamp: JSON values that change with any of its records or lengths. With None, nothing about it is cached.
    record_numbers: where some records gave several documents, returns each document's record in the shard.
    """

    name: str | None
    runs: Sequence[RecordRun]
    documents: int
    stamp: Any = None
    record_numbers: Callable[[], np.ndarray] | None = None

    @property
    def records(self) -> int:
        return sum(run.size for run in self.runs)


class RecordLayout(NamedTuple):
    """A dataset's shards before it was split. Documents are numbered across them.

    whole: a dataset of all those documents.
    take: gives the numbers of the documents at some indices of the split dataset.
    count_below: gives how many documents of the split come before each of some numbers.
    records: the `RecordFiles` or the map-style dataset that has the raw records, if they are at hand.
    lengths: gives the tokens of the documents from a start to a stop, where that is faster than `whole.metadata`.
    """

    shards: Sequence[RecordShard]
    whole: Any
    take: Callable[[np.ndarray], np.ndarray] = np.asarray
    count_below: Callable[[Any], np.ndarray] = np.asarray
    records: Any = None
    lengths: Callable[[int, int], np.ndarray] | None = None


def shards_by_file(
    files: Sequence[str | None], first_records: Any, stamps: Sequence[Any], record_of: np.ndarray | None = None
) -> list[RecordShard]:
    """A shard for each file. `first_records` ends with the number of all; `record_of` has each document's record."""
    shards = []
    for file, (start, stop), stamp in zip(files, pairwise(map(int, first_records)), stamps, strict=True):
        own = None if record_of is None else record_of[slice(*record_of.searchsorted([start, stop]))]
        documents, numbers = (stop - start, None) if own is None else (len(own), partial(np.subtract, own, start))
        shards.append(RecordShard(file, [RecordRun(file, 0, stop - start, stop - start)], documents, stamp, numbers))
    return shards


def kept_columns_path(folder: str, source: int) -> str:
    """Where a prepared folder has the columns of the file with this number in its manifest."""
    return f"{folder}/prepared-{source:05d}.attributes.parquet"
