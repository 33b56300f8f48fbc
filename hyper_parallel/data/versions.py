"""Telling what a later release stored from what is damaged."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from hyper_parallel.data.errors import DataError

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
