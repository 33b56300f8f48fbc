"""Packing under two caps: tokens, and a weight such as image patches.

Samples are sorted into classes of weight, and rows are filled one at a time. Each class offers its longest sample that
fits, and the row takes the one that leaves the least room under both caps, with a bias toward the scarcer.
"""

import numpy as np

from hyper_parallel.data.kernel import kernel

_CLASSES = 32
_BIASES = (4, 16, 1)


def pack_capped(
    descending: np.ndarray, seq_len: int, weights: np.ndarray, max_weight: int, *, thorough: bool
) -> np.ndarray:
    """The row of each of the sorted lengths. Some weight must be above zero. `thorough` tries every bias."""
    ascending = np.sort(weights[weights > 0])
    quantiles = ascending[np.arange(_CLASSES) * len(ascending) // _CLASSES]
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
