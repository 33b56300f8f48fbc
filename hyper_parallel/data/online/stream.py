"""Records straight from files, in an order that a few positions describe.

Blocks are shuffled and dealt to lanes. A window takes equally from each lane, and is then shuffled itself.
One rank reads a lane, but which one has no bearing on the order.
"""

import hashlib
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.budget import skip_limit
from hyper_parallel.data.dataset import Origin, RecordDataset
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_integer
from hyper_parallel.data.hashing import derive_seed, fingerprint, shuffled_order
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.splits import SplitWeights, split_shares
from hyper_parallel.data.transform import UNNAMED, Transform
from hyper_parallel.data.windows import Order, Position, Readers, Taken, Window, count_skipped, shard_range

# A lane's place: which of the shuffled blocks, and the offset in it. None once the lane has run out.
Place = list[int] | None


class _Lane:
    """An open lane. It looks one record ahead, so that its end is known with its last record."""

    def __init__(self, records: Generator[tuple[Any, list[int]], None, None], epoch: int, name: str) -> None:
        self.records, self.order = records, (epoch, name)
        self.next: Any
        self.place: Place
        self.next, self.place = next(records, (None, None))

    def take(self, count: int) -> list[Any]:
        taken: list[Any] = []
        while len(taken) < count and self.place is not None:
            taken.append(self.next)
            self.next, self.place = next(self.records, (None, None))
        return taken


class StreamDataset(RecordDataset):
    """`interleave` is the number of lanes: how many blocks a shuffled window draws from, and how many ranks read."""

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
        self._lanes: dict[tuple[int, int], _Lane] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lanes": {}}

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].records.close()

    def fingerprint(self) -> str:
        return self._fingerprint(self._transform.fingerprint())

    def former_fingerprints(self) -> dict[str, str]:
        return {self._fingerprint(UNNAMED): self.fingerprint()} if self._transform.was_unnamed else {}

    def _fingerprint(self, code: str) -> str:
        # Places are offsets into blocks, so the way that files are cut belongs to the data.
        blocks = len(self.files.blocks)
        return fingerprint(self.files.fingerprint(), code, self.shares, self.interleave, blocks)

    def load(self, items: Sequence[Any]) -> list[list[Any] | Exception]:
        return self._transform.load(self.files.parse_each(items), items, self.files.where)

    def origin(self, item: Any) -> Origin:
        return self.files.origin(item)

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
        self, sampler: Sampler, epoch: int, name: str, shard: tuple[int, int], place: list[int], lanes: int
    ) -> Generator[tuple[Any, list[int]], None, None]:
        """A lane's records from `place` on, each with the place that gives it again."""
        blocks = self._blocks(shard)
        part, parts = shard if len(self.files.blocks) < shard[1] else (0, 1)
        low, high = self.shares
        first, offset = place
        for position in range(first, len(blocks), lanes):
            block = self.files.blocks[blocks[sampler.indices(np.array([position]), len(blocks), epoch, name)[0]]]
            for record, following in self.files.read_block(block, offset):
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
        places: list[Place] = list(position["lanes"])
        mine: list[tuple[int, Any]] = []
        turn, total = position["turn"], 0
        while total < count and any(places):
            live = [lane % len(places) for lane in range(turn, turn + len(places)) if places[lane % len(places)]]
            each, extra = divmod(count - total, len(live))
            turn, read = live[extra], {}
            for number, lane in enumerate(live):
                place = places[lane]
                if (slot + shard[0] + lane) % readers.size == readers.rank and place and each + (number < extra):
                    # Out of the cache while it is read, so that a failed read is not mistaken for the lane's end.
                    opened = self._lanes.pop((shard[0], lane), None)
                    if opened is None or (opened.order, opened.place) != ((epoch, name), place):
                        opened = _Lane(self._records(sampler, epoch, name, shard, place, len(places)), epoch, name)
                    read[lane] = opened.take(each + (number < extra))
                    self._lanes[shard[0], lane] = opened
            reports = readers.gather([[lane, len(read[lane]), self._lanes[shard[0], lane].place] for lane in read])
            for lane, size, place in sorted(report for rank in reports for report in rank):
                mine += enumerate(read.get(lane, ()), total)
                places[lane], total = place, total + size

        key = derive_seed(sampler.seed, name, epoch, position["at"])
        goes_to = shuffled_order(total, key) if sampler.shuffles else np.arange(total)
        readers_of = (goes_to * readers.size // max(total, 1)).tolist()
        parcels: list[list[Any]] = [[] for _ in range(readers.size)]
        for number, record in mine:
            parcels[readers_of[number]].append([int(goes_to[number]), list(record)])
        arrived = sorted((entry for parcel in readers.swap(parcels) for entry in parcel), key=lambda entry: entry[0])
        taken = readers.measure(slot, [record for _, record in arrived])
        return taken, {"lanes": places, "turn": turn, "at": position["at"] + total}


def has_ended(position: Position) -> bool:
    return not any(position["lanes"])


class StreamWindows:
    """The windows of one stream."""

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
