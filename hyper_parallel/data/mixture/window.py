"""A window of a mixture: the pieces of all sources that are due first."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.cursor import Lookahead, SourceCursor
from hyper_parallel.data.mixture.fim import MARKERS, piece_seeds
from hyper_parallel.data.mixture.pool_size import MIN_ROWS_FOR_COPIES
from hyper_parallel.data.mixture.position import Position, RecordRange, ShardRanges
from hyper_parallel.data.mixture.readers import PoolSamples, SourceReader
from hyper_parallel.data.windows import Window

_MAX_POOLS_IN_WINDOW = 32
# A window ends with any source's pass, so that the next pass cannot overtake it. Where sources repeat, it goes on if
# both it and that pass have fewer rows than this, which would pack badly.
_MIN_ROWS = 32
_MAX_GROWN_PIECES = 1 << 20
# One change of a blend is often followed by another, so the window after it has only so many steps, or pieces.
_STEPS_AFTER_CHANGE, _MIN_PIECES_AFTER_CHANGE = 20, 2048


def choose_pieces(cursors: Sequence[SourceCursor], size: int, repeats: bool, min_tokens: int = 0) -> np.ndarray:
    """Look ahead until a window's pieces are known. Returns the number of each piece's cursor, in the order of time.

    repeats: sources begin their next pass within an epoch.
    min_tokens: the window grows past `size` pieces to hold about this many tokens.
    """
    if not cursors:
        return np.empty(0, np.int64)
    is_lone = len(cursors) == 1
    if is_lone and not cursors[0].reader.is_measured:
        # What has been read is packed at once, so that it need not be held.
        cursors[0].look(cursors[0].enter_pool())
        return np.zeros(len(cursors[0].due), np.int64)
    for cursor in cursors:
        cursor.enter_pool()
        cursor.look(size if is_lone else math.ceil(size * cursor.share) + 16)
    while True:
        due = np.concatenate([cursor.due for cursor in cursors])
        # Pieces are known to be next only up to the time that every source has been looked at. Sources that are
        # weighted by size all end at about the same time, so one that has ended holds the others up no longer.
        going = [each for each in cursors if not (each.context.settings.by_size and each.is_at_pass_end)]
        if not going:
            count = len(due)
            break
        behind = min(going, key=_horizon)
        count = int(np.count_nonzero(due <= _horizon(behind)))
        if count >= size and min_tokens:
            kept = sum(int(seen.kept_tokens.sum()) for cursor in cursors for seen in cursor.lookaheads)
            size, min_tokens = max(size, min(min_tokens * len(due) // max(kept, 1), _MAX_GROWN_PIECES)), 0
        if count >= size or (behind.is_at_pool_end and not _may_enter_pool(behind, cursors, repeats)):
            break
        behind.enter_pool()
        behind.look(size - count if is_lone else min(len(behind.due) + 16, size))
    owners = np.repeat(np.arange(len(cursors)), [len(cursor.due) for cursor in cursors])
    return (owners if is_lone else owners[np.argsort(due, kind="stable")])[: min(count, size)]


def size_after_change(cursors: Sequence[SourceCursor], parts: int) -> int:
    """The pieces in a part of the window that follows a change, judged by the mean lengths in the open pools."""
    context, shares, lengths = cursors[0].context, [cursor.share for cursor in cursors], []
    for cursor in cursors:
        cursor.enter_pool()
        pool = cursor.pools[-1][0]
        lengths.append(max(pool.tokens, 1) / max(len(pool.pieces.keys), 1))
    mean = 1 / math.fsum(np.divide(shares, lengths)) if context.by_tokens else math.fsum(np.multiply(shares, lengths))
    tokens = _STEPS_AFTER_CHANGE * context.settings.global_batch_size * context.settings.seq_len / parts
    return max(math.ceil(tokens / mean), _MIN_PIECES_AFTER_CHANGE)


def end_at_budgets(
    cursors: Sequence[SourceCursor], owners: np.ndarray, budgets: Sequence[tuple[Collection[str], float]]
) -> np.ndarray:
    """What `choose_pieces` gave, up to the first piece that reaches a budget, which is (keys, tokens left)."""
    if not (budgets := [budget for budget in budgets if budget[1] < math.inf]) or not len(owners):
        return owners
    counts = np.bincount(owners, minlength=len(cursors)).tolist()
    tokens = np.empty(len(owners), np.int64)
    tokens[np.argsort(owners, kind="stable")] = np.concatenate(
        [seen.kept_tokens for cursor, count in zip(cursors, counts, strict=True) for seen in cursor.first_pieces(count)]
    )
    totals, stop = np.bincount(owners, tokens, len(cursors)), len(owners)
    for keys, left in budgets:
        is_member = np.array([cursor.key in keys for cursor in cursors])
        if 0 < left <= totals[is_member].sum():
            stop = min(stop, int(np.cumsum(tokens * is_member[owners]).searchsorted(left)) + 1)
    return owners[:stop]


def _horizon(cursor: SourceCursor) -> float:
    """The virtual time up to which a source has been looked at."""
    return float(cursor.due[-1]) if len(cursor.due) else -math.inf


def _may_enter_pool(cursor: SourceCursor, cursors: Sequence[SourceCursor], repeats: bool) -> bool:
    """Whether the window goes on into the cursor's next pool."""
    if len(cursor.pools) >= _MAX_POOLS_IN_WINDOW or cursor.is_at_byte_limit:
        return False
    if not cursor.is_at_pass_end:
        return not cursor.may_meet_copies or _rows_so_far(cursor, cursors) < MIN_ROWS_FOR_COPIES
    if not (repeats and cursor.may_begin_next_pass and cursor.is_exhausted(cursor.position)):
        return False
    if not (cursor.begins_pass or cursor.is_pass_shorter_than(_MIN_ROWS)):
        return False
    return _rows_so_far(cursor, cursors) < _MIN_ROWS


def _rows_so_far(cursor: SourceCursor, cursors: Sequence[SourceCursor]) -> float:
    """The rows that the window would have if it ended with what the cursor has looked at."""
    tokens = sum(
        int(seen.kept_tokens.sum())
        for each in cursors
        for seen in each.first_pieces(int(each.due.searchsorted(_horizon(cursor), "right")))
    )
    return tokens / cursor.context.settings.seq_len


class MixedWindow:
    """The pieces that were drawn from a position. A piece is known by its place in the window.

    pieces: what the planner packs.
    lengths: for each piece, the length of the whole sample that it is of, with one set of `fim`'s markers.
    fim_seeds: for each piece, what `fim` rearranges it by, or 0. None if no source has `fim`.
    part_bounds: where each rank's pieces begin and end in a sharded order. Other orders have one part.
    ends_epoch: set by the mixture that drew it.
    """

    def __init__(self, start: Position, parts: Sequence[tuple[Sequence[SourceCursor], np.ndarray]]) -> None:
        """`parts` has each part's cursors, and what `choose_pieces` gave for them."""
        self.start, self.ends_epoch = start, False
        self.part_bounds = np.cumsum([0, *(len(owners) for _, owners in parts)]).tolist()
        self.cursors = [cursor for cursors, _ in parts for cursor in cursors]
        # For each cursor, the places of its pieces.
        self.places: list[np.ndarray] = []
        for (cursors, owners), first in zip(parts, self.part_bounds, strict=False):
            order = np.argsort(owners, kind="stable") if len(cursors) > 1 else np.arange(len(owners))
            edges = np.cumsum(np.bincount(owners, minlength=len(cursors)))
            self.places += np.split(first + order, edges)[:-1]

        # For each piece: the number of its cursor, the tokens that are trained on, and what the weights count.
        indices, starts, self.lengths, self._owners, self._kept = np.empty((5, self.part_bounds[-1]), np.int64)
        self._units = np.empty(len(indices))
        for number, (cursor, places) in enumerate(zip(self.cursors, self.places, strict=True)):
            own = places if len(self.cursors) > 1 else slice(None)
            self._owners[own], self._units[own] = number, cursor.piece_units[: len(places)]
        described = []
        for _, run, seen, samples in self.walk():
            indices[run], starts[run] = samples.indices[seen.pieces.samples], seen.pieces.starts
            self.lengths[run] = samples.metadata.tokens[seen.pieces.samples]
            self._kept[run] = seen.kept_tokens
            described.append((run, seen.metadata))
        self.fim_seeds = self._find_fim_seeds() if any(each.context.settings.fim for each in self.cursors) else None
        if self.fim_seeds is not None:
            self.lengths += MARKERS * (self.fim_seeds > 0)
        self.pieces = Window(indices, Metadata.merge(len(indices), described), starts)
        self.bad_records = sum(cursor.bad_records for cursor in self.cursors)
        self.is_shuffled = any(cursor.reader.is_shuffled for cursor in self.cursors)
        self.is_blend = any(cursor.reader.name is not None for cursor in self.cursors)

    @cached_property
    def after(self) -> Position:
        """The position from which the next window is drawn."""
        done, no_spans = np.ones(len(self.lengths), bool), np.empty((0, 3), np.int64)
        return self._advance(done, no_spans, self._kept, self._units, int(self._kept.sum()))

    def walk(self) -> Iterator[tuple[SourceCursor, np.ndarray | slice, Lookahead, PoolSamples]]:
        """Each run of pieces from one pool: its cursor, its places in the window, the pieces and the pool's samples."""
        for cursor, places in zip(self.cursors, self.places, strict=True):
            first = 0
            for seen in cursor.first_pieces(len(places)):
                run = slice(first, first + len(seen.numbers))
                yield cursor, places[run] if len(self.cursors) > 1 else run, seen, cursor.pools[seen.pool][0].samples
                first = run.stop

    @cached_property
    def excluded(self) -> np.ndarray | None:
        """A mask of the pieces that an `exclude` list names, or None if there are none. They keep their places."""
        if not any(cursor.context.settings.excluded for cursor in self.cursors):
            return None
        excluded = np.zeros(len(self.lengths), bool)
        for cursor, places, seen, samples in self.walk():
            if exclusion := cursor.context.settings.excluded.get(cursor.key):
                excluded[places] = cursor.reader.excluded(exclusion).hold(samples.addresses[seen.pieces.samples])
        return excluded if excluded.any() else None

    @property
    def cache_names(self) -> list[Hashable]:
        """The entries of the `PoolCache` that it was drawn from."""
        return [name for cursor in self.cursors for name in cursor.used]

    def whole_samples(self) -> Window:
        """The samples whose first piece it holds, with their whole lengths."""
        firsts = np.flatnonzero((self.pieces.starts == 0) & (self.lengths > 0))
        return Window(self.pieces.indices, replace(self.pieces.metadata, tokens=self.lengths)).select(firsts)

    def coming_ranges(self, count: int) -> Iterator[tuple[SourceReader, ShardRanges, RecordRange]]:
        """What each source will probably read for its next `count` pools."""
        return ((each.reader, each.present, coming) for each in self.cursors for coming in each.coming_ranges(count))

    def _find_fim_seeds(self) -> np.ndarray:
        seeds = np.zeros(len(self.lengths), np.int64)
        for _, places, seen, samples in self.walk():
            has_markers = seen.metadata.tokens > seen.pieces.stops - seen.pieces.starts
            if has_markers.any():
                seeds[places] = piece_seeds(samples.ids[seen.pieces.samples], seen.pieces.starts) * has_markers
        return seeds

    def _by_cursor(self, values: np.ndarray) -> np.ndarray:
        if len(self.cursors) == 1 and values.dtype == np.int64:
            return values.sum(keepdims=True)
        return np.bincount(self._owners, values, len(self.cursors))

    def leads(self) -> np.ndarray | None:
        """For each piece, the tokens by which its source is ahead, if the first rows must make up for that."""
        if not self.start.is_rest:
            return None
        credits = np.array([cursor.position.credit for cursor in self.cursors])
        tokens, units = self._by_cursor(self._kept), self._by_cursor(self._units)
        return (credits * tokens / np.where(units > 0, units, 1)).astype(np.int64)[self._owners]

    def position_of_rest(self, done: np.ndarray, spans: np.ndarray, tokens: int) -> Position:
        """The position from which exactly the undelivered pieces come, and then those of later windows.

        done: a mask of the pieces that have begun to be delivered, with `tokens` in all.
        spans: their undelivered parts, as [spans, 3]: the piece's place, and the start and stop in its sample.
        """
        kept = self._kept * done
        np.subtract.at(kept, spans[:, 0], spans[:, 2] - spans[:, 1])
        units = self._units * np.where(self._kept > 0, kept / np.maximum(self._kept, 1), done)
        return self._advance(done, spans, kept, units, tokens)._replace(is_rest=len(self.cursors) > 1)

    def _advance(
        self, done: np.ndarray, spans: np.ndarray, kept: np.ndarray, units: np.ndarray, tokens: int
    ) -> Position:
        """`kept` and `units` are those of each piece that are done."""
        credits = [each.position.credit for each in self.cursors] + self._by_cursor(units)
        by_part: dict[int, list[float]] = {}
        for cursor, credit in zip(self.cursors, credits.tolist(), strict=True):
            by_part.setdefault(cursor.part[0], []).append(credit)
        # Taking out the progress that a part's sources made together leaves how far each is ahead or behind.
        progress = {part: math.fsum(own) for part, own in by_part.items()}
        parts = tuple(map(dict, self.start.parts))
        counts = zip(self.cursors, self.places, credits.tolist(), self._by_cursor(kept).tolist(), strict=True)
        for number, (cursor, places, credit, count) in enumerate(counts):
            own = None
            if len(spans):
                own = spans[self._owners[spans[:, 0]] == number]
                own[:, 0] = places.searchsorted(own[:, 0])
            position = cursor.position_after(done[places] if len(self.cursors) > 1 else done, own)
            parts[cursor.part[0]][cursor.key] = position._replace(
                credit=credit - progress[cursor.part[0]] * cursor.share, tokens=position.tokens + int(count)
            )
        return self.start._replace(parts=parts, tokens=self.start.tokens + tokens, is_rest=False)
