"""Reading a stream's lanes: of n lanes, each takes every n-th block of an order.

One rank reads a lane, but which one has no bearing on the records or their order.
"""

import hashlib
import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.online.blocks import raw_size
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.windows import Readers, Taken

# A lane's place: which of the shuffled blocks, and the offset in it. None once the lane has run out.
Place = list[int] | None


class LaneOrder(NamedTuple):
    """An order of `size` blocks, which `key` identifies. `block` gives the number of the one at a position, or -1."""

    key: Any
    size: int
    block: Callable[[int], int]


class _Lane:
    """An open lane. It looks one record ahead, so that its end is known with its last record."""

    def __init__(self, records: Generator[tuple[Any, list[int]], None, None], order: Any) -> None:
        self.records, self.order = records, order
        self.next: Any
        self.place: Place
        self.next, self.place = next(records, (None, None))

    def take(self, count: float, stop: Place = None, room: float = math.inf) -> tuple[list[tuple[int, Any]], int]:
        """Records, each with its block's position, until they fill `room`. With one, also their bytes."""
        taken: list[tuple[int, Any]] = []
        size = 0
        while len(taken) < count and self.place is not None and (stop is None or self.place < stop) and size < room:
            taken.append((self.place[0], self.next))
            size += raw_size(self.next.data) if room < math.inf else 0
            self.next, self.place = next(self.records, (None, None))
        return taken, size


class Lanes:
    """The lanes that this rank holds open. Reading is collective. `shares` is a split's part of the range 0 to 1."""

    def __init__(self, files: RecordFiles, shares: tuple[float, float]) -> None:
        self.files, self.shares = files, shares
        self._open: dict[tuple[Any, int], _Lane] = {}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].records.close()

    def read(
        self,
        order: LaneOrder,
        starts: list[Place],
        until: int | list[Place],
        readers: Readers,
        slot: int,
        room: float = math.inf,
    ) -> tuple[Taken, np.ndarray, list[Place]]:
        """A number of records, or those up to a place in each lane, lane after lane.

        Also gives each one's block position and address, as [records, 3], and the places after them.
        It ends early once a lane has filled its share of `room` bytes, which does not depend on who reads it.
        """
        places, sizes = list(starts), [0] * len(starts)
        mine: dict[int, list[tuple[int, Any]]] = {}
        is_full = False
        while (live := [lane for lane, place in enumerate(places) if place]) and sum(sizes) != until and not is_full:
            if isinstance(until, int):
                # The lanes that are furthest behind get the odd records.
                wanted = _shared(until - sum(sizes), sorted(live, key=lambda lane: places[lane] or []))
            else:
                wanted = {lane: (math.inf, until[lane]) for lane in live}
            share = room / len(wanted)
            for lane, size, read, held in self._read_round(
                order, places, wanted, readers, slot, (0, 1), order.key[0], share
            ):
                room, is_full = room - held, is_full or held >= share
                mine.setdefault(lane, []).extend(read)
                sizes[lane] += size
            if not isinstance(until, int):
                break
        firsts = np.cumsum([0, *sizes]).tolist()
        numbered = [entry for lane, read in mine.items() for entry in enumerate(read, firsts[lane])]
        own = np.array([(number, at, record.file, record.place) for number, (at, record) in numbered], np.int64)
        (found,) = readers.join(own.reshape(-1, 4))
        taken = measure_evenly([(number, record) for number, (_, record) in numbered], firsts[-1], readers, slot)
        return taken._replace(is_full=is_full), found[np.argsort(found[:, 0]), 1:], places

    def read_in_turn(
        self,
        order: LaneOrder,
        places: list[Place],
        turn: int,
        count: int,
        readers: Readers,
        slot: int,
        shard: tuple[int, int],
    ) -> tuple[list[tuple[int, Any]], int, int]:
        """Version 1 of the order: move `places` on by `count` records, of which lanes get the odd ones in turn.

        Gives those that were read here with their numbers, how many were read in all, and the next turn.
        """
        mine: list[tuple[int, Any]] = []
        total = 0
        while total < count and any(places):
            live = [lane % len(places) for lane in range(turn, turn + len(places)) if places[lane % len(places)]]
            turn = live[(count - total) % len(live)]
            for _, size, read, _ in self._read_round(order, places, _shared(count - total, live), readers, slot, shard):
                mine += enumerate((record for _, record in read), total)
                total += size
        return mine, total, turn

    def _read_round(
        self,
        order: LaneOrder,
        places: list[Place],
        wanted: Mapping[int, tuple[float, Place]],
        readers: Readers,
        slot: int,
        shard: tuple[int, int],
        name: str | None = None,
        room: float = math.inf,
    ) -> list[tuple[int, int, list[tuple[int, Any]], int]]:
        """Move `places` on by a count or to a stop. Gives each lane, its count, its records if read here, its bytes."""
        read, reports = {}, list[Any]()
        for lane, limits in wanted.items():
            place, kept = places[lane], (shard[0] if name is None else name, lane)
            if (slot + shard[0] + lane) % readers.size == readers.rank and place:
                # Out of the cache while it is read, so that a failed read is not mistaken for the lane's end.
                opened = self._open.pop(kept, None)
                if opened is None or (opened.order, opened.place) != (order.key, place):
                    opened = _Lane(self._records(order, shard, place, len(places)), order.key)
                read[lane], held = opened.take(*limits, room)
                self._open[kept] = opened
                reports.append([lane, len(read[lane]), opened.place, held])
        reports = sorted(report for rank in readers.gather(reports) for report in rank)
        for lane, _, place, _ in reports:
            places[lane] = place
        return [(lane, size, read.get(lane, []), held) for lane, size, _, held in reports]

    def _records(
        self, order: LaneOrder, shard: tuple[int, int], place: list[int], lanes: int
    ) -> Generator[tuple[Any, list[int]], None, None]:
        """A lane's records from `place` on, each with the place that gives it again."""
        part, parts = shard if len(self.files.blocks) < shard[1] else (0, 1)
        low, high = self.shares
        first, offset = place
        for position in range(first, order.size, lanes):
            block = order.block(position)
            for record, following in self.files.read_block(self.files.blocks[block], offset) if block >= 0 else ():
                if (low, high, parts) == (0, 1, 1):
                    yield record, [position, offset]
                else:
                    digest = hashlib.blake2b(b"%d %d" % (record.file, record.place), digest_size=12).digest()
                    share, number = int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:])
                    if low <= share < high and number % parts == part:
                        yield record, [position, offset]
                offset = following
            offset = 0


def _shared(count: int, lanes: list[int]) -> dict[int, tuple[float, Place]]:
    each, extra = divmod(count, len(lanes))
    return {lane: (each + (number < extra), None) for number, lane in enumerate(lanes) if each or number < extra}


def measure_evenly(numbered: list[tuple[int, Any]], total: int, readers: Readers, slot: int) -> Taken:
    """Share the records that were read evenly among all ranks, in the order of their numbers."""
    parcels: list[list[Any]] = [[] for _ in range(readers.size)]
    for number, record in numbered:
        parcels[number * readers.size // total].append([number, list(record)])
    arrived = sorted((entry for parcel in readers.swap(parcels) for entry in parcel), key=lambda entry: entry[0])
    return readers.measure(slot, [record for _, record in arrived])
