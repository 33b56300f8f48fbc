"""A node's cache of blocks of remote token files. Its ranks share it, and it evicts the least recently used.

Nothing depends on a block being there: a read that misses fetches its own range. A block appears whole or not at all,
under a name that holds its object's version.
"""

import fcntl
import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.data.cache import cached_folder, read_cap
from hyper_parallel.data.disk import atomic_file
from hyper_parallel.data.errors import StoreError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.storage.paths import FileInfo

# Eviction lists the whole folder, so it frees all but this share of the cache at once.
KEPT_SHARE = 0.9
_DEFAULT_SIZE = 64 << 30
_KIND, _KEY = "objects", f"blocks-{fingerprint('blocks')}"
_DOWNLOAD_LOCKS = 256
_PAUSE_SECONDS = 60


class ByteRange(NamedTuple):
    """Bytes `start` to `stop` of a file."""

    file: FileInfo
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def by_block(self, block_bytes: int) -> Iterator[tuple["ByteRange", int, int]]:
        """Each block that it touches, with the start and stop of its part there."""
        file, start, stop = self
        while start < stop:
            first = start - start % block_bytes
            end = min(first + block_bytes, file.size)
            yield ByteRange(file, first, end), start, min(stop, end)
            start = end


Download = Callable[[Sequence[ByteRange]], list[bytes]]


class BlockCache:
    """The blocks under `cache_dir`. `scope` tells apart stores in which one URL may name different objects."""

    def __init__(self, cache_dir: str, scope: str) -> None:
        self._cache_dir, self._scope = cache_dir, scope
        self._folder = Path(cache_dir, _KIND, _KEY)
        self._paused_until = -math.inf

    def _path(self, block: ByteRange) -> str:
        return f"{self._folder}/{_name(block.file, self._scope)}-{block.start}-{block.stop}"

    def read(self, block: ByteRange, start: int, stop: int) -> bytes | None:
        """Bytes `start` to `stop` of the block's file, or None if the block is not here whole."""
        with suppress(OSError), open(self._path(block), "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == block.size:
                data = os.pread(file.fileno(), stop - start, start - block.start)
                return data if len(data) == stop - start else None
        return None

    def touch(self, block: ByteRange) -> bool:
        """Mark a block as just used. Returns whether it is here whole."""
        with suppress(OSError):
            os.utime(path := self._path(block))
            return os.stat(path).st_size == block.size
        return False

    def load(self, blocks: Sequence[ByteRange], download: Download, size: int) -> None:
        """Add those blocks that are missing, within a cache of `size` bytes. Of the ranks that ask, one downloads."""
        if all(map(self.touch, blocks)) or time.monotonic() < self._paused_until:
            return
        try:
            with self._locked(f".download-{zlib.crc32(self._path(blocks[0]).encode()) % _DOWNLOAD_LOCKS}"):
                missing = [block for block in blocks if block.size <= size and not self.touch(block)]
                for block, data in zip(missing, download(missing), strict=True):
                    self._add(Path(self._path(block)), data, size)
        except OSError as error:
            warn_once(
                f"Cannot keep blocks in {self._cache_dir}: {error.strerror}. Until there is room, tokens are read by "
                "ranges, at about a request a document. Lower storage.cache_size, or set cache_dir to another disk."
            )
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _add(self, path: Path, data: bytes, size: int) -> None:
        with self._locked(".used") as counter:
            # The count is raised before the write, so a kill leaves it too high, which the next listing mends.
            used = int.from_bytes(os.pread(counter, 8, 0), "little") or self._evict(math.inf)
            if used + len(data) > size:
                used = self._evict(min(KEPT_SHARE * size, size - len(data)))
            os.pwrite(counter, (used + len(data)).to_bytes(8, "little"), 0)
            try:
                with atomic_file(path) as partial:
                    partial.write_bytes(data)
            except OSError:
                # Blocks that are no longer in use must not keep out those that are.
                os.pwrite(counter, self._evict(used / 2).to_bytes(8, "little"), 0)
                raise

    def _evict(self, kept_bytes: float) -> int:
        """Remove what killed writers have left, and the oldest blocks beyond `kept_bytes`. Returns the bytes left."""
        blocks = []
        for entry in os.scandir(self._folder):
            if entry.name.endswith(".partial"):
                os.unlink(entry.path)
            elif not entry.name.startswith("."):
                blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in blocks)
        for _, size, path in sorted(blocks):
            if used <= kept_bytes:
                break
            os.unlink(path)
            used -= size
        return used

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        """Lock a file against other threads and processes, and yield its descriptor."""
        try:
            cached_folder(self._cache_dir, _KIND, _KEY, lambda folder: None)
        except StoreError as error:
            raise error.__cause__ or error from None
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
            os.close(descriptor)

    def identity(self) -> str:
        """A name that is the same for all processes that see this cache, on any machine. Empty if it is unwritable."""
        with suppress(OSError), self._locked(".identity") as descriptor:
            if not os.fstat(descriptor).st_size:
                os.write(descriptor, uuid.uuid4().hex.encode())
            return os.pread(descriptor, 64, 0).decode()
        return ""

    def default_size(self) -> int:
        """64 GiB, or the largest power of two that leaves to others half of the disk's room, and of the cache's cap."""
        used = 0
        with suppress(OSError):
            used = int.from_bytes((self._folder / ".used").read_bytes(), "little")
        room = used + shutil.disk_usage(next(filter(os.path.exists, self._folder.parents))).free
        if (cap := read_cap(Path(self._cache_dir))) is not None:
            room = min(room, cap)
        return min(_DEFAULT_SIZE, 1 << room.bit_length() >> 2)


@lru_cache(maxsize=1 << 16)
def _name(file: FileInfo, scope: str) -> str:
    return fingerprint(file, scope)
