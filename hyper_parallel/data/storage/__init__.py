"""Reads and writes files on a local disk, or behind an fsspec URL such as s3:// or msc://."""

import glob
import math
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.disk import atomic_file, read_size
from hyper_parallel.data.errors import ConfigError, DataError, check_choice, check_integer, check_number
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.storage.block_cache import BlockCache, ByteRange
from hyper_parallel.data.storage.local import LocalFile, Stream, explained
from hyper_parallel.data.storage.paths import (
    File,
    FileInfo,
    Location,
    absolute,
    changed,
    check_options,
    check_urls,
    is_remote,
    name_of,
    redact,
)

if TYPE_CHECKING:
    from hyper_parallel.data.storage.remote import ObjectStore

MODES = ("range", "download")
# A fingerprint's bounded sample. Stored states depend on these.
_SAMPLED_FILES, _PROBES, _PROBE_BYTES = 16, 4, 4096
# A block has about this many records, in 4 KiB to 8 MiB. That is a quarter of what a stratum has in use, so the blocks
# that cover those records hold about 1.25 times their bytes.
_BLOCK_RECORDS = 128


def default_cache_dir() -> str:
    return os.path.expanduser(os.environ.get("HYPER_PARALLEL_CACHE") or "~/.cache/hyper_parallel")


def _walk(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder above
        return
    with explained(folder):
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    for entry in entries:
        yield from _walk(entry.path, (*parents, real)) if entry.is_dir() else [entry.path]


class Storage:
    """Finds, reads and publishes files. It holds only settings, so it pickles and forks.

    A `file` is a `FileInfo` or a path. Given a `FileInfo`, a read gives that version of the file or raises `DataError`.

    - `options`: for the fsspec client, such as `endpoint_url` or `profile`. Those under a protocol's name are for
      that one only, and `http` and `https` get no others.
    - `mode`: `range` fetches the bytes that are asked for; `download` copies an object to `cache_dir` first.
    - `concurrency`: requests under way at once, in each read.
    - `retries`: further attempts once the client has given up, each with a warning.
    - `backoff`: the seconds before the first of them, doubled each time up to 30, less up to half at random. A reply's
      `Retry-After` or `RateLimit` adds up to five minutes, except through gcsfs, which does not pass them on.
    - `cache_size`: the most that a node keeps of the blocks of token files, such as 200GB. With 0 or `none`, only
      ranges are read. None leaves it to `BlockCache.default_size`.
    """

    # Not 0 in what `for_records` gives.
    block_bytes = 0

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        mode: str = "range",
        cache_dir: Location | None = None,
        concurrency: int = 32,
        retries: int = 5,
        backoff: float = 0.5,
        cache_size: str | float | None = None,
    ) -> None:
        check_options(options)
        check_choice("storage.mode", mode, MODES)
        check_integer("storage.concurrency", concurrency, most=1024)
        check_integer("storage.retries", retries, least=0, most=1000)
        check_number("storage.backoff", backoff, zero=True)
        self.options = dict(options or {})
        self.mode, self.concurrency, self.retries, self.backoff = mode, concurrency, retries, backoff
        if cache_dir and is_remote(cache_dir):
            raise ConfigError(f"cache_dir={redact(name_of(cache_dir))} must be a folder on this machine, not a URL.")
        self.cache_dir = absolute(cache_dir or default_cache_dir())
        self.cache_size = None if cache_size is None else read_size("storage.cache_size", cache_size) or 0
        self.blocks = BlockCache(self.cache_dir, repr(self.options))

    def for_records(self, record_bytes: float) -> "Storage":
        """A copy whose `read_ranges` first looks among the cached blocks, of the size that suits such records."""
        storage = copy(self)
        storage.block_bytes = 1 << min(max(round(math.log2(_BLOCK_RECORDS * record_bytes + 1)), 12), 23)
        return storage

    def node_cache_size(self) -> int:
        """`cache_size`, or its default on this machine."""
        return self.blocks.default_size() if self.cache_size is None else self.cache_size

    def load_blocks(self, blocks: Sequence[ByteRange], cache_size: int) -> None:
        """Bring blocks into the node's cache, if the disk has room. Neighbours share a request."""
        self.blocks.load(blocks, self._objects.read_ranges, cache_size)

    @cached_property
    def _objects(self) -> "ObjectStore":
        # A run on local files never imports fsspec.
        from hyper_parallel.data.storage.client import Client
        from hyper_parallel.data.storage.remote import ObjectStore

        return ObjectStore(Client(self.options, self.concurrency, self.retries, self.backoff))

    def info(self, path: File) -> FileInfo:
        """The file's current path, size and version. Raises `DataError` if it is missing or access is denied."""
        if is_remote(path):
            return self._objects.info(name_of(path))
        path = absolute(path)
        with explained(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file. Name a file.")
        return FileInfo(path, status.st_size, str(status.st_mtime_ns))

    def version(self, file: FileInfo) -> str:
        """What a cache key takes of a file beside its size. It changes with any edit, even one that keeps the time.

        A plain write gives a local file the same modification and status-change times, and only the first can be set.
        """
        if is_remote(file):
            return file.stamp
        with explained(file.path):
            changed_at = str(os.stat(file.path).st_ctime_ns)
        return file.stamp if changed_at == file.stamp else f"{file.stamp} {changed_at}"

    def exists(self, path: File) -> bool:
        """Whether a file, not a folder, is at `path`."""
        return self._objects.exists(name_of(path)) if is_remote(path) else os.path.isfile(absolute(path))

    def find(self, path: Location) -> list[FileInfo]:
        """The files that a path, a folder or a glob names, sorted. Folders and wildcards pass over hidden names.

        A glob takes `*`, `?`, `[...]` and `**`, and a path that exists wins over its reading as one. `~` and `file://`
        are understood. In a store, an empty object with a folder's name is passed over; beside one with content,
        `a.jsonl` is the object and `a.jsonl/` the folder. Keys with `//` are listed on `s3://` only.
        """
        if is_remote(path):
            check_urls("The path", name_of(path))  # what is found here is named in messages and reports
            return self._objects.find(name_of(path))
        literal = absolute(path)
        if os.path.lexists(literal):
            matches = [literal]
        else:
            # Globbing before making it absolute keeps a bracket in the working folder's name literal.
            pattern = os.path.expanduser(name_of(path).removeprefix("file://"))
            matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
        names = {name for match in matches for name in (_walk(match) if os.path.isdir(match) else [match])}
        return [self.info(name) for name in sorted(names)]

    def open(self, file: File) -> BinaryIO:
        """Open the file for binary reading. The result is seekable."""
        if self.is_ranged(file):
            from hyper_parallel.data.storage.remote import RangedFile

            known = self._known(file)
            raw = RangedFile(lambda start, stop: self._objects.read_ranges([(known, start, stop)])[0], known.size)
            return Stream(raw)
        return Stream(LocalFile(self._on_disk(file)))

    def read_bytes(self, file: File) -> bytes:
        """The file's whole content."""
        if self.is_ranged(file) and not isinstance(file, FileInfo):
            return self._objects.read_whole(name_of(file))
        with self.open(file) as stream:
            return stream.read()

    def read_ranges(self, ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
        """The bytes of each (file, start, stop). Remote ranges are fetched in parallel, and nearby ones together."""
        wanted: dict[File, list[tuple[int, int, int]]] = {}
        for position, (file, start, stop) in enumerate(ranges):
            wanted.setdefault(file, []).append((position, int(start), int(stop)))
        parts: dict[int, bytes] = {}
        remote: dict[int, tuple[FileInfo, int, int]] = {}
        for file, spans in wanted.items():
            known = self._known(file)
            for _, start, stop in spans:
                if not 0 <= start <= stop <= known.size:
                    raise DataError(
                        f"{redact(known.path)} has {known.size:,} bytes, so none from {start:,} to {stop:,}. "
                        "It is truncated, or does not match its index."
                    )
            if self.is_ranged(known):
                remote |= {position: (known, start, stop) for position, start, stop in spans}
            else:
                parts |= self._read_local(known, spans)
        if remote:
            parts.update(zip(remote, self._read_remote(list(remote.values())), strict=True))
        return [parts[position] for position in range(len(ranges))]

    def _read_remote(self, ranges: Sequence[tuple[FileInfo, int, int]]) -> list[bytes]:
        if not self.block_bytes or self.cache_size == 0:
            return self._objects.read_ranges(ranges)
        found, missing = [], []
        for each in ranges:
            found.append(own := list[bytes | None]())
            for block, start, stop in ByteRange(*each).by_block(self.block_bytes):
                own.append(self.blocks.read(block, start, stop))
                if own[-1] is None:
                    missing.append((block.file, start, stop))
        fetched = iter(self._objects.read_ranges(missing))
        return [b"".join(next(fetched) if part is None else part for part in own) for own in found]

    def is_ranged(self, file: File) -> bool:
        """Whether reads of this file are requests for byte ranges."""
        return self.mode == "range" and is_remote(file)

    def local_path(self, file: File) -> str:
        """The file itself, or a copy in the cache that is made once for each URL, size and version."""
        if not is_remote(file):
            if isinstance(file, FileInfo) and self.info(file)[1:] != file[1:]:
                raise changed(file.path)
            return absolute(file)
        known = self._known(file)
        # Its ending says how to read it; the rest of a key may be too long for a file's name.
        name = "copy-" + re.sub(r"[^\w.-]", "_", redact(known.path).removesuffix("?***").rpartition("/")[2])[-48:]
        key = fingerprint(known, repr(self.options))
        folder = cached_folder(self.cache_dir, "objects", key, lambda into: self._objects.download(known, into / name))
        return str(folder / name)

    def put(self, local_path: Location, path: Location) -> None:
        """Copy a finished local file to a path or URL, where it appears whole or not at all."""
        source = self.info(local_path).path
        if is_remote(path):
            self._objects.upload(source, name_of(path))
            return
        target = Path(absolute(path))
        with explained(str(target), "write"):
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(target) as partial:
                shutil.copyfile(source, partial)

    def fingerprint(self, files: Sequence[FileInfo], heads: Mapping[FileInfo, int] | None = None) -> str:
        """A digest of the files' sizes and of a bounded sample of their bytes. Moving the files does not change it.

        heads: for some files, a smaller size. They are treated as if they ended there.
        """
        ranges, sizes = [], [(heads or {}).get(file, file.size) for file in files]
        for position in spread(len(files), _SAMPLED_FILES):
            file, size = files[position], sizes[position]
            if size <= _PROBES * _PROBE_BYTES:
                ranges.append((file, 0, size))
            else:
                starts = spread(size - _PROBE_BYTES + 1, _PROBES).tolist()
                ranges += [(file, start, start + _PROBE_BYTES) for start in starts]
        # Probes are ranges in either mode, so that a fingerprint never downloads a corpus.
        prober = copy(self)
        prober.mode = "range"
        return fingerprint(sizes, *prober.read_ranges(ranges))

    def _known(self, file: File) -> FileInfo:
        return file if isinstance(file, FileInfo) else self.info(file)

    def _on_disk(self, file: File) -> FileInfo:
        return self.info(self.local_path(file)) if is_remote(file) else self._known(file)._replace(path=absolute(file))

    def _read_local(self, file: FileInfo, spans: Sequence[tuple[int, int, int]]) -> dict[int, bytes]:
        with LocalFile(self._on_disk(file)) as stream:
            return {position: stream.read_range(start, stop) for position, start, stop in spans}
