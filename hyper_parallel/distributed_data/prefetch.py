"""A thread that keeps a few items of an iterator ready."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Items arrive in order, and so does an exception. Call `stop`, then `join`, to end the thread."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._depth = depth
        self._ready: deque[T] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._end: BaseException | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._fill, args=(items,), name="hyper_parallel-prefetch", daemon=True)
        self._thread.start()

    def _fill(self, items: Iterator[T]) -> None:
        end: BaseException = StopIteration()
        try:
            for item in items:
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify()
                    while len(self._ready) >= self._depth and not self._stopped:
                        self._changed.wait()
                    if self._stopped:
                        break
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        with self._changed:
            while not self._ready:
                if self._end is not None:
                    raise self._end
                self._changed.wait()
            # Waking the thread for every item would make the two pass the GIL back and forth.
            if len(self._ready) <= self._depth // 2 + 1:
                self._changed.notify()
            return self._ready.popleft()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()
