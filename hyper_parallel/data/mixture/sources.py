"""A dataset as the sources that a run draws from. A lone dataset is a blend of one."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.blend.windows import weights_at
from hyper_parallel.data.dataset import Dataset, MeasuredDataset, RecordDataset
from hyper_parallel.data.errors import DataError, EmptySplitError, StateError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.cursor import Setting, SourceCursor
from hyper_parallel.data.mixture.draw import Drawn, fill
from hyper_parallel.data.mixture.leg import Leg
from hyper_parallel.data.mixture.shards import ShardTable
from hyper_parallel.data.mixture.shelf import Cutter
from hyper_parallel.data.mixture.supply import StreamSupply, Supply, open_supply
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.windows import Order, Position, Readers

LONE_NAME = "data"
_IDENTIFIED_EARLY = 256


def orders_itself(dataset: Dataset) -> bool:
    """Whether it has an order of its own, which only version 1 follows."""
    if isinstance(dataset, BlendDataset):
        own = type(dataset).windows is not BlendDataset.windows
        return own or dataset.sharded or any(map(orders_itself, dataset.opened.values()))
    if isinstance(dataset, StreamDataset):
        return type(dataset).windows is not StreamDataset.windows or type(dataset).take is not StreamDataset.take
    is_sized = isinstance(dataset, MeasuredDataset | RecordDataset) and isinstance(dataset, Sized)
    return (
        dataset.gives_rows
        or bool(dataset.first_position)
        or type(dataset).windows is not Dataset.windows
        or not is_sized
    )


class Mixture:
    """A position holds each source's own, `tokens`, which weight schedules follow, and the first pass's `shuffle`.

    A source's key is the name that it had when the run first saw it, or "" for a lone dataset.
    keys: today's, by slot.  absent: what a state has said of the sources that are not open.
    """

    def __init__(self, dataset: Dataset, order: Order, quiet: bool = False) -> None:
        self.dataset, self.order = dataset, order
        self.blend = dataset if isinstance(dataset, BlendDataset) else None
        self.names = list(dataset.source_names) or [LONE_NAME]
        self.keys = list(dataset.source_names) or [""]
        self.absent: dict[str, Any] = {}
        self._supplies: dict[int, Supply] = {}
        for supply in self.supplies.values():
            if supply.exclude and not quiet:
                unknown = supply.excluded(supply.exclusion).unknown
                logger.info("%s.exclude has %s.", supply.option, _entries(len(supply.exclude)))
                if unknown:
                    logger.warning(
                        f"{len(unknown):,} of the entries of {supply.option}.exclude name nothing in its train split, "
                        f"such as {unknown[0] if unknown[0].record else unknown[0].file}. Check them."
                    )

    @property
    def supplies(self) -> dict[str, Supply]:
        """Those of the open sources, by key."""
        opened = {None: self.dataset} if self.blend is None else self.blend.opened
        for name, dataset in opened.items():
            if (slot := 0 if name is None else self.names.index(name)) not in self._supplies:
                self._supplies[slot] = open_supply(dataset, name, slot, self.order.sampler)
        return {self.keys[slot]: self._supplies[slot] for slot in sorted(self._supplies)}

    def name_of(self, key: str) -> str:
        return self.names[self.keys.index(key)] if key in self.keys else self.absent[key]["name"]

    def by_key(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a `Leg` for these weights, by name, and today's data."""
        named = dict(zip(self.keys, self.names, strict=True))
        used = {key: each for key, each in self.supplies.items() if any(value for _, value in weights[named[key]])}
        return {
            "weights": {key: weights[named[key]] for key in used},
            "max_passes": {key: each.max_passes for key, each in used.items() if each.max_passes},
            "shards": {key: each.table.present for key, each in used.items()},
            "excluded": {key: each.exclusion for key, each in used.items() if each.exclude},
        }

    def start(self, epoch: int, previous: Position | None = None) -> Position:
        """An epoch's start. Sources go on from `previous`; without it, all begin again under that epoch's shuffle."""
        if previous is None:
            return {"tokens": 0, "shuffle": epoch, "sources": {}}
        return {**previous, "sources": {key: {**own, "until": None} for key, own in previous["sources"].items()}}

    def _cursors(
        self, position: Position, leg: Leg, cutter: Any = None, readers: Readers | None = None, loaded: Any = None
    ) -> tuple[list[SourceCursor], dict[str, float]]:
        weights, blend = weights_at(leg.weights, position["tokens"]), self.blend
        supplies = self.supplies
        setting = Setting(
            leg,
            cutter,
            readers,
            loaded,
            self.order.window,
            position["shuffle"],
            by_tokens=blend is None or blend.weight_unit == "tokens",
            wants_whole_pass=blend is not None and blend.stopping_strategy == "first_exhausted" and len(weights) > 1,
        )
        return [
            SourceCursor(key, supplies[key], position["sources"].get(key), setting) for key in sorted(weights)
        ], weights

    def has_run_out(self, position: Position, leg: Leg) -> bool:
        """Whether every source in use has reached its `max_passes`."""
        return bool(leg.max_passes) and all(cursor.is_out for cursor in self._cursors(position, leg)[0])

    def passes(self, position: Position, leg: Leg) -> dict[str, tuple[int, float]]:
        """Each source's complete passes, and its size now over that of the pass which it is in."""
        found = {}
        for cursor in self._cursors(position, leg)[0]:
            if cohorts := cursor.place["cohorts"]:
                then, now = (sum(map(cursor.supply.size_of, each)) for each in (cohorts, [{"shards": cursor.present}]))
                found[cursor.key] = cursor.passes(), now / max(then, 1)
        return found

    def draw(
        self,
        position: Position,
        leg: Leg,
        cutter: Callable[[int], Cutter],
        readers: Readers | None,
        loaded: dict[str, Any],
    ) -> Drawn:
        cursors, weights = self._cursors(position, leg, cutter, readers, loaded)
        strategy = "first_exhausted" if self.blend is None else self.blend.stopping_strategy
        ends = any if strategy == "first_exhausted" else all

        def is_over(places: Mapping[str, Position]) -> bool:
            spent = [cursor.is_spent(places[cursor.key]) for cursor in cursors]
            out = [cursor.has_run_out(places[cursor.key]) for cursor in cursors]
            return all(out) or ends(
                is_spent or (is_out and ends is all) for is_spent, is_out in zip(spent, out, strict=True)
            )

        places = {cursor.key: cursor.place for cursor in cursors}
        live = [] if is_over(places) else [cursor for cursor in cursors if not cursor.is_out]
        if strategy != "all_exhausted":
            live = [cursor for cursor in live if not cursor.is_spent(cursor.place)]
        total = math.fsum(weights[cursor.key] for cursor in live)
        for cursor in live:
            cursor.share = weights[cursor.key] / total
        exchanges = not all(cursor.supply.is_measured for cursor in live)
        tokens = 0 if exchanges or leg.regroups < 2 else leg.regroups * leg.global_batch_size * leg.seq_len
        drawn = Drawn(
            position, live, fill(live, self.order.window_size(exchanges), strategy == "all_exhausted", tokens)
        )
        places |= {cursor.key: drawn.after["sources"][cursor.key] for cursor in live}
        drawn.last = is_over(places)
        for cursor in live:
            if cursor.passes(places[cursor.key]["pools"]) > cursor.place["pass"]:
                self._end_pass(cursor)
        return drawn

    def _end_pass(self, cursor: SourceCursor) -> None:
        supply, blend = cursor.supply, self.blend
        if blend is not None and cursor.place["empty"] and not blend.optional:
            raise DataError(
                f"{supply.option} has no record to train on. Check its path and split, or set its weight to 0."
            )
        if isinstance(supply, StreamSupply):
            if blend is not None and supply.name is not None:
                blend.stream_sizes[supply.name] = cursor.place["size"]
            elif not cursor.place["size"] and supply.dataset.shares != (0, 1):
                raise EmptySplitError(
                    f"data.split gives {supply.dataset.split_name} no record. Raise its weight, or add data."
                )

    def identify_raw_files(self) -> None:
        """Now, so that a state can still be made once one is damaged. Thousands wait for the first state."""
        for supply in self.supplies.values():
            has_files = isinstance(supply, StreamSupply) or not (supply.is_measured or supply.table.listing.is_whole)
            if has_files and len(supply.table.listing.names) <= _IDENTIFIED_EARLY:
                _ = supply.table.saved

    def saved(self) -> dict[str, Any]:
        """What a state says of the data, by key."""
        own = {key: {"name": self.name_of(key), **supply.table.saved} for key, supply in self.supplies.items()}
        return dict(sorted({**self.absent, **own}.items()))

    def fingerprints(self, leg: Leg | None = None) -> dict[str, str]:
        """Of the open sources, or of those that a leg uses."""
        used = [supply for key, supply in self.supplies.items() if leg is None or key in leg.weights]
        return {supply.option: supply.table.listing.fingerprint for supply in used}

    def open(self, keys: Iterable[str]) -> None:
        """For a replay: sources that have no weight now."""
        for key in sorted(set(keys) - self.supplies.keys()):
            if key not in self.keys or self.blend is None:
                raise StateError(
                    f"At that step the run drew from {self.name_of(key)}. Give that source, with weight=0."
                )
            self.blend.open(self.name_of(key))
            supply = self.supplies[key]
            supply.table = ShardTable.resume(supply.table.listing, self.absent[key], supply.option)

    def describe_change(self, before: Leg, leg: Leg) -> list[str]:
        """Besides the shards, which `resume` tells of."""

        def shown(name: str, value: Any) -> Any:
            if name == "weights":
                value = {key: points if len(points) > 1 else points[0][1] for key, points in value.items()}
            if name == "excluded":
                value = {key: _entries(count) for key, (count, _) in value.items()}
            if isinstance(value, dict):
                return "{" + ", ".join(f"{self.name_of(key)}: {each}" for key, each in sorted(value.items())) + "}"
            return value

        options = {"seq_len": "seq_len", "global_batch_size": "global_batch_size", "weights": "weights"}
        options |= {"max_passes": "max_passes", "excluded": "exclude"}
        changed = {name: (getattr(before, name), getattr(leg, name)) for name in options}
        return [
            f"{options[name]} {shown(name, old)} -> {shown(name, new)}"
            for name, (old, new) in changed.items()
            if old != new
        ]

    def resume(self, saved: Mapping[str, Any]) -> list[str]:
        """Take up a state's keys and tables, or raise `StateError`. Returns what has changed, in words."""
        supplies = {supply.slot: supply for supply in self.supplies.values()}
        by_name = {own["name"]: key for key, own in saved.items()}
        keys = {slot: by_name[name] for slot, name in enumerate(self.names) if name in by_name}
        notes = []
        for slot, supply in supplies.items():
            unclaimed = [key for key in saved if key not in keys.values() and slot not in keys]
            for key in [key for key in unclaimed if supply.table.listing.shares_content_with(saved[key])][:1]:
                keys[slot] = key
                notes.append(f"{supply.option} goes on from the place of {saved[key]['name']}, whose data it has")
        if not keys:
            raise StateError(
                f"The state was saved with other data: none of its sources ({', '.join(by_name)}) is among today's, "
                "by name or by content. Check the paths, or keep one of them with weight=0."
            )
        tables = {
            slot: ShardTable.resume(supply.table.listing, saved[keys[slot]], supply.option)
            if slot in keys
            else ShardTable(supply.table.listing)
            for slot, supply in supplies.items()
        }
        for slot, name in enumerate(self.names):
            while slot not in keys:
                if name in saved or name in keys.values():
                    name += "'"
                else:
                    keys[slot] = name
        self.keys = [keys[slot] for slot in range(len(self.names))]
        named = dict(zip(self.keys, self.names, strict=True))
        self.absent = {key: {**own, "name": named.get(key, own["name"])} for key, own in saved.items()}
        for slot, table in tables.items():
            supply = supplies[slot]
            supply.table, unit = table, "blocks" if isinstance(supply, StreamSupply) else "records"
            notes += [
                f"{supply.option} has {len(numbers):,} {'shard' if len(numbers) == 1 else 'shards'} {change}, "
                f"with {int(table.sizes[numbers].sum()):,} {unit}"
                for change, numbers in (("removed", table.removed), ("appended", table.appended))
                if numbers
            ]
        return notes


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"
