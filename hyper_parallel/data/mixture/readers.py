"""Reading a range of a source's shuffled records: what every source does, and a dataset that has a length."""

import math
import operator
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.attributes import select_documents
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.hashing import derive_seed, hash_integers, spread
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.exclusion import DocumentSet, identify
from hyper_parallel.data.mixture.position import Offset, RecordRange, SelectionRule, ShardGroup, ShardRanges
from hyper_parallel.data.mixture.shards import ShardListing, ShardTable
from hyper_parallel.data.mixture.sweeps import OwedSpans, SweptRecords, count_owed, delay_of_copy
from hyper_parallel.data.permutation import INDEX_BITS, is_stratified, permute, stratified, unstratified
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import LoadedRecords, ReadingGroup, even_part

# The sort keys of a shuffled pool are integers below this.
KEYS = 1 << 40
PREVIEWED_RECORDS = 1024
BYTES_PER_TOKEN = 4
# The positions that are searched for chosen records at once, which stay in the processor's cache.
_SCANNED = 1 << 16
# Chosen records are listed, and not searched for, if they are no more than these and no closer than this on average.
_MAX_LISTED, _MIN_LISTED_GAP = 1 << 21, 16
_MAX_POOLS_FOR_COPIES = 64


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
        self.option = "data" if name is None else f"data.sources.{name}"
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


class ComingRecords(NamedTuple):
    """The records in a stretch of a sweep, with an entry for each copy, in the order of their positions.

    numbers: which copy of its record each is.
    owed: what is left of each, if earlier sweeps may have delivered a part.
    """

    positions: np.ndarray
    shards: np.ndarray
    indices: np.ndarray
    numbers: np.ndarray | int = 0
    owed: OwedSpans | None = None


class SizedReader(SourceReader):
    """Reads a dataset that has a length. An offset counts positions in the shuffle, whether or not they are chosen.

    A record's further copies come at fixed distances from its position, which `delay_of_copy` gives.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._listed: dict[str, tuple[Hashable, np.ndarray]] = {}

    def begin(self, group: ShardGroup) -> RecordRange:
        strata = self.sampler.strata if self.is_shuffled and self.is_measured else None
        if strata and is_stratified(len(self.span(group)), strata):
            group = group._replace(strata=strata)
        return RecordRange(group, 0)

    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        size, done = len(self.span(unread.group)), unread.group.share_done
        if fraction < 1 and done:
            fraction = (fraction - done) / (1 - done) if fraction > done else 0
        stop = max(round(size * fraction), min(size, fraction > 0))
        return max(stop - _count(unread.start), 0)

    def counts(self, rule: SelectionRule) -> Sequence[int]:
        """How many records have more than 0 copies, more than 1, and so on."""
        return self.selection(rule).counts if any(rule) else [len(self.dataset)]

    def copies(self, rule: SelectionRule, indices: np.ndarray) -> np.ndarray:
        """How often a pass has each of these records."""
        return self.selection(rule).copies(indices) if any(rule) else np.ones(len(indices), np.int64)

    def estimate_records(self, rule: SelectionRule) -> float:
        return sum(self.counts(rule))

    def sample(self, rule: SelectionRule, count: int) -> np.ndarray:
        """The sorted indices of an even sample of a pass, or of all of one that has no more than `count` records."""
        size, chosen = len(self.dataset), self.counts(rule)[0]
        if any(rule) and chosen <= _MAX_LISTED:
            indices = self.selection(rule).chosen(0)
        else:
            indices = np.sort(permute(np.arange(min(count * size // chosen, size)), size, derive_seed("sizes")))
        ends = np.cumsum(self.copies(rule, indices))
        return indices[ends.searchsorted(spread(int(ends[-1]), count), "right")]

    def record_keys(self, group: ShardGroup, present: ShardRanges, addresses: np.ndarray) -> np.ndarray:
        return self._positions_of(group, present, addresses[:, 1])

    def _present(self, group: ShardGroup, present: ShardRanges, positions: np.ndarray) -> list[np.ndarray]:
        """The position, shard and index of each record that is still there."""
        shards, indices = self._locate(group, present, positions)
        is_there = indices >= 0
        return [positions, shards, indices] if is_there.all() else [c[is_there] for c in (positions, shards, indices)]

    def _coming(self, group: ShardGroup, present: ShardRanges, start: int, stop: int) -> ComingRecords:
        if not group.chooses:
            return ComingRecords(*self._present(group, present, np.arange(start, stop)))
        size, parts = len(self.span(group)), [np.empty((4, 0), np.int64)]
        for number in range(len(self.counts(group.rule)) * group.passes):
            delay, least = int(delay_of_copy(number) * size), number // group.passes + 1
            for some in self._candidates(group, present, least, start - delay, stop - delay):
                positions, shards, indices = self._present(group, present, some)
                own = np.flatnonzero(self.copies(group.rule, indices) >= least)
                positions = (positions[own] + delay) % size if delay else positions[own]
                parts.append(np.stack([positions, shards[own], indices[own], np.full(len(own), number)]))
        found = np.concatenate(parts, axis=1)
        if found[3].any():
            found = found[:, np.argsort(found[0], kind="stable")]
        if not group.earlier:
            return ComingRecords(*found)
        owed = self._count_owed(group, present, found[2]).of_copy(found[3])
        kept, records = np.unique(owed.records, return_inverse=True)
        return ComingRecords(*found[:, kept])._replace(owed=owed._replace(records=records))

    def _candidates(
        self, group: ShardGroup, present: ShardRanges, least: int, start: int, stop: int
    ) -> Iterator[np.ndarray]:
        """Positions, a part at a time, that include those of all records with `least` copies or more.

        They lie from `start` to `stop`, which count from the shuffle's end if they are negative.
        """
        size, counts = len(self.span(group)), self.counts(group.rule)
        most = min(_MAX_LISTED, len(self.dataset) // _MIN_LISTED_GAP) if group.part[1] == 1 and self._can_undo else 0
        sparse = bisect_left(counts, -most, key=operator.neg)
        for first, last in ((start + size, min(stop, 0) + size), (max(start, 0), stop)):
            if least <= sparse:
                yield from (np.arange(at, min(at + _SCANNED, last)) for at in range(first, last, _SCANNED))
            elif first < last:
                listed = self._list_positions(group, present, sparse)
                yield from filter(len, [listed[slice(*listed.searchsorted([first, last]))]])

    def _list_positions(self, group: ShardGroup, present: ShardRanges, copies: int) -> np.ndarray:
        """The sorted positions of the records that have more than so many copies."""
        key, listed = self._listed.get(group.name, (None, np.empty(0)))
        if key != (group, present):
            listed = np.sort(self._positions_of(group, present, self.selection(group.rule).chosen(copies)))
            self._listed[group.name] = (group, present), listed
        return listed

    def _count_owed(self, group: ShardGroup, present: ShardRanges, indices: np.ndarray) -> OwedSpans:
        size, copies, swept = len(self.span(group)), cache(partial(self.copies, indices=indices)), []

        def has_read(positions: np.ndarray, stop: int, number: int, which: np.ndarray) -> np.ndarray:
            return (positions[which] + int(delay_of_copy(number) * size)) % size < stop

        for ended, stop in group.ended_sweeps():
            positions = self._positions_of(ended, present, indices)
            swept.append(SweptRecords(copies(ended.rule), positions, partial(has_read, positions, _count(stop))))
        return count_owed(group, swept, copies(group.rule))

    def _next_records(self, unread: RecordRange, present: ShardRanges, count: int) -> tuple[np.ndarray, int]:
        """The indices of the next `count` records, or of all that are left, and the positions that they take."""
        group, start = unread.group, _count(unread.start)
        size = len(self.span(group))
        if not group.chooses:
            count = min(count, size - start)
            return self._coming(group, present, start, start + count).indices, count
        step = math.ceil(1.1 * count * len(self.dataset) / max(self.estimate_records(group.rule) * group.passes, 1))
        parts, stop = [self._coming(group, present, start, start)], start
        while stop < size and sum(len(part.indices) for part in parts) <= count:
            parts.append(self._coming(group, present, stop, stop := min(stop + step, size)))
            # A step is bounded, since the records may lie close together again.
            step = max(step, min(2 * step, _MAX_LISTED))
        positions, indices = (np.concatenate([part[column] for part in parts]) for column in (0, 2))
        return indices[:count], max(int(positions[count]) - start, 1) if len(positions) > count else stop - start

    def density(self, unread: RecordRange, present: ShardRanges, count: int) -> float:
        if not unread.group.chooses:
            return 1
        # Any stretch of a shuffle is like the others. In dataset order, the whole of the next pool must be looked at.
        indices, positions = self._next_records(unread, present, PREVIEWED_RECORDS if self.is_shuffled else count)
        return max(len(indices), 1) / positions

    def preview(
        self, unread: RecordRange, present: ShardRanges, count: int = PREVIEWED_RECORDS
    ) -> tuple[Metadata, int]:
        """The metadata of the next `count` records of a measured source, and the positions that they take."""
        indices, positions = self._next_records(unread, present, count)
        return self.dataset.metadata(indices), positions

    def guess_length(self, unread: RecordRange, present: ShardRanges) -> float:
        indices = self._next_records(unread, present, PREVIEWED_RECORDS)[0]
        if self.is_measured:
            return int(self.dataset.metadata(indices).tokens.sum()) / max(len(indices), 1)
        sizes = self.dataset.record_sizes(indices)
        return 0 if sizes is None else int(sizes.sum()) / max(len(indices), 1) / BYTES_PER_TOKEN

    def records_apart(self, unread: RecordRange, density: float) -> float:
        most = len(self.counts(unread.group.rule)) * unread.group.passes
        pools = min(2 << (most - 1).bit_length(), _MAX_POOLS_FOR_COPIES)
        return len(self.span(unread.group)) * density / pools if most > 1 else math.inf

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
        coming = self._coming(wanted.group, present, start, stop)
        sizes = None if self.is_measured or max_bytes == math.inf else self.dataset.record_sizes(coming.indices)
        if sizes is not None and (last := int(np.cumsum(sizes).searchsorted(max_bytes))) < len(sizes):
            fitting = coming.positions.searchsorted(coming.positions[last], "right")
            if fitting < len(sizes):
                stop, wanted = int(coming.positions[fitting]), wanted._replace(is_full=True)
                coming = self._coming(wanted.group, present, start, stop)
        positions, shards, indices, numbers, owed = coming
        wanted, rest = wanted._replace(stop=stop), RecordRange(wanted.group, stop)

        keys = (positions - start) * (KEYS // (stop - start))
        ids = hash_ids(positions + (numbers << INDEX_BITS), self._shuffle_key(wanted.group, "ids"))
        addresses = np.zeros((len(indices), 2), np.int64)
        addresses[:, 1] = indices
        if self.is_measured:
            measured = LoadedRecords(
                indices | self.slot << INDEX_BITS, self.dataset.metadata(indices), np.arange(len(ids)), len(ids)
            )
            samples = PoolSamples(*measured[:2], shards, keys, ids, addresses, addresses[:, 0])
        else:
            assert ranks is not None
            mine = even_part(len(indices), ranks.rank, ranks.size)
            measured = ranks.measure(self.slot, indices[mine.start : mine.stop].tolist())
            samples = self._by_sample(measured, shards, keys, ids, addresses)
        samples = samples if owed is None else samples.within(owed, measured.records)
        return ReadRange(wanted, samples, len(indices), measured.errors, rest)


def _count(offset: Offset) -> int:
    assert isinstance(offset, int)
    return offset


def hash_ids(values: np.ndarray, key: int) -> np.ndarray:
    """A hash of 62 bits for each value."""
    return (hash_integers(values, key) >> np.uint64(2)).view(np.int64)
