"""A dataset's pairs and what their headers say. For many pairs it is kept in the cache, with all else that reads each.

An entry's key has the size and both times of every file, which each start asks for anew, so no entry is ever stale.
"""

import json
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.cache import MANY_SHARDS, cached_bytes
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.garbage import without_collections
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.formats import DTYPE_CODES, MANIFEST_NAME, MEND, IndexFile, Manifest, mask_layout
from hyper_parallel.data.indexed.pairs import Pair, find_pairs
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_set import file_status, version_of
from hyper_parallel.data.storage.memory_map import map_watched, page_by_page
from hyper_parallel.data.storage.paths import FileInfo, absolute, is_remote
from hyper_parallel.data.vocabulary import Vocabulary

# Raise it when pairs would be found, read or checked in another way, or when a fingerprint of them changes.
_VERSION = 1
ABSENT = -1
# `dtype` is the code in the .idx. The names that end in _at are bytes of the .mask, or ABSENT.
HEADER = np.dtype([(name, "<i8") for name in ("sequences", "documents", "tokens", "dtype", "bits_at", "counts_at")])
# What a folder may hold for its listing to be cached. Any other file may be a cause for a warning.
_PLAIN_ENDINGS = (".idx", ".bin", ".mask", ".records", ".json", ".parquet", ".txt", ".md", ".yaml", ".log")


class _Folder(NamedTuple):
    """A local folder of many pairs. `pairs` lack their manifest, whose bytes are parsed only when it is needed."""

    path: str
    pairs: list[Pair]
    manifest: bytes | None
    version: str


@without_collections()
def _list_folder(path: Any, storage: Storage) -> _Folder | None:
    """List a folder with one system call for each file and little else. None if `path` is anything but such a one."""
    if not isinstance(path, str | os.PathLike) or not path or is_remote(path) or getattr(path, "held_out", False):
        return None
    folder = absolute(path)
    if folder.endswith(_PLAIN_ENDINGS) or any(mark in os.fspath(path) for mark in "*?["):
        return None
    try:
        names = sorted(name for name in os.listdir(folder) if name[0] != ".")
    except OSError:
        return None
    if len(names) < 2 * MANY_SHARDS or not all(map(str.endswith, names, repeat(_PLAIN_ENDINGS))):
        return None
    paths = [f"{folder}/{name}" for name in names]
    status = file_status(paths)
    if (status[:, 0] < 0).any() or any(os.path.lexists(folder + ending) for ending in _PLAIN_ENDINGS[:3]):
        return None
    # Made as plain tuples are, which takes half the time.
    fields = zip(paths, status[:, 0].tolist(), map(str, status[:, 1].tolist()), strict=True)
    files = dict(zip(names, map(tuple.__new__, repeat(FileInfo), fields), strict=True))
    stems = sorted(name[:-4] for name in names if name.endswith(".idx") and name[:-4] + ".bin" in files)
    pairs = [Pair(files[stem + ".idx"], files[stem + ".bin"], files.get(stem + ".mask")) for stem in stems]
    manifest = storage.read_bytes(files[MANIFEST_NAME]) if MANIFEST_NAME in files else None
    split_name = getattr(path, "split_name", "train")
    return _Folder(folder, pairs, manifest, fingerprint(os.fsencode("\0".join(paths)), status, split_name))


class PairTable:
    """Finds the pairs of a `path`, and checks what takes constant time a pair. It holds no file open, and pickles.

    files: the pairs, which may lack their `manifest` and `shard`. `pairs` has those, and is slower to come by.
    headers: a `HEADER` for each pair.
    sizes: each pair's items, which are documents or sequences as `unit` says.
    skipped: the bad records that preparing passed over.
    """

    def __init__(self, path: Any, unit: str, storage: Storage, token_options: TokenOptions | None = None) -> None:
        self.unit, self._storage = unit, storage
        find = cache(lambda: find_pairs(path, storage, token_options=token_options))
        options = token_options or TokenOptions()
        # `find_pairs` warns of options that pairs do not use, so it must run on every start.
        is_warned = options.dtype is not None or (options.eod_id is not None and not options.eod_has_other_use)
        self._folder = folder = None if is_warned else _list_folder(path, storage)
        found = b""
        if folder is not None:
            self.files = folder.pairs
            found = self.remember("folder", lambda: self._describe_folder(find(), folder))
        if found:
            summary, _, headers = found.partition(b"\n")
            self.headers = np.frombuffer(headers, HEADER)
            self._is_prepared, self.skipped, vocabulary = json.loads(summary)
            self.vocabulary = Vocabulary(*vocabulary)
        else:
            self._folder, self.files = None, find()
            self.headers = np.frombuffer(self.remember("headers", lambda: self._read_headers(self.files)), HEADER)
            self.skipped, self.vocabulary = _read_manifests(self.files, self.headers)
        self.sizes = self.headers[f"{unit}s"]
        self.count, self.token_count = int(self.sizes.sum()), int(self.headers["tokens"].sum())
        self.masked = bool((self.headers["bits_at"] != ABSENT).any())

    def _describe_folder(self, pairs: Sequence[Pair], folder: _Folder) -> bytes:
        """Nothing, unless the quick listing has the very pairs that `find_pairs` has found and checked."""
        kinds = {pair.shard is not None for pair in pairs}
        if len(kinds) != 1 or [pair._replace(manifest=None, shard=None) for pair in pairs] != folder.pairs:
            return b""
        headers = self._read_headers(pairs)
        return json.dumps([*kinds, *_read_manifests(pairs, np.frombuffer(headers, HEADER))]).encode() + b"\n" + headers

    @cached_property
    def pairs(self) -> list[Pair]:
        if self._folder is None or self._folder.manifest is None or not self._is_prepared:
            return self.files
        manifest = Manifest.parse(self._folder.manifest, f"{self._folder.path}/{MANIFEST_NAME}")
        shards = {f"{self._folder.path}/{shard.name}": shard for shard in manifest.shards}
        return [Pair(*pair[:3], manifest, shards[pair.prefix]) for pair in self.files]

    @property
    def version(self) -> str:
        """Changes with any of the files."""
        return self._version_of_files if self._folder is None else self._folder.version

    @cached_property
    def _version_of_files(self) -> str:
        return version_of([file for pair in self.files for file in pair[:3] if file])

    def remember(self, key: Any, read: Callable[[], bytes], reads_manifests: bool = False) -> bytes:
        """What `read` finds in the pairs. Where they are many, it runs once for each version of the files."""
        if len(self.files) < MANY_SHARDS or (reads_manifests and self._folder is None):
            return read()
        return cached_bytes(self._storage.cache_dir, fingerprint(_VERSION, self.version, self.unit, key), read)

    def index_file(self, number: int) -> IndexFile:
        file = self.files[number].idx
        return IndexFile(file.path, self._map(file))

    def _map(self, file: FileInfo) -> np.ndarray:
        return map_watched([self._storage.info(self._storage.local_path(file))])[0][: file.size]

    def _read_headers(self, pairs: Sequence[Pair]) -> bytes:
        return np.array(list(map(self._read_header, pairs)), HEADER).tobytes()

    def _read_header(self, pair: Pair) -> tuple[int, ...]:
        with page_by_page(content := self._map(pair.idx)):
            index = IndexFile(pair.idx.path, content)
            index.check_bin(pair.bin.path, pair.bin.size, pair.has_gaps)
            if self.unit == "document":
                index.check_document_ends()
            if index.needs_mask and not pair.mask:
                raise DataError(
                    f"{pair.prefix}.mask is missing, so the prompts in {pair.bin.path} would be trained on. "
                    "Copy it too."
                )
            in_mask = ABSENT, ABSENT
            if pair.mask:
                with page_by_page(content := self._map(pair.mask)):
                    in_mask = mask_layout(pair.mask.path, content, index)
            tokens = index.token_count
        if pair.has_gaps:
            tokens = int(index.lengths.sum(dtype=np.int64))
        return len(index.lengths), len(index.document_starts) - 1, tokens, DTYPE_CODES[index.dtype.name], *in_mask


def _read_manifests(pairs: Sequence[Pair], headers: np.ndarray) -> tuple[int, Vocabulary]:
    """Check the pairs against their manifests, and return the skipped records and the vocabulary."""
    for pair, counts in zip(pairs, headers[["documents", "tokens"]].tolist(), strict=True):
        if pair.shard and (pair.shard.documents, pair.shard.tokens) != counts:
            raise DataError(f"{pair.idx.path} does not match the manifest of its folder. {MEND}")
    by_manifest = {id(pair.manifest): pair for pair in pairs}.values()
    vocabulary = Vocabulary.merge({pair.prefix: Vocabulary.declared_by(pair.manifest) for pair in by_manifest})
    return sum(pair.shard.skipped for pair in pairs if pair.shard), vocabulary
