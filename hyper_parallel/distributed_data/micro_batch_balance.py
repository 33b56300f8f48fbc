"""Repacks the samples of one step so that the micro-batches that run at the same time cost about the same.

A micro-step is the k-th micro-batch of all ranks. Sharded ranks wait for each other at each one, so it takes as long as
its costliest micro-batch. The search uses only integers and a fixed amount of work, so every rank finds the same
answer. A state saved inside a step depends on every choice here and in `packing/swaps.py`: raise `BALANCE_VERSION` with
any change.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.balance import deal_rows
from hyper_parallel.distributed_data.packing import pack_lengths
from hyper_parallel.distributed_data.packing.prefixes import PrefixOrder, bundle, common_with_previous, sort_by_prefix
from hyper_parallel.distributed_data.packing.swaps import COST, SIZE, row_room, row_totals, swap_items

BALANCE_VERSION = 1
_EVEN_ENOUGH = 200  # balancing stops once idle time is under one part in this many
# The shortest items serve as filler. These are the shares of the tokens, in 64ths, that are tried as filler until one
# gives a valid packing, or in a step of few rows, where results vary more, until two do.
_FILLER_SHARES, _FEW_ROWS = (12, 6, 16, 24), 128
_ROW_EFFORT = 1000  # items tried in a row
_REPAIR_GROUPS, _REPAIR_PARTNERS = (16, 18, 20, 20), 48
# For each round of `refine`: the total excess of a micro-step is set to one part in this many of its cost.
_EXCESS_PARTS = (128, 192, 256, 384, 512, 1024)
_SWAPS_PER_ROW, _MAX_SWAPS = 8, 8192
_DENSITY_BITS, _COST_BITS = 12, 24


def balance_micro_steps(
    items: np.ndarray, rows: np.ndarray, limits: tuple[int, int], depth: int, ranks: int, micro_batch_size: int = 1
) -> np.ndarray:
    """Return a new row for each item. The step takes no longer than with `rows`, and obeys the same `limits`.

    items: [items, 3], each item's size, weight and cost.
    limits: the most size and weight that a row may hold.
    depth: the number of micro-steps.

    Row r is in micro-batch m = `r // micro_batch_size`, which runs in micro-step `m // ranks` on rank `m % ranks`.
    """
    order = np.lexsort((-items[:, COST], -items[:, SIZE]))
    step = _StepProblem(items[order], limits, depth * ranks * micro_batch_size, ranks, micro_batch_size)
    # Costs are scaled down because their products must fit in int64.
    step.items[:, COST] >>= max(int(step.loads(rows[order]).max()).bit_length() - _COST_BITS, 0)
    best = min(rows[order], step.assign_rows(rows[order]), key=step.time)
    if not step.is_even(best):
        found: list[np.ndarray] = []
        for share in _FILLER_SHARES if limits[SIZE] > 1 else ():
            if len(found) < 1 + (step.count <= _FEW_ROWS) and step.repair(built := step.assign_rows(step.build(share))):
                found.append(built)
        best = step.refine(min([best, *found], key=step.time))
    result = np.empty_like(best)
    result[order] = step.assign_ranks(best)
    return result


@dataclass(frozen=True)
class _StepProblem:
    """The items of one step, and the `count` rows that they must fit in. A solution gives the row of each item.

    Until `assign_ranks` is called, micro-steps are formed by sorting the micro-batches by cost.
    """

    items: np.ndarray
    limits: tuple[int, int]
    count: int
    ranks: int
    micro_batch_size: int

    def loads(self, rows: np.ndarray) -> np.ndarray:
        """The cost of each micro-batch."""
        return row_totals(self.items[:, COST], rows // self.micro_batch_size, self.count // self.micro_batch_size)

    def time(self, rows: np.ndarray) -> int:
        """The sum, over the micro-steps, of the cost of the costliest micro-batch."""
        return int(np.sort(self.loads(rows))[:: -self.ranks].sum())

    def is_even(self, rows: np.ndarray) -> bool:
        """Whether the time is so close to its lower bound that more work would gain little."""
        costs = self.items[:, COST]
        return self.time(rows) * (_EVEN_ENOUGH - 1) <= int(max(costs.sum() // self.ranks, costs.max())) * _EVEN_ENOUGH

    def assign_rows(self, rows: np.ndarray) -> np.ndarray:
        """Renumber the rows: sort them into micro-steps by cost, then spread them evenly over its micro-batches."""
        if self.micro_batch_size == 1:
            return rows
        costs = row_totals(self.items[:, COST], rows, self.count)
        micro_steps = np.argsort(-costs, kind="stable").reshape(-1, self.ranks * self.micro_batch_size)
        assignment = deal_rows(costs[micro_steps], self.ranks).reshape(micro_steps.shape)
        return np.argsort(np.take_along_axis(micro_steps, assignment, axis=1).ravel())[rows]

    def assign_ranks(self, rows: np.ndarray) -> np.ndarray:
        """Renumber the rows so that the costliest micro-step is first and the ranks' total costs are even."""
        loads, rank_loads = self.loads(rows), np.zeros(self.ranks, np.int64)
        places = np.empty_like(loads)
        for number, micro_step in enumerate(np.argsort(-loads, kind="stable").reshape(-1, self.ranks)):
            ranks = np.argsort(rank_loads, kind="stable")
            places[micro_step] = number * self.ranks + ranks
            rank_loads[ranks] += loads[micro_step]
        return places[rows // self.micro_batch_size] * self.micro_batch_size + rows % self.micro_batch_size

    def excess(self, rows: np.ndarray, part: int) -> np.ndarray:
        """Each micro-batch's cost minus a threshold for its micro-step.

        The threshold is such that the costs above it add up to 1/`part` of the mean cost of a micro-step.
        """
        loads = self.loads(rows)
        order = np.argsort(-loads, kind="stable")
        micro_steps = loads[order].reshape(-1, self.ranks)
        above = int(loads.sum()) // (len(micro_steps) * part) + 1
        thresholds = ((micro_steps.cumsum(axis=1) - above) // np.arange(1, self.ranks + 1)).max(axis=1, keepdims=True)
        loads[order] = (micro_steps - thresholds).ravel()
        return loads

    def build(self, filler_share: int) -> np.ndarray:
        """Build a solution from scratch. Its rows may be slightly over their limits.

        A micro-step cannot be faster than the row with its costliest item. So while that row costs more than the mean
        of the remaining rows, the other rows of its micro-step are filled to the same cost. What is left is spread
        evenly.
        """
        width, (room, most_weight) = self.ranks * self.micro_batch_size, self.limits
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
        _fill_micro_steps(sizes, costs, np.zeros(2, np.int64), room, self.count - done, own)
        rows[free] = own + done
        return rows

    def repair(self, rows: np.ndarray) -> bool:
        """Swap items in place until every row is within its limits, and return whether that succeeded.

        Rows with many items have the most swaps to choose from, so they are repaired last.
        """
        rooms = row_room(self.items, rows, self.count, self.limits)
        for attempt, groups in enumerate(_REPAIR_GROUPS):
            if rooms.min() >= 0:
                break
            counts = np.bincount(rows, minlength=self.count)
            order = np.argsort(np.where(rooms[:, SIZE] != 0, 0, counts) if attempt else counts, kind="stable")
            later = np.arange(self.count - 1, 0, -1)[:, None]
            among = np.minimum(later, np.maximum(later // 4, _REPAIR_PARTNERS))
            partners = order[-1 - (later * _REPAIR_PARTNERS * (among < later) + np.arange(_REPAIR_PARTNERS)) % among]
            swap_items(self.items, rows, rooms, self.excess(rows, 1), order[:-1], partners, repairs=True, groups=groups)
        return bool(rooms.min() >= 0)

    def refine(self, best: np.ndarray) -> np.ndarray:
        """Improve a solution by swapping items out of the rows that cost too much, mostly with rows of many items."""
        rows, rooms = best.copy(), row_room(self.items, best, self.count, self.limits)
        turns = np.arange(min(self.count * _SWAPS_PER_ROW, _MAX_SWAPS))
        for part in _EXCESS_PARTS:
            if self.is_even(best):
                break
            excess, counts = self.excess(rows, part), np.bincount(rows, minlength=self.count)
            initiators = _weighted_choice(
                excess.clip(0).repeat(self.micro_batch_size) * (counts > (self.micro_batch_size == 1)), turns, 2 * part
            )
            partners = _weighted_choice(counts.clip(1, 16), turns, 2 * part + 1)
            swap_items(self.items, rows, rooms, excess, initiators, partners[:, None])
            best = min(best, rows.copy(), key=self.time)
        return best


def _weighted_choice(odds: np.ndarray, turns: np.ndarray, key: int) -> np.ndarray:
    """One seeded random index for each of `turns`, with probabilities proportional to `odds`."""
    ends = odds.cumsum()
    draws = (hash_integers(turns, key) >> np.uint64(1)).astype(np.int64) % max(int(ends[-1]), 1)
    return ends[:-1].searchsorted(draws, "right")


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
def _fill_micro_steps(
    sizes: np.ndarray, costs: np.ndarray, firsts: np.ndarray, seq_len: int, ranks: int, rows: np.ndarray
) -> bool:
    """Fill `rows`, and return whether every item fitted. Items are sorted by falling cost.

    Items `firsts[k]:firsts[k + 1]` go to micro-step k, and each later one to the row that is cheapest compared with its
    micro-step. An item that fits nowhere goes to the row with the most room.
    """
    micro_steps, fits = len(firsts) - 1, True
    behind, room = np.zeros(micro_steps * ranks, np.int64), np.full(micro_steps * ranks, seq_len, np.int64)
    for micro_step in range(micro_steps + 1):
        low, high = (
            (micro_step * ranks, (micro_step + 1) * ranks) if micro_step < micro_steps else (0, micro_steps * ranks)
        )
        # One heap has the open rows by cost. The other has the rows that were too full for an item, by free room.
        open_rows, full_rows = [(behind[row], row) for row in range(low, high)], [(room[0], low)]
        heapq.heapify(open_rows)
        full_rows.pop()
        for item in range(firsts[micro_step], firsts[micro_step + 1] if micro_step < micro_steps else len(sizes)):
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


# The shares of the tokens, in 16ths, that are tried as "large": those items are assigned to micro-steps by size.
_LARGE_SHARES = (0, 4, 8, 10, 12, 13, 14, 15)
# An extra micro-step is used only if it saves one part in this many of the step's time.
_MIN_SAVING = 50
_BUNDLE_SIZES = 8


class StepLayout(NamedTuple):
    """A packed step. Item i is in row `rows[i]`, which is micro-batch `row // ranks` of rank `row % ranks`.

    depth: the number of micro-steps.
    time: the sum, over the micro-steps, of the cost of the costliest row.
    """

    rows: np.ndarray
    depth: int
    time: int


def pack_micro_steps(sizes: np.ndarray, costs: np.ndarray, seq_len: int, ranks: int) -> StepLayout:
    """Pack items of 1 to `seq_len` tokens into few micro-steps, each with rows of about equal cost."""
    tight = pack_lengths(sizes, seq_len)
    by_cost = np.argsort(np.argsort(-np.bincount(tight, costs), kind="stable"))
    fewest = -(-len(by_cost) // ranks)
    best = _layout(by_cost[tight], costs, fewest, ranks)
    order = np.argsort(-costs, kind="stable")
    in_order, ends = (sizes[order], costs[order]), np.cumsum(sizes[order])
    for count in (fewest, fewest + 1):
        for share in _LARGE_SHARES:
            firsts = np.searchsorted(ends, np.arange(count + 1) * (int(ends[-1]) * share // 16) // count, "right")
            rows = np.empty(len(order), np.int64)
            if _fill_micro_steps(*in_order, firsts, seq_len, ranks, rows):
                found = _layout(rows[np.argsort(order)], costs, count, ranks)
                if found.time < best.time - (best.time // _MIN_SAVING if count > best.depth else 0):
                    best = found
        if best.time <= -(-int(costs.sum()) // ranks) * (_MIN_SAVING + 1) // _MIN_SAVING:
            return best
    items = np.stack([sizes, np.zeros_like(sizes), costs], axis=1)
    return _layout(balance_micro_steps(items, best.rows, (seq_len, 0), best.depth, ranks), costs, best.depth, ranks)


def pack_shared_micro_steps(
    sequences: Sequence[np.ndarray], cost_model: Callable[..., np.ndarray], seq_len: int, ranks: int
) -> StepLayout:
    """Like `pack_micro_steps`, for samples whose common prefixes are stored once in a row.

    Large bundles share the most tokens and small ones balance best, so several bundle sizes are tried.
    """
    prefixes, lengths = sort_by_prefix(sequences), np.array(list(map(len, sequences)), np.int64)
    ranked = np.argsort(prefixes.order)
    # The prefix that all samples share is in every row, so it is left out here. Each sample keeps one token.
    root = min(int(prefixes.common[1:].min(initial=seq_len)), int(lengths.min()) - 1)
    above = PrefixOrder(prefixes.order, np.maximum(prefixes.common - root, 0))

    def cost_of(items: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The cost of each run of `items` between two `starts`. Each run is sorted by prefix."""
        common = common_with_previous(prefixes, ranked[items])
        common[starts[:-1]] = root
        return np.asarray(cost_model(lengths[items], starts, None) - cost_model(common, starts, None), np.int64)

    def grouped(owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        items = np.lexsort((ranked, owners))
        return items, np.append(np.unique(owners[items], return_index=True)[1], len(items))

    best, most, fixed = None, seq_len - root, int(cost_model(np.array([root]), np.arange(2), None)[0])
    for _ in range(_BUNDLE_SIZES):
        bundles, owners = bundle(above, lengths - root, most), np.empty(len(lengths), np.int64)
        for number, each in enumerate(bundles):
            owners[each.items] = number
        sizes = np.array([each.size for each in bundles], np.int64)
        found = pack_micro_steps(sizes, cost_of(*grouped(owners)), seq_len - root, ranks)
        items, starts = grouped(rows := found.rows[owners])
        costs = cost_of(items, starts) + fixed
        found = _layout(rows[items[starts[:-1]]], costs, found.depth, ranks)._replace(rows=rows)
        if best is None or found.time < best.time - (best.time // _MIN_SAVING if found.depth > best.depth else 0):
            best = found
        if len(bundles) == len(lengths) or found.time * ranks <= int(costs.sum()) * (_MIN_SAVING + 1) // _MIN_SAVING:
            break
        most = max(len(each.items) > 1 and each.size for each in bundles) * 2 // 3
    assert best is not None
    return best


def _layout(rows: np.ndarray, costs: np.ndarray, count: int, ranks: int) -> StepLayout:
    return StepLayout(rows, count, int(row_totals(costs, rows, count * ranks).reshape(count, ranks).max(axis=1).sum()))
