"""What the headers of a dataset's pairs say. For many pairs it is kept in the cache, with all else that reads each."""

import zlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.formats import DTYPE_CODES, MEND, IndexFile, mask_layout
from hyper_parallel.data.indexed.pairs import Pair
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_set import version_of
from hyper_parallel.data.storage.memory_map import map_watched, page_by_page
from hyper_parallel.data.storage.paths import FileInfo

# Raise it when a header would be read or checked in another way, or when a fingerprint of pairs changes.
_VERSION = 1
# Fewer pairs are read about as fast as an entry of the cache.
MANY_PAIRS = 16
ABSENT = -1
# `dtype` is the code in the .idx. The names that end in _at are bytes of the .mask, or ABSENT.
HEADER = np.dtype([(name, "<i8") for name in ("sequences", "documents", "tokens", "dtype", "bits_at", "counts_at")])


def cached_bytes(cache_dir: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, kept in the cache with a checksum. It only saves time, so a cache that fails is passed by."""
    make = cache(make)

    def build(folder: Path) -> None:
        (folder / "content").write_bytes(zlib.compress(make(), 1))

    try:
        return zlib.decompress((cached_folder(cache_dir, "tokens", key, build) / "content").read_bytes())
    except (OSError, StoreError, zlib.error):
        return make()


class PairTable:
    """Checks what takes constant time a pair. It holds no file open, and pickles.

    headers: a `HEADER` for each pair.
    sizes: each pair's items, which are documents or sequences as `unit` says.
    """

    def __init__(self, pairs: Sequence[Pair], unit: str, storage: Storage) -> None:
        self.pairs, self.unit, self._storage = pairs, unit, storage
        self.headers = np.frombuffer(self.remember("headers", self._read_headers), HEADER)
        for pair, counts in zip(pairs, self.headers[["documents", "tokens"]].tolist(), strict=True):
            if pair.shard and (pair.shard.documents, pair.shard.tokens) != counts:
                raise DataError(f"{pair.idx.path} does not match the manifest of its folder. {MEND}")
        self.sizes = self.headers[f"{unit}s"]
        self.count, self.token_count = int(self.sizes.sum()), int(self.headers["tokens"].sum())
        self.masked = bool((self.headers["bits_at"] != ABSENT).any())

    @cached_property
    def version(self) -> str:
        """Changes with any of the files."""
        return version_of([file for pair in self.pairs for file in pair[:3] if file])

    def remember(self, key: Any, read: Callable[[], bytes]) -> bytes:
        """What `read` finds in the pairs. Where they are many, it runs once for each version of the files."""
        if len(self.pairs) < MANY_PAIRS:
            return read()
        return cached_bytes(self._storage.cache_dir, fingerprint(_VERSION, self.version, self.unit, key), read)

    def index_file(self, number: int) -> IndexFile:
        file = self.pairs[number].idx
        return IndexFile(file.path, self._map(file))

    def _map(self, file: FileInfo) -> np.ndarray:
        return map_watched([self._storage.info(self._storage.local_path(file))])[0][: file.size]

    def _read_headers(self) -> bytes:
        return np.array(list(map(self._read_header, self.pairs)), HEADER).tobytes()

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
            tokens = int(index.lengths.sum(dtype=np.int64)) if pair.has_gaps else index.token_count
        return len(index.lengths), len(index.document_starts) - 1, tokens, DTYPE_CODES[index.dtype.name], *in_mask
