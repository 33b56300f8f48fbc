"""A pool: records whose pieces are shuffled among each other, and which of those pieces are done.

A piece's key depends on no other record. A description of progress by keys therefore still holds after a shard has
been removed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.mixture.encoding import pack, unpack_bits, unpack_integers
from hyper_parallel.data.mixture.fim import MARKERS, choose_documents
from hyper_parallel.data.mixture.position import PoolPosition, Progress, RecordRange, ShardRanges
from hyper_parallel.data.mixture.readers import KEYS, PoolSamples, SourceReader
from hyper_parallel.data.windows import ReadingGroup

# A long document is open from its first piece to its last. Many open documents give a step variety. Few leave most
# documents whole, so that a phase with longer rows gets long samples. A document therefore stays open for an eighth
# of a pass, but with its pieces no closer and no further apart than these numbers of the source's rows. The same
# numbers are about the fewest and the most documents that are open at once.
_OPEN_SHARE_OF_PASS = 1 / 8
_MIN_ROWS_APART, _MAX_ROWS_APART = 64, 1024
_ABOVE_ALL_KEYS = 1 << 62


class SplitPolicy(Protocol):
    """What a planner will do with samples that are longer than its rows."""

    seq_len: int

    def kept_tokens(self, metadata: Metadata) -> np.ndarray:
        """How many tokens of each sample it trains on."""

    def splits(self, metadata: Metadata) -> np.ndarray:
        """Which samples it cuts into pieces."""

    def takes_pieces(self, is_shuffled: bool) -> bool:
        """Whether the order should cut those samples, and not hand them over whole."""


class PoolPieces(NamedTuple):
    """Tokens `starts` to `stops` of the samples that stand at the places `samples` in a pool."""

    samples: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    keys: np.ndarray

    def select(self, which: Any) -> "PoolPieces":
        return PoolPieces(self.samples[which], self.starts[which], self.stops[which], self.keys[which])

    @classmethod
    def concatenate(cls, parts: Sequence["PoolPieces"]) -> "PoolPieces":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of_whole(cls, samples: PoolSamples, first: int = 0) -> "PoolPieces":
        """One piece for each sample from the place `first` on."""
        starts, stops = samples.edges()
        return cls(np.arange(first, len(samples.ids)), starts[first:], stops[first:], samples.keys[first:])

    def by_key(self) -> "PoolPieces":
        """Sorted by key. Pieces with equal keys keep their order."""
        return self.select(np.argsort(self.keys, kind="stable")) if (self.keys[1:] < self.keys[:-1]).any() else self


class Pool(NamedTuple):
    """A pool's samples, and the pieces of its last cut in the order of their keys. `tokens` is `Cut.tokens`.

    rearranged: a mask of the samples that `fim` has chosen. Their pieces are longer than their spans, by its markers.
    """

    samples: PoolSamples
    pieces: PoolPieces
    tokens: int = 0
    rearranged: np.ndarray | None = None

    def metadata(self, pieces: PoolPieces) -> Metadata:
        """The metadata of some pieces. A sample's media all lie in its first piece."""
        whole = self.samples.metadata.select(pieces.samples)
        media = {name: getattr(whole, name) for name in ("encoder_cost", "patches", "uncut")}
        first = {name: np.where(pieces.starts == 0, values, 0) for name, values in media.items() if values is not None}
        tokens = pieces.stops - pieces.starts
        if self.rearranged is not None:
            tokens += MARKERS * self.rearranged[pieces.samples]
        return replace(whole, tokens=tokens, **first)

    def resumed(self, progress: Progress) -> tuple["Pool", np.ndarray]:
        """The pool with `progress.spans` as its first pieces, under the key -1, and a mask of its done pieces."""
        if progress.spans is None:
            return self, self.done(progress)
        spans = self.undelivered_spans(progress)
        pieces = PoolPieces.concatenate([spans._replace(keys=np.full_like(spans.keys, -1)), self.pieces])
        return self._replace(pieces=pieces), np.concatenate([np.zeros(len(spans.keys), bool), self.done(progress)])

    def describe(self, done: np.ndarray, spans: np.ndarray) -> Progress:
        """The progress that a mask of the done pieces stands for.

        spans: the undelivered parts of done pieces, as [spans, 3]: sample id, start and stop.
        """
        keys = self.pieces.keys
        if len(keys) and keys[0] < 0:  # what `resumed` has added stays a span until it is done
            left = self.pieces.select((keys < 0) & ~done)
            spans = np.concatenate([spans, np.stack([self.samples.ids[left.samples], left.starts, left.stops], axis=1)])
            done = done | (keys < 0)
        below = _ABOVE_ALL_KEYS if done.all() else int(keys[done.argmin()])
        beyond = max(int(keys[len(done) - 1 - done[::-1].argmax()]) + 1 if done.any() else 0, below)
        progress = Progress(below, beyond, spans=pack(spans.T) if len(spans) else None)
        if beyond == below:
            return progress
        between, shards = self._between(progress)
        counts = np.bincount(shards)
        (numbers,) = counts.nonzero()
        return progress._replace(bits=pack(done[between]), shards=pack(np.array([numbers, counts[numbers]])))

    def done(self, progress: Progress) -> np.ndarray:
        """The mask that `describe` was given."""
        done = np.zeros(len(self.pieces.keys), bool)
        done[: self.pieces.keys.searchsorted(progress.below)] = True
        if progress.bits is not None and progress.shards is not None:
            between, shards = self._between(progress)
            numbers, counts = unpack_integers(progress.shards, 2)
            owners = numbers.repeat(counts)
            bits = unpack_bits(progress.bits)[: len(owners)]
            if len(owners) != len(shards):  # a shard has been removed
                is_there = np.isin(owners, shards)
                owners, bits = owners[is_there], bits[is_there]
            if not np.array_equal(owners, shards):
                raise changed_lengths()
            done[between] = bits
        return done

    def _between(self, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """The pieces that `progress.bits` stand for, in the order of those bits, and the shard of each."""
        first, stop = self.pieces.keys.searchsorted([progress.below, progress.beyond])
        shards = self.samples.shards[self.pieces.samples[first:stop]]
        order = shards.argsort(kind="stable")
        return first + order, shards[order]

    def undelivered_spans(self, progress: Progress) -> PoolPieces:
        """`progress.spans`, without those of shards that are gone."""
        if progress.spans is None:
            return self.pieces.select(slice(0))
        ids, starts, stops = unpack_integers(progress.spans, 3)
        is_there = np.isin(ids, self.samples.ids)
        order = np.argsort(self.samples.ids, kind="stable")
        samples = order[self.samples.ids.searchsorted(ids[is_there], sorter=order)]
        return PoolPieces(samples, starts[is_there], stops[is_there], self.samples.keys[samples])

    def remainder(self, progress: Progress) -> PoolPieces:
        """What has not been delivered, in the order of the samples, with neighbouring pieces joined again."""
        left = PoolPieces.concatenate([self.undelivered_spans(progress), self.pieces.select(~self.done(progress))])
        left = left.select(np.lexsort((left.starts, left.samples)))
        begins = np.ones(len(left.samples), bool)
        begins[1:] = (left.samples[1:] != left.samples[:-1]) | (left.starts[1:] != left.stops[:-1])
        return left.select(begins)._replace(stops=left.stops[np.roll(begins, -1)])


def changed_lengths() -> StateError:
    return StateError(
        "The state's window no longer packs as it did, so the data's lengths or order have changed "
        "since it was saved. Restore the data, or start a new run."
    )


def cut_pool(
    position: PoolPosition, before: Pool | None, added: list[PoolSamples], reader: SourceReader, policy: SplitPolicy
) -> Pool:
    """Make the pieces of a pool's last cut, from what the cut before it has left and the samples that it adds."""
    cut, is_shuffled = position.cuts[-1], reader.is_shuffled
    samples = PoolSamples.concatenate(added if before is None else [before.samples, *added])
    spans = PoolPieces.of_whole(samples, 0 if before is None else len(before.samples.ids))
    if before is not None:
        spans = PoolPieces.concatenate([before.remainder(position.cuts[-2].progress), spans])
        if is_shuffled:
            spans = spans._replace(keys=random_keys(samples.ids, spans, len(position.cuts)))
    lengths = spans.stops - spans.starts
    pool = Pool(samples, spans, int(lengths.sum()) if cut.tokens is None else cut.tokens)

    rearranged = None
    if cut.fim_rate:
        rearranged = choose_documents(reader.option, samples.ids, samples.metadata, cut.fim_rate)
    if cut.seq_len and (policy.takes_pieces(is_shuffled) or cut.fim_rate):
        are_whole = before is None and samples.spans is None
        splits = policy.splits(samples.metadata if are_whole else pool.metadata(spans))
        is_long, room = splits & policy.takes_pieces(is_shuffled), np.broadcast_to(cut.seq_len, len(lengths))
        if rearranged is not None:
            # A document that is too long only with its markers is split under any policy, and loses nothing.
            is_chosen = rearranged[spans.samples]
            room = room - MARKERS * is_chosen
            is_long |= is_chosen & (lengths > room) & (splits | (lengths <= cut.seq_len))
        if is_long.any():
            counts = np.where(is_long, -(-lengths // room), 1)
            pieces, numbers = split_spans(spans, counts, np.repeat(room, counts) if cut.fim_rate else cut.seq_len)
            if is_shuffled:
                moved, long_counts = np.repeat(is_long, counts), counts[is_long]
                rotations = random_keys(samples.ids, spans.select(is_long), 0) / KEYS
                by_piece = numbers[moved], np.repeat(long_counts, long_counts), np.repeat(rotations, long_counts)
                rows = pool.tokens / cut.seq_len
                pieces.keys[moved] = spread_keys(pieces.select(moved), *by_piece, rows, rows * position.pools_in_pass)
            spans = pieces
    return pool._replace(pieces=spans.by_key(), rearranged=rearranged)


def split_spans(spans: PoolPieces, counts: np.ndarray, seq_len: int | np.ndarray) -> tuple[PoolPieces, np.ndarray]:
    """Cut each span into `counts` pieces, all but the last of `seq_len` tokens. Also gives each one's number in it."""
    numbers = expand_ranges(np.zeros_like(counts), counts)
    samples, starts, stops, keys = (np.repeat(column, counts) for column in spans)
    starts += numbers * seq_len
    is_last = numbers + 1 == np.repeat(counts, counts)
    return PoolPieces(samples, starts, np.where(is_last, stops, starts + seq_len), keys), numbers


def random_keys(ids: np.ndarray, spans: PoolPieces, salt: int) -> np.ndarray:
    """A uniform key for each span, from its sample's id and its start."""
    return (hash_integers(ids[spans.samples] + spans.starts, salt) >> np.uint64(24)).view(np.int64)


def spread_keys(
    pieces: PoolPieces,
    numbers: np.ndarray,
    counts: np.ndarray,
    rotations: np.ndarray,
    pool_rows: float,
    pass_rows: float,
) -> np.ndarray:
    """New keys, which space each document's pieces evenly around the key that they share now.

    The arrays have an entry for each piece: its number among the `counts` of its document, and its document's
    rotation, which is a random fraction. The pieces come in order from a place that this fraction selects, and go round
    to the document's start. So every piece is as likely to come early as late, and what is left of an open document
    is contiguous. Only sums, products and quotients of floats are used, which round alike on every machine.

    pool_rows, pass_rows: how many rows the tokens of the pool fill, and those of the whole pass.
    """
    open_rows = np.clip(pass_rows * _OPEN_SHARE_OF_PASS, counts * _MIN_ROWS_APART, counts * _MAX_ROWS_APART)
    width = np.minimum(open_rows / pool_rows, 1)
    middle = np.where(width < 1, pieces.keys / KEYS, 0.5)
    times = middle + width * ((numbers / counts + rotations) % 1 - 0.5)
    # Reflecting at the pool's ends keeps long documents as frequent there as in its middle.
    times = 1 - np.abs(1 - np.abs(times))
    return np.minimum((times * KEYS).astype(np.int64), KEYS - 1)


class PoolCache:
    """The ranges that have been read and the pools made of them, kept for the windows that follow."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, PoolSamples | Pool] = {}
        self._coming: dict[Hashable, Future[Any]] = {}
        self._hits = self._misses = 0

    def get(self, name: Hashable, make: Callable[[], Any]) -> Any:
        if name not in self._entries:
            self._entries[name] = make()
        return self._entries[name]

    def samples(
        self, reader: SourceReader, present: ShardRanges, wanted: RecordRange, ranks: ReadingGroup | None
    ) -> PoolSamples:
        """The samples of a range that has a stop. On the exchange route this may be a collective."""
        name = range_name(reader, present, wanted)
        if name in self._coming:
            self._hits += 1
            self._entries[name] = self._coming.pop(name).result().samples
        return self.get(name, lambda: reader.read(wanted, present, ranks).samples)

    def prefetch(self, wanted: Iterable[tuple[SourceReader, ShardRanges, RecordRange]], executor: Executor) -> None:
        """Start to read these ranges of measured sources on other threads, and give up any others."""
        by_name = {range_name(*each): each for each in wanted}
        for name in self._coming.keys() - by_name.keys():
            self._coming.pop(name).cancel()
            self._misses += 1
        # Ranges cannot be foreseen under a weight schedule, or among very long documents.
        if self._misses <= self._hits + 2 * len(by_name):
            for name, (reader, present, coming) in by_name.items():
                if name not in self._coming:
                    self._coming[name] = executor.submit(reader.read, coming, present, None)

    def keep_only(self, names: Iterable[Hashable]) -> None:
        for name in self._entries.keys() - set(names):
            del self._entries[name]

    def sample_indices(self) -> list[np.ndarray]:
        """The indices of all samples that are held."""
        return [(entry.samples if isinstance(entry, Pool) else entry).indices for entry in self._entries.values()]


def range_name(reader: SourceReader, present: ShardRanges, wanted: RecordRange) -> Hashable:
    """What a `PoolCache` calls a range."""
    return reader.slot, present, wanted
