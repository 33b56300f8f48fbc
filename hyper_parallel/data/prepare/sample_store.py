"""Cache entries with a row for each sample, for data that token shards cannot hold: groups, fields and media.

Every entry has summary.json, a `SampleTable` in columns.npy and spans.npy, and an array of each sample's record,
counted from 0 through all files. A record that gave no sample has one empty row.

`CachedSamples` also stores the samples themselves. `omni/dataset.py` stores a digest of each instead, and transforms
the record again when it is read.
"""

import copy
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import MeasuredDataset, Origin, RecordFinder, RowLimits, Shards
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.fields import Fields, Sample, count_sample_targets
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.layout import RecordLayout, shards_by_file
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import Metadata, SampleInfo, SampleTable, measure_sample
from hyper_parallel.data.prepare.fastokens_switch import retry_without_fastokens
from hyper_parallel.data.prepare.inputs import Chunk, Input, in_chunks
from hyper_parallel.data.prepare.reading import READING_VERSION
from hyper_parallel.data.prepare.scan import RecordScan, ScanProgress, check_totals, flatten
from hyper_parallel.data.serialization import decode, encode
from hyper_parallel.data.splits import FileSplit, Selection, SplitWeights
from hyper_parallel.data.storage.memory_map import map_array
from hyper_parallel.data.transform import SkipLimit, Transform
from hyper_parallel.data.vocabulary import LargestToken

# Raise it when `CachedSamples` would store or measure the same samples differently.
SAMPLES_VERSION = 1
STORE_FILES = ("summary.json", "columns.npy", "spans.npy")
# The serialized samples, end to end. ends.npy has the offset at which each of them ends.
_PAYLOADS = "samples.bin"
_ID_FIELDS = ("input_ids", "labels")


class SampleStore:
    """Reads an entry. Its files are memory-mapped on first use, and are left out when it is pickled.

    `records_file` holds each sample's record: as its only dimension, or as its first row.
    """

    def __init__(self, folder: Path, records_file: str) -> None:
        self.folder, self._records_file = folder, records_file
        self._mapped: dict[str, np.ndarray] = {}
        try:
            self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())
        except (OSError, ValueError) as error:
            raise self.damaged(error) from None

    @staticmethod
    def write(folder: Path, table: SampleTable, arrays: Mapping[str, np.ndarray], summary: Mapping[str, Any]) -> None:
        """Write an entry. `arrays` are by file name."""
        for name, values in {"columns.npy": table.columns, "spans.npy": table.spans, **arrays}.items():
            np.save(folder / name, values)
        (folder / "summary.json").write_text(json.dumps(summary))

    def damaged(self, cause: object) -> DataError:
        return DataError(f"The cache entry {self.folder} is damaged ({cause}). Delete it, and run again.")

    def array(self, name: str, size: int | None = None) -> np.ndarray:
        """The array in a .npy file; or with `size`, that many bytes of any other file."""
        if (array := self._mapped.get(name)) is None:
            path = self.folder / name
            try:
                array = map_array(path) if size is None else np.memmap(path, np.uint8, "r", shape=size)
            except (OSError, ValueError, EOFError) as error:
                raise self.damaged(error) from None
            self._mapped[name] = array
        return array

    @property
    def table(self) -> SampleTable:
        return SampleTable(self.array("columns.npy"), self.array("spans.npy"))

    @property
    def record_of(self) -> np.ndarray:
        """Each row's record. The numbers never decrease."""
        array = self.array(self._records_file)
        return array if array.ndim == 1 else array[0]

    def rows_of(self, records: range) -> range:
        return range(*self.record_of.searchsorted([records.start, records.stop]).tolist())

    def close(self) -> None:
        self._mapped = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}


class StoreDataset(MeasuredDataset):
    """The samples of a range of a store's records. A subclass says how they are read."""

    def __init__(self, store: SampleStore, records: Selection) -> None:
        ranges = store.record_of.searchsorted(np.stack([records.starts, records.stops], axis=1))
        self.store, self._rows = store, Selection(ranges, records.is_by_file)
        self.is_split = len(self._rows) < len(store.table)

    def __len__(self) -> int:
        return len(self._rows)

    def metadata(self, indices: np.ndarray) -> Metadata:
        return self.store.table.metadata(self._rows.take(indices))

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.store.table.count_targets(self._rows.take(indices), starts, stops)

    def _record_number(self, index: int) -> int:
        return int(self.store.record_of[self._rows[index]])

    def _lay_out(self, files: Sequence[str | None], first_records: Any, records: Any) -> RecordLayout:
        """`record_layout`, for a subclass that knows its files."""
        whole, stamps = copy.copy(self), [self.store.folder.name] * len(files)
        whole._rows = Selection([(0, len(self.store.table))])
        shards = shards_by_file(files, first_records, stamps, self.store.record_of)
        return RecordLayout(shards, whole, self._rows.take, self._rows.count_below, records)

    def close(self) -> None:
        self.store.close()


class CacheSummary(NamedTuple):
    """The summary.json of `CachedSamples`.

    totals: the counts of records, tokens, targets, dropped and skipped.
    errors: the place and the cause of the first bad records.
    notes, unrendered: the transform's counters.
    sizes: how many records each file has.
    """

    totals: dict[str, int]
    errors: list[str]
    notes: dict[str, int]
    unrendered: dict[str, int]
    sizes: list[int]
    largest_id: int


class CachedSamples(StoreDataset):
    """One split of the entry that `cache_samples` wrote. It holds the same records as under `data.cache=false`.

    `files` are the paths that the input's files have now, since they may have moved after they were cached.
    """

    def __init__(
        self,
        folder: Path,
        files: Sequence[str | None],
        fields: Mapping[str, str],
        *,
        split: SplitWeights = None,
        split_name: str = "train",
    ) -> None:
        store = SampleStore(folder, "records.npy")
        try:
            self.summary = CacheSummary(**store.summary)
        except TypeError as error:
            raise store.damaged(error) from None
        super().__init__(store, FileSplit(split, split_name).select(files, self.summary.sizes))
        self.files, self._fields, self._declared_fields = list(files), Fields(extras=fields), dict(fields)
        self.skipped_records, self.vocab_size = self.summary.totals["skipped"], self.summary.largest_id + 1
        self._first_records = np.cumsum([0, *self.summary.sizes])
        # Map every file now, so that damage shows before training starts.
        for name in ("columns.npy", "spans.npy"):
            store.array(name)
        self._payload(0)

    def fit_rows(self, limits: RowLimits) -> None:
        self._fields = limits.fields

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"raw_records": None}

    def _payload(self, row: int) -> np.ndarray:
        ends = self.store.array("ends.npy")
        return self.store.array(_PAYLOADS, int(ends[-1]))[ends[row - 1] if row else 0 : ends[row]]

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        samples = (_from_bytes(self._payload(row)) for row in self._rows.take(indices).tolist())
        return [
            sample if stop - start == len(sample["input_ids"]) else self._fields.cut(sample, start, stop)
            for sample, start, stop in zip(samples, starts.tolist(), stops.tolist(), strict=True)
        ]

    def origin(self, index: int) -> Origin:
        record = self._record_number(index)
        file = int(self._first_records.searchsorted(record, "right")) - 1
        return Origin(self.files[file], record - int(self._first_records[file]) + 1)

    def record_finder(self) -> RecordFinder:
        first_rows = self.store.record_of.searchsorted(self._first_records)
        return RecordFinder(self, list(zip(self.files, self._rows.between(first_rows), strict=True)))

    def record_layout(self) -> RecordLayout:
        return self._lay_out(self.files, self._first_records, self.raw_records)

    def shards(self) -> Shards | None:
        if not self._rows.is_by_file or None in self.files:
            return None
        ranges = [indices for _, indices in self.record_finder().ranges]
        return Shards(list(map(str, self.files)), list(map(len, ranges)), lambda: list(map(self._fingerprint, ranges)))

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        return LargestToken(self.summary.largest_id, True)

    def fingerprint(self) -> str:
        return self._fingerprint(range(len(self)))

    def _fingerprint(self, indices: range) -> str:
        lengths = self.metadata(indices.start + spread(len(indices), 1024)).tokens
        probed = [self._payload(self._rows[indices[at]]).tobytes() for at in spread(len(indices), 16).tolist()]
        return fingerprint("samples", len(indices), self._declared_fields, lengths, *probed)


def _to_bytes(sample: Mapping[str, Any]) -> bytes:
    """Serialize a sample. Ids and labels are stored as int32 where they fit, which halves their size."""
    ids = {name: np.asarray(sample[name]) for name in _ID_FIELDS if sample.get(name) is not None}
    fits = {name for name, each in ids.items() if each.dtype.kind in "iu" and abs(each).max(initial=0) < 2**31}
    return encode({**sample, **{name: ids[name].astype(np.int32) for name in fits}})


def _from_bytes(data: np.ndarray) -> Sample:
    sample = decode(np.array(data)) if len(data) else {"input_ids": np.empty(0, np.int64)}
    narrow = [
        name for name in _ID_FIELDS if isinstance(sample.get(name), np.ndarray) and sample[name].dtype == np.int32
    ]
    return sample | {name: sample[name].astype(np.int64) for name in narrow}


def cache_samples(
    source: Input, transform: Transform, key: Any, cache_dir: str, max_skipped: int, before: Callable[[], None]
) -> Path:
    """The folder of the entry for `CachedSamples`. If it is missing, one process builds it while the others wait.

    `key` must change with anything that changes a record's samples. `before` is called only if there is a build.
    Unlike a build of token shards, one that was interrupted starts again from the beginning.
    """
    name = fingerprint(SAMPLES_VERSION, READING_VERSION, SampleInfo._fields, source.key(), key)

    def build(folder: Path) -> None:
        logger.info("Tokenising into %s, once.", folder.with_name(name))
        before()
        retry_without_fastokens(lambda: _write_samples(folder, source, transform, SkipLimit(max_skipped)))

    files = [_PAYLOADS, *STORE_FILES, "ends.npy", "records.npy"]
    return cached_folder(cache_dir, "samples", name, build, needs=lambda _: files)


class _SerializedChunk(NamedTuple):
    """`payloads` and `table` have an entry for each sample. `counts` says how many samples each record has."""

    payloads: list[bytes]
    table: SampleTable
    counts: list[int]
    targets: int
    largest_id: int


class _SerializingScan(RecordScan[_SerializedChunk]):
    if_a_worker_dies = "Run again, or set data.cache=false."

    def convert(self, samples: list[Any]) -> list[tuple[bytes, SampleInfo, int, int]]:
        return [
            (_to_bytes(sample), info, count_sample_targets(sample), int(np.asarray(sample["input_ids"]).max()))
            for sample in samples
            if (info := measure_sample(sample)).tokens
        ]

    def collect(self, chunk: Chunk, converted: list[list[Any]]) -> _SerializedChunk:
        rows, counts = flatten(converted, (b"", SampleInfo(0), 0, 0))
        payloads, infos, targets, largest_ids = zip(*rows, strict=True)
        return _SerializedChunk(list(payloads), SampleTable.of(infos), counts, sum(targets), max(0, *largest_ids))


def _write_samples(folder: Path, source: Input, transform: Transform, skip_limit: SkipLimit) -> None:
    scan = _SerializingScan(source, transform, skip_limit)
    tables, payload_sizes, counts, records_by_file = [], [], [], Counter[int]()
    tokens = targets = largest_id = 0
    with (
        ScanProgress("Preparing", sum(source.block_sizes())) as progress,
        closing(scan.run(in_chunks(source), core_count())) as results,
        open(folder / _PAYLOADS, "wb") as file,
    ):
        for chunk, result, _ in results:
            file.writelines(result.payloads)
            tables.append(result.table)
            payload_sizes.append(np.array(list(map(len, result.payloads)), np.int64))
            counts.append(np.array(result.counts, np.int64))
            records_by_file.update(raw.file for raw in chunk.raws)
            chunk_tokens = int(result.table.columns[:, 0].sum())
            tokens, targets = tokens + chunk_tokens, targets + result.targets
            largest_id = max(largest_id, result.largest_id)
            progress.add(chunk, chunk_tokens)
    totals = {"records": scan.records, "tokens": tokens, "targets": targets}
    totals |= {"dropped": scan.dropped, "skipped": scan.skipped}
    check_totals(totals, scan.errors, skip_limit)
    arrays = {
        "ends.npy": np.cumsum(np.concatenate(payload_sizes)),
        "records.npy": np.repeat(np.arange(scan.records), np.concatenate(counts)),
    }
    sizes = [records_by_file[file] for file in range(len(source.names))]
    summary = CacheSummary(totals, scan.errors, scan.notes, scan.unrendered, sizes, largest_id)
    SampleStore.write(folder, SampleTable.concatenate(tables), arrays, summary._asdict())
