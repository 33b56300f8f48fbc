"""How many of a source's records go into its next pool."""

import math
from dataclasses import dataclass

from hyper_parallel.data.mixture.pool import SplitPolicy
from hyper_parallel.data.mixture.position import PoolPosition, RecordRange, ShardRanges, SourcePosition
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.sized_reader import PREVIEWED_RECORDS, SizedReader
from hyper_parallel.data.windows import DIRECT_WINDOW, EXCHANGE_WINDOW

# A pool of a measured source has this many records, which a blend's sources share by weight. It bounds the memory
# and the time of a start or a resume.
POOL_RECORDS = DIRECT_WINDOW
MIN_POOL_RECORDS = 4096
_MIN_RECORDS_READ = 64
# Windows end early to keep a record's copies apart, but not with fewer rows than this, which would pack badly.
MIN_ROWS_FOR_COPIES = 8


@dataclass(frozen=True)
class PoolSizer:
    """Sizes a pool of a source that has the shards `present`.

    share: the source's part of the window.
    parts: 1, or the number of ranks where each reads its own part of the source.
    window: `packing.window`, if it is set.
    """

    reader: SourceReader
    present: ShardRanges
    policy: SplitPolicy
    share: float
    parts: int
    window: int | None

    # Long documents make a pool smaller, so that it has no more pieces than about this.
    max_pieces = 1 << 18

    def plan(self, position: SourcePosition, left: list[int]) -> tuple[list[int], PoolPosition]:
        """How much to read of each unread range, which has `left`, and the new pool's position without its cut."""
        reader, unread, is_sized = self.reader, position.unread, isinstance(self.reader, SizedReader)
        most = self._max_records() if reader.is_measured else self._max_records_read()
        densities = [size and reader.density(each, self.present, most) for each, size in zip(unread, left, strict=True)]
        records = [math.ceil(size * density) for size, density in zip(left, densities, strict=True)]
        total, largest = sum(records), records.index(max(records))
        if reader.is_measured:
            wanted = self._even_size(unread[largest], records, most)
        else:
            wanted = min(most, total) if is_sized else most
        apart = self._records_apart(unread[largest], densities[largest]) * total / max(records[largest], 1)
        if apart < wanted:
            wanted = -(-total // math.ceil(total / apart)) if is_sized else math.ceil(apart)
        # A stream's number of pools is not known, so its documents are spread as if this were the only one.
        in_pass = sum(len(reader.span(each.group)) for each in unread) * densities[largest] * is_sized
        pool = PoolPosition(position.pass_number, (), max(int(in_pass // wanted), 1), apart < 2 * wanted)
        return [size and -(-wanted * size // total) for size in left], pool

    def _max_records(self) -> int:
        """The most records that a pool of a measured source may have."""
        shared = math.ceil(max(POOL_RECORDS, self.window or 0) * self.share)
        return max(max(shared, MIN_POOL_RECORDS) // self.parts, min(MIN_POOL_RECORDS, _MIN_RECORDS_READ))

    def _max_records_read(self) -> int:
        """The same for a source that must be read to be measured."""
        window = max((self.window or EXCHANGE_WINDOW) // self.parts, 1)
        return max(math.ceil(window * self.share), min(window, _MIN_RECORDS_READ))

    def _even_size(self, largest: RecordRange, left: list[int], most: int) -> int:
        """One size for all further pools of a measured source's pass, so that the last is no narrower than the rest."""
        assert isinstance(self.reader, SizedReader)
        if max(left) > PREVIEWED_RECORDS:
            coming = self.reader.preview(largest, self.present)[0]
            more_pieces = int((coming.tokens[self.policy.splits(coming)] // self.policy.seq_len).sum())
            fitting = self.max_pieces // self.parts * len(coming.tokens) // max(more_pieces, 1)
            most = min(most, max(fitting, PREVIEWED_RECORDS))
        return -(-sum(left) // -(-sum(left) // most))

    def _records_apart(self, unread: RecordRange, density: float) -> float:
        """The most records that a pool may have, so that no window holds two copies of one."""
        apart = self.reader.records_apart(unread, density)
        if apart == math.inf:
            return apart
        least_tokens = MIN_ROWS_FOR_COPIES * self.policy.seq_len * self.share
        length = self.reader.guess_length(unread, self.present)
        return max(apart, least_tokens / length if length else _MIN_RECORDS_READ, 1)
