"""The `per_sample` layout: which context rank holds each sample, and where the long ones are divided.

A rank must receive the keys of every token that lies before its own in a sample. So a whole sample costs no traffic,
and a divided one costs for each rank that it touches. Work is that of `AttentionCost`, times `attention_ratio` so that
it is an integer: all ranks then find the same plan.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A plan is balanced if no rank has more than these percentages of an even share. Tokens stand for memory.
_MOST_WORK, _MOST_TOKENS = 102, 110
# Samples of at most an eighth of a rank's tokens are never divided. In small micro-batches, where a collective takes
# longer than the wait that it would save, nor are those of up to a quarter.
_SHORT_PARTS, _SMALL_PARTS, _SMALL_TOKENS = 8, 4, 128
# Neighbours under this part of a rank's tokens are placed together, which bounds the time that planning takes.
_BUNDLE_PARTS = 128
# Moving every key to every rank counts as much as being over those limits by this part of them.
_TRAFFIC_PARTS = 10


class _Trial(NamedTuple):
    """One way to fill the ranks.

    spare: the percentage of the later ranks' room for tokens that a rank may use up, by taking few tokens itself.
    tail: the percentage of the longest possible tail that a rank takes before it looks for whole samples.
    mixes: whether a tail goes with the cheapest head of any sample, rather than with its own.
    """

    spare: int
    tail: int
    mixes: bool


# A round is tried only if the plans before it are all unbalanced. Each tends to cost more traffic than the last.
_ROUNDS = (
    (_Trial(90, 100, False), _Trial(90, 50, False), _Trial(40, 100, False), _Trial(40, 50, True)),
    (_Trial(60, 80, True), _Trial(20, 100, True), _Trial(10, 50, False), _Trial(0, 0, True)),
)


class _Run(NamedTuple):
    """Tokens `start:stop` of the sample, or the bundle of short samples, that begins at place `origin`.

    Only one that `is_long` may be divided.
    """

    work: int
    origin: int
    start: int
    stop: int
    is_long: bool

    @property
    def tokens(self) -> int:
        return self.stop - self.start


_Plan = list[list[_Run]]


def place_samples(lengths: np.ndarray, size: int, attention_ratio: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide samples that lie end to end among `size` ranks. Returns the length and the rank of each run, in order."""
    lengths = lengths[lengths > 0].astype(np.int64)
    if not len(lengths):
        return lengths, lengths
    pool = _bundled(lengths, size, attention_ratio)
    most_work = -(-sum(run.work for run in pool) * _MOST_WORK // (100 * size))
    most_tokens = -(-int(lengths.sum()) * _MOST_TOKENS // (100 * size))
    plan = _Placer(size, attention_ratio, most_work, most_tokens).place(pool)
    runs = np.array(sorted((run.origin + run.start, run.tokens, rank) for rank, own in enumerate(plan) for run in own))
    return runs[:, 1], runs[:, 2]


def _bundled(lengths: np.ndarray, size: int, ratio: int) -> list[_Run]:
    """The samples, with the most work first."""
    share, origins = int(lengths.sum()) // size, np.cumsum(lengths) - lengths
    short, grain = max(share // _SHORT_PARTS, min(share // _SMALL_PARTS, _SMALL_TOKENS), 1), share // _BUNDLE_PARTS
    is_tiny = lengths <= grain
    joins = is_tiny[1:] & is_tiny[:-1] & (np.diff(origins // max(grain, 1)) == 0)
    firsts = np.flatnonzero(np.append(True, ~joins))
    columns = origins[firsts], np.add.reduceat(lengths, firsts), np.add.reduceat(lengths * lengths, firsts)
    runs = (
        _Run(tokens * ratio + squares, origin, 0, tokens, tokens > short)
        for origin, tokens, squares in zip(*(column.tolist() for column in columns), strict=True)
    )
    return sorted(runs, reverse=True)


def _deal(pool: list[_Run], size: int) -> _Plan:
    """Give each run in turn, whole, to the rank with the least work."""
    plan: _Plan = [[] for _ in range(size)]
    loads = [(0, rank) for rank in range(size)]
    for run in pool:
        work, rank = loads[0]
        plan[rank].append(run)
        heapq.heapreplace(loads, (work + run.work, rank))
    return plan


def _load(runs: list[_Run]) -> tuple[int, int]:
    return sum(run.work for run in runs), sum(run.stop - run.start for run in runs)


def _traffic(plan: _Plan) -> int:
    """The tokens whose keys the ranks need, their own included."""
    return sum(sum({run.origin: run.stop for run in sorted(own, key=lambda run: run.stop)}.values()) for own in plan)


def _most(limit: int, work_of: Callable[[int], int], room: int) -> int:
    """The largest count up to `limit` whose work fits in `room`, or 0."""
    return max(bisect_right(range(limit + 1), room, key=work_of) - 1, 0)


@dataclass(frozen=True)
class _Placer:
    """Fills one rank after another, up to `most_work` and `most_tokens`.

    A sample's tail has much work for its tokens, and its head has little. A rank takes the tail of the costliest sample
    that it cannot hold, then whole samples, and then as much of a tail and a head as even it out.
    """

    size: int
    ratio: int
    most_work: int
    most_tokens: int

    def place(self, pool: list[_Run]) -> _Plan:
        """Whole samples if that is balanced, and otherwise the least bad of the plans that are tried."""
        best = _deal(pool, self.size)
        for trials in _ROUNDS:
            if not (self._excess(best) and any(run.is_long for run in pool)):
                return best
            best = min(best, *(self._divide(pool, trial) for trial in trials), key=self._badness)
        return min(best, self._spread(pool), key=self._badness) if self._excess(best) else best

    def _excess(self, plan: _Plan) -> int:
        """The shares by which the fullest ranks are over the two limits, added, and times both limits."""
        work, tokens = map(max, zip(*map(_load, plan), strict=True))
        over_work, over_tokens = max(work - self.most_work, 0), max(tokens - self.most_tokens, 0)
        return over_work * self.most_tokens + over_tokens * self.most_work

    def _badness(self, plan: _Plan) -> int:
        """The excess and the traffic in one unit."""
        return self._excess(plan) * self.size * (self.size - 1) * _TRAFFIC_PARTS + _traffic(plan) * self.most_work

    def _spread(self, pool: list[_Run]) -> _Plan:
        """The last resort: every long sample goes over all ranks by zigzag."""
        plan, parts = _deal([run for run in pool if not run.is_long], self.size), 2 * self.size
        for run in (run for run in pool if run.is_long):
            for number, cuts in enumerate(pairwise(run.stop * number // parts for number in range(parts + 1))):
                plan[min(number, parts - 1 - number)] += [self._part(run, *cuts)] * (cuts[0] < cuts[1])
        return plan

    def _divide(self, pool: list[_Run], trial: _Trial) -> _Plan:
        """Fill ranks until the rest can be dealt whole."""
        plan: _Plan = []
        for ranks in range(self.size, 1, -1):
            if not any(run.is_long for run in pool):
                break
            if pool[0].work <= self.most_work and not self._excess(_deal(pool, ranks)):
                break
            own, pool = self._fill(pool, ranks, trial)
            plan.append(own)
        return plan + _deal(pool, self.size - len(plan))

    def _fill(self, runs: list[_Run], ranks: int, trial: _Trial) -> tuple[list[_Run], list[_Run]]:
        """One rank's runs, and those that are left for the other `ranks - 1`."""
        pool, own = {run.origin: run for run in runs}, list[_Run]()
        even_work, even_tokens = (-(-total // ranks) for total in _load(runs))
        most_work, most_tokens = max(self.most_work, even_work), max(self.most_tokens, even_tokens)
        # What this rank leaves, the others must take.
        least_work = even_work - (most_work - even_work) * (ranks - 1) // 3
        least_tokens = even_tokens - (most_tokens - even_tokens) * (ranks - 1) * trial.spare // 100
        work = tokens = 0

        def take(run: _Run, head: int, tail: int = 0) -> None:
            """Move this many tokens of each end of a run from the pool to this rank."""
            nonlocal work, tokens
            del pool[run.origin]
            cuts = run.start, run.start + head, run.stop - tail, run.stop
            if head + tail == run.tokens:
                taken = [run]
            else:
                taken = [self._part(run, *cuts[:2]), self._part(run, *cuts[2:])]
                pool[run.origin] = self._part(run, *cuts[1:3])
            for part in taken:
                if part.tokens:
                    own.append(part)
                    work, tokens = work + part.work, tokens + part.tokens

        def fits(run: _Run) -> bool:
            """Whether it leaves room for the work of the tokens that the rank must still take."""
            held = tokens + run.stop - run.start
            return held <= most_tokens and work + run.work + max(least_tokens - held, 0) * self.ratio <= most_work

        def ends(last: _Run) -> tuple[int, _Run, int]:
            """How much of this run's tail evens the rank out, with which run's head, and how much of that."""
            needs = even_work - work, least_tokens - tokens, most_tokens - tokens
            tail, head = self._ends(last, last, *needs)
            if tail + head >= min(least_tokens - tokens, last.tokens) and not (head and trial.mixes):
                return tail, last, head
            first = min((run for run in pool.values() if run.is_long), key=lambda run: (run.start, run is last))
            tail, head = self._ends(last, first, *needs)
            return tail, first, head

        def is_full() -> bool:
            return work >= least_work and tokens >= least_tokens

        longs = sorted((run for run in runs if run.is_long), key=lambda run: -run.stop)
        if divides := not fits(longs[0]):
            take(longs[0], 0, ends(longs[0])[0] * trial.tail // 100)
        top = max((run.stop for run in pool.values()), default=0)
        for run in list(pool.values()):
            if is_full():
                break
            left = most_tokens - tokens - run.tokens
            # The tokens that are left after it must be able to bring the missing work, if they are the costliest.
            if fits(run) and work + run.work + self._work(max(top - left, 0), left) >= least_work:
                take(run, run.tokens)

        for origin in (run.origin for run in longs if run.origin in pool):
            run, is_begun = pool[origin], divides and origin == longs[0].origin
            if is_full() and not is_begun:
                break
            head = _most(run.tokens, partial(self._work, run.start), even_work - work)
            if not is_begun and least_tokens <= tokens + head <= most_tokens:
                take(run, head)  # of a small part of a sample, a head costs far less traffic than a tail
                continue
            tail, first, head = ends(run)
            take(run, 0, tail)
            if head:
                take(pool[first.origin], head)
        return own, sorted(pool.values(), reverse=True)

    def _ends(self, last: _Run, first: _Run, room: int, least: int, most: int) -> tuple[int, int]:
        """How much to take of the tail of `last` and the head of `first`, for work of `room` in `least:most` tokens."""

        def work_of(tail: int, head: int) -> int:
            return self._work(last.stop - tail, tail) + self._work(first.start, head)

        tail = _most(min(last.tokens, most), lambda count: work_of(count, 0), room)
        both = _most(min(first.tokens, least), lambda count: work_of(0, count), room)
        if tail >= both:
            return tail, 0
        tail = _most(min(last.tokens, both), lambda count: work_of(count, both - count), room)
        return tail, both - tail

    def _work(self, start: int, count: int) -> int:
        return count * (self.ratio + 2 * start + count)

    def _part(self, run: _Run, start: int, stop: int) -> _Run:
        return _Run(self._work(start, stop - start), run.origin, start, stop, True)
