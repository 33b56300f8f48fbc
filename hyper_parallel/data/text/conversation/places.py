"""Which of a record's columns fills which place of a conversation, and which are left over."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.notes import note
from hyper_parallel.data.text.columns import find_column, is_from_csv, list_columns
from hyper_parallel.data.text.conversation.names import USUAL_KEYS
from hyper_parallel.data.text.conversation.turns import key_names
from hyper_parallel.data.text.conversation.values import dig, is_blank, is_missing, structure_of


class Found(NamedTuple):
    """`name` is what was looked for, and `column` how the record spells it."""

    name: str
    column: str
    value: Any


@lru_cache(maxsize=256)
def _candidates(columns: tuple[Any, ...], keys: tuple[tuple[str, Any], ...]) -> dict[str, list[str]]:
    """For each place, the names that are worth looking for in a record with these columns."""
    folded = {str(column).strip().lower() for column in columns} | {str(column) for column in columns}
    return {
        place: [
            name
            for name in key_names(dict(keys), place)
            if folded & {name, name.lower(), name.partition(".")[0].lower()}
        ]
        for place in USUAL_KEYS
    }


class Places:
    """One record. Each column that is read is `take`n, so that the rest can be named."""

    def __init__(self, record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]) -> None:
        self.record, self.keys, self.notes = record, keys, notes
        self._names = _candidates(tuple(record), tuple(keys.items()))
        self._taken = {ONLINE_SOURCE_PATH_KEY}
        for place in ("messages", "prompt", "completion", "chosen"):
            if keys.get(place) and self._find(keys[place]) is None:
                raise RecordError(f"it has no column {keys[place]} (data.keys.{place}); {list_columns(record)}.")

    def _find(self, name: str) -> Found | None:
        if (column := find_column(self.record, name)) is not None:
            return Found(name, column, self.record[column])
        head, _, path = name.partition(".")
        column = find_column(self.record, head) if path else None
        value = None if column is None else dig(self.record[column], path)
        return None if value is None else Found(name, f"{column}.{path}", value)

    def has(self, place: str) -> bool:
        """Whether a column for it is there, even an empty one."""
        return any(map(self._find, self._names[place]))

    def empty_text(self, place: str) -> Found | None:
        """A column for it that holds "", which `all` passes over as it does a null."""
        found = filter(None, map(self._find, self._names[place]))
        return next((each for each in found if isinstance(each.value, str) and not each.value), None)

    def all(self, place: str) -> list[Found]:
        """The columns that hold something for it and are not taken, the best first."""
        if not (names := self._names[place]):
            return []
        return [
            found
            for found in map(self._find, names)
            if found and not is_missing(found.value) and found.column not in self._taken
        ]

    def take(self, place: str, found: Found, rivals: list[Found] | None = None) -> Any:
        self._taken.add(found.column)
        self.notes.add(note("column", f"{found.column} → {place}"))
        for rival in rivals or ():
            if rival.column not in self._taken and not is_blank(rival.value):
                self._taken.add(rival.column)
                if rival.value != found.value:
                    self.notes.add(note("rival", found.column, rival.column, place))
        return found.value

    def first(self, place: str) -> Any:
        """Take the best column for it, if there is one."""
        found = self.all(place)
        return self.take(place, found[0], found) if found else None

    def pass_over(self, found: Found, kind: str | None = None) -> None:
        """A column that is not unused in the usual way: it repeats another, or has a note of its own."""
        self._taken.add(found.column)
        if kind is not None:
            self.notes.add(note(kind, found.column))

    def structured(self, value: Any) -> Any:
        """A CSV can hold a list or an object only as text."""
        return structure_of(value) if isinstance(value, str) and is_from_csv(self.record) else value

    def note_unused(self) -> None:
        for column, value in self.record.items():
            if column not in self._taken:
                self._note_unused(str(column), value)

    def _note_unused(self, column: str, value: Any) -> None:
        if column in self._taken or is_blank(value):
            return
        if not any(taken.startswith(f"{column}.") for taken in self._taken):
            self.notes.add(note("unused", column))
        elif isinstance(value := structure_of(value), Mapping):
            for key, inner in value.items():
                self._note_unused(f"{column}.{key}", inner)
