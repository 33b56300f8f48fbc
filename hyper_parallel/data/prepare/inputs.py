"""The inputs of a scan: raw files, or a map-style dataset. Both give numbered blocks of raw records."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.online.files import RawRecord, RecordFiles
from hyper_parallel.data.online.transformed import TransformedDataset, source_key

# A dataset does not say how large its records are, so each stands for this many bytes.
_RECORD_BYTES = 1024
_BLOCK_RECORDS = 256
# How much a worker takes at a time.
CHUNK_BYTES = 256 << 10


def _size(data: Any) -> int:
    """A record's approximate size in bytes. It must not change, because it decides where stored shards are cut.

    That is why it is separate from `raw_size`, which decides where a stream's windows end.
    """
    if isinstance(data, (bytes, str)):
        return len(data)
    if isinstance(data, dict):
        return sum(map(_size, data.values()))
    if isinstance(data, list):
        return 4 * len(data) if data and isinstance(data[0], int | float) else sum(map(_size, data))
    return 4


class FileInput:
    """Raw files as the input of a scan."""

    def __init__(self, files: RecordFiles) -> None:
        self.records = files
        self.names: list[str | None] = [file.path for file in files.files]
        self.unread_columns = files.unread_columns

    def key(self) -> str:
        return self.records.cache_key()

    def refusal(self) -> str | None:
        return self.records.refusal()

    def block_count(self) -> int:
        return len(self.records.blocks)

    def block_sizes(self) -> list[int]:
        return [block.size for block in self.records.blocks]

    def read(self, block: int, offset: int) -> Iterator[tuple[RawRecord, int, int]]:
        """Each record from `offset` on, its size, and the offset that resumes after it."""
        for raw, after in self.records.read_block(self.records.blocks[block], offset):
            yield raw, _size(raw.data) + 1, after

    def parse(self, raws: Sequence[RawRecord]) -> list[Any]:
        """The records, with a `RecordError` in place of a bad one."""
        return self.records.parse_each(raws)

    def where(self, raw: RawRecord) -> str:
        return self.records.where(raw)


class DatasetInput:
    """A map-style dataset that has a `source_key`. Its records are read where they are parsed, in the workers."""

    def __init__(self, source: Any) -> None:
        self.records, self._reader = source, TransformedDataset(source, None)
        self.names: list[str | None] = [None]
        self.unread_columns: list[str] = []

    def key(self) -> str:
        return f"{type(self.records).__qualname__} {len(self._reader)} {source_key(self.records)}"

    def block_count(self) -> int:
        return -(-len(self._reader) // _BLOCK_RECORDS)

    def block_sizes(self) -> list[int]:
        count = len(self._reader)
        return [min(count - start, _BLOCK_RECORDS) * _RECORD_BYTES for start in range(0, count, _BLOCK_RECORDS)]

    def read(self, block: int, offset: int) -> Iterator[tuple[RawRecord, int, int]]:
        start = block * _BLOCK_RECORDS
        for index in range(start + offset, min(start + _BLOCK_RECORDS, len(self._reader))):
            yield RawRecord(0, index, None), _RECORD_BYTES, index - start + 1

    def parse(self, raws: Sequence[RawRecord]) -> list[Any]:
        return self._reader.read_records([raw.place for raw in raws])

    def where(self, raw: RawRecord) -> str:
        return self._reader.where(raw.place)


Input = FileInput | DatasetInput


class Chunk(NamedTuple):
    """The raw records that a worker takes at a time.

    bytes_done: how much of the input comes before them, for showing progress.
    tag: anything that the maker of the chunks wants to get back with their result.
    """

    raws: list[RawRecord]
    bytes_done: int = 0
    tag: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by columns, because a named tuple takes longer to pickle than a short record takes to tokenise.
        return _chunk_from_columns, (list(zip(*self.raws, strict=True)), self.bytes_done, self.tag)


def _chunk_from_columns(columns: list[tuple[Any, ...]], bytes_done: int, tag: Any) -> Chunk:
    return Chunk(list(map(RawRecord._make, zip(*columns, strict=True))), bytes_done, tag)


def in_chunks(source: Input, on_damage: Callable[[DataError], None] | None = None) -> Iterator[Chunk]:
    """All of an input's records. Each chunk's `tag` is the number of its first record.

    A block that cannot be read to its end raises; or with `on_damage`, it is reported and the next block is read.
    """
    raws, chunk_bytes, first, bytes_done = [], 0, 0, 0
    for block, block_bytes in enumerate(source.block_sizes()):
        try:
            for raw, size, _ in source.read(block, 0):
                raws.append(raw)
                if (chunk_bytes := chunk_bytes + size) >= CHUNK_BYTES:
                    yield Chunk(raws, bytes_done, first)
                    raws, chunk_bytes, first = [], 0, first + len(raws)
        except DataError as error:
            if on_damage is None:
                raise
            on_damage(error)
        bytes_done += block_bytes
    if raws:
        yield Chunk(raws, bytes_done, first)
