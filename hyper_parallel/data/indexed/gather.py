"""Kernels over mapped pairs. `memory` holds the files, and a `LAYOUT` record for each pair says where."""

import numpy as np

from hyper_parallel.data.indexed.formats.mask import NO_MASK
from hyper_parallel.data.kernel import kernel

ABSENT = -1
# A name that ends in _at is a byte of `memory`, or ABSENT. `shift` is log2 of a token's bytes.
LAYOUT = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("lengths_at", "pointers_at", "documents_at", "bin_at", "bits_at", "counts_at"),
            *("sequences", "documents", "bin_size", "shift"),
        )
    ]
)


@kernel
def _int32(memory: np.ndarray, at: int) -> np.int32:
    # The arrays of an .idx are unaligned. With unsigned indices these bytes compile to one load.
    value = np.uint64(0)
    for byte in range(4):
        value |= np.uint64(memory[np.uint64(at) + np.uint64(byte)]) << np.uint64(8 * byte)
    return np.int32(value)


@kernel
def _int64(memory: np.ndarray, at: int) -> np.int64:
    value = np.uint64(0)
    for byte in range(8):
        value |= np.uint64(memory[np.uint64(at) + np.uint64(byte)]) << np.uint64(8 * byte)
    return np.int64(value)


@kernel
def find_files(firsts: np.ndarray, items: np.ndarray, files: np.ndarray) -> None:
    """Fill in each item's file, and number the item within it. `firsts` holds each file's first item."""
    for i in range(len(items)):
        file, count = 0, len(firsts)
        while count > 1:
            half = count >> 1
            file += half * (firsts[np.uint64(file + half)] <= items[i])
            count -= half
        files[i] = file
        items[i] -= firsts[file]


@kernel
def find_sequences(
    memory: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    documents: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> int:
    """Fill in each document's range of sequences. Returns the first that is out of order with its neighbours, or -1."""
    for i in range(len(files)):
        pair, document = layout[np.uint64(files[i])], documents[i]
        at = pair.documents_at
        low, high = _int64(memory, at + 8 * document), _int64(memory, at + 8 * document + 8)
        before = _int64(memory, at + 8 * max(document - 1, 0))
        after = _int64(memory, at + 8 * min(document + 2, pair.documents))
        if not 0 <= before <= low <= high <= after <= pair.sequences:
            return i
        if low in (high, before):
            # A zeroed stretch looks like empty documents and then a long one, so look further back.
            step = 2
            while step <= document:
                if _int64(memory, at + 8 * (document - step)) > low:
                    return i
                step *= 2
        lows[i], highs[i] = low, high
    return -1


@kernel
def find_tokens(
    memory: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    positions: np.ndarray,
    lengths: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Fill in each range of sequences' first token in its .bin, its length, and its stored target count.

    Returns the first range whose sequences do not lie end to end inside the .bin, or -1.
    """
    for i in range(len(files)):
        pair, low, high = layout[np.uint64(files[i])], lows[i], highs[i]
        start = end = _int64(memory, pair.pointers_at + 8 * low) if low < high else np.int64(0)
        if not 0 <= start <= pair.bin_size or start & ((1 << pair.shift) - 1):
            return i
        for sequence in range(low, high):
            length = _int32(memory, pair.lengths_at + 4 * sequence)
            end += np.int64(length) << pair.shift
            last = sequence + 1 == pair.sequences
            following = pair.bin_size if last else _int64(memory, pair.pointers_at + 8 * sequence + 8)
            if length < 0 or end != following or end > pair.bin_size:
                return i
        positions[i], lengths[i], targets[i] = start >> pair.shift, (end - start) >> pair.shift, NO_MASK
        if pair.counts_at != ABSENT and high == low + 1:
            targets[i] = _int32(memory, pair.counts_at + 4 * low)
            if not NO_MASK <= targets[i] < max(lengths[i], 1):
                return i
    return -1


@kernel
def copy_spans(source: np.ndarray, firsts: np.ndarray, counts: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """`out[place:place + count] = source[first:first + count]` for each span."""
    for i in range(len(firsts)):
        span, target = source[firsts[i] :], out[places[i] : places[i] + counts[i]]
        for step in range(len(target)):
            target[step] = span[step]


@kernel
def copy_bits(memory: np.ndarray, firsts: np.ndarray, counts: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """As `copy_spans`, from the bits of `memory`."""
    for i in range(len(firsts)):
        first, place = np.uint64(firsts[i]), np.uint64(places[i])
        for step in range(np.uint64(counts[i])):
            bit = first + step
            out[place + step] = (memory[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & np.uint64(1)


@kernel
def count_bits(memory: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many bits are set in each span of the bits of `memory`."""
    totals = np.zeros(len(firsts), np.int64)
    for i in range(len(firsts)):
        for bit in range(firsts[i], firsts[i] + counts[i]):
            totals[i] += (memory[bit >> 3] >> (bit & 7)) & 1
    return totals
