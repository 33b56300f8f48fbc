"""Keyed shuffles in constant memory. Stored states depend on their every value.

`permute` is a Feistel network. `stratified` is for a source whose index is too large to be looked up at random. It cuts
the source into strata of consecutive records, and each round takes one record from every stratum, in an order of its
own. A stratum gives its records a block at a time: the blocks are shuffled, and so is each block. So only one block of
each stratum is in use at any moment, and every round is an even sample of the whole source.
"""

from functools import lru_cache

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import derive_seed, hash_integers, shuffled_order
from hyper_parallel.data.kernel import kernel

INDEX_BITS = 40
MAX_SAMPLES = 1 << INDEX_BITS
# A block of a stratum has as many records as fill one page of an index.
BLOCK = 512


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


@kernel
def _feistel_back(values: np.ndarray, size: int, low_bits: int, high_bits: int, keys: np.ndarray) -> np.ndarray:
    low_shift, high_shift = np.uint64(64 - low_bits), np.uint64(64 - high_bits)
    out = values.copy()
    for entry in range(len(out)):
        low, high = np.uint64(out[entry] & ((1 << low_bits) - 1)), np.uint64(out[entry] >> low_bits)
        out[entry] = size
        while out[entry] >= size:
            for turn in range(len(keys) - 2, -1, -2):
                mixed = (high ^ keys[turn + 1]) * np.uint64(0xBF58476D1CE4E5B9)
                low ^= ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)) >> low_shift
                mixed = (low ^ keys[turn]) * np.uint64(0xBF58476D1CE4E5B9)
                high ^= ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)) >> high_shift
            out[entry] = (np.int64(high) << low_bits) | np.int64(low)
    return out


def permute(positions: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """Where the shuffle `key` of `range(size)` sends each position, or with `inverse`, where each came from."""
    if size > MAX_SAMPLES:
        raise DataError(f"A dataset of {size:,} samples is over the limit of 2^{INDEX_BITS}.")
    positions = np.ascontiguousarray(positions, np.int64)
    if len(positions) and not 0 <= positions.min() <= positions.max() < size:
        raise IndexError(f"a position is outside range({size})")
    # Narrow halves mix poorly, so a small shuffle gets a wider network and more rounds.
    bits = max((size - 1).bit_length(), 6)
    keys = hash_integers(np.arange(1, 7 if bits >= 16 else 13), key)
    return (_feistel_back if inverse else _feistel)(positions, size, bits // 2, bits - bits // 2, keys)


def is_stratified(size: int, strata: int) -> bool:
    """Whether strata help. A smaller source's whole index is no larger than the pages of the open blocks."""
    return size > 2 * BLOCK * strata


@kernel
def _turns(
    positions: np.ndarray, depth: int, orders: np.ndarray, keys: np.ndarray, strata: np.ndarray, turns: np.ndarray
) -> None:
    """Fill in each position's stratum, and how far round its `depth` records that one has come."""
    count, number, shift, second_shift = orders.shape[1], -1, 0, 0
    for i in range(len(positions)):
        slot = positions[i] - number * count
        if number < 0 or not 0 <= slot < count:
            number, slot = divmod(positions[i], count)
            shift, second_shift = keys[number % count, 2] % count, (keys[number % count, 3] + number // count) % count
        place = orders[0, slot] + shift
        place = orders[1, place - count * (place >= count)] + second_shift
        strata[i] = orders[2, place - count * (place >= count)]
        # Strata begin at different turns, so they open their blocks at different times.
        turn = number + keys[strata[i], 0]
        turns[i] = turn - depth * (turn >= depth)


@lru_cache(maxsize=128)
def _tables(size: int, count: int, key: int) -> tuple[np.ndarray, ...]:
    depth = size // count
    blocks, tail = divmod(depth, BLOCK)
    orders = np.stack([shuffled_order(count, derive_seed(key, "strata", number)) for number in range(3)])
    # For each stratum: its first turn, where its blocks begin, a round's order, and its blocks' orders.
    keys = (hash_integers(np.arange(4 * count), key) >> np.uint64(32)).view(np.int64).reshape(count, 4)
    keys[:, :2] %= depth
    # The short block has no place among the others, but each stratum comes to it at another time.
    block_order = np.append(permute(np.arange(blocks), blocks, derive_seed(key, "blocks")), blocks)
    inner = np.concatenate([shuffled_order(length, derive_seed(key, "records")) for length in (BLOCK, tail)])
    return orders, keys, block_order, inner, np.arange(count) * size // count


def stratified(positions: np.ndarray, size: int, count: int, key: int) -> np.ndarray:
    """Where the shuffle `key` of `range(size)` in `count` strata sends each position."""
    depth, extra = divmod(size, count)
    orders, keys, block_order, inner, firsts = _tables(size, count, key)
    strata, turns = np.empty((2, len(positions)), np.int64)
    _turns(np.ascontiguousarray(positions, np.int64), depth, orders, keys, strata, turns)
    indices = _place(strata, turns, depth, block_order, inner, keys, firsts)
    if (is_last := positions >= depth * count).any():
        # The last round has only the strata that are a record longer.
        longer = -(-(permute(positions[is_last] - depth * count, extra, key) + 1) * count // extra)
        indices[is_last] = longer * size // count - 1
    return indices


def unstratified(indices: np.ndarray, size: int, count: int, key: int) -> np.ndarray:
    """The position that `stratified` sends to each index."""
    depth, extra = divmod(size, count)
    orders, keys, block_order, inner, firsts = _tables(size, count, key)
    strata = ((indices + 1) * count - 1) // size
    records = indices - firsts[strata]
    blocks, places = np.divmod((records - keys[strata, 1]) % depth, BLOCK)
    mixed = keys[strata, 3] * (2 * blocks + 1) >> 10
    is_short, unmixed = blocks == len(block_order) - 1, _invert(inner[:BLOCK])[places ^ (mixed // BLOCK % BLOCK)]
    places = np.where(is_short, places, (unmixed - mixed) % BLOCK)
    places[is_short] = _invert(inner[BLOCK:])[places[is_short]]
    rounds = (_invert(block_order)[blocks] * BLOCK + places - keys[strata, 0]) % depth
    slots = _invert(orders[2])[strata] - keys[rounds % count, 3] - rounds // count
    slots = _invert(orders[1])[slots % count] - keys[rounds % count, 2]
    positions = rounds * count + _invert(orders[0])[slots % count]
    if (is_last := records == depth).any():
        longer_before = firsts[strata[is_last]] - strata[is_last] * depth
        positions[is_last] = depth * count + permute(longer_before, extra, key, inverse=True)
    return positions


def _invert(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


@kernel
def _place(
    strata: np.ndarray,
    turns: np.ndarray,
    depth: int,
    block_order: np.ndarray,
    inner: np.ndarray,
    keys: np.ndarray,
    firsts: np.ndarray,
) -> np.ndarray:
    """The record at each turn. `inner` is a shuffle of a block, and then one of the short block."""
    indices = np.empty_like(turns)
    for i in range(len(turns)):
        stratum, block, place = strata[i], block_order[turns[i] // BLOCK], turns[i] % BLOCK
        if block == len(block_order) - 1:
            place = inner[BLOCK + place]
        else:
            mixed = keys[stratum, 3] * (2 * block + 1) >> 10
            place = inner[(place + mixed) % BLOCK] ^ (mixed // BLOCK % BLOCK)
        # Turning a stratum gives its blocks other bounds in each pass.
        record = block * BLOCK + place + keys[stratum, 1]
        indices[i] = firsts[stratum] + record - depth * (record >= depth)
    return indices
