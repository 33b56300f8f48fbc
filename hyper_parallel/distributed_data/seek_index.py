"""Cursors along a long run, kept in the cache so that the way to a far step is planned only once.

A cache entry's key holds all that decides the rows after a cursor. Within an entry, a track is the cursors that follow
from one first cursor, whose digest names it. Another cursor may use a track once a plan along that track has arrived
at it.
"""

import json
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import Stamp
from hyper_parallel.data.disk import atomic_file
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import DataError, StateError, StoreError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.state import STATE_VERSION, Cursor, State

# The samples between two kept cursors, which take a second or two to plan. Data with fewer gets no index.
STRIDE = 1 << 22
_CACHE_KIND = "plans"
_MAX_THREADS, _TRACKS_TRIED = 8, 4


class SeekIndex:
    """The kept cursors for the steps after `cursor`. `open` gives None where none can be kept."""

    def __init__(self, schedule: Schedule, cursor: Cursor, stamp: Stamp) -> None:
        self._schedule, self._cursor, self._cache_dir = schedule, cursor._replace(micro_batch=0), stamp.cache_dir
        self.threads = min(core_count(), _MAX_THREADS)
        self._key, self._track, self._passed = _key_of(schedule, cursor, stamp), _digest(cursor), 0
        self._folder: Path | None = None
        try:
            self._folder = cached_folder(self._cache_dir, _CACHE_KIND, self._key, lambda folder: None)
        except StoreError as error:
            self._give_up(error)

    @classmethod
    def open(cls, schedule: Schedule, cursor: Cursor) -> "SeekIndex | None":
        sources = [reader.dataset for reader in schedule.order.mixture.readers.values()]
        if sum(len(source) for source in sources if isinstance(source, Sized)) <= STRIDE:
            return None
        stamp = schedule.dataset.stamp_lengths() if _goes_by_lengths(schedule) else None
        return stamp and cls(schedule, cursor, stamp)

    def _give_up(self, error: Exception) -> None:
        self._folder = None
        warn_once(f"This plan is not kept, so it will be made again the next time. {error}")

    def before(self, step: float, epoch: float = float("inf")) -> Cursor:
        """The last known cursor that `step` comes after, in no later epoch than this."""
        tracks, own = self._list(), self._cursor.step
        useful = [track for track, places in tracks.items() if any(own < at < step for at, _ in places)]
        if self._track not in useful:
            useful.sort(key=lambda track: -max(tracks[track])[0])
            self._track = next((each for each in useful[:_TRACKS_TRIED] if self._is_on(each, tracks)), self._track)
        places = [place for place in tracks.get(self._track, ()) if own < place[0] < step and place[1] <= epoch]
        return self._read_last(self._track, places) or self._cursor

    def _is_on(self, track: str, tracks: dict[str, list[tuple[int, int]]]) -> bool:
        step = self._cursor.step
        cursor = self._read_last(track, [place for place in tracks[track] if place[0] <= step])
        with suppress(DataError, StateError):
            while cursor is not None and cursor.step < step:
                blocks = self._blocks(cursor)
                block = next(each for each in blocks if each.start.step + each.steps >= step or each.following)
                cursor = block.cursor(min(step - block.start.step, block.steps))
        return cursor is not None and _digest(cursor) == self._track

    def _blocks(self, cursor: Cursor) -> Iterator[Block]:
        return self._schedule.blocks(cursor, self._schedule.dataset, threads=self.threads)  # type: ignore[arg-type]

    def note(self, block: Block) -> None:
        """Keep a cursor now and then. Call it with each block after the first cursor, or after what `before` gave."""
        if self._passed >= STRIDE and self._folder is not None:
            self._passed = 0
            try:
                for cursor in (self._cursor, block.start):
                    path = self._folder / f"{self._track}-{cursor.step}-{cursor.epoch}.json"
                    if cursor is block.start or not path.exists():
                        with atomic_file(path) as partial_file:
                            partial_file.write_text(self._encode(cursor))
            except OSError as error:
                self._give_up(error)
        self._passed += len(block.bins.indices)

    def epoch_end(self) -> Cursor:
        """A cursor with the counts of steps and the history of the whole epoch, from which nothing can be drawn.

        Of the processes that share the cache, only one plans it.
        """
        start = self.before(float("inf"), self._cursor.epoch)

        def plan() -> Cursor:
            logger.info("Planning the epoch from step %s on, for its length.", f"{start.step + 1:,}")
            for block in self._blocks(start):
                self.note(block)
            return block.start._replace(
                step=block.start.step + block.steps,
                epoch_step=block.start.epoch_step + block.steps,
                emptied_steps=block.start.emptied_steps + len(block.emptied_steps),
            )

        def store(folder: Path) -> None:
            (folder / "end.json").write_text(self._encode(plan()))

        if self._folder is not None:
            key = fingerprint(self._key, self._track, self._cursor.epoch)
            try:
                folder = cached_folder(self._cache_dir, _CACHE_KIND, key, store)
            except StoreError as error:
                self._give_up(error)
            else:
                return _decode(folder / "end.json") or plan()
        return plan()

    def _list(self) -> dict[str, list[tuple[int, int]]]:
        """Each track's cursors, as (step, epoch)."""
        tracks: dict[str, list[tuple[int, int]]] = {}
        for path in self._folder.glob("[!.]*.json") if self._folder else ():
            with suppress(ValueError):
                track, step, epoch = path.stem.split("-")
                tracks.setdefault(track, []).append((int(step), int(epoch)))
        return tracks

    def _read_last(self, track: str, places: list[tuple[int, int]]) -> Cursor | None:
        paths = (Path(self._folder or "", f"{track}-{step}-{epoch}.json") for step, epoch in sorted(places)[::-1])
        return next(filter(None, map(_decode, paths)), None)

    def _encode(self, cursor: Cursor) -> str:
        state = State(cursor, {}, {}, None).to_dict()
        return json.dumps([fingerprint(state), state])


def _decode(path: Path) -> Cursor | None:
    """A damaged file gives None, which only costs a longer plan."""
    with suppress(OSError, ValueError, TypeError, StateError):
        digest, state = json.loads(path.read_bytes())
        if digest == fingerprint(state):
            return State.from_dict(state).cursor
    return None


def _digest(cursor: Cursor) -> str:
    return fingerprint(cursor._replace(micro_batch=0, rest=None))


def _groups_steps(schedule: Schedule) -> bool:
    return any(settings.grouped_steps for settings in schedule.order.phase_schedule.settings)


def _goes_by_lengths(schedule: Schedule) -> bool:
    """A user's own code may change under its name, and shared prefixes go by the tokens, which have no stamp."""
    planner = schedule.planner
    is_built_in = type(schedule.sampler) is Sampler and type(planner) is Planner and not planner.share_prefixes
    return is_built_in and (type(planner.cost_model) is AttentionCost or not _groups_steps(schedule))


def _key_of(schedule: Schedule, cursor: Cursor, stamp: Stamp) -> str:
    order, planner, state = schedule.order, schedule.planner, schedule.order.state(cursor)
    phases: list[Any] = []
    for start, settings in dict(zip(order.phase_schedule.starts, order.phase_schedule.settings, strict=True)).items():
        phases += [] if phases and phases[-1][1] == settings else [(start, settings)]
    excluded = {key: reader.exclude for key, reader in order.mixture.readers.items()}
    costs = vars(planner.cost_model) if _groups_steps(schedule) else None
    fixed = state.settings, planner.keep_all, planner.takes_groups
    return fingerprint(STATE_VERSION, stamp.key, state.sources, order.mixture.keys, fixed, phases, excluded, costs)
