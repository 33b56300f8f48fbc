"""Finds a record's columns by name, whatever their case, and reads their values as text, flags or lists."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.listing import file_format

_MOST_LISTED = 40
_FLAG_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
UNREADABLE_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def column_names(record: Mapping[str, Any]) -> list[str]:
    return [str(name) for name in record if name != ONLINE_SOURCE_PATH_KEY]


def list_columns(record: Mapping[str, Any]) -> str:
    """A clause that lists the record's columns, for an error message."""
    names = [name[:60] for name in column_names(record)]
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"its columns are {', '.join(names[:_MOST_LISTED])}{more}" if names else "it has no columns"


def find_column(record: Mapping[str, Any], name: str) -> str | None:
    """The column of that name, or else the one that differs from it only in case or outer spaces."""
    if name in record:
        return name
    matches = [key for key in record if isinstance(key, str) and key.strip().lower() == name.lower()]
    if len(matches) > 1:
        raise RecordError(f"its columns {' and '.join(matches)} could both be {name}. Name one of them exactly.")
    return matches[0] if matches else None


def check_record(record: Any) -> None:
    if not isinstance(record, (dict, Mapping)):
        raise RecordError(f"it is of type {type(record).__name__}, and a record must be an object with named columns.")


def is_from_csv(record: Mapping[str, Any]) -> bool:
    return _is_csv(str(record.get(ONLINE_SOURCE_PATH_KEY)))


@lru_cache(maxsize=64)
def _is_csv(path: str) -> bool:
    return (form := file_format(path)) is not None and form.name == "csv"


def is_missing(value: Any) -> bool:
    """A null, an empty cell, or the NaN that pandas writes for either."""
    return value is None or (not value if isinstance(value, str) else isinstance(value, float) and value != value)


def is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, list | tuple | Mapping) and not value)


def first_key(owner: Mapping[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if owner.get(name) is not None), None)


def as_text(value: Any, subject: str) -> str:
    """The value as text. A number or an object becomes its JSON, as a CSV would hold it."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"{subject} must be text, not {type(value).__name__}.") from None


def as_flag(value: Any) -> bool | None:
    """The value as a bool, or None if it is anything but true, false, 1 or 0."""
    if isinstance(value, str):
        return _FLAG_WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def from_json(value: Any, subject: str) -> Any:
    """Parse a string as JSON, or as the Python literal that pandas writes to a CSV. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("[", "{")):
            with suppress(*UNREADABLE_LITERAL):
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
        raise RecordError(f"{subject} cannot be read as JSON ({error}).") from None


def structure_of(value: Any) -> Any:
    """Parse a string that holds a list or an object. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RecordError):
            return from_json(value, "")
    return value


def as_list(value: Any, subject: str) -> list[Any]:
    value = from_json(value, subject)
    # `datasets` stores a sequence of objects as an object of lists.
    if isinstance(value, Mapping) and len(value) > 1 and all(isinstance(each, list) for each in value.values()):
        with suppress(ValueError):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple):
        raise RecordError(f"{subject} must be a list, not of type {type(value).__name__}.")
    return list(value)


def dig(value: Any, path: str) -> Any:
    """Follow a dotted path of keys and list positions into a value. Return None if it leads nowhere."""
    for step in path.split("."):
        value = structure_of(value)
        if isinstance(value, Mapping):
            value = value.get(step)
        elif isinstance(value, list | tuple) and step.removeprefix("-").isdecimal():
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            return None
    return value
