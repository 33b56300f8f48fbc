"""Matches a file's column names to those that a transform asks for, and quotes them in messages."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from hyper_parallel.data.constants import OMNI_CP_TOKEN_FIELDS
from hyper_parallel.data.errors import ConfigError, RecordError, suggest

_LISTED = 40
# A file's columns are inferred from this many of its first records.
SAMPLED_RECORDS = 100
# Transforms ask for these beside input_ids. Alone they do not identify the right table: `labels` may be classes.
_COMPANIONS = set(OMNI_CP_TOKEN_FIELDS) - {"input_ids"}


def excerpt(text: str, most: int = 40) -> str:
    """Text from a file, made fit for a message: shortened, quoted, and with control characters escaped."""
    return repr(text[:most]) + ("..." if len(text) > most else "")


def list_names(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isidentifier() and len(name) <= 40 else excerpt(name) for name in names[:_LISTED])
    return shown + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def fold(name: str) -> str:
    return name.strip().casefold()


@lru_cache(maxsize=256)
def match_columns(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    """Map the file's names to wanted ones: an equal name, or else the only one that differs by case or spaces."""
    matches = {}
    for name in wanted:
        near = {name} if name in names else {x for x in names if fold(x) == fold(name) and x not in wanted}
        if len(near) == 1:
            matches[near.pop()] = name
    return matches


def has_wanted(names: Sequence[str], wanted: tuple[str, ...] | None) -> bool:
    found = match_columns(tuple(names), wanted).values() if wanted else ()
    return any(name not in _COMPANIONS or (name,) == (wanted or ())[:1] for name in found)


def lone_column(records: Iterable[Any]) -> str | None:
    """If most records have only one column, and none has `text` or `input_ids`, its name. It is taken as the text."""
    shapes = Counter(tuple(record) for record in records if isinstance(record, Mapping))
    if not shapes or any(has_wanted(list(map(str, shape)), ("text", "input_ids")) for shape in shapes):
        return None
    ((usual, _),) = shapes.most_common(1)
    return usual[0] if len(usual) == 1 else None


def check_lone_column(record: Mapping[str, Any], usual: Callable[[], str | None]) -> None:
    """Refuse a record whose only column is not the file's usual one, such as a bare id or an error message."""
    if len(record) == 1 and fold(name := str(next(iter(record)))) not in ("text", "input_ids") and name != usual():
        raise RecordError(
            f"it has no column text; its only column is {list_names([name])}, which is not the text of the others. "
            "If it is the text, set data.text_key."
        )


def select_columns(names: Sequence[str], wanted: tuple[str, ...] | None, path: str) -> dict[str, str]:
    """Map the columns to read from a table to the names that they get.

    If the first wanted column is absent, all columns are read, so that the transform sees the whole table.
    """
    matches = match_columns(tuple(names), wanted) if wanted else {}
    # The only column of a table is its text, unless the user has named another.
    if wanted and not has_wanted(names, wanted) and not (len(names) == 1 and wanted[0] == "text"):
        raise ConfigError(
            f"{path} has no column {wanted[0]}. Its columns are {list_names(names)}."
            f"{suggest(wanted[0], [name for name in names if name.isidentifier() and len(name) <= 40])} "
            "Name the right one with data.text_key, or with data.keys for conversations."
        )
    for name in matches if wanted else filter(str.strip, names):
        if names.count(name) > 1:
            raise ConfigError(f"{path} has {names.count(name)} columns named {excerpt(name)}. Rename all but one.")
    if wanted and wanted[0] in matches.values():
        return matches
    bare = Counter(name.strip() for name in names)
    kept = (name for name in names if name.strip() and names.count(name) == 1)
    return {name: matches.get(name, name.strip() if bare[name.strip()] == 1 else name) for name in kept}
