"""Tells held-out files from training files, by their names and by the other splits of `data.path`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

_WORD = re.compile(r"(?:^|[-_./\d])(train|training|test|eval|evaluation|val|valid|validation|dev)(?=$|[-_./\d])")
# What may follow the word that names a split: shard numbers, then file endings.
_TAIL = r"(?:[-_.]?(?:\d+|of|set|split|data|part|shard|text_document))*(?:\.\w+)*(?:/|$)"
_HELD_OUT_NAME = re.compile(rf"(?:^|/)(?:dev|(?:[^/]*[-_.])?(?:test|eval|evaluation|val|valid|validation)){_TAIL}")
_SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_named(name: Any) -> str | None:
    """Our name for a split that the Hub and `datasets` call `name`, or None if it is none of the usual three."""
    return _SPLITS_BY_NAME.get(str(name).lower())


class SplitEntry(str):
    """An entry of `data.path`, with what its listing must know of the splits.

    split_name: the split that it is listed for. None lists every file, whatever it is called.
    held_out: for the train split, the entries that name the other splits' files.
    """

    split_name: str | None = "train"
    held_out: Sequence[str] = ()


def entries_of(path: Any) -> list[str]:
    """The files, folders and globs that a `data.path` of any shape names."""
    if isinstance(path, Mapping):
        path = list(path.values())
    if isinstance(path, str | os.PathLike):
        return [os.fspath(path)]
    return [entry for each in path for entry in entries_of(each)] if isinstance(path, Sequence) else []


def for_split(path: Any, split_name: str | None, held_out: Sequence[str] = ()) -> Any:
    """`path`, in which each entry that was not yet a `SplitEntry` is one."""
    if isinstance(path, str | os.PathLike) and not isinstance(path, SplitEntry):
        entry = SplitEntry(os.fspath(path))
        entry.split_name, entry.held_out = split_name, held_out
        return entry
    if isinstance(path, Mapping):
        return {name: for_split(each, split_name, held_out) for name, each in path.items()}
    if isinstance(path, Sequence) and not isinstance(path, str | bytes):
        return [for_split(each, split_name, held_out) for each in path]
    return path


def named_for_other_splits(names: Sequence[str], is_train: bool, needs_train: bool = False) -> list[bool]:
    """Which of the files of one folder or glob belong to another split. `names` are their paths below that folder.

    A name such as `test.jsonl`, `wiki_eval-003.jsonl` or `valid/0.bin` is held out. Beside a file that is named for
    training, so is any other with such a word in it. With `needs_train`, no file is held out except beside one.
    """
    names = [name.lower() for name in names]
    words = [[word.startswith("train") for word in _WORD.findall(name)] for name in names]
    has_train = any(map(any, words))
    is_held_out = [
        bool(_HELD_OUT_NAME.search(name.rpartition("/")[2]) if any(own) else has_train or _HELD_OUT_NAME.search(name))
        and not all(own)
        and (has_train or not needs_train)
        for name, own in zip(names, words, strict=True)
    ]
    if is_train:
        return is_held_out
    return [any(own) and not held for own, held in zip(words, is_held_out, strict=True)]
