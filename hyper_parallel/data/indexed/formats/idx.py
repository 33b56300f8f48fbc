"""The .idx file: where each sequence lies in the .bin, and which sequences make a document."""

import os
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from hyper_parallel.data.constants import INDEX_DTYPE_CODES, INDEX_HEADER, INDEX_VERSION
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.file_map import map_watched

# The header, the version, the dtype's code, the sequence count and the document-index count.
INDEX_PREAMBLE = struct.Struct("<9sQBQQ")
MEND = "Copy or prepare it again."
MAX_SEQUENCE_TOKENS = 2**31 - 1
DTYPE_CODES = {name: code for code, name in INDEX_DTYPE_CODES.items()}
_PIECE = 1 << 20


def read_pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_PIECE), b"")


def write_sequences(
    file: IO[bytes], dtype: np.dtype, lengths: IO[bytes], sequences: int, documents: int, position: int
) -> None:
    """An .idx up to its document starts. `lengths` is a file of int32, and the first begins at token `position`."""
    file.write(INDEX_PREAMBLE.pack(INDEX_HEADER, INDEX_VERSION, DTYPE_CODES[dtype.name], sequences, documents + 1))
    file.writelines(read_pieces(lengths))
    for piece in read_pieces(lengths):
        sizes = np.frombuffer(piece, "<i4")
        ends = position + np.cumsum(sizes, dtype=np.int64)
        file.write(((ends - sizes) * dtype.itemsize).astype("<i8").data)
        position = int(ends[-1])


class IndexFile:
    """Read-only, unaligned views of an .idx file. Parsing reads its preamble only.

    lengths: tokens in each sequence.  pointers: its first byte in the .bin.  modes: one a sequence, or None.
    document_starts: each document's first sequence, then the sequence count.
    `content` is the file's bytes, where the caller has mapped them already.
    """

    def __init__(self, path: str | os.PathLike[str], content: np.ndarray | None = None) -> None:
        self.path = path = os.fspath(path)
        if content is None:
            size = os.path.getsize(path)
            content = map_watched([(path, size)])[0][:size]
        if not INDEX_HEADER.startswith(content[: len(INDEX_HEADER)].tobytes()):
            raise DataError(f"{path} is not a Megatron index: it does not begin with MMIDIDX. task=prepare writes one.")
        if len(content) < INDEX_PREAMBLE.size:
            raise DataError(f"{path} is truncated: its {len(content)} bytes do not hold a header. {MEND}")
        _, version, code, sequences, entries = INDEX_PREAMBLE.unpack_from(content.data)
        if version != INDEX_VERSION:
            raise DataError(f"{path} has index version {version}, and only version {INDEX_VERSION} can be read.")
        if code not in INDEX_DTYPE_CODES:
            raise DataError(f"{path} is damaged: {code} is not the code of a dtype. {MEND}")
        self.dtype = np.dtype(INDEX_DTYPE_CODES[code])

        pointers_at = INDEX_PREAMBLE.size + 4 * sequences
        documents_at = pointers_at + 8 * sequences
        end = documents_at + 8 * entries
        if len(content) not in (end, end + sequences):
            fault = "truncated" if len(content) < end + sequences else "damaged"
            raise DataError(
                f"{path} is {fault}: it has {len(content):,} bytes, and its header promises {end:,} "
                f"({end + sequences:,} with modes). {MEND}"
            )
        self.lengths = content[INDEX_PREAMBLE.size : pointers_at].view("<i4")
        self.pointers = content[pointers_at:documents_at].view("<i8")
        self.document_starts = content[documents_at:end].view("<i8")
        self.modes = content[end:].view(np.int8) if len(content) > end else None

    @property
    def bin_size(self) -> int:
        """The size in bytes that the .bin must have."""
        return int(self.pointers[-1]) + int(self.lengths[-1]) * self.dtype.itemsize if len(self.lengths) else 0

    @property
    def token_count(self) -> int:
        return (self.bin_size - int(self.pointers[0])) // self.dtype.itemsize if len(self.lengths) else 0

    def check_bin(self, path: str, size: int) -> None:
        if size < self.bin_size:
            raise DataError(
                f"{path} is truncated, or belongs to another index: it has {size:,} bytes, "
                f"and {self.path} needs {self.bin_size:,}. {MEND}"
            )
        if size > self.bin_size:
            raise DataError(
                f"{path} does not match {self.path}: it has {size:,} bytes, "
                f"and the index covers {self.bin_size:,}. {MEND}"
            )

    def check_document_ends(self) -> None:
        starts = self.document_starts
        if not len(starts) or starts[0] != 0 or starts[-1] != len(self.lengths):
            raise DataError(
                f"{self.path} is damaged: its documents do not run from sequence 0 to {len(self.lengths):,}. {MEND}"
            )
