"""One rank's part of the schedule: what it reads, and where the cursor stands after each of its micro-batches."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.dataset_reader import ReadJob
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.stats import Stats, count_dropped

# Steps are dealt several at a time, which spreads NumPy's cost per call, but few enough to keep the first one quick.
_DEALT_TOKENS = 1 << 21
_DEALT_ROWS = 8192


class StepTotals(NamedTuple):
    """A step's counts over all ranks. `extra` has those that not every step has, such as what was dropped."""

    tokens: int
    padding: int
    targets: int
    cost: int
    idle_cost: int
    predicted_time: int
    extra: Stats | None
    lockstep_idle_cost: int = 0

    def add_to(self, stats: Stats, rows: int) -> None:
        stats.steps += 1
        stats.rows += rows
        stats.tokens += self.tokens
        stats.padding += self.padding
        stats.targets += self.targets
        stats.cost += self.cost
        stats.idle_cost += self.idle_cost
        stats.lockstep_idle_cost += self.lockstep_idle_cost
        stats.predicted_time += self.predicted_time
        if self.extra is not None:
            stats.add(self.extra)


class RankLoads(NamedTuple):
    """What each rank gets, as [steps, ranks]. `times` are `costs` with the padding charged too.

    lockstep_times: each step's, where ranks meet at every micro-batch, as [steps].
    """

    tokens: np.ndarray
    padding: np.ndarray
    costs: np.ndarray
    times: np.ndarray
    lockstep_times: np.ndarray | None = None

    @classmethod
    def of(
        cls, schedule: Schedule, tokens: np.ndarray, costs: np.ndarray, seq_len: int = 0, filled: Any = None
    ) -> "RankLoads":
        """From the tokens and costs of dealt rows, as [steps, ranks, rows], and the places that they fill if fewer."""
        micro_batches = (tokens if filled is None else filled).reshape(*tokens.shape[:2], -1, schedule.micro_batch_size)
        least = 1 if schedule.planner.pad == "longest" else seq_len or schedule.planner.seq_len
        widths = np.maximum(micro_batches.max(axis=3, keepdims=True), least)
        padding = (widths - micro_batches).ravel()
        # A row's padding is one segment, which a model works through like a sample of that length.
        padded = padding > 0
        charges = schedule.planner.cost_model(padding[padded], np.concatenate([[0], np.cumsum(padded)]), None)
        times = costs + np.asarray(charges, np.int64).reshape(costs.shape)
        by_rank = [column.sum(axis=2) for column in (tokens, padding.reshape(tokens.shape), costs, times)]
        return cls._make([*by_rank, costs.reshape(micro_batches.shape).sum(axis=3).max(axis=1).sum(axis=1)])

    @classmethod
    def dealt(cls, schedule: Schedule, bins: Bins, dealt: np.ndarray, seq_len: int) -> "RankLoads":
        """From what `Schedule.dealt` gives."""
        return cls.of(schedule, bins.tokens[dealt], bins.costs[dealt], seq_len, bins.widths[dealt])

    def by_step(self) -> dict[str, np.ndarray]:
        """Each step's totals over the ranks, by their names in `Stats`. Every rank waits for the slowest."""
        ranks, cost = self.costs.shape[1], self.costs.sum(axis=1)
        slowest = self.costs.max(axis=1)
        return {
            "tokens": self.tokens.sum(axis=1),
            "padding": self.padding.sum(axis=1),
            "cost": cost,
            "idle_cost": slowest * ranks - cost,
            "predicted_time": self.times.max(axis=1) * ranks,
            "lockstep_idle_cost": (slowest if self.lockstep_times is None else self.lockstep_times) * ranks - cost,
        }


class BatchPosition(NamedTuple):
    """Where the cursor stands once a micro-batch is delivered. A step's last one brings the step's totals."""

    block: Block
    steps: int
    micro_batch: int
    totals: StepTotals | None

    @property
    def ends_epoch(self) -> bool:
        return self.steps == self.block.steps and self.block.following is not None


class JobGroup(NamedTuple):
    """The fewest jobs that end with a step. `steps` are the block's steps that they cover, the same on every rank."""

    block: Block
    steps: np.ndarray
    jobs: list[tuple[ReadJob, list[BatchPosition]]]

    def all_rows(self) -> Bins:
        """The rows of those steps, for all ranks."""
        size = self.block.batch_size
        return self.block.bins.take((self.steps[:, None] * size + np.arange(size)).ravel())


class RankJobs:
    """Turns blocks into read jobs for `dp_rank`, each with the position after every micro-batch that it will give."""

    def __init__(self, schedule: Schedule, dataset: Dataset, dp_rank: int, skip_steps: Collection[int]) -> None:
        self.schedule, self.dp_rank, self.skip_steps = schedule, dp_rank, np.array(sorted(skip_steps), np.int64)
        self.dataset, self.sources = dataset, len(dataset.source_names)
        self._uncounted = Stats()
        self._waiting = False

    def kept_steps(self, block: Block) -> np.ndarray:
        """The steps of a block that are delivered."""
        steps = np.delete(np.arange(block.steps), block.emptied_steps)
        return steps[~np.isin(steps + block.start.step + 1, self.skip_steps)] if len(self.skip_steps) else steps

    def leftover(self) -> Stats:
        """The counts that no delivered step has brought: those of skipped steps at an epoch's end."""
        stats, self._uncounted, self._waiting = self._uncounted, Stats(), False
        return stats

    def jobs(self, block: Block, samples: Samples) -> Iterator[tuple[ReadJob, list[BatchPosition]]]:
        kept = self.kept_steps(block)
        extra = self.extra_counts(block, kept.tolist())
        schedule, rows = self.schedule, self.schedule.micro_batch_size
        micro_batches, micro_tokens = schedule.micro_batches_of(block.batch_size), rows * block.seq_len
        job_size = max(self.dataset.tokens_per_read // micro_tokens, 1)
        steps_dealt = max(min(_DEALT_TOKENS // (micro_tokens * micro_batches), _DEALT_ROWS // block.batch_size), 1)
        if self.dataset.counts_by_reading or schedule.repacks_steps:
            steps_dealt = min(steps_dealt, -(-job_size // micro_batches))
        # The trainer waits for the step that follows `set_weights`, and another call may drop the later ones.
        alone = int(block.start.follows_call and len(kept) > 0)
        for first, last in pairwise([*range(alone), *range(alone, len(kept), steps_dealt), len(kept)]):
            steps = kept[first:last]
            bins, dealt = schedule.dealt(block, steps)
            totals = self._totals(block, steps, bins, dealt, extra, samples)
            mine = bins.take(dealt[:, self.dp_rank].ravel())
            positions: list[BatchPosition] = []
            targets: list[int] = []
            step_samples: list[int] = []
            for step, total in zip(steps.tolist(), totals, strict=True):
                positions += [BatchPosition(block, step, micro, None) for micro in range(1, micro_batches)]
                positions.append(BatchPosition(block, step + 1, 0, total))
                divisors = block.loss_divisors(step, total.targets)
                targets += divisors[:1] * micro_batches
                step_samples += divisors[1:] * micro_batches
            for start in range(block.start.micro_batch if steps[0] == 0 else 0, len(positions), job_size):
                stop = min(start + job_size, len(positions))
                own = mine.between(start * rows, stop * rows)
                job = ReadJob(own, targets[start:stop], block.seq_len, step_samples[start:stop], block.fim)
                yield job, positions[start:stop]

    def job_groups(self, block: Block, samples: Samples) -> Iterator[JobGroup]:
        """`jobs`, in groups."""
        jobs = []
        for job in self.jobs(block, samples):
            jobs.append(job)
            if job[1][-1].totals is not None:
                ends = [each.steps for _, positions in jobs for each in positions if each.totals is not None]
                yield JobGroup(block, np.array(ends) - 1, jobs)
                jobs = []

    def extra_counts(self, block: Block, kept: list[int]) -> dict[int, Stats]:
        """`Block.counts` for the kept steps. Those of a skipped step, with its tokens as dropped, go to the next."""
        if len(kept) == block.steps and kept and not self._waiting:
            return dict(block.counts)
        extra, delivered = {}, set(kept)
        for step in range(max(block.steps, 1)):
            self._uncounted.add(block.counts.get(step, Stats()))
            self._waiting = True
            if step in delivered:
                extra[step] = self.leftover()
            elif step < block.steps:
                self._uncounted.add(count_dropped(block.step_bins(step)))
        return extra

    def _totals(
        self, block: Block, steps: np.ndarray, bins: Bins, dealt: np.ndarray, extra: dict[int, Stats], samples: Samples
    ) -> list[StepTotals]:
        loads = RankLoads.dealt(self.schedule, bins, dealt, block.seq_len)
        tokens, padding, *costs, lockstep = (column.tolist() for column in loads.by_step().values())
        if samples.counts_by_reading:
            whole = map(block.step_bins, steps.tolist())
            targets = [int(samples.count_targets(each.indices, each.starts, each.stops).sum()) for each in whole]
        else:
            targets = bins.targets[dealt].sum(axis=(1, 2)).tolist()
        extras = [extra.get(step) for step in steps.tolist()]
        if self.sources:
            extras = [block.with_sources(steps[at : at + 1], stats) for at, stats in enumerate(extras)]
        if bins.shared is not None:
            for number, shared in enumerate(bins.shared[dealt].sum(axis=(1, 2)).tolist()):
                extras[number] = replace(extras[number] or Stats(), shared_tokens=shared)
        return list(map(StepTotals, tokens, padding, targets, *costs, extras, lockstep))
