"""A .bin with no .idx: llm.c's, behind a header of 256 int32, or bare tokens such as nanoGPT's."""

import struct

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.token_file import COPY_AGAIN, Contents, TokenFile
from hyper_parallel.data.storage import Storage

BESIDE: dict[str, str] = {}
_HEADER_BYTES = 1024
# The magic number, the version and the token count. Zeros fill the rest.
_FIELDS = struct.Struct("<iii")
_KINDS: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
_OTHER_FILES = {20240326: "a model", 20240328: "a tokenizer", 20240522: "an evaluation set"}


def describe(file: TokenFile, head: bytes, storage: Storage) -> Contents:
    path, size = file.tokens.path, file.tokens.size
    magic, version, count = _FIELDS.unpack_from(head.ljust(_FIELDS.size, b"\0"))
    if magic in _OTHER_FILES:
        raise DataError(f"{path} is {_OTHER_FILES[magic]} of llm.c, not tokens. Leave it out of data.path by a glob.")
    if magic not in _KINDS:
        is_padded = not any(head[_FIELDS.size : _HEADER_BYTES])
        if is_padded and count > 0 and size - _HEADER_BYTES in (2 * count, 4 * count):
            raise DataError(f"{path} has llm.c's header with the unknown magic number {magic}. {COPY_AGAIN}")
        return Contents(lacks=f"{path[:-4]}.idx is missing. Copy it too, if {path} is half of a Megatron pair")
    if size < _HEADER_BYTES:
        raise DataError(f"{path} is truncated: its {size} bytes do not hold llm.c's header. {COPY_AGAIN}")
    known, dtype = _KINDS[magic]
    if version != known:
        raise DataError(f"{path} has llm.c's magic number {magic} with version {version}, not {known}. {COPY_AGAIN}")
    return Contents(_HEADER_BYTES, dtype, count)
