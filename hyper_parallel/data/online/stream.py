"""Records straight from files, with no index and no cache.

The order shuffles the files' blocks and deals them to lanes. A window takes equally from each lane, and is then
shuffled itself.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import Origin, RecordDataset, RecordFinder, Shards
from hyper_parallel.data.errors import check_integer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.online.blocks import raw_size
from hyper_parallel.data.online.files import RecordFiles, before_mending, list_archives, shards_of_files
from hyper_parallel.data.online.lanes import Lanes
from hyper_parallel.data.splits import ByPosition, HashSplit, SplitWeights, split_shares
from hyper_parallel.data.transform import Transform, skip_limit

_FIRST_RECORDS = 256
# Text usually shrinks to about a third of its size.
_COMPRESSION_RATIO = 3


class FirstRecords(NamedTuple):
    """A stream's first few records, and the number of records in all of it, as judged by their bytes.

    is_rough: the files are compressed, or are tables other than Parquet, so `total` may be off severalfold.
    """

    records: list[Any]
    total: float
    is_rough: bool = False


class StreamDataset(RecordDataset):
    """Raw files with a transform, read with no pass over them first.

    interleave: the number of lanes, which is how many blocks a shuffled window draws from, and how many ranks read.
    split: it assigns each record by a hash of its place in its file and its size, so every split scans all files.
        Under `ByPosition`, the file's number stands for the size.
    """

    hash_split: HashSplit | None = None

    def __init__(
        self,
        files: RecordFiles,
        transform: Callable[[Any], Any] | None,
        *,
        split: SplitWeights = None,
        split_name: str = "train",
        on_error: str = "raise",
        max_skipped: int = 1000,
        interleave: int = 16,
    ) -> None:
        check_integer("data.interleave", interleave, most=4096)
        self.files, self.transform, self.interleave = files, transform, interleave
        self.shares, self.split_name = split_shares(split, split_name), split_name
        self._by_file = self.shares != (0, 1) and not isinstance(split, ByPosition)
        self.max_skipped = skip_limit(on_error, max_skipped)
        self._transform = Transform(transform)
        self.declare_groups(transform)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("lanes", "first_records")}

    @cached_property
    def lanes(self) -> Lanes:
        """This process's open files, which a copy does not share."""
        return Lanes(self.files, self.shares, self._by_file)

    @cached_property
    def first_records(self) -> FirstRecords:
        """Reads the start of the first file."""
        files, (low, high) = self.files, self.shares
        every = (record for block in files.blocks for record, _ in files.read_block(block))
        records = list(islice(every, _FIRST_RECORDS))
        if len(records) < _FIRST_RECORDS:
            return FirstRecords(records, len(records) * (high - low))
        if rows := files.estimate_rows():
            return FirstRecords(records, rows * (high - low))
        ratios = [_COMPRESSION_RATIO if form.compression else 1 for form in files.formats]
        size = sum(file.size * ratio for file, ratio in zip(files.files, ratios, strict=True))
        total = size * len(records) / max(sum(raw_size(record.data) for record in records), 1) * (high - low)
        is_rough = max(ratios) > 1 or not all(isinstance(record.data, bytes) for record in records)
        return FirstRecords(records, total, is_rough)

    def close(self) -> None:
        self.lanes.close()

    def fingerprint(self) -> str:
        code = self._transform.fingerprint() + str(self.hash_split or "")
        # Places are offsets into blocks, so the way that files are cut belongs to the data.
        return fingerprint(
            self.files.fingerprint(),
            code + "by file" * self._by_file,
            self.shares,
            self.interleave,
            len(self.files.blocks),
        )

    def load(self, items: Sequence[Any]) -> list[list[Any] | Exception]:
        return self._transform.load(self.files.parse_each(items), items, self.files.where, self.hash_split)

    def origin(self, item: Any) -> Origin:
        return self.files.origin(item)

    def address(self, item: Any) -> tuple[int, int]:
        return item[0], item[1]

    def origin_at(self, group: int, place: int) -> Origin:
        return self.origin((group, place))

    def record_finder(self) -> RecordFinder:
        return _StreamFinder(self)

    def shards(self) -> Shards | None:
        if self.shares != (0, 1) and not self._by_file:
            return None
        sizes = np.diff(self.files.blocks.firsts).tolist()
        split = self.shares if self._by_file else self.hash_split
        return shards_of_files(self.files, sizes, self._transform.fingerprint, split)

    def archives(self) -> np.ndarray:
        """What a state keeps of the compressed files, which may prove to have been cut short, as [2, files]."""
        return list_archives(self.files)

    def before_mending(self, archives: np.ndarray) -> "StreamDataset | None":
        """With the fingerprints that it had then, if some of those files were cut short and are whole now."""
        if (files := before_mending(self.files, archives)) is None:
            return None
        former = copy.copy(self)
        former.files = files
        return former


class _StreamFinder(RecordFinder):
    """A stream's records have no indices, so a file is read to find the places of its records."""

    def __init__(self, stream: StreamDataset) -> None:
        super().__init__(stream, [(file.path, range(0)) for file in stream.files.files])
        self._stream, self._numbers = stream, {file: number for number, file in enumerate(self.files)}

    def find(self, file: str | None, records: Sequence[int]) -> list[list[tuple[int, range]]]:
        number, files = self._numbers[file], self._stream.files
        blocks = files.blocks[slice(*files.blocks.firsts[number : number + 2])] if any(records) else []
        places = np.fromiter((raw.place for block in blocks for raw, _ in files.read_block(block)), np.int64)

        def number_at(at: int) -> int:
            return self._stream.origin_at(number, int(places[at])).record

        def find(record: int) -> list[tuple[int, range]]:
            at = bisect_left(range(len(places)), record, key=number_at)
            return [(number, range(places[at], places[at] + 1))] if at < len(places) and number_at(at) == record else []

        return [find(record) if record else [(number, range(1 << 62))] for record in records]
