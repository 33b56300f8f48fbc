"""Drawing one source's records into a window of a blend.

A record is due when its source reaches the record's middle: at `(units before it + half its own) / share`.
Only sums, products and quotients of floats are used, which round alike on every machine.
"""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.permutation import INDEX_BITS
from hyper_parallel.data.windows import Order, Position, Readers, Taken, count_skipped, shard_range, take_indices

_PROBED_RECORDS = 32


@dataclass(frozen=True)
class Setting:
    """What all sources of one window, or of one rank's part of it, share."""

    order: Order
    readers: Readers | None
    epoch: int
    shard: tuple[int, int]
    by_tokens: bool
    repeats: bool


class SourceDraw:
    """One source's progress through a window. `position` says where it then stands.

    lead: the units that it is ahead of its share.
    records, units: drawn in this epoch.
    spent: it has run out in this epoch; `ran_out_at` says when, if that was in this window.
    """

    def __init__(self, name: str, slot: int, dataset: Any, share: float, saved: Position | None, setting: Setting):
        self.name, self.slot, self.dataset, self.share, self.setting = name, slot, dataset, share, setting
        self.shard = shard_range(len(dataset), *setting.shard) if isinstance(dataset, Sized) else None
        self.guesses = setting.by_tokens and not isinstance(dataset, MeasuredDataset)
        saved = saved or {"records": 0, "units": 0, "skipped": 0, "spent": self.shard == range(0), "lead": None}
        self.records, self.units, self.skipped = saved["records"], saved["units"], saved["skipped"]
        self.spent, self.passes, self.stream = saved["spent"], saved.get("passes", 0), saved.get("stream")
        self.ran_out_at: float | None = None
        self.drawn: list[tuple[Taken, np.ndarray]] = []
        # A random start gives a source that is due less than once an epoch its share of the epochs.
        phase = derive_seed(setting.order.sampler.seed, name, setting.epoch, "lead") / 2**63 - 0.5
        self.lead = phase * self.mean_units() if saved["lead"] is None else saved["lead"]

    def position(self) -> Position:
        kept = ("records", "units", "skipped", "spent", "lead", *(("passes", "stream") if self.shard is None else ()))
        return {name: getattr(self, name) for name in kept}

    @property
    def live(self) -> bool:
        return not self.spent or (self.setting.repeats and self.records > 0)

    def mean_units(self) -> float:
        if self.records:
            return self.units / self.records
        units = self._coming_units(_PROBED_RECORDS, 1.0)
        return float(units.sum()) / len(units) if len(units) else 1.0

    def preview(self, count: int) -> np.ndarray:
        """When the next `count` records are due; fewer where the source ends."""
        return self._due(self._coming_units(count, self.mean_units() if self.guesses else 1.0))

    def _coming_units(self, count: int, guess: float) -> np.ndarray:
        if self.guesses or not self.setting.by_tokens:
            return np.full(self._available(count), guess)
        return self._sample_units(self.dataset.metadata(self._indices(count)))

    def _due(self, units: np.ndarray) -> np.ndarray:
        return (self.lead + (np.cumsum(units) - units / 2)) / self.share

    def _sample_units(self, metadata: Metadata) -> np.ndarray:
        # An empty record costs one unit, or a source of them would never fall due again.
        return np.maximum(self.setting.order.kept_tokens(metadata), 1)

    def _available(self, count: int) -> int:
        if self.shard is None or (self.setting.repeats and len(self.shard)):
            return count
        return min(count, len(self.shard) - self.records)

    def _shuffle(self, passes: int) -> str:
        return f"{passes} {self.setting.shard[0]} {self.name}"

    def _indices(self, count: int) -> np.ndarray:
        assert self.shard is not None
        size, stop = len(self.shard), self.records + self._available(count)
        parts = [np.empty(0, np.int64)]
        for passes in range(self.records // size, -(-stop // size)) if size else ():
            positions = np.arange(max(self.records - passes * size, 0), min(stop - passes * size, size))
            parts.append(self.setting.order.sampler.indices(positions, size, self.setting.epoch, self._shuffle(passes)))
        return self.shard.start + np.concatenate(parts)

    def take(self, count: int) -> int:
        """Draw up to `count` records, and return how many there were."""
        before = self.records
        if self.shard is not None:
            # The first pass is taken apart from later ones, because only its bad records count toward the limit.
            first_pass = 0 if self.spent else min(count, len(self.shard) - before)
            for part in filter(None, (first_pass, self._available(count) - first_pass)):
                taken = take_indices(self.dataset, self.slot, self._indices(part), self.setting.readers)
                if isinstance(self.dataset, MeasuredDataset):
                    taken = taken._replace(indices=taken.indices | self.slot << INDEX_BITS)
                self._add(taken, self.records + part == len(self.shard))
        while self.shard is None and self.live and self.records < before + count:
            self._take_from_stream(before + count - self.records)
        return self.records - before

    def _take_from_stream(self, count: int) -> None:
        sampler, epoch, shard = self.setting.order.sampler, self.setting.epoch, self.setting.shard
        start = self.stream or self.dataset.start(sampler, shard)
        name = self._shuffle(self.passes)
        taken, self.stream = self.dataset.take(
            start, count, self.setting.readers, sampler, epoch, name, self.slot, shard
        )
        ended = not any(self.stream["lanes"])
        self._add(taken, ended)
        if ended:
            self.passes, self.stream = self.passes + 1, None

    def _add(self, taken: Taken, ends_pass: bool) -> None:
        units = np.ones(taken.size, np.int64)
        if self.setting.by_tokens:
            kept = np.bincount(taken.records, self.setting.order.kept_tokens(taken.metadata), taken.size)
            units = np.maximum(kept.astype(np.int64), 1)
        due = self._due(units)
        self.drawn.append((taken, due[taken.records]))
        self.records, self.units = self.records + taken.size, self.units + int(units.sum())
        self.lead += int(units.sum())
        if not self.spent:
            self.skipped = count_skipped(self.dataset, self.skipped, taken.errors, self.setting.readers)
            self.spent = ends_pass
            if ends_pass and self.records:
                self.ran_out_at = float(due[-1]) if taken.size else self.lead / self.share
