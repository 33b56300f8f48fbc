"""The windows of a blend in version 1 of the order: the records of all sources, merged by when each is due."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from hyper_parallel.data.blend.draw import Setting, SourceDraw
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError, DataError, StateError
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.windows import Order, Position, Readers, Taken, Window

# Where lengths are guessed, a window is filled in rounds that halve down to this part of it, each correcting the last.
_LAST_ROUND = 16
_FIRST_GUESSES = 4


def _weight_at(points: list[list[float]], tokens: int) -> float:
    following = bisect_right([point[0] for point in points], tokens)
    if following in (0, len(points)):
        return points[min(following, len(points) - 1)][1]
    (start, low), (stop, high) = points[following - 1 : following + 1]
    return low + (high - low) * ((tokens - start) / (stop - start))


def weights_at(schedules: Mapping[str, list[list[float]]], tokens: int) -> dict[str, float]:
    """Those that are above 0."""
    weights = {name: _weight_at(points, tokens) for name, points in schedules.items()}
    if not any(weights.values()):
        raise ConfigError(f"Every weight of data.sources is 0 at {tokens:,} tokens. Keep one above 0 throughout.")
    return {name: weight for name, weight in weights.items() if weight}


class Blend(Protocol):
    """What windows are drawn from: a `BlendDataset`."""

    source_names: list[str]
    weights: dict[str, list[list[float]]]
    opened: dict[str, Any]
    stream_sizes: dict[str, int]
    weight_unit: str
    stopping_strategy: str
    sharded: bool
    optional: bool
    media_token_ids: Mapping[int, int] | None

    @property
    def exchanges(self) -> bool: ...

    def open(self, name: str) -> Any: ...


class BlendWindows:
    """A position holds each source's own, for each part, and `tokens`, which weight schedules follow over all epochs.

    A window that has begun also holds the `weights` and `size` that it was drawn with, so it can be drawn again.
    """

    def __init__(self, blend: Blend, order: Order) -> None:
        self.blend, self.order = blend, order
        # Batches are built for the media of the sources that are open now.
        self._media = blend.media_token_ids
        self.parts = order.dp_size if blend.sharded else 1
        self._fingerprints: dict[str, str] = {}
        # Those of sources that are retired or removed, in case they come back.
        self._remembered: dict[str, str] = {}
        order.sampler.check_size(None)
        if order.sampler.data_sharding:
            raise ConfigError("For a blend, set data.blend_strategy=local_weighted and not dataloader.data_sharding.")

    @property
    def exchanges(self) -> bool:
        return self.blend.exchanges

    def start(self, epoch: int, previous: Position | None) -> Position:
        return {"tokens": previous["tokens"] if previous else 0, "parts": [{} for _ in range(self.parts)], "ended": []}

    def window(self, epoch: int, position: Position, readers: Readers | None) -> Window:
        blend = self.blend
        weights = position.get("weights") or weights_at(blend.weights, position["tokens"])
        # By the sources in use, so that one opened only to finish a resumed window has no say in later ones.
        size = position.get("size") or self.order.window_size(
            not all(isinstance(blend.opened[name], MeasuredDataset) for name in weights)
        )
        total, slots = math.fsum(weights.values()), {name: slot for slot, name in enumerate(blend.source_names)}
        after = {"tokens": position["tokens"], "parts": list(position["parts"]), "ended": list(position["ended"])}
        parts: list[tuple[np.ndarray, Metadata]] = []
        skipped = 0
        for part, saved in enumerate(position["parts"]):
            setting = Setting(
                self.order,
                readers,
                epoch,
                (part, self.parts),
                by_tokens=blend.weight_unit == "tokens",
                repeats=blend.stopping_strategy == "all_exhausted",
            )
            draws = [
                SourceDraw(name, slots[name], blend.opened[name], weights[name] / total, saved.get(name), setting)
                for name in (() if part in position["ended"] else sorted(weights))
            ]
            end = self._fill(draws, max(size // self.parts, 1))
            parts.append(_merge([entry for draw in draws for entry in draw.drawn], end))
            skipped += sum(len(taken.errors) for draw in draws for taken, _ in draw.drawn)
            _settle([draw for draw in draws if draw.live])
            after["parts"][part] = {**saved, **{draw.name: draw.position() for draw in draws}}
            if end is not None and draws:
                after["ended"].append(part)
            for draw in draws:
                if draw.spent and not draw.records and self.parts == 1 and not blend.optional:
                    raise DataError(
                        f"data.sources.{draw.name} has no record to train on. Check its path and split, "
                        "or set its weight to 0."
                    )
                if draw.passes and self.parts == 1:
                    blend.stream_sizes[draw.name] = (draw.records - (draw.stream or {"at": 0})["at"]) // draw.passes

        bounds = np.cumsum([0, *(len(indices) for indices, _ in parts)])
        metadata = Metadata.concatenate([metadata for _, metadata in parts])
        after["tokens"] += int(self.order.kept_tokens(metadata).sum())
        here = {**position, "weights": weights, "size": size}
        indices, last = np.concatenate([indices for indices, _ in parts]), len(after["ended"]) == self.parts
        return Window(indices, metadata, here, after, last, skipped, bounds if self.parts > 1 else None)

    def _fill(self, draws: list[SourceDraw], size: int) -> float | None:
        """Draw `size` records. If the epoch ends among them, return when."""
        left = size
        while True:
            live = [draw for draw in draws if draw.live]
            ends = [draw.ran_out_at for draw in draws if draw.ran_out_at is not None]
            if self.blend.stopping_strategy == "first_exhausted" and ends:
                return min(ends)
            if all(draw.spent for draw in draws):
                return max(ends, default=math.inf) if self.blend.stopping_strategy == "all_exhausted" else math.inf
            if not left:
                return None
            guessing = len(live) > 1 and any(draw.guesses for draw in live)
            count = min(left, max(left // 2, size // _LAST_ROUND, 1)) if guessing else left
            for draw, share in zip(live, _apportion(live, count, guessing), strict=True):
                left -= draw.take(share) if share else 0

    def settings(self) -> dict[str, Any]:
        return {
            "packing.window": self.order.window,
            "data.weight_unit": self.blend.weight_unit,
            "data.stopping_strategy": self.blend.stopping_strategy,
            "data.blend_strategy": "local_weighted" if self.blend.sharded else "global_interleave",
            "the number of ranks that own shards": self.parts,
        }

    def step_settings(self) -> Any:
        return {name: points for name, points in self.blend.weights.items() if any(value for _, value in points)}

    def fingerprints(self) -> dict[str, str]:
        for name, source in self.blend.opened.items():
            if _key(name) not in self._fingerprints:
                self._fingerprints[_key(name)] = source.fingerprint()
        return dict(sorted({**self._remembered, **self._fingerprints}.items()))

    def resume(self, position: Position, fingerprints: Mapping[str, str]) -> None:
        for name in position.get("weights", ()):
            if name not in self.blend.weights:
                raise StateError(
                    f"data.sources.{name} was removed, but the state's current window still needs it. Keep it with "
                    "weight=0, which retires it at the end of that window."
                )
            source = self.blend.open(name)
            if fingerprints.get(_key(name)) not in (source.fingerprint(), *source.former_fingerprints()):
                raise StateError(f"The state was saved with other data in data.sources.{name}. Check its path.")
            if self.blend.media_token_ids != self._media:
                raise StateError(
                    f"The state's current window still holds media of data.sources.{name}, which no other source has. "
                    "Retire it with a tiny weight, such as 1e-30, and not with 0."
                )
        self._remembered = dict(fingerprints)


def _key(name: str) -> str:
    return f"data.sources.{name}"


def _apportion(draws: list[SourceDraw], count: int, guessing: bool) -> list[int]:
    """How many of the `count` records that are due first belong to each source."""
    rates = np.array([draw.share / draw.mean_units() for draw in draws])
    # The result does not depend on how far ahead each source is looked at, only the time does.
    looks = np.minimum(rates / rates.sum() * count * 1.25 + 16, count).astype(np.int64)
    previews = [draw.preview(look) for draw, look in zip(draws, looks.tolist(), strict=True)]
    while True:
        owners = np.repeat(np.arange(len(draws)), list(map(len, previews)))
        owners = owners[np.argsort(np.concatenate(previews), kind="stable")[:count]]
        too_short = np.flatnonzero((np.bincount(owners, minlength=len(draws)) == looks) & (looks < count))
        if not len(too_short):
            break
        for number in too_short.tolist():
            looks[number] = min(looks[number] * 4, count)
            previews[number] = draws[number].preview(int(looks[number]))
    for number, draw in enumerate(draws):
        # A guess from few records is trusted for as many more, so a source of long documents cannot run far ahead.
        if guessing and draw.guesses:
            beyond = np.flatnonzero(owners == number)[max(draw.records, _FIRST_GUESSES) :]
            owners = owners[: beyond[0]] if len(beyond) else owners
    return np.bincount(owners, minlength=len(draws)).tolist()


def _merge(drawn: list[tuple[Taken, np.ndarray]], end: float | None) -> tuple[np.ndarray, Metadata]:
    """The samples that are due by `end`, in that order."""
    due = np.concatenate([np.empty(0), *(times for _, times in drawn)])
    order = np.argsort(due, kind="stable")
    order = order if end is None else order[due[order] <= end]
    metadata = Metadata.concatenate([taken.metadata for taken, _ in drawn])
    indices = np.concatenate([np.empty(0, np.int64), *(taken.indices for taken, _ in drawn)])
    return indices[order], metadata.select(order)


def _settle(draws: list[SourceDraw]) -> None:
    """Take out the progress that all sources made together, which leaves how far each is ahead or behind."""
    if draws:
        progress = math.fsum(draw.lead for draw in draws) / math.fsum(draw.share for draw in draws)
        for draw in draws:
            draw.lead -= progress * draw.share
