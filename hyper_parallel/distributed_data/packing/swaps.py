"""Swaps sets of items of nearly equal total size between two rows, which works even when both rows are full.

`items` is [items, 3]: each item's size, weight and cost, longest first. `limits` are the most size and weight in a row.
A micro-batch is a run of consecutive rows, and its excess is how much more it costs than it should.
"""

from typing import NamedTuple

import numpy as np

from hyper_parallel.data.kernel import kernel

SIZE, WEIGHT, COST = range(3)
_SLOTS = 4096
_PARTNERS = 16  # how many partners are tried before the best swap so far is made
_NO_GAIN = -(1 << 62)


class _Rows(NamedTuple):
    """Each item's row, each row's items as a linked list, and each row's free room under both limits."""

    of_item: np.ndarray
    heads: np.ndarray
    following: np.ndarray
    counts: np.ndarray
    rooms: np.ndarray


class _Scratch(NamedTuple):
    group_of: np.ndarray
    moves: np.ndarray
    sums: np.ndarray
    table: np.ndarray


def row_totals(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """The sum of `values` in each of `count` rows."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, rows, values)
    return sums


def row_room(items: np.ndarray, rows: np.ndarray, count: int, limits: tuple[int, int]) -> np.ndarray:
    """[count, 2]: the size and the weight that each row can still take. Negative for a row over a limit."""
    return np.stack([limits[column] - row_totals(items[:, column], rows, count) for column in (SIZE, WEIGHT)], axis=1)


def swap_items(
    items: np.ndarray,
    rows: np.ndarray,
    rooms: np.ndarray,
    excess: np.ndarray,
    initiators: np.ndarray,
    partners: np.ndarray,
    *,
    repairs: bool = False,
    groups: int = 16,
) -> None:
    """Let each row of `initiators` in turn swap items with the best of its `partners`.

    This updates `rows`, `rooms` and `excess`. A swap keeps both rows within the limits and brings their excesses
    closer. With `repairs`, a row swaps only if it is over a limit or has more free room than the step can spare, and
    its partner may go over a limit instead.

    The items of two rows are put in at most `groups` groups that move as wholes. Two more groups double the time.
    """
    count, zeros = len(rooms), np.zeros
    linked = _Rows(rows, np.full(count, -1, np.int64), np.empty_like(rows), zeros(count, np.int64), rooms)
    sums = zeros((2, 3, 1 << (groups + 1) // 2), np.int64)
    scratch = _Scratch(np.empty_like(rows), zeros((groups, 3), np.int64), sums, zeros(_SLOTS, np.int64))
    _swap_items(
        items, linked, excess, initiators, partners, int(rooms[:, SIZE].sum()), repairs, scratch, np.empty_like(rows)
    )


@kernel
def _swap_items(
    items: np.ndarray,
    rows: _Rows,
    excess: np.ndarray,
    initiators: np.ndarray,
    partners: np.ndarray,
    spare: int,
    repairs: bool,
    scratch: _Scratch,
    pool: np.ndarray,
) -> None:
    of_item, heads, following, counts, rooms = rows
    micro_batch_size = len(rooms) // len(excess)
    for item in range(len(of_item) - 1, -1, -1):
        following[item], heads[of_item[item]] = heads[of_item[item]], item
        counts[of_item[item]] += 1
    for turn in range(len(initiators)):
        row = initiators[turn]
        chosen, moved, most_gain = -1, 0, _NO_GAIN if repairs else 0
        if not (repairs and 0 <= rooms[row, SIZE] <= spare and rooms[row, WEIGHT] >= 0):
            for tried in range(partners.shape[1]):
                other = partners[turn, tried]
                if other != row and (tried < _PARTNERS or chosen < 0):
                    most = spare - rooms[row, SIZE] if repairs else rooms[other, SIZE]
                    heaviest = -_NO_GAIN if repairs else rooms[other, WEIGHT]
                    gap = excess[row // micro_batch_size] - excess[other // micro_batch_size]
                    _form_groups(items, rows, row, other, turn << 8 | tried, scratch)
                    groups, gain = _best_groups(rows, row, other, most, heaviest, gap, scratch)
                    if gain > most_gain:
                        chosen, moved, most_gain = tried, groups, gain
        if chosen >= 0:
            other = partners[turn, chosen]
            _form_groups(items, rows, row, other, turn << 8 | chosen, scratch)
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
                if moved >> scratch.group_of[item] & 1:
                    taker = row + other - giver
                for column in range(2):
                    rooms[giver, column] += items[item, column]
                    rooms[taker, column] -= items[item, column]
                excess[giver // micro_batch_size] -= items[item, COST]
                excess[taker // micro_batch_size] += items[item, COST]
                counts[giver] -= 1
                counts[taker] += 1
                of_item[item], following[item], heads[taker] = taker, heads[taker], item
        spare -= min(max(rooms[row, SIZE], 0), spare)


@kernel
def _form_groups(items: np.ndarray, rows: _Rows, row: int, other: int, seed: int, scratch: _Scratch) -> None:
    """Fill `group_of`, and fill `moves` with the size, weight and cost that each group moves from `row` to `other`.

    The longest items stay alone. The rest form groups of very different sizes, whose subsets have the most distinct
    sums.
    """
    group_of, moves, state = scratch.group_of, scratch.moves, seed * 2654435761 & 0xFFFFFFFF
    groups, used = len(moves), 0
    for group in range(groups):
        moves[group, SIZE] = moves[group, WEIGHT] = moves[group, COST] = 0
    for side in range(2):
        giver = other if side else row
        own = min(rows.counts[giver], groups - (used if side else min(rows.counts[other], groups // 2)))
        item = rows.heads[giver]
        for place in range(rows.counts[giver]):
            group = place
            if place >= own:
                state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
                group, dice = own - 1, state >> 12
                while dice & 1 and group > own // 3:
                    group, dice = group - 1, dice >> 1
            group_of[item] = used + group
            for column in range(3):
                moves[used + group, column] += (1 - 2 * side) * items[item, column]
            item = rows.following[item]
        used += own


@kernel
def _best_groups(
    rows: _Rows, row: int, other: int, most: int, heaviest: int, gap: int, scratch: _Scratch
) -> tuple[int, int]:
    """Return the groups to move, as a bit mask, and half the resulting drop in the sum of squared excesses.

    `row` must end within its limits, and may give away at most `most` in size and `heaviest` in weight. The search
    meets in the middle: each subset of one half of the groups looks up a match from the other half, in a table that
    keeps one subset for each range of sizes.
    """
    moves, sums, table = scratch.moves, scratch.sums, scratch.table
    used = min(rows.counts[row] + rows.counts[other], len(moves))
    half, least, lightest = used // 2, -rows.rooms[row, SIZE], -rows.rooms[row, WEIGHT]
    for group in range(used):
        side, bit = (0, 1 << group) if group < half else (1, 1 << group - half)
        for column in range(3):
            move = moves[group, column]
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
            # The entry may be an earlier swap's, so its size is checked.
            first = table[np.uint64(slot & _SLOTS - 1)] & (1 << half) - 1
            if np.uint64(sums[0, SIZE, first] + size - least) <= np.uint64(most - least):
                cost = sums[0, COST, first] + sums[1, COST, second]
                weight = sums[0, WEIGHT, first] + sums[1, WEIGHT, second]
                if cost * (gap - cost) > most_gain and lightest <= weight <= heaviest:
                    best, most_gain = second << half | first, cost * (gap - cost)
    return best, most_gain
