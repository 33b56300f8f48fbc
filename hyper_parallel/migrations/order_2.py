"""States of version 2. Its order differed from today's in the size of its pools, and in the keys of their pieces."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.cursor import SourceCursor, count_records
from hyper_parallel.data.mixture.encoding import from_json
from hyper_parallel.data.mixture.pool import Pool, PoolCache, PoolPieces, random_keys, split_spans
from hyper_parallel.data.mixture.pool_size import PoolSizer
from hyper_parallel.data.mixture.position import (
    Cut,
    PhaseSettings,
    PoolPosition,
    Position,
    Progress,
    RecordRange,
    ShardGroup,
    SourcePosition,
)
from hyper_parallel.data.mixture.readers import KEYS, PoolSamples, SourceReader
from hyper_parallel.data.mixture.sources import Mixture
from hyper_parallel.data.mixture.weights import constant
from hyper_parallel.data.windows import ReadingGroup
from hyper_parallel.distributed_data.phases import Change, History
from hyper_parallel.distributed_data.planner import Samples
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.state import BegunStep, Cursor
from hyper_parallel.distributed_data.window_planner import PlannedWindow
from hyper_parallel.migrations.undelivered import OldWindow, OpenPool, replay

_POOL_RECORDS, _MIN_POOL_RECORDS = 1 << 18, 1 << 12
_ABOVE_ALL_KEYS = 1 << 62


class _OldSizer(PoolSizer):
    max_pieces = 1 << 20

    def _max_records(self) -> int:
        return max(math.ceil(max(_POOL_RECORDS, self.window or 0) * self.share), _MIN_POOL_RECORDS)


class _OldCursor(SourceCursor):
    sizer_type = _OldSizer
    max_added_records = _POOL_RECORDS

    def _cut_for_today(self, pool: PoolPosition) -> PoolPosition:
        """Pieces that were delivered only in part made a new cut too."""
        last, seq_len = pool.cuts[-1], self.context.settings.seq_len
        if last.seq_len == seq_len and last.progress.spans is None:
            return pool
        return pool._replace(cuts=(*pool.cuts, Cut(seq_len)))

    def _size_last_pass(self) -> None:
        """A fraction of a pass went by records."""
        self.position = self.position._replace(pass_start=None, pass_size=0)

    def is_pass_shorter_than(self, rows: int) -> bool:
        """A window that began within a pass ended with it, however short that was."""
        return False

    def _estimate_records_left(self, pool: PoolPosition) -> float:
        records = sum(count_records(each) for cut in pool.cuts for each in cut.ranges)
        return records * (1 - max(_frontier(cut.progress) for cut in pool.cuts) / KEYS)

    def _describe(self, pool: Pool, pieces: PoolPieces) -> Metadata:
        """An excluded document counted as an empty one."""
        metadata = pool.metadata(pieces)
        if (exclusion := self.context.settings.excluded.get(self.key)) is None:
            return metadata
        is_kept = ~self.reader.excluded(exclusion).hold(pool.samples.addresses[pieces.samples])
        return replace(metadata, **{name: own * is_kept for name, own in vars(metadata).items() if own is not None})

    def _cut_pool(self, position: PoolPosition, before: Pool | None, added: list[PoolSamples]) -> Pool:
        """Piece j of n fell at random in the j-th n-th of the keys that the cut before had not passed."""
        seq_len, is_shuffled = position.cuts[-1].seq_len, self.reader.is_shuffled
        samples = PoolSamples.concatenate(added if before is None else [before.samples, *added])
        spans = PoolPieces.of_whole(samples, 0 if before is None else len(before.samples.ids))
        moves, frontier = np.zeros(len(spans.keys), bool), 0
        if before is not None:
            frontier = _frontier(position.cuts[-2].progress)
            left, were_joined = _remainder(before, position.cuts[-2].progress)
            spans = spans._replace(keys=frontier + (spans.keys * (1 - frontier / KEYS)).astype(np.int64))
            spans, moves = PoolPieces.concatenate([left, spans]), np.concatenate([were_joined, moves])
        policy = self.context.policy(seq_len)
        is_long = policy.splits(Pool(samples, spans).metadata(spans)) & policy.takes_pieces(is_shuffled)
        if (moves := moves | is_long).any():
            counts = np.where(is_long, -(-(spans.stops - spans.starts) // seq_len), 1)[moves]
            pieces, numbers = split_spans(spans.select(moves), counts, seq_len)
            if is_shuffled:
                fractions = (numbers + random_keys(samples.ids, pieces, 0) / KEYS) / np.repeat(counts, counts)
                pieces = pieces._replace(keys=frontier + (fractions * (KEYS - frontier)).astype(np.int64))
            spans = PoolPieces.concatenate([spans.select(~moves), pieces])
            if not is_shuffled:
                spans = spans.select(np.argsort(spans.samples, kind="stable"))
        return Pool(samples, spans.by_key())


def _frontier(progress: Progress) -> int:
    return min(progress.below, KEYS - (KEYS >> 20))


def _remainder(pool: Pool, progress: Progress) -> tuple[PoolPieces, np.ndarray]:
    """`Pool.remainder` with its old keys, and which of its spans were joined from several."""
    left = pool.pieces.select(~pool.done(progress))
    spans = pool.undelivered_spans(progress)
    keys = np.full(len(spans.keys), min(progress.below, progress.beyond) % _ABOVE_ALL_KEYS)
    left = PoolPieces.concatenate([spans._replace(keys=keys), left])
    left = left.select(np.lexsort((left.starts, left.samples)))
    begins = np.ones(len(left.samples), bool)
    begins[1:] = (left.samples[1:] != left.samples[:-1]) | (left.starts[1:] != left.stops[:-1])
    ends = np.roll(begins, -1)
    return left.select(begins)._replace(stops=left.stops[ends]), ~ends[begins]


class OldMixture(Mixture):
    """Draws the windows of version 2."""

    cursor_type = _OldCursor

    def _fit_to_pool(self, cursor: SourceCursor, size: int) -> int:
        return size


def read_history(changes: list[dict[str, Any]]) -> History:
    """Each stored change held the settings that it had set."""
    history, values = [], dict[str, Any]()
    for change in changes:
        values |= change
        fields = {name: values[name] for name in PhaseSettings._fields if name in values}
        settings = from_json(PhaseSettings, fields | {"grouped_steps": values["regroups"], "by_size": False})
        history.append(Change(change["step"], change["tokens"], settings))
    return tuple(history)


def _read_source(reader: SourceReader, saved: dict[str, Any]) -> SourcePosition:
    """A stored position, whose pools still have their old cuts."""

    def read_range(lot: dict[str, Any]) -> RecordRange:
        group = from_json(ShardGroup, {name: lot[name] for name in ("shards", "name", "epoch")})
        ends = {"group": None, "start": lot["start"], "stop": lot.get("stop"), "is_full": "full" in lot}
        return from_json(RecordRange, ends)._replace(group=reader.begin(group).group)

    def read_cut(layer: dict[str, Any]) -> Cut:
        return Cut(layer["seq_len"], tuple(map(read_range, layer["lots"])), progress=Progress(**layer["done"]))

    return SourcePosition(
        tuple((first, stop) for first, stop in saved["shards"]),
        saved["pass"],
        tuple(map(read_range, saved["cohorts"])),
        tuple(PoolPosition(pool["pass"], tuple(map(read_cut, pool["layers"]))) for pool in saved["pools"]),
        saved["lead"],
        saved["until"],
        saved["size"],
        saved["skipped"],
        saved["empty"],
    )


class SecondOrder:
    """Migrates positions of version 2. `mixture` has taken up the state's sources."""

    def __init__(self, mixture: OldMixture, schedule: Schedule, samples: Samples, ranks: ReadingGroup | None) -> None:
        self._mixture, self._schedule, self._samples, self._ranks = mixture, schedule, samples, ranks
        self._cache = PoolCache()
        self._pools: list[OpenPool] = []
        # The number of each open pool, by its source's key and its first ranges.
        self._numbers: dict[tuple[str, Any], int] = {}

    def migrate(self, cursor: Cursor, window: dict[str, Any]) -> tuple[Position, BegunStep | None, dict[str, Any]]:
        """Also returns the stored positions of the sources that are not open."""
        saved, readers = window["start" if cursor.micro_batch or not window["rest"] else "rest"], self._mixture.readers
        sources = {key: _read_source(readers[key], own) for key, own in saved["sources"].items() if key in readers}
        self._after, begun = Position((sources,), saved["tokens"], saved["shuffle"]), None
        if cursor.micro_batch:
            settings, keys = cursor.history[-1].settings, self._mixture.keys
            begun = replay(self._windows(settings), self._pools, cursor, settings, self._schedule, self._samples, keys)
        # What the replayed windows have left comes again, so the sources keep the credit that they had before them.
        credits = {key: own.credit for key, own in sources.items()}
        migrated = {
            key: self._with_uncut_pools(key, own)._replace(credit=credits.get(key, 0.0))
            for key, own in self._after.parts[0].items()
        }
        tokens = cursor.total + sum(begun.tokens.values()) if begun else saved["tokens"]
        closed = {key: own for key, own in saved["sources"].items() if key not in readers}
        return Position((migrated,), tokens, saved["shuffle"]), begun, closed

    def migrate_source(self, key: str, saved: dict[str, Any]) -> list[SourcePosition]:
        """The position of a source that was not open when its state was migrated."""
        return [self._with_uncut_pools(key, _read_source(self._mixture.readers[key], saved))]

    def _windows(self, settings: PhaseSettings) -> Iterator[OldWindow]:
        mixture, is_last = self._mixture, False
        while not is_last:
            window = mixture.draw(self._after, settings, self._ranks, self._cache)
            self._after, is_last = window.after, window.ends_epoch
            pools, places = np.empty((2, len(window.lengths)), np.int64)
            for cursor, at, seen, samples in window.walk():
                pools[at] = self._number_of(cursor.key, cursor.position.pools[seen.pool], samples)
                places[at] = seen.pieces.samples
            planner = self._schedule.order.planner_in(mixture).resized(settings.seq_len)
            plan = PlannedWindow.of(window, planner, self._samples)
            yield OldWindow(window.pieces, plan.placed, pools, places)

    def _number_of(self, key: str, position: PoolPosition, samples: PoolSamples) -> int:
        ranges = tuple(each for cut in position.cuts for each in cut.ranges)
        if (key, ranges) not in self._numbers:
            self._numbers[key, ranges] = len(self._pools)
            self._pools.append(OpenPool(position.pass_number, ranges, samples))
        return self._numbers[key, ranges]

    def _with_uncut_pools(self, key: str, position: SourcePosition) -> SourcePosition:
        mixture = self._mixture
        alone = dict.fromkeys(mixture.names, constant(0)) | {mixture.name_of(key): constant(1)}
        settings = self._schedule.order.phase_schedule.at(0)._replace(**mixture.source_settings(alone))
        ((cursor,),) = mixture.cursors(mixture.start(0), settings, self._ranks, self._cache)
        for old in position.pools:
            pool = cursor.load_pool(old)
            left = np.column_stack(pool.remainder(old.cuts[-1].progress)[:3])
            self._pools[self._number_of(key, old, pool.samples)].left.append(left)
        own = (self._pools[number].position() for (owner, _), number in self._numbers.items() if owner == key)
        return position._replace(pools=tuple(filter(None, own)))
