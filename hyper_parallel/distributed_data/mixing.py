"""A drawn window's rows, in an order that keeps every step close to the mixture. Stored states depend on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.mixture.draw import Drawn
from hyper_parallel.data.windows import Position, Window, source_slots
from hyper_parallel.distributed_data.planner import Planner, Samples
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.stats import Stats


class _AsSamples:
    """Shows a planner each piece as a sample, whose index is its place in the window."""

    def __init__(self, drawn: Drawn, samples: Samples) -> None:
        self._drawn, self._samples, self.counts_by_reading = drawn, samples, samples.counts_by_reading

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        offsets = self._drawn.starts[indices]
        return self._samples.count_targets(self._drawn.indices[indices], starts + offsets, stops + offsets)

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Any]:
        offsets = self._drawn.starts[indices]
        return self._samples.read(self._drawn.indices[indices], starts + offsets, stops + offsets)

    def origin(self, index: int) -> Origin:
        return self._samples.origin(int(self._drawn.indices[index]))


@kernel
def _mix(row_starts: np.ndarray, sources: np.ndarray, lengths: np.ndarray, shares: np.ndarray) -> np.ndarray:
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


@dataclass(frozen=True)
class MixedPlan:
    """`placed` are the rows, with places in the window for indices, and starts and stops within those pieces."""

    drawn: Drawn
    placed: Bins
    planner: Planner

    @classmethod
    def of(cls, drawn: Drawn, planner: Planner, samples: Samples) -> "MixedPlan":
        tokens, is_concat = drawn.metadata.tokens, planner.strategy == "concat"
        # Cutting a full piece again at a row's end would only halve its context.
        own_rows = (tokens == planner.seq_len) & (drawn.lengths > tokens) if is_concat and drawn.spreads else None
        window = Window(np.arange(len(tokens)), drawn.metadata, {}, drawn.after, drawn.last, own_rows=own_rows)
        placed = planner.plan(window, _AsSamples(drawn, samples))[0]
        # Concat's rows are in the order of their tokens, which is mixed already.
        if np.count_nonzero(drawn.counts) > 1 and placed.rows and not is_concat:
            sources, lengths = source_slots(drawn.indices)[placed.indices], placed.stops - placed.starts
            totals = np.bincount(sources, lengths)
            placed = placed.take(_mix(placed.row_starts, sources, lengths, totals / totals.sum()))
        return cls(drawn, placed, planner)

    def take(self, rows: np.ndarray) -> "MixedPlan":
        return replace(self, placed=self.placed.take(rows))

    def bins(self) -> Bins:
        placed, offsets = self.placed, self.drawn.starts[self.placed.indices]
        indices = self.drawn.indices[placed.indices]
        return placed._replace(indices=indices, starts=placed.starts + offsets, stops=placed.stops + offsets)

    @cached_property
    def _parts(self) -> np.ndarray:
        """How many rows each piece is in."""
        return np.bincount(self.placed.indices, minlength=len(self.drawn.indices))

    def _done(self, rows: int) -> np.ndarray:
        """The pieces that have begun in the first `rows`. One that is in no row is done once they have passed it."""
        done = self._parts == 0
        done[len(done) * rows // max(self.placed.rows, 1) :] = False
        done[self.placed.indices[: self.placed.row_starts[rows]]] = True
        return done

    def rest(self, rows: int) -> Position:
        """The place from which exactly what the first `rows` leave is drawn."""
        done, later = self._done(rows), self.placed.between(rows, self.placed.rows)
        spans = np.stack([column[done[later.indices]] for column in (later.indices, later.starts, later.stops)], axis=1)
        spans[:, 1:] += self.drawn.starts[spans[:, :1]]
        return self.drawn.rest(done, spans, int(self.placed.tokens[:rows].sum()))

    def sample_parts(self, row: int) -> np.ndarray:
        """How much of its sample each entry is, from a row on. One that is not split counts as a whole."""
        placed = self.placed.between(row, self.placed.rows)
        lengths = self.drawn.lengths[placed.indices]
        is_piece = self.drawn.metadata.tokens[placed.indices] < lengths
        return np.where(is_piece, (placed.stops - placed.starts) / lengths, placed.starts == 0)

    def stats(self) -> Stats:
        """What was read, cut and dropped."""
        return replace(self._count(slice(None)), skipped_records=self.drawn.skipped)

    def uncounted(self, rows: int) -> Stats:
        """What takes the rest of the window out of `stats` again, where it is drawn anew."""
        done, later = self._done(rows), self.placed.between(rows, self.placed.rows)
        rest = self._count(~done)
        rest.tokens_read += int((later.stops - later.starts)[done[later.indices]].sum())
        return rest.negated()

    def _count(self, which: np.ndarray | slice) -> Stats:
        drawn, placed, metadata = self.drawn, self.placed, self.drawn.metadata
        kept = np.bincount(placed.indices, placed.stops - placed.starts, len(drawn.indices))[which].astype(np.int64)
        tokens, parts = metadata.tokens[which], self._parts[which]
        first, is_piece = (drawn.starts[which] == 0) & (tokens > 0), tokens < drawn.lengths[which]
        split, truncated = is_piece | (parts > 1), (parts > 0) & (kept < tokens)
        oversized = (kept > self.planner.seq_len) & (parts == 1)
        if placed.shared is not None:
            in_wide_rows = placed.indices[np.repeat(placed.widths > self.planner.seq_len, np.diff(placed.row_starts))]
            oversized &= np.isin(np.arange(len(drawn.indices)), in_wide_rows)[which]
        if self.planner.max_patches is not None and metadata.patches is not None:
            oversized |= (metadata.patches[which] > self.planner.max_patches) & (parts > 0)
        read = int(tokens.sum())
        return Stats(
            samples_read=int(np.count_nonzero(first)),
            tokens_read=read,
            split_samples=int(np.count_nonzero(first & split)),
            split_tokens=int(tokens[split].sum()),
            truncated_samples=int(np.count_nonzero(truncated)),
            truncated_tokens=int((tokens - kept)[truncated].sum()),
            oversized_samples=int(np.count_nonzero(oversized)),
            dropped_samples=int(np.count_nonzero(first & ~is_piece & (parts == 0))),
            dropped_tokens=read - int(kept.sum()),
        )
