"""The stream of rows, cut into steps and dealt to ranks. It touches no payload and no torch."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, DataError, check_integer
from hyper_parallel.data.hashing import derive_seed, spread
from hyper_parallel.data.mixture.pool import PoolCache, changed_lengths
from hyper_parallel.data.mixture.position import EVERY_RECORD, PhaseSettings, Position
from hyper_parallel.data.mixture.sized_reader import SizedReader
from hyper_parallel.data.mixture.sources import EACH_ONCE
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import ReadingGroup
from hyper_parallel.distributed_data.balance import deal_rows, group_rows
from hyper_parallel.distributed_data.block import Block, WindowStart
from hyper_parallel.distributed_data.lockstep import level_step
from hyper_parallel.distributed_data.phases import MAX_BATCH_SIZE, read_phases
from hyper_parallel.distributed_data.planner import Planner, Samples
from hyper_parallel.distributed_data.run_order import RunOrder
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor, Grouping
from hyper_parallel.distributed_data.stats import Stats, count_dropped
from hyper_parallel.distributed_data.truncation import TruncationReports, check_lengths
from hyper_parallel.distributed_data.window_planner import ThreadedWindowPlanner, WindowPlanner

# A blend's epochs may be short and many. This many steps at the end of each share their rows, so that the last is
# not left nearly empty.
_EVENED_STEPS = 5
_CHECKED_SAMPLES = 64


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

    `batch_size` and the planner's `seq_len` are those before any phase. A block has its own.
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
    ) -> None:
        check_batch_size(global_batch_size, micro_batch_size, dp_size)
        check_phases(phases, micro_batch_size, dp_size)
        self.dataset, self.sampler = dataset, sampler
        self.batch_size, self.micro_batch_size, self.dp_size = int(global_batch_size), int(micro_batch_size), dp_size
        sizes = self.batch_size, self.micro_batch_size, dp_size
        self.order = RunOrder(dataset, sampler, planner, *sizes, drop_last, read_phases(phases))
        self.is_sharded, self.balance = self.order.is_sharded, self.order.balance
        for reader in self.order.mixture.readers.values() if planner.strategy == "concat" else ():
            if reader.is_measured:
                planner.check_concat(reader.dataset.metadata(spread(len(reader.dataset), _CHECKED_SAMPLES)))
        self.truncation = None if planner.keep_all else TruncationReports(dataset, planner, self._chosen)
        self._evens_out = bool(dataset.source_names) and not (self.is_sharded or planner.keep_all)
        self._checked: set[tuple[Planner, tuple[Any, ...]]] = set()

    def _chosen(self, name: str | None, count: int) -> np.ndarray | None:
        """A sample of the indices that a source's first rule chooses, or None if it has none."""
        key = self.order.mixture.keys[0 if name is None else self.order.mixture.names.index(name)]
        reader, phases = self.order.mixture.readers[key], self.order.phase_schedule.settings
        rule = next((each.rules.get(key) for each in phases if key in each.weights), None)
        return reader.sample(rule, count) if rule and isinstance(reader, SizedReader) else None

    @property
    def planner(self) -> Planner:
        """With the policy for long samples that the last resumed state has left it."""
        return self.order.planner

    def check_lengths(self, cursor: Cursor) -> None:
        """Refuse the samples that this phase or a later one cannot train whole, where their lengths are known."""
        phases, mixture = self.order.phase_schedule, self.order.mixture
        coming = [each for start, each in zip(phases.starts, phases.settings, strict=True) if start > cursor.total]
        for settings in (self.order.settings_at(cursor), *coming):
            planner = mixture.policy(settings.seq_len)
            rules = tuple((key, settings.rules.get(key, EVERY_RECORD)) for key in settings.weights)
            assert isinstance(planner, Planner)
            if (planner, rules) not in self._checked:
                readers = mixture.readers  # a replay does not open the sources that joined after its step
                check_lengths({readers[key]: rule for key, rule in rules if key in readers}, planner)
                self._checked.add((planner, rules))

    @property
    def exchanges(self) -> bool:
        """Whether the run is on the exchange route."""
        return self.order.mixture.exchanges

    def micro_batches_of(self, batch_size: int) -> int:
        """Each rank's micro-batches in a step of so many rows."""
        return batch_size // (self.dp_size * self.micro_batch_size)

    def blocks(
        self,
        cursor: Cursor,
        samples: Samples,
        ranks: ReadingGroup | None = None,
        threads: int = 1,
        cache: PoolCache | None = None,
    ) -> Iterator[Block]:
        """The rest of the cursor's epoch. Only the last block can be empty. `threads` are for measured data.

        cache: the pools that earlier blocks from the same `samples` have left.
        """
        order = self.order
        self.check_lengths(cursor)
        if threads > 1:
            planner: WindowPlanner = ThreadedWindowPlanner(order.mixture, samples, threads)
        else:
            planner = WindowPlanner(order.mixture, samples, ranks, cache)
        coming: Cursor | None = cursor
        with closing(planner):
            while coming is not None:
                settings = order.settings_at(coming)
                is_counted = coming is not cursor
                coming = yield from self._phase_blocks(order.enter(coming, settings), settings, is_counted, planner)

    def _phase_blocks(
        self, cursor: Cursor, settings: PhaseSettings, is_counted: bool, planner: WindowPlanner
    ) -> Generator[Block, None, Cursor | None]:
        """The blocks up to the epoch's end, or up to the next phase, whose first cursor is then returned.

        is_counted: an earlier block has counted the window that the cursor stands in.
        """
        size, order = settings.global_batch_size, self.order
        until = order.phase_schedule.next_start(cursor.total)
        position, resumed = cursor.window, cursor if cursor.bins else None
        held = Bins.empty(cursor.begun.rows if cursor.begun else 0)
        windows: list[WindowStart] = []
        counts: list[tuple[int, Stats]] = []
        while True:
            window = self._plan_window(planner, position, settings, cursor.epoch, resumed, held.rows)
            bins, drawn = window.plan.bins, window.plan.window
            if resumed:
                bins = bins.between(resumed.bins, bins.rows)
                counts.append((0, Stats(tokens_read=0 if is_counted else int(bins.tokens.sum()))))
            else:
                counts.append((held.rows, window.plan.stats))
            windows.append(window)
            held = Bins.concatenate([held, bins]) if held.rows else bins
            position, resumed = drawn.after.in_next_epoch() if drawn.ends_epoch else drawn.after, None
            is_last = drawn.ends_epoch and not self._needs_longer_epoch(cursor, settings, held.rows, position)

            step_rows = self._step_rows(held.rows, settings, is_last, cursor.begun is not None)
            is_cut = False
            if until is not None:
                # A phase that begins after an epoch's last step is entered with the next epoch.
                ends = step_rows[1 : len(step_rows) - is_last]
                before = cursor.total + (sum(cursor.begun.tokens.values()) if cursor.begun else 0)
                reached = np.flatnonzero(held.tokens.cumsum()[ends - 1] + before >= until)
                if is_cut := bool(len(reached)):
                    step_rows = step_rows[: reached[0] + 2]
            rows = int(step_rows[-1])
            if not rows and not is_last:
                continue
            block = Block(held.between(0, rows), step_rows, size, settings.seq_len, cursor, order.mixture.keys, windows)
            held = held.between(rows, held.rows)
            if is_last and not is_cut:
                counts.append((rows, count_dropped(held)))
                pooled = planner.keep_pools_of([each.plan for each in windows])
                yield self._check_epoch(
                    replace(block, following=position, pooled=pooled, window_counts=counts), held.rows
                )
                return None

            first, cursor = block.window_at(rows), block.cursor(block.steps)
            due = [count for count in counts if count[0] < rows]
            if is_cut:
                # Windows that have no row lie behind the cursor, and the rest of the one at it may be drawn anew.
                due += [count for count in counts if count[0] == rows][:-1]
                if cursor.bins and not order.settings_at(cursor).keeps_rows_of(settings):
                    due.append((rows, windows[first].plan.stats_after(cursor.bins).negated()))
            # A run that sets its weights may go back to any of the block's steps.
            pooled = planner.keep_pools_of([each.plan for each in windows[0 if cursor.reweighing else first :]])
            windows = [each._replace(row=each.row - rows) for each in windows[first:]]
            yield replace(block, held=held, pooled=pooled, window_counts=due)
            if is_cut:
                return cursor
            counts = [(row - rows, stats) for row, stats in counts if row >= rows]

    def _plan_window(
        self,
        planner: WindowPlanner,
        position: Position,
        settings: PhaseSettings,
        epoch: int,
        resumed: Cursor | None,
        row: int,
    ) -> WindowStart:
        """The window that comes after `row` rows of a block, or the one that `resumed` stands in."""
        plan, samples = planner.plan(position, settings), planner.samples
        if self.truncation is not None and self.truncation.wants_window:
            self.truncation.see(plan.window.whole_samples(), samples)
        ungrouped = plan.bins
        checksum, grouping, order = self.group_window(ungrouped, settings, epoch, resumed, row)
        plan = plan if order is None else plan.take(order)
        return WindowStart(-resumed.bins if resumed else row, plan, checksum, grouping, ungrouped)

    def group_window(
        self, bins: Bins, settings: PhaseSettings, epoch: int, resumed: Cursor | None, row: int
    ) -> tuple[int, Grouping | None, np.ndarray | None]:
        """A window's checksum, and under `balance=window` its grouping and the new order of its rows."""
        checksum = zlib.crc32(np.ascontiguousarray(bins.row_starts, "<i8").data)
        checksum = zlib.crc32(np.ascontiguousarray(bins.stops, "<i8").data, checksum)
        if resumed and (checksum != resumed.checksum or resumed.bins >= bins.rows):
            raise changed_lengths()
        grouping, size = resumed.grouping if resumed else None, settings.global_batch_size
        if settings.grouped_steps and not resumed:
            grouping = Grouping(size, row % size, self.order.cost_fingerprint())
        if grouping is None or not bins.rows:
            return checksum, grouping, None
        key = derive_seed(self.sampler.seed, "steps", epoch, checksum)
        return checksum, grouping, group_rows(bins.costs, grouping.batch_size, grouping.offset, key)

    def _needs_longer_epoch(self, cursor: Cursor, settings: PhaseSettings, rows: int, following: Position) -> bool:
        """Whether a whole epoch of sources that may repeat fills less than half a step. It then takes in the next."""
        mixture = self.order.mixture
        if not self._evens_out or settings.drop_last or mixture.stopping_strategy(settings) == EACH_ONCE:
            return False
        is_short = not cursor.epoch_step and cursor.begun is None and 0 < 2 * rows < settings.global_batch_size
        return is_short and not mixture.has_run_out(following, settings)

    def _step_rows(self, rows: int, settings: PhaseSettings, is_last: bool, is_begun: bool) -> np.ndarray:
        """Where the steps begin that can be made of so many rows, and where the last of them ends.

        A step's size depends only on the rows that are left in the epoch, so a resume finds the same one.

        is_last: the epoch has no rows beyond these. Otherwise some are held back, in case they prove to be its last.
        is_begun: the first step is a `BegunStep`.
        """
        size = settings.global_batch_size
        if settings.drop_last:
            # An epoch's last step must be known as such when it is delivered, so one is held back until the end.
            # A step that an earlier release began is finished, even if today's order has too few rows to fill it.
            steps = max(rows // size, is_begun) if is_last else max(rows // size - 1, 0)
            return np.minimum(np.arange(steps + 1) * size, rows)
        held_back = _EVENED_STEPS if self._evens_out else 1
        edges = list(range(0, max(rows - (held_back - 1) * size, 1), size))
        while is_last and (left := rows - edges[-1]):
            steps = -(-left // size)
            # The last step gets two thirds of a full one, or an equal share if that is less. The others share the rest.
            last_rows = min(-(-2 * size // 3), left // steps)
            stays_full = left - (steps - 1) * size >= last_rows or (is_begun and len(edges) == 1)
            edges.append(edges[-1] + (min(size, left) if stays_full else -(-(left - last_rows) // (steps - 1))))
        return np.array(edges)

    def _check_epoch(self, block: Block, dropped_rows: int) -> Block:
        """Refuse an epoch that delivers no step. `block` is its last one."""
        start, order = block.start, self.order
        if (steps := start.epoch_step + block.steps) > start.emptied_steps + len(block.emptied_steps):
            return block
        if order.has_run_out(start):
            raise DataError(
                f"Every source has reached its {order.settings_at(start).limit_names}, after {start.total:,} tokens. "
                "Raise one, add data, or end the run here."
            )
        # What is left of a fraction of a pass may be less than a step.
        if order.has_run_out(block.cursor(block.steps)):
            return block
        if steps:
            raise DataError("The epoch has no sample to train on, because data.exclude names them all.")
        if dropped_rows:
            raise ConfigError(
                f"The data fills {dropped_rows} rows, so dropping the last step leaves no step of {block.batch_size}. "
                "Lower dataloader.global_batch_size, or set dataloader.drop_last=false."
            )
        raise DataError(
            "The epoch has no sample to train on: each one is empty, has no target within packing.seq_len, "
            "or is dropped by packing.oversized. Raise packing.seq_len, or check the data with task=verify."
        )

    def deal(self, block: Block, steps: np.ndarray, balanced: bool = True) -> np.ndarray:
        """The block's row numbers as [step, rank, row], for some of its steps. `dealt` has what the ranks get."""
        rows = np.arange(block.batch_size)
        if self.is_sharded:
            dealt = rows.reshape(1, -1, self.dp_size).transpose(0, 2, 1)
        else:
            in_turn = rows.reshape(-1, self.dp_size, self.micro_batch_size).transpose(1, 0, 2)
            dealt = in_turn = in_turn.reshape(1, self.dp_size, -1)
            if balanced and self.balance != "none":
                dealt = deal_rows(block.bins.costs.reshape(-1, block.batch_size)[steps], self.dp_size)
                if block.start.begun is not None:  # its empty first rows stand for the micro-batches that it has had
                    dealt[steps == 0] = in_turn
        return dealt + steps[:, None, None] * block.batch_size

    @property
    def repacks_steps(self) -> bool:
        """Whether `balance=lockstep` works on each step, which takes milliseconds."""
        return self.balance == "lockstep" and self.dp_size > 1

    def dealt(self, block: Block, steps: np.ndarray, keep: bool = False) -> tuple[Bins, np.ndarray]:
        """Rows, and which of them the ranks get in these steps, as [step, rank, row].

        keep: steps that `balance=lockstep` repacks are kept in the block, so that the next call need not repack them.
        """
        dealt = self.deal(block, steps)
        if not self.repacks_steps:
            return block.bins, dealt
        layout, parts = (block.seq_len, self.dp_size, self.micro_batch_size), []
        for step, rows in zip(steps.tolist(), dealt, strict=True):
            if (bins := block.repacked_steps.pop(step, None)) is None:
                bins = block.planned.take(rows.ravel())
                if step or block.start.begun is None:
                    bins = level_step(bins, self.planner, *layout)
            parts.append(bins.without_excluded())
            if keep:
                block.repacked_steps[step] = parts[-1]
        return Bins.concatenate([Bins.empty(), *parts]), np.arange(dealt.size).reshape(dealt.shape)
