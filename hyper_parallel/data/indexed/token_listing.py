"""Which of the files that an entry of `data.path` finds are other tools' token files, and what belongs to each."""

import glob
import re
from collections.abc import Iterable, Sequence
from posixpath import basename
from typing import Any

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.formats import bin, ds, npy
from hyper_parallel.data.indexed.token_file import TokenFile
from hyper_parallel.data.listing import OnFault, warn_of_splits
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_info import FileInfo, full_name

# Each has `describe`, and `BESIDE`: the endings of the files that go with one, and their fields in `TokenFile`.
FORMATS = {".bin": bin, ".ds": ds, ".npy": npy}
_ENDINGS = (*FORMATS, *(ending for form in FORMATS.values() for ending in form.BESIDE), ".idx")
# The indexes that are a sure sign of a file of tokens.
_OWNERS = {".ds.index": ".ds", ".csv.gz": ".npy"}
_PACKED = re.compile(r"\.(bin|ds|npy)\.(gz|zstd?|bz2|xz|lz4|zip)$", re.IGNORECASE)
_LABELS = re.compile(r"(labels?|loss|attention)_mask|^labels(?![a-z])", re.IGNORECASE)
_MEGATRON_TABLE = re.compile(r"(_idx|_index)\.npy$")


def _split(path: str) -> tuple[str, str]:
    """The stem, and the known ending in lower case or nothing."""
    ending = next((ending for ending in _ENDINGS if path[-len(ending) :].lower() == ending), "")
    return path[: len(path) - len(ending)], ending


def find_token_files(
    entry: str, found: Sequence[FileInfo], storage: Storage, on_fault: OnFault
) -> list[TokenFile] | None:
    """None if there are none. Endings may be in any letter case.

    `found` is what the entry itself names, which may leave out a file's index.
    """
    if not found and not entry.endswith(("/", "**")):
        found = [file for ending in (".ds", ".npy") for file in storage.find(entry + ending)]
    chosen = sorted({file for file in found if _split(file.path)[1] in FORMATS})
    if not chosen:
        return None
    files = {_split(file.path): file for file in [*found, *_beside(entry, chosen, found, storage)]}
    for (stem, ending), file in files.items():
        if ending == ".idx":
            on_fault(DataError(f"{file.path} and its .bin are read as a pair only with lower-case endings."))
        elif ending in _OWNERS and (stem, _OWNERS[ending]) not in files:
            if any(_split(other.path)[1] == _OWNERS[ending] for other in chosen):
                on_fault(DataError(f"{stem}{_OWNERS[ending]} is missing, and {file.path} is there. Copy it too."))
        elif _PACKED.search(file.path) and _split(file.path.rpartition(".")[0]) not in files:
            on_fault(DataError(f"{file.path} is compressed, so it cannot be read in place. Unpack it."))

    token_files = []
    for file in chosen:
        stem, ending = _split(file.path)
        if _LABELS.search(basename(stem)) and file.path != full_name(entry):
            on_fault(
                DataError(
                    f"By its name {file.path} holds labels or a mask, which are not read. To train on every token, "
                    "name the token files alone in data.path, by a glob."
                )
            )
            continue
        parts: dict[str, Any] = {
            field: files[stem, other] for other, field in FORMATS[ending].BESIDE.items() if (stem, other) in files
        }
        token_files.append(TokenFile(file, ending, **parts))
    warn_of_splits(entry, [file.path for file in chosen])
    return token_files


def _beside(entry: str, chosen: Sequence[FileInfo], found: Sequence[FileInfo], storage: Storage) -> list[FileInfo]:
    """A folder's listing holds them already. One pattern finds those of `*.ds`, which spares a store many requests."""
    if all(file.path.startswith(full_name(entry) + "/") for file in chosen):
        return []
    indexed = {stem for stem, ending in (_split(file.path) for file in found) if ending in _OWNERS}
    lone = [file.path for file in chosen if not (glob.has_magic(entry) and _split(file.path)[0] in indexed)]
    names = set()
    for name in [entry] if _split(entry)[1] in FORMATS else lone:
        stem, ending = _split(name)
        for other in FORMATS[ending].BESIDE:
            names |= {stem + other, stem + other.upper(), stem + other.replace(ending, name[len(stem) :], 1)}
    return [file for name in sorted(names) for file in storage.find(name)]


def warn_of_token_files(entry: str, paths: Iterable[str]) -> None:
    """For an entry that holds Megatron pairs, beside which Megatron keeps tables of its own as .npy."""
    others = sorted(path for path in paths if _split(path)[1] in (".ds", ".npy") and not _MEGATRON_TABLE.search(path))
    if others:
        warn_once(
            f"data.path={entry}: read its .bin/.idx pairs, and passed over {len(others)} files such as {others[0]!r}. "
            "If they are tokens, name them in a list."
        )
