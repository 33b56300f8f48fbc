"""The file formats of indexed data: Megatron's .idx, our .mask beside it, and a prepared folder's manifest."""

import json
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import IO, Any

import numpy as np

from hyper_parallel.data.constants import INDEX_DTYPE_CODES, INDEX_HEADER, INDEX_VERSION
from hyper_parallel.data.errors import DataError, NewerFormatError, from_stored
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.memory_map import map_files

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
    """Write an .idx up to its document starts. `lengths` is a file of int32, and sequence 0 is at token `position`."""
    file.write(INDEX_PREAMBLE.pack(INDEX_HEADER, INDEX_VERSION, DTYPE_CODES[dtype.name], sequences, documents + 1))
    file.writelines(read_pieces(lengths))
    for piece in read_pieces(lengths):
        sizes = np.frombuffer(piece, "<i4")
        ends = position + np.cumsum(sizes, dtype=np.int64)
        file.write(((ends - sizes) * dtype.itemsize).astype("<i8").data)
        position = int(ends[-1])


class IndexFile:
    """Read-only, unaligned views of an .idx file. Constructing one reads only the file's preamble.

    lengths: the tokens in each sequence.
    pointers: the byte at which each sequence begins in the .bin.
    modes: one for each sequence, or None.
    document_starts: each document's first sequence, followed by the number of sequences.

    Pass the file's bytes as `content` if they are mapped already.
    """

    def __init__(self, path: str | os.PathLike[str], content: np.ndarray | None = None) -> None:
        self.path = path = os.fspath(path)
        if content is None:
            size = os.path.getsize(path)
            content = map_files([(path, size)])[0][:size]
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

    @property
    def needs_mask(self) -> bool:
        return self.modes is not None and self.modes[0] == self.modes[-1] == MASKED_MODE

    def check_bin(self, path: str, size: int, has_gaps: bool = False) -> None:
        if size < self.bin_size:
            raise DataError(
                f"{path} is truncated, or belongs to another index: it has {size:,} bytes, "
                f"and {self.path} needs {self.bin_size:,}. {MEND}"
            )
        if size > self.bin_size and not has_gaps:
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


# The header, the version, the sequence count and the token count.
MASK_PREAMBLE = struct.Struct("<8sQQQ")
MASK_HEADER = b"HPMASK\x00\x00"
MASK_VERSION = 1
NO_MASK = -1
# Every sequence of a masked pair has this mode in the .idx, so that a lost .mask is noticed. Megatron reads no modes
# unless its data is multimodal.
MASKED_MODE = -77


def mask_layout(path: str, content: np.ndarray, index: IndexFile) -> tuple[int, int]:
    """Check a .mask file against its index, and return the byte offsets of its bits and of its target counts."""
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


@kernel
def count_bits(memory: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many bits are set in each span of the bits of `memory`."""
    totals = np.zeros(len(firsts), np.int64)
    for i in range(len(firsts)):
        for bit in range(firsts[i], firsts[i] + counts[i]):
            totals[i] += (memory[bit >> 3] >> (bit & 7)) & 1
    return totals


MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 1
SHARD_NAME = re.compile(r"prepared-\d{5,}-\d{5,}")


def shard_name(unit: int, part: int) -> str:
    return f"prepared-{unit:05d}-{part:05d}"


@dataclass(frozen=True)
class ManifestShard:
    """A manifest's entry for one .bin/.idx pair. A dropped or skipped record is an empty document in the pair.

    masked: whether the pair has a .mask file.
    runs: [source file, first record, count] for each run of consecutive records, in order.
    unrendered: for each kind of data, in how many conversations the chat template left it out.
    """

    name: str
    records: int
    documents: int
    tokens: int
    targets: int
    dropped: int
    skipped: int
    masked: bool
    runs: list[list[int]]
    unrendered: dict[str, int] = field(default_factory=dict)


def _stored_shard(fields: dict[str, Any], path: str) -> ManifestShard:
    try:
        return ManifestShard(**fields)
    except TypeError:  # only now is it worth the time to tell a newer format from damage
        return from_stored(ManifestShard, fields, path)


@dataclass(frozen=True)
class Manifest:
    """The manifest.json of a prepared folder.

    key: a fingerprint of the input and the transform.
    errors: the reasons for the first few skipped records.
    """

    key: str
    vocab_size: int | None
    pad_id: int | None
    tokenizer_name: str | None
    sources: list[str | None]
    errors: list[str]
    shards: list[ManifestShard]
    vocab_fingerprint: str | None = None
    chat_templates: list[Any] | None = None

    def totals(self) -> dict[str, int]:
        names = ("records", "documents", "tokens", "targets", "dropped", "skipped")
        return {name: sum(getattr(shard, name) for shard in self.shards) for name in names}

    def to_dict(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, "totals": self.totals(), **asdict(self)}

    @classmethod
    def read(cls, folder: str, storage: Storage) -> "Manifest":
        path = f"{folder}/{MANIFEST_NAME}"
        if not storage.exists(path):
            raise DataError(
                f"{folder} is unfinished: it has prepared shards and no {MANIFEST_NAME}. "
                "Run the same task=prepare again to finish it, or copy the whole folder."
            )
        return cls.parse(storage.read_bytes(storage.info(path)), path)

    @classmethod
    def parse(cls, content: bytes, path: str) -> "Manifest":
        try:
            fields = json.loads(content)
            version = fields.pop("version")
            if version == MANIFEST_VERSION:
                del fields["totals"]
                shards = [_stored_shard(shard, path) for shard in fields["shards"]]
                return from_stored(cls, fields | {"shards": shards}, path)
        except NewerFormatError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged ({error!r}). Copy or prepare it again.") from error
        raise DataError(
            f"{path} has manifest version {version}, and this release reads {MANIFEST_VERSION}. Upgrade it."
        )
