"""Packs by the cutting-stock linear program, which finds combinations of lengths that `tight`'s heuristics miss.

The program is solved on a coarse grid of lengths, and its rows are then filled with real lengths. Floats are only
added, multiplied and divided, in a fixed order, so they round the same way on every machine.
"""

import numpy as np

from hyper_parallel.data.kernel import kernel

_POINTS = 256
_PIVOTS = 24  # for each point that has samples


def linear_program_rows(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return row patterns that hold most of a histogram of lengths, as the three arrays of `tight._Patterns`."""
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
    """Gilmore and Gomory's column generation: the simplex method, adding the row pattern of the highest dual value.

    `kinds[k]` counts each size in pattern k, which is used `uses[k]` times. `inverse` is the inverse of `kinds.T`.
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
    member_pools: np.ndarray,
    members: np.ndarray,
    widths: np.ndarray,
    repeats: np.ndarray,
) -> int:
    """Fill each pattern with real lengths from `pools`, and return the number of patterns written.

    Pool p holds the lengths from `lows[p]` to `highs[p]`. Members are drawn at random in proportion to their counts,
    except the last two, which are chosen to fill the row.
    """
    made = start = state = 0
    for kind in range(len(kinds)):
        width = 0
        for pool in range(len(pools) - 1, -1, -1):
            for _ in range(kinds[kind, pool]):
                member_pools[width], width = pool, width + 1
        wanted, failures = uses[kind], 0
        while wanted > 0 and failures < 8:
            room, drawn = pools.shape[1] - 1, 0
            for member in range(max(width - 2, 0)):
                pool, most, members[start + member] = member_pools[member], 0, 0
                for length in range(lows[pool], highs[pool] + 1):
                    state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
                    if pools[pool, length] * ((state >> 16) + 1) > most:
                        members[start + member], most = length, pools[pool, length] * ((state >> 16) + 1)
                if not most:
                    break
                pools[pool, members[start + member]] -= 1
                room, drawn = room - members[start + member], drawn + 1
            one, two, best = member_pools[max(width - 2, 0)], member_pools[width - 1], 0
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
            for member in range(drawn):
                pools[member_pools[member], members[start + member]] += 1
            if not best:
                failures += 1
                continue
            # As in `tight`, a row is repeated while its lengths stay plentiful.
            times = 1 + (wanted - 1) // 16
            for member in range(width):
                times = min(times, 1 + (pools[member_pools[member], members[start + member]] - 1) // (2 * width))
            for member in range(width):
                pools[member_pools[member], members[start + member]] -= times
            widths[made], repeats[made] = width, times
            made, start, wanted, failures = made + 1, start + width, wanted - times, 0
    return made
