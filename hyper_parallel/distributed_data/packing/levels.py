"""Packing a step's items again into as many rows, so that the micro-batches of each wave cost alike.

A wave is the k-th micro-batch of all ranks, and takes as long as its costliest. Integers only, with a bounded effort.
A state saved inside a step depends on every choice here and in `trades`: a change is a new `LEVELS_VERSION`.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.balance import deal_rows
from hyper_parallel.distributed_data.packing.trades import COST, SIZE, rooms_of, totals, trade

LEVELS_VERSION = 1
_EVEN_ENOUGH = 200  # idle time of one part in this many is left
# In 64ths of the tokens: the shortest items, which fill up any row. Each is a try, until one succeeds; in a step of few
# rows, where luck counts for more, until two do.
_FILLER_SHARES, _FEW_ROWS = (12, 6, 16, 24), 128
_ROW_EFFORT = 1000  # items tried in a row
_SETTLING_LOTS, _SETTLING_PARTNERS = (16, 18, 20, 20), 48
# In each round, micro-batches lead by this part of their wave's cost together. Fewer lead as the rounds go on.
_LEADING_PARTS = (128, 192, 256, 384, 512, 1024)
_TRADES_A_ROW, _MOST_TRADES = 8, 8192
_DENSITY_BITS, _COST_BITS = 12, 24


def level_waves(
    items: np.ndarray, rows: np.ndarray, limits: tuple[int, int], depth: int, ranks: int, together: int = 1
) -> np.ndarray:
    """A row for each item, whose waves take no longer than those of `rows`, under the same `limits`.

    items: [items, 3], their sizes, weights and costs.  limits: a row's, for size and weight.
    Row r is in micro-batch `r // together`, and micro-batch m is in wave `m // ranks`, on rank `m % ranks`.
    """
    order = np.lexsort((-items[:, COST], -items[:, SIZE]))
    step = _Step(items[order], limits, depth * ranks * together, ranks, together)
    # Costs are multiplied with each other.
    step.items[:, COST] >>= max(int(step.loads(rows[order]).max()).bit_length() - _COST_BITS, 0)
    best = min(rows[order], step.dealt(rows[order]), key=step.time)
    if not step.is_even(best):
        found: list[np.ndarray] = []
        for share in _FILLER_SHARES if limits[SIZE] > 1 else ():
            if len(found) < 1 + (step.count <= _FEW_ROWS) and step.settle(built := step.dealt(step.build(share))):
                found.append(built)
        best = step.polish(min([best, *found], key=step.time))
    result = np.empty_like(best)
    result[order] = step.seated(best)
    return result


@dataclass(frozen=True)
class _Step:
    """Until they are `seated`, micro-batches form waves by their cost, whatever their numbers."""

    items: np.ndarray
    limits: tuple[int, int]
    count: int
    ranks: int
    together: int

    def loads(self, rows: np.ndarray) -> np.ndarray:
        """Of the micro-batches."""
        return totals(self.items[:, COST], rows // self.together, self.count // self.together)

    def time(self, rows: np.ndarray) -> int:
        return int(np.sort(self.loads(rows))[:: -self.ranks].sum())

    def is_even(self, rows: np.ndarray) -> bool:
        """Whether there is little left to gain."""
        costs = self.items[:, COST]
        return self.time(rows) * (_EVEN_ENOUGH - 1) <= int(max(costs.sum() // self.ranks, costs.max())) * _EVEN_ENOUGH

    def dealt(self, rows: np.ndarray) -> np.ndarray:
        """With whole rows in waves by their cost, and dealt to each wave's micro-batches."""
        if self.together == 1:
            return rows
        costs = totals(self.items[:, COST], rows, self.count)
        waves = np.argsort(-costs, kind="stable").reshape(-1, self.ranks * self.together)
        hands = deal_rows(costs[waves], self.ranks).reshape(waves.shape)
        return np.argsort(np.take_along_axis(waves, hands, axis=1).ravel())[rows]

    def seated(self, rows: np.ndarray) -> np.ndarray:
        """With the costliest wave first, and each wave's costliest micro-batch on the rank that has had least."""
        loads, had = self.loads(rows), np.zeros(self.ranks, np.int64)
        places = np.empty_like(loads)
        for number, wave in enumerate(np.argsort(-loads, kind="stable").reshape(-1, self.ranks)):
            ranks = np.argsort(had, kind="stable")
            places[wave] = number * self.ranks + ranks
            had[ranks] += loads[wave]
        return places[rows // self.together] * self.together + rows % self.together

    def leads(self, rows: np.ndarray, part: int) -> np.ndarray:
        """Costs over a level for each wave, above which the waves have as much as each other."""
        loads = self.loads(rows)
        order = np.argsort(-loads, kind="stable")
        waves = loads[order].reshape(-1, self.ranks)
        above = int(loads.sum()) // (len(waves) * part) + 1
        levels = ((waves.cumsum(axis=1) - above) // np.arange(1, self.ranks + 1)).max(axis=1, keepdims=True)
        loads[order] = (waves - levels).ravel()
        return loads

    def build(self, filler_share: int) -> np.ndarray:
        """Rows that may be somewhat over their limits.

        While the costliest item makes a row cost more than the mean of those that are left, its wave cannot be faster
        than that row. So the wave takes all the cost that it can have for nothing. The rest is spread evenly.
        """
        width, (room, most_weight) = self.ranks * self.together, self.limits
        rows, free, done = np.empty(len(self.items), np.int64), np.arange(len(self.items)), 0
        spare = room - -(-int(self.items[:, SIZE].sum()) // self.count)
        while done + width < self.count and len(free):
            sizes, weights, costs = np.ascontiguousarray(self.items[free].T)
            ends = sizes.cumsum()
            filler = ends.searchsorted(ends[-1] - ends[-1] * filler_share // 64)
            density = (costs[filler] << _DENSITY_BITS) // sizes[filler]
            extras = np.maximum((costs << _DENSITY_BITS) - sizes * density, 0)
            if extras.max() + (room - spare) * density >> _DENSITY_BITS <= costs.sum() // (self.count - done):
                break
            own, (path, best) = np.full(len(free), -1, np.int64), np.empty((2, len(free)), np.int64)
            lists = -sizes, weights, extras, -np.minimum.accumulate(extras), np.arange(len(free) + 1)
            _load_rows(*lists, width, room, spare, most_weight, int(extras.max()), path, best, own)
            rows[free], free, done = own + done, free[own < 0], done + width
        sizes, _, costs = np.ascontiguousarray(self.items[free].T)
        own = np.empty_like(free)
        fill_waves(sizes, costs, np.zeros(2, np.int64), room, self.count - done, own)
        rows[free] = own + done
        return rows

    def settle(self, rows: np.ndarray) -> bool:
        """Bring the rows within their limits, if we can. Those with many items have most trades, and come last."""
        rooms = rooms_of(self.items, rows, self.count, self.limits)
        for attempt, lots in enumerate(_SETTLING_LOTS):
            if rooms.min() >= 0:
                break
            counts = np.bincount(rows, minlength=self.count)
            order = np.argsort(np.where(rooms[:, SIZE] != 0, 0, counts) if attempt else counts, kind="stable")
            later = np.arange(self.count - 1, 0, -1)[:, None]
            among = np.minimum(later, np.maximum(later // 4, _SETTLING_PARTNERS))
            partners = order[
                -1 - (later * _SETTLING_PARTNERS * (among < later) + np.arange(_SETTLING_PARTNERS)) % among
            ]
            trade(self.items, rows, rooms, self.leads(rows, 1), order[:-1], partners, settles=True, lots=lots)
        return bool(rooms.min() >= 0)

    def polish(self, best: np.ndarray) -> np.ndarray:
        """Rows that lead trade with others, and most often with those that have many items."""
        rows, rooms = best.copy(), rooms_of(self.items, best, self.count, self.limits)
        turns = np.arange(min(self.count * _TRADES_A_ROW, _MOST_TRADES))
        for part in _LEADING_PARTS:
            if self.is_even(best):
                break
            leads, counts = self.leads(rows, part), np.bincount(rows, minlength=self.count)
            askers = _draw(leads.clip(0).repeat(self.together) * (counts > (self.together == 1)), turns, 2 * part)
            partners = _draw(counts.clip(1, 16), turns, 2 * part + 1)
            trade(self.items, rows, rooms, leads, askers, partners[:, None])
            best = min(best, rows.copy(), key=self.time)
        return best


def _draw(odds: np.ndarray, turns: np.ndarray, key: int) -> np.ndarray:
    ends = odds.cumsum()
    dice = (hash_integers(turns, key) >> np.uint64(1)).astype(np.int64) % max(int(ends[-1]), 1)
    return ends[:-1].searchsorted(dice, "right")


@kernel
def _load_rows(
    minus_sizes: np.ndarray,
    weights: np.ndarray,
    extras: np.ndarray,
    minus_least_extras: np.ndarray,
    unused: np.ndarray,
    count: int,
    size: int,
    spare: int,
    most_weight: int,
    most_extra: int,
    path: np.ndarray,
    best: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Open each of `count` rows with the longest item, and search, longest first, for others that leave `spare` room.

    Failing that, the row is the fullest that was found. `unused` leads from each item to the next that has no row.
    """
    for row in range(count):
        room, weight, extra = size, most_weight, most_extra
        item = depth = best_depth = 0
        best_room = size
        for _ in range(_ROW_EFFORT + len(rows) // count):
            item = max(item, int(np.searchsorted(minus_sizes, -room)), int(np.searchsorted(minus_least_extras, -extra)))
            while unused[item] != item:
                unused[item] = unused[unused[item]]
                item = unused[item]
            if item < len(rows):
                if weights[item] <= weight and extras[item] <= extra:
                    path[depth], depth = item, depth + 1
                    room, weight, extra = room + minus_sizes[item], weight - weights[item], extra - extras[item]
                item += 1
                if room > spare:
                    continue
            if room < best_room:
                best_room, best_depth = room, depth
                for place in range(depth):
                    best[place] = path[place]
            if room <= spare or depth <= 1:
                break
            item, depth = path[depth - 1], depth - 1
            room, weight, extra = room - minus_sizes[item], weight + weights[item], extra + extras[item]
            item = np.searchsorted(minus_sizes, minus_sizes[item] + 1)
        for place in range(best_depth):
            rows[best[place]], unused[best[place]] = row, best[place] + 1


@kernel
def fill_waves(
    sizes: np.ndarray, costs: np.ndarray, firsts: np.ndarray, seq_len: int, ranks: int, rows: np.ndarray
) -> bool:
    """Deal items `firsts[k]:firsts[k + 1]` to wave k, and the rest to the rows that are furthest behind their wave.

    Items come costliest first. One that finds no room goes where there is most, and the answer is then False.
    """
    waves, fits = len(firsts) - 1, True
    behind, room = np.zeros(waves * ranks, np.int64), np.full(waves * ranks, seq_len, np.int64)
    for wave in range(waves + 1):
        low, high = (wave * ranks, (wave + 1) * ranks) if wave < waves else (0, waves * ranks)
        # Rows by their lead, and apart from them those that were too full for an item, by their room.
        open_rows, full_rows = [(behind[row], row) for row in range(low, high)], [(room[0], low)]
        heapq.heapify(open_rows)
        full_rows.pop()
        for item in range(firsts[wave], firsts[wave + 1] if wave < waves else len(sizes)):
            while full_rows and -full_rows[0][0] >= sizes[item]:
                row = heapq.heappop(full_rows)[1]
                heapq.heappush(open_rows, (behind[row], row))
            while open_rows and room[open_rows[0][1]] < sizes[item]:
                row = heapq.heappop(open_rows)[1]
                heapq.heappush(full_rows, (-room[row], row))
            if not open_rows:
                row, fits = heapq.heappop(full_rows)[1], False
                open_rows.append((behind[row], row))
            row = rows[item] = open_rows[0][1]
            behind[row] += costs[item]
            room[row] -= sizes[item]
            heapq.heapreplace(open_rows, (behind[row], row))
        behind[low:high] -= behind[low:high].max()
    return fits
