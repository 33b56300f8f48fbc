"""Shuffled windows of `seq_len` + 1 tokens: those of one corpus, and a blend of several."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, EmptySplitError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.gpt.tables import (
    MAX_ENTRIES,
    MAX_SEQUENCES,
    StoredTables,
    blend_tables,
    plan_epochs,
    window_tables,
)
from hyper_parallel.data.indexed.read_ahead import DiskWatch
from hyper_parallel.data.indexed.reader import IndexedDataset
from hyper_parallel.data.indexed.token_file import TokenOptions
from hyper_parallel.data.splits import SplitWeights, split_range
from hyper_parallel.data.storage import Storage

# Remote corpora of a blend that are read side by side, each with up to `storage.concurrency` requests.
_CORPORA_AT_ONCE = 16

# The sequences that windows are cut from, in order, and the start and stop in each.
Pieces = tuple[np.ndarray, np.ndarray, np.ndarray]


class Corpus:
    """One entry of `data.path`: the sequences that a split owns of it. Several pairs count as if merged."""

    def __init__(
        self,
        path: str,
        split: SplitWeights,
        split_name: str,
        storage: Storage,
        token_options: TokenOptions | None = None,
    ) -> None:
        self.name = f"{path}" if split is None else f"the {split_name} split of {path}"
        self.sequences = IndexedDataset(
            path, split=split, split_name=split_name, storage=storage, unit="sequence", token_options=token_options
        )
        if self.sequences.masked:
            raise ConfigError(f"{path} has loss masks, which data=gpt would lose. Read it with data=indexed.")
        if len(self.sequences) > MAX_SEQUENCES:
            raise ConfigError(f"{self.name} has over {MAX_SEQUENCES:,} sequences. List its parts in data.path.")
        self.ranged = any(storage.is_ranged(pair.bin) for pair in self.sequences.pairs)

        files = self.sequences.index_files
        owned = split_range(split, split_name, sum(len(index.lengths) for index in files))
        self._parts: list[tuple[int, slice]] = []
        self.tokens = first = 0
        for number, index in enumerate(files):
            low, high = max(owned.start - first, 0), min(owned.stop - first, len(index.lengths))
            if low < high:
                self._parts.append((number, slice(low, high)))
                # Sequences lie end to end, so two offsets count the tokens without a pass over the index.
                between = (int(index.pointers[high - 1]) - int(index.pointers[low])) // index.dtype.itemsize
                self.tokens += between + int(index.lengths[high - 1])
            first += len(index.lengths)
        self.fingerprint = fingerprint(self.sequences.fingerprint(), self.tokens)

    def lengths(self) -> np.ndarray:
        parts = [self.sequences.index_files[number].lengths[part] for number, part in self._parts]
        lengths = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if lengths.min() < 0 or lengths.sum(dtype=np.int64) != self.tokens:
            self.sequences.check()
            raise ConfigError(f"The lengths and offsets in the index of {self.name} disagree. Copy it again.")
        return lengths

    def windows_an_epoch(self, seq_len: int) -> int:
        return max(self.tokens - 1, 0) // seq_len


class CorpusWindows:
    """At least `num_samples` windows, from as many whole epochs as that takes; one epoch for None."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, num_samples: int | None, cache_dir: str) -> None:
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
        return self.join(*_side_by_side([self.find(indices)]))

    def join(self, pieces: Pieces) -> np.ndarray:
        return self._sequences.read_tokens(*pieces).tokens.reshape(-1, self.seq_len + 1)

    def find(self, indices: np.ndarray, ahead: bool = False) -> Generator[None, None, Pieces]:
        """Yields wherever it may have to wait for the disk. With `ahead`, it starts reading the tokens too."""
        windows = self.tables["shuffle"][indices].astype(np.int64)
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
        ((sequences, starts, stops),) = _side_by_side([self.find(np.array([index]))])
        spans = zip(sequences.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [(self._sequences.origin(sequence), start, stop) for sequence, start, stop in spans if stop > start]


class BlendedWindows:
    """`size` windows in proportion to `weights`. With no size, every window of every part once."""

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
        sources, samples = self.tables["sources"][indices], self.tables["samples"][indices]
        present = np.unique(sources).tolist()
        parts, is_cold = [self.parts[source] for source in present], self._disk.was_used()
        found = _side_by_side([self.parts[source].find(samples[sources == source], is_cold) for source in present])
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
        return self.parts[self.tables["sources"][index]].documents(int(self.tables["samples"][index]))


def _side_by_side(searches: Sequence[Generator[None, None, Pieces]]) -> list[Pieces]:
    """What each returns. They take turns, so that their waits for the disk overlap."""
    found: dict[int, Pieces] = {}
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
