"""Even out the ranks' work: deal a step's rows to ranks, and group a window's rows into steps."""

import numpy as np

from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.hashing import shuffled_order
from hyper_parallel.data.kernel import kernel

# Unless `packing.window` is set, `balance=window` draws this many steps at once. Idle time falls as one over it.
GROUPED_STEPS = 32
_PARTNERS = 64  # ranks searched for the best swap, if any of them offers one


def deal_rows(costs: np.ndarray, dp_size: int) -> np.ndarray:
    """Each rank's row numbers in each step, heaviest first: [steps, rows] -> [steps, dp_size, rows // dp_size].

    The slowest rank never costs more than if micro-batches, of any size, were dealt to the ranks in turn.
    Each step is dealt on its own, so the answer does not depend on which steps share a call.
    """
    check_integer("dp_size", dp_size)
    costs = np.asarray(costs)
    if costs.ndim != 2 or costs.dtype.kind not in "iu":
        raise ConfigError(f"Row costs must be integers of shape [steps, rows], not {costs.dtype} {costs.shape}.")
    steps, rows = costs.shape
    if rows % dp_size:
        raise ConfigError(f"A step of {rows} rows cannot be dealt evenly to {dp_size} ranks.")
    costs = np.require(costs, np.int64, ["C", "A", "W", "E"])
    if costs.size and not 0 <= int(costs.min()) <= int(costs.max()) <= 2**62 // rows:
        raise ConfigError(f"Row costs must be from 0 to {2**62 // rows:,}. Check the cost model.")
    if rows <= dp_size:
        return np.tile(np.arange(rows, dtype=np.int64), (steps, 1)).reshape(steps, dp_size, rows // dp_size)
    order = np.argsort(-costs, axis=1, kind="stable")
    if dp_size == 1:
        return order[:, None]

    hands = np.empty((steps, dp_size, rows // dp_size), np.int64)
    loads = np.empty((steps, dp_size), np.int64)
    held, heap = np.empty((2, dp_size), np.int64)
    _deal_to_lightest(costs, order, hands, loads, held, heap)
    _deal_in_turn_if_better(costs, order, hands, loads, held)
    _swap(costs, hands, loads)
    return hands


def group_rows(costs: np.ndarray, batch_size: int, offset: int, key: int) -> np.ndarray:
    """A new order of a window's rows, in which each step holds rows of like cost and the steps are shuffled by `key`.

    `offset` rows of the first step came from the previous window. The rows that complete it, and those left over for
    the next window's first step, come from around the median, which neighbouring windows have in common.
    """
    check_integer("batch_size", batch_size)
    check_integer("offset", offset, least=0)
    order = np.argsort(costs, kind="stable")
    head = min(-offset % batch_size, len(order))
    steps, tail = divmod(len(order) - head, batch_size)
    start = (len(order) - head - tail) // 2
    middle = np.sort(order[start : start + head + tail])
    whole = np.concatenate([order[:start], order[start + head + tail :]]).reshape(steps, batch_size)
    whole.sort(axis=1)
    return np.concatenate([middle[:head], whole[shuffled_order(steps, key)].ravel(), middle[head:]])


def idle_share(rank_costs: np.ndarray) -> float:
    """The share of time that ranks wait for the slowest one, from costs of shape [steps, dp_size]."""
    costs = np.asarray(rank_costs, dtype=np.float64)
    slowest = costs.max(axis=1, initial=0).sum()
    return float(1 - costs.mean(axis=1).sum() / slowest) if slowest else 0.0


@kernel
def _deal_to_lightest(
    all_costs: np.ndarray,
    orders: np.ndarray,
    all_hands: np.ndarray,
    all_loads: np.ndarray,
    held: np.ndarray,
    heap: np.ndarray,
) -> None:
    """Give each row, heaviest first, to the lightest rank that has a place left (the lowest, among equals)."""
    for step in range(len(all_costs)):
        costs, order, hands, loads = all_costs[step], orders[step], all_hands[step], all_loads[step]
        size, places = hands.shape
        for rank in range(size):
            heap[rank], loads[rank], held[rank] = rank, 0, 0
        for index in range(len(order)):
            rank = heap[0]
            hands[rank, held[rank]] = order[index]
            held[rank] += 1
            loads[rank] += costs[order[index]]
            if held[rank] == places:
                size -= 1
                rank = heap[size]
            node, child = 0, 1
            while child < size:
                other = heap[child]
                if child + 1 < size:
                    right = heap[child + 1]
                    if loads[right] < loads[other] + (right < other):
                        child, other = child + 1, right
                if loads[rank] < loads[other] + (rank < other):
                    break
                heap[node] = other
                node, child = child, 2 * child + 1
            heap[node] = rank


@kernel
def _deal_in_turn_if_better(
    all_costs: np.ndarray, orders: np.ndarray, all_hands: np.ndarray, all_loads: np.ndarray, held: np.ndarray
) -> None:
    """Try micro-batches of every size dealt in turn, and take any such deal that beats the present one."""
    for step in range(len(all_costs)):
        costs, order, hands, loads = all_costs[step], orders[step], all_hands[step], all_loads[step]
        ranks, places = hands.shape
        slowest = best_size = 0
        for rank in range(ranks):
            if loads[rank] > slowest:
                slowest = loads[rank]
        for size in range(1, places + 1):
            if places % size:
                continue
            greatest = rank = 0
            while rank < ranks and greatest < slowest:
                load = 0
                for place in range(places):
                    load += costs[(place // size * ranks + rank) * size + place % size]
                if load > greatest:
                    greatest = load
                rank += 1
            if greatest < slowest:
                slowest, best_size = greatest, size
        if best_size:
            for rank in range(ranks):
                loads[rank], held[rank] = 0, 0
            for index in range(len(order)):
                rank = order[index] // best_size % ranks
                hands[rank, held[rank]] = order[index]
                held[rank] += 1
                loads[rank] += costs[order[index]]


@kernel
def _swap(all_costs: np.ndarray, all_hands: np.ndarray, all_loads: np.ndarray) -> None:
    """Trade a row of the slowest rank for a lighter one of another's, while that helps and the effort allows."""
    for step in range(len(all_costs)):
        costs, hands, loads = all_costs[step], all_hands[step], all_loads[step]
        ranks, places = hands.shape
        effort = 8 * len(costs) + 32768
        partner = 0
        while effort > 0:
            slow = 0
            for rank in range(ranks):
                if loads[rank] > loads[slow]:
                    slow = rank
            effort -= ranks
            # A gain of under 1/16384 of the step is not worth the search for another.
            best_gain, best_partner, best_give, best_take = loads[slow] >> 14, -1, 0, 0
            for tried in range(ranks):
                if tried >= _PARTNERS and best_partner >= 0:
                    break
                partner = partner + 1 if partner + 1 < ranks else 0
                gap = loads[slow] - loads[partner]
                effort -= 1
                if gap <= 2 * best_gain:
                    continue
                effort -= 2 * places
                # Both hands are sorted, so one walk passes the trade that moves nearest to half the gap.
                give = take = 0
                while give < places and take < places:
                    moved = costs[hands[slow, give]] - costs[hands[partner, take]]
                    gain = moved if 2 * moved <= gap else gap - moved
                    if gain > best_gain:
                        best_gain, best_partner, best_give, best_take = gain, partner, give, take
                    if 2 * moved <= gap:
                        take += 1
                    else:
                        give += 1
            if best_partner < 0:
                break
            given, taken = hands[slow, best_give], hands[best_partner, best_take]
            loads[slow] -= costs[given] - costs[taken]
            loads[best_partner] += costs[given] - costs[taken]
            while best_give + 1 < places and costs[hands[slow, best_give + 1]] > costs[taken]:
                hands[slow, best_give] = hands[slow, best_give + 1]
                best_give += 1
            hands[slow, best_give] = taken
            while best_take and costs[hands[best_partner, best_take - 1]] < costs[given]:
                hands[best_partner, best_take] = hands[best_partner, best_take - 1]
                best_take -= 1
            hands[best_partner, best_take] = given
