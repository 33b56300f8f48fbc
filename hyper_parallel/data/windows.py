"""Windows: the runs of consecutive records that are packed together, and where they come from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset, RecordDataset
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.permutation import INDEX_BITS
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.transform import SkipLimit

DIRECT_WINDOW = 65_536
EXCHANGE_WINDOW = 4_096
_WARNED_RECORDS = 10

# A place in a source's order, as JSON values. It is never changed once made.
Position = dict[str, Any]


class Taken(NamedTuple):
    """The samples of `size` records. `records` gives each sample's record, from 0 and in order."""

    indices: np.ndarray
    metadata: Metadata
    records: np.ndarray
    size: int
    errors: Sequence[str] = ()
    is_full: bool = False  # their bytes, and not their number, ended the reading


class Readers(Protocol):
    """The ranks that share the reading on the exchange route. Every method is collective."""

    rank: int
    size: int

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""

    def join(self, *tables: np.ndarray) -> list[np.ndarray]:
        """Each table of integers, as [rows, columns], with the rows of all ranks in their order."""

    def swap(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[r]` to rank r, and return what each rank sent here."""

    def measure(self, slot: int, items: Sequence[Any]) -> Taken:
        """Load this rank's items of the source `slot`, and describe those of all ranks, in rank order."""


class Window(NamedTuple):
    """`here` gives this window again, even under other weights; `after` is where the next one starts.

    `parts` holds the bounds of each rank's own samples, where ranks own shards.
    `own_rows` marks samples that get a row to themselves.
    """

    indices: np.ndarray
    metadata: Metadata
    here: Position
    after: Position
    last: bool
    skipped: int = 0
    parts: np.ndarray | None = None
    own_rows: np.ndarray | None = None


@dataclass(frozen=True)
class Order:
    """What a source of windows is told. `kept_tokens` says how much of each sample the planner will keep."""

    sampler: Sampler
    window: int | None
    dp_size: int
    kept_tokens: Callable[[Metadata], np.ndarray]

    def window_size(self, exchanges: bool) -> int:
        return self.window or (EXCHANGE_WINDOW if exchanges else DIRECT_WINDOW)


class WindowSource(Protocol):
    """A dataset's windows. A stream or a blend gives its own, from `dataset.windows(order)`."""

    @property
    def exchanges(self) -> bool:
        """Whether windows need `Readers`."""

    def start(self, epoch: int, previous: Position | None) -> Position:
        """The start of an epoch, for a run that has come as far as `previous`."""

    def window(self, epoch: int, position: Position, readers: Readers | None) -> Window: ...

    def settings(self) -> dict[str, Any]:
        """What must be the same for a state to resume."""

    def step_settings(self) -> Any:
        """What may change on resume, though not inside a step."""

    def fingerprints(self) -> dict[str, str]:
        """Of the data, by the option that names it."""

    def resume(self, position: Position, fingerprints: Mapping[str, str]) -> None:
        """Get ready to go on from a saved position, or raise `StateError`."""


def source_slots(indices: np.ndarray) -> np.ndarray:
    """Which source of a blend each index belongs to.

    An index is `slot << 40 | index in the source`. A sample that was read ahead of planning has none in its source;
    it gets a serial number there instead, and all bits inverted, which makes it negative.
    """
    return np.where(indices < 0, ~indices, indices) >> INDEX_BITS


def shard_range(size: int, part: int, parts: int) -> range:
    """One of `parts` contiguous shares of `range(size)`."""
    return range(size * part // parts, size * (part + 1) // parts)


def take_indices(dataset: Dataset, slot: int, indices: np.ndarray, readers: Readers | None) -> Taken:
    """Describe records of a dataset that has a length, reading them only where that is the one way."""
    if isinstance(dataset, MeasuredDataset):
        return Taken(indices, dataset.metadata(indices), np.arange(len(indices)), len(indices))
    assert readers is not None
    mine = shard_range(len(indices), readers.rank, readers.size)
    return readers.measure(slot, indices[mine.start : mine.stop].tolist())


def count_skipped(
    dataset: Dataset, before: int, errors: Sequence[str], readers: Readers | None, quiet: bool = False
) -> int:
    """The epoch's bad records so far. Past the dataset's limit, every rank raises the same error."""
    if not errors:
        return before
    assert isinstance(dataset, RecordDataset) and readers is not None
    budget = SkipLimit(dataset.max_skipped)
    if not budget.allows(before + len(errors)):
        raise budget.refusal(errors[max(budget.limit - before, 0)])
    if readers.rank == 0 and not quiet:
        for error in errors[: max(_WARNED_RECORDS - before, 0)]:
            logger.warning("Skipped %s", error)
    return before + len(errors)


class SamplerWindows:
    """The windows of a dataset that has a length."""

    def __init__(self, dataset: Any, order: Order) -> None:
        self.dataset, self.sampler = dataset, order.sampler
        self.exchanges = isinstance(dataset, RecordDataset)
        self.size = order.window_size(self.exchanges)
        parts = order.dp_size if self.sampler.data_sharding else 1
        self.shards = [shard_range(len(dataset), part, parts) for part in range(parts)]
        self.sampler.check_size(len(dataset))

    def start(self, epoch: int, previous: Position | None) -> Position:
        return {"at": self.dataset.first_position if epoch == 0 else 0, "skipped": 0}

    def window(self, epoch: int, position: Position, readers: Readers | None) -> Window:
        first = position["at"]
        stop = first + max(self.size // len(self.shards), 1)
        parts = []
        for part, shard in enumerate(self.shards):
            name = f"shard {part}" if len(self.shards) > 1 else ""
            positions = np.arange(first, min(stop, len(shard)))
            parts.append(shard.start + np.asarray(self.sampler.indices(positions, len(shard), epoch, name), np.int64))
        taken = take_indices(self.dataset, 0, np.concatenate(parts), readers)
        after = {"at": stop, "skipped": count_skipped(self.dataset, position["skipped"], taken.errors, readers)}
        bounds = np.searchsorted(taken.records, np.cumsum([0, *map(len, parts)])) if len(parts) > 1 else None
        last = stop >= max(map(len, self.shards))
        return Window(taken.indices, taken.metadata, position, after, last, len(taken.errors), bounds)

    def settings(self) -> dict[str, Any]:
        return {"packing.window": self.size, "the number of ranks that own shards": len(self.shards)}

    def step_settings(self) -> Any:
        return None

    def fingerprints(self) -> dict[str, str]:
        return {"data": self._fingerprint}

    @cached_property
    def _fingerprint(self) -> str:
        return self.dataset.fingerprint()

    def resume(self, position: Position, fingerprints: Mapping[str, str]) -> None:
        """Any position of the same data will do."""


def open_windows(dataset: Dataset, order: Order) -> WindowSource:
    return dataset.windows(order) or SamplerWindows(dataset, order)
