"""Any rank's rows at any step, worked out in one process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.dataset_reader import ReadJob
from hyper_parallel.distributed_data.delivery.pipeline import run_jobs
from hyper_parallel.distributed_data.landmarks import Landmarks
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.route import Route
from hyper_parallel.distributed_data.state import Cursor


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a sample. `sample` is None where it failed after planning and became padding."""

    dataset_index: int
    start: int
    stop: int
    origin: Origin
    sample: Any


class RankStep(NamedTuple):
    """One rank's rows and the micro-batches made of them. `tokens` and `targets` count the whole step."""

    epoch: int
    rows: list[list[Piece]]
    batches: list[Any]
    tokens: int
    targets: int
    batch_size: int = 0
    seq_len: int = 0


class _AlreadyRead(NamedTuple):
    samples: Sequence[Any]

    def read(self, *_: np.ndarray) -> Sequence[Any]:
        return self.samples


class Replay:
    """Follows a loader's schedule without moving the loader. On the direct route, only `read` touches a payload."""

    def __init__(self, loader: PackingDataLoader) -> None:
        self.loader, self.schedule = loader, loader.schedule
        self._route = Route(self.schedule, loader.reader)

    def blocks(self, cursor: Cursor, first_step: int = 0) -> Iterator[Block]:
        """From the end of a step on, over all epochs, skipped steps included. It may pass those before `first_step`."""
        loader = self.loader
        if landmarks := Landmarks.open(self.schedule, cursor):
            cursor = landmarks.before(first_step)
        while True:
            workers = partial(run_jobs, loader) if loader.num_workers else None
            self._route = Route(self.schedule, loader.reader, None, workers, loader.num_workers)
            for block in self._route.blocks(cursor, landmarks.threads if landmarks else 1):
                if landmarks:
                    landmarks.note(block)
                yield block
            cursor = block.cursor(block.steps)

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """For samples of the block that was given last."""
        return self._route.addresses(indices)

    def read(self, block: Block, step: int) -> RankStep:
        """The loader's own rank at a step, numbered from 1, of the block that was given last."""
        reader, size = self.loader.reader, block.batch_size
        known, number = self._route.samples, step - block.start.step - 1
        whole = block.bins.between(number * size, (number + 1) * size)
        counts = known.count_targets(whole.indices, whole.starts, whole.stops) if known.counts_by_reading else None
        targets = int((whole.targets if counts is None else counts).sum())

        bins, dealt = self.schedule.dealt(block, np.array([number]))
        bins = bins.take(dealt[0, self.loader.dp_rank])
        source = self._route.payloads(bins)
        samples = source.read(bins.indices, bins.starts, bins.stops) if len(bins.indices) else []
        # Media are decoded once, so that a sample cannot fail in one read and not in the other.
        payloads = source if source is reader.dataset and source.read_tokens else _AlreadyRead(samples)
        count = self.schedule.micro_batches_of(size)
        job = ReadJob(bins, [max(targets, 1)] * count, block.seq_len, [max(len(whole.indices), 1)] * count)
        batches = [
            built.batch for built in reader.build(job, payloads, None if source is reader.dataset else source.addresses)
        ]

        spans = zip(bins.indices.tolist(), bins.starts.tolist(), bins.stops.tolist(), samples, strict=True)
        pieces = [Piece(index, start, stop, known.origin(index), sample) for index, start, stop, sample in spans]
        rows = [pieces[first:stop] for first, stop in zip(bins.row_starts[:-1], bins.row_starts[1:], strict=True)]
        return RankStep(block.start.epoch, rows, batches, int(whole.tokens.sum()), targets, size, block.seq_len)
