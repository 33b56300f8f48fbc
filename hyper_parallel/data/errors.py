"""Mistakes that a user can mend. The command line prints them without a traceback."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any, TypeVar


class UserError(ValueError):
    """The message names the option, or the file and row, and the fix."""


class ConfigError(UserError):
    """A setting is wrong."""


class EmptySplitError(ConfigError):
    """The settings give this split no data."""


class DataError(UserError):
    """Data is missing, damaged or out of reach."""


class StoreError(DataError):
    """A store or a disk has failed, or has changed under the run. No record is to blame, so none is skipped."""


class EmptyDataError(DataError):
    """The files are whole, and hold no sample."""


class RecordError(DataError):
    """One record is unusable; `data.on_error=skip` may pass over it."""


class MediaError(RecordError):
    """A record's image, video or sound is missing, damaged or unfit."""


class StateError(UserError):
    """A saved state or checkpoint cannot be resumed exactly."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence naming the nearest of `known`, with a leading space, or nothing."""
    nearest = get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def check_choice(option: str, value: Any, choices: Iterable[str]) -> None:
    """Raise a `ConfigError` that names `option`, unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise ConfigError(f"{option}={value} is not one of {', '.join(choices)}.{suggest(value, choices)}")


def check_integer(option: str, value: Any, least: int = 1, most: int | None = None) -> None:
    """Raise a `ConfigError` unless `value` is an integer from `least` to `most`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{option}={value!r} must be an integer of at least {least}.")
    if most is not None and int(value) > most:
        raise ConfigError(f"{option}={value} is over the limit of {most:,}.")


def check_number(option: str, value: Any, zero: bool = False) -> None:
    """A finite number above 0, or with `zero` also 0."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or not (value or zero):
        raise ConfigError(f"{option}={value!r} must be a number {'of at least' if zero else 'above'} 0.")


def check_bool(option: str, value: Any) -> None:
    """Raise a `ConfigError` unless `value` is a bool."""
    if not isinstance(value, bool):
        raise ConfigError(f"{option}={value!r} must be a bool: true or false.")


T = TypeVar("T")


class NewerFormatError(DataError):
    """A file is whole, but holds something that this release would not honour."""


def refuse_unknown_keys(path: object, stored: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := sorted(stored.keys() - set(known)):
        raise NewerFormatError(
            f"{path} was written by a newer release: this one does not know its key {unknown[0][:40]!r}. "
            "Upgrade hyper-parallel."
        )


def from_stored(kind: type[T], stored: Mapping[str, Any], path: object) -> T:
    """The dataclass with these fields. A missing one is damage, and raises `TypeError` even beside an unknown one."""
    declared = fields(kind)  # type: ignore[arg-type]
    if all(each.name in stored for each in declared if each.default is each.default_factory is MISSING):
        refuse_unknown_keys(path, stored, (each.name for each in declared))
    return kind(**stored)
