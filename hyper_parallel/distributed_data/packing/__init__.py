"""Bin packing: assigns samples to rows. The work is bounded by counts, not time, so all ranks get the same rows."""

from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from hyper_parallel.data.errors import ConfigError, DataError, check_choice, check_integer
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.packing.tight import tighten

STRATEGIES = ("tight", "best_fit", "greedy", "none")
# Saved states depend on every row that is chosen here and in the modules below, so a change to any is a new version.
PACKING_VERSION = 2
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
    check_integer("version", version, most=PACKING_VERSION)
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
        return _assign_samples(descending, order, packings[-1])

    # A packing that ignores the cap may obey it all the same. Tight tries all that best_fit does, so it never loses.
    answers = [_assign_samples(descending, order, slots) for slots in packings]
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
    slots = _pack_capped(lengths[order], seq_len, weights[order], max_weight, thorough=thorough)
    # Samples may change places only where their weights are equal too, but a row's number goes by length alone.
    rows = _assign_samples(sizes[order], order, slots)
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
    """Return the sorted lengths and their original positions.

    Sorting length and position as one integer is stable, and much faster than argsort.
    """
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
    """Pack by best-fit-decreasing, and return the row of each of the sorted lengths."""
    slots, rooms, below = np.empty((3, len(descending)), np.int32)
    _place(descending, seq_len, slots, rooms, below, np.full(descending[0], -1, np.int32))
    return slots


@kernel
def _place(
    descending: np.ndarray, seq_len: int, slots: np.ndarray, rooms: np.ndarray, below: np.ndarray, waiting: np.ndarray
) -> None:
    """Fill `slots` with each sample's best-fitting row, in constant time per sample.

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


def _assign_samples(descending: np.ndarray, order: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Give each sample a slot of its length, and number the rows by the position of their longest sample.

    A packer first uses a length to top up other rows, and only then to open new ones. If samples of equal length took
    their slots in that order, the rows that they open would all come late. So the runs of one length within one row are
    shuffled, except the last, which may be incomplete. A run takes neighbouring samples, because the first of several
    scattered ones would make its row come too early.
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
        position = start
        for run in range(found):
            state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
            drawn = run + (state * (found - 1 - run) >> 32)
            slot = runs[drawn]
            runs[drawn] = runs[run]
            row = slots[slot]
            while slot < stop and slots[slot] == row:
                rows[order[position]] = row ^ numbers[row]
                numbers[row] = 0
                position += 1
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


_WEIGHT_CLASSES = 32
_BIASES = (4, 16, 1)


def _pack_capped(
    descending: np.ndarray, seq_len: int, weights: np.ndarray, max_weight: int, *, thorough: bool
) -> np.ndarray:
    """Pack under two caps, tokens and a weight such as image patches, and return the row of each sorted length.

    At least one weight must be above zero. `thorough` tries every bias of `_fill_rows` and keeps the best result.
    """
    ascending = np.sort(weights[weights > 0])
    quantiles = ascending[np.arange(_WEIGHT_CLASSES) * len(ascending) // _WEIGHT_CLASSES]
    lightest = np.unique(np.concatenate([[0], quantiles, ascending[-1] * np.arange(1, 9) // 8]))
    classes = (np.searchsorted(lightest, weights, side="right") - 1).astype(np.uint8)
    by_class = np.argsort(classes, kind="stable")
    starts = np.searchsorted(classes[by_class], np.arange(len(lightest) + 1))
    lengths, weights = descending[by_class], weights[by_class]
    tries = np.empty((len(_BIASES) if thorough else 1, len(lengths)), np.int32)
    for rows, bias in zip(tries, _BIASES, strict=False):
        _fill_rows(lengths, weights, starts, lightest, seq_len, max_weight, bias, np.arange(len(lengths) + 1), rows)
    slots = np.empty(len(lengths), np.int32)
    slots[by_class] = tries[tries.max(axis=1).argmin()]
    return slots


@kernel
def _fill_rows(
    lengths: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    lightest: np.ndarray,
    seq_len: int,
    max_weight: int,
    bias: int,
    unused: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fill one row at a time: each class of weight offers its longest sample that fits, and the row takes the best.

    The best leaves the least squared room under the two caps, each weighted by the rows that the remaining samples
    need for it, to the power `bias`. Class c is `starts[c]:starts[c + 1]`, longest first, and weighs `lightest[c]` or
    more. `unused` leads from each sample to the next that has no row yet.
    """
    row = tokens_left = weight_left = 0
    for sample in range(len(lengths)):
        tokens_left += lengths[sample]
        weight_left += weights[sample]
    while tokens_left:
        token_rows, weight_rows = tokens_left // seq_len + 1, weight_left // max_weight + 1
        token_stress = weight_stress = 1 << 16
        for _ in range(bias):
            token_stress = token_stress * token_rows // max(token_rows, weight_rows)
            weight_stress = weight_stress * weight_rows // max(token_rows, weight_rows)
        room, weight_room = seq_len, max_weight
        while True:
            best, least = -1, 1 << 62
            for kind in range(len(lightest)):
                if lightest[kind] > weight_room:
                    break
                sample, high, stop = starts[kind], starts[kind + 1], starts[kind + 1]
                while sample < high:
                    middle = (sample + high) >> 1
                    if lengths[middle] > room:
                        sample = middle + 1
                    else:
                        high = middle
                for _ in range(8):  # only in the last class can a sample be too heavy
                    while unused[sample] != sample:
                        unused[sample] = unused[unused[sample]]
                        sample = unused[sample]
                    if sample >= stop:
                        break
                    if weights[sample] <= weight_room:
                        spare = ((room - lengths[sample]) << 20) // seq_len
                        spare_weight = ((weight_room - weights[sample]) << 20) // max_weight
                        score = (token_stress + 1) * spare * spare + (weight_stress + 1) * spare_weight * spare_weight
                        if score < least:
                            best, least = sample, score
                        break
                    sample += 1
            if best < 0:
                break
            rows[best], unused[best] = row, best + 1
            room -= lengths[best]
            weight_room -= weights[best]
        tokens_left -= seq_len - room
        weight_left -= max_weight - weight_room
        row += 1
