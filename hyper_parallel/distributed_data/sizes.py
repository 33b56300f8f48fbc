"""How many tokens a pass over a source gives, in a time that does not grow with it."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.permutation import permute
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, LoadJob
from hyper_parallel.distributed_data.planner import Planner

_MEASURED, _MEASURED_BY_READING, _READ = 1 << 14, 1024, 256


class SourceSize(NamedTuple):
    """`metadata` describes the samples of `probed` of its `records`, whose number is None if only reading it all tells.

    tokens: in all of it, where that is known.
    """

    metadata: Metadata
    probed: int
    records: float | None
    tokens: int | None = None

    @classmethod
    def of(cls, reader: DatasetReader, slot: int) -> "SourceSize":
        source: Any = reader.source(slot)
        if isinstance(source, StreamDataset):
            items, records = _first_records(source)
        else:
            is_cheap = isinstance(source, MeasuredDataset) and not source.counts_by_reading
            most = _MEASURED if is_cheap else _MEASURED_BY_READING if isinstance(source, MeasuredDataset) else _READ
            indices = np.sort(permute(np.arange(min(most, len(source))), len(source), derive_seed("sizes")))
            if isinstance(source, MeasuredDataset):
                return cls(
                    source.metadata(indices),
                    len(indices),
                    len(source),
                    source.count_tokens() if len(indices) < len(source) else None,
                )
            items, records = indices.tolist(), len(source)
        table = reader.load(LoadJob(slot, items)).table
        return cls(table.metadata(np.arange(len(table))), len(items), records)

    def tokens_a_record(self, planner: Planner) -> float:
        """Those that the planner keeps."""
        kept = int(planner.kept_tokens(self.metadata).sum())
        if self.tokens is not None and self.records:
            return self.tokens * kept / max(int(self.metadata.tokens.sum()), 1) / self.records
        return kept / max(self.probed, 1)

    def tokens_a_pass(self, planner: Planner) -> float | None:
        return None if self.records is None else self.records * self.tokens_a_record(planner)


def _first_records(stream: StreamDataset) -> tuple[list[Any], float | None]:
    """Some records, and how many there are in all: by their bytes, where they lie in the files as they are."""
    files, (low, high) = stream.files, stream.shares
    raws = [raw for raw, _ in islice((each for block in files.blocks for each in files.read_block(block)), _READ)]
    if len(raws) < _READ:
        return raws, len(raws) * (high - low)
    if any(form.compression for form in files.formats) or not all(isinstance(raw.data, bytes) for raw in raws):
        return raws, None
    return raws, sum(file.size for file in files.files) * len(raws) / sum(len(raw.data) for raw in raws) * (high - low)
