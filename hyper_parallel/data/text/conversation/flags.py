"""Reads the flags by which a record keeps a message out of the loss, and notes those whose meaning is not known."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import as_flag, dig, is_blank, is_missing
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.form import Message
from hyper_parallel.data.text.conversation.names import (
    FLAG_FILLERS,
    FLAG_NAME,
    FLAG_NEGATIONS,
    FLAG_WORDS,
    LOSS_FLAGS,
    OTHER_FLAGS,
)


def _words(name: Any) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name))]


@lru_cache(maxsize=1024)
def excluding_value(name: Any) -> bool | None:
    """The value by which a flag of this name keeps its message out of the loss, or None if the name does not say."""
    if str(name).lower() in LOSS_FLAGS:
        return LOSS_FLAGS[str(name).lower()]
    words = [word for word in _words(name) if word not in FLAG_FILLERS]
    meant = [word for word in words if word not in FLAG_NEGATIONS]
    return len(words) == 2 if len(meant) == 1 and meant[0] in FLAG_WORDS and len(words) <= 2 else None


@lru_cache(maxsize=1024)
def _is_named_like_a_flag(name: Any) -> bool:
    return FLAG_NAME.search(" ".join(_words(name))) is not None


def flags_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that may be loss flags, which an item passes on to the messages that it is read as."""
    return {
        key: value
        for key, value in item.items()
        if excluding_value(key) is not None or (_is_named_like_a_flag(key) and as_flag(value) is not None)
    }


def allows_training(value: Any, excluding: bool) -> bool:
    if is_missing(value):
        return True
    if (flag := as_flag(value)) is None:
        raise RecordError(f"has the weight or loss flag {value!r:.60}; only 0, 1, true and false can be honoured.")
    return flag != excluding


def pop_flags(message: Message, keys: Mapping[str, Any]) -> bool:
    """Remove the flags that have a meaning, by name or by `data.keys`, and return whether they allow training."""
    trained = True
    for slot, excluding in (("train", False), ("masked", True)):
        if name := keys.get(slot):
            trained &= allows_training(message.pop(name) if name in message else dig(message, name), excluding)
    for key in list(message):
        if (meaning := excluding_value(key)) is not None:
            trained &= allows_training(message.pop(key), meaning)
    return trained


def parts_allow_training(parts: Sequence[Mapping[str, Any]]) -> bool:
    verdicts = {pop_flags(dict(part), {}) for part in parts}
    if len(verdicts) > 1:
        raise RecordError("keeps only some of its parts out of the loss, and a flag counts only for a whole message.")
    return False not in verdicts


def unknown_flags(messages: Sequence[Message], keys: set[str]) -> set[str]:
    """Notes of those of the messages' unused `keys` that may keep an answer out of the loss.

    Such a key is named like a loss flag, or is true of some answers and false of others. One that only tells answers
    from the other turns changes nothing.
    """
    notes: set[str] = set()
    said = [each for each in messages if each["role"] == "assistant"]
    for key in keys.difference(OTHER_FLAGS):
        answers = [each.get(key) for each in said]
        for inner in (each for each in answers if isinstance(each, dict)):
            flagged = (name for name, value in inner.items() if excluding_value(name) == as_flag(value) is not None)
            notes.update(note("unknown_flag", f"{key}.{name}") for name in flagged)
        flags = {None if is_blank(value) else as_flag(value) for value in answers}
        others = {as_flag(each.get(key)) for each in messages if each["role"] == "user"}
        if _is_named_like_a_flag(key):
            is_by_role = len(flags) == len(others) == 1 and flags | others == {True, False}
            is_about_loss = any(word.startswith(("train", "loss", "mask")) for word in _words(key))
            has_values = any(not is_blank(value) for value in answers)
            is_unknown = not is_by_role and (flags != {None} or (is_about_loss and has_values))
        else:
            is_unknown = len({value for value in answers if isinstance(value, bool)}) == 2
        if is_unknown:
            notes.add(note("unknown_flag", key))
    return notes
