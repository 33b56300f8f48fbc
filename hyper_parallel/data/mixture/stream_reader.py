"""Reading a range of a stream, whose blocks are shuffled and dealt to lanes.

A stream cannot look a record up a second time. Under `repeats` its files are therefore read in several rounds, each
in the same order, and a record's copies come in different rounds.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.mixture.position import (
    Offset,
    RecordRange,
    Rounds,
    SelectionRule,
    ShardGroup,
    ShardRanges,
)
from hyper_parallel.data.mixture.readers import BYTES_PER_TOKEN, KEYS, ReadRange, SourceReader, hash_ids
from hyper_parallel.data.mixture.sweeps import OwedSpans, SweptRecords, count_owed, delay_of_copy
from hyper_parallel.data.online.blocks import FileBlock, RawRecord, raw_size
from hyper_parallel.data.online.lanes import LaneOrder, PlacedRecords
from hyper_parallel.data.windows import ReadingGroup

# The records of a lane that are judged at once.
_JUDGED_RECORDS, _JUDGED_BYTES = 1024, 4 << 20
# Copies are spread over as many rounds as the first records need, up to this. Further ones get a round each.
_MAX_SHARED_ROUNDS = 16
_POOLS_IN_ROUND = 3


class ChosenRecord(NamedTuple):
    """A `RawRecord`, and the start, stop and copies of each of its `OwedSpans` that come in this round."""

    file: int
    place: int
    data: Any
    spans: list[list[int]]


class StreamReader(SourceReader):
    """Reads a stream. An offset is a place in each lane."""

    unit = "blocks"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_copies: dict[SelectionRule, np.ndarray] = {}

    def first_copies(self, rule: SelectionRule) -> np.ndarray:
        """The copies of each of the stream's `first_records`."""
        if rule not in self._first_copies:
            files, left, found = self.dataset.files, len(self.dataset.first_records.records), [np.ones(0, np.int64)]
            for block in files.blocks:
                if not left:
                    break
                if records := [record for record, _ in islice(files.read_block(block), left)]:
                    found.append(self._copies(block, records, rule))
                    left -= len(records)
            self._first_copies[rule] = np.concatenate(found)
        return self._first_copies[rule]

    def _copies(self, block: FileBlock, records: list[RawRecord], rule: SelectionRule) -> np.ndarray:
        return self.selection(rule).copies(block, records) if any(rule) else np.ones(len(records), np.int64)

    def _splits_by_hash(self, group: ShardGroup) -> bool:
        """Whether there are fewer blocks than ranks, so that each rank scans all and picks its records by a hash."""
        return self.table.size_of(group.shards) < group.part[1]

    def span(self, group: ShardGroup) -> range:
        return range(self.table.size_of(group.shards)) if self._splits_by_hash(group) else super().span(group)

    def begin(self, group: ShardGroup) -> RecordRange:
        most = int(self.first_copies(group.rule).max(initial=1)) if group.rule.repeats else 1
        shared = min(most * group.passes, _MAX_SHARED_ROUNDS)
        return RecordRange(group._replace(rounds=Rounds(0, shared, shared)), self._first_places(group))

    def _first_places(self, group: ShardGroup) -> Offset:
        lanes = min(self.dataset.interleave if self.sampler.shuffles else 1, len(self.span(group)))
        return tuple((lane, 0) for lane in range(lanes))

    def count_unread(self, unread: RecordRange, fraction: float) -> int:
        blocks, lanes, rounds = len(self.span(unread.group)), _lanes(unread.start), unread.group.rounds
        in_round = sum(len(range(place[0], blocks, len(lanes))) for place in lanes if place)
        return in_round + blocks * (rounds.total - rounds.current - 1)

    def estimate_records(self, rule: SelectionRule) -> float:
        first = self.dataset.first_records
        if not (any(rule) and first.records):
            return first.total
        # Only a whole pass can show that nothing is chosen.
        return first.total * max(int(self.first_copies(rule).sum()), 0.5) / len(first.records)

    def guess_length(self, unread: RecordRange, present: ShardRanges) -> float:
        records = self.dataset.first_records.records
        return sum(raw_size(record.data) for record in records) / max(len(records), 1) / BYTES_PER_TOKEN

    def records_apart(self, unread: RecordRange, density: float) -> float:
        group = unread.group
        if group.rounds.total == 1:
            return math.inf
        share = len(self.span(group)) / self.table.size_of(self.table.present)
        share /= group.part[1] if self._splits_by_hash(group) else 1
        return self.estimate_records(group.rule) * group.passes * share / group.rounds.shared / _POOLS_IN_ROUND

    def record_keys(self, group: ShardGroup, present: ShardRanges, addresses: np.ndarray) -> np.ndarray:
        files, places = addresses.T
        # A file's number changes as others come and go, and its shard's does not.
        shards = self.table.numbers_of(self.table.present)[files] if self.table.is_by_file else files
        return hash_ids(hash_ids(shards, 0) + places, 0)

    def lane_order(self, group: ShardGroup, present: ShardRanges) -> LaneOrder:
        def block_at(position: int) -> int:
            return int(self._locate(group, present, np.array([position]))[1][0])

        hashed_part = group.part if self._splits_by_hash(group) else (0, 1)
        first_reader = self.slot + group.part[0]
        key = group._replace(rounds=group.rounds._replace(total=1)), present
        choose = partial(self._choose, group, present) if group.chooses else None
        return LaneOrder(group.name, key, len(self.span(group)), block_at, first_reader, hashed_part, choose)

    def _choose(self, group: ShardGroup, present: ShardRanges, lane: PlacedRecords) -> PlacedRecords:
        """Those of a lane's records that have a copy in the group's round."""
        with closing(lane):
            for batch in _batches(lane):
                records, places = map(list, zip(*batch, strict=True))
                owed = self._owed_in_round(group, present, records, np.array(places, np.int64))
                spans: dict[int, list[list[int]]] = {}
                for number, *span in np.stack(owed, axis=1).tolist():
                    spans.setdefault(number, []).append(span)
                for number, own in spans.items():
                    file, place, data = records[number]
                    yield ChosenRecord(file, place, data, own), places[number]

    def _owed_in_round(
        self, group: ShardGroup, present: ShardRanges, records: list[RawRecord], places: np.ndarray
    ) -> OwedSpans:
        """The records are of one block. `places` has that block's position and their offsets, as [records, 2]."""
        keys = self.record_keys(group, present, np.array([record[:2] for record in records], np.int64))
        number, swept = self._locate(group, present, places[:1, 0])[1], []
        copies = cache(partial(self._copies, self.dataset.files.blocks[int(number[0])], records))
        for ended, stop in group.ended_sweeps():
            position, lanes = int(self._positions_of(ended, present, number)[0]), _lanes(stop)
            reached, offset = lanes[position % len(lanes)] or (math.inf, 0)
            is_passed = (position < reached) | ((position == reached) & (places[:, 1] < offset))
            has_read = partial(_has_read, ended.rounds, self._first_rounds(ended, keys), is_passed)
            swept.append(SweptRecords(copies(ended.rule), keys, has_read))
        current, _, shared = group.rounds
        numbers = np.full(len(keys), current)
        if current < shared:
            numbers = _copies_by_delay(shared)[(current - self._first_rounds(group, keys)) % shared]
        return count_owed(group, swept, copies(group.rule)).of_copy(numbers)

    def _first_rounds(self, group: ShardGroup, keys: np.ndarray) -> np.ndarray:
        """The round of each record's first copy, so that every shared round is an even sample of the pass."""
        return hash_ids(keys, self._shuffle_key(group, "rounds")) % group.rounds.shared

    def read(
        self,
        wanted: RecordRange,
        present: ShardRanges,
        ranks: ReadingGroup | None,
        count: int = 0,
        max_bytes: float = math.inf,
    ) -> ReadRange:
        assert ranks is not None
        group, starts, rounds = wanted.group, _lanes(wanted.start), wanted.group.rounds
        until = count if wanted.stop is None else _lanes(wanted.stop)
        order = self.lane_order(group, present)
        measured, places, stops, mine = self.dataset.lanes.read(order, starts, until, ranks, self.slot, max_bytes)
        positions, addresses = places[:, 0], places[:, 1:]
        ids = hash_ids(hash_ids(positions, self._shuffle_key(group, "ids")) + addresses[:, 1], rounds.current)
        keys = ids % KEYS
        if not self.sampler.shuffles:
            keys = (positions - starts[0][0]) << 32 | np.arange(len(ids)) - positions.searchsorted(positions)
        samples = self._by_sample(measured, self._locate(group, present, positions)[0], keys, ids, addresses)
        if group.chooses:
            own = np.array([(number, *span) for number, record in mine for span in record.spans], np.int64)
            (spans,) = ranks.join(own.reshape(-1, 4))
            owed = OwedSpans(*spans[np.argsort(spans[:, 0], kind="stable")].T)
            rounds = rounds._replace(total=max(rounds.total, int(owed.copies.max(initial=0))))
            samples = samples.within(owed, measured.records) if group.earlier else samples
        rest = RecordRange(group._replace(rounds=rounds), stops)
        if not any(stops) and rounds.current + 1 < rounds.total:
            following = rounds._replace(current=rounds.current + 1)
            rest = RecordRange(group._replace(rounds=following), self._first_places(group))
        wanted = wanted._replace(stop=stops, is_full=wanted.is_full or measured.is_full)
        return ReadRange(wanted, samples, measured.size, measured.errors, rest)


def _copies_by_delay(shared: int) -> np.ndarray:
    """Which copy of a record comes in each of the shared rounds, counted from that of its first copy."""
    return np.argsort([delay_of_copy(number) for number in range(shared)])


def _has_read(rounds: Rounds, firsts: np.ndarray, is_passed: np.ndarray, number: int, which: np.ndarray) -> np.ndarray:
    """`SweptRecords.has_read`. `is_passed` marks the records that the sweep had come by in its current round."""
    due: Any = number
    if number < rounds.shared:
        due = (firsts[which] + _copies_by_delay(rounds.shared).tolist().index(number)) % rounds.shared
    return due < rounds.current + is_passed[which]


def _batches(lane: Iterable[Any]) -> Iterator[list[Any]]:
    """A lane's entries, a few of one block at a time."""
    for _, entries in groupby(lane, lambda entry: entry[1][0]):
        batch, size = [], 0
        for entry in entries:
            batch.append(entry)
            size += raw_size(entry[0].data)
            if len(batch) == _JUDGED_RECORDS or size >= _JUDGED_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _lanes(offset: Offset) -> tuple[Any, ...]:
    assert isinstance(offset, tuple)
    return offset
