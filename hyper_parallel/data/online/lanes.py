"""Reading a stream's lanes. Of n lanes, each takes every n-th block of a shuffled order.

One rank reads a lane, but which rank that is has no bearing on the records or their order.
"""

import hashlib
import math
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.online.blocks import raw_size
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.windows import LoadedRecords, ReadingGroup

# Where a lane stands: a position among the shuffled blocks, and an offset in that block. None once it has ended.
Place = tuple[int, int] | None
# How far to read a lane: a number of records, and a place to stop at.
Limit = tuple[float, Place]
# A lane's records, each with the place that gives it again.
PlacedRecords = Generator[tuple[Any, Place], None, None]


class LaneOrder(NamedTuple):
    """An order of `size` blocks.

    name: orders of one name follow each other, so a new one closes the lanes of the last.
    key: differs between any two orders.
    block_at: gives the number of the block at a position, or -1 if that block is gone.
    first_reader: the rank, modulo their number, that reads lane 0.
    hashed_part: (part, parts), to keep only the records whose hash falls in that part.
    choose: leaves out some of a lane's records. It may add fields to the others, which stay on the rank that read them.
    """

    name: str
    key: Hashable
    size: int
    block_at: Callable[[int], int]
    first_reader: int = 0
    hashed_part: tuple[int, int] = (0, 1)
    choose: Callable[[PlacedRecords], PlacedRecords] | None = None


class LaneReading(NamedTuple):
    """What one lane gave. Only the rank that read it has the `records`, each with its block's position."""

    lane: int
    size: int
    raw_bytes: int
    records: list[tuple[int, Any]]


class _OpenLane:
    """It looks one record ahead, so that its end is known with its last record."""

    def __init__(self, records: PlacedRecords, order_key: Hashable) -> None:
        self.records, self.order_key = records, order_key
        self.next: Any
        self.place: Place
        self.next, self.place = next(records, (None, None))

    def take(self, count: float, stop: Place, max_bytes: float) -> tuple[list[tuple[int, Any]], int]:
        """Records with their blocks' positions, and their bytes, which are counted only under a finite limit."""
        taken: list[tuple[int, Any]] = []
        size = 0
        while len(taken) < count and self.place and (stop is None or self.place < stop) and size < max_bytes:
            taken.append((self.place[0], self.next))
            size += raw_size(self.next.data) if max_bytes < math.inf else 0
            self.next, self.place = next(self.records, (None, None))
        return taken, size


class Lanes:
    """The lanes that this rank holds open. Reading is a collective. `shares` is a split's part of the range 0 to 1.

    by_file: a record's split does not depend on its file's number.
    """

    def __init__(self, files: RecordFiles, shares: tuple[float, float], by_file: bool) -> None:
        self.files, self.shares, self._by_file = files, shares, by_file
        self._open: dict[tuple[str, int], _OpenLane] = {}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].records.close()

    def read(
        self,
        order: LaneOrder,
        starts: Sequence[Place],
        until: int | Sequence[Place],
        ranks: ReadingGroup,
        slot: int,
        max_bytes: float = math.inf,
    ) -> tuple[LoadedRecords, np.ndarray, tuple[Place, ...], list[tuple[int, Any]]]:
        """Read and measure a number of records, or those up to a place in each lane. They come lane after lane.

        Also returns each record's block position and address, as [records, 3], the places after them, and the
        records that this rank read, each with its number.
        The reading ends early once a lane has filled its share of `max_bytes`, whichever rank reads it.
        """
        places, sizes = list(starts), [0] * len(starts)
        mine: dict[int, list[tuple[int, Any]]] = {}
        is_full = False
        while (live := [lane for lane, place in enumerate(places) if place]) and sum(sizes) != until and not is_full:
            if isinstance(until, int):
                # The lanes that are furthest behind get the odd records.
                wanted = share_among(until - sum(sizes), sorted(live, key=lambda lane: places[lane] or ()))
            else:
                wanted = {lane: (math.inf, until[lane]) for lane in live}
            bytes_each = max_bytes / len(wanted)
            for reading in self.read_round(order, places, wanted, ranks, bytes_each):
                max_bytes, is_full = max_bytes - reading.raw_bytes, is_full or reading.raw_bytes >= bytes_each
                mine.setdefault(reading.lane, []).extend(reading.records)
                sizes[reading.lane] += reading.size
            if not isinstance(until, int):
                break
        firsts = np.cumsum([0, *sizes]).tolist()
        numbered = [entry for lane, read in mine.items() for entry in enumerate(read, firsts[lane])]
        own = np.array([(number, at, record.file, record.place) for number, (at, record) in numbered], np.int64)
        (found,) = ranks.join(own.reshape(-1, 4))
        records = [(number, record) for number, (_, record) in numbered]
        measured = _measure_evenly(records, firsts[-1], ranks, slot)
        return measured._replace(is_full=is_full), found[np.argsort(found[:, 0]), 1:], tuple(places), records

    def read_round(
        self,
        order: LaneOrder,
        places: list[Place],
        wanted: Mapping[int, Limit],
        ranks: ReadingGroup,
        max_bytes: float = math.inf,
    ) -> list[LaneReading]:
        """Read each wanted lane up to its limit or to `max_bytes`, and move its entry of `places` on."""
        read, reports = {}, list[Any]()
        for lane, limit in wanted.items():
            place = places[lane]
            if (order.first_reader + lane) % ranks.size == ranks.rank and place:
                # It is out of the cache while it is read, so that a failed read is not mistaken for the lane's end.
                opened = self._open.pop((order.name, lane), None)
                if opened is None or (opened.order_key, opened.place) != (order.key, place):
                    records = self._records(order, place, len(places))
                    opened = _OpenLane(order.choose(records) if order.choose else records, order.key)
                read[lane], raw_bytes = opened.take(*limit, max_bytes)
                self._open[order.name, lane] = opened
                reports.append([lane, len(read[lane]), list(opened.place or ()), raw_bytes])
        reports = sorted(report for rank in ranks.gather(reports) for report in rank)
        for lane, _, place, _ in reports:
            places[lane] = (place[0], place[1]) if place else None
        return [LaneReading(lane, size, raw_bytes, read.get(lane, [])) for lane, size, _, raw_bytes in reports]

    def _records(self, order: LaneOrder, place: tuple[int, int], lanes: int) -> PlacedRecords:
        """A lane's records from `place` on."""
        (part, parts), (low, high) = order.hashed_part, self.shares
        first, offset = place
        for position in range(first, order.size, lanes):
            block = order.block_at(position)
            for record, following in self.files.read_block(self.files.blocks[block], offset) if block >= 0 else ():
                if (low, high, parts) == (0, 1, 1):
                    yield record, (position, offset)
                else:
                    first_key = raw_size(record.data) if self._by_file else record.file
                    digest = hashlib.blake2b(b"%d %d" % (first_key, record.place), digest_size=12).digest()
                    share, number = int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:])
                    if low <= share < high and number % parts == part:
                        yield record, (position, offset)
                offset = following
            offset = 0


def share_among(count: int, lanes: list[int]) -> dict[int, Limit]:
    """Limits that share `count` records evenly among the lanes. The first ones get the odd records."""
    each, extra = divmod(count, len(lanes))
    return {lane: (each + (number < extra), None) for number, lane in enumerate(lanes) if each or number < extra}


def _measure_evenly(numbered: list[tuple[int, Any]], total: int, ranks: ReadingGroup, slot: int) -> LoadedRecords:
    """Share the records that were read evenly among all ranks, in the order of their numbers, and measure them."""
    parcels: list[list[Any]] = [[] for _ in range(ranks.size)]
    for number, record in numbered:
        parcels[number * ranks.size // total].append([number, list(record[:3])])
    arrived = sorted((entry for parcel in ranks.swap(parcels) for entry in parcel), key=lambda entry: entry[0])
    return ranks.measure(slot, [record for _, record in arrived])
