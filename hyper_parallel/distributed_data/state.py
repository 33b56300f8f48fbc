"""The cursor, and the stored state that holds it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.windows import Position

STATE_FORMAT = "hyper_parallel.loader"
STATE_VERSION = 1
_NUMBERS = ("epoch", "step", "epoch_step", "bins", "checksum", "micro_batch")
_NESTED = ("window", "grouping", "data", "settings", "layout")


class Cursor(NamedTuple):
    """The start of the next step to finish, and how many of its micro-batches were delivered.

    step, epoch_step: the steps finished in all epochs, and in this one.
    bins: how many of the window's bins were delivered. With none, the next two are unset.
    checksum: of the window's plan, to notice data that changed where its fingerprint does not look.
    grouping: the batch size, offset and cost model that `balance=window` ordered the window with.
    """

    epoch: int
    step: int
    epoch_step: int
    window: Position
    bins: int = 0
    checksum: int = 0
    grouping: dict[str, Any] | None = None
    micro_batch: int = 0


class State(NamedTuple):
    """`data` and `settings` must match to resume; `layout` must match only inside a step."""

    cursor: Cursor
    data: dict[str, str]
    settings: dict[str, Any]
    layout: dict[str, Any] | None

    def to_dict(self) -> dict[str, Any]:
        """Flat, with the same keys always: torch.distributed.checkpoint loads only the keys that it is shown."""
        values = {**self.cursor._asdict(), **self._asdict(), "layout": self.layout if self.cursor.micro_batch else None}
        stored = {name: json.dumps(values[name]) if name in _NESTED else values[name] for name in _NUMBERS + _NESTED}
        return {"format": STATE_FORMAT, "version": STATE_VERSION, **stored}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        if not isinstance(saved, Mapping) or saved.get("format") != STATE_FORMAT:
            raise StateError("This is not a hyper_parallel loader state. Pass what loader.state_dict() returned.")
        if saved.get("version") != STATE_VERSION:
            raise StateError(
                f"The loader state has format version {saved.get('version')}, and this release reads version "
                f"{STATE_VERSION}. Upgrade hyper_parallel."
            )
        cursor = Cursor(*(_read(saved, name) for name in Cursor._fields))
        return cls(cursor, _read(saved, "data"), _read(saved, "settings"), _read(saved, "layout"))

    def check(self, current: "State") -> None:
        """Refuse to resume under `current` unless that is exact, naming what changed."""
        if changes := _changes(self.settings, current.settings):
            raise StateError(f"The state cannot be resumed exactly: {changes}. Set that back, or start a new run.")
        for name in sorted(self.data.keys() & current.data.keys()):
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
