"""The cursor, and the stored state that holds it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.windows import Position
from hyper_parallel.distributed_data.recipe import History

STATE_FORMAT = "hyper_parallel.loader"
# A state's version is that of the order which it is a place in.
STATE_VERSION = 2
_NUMBERS = ("epoch", "step", "epoch_step", "bins", "checksum", "micro_batch")
_NESTED = ("window", "grouping", "data", "settings", "layout")
# Where version 1 keeps its tokens, among the keys of its window.
_TOKENS = "tokens seen"


class Cursor(NamedTuple):
    """The start of the next step to finish, and how many of its micro-batches were delivered.

    step, epoch_step: the steps finished in all epochs, and in this one.
    bins: how many of the window's bins were delivered. With none, the next two and `rest` are unset.
    checksum: of the window's plan, to notice data that changed where its fingerprint does not look.
    grouping: the batch size, offset and cost model that `balance=window` ordered the window with.
    tokens: each source's in the finished steps, by key; None in a run that began before they were counted.
    rest: gives the place from which just the undelivered pieces are drawn, without planning the window again.
    """

    epoch: int
    step: int
    epoch_step: int
    window: Position
    bins: int = 0
    checksum: int = 0
    grouping: dict[str, Any] | None = None
    micro_batch: int = 0
    tokens: dict[str, int] | None = None
    history: History = ()
    rest: Callable[[], Position] | None = None

    @property
    def total(self) -> int:
        return sum((self.tokens or {}).values())

    def undelivered(self) -> Position:
        return self.window if self.rest is None else self.rest()


class State(NamedTuple):
    """`data` and `settings` must match to resume; `layout` must match only inside a step.

    sources: in version 2, each one's name and shards, by key. They say how `data` may differ.
    """

    cursor: Cursor
    data: dict[str, str]
    settings: dict[str, Any]
    layout: dict[str, Any] | None
    sources: dict[str, Any] | None = None

    @property
    def version(self) -> int:
        return 1 if self.sources is None else 2

    def to_dict(self) -> dict[str, Any]:
        """Flat, with the same keys in every version: torch.distributed.checkpoint loads the keys that it is shown."""
        cursor = self.cursor
        values = {**cursor._asdict(), **self._asdict(), "layout": self.layout if cursor.micro_batch else None}
        if self.sources is not None:
            window: dict[str, Any] = {
                "start": cursor.window,
                "rest": cursor.rest and cursor.rest(),
                "tokens": cursor.tokens,
            }
            window |= {"history": cursor.history, "sources": self.sources}
            values["window"] = {**window, "digest": fingerprint(window)}
        elif cursor.tokens is not None:
            values["window"] = {**cursor.window, _TOKENS: cursor.tokens}
        text = {name: json.dumps(values[name], sort_keys=name == "window", separators=(",", ":")) for name in _NESTED}
        return {"format": STATE_FORMAT, "version": self.version, **{name: values[name] for name in _NUMBERS}, **text}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        if not isinstance(saved, Mapping) or saved.get("format") != STATE_FORMAT:
            raise StateError("This is not a hyper_parallel loader state. Pass what loader.state_dict() returned.")
        if saved.get("version") not in range(1, STATE_VERSION + 1):
            raise StateError(
                f"The loader state has format version {saved.get('version')}, and this release reads up to version "
                f"{STATE_VERSION}. Upgrade hyper_parallel."
            )
        cursor = Cursor(**{name: _read(saved, name) for name in (*_NUMBERS, "window", "grouping")})
        window, sources = cursor.window, None
        if saved["version"] == 1:
            cursor = cursor._replace(tokens=window.pop(_TOKENS, None if cursor.step else {}))
        elif window.pop("digest", None) != fingerprint(window):
            raise StateError("The loader state is damaged: its window is missing or wrong.")
        else:
            sources, rest = window["sources"], window["rest"] and window["rest"].copy
            cursor = cursor._replace(
                window=window["start"], tokens=window["tokens"], history=tuple(window["history"]), rest=rest
            )
        return cls(cursor, _read(saved, "data"), _read(saved, "settings"), _read(saved, "layout"), sources)

    def check(self, current: "State") -> None:
        """Refuse to resume under `current` unless that is exact, naming what changed."""
        if changes := _changes(self.settings, current.settings):
            raise StateError(f"The state cannot be resumed exactly: {changes}. Set that back, or start a new run.")
        for name in sorted(self.data.keys() & current.data.keys()) if self.sources is None else ():
            if self.data[name] != current.data[name]:
                raise StateError(
                    f"The state was saved with other data: the fingerprint of {name} was {self.data[name]} and is "
                    f"{current.data[name]}. Check its path, split, tokenizer, transform and other options."
                )
        if self.cursor.micro_batch and (changes := _changes(self.layout or {}, current.layout or {})):
            raise StateError(
                f"The state was saved inside a step, so it resumes only on the same layout: {changes}. "
                "Set that back, or load a state that was saved at a step's end."
            )


def _read(saved: Mapping[str, Any], name: str) -> Any:
    with suppress(KeyError, TypeError, ValueError):
        value = json.loads(saved[name]) if name in _NESTED else saved[name]
        if name in _NUMBERS and type(value) is int and value >= 0:
            return value
        if name in _NESTED and (isinstance(value, dict) or (value is None and name in ("grouping", "layout"))):
            return value
    raise StateError(f"The loader state is damaged: its {name} is missing or wrong.")


def _changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    return "; ".join(
        f"{name} was {saved.get(name)} and is {current.get(name)}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    )
