"""Trades between two rows that may have no room to spare: sets of items whose sizes add up alike.

`items` is [items, 3]: each one's size, weight and cost, longest first. `limits` are a row's, for size and weight.
A micro-batch is consecutive rows, and its lead is how much it costs over what it should.
"""

from typing import NamedTuple

import numpy as np

from hyper_parallel.data.kernel import kernel

SIZE, WEIGHT, COST = range(3)
_SLOTS = 4096
_PARTNERS = 16  # tried before the best trade so far is taken
_NO_GAIN = -(1 << 62)


class _Rows(NamedTuple):
    """Each item's row, each row's items as a linked list, and its room under both limits."""

    of_item: np.ndarray
    heads: np.ndarray
    following: np.ndarray
    counts: np.ndarray
    rooms: np.ndarray


class _Scratch(NamedTuple):
    lot_of: np.ndarray
    moves: np.ndarray
    sums: np.ndarray
    table: np.ndarray


def totals(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """By row."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, rows, values)
    return sums


def rooms_of(items: np.ndarray, rows: np.ndarray, count: int, limits: tuple[int, int]) -> np.ndarray:
    return np.stack([limits[column] - totals(items[:, column], rows, count) for column in (SIZE, WEIGHT)], axis=1)


def trade(
    items: np.ndarray,
    rows: np.ndarray,
    rooms: np.ndarray,
    leads: np.ndarray,
    askers: np.ndarray,
    partners: np.ndarray,
    *,
    settles: bool = False,
    lots: int = 16,
) -> None:
    """Each of `askers` in turn trades with the best of its `partners`. Changes `rows`, `rooms` and `leads`.

    A trade keeps both rows within the limits, and brings their leads nearer. But with `settles`, only an asker that
    is over a limit trades, or one with more room than all have to spare, and its partner takes the difference.
    Two rows' items form up to `lots` lots, and the time for a trade doubles with every two more.
    """
    count, zeros = len(rooms), np.zeros
    linked = _Rows(rows, np.full(count, -1, np.int64), np.empty_like(rows), zeros(count, np.int64), rooms)
    sums = zeros((2, 3, 1 << (lots + 1) // 2), np.int64)
    scratch = _Scratch(np.empty_like(rows), zeros((lots, 3), np.int64), sums, zeros(_SLOTS, np.int64))
    _trade(items, linked, leads, askers, partners, int(rooms[:, SIZE].sum()), settles, scratch, np.empty_like(rows))


@kernel
def _trade(
    items: np.ndarray,
    rows: _Rows,
    leads: np.ndarray,
    askers: np.ndarray,
    partners: np.ndarray,
    spare: int,
    settles: bool,
    scratch: _Scratch,
    pool: np.ndarray,
) -> None:
    of_item, heads, following, counts, rooms = rows
    together = len(rooms) // len(leads)
    for item in range(len(of_item) - 1, -1, -1):
        following[item], heads[of_item[item]] = heads[of_item[item]], item
        counts[of_item[item]] += 1
    for turn in range(len(askers)):
        row = askers[turn]
        chosen, moved, most_gain = -1, 0, _NO_GAIN if settles else 0
        if not (settles and 0 <= rooms[row, SIZE] <= spare and rooms[row, WEIGHT] >= 0):
            for tried in range(partners.shape[1]):
                other = partners[turn, tried]
                if other != row and (tried < _PARTNERS or chosen < 0):
                    most = spare - rooms[row, SIZE] if settles else rooms[other, SIZE]
                    heaviest = -_NO_GAIN if settles else rooms[other, WEIGHT]
                    gap = leads[row // together] - leads[other // together]
                    _form_lots(items, rows, row, other, turn << 8 | tried, scratch)
                    lots, gain = _best_lots(rows, row, other, most, heaviest, gap, scratch)
                    if gain > most_gain:
                        chosen, moved, most_gain = tried, lots, gain
        if chosen >= 0:
            other = partners[turn, chosen]
            _form_lots(items, rows, row, other, turn << 8 | chosen, scratch)
            one, two, both = heads[row], heads[other], counts[row] + counts[other]
            for place in range(both):
                if one < 0 or 0 <= two < one:
                    pool[place], two = two, following[two]
                else:
                    pool[place], one = one, following[one]
            heads[row] = heads[other] = -1
            for place in range(both - 1, -1, -1):
                item = pool[place]
                giver = taker = of_item[item]
                if moved >> scratch.lot_of[item] & 1:
                    taker = row + other - giver
                for column in range(2):
                    rooms[giver, column] += items[item, column]
                    rooms[taker, column] -= items[item, column]
                leads[giver // together] -= items[item, COST]
                leads[taker // together] += items[item, COST]
                counts[giver] -= 1
                counts[taker] += 1
                of_item[item], following[item], heads[taker] = taker, heads[taker], item
        spare -= min(max(rooms[row, SIZE], 0), spare)


@kernel
def _form_lots(items: np.ndarray, rows: _Rows, row: int, other: int, seed: int, scratch: _Scratch) -> None:
    """Fill `lot_of`, and `moves` with what each lot would take from `row` to `other`.

    The longest items stay alone. The rest form lots of very unlike counts, whose subsets have the most sums.
    """
    lot_of, moves, state = scratch.lot_of, scratch.moves, seed * 2654435761 & 0xFFFFFFFF
    lots, used = len(moves), 0
    for lot in range(lots):
        moves[lot, SIZE] = moves[lot, WEIGHT] = moves[lot, COST] = 0
    for side in range(2):
        giver = other if side else row
        own = min(rows.counts[giver], lots - (used if side else min(rows.counts[other], lots // 2)))
        item = rows.heads[giver]
        for place in range(rows.counts[giver]):
            lot = place
            if place >= own:
                state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
                lot, dice = own - 1, state >> 12
                while dice & 1 and lot > own // 3:
                    lot, dice = lot - 1, dice >> 1
            lot_of[item] = used + lot
            for column in range(3):
                moves[used + lot, column] += (1 - 2 * side) * items[item, column]
            item = rows.following[item]
        used += own


@kernel
def _best_lots(
    rows: _Rows, row: int, other: int, most: int, heaviest: int, gap: int, scratch: _Scratch
) -> tuple[int, int]:
    """The lots to move, as bits, and half the fall in the sum of the leads' squares.

    `row` must end within its limits, and give at most `most` in size and `heaviest` in weight. Each subset of half
    the lots looks up its match among the other half's, in a table that keeps one subset for each range of sizes.
    """
    moves, sums, table = scratch.moves, scratch.sums, scratch.table
    used = min(rows.counts[row] + rows.counts[other], len(moves))
    half, least, lightest = used // 2, -rows.rooms[row, SIZE], -rows.rooms[row, WEIGHT]
    for lot in range(used):
        side, bit = (0, 1 << lot) if lot < half else (1, 1 << lot - half)
        for column in range(3):
            move = moves[lot, column]
            for subset in range(bit):
                # Unsigned indices, so that this loop is vectorised.
                sums[side, column, np.uint64(bit + subset)] = sums[side, column, np.uint64(subset)] + move
    shift = 0
    while 1 << shift <= most - least:
        shift += 1
    for subset in range(1 << half):
        table[np.uint64(sums[0, SIZE, subset] >> shift & _SLOTS - 1)] = subset
    best, most_gain = 0, _NO_GAIN
    for second in range(1 << used - half):
        size = sums[1, SIZE, second]
        for slot in range(least - size >> shift, (most - size >> shift) + 1):
            # The entry may be an earlier trade's, so its size is checked.
            first = table[np.uint64(slot & _SLOTS - 1)] & (1 << half) - 1
            if np.uint64(sums[0, SIZE, first] + size - least) <= np.uint64(most - least):
                cost = sums[0, COST, first] + sums[1, COST, second]
                weight = sums[0, WEIGHT, first] + sums[1, WEIGHT, second]
                if cost * (gap - cost) > most_gain and lightest <= weight <= heaviest:
                    best, most_gain = second << half | first, cost * (gap - cost)
    return best, most_gain
