"""A window: the pieces of all sources that are due first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.cursor import SourceCursor
from hyper_parallel.data.windows import Position, Window

_POOLS_A_WINDOW = 32
# A window ends with any source's pass, so that the next pass cannot overtake it. It goes on, where sources repeat,
# if it would have fewer rows than this, which would pack badly.
_FEWEST_ROWS = 32
_MOST_GROWN = 1 << 20  # pieces


def fill(cursors: Sequence[SourceCursor], size: int, repeats: bool, tokens: int = 0) -> np.ndarray:
    """Look ahead until the window's pieces are known. Returns each one's cursor, in the order in which they are due.

    The window grows past `size` to hold about `tokens`, as judged by its first pieces.
    """
    if not cursors:
        return np.empty(0, np.int64)
    if len(cursors) == 1 and not cursors[0].supply.is_measured:
        # What has been read is packed at once, and need not be held.
        cursors[0].look(1 << 62)
        return np.zeros(len(cursors[0].dues), np.int64)
    for cursor in cursors:
        cursor.look(size if len(cursors) == 1 else math.ceil(size * cursor.share) + 16)
    while True:
        dues = np.concatenate([cursor.dues for cursor in cursors])
        short = min(cursors, key=_horizon)
        count = int(np.count_nonzero(dues <= _horizon(short)))
        if count >= size and tokens:
            kept = sum(int(look.kept.sum()) for cursor in cursors for look in cursor.looks)
            size, tokens = max(size, min(tokens * len(dues) // max(kept, 1), _MOST_GROWN)), 0
        if count >= size or (short.ends_pool and not _goes_on(short, cursors, repeats)):
            break
        short.look(size - count if len(cursors) == 1 else min(len(short.dues) + 16, size))
    owners = np.repeat(np.arange(len(cursors)), [len(cursor.dues) for cursor in cursors])
    return (owners if len(cursors) == 1 else owners[np.argsort(dues, kind="stable")])[: min(count, size)]


def _horizon(cursor: SourceCursor) -> float:
    return float(cursor.dues[-1]) if len(cursor.dues) else -math.inf


def _goes_on(short: SourceCursor, cursors: Sequence[SourceCursor], repeats: bool) -> bool:
    if len(short.pools) >= _POOLS_A_WINDOW or short.is_full:
        return False
    if not short.ends_pass:
        return True
    if not repeats or short.next_pass is None or not short.is_spent(short.place) or not short.began_pass:
        return False
    counts = [int(cursor.dues.searchsorted(_horizon(short), "right")) for cursor in cursors]
    tokens = sum(int(look.kept.sum()) for each in zip(cursors, counts, strict=True) for look in each[0].taken(each[1]))
    return tokens < _FEWEST_ROWS * short.setting.leg.seq_len


class Drawn:
    """A window's pieces: tokens from `starts` of the samples `indices`, whose whole lengths are `lengths`.

    after: where the next window starts.  last: it ends the epoch.  used: the lots and pools that it needs.
    """

    def __init__(self, position: Position, cursors: Sequence[SourceCursor], owners: np.ndarray) -> None:
        self._position, self._cursors = position, cursors
        self.counts = np.bincount(owners, minlength=len(cursors)).tolist()
        # Where each piece, taken source by source, stands in the window.
        places = np.argsort(owners, kind="stable") if len(cursors) > 1 else np.arange(len(owners))
        self._places = np.split(places, np.cumsum(self.counts)[:-1])
        self.indices, self.starts, self.lengths = np.empty((3, len(owners)), np.int64)
        parts, self.tokens = [], 0
        for cursor, count, own in zip(cursors, self.counts, self._places, strict=False):
            first = 0
            for look in cursor.taken(count):
                records, stop = cursor.pools[look.pool][0].records, first + len(look.numbers)
                at = own[first:stop] if len(cursors) > 1 else slice(first, stop)
                self.indices[at], self.starts[at] = records.indices[look.pieces.records], look.pieces.starts
                self.lengths[at] = records.metadata.tokens[look.pieces.records]
                parts.append((at, look.metadata))
                first, self.tokens = stop, self.tokens + int(look.kept.sum())
        self.metadata = Metadata.merge(len(owners), parts)
        self.skipped = sum(cursor.errors for cursor in cursors)
        self.used = [name for cursor in cursors for name in cursor.shelf.used]
        self.spreads = any(cursor.supply.spreads for cursor in cursors)
        self.after, self.last = self._after(), False

    def whole_samples(self) -> Window:
        """Those that begin in it."""
        firsts = np.flatnonzero((self.starts == 0) & (self.metadata.tokens > 0))
        metadata = replace(self.metadata, tokens=self.lengths).select(firsts)
        return Window(self.indices[firsts], metadata, self._position, self.after, self.last)

    def coming_pools(self, count: int) -> dict[str, Callable[[], dict[str, Any]]]:
        """`Shelf.loaders` for each source's next few."""
        each = (cursor.shelf.loaders(cursor.coming_lots(count), cursor.setting.leg.seq_len) for cursor in self._cursors)
        return {name: load for loaders in each for name, load in loaders.items()}

    def _after(self) -> Position:
        cursors = self._cursors
        leads = [cursor.place["lead"] + cursor.units(count) for cursor, count in zip(cursors, self.counts, strict=True)]
        # Taking out the progress that all made together leaves how far each is ahead or behind.
        progress = math.fsum(leads)
        sources = {
            cursor.key: {**cursor.position(np.ones(count, bool)), "lead": lead - progress * cursor.share}
            for cursor, count, lead in zip(cursors, self.counts, leads, strict=True)
        }
        return self._moved(sources, self.tokens)

    def _moved(self, sources: dict[str, Position], tokens: int) -> Position:
        before = self._position
        return {**before, "tokens": before["tokens"] + tokens, "sources": {**before["sources"], **sources}}

    def rest(self, done: np.ndarray, spans: np.ndarray, tokens: int) -> Position:
        """The place from which just the other pieces come, and the undelivered `spans` ([piece, start, stop])."""
        sources = {}
        for cursor, places in zip(self._cursors, self._places, strict=False):
            own = spans[np.isin(spans[:, 0], places)]
            own[:, 0] = places.searchsorted(own[:, 0])
            sources[cursor.key] = cursor.position(done[places], own)
        return self._moved(sources, tokens)
