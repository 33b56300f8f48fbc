"""Phases, which say what will hold from a count of tokens on, and the history, which says what did."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from hyper_parallel.data.blend.dataset import BlendDataset, read_weight
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, check_integer, suggest
from hyper_parallel.data.mixture.leg import Leg
from hyper_parallel.data.mixture.packed import pack_json
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN

MAX_BATCH_SIZE = 1 << 24
MAX_PHASES = 1000
MAX_SKIPPED_STEPS = 1_000_000
MAX_TOKENS = 1 << 62
_KEPT_PLACES = 4

# A change: its `step`, the `tokens` before it, and the fields of the `Leg` that it set. The last few that a replay may
# be unable to pass, for lack of data or as `set_epoch` made a `jump`, also have the `place` that followed them.
History = tuple[dict[str, Any], ...]


class Phase(NamedTuple):
    """Holds from the first step that begins at or after `start` real tokens. What it leaves unset stays as it was."""

    start: int
    seq_len: int | None = None
    global_batch_size: int | None = None
    weights: Mapping[str, Any] | None = None


def read_tokens(option: str, value: Any, least: int = 0) -> int:
    """A count, which YAML gives as a float when it is written like 4e12."""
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
        weights = {
            name: read_weight(name, each, f"{option}.weights.{name}") for name, each in (phase.weights or {}).items()
        }
        phases.append(phase._replace(weights=weights))
    return phases


def open_sources(dataset: Dataset, phases: Sequence[Phase]) -> None:
    """Those of a blend that join later, since a loader's parts go by the sources that are open when they are built."""
    if isinstance(dataset, BlendDataset):
        for phase in phases:
            dataset.open_weighted(phase.weights or {})


def unfold(first: Phase, phases: Sequence[Phase]) -> list[Phase]:
    """With every value set in each."""
    whole, names = [first], list(first.weights or ())
    for number, phase in enumerate(phases):
        for name in (phase.weights or {}).keys() - names:
            known = f"The sources are {', '.join(names)}." if len(names) > 1 else "Weights need data=blend."
            raise ConfigError(f"phases.{number}.weights.{name} is no source.{suggest(name, names)} {known}")
        last = whole[-1]
        weights = {**(last.weights or {}), **(phase.weights or {})}
        if not any(value for points in weights.values() for _, value in points):
            raise ConfigError(f"phases.{number}.weights leaves every source at 0. Give one a weight.")
        sizes = int(phase.seq_len or last.seq_len or 0), int(phase.global_batch_size or last.global_batch_size or 0)
        whole.append(Phase(phase.start, *sizes, weights))
    return whole


class Timeline:
    """Legs by the tokens that they start at. Of several with one start, the last holds."""

    def __init__(self, legs: Sequence[tuple[int, Leg]]) -> None:
        self.starts, self.legs = [start for start, _ in legs], [leg for _, leg in legs]

    def at(self, tokens: int) -> Leg:
        return self.legs[bisect_right(self.starts, tokens) - 1]

    def next_start(self, tokens: int) -> int | None:
        following = bisect_right(self.starts, tokens)
        return self.starts[following] if following < len(self.starts) else None

    def after(self, history: History, tokens: int) -> "Timeline":
        """What the history says up to `tokens`, and this from there on."""
        past = [(change["tokens"], leg) for change, leg in zip(history, legs_of(history), strict=True)]
        coming = [(start, leg) for start, leg in zip(self.starts, self.legs, strict=True) if start > tokens]
        return Timeline([*past, (tokens, self.at(tokens)), *coming])


def legs_of(history: History) -> Iterator[Leg]:
    values: dict[str, Any] = {}
    for change in history:
        values |= change
        yield Leg(*(values[name] for name in Leg._fields))


def last_leg(history: History) -> Leg | None:
    return [None, *legs_of(history)][-1]


def record(history: History, step: int, tokens: int, leg: Leg, place: Any = None, is_jump: bool = False) -> History:
    """With a further change, after `step` steps. `place` is kept if data has gone, or if the run has jumped there."""
    before = last_leg(history)
    change: dict[str, Any] = {"step": step, "tokens": tokens}
    change |= {name: value for name, value in leg._asdict().items() if before is None or value != getattr(before, name)}
    if is_jump:
        change |= {"place": pack_json(place), "jump": True}
    elif before is not None and any(
        (leg.shards.get(key), leg.excluded.get(key)) != (before.shards[key], before.excluded.get(key))
        for key in before.shards
    ):
        change["place"] = pack_json(place)
    changes = [*history, change]
    for number in [number for number, each in enumerate(changes) if each.get("place")][:-_KEPT_PLACES]:
        changes[number] = {**changes[number], "place": None}
    # Of jumps that cannot be replayed and change nothing else, the first says it for all.
    lost = [each.keys() == {"step", "tokens", "place", "jump"} and not each["place"] for each in changes]
    return tuple(each for number, each in enumerate(changes) if not (number and lost[number] and lost[number - 1]))
