"""A pool: the records whose pieces are mixed with each other, and which of those are done.

It is described by layers. Each takes what the one before has left, adds its own `lots`, cuts all that for its
`seq_len`, and says what is `done`. A piece's key depends on no other record, so neither does that description.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.mixture.packed import pack, unpack_bits, unpack_integers
from hyper_parallel.data.mixture.supply import KEYS, Records

# Every piece with a key `below` this is done, and none from `beyond` on. Between them `bits` tell, shard by shard.
# `spans` are the parts of done pieces that were not delivered after all, as [record id, start, stop].
Done = dict[str, Any]
NOTHING_DONE: Done = {"below": 0, "beyond": 0}
_PAST_ALL = 1 << 62


class Pieces(NamedTuple):
    """Tokens `starts` to `stops` of the pool's `records`."""

    records: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    keys: np.ndarray

    def select(self, which: Any) -> "Pieces":
        return Pieces(*(column[which] for column in self))

    @classmethod
    def concatenate(cls, parts: Sequence["Pieces"]) -> "Pieces":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def frontier_of(done: Done) -> int:
    """The key from which what is left gets spread."""
    return min(done["below"], KEYS - (KEYS >> 20))


class Pool(NamedTuple):
    """The records of all layers, and the pieces of the last, in the order of their keys."""

    records: Records
    pieces: Pieces

    def metadata(self, pieces: Pieces) -> Metadata:
        """A sample's media are all in its first piece."""
        whole = self.records.metadata.select(pieces.records)
        media = {name: getattr(whole, name) for name in ("encoder_cost", "patches", "uncut")}
        first = {name: np.where(pieces.starts == 0, values, 0) for name, values in media.items() if values is not None}
        return replace(whole, tokens=pieces.stops - pieces.starts, **first)

    def describe(self, done: np.ndarray, spans: np.ndarray) -> Done:
        """From a mask over the pieces, and undelivered spans as [spans, 3]."""
        keys = self.pieces.keys
        below = _PAST_ALL if done.all() else int(keys[done.argmin()])
        beyond = max(int(keys[len(done) - 1 - done[::-1].argmax()]) + 1 if done.any() else 0, below)
        described: Done = {"below": below, "beyond": beyond}
        if beyond > below:
            between, shards = self._between(described)
            described |= {"shards": pack(np.stack(np.unique(shards, return_counts=True))), "bits": pack(done[between])}
        return described | ({"spans": pack(spans.T)} if len(spans) else {})

    def done(self, described: Done) -> np.ndarray:
        done = np.zeros(len(self.pieces.keys), bool)
        done[: self.pieces.keys.searchsorted(described["below"])] = True
        if "bits" in described:
            between, shards = self._between(described)
            numbers, counts = unpack_integers(described["shards"], 2)
            kept = np.isin(numbers, shards)
            if not np.array_equal(np.repeat(numbers[kept], counts[kept]), shards):
                raise StateError(
                    "The state's window no longer packs as it did, so the data's lengths or order have changed "
                    "since it was saved. Restore the data, or start a new run."
                )
            done[between] = unpack_bits(described["bits"])[: counts.sum()][np.repeat(kept, counts)]
        return done

    def _between(self, described: Done) -> tuple[np.ndarray, np.ndarray]:
        first, stop = self.pieces.keys.searchsorted([described["below"], described["beyond"]])
        shards = self.records.shards[self.pieces.records[first:stop]]
        order = np.argsort(shards, kind="stable")
        return first + order, shards[order]

    def rest(self, described: Done) -> tuple[Pieces, np.ndarray]:
        """What is not done, with neighbouring pieces joined again, and which of those were joined."""
        left = self.pieces.select(~self.done(described))
        if "spans" in described:
            ids, starts, stops = unpack_integers(described["spans"], 3)
            known = np.isin(ids, self.records.ids)
            order = np.argsort(self.records.ids, kind="stable")
            records = order[self.records.ids.searchsorted(ids[known], sorter=order)]
            keys = np.full(len(records), min(described["below"], described["beyond"]) % _PAST_ALL)
            left = Pieces.concatenate([Pieces(records, starts[known], stops[known], keys), left])
        left = left.select(np.lexsort((left.starts, left.records)))
        begins = np.ones(len(left.records), bool)
        begins[1:] = (left.records[1:] != left.records[:-1]) | (left.starts[1:] != left.stops[:-1])
        ends = np.roll(begins, -1)
        return left.select(begins)._replace(stops=left.stops[ends]), ~ends[begins]


def add_layer(
    below: Pool | None,
    done: Done,
    lots: Sequence[Records],
    seq_len: int,
    splits: Callable[[Metadata], np.ndarray],
    spreads: bool,
) -> Pool:
    """The pool that holds what is left of `below`, and `lots`."""
    records = Records.concatenate([*([] if below is None else [below.records]), *lots])
    first, frontier = 0 if below is None else len(below.records.ids), frontier_of(done)
    tokens = records.metadata.tokens[first:]
    spans = Pieces(np.arange(first, len(records.ids)), np.zeros_like(tokens), tokens, records.keys[first:])
    moves = np.zeros(len(tokens), bool)
    if below is not None:
        left, joined = below.rest(done)
        later = frontier + (spans.keys * (1 - frontier / KEYS)).astype(np.int64)
        spans, moves = Pieces.concatenate([left, spans._replace(keys=later)]), np.concatenate([joined, moves])
    pool = Pool(records, spans)

    split = splits(records.metadata if below is None else pool.metadata(spans))
    if (moves := moves | split).any():
        long = spans.select(moves)
        counts = np.where(split[moves], -(-(long.stops - long.starts) // seq_len), 1)
        numbers, whole = expand_ranges(np.zeros_like(counts), counts), np.repeat(np.arange(len(counts)), counts)
        owners, starts, stops, keys = long.select(whole)
        starts = starts + numbers * seq_len
        stops = np.where(split[moves][whole], np.minimum(stops, starts + seq_len), stops)
        if spreads:
            # Piece j of n falls at random in the j-th n-th of the pool, so what is left of a document is its end.
            chance = (hash_integers(records.ids[owners] + starts, 0) >> np.uint64(24)).view(np.int64) / KEYS
            keys = frontier + ((numbers + chance) / counts[whole] * (KEYS - frontier)).astype(np.int64)
        spans = Pieces.concatenate([spans.select(~moves), Pieces(owners, starts, stops, keys)])
        if not spreads:
            spans = spans.select(np.argsort(spans.records, kind="stable"))
    if (spans.keys[1:] < spans.keys[:-1]).any():
        spans = spans.select(np.argsort(spans.keys, kind="stable"))
    return Pool(records, spans)
