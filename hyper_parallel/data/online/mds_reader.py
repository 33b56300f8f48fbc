"""The samples of an MDS shard as records."""

import io
import struct
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.mds.shard import NUMBER_DTYPES, Cell, MdsShard, decode_array
from hyper_parallel.data.online.blocks import FAULT_KEY, Cuts, EvenCuts, FileBlock, ReadOptions, whole_file
from hyper_parallel.data.online.columns import excerpt, select_columns
from hyper_parallel.data.online.json_reader import parse_json
from hyper_parallel.data.online.listing import FileFormat
from hyper_parallel.data.online.text_reader import decode
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo


def _number(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


def _image_file(data: bytes) -> bytes:
    """A `pil` value is a width, a height, a mode and bare pixels. They become an uncompressed image file."""
    try:
        from PIL import Image
    except ImportError:
        raise ConfigError("An MDS column of pil images needs Pillow: pip install 'hyper-parallel[omni]'.") from None
    width, height, size = struct.unpack_from("<III", data)
    mode, pixels = data[12 : 12 + size].decode(), data[12 + size :]
    if mode in ("P", "PA"):
        raise RecordError("it is an image that was stored without its palette. Convert it to RGB before writing it.")
    if not 0 < width * height <= 8 * len(pixels):
        raise ValueError(f"it does not hold {width} x {height} pixels")
    file = io.BytesIO()
    form = "PNG" if mode in ("1", "L", "LA", "RGB", "RGBA") else "TIFF"
    Image.frombytes(mode, (width, height), pixels).save(file, form, compress_level=0)
    return file.getvalue()


def _list_of(each: Callable[[bytes], Any], at: int, data: bytes) -> list[Any]:
    """A list has its length at byte `at`, then each item's size, then the items."""
    (count,) = struct.unpack_from("<I", data, at)
    edges = list(accumulate(np.frombuffer(data, "<u4", count, at + 4).tolist(), initial=at + 4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError("its items do not add up to its size")
    return [each(data[low:high]) for low, high in pairwise(edges)]


_IMAGES: dict[str, Callable[[bytes], bytes]] = {"jpeg": bytes, "png": bytes, "pil": _image_file}
# Each gives a value as JSON would hold it, with bytes allowed. Arrays are decoded apart, since their encodings vary.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": decode,
    "json": lambda data: parse_json(b'{"value": %s}' % data, None, False)["value"],
    "str_int": int,
    "str_float": float,
    "str_decimal": decode,
    **{name: partial(_number, dtype) for name, dtype in (NUMBER_DTYPES | {"int": NUMBER_DTYPES["int64"]}).items()},
    **_IMAGES,
    **{f"list[{name}]": partial(_list_of, each, 4) for name, each in _IMAGES.items()},
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_list_of, bytes, 0)),
}


def _is_array(encoding: str) -> bool:
    return encoding.partition(":")[0] == "ndarray"


def cell_value(name: str, cell: Cell) -> Any:
    """The value of the column `name`. A bad one raises a `RecordError`."""
    try:
        return decode_array(cell).tolist() if _is_array(cell.encoding) else _DECODERS[cell.encoding](cell.data)
    except ConfigError:
        raise
    except (RecordError, ValueError, OSError, struct.error) as error:
        raise RecordError(f"of its column {excerpt(name)}, {str(error)[:200].rstrip('.')}.") from None


class MdsReader:
    """A block is the samples that begin in a range of bytes, or a compressed shard. A place is a sample's number."""

    def __init__(self, file: FileInfo, form: FileFormat, storage: Storage, options: ReadOptions) -> None:
        self.file, self.options, self._shard = file, options, MdsShard(file, storage)

    @cached_property
    def _columns(self) -> dict[str, str]:
        encodings, wanted = self._shard.header.encodings, self.options.columns
        if wanted and wanted[0] == "text" and "text" not in encodings and encodings.get("tokens", "str") != "str":
            raise ConfigError(f"{self.file.path} holds token ids, and no text. Read it with data=indexed.")
        columns = select_columns(list(encodings), wanted, self.file.path)
        for name in columns:
            if encodings[name] not in _DECODERS and not _is_array(encodings[name]):
                raise DataError(
                    f"The column {excerpt(name)} of {self.file.path} has the unknown encoding "
                    f"{excerpt(encodings[name])}. Write it again as json, ndarray or bytes."
                )
        return columns

    def check(self) -> None:
        _ = self._columns

    def column_names(self) -> list[str]:
        return list(self._shard.header.encodings)

    def count_rows(self) -> int:
        return len(self._shard)

    def cuts(self) -> Cuts:
        size = self.file.size
        return whole_file(size) if self._shard.codec else EvenCuts(size, self.options.block_bytes, size)

    def number(self, place: int) -> int:
        return place + 1

    def where(self, place: int) -> str:
        return f"sample {place + 1}"

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        """Each record's place, its data, and the offset that resumes after it."""
        shard, columns = self._shard, self._columns
        first, stop = shard.header.offsets[:-1].searchsorted([block.start, block.stop]).tolist()
        first, stop = max(first, offset), len(shard) if block.stop == self.file.size else stop
        for place, sample in enumerate(shard.samples(first, stop, self.options.max_record_bytes), first):
            try:
                if sample is None:
                    record = self.options.oversized()
                else:
                    cells = shard.cells(place, sample)
                    record = {new: cell_value(name, cells[name]) for name, new in columns.items()}
            except RecordError as error:
                record = {FAULT_KEY: str(error).rstrip(".")}
            yield place, record, place + 1
