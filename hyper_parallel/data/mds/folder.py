"""Finds the MDS shards that an entry of `data.path` names, and checks them against their folder's index.json."""

import glob
import json
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from posixpath import basename, dirname, normpath

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.mds.shard import SHARD_ENDING, refuse_pickles
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo, OnFault, full_name, spelled_length

INDEX_NAME = "index.json"
MAX_INDEX_BYTES = 1 << 30
_INDEX_START = re.compile(rb'\W*(version"\W+\d+\W+)?shards"\s*:\s*\[')
# The files that may hold one shard, the uncompressed one first, each with its size.
_Forms = dict[str, int]


def find_shards(
    entry: str, found: list[FileInfo], storage: Storage, on_fault: OnFault
) -> tuple[list[FileInfo] | None, list[FileInfo]]:
    """Divide what `entry` matches into its MDS shards, in their index's order, and the files outside MDS folders.

    The shards are None if it has no part in such a folder. An index among `found` stands for all that it lists,
    whatever the indexes below it say. Of a shard that is there in both forms, the uncompressed one is taken.
    """
    files = {file.path: file for file in found if SHARD_ENDING.search(file.path)}
    indexes = {dirname(file.path): file for file in found if file.path.endswith(f"/{INDEX_NAME}")}
    shard_folders = {folder for path in files for folder in _parents(path)}
    indexes = {folder: file for folder, file in indexes.items() if folder in shard_folders or _is_index(file, storage)}
    if not files and not indexes:
        return None, found
    root = full_name(entry)
    # The outermost folders whose index was found. They are read whole, even where a glob matched the index alone.
    whole = {folder for folder in indexes if indexes.keys().isdisjoint(_parents(folder))}
    for folder in whole:
        if basename(folder) == "train" and f"{folder}_small" in whole:
            on_fault(
                DataError(
                    f"data.path={entry} has both {folder} and {folder}_small, which llm-foundry fills with the first "
                    "samples of the former, so those would be repeated. Name one of them."
                )
            )
        if not f"{folder}/".startswith(f"{root}/"):
            files |= {file.path: file for file in storage.find(f"{folder}/") if SHARD_ENDING.search(file.path)}
    # The shards that were matched without their index. It is looked for above them.
    named = {path for path in files if whole.isdisjoint(_parents(path))}
    deciding = {indexes[folder] for folder in whole} | _indexes_above(entry, set(map(dirname, named)), storage)

    shards: list[FileInfo] = []
    listed: set[str] = set()
    for index in sorted(deciding, key=lambda index: dirname(index.path)):
        by_name, is_whole = _read_index(index, storage), dirname(index.path) in whole
        for name in [SHARD_ENDING.sub(".mds", root)] if root in files else by_name:
            forms = by_name.get(name, {})
            if name not in listed and any(is_whole or path in named or _matches(root, path) for path in forms):
                listed.update(forms)
                try:
                    shards.append(_present_form(forms, files, index, storage))
                except DataError as error:
                    on_fault(error)
    for path in sorted(files.keys() - listed):
        on_fault(
            DataError(
                f"{path} is not listed in the {INDEX_NAME} of its dataset, or there is none. Copy that too, or finish "
                "the job that writes it. Add new shards to it with streaming's merge_index, and move others out."
            )
        )
    if not shards and not listed and not files:
        on_fault(DataError(f"data.path={entry} is an MDS dataset whose {INDEX_NAME} lists no shard. Write it again."))
    others = [file for file in found if file.path not in files and indexes.get(dirname(file.path)) != file]
    if strays := [file.path for file in others if not whole.isdisjoint(_parents(file.path))]:
        warn_once(f"data.path={entry}: passed over {len(strays)} files that {INDEX_NAME} omits, such as {strays[0]!r}.")
    return shards, [file for file in others if whole.isdisjoint(_parents(file.path))]


def _is_index(file: FileInfo, storage: Storage) -> bool:
    return _INDEX_START.match(storage.read_ranges([(file, 0, min(file.size, 256))])[0]) is not None


def _parents(path: str) -> Iterator[str]:
    while (path := path.rpartition("/")[0]) and not path.endswith(":/"):
        yield path


def _matches(pattern: str, path: str) -> bool:
    """Whether a folder or a glob would have given this file, had it been there."""
    if "**" in pattern:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    head = "/".join(path.split("/")[: pattern.count("/") + 1])
    return head == pattern or fnmatchcase(head, pattern)


def _indexes_above(entry: str, folders: set[str], storage: Storage) -> set[FileInfo]:
    """The nearest index of each folder of shards, which may be a merged one a level or two above.

    Where a glob begins above them, the index there counts too: it tells of subfolders in which nothing was found.
    """
    exists = cache(storage.exists)
    paths = {
        next(filter(exists, [f"{home}/{INDEX_NAME}" for home in [folder, *_parents(folder)][:3]]), "")
        for folder in folders
    }
    outer = f"{full_name(entry)[: spelled_length(entry)]}/{INDEX_NAME}"
    if folders and glob.has_magic(entry) and exists(outer) and _is_index(storage.info(outer), storage):
        paths.add(outer)
    return set(map(storage.info, filter(None, paths)))


def _present_form(forms: _Forms, files: Mapping[str, FileInfo], index: FileInfo, storage: Storage) -> FileInfo:
    there = [path for path in forms if path in files] or list(filter(storage.exists, forms))
    if not there:
        raise DataError(f"{list(forms)[-1]} is missing, though {index.path} lists it. Copy the whole folder.")
    file = files.get(there[0]) or storage.info(there[0])
    if file.size != forms[file.path]:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, and {index.path} promises {forms[file.path]:,}. It is truncated, "
            "a Git LFS pointer, or from another dataset. Copy it again."
        )
    return file


@lru_cache(maxsize=4)  # task=verify opens each shard by itself
def _read_index(index: FileInfo, storage: Storage) -> dict[str, _Forms]:
    """The shards that an index lists, by their uncompressed files' paths."""
    if index.size > MAX_INDEX_BYTES:
        raise DataError(f"{index.path} is over the limit of {MAX_INDEX_BYTES:,} bytes. Name the folders of its parts.")
    content, shards = storage.read_bytes(index), {}
    try:
        described = json.loads(content)
        if described["version"] != 2:
            raise DataError(f"{index.path} has version {described['version']!r:.20}, and only version 2 can be read.")
        for shard in described["shards"]:
            if shard["format"] != "mds":
                raise DataError(
                    f"{index.path} lists shards in the format {shard['format']!r:.20}, and only mds is read by its "
                    "index. Name the files of records by a glob, such as 'corpus/shard.*.json'."
                )
            refuse_pickles(shard["column_names"], shard["column_encodings"], dirname(index.path))
            parts = (shard["raw_data"], *filter(None, [shard.get("zip_data")]))
            forms = {_path_in(dirname(index.path), part["basename"]): int(part["bytes"]) for part in parts}
            if (name := next(iter(forms))) in shards:
                raise ValueError(f"it lists {basename(name)} twice")
            shards[name] = forms
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{index.path} is not a whole index of MDS shards: {error!r:.160}. Copy it again.") from None
    return shards


def _path_in(folder: str, name: str) -> str:
    name = normpath(name.replace("\\", "/"))
    if name.startswith(("/", "../")) or not name.isprintable() or not SHARD_ENDING.search(name):
        raise ValueError(f"{name} is not an .mds file in its folder")
    return f"{folder}/{name}"
