"""Reading a range of a dataset that has a length."""

import math
import operator
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.hashing import derive_seed, spread
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.position import Offset, RecordRange, SelectionRule, ShardGroup, ShardRanges
from hyper_parallel.data.mixture.readers import BYTES_PER_TOKEN, KEYS, PoolSamples, ReadRange, SourceReader, hash_ids
from hyper_parallel.data.mixture.sweeps import OwedSpans, SweptRecords, count_owed, delay_of_copy
from hyper_parallel.data.permutation import INDEX_BITS, is_stratified, permute
from hyper_parallel.data.windows import LoadedRecords, ReadingGroup, even_part

PREVIEWED_RECORDS = 1024
# The positions that are searched for chosen records at once, which stay in the processor's cache.
_SCANNED = 1 << 16
# Chosen records are listed, and not searched for, if they are no more than these and no closer than this on average.
_MAX_LISTED, _MIN_LISTED_GAP = 1 << 21, 16
# Keeping copies apart divides a pass into no more pools than this, whatever the most repeated record would need.
_MAX_POOLS_FOR_COPIES = 64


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
            positions, shards, indices = self._present(group, present, np.arange(start, stop))
            return ComingRecords(positions, shards, indices)
        if not group.earlier:
            return ComingRecords(*self._chosen(group, present, start, stop))
        # Late in a pass most chosen records have been delivered, so they are judged a part at a time.
        step, found, spans = self._positions_for(group, 2 * _SCANNED), [np.empty((4, 0), np.int64)], []
        for first in range(start, max(stop, start + 1), step):
            chosen = self._chosen(group, present, first, min(first + step, stop))
            owed = self._count_owed(group, present, chosen[2]).of_copy(chosen[3])
            kept, records = np.unique(owed.records, return_inverse=True)
            spans.append(owed._replace(records=records + sum(part.shape[1] for part in found)))
            found.append(chosen[:, kept])
        positions, shards, indices, numbers = np.concatenate(found, axis=1)
        return ComingRecords(positions, shards, indices, numbers, OwedSpans(*np.concatenate(spans, axis=1)))

    def _positions_for(self, group: ShardGroup, count: int) -> int:
        """The positions in which a group's rule chooses `count` records on average."""
        return math.ceil(count * len(self.dataset) / max(self.estimate_records(group.rule) * group.passes, 1))

    def _chosen(self, group: ShardGroup, present: ShardRanges, start: int, stop: int) -> np.ndarray:
        """The first four columns of `ComingRecords` as [4, records], for all that the group's rule chooses."""
        size, parts = len(self.span(group)), [np.empty((4, 0), np.int64)]
        for number in range(len(self.counts(group.rule)) * group.passes):
            delay, least = int(delay_of_copy(number) * size), number // group.passes + 1
            for some in self._candidates(group, present, least, start - delay, stop - delay):
                positions, shards, indices = self._present(group, present, some)
                own = np.flatnonzero(self.copies(group.rule, indices) >= least)
                positions = (positions[own] + delay) % size if delay else positions[own]
                parts.append(np.stack([positions, shards[own], indices[own], np.full(len(own), number)]))
        found = np.concatenate(parts, axis=1)
        return found[:, np.argsort(found[0], kind="stable")] if found[3].any() else found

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
        step, parts, stop = self._positions_for(group, count + count // 8), list[ComingRecords](), start
        while not parts or (stop < size and sum(len(part.indices) for part in parts) <= count):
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
