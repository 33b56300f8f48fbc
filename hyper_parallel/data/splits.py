"""Divides data into train, valid and test by the weights of `data.split`."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY, ONLINE_SPLIT_COUNT, ONLINE_SPLIT_NAMES
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_choice, suggest
from hyper_parallel.data.hashing import derive_seed, stable_content

SplitWeights = Sequence[float] | str | None
# Under `data.split_by=hash`, a document's hash is an integer below this.
HASH_RANGE = 1 << 53


def split_shares(split: SplitWeights, split_name: str) -> tuple[float, float]:
    """The interval of [0, 1] that belongs to a split. Raises `EmptySplitError` if it is empty."""
    check_choice("split", split_name, ONLINE_SPLIT_NAMES)
    try:
        parts = [1] if split is None else re.split(r"[,/]", split) if isinstance(split, str) else list(split)
        weights = [float(part) for part in parts]
    except (TypeError, ValueError):
        weights = []
    if not 0 < len(weights) <= ONLINE_SPLIT_COUNT or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise ConfigError(
            f"data.split={split} must be up to three weights for train, valid and test, such as [969,30,1]."
        )
    weights += [0.0] * (ONLINE_SPLIT_COUNT - len(weights))
    # Normalise, then add up, as Megatron does: the rounding decides the documents at a split's edge.
    *_, total = accumulate(weights)
    edges = [0.0, *accumulate(weight / total for weight in weights)]
    position = ONLINE_SPLIT_NAMES.index(split_name)
    if weights[position] == 0:
        raise EmptySplitError(
            f"data.split={split} gives {split_name} no data. Set, for example, data.split=[969,30,1]."
        )
    return edges[position], edges[position + 1]


def split_range(split: SplitWeights, split_name: str, count: int) -> range:
    """The consecutive records, of `count`, that a split owns."""
    low, high = split_shares(split, split_name)
    records = range(round(low * count), round(high * count))
    if not records:
        raise EmptySplitError(
            f"data.split={split} gives {split_name} none of the {count} records. Raise its weight, or add data."
        )
    return records


class HashSplit(NamedTuple):
    """A split that owns the documents whose hash, scaled to [0, 1), is at least `low` and below `high`."""

    low: float
    high: float

    @classmethod
    def of(cls, split: SplitWeights, split_name: str) -> "HashSplit":
        return cls(*split_shares(split, split_name))

    def owns(self, hashes: Any) -> Any:
        return (hashes >= self.low * HASH_RANGE) & (hashes < self.high * HASH_RANGE)

    def owns_record(self, record: Any) -> bool:
        """Whether a record is in this split. An unreadable record belongs to the first split, which reports it."""
        if isinstance(record, Exception):
            return self.low == 0
        if isinstance(record, Mapping):
            record = {name: record[name] for name in sorted(record, key=str) if name != ONLINE_SOURCE_PATH_KEY}
        return bool(self.owns(derive_seed(stable_content(record)) % HASH_RANGE))


def split_paths(path: Any, split: SplitWeights, split_name: str) -> tuple[Any, SplitWeights, str]:
    """Resolve `path={train: ..., valid: ...}` to one split's files, to be read whole. Other paths pass through."""
    if not isinstance(path, Mapping):
        return path, split, split_name
    check_choice("split", split_name, ONLINE_SPLIT_NAMES)
    for name in path:
        if name not in ONLINE_SPLIT_NAMES:
            raise ConfigError(
                f"data.path has the key {name}, not train, valid or test.{suggest(name, ONLINE_SPLIT_NAMES)}"
            )
    if split is not None:
        raise ConfigError("data.path names files for each split, so data.split has nothing to divide. Unset it.")
    if path.get(split_name) is None:
        raise EmptySplitError(f"data.path names no files for {split_name}. Add data.path.{split_name}.")
    return path[split_name], None, "train"
