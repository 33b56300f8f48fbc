"""Which row each sample goes to. Effort is counted, never timed, so that every rank finds the same answer."""

from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from hyper_parallel.data.errors import ConfigError, DataError, check_choice, check_integer
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.packing.capped import pack_capped
from hyper_parallel.distributed_data.packing.tight import tighten

STRATEGIES = ("tight", "best_fit", "greedy", "none")
# Saved states depend on every row chosen here and in the modules below: a change to any is a new version. Each version
# of the order has its own, and a caller that names none gets the first, whose rows its own states may depend on.
PACKING_VERSION, LATEST_PACKING_VERSION = 1, 2
MAX_SEQ_LEN = 2**24
MAX_SAMPLES = 2**31 - 1
MAX_WEIGHT = 2**31 - 1


def pack_lengths(
    lengths: ArrayLike,
    seq_len: int,
    strategy: str = "tight",
    *,
    weights: ArrayLike | None = None,
    max_weight: int | None = None,
    version: int = PACKING_VERSION,
) -> np.ndarray:
    """The row of each sample, as int64, such that no row holds more than `seq_len` tokens.

    Lengths are integers from 1 to `seq_len`. With `weights` and `max_weight`, no row weighs more than that either.
    Rows are numbered from 0 with no gaps, by the position of their longest sample (the first, among equals).
    A `version` always gives the same rows. In 2, `tight` takes fewer where the lengths form narrow peaks.
    """
    if strategy == "concat":
        raise ConfigError(
            "concat cuts samples at row ends, so a sample has no single row and pack_lengths cannot give one. "
            f"Set packing=concat on a loader, or choose one of {', '.join(STRATEGIES)}."
        )
    check_choice("strategy", strategy, STRATEGIES)
    check_integer("seq_len", seq_len, most=MAX_SEQ_LEN)
    check_integer("version", version, most=LATEST_PACKING_VERSION)
    seq_len = int(seq_len)
    lengths = _integers("lengths", lengths, 1, "seq_len", seq_len)
    if (weights is None) != (max_weight is None):
        raise ConfigError("weights and max_weight go together: give both or neither.")
    if weights is not None and max_weight is not None:
        check_integer("max_weight", max_weight, most=MAX_WEIGHT)
        cap = int(max_weight)
        weights = _integers("weights", weights, 0, "max_weight", cap)
        if len(weights) != len(lengths):
            raise DataError(f"There are {len(weights)} weights for {len(lengths)} lengths. Give one for each sample.")
    else:
        weights, cap = lengths, seq_len

    if strategy == "none" or len(lengths) == 0:
        return np.arange(len(lengths), dtype=np.int64)
    if strategy == "greedy":
        rows = np.empty_like(lengths)
        _greedy(lengths, seq_len, weights, cap, rows)
        return rows

    descending, order = _sort_longest_first(lengths, seq_len)
    packings = [_best_fit(descending, seq_len)]
    tighter = tighten(descending, seq_len, int(packings[0].max()) + 1, version) if strategy == "tight" else None
    if tighter is not None:
        packings.append(tighter)
    if max_weight is None or not weights.any():
        return _seat(descending, order, packings[-1])

    # A packing that ignores the cap may obey it all the same. Tight tries all that best_fit does, so it never loses.
    answers = [_seat(descending, order, slots) for slots in packings]
    obeys = [_heaviest_row(rows, weights) <= cap for rows in answers]
    allowed = list(compress(answers, obeys))
    if not obeys[0]:
        allowed.append(_pack_under_both_caps(lengths, seq_len, weights, cap, thorough=strategy == "tight"))
    return min(allowed, key=np.max)


def _heaviest_row(rows: np.ndarray, weights: np.ndarray) -> int:
    totals = np.zeros_like(weights)
    np.add.at(totals, rows, weights)
    return int(totals.max())


def _pack_under_both_caps(
    lengths: np.ndarray, seq_len: int, weights: np.ndarray, max_weight: int, *, thorough: bool
) -> np.ndarray:
    sizes = lengths << 32 | weights
    order = np.argsort(-sizes, kind="stable")
    slots = pack_capped(lengths[order], seq_len, weights[order], max_weight, thorough=thorough)
    # Samples may trade places only where their weights are equal too, but a row's number goes by length alone.
    rows = _seat(sizes[order], order, slots)
    by_length = _sort_longest_first(lengths, seq_len)[1]
    leaders = by_length[np.unique(rows[by_length], return_index=True)[1]]
    return np.argsort(np.argsort(leaders))[rows]


def _integers(name: str, values: ArrayLike, least: int, limit_name: str, limit: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1:
        raise DataError(f"{name} must be a flat sequence of integers, not one of shape {array.shape}.")
    if len(array) > MAX_SAMPLES:
        raise DataError(f"{len(array):,} {name} are over the limit of {MAX_SAMPLES:,}. Pack them in windows.")
    if len(array):
        if array.dtype.kind not in "iu":
            raise DataError(f"{name} must be integers, not {array.dtype}.")
        if int(array.min()) < least:
            at = array.argmin()
            raise DataError(f"{name}[{at}] is {array[at]}, and must be at least {least}. Mend or drop that sample.")
        if int(array.max()) > limit:
            at = array.argmax()
            raise DataError(
                f"{name}[{at}] is {array[at]}, over {limit_name}={limit}. Raise that, or cut or drop the sample."
            )
    # One layout, so that each kernel is compiled once.
    return np.require(array, np.int64, ["C", "A", "W", "E"])


def _sort_longest_first(lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted lengths and their positions. Sorting both as one integer is stable, and far faster than argsort."""
    keys = seq_len - lengths
    keys <<= 32
    order = np.arange(len(lengths))
    keys |= order
    keys.sort()
    np.bitwise_and(keys, 0xFFFFFFFF, out=order)
    keys >>= 32
    return np.subtract(seq_len, keys, out=keys), order


# The kernels get their arrays from NumPy: allocating inside one would double the time to compile it.
@kernel
def _greedy(lengths: np.ndarray, seq_len: int, weights: np.ndarray, max_weight: int, rows: np.ndarray) -> None:
    row = tokens = weight = 0
    for sample in range(len(lengths)):
        tokens += lengths[sample]
        weight += weights[sample]
        if tokens > seq_len or weight > max_weight:
            row += 1
            tokens, weight = lengths[sample], weights[sample]
        rows[sample] = row


def _best_fit(descending: np.ndarray, seq_len: int) -> np.ndarray:
    """Best-fit-decreasing: the row of each of the sorted lengths."""
    slots, rooms, below = np.empty((3, len(descending)), np.int32)
    _place(descending, seq_len, slots, rooms, below, np.full(descending[0], -1, np.int32))
    return slots


@kernel
def _place(
    descending: np.ndarray, seq_len: int, slots: np.ndarray, rooms: np.ndarray, below: np.ndarray, waiting: np.ndarray
) -> None:
    """Fill `slots`, with no search for the best row.

    Rows with room for the current length form a stack with the fullest on top. The others wait in one list for each
    amount of room until the lengths have come down to it, and are then fuller than all on the stack.
    """
    top, opened, reached = -1, 0, descending[0]
    for slot in range(len(slots)):
        length = descending[slot]
        while reached > length:
            reached -= 1
            row = waiting[reached]
            while row >= 0:
                following = below[row]
                below[row] = top
                top, row = row, following
        if top < 0:
            top = opened
            opened += 1
            rooms[top], below[top] = seq_len, -1
        slots[slot] = top
        rooms[top] -= length
        if rooms[top] < length:
            row, top = top, below[top]
            below[row] = waiting[rooms[row]]
            waiting[rooms[row]] = row


def _seat(descending: np.ndarray, order: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Give each sample a slot of its length, and number the rows by the position of their longest sample.

    A packer first uses a length to top up other rows, and only then to open new ones. Were equal samples seated in
    that order, the rows that they lead would all come late. So the runs of one length in one row are shuffled, but
    for the last, which may be the odd one. A run takes neighbouring samples, since the first of several scattered
    ones would bring its row too early.
    """
    rows = np.empty(len(slots), np.int64)
    _shuffle_into_rows(descending, order, slots, rows, np.empty_like(slots), np.full(slots.max() + 1, -1, np.int32))
    return rows


@kernel
def _shuffle_into_rows(
    descending: np.ndarray,
    order: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    runs: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """Fill `rows`. `numbers` starts as -1, so the first sample to reach a row is marked by the row's complement."""
    count = len(order)
    start = state = 0
    while start < count:
        stop, found = start, 0
        while stop < count and descending[stop] == descending[start]:
            runs[found] = stop
            found += stop == start or slots[stop] != slots[stop - 1]
            stop += 1
        seat = start
        for run in range(found):
            state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
            drawn = run + (state * (found - 1 - run) >> 32)
            slot = runs[drawn]
            runs[drawn] = runs[run]
            row = slots[slot]
            while slot < stop and slots[slot] == row:
                rows[order[seat]] = row ^ numbers[row]
                numbers[row] = 0
                seat += 1
                slot += 1
        start = stop
    number = 0
    for sample in range(count):
        if rows[sample] < 0:
            rows[sample] = ~rows[sample]
            numbers[rows[sample]] = number
            number += 1
    for sample in range(count):
        rows[sample] = numbers[rows[sample]]
