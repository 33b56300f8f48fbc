"""From `data.path` to the pairs that it names."""

from typing import Any, NamedTuple

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed.manifest import SHARD_NAME, Manifest, Shard
from hyper_parallel.data.listing import Listing, OnFault, stop_at
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_info import FileInfo

# A pair takes up to three mappings, of the 65,530 that Linux allows a process by default.
MAX_PAIRS = 20_000
_ENDINGS = (".idx", ".bin", ".mask")
# The manifest of each prepared folder, and its shards by name.
_Folders = dict[str, tuple[Manifest, dict[str, Shard]]]


class Pair(NamedTuple):
    """A .bin and its .idx. `manifest` and `shard` describe one that task=prepare wrote."""

    idx: FileInfo
    bin: FileInfo
    mask: FileInfo | None
    manifest: Manifest | None = None
    shard: Shard | None = None

    @property
    def prefix(self) -> str:
        return self.idx.path.removesuffix(".idx")


def find_pairs(path: Any, storage: Storage, on_fault: OnFault = stop_at) -> list[Pair]:
    """The pairs of a prefix, file name, glob or folder, sorted; or of a list of these, in its order."""
    listing = Listing[Pair](
        lambda pair: [pair.bin.path, pair.idx.path],
        "a prefix, file, glob, folder or URL, or a list of them. To weight corpora, use data=blend.",
        lambda pair: (
            f"data.path names {pair.prefix} twice, so an epoch would repeat it. "
            "List it once; data=blend can give it more weight."
        ),
    )
    folders: _Folders = {}
    pairs = listing.gather(path, lambda entry: _pairs_of(entry, storage, folders, on_fault), on_fault)
    if len(pairs) > MAX_PAIRS:
        raise ConfigError(f"data.path names {len(pairs):,} pairs, over the limit of {MAX_PAIRS:,}. Merge some of them.")
    return pairs


def _pairs_of(entry: str, storage: Storage, folders: _Folders, on_fault: OnFault) -> list[Pair]:
    stem = entry[:-4] if entry.endswith((".bin", ".idx")) else entry
    found = [] if entry.endswith(("/", "**")) else [file for end in _ENDINGS for file in storage.find(stem + end)]
    named = {file.path for file in found}
    # A prefix wins over a folder of its name, but a wildcard means both.
    if not found or (stem == entry and any(mark in entry for mark in "*?[")):
        found += storage.find(entry)
    files = {file.path: file for file in found}
    prefixes = sorted({path[:-4] for path in files if path.endswith((".bin", ".idx"))})
    if not prefixes and found:
        raise DataError(
            f"data.path={entry} holds no .bin/.idx pair, only files such as {found[0].path}. "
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
    for folder in sorted(whole_folders):
        for absent in sorted({f"{folder}/{name}" for name in folders[folder][1]}.difference(prefixes)):
            on_fault(DataError(f"{absent}.idx is missing, though the manifest lists it. Copy the whole folder."))
    return pairs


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
