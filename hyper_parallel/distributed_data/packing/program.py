"""Rows by the cutting-stock linear program, which knows what `tight`'s rules cannot: which lengths belong together.

It is solved on a coarse grid, and its rows are then made of real lengths. Floats are only added, multiplied and
divided, in a fixed order, so they round alike on every machine.
"""

import numpy as np

from hyper_parallel.data.kernel import kernel

_POINTS = 256
_PIVOTS = 24  # for each point that has samples


def guided_rows(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Kinds of row, as members, sizes and repeats, that hold most of a histogram of lengths."""
    capacity = len(counts) - 1
    points = min(_POINTS, capacity)
    # A length is shared between its two nearest points, which keeps the sum. So lengths that are over their point
    # find others that are under theirs. What falls to point 0 is left out.
    below, over = np.divmod(np.arange(capacity + 1) * points, capacity)
    upper = np.diff((np.cumsum(counts * over) + capacity // 2) // capacity, prepend=0)
    pools = np.zeros((points + 2, capacity + 1), np.int64)
    pools[below, np.arange(capacity + 1)], pools[below + 1, np.arange(capacity + 1)] = counts - upper, upper
    sizes = np.flatnonzero(pools[1:].sum(axis=1)) + 1
    pools, fits = pools[sizes], points // sizes
    kinds, uses = np.diag(fits), pools.sum(axis=1) / fits
    scratch = np.empty(len(sizes)), np.empty(len(sizes)), np.empty(points + 1), np.empty(points + 1, np.int64)
    _solve(sizes, kinds, uses, np.diag(1 / fits), *scratch)

    # Rows with room to spare come first, and take the longer ones.
    order = np.argsort(kinds @ sizes, kind="stable")
    lows, highs = (sizes - 1) * capacity // points + 1, np.minimum((sizes + 1) * capacity // points, capacity)
    members, widths, repeats = np.empty((3, int(counts.sum()) + points), np.int64)
    made = _make_rows(
        kinds[order],
        uses[order].astype(np.int64),
        pools,
        lows,
        highs,
        np.empty(points, np.int64),
        members,
        widths,
        repeats,
    )
    return members[: widths[:made].sum()], widths[:made], repeats[:made]


@kernel
def _solve(
    sizes: np.ndarray,
    kinds: np.ndarray,
    uses: np.ndarray,
    inverse: np.ndarray,
    prices: np.ndarray,
    change: np.ndarray,
    best: np.ndarray,
    last: np.ndarray,
) -> None:
    """Gilmore and Gomory's method: the simplex method, whose next column is the dearest row at today's prices.

    Row k of `kinds` counts the sizes in a kind of row, which is made `uses[k]` times. `inverse` is its transpose's.
    """
    count, capacity = len(sizes), len(best) - 1
    for size in range(count):
        prices[size] = inverse[size, size]
    for _ in range(_PIVOTS * count):
        for room in range(capacity + 1):
            best[room], last[room] = 0, -1
        for size in range(count):
            for room in range(sizes[size], capacity + 1):
                if best[room - sizes[size]] + prices[size] > best[room]:
                    best[room], last[room] = best[room - sizes[size]] + prices[size], size
        if best[capacity] < 1.0001:
            break
        leaving = -1
        for kind in range(count):
            change[kind], room = 0, capacity
            while last[room] >= 0:
                change[kind] += inverse[kind, last[room]]
                room -= sizes[last[room]]
            if change[kind] > 1e-7 and (leaving < 0 or uses[kind] * change[leaving] < uses[leaving] * change[kind]):
                leaving = kind
        if leaving < 0:
            break
        uses[leaving] /= change[leaving]
        for size in range(count):
            inverse[leaving, size] /= change[leaving]
            prices[size] -= (best[capacity] - 1) * inverse[leaving, size]
            kinds[leaving, size] = 0
        for kind in range(count):
            if kind != leaving and change[kind]:
                factor = change[kind]
                uses[kind] -= factor * uses[leaving]
                for size in range(count):
                    inverse[kind, size] -= factor * inverse[leaving, size]
        room = capacity
        while last[room] >= 0:
            kinds[leaving, last[room]] += 1
            room -= sizes[last[room]]


@kernel
def _make_rows(
    kinds: np.ndarray,
    uses: np.ndarray,
    pools: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    seats: np.ndarray,
    members: np.ndarray,
    widths: np.ndarray,
    repeats: np.ndarray,
) -> int:
    """Make each kind of row from its points' `pools`, which hold lengths from `lows` to `highs`. Returns how many.

    A row's members are drawn as the pools are spread, and the last two fill it as well as they can.
    """
    made = start = state = 0
    for kind in range(len(kinds)):
        width = 0
        for pool in range(len(pools) - 1, -1, -1):
            for _ in range(kinds[kind, pool]):
                seats[width], width = pool, width + 1
        wanted, failures = uses[kind], 0
        while wanted > 0 and failures < 8:
            room, drawn = pools.shape[1] - 1, 0
            for seat in range(max(width - 2, 0)):
                pool, most, members[start + seat] = seats[seat], 0, 0
                for length in range(lows[pool], highs[pool] + 1):
                    state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
                    if pools[pool, length] * ((state >> 16) + 1) > most:
                        members[start + seat], most = length, pools[pool, length] * ((state >> 16) + 1)
                if not most:
                    break
                pools[pool, members[start + seat]] -= 1
                room, drawn = room - members[start + seat], drawn + 1
            one, two, best = seats[max(width - 2, 0)], seats[width - 1], 0
            if width == 1:
                for length in range(lows[one], highs[one] + 1):
                    if pools[one, length]:
                        members[start], best = length, 1
            elif drawn == width - 2:
                second = highs[two]
                for first in range(lows[one], highs[one] + 1):
                    while second >= lows[two] and (first + second > room or not pools[two, second]):
                        second -= 1
                    if second >= lows[two] and pools[one, first] > (one == two and first == second):
                        score = (first + second << 32) + min(pools[one, first], pools[two, second])
                        if score > best:
                            members[start + drawn], members[start + drawn + 1], best = first, second, score
            for seat in range(drawn):
                pools[seats[seat], members[start + seat]] += 1
            if not best:
                failures += 1
                continue
            # As in `tight`, a row is repeated while its lengths stay plentiful.
            times = 1 + (wanted - 1) // 16
            for seat in range(width):
                times = min(times, 1 + (pools[seats[seat], members[start + seat]] - 1) // (2 * width))
            for seat in range(width):
                pools[seats[seat], members[start + seat]] -= times
            widths[made], repeats[made] = width, times
            made, start, wanted, failures = made + 1, start + width, wanted - times, 0
    return made
