"""Cursors along a long run, kept in the cache so that the way to a far step is planned once.

An entry's key holds all that decides the rows after a cursor. In it, a track is the landmarks that follow from one
cursor, whose digest names it. Another cursor may use a track once a plan along that has arrived at it.
"""

import json
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyper_parallel.data.blend.dataset import BlendDataset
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
from hyper_parallel.distributed_data.state import Cursor, State

# The samples between two landmarks: a second or two of planning. Data with fewer has none.
STRIDE = 1 << 22
_KIND, _FORMAT = "plans", 1
_MOST_THREADS, _TRACKS_TRIED = 8, 4


class Landmarks:
    """For the steps after `cursor`. `open` gives None where there can be none."""

    def __init__(self, schedule: Schedule, cursor: Cursor, stamp: Stamp) -> None:
        self._schedule, self._cursor, self._cache_dir = schedule, cursor._replace(micro_batch=0), stamp.cache_dir
        self.threads = min(core_count(), _MOST_THREADS)
        self._key, self._track, self._passed = _key_of(schedule, cursor, stamp), _digest(cursor), 0
        self._folder: Path | None = None
        try:
            self._folder = cached_folder(self._cache_dir, _KIND, self._key, lambda folder: None)
        except StoreError as error:
            self._give_up(error)

    @classmethod
    def open(cls, schedule: Schedule, cursor: Cursor) -> "Landmarks | None":
        dataset = schedule.dataset
        sources = dataset.opened.values() if isinstance(dataset, BlendDataset) else [dataset]
        if sum(len(source) for source in sources if isinstance(source, Sized)) <= STRIDE:
            return None
        stamp = dataset.stamp_lengths() if _goes_by_lengths(schedule) else None
        return stamp and cls(schedule, cursor, stamp)

    def _give_up(self, error: Exception) -> None:
        self._folder = None
        warn_once(f"This plan is not kept, so it will be made again the next time. {error}")

    def before(self, step: float, epoch: float = float("inf")) -> Cursor:
        """The last known cursor that `step` comes after, in no later epoch than this."""
        tracks, own = self._list(), self._cursor.step
        useful = [track for track, marks in tracks.items() if any(own < at < step for at, _ in marks)]
        if self._track not in useful:
            useful.sort(key=lambda track: -max(tracks[track])[0])
            self._track = next((each for each in useful[:_TRACKS_TRIED] if self._is_on(each, tracks)), self._track)
        marks = [mark for mark in tracks.get(self._track, ()) if own < mark[0] < step and mark[1] <= epoch]
        return self._read_last(self._track, marks) or self._cursor

    def _is_on(self, track: str, tracks: dict[str, list[tuple[int, int]]]) -> bool:
        step = self._cursor.step
        cursor = self._read_last(track, [mark for mark in tracks[track] if mark[0] <= step])
        with suppress(DataError, StateError):
            while cursor is not None and cursor.step < step:
                blocks = self._blocks(cursor)
                block = next(each for each in blocks if each.start.step + each.steps >= step or each.following)
                cursor = block.cursor(min(step - block.start.step, block.steps))
        return cursor is not None and _digest(cursor) == self._track

    def _blocks(self, cursor: Cursor) -> Iterator[Block]:
        return self._schedule.blocks(cursor, self._schedule.dataset, threads=self.threads)  # type: ignore[arg-type]

    def note(self, block: Block) -> None:
        """Called with each block that follows the cursor, or what `before` gave."""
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
        """Good only for the steps and the history of the whole epoch. Of processes that share the cache, one plans."""
        start = self.before(float("inf"), self._cursor.epoch)

        def plan() -> Cursor:
            logger.info("Planning the epoch from step %s on, for its length.", f"{start.step + 1:,}")
            for block in self._blocks(start):
                self.note(block)
            steps = {"step": block.start.step + block.steps, "epoch_step": block.start.epoch_step + block.steps}
            return block.start._replace(**steps)  # type: ignore[arg-type]

        def store(folder: Path) -> None:
            (folder / "end.json").write_text(self._encode(plan()))

        if self._folder is not None:
            key = fingerprint(self._key, self._track, self._cursor.epoch)
            try:
                folder = cached_folder(self._cache_dir, _KIND, key, store)
            except StoreError as error:
                self._give_up(error)
            else:
                return _decode(folder / "end.json") or plan()
        return plan()

    def _list(self) -> dict[str, list[tuple[int, int]]]:
        """Each track's landmarks, as (step, epoch)."""
        tracks: dict[str, list[tuple[int, int]]] = {}
        for path in self._folder.glob("[!.]*.json") if self._folder else ():
            with suppress(ValueError):
                track, step, epoch = path.stem.split("-")
                tracks.setdefault(track, []).append((int(step), int(epoch)))
        return tracks

    def _read_last(self, track: str, marks: list[tuple[int, int]]) -> Cursor | None:
        paths = (Path(self._folder or "", f"{track}-{step}-{epoch}.json") for step, epoch in sorted(marks)[::-1])
        return next(filter(None, map(_decode, paths)), None)

    def _encode(self, cursor: Cursor) -> str:
        state = State(cursor, {}, {}, None, None if self._schedule.course.version == 1 else {}).to_dict()
        return json.dumps([fingerprint(state), state])


def epoch_stretches(schedule: Schedule, cursor: Cursor) -> list[tuple[int, int, int]]:
    """`Course.epoch_so_far`, for the whole of the cursor's epoch."""
    course = schedule.course
    # Version 1 keeps no history, which would tell the sizes of the steps that a landmark has passed.
    if (course.version > 1 or len(course.phases) == 1) and (landmarks := Landmarks.open(schedule, cursor)):
        return course.epoch_so_far(landmarks.epoch_end())
    blocks = schedule.blocks(cursor, schedule.dataset)  # type: ignore[arg-type]
    return course.epoch_so_far(cursor) + [(block.start.step, block.steps, block.batch_size) for block in blocks]


def _decode(path: Path) -> Cursor | None:
    """One that is damaged only costs a longer plan."""
    with suppress(OSError, ValueError, TypeError, StateError):
        digest, state = json.loads(path.read_bytes())
        if digest == fingerprint(state):
            return State.from_dict(state).cursor
    return None


def _digest(cursor: Cursor) -> str:
    return fingerprint(cursor._replace(micro_batch=0, rest=None))


def _regroups(schedule: Schedule) -> bool:
    return any(leg.regroups for leg in schedule.course.timeline.legs)


def _goes_by_lengths(schedule: Schedule) -> bool:
    """A user's own code may change under its name, and shared prefixes go by the tokens, which have no stamp."""
    planner = schedule.planner
    is_ours = type(schedule.sampler) is Sampler and type(planner) is Planner and not planner.share_prefixes
    return is_ours and (type(planner.cost_model) is AttentionCost or not _regroups(schedule))


def _key_of(schedule: Schedule, cursor: Cursor, stamp: Stamp) -> str:
    course, planner, state = schedule.course, schedule.planner, schedule.state(cursor)
    legs: list[Any] = []
    for start, leg in dict(zip(course.timeline.starts, course.timeline.legs, strict=True)).items():
        legs += [] if legs and legs[-1][1] == leg else [(start, leg)]
    excluded = {key: supply.exclude for key, supply in course.mixture.supplies.items()} if course.mixture else None
    costs = vars(planner.cost_model) if _regroups(schedule) else None
    settings = state.settings, schedule.source.step_settings(), planner.keep_all, planner.takes_groups
    ranks = schedule.dp_size if schedule.sharded else None
    return fingerprint(_FORMAT, stamp.key, state.sources, course.keys, settings, legs, excluded, costs, ranks)
