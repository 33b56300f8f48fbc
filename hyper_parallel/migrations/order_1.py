"""States of version 1, whose order drew whole records into windows, and began all sources again with each epoch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.hashing import derive_seed, shuffled_order
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.position import RecordRange, ShardGroup, SourcePosition
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.sources import Mixture
from hyper_parallel.data.mixture.stream_reader import StreamReader
from hyper_parallel.data.mixture.weights import weights_at
from hyper_parallel.data.online.lanes import share_among
from hyper_parallel.data.windows import DIRECT_WINDOW, EXCHANGE_WINDOW, ReadingGroup, Window
from hyper_parallel.distributed_data.planner import Planner, Samples
from hyper_parallel.distributed_data.window_planner import pack_parts
from hyper_parallel.migrations.undelivered import OldWindow, OpenPool, whole_spans

_PROBED_RECORDS = 32
# Where lengths were guessed, a window was filled in rounds that halved down to this part of it.
_LAST_ROUND = 16
_FIRST_GUESSES = 4


class _Taken(NamedTuple):
    """The samples of `size` records in their old order. Each has its record's number, its pool and its place there."""

    indices: np.ndarray
    metadata: Metadata
    records: np.ndarray
    pools: np.ndarray
    places: np.ndarray
    size: int = 0

    def select(self, which: np.ndarray) -> "_Taken":
        return _Taken(self.indices[which], self.metadata.select(which), *(own[which] for own in self[2:5]))

    @classmethod
    def concatenate(cls, parts: Sequence["_Taken"]) -> "_Taken":
        none, firsts = np.empty(0, np.int64), np.cumsum([0, *(part.size for part in parts)])
        return cls(
            np.concatenate([none, *(part.indices for part in parts)]),
            Metadata.concatenate([part.metadata for part in parts]),
            np.concatenate([none, *(part.records + first for part, first in zip(parts, firsts, strict=False))]),
            np.concatenate([none, *(part.pools for part in parts)]),
            np.concatenate([none, *(part.places for part in parts)]),
            int(firsts[-1]),
        )


class OldSource:
    """One rank's part of a source, or all of it, on its way through an epoch.

    passes, at: its complete passes in this epoch, and the records that it has read of the next.
    lanes, turn: for a stream within a pass, its place in each lane, and the lane that gets the next odd record.
    """

    def __init__(
        self,
        reader: SourceReader,
        part: tuple[int, int],
        epoch: int,
        saved: Mapping[str, Any],
        pools: list[OpenPool],
        ranks: ReadingGroup | None,
    ) -> None:
        """It adds the pools that it reads to `pools`."""
        self.reader, self.part, self.epoch, self._pools, self._ranks = reader, part, epoch, pools, ranks
        self.is_lone, self.is_stream = reader.name is None, isinstance(reader, StreamReader)
        self.size = len(reader.span(self.group(0)))
        # A lone dataset has had a pass in each epoch. How many a blend's source had in earlier ones is not known.
        self.first_pass = epoch if self.is_lone else 0
        self.bad_records: int = saved.get("skipped", 0)
        if self.is_stream:
            stream = saved if self.is_lone else saved.get("stream") or {}
            self.passes, self.at, self.turn = saved.get("passes", 0), stream.get("at", 0), stream.get("turn", 0)
            self.lanes = [place and tuple(place) for place in stream.get("lanes", ())]
        elif self.is_lone:
            self.passes, self.at = (0, saved["at"]) if saved["at"] < self.size else (1, 0)
        else:
            self.passes, self.at = divmod(saved.get("records", 0), max(self.size, 1))
        # Each pool that it has read, with where it stood before.
        self._read: list[tuple[SourcePosition, OpenPool]] = []

    def group(self, passes: int) -> ShardGroup:
        (part, parts), name = self.part, self.reader.name
        name = f"shard {part}" * (parts > 1) if name is None else f"{passes} {part} {name}"
        return ShardGroup(self.reader.table.present, name, self.epoch, part=self.part)

    def _place(self) -> SourcePosition:
        first = self.first_pass
        position = SourcePosition(self.reader.table.present, first + self.passes - 1, epoch_end=first + 1)
        if not self.at:
            # A rank's part whose last pass had no records would count as empty, and never be read again.
            return position._replace(records=self.size if first + self.passes else 0)
        unread = RecordRange(self.group(self.passes), tuple(self.lanes) if self.is_stream else self.at)
        counts = {"records": self.at, "bad_records": 0 if self.passes else self.bad_records}
        return position._replace(pass_number=first + self.passes, unread=(unread,), **counts)

    def position(self) -> tuple[SourcePosition, list[OpenPool]]:
        """Where it stands, and its open pools. Those at the end of which nothing was delivered count as unread."""
        position, read = self._place(), list(self._read)
        while read and read[-1][1].untouched().all():
            position = read.pop()[0]
        return position, [pool for _, pool in read]

    def take(self, count: int) -> _Taken:
        """Up to `count` more records of its current pass."""
        reader, group, before = self.reader, self.group(self.passes), self._place()
        if self.is_stream:
            wanted, addresses = self._read_lanes(group, count)
        else:
            wanted = RecordRange(group, self.at, min(self.at + count, self.size))
            addresses = [(0, index) for index in self.indices(self.passes, self.at, wanted.stop).tolist()]  # type: ignore[arg-type]
        if not addresses and not self.is_stream:
            return _Taken.concatenate([])
        read = reader.read(wanted, reader.table.present, self._ranks)
        samples, places = read.samples, np.arange(len(read.samples.ids))
        records = places
        if not reader.is_measured:
            numbers = {address: number for number, address in enumerate(addresses)}
            records = np.array([numbers[group, place] for group, place in samples.addresses.tolist()], np.int64)
            places = np.argsort(records, kind="stable") if self.is_stream else places
        pool = OpenPool(self.first_pass + self.passes, (wanted,), samples)
        self._read.append((before, pool))
        self._pools.append(pool)

        self.at, self.bad_records = self.at + len(addresses), self.bad_records + len(read.errors)
        if not any(self.lanes) if self.is_stream else self.at == self.size:
            self.passes, self.at, self.turn = self.passes + 1, 0, 0
        pools = np.full(len(places), len(self._pools) - 1)
        described = samples.indices[places], samples.metadata.select(places), records[places]
        return _Taken(*described, pools, places, len(addresses))

    def indices(self, passes: int, start: int, stop: int) -> np.ndarray:
        """The records at these positions of a pass, in a source that has a length."""
        group = self.group(passes)
        positions = self.reader.sampler.indices(np.arange(start, stop), self.size, self.epoch, group.name)
        return self.reader.span(group).start + np.asarray(positions, np.int64)

    def _read_lanes(self, group: ShardGroup, count: int) -> tuple[RecordRange, list[tuple[int, int]]]:
        """Move a stream on. Returns the range that it passed, and its records' addresses in their old order."""
        reader, sampler, ranks = self.reader, self.reader.sampler, self._ranks
        assert isinstance(reader, StreamReader) and ranks is not None
        start = tuple(self.lanes) if self.at else reader.begin(group).start
        order, self.lanes, addresses = reader.lane_order(group, reader.table.present), list(start), list[Any]()  # type: ignore[arg-type]
        while len(addresses) < count and any(self.lanes):
            in_turn = np.roll(np.arange(len(self.lanes)), -self.turn).tolist()
            live, wanted = [lane for lane in in_turn if self.lanes[lane]], count - len(addresses)
            self.turn = live[wanted % len(live)]
            for reading in reader.dataset.lanes.read_round(order, self.lanes, share_among(wanted, live), ranks):
                addresses += [(record.file, record.place) for _, record in reading.records]
        if sampler.shuffles:
            goes_to = shuffled_order(len(addresses), derive_seed(sampler.seed, group.name, self.epoch, self.at))
            addresses = [addresses[number] for number in np.argsort(goes_to).tolist()]
        return RecordRange(group, start, tuple(self.lanes)), addresses


class _Draw:
    """A blend's source within one window. A record was due at `(lead + units before it + half its own) / share`.

    records, units: those that it has given in this epoch.
    spent: it has run out in this epoch. `ran_out_at` says when, if that was in this window.
    """

    def __init__(self, source: OldSource, share: float, saved: Mapping[str, Any] | None, order: "FirstOrder") -> None:
        self.source, self.share, self._order = source, share, order
        self.guesses = order.by_tokens and not source.reader.is_measured
        saved = saved or {"records": 0, "units": 0, "spent": not (source.is_stream or source.size), "lead": None}
        self.records, self.units, self.spent = saved["records"], saved["units"], saved["spent"]
        self.ran_out_at: float | None = None
        self.drawn: list[tuple[_Taken, np.ndarray]] = []
        phase = derive_seed(source.reader.sampler.seed, source.reader.name, source.epoch, "lead") / 2**63 - 0.5
        self.lead = phase * self.mean_units() if saved["lead"] is None else saved["lead"]

    @property
    def is_live(self) -> bool:
        return not self.spent or (self._order.repeats and self.records > 0)

    def mean_units(self) -> float:
        if self.records:
            return self.units / self.records
        units = self._coming_units(_PROBED_RECORDS, 1.0)
        return float(units.sum()) / len(units) if len(units) else 1.0

    def preview(self, count: int) -> np.ndarray:
        """When the next `count` records are due. There are fewer where the source ends."""
        return self._due(self._coming_units(count, self.mean_units() if self.guesses else 1.0))

    def _coming_units(self, count: int, guess: float) -> np.ndarray:
        source, count = self.source, self._available(count)
        if self.guesses or not self._order.by_tokens:
            return np.full(count, guess)
        size, stop, parts = source.size, self.records + count, [np.empty(0, np.int64)]
        for passes in range(self.records // size, -(-stop // size)) if size else ():
            parts.append(source.indices(passes, max(self.records - passes * size, 0), min(stop - passes * size, size)))
        return np.maximum(self._order.planner.kept_tokens(source.reader.dataset.metadata(np.concatenate(parts))), 1)

    def _due(self, units: np.ndarray) -> np.ndarray:
        return (self.lead + (np.cumsum(units) - units / 2)) / self.share

    def _available(self, count: int) -> int:
        source = self.source
        return (
            count
            if source.is_stream or (self._order.repeats and source.size)
            else min(count, source.size - self.records)
        )

    def take(self, count: int) -> int:
        """Draw up to `count` records, and return how many there were."""
        source, before = self.source, self.records
        if source.is_stream:
            while self.is_live and self.records < before + count:
                passes = source.passes
                self._add(source.take(before + count - self.records), source.passes > passes)
            return self.records - before
        first_pass = 0 if self.spent else min(count, source.size - before)
        for wanted in filter(None, (first_pass, self._available(count) - first_pass)):
            parts, ends_pass = [source.take(wanted)], self.records + wanted == source.size
            while wanted := wanted - parts[-1].size:
                parts.append(source.take(wanted))
            self._add(_Taken.concatenate(parts), ends_pass)
        return self.records - before

    def _add(self, taken: _Taken, ends_pass: bool) -> None:
        units = np.ones(taken.size, np.int64)
        if self._order.by_tokens:
            kept = np.bincount(taken.records, self._order.planner.kept_tokens(taken.metadata), taken.size)
            units = np.maximum(kept.astype(np.int64), 1)
        due = self._due(units)
        self.drawn.append((taken, due[taken.records]))
        self.records, self.units = self.records + taken.size, self.units + int(units.sum())
        self.lead += int(units.sum())
        if not self.spent:
            self.spent = ends_pass
            if ends_pass and self.records:
                self.ran_out_at = float(due[-1]) if taken.size else self.lead / self.share


class FirstOrder:
    """Draws the windows of version 1 from a state's position on.

    sources: by part and key.
    pools: all that they have read.
    """

    def __init__(
        self,
        mixture: Mixture,
        planner: Planner,
        values: Mapping[str, Any],
        samples: Samples,
        ranks: ReadingGroup | None,
    ) -> None:
        self.mixture, self.planner, self.samples, self.ranks = mixture, planner, samples, ranks
        self._values, self._position, settings = values, values["window"], values["settings"]
        self.strategy = settings.get("data.stopping_strategy")
        self.by_tokens, self.repeats = settings.get("data.weight_unit") == "tokens", self.strategy == "all_exhausted"
        self.pools: list[OpenPool] = []
        saved = self._position["parts"] if mixture.blend else [{"": self._position}] * mixture.parts
        self.sources = [
            {
                key: OldSource(reader, (part, mixture.parts), values["epoch"], own.get(key, {}), self.pools, ranks)
                for key, reader in mixture.readers.items()
            }
            for part, own in enumerate(saved)
        ]

    def windows(self) -> Iterator[OldWindow]:
        for parts in self._blend_windows() if self.mixture.blend else self._lone_windows():
            taken, bounds = _Taken.concatenate(parts), np.cumsum([0, *(len(part.indices) for part in parts)]).tolist()
            pieces = Window(taken.indices, taken.metadata)
            placed = pack_parts(pieces, taken.metadata.tokens, bounds, self.planner, self.samples)
            yield OldWindow(pieces, placed, taken.pools, taken.places)

    def _lone_windows(self) -> Iterator[list[_Taken]]:
        sources = [part[""] for part in self.sources]
        count = max(self._values["settings"]["packing.window"] // len(sources), 1)
        while not all(source.passes for source in sources):
            yield [_Taken.concatenate([] if source.passes else [source.take(count)]) for source in sources]

    def _blend_windows(self) -> Iterator[list[_Taken]]:
        """A window that had begun holds the weights and the size that it was drawn with."""
        position, readers = self._position, self.mixture.readers
        tokens, saved, ended = position["tokens"], [dict(own) for own in position["parts"]], set(position["ended"])
        weights, size = position.get("weights"), position.get("size")
        while len(ended) < len(saved):
            weights = weights or weights_at(self._values["layout"]["the blend's weights"], tokens)
            is_measured = all(readers[name].is_measured for name in weights)
            size = (
                size
                or self._values["settings"]["packing.window"]
                or (DIRECT_WINDOW if is_measured else EXCHANGE_WINDOW)
            )
            total, parts = math.fsum(weights.values()), []
            for part, sources in enumerate(self.sources):
                names = () if part in ended else sorted(weights)
                draws = [_Draw(sources[name], weights[name] / total, saved[part].get(name), self) for name in names]
                end = self._fill(draws, max(size // len(saved), 1))
                parts.append(self._merge([entry for draw in draws for entry in draw.drawn], end))
                _settle([draw for draw in draws if draw.is_live])
                saved[part] |= dict(zip(names, map(vars, draws), strict=True))
                ended |= set() if end is None else {part}
            tokens += sum(int(self.planner.kept_tokens(part.metadata).sum()) for part in parts)
            weights = size = None
            yield parts

    def _fill(self, draws: list[_Draw], size: int) -> float | None:
        """Draw `size` records. If the epoch ends among them, return when."""
        left = size
        while True:
            live = [draw for draw in draws if draw.is_live]
            ends = [draw.ran_out_at for draw in draws if draw.ran_out_at is not None]
            if self.strategy == "first_exhausted" and ends:
                return min(ends)
            if all(draw.spent for draw in draws):
                return max(ends, default=math.inf) if self.repeats else math.inf
            if not left:
                return None
            is_guessing = len(live) > 1 and any(draw.guesses for draw in live)
            count = min(left, max(left // 2, size // _LAST_ROUND, 1)) if is_guessing else left
            for draw, share in zip(live, _apportion(live, count, is_guessing), strict=True):
                left -= draw.take(share) if share else 0

    def _merge(self, drawn: list[tuple[_Taken, np.ndarray]], end: float | None) -> _Taken:
        """The samples that are due by `end`, in that order. The others stay undelivered."""
        taken = _Taken.concatenate([each for each, _ in drawn])
        due = np.concatenate([np.empty(0), *(times for _, times in drawn)])
        is_late = due > (math.inf if end is None else end)
        for number in np.unique(taken.pools[is_late]).tolist():
            pool = self.pools[number]
            pool.left.append(whole_spans(pool.samples, taken.places[is_late & (taken.pools == number)]))
        order = np.argsort(due, kind="stable")
        return taken.select(order[~is_late[order]])


def _apportion(draws: list[_Draw], count: int, is_guessing: bool) -> list[int]:
    """How many of the `count` records that are due first belong to each source."""
    previews = [draw.preview(count) for draw in draws]
    owners = np.repeat(np.arange(len(draws)), list(map(len, previews)))
    owners = owners[np.argsort(np.concatenate(previews), kind="stable")[:count]]
    for number, draw in enumerate(draws):
        # A guess from a few records was trusted for only as many more.
        if is_guessing and draw.guesses:
            beyond = np.flatnonzero(owners == number)[max(draw.records, _FIRST_GUESSES) :]
            owners = owners[: beyond[0]] if len(beyond) else owners
    return np.bincount(owners, minlength=len(draws)).tolist()


def _settle(draws: list[_Draw]) -> None:
    """Take out the progress that all sources made together, which leaves how far each is ahead or behind."""
    if draws:
        progress = math.fsum(draw.lead for draw in draws) / math.fsum(draw.share for draw in draws)
        for draw in draws:
            draw.lead -= progress * draw.share
