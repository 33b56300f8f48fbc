"""Version 2's windows, drawn and packed: one at a time, or ahead on several threads. Both give the same rows."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from hyper_parallel.data.mixture.draw import Drawn
from hyper_parallel.data.mixture.leg import Leg
from hyper_parallel.data.windows import Position, Readers, Window
from hyper_parallel.distributed_data.course import Course
from hyper_parallel.distributed_data.mixing import MixedPlan
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.stats import Stats

# At about 150 bytes each.
_PIECES_AHEAD = 1 << 21


class Packed(NamedTuple):
    plan: MixedPlan
    bins: Bins
    stats: Stats
    window: Window


class Drawing:
    """`loaded` holds the lots and pools, until the caller removes them."""

    def __init__(self, course: Course, samples: Samples, readers: Readers | None) -> None:
        self.samples, self.readers, self._course = samples, readers, course
        self.loaded: dict[str, Any] = {}

    def window(self, position: Position, leg: Leg) -> Packed:
        return self._pack(self._draw(position, leg, self.loaded), leg)

    def _draw(self, position: Position, leg: Leg, loaded: dict[str, Any]) -> Drawn:
        assert self._course.mixture is not None
        return self._course.mixture.draw(position, leg, self._course.planner.resized, self.readers, loaded)

    def _pack(self, drawn: Drawn, leg: Leg) -> Packed:
        plan = MixedPlan.of(drawn, self._course.packer(leg.seq_len), self.samples)
        return Packed(plan, plan.bins(), plan.stats(), drawn.whole_samples())

    def close(self) -> None:
        """Nothing runs by itself."""


class _Foreseen(dict[str, Any]):
    """Lots and pools. Asking whether it has one that is `coming` waits for that."""

    def __init__(self) -> None:
        self.coming: dict[str, Future[dict[str, Any]]] = {}
        self.hits = 0

    def __contains__(self, name: Any) -> bool:
        if name in self.coming:
            self.update(self.coming.pop(name).result())
            self.hits += 1
        return super().__contains__(name)


class ThreadedDrawing(Drawing):
    """For measured data. Only drawing depends on the window before: pools are read ahead of it, and packing follows."""

    def __init__(self, course: Course, samples: Samples, threads: int) -> None:
        super().__init__(course, samples, None)
        self._threads, self._executor = threads, ThreadPoolExecutor(threads, "hyper_parallel-plan")
        self._pools, self._misses = _Foreseen(), 0
        self._queue: deque[tuple[Position, Leg, Future[Packed]]] = deque()
        self._next: Position | None = None
        self._given = self._room = 0

    def window(self, position: Position, leg: Leg) -> Packed:
        if not self._queue or self._queue[0][:2] != (position, leg):
            self._queue.clear()
            self._next = position
        # The look ahead grows as it proves useful, so that a near step costs no more than without it.
        self._given += 1
        while self._next is not None and len(self._queue) <= min(self._given // 4, 2 * self._threads, self._room):
            self._queue.append((self._next, leg, self._begin(self._next, leg)))
        return self._queue.popleft()[2].result()

    def _begin(self, position: Position, leg: Leg) -> Future[Packed]:
        self._next = None
        try:
            drawn = self._draw(position, leg, self._pools)
        except Exception as error:  # it is the caller's only once that has come this far
            failed: Future[Packed] = Future()
            failed.set_exception(error)
            return failed
        self._next = None if drawn.last else drawn.after
        self._room = _PIECES_AHEAD // max(len(drawn.indices), 1)
        packed = self._executor.submit(self._pack, drawn, leg)
        self._foresee(drawn)
        return packed

    def _foresee(self, drawn: Drawn) -> None:
        pools = self._pools
        for name in pools.keys() - set(drawn.used):
            del pools[name]
        wanted = drawn.coming_pools(min(self._given // 8, self._threads // 2 + 1, self._room))
        for name in pools.coming.keys() - wanted.keys():
            pools.coming.pop(name).cancel()
            self._misses += 1
        # Pools change their size under a weight schedule, and among very long documents.
        if self._misses <= pools.hits + 2 * len(wanted):
            for name in [name for name in wanted if name not in pools.coming]:
                pools.coming[name] = self._executor.submit(wanted[name])

    def close(self) -> None:
        # The garbage collector may get here in one of the threads.
        self._executor.shutdown(wait=False, cancel_futures=True)
