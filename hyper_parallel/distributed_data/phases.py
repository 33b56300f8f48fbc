"""Phases, which say what will hold from a count of tokens on, and a run's history, which says what did hold."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from hyper_parallel.data.attributes.sql import read_sql
from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, check_integer, suggest
from hyper_parallel.data.mixture.position import PhaseSettings, SelectionRule, WeightSchedule
from hyper_parallel.data.mixture.sources import LONE_NAME
from hyper_parallel.data.mixture.weights import SEPARATOR, Weights, is_used, read_weight
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN

MAX_BATCH_SIZE = 1 << 24
MAX_PHASES = 1000
MAX_SKIPPED_STEPS = 1_000_000
MAX_TOKENS = 1 << 62
# Each takes a few kB of a state.
_KEPT_RESTARTS = 4
# A history keeps between one and two runs of the latest calls of `set_weights`. A run has so many weights, within these
# numbers of calls.
_WEIGHTS_A_RUN, _MIN_CALLS_A_RUN, _MAX_CALLS_A_RUN = 128, 2, 32


class Phase(NamedTuple):
    """Holds from the first step that begins at or after `start` real tokens. What it leaves unset stays as it was.

    where, repeats: SQL by the name of each source, where None stands for all documents, once each.
    """

    start: int
    seq_len: int | None = None
    global_batch_size: int | None = None
    weights: Weights | None = None
    where: Mapping[str, str | None] | None = None
    repeats: Mapping[str, str | None] | None = None


class Reweighing(NamedTuple):
    """What all calls of `set_weights` come to. It holds like a phase that starts at `tokens`, those of the last call.

    weights: by source key, or by a group's name and a slash.
    config: a fingerprint of the configured weights that they replace.
    """

    tokens: int
    weights: dict[str, WeightSchedule]
    config: str


class Change(NamedTuple):
    """The settings that held after `step` steps with `tokens` in all.

    restart: the cursor after it, packed. The last few changes that a replay may be unable to reach have one.
    is_jump: the steps before it do not lead to it, as after `set_epoch`.
    is_migration: the steps before it were in the order of an earlier release.
    is_call: `set_weights` made it, and it may be forgotten.
    forgotten_until: the calls between it and this step are forgotten, so those steps cannot be replayed.
    """

    step: int
    tokens: int
    settings: PhaseSettings
    restart: str | None = None
    is_jump: bool = False
    is_migration: bool = False
    is_call: bool = False
    forgotten_until: int = 0


History = tuple[Change, ...]


def read_tokens(option: str, value: Any, least: int = 0) -> int:
    """Check a count of tokens, which YAML gives as a float when it is written like 4e12."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= value <= MAX_TOKENS or value % 1:  # type: ignore[operator]
        raise ConfigError(f"{option}={value!r} must be a whole number of tokens, of at least {least}, such as 4e12.")
    return int(value)  # type: ignore[call-overload]


def read_steps(given: Any) -> frozenset[int]:
    """`train.skip_steps`: numbers from 1, and ranges such as "120-140", with both ends."""
    if not isinstance(given, Collection) or isinstance(given, str):
        raise ConfigError(f"train.skip_steps={given} must be a list, such as [{given}].")
    steps: set[int] = set()
    for entry in given:
        if isinstance(entry, str) and (ends := re.fullmatch(r"(\d{1,18})(?: ?- ?(\d{1,18}))?", entry)):
            entry = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
            if not entry:
                raise ConfigError(f"train.skip_steps={ends[0]} must have its first step first.")
        if isinstance(entry, range) and len(steps) + len(entry) > MAX_SKIPPED_STEPS:
            raise ConfigError(f"train.skip_steps has ranges of over {MAX_SKIPPED_STEPS:,} steps. Use exclude.")
        for step in entry if isinstance(entry, range) else [entry]:
            check_integer("train.skip_steps", step)
            steps.add(int(step))
    return frozenset(steps)


def read_phases(given: Any) -> list[Phase]:
    if not isinstance(given, Sequence) or isinstance(given, str) or len(given) > MAX_PHASES:
        raise ConfigError(f"phases must be a list of up to {MAX_PHASES:,}, such as [{{start: 1e9, seq_len: 8192}}].")
    phases: list[Phase] = []
    for number, values in enumerate(given):
        option, values = f"phases.{number}", values._asdict() if isinstance(values, Phase) else values
        if not isinstance(values, Mapping) or "start" not in values:
            raise ConfigError(f"{option} needs a start, in tokens, such as {{start: 1e9, seq_len: 8192}}.")
        for name in values.keys() - Phase._fields:
            raise ConfigError(
                f"{option}.{name} is not an option.{suggest(name, Phase._fields)} It takes: {', '.join(Phase._fields)}."
            )
        phase = Phase(**{**values, "start": read_tokens(f"{option}.start", values["start"])})
        if phases and phase.start <= phases[-1].start:
            raise ConfigError(f"{option}.start={phase.start:,} must be above the start of the phase before it.")
        for name, most in (("seq_len", MAX_SEQ_LEN), ("global_batch_size", MAX_BATCH_SIZE)):
            if values.get(name) is not None:
                check_integer(f"{option}.{name}", values[name], most=most)
        if not isinstance(phase.weights, Mapping | None):
            raise ConfigError(f"{option}.weights must give sources' weights by name, such as {{web: 70, wiki: 30}}.")
        weights = {name: read_weight(f"{option}.weights.{name}", each) for name, each in (phase.weights or {}).items()}
        where, repeats = (_read_sql(f"{option}.{name}", values.get(name)) for name in SelectionRule._fields)
        phases.append(phase._replace(weights=weights, where=where, repeats=repeats))
    return phases


def _read_sql(option: str, given: Any) -> dict[str, str | None]:
    """A phase's `where` or `repeats`, by name. A lone dataset's needs none."""
    by_name = given if isinstance(given, Mapping) else {} if given is None else {LONE_NAME: given}
    return {name: None if sql in (1, "true") else read_sql(option, sql) for name, sql in by_name.items()}


def open_sources(dataset: Dataset, phases: Sequence[Phase]) -> None:
    """Open the sources that join a blend later. A loader's parts are built for the sources that are open."""
    if isinstance(dataset, BlendDataset):
        weights = dict(dataset.weights)
        for phase in phases:
            weights |= phase.weights or {}
            for name in dataset.in_use(weights):
                dataset.open(name)


def complete_phases(first: Phase, phases: Sequence[Phase]) -> list[Phase]:
    """All phases from the first on, with every value set in each."""
    whole, names = [first], list(first.weights or ())
    for number, phase in enumerate(phases):
        last, by_name = whole[-1], []
        for option in ("weights", "where", "repeats"):
            given = getattr(phase, option) or {}
            for name in given.keys() - names:
                known = "Names need data=blend." if names == [LONE_NAME] else f"The sources are {', '.join(names)}."
                if name == LONE_NAME and option != "weights":
                    raise ConfigError(f"In a blend, phases.{number}.{option} goes by name, as {{NAME: ...}}. {known}")
                raise ConfigError(f"phases.{number}.{option}.{name} is no source.{suggest(name, names)} {known}")
            if option != "weights":  # a group's holds for its members
                given = {own: given[name] for name in sorted(given) for own in names if _is_in(own, name)}
            by_name.append({**(getattr(last, option) or {}), **given})
        weights, where, repeats = by_name
        if not any(map(is_used, weights.values())):
            raise ConfigError(f"phases.{number}.weights leaves every source at 0. Give one a weight.")
        sizes = int(phase.seq_len or last.seq_len or 0), int(phase.global_batch_size or last.global_batch_size or 0)
        whole.append(Phase(phase.start, *sizes, weights, where, repeats))
    return whole


def _is_in(name: str, group: str) -> bool:
    return name == group or name.startswith(group + SEPARATOR)


class PhaseSchedule:
    """Settings by the count of tokens at which they start. Of several with one start, the last holds."""

    def __init__(self, phases: Sequence[tuple[int, PhaseSettings]]) -> None:
        self.starts, self.settings = [start for start, _ in phases], [settings for _, settings in phases]

    def at(self, tokens: int) -> PhaseSettings:
        return self.settings[max(bisect_right(self.starts, tokens) - 1, 0)]

    def next_start(self, tokens: int) -> int | None:
        following = bisect_right(self.starts, tokens)
        return self.starts[following] if following < len(self.starts) else None

    def after(self, history: History, tokens: int) -> "PhaseSchedule":
        """A schedule that follows the history up to `tokens`, and this one from there on."""
        past = [(change.tokens, change.settings) for change in history]
        coming = [(start, each) for start, each in zip(self.starts, self.settings, strict=True) if start > tokens]
        return PhaseSchedule([*past, (tokens, self.at(tokens)), *coming])


def with_change(history: History, change: Change, pack: Callable[[], str]) -> History:
    """The history with one more change. `pack` gives its restart point, if a replay may need that."""
    if change.is_jump or (history and _hides_the_past(history[-1], change)):
        change = change._replace(restart=pack(), is_call=False)
    changes = _with_call(history, change, pack) if change.is_call else [*history, change]
    for number in [number for number, each in enumerate(changes) if each.restart and not each.is_call][
        :-_KEPT_RESTARTS
    ]:
        changes[number] = changes[number]._replace(restart=None)
    kept = changes[:1]
    for each in changes[1:]:
        # Of jumps that cannot be replayed and change nothing else, the first stands for all.
        if not (each.is_jump and not each.restart and each[2:] == kept[-1][2:]):
            kept.append(each)
    return tuple(kept)


def _with_call(history: History, call: Change, pack: Callable[[], str]) -> list[Change]:
    """A call that begins a run gets a restart point, and the calls before the run that it ends are forgotten."""
    calls = [number for number, each in enumerate(history) if each.is_call]
    start = max((number for number in calls if history[number].restart), default=0)
    run = min(max(_WEIGHTS_A_RUN // len(call.settings.weights), _MIN_CALLS_A_RUN), _MAX_CALLS_A_RUN)
    if sum(number >= start for number in calls) < run:
        return [*history, call]
    changes, old = [*history, call._replace(restart=pack())], [number for number in calls if number < start]
    if old:
        changes[old[0]] = changes[old[0]]._replace(restart=None, is_jump=True, forgotten_until=history[start].step)
    return [each for number, each in enumerate(changes) if number not in old[1:]]


def _hides_the_past(last: Change, change: Change) -> bool:
    """Whether the data that a replay of the steps before a change would need may be gone."""
    before, after = last.settings, change.settings
    return (last.step == change.step and last.restart is not None and not last.is_call) or any(
        getattr(before, name).get(key) != getattr(after, name).get(key)
        for name in ("shards", "excluded")
        for key in before.shards
        if key in after.shards or not change.is_call
    )
