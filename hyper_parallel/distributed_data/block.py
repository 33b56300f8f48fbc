"""A block: consecutive whole steps, and the cursor at each of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.mixture.position import Fim, Position
from hyper_parallel.data.windows import source_slots
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor, Grouping
from hyper_parallel.distributed_data.stats import Stats
from hyper_parallel.distributed_data.window_planner import PlannedWindow


class WindowStart(NamedTuple):
    """Where a window begins among a block's rows. It began before the block if `row` is negative.

    ungrouped: its rows before `balance=window` put them in another order.
    """

    row: int
    plan: PlannedWindow
    checksum: int
    grouping: Grouping | None
    ungrouped: Bins


@dataclass(frozen=True)
class Block:
    """Consecutive whole steps.

    rows: as their windows give them. Step j has those from `step_rows[j]` up to the next step's.
    start: the cursor before its first step.
    keys: those of the sources, by slot.
    following: the next epoch's start, where this block ends an epoch.
    held: the rows that are planned but wait for the next block.
    pooled: the indices of the samples that later blocks may draw.
    window_counts: what was read, cut and dropped, each with the row whose delivery makes it count.
    """

    rows: Bins
    step_rows: np.ndarray
    batch_size: int
    seq_len: int
    start: Cursor
    keys: Sequence[str]
    windows: Sequence[WindowStart] = ()
    following: Position | None = None
    held: Bins = Bins.empty()  # noqa: RUF009  it is never changed
    pooled: Sequence[np.ndarray] = ()
    window_counts: Sequence[tuple[int, Stats]] = ()

    @property
    def steps(self) -> int:
        return len(self.step_rows) - 1

    @cached_property
    def _filled_order(self) -> np.ndarray:
        """For each of the `batch_size` rows of each step, its number among `rows`, or one past those if it is empty."""
        numbers = self.step_rows[:-1, None] + np.arange(self.batch_size)
        return np.where(numbers < self.step_rows[1:, None], numbers, self.rows.rows).ravel()

    @cached_property
    def planned(self) -> Bins:
        """Its rows, with each short step filled with empty ones. Excluded samples still hold their places."""
        if self.rows.rows == self.steps * self.batch_size:
            return self.rows
        return Bins.concatenate([self.rows, Bins.empty(1)]).take(self._filled_order)

    @cached_property
    def bins(self) -> Bins:
        """The rows that are delivered. Step j has the `batch_size` rows from `j * batch_size` on."""
        return self.planned.without_excluded()

    @cached_property
    def fim(self) -> dict[int, Fim]:
        """That of each source which has one, by slot."""
        return {self.keys.index(key): own for key, own in self.start.history[-1].settings.fim.items()}

    def step_bins(self, step: int) -> Bins:
        return self.bins.between(step * self.batch_size, (step + 1) * self.batch_size)

    def loss_divisors(self, step: int, targets: int) -> list[int]:
        """What a step with so many targets divides its loss by: its targets, and its samples. Each is at least 1."""
        if not step and self.start.begun is not None:
            return [max(self.start.begun.targets, 1), max(self.start.begun.samples, 1)]
        row_starts, size = self.bins.row_starts, self.batch_size
        return [max(targets, 1), max(int(row_starts[(step + 1) * size] - row_starts[step * size]), 1)]

    def _by_step(self, by_row: np.ndarray) -> np.ndarray:
        return by_row.reshape(self.steps, self.batch_size).sum(axis=1)

    @cached_property
    def step_tokens(self) -> np.ndarray:
        """The tokens that each step delivers."""
        return self._by_step(self.bins.tokens)

    @cached_property
    def emptied_steps(self) -> np.ndarray:
        """The steps all of whose samples are excluded. They are passed over, like skipped ones."""
        steps = np.flatnonzero((self.step_tokens == 0) & (self._by_step(self.planned.tokens) > 0))
        return steps if self.start.begun is None else steps[steps > 0]

    @cached_property
    def counts(self) -> dict[int, Stats]:
        """What was read, cut and dropped, by the step whose delivery makes it count."""
        counts: dict[int, Stats] = {}
        for row, stats in self.window_counts:
            step = min(int(self.step_rows.searchsorted(row, "right")), self.steps) - 1
            counts.setdefault(max(step, 0), Stats()).add(stats)
        if (planned := self.planned).exclusions is not None:
            gone = np.flatnonzero(planned.exclusions[:, 0])
            steps = planned.row_starts[:: self.batch_size].searchsorted(gone, "right") - 1
            columns = planned.starts == 0, planned.stops - planned.starts, planned.exclusions[:, 1]
            samples, tokens, targets = (np.bincount(steps, own[gone]) for own in columns)
            for step in np.unique(steps).tolist():
                dropped = Stats(
                    dropped_samples=int(samples[step]),
                    dropped_tokens=int(tokens[step]),
                    dropped_targets=int(targets[step]),
                )
                counts.setdefault(step, Stats()).add(dropped)
        return counts

    @cached_property
    def repacked_steps(self) -> dict[int, Bins]:
        """The steps that `balance=lockstep` has packed for an exchange, kept until they are read."""
        return {}

    @cached_property
    def source_tokens(self) -> np.ndarray:
        """Each source's tokens in the first so many steps, excluded ones too, as [steps + 1, sources]."""
        planned, counts = self.planned, np.zeros((self.steps + 1, len(self.keys)), np.int64)
        if len(self.keys) == 1:
            counts[1:, 0] = self._by_step(planned.tokens)
        else:
            counts[1:] = self._by_source(planned, planned.stops - planned.starts)[0]
        if self.start.begun is not None:
            counts[1:2] += [self.start.begun.tokens.get(key, 0) for key in self.keys]
        return counts.cumsum(axis=0)

    @cached_property
    def _source_counts(self) -> np.ndarray:
        """Each source's delivered samples, tokens and fractions of samples in each step, as [3, steps, sources]."""
        bins = self.bins
        is_first = bins.starts == 0
        fractions = is_first if bins.fractions is None else bins.fractions
        return self._by_source(bins, is_first, bins.stops - bins.starts, fractions)

    def with_sources(self, steps: np.ndarray, stats: Stats | None) -> Stats:
        """`stats`, with each source's counts in these steps added."""
        counts = self._source_counts[:, steps].sum(axis=1)
        total = Stats(by_source=counts[:2].astype(np.int64), sample_parts=counts[2])
        if stats is not None:
            total.add(stats)
        return total

    def _by_source(self, bins: Bins, *columns: np.ndarray) -> np.ndarray:
        """The sums of columns that have an entry for each sample, as [columns, steps, sources]."""
        steps = np.repeat(np.arange(self.steps), np.diff(bins.row_starts[:: self.batch_size]))
        cells = steps * len(self.keys) + source_slots(bins.indices)
        sums = [np.bincount(cells, column, self.steps * len(self.keys)) for column in columns]
        return np.reshape(sums, (len(columns), self.steps, len(self.keys)))

    def window_at(self, row: int) -> int:
        """Which of its `windows` a row belongs to."""
        return max(number for number, window in enumerate(self.windows) if window.row <= row)

    def cursor(self, steps: int, micro_batch: int = 0) -> Cursor:
        """The cursor after so many of its steps, and `micro_batch` micro-batches of the next."""
        start, ends_epoch = self.start, steps == self.steps and self.following is not None
        if not steps and not ends_epoch:
            return start._replace(micro_batch=micro_batch)
        more = zip(self.keys, self.source_tokens[steps].tolist(), strict=True)
        tokens = {**start.tokens, **{key: start.tokens.get(key, 0) + count for key, count in more if count}}
        past = {"tokens": tokens, "counts_all_tokens": start.counts_all_tokens, "history": start.history}
        past["reweighing"] = start.reweighing
        if self.following is not None and ends_epoch:
            return Cursor(start.epoch + 1, start.step + steps, 0, self.following, **past)  # type: ignore[arg-type]
        row = int(self.step_rows[steps])
        window = self.windows[self.window_at(row)]
        delivered = row - window.row
        return Cursor(
            start.epoch,
            start.step + steps,
            start.epoch_step + steps,
            window.plan.window.start,
            *((delivered, window.checksum, window.grouping) if delivered else (0, 0, None)),
            micro_batch=micro_batch,
            emptied_steps=start.emptied_steps + int(self.emptied_steps.searchsorted(steps)),
            rest=partial(window.plan.position_after, delivered) if delivered else None,
            **past,  # type: ignore[arg-type]
        )

    def counted_ahead(self, steps: int, is_redrawn: bool) -> Stats:
        """What the first `steps` have counted of their last window's other rows, which a plan from there counts again.

        is_redrawn: that plan draws their pieces anew, and does not keep the rows.
        """
        if not (rows := self.cursor(steps).bins):
            return Stats()
        plan = self.windows[self.window_at(int(self.step_rows[steps]))].plan
        return plan.stats_after(rows) if is_redrawn else Stats(tokens_read=int(plan.placed.tokens[rows:].sum()))

    def ungrouped(self) -> np.ndarray:
        """The tokens, costs and widths that the rows of `bins` would have without `balance=window`, as [3, rows]."""
        parts = [np.zeros((3, max(self.windows[0].row, 0)), np.int64)]
        for window in self.windows:
            rows = window.ungrouped.without_excluded()
            parts.append(np.stack([rows.tokens, rows.costs, rows.widths])[:, max(-window.row, 0) :])
        return np.pad(np.concatenate(parts, axis=1)[:, : self.rows.rows], ((0, 0), (0, 1)))[:, self._filled_order]
