"""Reading a range of a source's shuffled records, from a dataset that has a length or from a stream."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.hashing import derive_seed, hash_integers
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.exclusion import DocumentSet, identify
from hyper_parallel.data.mixture.position import Offset, RecordRange, ShardGroup, ShardRanges
from hyper_parallel.data.mixture.shards import ShardListing, ShardTable
from hyper_parallel.data.online.lanes import LaneOrder
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.permutation import INDEX_BITS, is_stratified, stratified
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import LoadedRecords, ReadingGroup, even_part

# The sort keys of a shuffled pool are integers below this.
KEYS = 1 << 40


class PoolSamples(NamedTuple):
    """The samples of some ranges of records. Each column has an entry for every sample.

    shards: the number of the shard that it lies in.
    keys: its sort key within its range.
    ids: a hash that names it in a state, whatever else is added or removed.
    addresses: its record's address, as [samples, 2].
    """

    indices: np.ndarray
    metadata: Metadata
    shards: np.ndarray
    keys: np.ndarray
    ids: np.ndarray
    addresses: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["PoolSamples"]) -> "PoolSamples":
        if len(parts) == 1:
            return parts[0]
        indices, metadata, *columns = zip(*parts, strict=True)
        return cls(np.concatenate(indices), Metadata.concatenate(metadata), *map(np.concatenate, columns))


class ReadRange(NamedTuple):
    """A range that has been read: its samples, how many records it had, and a message for each bad one."""

    range: RecordRange
    samples: PoolSamples
    records: int
    errors: Sequence[str]


class SourceReader(ABC):
    """One source of a mixture. `name` is None for a lone dataset, and `slot` numbers the source in sample indices.

    option: what messages call it.
    is_measured: its lengths are known without reading it.
    is_shuffled: the order may move its pieces. A user's own sampler means its order exactly as it gives it.
    """

    # What the sizes of its shards count.
    unit = "records"

    def __init__(self, dataset: Any, size: int, name: str | None, slot: int, sampler: Sampler) -> None:
        self.dataset, self.name, self.slot, self.sampler = dataset, name, slot, sampler
        self.option = "data" if name is None else f"data.sources.{name}"
        self.is_measured = isinstance(dataset, MeasuredDataset)
        self.is_shuffled = sampler.shuffles and type(sampler).indices is Sampler.indices
        self.table = ShardTable(ShardListing(dataset, size), self.option)
        self.max_passes, self.exclude = dataset.source_limits.max_passes, dataset.source_limits.exclude
        self._excluded: dict[str, DocumentSet] = {}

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
        return derive_seed(self.sampler.seed, group.name, group.epoch, *purpose)

    def _locate(self, group: ShardGroup, present: ShardRanges, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For positions in a group's shuffle: each one's shard, and its number in the dataset, or -1 if it is gone."""
        span = self.span(group)
        if group.strata:
            units = stratified(positions, len(span), group.strata, self._shuffle_key(group))
        else:
            units = np.asarray(self.sampler.indices(positions, len(span), group.epoch, group.name), np.int64)
        return self.table.locate(group.shards, present, units + span.start)

    def _by_sample(self, measured: LoadedRecords, *by_record: np.ndarray) -> PoolSamples:
        """The samples of records that may each give any number, from those records' shards, keys, ids and addresses."""
        shards, keys, ids, addresses = (column[measured.records] for column in by_record)
        has_siblings = np.bincount(measured.records)[measured.records] > 1
        numbers = np.arange(len(ids)) - measured.records.searchsorted(measured.records)
        ids = np.where(has_siblings, _hash(ids + numbers, 0), ids)
        if self.is_shuffled:
            keys = np.where(has_siblings, ids % KEYS, keys)
        return PoolSamples(measured.indices, measured.metadata, shards, keys, ids, addresses)

    @abstractmethod
    def begin(self, group: ShardGroup) -> RecordRange:
        """All of a group, unread."""

    @abstractmethod
    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        """How many records or blocks are left, where only the first `fraction` of the group is to be read."""

    @abstractmethod
    def estimate_records(self) -> float:
        """The number of records in a pass, found without reading them all. It is the same on every rank."""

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


class SizedReader(SourceReader):
    """Reads a dataset that has a length. An offset counts records."""

    def begin(self, group: ShardGroup) -> RecordRange:
        strata = self.sampler.strata if self.is_shuffled and self.is_measured else None
        if strata and is_stratified(len(self.span(group)), strata):
            group = group._replace(strata=strata)
        return RecordRange(group, 0)

    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        size = len(self.span(unread.group))
        stop = max(round(size * fraction), min(size, fraction > 0))
        return max(stop - _count(unread.start), 0)

    def estimate_records(self) -> float:
        return len(self.dataset)

    def _indices(self, group: ShardGroup, present: ShardRanges, start: int, stop: int) -> list[np.ndarray]:
        """The position, shard and index of each record that is still there."""
        positions = np.arange(start, stop)
        shards, indices = self._locate(group, present, positions)
        is_there = indices >= 0
        return [positions, shards, indices] if is_there.all() else [c[is_there] for c in (positions, shards, indices)]

    def preview(self, unread: RecordRange, present: ShardRanges, count: int) -> Metadata:
        """The metadata of the next `count` records of a measured source."""
        start = _count(unread.start)
        return self.dataset.metadata(self._indices(unread.group, present, start, start + count)[2])

    def read(
        self,
        wanted: RecordRange,
        present: ShardRanges,
        ranks: ReadingGroup | None,
        count: int = 0,
        max_bytes: float = math.inf,
    ) -> ReadRange:
        start = _count(wanted.start)
        stop = start + count if wanted.stop is None else _count(wanted.stop)
        positions, shards, indices = self._indices(wanted.group, present, start, stop)
        sizes = None if self.is_measured or max_bytes == math.inf else self.dataset.record_sizes(indices)
        fitting = len(indices) if sizes is None else int(np.cumsum(sizes).searchsorted(max_bytes)) + 1
        if fitting < len(indices):
            stop, wanted = int(positions[fitting]), wanted._replace(is_full=True)
            positions, shards, indices = positions[:fitting], shards[:fitting], indices[:fitting]
        wanted = wanted._replace(stop=stop)

        keys = (positions - start) * (KEYS // (stop - start))
        ids = _hash(positions, self._shuffle_key(wanted.group, "ids"))
        addresses = np.zeros((len(indices), 2), np.int64)
        addresses[:, 1] = indices
        if self.is_measured:
            metadata = self.dataset.metadata(indices)
            samples = PoolSamples(indices | self.slot << INDEX_BITS, metadata, shards, keys, ids, addresses)
            return ReadRange(wanted, samples, len(indices), ())
        assert ranks is not None
        mine = even_part(len(indices), ranks.rank, ranks.size)
        measured = ranks.measure(self.slot, indices[mine.start : mine.stop].tolist())
        return ReadRange(wanted, self._by_sample(measured, shards, keys, ids, addresses), len(indices), measured.errors)


class StreamReader(SourceReader):
    """Reads a stream, whose blocks are shuffled and dealt to lanes. An offset is a place in each lane."""

    unit = "blocks"

    def _splits_by_hash(self, group: ShardGroup) -> bool:
        """Whether there are fewer blocks than ranks, so that each rank scans all and picks its records by a hash."""
        return self.table.size_of(group.shards) < group.part[1]

    def span(self, group: ShardGroup) -> range:
        return range(self.table.size_of(group.shards)) if self._splits_by_hash(group) else super().span(group)

    def begin(self, group: ShardGroup) -> RecordRange:
        lanes = min(self.dataset.interleave if self.sampler.shuffles else 1, len(self.span(group)))
        return RecordRange(group, tuple((lane, 0) for lane in range(lanes)))

    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        blocks, lanes = len(self.span(unread.group)), _lanes(unread.start)
        return sum(len(range(place[0], blocks, len(lanes))) for place in lanes if place)

    def estimate_records(self) -> float:
        return self.dataset.first_records.total

    def lane_order(self, group: ShardGroup, present: ShardRanges) -> LaneOrder:
        def block_at(position: int) -> int:
            return int(self._locate(group, present, np.array([position]))[1][0])

        hashed_part = group.part if self._splits_by_hash(group) else (0, 1)
        first_reader = self.slot + group.part[0]
        return LaneOrder(group.name, (group, present), len(self.span(group)), block_at, first_reader, hashed_part)

    def read(
        self,
        wanted: RecordRange,
        present: ShardRanges,
        ranks: ReadingGroup | None,
        count: int = 0,
        max_bytes: float = math.inf,
    ) -> ReadRange:
        assert ranks is not None
        group, starts = wanted.group, _lanes(wanted.start)
        until = count if wanted.stop is None else _lanes(wanted.stop)
        order = self.lane_order(group, present)
        measured, places, stops = self.dataset.lanes.read(order, starts, until, ranks, self.slot, max_bytes)
        positions, addresses = places[:, 0], places[:, 1:]
        ids = _hash(_hash(positions, self._shuffle_key(group, "ids")) + addresses[:, 1], 0)
        keys = ids % KEYS
        if not self.sampler.shuffles:
            keys = (positions - starts[0][0]) << 32 | np.arange(len(ids)) - positions.searchsorted(positions)
        samples = self._by_sample(measured, self._locate(group, present, positions)[0], keys, ids, addresses)
        wanted = wanted._replace(stop=stops, is_full=wanted.is_full or measured.is_full)
        return ReadRange(wanted, samples, measured.size, measured.errors)


def open_reader(dataset: Dataset, name: str | None, slot: int, sampler: Sampler) -> SourceReader:
    reader: SourceReader
    if isinstance(dataset, StreamDataset):
        reader = StreamReader(dataset, len(dataset.files.blocks), name, slot, sampler)
        if (reader.max_passes or 0) % 1:
            raise ConfigError(
                f"{reader.option}.max_passes={reader.max_passes} must be whole: a stream has no known size."
            )
    else:
        reader = SizedReader(dataset, len(dataset), name, slot, sampler)  # type: ignore[arg-type]
    if dataset.gives_rows and reader.exclude:
        raise ConfigError("data.exclude names documents, and data=gpt gives windows over them. Use train.skip_steps.")
    return reader


def _count(offset: Offset) -> int:
    assert isinstance(offset, int)
    return offset


def _lanes(offset: Offset) -> tuple[Any, ...]:
    assert isinstance(offset, tuple)
    return offset


def _hash(values: np.ndarray, key: int) -> np.ndarray:
    return (hash_integers(values, key) >> np.uint64(2)).view(np.int64)
