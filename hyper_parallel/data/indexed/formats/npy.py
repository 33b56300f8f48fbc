"""A .npy: NumPy's own, or Dolma's and OLMo's, which has no header. A row of its .csv.gz begins with start and end."""

import io
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy_format

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.token_file import COPY_AGAIN, Contents, TokenFile
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_info import FileInfo

BESIDE = {".csv": "ends", ".csv.gz": "ends"}
_SAVE_AGAIN = "Save it again, as np.save(path, np.ascontiguousarray(tokens, np.uint32))."


def describe(file: TokenFile, head: bytes, storage: Storage) -> Contents:
    path = file.tokens.path
    ends = _ends(file.ends, storage) if file.ends else None
    if not head.startswith(npy_format.MAGIC_PREFIX) and b"'fortran_order'" not in head[:128]:
        lacks = f"{path} has no header, and {path[:-4]}.csv.gz is missing. Copy that too, if Dolma wrote one"
        return Contents(ends=ends, lacks=lacks)
    shape, by_columns, dtype, offset = _header(path, head)
    if dtype.kind not in "iu":
        raise DataError(f"{path} holds {dtype}, and token ids are integers. Leave it out of data.path by a glob.")
    if len(shape) not in (1, 2):
        raise DataError(f"{path} has the shape {shape}, and tokens come in one dimension, or in rows. {_SAVE_AGAIN}")
    if dtype.byteorder == ">" or (by_columns and len(shape) == 2) or offset % dtype.itemsize:
        raise DataError(f"{path} is big-endian, in Fortran order or unaligned, so not read in place. {_SAVE_AGAIN}")
    # A single column is a list of tokens, not documents of one token.
    return Contents(offset, dtype, math.prod(shape), shape[1] if len(shape) == 2 and shape[1] > 1 else None, ends)


def _header(path: str, head: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    stream = io.BytesIO(head)
    try:
        version = npy_format.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"there is no version {version}")
        # Version 3 differs from 2 only in the encoding of field names.
        read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except Exception as error:  # The header is parsed as a Python literal, which fails in many ways.
        raise DataError(f"{path} has a cut or damaged header ({printable(str(error)[:100])}). {COPY_AGAIN}") from None
    return shape, by_columns, dtype, stream.tell()


def _ends(index: FileInfo, storage: Storage) -> Iterator[np.ndarray]:
    rows = end = 0
    for starts, ends in _columns(index, storage):
        expected = np.concatenate([[end], ends[:-1]])
        for row in np.flatnonzero(starts != expected)[:1]:
            raise DataError(
                f"{index.path} is damaged at row {rows + row + 1}: it starts at token {starts[row]}, not at "
                f"{expected[row]}, and documents must lie end to end. {COPY_AGAIN}"
            )
        rows, end = rows + len(ends), ends[-1]
        yield ends


def _columns(index: FileInfo, storage: Storage) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    import pyarrow as pa
    from pyarrow import csv

    path, compression = storage.local_path(index), "gzip" if index.path.lower().endswith(".gz") else None
    types = dict.fromkeys(("f0", "f1"), pa.int64())
    try:
        with pa.input_stream(path, compression) as stream:
            if not stream.read(1):
                return
        with pa.input_stream(path, compression) as stream:
            for batch in csv.open_csv(
                stream,
                csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
            ):
                if len(batch):
                    yield np.from_dlpack(batch["f0"]), np.from_dlpack(batch["f1"])
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{index.path} is cut or damaged, or is not UTF-8 rows that begin with a start and an end "
            f"({printable(str(error)[:160])}). {COPY_AGAIN}"
        ) from None
