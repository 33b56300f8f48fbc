"""A thread that keeps a few items of an iterator ready."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# A caller that comes back sooner than this has no work to overlap, and two threads would only fight over the GIL.
_AWAY_SECONDS = 0.0005
_REST_SECONDS = 0.002


class Prefetcher(Generic[T]):
    """The thread works while the caller is away; a caller that finds nothing ready makes the item itself.

    Items arrive in order, and so does an exception. Call `stop`, then `join`, to end the thread.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._ready: deque[T] = deque()
        self._end: BaseException | None = None
        self._making, self._has_room = threading.Lock(), threading.Event()
        self._last_taken, self._stopped = time.perf_counter(), False
        self._thread = threading.Thread(target=self._fill, name="hyper_parallel-prefetch", daemon=True)
        self._thread.start()

    def _make(self) -> None:
        if self._end is None:
            try:
                self._ready.append(next(self._items))
            except BaseException as error:
                self._end = error

    def _fill(self) -> None:
        while True:
            self._has_room.clear()
            if self._stopped or self._end is not None:
                return
            if len(self._ready) >= self._depth:
                self._has_room.wait()
            elif time.perf_counter() - self._last_taken < _AWAY_SECONDS or not self._making.acquire(blocking=False):
                time.sleep(_REST_SECONDS)
            else:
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
        if len(self._ready) >= self._depth - 1:
            self._has_room.set()
        self._last_taken = time.perf_counter()
        return item

    def stop(self) -> None:
        self._stopped = True
        self._has_room.set()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()
