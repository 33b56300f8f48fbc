"""Finds the raw data files that `data.path` names, and the format of each."""

import json
import re
from fnmatch import fnmatchcase
from posixpath import basename, dirname, splitext
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_FILE_FORMATS
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.logger import tell_once, warn_once
from hyper_parallel.data.mds.folder import find_shards
from hyper_parallel.data.mds.shard import SHARD_ENDING
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import (
    FileInfo,
    OnFault,
    PathListing,
    full_name,
    spelled_length,
    stop_at,
)

FILE_FORMATS = ONLINE_FILE_FORMATS | {".ndjson": "json", ".tsv": "csv", ".txt": "text", ".feather": "arrow"}
FILE_FORMATS |= {".tar": "tar", ".traj": "json", ".mds": "mds"}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}

# The endings of prose and source code. In a folder, only these are read as paragraphs or whole files.
TEXT_ENDINGS = {
    f".{ending}"
    for endings in (
        "txt text md markdown mdx rst tex org adoc html htm xml srt vtt css scss yaml yml toml ini proto cmake",
        "py pyi c h cc cpp cxx hpp cu cuh cs java kt scala go rs swift m js jsx mjs ts tsx vue rb php pl lua r jl",
        "sh bash ps1 sql hs ml ex exs erl clj lisp el dart zig f90 asm s v sv vhd sol lean",
    )
    for ending in endings.split()
}

_KNOWN = (
    f"The endings read are {', '.join(sorted(FILE_FORMATS))}; those of text may be followed by .gz or .zst. "
    "Convert or rename it, or narrow data.path with a glob such as 'corpus/*.jsonl'. "
    "For books and source code of any ending, set data.document=file."
)
_LEFTOVER = re.compile(r"(^|/)(~\$|(__MACOSX|__pycache__|_temporary|_delta_log)/)")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|copying)(\.txt|\.json)?|_[^.]*|thumbs\.db"
    r"|.*\.(md|rst|py|sh|ipynb|ya?ml|toml|ini|crc|md5|sha256|lock|log"
    r"|png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|mkv|avi|webm|wav|mp3|flac|ogg|m4a|opus)",
    re.IGNORECASE,
)
_NOTICE = re.compile(r"(readme|licen[cs]e|notice|changelog|citation|copying)(\.(txt|md|rst))?", re.IGNORECASE)
_SAVED_INFO = re.compile(r"dataset_infos?\.json", re.IGNORECASE)
_UNREADABLE_DATA = re.compile(
    r".*\.(gz|zstd?|bz2|xz|lz4|br|snappy|zip|7z|tar|tgz|xlsx?|ods|orc|avro|pq|jsonlines|(jsonl?|csv|tsv|txt)[.-]\d+)",
    re.IGNORECASE,
)


class FileFormat(NamedTuple):
    name: str
    ending: str
    compression: str | None


def file_format(path: str, document: str = "line") -> FileFormat | None:
    """The format by the file's ending, in any case, or None. Unless `document` is `line`, every file is text."""
    # An MDS shard has codecs of its own, which its reader undoes.
    stem, ending = splitext(SHARD_ENDING.sub(".mds", basename(path).lower()))
    compression = COMPRESSIONS.get(ending)
    if compression:
        ending = splitext(stem)[1]
    name = FILE_FORMATS.get(ending) if document == "line" else "text"
    # Tables compress their own parts, and cannot be read without seeking.
    if name is None or (compression and name in ("parquet", "arrow", "tar", "mds")):
        return None
    return FileFormat(name, ending, compression)


def find_files(path: Any, storage: Storage, on_fault: OnFault = stop_at, document: str = "line") -> list[FileInfo]:
    """The data files of a file, glob or folder, sorted; or of a list of these, in the list's order.

    In a folder or a glob, notes, media, leftovers and unknown endings are passed over, and the log says so. Data that
    cannot be read, such as .bz2, is an error. Of a folder saved by `datasets` or as MDS, only the shards are read. A
    file that is found through a link too is read once, under its own name. Files of another split are left out.
    """
    listing = PathListing[FileInfo](
        lambda file: [file.path],
        "a file, a glob, a folder, or a list of these.",
        lambda file: f"data.path names {file.path} twice. List it once; data=blend repeats data by weight.",
        are_documents=document != "line",
    )
    if document != "line":
        return listing.gather(path, lambda entry: _find_documents(entry, storage, document), on_fault)
    return listing.gather(path, lambda entry: _find(entry, storage, on_fault), on_fault)


def _find_documents(path: str, storage: Storage, document: str) -> list[FileInfo]:
    """Find text files. In a folder they need a known ending; a file name, or a glob's ending, may have any."""
    found, root = _matches(path, storage), full_name(path)
    shared = len(dirname(re.split(r"[*?[]", root + "/")[0]))
    is_named = found[0].path == root
    is_spelt = is_named or re.search(r"[*?[].*\.\w+$", basename(root))
    files, others = [], []
    for file in found:
        form, usual = file_format(file.path, document), file_format(file.path)
        holds_records = usual is not None and usual.name != "text"
        if holds_records and is_spelt:
            raise ConfigError(
                f"data.document={document} is for text files, and {file.path} holds records, each of which is a "
                "document. Unset data.document."
            )
        is_text = form is not None and (is_spelt or form.ending in TEXT_ENDINGS)
        is_aside = _LEFTOVER.search(file.path[shared:]) or _NOTICE.fullmatch(basename(file.path))
        if is_named or (is_text and not is_aside):
            files.append(file)
        else:
            others.append(basename(file.path))
    if not files:
        raise DataError(
            f"data.path={path} holds no text file for data.document={document}, only {others[:5]}. "
            "For another ending, spell it in a glob such as 'corpus/**/*.ext'."
        )
    if others:
        warn_once(
            f"data.path={path}: passed over {len(others)} files that are not known as prose or source code, or are "
            f"notices, such as {others[:5]}. If they are data, name them in a list or by a glob."
        )
    return files


def _matches(path: str, storage: Storage) -> list[FileInfo]:
    if not (found := storage.find(path)):
        looked = "" if full_name(path) == path else f" It was looked for as {full_name(path)}."
        raise DataError(f"data.path={path} matches no file.{looked} Name a file, a folder or a glob that exists.")
    return found


def _find(path: str, storage: Storage, on_fault: OnFault) -> list[FileInfo]:
    mds, found = find_shards(path, _matches(path, storage), storage, on_fault)
    root = full_name(path)
    if mds is not None and not any(file_format(file.path) or _UNREADABLE_DATA.fullmatch(file.path) for file in found):
        return mds
    if found[0].path == root:
        if file_format(root) is None:
            raise ConfigError(f"data.path={path} is not in a format that can be read. {_KNOWN}")
        return found

    # Only what lies below the part that the user spelled out is judged.
    shared = spelled_length(path)
    leftovers = {file for file in found if _LEFTOVER.search(file.path[shared:])}
    # img2dataset and WebDataset describe their shards in files beside them.
    shards = {file.path[:-4] for file in found if file.path.lower().endswith(".tar")}
    leftovers |= {file for file in found if shards and _describes_shards(file.path, shards)}
    files, unknown = list(mds or ()), []
    doubtful = [file.path for file in sorted(leftovers) if file_format(file.path)]
    for file in _without_saved_extras([file for file in found if file not in leftovers], path, storage):
        name = basename(file.path)
        if _SAVED_INFO.fullmatch(name):
            continue
        if _NOT_DATA.fullmatch(name) and not _is_asked_for(name, basename(root)):
            if file_format(name):
                doubtful.append(file.path)
        elif file_format(name):
            files.append(file)
        elif _UNREADABLE_DATA.fullmatch(name):
            raise ConfigError(f"data.path={path} holds {file.path!r}, which cannot be read. {_KNOWN}")
        else:
            unknown.append(name)
    if len(doubtful) == 1:
        warn_once(f"data.path={path}: passed over {doubtful[0]!r}. If it is data, name it in a list.")
    elif doubtful:
        warn_once(
            f"data.path={path}: passed over {len(doubtful)} files, such as {doubtful[:5]}. "
            "If they are data, name them in a list."
        )
    if not files:
        raise DataError(f"data.path={path} holds no data file{f', only {unknown[:5]}' if unknown else ''}. {_KNOWN}")
    if unknown:
        warn_once(f"data.path={path}: passed over {len(unknown)} files of no known format, such as {unknown[:5]}.")
    if others := len(found) + len(mds or ()) - len(files) - len(unknown) - len(doubtful):
        tell_once(f"data.path={path}: passed over {others} files that hold no records, such as notes and media.")
    _warn_of_mixtures(files, path)
    return files


def _describes_shards(path: str, shards: set[str]) -> bool:
    stem = re.sub(r"(\.parquet|(_stats)?\.json)$", "", path)
    return (stem != path and stem in shards) or basename(path) in ("sizes.json", "_info.json", "shardindex.json")


def _is_asked_for(name: str, pattern: str) -> bool:
    """Whether a glob asks for a file that looks like a note: `*.json` takes citation.json, `*.txt` no LICENSE.txt."""
    return name.lower().endswith(".json") and ".json" in pattern.lower() and fnmatchcase(name, pattern)


def _warn_of_mixtures(files: list[FileInfo], path: str) -> None:
    if empty := [basename(file.path) for file in files if file.size == 0]:
        warn_once(f"data.path={path} holds {len(empty)} empty files, such as {empty[:5]}.")
    forms = {
        form.ending + (f" ({form.compression})" if form.compression else "")
        for x in files
        if (form := file_format(x.path))
    }
    if len(forms) > 1:
        warn_once(f"data.path={path} reads files of several kinds as one dataset: {', '.join(sorted(forms))}.")


def _without_saved_extras(files: list[FileInfo], path: str, storage: Storage) -> list[FileInfo]:
    """In a folder saved by `datasets`, leave out its state, and the cache files that `map` leaves beside the data."""
    by_path = {file.path: file for file in files}
    for file in files:
        folder, name = dirname(file.path), basename(file.path)
        if name == "dataset_dict.json":
            splits = sorted({basename(dirname(other)) for other in by_path if dirname(dirname(other)) == folder})
            if len(splits) > 1:
                raise ConfigError(
                    f"data.path={path} holds a DatasetDict, whose splits ({', '.join(splits)}) would be mixed. "
                    f"Name one split's folder, or set data.path={{train: {folder}/train, valid: ...}}."
                )
            del by_path[file.path]
        elif name == "state.json" and f"{folder}/dataset_info.json" in by_path:
            try:
                listed = {f"{folder}/{x['filename']}" for x in json.loads(storage.read_bytes(file))["_data_files"]}
            except (ValueError, KeyError, TypeError, RecursionError):
                raise DataError(f"{file.path} does not list the dataset's files. Save the dataset again.") from None
            if missing := sorted(listed - by_path.keys()):
                raise DataError(f"{file.path} lists {missing[0]!r}, which is missing. Copy the dataset again.")
            del by_path[file.path]
    return [file for file in by_path.values() if not re.fullmatch(r"cache-\w{16,}\.arrow", basename(file.path))]
