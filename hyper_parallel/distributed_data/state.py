"""A loader's cursor, and the stored state that holds it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.mixture.encoding import (
    damaged_state,
    from_json,
    pack_json,
    read_json,
    to_json,
    unpack_json,
    write_json,
)
from hyper_parallel.data.mixture.position import PhaseSettings, Position, SourceIdentity
from hyper_parallel.distributed_data.phases import Change, History, Reweighing

STATE_FORMAT = "hyper_parallel.loader"
STATE_VERSION = 3
_NUMBERS = ("epoch", "step", "epoch_step", "bins", "checksum", "micro_batch")
_NESTED = ("window", "grouping", "data", "settings", "layout")


class Grouping(NamedTuple):
    """How `balance=window` ordered a window's rows. `offset` rows of its first step came from the window before."""

    batch_size: int
    offset: int
    costs: str


class BegunStep(NamedTuple):
    """A step that was begun in another order, and is finished with the next rows of this one.

    rows, tokens: what it has delivered, with the tokens by source key.
    targets, samples: its totals as they were planned. Its loss goes on being divided by those.
    """

    rows: int
    tokens: dict[str, int]
    targets: int
    samples: int


class Cursor(NamedTuple):
    """The start of the next step to finish, and how many of its micro-batches were delivered.

    step, epoch_step: the steps that are finished in all epochs, and in this one.
    window: the position at which the current window begins.
    bins: how many of that window's rows were delivered. With none, `checksum`, `grouping` and `rest` are unset.
    checksum: of the window's rows. It shows a change to the data that its fingerprint does not see.
    tokens: each source's tokens in the finished steps, by key.
    counts_all_tokens: false in a run that began before states counted tokens.
    emptied_steps: the steps of this epoch that were passed over because all their samples are excluded.
    reweighing: the weights that `set_weights` has given.
    rest: gives the position from which just the undelivered pieces are drawn, without planning the window again.
    """

    epoch: int
    step: int
    epoch_step: int
    window: Position
    bins: int = 0
    checksum: int = 0
    grouping: Grouping | None = None
    micro_batch: int = 0
    tokens: dict[str, int] = {}  # noqa: RUF012  it is never changed
    counts_all_tokens: bool = True
    emptied_steps: int = 0
    begun: BegunStep | None = None
    reweighing: Reweighing | None = None
    history: History = ()
    rest: Callable[[], Position] | None = None

    @property
    def total(self) -> int:
        """The tokens in the finished steps."""
        return sum(self.tokens.values())

    @property
    def follows_call(self) -> bool:
        """Whether `set_weights` was called since its last step."""
        return self.reweighing is not None and self.reweighing.tokens == self.total

    def undelivered(self) -> Position:
        """The position from which all that has not been delivered is drawn."""
        return self.window if self.rest is None else self.rest()

    def at(self, position: Position) -> "Cursor":
        """The same step, at the start of the window that begins at a position."""
        return self._replace(window=position, bins=0, checksum=0, grouping=None, rest=None)

    def packed(self) -> str:
        """Where its step begins, without the history, as short text for `unpack_cursor`."""
        return pack_json(to_json(self._replace(micro_batch=0, reweighing=None, history=(), rest=None)))


def unpack_cursor(text: str) -> Cursor:
    return from_json(Cursor, unpack_json(text))


class State(NamedTuple):
    """A cursor, and what it is a place in.

    sources: each one's name and shards, by key. They say how the data may differ on resume.
    settings: what must be the same to resume.
    layout: what must be the same to resume inside a step.
    """

    cursor: Cursor
    sources: dict[str, SourceIdentity]
    settings: dict[str, Any]
    layout: dict[str, Any] | None

    def to_dict(self) -> dict[str, Any]:
        """Flat, with the same keys in every version: torch.distributed.checkpoint loads the keys that it is shown."""
        cursor = self.cursor
        fields = to_json(cursor._replace(history=(), rest=None))
        window = {name: value for name, value in fields.items() if name not in (*_NUMBERS, "grouping")}
        window |= {"history": _write_history(cursor.history), "rest": cursor.rest and to_json(cursor.rest())}
        data = to_json(self.sources)
        nested = {
            "window": {**window, "digest": fingerprint(window, data)},
            "grouping": to_json(cursor.grouping),
            "data": data,
            "settings": self.settings,
            "layout": self.layout if cursor.micro_batch else None,
        }
        return {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            **{name: getattr(cursor, name) for name in _NUMBERS},
            **{name: write_json(nested[name], sort_keys=name == "window") for name in _NESTED},
        }

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        """Read what `to_dict` wrote. `Simulator.open_state` also reads the states of earlier versions."""
        values = read_values(saved)
        window, data = values["window"], values["data"]
        if window.pop("digest", None) != fingerprint(window, data):
            raise damaged_state()
        history, rest = _read_history(window.pop("history")), from_json(Position, window.pop("rest"))
        cursor = from_json(Cursor, {**window, **{name: values[name] for name in (*_NUMBERS, "grouping")}})
        cursor = cursor._replace(history=history, rest=None if rest is None else lambda: rest)
        return cls(cursor, from_json(dict[str, SourceIdentity], data), values["settings"], values["layout"])


def read_values(saved: Any) -> dict[str, Any]:
    """The checked values of a state of any version, with its nested parts parsed."""
    if not isinstance(saved, Mapping) or saved.get("format") != STATE_FORMAT:
        raise StateError("This is not a hyper_parallel loader state. Pass what loader.state_dict() returned.")
    if saved.get("version") not in range(1, STATE_VERSION + 1):
        raise StateError(
            f"The loader state has format version {saved.get('version')}, and this release reads up to version "
            f"{STATE_VERSION}. Upgrade hyper_parallel."
        )
    return {"version": saved["version"], **{name: _read_value(saved, name) for name in (*_NUMBERS, *_NESTED)}}


def _read_value(saved: Mapping[str, Any], name: str) -> Any:
    with suppress(KeyError, TypeError, ValueError):
        value = read_json(saved[name]) if name in _NESTED else saved[name]
        if name in _NUMBERS and type(value) is int and value >= 0:
            return value
        if name in _NESTED and (isinstance(value, dict) or (value is None and name in ("grouping", "layout"))):
            return value
    raise damaged_state(name)


def _write_history(history: History) -> list[dict[str, Any]]:
    """Each change holds only the settings that differ from those before it."""
    changes, before = [], PhaseSettings._field_defaults
    for change in history:
        settings = change.settings._asdict()
        changed = {name: own for name, own in settings.items() if before.get(name) != own}
        changes.append(to_json(change._replace(settings=changed)))  # type: ignore[arg-type]
        before = settings
    return changes


def _read_history(changes: list[dict[str, Any]]) -> History:
    history, settings = [], dict[str, Any]()
    for change in changes:
        settings |= change["settings"]
        history.append(from_json(Change, {**change, "settings": settings}))
    return tuple(history)


def check_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to resume under other settings, naming what has changed."""
    if changes := _describe_changes(saved, current):
        raise StateError(f"The state cannot be resumed exactly: {changes}. Set that back, or start a new run.")


def check_layout(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to resume inside a step whose rows would be dealt otherwise."""
    if changes := _describe_changes(saved, current):
        raise StateError(
            f"The state was saved inside a step, so it resumes only on the same layout: {changes}. "
            "Set that back, or load a state that was saved at a step's end."
        )


def _describe_changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    return "; ".join(
        f"{name} was {saved.get(name)} and is {current.get(name)}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    )
