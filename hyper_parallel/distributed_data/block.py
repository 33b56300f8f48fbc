"""Consecutive whole steps, and the cursor at each of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.windows import Position, source_slots
from hyper_parallel.distributed_data.mixing import MixedPlan
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.stats import Stats


class Mark(NamedTuple):
    """Where a window begins among a block's rows; before the block, if `row` is negative.

    lengths: of its samples, as read.  ungrouped: its rows before `balance=window` regrouped them.
    """

    row: int
    start: Position
    here: Position
    checksum: int
    grouping: dict[str, Any] | None
    lengths: np.ndarray
    ungrouped: Bins
    plan: MixedPlan | None


@dataclass(frozen=True)
class Block:
    """Consecutive whole steps: step j is rows `j * batch_size` up to the next step's.

    counts: what was read, cut and dropped, by the step whose delivery makes it count.
    held: rows that are planned but wait for the next block.
    following: the next epoch's start, where this block ends an epoch.
    keys: the sources', by slot.  pooled: the indices of the samples that later blocks may draw.
    """

    bins: Bins
    batch_size: int
    start: Cursor
    marks: list[Mark]
    counts: dict[int, Stats]
    held: Bins
    following: Position | None
    seq_len: int = 0
    keys: Sequence[str] = ("",)
    pooled: Sequence[np.ndarray] = ()

    @property
    def steps(self) -> int:
        return self.bins.rows // self.batch_size

    @cached_property
    def levelled(self) -> dict[int, Bins]:
        """Steps that `balance=lockstep` has packed for an exchange, until they are read."""
        return {}

    def step_bins(self, step: int) -> Bins:
        return self.bins.between(step * self.batch_size, (step + 1) * self.batch_size)

    @cached_property
    def source_tokens(self) -> np.ndarray:
        """Each source's tokens in the block's first steps, as [steps + 1, sources]."""
        counts = np.zeros((self.steps + 1, len(self.keys)), np.int64)
        if len(self.keys) == 1:
            counts[1:, 0] = self.bins.tokens.reshape(self.steps, self.batch_size).sum(axis=1)
        else:
            counts[1:] = self._by_source(self.bins.stops - self.bins.starts)
        return counts.cumsum(axis=0)

    @cached_property
    def source_samples(self) -> np.ndarray:
        """Each source's samples in each step, as [2, steps, sources]: those that begin there, and all parts of any."""
        firsts = self.bins.starts == 0
        parts = [mark.plan.sample_parts(max(-mark.row, 0)) for mark in self.marks if mark.plan]
        return np.stack(
            [self._by_source(each) for each in (firsts, np.concatenate(parts)[: len(firsts)] if parts else firsts)]
        )

    def with_sources(self, steps: np.ndarray, stats: Stats | None) -> Stats:
        """`stats`, and each source's counts in these steps."""
        firsts, parts = self.source_samples[:, steps].sum(axis=1)
        tokens = (self.source_tokens[steps + 1] - self.source_tokens[steps]).sum(axis=0)
        total = Stats(by_source=np.array([firsts, tokens], np.int64), sample_parts=parts)
        if stats is not None:
            total.add(stats)
        return total

    def _by_source(self, values: np.ndarray) -> np.ndarray:
        steps = np.repeat(np.arange(self.steps), np.diff(self.bins.row_starts[:: self.batch_size]))
        cells = steps * len(self.keys) + source_slots(self.bins.indices)
        return np.bincount(cells, values, self.steps * len(self.keys)).reshape(self.steps, len(self.keys))

    def mark_at(self, row: int) -> int:
        """Which of the marks is that of the row's window."""
        return max(number for number, mark in enumerate(self.marks) if mark.row <= row)

    def cursor(self, steps: int, micro_batch: int = 0) -> Cursor:
        """After `steps` of the block's steps, and `micro_batch` micro-batches of the next."""
        epoch, step, epoch_step = self.start[:3]
        tokens = self.start.tokens
        if tokens is not None:
            more = zip(self.keys, self.source_tokens[steps].tolist(), strict=True)
            tokens = {**tokens, **{key: tokens.get(key, 0) + count for key, count in more if count}}
        past: dict[str, Any] = {"tokens": tokens, "history": self.start.history}
        if steps == self.steps and self.following is not None:
            return Cursor(epoch + 1, step + steps, 0, self.following, **past)
        row = steps * self.batch_size
        mark = self.marks[self.mark_at(row)]
        if mark.row == row:
            return Cursor(epoch, step + steps, epoch_step + steps, mark.start, micro_batch=micro_batch, **past)
        place = mark.here, row - mark.row, mark.checksum, mark.grouping
        rest = None if mark.plan is None else partial(mark.plan.rest, row - mark.row)
        return Cursor(epoch, step + steps, epoch_step + steps, *place, micro_batch, rest=rest, **past)

    def ungrouped(self) -> np.ndarray:
        """The tokens, costs and widths that its rows would have without `balance=window`, as [3, rows]."""
        parts = [
            np.stack([mark.ungrouped.tokens, mark.ungrouped.costs, mark.ungrouped.widths])[:, max(-mark.row, 0) :]
            for mark in self.marks
        ]
        rows = np.concatenate(parts, axis=1)[:, : self.bins.rows]
        return np.pad(rows, ((0, 0), (0, self.bins.rows - rows.shape[1])))
