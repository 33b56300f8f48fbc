"""Records straight from files, in an order that a few positions describe.

Blocks are shuffled and dealt to lanes. A window takes equally from each lane, and is then shuffled itself.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Origin, RecordDataset, Shard
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_integer
from hyper_parallel.data.hashing import derive_seed, fingerprint, shuffled_order
from hyper_parallel.data.online.files import RecordFiles, before_mending, identify_files, list_archives
from hyper_parallel.data.online.lanes import LaneOrder, Lanes, Place, measure_evenly
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.splits import HashSplit, SplitWeights, split_shares
from hyper_parallel.data.transform import UNNAMED, Transform, skip_limit
from hyper_parallel.data.windows import Order, Position, Readers, Taken, Window, count_skipped, shard_range


class StreamDataset(RecordDataset):
    """Raw files with a transform, read with no pass over them first.

    interleave: the number of lanes, which is how many blocks a shuffled window draws from, and how many ranks read.
    split: it assigns each record by a hash of its file's number and its place there, so every split scans all files.
    """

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lanes"}

    @cached_property
    def lanes(self) -> Lanes:
        """This process's open files, which a copy does not share."""
        return Lanes(self.files, self.shares)

    def close(self) -> None:
        self.lanes.close()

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
        return self._transform.load(self.files.parse_each(items), items, self.files.where, self.hash_split)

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
        return list_archives(self.files)

    def before_mending(self, archives: np.ndarray) -> "StreamDataset | None":
        if (files := before_mending(self.files, archives)) is None:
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
        mine, total, turn = self.lanes.read_in_turn(order, places, position["turn"], count, readers, slot, shard)
        key = derive_seed(sampler.seed, name, epoch, position["at"])
        goes_to = shuffled_order(total, key) if sampler.shuffles else np.arange(total)
        taken = measure_evenly([(int(goes_to[number]), record) for number, record in mine], total, readers, slot)
        return taken, {"lanes": places, "turn": turn, "at": position["at"] + total}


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
