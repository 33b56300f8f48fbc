"""One pass over a loader's micro-batches: prefetched by a thread, copied ahead to the GPU, and grouped into steps."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, Generic, TypeVar

import torch

from hyper_parallel.data.errors import ConfigError, check_bool, check_integer
from hyper_parallel.distributed_data.dataset_reader import Built
from hyper_parallel.distributed_data.device import Staged, parse_device, pin, resolve_device
from hyper_parallel.distributed_data.pipeline import Delivery, Pipeline
from hyper_parallel.distributed_data.rank_jobs import BatchPosition

StagedDelivery = tuple[Built | None, BatchPosition, Staged | None]
T = TypeVar("T")

# A caller that comes back sooner than this has no work to overlap, and two threads would only fight over the GIL.
_AWAY_SECONDS = 0.0005
# The thread then rests, for longer each time, since every look at the caller takes the GIL from it.
_REST_SECONDS, _MAX_REST_SECONDS = 0.002, 0.032


def check_options(
    drop_last: bool, use_background_prefetcher: bool, prefetch_batches: int, exchange_timeout: float, device: Any
) -> None:
    """Apart from the loader, so that a config can be checked before its data is prepared."""
    check_bool("dataloader.drop_last", drop_last)
    check_bool("dataloader.use_background_prefetcher", use_background_prefetcher)
    check_integer("dataloader.prefetch_batches", prefetch_batches)
    if not isinstance(exchange_timeout, int | float) or not exchange_timeout > 0:
        raise ConfigError(f"dataloader.exchange_timeout={exchange_timeout} must be a positive number of seconds.")
    parse_device(device)


class Iteration:
    """`depth` micro-batches are made ahead, and copied ahead to a GPU; with 0 each is made when it is asked for."""

    def __init__(self, pipeline: Pipeline, device: torch.device, depth: int = 0, pinned: bool = False) -> None:
        self.pipeline, self._depth, self._pinned = pipeline, depth, pinned and torch.cuda.is_available()
        # Batches that stay on the CPU are pinned for the caller's current GPU.
        self._gpu = device if device.type == "cuda" else resolve_device("cuda") if self._pinned else None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and depth else None
        # The last is at work, and the others have been told to stop.
        self._prefetchers: list[Prefetcher[StagedDelivery]] = []
        self._reopen: Callable[[], Pipeline] | None = None
        self._start(iter(pipeline))

    def _start(self, deliveries: Iterator[Delivery]) -> None:
        self._deliveries: Iterator[StagedDelivery] = map(self._next, repeat(deliveries))
        if self._depth:
            self._prefetchers.append(prefetcher := Prefetcher(self._deliveries, self._depth, self._gpu))
            self._deliveries = prefetcher

    def restart(self, reopen: Callable[[], Pipeline], in_background: bool) -> None:
        """Drop what was made ahead, and go on with the pipeline that `reopen` gives. This waits for nothing.

        in_background: the prefetch thread may open it. Otherwise the next `iter` does.
        """
        self._prefetchers = stale = [each for each in self._prefetchers if each.stop()]
        self._reopen = reopen

        def deliveries(stale: Sequence[Prefetcher[StagedDelivery]]) -> Iterator[Delivery]:
            self._close(stale, None)
            self.pipeline = reopen()
            yield from self.pipeline

        if in_background and self._depth:
            self._reopen = None
            self._start(deliveries(tuple(stale)))

    def _next(self, deliveries: Iterator[Delivery]) -> StagedDelivery:
        if not torch.is_inference_mode_enabled():
            return self._stage(next(deliveries))
        # Inference tensors cannot be trained on, and have no version counter to show a write after they were staged.
        with torch.inference_mode(False):
            return self._stage(next(deliveries))

    def _stage(self, delivery: Delivery) -> StagedDelivery:
        built, position = delivery
        if built is not None and self._pinned:
            pin(built.batch)
        return built, position, None if built is None or self._stream is None else Staged(built.batch, self._stream)

    def __iter__(self) -> Iterator[StagedDelivery]:
        if (reopen := self._reopen) is not None:
            self.stop(None)
            self.pipeline, self._reopen = reopen(), None
            self._start(iter(self.pipeline))
        return self._deliveries

    def stop(self, failure: BaseException | None) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.stop()
        self._close(self._prefetchers, failure)

    def _close(self, stopped: Sequence["Prefetcher[StagedDelivery]"], failure: BaseException | None) -> None:
        # A thread may be waiting for the pipeline, so it is joined only once that has closed.
        self.pipeline.close(failure)
        for prefetcher in stopped:
            prefetcher.join()


class Prefetcher(Generic[T]):
    """The thread works while the caller is away; a caller that finds nothing ready makes the item itself.

    Items arrive in order, and so does an exception. Call `stop`, then `join`, to end the thread.
    `gpu` becomes the thread's current CUDA device.
    """

    def __init__(self, items: Iterator[T], depth: int, gpu: torch.device | None = None) -> None:
        self._items, self._depth, self._gpu = items, depth, gpu
        self._ready: deque[T] = deque()
        self._end: BaseException | None = None
        self._making, self._has_room = threading.Lock(), threading.Event()
        self._last_taken, self._stop = time.perf_counter(), threading.Event()
        self._thread = threading.Thread(target=self._fill, name="hyper_parallel-prefetch", daemon=True)
        self._thread.start()

    def _make(self) -> None:
        if self._end is None:
            try:
                self._ready.append(next(self._items))
            except BaseException as error:
                self._end = error

    def _fill(self) -> None:
        if self._gpu is not None:
            # A new thread starts on GPU 0, where pinning memory or leaving a stream would open a context for each rank.
            torch.cuda.set_device(self._gpu)
        rest = _REST_SECONDS
        while True:
            self._has_room.clear()
            if self._stop.is_set() or self._end is not None:
                return
            if len(self._ready) >= self._depth:
                self._has_room.wait()
            elif time.perf_counter() - self._last_taken < _AWAY_SECONDS or not self._making.acquire(blocking=False):
                self._stop.wait(rest)
                rest = min(2 * rest, _MAX_REST_SECONDS)
            else:
                rest = _REST_SECONDS
                try:
                    self._make()
                finally:
                    self._making.release()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        self._last_taken = time.perf_counter()
        # The thread may take the lock again for its next item, so the wait is short and looks at the queue in between.
        while not self._ready:
            if self._making.acquire(timeout=_REST_SECONDS):
                try:
                    if not self._ready:
                        self._make()
                    if not self._ready and self._end is not None:
                        raise self._end
                finally:
                    self._making.release()
        item = self._ready.popleft()
        if len(self._ready) >= self._depth - 1 and not self._has_room.is_set():
            self._has_room.set()
        self._last_taken = time.perf_counter()
        return item

    def stop(self) -> bool:
        """Returns whether the thread is still to be joined."""
        self._stop.set()
        self._has_room.set()
        return self._thread.is_alive()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()


class Step(Sequence[Any]):
    """The micro-batches of one optimizer step.

    Each is taken from the loader when it is first asked for, so that building the next overlaps with training.
    Its `global_batch_size` and `seq_len` are known before that.
    """

    def __init__(self, batches: Iterator[Any], size: int, global_batch_size: int, seq_len: int) -> None:
        self._batches, self._size, self.global_batch_size, self.seq_len = batches, size, global_batch_size, seq_len
        self._taken: list[Any] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(self._size)[place]]
        place = range(self._size)[place]
        while len(self._taken) <= place:
            self._taken.append(next(self._batches))
        if len(self._taken) == self._size:
            self._batches = iter(())
        return self._taken[place]
