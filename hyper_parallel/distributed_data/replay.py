"""Any rank's rows at any step, worked out in one process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.distributed_data.dataset_reader import ReadJob
from hyper_parallel.distributed_data.delivery.workers import run_jobs
from hyper_parallel.distributed_data.exchange import Exchange
from hyper_parallel.distributed_data.exchange.peers import Peers
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.schedule import Block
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


class _AlreadyRead(NamedTuple):
    samples: Sequence[Any]

    def read(self, *_: np.ndarray) -> Sequence[Any]:
        return self.samples


class Replay:
    """Follows a loader's schedule without moving the loader. On the direct route, only `read` touches a payload."""

    def __init__(self, loader: PackingDataLoader) -> None:
        self.loader, self.schedule = loader, loader.schedule
        self._exchange: Exchange | None = None

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        """From the end of a step on, over all epochs, skipped steps included."""
        loader = self.loader
        while True:
            self._exchange = exchange = None
            if self.schedule.source.exchanges:
                workers = partial(run_jobs, loader) if loader.num_workers else None
                peers = Peers((), loader.exchange_timeout)
                self._exchange = exchange = Exchange(loader.reader, peers, workers, loader.num_workers)
            for block in self.schedule.blocks(cursor, exchange or loader.reader.dataset, exchange):
                yield block
                if exchange is not None:
                    exchange.keep_only(block.held)
            cursor = block.cursor(block.steps)

    def read(self, block: Block, step: int) -> RankStep:
        """The loader's own rank at a step, numbered from 1, of the block that was given last."""
        reader, exchange, size = self.loader.reader, self._exchange, block.batch_size
        known, number = exchange or reader.dataset, step - block.start.step - 1
        whole = block.bins.between(number * size, (number + 1) * size)
        counts = known.count_targets(whole.indices, whole.starts, whole.stops) if known.counts_by_reading else None
        targets = int((whole.targets if counts is None else counts).sum())

        bins = block.bins.take(self.schedule.deal(block, np.array([number]))[0, self.loader.dp_rank])
        source = reader.dataset if exchange is None else exchange.send(bins, np.zeros(bins.rows, np.int64), (0,))
        samples = source.read(bins.indices, bins.starts, bins.stops) if len(bins.indices) else []
        # Media are decoded once, so that a sample cannot fail in one read and not in the other.
        payloads = source if hasattr(source, "read_tokens") else _AlreadyRead(samples)
        job = ReadJob(bins, [max(targets, 1)] * self.schedule.micro_batches)
        batches = [built.batch for built in reader.build(job, payloads)]

        spans = zip(bins.indices.tolist(), bins.starts.tolist(), bins.stops.tolist(), samples, strict=True)
        pieces = [Piece(index, start, stop, known.origin(index), sample) for index, start, stop, sample in spans]
        rows = [pieces[first:stop] for first, stop in zip(bins.row_starts[:-1], bins.row_starts[1:], strict=True)]
        return RankStep(block.start.epoch, rows, batches, int(whole.tokens.sum()), targets)
