"""One source's cursor, on its way through a window.

A piece is due when its source reaches the piece's middle: at `(units before it + half its own) / share`.
Only sums, products and quotients of floats are used, which round alike on every machine.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.logger import global_rank, warn_once
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.leg import Leg, from_ranges, to_ranges
from hyper_parallel.data.mixture.pool import NOTHING_DONE, Pieces, Pool, frontier_of
from hyper_parallel.data.mixture.shelf import Cutter, Shelf, first_layer
from hyper_parallel.data.mixture.supply import KEYS, Lot, SizedSupply, Supply
from hyper_parallel.data.windows import EXCHANGE_WINDOW, Position, Readers, count_skipped

# The records in a pool where lengths are known, which a blend's sources share by weight, and the least for one.
# A larger source is read pool after pool, which bounds the start and the memory. So does the cap on split pieces.
POOL_RECORDS, _LEAST_MEASURED = 1 << 18, 1 << 12
_POOL_PIECES, _PROBED_RECORDS = 1 << 20, 1024
_LEAST_READ = 64
# The raw bytes that a window reads, which sources share by weight, and the least share of them.
WINDOW_BYTES, _LEAST_SHARE = 256 << 20, 1 / 64
_FRESH = {"pass": -1, "cohorts": [], "pools": [], "lead": 0.0, "until": None, "skipped": 0, "size": 0, "empty": False}


@dataclass(frozen=True)
class Setting:
    """What all sources of one window share. `loaded` keeps lots and pools for the windows that follow."""

    leg: Leg
    cutter: Callable[[int], Cutter]
    readers: Readers | None
    loaded: dict[str, Any]
    window: int | None
    first_shuffle: int
    by_tokens: bool
    wants_whole_pass: bool


class Look(NamedTuple):
    """Some of the coming pieces of the cursor's `pool`-th pool, by their `numbers` in it."""

    pool: int
    numbers: np.ndarray
    pieces: Pieces
    metadata: Metadata
    kept: np.ndarray


class SourceCursor:
    """A source's place. `saved` is never changed.

    pass, cohorts: the last pass that has begun, and what of it is in no pool yet.  pools: those that are not done.
    lead: the units that it is ahead of its share.  until: the passes after which it is spent, in this epoch.
    skipped, size, empty: the bad records and all records that the pass has had, and whether none was of use.
    """

    def __init__(self, key: str, supply: Supply, saved: Position | None, setting: Setting) -> None:
        self.key, self.supply, self.setting = key, supply, setting
        self.present, self._cap = setting.leg.shards[key], setting.leg.max_passes.get(key, math.inf)
        self.place: dict[str, Any] = {**_FRESH, "shards": self.present, **(saved or {})}
        self.place["pools"] = [self._recut(pool) for pool in self.place["pools"]]
        if self.place["shards"] != self.present:
            self._take_in_shards()
        if self.place["until"] is None:
            waits = setting.wants_whole_pass and not self.is_between_passes
            self.place["until"] = self.passes() + 1 + waits
        self.share, self.errors, self.began_pass = 1.0, 0, self.is_between_passes
        self.looks: list[Look] = []
        self.dues = np.empty(0)
        self.pools: list[tuple[Pool, np.ndarray]] = []
        self.shelf = Shelf(key, supply, self.present, setting.cutter, setting.readers, setting.loaded)
        self._units, self._waiting = np.empty(0, np.int64), np.empty(0, np.int64)

    def _recut(self, pool: dict[str, Any]) -> dict[str, Any]:
        last, seq_len = pool["layers"][-1], self.setting.leg.seq_len
        if last["seq_len"] == seq_len and "spans" not in last["done"]:
            return pool
        return {**pool, "layers": [*pool["layers"], {"seq_len": seq_len, "lots": [], "done": NOTHING_DONE}]}

    def _take_in_shards(self) -> None:
        """Appended shards join the pass. One that was in it before, and was removed, waits for the next."""
        place, supply, present = self.place, self.supply, from_ranges(self.present)
        before, place["shards"] = set(from_ranges(place["shards"])), self.present
        gone = sorted({number for cohort in place["cohorts"] for number in from_ranges(cohort["shards"])} - {*present})
        new = [number for number in present if number not in before]
        new = [number for number, is_twin in zip(new, supply.table.twins(new, gone), strict=True) if not is_twin]
        if not new or (self.is_between_passes and not self.is_out):
            return
        left, cohort = sum(self._left()), self._cohort(to_ranges(new), len(place["cohorts"]))
        if supply.is_measured and supply.spreads and place["pools"]:
            *earlier, pool = place["pools"]
            pooled = sum(lot["stop"] - lot["start"] for layer in pool["layers"] for lot in layer["lots"])
            pooled *= 1 - max(frontier_of(layer["done"]) for layer in pool["layers"]) / KEYS
            if count := min(round(supply.left(cohort, self._part) * pooled / (pooled + left)), POOL_RECORDS):
                layer = {"seq_len": self.setting.leg.seq_len, "lots": [{**cohort, "stop": count}], "done": NOTHING_DONE}
                place["pools"] = [*earlier, {**pool, "layers": [*pool["layers"], layer]}]
                cohort = {**cohort, "start": count}
        place["cohorts"] = [*place["cohorts"], cohort]

    def _cohort(self, shards: list[list[int]], number: int) -> Lot:
        name = f"{self.key} +{number}" if number else self.key
        cohort = {"shards": shards, "name": name, "epoch": self.setting.first_shuffle + self.place["pass"]}
        return {**cohort, "start": self.supply.begin(cohort)}

    @property
    def _part(self) -> float:
        return max(min(self._cap - self.place["pass"], 1), 0)

    def _left(self) -> list[int]:
        return [self.supply.left(cohort, self._part) for cohort in self.place["cohorts"]]

    def passes(self, pools: list[Any] | None = None) -> int:
        """Those that are complete, with these pools left."""
        pools = self.place["pools"] if pools is None else pools
        return pools[0]["pass"] if pools else self.place["pass"] + (not any(self._left()))

    @property
    def is_between_passes(self) -> bool:
        return not self.place["pools"] and not any(self._left())

    @property
    def is_out(self) -> bool:
        return self.passes() >= self._cap

    def has_run_out(self, position: Position) -> bool:
        return self.passes(position["pools"]) >= self._cap

    def is_spent(self, position: Position) -> bool:
        return self.passes(position["pools"]) >= position["until"]

    @property
    def ends_pass(self) -> bool:
        """Whether all of a pass has been looked at."""
        pools, seen = self.place["pools"], len(self.pools)
        if not seen or len(self._waiting):
            return False
        return pools[seen]["pass"] != pools[seen - 1]["pass"] if seen < len(pools) else not any(self._left())

    @property
    def next_pass(self) -> int | None:
        """The one after the pool that was looked at last, if the source may have it."""
        following = self.place["pools"][len(self.pools) - 1]["pass"] + 1
        return following if following < self._cap else None

    @property
    def ends_pool(self) -> bool:
        return not len(self._waiting)

    @property
    def is_full(self) -> bool:
        """Whether the pool that was looked at last holds all the bytes that one may."""
        layers = self.place["pools"][len(self.pools) - 1]["layers"] if self.pools else ()
        return any("full" in lot for layer in layers for lot in layer["lots"])

    def look(self, count: int) -> None:
        """At up to `count` more pieces, in the next pool if this one has none."""
        if not len(self._waiting):
            if len(self.pools) == len(self.place["pools"]):
                self._open_pool()
            layers = self.place["pools"][len(self.pools)]["layers"]
            pool = self.shelf.pool(layers)
            self.pools.append((pool, done := pool.done(layers[-1]["done"])))
            self._waiting = np.flatnonzero(~done)
        pool, leg = self.pools[-1][0], self.setting.leg
        numbers, self._waiting = self._waiting[:count], self._waiting[count:]
        pieces = pool.pieces.select(numbers)
        metadata = pool.metadata(pieces)
        if self.key in leg.excluded:
            excluded = self.supply.excluded(leg.excluded[self.key]).hold(pool.records.addresses[pieces.records])
            kept_columns = {name: values * ~excluded for name, values in vars(metadata).items() if values is not None}
            metadata = replace(metadata, **kept_columns)
        kept = self.setting.cutter(leg.seq_len).kept_tokens(metadata)
        self.looks.append(Look(len(self.pools) - 1, numbers, pieces, metadata, kept))
        self.place["empty"] = self.place["empty"] and not kept.any()
        # An empty record costs one unit, or a source of them would never fall due again.
        units = np.maximum(kept, 1)
        if not self.setting.by_tokens:
            whole = pool.records.metadata.tokens[pieces.records]
            units = np.where(whole > 0, (pieces.stops - pieces.starts) / np.maximum(whole, 1), 1)
        self._units = np.concatenate([self._units, units])
        self.dues = (self.place["lead"] + (np.cumsum(self._units) - self._units / 2)) / self.share

    def _open_pool(self) -> None:
        place, supply = self.place, self.supply
        if not any(self._left()):
            place |= {"pass": place["pass"] + 1, "skipped": 0, "size": 0, "empty": True}
            place["cohorts"] = [self._cohort(self.present, 0)]
        left, cohorts, lots = self._left(), list(place["cohorts"]), []
        if not supply.spreads:
            left = [size if not any(left[:number]) else 0 for number, size in enumerate(left)]
        wanted = self._pool_size(left)
        for number, size in enumerate(left):
            if size:
                count = -(-wanted * size // sum(left))
                room = WINDOW_BYTES * max(self.share, _LEAST_SHARE) * size / sum(left)
                lot, taken = self.shelf.take(cohorts[number], count, room)
                lots.append(lot)
                if taken.is_full and global_rank() == 0:
                    warn_once(
                        f"{supply.option} has large records, so windows end at about {WINDOW_BYTES >> 20} MiB "
                        "and shuffle fewer than packing.window. To shuffle more, store the tokens with task=prepare."
                    )
                cohorts[number] = {**cohorts[number], "start": lot["stop"]}
                is_repeat = place["pass"] >= place["until"]
                place["skipped"] = count_skipped(
                    supply.dataset, place["skipped"], taken.errors, self.setting.readers, quiet=is_repeat
                )
                place["size"], self.errors = place["size"] + taken.size, self.errors + len(taken.errors)
        layers = first_layer(lots, self.setting.leg.seq_len)
        place |= {"cohorts": cohorts, "pools": [*place["pools"], {"pass": place["pass"], "layers": layers}]}

    def _pool_size(self, left: list[int]) -> int:
        supply, window, seq_len = self.supply, self.setting.window, self.setting.leg.seq_len
        if not supply.is_measured:
            window = window or EXCHANGE_WINDOW
            most = max(math.ceil(window * self.share), min(window, _LEAST_READ))
            return min(most, sum(left)) if isinstance(supply, SizedSupply) else most
        assert isinstance(supply, SizedSupply)
        most = max(math.ceil(max(POOL_RECORDS, window or 0) * self.share), _LEAST_MEASURED)
        if max(left) > _PROBED_RECORDS:
            probed = supply.probe(self.place["cohorts"][left.index(max(left))], self.present, _PROBED_RECORDS)
            more = int((probed.tokens[self.setting.cutter(seq_len).splits(probed)] // seq_len).sum())
            most = min(most, max(_POOL_PIECES * len(probed.tokens) // max(more, 1), _PROBED_RECORDS))
        # Pools of one size, so that the last is no narrower than the others.
        return -(-sum(left) // -(-sum(left) // most))

    def coming_lots(self, count: int) -> list[Lot]:
        """Those of up to `count` further pools of this pass, if pools stay as large as they are."""
        cohorts, pools, lots = self.place["cohorts"], self.place["pools"], list[Lot]()
        if self.supply.is_measured and len(cohorts) == 1 and pools:
            last, start, left = pools[-1]["layers"][0]["lots"][0], cohorts[0]["start"], self._left()[0]
            for remaining in range(-(-left // (last["stop"] - last["start"])), 0, -1)[:count]:
                size = -(-left // remaining)
                lots.append({**cohorts[0], "start": start, "stop": start + size})
                start, left = start + size, left - size
        return lots

    def taken(self, count: int) -> Iterator[Look]:
        """The first `count` pieces that were looked at."""
        for look in self.looks:
            if count >= len(look.numbers):
                yield look
            elif count > 0:
                some = slice(count)
                yield Look(
                    look.pool, look.numbers[some], look.pieces.select(some), look.metadata.select(some), look.kept[some]
                )
            count -= len(look.numbers)

    def units(self, count: int) -> float:
        return float(np.cumsum(self._units[:count])[-1]) if count else 0.0

    def position(self, done: np.ndarray, spans: np.ndarray | None = None) -> Position:
        """With a mask over the first pieces, and undelivered spans of those as [piece, start, stop]."""
        spans = np.empty((0, 3), np.int64) if spans is None else spans
        masks = [before.copy() for _, before in self.pools]
        left: list[list[np.ndarray]] = [[spans[:0]] for _ in self.pools]
        first = 0
        for look in self.taken(len(done)):
            stop = first + len(look.numbers)
            masks[look.pool][look.numbers[done[first:stop]]] = True
            own = spans[(spans[:, 0] >= first) & (spans[:, 0] < stop)]
            own[:, 0] = self.pools[look.pool][0].records.ids[look.pieces.records[own[:, 0] - first]]
            left[look.pool].append(own)
            first = stop
        pools = []
        for described, (pool, _), mask, parts in zip(self.place["pools"], self.pools, masks, left, strict=False):
            if len(own := np.concatenate(parts)) or not mask.all():
                *lower, top = described["layers"]
                pools.append({**described, "layers": [*lower, {**top, "done": pool.describe(mask, own)}]})
        return {**self.place, "pools": pools + self.place["pools"][len(self.pools) :]}
