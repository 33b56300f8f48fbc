"""Reading a range of a source's shuffled records. `sized_reader` and `stream_reader` have the two kinds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.attributes import select_documents
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.hashing import derive_seed, hash_integers
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.exclusion import DocumentSet, identify
from hyper_parallel.data.mixture.position import RecordRange, SelectionRule, ShardGroup, ShardRanges
from hyper_parallel.data.mixture.shards import ShardListing, ShardTable
from hyper_parallel.data.mixture.sweeps import OwedSpans
from hyper_parallel.data.mixture.weights import source_option
from hyper_parallel.data.permutation import permute, stratified, unstratified
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import LoadedRecords, ReadingGroup, even_part

# The sort keys of a shuffled pool are integers below this.
KEYS = 1 << 40
BYTES_PER_TOKEN = 4


class PoolSamples(NamedTuple):
    """The samples of some ranges of records. Each column has an entry for every sample.

    shards: the number of the shard that it lies in.
    keys: its sort key within its range.
    ids: a hash that names it in a state, whatever else is added or removed.
    addresses: its record's address, as [samples, 2].
    numbers: its number among its record's samples.
    spans: the start and stop of what is owed of it, as [samples, 2], or None if all are owed whole.
    """

    indices: np.ndarray
    metadata: Metadata
    shards: np.ndarray
    keys: np.ndarray
    ids: np.ndarray
    addresses: np.ndarray
    numbers: np.ndarray
    spans: np.ndarray | None = None

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Where what is owed of each sample starts, and where it stops."""
        tokens = self.metadata.tokens
        return (np.zeros_like(tokens), tokens) if self.spans is None else (self.spans[:, 0], self.spans[:, 1])

    def within(self, owed: OwedSpans, records: np.ndarray) -> "PoolSamples":
        """An entry for each owed span of a sample. `records` has each sample's record, as `owed` numbers them."""
        own, spans = owed.in_samples(records, self.numbers, self.metadata.tokens)
        ids = hash_ids(self.ids[own] + spans[:, 0], 0)
        by_sample = self.indices[own], self.metadata.select(own), self.shards[own], self.keys[own]
        return PoolSamples(*by_sample, ids, self.addresses[own], self.numbers[own], spans)

    @classmethod
    def concatenate(cls, parts: Sequence["PoolSamples"]) -> "PoolSamples":
        if len(parts) == 1:
            return parts[0]
        indices, metadata, *columns, spans = zip(*parts, strict=True)
        joined = cls(np.concatenate(indices), Metadata.concatenate(metadata), *map(np.concatenate, columns))
        if all(each is None for each in spans):
            return joined
        return joined._replace(spans=np.concatenate([np.stack(part.edges(), axis=1) for part in parts]))


class ReadRange(NamedTuple):
    """A range that has been read: its samples, how many records it had, a message for each bad one, and the rest."""

    range: RecordRange
    samples: PoolSamples
    records: int
    errors: Sequence[str]
    rest: RecordRange


class SourceReader(ABC):
    """One source of a mixture. `name` is None for a lone dataset, and `slot` numbers the source in sample indices.

    option: what messages call it.
    is_measured: its lengths are known without reading it.
    is_shuffled: the order may move its pieces. A user's own sampler means its order exactly as it gives it.
    rule: its `where` and `repeats`, before any phase sets others.
    """

    # What the sizes of its shards count.
    unit = "records"

    def __init__(self, dataset: Any, size: int, name: str | None, slot: int, sampler: Sampler) -> None:
        self.dataset, self.name, self.slot, self.sampler = dataset, name, slot, sampler
        self.option = source_option(name)
        self.is_measured = isinstance(dataset, MeasuredDataset)
        self._can_undo = type(sampler).indices is Sampler.indices and sampler.rearranged is None
        self.is_shuffled = sampler.shuffles and self._can_undo
        self.table = ShardTable(ShardListing(dataset, size), self.option)
        self.max_passes, self.exclude = dataset.source_limits.max_passes, dataset.source_limits.exclude
        self.rule = SelectionRule(dataset.source_limits.where, dataset.source_limits.repeats)
        self._excluded: dict[str, DocumentSet] = {}
        self._selections: dict[SelectionRule, Any] = {}

    def selection(self, rule: SelectionRule) -> Any:
        """What `select_documents` gives. It is refused if a state says that the rule once chose other documents."""
        if rule not in self._selections:
            if self.dataset.gives_rows:
                raise ConfigError(
                    "data.where and data.repeats choose documents, and data=gpt gives windows over them in Megatron's "
                    "order. Use data=indexed."
                )
            if self.sampler.rearranged is not None:
                raise ConfigError("dataloader.data_rearrange_map fixes the samples, so unset data.where and repeats.")
            try:
                self._selections[rule] = select_documents(self.dataset, *rule, self.sampler.seed, option=self.option)
            except ConfigError as error:
                if not self.table.knows(rule):
                    raise
                raise StateError(
                    f"The run has read {self.option} with {rule}, which is needed to tell what it has trained on. "
                    f"Keep those attributes. {error}"
                ) from error
        found = self._selections[rule]
        if self.unit == "records":
            self.table.check_selection(rule, found.fingerprints)
        return found

    @cached_property
    def exclusion(self) -> tuple[int, str]:
        """What a state keeps of today's `exclude` list."""
        return identify(self.exclude)

    def excluded(self, exclusion: tuple[int, str]) -> DocumentSet:
        """The documents of today's list, or of that list as it was before more entries were added to its end."""
        count, digest = exclusion
        if digest not in self._excluded:
            if identify(self.exclude[:count]) != exclusion:
                raise StateError(
                    f"That step ran with another {self.option}.exclude ({count:,} entries). "
                    "Pass that list to replay it."
                )
            self._excluded[digest] = DocumentSet(self.dataset, self.exclude[:count])
        return self._excluded[digest]

    def span(self, group: ShardGroup) -> range:
        """The records or blocks that a group shuffles, numbered across its shards."""
        return even_part(self.table.size_of(group.shards), *group.part)

    def _shuffle_key(self, group: ShardGroup, *purpose: str) -> int:
        return derive_seed(self.sampler.seed, group.shuffle_name, group.epoch, *purpose)

    def _locate(self, group: ShardGroup, present: ShardRanges, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For positions in a group's shuffle: each one's shard, and its number in the dataset, or -1 if it is gone."""
        span = self.span(group)
        if group.strata:
            units = stratified(positions, len(span), group.strata, self._shuffle_key(group))
        else:
            units = np.asarray(self.sampler.indices(positions, len(span), group.epoch, group.shuffle_name), np.int64)
        return self.table.locate(group.shards, present, units + span.start)

    def _positions_of(self, group: ShardGroup, present: ShardRanges, numbers: np.ndarray) -> np.ndarray:
        """The positions at which `_locate` finds these records or blocks, or -1 for those of other groups."""
        span, key = self.span(group), self._shuffle_key(group)
        units = self.table.units_of(group.shards, present, numbers) - span.start
        is_own, positions = (units >= 0) & (units < len(span)), np.full(len(units), -1)
        units = units[is_own]
        if not self._can_undo:
            order = np.asarray(self.sampler.indices(np.arange(len(span)), len(span), group.epoch, group.shuffle_name))
            if len(np.unique(order)) < len(span):
                raise ConfigError("dataloader.sampler repeats records, so where and repeats cannot change in a pass.")
            units = np.argsort(order)[units]
        elif group.strata:
            units = unstratified(units, len(span), group.strata, key)
        elif self.is_shuffled:
            units = permute(units, len(span), key, inverse=True)
        positions[is_own] = units
        return positions

    def _by_sample(self, measured: LoadedRecords, *by_record: np.ndarray) -> PoolSamples:
        """The samples of records that may each give any number, from those records' shards, keys, ids and addresses."""
        shards, keys, ids, addresses = (column[measured.records] for column in by_record)
        has_siblings = np.bincount(measured.records)[measured.records] > 1
        numbers = np.arange(len(ids)) - measured.records.searchsorted(measured.records)
        ids = np.where(has_siblings, hash_ids(ids + numbers, 0), ids)
        if self.is_shuffled:
            keys = np.where(has_siblings, ids % KEYS, keys)
        return PoolSamples(measured.indices, measured.metadata, shards, keys, ids, addresses, numbers)

    def density(self, unread: RecordRange, present: ShardRanges, count: int) -> float:
        """About how many records come for each that `count_unread` counts, among the next `count`."""
        return 1

    @abstractmethod
    def records_apart(self, unread: RecordRange, density: float) -> float:
        """The most records that pools may have for a whole one to lie between two copies of a record."""

    @abstractmethod
    def guess_length(self, unread: RecordRange, present: ShardRanges) -> float:
        """Roughly the mean tokens of the coming records, or 0 if nothing tells."""

    @abstractmethod
    def record_keys(self, group: ShardGroup, present: ShardRanges, addresses: np.ndarray) -> np.ndarray:
        """What the `Sweep.undelivered` of a group's sweep calls the records with these addresses."""

    @abstractmethod
    def begin(self, group: ShardGroup) -> RecordRange:
        """All of a group, unread."""

    @abstractmethod
    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        """How many records or blocks are left, where only the first `fraction` of the group is to be read."""

    @abstractmethod
    def estimate_records(self, rule: SelectionRule) -> float:
        """The records in a pass, with their copies, found without reading them all. It is the same on every rank."""

    @abstractmethod
    def read(
        self,
        wanted: RecordRange,
        present: ShardRanges,
        ranks: ReadingGroup | None,
        count: int = 0,
        max_bytes: float = math.inf,
    ) -> ReadRange:
        """Read a range. If it has no stop, read its next `count` records, up to `max_bytes`. This is a collective."""


def hash_ids(values: np.ndarray, key: int) -> np.ndarray:
    """A hash of 62 bits for each value."""
    return (hash_integers(values, key) >> np.uint64(2)).view(np.int64)
