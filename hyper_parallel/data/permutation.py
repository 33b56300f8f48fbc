"""A keyed shuffle in constant memory. Stored states depend on its every value."""

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.kernel import kernel

INDEX_BITS = 40
MAX_SAMPLES = 1 << INDEX_BITS


@kernel
def _feistel(positions: np.ndarray, size: int, low_bits: int, high_bits: int, keys: np.ndarray) -> np.ndarray:
    low_shift, high_shift = np.uint64(64 - low_bits), np.uint64(64 - high_bits)
    out = positions.copy()
    # A value that lands past `size` goes round again, which keeps the map one-to-one. Sweeping over all such values,
    # and not looping on each, lets the processor overlap their multiplications.
    pending = np.arange(len(out))
    count = len(out)
    while count:
        left = 0
        for entry in range(count):
            value = out[pending[entry]]
            low, high = np.uint64(value & ((1 << low_bits) - 1)), np.uint64(value >> low_bits)
            for turn in range(0, len(keys), 2):
                mixed = (low ^ keys[turn]) * np.uint64(0xBF58476D1CE4E5B9)
                high ^= ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)) >> high_shift
                mixed = (high ^ keys[turn + 1]) * np.uint64(0xBF58476D1CE4E5B9)
                low ^= ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)) >> low_shift
            value = (np.int64(high) << low_bits) | np.int64(low)
            out[pending[entry]] = value
            pending[left] = pending[entry]
            left += int(value >= size)
        count = left
    return out


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where the shuffle `key` of `range(size)` sends each position."""
    if size > MAX_SAMPLES:
        raise DataError(f"A dataset of {size:,} samples is over the limit of 2^{INDEX_BITS}.")
    positions = np.ascontiguousarray(positions, np.int64)
    if len(positions) and not 0 <= positions.min() <= positions.max() < size:
        raise IndexError(f"a position is outside range({size})")
    # Narrow halves mix poorly, so a small shuffle gets a wider network and more rounds.
    bits = max((size - 1).bit_length(), 6)
    keys = hash_integers(np.arange(1, 7 if bits >= 16 else 13), key)
    return _feistel(positions, size, bits // 2, bits - bits // 2, keys)
