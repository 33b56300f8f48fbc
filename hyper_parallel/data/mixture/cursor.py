"""One source's cursor, on its way through a window.

Sources are merged by virtual time. A piece is due when its source reaches the piece's middle, which is at
`(credit + units before it + half its own) / share`. Units are tokens or samples, as the weights count them.
Only sums, products and quotients of floats are used, which round alike on every machine.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.logger import global_rank, logger, warn_once
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.fim import expected_markers
from hyper_parallel.data.mixture.pool import Pool, PoolCache, PoolPieces, SplitPolicy, cut_pool, range_name
from hyper_parallel.data.mixture.pool_size import POOL_RECORDS, PoolSizer
from hyper_parallel.data.mixture.position import (
    EVERY_RECORD,
    Cut,
    PhaseSettings,
    PoolPosition,
    RecordRange,
    ShardGroup,
    ShardRanges,
    SourcePosition,
    from_ranges,
    to_ranges,
)
from hyper_parallel.data.mixture.readers import KEYS, PoolSamples, ReadRange, SourceReader
from hyper_parallel.data.mixture.rule_change import begin_sweep
from hyper_parallel.data.mixture.sized_reader import SizedReader
from hyper_parallel.data.transform import SkipLimit
from hyper_parallel.data.windows import ReadingGroup

# The raw bytes that a window reads on the exchange route, which sources share by weight.
WINDOW_BYTES = 256 << 20
_MIN_SHARE_OF_BYTES = 1 / 64
_WARNED_RECORDS = 10
# A pass of more records has its tokens estimated from this many.
_COUNTED_RECORDS = 1 << 20


@dataclass(frozen=True)
class DrawContext:
    """What all sources of one window share.

    ranks: those that share the reading on the exchange route.
    policy: gives the planner for a row length.
    window: `packing.window`, if it is set.
    by_tokens: weights count tokens, and not samples.
    needs_whole_pass: a pass that began in an earlier epoch does not end this one.
    """

    settings: PhaseSettings
    policy: Callable[[int], SplitPolicy]
    ranks: ReadingGroup | None
    cache: PoolCache
    window: int | None
    first_shuffle: int
    first_record: int
    by_tokens: bool
    needs_whole_pass: bool


class Lookahead(NamedTuple):
    """Some of the coming pieces of a cursor's `pool`-th pool. `numbers` are their places among that pool's pieces."""

    pool: int
    numbers: np.ndarray
    pieces: PoolPieces
    metadata: Metadata
    kept_tokens: np.ndarray


class SourceCursor:
    """Looks at a source's coming pieces, and says where the source stands once some of them are delivered.

    position: the saved one, with the pools that have been opened since. Looking marks no piece as done.
    pools: those that it has looked into, each with the mask of the pieces that were done before.
    due, piece_units: the virtual time and the units of each piece that it has looked at.
    share: its part of the window, which the caller sets before the first look.
    begins_pass: it stood between two passes when the window began.
    used: the names of the cache entries that it has needed.
    """

    sizer_type = PoolSizer
    # The most records of appended shards that join a pool which is open.
    max_added_records = POOL_RECORDS

    def __init__(
        self, key: str, reader: SourceReader, saved: SourcePosition | None, part: tuple[int, int], context: DrawContext
    ) -> None:
        self.key, self.reader, self.part, self.context = key, reader, part, context
        self.present = context.settings.shards[key]
        self.max_passes = context.settings.max_passes.get(key, math.inf)
        self.fim_rate = context.settings.fim[key].rate if key in context.settings.fim else 0.0
        self.rule = context.settings.rules.get(key, EVERY_RECORD)
        self.position = saved or SourcePosition(self.present)
        if (pools := tuple(map(self._cut_for_today, self.position.pools))) != self.position.pools:
            self.position = self.position._replace(pools=pools)
        if self.position.pools and not self.position.unread and any(self.rule):
            # A migration has made one pool of the whole pass.
            whole = self.position.pools[-1].cuts[0].ranges[0]
            self.position = self.position._replace(unread=(RecordRange(whole.group, count_records(whole)),))
        if self.position.shards != self.present:
            self._take_in_shards()
        if self._is_rule_new:
            self.position = self.position._replace(pass_size=0)
        self._size_last_pass()
        if not self.position.pools:
            self._follow_rule()
        self.begins_pass = self._is_between_passes(self.position)
        if self.position.epoch_end is None:
            self._begin_epoch()
        self.share, self.bad_records = 1.0, 0
        self.pools: list[tuple[Pool, np.ndarray]] = []
        self.lookaheads: list[Lookahead] = []
        self.used: list[Hashable] = []
        self.due = np.empty(0)
        self.piece_units, self._waiting = np.empty(0, np.int64), np.empty(0, np.int64)

    def _begin_epoch(self) -> None:
        waits = self.context.needs_whole_pass and not self.begins_pass
        # Sizes of streams are estimates, whose error must not carry over into a burst at the next epoch's start.
        credit = 0.0 if self.context.settings.by_size else self.position.credit
        self.position = self.position._replace(epoch_end=self.passes(self.position) + 1 + waits, credit=credit)

    def _cut_for_today(self, pool: PoolPosition) -> PoolPosition:
        """Add a cut to a pool if the row length or the rate of `fim` has changed."""
        last = pool.cuts[-1]
        if (last.seq_len, last.fim_rate) == (self.context.settings.seq_len, self.fim_rate):
            return pool
        return pool._replace(cuts=(*pool.cuts, self._new_cut()))

    def _new_cut(self, *ranges: RecordRange) -> Cut:
        return Cut(self.context.settings.seq_len, ranges, fim_rate=self.fim_rate)

    @property
    def _is_rule_new(self) -> bool:
        return any(each.group.rule != self.rule for each in self.position.unread)

    def _follow_rule(self) -> None:
        """Begin a new sweep if `where` or `repeats` has changed. This reads the open pools.

        A pass that has just ended is taken up again, unless the source is about to begin its next.
        """
        position = self.position
        if not self._is_rule_new:
            return
        is_waiting = self.has_run_out(position) or self.is_exhausted(position) or not position.records
        if is_waiting or not self._is_between_passes(position):
            self.position = begin_sweep(self.reader, position, list(map(self.load_pool, position.pools)), self.rule)

    def _take_in_shards(self) -> None:
        """Appended shards join the pass. One that was in this pass before, and was removed, waits for the next."""
        position, reader, present = self.position, self.reader, from_ranges(self.present)
        self.position = position._replace(shards=self.present, pass_size=0)
        before = set(from_ranges(position.shards))
        gone = sorted({number for each in position.unread for number in from_ranges(each.group.shards)} - {*present})
        new = [number for number in present if number not in before]
        new = [number for number, is_back in zip(new, reader.table.same_content(new, gone), strict=True) if not is_back]
        if not new or (self._is_between_passes(position) and not self.has_run_out(position)):
            return
        unread, pools = self._begin_group(to_ranges(new), len(position.unread)), position.pools
        if reader.is_measured and reader.is_shuffled and pools:
            # The open pool gets its share of them, so that they are mixed in at once.
            pooled, left = self._estimate_records_left(pools[-1]), sum(self._count_unread(position))
            added = reader.count_unread(unread, self._fraction_to_read(position))
            if count := min(round(added * pooled / (pooled + left)), self.max_added_records):
                cut = self._new_cut(unread._replace(stop=count))
                pools = (*pools[:-1], pools[-1]._replace(cuts=(*pools[-1].cuts, cut)))
                unread = unread._replace(start=count)
        self.position = self.position._replace(unread=(*position.unread, unread), pools=pools)

    def _estimate_records_left(self, pool: PoolPosition) -> float:
        """The records left in a pool of a measured and shuffled source, judged by how far each cut has come."""
        left = 0.0
        for cut in pool.cuts:
            passed = (min(cut.progress.below, KEYS) + min(cut.progress.beyond, KEYS)) / (2 * KEYS)
            left = (left + sum(map(count_records, cut.ranges))) * (1 - passed)
        return max(left, 1)

    def _begin_group(self, shards: ShardRanges, number: int) -> RecordRange:
        name = self.key + f" +{number}" * bool(number) + f" part {self.part[0]}" * (self.part[1] > 1)
        epoch = self.context.first_shuffle + self.position.pass_number
        unread = self.reader.begin(ShardGroup(shards, name, epoch, part=self.part, rule=self.rule))
        return unread._replace(start=self.context.first_record) if self.context.first_record and not epoch else unread

    def _fraction_to_read(self, position: SourcePosition) -> float:
        """How many of the current pass's records `max_passes` allows. Where its tokens are known, they decide."""
        fraction = max(min(self.max_passes - position.pass_number, 1), 0)
        return math.ceil(fraction) if position.pass_size else fraction

    def _size_last_pass(self) -> None:
        """Count the tokens of a measured source's pass, if `max_passes` ends within it."""
        position, reader, seq_len = self.position, self.reader, self.context.settings.seq_len
        if position.pass_size or position.pass_start is None or not 0 < self.max_passes - position.pass_number < 1:
            return
        if not (reader.is_measured and isinstance(reader, SizedReader)):
            return
        size = 0
        for unread in position.unread:
            if records := len(reader.span(unread.group)):
                whole = RecordRange(unread.group._replace(rule=self.rule, earlier=()), 0)
                first, count = reader.preview(whole, self.present, _COUNTED_RECORDS)
                kept = self.context.policy(seq_len).kept_tokens(first)
                size += (int(kept.sum()) + expected_markers(kept, seq_len, self.fim_rate)) * records // count
        self.position = position._replace(pass_size=size)

    def _count_tokens_of_new_pass(self, is_like_last: bool) -> None:
        """Note where it begins. A source that is not measured takes its size from a like pass before it."""
        before = self.position.pass_start if is_like_last else None
        start = self.position.tokens + sum(int(seen.kept_tokens.sum()) for seen in self.lookaheads)
        size = 0 if before is None or self.reader.is_measured else start - before
        if not self.context.first_record:
            self.position = self.position._replace(pass_start=start, pass_size=size)
            self._size_last_pass()

    def _count_unread(self, position: SourcePosition) -> list[int]:
        return [self.reader.count_unread(each, self._fraction_to_read(position)) for each in position.unread]

    def _is_between_passes(self, position: SourcePosition) -> bool:
        return not position.pools and not any(self._count_unread(position))

    def passes(self, position: SourcePosition) -> int:
        """How many passes are complete at a position."""
        if position.pools:
            return position.pools[0].pass_number
        return position.pass_number + self._is_between_passes(position)

    def has_run_out(self, position: SourcePosition) -> bool:
        """Whether it has reached its `max_passes`."""
        return self.passes(position) >= self.max_passes or position.tokens_left(self.max_passes) <= 0

    def is_exhausted(self, position: SourcePosition) -> bool:
        """Whether it has completed the pass that this epoch asks of it."""
        return position.epoch_end is not None and self.passes(position) >= position.epoch_end

    def is_absent(self, position: SourcePosition) -> bool:
        """Whether a sharded order leaves this rank no record of the source."""
        if self.part[1] == 1:
            return False
        found_none = position.pass_number >= 0 and not position.records and self._is_between_passes(position)
        return found_none or not self.reader.span(ShardGroup(self.present, "", 0, part=self.part))

    @property
    def is_at_pool_end(self) -> bool:
        """Whether it has looked at all of the last pool that it looked into."""
        return not len(self._waiting)

    @property
    def is_at_pass_end(self) -> bool:
        """Whether it has looked at all of a pass."""
        pools, seen = self.position.pools, len(self.pools)
        if not seen or len(self._waiting):
            return False
        if seen < len(pools):
            return pools[seen].pass_number != pools[seen - 1].pass_number
        return not any(self._count_unread(self.position))

    @property
    def may_begin_next_pass(self) -> bool:
        """Whether `max_passes` allows one after the pass that it is looking into."""
        return self.position.pools[len(self.pools) - 1].pass_number + 1 < self.max_passes

    def is_pass_shorter_than(self, rows: int) -> bool:
        """Whether the last pool that it looked into is a whole pass, cut only once, of fewer than so many rows."""
        (pool, _), cuts = self.pools[-1], self.position.pools[len(self.pools) - 1].cuts
        is_whole_pass = len(cuts) == 1 and len(pool.samples.ids) >= self.position.records
        return is_whole_pass and pool.tokens < rows * self.context.settings.seq_len

    @property
    def is_at_byte_limit(self) -> bool:
        """Whether the last pool that it looked into holds all the bytes that a window may read."""
        cuts = self.position.pools[len(self.pools) - 1].cuts if self.pools else ()
        return any(each.is_full for cut in cuts for each in cut.ranges)

    @property
    def may_meet_copies(self) -> bool:
        """Whether its next pool may hold copies of records that it has looked at."""
        return self.position.pools[len(self.pools) - 1].ends_window

    def enter_pool(self) -> int:
        """Go into the next pool if the last one has no more pieces. Returns how many pieces wait there."""
        if not len(self._waiting):
            number = len(self.pools)
            if not number and self.position.pools:
                self._follow_rule()
            if number == len(self.position.pools):
                self._open_pool()
            pools = list(self.position.pools)
            pool, (*earlier, last) = self.load_pool(pools[number]), pools[number].cuts
            if last.tokens != pool.tokens:
                pools[number] = pools[number]._replace(cuts=(*earlier, last._replace(tokens=pool.tokens)))
                self.position = self.position._replace(pools=tuple(pools))
            pool, done = pool.resumed(last.progress)
            self.pools.append((pool, done))
            (self._waiting,) = (~done).nonzero()
        return len(self._waiting)

    def look(self, count: int) -> None:
        """Look at up to `count` more pieces of the pool that it is in."""
        pool = self.pools[-1][0]
        numbers, self._waiting = self._waiting[:count], self._waiting[count:]
        is_contiguous = len(numbers) and numbers[-1] - numbers[0] + 1 == len(numbers)
        pieces = pool.pieces.select(slice(numbers[0], numbers[-1] + 1) if is_contiguous else numbers)
        metadata = self._describe(pool, pieces)
        kept = self.context.policy(self.context.settings.seq_len).kept_tokens(metadata)
        self.lookaheads.append(Lookahead(len(self.pools) - 1, numbers, pieces, metadata, kept))
        if self.position.is_empty and kept.any():
            self.position = self.position._replace(is_empty=False)
        if self.context.by_tokens:
            # An empty record costs one unit, or a source of them would never fall due again.
            units = np.maximum(kept, 1)
        else:
            whole = pool.samples.metadata.tokens[pieces.samples]
            units = np.where(whole > 0, (pieces.stops - pieces.starts) / np.maximum(whole, 1), 1)
        self.piece_units = np.concatenate([self.piece_units, units])
        self.due = (self.position.credit + (self.piece_units.cumsum() - self.piece_units / 2)) / self.share

    def _describe(self, pool: Pool, pieces: PoolPieces) -> Metadata:
        return pool.metadata(pieces)

    def _open_pool(self) -> None:
        if not any(self._count_unread(self.position)):
            following = self.position.pass_number + 1
            is_like_last = not (self._is_rule_new or any(each.group.earlier for each in self.position.unread))
            self.position = self.position._replace(pass_number=following, records=0, bad_records=0, is_empty=True)
            self.position = self.position._replace(unread=(self._begin_group(self.present, 0),))
            self._count_tokens_of_new_pass(is_like_last)
        left, unread, ranges = self._count_unread(self.position), list(self.position.unread), []
        if not self.reader.is_shuffled:
            left = [size if not any(left[:number]) else 0 for number, size in enumerate(left)]
        policy, window = self.context.policy(self.context.settings.seq_len), self.context.window
        sizer = self.sizer_type(self.reader, self.present, policy, self.share, self.part[1], window)
        counts, pool = sizer.plan(self.position, left)
        for number, size in enumerate(left):
            if size:
                max_bytes = WINDOW_BYTES * max(self.share, _MIN_SHARE_OF_BYTES) / self.part[1] * size / sum(left)
                read = self._read(unread[number], counts[number], max_bytes)
                self._count_records(read)
                ranges.append(read.range)
                unread[number] = read.rest
        pool = pool._replace(cuts=(self._new_cut(*ranges),))
        self.position = self.position._replace(unread=tuple(unread), pools=(*self.position.pools, pool))

    def _read(self, unread: RecordRange, count: int, max_bytes: float) -> ReadRange:
        cache, reader = self.context.cache, self.reader
        if reader.is_measured:
            rest = unread._replace(start=unread.start + count)  # type: ignore[operator]
            wanted = unread._replace(stop=rest.start)
            samples = cache.samples(reader, self.present, wanted, None)
            return ReadRange(wanted, samples, len(samples.ids), (), rest)
        read = reader.read(unread, self.present, self.context.ranks, count, max_bytes)
        cache.get(range_name(reader, self.present, read.range), lambda: read.samples)
        if read.range.is_full and global_rank() == 0:
            warn_once(
                f"{reader.option} has large records, so windows end at about {WINDOW_BYTES >> 20} MiB "
                "and shuffle fewer than packing.window. To shuffle more, store the tokens with task=prepare."
            )
        return read

    def _count_records(self, read: ReadRange) -> None:
        """Add a range to the pass's counts. Past the limit on bad records, every rank raises the same error."""
        position, errors = self.position, read.errors
        if errors:
            skips = SkipLimit(self.reader.dataset.max_skipped)
            if not skips.allows(position.bad_records + len(errors)):
                raise skips.refusal(errors[max(skips.limit - position.bad_records, 0)])
            is_repeat = position.pass_number >= (position.epoch_end or 0)
            if self.context.ranks is not None and self.context.ranks.rank == 0 and not is_repeat:
                for error in errors[: max(_WARNED_RECORDS - position.bad_records, 0)]:
                    logger.warning("Skipped %s", error)
        self.bad_records += len(errors)
        self.position = position._replace(
            records=position.records + read.records, bad_records=position.bad_records + len(errors)
        )

    def load_pool(self, position: PoolPosition) -> Pool:
        """A pool's samples and pieces, from the cache if they are there."""
        *earlier, last = position.cuts
        name = self.reader.slot, self.present, *earlier, last.seq_len, last.ranges, last.fim_rate
        ranges = [each for cut in position.cuts for each in cut.ranges]
        self.used += [name, *(range_name(self.reader, self.present, each) for each in ranges)]

        def make() -> Pool:
            cache, ranks = self.context.cache, self.context.ranks
            before = self.load_pool(position._replace(cuts=tuple(earlier))) if earlier else None
            added = [cache.samples(self.reader, self.present, each, ranks) for each in last.ranges]
            return self._cut_pool(position, before, added)

        return self.context.cache.get(name, make)

    def _cut_pool(self, position: PoolPosition, before: Pool | None, added: list[PoolSamples]) -> Pool:
        return cut_pool(position, before, added, self.reader, self.context.policy(position.cuts[-1].seq_len))

    def coming_ranges(self, count: int) -> Iterator[RecordRange]:
        """The ranges of up to `count` further pools of this pass, if pools stay as large as the last one."""
        unread, pools = self.position.unread, self.position.pools
        if self.reader.is_measured and len(unread) == 1 and pools and not unread[0].group.chooses:
            start, left = unread[0].start, self._count_unread(self.position)[0]
            assert isinstance(start, int)
            for remaining in range(-(-left // count_records(pools[-1].cuts[0].ranges[0])), 0, -1)[:count]:
                size = -(-left // remaining)
                yield unread[0]._replace(start=start, stop=start + size)
                start, left = start + size, left - size

    def first_pieces(self, count: int) -> Iterator[Lookahead]:
        """The first `count` pieces that it has looked at."""
        for seen in self.lookaheads:
            if count >= len(seen.numbers):
                yield seen
            elif count > 0:
                some = slice(count)
                columns = seen.numbers[some], seen.pieces.select(some), seen.metadata.select(some)
                yield Lookahead(seen.pool, *columns, seen.kept_tokens[some])
            count -= len(seen.numbers)

    def position_after(self, done: np.ndarray, spans: np.ndarray | None = None) -> SourcePosition:
        """Where it stands once some of its first pieces are done.

        done: a mask over those pieces.
        spans: the parts of done pieces that were not delivered, as [spans, 3]: the piece's number, start and stop.
        """
        masks = [before.copy() for _, before in self.pools]
        undelivered: list[list[np.ndarray]] = [[] for _ in self.pools]
        first = 0
        for seen in self.lookaheads:
            stop = first + len(seen.numbers)
            masks[seen.pool][seen.numbers[done[first:stop].nonzero()]] = True
            if spans is not None and len(own := spans[(spans[:, 0] >= first) & (spans[:, 0] < stop)]):
                own[:, 0] = self.pools[seen.pool][0].samples.ids[seen.pieces.samples[own[:, 0] - first]]
                undelivered[seen.pool].append(own)
            first = stop
        still_open = []
        for position, (pool, _), mask, parts in zip(self.position.pools, self.pools, masks, undelivered, strict=False):
            if parts or not mask.all():
                *earlier, last = position.cuts
                progress = pool.describe(mask, np.concatenate(parts) if parts else np.empty((0, 3), np.int64))
                still_open.append(position._replace(cuts=(*earlier, last._replace(progress=progress))))
        return self.position._replace(pools=(*still_open, *self.position.pools[len(self.pools) :]))


def count_records(measured: RecordRange) -> int:
    """The number of records in a range of a source that has a length."""
    return measured.stop - measured.start  # type: ignore[operator]
