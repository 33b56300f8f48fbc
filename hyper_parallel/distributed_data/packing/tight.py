"""Packs into fewer rows than best-fit by filling each row exactly. It works on the histogram of lengths.

1. Stop if best-fit is close to a lower bound: the token count, then Martello and Toth's L2.
2. Open a row with the longest sample, and close it exactly with one sample or the most plentiful pair. If neither
   exists, add a sample of the most plentiful length and try again. Repeat that row while its lengths stay plentiful.
3. Pack again with the short samples apart from the long ones, which suits narrow ranges of length, and from version 2
   on by the linear program. Keep the best.
4. Undo the loose rows and a random few of the full ones, and pack those anew by other rules, while that gains.

Rounding to the grid keeps the cost independent of the row's length, and wastes about 0.012% of a row a sample.
"""

from typing import NamedTuple

import numpy as np

from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.packing.linear_program import linear_program_rows

_GRID = 4096  # longer rows are measured in coarser units, with lengths rounded up
_CLOSE_ENOUGH = 8192  # one spare row in this many is not worth more work
# From version 2 on, the linear program is tried on this many samples, if a row in this many may be spare.
_PROGRAM_SAMPLES, _PROGRAM_GAP = 2048, 1000
_MOST_ROUNDS = 32
_PATIENCE = 7  # rounds in a row that may save nothing
_EFFORT = 2048  # histogram cells visited for each sample...
_MOST_EFFORT = 2**27  # ...and in all, after which no round starts
_DILUTIONS = (1, 2, 1, 4, 2)  # full rows undone for each loose one, round by round
_LONGEST, _PLENTIFUL, _SHORTEST = range(3)


class _Heuristic(NamedTuple):
    """Which length opens a row, which is added to a row that cannot be closed yet, and `_short_samples`' share."""

    opener: int = _LONGEST
    filler: int = _PLENTIFUL
    apart: int = 0


# No heuristic suits every distribution of lengths, so the rounds cycle through these.
_HEURISTICS = (
    _Heuristic(),
    _Heuristic(apart=32),
    _Heuristic(opener=_PLENTIFUL),
    _Heuristic(filler=_LONGEST),
    _Heuristic(opener=_SHORTEST),
    _Heuristic(filler=_LONGEST, apart=30),
    _Heuristic(opener=_PLENTIFUL),
    _Heuristic(apart=26),
)


class _Patterns(NamedTuple):
    """Row patterns. Pattern k holds the next `sizes[k]` lengths of `members`, and is used `repeats[k]` times."""

    members: np.ndarray
    sizes: np.ndarray
    repeats: np.ndarray

    @property
    def rows(self) -> int:
        return int(self.repeats.sum())

    def plus(self, other: "_Patterns") -> "_Patterns":
        return _Patterns(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))

    def repeated(self, repeats: np.ndarray) -> "_Patterns":
        kept = repeats > 0
        return _Patterns(self.members[np.repeat(kept, self.sizes)], self.sizes[kept], repeats[kept])

    def histogram(self, capacity: int) -> np.ndarray:
        counts = np.zeros(capacity + 1, np.int64)
        np.add.at(counts, self.members, np.repeat(self.repeats, self.sizes))
        return counts


def tighten(descending: np.ndarray, seq_len: int, rows_to_beat: int, version: int = 1) -> np.ndarray | None:
    """The row of each of the sorted lengths, or None if we find no packing with fewer rows than `rows_to_beat`."""
    if _near(rows_to_beat, -(-int(descending.sum()) // seq_len)):
        return None
    unit = -(-seq_len // _GRID)
    capacity = seq_len // unit
    # A length that rounds up past the capacity takes a whole row, which it fits.
    counts = np.bincount(
        descending if unit == 1 else np.minimum(-(-descending // unit), capacity), minlength=capacity + 1
    )
    bound = _fewest_rows(counts)
    if _near(rows_to_beat, bound):
        return None
    best = _search(counts, bound, len(descending))
    spare = min(best.rows, rows_to_beat) - bound
    if version > 1 and len(descending) >= _PROGRAM_SAMPLES and spare > bound // _PROGRAM_GAP + 2:
        best = min(best, _pack_by_linear_program(counts), key=lambda each: each.rows)
    if best.rows >= rows_to_beat:
        return None
    slots = np.empty(len(descending), np.int32)
    _lay_out(*best, len(descending) - np.cumsum(counts), slots)
    return slots


def _near(rows: int, bound: int) -> bool:
    return rows <= bound + bound // _CLOSE_ENOUGH


def _fewest_rows(counts: np.ndarray) -> int:
    """Martello and Toth's lower bound: for any k, leave out lengths under k, and fill rows that have less room."""
    capacity = len(counts) - 1
    samples, tokens = np.cumsum(counts), np.cumsum(counts * np.arange(capacity + 1))
    k = np.arange(1, (capacity + 1) // 2 + 1)
    bounds = samples[-1] - samples[capacity - k] - (tokens[k - 1] - tokens[capacity - k]) // capacity
    return int(max(bounds.max(), samples[-1] - samples[capacity // 2]))


def _search(counts: np.ndarray, bound: int, samples: int) -> _Patterns:
    """Pack everything once; then undo rows and pack them anew: all of them in round 1, and the loose ones after."""
    capacity = len(counts) - 1
    best, spent = _pack(counts, _HEURISTICS[0])
    effort_limit = min(_EFFORT * samples, _MOST_EFFORT)
    heuristic, last_gain = 1, 0
    for attempt in range(1, min(_MOST_ROUNDS, samples // 32) + 1):
        if _near(best.rows, bound) or attempt > last_gain + _PATIENCE or spent > effort_limit:
            break
        undone = best.repeats if attempt == 1 else _rows_to_undo(best, capacity, attempt)
        redone, effort = _pack(best.repeated(undone).histogram(capacity), _HEURISTICS[heuristic])
        spent += effort
        gain = int(undone.sum()) - redone.rows
        # A heuristic is used again as long as it closes a fair part of the gap to the bound.
        if attempt == 1 or 24 * gain < best.rows - bound:
            heuristic = (heuristic + 1) % len(_HEURISTICS)
        if gain > 0:
            last_gain = attempt
        if gain >= 0:
            best = best.repeated(best.repeats - undone).plus(redone)
    return best


def _pack_by_linear_program(counts: np.ndarray) -> _Patterns:
    """Take the linear program's rows, and pack the few samples that they leave with `_search`."""
    most = _Patterns(*linear_program_rows(counts))
    rest = counts - most.histogram(len(counts) - 1)
    return most.plus(_search(rest, _fewest_rows(rest), int(rest.sum()))) if rest.any() else most


def _rows_to_undo(patterns: _Patterns, capacity: int, attempt: int) -> np.ndarray:
    """How many rows of each pattern to unpack: all with more than the mean free room, and a random few others."""
    rooms = capacity - np.add.reduceat(patterns.members, np.cumsum(patterns.sizes) - patterns.sizes)
    loose = rooms > (rooms * patterns.repeats).sum() // patterns.rows
    wanted = (int(patterns.repeats[loose].sum()) + 8) * _DILUTIONS[attempt % len(_DILUTIONS)]
    share = min(1024 * wanted // patterns.rows + 1, 1024)
    draws = (hash_integers(np.arange(len(rooms)), attempt) >> np.uint64(54)).astype(np.int64)
    return np.where(loose, patterns.repeats, (patterns.repeats * share + draws) // 1024)


def _pack(counts: np.ndarray, heuristic: _Heuristic) -> tuple[_Patterns, int]:
    """Return a packing of the histogram, and the number of histogram cells that were visited."""
    if not heuristic.apart:
        return _pack_together(counts, heuristic)
    short = _short_samples(counts, heuristic.apart)
    first, first_effort = _pack_together(short, heuristic)
    second, second_effort = _pack_together(counts - short, heuristic)
    return first.plus(second), first_effort + second_effort


def _pack_together(counts: np.ndarray, heuristic: _Heuristic) -> tuple[_Patterns, int]:
    samples = int(counts.sum())
    members, sizes, repeats = np.empty((3, samples + 2), np.int64)
    uses = np.zeros_like(counts)
    kinds, effort = _close_rows(
        counts.copy(), samples, heuristic.opener, heuristic.filler, uses, members, sizes, repeats
    )
    return _Patterns(members[: sizes[:kinds].sum()], sizes[:kinds], repeats[:kinds]), effort


def _short_samples(counts: np.ndarray, share: int) -> np.ndarray:
    """The histogram of `share` 32nds of the most samples that can go k + 1 to a row, where the mean allows k.

    When lengths are much alike, rows that close exactly use up the short ones and strand the rest. It is better to
    keep the short ones together, and to let the longest go k to a row.
    """
    capacity = len(counts) - 1
    lengths = np.arange(capacity + 1)
    per_row = capacity * int(counts.sum()) // int((counts * lengths).sum()) + 1
    excess = lengths * per_row - capacity
    totals = np.cumsum(counts * excess)
    edge = int(np.argmax(totals > 0))
    most = counts[:edge].sum() - totals[edge - 1] // excess[edge]
    return np.clip(most * share // 32 - (np.cumsum(counts) - counts), 0, counts)


@kernel
def _close_rows(
    counts: np.ndarray,
    samples: int,
    opener: int,
    filler: int,
    uses: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    repeats: np.ndarray,
) -> tuple[int, int]:
    """Open each row with one sample, and add to it until one sample or a pair closes it exactly.

    Empties `counts` into the fields of `_Patterns`, and returns the number of kinds and of cells visited. `uses` is
    zeroed scratch space. Taking plentiful lengths keeps the histogram broad, so that later rows can be closed too.
    """
    capacity = longest = len(counts) - 1
    shortest = counts[0]  # zero; a literal would have numba compile `_closing_pair` twice
    start = kinds = effort = 0
    while samples:
        while counts[shortest] == 0:
            shortest += 1
        while counts[longest] == 0:
            longest -= 1
        stop, room, added = start, capacity, shortest if opener == _SHORTEST else longest
        if opener == _PLENTIFUL:
            for length in range(longest, shortest - 1, -1):
                if counts[length] > counts[added]:
                    added = length
        best_room, best_stop, best_long, best_short = capacity, start, 0, 0
        while added:
            members[stop] = added
            stop += 1
            counts[added] -= 1
            room -= added
            long, short = _closing_pair(counts, shortest, longest, room)
            effort += max(min(room, longest) - shortest, 0) + 16
            if room - long - short < best_room:
                best_room, best_stop, best_long, best_short = room - long - short, stop, long, short
            added = score = 0
            if best_room:
                for length in range(min(longest, room - 2 * shortest), shortest - 1, -1):
                    if counts[length] > score:
                        added, score = length, counts[length]
                        if filler == _LONGEST:
                            break
        for member in range(start, stop):
            counts[members[member]] += 1
        members[best_stop], members[best_stop + 1] = best_long, best_short
        stop = best_stop + (best_long > 0) + (best_short > 0)

        # Repeating a row up to a quarter of its scarcest length makes the effort grow with the logarithm of the counts.
        for member in range(start, stop):
            uses[members[member]] += 1
        times = counts[members[start]] // uses[members[start]]
        for member in range(start + (members[start] == longest), stop):
            times = min(times, 1 + (counts[members[member]] // uses[members[member]] - 1) // 4)
        for member in range(start, stop):
            counts[members[member]] -= times
            uses[members[member]] = 0
        sizes[kinds], repeats[kinds] = stop - start, times
        samples -= (stop - start) * times
        kinds += 1
        start = stop
    return kinds, effort


@kernel
def _closing_pair(counts: np.ndarray, shortest: int, longest: int, room: int) -> tuple[int, int]:
    """Up to two lengths (0 for none) that fill most of `room`: one exact length, else the most plentiful exact pair."""
    long = min(room, longest)
    while long >= shortest and counts[long] == 0:
        long -= 1
    if long < shortest:
        return 0, 0
    if long == room:
        return long, 0

    # Unsigned indices and no branches, so that this loop is vectorised. The length rides in the score's low bits.
    first, best = max(shortest, room - long), 0
    for short in range(first, (room + 1) // 2):
        one, other = counts[np.uint64(short)], counts[np.uint64(room - short)]
        best = max(best, ((one + other) << 16 | short) * ((one > 0) & (other > 0)))
    if room % 2 == 0 and counts[room // 2] > 1:
        best = max(best, counts[room // 2] << 16 | room // 2)
    if best:
        return room - (best & 0xFFFF), best & 0xFFFF

    best_long, best_short = long, 0
    first = max(min(first, long - 1), shortest)
    while first > shortest and counts[first] == 0:
        first -= 1
    if first + long > room:
        first = shortest
    for short in range(first, min(long, room // 2) + 1):
        if counts[short]:
            long = min(long, room - short)
            while counts[long] == 0:
                long -= 1
            if long == short and counts[short] == 1:
                break
            if long + short > best_long + best_short:
                best_long, best_short = long, short
    return best_long, best_short


@kernel
def _lay_out(
    members: np.ndarray, sizes: np.ndarray, repeats: np.ndarray, following: np.ndarray, slots: np.ndarray
) -> None:
    """Write the row of each sorted sample to `slots`. The next one of length n is at `following[n]`."""
    row = start = 0
    for kind in range(len(sizes)):
        for _ in range(repeats[kind]):
            for member in range(start, start + sizes[kind]):
                slots[following[members[member]]] = row
                following[members[member]] += 1
            row += 1
        start += sizes[kind]
