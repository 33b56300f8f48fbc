"""Which files a `data.path` names, and the format of each."""

import json
import re
from fnmatch import fnmatchcase
from functools import lru_cache
from posixpath import basename, dirname, splitext
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_FILE_FORMATS
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.listing import Listing, OnFault, spelled_length, stop_at, warn_of_splits
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_info import FileInfo, full_name

FILE_FORMATS = ONLINE_FILE_FORMATS | {".ndjson": "json", ".tsv": "csv", ".txt": "text", ".feather": "arrow"}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}

_KNOWN = (
    f"The endings read are {', '.join(sorted(FILE_FORMATS))}; those of text may be followed by .gz or .zst. "
    "Convert or rename it, or narrow data.path with a glob such as 'corpus/*.jsonl'."
)
_LEFTOVER = re.compile(r"(^|/)(~\$|(__MACOSX|__pycache__|_temporary|_delta_log)/)")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|copying)(\.txt|\.json)?|_[^.]*|thumbs\.db"
    r"|.*\.(md|rst|py|sh|ipynb|ya?ml|toml|ini|crc|md5|sha256|lock|log"
    r"|png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|mkv|avi|webm|wav|mp3|flac|ogg|m4a|opus)",
    re.IGNORECASE,
)
_SAVED_INFO = re.compile(r"dataset_infos?\.json", re.IGNORECASE)
_UNREADABLE_DATA = re.compile(
    r".*\.(gz|zstd?|bz2|xz|lz4|br|snappy|zip|7z|tar|tgz|xlsx?|ods|orc|avro|pq|jsonlines|(jsonl?|csv|tsv|txt)[.-]\d+)",
    re.IGNORECASE,
)


class FileFormat(NamedTuple):
    name: str
    ending: str
    compression: str | None


def file_format(path: str) -> FileFormat | None:
    """By the file's ending, in any case; None for one that is not read."""
    stem, ending = splitext(basename(path).lower())
    compression = COMPRESSIONS.get(ending)
    if compression:
        ending = splitext(stem)[1]
    name = FILE_FORMATS.get(ending)
    # Tables compress their own parts, and cannot be read without seeking.
    if name is None or (compression and name in ("parquet", "arrow")):
        return None
    return FileFormat(name, ending, compression)


def find_files(path: Any, storage: Storage, on_fault: OnFault = stop_at) -> list[FileInfo]:
    """The data files of a file, glob or folder, sorted; or of a list of these, in the list's order."""
    listing = Listing[FileInfo](
        lambda file: [file.path],
        "a file, a glob, a folder, or a list of these.",
        lambda file: f"data.path names {file.path} twice. List it once; data=blend repeats data by weight.",
    )
    return listing.gather(path, lambda entry: _find(entry, storage), on_fault)


def _find(path: str, storage: Storage) -> list[FileInfo]:
    found = storage.find(path)
    if not found:
        raise DataError(f"data.path={path} matches no file.")
    root = full_name(path)
    if found[0].path == root:
        if file_format(root) is None:
            raise ConfigError(f"data.path={path} is not in a format that can be read. {_KNOWN}")
        return found

    # Only what lies below the part that the user spelled out is judged.
    shared = spelled_length(path)
    leftovers = {file for file in found if _LEFTOVER.search(file.path[shared:])}
    files, unknown = [], []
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
    if others := len(found) - len(files) - len(unknown) - len(doubtful):
        _tell_once(f"data.path={path}: passed over {others} files that hold no records, such as notes and media.")
    _warn_of_mixtures(files, path)
    return files


def _is_asked_for(name: str, pattern: str) -> bool:
    """`*.json` means citation.json too. `*.txt` does not mean LICENSE.txt, which would be read as text unnoticed."""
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
    warn_of_splits(path, [file.path for file in files])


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


@lru_cache(maxsize=256)
def _tell_once(message: str) -> None:
    logger.info("%s", message)
