"""Finding a record's columns by name, whatever their case."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.listing import file_format

_MOST_LISTED = 40


def column_names(record: Mapping[str, Any]) -> list[str]:
    return [str(name) for name in record if name != ONLINE_SOURCE_PATH_KEY]


def list_columns(record: Mapping[str, Any]) -> str:
    """A clause for an error message."""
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


def first_value(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The value of the first of these columns that is there and not null."""
    for name in names:
        if (column := find_column(record, name)) is not None and record[column] is not None:
            return record[column]
    return None


def check_record(record: Any) -> None:
    if not isinstance(record, (dict, Mapping)):
        raise RecordError(f"it is of type {type(record).__name__}, and a record must be an object with named columns.")


def is_from_csv(record: Mapping[str, Any]) -> bool:
    return _is_csv(str(record.get(ONLINE_SOURCE_PATH_KEY)))


@lru_cache(maxsize=64)
def _is_csv(path: str) -> bool:
    return (form := file_format(path)) is not None and form.name == "csv"
