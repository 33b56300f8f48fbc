"""Divides data into train, valid and test by the weights of `data.split`.

Users' runs depend on which records are held out, so no rule or constant here may change.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY, ONLINE_SPLIT_COUNT, ONLINE_SPLIT_NAMES
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_choice, suggest
from hyper_parallel.data.hashing import derive_seed, fingerprint, stable_content
from hyper_parallel.data.held_out import entries_of, for_split

SplitWeights = Sequence[float] | str | None
# Under `data.split_by=hash`, a document's hash is an integer below this.
HASH_RANGE = 1 << 53


class ByPosition(tuple[float, ...]):
    """Weights that cut the records of all files, taken in order, into consecutive ranges, as Megatron does."""

    @classmethod
    def of(cls, split: SplitWeights) -> "ByPosition":
        return cls(_read_weights(split))

    def __repr__(self) -> str:
        return f"[{', '.join(f'{weight:g}' for weight in self)}]"


def _read_weights(split: SplitWeights) -> list[float]:
    try:
        parts = [1] if split is None else re.split(r"[,/]", split) if isinstance(split, str) else list(split)
        weights = [float(part) for part in parts]
    except (TypeError, ValueError):
        weights = []
    if not 0 < len(weights) <= ONLINE_SPLIT_COUNT or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise ConfigError(
            f"data.split={split} must be up to three weights for train, valid and test, such as [969,30,1]."
        )
    return weights


def _edges(split: SplitWeights) -> list[float]:
    """Where train, valid and test begin and end in [0, 1]."""
    weights = _read_weights(split)
    weights += [0.0] * (ONLINE_SPLIT_COUNT - len(weights))
    # Normalise, then add up, as Megatron does: the rounding decides the documents at a split's edge.
    *_, total = accumulate(weights)
    return [0.0, *accumulate(weight / total for weight in weights)]


def split_shares(split: SplitWeights, split_name: str) -> tuple[float, float]:
    """The interval of [0, 1] that belongs to a split. Raises `EmptySplitError` if it is empty."""
    check_choice("split", split_name, ONLINE_SPLIT_NAMES)
    edges, position = _edges(split), ONLINE_SPLIT_NAMES.index(split_name)
    if edges[position] == edges[position + 1]:
        raise EmptySplitError(
            f"data.split={split} gives {split_name} no data. Set, for example, data.split=[969,30,1]."
        )
    return edges[position], edges[position + 1]


def split_range(split: SplitWeights, split_name: str, count: int) -> range:
    """The consecutive records, of `count`, that a split owns."""
    low, high = split_shares(split, split_name)
    records = range(round(low * count), round(high * count))
    if not records:
        raise _no_records(split, split_name, count)
    return records


def _no_records(split: SplitWeights, split_name: str, count: int) -> EmptySplitError:
    return EmptySplitError(
        f"data.split={split} gives {split_name} none of the {count} records. Raise its weight, or add data."
    )


class Selection:
    """Some of a dataset's records, as rising ranges, numbered from 0 across those.

    is_by_file: no file's selected records depend on the other files, so files may come and go on resume.
    key: tells it from another selection of as many records. For one range it is the start.
    """

    def __init__(self, ranges: Iterable[Sequence[int]], is_by_file: bool = True) -> None:
        """`ranges` are (start, stop) pairs."""
        edges = np.array([each for each in ranges if each[0] < each[1]] or [(0, 0)], np.int64).ravel()
        touches = np.flatnonzero(edges[1:-1:2] == edges[2::2])
        self.starts, self.stops = np.delete(edges, np.concatenate([2 * touches + 1, 2 * touches + 2])).reshape(-1, 2).T
        self.is_by_file = is_by_file
        self.key: int | str = int(self.starts[0]) if len(self.starts) == 1 else fingerprint(self.starts, self.stops)
        self._firsts = np.cumsum([0, *(self.stops - self.starts)])
        self._shifts = self.starts - self._firsts[:-1]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> int:
        return int(self.take(np.array(range(len(self))[index])))

    def __contains__(self, number: int) -> bool:
        return bool(np.diff(self.count_below([number, number + 1]))[0])

    @property
    def bounds(self) -> tuple[int | str, int]:
        """The start and stop of one range, or what stands for them in a fingerprint."""
        return self.key, int(self.stops[-1])

    def take(self, indices: np.ndarray) -> np.ndarray:
        """The numbers, in the whole dataset, of the records at these indices."""
        return indices + self._shifts[self._firsts[1:-1].searchsorted(indices, "right") if len(self.starts) > 1 else 0]

    def count_below(self, numbers: Any) -> np.ndarray:
        """How many selected records come before each of these numbers in the whole dataset."""
        which = self.starts[1:].searchsorted(numbers, "right")
        return np.clip(numbers, self.starts[which], self.stops[which]) - self._shifts[which]

    def between(self, edges: Any) -> list[range]:
        """The indices of the selected records between each two neighbours of `edges`, such as where files begin."""
        return [range(*each) for each in pairwise(self.count_below(edges).tolist())]


class FileSplit:
    """One split, which takes its share of each file: train the first records, then valid, then test."""

    def __init__(self, split: SplitWeights, split_name: str) -> None:
        self._split, self._name, self._shares = split, split_name, split_shares(split, split_name)
        self._edges = sorted(set(_edges(split)))
        self.goes_by_file = len(self._edges) > 2 and not isinstance(split, ByPosition)

    def of_file(self, file: str | None, count: int) -> tuple[int, int]:
        """The start and stop of the split's records in a file that has `count` of them."""
        low, high = self._shares
        if file is None or len({round(edge * count) for edge in self._edges}) == len(self._edges):
            return round(low * count), round(high * count)
        # Rounding would give some split nothing of any file this small, so the name decides whether to round up.
        chance = derive_seed(file.rpartition("/")[2].partition(".")[0], count) % 1_000_000 / 1_000_001 + 1e-7
        return int(low * count + chance), int(high * count + chance)

    def select(self, files: Sequence[str | None], sizes: Sequence[int]) -> Selection:
        """The split's records, where the files lie end to end and have these numbers of records."""
        by_file = zip(files, sizes, accumulate(sizes, initial=0), strict=False)
        ranges = (np.add(self.of_file(file, size), start) for file, size, start in by_file)
        return self.of_ranges(ranges, sum(sizes))

    def of_ranges(self, by_file: Iterable[Any], count: int) -> Selection:
        """The split's records among `count`. `by_file` gives their ranges, and is read only if it goes by file."""
        if not self.goes_by_file:
            records = split_range(self._split, self._name, count)
            return Selection([(records.start, records.stop)], is_by_file=len(records) == count)
        if not len(selection := Selection(by_file)):
            raise _no_records(self._split, self._name, count)
        return selection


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
    others = [path.get(name) for name in ONLINE_SPLIT_NAMES[1:] if split_name == "train"]
    return for_split(path[split_name], split_name, entries_of(others)), None, "train"
