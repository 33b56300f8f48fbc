"""What an old state had not delivered: found by replaying its windows, and written as pools of today's order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.mixture.pool import Pool, PoolPieces
from hyper_parallel.data.mixture.position import Cut, PhaseSettings, PoolPosition, RecordRange
from hyper_parallel.data.mixture.readers import PoolSamples
from hyper_parallel.data.windows import Window, source_slots
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.packing import pack_lengths
from hyper_parallel.distributed_data.planner import Samples, in_dataset
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import BegunStep, Cursor


@dataclass
class OpenPool:
    """Records that an old order had read. `left` has their undelivered spans, as [spans, 3]: place, start, stop."""

    pass_number: int
    ranges: tuple[RecordRange, ...]
    samples: PoolSamples
    left: list[np.ndarray] = field(default_factory=list)

    def spans(self) -> np.ndarray:
        """The undelivered spans in order, with neighbouring ones joined."""
        spans = np.concatenate([np.empty((0, 3), np.int64), *self.left])
        spans = spans[np.lexsort((spans[:, 1], spans[:, 0]))]
        begins = np.ones(len(spans), bool)
        begins[1:] = (spans[1:, 0] != spans[:-1, 0]) | (spans[1:, 1] != spans[:-1, 2])
        return np.column_stack([spans[begins, :2], spans[np.roll(begins, -1), 2]])

    def _is_whole(self, spans: np.ndarray) -> np.ndarray:
        return spans[:, 2] - spans[:, 1] == self.samples.metadata.tokens[spans[:, 0]]

    def untouched(self) -> np.ndarray:
        """A mask of the samples of which nothing was delivered."""
        spans, untouched = self.spans(), np.zeros(len(self.samples.ids), bool)
        untouched[spans[self._is_whole(spans), 0]] = True
        return untouched

    def position(self) -> PoolPosition | None:
        """An uncut pool, which today's order cuts for its own rows. None if nothing is left."""
        spans = self.spans()
        if not len(spans):
            return None
        partial = spans[~self._is_whole(spans)]
        partial[:, 0] = self.samples.ids[partial[:, 0]]
        pool = Pool(self.samples, PoolPieces.of_whole(self.samples).by_key())
        progress = pool.describe(~self.untouched()[pool.pieces.samples], partial)
        return PoolPosition(self.pass_number, (Cut(0, self.ranges, progress=progress),))


def whole_spans(samples: PoolSamples, places: np.ndarray) -> np.ndarray:
    """The samples at these places, as entries of `OpenPool.left`."""
    return np.column_stack([places, np.zeros_like(places), samples.metadata.tokens[places]])


class OldWindow(NamedTuple):
    """A window as an old order drew it, and its rows as `Planner.pack` gives them.

    pools, places: for each piece, the number of its `OpenPool`, and its sample's place there.
    """

    pieces: Window
    placed: Bins
    pools: np.ndarray
    places: np.ndarray


def replay(
    windows: Iterator[OldWindow],
    pools: list[OpenPool],
    cursor: Cursor,
    settings: PhaseSettings,
    schedule: Schedule,
    samples: Samples,
    keys: list[str],
) -> BegunStep | None:
    """Take the windows that a cursor has delivered from, and add what they have left to their pools.

    `windows` begins with the cursor's own, and ends with its epoch. Returns the step that the cursor stands in, if any.
    """
    size, drawn, parts, rows, first = settings.global_batch_size, [], [], -cursor.bins, 0
    # Here a piece's index is its number among all the windows' pieces, and its span lies within its whole sample.
    while rows < size * bool(cursor.micro_batch) and (window := next(windows, None)) is not None:
        bins, resumed = in_dataset(window.placed, window.pieces), cursor if rows < 0 else None
        order = schedule.group_window(bins, settings, cursor.epoch, resumed, rows)[2]
        bins = bins._replace(indices=window.placed.indices + first)
        parts.append(bins if order is None else bins.take(order))
        drawn.append(window)
        rows, first = rows + bins.rows, first + len(window.pools)
    if not drawn:
        return None
    planned = Bins.concatenate(parts)
    delivered, later, begun = planned.between(0, cursor.bins), planned.between(cursor.bins, planned.rows), None
    if cursor.micro_batch:
        step = later.between(0, min(size, later.rows))
        bins, dealt = schedule.dealt(
            Block(step, np.array([0, step.rows]), size, settings.seq_len, cursor, keys), np.zeros(1, np.int64)
        )
        rows_each = cursor.micro_batch * schedule.micro_batch_size
        had, coming = (bins.take(own.ravel()) for own in np.split(dealt[0], [rows_each], axis=1))
        indices = np.concatenate([window.pieces.indices for window in drawn])
        begun = _begun_step(step._replace(indices=indices[step.indices]), indices[had.indices], had, samples, keys)
        delivered = Bins.concatenate([delivered, had])
        later = Bins.concatenate([coming, later.between(step.rows, later.rows)])
    _note_left(drawn, pools, delivered, later)
    return begun


def _begun_step(step: Bins, indices: np.ndarray, had: Bins, samples: Samples, keys: list[str]) -> BegunStep:
    """`had` are the step's delivered rows, whose samples have these indices."""
    targets = (
        samples.count_targets(step.indices, step.starts, step.stops) if samples.counts_by_reading else step.targets
    )
    tokens = np.bincount(source_slots(indices), had.stops - had.starts, len(keys)).astype(np.int64).tolist()
    by_key = {key: count for key, count in zip(keys, tokens, strict=True) if count}
    return BegunStep(had.rows, by_key, int(targets.sum()), len(step.indices))


def _note_left(windows: list[OldWindow], pools: list[OpenPool], delivered: Bins, later: Bins) -> None:
    """A piece that has not begun is left whole, even if its row would have cut it. Of the others, their later rows."""
    tokens = np.concatenate([window.pieces.metadata.tokens for window in windows])
    offsets = (window.pieces.starts for window in windows)
    starts = np.concatenate(
        [0 * each.pools if own is None else own for each, own in zip(windows, offsets, strict=True)]
    )
    owners, places = (np.concatenate([getattr(window, name) for window in windows]) for name in ("pools", "places"))
    has_begun = np.zeros(len(tokens), bool)
    has_begun[delivered.indices] = True
    whole = np.column_stack([np.arange(len(tokens)), starts, starts + tokens])[~has_begun]
    spans = np.concatenate([whole, np.column_stack(later[1:4])[has_begun[later.indices]]])
    spans = spans[np.argsort(owners[spans[:, 0]], kind="stable")]
    numbers, firsts = np.unique(owners[spans[:, 0]], return_index=True)
    for number, own in zip(numbers.tolist(), np.split(spans, firsts[1:]), strict=False):
        pools[number].left.append(np.column_stack([places[own[:, 0]], own[:, 1:]]))


@contextmanager
def old_packing_default(settings: Mapping[str, Any]) -> Iterator[None]:
    """Where a state's planner has its own `assign_rows`, let `pack_lengths` default to the version that it did then."""
    defaults = pack_lengths.__kwdefaults__ or {}
    today = defaults["version"]
    defaults["version"] = 1 if "assign_rows" in settings else today
    try:
        yield
    finally:
        defaults["version"] = today
