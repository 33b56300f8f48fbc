"""Builds and caches the tables of Megatron's order. They use NumPy's frozen `RandomState`, and must not change."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.mapped_pairs import copy_spans
from hyper_parallel.data.indexed.read_ahead import Column, ColumnReader, DiskWatch
from hyper_parallel.data.indexed.reader import IndexedDataset
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.splits import ByPosition, SplitWeights, split_range
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_set import FileSet
from hyper_parallel.data.storage.memory_map import map_array

TABLES_VERSION = 1
# Megatron numbers sequences with an int32. The other limit stops a mistyped num_samples before it fills the memory.
MAX_SEQUENCES = (1 << 31) - 1
MAX_ENTRIES = 1 << 34
# A last epoch that is needed for less than this share of its samples is shuffled on its own.
_APART_BELOW = 0.8


class Epochs(NamedTuple):
    """How many passes over a corpus are made, and how many windows they give.

    `apart` is the first window of the last pass if that pass is shuffled on its own, and otherwise None.
    """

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
    """Megatron's three tables for one corpus.

    order: the sequences, in the order in which they are concatenated.
    starts: the position in `order`, and the offset in that sequence, at which each window begins.
    shuffle: the window of each sample.
    """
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
    """Megatron's tables for a blend.

    sources: the corpus of each sample.
    samples: each sample's number in its corpus.
    taken: how many samples each corpus gives.
    """
    sources, samples = np.empty(size, np.int16), np.empty(size, index_dtype(size))
    interleave(normalize(weights), np.array(limits or [size] * len(weights), np.int64), sources, samples)
    taken = np.zeros(len(weights), np.int64)
    for first in range(0, size, 1 << 20):
        taken += np.bincount(sources[first : first + (1 << 20)], minlength=len(weights))
    return {"sources": sources, "samples": samples, "taken": taken}


def normalize(weights: Sequence[float]) -> np.ndarray:
    """Scale weights to sum to 1 with NumPy's sum, as Megatron does: a share's last bit can decide the next source."""
    shares = np.array(weights, np.float64)
    return shares / shares.sum()


def index_dtype(count: int) -> type[np.signedinteger]:
    return np.int32 if count <= np.iinfo(np.int32).max else np.int64


def _shuffle(values: np.ndarray, cut: int | None, random: np.random.RandomState) -> None:
    for part in [values] if cut is None else [values[:cut], values[cut:]]:
        random.shuffle(part)


class StoredTables:
    """The tables that `build` gives, made once per cache, and read as a `FileSet` is, holding no file descriptor.

    Keys come from the data's fingerprint, so a corpus that moves keeps its tables.
    """

    def __init__(self, cache_dir: str, key: str, build: Callable[[], dict[str, np.ndarray]]) -> None:
        def save(folder: Path) -> None:
            for name, table in build().items():
                np.save(folder / f"{name}.npy", table)

        self._folder = cached_folder(cache_dir, "gpt", f"v{TABLES_VERSION}-{key}", save)
        self._open: dict[str, tuple[ColumnReader, np.dtype, tuple[int, ...]]] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        """A whole table, which stays mapped only while it is used."""
        try:
            return map_array(self._folder / f"{name}.npy")
        except (OSError, ValueError, EOFError):
            raise self.stale(f"{name}.npy is missing or damaged") from None

    def _reader(self, name: str) -> tuple[ColumnReader, np.dtype, tuple[int, ...]]:
        if name not in self._open:
            table, storage = self[name], Storage()
            file = storage.info(self._folder / f"{name}.npy")
            rows = Column(file.size - table.nbytes, 8 * table.strides[0])
            self._open[name] = ColumnReader(FileSet([file], storage), [rows], 1), table.dtype, table.shape
        return self._open[name]

    def take(self, name: str, firsts: np.ndarray, counts: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Return ranges of a table's rows, concatenated, as int64. It yields once, after starting the read-ahead."""
        reader, _, shape = self._reader(name)
        if firsts.min() < 0 or counts.min() < 1 or (firsts + counts).max() > shape[0]:
            raise self.stale(f"they point outside {name}.npy")
        reader.request(np.zeros(len(firsts), np.int64), firsts, counts)
        yield
        return self._rows(name, firsts, counts)

    def look_up(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Single rows, as int64."""
        if indices.view(np.uint64).max() >= self._reader(name)[2][0]:
            raise self.stale(f"they point outside {name}.npy")
        return self._rows(name, indices, np.ones_like(indices))

    def _rows(self, name: str, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        reader, dtype, shape = self._reader(name)
        memory, at = reader.read(np.zeros(len(firsts), np.int64), firsts, counts, ahead=False)
        ends = counts.cumsum()
        rows = np.empty((ends[-1], *shape[1:]), dtype)
        width = rows.strides[0]
        copy_spans(memory, at[:, 0] + firsts * width, counts * width, (ends - counts) * width, rows.view("u1").ravel())
        return rows.astype(np.int64)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_open": {}}

    def stale(self, fault: str) -> DataError:
        return DataError(f"The tables in {self._folder} are unusable: {fault}. Delete that folder to build them again.")


# Remote corpora of a blend that are read side by side, each with up to `storage.concurrency` requests.
_CORPORA_AT_ONCE = 16

# The sequences that windows are cut from, in order, and the start and stop in each.
SequenceSpans = tuple[np.ndarray, np.ndarray, np.ndarray]


class GPTCorpus:
    """One entry of `data.path`, restricted to one split. Several pairs are treated as if they were merged."""

    def __init__(
        self,
        path: str,
        split: SplitWeights,
        split_name: str,
        storage: Storage,
        token_options: TokenOptions | None = None,
    ) -> None:
        self.name = f"{path}" if split is None else f"the {split_name} split of {path}"
        split = None if split is None else ByPosition.of(split)
        self.sequences = IndexedDataset(
            path, split=split, split_name=split_name, storage=storage, unit="sequence", token_options=token_options
        )
        if self.sequences.masked:
            raise ConfigError(f"{path} has loss masks, which data=gpt would lose. Read it with data=indexed.")
        if len(self.sequences) > MAX_SEQUENCES:
            raise ConfigError(f"{self.name} has over {MAX_SEQUENCES:,} sequences. List its parts in data.path.")
        self.ranged = any(storage.is_ranged(pair.bin) for pair in self.sequences.table.files)

        table = self.sequences.table
        owned, firsts = split_range(split, split_name, table.count), np.cumsum(table.sizes) - table.sizes
        lows, highs = ((edge - firsts).clip(0, table.sizes).tolist() for edge in (owned.start, owned.stop))
        self._parts = [
            (number, slice(*own)) for number, own in enumerate(zip(lows, highs, strict=True)) if own[0] < own[1]
        ]
        self.tokens = sum(self._count_tokens(*part) for part in self._parts)
        self.fingerprint = fingerprint(self.sequences.fingerprint(), self.tokens)

    def _count_tokens(self, number: int, part: slice) -> int:
        table = self.sequences.table
        if part.stop - part.start == table.sizes[number]:
            return int(table.headers["tokens"][number])
        index, last = table.index_file(number), part.stop - 1
        if table.files[number].has_gaps:
            return int(index.lengths[part].sum(dtype=np.int64))
        # Sequences lie end to end, so two offsets count the tokens without a pass over the index.
        between = (int(index.pointers[last]) - int(index.pointers[part.start])) // index.dtype.itemsize
        return between + int(index.lengths[last])

    def lengths(self) -> np.ndarray:
        lengths, first = np.empty(len(self.sequences), np.int32), 0
        for number, part in self._parts:
            own = self.sequences.table.index_file(number).lengths[part]
            lengths[first : (first := first + len(own))] = own
        if lengths.min() < 0 or lengths.sum(dtype=np.int64) != self.tokens:
            self.sequences.check()
            raise ConfigError(f"The lengths and offsets in the index of {self.name} disagree. Copy it again.")
        return lengths

    def windows_per_epoch(self, seq_len: int) -> int:
        return max(self.tokens - 1, 0) // seq_len


class CorpusWindows:
    """The windows of one corpus: as many whole epochs as give `num_samples`, or one epoch if that is None."""

    def __init__(self, corpus: GPTCorpus, seq_len: int, seed: int, num_samples: int | None, cache_dir: str) -> None:
        if corpus.tokens <= (seq_len if num_samples is None else 0):
            raise EmptySplitError(
                f"There are {corpus.tokens} tokens in {corpus.name}, and a sample takes {seq_len + 1}. "
                "Lower packing.seq_len, raise the split's weight, or set data.num_samples to repeat them."
            )
        self.corpora, self.seq_len = [corpus], seq_len
        self._sequences = corpus.sequences
        self._epochs = epochs = plan_epochs(corpus.tokens, seq_len, num_samples)
        _check_size(max(epochs.passes * len(corpus.sequences), epochs.windows))
        self.fingerprint = fingerprint(corpus.fingerprint, seq_len, seed, epochs)
        self.tables = StoredTables(
            cache_dir, self.fingerprint, lambda: window_tables(corpus.lengths(), epochs, seq_len, seed)
        )

    def __len__(self) -> int:
        return self._epochs.windows

    def read(self, indices: np.ndarray) -> np.ndarray:
        """[samples, seq_len + 1], in the files' own integer dtype."""
        return self.join(*_run_interleaved([self.find(indices)]))

    def join(self, pieces: SequenceSpans) -> np.ndarray:
        return self._sequences.read_tokens(*pieces).tokens.reshape(-1, self.seq_len + 1)

    def find(self, indices: np.ndarray, ahead: bool = False) -> Generator[None, None, SequenceSpans]:
        """Return the spans that make up the windows. With `ahead`, also start reading their tokens.

        It is a generator that yields before each wait for the disk, so that `_run_interleaved` can overlap the waits.
        """
        windows = self.tables.look_up("shuffle", indices)
        edges = yield from self.tables.take("starts", windows, np.full(len(windows), 2))
        first, offset, last, last_offset = edges.reshape(-1, 4).T.copy()
        counts = last - first + 1
        ends = np.cumsum(counts)
        sequences = yield from self.tables.take("order", first, counts)
        if ahead:
            self._sequences.look_ahead(sequences)
            yield
        lengths = self._sequences.metadata(sequences).tokens
        starts, stops = np.zeros_like(lengths), lengths.copy()
        starts[ends - counts], stops[ends - 1] = offset, last_offset + 1
        widths = np.add.reduceat(stops - starts, ends - counts)
        if (widths != self.seq_len + 1).any() or (stops > lengths).any() or (starts > stops).any():
            raise self.tables.stale(f"they do not match the lengths in {self.corpora[0].name}")
        if ahead:
            self._sequences.read_ahead(sequences, starts, stops)
        return sequences, starts, stops

    def documents(self, index: int) -> list[tuple[Origin, int, int]]:
        ((sequences, starts, stops),) = _run_interleaved([self.find(np.array([index]))])
        spans = zip(sequences.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [(self._sequences.origin(sequence), start, stop) for sequence, start, stop in spans if stop > start]


class BlendedWindows:
    """`size` windows from several corpora, in proportion to `weights`. If `size` is None, every window once."""

    def __init__(
        self, parts: Sequence[CorpusWindows], weights: Sequence[float], size: int | None, cache_dir: str
    ) -> None:
        self.parts, self.seq_len = parts, parts[0].seq_len
        self._disk = DiskWatch()
        self.corpora = [corpus for part in parts for corpus in part.corpora]
        limits = None if size is not None else [len(part) for part in parts]
        self._size = size = sum(map(len, parts)) if size is None else size
        _check_size(size)
        key = fingerprint("blend", list(weights), size, limits)
        self.fingerprint = fingerprint(key, [part.fingerprint for part in parts])
        self.tables = StoredTables(cache_dir, key, lambda: blend_tables(weights, size, limits))
        for part, taken in zip(parts, self.tables["taken"], strict=True):
            if taken > len(part):
                raise ConfigError(
                    f"The blend takes {taken} samples of {part.corpora[0].name}, which has {len(part)}. Raise "
                    "data.blend_surplus, as Megatron would need too; without weights, lower or unset data.num_samples."
                )

    def __len__(self) -> int:
        return self._size

    def read(self, indices: np.ndarray) -> np.ndarray:
        sources, samples = self.tables.look_up("sources", indices), self.tables.look_up("samples", indices)
        present = np.unique(sources).tolist()
        parts, is_cold = [self.parts[source] for source in present], self._disk.was_used()
        found = _run_interleaved([self.parts[source].find(samples[sources == source], is_cold) for source in present])
        if sum(self.corpora[source].ranged for source in present) > 1:
            with ThreadPoolExecutor(_CORPORA_AT_ONCE, "storage") as pool:
                pieces = list(pool.map(CorpusWindows.join, parts, found))
        else:
            pieces = list(map(CorpusWindows.join, parts, found))
        windows = np.empty((len(indices), self.seq_len + 1), np.result_type(*{piece.dtype for piece in pieces}))
        for source, piece in zip(present, pieces, strict=True):
            windows[sources == source] = piece
        return windows

    def documents(self, index: int) -> list[tuple[Origin, int, int]]:
        source, sample = (int(self.tables.look_up(name, np.array([index]))[0]) for name in ("sources", "samples"))
        return self.parts[source].documents(sample)


def _run_interleaved(searches: Sequence[Generator[None, None, SequenceSpans]]) -> list[SequenceSpans]:
    """Advance the generators in turn, so that their disk waits overlap, and return their results."""
    found: dict[int, SequenceSpans] = {}
    while len(found) < len(searches):
        for number, search in enumerate(searches):
            try:
                next(search)
            except StopIteration as end:
                found.setdefault(number, end.value)
    return [found[number] for number in range(len(searches))]


def _check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ConfigError(
            f"data.num_samples needs a table of {entries:,} entries, over the limit of {MAX_ENTRIES:,}. "
            "It counts samples of packing.seq_len tokens, not tokens."
        )
