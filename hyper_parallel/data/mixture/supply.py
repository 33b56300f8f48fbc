"""A source's records, a lot at a time.

A cohort is the shards that are shuffled together in a pass: those that it began with, or some that were appended
since. A lot is a stretch of a cohort's order. It gives the same records again whichever other shards are gone.
"""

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
from hyper_parallel.data.mixture.exclusion import Documents, identify
from hyper_parallel.data.mixture.leg import Ranges, from_ranges
from hyper_parallel.data.mixture.shards import Listing, ShardTable
from hyper_parallel.data.mixture.strata import is_stratified, stratified
from hyper_parallel.data.online.lanes import LaneOrder
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.permutation import INDEX_BITS
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import Readers, Taken, take_indices

# The keys of a shuffled pool lie below this.
KEYS = 1 << 40

# A cohort holds `shards`, the `name` and `epoch` of its shuffle, and the `start` of what is left. A lot has a `stop`.
Lot = dict[str, Any]


class Records(NamedTuple):
    """A lot's samples, with each one's shard, key in the lot, lasting id and address."""

    indices: np.ndarray
    metadata: Metadata
    shards: np.ndarray
    keys: np.ndarray
    ids: np.ndarray
    addresses: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["Records"]) -> "Records":
        if len(parts) == 1:
            return parts[0]
        indices, metadata, *columns = zip(*parts, strict=True)
        return cls(np.concatenate(indices), Metadata.concatenate(metadata), *map(np.concatenate, columns))


class Supply(ABC):
    """`option` names the source in messages, and `slot` in indices."""

    def __init__(self, dataset: Any, size: int, name: str | None, slot: int, sampler: Sampler) -> None:
        self.dataset, self.slot, self.sampler = dataset, slot, sampler
        self.name, self.option = name, "data" if name is None else f"data.sources.{name}"
        self.is_measured = isinstance(dataset, MeasuredDataset)
        # A sampler of the user's means its order as it gives it.
        self.spreads = sampler.shuffles and type(sampler).indices is Sampler.indices
        self.table = ShardTable(Listing(dataset, size))
        self.max_passes, entries = dataset.source_limits
        self.exclude = [entry for entry in entries if name is None or entry.source in (None, name)]
        self._excluded: dict[str, Documents] = {}

    @cached_property
    def exclusion(self) -> list[Any]:
        return identify(self.exclude)

    def excluded(self, known: list[Any]) -> Documents:
        """By the list as it is, or as it was before more was added to it."""
        count, digest = known
        if digest not in self._excluded:
            if identify(self.exclude[:count]) != known:
                raise StateError(f"At that step {self.option}.exclude was another list, of {count:,}. Give that one.")
            self._excluded[digest] = Documents(self.dataset, self.exclude[:count])
        return self._excluded[digest]

    def size_of(self, cohort: Lot) -> int:
        return sum(int(self.table.sizes[first:stop].sum()) for first, stop in cohort["shards"])

    def _locate(self, cohort: Lot, present: Ranges, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each of a cohort's records or blocks, and its number in the dataset; -1 where that is gone."""
        numbers = np.array(from_ranges(cohort["shards"]))
        sizes, firsts = self.table.sizes[numbers], self.table.firsts[numbers]
        is_present = np.isin(numbers, from_ranges(present))
        if (is_present & (firsts < 0)).any():
            raise StateError(f"At that step {self.option} had shards that it lacks now. Give its path as it was then.")
        starts = np.cumsum(sizes) - sizes
        which = starts.searchsorted(units, "right") - 1 if len(numbers) > 1 else np.zeros(len(units), np.int64)
        found = units + (firsts - starts)[which]
        return numbers[which], found if is_present.all() else np.where(is_present[which], found, -1)

    def _describe(self, taken: Taken, *by_record: np.ndarray) -> Records:
        if self.is_measured:
            return Records(taken.indices | self.slot << INDEX_BITS, taken.metadata, *by_record)
        shards, keys, ids, addresses = (column[taken.records] for column in by_record)
        several = np.bincount(taken.records)[taken.records] > 1
        numbers = np.arange(len(ids)) - taken.records.searchsorted(taken.records)
        ids = np.where(several, _hash(ids + numbers, 0), ids)
        if self.spreads:
            keys = np.where(several, ids % KEYS, keys)
        return Records(taken.indices, taken.metadata, shards, keys, ids, addresses)

    @abstractmethod
    def begin(self, cohort: Lot) -> Any:
        """The start of its order."""

    @abstractmethod
    def left(self, cohort: Lot, part: float) -> int:
        """How many records or blocks are left of the first `part` of it."""

    @abstractmethod
    def read(
        self, lot: Lot, present: Ranges, readers: Readers | None, count: int = 0, room: float = math.inf
    ) -> tuple[Records, Taken, Any]:
        """A lot's records, or a cohort's next `count` up to `room` bytes, and where they stop. Collective."""


class SizedSupply(Supply):
    """A dataset that has a length."""

    def begin(self, cohort: Lot) -> int:
        return 0

    def left(self, cohort: Lot, part: float) -> int:
        return max(round(self.size_of(cohort) * part), part > 0, cohort["start"]) - cohort["start"]

    def _order(self, lot: Lot, present: Ranges, stop: int) -> list[np.ndarray]:
        positions, size, sampler = np.arange(lot["start"], stop), self.size_of(lot), self.sampler
        if self.spreads and self.is_measured and sampler.strata and is_stratified(size, sampler.strata):
            units = stratified(positions, size, sampler.strata, derive_seed(sampler.seed, lot["name"], lot["epoch"]))
        else:
            units = np.asarray(sampler.indices(positions, size, lot["epoch"], lot["name"]), np.int64)
        shards, indices = self._locate(lot, present, units)
        return [column[indices >= 0] for column in (positions, shards, indices)]

    def probe(self, cohort: Lot, present: Ranges, count: int) -> Metadata:
        """Of a measured cohort's next records."""
        return self.dataset.metadata(self._order(cohort, present, cohort["start"] + count)[2])

    def read(
        self, lot: Lot, present: Ranges, readers: Readers | None, count: int = 0, room: float = math.inf
    ) -> tuple[Records, Taken, int]:
        start, stop = lot["start"], lot.get("stop", lot["start"] + count)
        positions, shards, indices = self._order(lot, present, stop)
        sizes = None if self.is_measured or room == math.inf else self.dataset.record_sizes(indices)
        fitting = len(indices) if sizes is None else int(np.cumsum(sizes).searchsorted(room)) + 1
        if is_full := fitting < len(indices):
            stop, positions, shards, indices = (
                int(positions[fitting]),
                positions[:fitting],
                shards[:fitting],
                indices[:fitting],
            )
        taken = take_indices(self.dataset, self.slot, indices, readers)._replace(is_full=is_full)
        addresses = np.zeros((len(indices), 2), np.int64)
        addresses[:, 1] = indices
        ids = _hash(positions, derive_seed(self.sampler.seed, lot["name"], lot["epoch"], "ids"))
        return (
            self._describe(taken, shards, (positions - start) * (KEYS // (stop - start)), ids, addresses),
            taken,
            stop,
        )


class StreamSupply(Supply):
    """A stream. A place in its order is one for each lane."""

    def begin(self, cohort: Lot) -> list[list[int]]:
        lanes = min(self.dataset.interleave if self.sampler.shuffles else 1, self.size_of(cohort))
        return [[lane, 0] for lane in range(lanes)]

    def left(self, cohort: Lot, part: float) -> int:
        blocks, lanes = self.size_of(cohort), cohort["start"]
        return sum(len(range(place[0], blocks, len(lanes))) for place in lanes if place)

    def read(
        self, lot: Lot, present: Ranges, readers: Readers | None, count: int = 0, room: float = math.inf
    ) -> tuple[Records, Taken, Any]:
        assert readers is not None
        sampler, blocks = self.sampler, self.size_of(lot)

        def locate(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            units = np.asarray(sampler.indices(positions, blocks, lot["epoch"], lot["name"]), np.int64)
            return self._locate(lot, present, units)

        order = LaneOrder(
            (lot["name"], lot["epoch"], lot["shards"], present), blocks, lambda at: int(locate(np.array([at]))[1][0])
        )
        taken, places, stops = self.dataset.lanes.read(
            order, lot["start"], lot.get("stop", count), readers, self.slot, room
        )
        positions, addresses = places[:, 0], places[:, 1:]
        ids = _hash(_hash(positions, derive_seed(sampler.seed, lot["name"], lot["epoch"], "ids")) + places[:, 2], 0)
        keys = ids % KEYS
        if not sampler.shuffles:
            keys = (positions - lot["start"][0][0]) << 32 | np.arange(len(ids)) - positions.searchsorted(positions)
        return self._describe(taken, locate(positions)[0], keys, ids, addresses), taken, stops


def open_supply(dataset: Dataset, name: str | None, slot: int, sampler: Sampler) -> Supply:
    if not isinstance(dataset, StreamDataset):
        return SizedSupply(dataset, len(dataset), name, slot, sampler)  # type: ignore[arg-type]
    supply = StreamSupply(dataset, len(dataset.files.blocks), name, slot, sampler)
    if (supply.max_passes or 0) % 1:
        raise ConfigError(f"{supply.option}.max_passes={supply.max_passes} must be whole: a stream has no known size.")
    return supply


def _hash(values: np.ndarray, key: int) -> np.ndarray:
    return (hash_integers(values, key) >> np.uint64(2)).view(np.int64)
