"""What a pass still owes of each record, after its `where` or `repeats` has changed.

A sweep goes once through a shuffle of all records under one rule, and passes over those that the rule does not choose.
A change of rule ends the sweep and begins another, under a new shuffle. The state keeps where each ended sweep stopped
and what it had read but not delivered. From that and its rule follows how often it delivered any token, so the new
sweep gives each token only as often as today's rule still asks for.

A record may have been delivered in part, so the counting goes by spans of a record. A place in a record is its
sample's number there, times `_SAMPLE`, plus a place in that sample.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.data.mixture.encoding import pack, unpack_integers
from hyper_parallel.data.mixture.position import ShardGroup

_SAMPLE, _MAX_SAMPLES = 1 << 36, 1 << 24
_END = _SAMPLE * _MAX_SAMPLES


class SweptRecords(NamedTuple):
    """What an ended sweep did with some records.

    copies: how many of each its rule asked for.
    keys: what `Sweep.undelivered` calls each.
    has_read: takes a copy's number and the places of some of the records, and says which of those copies it had read.
    """

    copies: np.ndarray
    keys: np.ndarray
    has_read: Callable[[int, np.ndarray], np.ndarray]


class OwedSpans(NamedTuple):
    """Spans that cover some records, in order, and the copies of each that a sweep is to give."""

    records: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    copies: np.ndarray

    def of_copy(self, numbers: np.ndarray) -> "OwedSpans":
        """The spans that belong to one copy of each record, which has that number. Neighbouring ones are joined."""
        own = OwedSpans(*(column[self.copies > numbers[self.records]] for column in self))
        begins = np.ones(len(own.records), bool)
        begins[1:] = (own.records[1:] != own.records[:-1]) | (own.starts[1:] != own.stops[:-1])
        firsts = np.flatnonzero(begins)
        copies = np.maximum.reduceat(own.copies, firsts)
        return OwedSpans(own.records[firsts], own.starts[firsts], own.stops[np.roll(begins, -1)], copies)

    def in_samples(self, records: np.ndarray, numbers: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For samples with these records, numbers in them and lengths: the sample of each span, and [spans, 2]."""
        known, wanted = records * _MAX_SAMPLES + numbers, self.records * _MAX_SAMPLES
        firsts = known.searchsorted(wanted + self.starts // _SAMPLE)
        counts = known.searchsorted(wanted + (self.stops - 1) // _SAMPLE, "right") - firsts
        samples = expand_ranges(firsts, counts)
        starts, stops = (np.repeat(each, counts) - numbers[samples] * _SAMPLE for each in (self.starts, self.stops))
        spans = np.stack([np.maximum(starts, 0), np.minimum(stops, tokens[samples])], axis=1)
        is_kept = (spans[:, 0] < spans[:, 1]) | (starts <= 0)
        return samples[is_kept], spans[is_kept]


def count_owed(group: ShardGroup, swept: Sequence[SweptRecords], copies: np.ndarray) -> OwedSpans:
    """What a group's sweep is to give of some records, of which its rule asks for `copies` in a pass."""
    left = [_find_undelivered(sweep.undelivered, own.keys) for sweep, own in zip(group.earlier, swept, strict=True)]
    # Every span that was left undelivered cuts its record at both ends. A cut is known by its record and its rank.
    edges = np.unique(np.concatenate([[0], *(column for _, *columns in left for column in columns)]))
    ends = [[records * len(edges) + edges.searchsorted(each) for each in columns] for records, *columns in left]
    cuts = np.unique(np.concatenate([np.arange(len(copies)) * len(edges), *(each for own in ends for each in own)]))
    records, starts = cuts // len(edges), edges[cuts % len(edges)]

    given, passes = np.zeros(len(cuts), np.int64), 1
    for sweep, own, (opening, closing) in zip(group.earlier, swept, ends, strict=True):
        asked = own.copies[records].astype(np.int64)
        owed, which = asked * passes - given, np.arange(len(cuts))
        for number in range(owed.max(initial=0)):
            which = which[owed[which] > number]
            given[which] += own.has_read(number, records[which])
        opened, closed = (np.bincount(cuts.searchsorted(each), minlength=len(cuts)) for each in (opening, closing))
        given += asked * sweep.older_passes - np.cumsum(opened - closed)
        passes += sweep.older_passes
    stops = np.where(np.roll(starts, -1) > 0, np.roll(starts, -1), _END)
    return OwedSpans(records, starts, stops, copies[records].astype(np.int64) * passes - given)


def write_undelivered(
    keys: np.ndarray, numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray, tokens: np.ndarray
) -> str | None:
    """`Sweep.undelivered` for spans of samples, from their records' keys, their numbers in those, and their lengths."""
    # A span that reaches its sample's end is written without that length, which would not compress.
    places = numbers * _SAMPLE + np.stack([starts, np.where(stops == tokens, _SAMPLE, stops)])
    order = np.lexsort((places[0], keys))
    return pack(np.vstack([np.diff(keys[order], prepend=0), places[:, order]])) if len(keys) else None


@lru_cache(maxsize=32)
def _read_undelivered(text: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    steps, starts, stops = np.empty((3, 0), np.int64) if text is None else unpack_integers(text, 3)
    return np.cumsum(steps), starts, stops


def _find_undelivered(text: str | None, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The undelivered spans of the records with these keys: each one's place among those, its start and its stop."""
    known, starts, stops = _read_undelivered(text)
    firsts = known.searchsorted(keys)
    counts = known.searchsorted(keys, "right") - firsts
    found = expand_ranges(firsts, counts)
    return np.repeat(np.arange(len(keys)), counts), starts[found], stops[found]


def delay_of_copy(number: int) -> float:
    """The share of a sweep by which a copy follows the first, going round at the end: 0, 1/2, 1/4, 3/4, 1/8 and so on.

    However many copies a record has, no two are closer than half of what an even spacing would give.
    """
    return int(f"{number:b}"[::-1], 2) / (1 << number.bit_length())
