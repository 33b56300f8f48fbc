"""A loader's run, followed in one process without moving the loader.

Whatever looks ahead or back goes through here: `len(loader)`, and the tasks plan, inspect, locate and verify.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.mixture.fim import rearrange_samples
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, ReadJob
from hyper_parallel.distributed_data.pipeline import run_jobs
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.rank_jobs import RankJobs
from hyper_parallel.distributed_data.route import Route
from hyper_parallel.distributed_data.run_order import EARLIER_DEFAULTS
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.seek_index import SeekIndex
from hyper_parallel.distributed_data.state import STATE_VERSION, Cursor, State, read_values


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a sample. `sample` is None where it failed after planning and became padding.

    markers: the tokens that `fim` has added, if it has rearranged `sample`.
    place: the second half of its record's address, which is its index in a source that has a length.
    """

    dataset_index: int
    start: int
    stop: int
    origin: Origin
    sample: Any
    markers: int = 0
    place: int = 0


class RankStep(NamedTuple):
    """One rank's rows and the micro-batches made of them. `tokens` and `targets` count the whole step."""

    epoch: int
    rows: list[list[Piece]]
    batches: list[Any]
    tokens: int
    targets: int
    batch_size: int
    seq_len: int


class _AlreadyRead(NamedTuple):
    samples: Sequence[Any]

    def read(self, *_: np.ndarray) -> Sequence[Any]:
        return self.samples


class Simulator:
    """Follows a loader's schedule. On the direct route, only `read` touches a payload."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.schedule: Schedule = loader.schedule
        self.reader: DatasetReader = loader.reader
        self._route = Route(self.schedule, self.reader)

    @property
    def samples(self) -> Samples:
        """What answers for the samples of the block that was given last."""
        return self._route.samples

    def open_state(self, saved: Mapping[str, Any]) -> State:
        """A stored state of any version, in today's. The dataset becomes the one that the state's run had."""
        values = read_values(saved)
        self.use_defaults(earlier=values["version"] < STATE_VERSION or EARLIER_DEFAULTS in values["settings"])
        state = State.from_dict(saved) if values["version"] == STATE_VERSION else None
        if state is not None and not any(source.old_position or source.reading for source in state.sources.values()):
            return state
        # Migrations are built on this package, and are loaded only for a state that needs them.
        return import_module("hyper_parallel.migrations.states").migrate(saved, self.schedule, self.reader)

    def use_defaults(self, earlier: bool) -> None:
        """Open the dataset under the defaults of earlier releases, or under today's, unless it is open under those."""
        if earlier != self.schedule.order.keeps_earlier_defaults:
            import_module("hyper_parallel.migrations.defaults").use_defaults(self.schedule.order, earlier)

    def epoch_blocks(self, cursor: Cursor, threads: int = 1) -> Iterator[Block]:
        """The rest of a cursor's epoch, skipped steps included."""
        workers = self.loader.num_workers
        in_workers = partial(run_jobs, self.loader) if workers else None
        self._route = Route(self.schedule, self.reader, None, in_workers, workers)
        return self._route.blocks(cursor, threads)

    def blocks(self, cursor: Cursor, first_step: int = 0) -> Iterator[Block]:
        """The blocks after a cursor between two steps, over all epochs. Those before `first_step` may be left out."""
        if index := SeekIndex.open(self.schedule, cursor):
            cursor = index.before(first_step)
        while True:
            for block in self.epoch_blocks(cursor, index.threads if index else 1):
                if index:
                    index.note(block)
                yield block
            cursor = block.cursor(block.steps)

    def count_micro_batches(self, cursor: Cursor, skip_steps: Collection[int]) -> int:
        """One rank's micro-batches in the whole of a cursor's epoch."""
        schedule, jobs = self.schedule, RankJobs(self.schedule, self.reader.dataset, 0, skip_steps)
        index = SeekIndex.open(schedule, cursor)
        past, count = index.epoch_end() if index else cursor, 0
        for before, steps, size in schedule.order.epoch_so_far(past):
            skipped = int(np.diff(jobs.skip_steps.searchsorted([before, before + steps], "right"))[0])
            count += (steps - skipped) * schedule.micro_batches_of(size)
        count -= past.emptied_steps * schedule.micro_batches_of(size)
        for block in () if index else self._route.blocks(cursor):
            count += len(jobs.kept_steps(block)) * schedule.micro_batches_of(block.batch_size)
        return count

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """The records' addresses of samples in the block that was given last, as [samples, 2]."""
        return self._route.addresses(indices)

    def read(self, block: Block, step: int) -> RankStep:
        """The loader's own rank at a step, numbered from 1, of the block that was given last."""
        reader, size = self.reader, block.batch_size
        known, number = self.samples, step - block.start.step - 1
        whole = block.step_bins(number)
        counts = known.count_targets(whole.indices, whole.starts, whole.stops) if known.counts_by_reading else None
        targets = int((whole.targets if counts is None else counts).sum())

        bins, dealt = self.schedule.dealt(block, np.array([number]))
        bins = bins.take(dealt[0, self.loader.dp_rank])
        source = self._route.payloads(bins)
        samples = source.read(bins.indices, bins.starts, bins.read_stops) if len(bins.indices) else []
        # Media are decoded once, so that a sample cannot fail in one read and not in the other.
        payloads = source if source is reader.dataset and source.read_tokens else _AlreadyRead(samples)
        count = self.schedule.micro_batches_of(size)
        num_items, num_samples = block.loss_divisors(number, targets)
        job = ReadJob(bins, [num_items] * count, block.seq_len, [num_samples] * count, block.fim)
        batches = [
            built.batch for built in reader.build(job, payloads, None if source is reader.dataset else source.addresses)
        ]

        if bins.fim_seeds is not None:
            samples = rearrange_samples(samples, bins.indices, bins.fim_seeds, block.fim)
        places = self.addresses(bins.indices)[:, 1]
        spans = np.stack([bins.indices, bins.starts, bins.read_stops, bins.stops, places], axis=1).tolist()
        pieces = [
            Piece(index, start, stop, known.origin(index), sample, end - stop, place)
            for (index, start, stop, end, place), sample in zip(spans, samples, strict=True)
        ]
        rows = [pieces[first:stop] for first, stop in zip(bins.row_starts[:-1], bins.row_starts[1:], strict=True)]
        return RankStep(block.start.epoch, rows, batches, int(whole.tokens.sum()), targets, size, block.seq_len)
