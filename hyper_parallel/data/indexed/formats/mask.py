"""The .mask file beside a pair: which tokens are targets, and how many each sequence has.

Little-endian: the preamble; a bit for each token of the .bin, lowest bit first; an int32 for each sequence, which
counts its targets after the first token, or is `NO_MASK`.
"""

import struct

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.formats.idx import MEND, IndexFile

# The header, the version, the sequence count and the token count.
MASK_PREAMBLE = struct.Struct("<8sQQQ")
MASK_HEADER = b"HPMASK\x00\x00"
MASK_VERSION = 1
NO_MASK = -1


def mask_layout(path: str, content: np.ndarray, index: IndexFile) -> tuple[int, int]:
    """Where the bits and the counts begin, in a mask file that is checked against its index."""
    if len(content) < MASK_PREAMBLE.size or content[: len(MASK_HEADER)].tobytes() != MASK_HEADER:
        raise DataError(f"{path} is not a loss mask: its header is missing. {MEND}")
    _, version, sequences, tokens = MASK_PREAMBLE.unpack_from(content.data)
    if version != MASK_VERSION:
        raise DataError(f"{path} has mask version {version}, and this release reads {MASK_VERSION}. Upgrade it.")
    if (sequences, tokens) != (len(index.lengths), index.bin_size // index.dtype.itemsize):
        raise DataError(f"{path} does not match {index.path}: their counts of sequences or tokens differ. {MEND}")
    counts_at = MASK_PREAMBLE.size + (tokens + 7) // 8
    if len(content) != counts_at + 4 * sequences:
        raise DataError(
            f"{path} is truncated or damaged: it has {len(content):,} bytes, not {counts_at + 4 * sequences:,}. {MEND}"
        )
    return MASK_PREAMBLE.size, counts_at
