"""The errors that a user can fix, and checks for options. The command line prints these without a traceback."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any, TypeVar


class UserError(ValueError):
    """The base class. Its message names the option, or the file and row, and says how to fix the problem."""

    # If it stopped a corpus of conversations, that corpus, for `migrations/former_reading.py` to read as it once was.
    corpus: Any = None


class ConfigError(UserError):
    """A setting is wrong."""


class EmptySplitError(ConfigError):
    """The settings give this split no data."""


class DataError(UserError):
    """Data is missing, damaged or out of reach."""


class StoreError(DataError):
    """A store or a disk has failed, or its data changed during the run. `data.on_error=skip` never skips this."""


class EmptyDataError(DataError):
    """The files are undamaged, but hold no sample."""


class OversizedError(DataError):
    """Samples are too long to be trained whole, and `packing.oversized` does not say what to do with them."""


class RecordError(DataError):
    """One record is unusable; `data.on_error=skip` may pass over it."""


class UndecidedRecordError(RecordError):
    """A record can be trained on only once an option says how. `data.on_error=skip` does not decide that."""


class MediaError(RecordError):
    """A record's image, video or audio is missing, damaged or unusable."""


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
    """Raise a `ConfigError` unless `value` is a finite number above 0. With `zero`, 0 is allowed too."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or not (value or zero):
        raise ConfigError(f"{option}={value!r} must be a number {'of at least' if zero else 'above'} 0.")


def check_bool(option: str, value: Any) -> None:
    """Raise a `ConfigError` unless `value` is a bool."""
    if not isinstance(value, bool):
        raise ConfigError(f"{option}={value!r} must be a bool: true or false.")


T = TypeVar("T")


class NewerFormatError(DataError):
    """A file is undamaged, but was written by a newer release with something that this one would ignore."""


def refuse_unknown_keys(path: object, stored: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := sorted(stored.keys() - set(known)):
        raise NewerFormatError(
            f"{path} was written by a newer release: this one does not know its key {unknown[0][:40]!r}. "
            "Upgrade hyper-parallel."
        )


def from_stored(kind: type[T], stored: Mapping[str, Any], path: object) -> T:
    """Build a dataclass from stored JSON. An unknown key raises `NewerFormatError`, and a missing one `TypeError`."""
    declared = fields(kind)  # type: ignore[arg-type]
    if all(each.name in stored for each in declared if each.default is each.default_factory is MISSING):
        refuse_unknown_keys(path, stored, (each.name for each in declared))
    return kind(**stored)
