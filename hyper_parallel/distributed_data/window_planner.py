"""Drawing windows and packing them, with their rows in an order that keeps every step close to the mixture.

Stored states depend on that order.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.mixture.pool import PoolCache
from hyper_parallel.data.mixture.position import PhaseSettings, Position
from hyper_parallel.data.mixture.sources import Mixture
from hyper_parallel.data.mixture.window import MixedWindow
from hyper_parallel.data.windows import ReadingGroup, Window
from hyper_parallel.distributed_data.planner import Planner, Samples, in_dataset
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.stats import Stats, count_packed

# The most pieces that threads plan ahead. Each takes about 150 bytes.
_PIECES_AHEAD = 1 << 21


@dataclass(frozen=True)
class PlannedWindow:
    """A window and its rows. `placed` has them as `Planner.pack` gives them, and `bins` as a dataset reads them."""

    window: MixedWindow
    placed: Bins
    planner: Planner
    lost_targets: np.ndarray | None = None

    @classmethod
    def of(cls, window: MixedWindow, planner: Planner, samples: Samples) -> "PlannedWindow":
        pieces, excluded = window.pieces, window.excluded
        if planner.strategy == "concat" and window.is_shuffled:
            # Cutting a full piece again at a row's end would only halve its context.
            tokens = pieces.metadata.tokens
            pieces = pieces._replace(own_rows=(tokens == planner.seq_len) & (window.lengths > tokens))
        if window.fim_seeds is not None:
            pieces = pieces._replace(unsplit=window.fim_seeds > 0)
        if excluded is not None and (is_refused := excluded & planner.refuses(pieces.metadata)).any():
            columns = {name: own * ~is_refused for name, own in vars(pieces.metadata).items() if own is not None}
            pieces = pieces._replace(metadata=replace(pieces.metadata, **columns))
        # The rows of concat are in the order of their tokens, which is mixed already.
        mixes = planner.strategy != "concat" and not planner.has_own_plan and len(window.cursors) > 1
        owners = np.empty(len(window.lengths), np.int64) if mixes else None
        for number, places in enumerate(window.places) if owners is not None else ():
            owners[places] = number  # type: ignore[index]
        placed = pack_parts(pieces, window.lengths, window.part_bounds, planner, samples, owners, window.leads())
        if excluded is not None and excluded[placed.indices].any():
            placed = planner.mark_excluded(placed, pieces, excluded, samples)
        return cls(window, placed, planner, planner.count_lost_targets(pieces, placed, samples))

    def take(self, rows: np.ndarray) -> "PlannedWindow":
        """With its rows in this order."""
        return replace(self, placed=self.placed.take(rows))

    @cached_property
    def bins(self) -> Bins:
        window, placed = self.window, self.placed
        bins = in_dataset(placed, window.pieces)
        if window.fim_seeds is not None:
            bins = bins._replace(fim_seeds=window.fim_seeds[placed.indices])
        if not window.is_blend:
            return bins
        lengths = window.lengths[placed.indices]
        is_piece = window.pieces.metadata.tokens[placed.indices] < lengths
        stops = bins.read_stops
        lengths = lengths if stops is bins.stops else lengths - (bins.stops - stops)
        return bins._replace(fractions=np.where(is_piece, (stops - bins.starts) / lengths, bins.starts == 0))

    @cached_property
    def stats(self) -> Stats:
        """What was read, cut and dropped."""
        return replace(self._count(slice(None)), skipped_records=self.window.bad_records)

    def _count(self, which: np.ndarray | slice) -> Stats:
        limits = self.planner.seq_len, self.planner.max_patches
        return count_packed(self.window.pieces, self.placed, *limits, self.lost_targets, self.window.lengths, which)

    def _begun(self, rows: int) -> np.ndarray:
        """A mask of the pieces that begin in the first `rows`. One in no row counts once they have passed it."""
        begun = np.ones(len(self.window.lengths), bool)
        begun[self.placed.indices] = False
        begun[len(begun) * rows // max(self.placed.rows, 1) :] = False
        begun[self.placed.indices[: self.placed.row_starts[rows]]] = True
        return begun

    def position_after(self, rows: int) -> Position:
        """The position from which exactly what the first `rows` leave is drawn."""
        begun, later = self._begun(rows), self.placed.between(rows, self.placed.rows)
        places, starts, stops = (column[begun[later.indices]] for column in (later.indices, later.starts, later.stops))
        spans = np.stack([places, *self.window.pieces.spans(places, starts, stops)[1:]], axis=1)
        return self.window.position_of_rest(begun, spans, int(self.placed.tokens[:rows].sum()))

    def stats_after(self, rows: int) -> Stats:
        """The part of `stats` that the first `rows` leave, which is counted again if it is drawn anew."""
        begun, later = self._begun(rows), self.placed.between(rows, self.placed.rows)
        stats = self._count(~begun)
        stats.tokens_read += int((later.stops - later.starts)[begun[later.indices]].sum())
        return stats


def pack_parts(
    pieces: Window,
    lengths: np.ndarray,
    bounds: Sequence[int],
    planner: Planner,
    samples: Samples,
    owners: np.ndarray | None = None,
    leads: np.ndarray | None = None,
) -> Bins:
    """`Planner.pack` for each rank's part of a window, with the parts' rows in turn.

    lengths: for each piece, that of its whole sample.
    owners: each piece's source, numbered in the order of their keys, which a rename keeps. If given, each part's rows
        are ordered so that any run of them holds the sources in the same shares.
    leads: what `MixedWindow.leads` gives.
    """
    parts = []
    for first, stop in pairwise(bounds):
        own = pieces.select(slice(first, stop))
        if planner.has_own_plan:
            placed = _pack_by_own_plan(own, lengths[first:stop], planner, samples)
        else:
            placed = planner.pack(own, samples)
        if owners is not None and placed.rows:
            sources, sizes = owners[first + placed.indices] - owners[first:stop].min(), placed.stops - placed.starts
            totals = np.bincount(sources, sizes)
            ahead = np.zeros(len(totals), np.int64)
            ahead[sources] = 0 if leads is None else leads[first + placed.indices]
            placed = placed.take(_mix(placed.row_starts, sources, sizes, totals / totals.sum(), ahead))
        parts.append(placed._replace(indices=placed.indices + first) if first else placed)
    return parts[0] if len(parts) == 1 else _interleave(parts)


def _pack_by_own_plan(pieces: Window, lengths: np.ndarray, planner: Planner, samples: Samples) -> Bins:
    """A subclass's `plan` gets the whole samples. What a change of settings left of others is packed first."""
    is_whole = pieces.metadata.tokens == lengths
    wholes, remainders = np.flatnonzero(is_whole), np.flatnonzero(~is_whole)
    window = Window(pieces.indices[wholes], pieces.metadata.select(wholes))
    planned = planner.plan(window, samples)[0]
    if not np.isin(planned.indices, window.indices).all():
        raise ConfigError(f"{type(planner).__qualname__}.plan must place only the samples of the window that it gets.")
    # Where a window holds a sample several times, the n-th row with one of its spans belongs to the n-th of them.
    by_index = np.argsort(window.indices, kind="stable")
    first, stop = (window.indices[by_index].searchsorted(planned.indices, side) for side in ("left", "right"))
    spans = np.unique(np.stack([planned.indices, planned.starts], axis=1), axis=0, return_inverse=True)[1].ravel()
    by_span, repeats = np.argsort(spans, kind="stable"), np.empty_like(spans)
    repeats[by_span] = np.arange(len(spans)) - spans[by_span].searchsorted(spans[by_span])
    planned = planned._replace(indices=wholes[by_index[np.minimum(first + repeats, stop - 1)]])
    if not len(remainders):
        return planned
    packed = planner.pack(pieces.select(remainders), samples)
    return Bins.concatenate([packed._replace(indices=remainders[packed.indices]), planned])


def _interleave(parts: list[Bins]) -> Bins:
    """Row j of each part in turn, with empty rows where a part has run out."""
    joined = Bins.concatenate([*parts, Bins.empty(1)])
    sizes = np.array([part.rows for part in parts])
    depth = np.arange(sizes.max())[:, None]
    return joined.take(np.where(depth < sizes, np.cumsum(sizes) - sizes + depth, joined.rows - 1).ravel())


@kernel
def _mix(
    row_starts: np.ndarray, sources: np.ndarray, lengths: np.ndarray, shares: np.ndarray, ahead: np.ndarray
) -> np.ndarray:
    """Each row queues for the source that it is richest in, and the source that is furthest behind gives the next."""
    rows, count = len(row_starts) - 1, len(shares)
    heads, following = np.full(count, -1, np.int64), np.empty(rows, np.int64)
    held = np.zeros(count, np.int64)
    for row in range(rows - 1, -1, -1):
        best, most = 0, -1.0
        for piece in range(row_starts[row], row_starts[row + 1]):
            held[sources[piece]] += lengths[piece]
        for piece in range(row_starts[row], row_starts[row + 1]):
            source = sources[piece]
            if held[source] and held[source] / shares[source] > most:
                best, most = source, held[source] / shares[source]
            held[source] = 0
        following[row], heads[best] = heads[best], row
    order, total = np.empty(rows, np.int64), 0
    held += ahead
    for place in range(rows):
        best, most, coming = -1, 0.0, total + total // (2 * place + 1)
        for source in range(count):
            # Compared as integers, so that no compiler can fuse the product and the difference.
            behind = np.int64(coming * shares[source]) - held[source]
            if heads[source] >= 0 and (best < 0 or behind > most):
                best, most = source, behind
        row = order[place] = heads[best]
        heads[best] = following[row]
        for piece in range(row_starts[row], row_starts[row + 1]):
            held[sources[piece]] += lengths[piece]
            total += lengths[piece]
    return order


class WindowPlanner:
    """Draws and packs one window at a time, and keeps the pools that later ones need."""

    def __init__(
        self, mixture: Mixture, samples: Samples, ranks: ReadingGroup | None, cache: PoolCache | None = None
    ) -> None:
        self.mixture, self.samples, self._ranks = mixture, samples, ranks
        self._cache = cache or PoolCache()

    def plan(self, position: Position, settings: PhaseSettings) -> PlannedWindow:
        """The window that begins at a position. On the exchange route this is a collective."""
        return self._pack(self.mixture.draw(position, settings, self._ranks, self._cache), settings)

    def _pack(self, window: MixedWindow, settings: PhaseSettings) -> PlannedWindow:
        planner = self.mixture.policy(settings.seq_len)
        return PlannedWindow.of(window, planner, self.samples)  # type: ignore[arg-type]

    def keep_pools_of(self, planned: Sequence[PlannedWindow]) -> list[np.ndarray]:
        """Forget the pools that these windows were not drawn from. Returns the indices of the samples that stay."""
        self._cache.keep_only(name for each in planned for name in each.window.cache_names)
        return self._cache.sample_indices()

    def close(self) -> None:
        """Nothing runs in the background."""


class ThreadedWindowPlanner(WindowPlanner):
    """Gives the same windows of measured data, planned ahead on several threads.

    Only the drawing of a window depends on the one before. Pools are read ahead of that, and packing follows it.
    """

    def __init__(self, mixture: Mixture, samples: Samples, threads: int) -> None:
        super().__init__(mixture, samples, None)
        self._threads, self._executor = threads, ThreadPoolExecutor(threads, "hyper_parallel-plan")
        self._queue: deque[tuple[Position, PhaseSettings, Future[PlannedWindow]]] = deque()
        self._next: Position | None = None
        self._given = self._max_ahead = 0

    def plan(self, position: Position, settings: PhaseSettings) -> PlannedWindow:
        if not self._queue or self._queue[0][:2] != (position, settings):
            self._queue.clear()
            self._next = position
        # The look-ahead grows as it proves useful, so that a near step costs no more than without it.
        self._given += 1
        while self._next is not None and len(self._queue) <= min(self._given // 4, 2 * self._threads, self._max_ahead):
            self._queue.append((self._next, settings, self._begin(self._next, settings)))
        return self._queue.popleft()[2].result()

    def _begin(self, position: Position, settings: PhaseSettings) -> Future[PlannedWindow]:
        self._next = None
        try:
            window = self.mixture.draw(position, settings, None, self._cache)
        except Exception as error:  # the caller must get it only once it has come this far
            failed: Future[PlannedWindow] = Future()
            failed.set_exception(error)
            return failed
        self._next = None if window.ends_epoch else window.after
        self._max_ahead = _PIECES_AHEAD // max(len(window.lengths), 1)
        planned = self._executor.submit(self._pack_and_count, window, settings)
        self._cache.keep_only(window.cache_names)
        pools_ahead = min(self._given // 8, self._threads // 2 + 1, self._max_ahead)
        self._cache.prefetch(window.coming_ranges(pools_ahead), self._executor)
        return planned

    def _pack_and_count(self, window: MixedWindow, settings: PhaseSettings) -> PlannedWindow:
        planned = self._pack(window, settings)
        _ = planned.bins, planned.stats
        return planned

    def keep_pools_of(self, planned: Sequence[PlannedWindow]) -> list[np.ndarray]:
        """Pools are forgotten as the look-ahead passes them."""
        return []

    def close(self) -> None:
        # The garbage collector may get here in one of the threads, which must not wait for itself.
        self._executor.shutdown(wait=False, cancel_futures=True)
