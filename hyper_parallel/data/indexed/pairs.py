"""Finds the .bin/.idx pairs, and other tools' token files, that `data.path` names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hyper_parallel.data.errors import DataError, EmptyDataError
from hyper_parallel.data.indexed.formats import SHARD_NAME, Manifest, ManifestShard
from hyper_parallel.data.indexed.token_files import (
    FORMATS,
    TokenFile,
    TokenOptions,
    find_token_files,
    warn_of_token_files,
)
from hyper_parallel.data.indexed.token_index import MDS_ENDING, TokenIndex, index_token_files
from hyper_parallel.data.mds.folder import find_shards
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo, OnFault, PathListing, stop_at

_ENDINGS = (".idx", ".bin", ".mask")
# The manifest of each prepared folder, and its shards by name.
_Folders = dict[str, tuple[Manifest, dict[str, ManifestShard]]]


class Pair(NamedTuple):
    """A .bin and its .idx. `manifest` and `shard` are set if task=prepare wrote them.

    For another tool's token file, `bin` is that file, `idx` and `mask` are in the cache, and `tokenizer` is the name
    that its metadata give. With `has_gaps`, other bytes lie around its sequences, which need not be aligned; each
    document is then one sequence. If the tokens had to be copied to the cache, `source` is the file that they are from.
    """

    idx: FileInfo
    bin: FileInfo
    mask: FileInfo | None
    manifest: Manifest | None = None
    shard: ManifestShard | None = None
    tokenizer: str | None = None
    has_gaps: bool = False
    source: str | None = None

    @property
    def name(self) -> str:
        """The file that the user knows the tokens by."""
        return self.source or self.bin.path

    @property
    def prefix(self) -> str:
        return self.name.removesuffix(".bin")

    @property
    def paths(self) -> list[str]:
        return [self.name, self.idx.path]


def find_pairs(
    path: Any, storage: Storage, on_fault: OnFault = stop_at, token_options: TokenOptions | None = None
) -> list[Pair]:
    """The sorted pairs of a prefix, file name, glob or folder. A list of these keeps its order.

    A `Pair` is returned as it is.
    """
    if isinstance(path, Pair):
        return [path]
    listing = PathListing[Pair | TokenFile](
        lambda item: item.paths,
        "a prefix, file, glob, folder or URL, or a list of them. To weight corpora, use data=blend.",
        lambda item: (
            f"data.path names {item.paths[0].removesuffix('.bin')} twice, so an epoch would repeat it. "
            "List it once; data=blend can give it more weight."
        ),
    )
    folders: _Folders = {}
    items = listing.gather(path, lambda entry: list(_items_of(entry, storage, folders, on_fault)), on_fault)
    token_files = [item for item in items if isinstance(item, TokenFile)]
    indexes = index_token_files(token_files, token_options or TokenOptions(), storage, on_fault)
    indexed = {file: _as_pair(file, index) for file, index in indexes.items()}
    pairs = [pair for item in items if (pair := item if isinstance(item, Pair) else indexed.get(item))]
    if token_files and not pairs and on_fault is stop_at:
        raise EmptyDataError(f"data.path={path} holds no documents.")
    return pairs


def _as_pair(file: TokenFile, index: TokenIndex) -> Pair:
    if index.copy:
        return Pair(index.idx, index.copy, index.mask, source=file.tokens.path)
    return Pair(index.idx, file.tokens, index.mask, tokenizer=index.tokenizer, has_gaps=file.ending == MDS_ENDING)


def _items_of(entry: str, storage: Storage, folders: _Folders, on_fault: OnFault) -> Sequence[Pair | TokenFile]:
    """The items of one entry. If it has any Megatron pair, every .bin must be one, so a lost .idx is noticed."""
    stem = entry[:-4] if entry.endswith((".bin", ".idx")) else entry
    found = [] if entry.endswith(("/", "**")) else [file for end in _ENDINGS for file in storage.find(stem + end)]
    named = {file.path for file in found}
    # A prefix wins over a folder of its name, but a wildcard means both.
    if not found or (stem == entry and any(mark in entry for mark in "*?[")):
        found += storage.find(entry)
    shards, found = find_shards(entry, found, storage, on_fault)
    mds = [TokenFile(shard, MDS_ENDING) for shard in shards or ()]
    if shards is not None and not any(file.path.lower().endswith((*FORMATS, *_ENDINGS)) for file in found):
        return mds
    files = {file.path: file for file in found}
    prefixes = sorted({path[:-4] for path in files if path.endswith((".bin", ".idx"))})
    is_prepared = any(SHARD_NAME.fullmatch(prefix.rpartition("/")[2]) for prefix in prefixes)
    if is_prepared or any(path.endswith((".idx", ".mask")) for path in files):
        warn_of_token_files(entry, files)
    elif (token_files := find_token_files(entry, found, storage, on_fault)) is not None:
        return mds + token_files
    if not prefixes and found:
        raise DataError(
            f"data.path={entry} holds no .bin/.idx pair and no .ds, .npy, .mds or .bin of tokens, "
            f"only files such as {found[0].path}. "
            "For raw files use data=text or data=chat; for an unfinished task=prepare, run it again."
        )
    if not prefixes:
        raise DataError(f"data.path={entry} matches nothing: there is no {stem}.idx, and no folder of pairs there.")

    pairs = []
    for prefix in prefixes:
        try:
            pairs.append(_pair_at(prefix, files, storage, folders))
        except DataError as error:
            on_fault(error)
    # A prefix or a glob may pick some shards of a folder, but the folder's own name means all of them.
    whole_folders = {pair.prefix.rpartition("/")[0] for pair in pairs if pair.shard and pair.idx.path not in named}
    present = set(prefixes)
    for folder in sorted(whole_folders):
        for absent in sorted({f"{folder}/{name}" for name in folders[folder][1]} - present):
            on_fault(DataError(f"{absent}.idx is missing, though the manifest lists it. Copy the whole folder."))
    return [*mds, *pairs]


def _pair_at(prefix: str, files: dict[str, FileInfo], storage: Storage, folders: _Folders) -> Pair:
    folder, _, name = prefix.rpartition("/")
    manifest = shard = None
    if SHARD_NAME.fullmatch(name):
        if folder not in folders:
            manifest = Manifest.read(folder, storage)
            folders[folder] = manifest, {shard.name: shard for shard in manifest.shards}
        manifest, shard = folders[folder][0], folders[folder][1].get(name)
        if shard is None:
            raise DataError(f"{prefix} is not in the manifest of its folder. Move it out of there.")
    for ending in _ENDINGS if shard and shard.masked else _ENDINGS[:2]:
        if prefix + ending not in files:
            raise DataError(f"{prefix}{ending} is missing, and the rest of its pair is there. Copy it too.")
    mask = files.get(f"{prefix}.mask") if shard is None or shard.masked else None
    return Pair(files[f"{prefix}.idx"], files[f"{prefix}.bin"], mask, manifest, shard)
