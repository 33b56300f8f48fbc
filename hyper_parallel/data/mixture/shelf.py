"""A source's lots and pools, made from their descriptions and kept for the windows that follow."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.leg import Ranges
from hyper_parallel.data.mixture.pool import NOTHING_DONE, Pool, add_layer
from hyper_parallel.data.mixture.supply import Lot, Records, Supply
from hyper_parallel.data.windows import Readers, Taken


class Cutter(Protocol):
    """What a planner will do with samples."""

    seq_len: int
    strategy: str

    def kept_tokens(self, metadata: Metadata) -> np.ndarray: ...

    def splits(self, metadata: Metadata) -> np.ndarray: ...


def first_layer(lots: list[Lot], seq_len: int) -> list[dict[str, Any]]:
    return [{"seq_len": seq_len, "lots": lots, "done": NOTHING_DONE}]


@dataclass(frozen=True)
class Shelf:
    """`loaded` holds those of all sources, by name. `used` names the ones that this source has asked for."""

    key: str
    supply: Supply
    present: Ranges
    cutter: Callable[[int], Cutter]
    readers: Readers | None
    loaded: dict[str, Any]
    used: list[str] = field(default_factory=list)

    def _name(self, described: Any) -> str:
        return json.dumps([self.key, self.present, described])

    def take(self, cohort: Lot, count: int, room: float) -> tuple[Lot, Taken]:
        """A cohort's next lot: `count` records, up to `room` bytes. Collective."""
        if self.supply.is_measured:
            records = self._records(lot := {**cohort, "stop": cohort["start"] + count})
            return lot, Taken(records.indices, records.metadata, np.arange(len(records.ids)), len(records.ids))
        records, taken, stop = self.supply.read(cohort, self.present, self.readers, count, room)
        lot = {**cohort, "stop": stop} | ({"full": True} if taken.is_full else {})
        self.loaded[self._name(lot)] = records
        return lot, taken

    def _records(self, lot: Lot) -> Records:
        if (name := self._name(lot)) not in self.loaded:
            self.loaded[name] = self.supply.read(lot, self.present, self.readers)[0]
        return self.loaded[name]

    def pool(self, layers: list[dict[str, Any]]) -> Pool:
        *lower, top = layers
        lots = [lot for layer in layers for lot in layer["lots"]]
        name = self._name([*lower, top["seq_len"], top["lots"]])
        self.used.extend([name, *map(self._name, lots)])
        if name not in self.loaded:
            cutter = self.cutter(top["seq_len"])
            # Unshuffled, concat makes one run of all tokens, which it cuts itself.
            cuts = self.supply.spreads or cutter.strategy != "concat"
            self.loaded[name] = add_layer(
                self.pool(lower) if lower else None,
                lower[-1]["done"] if lower else NOTHING_DONE,
                list(map(self._records, top["lots"])),
                top["seq_len"],
                lambda metadata: cutter.splits(metadata) & cuts,
                self.supply.spreads,
            )
        return self.loaded[name]

    def loaders(self, lots: list[Lot], seq_len: int) -> dict[str, Callable[[], dict[str, Any]]]:
        """By each measured lot's name, a function for any thread that gives what its pool would add to `loaded`."""

        def load(lot: Lot) -> dict[str, Any]:
            alone = replace(self, loaded={}, used=[])
            alone.pool(first_layer([lot], seq_len))
            return alone.loaded

        return {self._name(lot): partial(load, lot) for lot in lots}
