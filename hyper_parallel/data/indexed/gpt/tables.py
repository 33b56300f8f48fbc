"""Megatron's order as stored tables. They come from NumPy's frozen `RandomState`, and runs depend on every entry."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.file_map import map_watched
from hyper_parallel.data.indexed.read_ahead import Column, ReadAhead
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.metadata import expand_ranges

TABLES_VERSION = 1
# Megatron numbers sequences with an int32. The other limit stops a mistyped num_samples before it fills the memory.
MAX_SEQUENCES = (1 << 31) - 1
MAX_ENTRIES = 1 << 34
# A last epoch that is needed for less than this share of its samples is shuffled on its own.
_APART_BELOW = 0.8


class Epochs(NamedTuple):
    """`apart` is the first window of a last epoch that is shuffled on its own, or None."""

    passes: int
    windows: int
    apart: int | None


def plan_epochs(tokens: int, seq_len: int, num_samples: int | None) -> Epochs:
    """The fewest passes over `tokens` that give `num_samples` windows. A window shares its last token with the next."""

    def windows(epochs: int) -> int:
        return (epochs * tokens - 1) // seq_len

    count = 1 if num_samples is None else -(-(num_samples * seq_len + 1) // tokens)
    if num_samples is not None and count > 1 and num_samples - windows(count - 1) < int(_APART_BELOW * windows(1)):
        return Epochs(count, windows(count), windows(count - 1))
    return Epochs(count, windows(count), None)


@kernel
def find_starts(lengths: np.ndarray, seq_len: int, starts: np.ndarray) -> None:
    """For each k, the sequence that holds token `k * seq_len` of all of them joined, and that token's place in it."""
    window, offset = 0, 0
    for position in range(len(lengths)):
        while offset < lengths[position] and window < len(starts):
            starts[window, 0], starts[window, 1] = position, offset
            window += 1
            offset += seq_len
        offset -= lengths[position]


@kernel
def interleave(shares: np.ndarray, limits: np.ndarray, sources: np.ndarray, samples: np.ndarray) -> None:
    """Give each position to the first of the sources furthest behind their share, among those below their limit."""
    taken = np.zeros(len(shares), np.int64)
    for position in range(len(sources)):
        chosen, furthest = -1, -np.inf
        for source in range(len(shares)):
            behind = shares[source] * max(position, 1) - taken[source]
            if behind > furthest and taken[source] < limits[source]:
                chosen, furthest = source, behind
        sources[position], samples[position] = chosen, taken[chosen]
        taken[chosen] += 1


def window_tables(lengths: np.ndarray, epochs: Epochs, seq_len: int, seed: int) -> dict[str, np.ndarray]:
    """order: the sequences as they are joined.  starts: where each window begins there.  shuffle: sample to window."""
    random = np.random.RandomState(seed)
    # Each sequence's length is shuffled along with its number, which saves looking them all up at random.
    by_epoch = np.empty((epochs.passes, len(lengths), 2), np.int32)
    by_epoch[..., 0], by_epoch[..., 1] = np.arange(len(lengths), dtype=np.int32), lengths
    joined = by_epoch.reshape(-1, 2)
    _shuffle(joined.view(np.int64).ravel(), None if epochs.apart is None else len(joined) - len(lengths), random)
    starts = np.empty((epochs.windows + 1, 2), index_dtype(len(joined)))
    find_starts(joined[:, 1], seq_len, starts)
    shuffle = np.arange(epochs.windows, dtype=np.int64)
    _shuffle(shuffle, epochs.apart, random)
    return {"order": joined[:, 0].copy(), "starts": starts, "shuffle": shuffle.astype(index_dtype(epochs.windows))}


def blend_tables(weights: Sequence[float], size: int, limits: Sequence[int] | None) -> dict[str, np.ndarray]:
    """sources: each sample's source.  samples: its number there.  taken: how many each source gives."""
    sources, samples = np.empty(size, np.int16), np.empty(size, index_dtype(size))
    interleave(normalize(weights), np.array(limits or [size] * len(weights), np.int64), sources, samples)
    taken = np.zeros(len(weights), np.int64)
    for first in range(0, size, 1 << 20):
        taken += np.bincount(sources[first : first + (1 << 20)], minlength=len(weights))
    return {"sources": sources, "samples": samples, "taken": taken}


def normalize(weights: Sequence[float]) -> np.ndarray:
    """NumPy's sum, as in Megatron: the last bit of a share can decide which source is next."""
    shares = np.array(weights, np.float64)
    return shares / shares.sum()


def index_dtype(count: int) -> type[np.signedinteger]:
    return np.int32 if count <= np.iinfo(np.int32).max else np.int64


def _shuffle(values: np.ndarray, cut: int | None, random: np.random.RandomState) -> None:
    for part in [values] if cut is None else [values[:cut], values[cut:]]:
        random.shuffle(part)


class StoredTables:
    """The tables that `build` gives, made once per cache and mapped read-only, holding no file descriptor.

    Keys come from the data's fingerprint, so a corpus that moves keeps its tables.
    """

    def __init__(self, cache_dir: str, key: str, build: Callable[[], dict[str, np.ndarray]]) -> None:
        def save(folder: Path) -> None:
            for name, table in build().items():
                np.save(folder / f"{name}.npy", table)

        self._folder = cached_folder(cache_dir, "gpt", f"v{TABLES_VERSION}-{key}", save)
        self._mapped: dict[str, np.ndarray] = {}
        self._ahead: dict[str, ReadAhead] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._mapped:
            path = self._folder / f"{name}.npy"
            try:
                header = np.lib.format.open_memmap(path, "r")
            except (OSError, ValueError, EOFError):
                raise self.stale(f"{path.name} is missing or damaged") from None
            memory = map_watched([(str(path), header.offset + header.nbytes)])[0]
            self._ahead[name] = ReadAhead(memory, [Column(header.offset, 8 * header.strides[0])])
            self._mapped[name] = memory[header.offset :][: header.nbytes].view(header.dtype).reshape(header.shape)
        return self._mapped[name]

    def take(self, name: str, firsts: np.ndarray, counts: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Returns scattered ranges of a table's rows, end to end, as int64. It yields once it has asked for them."""
        table = self[name]
        if firsts.min() < 0 or counts.min() < 1 or (firsts + counts).max() > len(table):
            raise self.stale(f"they point outside {name}.npy")
        self._ahead[name].request(np.zeros(len(firsts), np.int64), firsts, counts)
        yield
        return table[expand_ranges(firsts, counts)].astype(np.int64)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": {}, "_ahead": {}}

    def stale(self, fault: str) -> DataError:
        return DataError(f"The tables in {self._folder} are unusable: {fault}. Delete that folder to build them again.")
