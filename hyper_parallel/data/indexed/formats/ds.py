"""datatrove's .ds: bare tokens. Its .index holds each document's end in tokens, as uint64."""

import re
from collections.abc import Iterator

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.token_file import COPY_AGAIN, Contents, TokenFile
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_info import FileInfo

BESIDE = {".ds.index": "ends", ".ds.metadata": "metadata", ".ds.loss": "loss"}
_PIECE_BYTES, _METADATA_BYTES = 8 << 20, 8 << 10
# The tokenizer, with a token's bytes after a bar in all but early versions; then the token count.
_METADATA = re.compile(r"(?P<tokenizer>[^\r\n]*?)(\|(?P<width>[24]))? *[\r\n]+(?P<tokens>[0-9]{1,19})\s")


def describe(file: TokenFile, head: bytes, storage: Storage) -> Contents:
    contents = Contents(
        ends=_ends(file.ends, storage) if file.ends else None,
        lacks=f"{file.tokens.path}.index is missing. Copy it too, if datatrove wrote one",
    )
    if file.metadata is None:
        return contents
    (text,) = storage.read_ranges([(file.metadata, 0, min(file.metadata.size, _METADATA_BYTES))])
    found = _METADATA.match(text.decode("utf-8-sig", "replace") + "\n")
    if found is None:
        raise DataError(
            f"{file.metadata.path} is damaged: it must be UTF-8 text with a line for the tokenizer, and one for the "
            "token count. Copy it again, or delete it."
        )
    dtype = np.dtype(f"<u{found['width']}") if found["width"] else None
    return contents._replace(dtype=dtype, tokens=int(found["tokens"]), tokenizer=found["tokenizer"])


def _ends(index: FileInfo, storage: Storage) -> Iterator[np.ndarray]:
    if index.size % 8:
        raise DataError(f"{index.path} is truncated: its {index.size:,} bytes are not entries of 8. {COPY_AGAIN}")
    for start in range(0, index.size, _PIECE_BYTES):
        yield np.frombuffer(storage.read_ranges([(index, start, min(start + _PIECE_BYTES, index.size))])[0], "<i8")
