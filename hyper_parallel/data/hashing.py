"""Hashes that are the same on every machine. Stored states depend on every value here."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def _digest(parts: tuple[Any, ...], size: int) -> bytes:
    hasher = hashlib.blake2b(digest_size=size)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        elif not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True, default=lambda value: value.tolist()).encode()
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()


def fingerprint(*parts: Any) -> str:
    """A short digest of bytes, arrays and JSON values."""
    return _digest(parts, 12).hex()


def stable_content(value: Any) -> Any:
    """Convert any value to JSON that is the same in every process, unlike the `repr` of an arbitrary object."""
    if isinstance(value, Mapping):
        return [[str(key), stable_content(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [stable_content(item) for item in value]
    if isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.dtype != object):
        return fingerprint(value)
    if hasattr(value, "tolist"):
        return stable_content(value.tolist())
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def derive_seed(*parts: Any) -> int:
    """A 63-bit key from JSON values, such as a seed, a source's name and an epoch."""
    return int.from_bytes(_digest(parts, 8), "little") >> 1


def derive_seeds(texts: Iterable[str]) -> np.ndarray:
    """`derive_seed` of each text, several times as fast."""
    parts = (json.encoder.encode_basestring_ascii(text).encode() for text in texts)
    digests = [hashlib.blake2b(len(part).to_bytes(8, "little") + part, digest_size=8).digest() for part in parts]
    return (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(1)).astype(np.int64)


def hash_integers(values: np.ndarray, key: int) -> np.ndarray:
    """A uniform uint64 for each value: SplitMix64's output at that position of the stream `key`."""
    mixed = np.asarray(values).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def shuffled_order(count: int, key: int) -> np.ndarray:
    """A keyed shuffle of `range(count)`, for counts that fit in memory."""
    return np.argsort(hash_integers(np.arange(count), key), kind="stable")


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions of `range(count)`, with both ends. Fingerprints sample data by it."""
    taken = min(count, most)
    return np.array([step * (count - 1) // max(taken - 1, 1) for step in range(taken)], dtype=np.int64)
