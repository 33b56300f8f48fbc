"""Records straight from files, in an order that a few positions describe.

Blocks are shuffled and dealt to lanes. A window takes equally from each lane, and is then shuffled itself.
One rank reads a lane, but which one has no bearing on the order.
"""

import copy
import hashlib
import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.budget import skip_limit
from hyper_parallel.data.dataset import Origin, RecordDataset, Shard
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_integer
from hyper_parallel.data.hash_split import HashSplit, load_own
from hyper_parallel.data.hashing import derive_seed, fingerprint, shuffled_order
from hyper_parallel.data.online import mending
from hyper_parallel.data.online.block import raw_size
from hyper_parallel.data.online.files import RecordFiles, identify_files
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.splits import SplitWeights, split_shares
from hyper_parallel.data.transform import UNNAMED, Transform
from hyper_parallel.data.windows import Order, Position, Readers, Taken, Window, count_skipped, shard_range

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


class StreamDataset(RecordDataset):
    """`interleave` is the number of lanes: how many blocks a shuffled window draws from, and how many ranks read."""

    hash_split: HashSplit | None = None

    def __init__(
        self,
        files: RecordFiles,
        transform: Callable[[Any], Any] | None,
        *,
        split: SplitWeights = None,
        split_name: str = "train",
        on_error: str = "raise",
        max_skipped: int = 1000,
        interleave: int = 16,
    ) -> None:
        check_integer("data.interleave", interleave, most=4096)
        self.files, self.transform, self.interleave = files, transform, interleave
        self.shares, self.split_name = split_shares(split, split_name), split_name
        self.max_skipped = skip_limit(on_error, max_skipped)
        self._transform = Transform(transform)
        self.declare_groups(transform)
        self._lanes: dict[tuple[Any, int], _Lane] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lanes": {}}

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].records.close()

    def fingerprint(self) -> str:
        return self._fingerprint(self._code())

    def _code(self) -> str:
        return self._transform.fingerprint() + str(self.hash_split or "")

    def former_fingerprints(self) -> dict[str, str]:
        return {self._fingerprint(UNNAMED): self.fingerprint()} if self._transform.was_unnamed else {}

    def _fingerprint(self, code: str) -> str:
        # Places are offsets into blocks, so the way that files are cut belongs to the data.
        blocks = len(self.files.blocks)
        return fingerprint(self.files.fingerprint(), code, self.shares, self.interleave, blocks)

    def load(self, items: Sequence[Any]) -> list[list[Any] | Exception]:
        return load_own(self.hash_split, self._transform, self.files.parse_each(items), items, self.files.where)

    def origin(self, item: Any) -> Origin:
        return self.files.origin(item)

    def address(self, item: Any) -> tuple[int, int]:
        return item[0], item[1]

    def origin_at(self, group: int, place: int) -> Origin:
        return self.origin((group, place))

    def origin_files(self) -> list[str | None]:
        return [file.path for file in self.files.files]

    def find_records(self, file: str | None, records: Sequence[int]) -> list[list[tuple[int, range]]]:
        number, files = self.origin_files().index(file), self.files
        blocks = files.blocks[slice(*self._first_blocks[number : number + 2])] if any(records) else []
        places = np.fromiter((raw.place for block in blocks for raw, _ in files.read_block(block)), np.int64)

        def number_at(at: int) -> int:
            return self.origin_at(number, int(places[at])).record

        def find(record: int) -> list[tuple[int, range]]:
            at = bisect_left(range(len(places)), record, key=number_at)
            return [(number, range(places[at], places[at] + 1))] if at < len(places) and number_at(at) == record else []

        return [find(record) if record else [(number, range(1 << 62))] for record in records]

    @cached_property
    def _first_blocks(self) -> list[int]:
        blocks, files = self.files.blocks, range(len(self.files.files) + 1)
        return [bisect_left(blocks, file, key=lambda block: block.file) for file in files]

    def list_shards(self) -> list[Shard]:
        # A split goes by each file's number, which changes when another comes or goes.
        sizes = np.diff(self._first_blocks).tolist() if self.shares == (0, 1) else []
        return [Shard(file.path, size) for file, size in zip(self.files.files, sizes, strict=False)]

    def identify_shards(self) -> list[str]:
        return identify_files(self.files, self._code(), self.list_shards())

    def list_archives(self) -> np.ndarray:
        return mending.list_archives(self.files)

    def before_mending(self, archives: np.ndarray) -> "StreamDataset | None":
        if (files := mending.before_mending(self.files, archives)) is None:
            return None
        former = copy.copy(self)
        former.files = files
        return former

    def windows(self, order: Order) -> "StreamWindows":
        return StreamWindows(self, order)

    def _blocks(self, shard: tuple[int, int]) -> range:
        """Shards share out the blocks; where there are too few, each looks at all and picks its records by hash."""
        count = len(self.files.blocks)
        return shard_range(count, *shard) if count >= shard[1] else range(count)

    def start(self, sampler: Sampler, shard: tuple[int, int] = (0, 1)) -> Position:
        lanes = min(self.interleave if sampler.shuffles else 1, len(self._blocks(shard)))
        return {"lanes": [[lane, 0] for lane in range(lanes)], "turn": 0, "at": 0}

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

    def take(
        self,
        position: Position,
        count: int,
        readers: Readers,
        sampler: Sampler,
        epoch: int,
        name: str = "",
        slot: int = 0,
        shard: tuple[int, int] = (0, 1),
    ) -> tuple[Taken, Position]:
        """The next `count` records, or all that are left, and the position after them. Collective."""
        blocks = self._blocks(shard)

        def block(at: int) -> int:
            return blocks[sampler.indices(np.array([at]), len(blocks), epoch, name)[0]]

        order = LaneOrder((name, epoch), len(blocks), block)
        places: list[Place] = list(position["lanes"])
        mine: list[tuple[int, Any]] = []
        turn, total = position["turn"], 0
        while total < count and any(places):
            live = [lane % len(places) for lane in range(turn, turn + len(places)) if places[lane % len(places)]]
            turn = live[(count - total) % len(live)]
            for _, size, read, _ in self._read_round(order, places, _shared(count - total, live), readers, slot, shard):
                mine += enumerate((record for _, record in read), total)
                total += size

        key = derive_seed(sampler.seed, name, epoch, position["at"])
        goes_to = shuffled_order(total, key) if sampler.shuffles else np.arange(total)
        taken = _measure([(int(goes_to[number]), record) for number, record in mine], total, readers, slot)
        return taken, {"lanes": places, "turn": turn, "at": position["at"] + total}

    def read_lanes(
        self,
        order: LaneOrder,
        starts: list[Place],
        until: int | list[Place],
        readers: Readers,
        slot: int,
        room: float = math.inf,
    ) -> tuple[Taken, np.ndarray, list[Place]]:
        """A number of records, or those up to a place in each lane, lane after lane. Collective.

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
        own = np.array([(number, at, *self.address(record)) for number, (at, record) in numbered], np.int64)
        (found,) = readers.join(own.reshape(-1, 4))
        taken = _measure([(number, record) for number, (_, record) in numbered], firsts[-1], readers, slot)
        return taken._replace(is_full=is_full), found[np.argsort(found[:, 0]), 1:], places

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
                opened = self._lanes.pop(kept, None)
                if opened is None or (opened.order, opened.place) != (order.key, place):
                    opened = _Lane(self._records(order, shard, place, len(places)), order.key)
                read[lane], held = opened.take(*limits, room)
                self._lanes[kept] = opened
                reports.append([lane, len(read[lane]), opened.place, held])
        reports = sorted(report for rank in readers.gather(reports) for report in rank)
        for lane, _, place, _ in reports:
            places[lane] = place
        return [(lane, size, read.get(lane, []), held) for lane, size, _, held in reports]


def _shared(count: int, lanes: list[int]) -> dict[int, tuple[float, Place]]:
    each, extra = divmod(count, len(lanes))
    return {lane: (each + (number < extra), None) for number, lane in enumerate(lanes) if each or number < extra}


def _measure(numbered: list[tuple[int, Any]], total: int, readers: Readers, slot: int) -> Taken:
    """Share the records that were read evenly among all ranks, in the order of their numbers."""
    parcels: list[list[Any]] = [[] for _ in range(readers.size)]
    for number, record in numbered:
        parcels[number * readers.size // total].append([number, list(record)])
    arrived = sorted((entry for parcel in readers.swap(parcels) for entry in parcel), key=lambda entry: entry[0])
    return readers.measure(slot, [record for _, record in arrived])


def has_ended(position: Position) -> bool:
    return not any(position["lanes"])


class StreamWindows:
    """The windows of one stream, in version 1 of the order."""

    exchanges = True

    def __init__(self, stream: StreamDataset, order: Order) -> None:
        self.stream, self.sampler, self.size = stream, order.sampler, order.window_size(exchanges=True)
        self.sampler.check_size(None)
        if self.sampler.data_sharding:
            raise ConfigError(
                "dataloader.data_sharding needs a dataset with a length. A stream's ranks already share the reading."
            )

    def start(self, epoch: int, previous: Position | None) -> Position:
        return {**self.stream.start(self.sampler), "skipped": 0}

    def window(self, epoch: int, position: Position, readers: Readers | None) -> Window:
        assert readers is not None
        taken, after = self.stream.take(position, self.size, readers, self.sampler, epoch)
        if not after["at"] and self.stream.shares != (0, 1):
            raise EmptySplitError(
                f"data.split gives {self.stream.split_name} no record. Raise its weight, or add data."
            )
        after["skipped"] = count_skipped(self.stream, position["skipped"], taken.errors, readers)
        return Window(taken.indices, taken.metadata, position, after, has_ended(after), len(taken.errors))

    def settings(self) -> dict[str, Any]:
        return {"packing.window": self.size}

    def step_settings(self) -> Any:
        return None

    def fingerprints(self) -> dict[str, str]:
        return {"data": self._fingerprint}

    @cached_property
    def _fingerprint(self) -> str:
        return self.stream.fingerprint()

    def resume(self, position: Position, fingerprints: Mapping[str, str]) -> None:
        """Any position of the same data will do."""
