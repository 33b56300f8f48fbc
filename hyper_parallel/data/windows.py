"""A window, which is the samples that are packed together, and how ranks share the reading of one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.permutation import INDEX_BITS

# The default number of samples in a window, on each route.
DIRECT_WINDOW = 65_536
EXCHANGE_WINDOW = 4_096


class Window(NamedTuple):
    """The samples that a planner packs together.

    indices: each sample's index in the dataset.
    starts: where each begins within that sample, if some are pieces of longer ones. `metadata` describes the pieces.
    own_rows: a mask of those that get a row to themselves.
    unsplit: a mask of those that `packing=concat` must not cut at a row's end.
    """

    indices: np.ndarray
    metadata: Metadata
    starts: np.ndarray | None = None
    own_rows: np.ndarray | None = None
    unsplit: np.ndarray | None = None

    def select(self, which: Any) -> "Window":
        """The samples at these places."""
        optional = (None if column is None else column[which] for column in (self.starts, self.own_rows, self.unsplit))
        return Window(self.indices[which], self.metadata.select(which), *optional)

    def spans(self, places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """Spans of the samples at these places, as the indices, starts and stops that a dataset takes."""
        if self.starts is None:
            return self.indices[places], starts, stops
        offsets = self.starts[places]
        return self.indices[places], starts + offsets, stops + offsets


class LoadedRecords(NamedTuple):
    """The samples that `size` records gave.

    records: for each sample, the number of its record among those, from 0 and rising.
    errors: a message for each bad record.
    is_full: the reading stopped at a limit in bytes, before it had as many records as were asked for.
    """

    indices: np.ndarray
    metadata: Metadata
    records: np.ndarray
    size: int
    errors: Sequence[str] = ()
    is_full: bool = False


class ReadingGroup(Protocol):
    """The ranks that share the reading on the exchange route. Every method is a collective."""

    rank: int
    size: int

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""

    def join(self, *tables: np.ndarray) -> list[np.ndarray]:
        """Each table of integers, as [rows, columns], with the rows of all ranks in their order."""

    def swap(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[r]` to rank r, and return what each rank sent here."""

    def measure(self, slot: int, items: Sequence[Any]) -> LoadedRecords:
        """Load this rank's items of the source `slot`, and describe those of all ranks, in rank order."""


def source_slots(indices: np.ndarray) -> np.ndarray:
    """Which source of a blend each index belongs to.

    An index is `slot << 40 | index in the source`. A sample on the exchange route has no index in its source. It gets
    a serial number there instead, and has all bits inverted, which makes it negative.
    """
    return np.where(indices < 0, ~indices, indices) >> INDEX_BITS


def even_part(size: int, part: int, parts: int) -> range:
    """One of `parts` contiguous shares of `range(size)`."""
    return range(size * part // parts, size * (part + 1) // parts)
