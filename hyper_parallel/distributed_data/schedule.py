"""The stream of bins, cut into steps and dealt to ranks. It touches no payload and no torch."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, DataError, StateError, check_integer
from hyper_parallel.data.hashing import derive_seed, fingerprint
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import Order, Position, Readers, Window, open_windows
from hyper_parallel.distributed_data.balance import deal_rows, group_rows
from hyper_parallel.distributed_data.planner import Planner, Samples
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.shortfall import Shortfalls
from hyper_parallel.distributed_data.state import Cursor, State
from hyper_parallel.distributed_data.stats import Stats

MAX_BATCH_SIZE = 1 << 24


def check_batch_size(global_batch_size: int, micro_batch_size: int, dp_size: int) -> None:
    check_integer("dataloader.global_batch_size", global_batch_size, most=MAX_BATCH_SIZE)
    check_integer("dataloader.micro_batch_size", micro_batch_size)
    unit = dp_size * micro_batch_size
    if global_batch_size % unit:
        below = max(global_batch_size // unit, 1) * unit
        raise ConfigError(
            f"dataloader.global_batch_size={global_batch_size} must be a multiple of {unit} ({dp_size} "
            f"data-parallel ranks x dataloader.micro_batch_size={micro_batch_size}). "
            f"Sizes that fit: {below}, {below + unit}, {below + 2 * unit}."
        )


class _Mark(NamedTuple):
    """Where a window begins among a block's rows; before the block, if `row` is negative."""

    row: int
    start: Position
    here: Position
    checksum: int
    grouping: dict[str, Any] | None


@dataclass(frozen=True)
class Block:
    """Consecutive whole steps: step j is rows `j * batch_size` up to the next step's.

    counts: what was read, cut and dropped, by the step whose delivery makes it count.
    held: rows that are planned but wait for the next block.
    following: the next epoch's start, where this block ends an epoch.
    """

    bins: Bins
    batch_size: int
    start: Cursor
    marks: list[_Mark]
    counts: dict[int, Stats]
    held: Bins
    following: Position | None

    @property
    def steps(self) -> int:
        return self.bins.rows // self.batch_size

    def cursor(self, steps: int, micro_batch: int = 0) -> Cursor:
        """After `steps` of the block's steps, and `micro_batch` micro-batches of the next."""
        epoch, step, epoch_step = self.start[:3]
        if steps == self.steps and self.following is not None:
            return Cursor(epoch + 1, step + steps, 0, self.following)
        row = steps * self.batch_size
        mark = next(mark for mark in reversed(self.marks) if mark.row <= row)
        if mark.row == row:
            return Cursor(epoch, step + steps, epoch_step + steps, mark.start, micro_batch=micro_batch)
        place = mark.here, row - mark.row, mark.checksum, mark.grouping
        return Cursor(epoch, step + steps, epoch_step + steps, *place, micro_batch)


class Schedule:
    """Which rows make each step, and which rank gets which. Every rank computes the same one."""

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
    ) -> None:
        check_batch_size(global_batch_size, micro_batch_size, dp_size)
        self.sampler, self.planner, self.drop_last = sampler, planner, drop_last
        self.batch_size, self.micro_batch_size, self.dp_size = int(global_batch_size), int(micro_batch_size), dp_size
        self.micro_batches = self.batch_size // (dp_size * self.micro_batch_size)
        self.dataset = dataset
        self.shortfalls = None if planner.keep_all else Shortfalls(dataset, planner)
        self.source = open_windows(dataset, Order(sampler, planner.window, dp_size, planner.kept_tokens))
        self.sharded = dp_size > 1 and (sampler.data_sharding or dataset.sharded)
        self.balance = "none" if self.sharded else planner.balance

    def start(self, epoch: int = 0, previous: Cursor | None = None) -> Cursor:
        position = self.source.start(epoch, previous.window if previous else None)
        return Cursor(epoch, previous.step if previous else 0, 0, position)

    def state(self, cursor: Cursor) -> State:
        settings = {**self.sampler.settings(), **self.planner.settings(), **self.source.settings()}
        layout = {
            "the number of data-parallel ranks": self.dp_size,
            "dataloader.global_batch_size": self.batch_size,
            "dataloader.micro_batch_size": self.micro_batch_size,
            "dataloader.drop_last": self.drop_last,
            "packing.balance": self.balance,
            "the cost model (packing.attention_ratio)": self._cost_fingerprint(),
            "the blend's weights": self.source.step_settings(),
        }
        return State(cursor, self.source.fingerprints(), settings, layout)

    def resume(self, saved: State) -> Cursor:
        cursor, former = saved.cursor, self.dataset.former_fingerprints()
        saved = saved._replace(data={name: former.get(known, known) for name, known in saved.data.items()})
        saved.check(self.state(cursor))
        if not cursor.window.keys() >= self.source.start(0, None).keys():
            raise StateError("The loader state is damaged: its window is missing or wrong.")
        if cursor.grouping is not None and cursor.grouping.get("costs") != self._cost_fingerprint():
            raise StateError(
                "The state's window was grouped by packing.balance=window under another cost model. "
                "Set packing.attention_ratio and packing.cost_model back."
            )
        self.source.resume(cursor.window, saved.data)
        return cursor

    def _cost_fingerprint(self) -> str:
        probe = np.array([1, 7, 1000, 4093, 131_071], np.int64)
        return fingerprint(np.asarray(self.planner.cost_model(probe, np.arange(6), probe), np.int64).tolist())

    def blocks(self, cursor: Cursor, samples: Samples, readers: Readers | None = None) -> Iterator[Block]:
        """The rest of the cursor's epoch. Only the last block can be empty."""
        size = self.batch_size
        position, resumed = cursor.window, cursor if cursor.bins else None
        held, marks, counts = Bins.empty(), [], []
        while True:
            window = self.source.window(cursor.epoch, position, readers)
            bins, stats, mark = self._plan(window, position, cursor, resumed, held.rows, samples)
            marks.append(mark)
            counts.append((held.rows, stats))
            held = Bins.concatenate([held, bins]) if held.rows else bins
            position, resumed = window.after, None
            if window.last:
                yield self._last_block(held, cursor, marks, counts, self.source.start(cursor.epoch + 1, position))
                return
            # The epoch's last step must be known as such when it is delivered, so something is always held back.
            steps = held.rows // size - 1 if self.drop_last else (held.rows - 1) // size
            if steps > 0:
                rows = steps * size
                due = _by_step([count for count in counts if count[0] < rows], size, steps)
                block = Block(held.between(0, rows), size, cursor, marks, due, held.between(rows, held.rows), None)
                yield block
                cursor, held = block.cursor(steps), block.held
                first = max(number for number, mark in enumerate(marks) if mark.row <= rows)
                marks = [mark._replace(row=mark.row - rows) for mark in marks[first:]]
                counts = [(row - rows, stats) for row, stats in counts if row >= rows]

    def _plan(
        self, window: Window, start: Position, cursor: Cursor, resumed: Cursor | None, row: int, samples: Samples
    ) -> tuple[Bins, Stats, _Mark]:
        bins, stats = self.planner.plan(window, samples)
        if self.shortfalls is not None:
            self.shortfalls.see(window, None if samples.counts_by_reading else samples.count_targets)
        checksum = zlib.crc32(bins.stops.astype("<i8").data, zlib.crc32(bins.row_starts.astype("<i8").data))
        grouping = resumed.grouping if resumed else None
        if self.balance == "window" and not resumed:
            costs = self._cost_fingerprint()
            grouping = {"batch_size": self.batch_size, "offset": row % self.batch_size, "costs": costs}
        if grouping is not None and bins.rows:
            key = derive_seed(self.sampler.seed, "steps", cursor.epoch, checksum)
            bins = bins.take(group_rows(bins.costs, grouping["batch_size"], grouping["offset"], key))
        if resumed:
            if checksum != resumed.checksum or resumed.bins >= bins.rows:
                raise StateError(
                    "The state's window no longer packs as it did, so the data's lengths or order have changed "
                    "since it was saved. Restore the data, or start a new run."
                )
            bins, row = bins.between(resumed.bins, bins.rows), -resumed.bins
            stats = Stats(tokens_read=int(bins.tokens.sum()))
        return bins, stats, _Mark(row, start, window.here, checksum, grouping)

    def _last_block(
        self, bins: Bins, cursor: Cursor, marks: list[_Mark], counts: list[tuple[int, Stats]], following: Position
    ) -> Block:
        size, planned = self.batch_size, bins.rows
        if self.drop_last:
            bins, tail = bins.between(0, planned - planned % size), bins.between(planned - planned % size, planned)
            dropped = Stats(dropped_samples=int((tail.starts == 0).sum()), dropped_tokens=int(tail.tokens.sum()))
            counts = [*counts, (planned, dropped)]
        else:
            bins = Bins.concatenate([bins, Bins.empty(-planned % size)])
        if not bins.rows and not cursor.epoch_step:
            if planned:
                raise ConfigError(
                    f"The data fills {planned} rows, so dropping the last step leaves no step of {size}. "
                    "Lower dataloader.global_batch_size, or set dataloader.drop_last=false."
                )
            raise DataError(
                "The epoch has no sample to train on: each one is empty, has no target within packing.seq_len, "
                "or is dropped by packing.oversized. Raise packing.seq_len, or check the data with task=verify."
            )
        return Block(bins, size, cursor, marks, _by_step(counts, size, bins.rows // size), Bins.empty(), following)

    def deal(self, block: Block, steps: np.ndarray, balanced: bool = True) -> np.ndarray:
        """The block's row numbers as [step, rank, row], for some of its steps."""
        rows = np.arange(self.batch_size)
        if self.sharded:
            dealt = rows.reshape(1, -1, self.dp_size).transpose(0, 2, 1)
        elif self.balance == "none" or not balanced:
            dealt = rows.reshape(-1, self.dp_size, self.micro_batch_size).transpose(1, 0, 2)
            dealt = dealt.reshape(1, self.dp_size, -1)
        else:
            dealt = deal_rows(block.bins.costs.reshape(-1, self.batch_size)[steps], self.dp_size)
        return dealt + steps[:, None, None] * self.batch_size


def _by_step(counts: list[tuple[int, Stats]], batch_size: int, steps: int) -> dict[int, Stats]:
    due: dict[int, Stats] = {}
    for row, stats in counts:
        due.setdefault(max(min(row // batch_size, steps - 1), 0), Stats()).add(stats)
    return due
