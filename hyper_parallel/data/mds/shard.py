"""One MDS shard, plain or compressed: a sample count, each sample's offset, a JSON description, and the samples."""

import io
import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import DataError, RecordError, UserError
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo

# Mosaic's ending for each codec, and Arrow's name for it.
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
SHARD_ENDING = re.compile(rf"\.mds(?:\.({'|'.join(_CODECS)}))?$", re.IGNORECASE)
_PIECE_BYTES = 4 << 20
_MAX_DESCRIPTION_BYTES = 1 << 20
_MAX_SNAPPY_RATIO = 32
# An array's dtype is stored as its bits, plus 0, 1 or 2 for its kind.
_DTYPE_CODES = {bits + at: f"<{kind}{bits // 8}" for bits in (8, 16, 32, 64) for at, kind in enumerate("uif")}
NUMBER_DTYPES = {np.dtype(code).name: np.dtype(code) for code in _DTYPE_CODES.values() if code != "<f1"}


class Cell(NamedTuple):
    """One value of a sample. `start` is its first byte in the uncompressed shard."""

    encoding: str
    data: bytes
    start: int


class ShardHeader(NamedTuple):
    """`offsets` has each sample's first byte, then the shard's size. A column's size is None if it varies."""

    offsets: np.ndarray
    encodings: dict[str, str]
    sizes: list[int | None]


def refuse_pickles(names: Sequence[str], encodings: Sequence[str], path: str) -> None:
    for name, encoding in zip(names, encodings, strict=True):
        if encoding == "pkl":
            raise DataError(
                f"The column {name!r:.60} of {path} is pickled, and loading a pickle can run any code. "
                "Write the dataset again, with that column as json, ndarray or bytes, or without it."
            )


def decode_array(cell: Cell) -> np.ndarray:
    """The value of an `ndarray[:dtype[:shape]]` column. What the encoding leaves open precedes the items."""
    _, name, fixed, *_ = *cell.encoding.split(":"), "", ""
    data, at = cell.data, 0 if name else 1
    try:
        dtype = NUMBER_DTYPES[name] if name else np.dtype(_DTYPE_CODES[data[0]])
        if fixed:
            shape = [int(size) for size in fixed.split(",")]
        else:
            axes, width = data[at] >> 2, 1 << (data[at] & 3)
            shape, at = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist(), at + 1 + axes * width
        if math.prod(shape) > 0:
            return np.frombuffer(data, dtype, offset=at).reshape(shape)
    except (LookupError, TypeError, ValueError):
        pass
    raise RecordError(f"its {len(data):,} bytes are not an array of the encoding {cell.encoding!r:.60}.")


class MdsShard:
    """Reads a shard's samples in order. It holds no open file. Damage to the shard as a whole is a `DataError`."""

    def __init__(self, file: FileInfo, storage: Storage) -> None:
        self.file, self._storage = file, storage
        ending = SHARD_ENDING.search(file.path)
        self.codec = _CODECS[ending[1].lower()] if ending and ending[1] else None

    @cached_property
    def header(self) -> ShardHeader:
        with self._open() as stream:
            count = int.from_bytes(_take(stream, 4), "little")
            first = _take(stream, 4)
            described = int.from_bytes(first, "little") - 4 * (count + 2)
            if not 0 < described <= _MAX_DESCRIPTION_BYTES:
                raise ValueError("it does not begin with a count and offsets")
            offsets = np.frombuffer(first + _take(stream, 4 * count), "<u4").astype(np.int64)
            if (np.diff(offsets) < 0).any() or not (self.codec or offsets[-1] == self.file.size):
                raise ValueError("its offsets do not rise to its size")
            config = json.loads(_take(stream, described))
            names, encodings, sizes = (config[f"column_{part}"] for part in ("names", "encodings", "sizes"))
            if not all(isinstance(text, str) for text in names + encodings) or len(set(names)) != len(sizes):
                raise ValueError("its columns are not described")
            refuse_pickles(names, encodings, self.file.path)
            return ShardHeader(
                offsets, dict(zip(names, encodings, strict=True)), [int(size) if size else None for size in sizes]
            )

    def __len__(self) -> int:
        return len(self.header.offsets) - 1

    def samples(self, start: int = 0, stop: int | None = None, most: int = 1 << 32) -> Iterator[bytes | None]:
        """The bytes of each sample from `start` to `stop`, or None for one of more than `most`."""
        offsets = self.header.offsets[start : None if stop is None else stop + 1]
        with self._open() as stream:
            self._skip(stream, int(offsets[0]))
            for size in np.diff(offsets).tolist():
                if size > most:
                    self._skip(stream, size)
                yield None if size > most else _take(stream, size)
            # A codec checks its checksum only at its end.
            if self.codec and offsets[-1] == self.header.offsets[-1] and stream.read(1):
                raise ValueError("it goes on after its last sample")

    def cells(self, number: int, sample: bytes) -> dict[str, Cell]:
        """Divide a sample into its columns. It begins with the size of each column that has no fixed one."""
        offsets, encodings, fixed = self.header
        at = 4 * fixed.count(None)
        given = iter(struct.unpack_from(f"<{at // 4}I", sample.ljust(at, b"\xff")))
        edges = list(accumulate((size or next(given) for size in fixed), initial=at))
        if edges[-1] != len(sample):
            raise RecordError(f"its columns do not add up to its {len(sample):,} bytes, so the shard is damaged.")
        first = int(offsets[number])
        return {
            name: Cell(encoding, sample[low:high], first + low)
            for (name, encoding), low, high in zip(encodings.items(), edges, edges[1:], strict=False)
        }

    def _skip(self, stream: Any, size: int) -> None:
        if self.codec is None:
            stream.seek(size, io.SEEK_CUR)
        else:
            for at in range(0, size, _PIECE_BYTES):
                _take(stream, min(size - at, _PIECE_BYTES))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._storage.open(self.file) as stream:
                yield stream if self.codec is None else _decompress(stream, self.codec)
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(
                f"{self.file.path} is not a whole MDS shard: {str(error)[:160]!r}. Copy it again."
            ) from None


def _decompress(stream: Any, codec: str) -> Any:
    import pyarrow as pa

    if codec != "snappy":
        return pa.CompressedInputStream(stream, codec)
    # Snappy has no stream. Its data begins with the uncompressed size, seven bits to a byte.
    data, size = stream.read(), 0
    for at, byte in enumerate(data[:5]):
        size |= (byte & 127) << 7 * at
        if byte < 128:
            break
    if size > _MAX_SNAPPY_RATIO * len(data):
        raise ValueError("it is not snappy data")
    return pa.BufferReader(pa.decompress(data, size, codec))


def _take(stream: Any, size: int) -> bytes:
    """Read in pieces, so that a damaged size allocates no more than the shard holds."""
    data = b"".join([stream.read(min(size - at, _PIECE_BYTES)) for at in range(0, size, _PIECE_BYTES)])
    if len(data) < size:
        raise ValueError("it ends too soon")
    return data
