"""The two routes from a schedule to payloads, behind one interface. Training, replays and forecasts all use it.

For the same window, a lone dataset gives the same batches on both if each record gives one sample, none is split, and
it is too small for strata. The exchange route spreads pieces only as far as it has read.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.mixture.pool import PoolCache
from hyper_parallel.data.permutation import MAX_SAMPLES
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.dataset_reader import DatasetReader
from hyper_parallel.distributed_data.exchange import Exchange
from hyper_parallel.distributed_data.peers import Peers
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor

RunJobs = Callable[[Iterable[Any]], Iterator[Any]]


class Route:
    """One pass over an epoch, which may go back to an earlier cursor. With no `peers`, this process reads alone.

    samples: what answers for the samples that the blocks name.
    """

    def __init__(
        self,
        schedule: Schedule,
        reader: DatasetReader,
        peers: Peers | None = None,
        run_jobs: RunJobs | None = None,
        workers: int = 0,
    ) -> None:
        self._schedule, self._dataset = schedule, reader.dataset
        self.exchanges, self._exchange, self._cache = schedule.exchanges, None, PoolCache()
        if self.exchanges:
            self._exchange = Exchange(reader, peers or Peers((), 0), run_jobs, workers)
        self.samples: Samples = self._exchange or reader.dataset

    def blocks(self, cursor: Cursor, threads: int = 1) -> Iterator[Block]:
        """The rest of the cursor's epoch. Asking for a block forgets the samples of the one before."""
        for block in self._schedule.blocks(cursor, self.samples, self._exchange, threads, self._cache):
            yield block
            self.release(block)

    def release(self, block: Block) -> None:
        """Forget the block's samples now."""
        if self._exchange is not None:
            self._exchange.keep_only(block.held, block.pooled)

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """Of the records of a block's samples, as [samples, 2], in a process that reads alone."""
        addresses = np.stack([np.zeros_like(indices), indices % MAX_SAMPLES], axis=1)
        if self._exchange is not None and (read := indices < 0).any():
            addresses[read] = list(map(self._exchange.address, indices[read].tolist()))
        return addresses

    def payloads(self, bins: Bins, replica_of_row: np.ndarray | None = None, replicas: Sequence[int] = (0,)) -> Any:
        """What this rank's rows among `bins` are read from. Collective; by default every row comes here."""
        if self._exchange is None:
            return self._dataset
        return self._exchange.send(
            bins, np.zeros(bins.rows, np.int64) if replica_of_row is None else replica_of_row, replicas
        )
