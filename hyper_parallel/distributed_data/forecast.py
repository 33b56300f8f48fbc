"""What a loader will deliver to all its ranks, worked out a block of steps at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.rank_jobs import RankJobs, RankLoads
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.stats import Stats, shares_of

SHOWN_ROWS = 16
_BINS_AN_OCTAVE = 4
# Slicing a micro-batch for context ranks takes milliseconds, so only the first ones are kept for that.
_SLICED_MICRO_BATCHES, _SLICED_PLACES = 512, 2**26


class LengthHistogram:
    """Samples and tokens by length. Bin n of `edges` ends at a length that it includes, and one ends at `seq_len`."""

    def __init__(self, seq_len: int) -> None:
        octaves = np.arange(-24 * _BINS_AN_OCTAVE, 32 * _BINS_AN_OCTAVE + 1) / _BINS_AN_OCTAVE
        self.edges = np.unique((seq_len * 2.0**octaves).astype(np.int64).clip(1))
        self.samples, self.tokens = np.zeros((2, len(self.edges)))

    def add(self, lengths: np.ndarray) -> None:
        lengths = lengths[lengths > 0]
        bins = np.searchsorted(self.edges[:-1], lengths)
        self.samples += np.bincount(bins, minlength=len(self.edges))
        self.tokens += np.bincount(bins, lengths, len(self.edges))


class ShownRows(NamedTuple):
    """A few rows of one step, and the rank that gets each."""

    step: int
    ranks: np.ndarray
    bins: Bins


class MicroBatchLengths(NamedTuple):
    """The lengths of the samples in each row of a micro-batch, and its width with padding."""

    rows: list[np.ndarray]
    width: int


class Forecast:
    """The counts of a new loader's first epoch, in memory that does not grow with it. `run` fills them in.

    stats: what `loader.stats` will hold.
    unbalanced: the costs and times that it would hold under `packing.balance=none`.
    rank_costs: the cost of each step's slowest rank, of its second slowest and so on, summed over the steps. The shape
        is [2, ranks], for without and with balancing.
    micro_batches: the first ones of all data-parallel ranks, if there are context ranks to slice them.
    reads: the data's lengths are not known ahead, so it must be read to be measured.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self.schedule = loader, loader.schedule
        self._jobs = RankJobs(self.schedule, loader.source, 0, loader.skip_steps)
        self.reads: bool = self.schedule.exchanges
        self._simulator = Simulator(loader)
        self.stats, self.unbalanced = Stats(blend=loader.stats.blend), Stats()
        self.lengths = LengthHistogram(self.schedule.planner.seq_len)
        self.rank_costs = np.zeros((2, loader.dp_size))
        self.shown: ShownRows | None = None
        self.micro_batches: list[MicroBatchLengths] = []
        self.whole_epoch, self.empty_rows = False, 0

    def run(self, max_steps: int | None = None) -> Iterator[None]:
        """Count up to step `max_steps`, pausing after each block so that the caller may report or stop."""
        for block in self._simulator.epoch_blocks(self.schedule.order.start()):
            steps, stop = self._jobs.kept_steps(block), block.start.step + block.steps
            extra = self._jobs.extra_counts(block, steps.tolist())
            if max_steps is not None:
                steps = steps[steps < max_steps - block.start.step]
            for step in np.intersect1d(list(extra), steps).tolist():
                self.stats.add(extra[step])
            for window in block.windows:
                if window.row >= 0 and (window.row < block.rows.rows or block.following is not None):
                    self.lengths.add(window.plan.window.whole_samples().metadata.tokens)
            if len(steps):
                self._count(block, steps, block.ungrouped())
            if block.following is not None and stop <= (max_steps or stop):
                self.stats.add(self._jobs.leftover())
                self.whole_epoch = True
            if max_steps is not None and stop >= max_steps:
                return
            yield

    def _count(self, block: Block, steps: np.ndarray, ungrouped: np.ndarray) -> None:
        schedule = self.schedule
        (bins, dealt), in_turn = schedule.dealt(block, steps), schedule.deal(block, steps, balanced=False)
        before = RankLoads.of(
            schedule, ungrouped[0][in_turn], ungrouped[1][in_turn], block.seq_len, ungrouped[2][in_turn]
        )
        after = RankLoads.dealt(schedule, bins, dealt, block.seq_len)
        for stats, costs, loads in zip((self.unbalanced, self.stats), self.rank_costs, (before, after), strict=True):
            totals: dict[str, Any] = {name: int(column.sum()) for name, column in loads.by_step().items()}
            stats.add(Stats(steps=len(steps), rows=dealt.size, **totals))
            costs += np.sort(loads.costs, axis=1).sum(axis=0)[::-1]
        self.stats.targets += int(bins.targets[dealt].sum())
        self.stats.shared_tokens += int((bins.tokens - bins.widths)[dealt].sum())
        self.empty_rows += int((bins.tokens[dealt] == 0).sum())
        if self._jobs.sources:
            self.stats.add(block.with_sources(steps, None))
        if self._loader.cp_size > 1:
            self._keep_micro_batches(bins, dealt.reshape(-1, schedule.micro_batch_size), block.seq_len)
        if self.shown is None:
            # The first ranks' rows, or an even spread of rank 0's where it has more than are shown.
            places = np.arange(min(block.batch_size, SHOWN_ROWS))
            places = places * max(dealt.shape[2], len(places)) // len(places)
            step = block.start.step + int(steps[0]) + 1
            self.shown = ShownRows(step, places // dealt.shape[2], bins.take(dealt[0].ravel()[places]))

    def _keep_micro_batches(self, bins: Bins, micro_batches: np.ndarray, seq_len: int) -> None:
        most = min(_SLICED_MICRO_BATCHES, -(-_SLICED_PLACES // (seq_len * micro_batches.shape[1])))
        least_width = 1 if self.schedule.planner.pad == "longest" else seq_len
        for rows in map(bins.take, micro_batches[: max(most - len(self.micro_batches), 0)]):
            lengths = np.split(rows.stops - rows.starts, rows.row_starts[1:-1])
            self.micro_batches.append(MicroBatchLengths(lengths, max(int(rows.tokens.max()), least_width)))

    def summary(self) -> dict[str, Any]:
        """`targets` is None where only reading the samples would tell."""
        schedule, counts = self.schedule, self.stats.to_dict()
        unbalanced = shares_of(self.unbalanced.to_dict())
        del counts["lost_samples"], counts["lost_tokens"]
        counts["skipped_records"] += self._loader.source.skipped_records
        if self._simulator.samples.counts_by_reading:
            counts["targets"] = None
        return {
            "packing": schedule.planner.strategy,
            "seq_len": schedule.planner.seq_len,
            "balance": schedule.balance,
            "dp_size": schedule.dp_size,
            "global_batch_size": schedule.batch_size,
            "whole_epoch": self.whole_epoch,
            **counts,
            "empty_rows": self.empty_rows,
            **shares_of(counts),
            "unbalanced_idle_share": unbalanced["idle_share"],
            "unbalanced_lockstep_idle_share": unbalanced["lockstep_idle_share"],
            "unbalanced_score": unbalanced["score"],
        }
