"""Datasets of records that are read by index and transformed on each read, from files or from memory."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, Origin, RecordDataset, RecordFinder, Shards
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.hashing import fingerprint, spread, stable_content
from hyper_parallel.data.layout import RecordLayout, shards_by_file
from hyper_parallel.data.map_style import LockedDataset, dict_of_splits_error, is_map_style
from hyper_parallel.data.online.files import shards_of_files
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.splits import FileSplit, HashSplit, Selection, SplitWeights, split_shares
from hyper_parallel.data.transform import Transform, attempt, check_transform, skip_limit
from hyper_parallel.data.vocabulary import Vocabulary

# How many records a fingerprint reads. Stored states depend on this value.
_PROBED_RECORDS = 16


def is_from_datasets(value: Any) -> bool:
    return type(value).__module__.startswith("datasets.")


def source_key(source: Any) -> str | None:
    """A key that changes with any of the dataset's records, or None where it offers none."""
    if callable(getattr(source, "cache_key", None)):
        return str(source.cache_key())
    # `datasets` keys its own cache on this. A subclass may read its rows in another way.
    return getattr(source, "_fingerprint", None) if is_from_datasets(source) else None


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(item) for item in value]
    return value


class TransformedDataset(RecordDataset):
    """One split of `IndexedRecords` or of any map-style dataset, with `transform` applied on each read."""

    hash_split: HashSplit | None = None

    def __init__(
        self,
        records: Any,
        transform: Callable[[Any], Any] | None,
        *,
        split: SplitWeights = None,
        split_name: str = "train",
        on_error: str = "raise",
        max_skipped: int = 1000,
    ) -> None:
        self.max_skipped = skip_limit(on_error, max_skipped)
        if isinstance(records, Mapping) and not all(isinstance(key, int) for key in records):
            raise dict_of_splits_error(records, "records")
        if not is_map_style(records):
            raise ConfigError(
                f"A {type(records).__name__} is not a map-style dataset: it needs __len__ and __getitem__."
            )
        check_transform(transform)
        self.records, self.transform, self._transform = records, transform, Transform(transform)
        self.declare_groups(records if transform is None else transform)
        if len(records) == 0:
            raise DataError("The data holds no records. Check data.path.")
        self._items = LockedDataset(records)
        rule = FileSplit(split, split_name)
        is_files = isinstance(records, IndexedRecords)
        self._selection = records.select(rule) if is_files else rule.select([None], [len(records)])
        self.is_split = len(self) < len(records)
        self._shares = split_shares(split, split_name) if rule.goes_by_file else None
        # `datasets` keeps rows in Arrow structs, which give each nested dict the keys of all the others, as nulls.
        self._from_arrow = is_from_datasets(records)
        # Ids keep their meaning through a transform, though it may add others.
        given = Vocabulary.declared_by(records)
        self.declare_vocabulary(
            self._transform.vocabulary or Vocabulary(name=given.name, fingerprint=given.fingerprint)
        )

    def __len__(self) -> int:
        return len(self._selection)

    def _record(self, index: int) -> Any:
        record = self._items[index]
        return {key: without_nulls(value) for key, value in record.items()} if self._from_arrow else record

    def read_records(self, items: Sequence[int]) -> list[Any]:
        """The records before the transform, with a `RecordError` (the cause only) in place of a bad one."""
        indices = self._selection.take(np.array(items, np.int64)).tolist()
        if isinstance(self.records, IndexedRecords):
            return self.records.files.parse_each(self.records.read(indices))
        return [attempt(self._record, index) for index in indices]

    def load(self, items: Sequence[int]) -> list[list[Any] | Exception]:
        return self._transform.load(self.read_records(items), items, self.where, self.hash_split)

    def origin(self, item: int) -> Origin:
        index = self._selection[item]
        return self.records.origin(index) if isinstance(self.records, IndexedRecords) else Origin(None, index + 1)

    def record_sizes(self, indices: np.ndarray) -> np.ndarray | None:
        return self.records.sizes(self._selection.take(indices)) if isinstance(self.records, IndexedRecords) else None

    def record_finder(self) -> RecordFinder:
        if not isinstance(self.records, IndexedRecords):
            return RecordFinder(self)
        ranges = self._selection.between(self.records.first_records())
        return RecordFinder(
            self, [(file.path, own) for file, own in zip(self.records.files.files, ranges, strict=True)]
        )

    def record_layout(self) -> RecordLayout:
        whole, records = copy.copy(self), self.records
        whole._selection, whole.hash_split = Selection([(0, len(records))]), None
        if isinstance(records, IndexedRecords):
            files = records.files
            stamps = [[file.size, files.storage.version(file), files.options.identity()] for file in files.files]
            shards = shards_by_file([file.path for file in files.files], records.first_records(), stamps)
        else:
            files, shards = records, shards_by_file([None], [0, len(records)], [source_key(records)])
        return RecordLayout(shards, whole, self._selection.take, self._selection.count_below, files)

    def shards(self) -> Shards | None:
        # Its origins number records across all files, so another shard would move what `exclude` names.
        if isinstance(self.records, Dataset) and not self.is_split and not self.source_limits.exclude:
            shards = self.records.shards()
            return shards and shards._replace(identify=partial(self._identify, shards))
        if not isinstance(self.records, IndexedRecords) or not self._selection.is_by_file:
            return None
        sizes = list(map(len, self._selection.between(self.records.first_records())))
        return shards_of_files(self.records.files, sizes, self._transform.fingerprint, self.hash_split or self._shares)

    def _identify(self, shards: Shards) -> list[str]:
        code = self._transform.fingerprint() + str(self.hash_split or "")
        return [content + code for content in shards.identify()]

    def where(self, item: int) -> str:
        """The record's location, for a message."""
        if isinstance(self.records, IndexedRecords):
            return self.records.where(self._selection[item])
        return str(self.origin(item))

    def fingerprint(self) -> str:
        if callable(getattr(self.records, "fingerprint", None)):
            data = self._items.own_fingerprint()
        else:
            indices = spread(len(self.records), _PROBED_RECORDS).tolist()
            data = [len(self.records), [stable_content(attempt(self._record, index)) for index in indices]]
        code = self._transform.fingerprint() + str(self.hash_split or "")
        return fingerprint("transformed", data, *self._selection.bounds, code)
