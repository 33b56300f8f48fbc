"""A lower bound on the rows that lengths need, from the cutting-stock linear program. It is far above the token count
where too few samples fit together.

The program is solved on a coarse grid, which only suggests a price for each length. The bound is the price of all
samples over that of the dearest possible row, and so it holds whatever the prices are.
"""

import math

import numpy as np
from numba import njit


def lp_bound(lengths: np.ndarray, seq_len: int, grid: int = 256) -> int:
    counts, places = np.bincount(lengths, minlength=seq_len + 1), np.arange(seq_len + 1) * grid / seq_len
    below = places.astype(int)
    # Each length is shared between the two nearest points, which keeps the sum of the lengths.
    demand = sum(np.bincount(below + up, counts * abs(1 - up - (places - below)), grid + 2) for up in (0, 1))
    sizes = np.flatnonzero(demand[1:]) + 1
    prices = np.interp(places, np.append(0, sizes), np.append(0, _prices(sizes, demand[sizes], grid)))
    present = np.flatnonzero(counts)
    bound = prices @ counts / _dearest_row(present, prices[present], seq_len)[0]
    return max(math.ceil(bound - 1e-6), -(-int(lengths.sum()) // seq_len))


def _prices(sizes: np.ndarray, demand: np.ndarray, capacity: int) -> np.ndarray:
    """Gilmore and Gomory's method: the simplex method, with the dearest row as each new column."""
    inverse = np.diag(1 / (capacity // sizes))
    uses = inverse @ demand
    for _ in range(100 * len(sizes)):
        prices = inverse.sum(axis=0)
        price, row = _dearest_row(sizes, prices, capacity)
        if price < 1 + 1e-6:
            break
        change = inverse @ row
        leaving = np.argmin(np.where(change > 1e-9, uses / change.clip(1e-9), np.inf))
        pivot, step = inverse[leaving] / change[leaving], uses[leaving] / change[leaving]
        inverse -= np.outer(change, pivot)
        uses -= step * change
        inverse[leaving], uses[leaving] = pivot, step
    return prices.clip(0)


@njit
def _dearest_row(sizes: np.ndarray, prices: np.ndarray, capacity: int) -> tuple[float, np.ndarray]:
    """Its price, and how many it has of each of the rising `sizes`."""
    best, last = np.zeros(capacity + 1), np.full(capacity + 1, -1)
    for kind in range(len(sizes)):
        for room in range(sizes[kind], capacity + 1):
            if best[room - sizes[kind]] + prices[kind] > best[room]:
                best[room], last[room] = best[room - sizes[kind]] + prices[kind], kind
    row, room = np.zeros(len(sizes)), capacity
    while last[room] >= 0:
        row[last[room]] += 1
        room -= sizes[last[room]]
    return best[capacity], row
