"""The stream of bins, cut into steps and dealt to ranks. It touches no payload and no torch."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, DataError, StateError, check_integer
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.mixture.leg import Leg
from hyper_parallel.data.mixture.pool import Pool
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import Position, Readers
from hyper_parallel.distributed_data.balance import deal_rows, group_rows
from hyper_parallel.distributed_data.block import Block, Mark
from hyper_parallel.distributed_data.course import Course
from hyper_parallel.distributed_data.drawing import Drawing, ThreadedDrawing
from hyper_parallel.distributed_data.lockstep import level_step
from hyper_parallel.distributed_data.planner import Planner, Samples
from hyper_parallel.distributed_data.recipe import MAX_BATCH_SIZE, read_phases
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.shortfall import Shortfalls
from hyper_parallel.distributed_data.state import STATE_VERSION, Cursor, State
from hyper_parallel.distributed_data.stats import Stats


def check_batch_size(
    global_batch_size: int, micro_batch_size: int, dp_size: int, option: str = "dataloader.global_batch_size"
) -> None:
    check_integer(option, global_batch_size, most=MAX_BATCH_SIZE)
    check_integer("dataloader.micro_batch_size", micro_batch_size)
    unit = dp_size * micro_batch_size
    if global_batch_size % unit:
        below = max(global_batch_size // unit, 1) * unit
        raise ConfigError(
            f"{option}={global_batch_size} must be a multiple of {unit} ({dp_size} "
            f"data-parallel ranks x dataloader.micro_batch_size={micro_batch_size}). "
            f"Sizes that fit: {below}, {below + unit}, {below + 2 * unit}."
        )


def check_phases(phases: Any, micro_batch_size: int, dp_size: int) -> None:
    for number, phase in enumerate(read_phases(phases)):
        if phase.global_batch_size:
            check_batch_size(phase.global_batch_size, micro_batch_size, dp_size, f"phases.{number}.global_batch_size")


class Schedule:
    """Which rows make each step, and which rank gets which. Every rank computes the same one.

    `batch_size`, `micro_batches` and the planner's `seq_len` are those before any phase. A block has its own.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        planner: Planner,
        *,
        global_batch_size: int,
        micro_batch_size: int,
        dp_size: int,
        drop_last: bool,
        phases: Sequence[Any] = (),
        order_version: int = STATE_VERSION,
    ) -> None:
        check_batch_size(global_batch_size, micro_batch_size, dp_size)
        check_phases(phases, micro_batch_size, dp_size)
        self.dataset, self.sampler, self.planner, self.drop_last = dataset, sampler, planner, drop_last
        self.batch_size, self.micro_batch_size, self.dp_size = int(global_batch_size), int(micro_batch_size), dp_size
        self.micro_batches = self.batch_size // (dp_size * self.micro_batch_size)
        sizes = self.batch_size, self.micro_batch_size, dp_size
        self.course = Course(dataset, sampler, planner, *sizes, drop_last, read_phases(phases), order_version)
        self.source, self.sharded, self.balance = self.course.source, self.course.sharded, self.course.balance
        self.shortfalls = None if planner.keep_all else Shortfalls(dataset, planner)

    def start(self, epoch: int = 0, previous: Cursor | None = None) -> Cursor:
        return self.course.start(epoch, previous)

    def state(self, cursor: Cursor) -> State:
        return self.course.state(cursor)

    def resume(self, saved: State) -> Cursor:
        return self.course.resume(saved)

    def micro_batches_of(self, batch_size: int) -> int:
        return batch_size // (self.dp_size * self.micro_batch_size)

    def blocks(
        self, cursor: Cursor, samples: Samples, readers: Readers | None = None, threads: int = 1
    ) -> Iterator[Block]:
        """The rest of the cursor's epoch. Only the last block can be empty. `threads` are for measured data."""
        course = self.course
        drawing = ThreadedDrawing(course, samples, threads) if threads > 1 else Drawing(course, samples, readers)
        coming: Cursor | None = cursor
        with closing(drawing):
            while coming is not None:
                leg = course.timeline.at(coming.total)
                coming = yield from self._leg_blocks(course.enter(coming, leg), leg, coming is not cursor, drawing)

    def _leg_blocks(
        self, cursor: Cursor, leg: Leg, is_counted: bool, drawing: Drawing
    ) -> Generator[Block, None, Cursor | None]:
        """Up to the epoch's end, or else to the next phase, whose cursor is returned."""
        size, course = leg.global_batch_size, self.course
        until = course.timeline.next_start(cursor.total)
        position, resumed = cursor.window, cursor if cursor.bins else None
        held, marks, counts = Bins.empty(), [], []
        while True:
            bins, stats, mark, after, last = self._plan(position, cursor, resumed, held.rows, leg, drawing)
            marks.append(mark)
            counts.append((held.rows, Stats() if resumed and is_counted else stats))
            held = Bins.concatenate([held, bins]) if held.rows else bins
            position, resumed = after, None
            # The epoch's last step must be known as such when it is delivered, so something is always held back.
            steps = held.rows // size - 1 if leg.drop_last else (held.rows - 1) // size
            is_cut = False
            if until is not None and steps > 0:
                reached = held.tokens[: steps * size].reshape(steps, size).sum(axis=1).cumsum() + cursor.total >= until
                is_cut = bool(reached[-1])
                steps = int(reached.argmax()) + 1 if is_cut else steps
            block = Block(held, size, cursor, marks, {}, Bins.empty(), None, leg.seq_len, course.keys)
            if last and not is_cut:
                yield self._last_block(block, leg, counts, course.following(cursor.epoch + 1, position))
                return None
            if steps > 0:
                rows = steps * size
                first = block.mark_at(rows)
                due = [count for count in counts if count[0] < rows]
                block = replace(block, bins=held.between(0, rows), held=held.between(rows, held.rows))
                cursor = block.cursor(steps)
                if is_cut:
                    # Windows that have no row lie behind the cursor, and the window at it may be drawn anew.
                    due += [count for count in counts if count[0] == rows][:-1]
                    plan = marks[first].plan
                    if plan and cursor.bins and not course.timeline.at(cursor.total).keeps_rows_of(leg):
                        due.append((rows, plan.uncounted(cursor.bins)))
                pooled = _keep_only(drawing.loaded, marks[first:])
                yield replace(block, counts=_by_step(due, size, steps), pooled=pooled)
                if is_cut:
                    return cursor
                held, marks = block.held, [mark._replace(row=mark.row - rows) for mark in marks[first:]]
                counts = [(row - rows, stats) for row, stats in counts if row >= rows]

    def _plan(
        self,
        position: Position,
        cursor: Cursor,
        resumed: Cursor | None,
        row: int,
        leg: Leg,
        drawing: Drawing,
    ) -> tuple[Bins, Stats, Mark, Position, bool]:
        """The window's rows that are still to come, its counts and mark, the next one's start, and if it is last."""
        course, samples, plan = self.course, drawing.samples, None
        if course.mixture is None:
            window = self.source.window(cursor.epoch, position, drawing.readers)
            bins, stats = self.planner.plan(window, samples)
        else:
            plan, bins, stats, window = drawing.window(position, leg)
        if self.shortfalls is not None:
            self.shortfalls.see(window, None if samples.counts_by_reading else samples.count_targets)
        checksum = zlib.crc32(bins.stops.astype("<i8").data, zlib.crc32(bins.row_starts.astype("<i8").data))
        grouping, ungrouped, size = resumed.grouping if resumed else None, bins, leg.global_batch_size
        if leg.regroups and not resumed:
            grouping = {"batch_size": size, "offset": row % size, "costs": course.cost_fingerprint()}
        if grouping is not None and bins.rows:
            key = derive_seed(self.sampler.seed, "steps", cursor.epoch, checksum)
            order = group_rows(bins.costs, grouping["batch_size"], grouping["offset"], key)
            bins, plan = bins.take(order), plan and plan.take(order)
        if resumed:
            if checksum != resumed.checksum or resumed.bins >= bins.rows:
                raise StateError(
                    "The state's window no longer packs as it did, so the data's lengths or order have changed "
                    "since it was saved. Restore the data, or start a new run."
                )
            bins, row = bins.between(resumed.bins, bins.rows), -resumed.bins
            stats = Stats(tokens_read=int(bins.tokens.sum()))
        mark = Mark(row, position, window.here, checksum, grouping, window.metadata.tokens, ungrouped, plan)
        return bins, stats, mark, window.after, window.last

    def _last_block(self, block: Block, leg: Leg, counts: list[tuple[int, Stats]], following: Position) -> Block:
        bins, size, planned = block.bins, block.batch_size, block.bins.rows
        if leg.drop_last:
            bins, tail = bins.between(0, planned - planned % size), bins.between(planned - planned % size, planned)
            dropped = Stats(dropped_samples=int((tail.starts == 0).sum()), dropped_tokens=int(tail.tokens.sum()))
            counts = [*counts, (planned, dropped)]
        else:
            bins = Bins.concatenate([bins, Bins.empty(-planned % size)])
        if not bins.rows and not block.start.epoch_step:
            if self.course.has_run_out(block.start):
                raise DataError(
                    f"Every source has reached its max_passes, after {block.start.total:,} tokens. "
                    "Raise one, add data, or end the run here."
                )
            # What is left of a fraction of a pass may be less than a step.
            if not self.course.has_run_out(block.start._replace(window=following)):
                raise _no_step(planned, size)
        return replace(block, bins=bins, counts=_by_step(counts, size, bins.rows // size), following=following)

    def deal(self, block: Block, steps: np.ndarray, balanced: bool = True) -> np.ndarray:
        """The block's row numbers as [step, rank, row], for some of its steps. `dealt` has what ranks get."""
        rows = np.arange(block.batch_size)
        if self.sharded:
            dealt = rows.reshape(1, -1, self.dp_size).transpose(0, 2, 1)
        elif self.balance == "none" or not balanced:
            dealt = rows.reshape(-1, self.dp_size, self.micro_batch_size).transpose(1, 0, 2)
            dealt = dealt.reshape(1, self.dp_size, -1)
        else:
            dealt = deal_rows(block.bins.costs.reshape(-1, block.batch_size)[steps], self.dp_size)
        return dealt + steps[:, None, None] * block.batch_size

    @property
    def levels(self) -> bool:
        """Whether each step is worked on by `balance=lockstep`, which takes milliseconds."""
        return self.balance == "lockstep" and self.dp_size > 1

    def dealt(self, block: Block, steps: np.ndarray, keep: bool = False) -> tuple[Bins, np.ndarray]:
        """Rows, and which of them the ranks get in these steps, as [step, rank, row]. `keep` is for a second call."""
        dealt = self.deal(block, steps)
        if not self.levels:
            return block.bins, dealt
        layout, parts = (block.seq_len, self.dp_size, self.micro_batch_size), []
        for step, rows in zip(steps.tolist(), dealt, strict=True):
            known = block.levelled.pop(step, None)
            parts.append(known or level_step(block.bins.take(rows.ravel()), self.planner, *layout))
            if keep:
                block.levelled[step] = parts[-1]
        return Bins.concatenate([Bins.empty(), *parts]), np.arange(dealt.size).reshape(dealt.shape)


def _no_step(rows: int, size: int) -> Exception:
    if rows:
        return ConfigError(
            f"The data fills {rows} rows, so dropping the last step leaves no step of {size}. "
            "Lower dataloader.global_batch_size, or set dataloader.drop_last=false."
        )
    return DataError(
        "The epoch has no sample to train on: each one is empty, has no target within packing.seq_len, "
        "or is dropped by packing.oversized. Raise packing.seq_len, or check the data with task=verify."
    )


def _keep_only(loaded: dict[str, Any], marks: Sequence[Mark]) -> list[np.ndarray]:
    """Forget the pools that these windows do not draw from. Returns the indices of the others' samples."""
    for name in loaded.keys() - {name for mark in marks if mark.plan for name in mark.plan.drawn.used}:
        del loaded[name]
    return [(each.records if isinstance(each, Pool) else each).indices for each in loaded.values()]


def _by_step(counts: list[tuple[int, Stats]], batch_size: int, steps: int) -> dict[int, Stats]:
    due: dict[int, Stats] = {}
    for row, stats in counts:
        due.setdefault(max(min(row // batch_size, steps - 1), 0), Stats()).add(stats)
    return due
