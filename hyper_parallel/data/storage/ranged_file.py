"""A remote object as a file. It is apart from `ranges` because a run on local files never imports fsspec."""

import io
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

from hyper_parallel.data.storage.ranges import PART_BYTES

_FIRST_READ_BYTES = 64 << 10


class RangedFile(AbstractBufferedFile):
    """A read-only file over `fetch(start, stop)`. It reads further ahead only while it is read straight on."""

    # fsspec's own would ask a file system, and there is none here.
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        # The cache adds no fixed block to a request, and keeps all that `_fetch_range` gives it.
        super().__init__(None, "", block_size=0, cache_type="readahead", size=size)
        self.blocksize = _FIRST_READ_BYTES  # the step in which `readline` searches
        self._fetch, self._ahead, self._fetched_to = fetch, 0, 0

    def _fetch_range(self, start: int, end: int) -> bytes:
        doubled = 2 * self._ahead if start == self._fetched_to else 0
        ahead = min(max(doubled, _FIRST_READ_BYTES), PART_BYTES)
        data = self._fetch(start, min(max(end, start + ahead), self.size))
        self._ahead, self._fetched_to = ahead, start + len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except ValueError as error:  # Decoders expect what a local file raises.
            raise OSError(f"cannot seek to byte {offset}: {error}") from None

    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer)  # fsspec calls it `b`

    def readall(self) -> bytes:
        return self.read()
