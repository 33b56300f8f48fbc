"""Local files that are read as one unchanged version, with a bound on the file descriptors that they hold."""

import errno
import io
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.storage.paths import FileInfo, changed

_BUFFER_BYTES = 64 << 10
_MOST_HELD = 1024
# These errors concern one file. Any other is a failure of the disk, the network or the process.
_FAULTS_OF_A_FILE = (errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)

_held: set[int] = set()


@contextmanager
def explained(path: str, verb: str = "read") -> Iterator[None]:
    """Turn an `OSError` into a `DataError` or `StoreError` that names the path."""
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise DataError(f"{path} does not exist. Check the path.") from None
        kind = DataError if error.errno in _FAULTS_OF_A_FILE else StoreError
        raise kind(f"Cannot {verb} {path}: {error.strerror or error}.") from None


class LocalFile(io.RawIOBase):
    """Reads one version of a file, and raises if the file changes.

    All instances together keep at most a quarter of the process's descriptors open. The others reopen their file for
    each read.
    """

    _descriptor: int | None = None

    def __init__(self, file: FileInfo) -> None:
        self._file, self._position, self.name = file, 0, file.path
        self._read_at(0, 0)

    def _read_at(self, position: int, count: int) -> bytes:
        path, size, stamp = self._file
        with explained(path):
            descriptor = os.open(path, os.O_RDONLY) if self._descriptor is None else self._descriptor
            try:
                data = os.pread(descriptor, count, position)
                # Checked after the read: if the file is unchanged now, it was unchanged during the read.
                status = os.fstat(descriptor)
                if (count and not data) or (status.st_size, str(status.st_mtime_ns)) != (size, stamp):
                    raise changed(path)
                if self._descriptor is None and len(_held) < _share_of_descriptors():
                    self._descriptor = descriptor
                    _held.add(descriptor)
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read_range(self._position, min(self._position + len(buffer), self._file.size))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self.read_range(self._position, self._file.size)

    def read_range(self, start: int, stop: int) -> bytes:
        self._position, parts = start, []
        while self._position < stop:  # the system gives 2 GiB at most
            parts.append(self._read_at(self._position, stop - self._position))
            self._position += len(parts[-1])
        return b"".join(parts)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Return a descriptor, even if that exceeds the bound on open files."""
        if self._descriptor is None:
            with explained(self.name):
                self._descriptor = os.open(self.name, os.O_RDONLY)
            _held.add(self._descriptor)
        return self._descriptor

    def close(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            _held.discard(descriptor)
            os.close(descriptor)
        super().close()


def _share_of_descriptors() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_HELD if allowed == resource.RLIM_INFINITY else min(allowed // 4, _MOST_HELD)


class _Watched(io.RawIOBase):
    """Wraps `raw`, and remembers the first `StoreError` that it raises."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.name = raw, getattr(raw, "name", "")
        self.fault: StoreError | None = None

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.fault = self.fault or error
            raise

    def readinto(self, buffer: Any) -> int:
        with self._watching():
            return int(self._raw.readinto(buffer))

    def readall(self) -> bytes:
        with self._watching():
            return bytes(self._raw.readall())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._raw.seek(offset, whence))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()
        super().close()


class Stream(io.BufferedReader):
    """A buffered file that raises any `StoreError` again when its `with` block ends.

    Decoders swallow such errors, and would report a damaged file or an early end instead.
    """

    def __init__(self, raw: Any) -> None:
        self._watched = _Watched(raw)
        super().__init__(self._watched, _BUFFER_BYTES if isinstance(raw, LocalFile) else io.DEFAULT_BUFFER_SIZE)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close()
        if self._watched.fault is not None and (kind is None or issubclass(kind, Exception)):
            raise self._watched.fault from None
