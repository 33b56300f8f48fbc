"""The threads and worker processes behind one iteration of a loader."""

import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.errors import UserError
from hyper_parallel.data.serialization import tensor_from_bytes, tensor_to_bytes
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.dataset_reader import Built, DatasetReader, LoadJob, ReadJob
from hyper_parallel.distributed_data.exchange import Received
from hyper_parallel.distributed_data.peers import Peers
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.rank_jobs import BatchPosition, JobGroup, RankJobs
from hyper_parallel.distributed_data.route import Route, RunJobs
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.store_reader import StoreReader, spans_of
from hyper_parallel.distributed_data.topology import Topology

T = TypeVar("T")
# The last delivery has no micro-batch: its position is the epoch's end, for when the final steps were skipped.
Delivery = tuple[Built | None, BatchPosition]
# A tensor crosses in shared memory and holds a file descriptor for as long as it lives; a small one is cheaper copied.
_COPIED_BYTES = 1 << 20


def _end(block: Block) -> Delivery:
    return None, BatchPosition(block, block.steps, 0, None)


class DirectPipeline:
    """Every rank plans alone, and reads only its own samples. A `store_reader` fetches for one job group ahead."""

    def __init__(
        self,
        cursor: Cursor,
        rank_jobs: RankJobs,
        reader: DatasetReader,
        route: Route,
        run_jobs: RunJobs | None,
        store_reader: StoreReader | None = None,
    ) -> None:
        self.rank_jobs, self._reader, self.route, self._store_reader = rank_jobs, reader, route, store_reader
        self._positions: deque[list[BatchPosition]] = deque()
        self._error: Exception | None = None
        jobs = self._jobs(cursor)
        self._results = map(reader.build, jobs) if run_jobs is None else run_jobs(jobs)

    def _jobs(self, cursor: Cursor) -> Iterator[ReadJob]:
        try:
            if self._store_reader is None:
                jobs = self._each(self.rank_jobs.jobs, cursor)
            else:
                jobs = _fetched_ahead(self._each(self.rank_jobs.job_groups, cursor), self._store_reader)
            for job, positions in jobs:
                self._positions.append(positions)
                yield job
        except Exception as error:
            # Workers plan ahead, and the batches before the fault must still come.
            self._error = error

    def _each(self, of_block: Callable[[Block, Samples], Iterator[T]], cursor: Cursor) -> Iterator[T]:
        for block in self.route.blocks(cursor):
            self._block = block
            yield from of_block(block, self.route.samples)

    def __iter__(self) -> Iterator[Delivery]:
        for result in self._results:
            yield from zip(result, self._positions.popleft(), strict=True)
        if self._error is not None:
            raise self._error
        yield _end(self._block)

    def delivered(self, position: BatchPosition) -> bool:
        """Nothing waits for a delivery."""
        return True

    def close(self, error: BaseException | None) -> None:
        """Only a fetch of blocks runs by itself."""
        if self._store_reader is not None:
            self._store_reader.finish_fetch()


def _fetched_ahead(
    groups: Iterator[JobGroup], store_reader: StoreReader
) -> Iterator[tuple[ReadJob, list[BatchPosition]]]:
    """The groups' jobs, once their blocks are in the cache and the next group's are on their way."""
    ready: list[tuple[ReadJob, list[BatchPosition]]] = []
    try:
        for group in groups:
            fetched = store_reader.begin_fetch(spans_of(group.all_rows()))
            earlier, ready = ready, []
            yield from earlier
            fetched.result()
            ready = group.jobs
    except Exception:
        yield from ready
        raise
    yield from ready


class ExchangePipeline:
    """A thread reads and exchanges one block while the one before it trains.

    Only a delivery starts an exchange, never the prefetcher's progress, so all ranks start the same ones.
    is_restart: the weights have just been set, and may soon be again. So the second block is read only half way
        through the first.
    """

    def __init__(
        self,
        cursor: Cursor,
        rank_jobs: RankJobs,
        reader: DatasetReader,
        route: Route,
        peers: Peers,
        topology: Topology,
        is_restart: bool = False,
        store_reader: StoreReader | None = None,
    ) -> None:
        self.rank_jobs, self._reader, self._peers, self._store_reader = rank_jobs, reader, peers, store_reader
        self._replicas = topology.peer_replicas if peers.size > 1 else (topology.dp_rank,)
        self.route, self._is_restart = route, is_restart
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wanted.put(True)
        self._thread = threading.Thread(target=self._serve, args=(cursor,), name="hyper_parallel-exchange", daemon=True)
        self._thread.start()

    def _serve(self, cursor: Cursor) -> None:
        exchanges = self._exchanges(cursor)
        try:
            while self._wanted.get():
                self._arrived.put(next(exchanges))
        except BaseException as error:
            self._peers.fail(error)
            self._arrived.put(error)
        self._arrived.put(None)

    def _exchanges(self, cursor: Cursor) -> Iterator[Any]:
        return map(self._next_exchange, repeat(self.route.blocks(cursor)))

    def _next_exchange(self, blocks: Iterator[Block]) -> tuple[list[Block], Received]:
        """Blocks up to one that delivers something, or to the epoch's end."""
        passed = [next(blocks)]
        while not len(steps := self.rank_jobs.kept_steps(passed[-1])) and passed[-1].following is None:
            passed.append(next(blocks))
        sent = self._rows_to_send(passed[-1], steps, keep=True)
        received = self.route.payloads(*sent)
        if self._store_reader is not None:
            received.dataset = self._store_reader.send(*sent, self._peers)
        self.route.release(passed[-1])
        return passed, received

    def _rows_to_send(self, block: Block, steps: np.ndarray, keep: bool) -> tuple[Bins, np.ndarray, Sequence[int]]:
        """Rows that hold those of some steps, the replica of each or -1, and the replica of each peer."""
        schedule = self.rank_jobs.schedule
        bins, dealt = schedule.dealt(block, steps, keep) if len(steps) else (block.bins, None)
        replica_of_row = np.full(bins.rows, -1)
        if dealt is not None:
            replica_of_row[dealt] = np.arange(schedule.dp_size)[:, None]
            replica_of_row[~np.isin(replica_of_row, self._replicas)] = -1
        return bins, replica_of_row, self._replicas

    def _arrivals(self) -> Iterator[Any]:
        while (arrival := self._arrived.get()) is not None:
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival

    def __iter__(self) -> Iterator[Delivery]:
        for blocks, received in self._arrivals():
            for block in blocks:
                for job, positions in self.rank_jobs.jobs(block, self.route.samples):
                    yield from zip(self._reader.build(job, received, received.addresses), positions, strict=True)
            if block.following is not None:
                yield _end(block)
                return

    def delivered(self, position: BatchPosition) -> bool:
        """Called with each micro-batch of a block as it is delivered, until it returns True."""
        if self._is_restart:
            steps = self.rank_jobs.kept_steps(position.block)
            if position.steps <= steps[len(steps) // 2]:
                return False
        self._is_restart = False
        if position.block.following is None:
            self._wanted.put(True)
        return True

    def close(self, error: BaseException | None) -> None:
        """Finish the exchange that is under way, which the other ranks have started too."""
        self._wanted.put(False)
        if self._thread is not threading.current_thread():
            self._thread.join()
        if error is not None:
            self._peers.fail(error)


class RelayPipeline(ExchangePipeline):
    """The direct route on several nodes that read a store in blocks. It exchanges one job group at a time."""

    def _exchanges(self, cursor: Cursor) -> Iterator[tuple[JobGroup, Any]]:
        assert self._store_reader is not None
        for block in self.route.blocks(cursor):
            for group in self.rank_jobs.job_groups(block, self.route.samples):
                yield group, self._store_reader.send(*self._rows_to_send(block, group.steps, keep=False), self._peers)
        yield JobGroup(block, np.empty(0, np.int64), []), None

    def __iter__(self) -> Iterator[Delivery]:
        # The first position of each group whose delivery has not begun.
        self._firsts: deque[BatchPosition] = deque()
        for group, samples in self._arrivals():
            if not group.jobs:
                yield _end(group.block)
                return
            self._firsts.append(group.jobs[0][1][0])
            for job, positions in group.jobs:
                yield from zip(self._reader.build(job, samples), positions, strict=True)

    def delivered(self, position: BatchPosition) -> bool:
        """A group's first micro-batch starts the next exchange."""
        if self._firsts and position is self._firsts[0]:
            self._firsts.popleft()
            self._wanted.put(True)
        return False


Pipeline = DirectPipeline | ExchangePipeline


def _reduce(tensor: torch.Tensor, shared_from: float) -> Any:
    if tensor.layout != torch.strided or tensor.nbytes >= shared_from:
        return reduce_tensor(tensor)
    return tensor_from_bytes, (tensor_to_bytes(tensor), tensor.dtype, tuple(tensor.shape))


class JobRunner:
    """The DataLoader's dataset: indexed by a job, it gives the job's result."""

    def __init__(self, reader: DatasetReader) -> None:
        self.reader = reader

    def __getitem__(self, job: ReadJob | LoadJob) -> Any:
        # Workers already fill the cores, and a tokenizer's thread pool does not survive a fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        # For this worker's results, wherever a tensor lies in them. A window's samples all live at once, so none of
        # theirs is shared.
        shared_from = math.inf if isinstance(job, LoadJob) else _COPIED_BYTES
        ForkingPickler.register(torch.Tensor, partial(_reduce, shared_from=shared_from))
        try:
            return self.reader.load(job) if isinstance(job, LoadJob) else list(self.reader.build(job))
        except UserError as error:
            # Raised here, the DataLoader would bury the message in a traceback.
            return error


class JobFeed:
    """The DataLoader's sampler: the jobs that were last handed to it."""

    def __init__(self) -> None:
        self.jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


def unchanged(result: Any) -> Any:
    return result


def run_jobs(loader: StatefulDataLoader, jobs: Iterable[Any]) -> Iterator[Any]:
    """Start the loader's workers on `jobs` at once, and give their results in order."""
    loader.sampler.jobs = jobs
    # Workers outlive a run of jobs, since the exchange route has one for each window; `stop_workers` ends them.
    # The DataLoader forbids assigning this option, hence `vars`.
    persistent, vars(loader)["persistent_workers"] = loader.persistent_workers, True
    try:
        return map(_unwrap, StatefulDataLoader.__iter__(loader))
    finally:
        vars(loader)["persistent_workers"] = persistent


def _unwrap(result: Any) -> Any:
    if isinstance(result, UserError):
        raise result
    return result


def worker_exit_code(loader: StatefulDataLoader) -> int:
    """The exit code of a worker that has died, or 0."""
    return next((code for worker in getattr(loader._iterator, "_workers", ()) if (code := worker.exitcode)), 0)


def abandon_workers(loader: StatefulDataLoader) -> None:
    """Kill the workers and close their pipe, so that whoever waits for a result fails at once.

    A worker that dies while it sends a result leaves half of it in the pipe, and its reader would wait for ever.
    """
    iterator: Any = loader._iterator
    for worker in getattr(iterator, "_workers", ()):
        worker.kill()
    if hasattr(iterator, "_worker_result_queue"):
        iterator._worker_result_queue._writer.close()


def stop_workers(loader: StatefulDataLoader) -> None:
    iterator, loader._iterator = loader._iterator, None
    loader.sampler.jobs = ()
    if iterator is not None:
        iterator._shutdown_workers()
