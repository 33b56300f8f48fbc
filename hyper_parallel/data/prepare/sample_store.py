"""A cache entry of whole samples, for what prepared data cannot hold: groups and fields.

samples.bin has each sample in the encoding of wire.py. The arrays have a row for each: its `SampleTable`, where it
ends in that file, and its record, counted from 0 through all files. A record with no sample has an empty one.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import MeasuredDataset, Origin, RowLimits, Shard
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.fields import Fields, Sample, count_sample_targets
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import Metadata, SampleInfo, SampleTable, measure_sample
from hyper_parallel.data.prepare.fastokens_switch import with_sure_ids
from hyper_parallel.data.prepare.inputs import Input, Records, in_chunks
from hyper_parallel.data.prepare.progress import Progress
from hyper_parallel.data.prepare.reading import READING_VERSION
from hyper_parallel.data.prepare.totals import NAMED_ERRORS, check_totals
from hyper_parallel.data.prepare.workers import ordered_map
from hyper_parallel.data.serialization import decode, encode
from hyper_parallel.data.splits import SplitWeights, split_range
from hyper_parallel.data.transform import SkipLimit, Transform
from hyper_parallel.data.vocabulary import LargestToken

PAYLOADS, SUMMARY, ARRAYS = "samples.bin", "summary.json", ("columns", "spans", "ends", "records")
_IDS = ("input_ids", "labels")


# Raise it when the same samples would be stored or measured differently.
SAMPLES_VERSION = 1
_IF_A_WORKER_DIES = "Run again, or set data.cache=false."


class Summary(NamedTuple):
    """totals: as a manifest has them.  errors: the first bad records.  sizes: each file's records."""

    totals: dict[str, int]
    errors: list[str]
    notes: dict[str, int]
    unrendered: dict[str, int]
    sizes: list[int]
    largest_id: int


def pack_sample(sample: Mapping[str, Any]) -> bytes:
    """Ids take half the room as int32."""
    ids = {name: np.asarray(sample[name]) for name in _IDS if sample.get(name) is not None}
    fits = {name for name, each in ids.items() if each.dtype.kind in "iu" and abs(each).max(initial=0) < 2**31}
    return encode({**sample, **{name: ids[name].astype(np.int32) for name in fits}})


def _unpack_sample(data: np.ndarray) -> Sample:
    sample = decode(np.array(data)) if len(data) else {"input_ids": np.empty(0, np.int64)}
    narrow = [name for name in _IDS if isinstance(sample.get(name), np.ndarray) and sample[name].dtype == np.int32]
    return sample | {name: sample[name].astype(np.int64) for name in narrow}


class _Mapped(NamedTuple):
    table: SampleTable
    ends: np.ndarray
    records: np.ndarray
    payloads: np.ndarray


class StoredSamples(MeasuredDataset):
    """One split of an entry, which divides records as `data.cache=false` does. `files` are its sources now."""

    def __init__(
        self,
        folder: Path,
        files: Sequence[str | None],
        fields: Mapping[str, str],
        *,
        split: SplitWeights = None,
        split_name: str = "train",
    ) -> None:
        self.folder, self.files, self._fields = folder, list(files), Fields(extras=fields)
        self._declared = dict(fields)
        try:
            self.summary = Summary(**json.loads((folder / SUMMARY).read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(error) from None
        self.skipped_records = self.summary.totals["skipped"]
        self._firsts = np.cumsum([0, *self.summary.sizes])
        records = split_range(split, split_name, self.summary.totals["records"])
        self._range = range(*self._open.records.searchsorted([records.start, records.stop]).tolist())
        self.vocab_size = self.summary.largest_id + 1

    def _damaged(self, cause: object) -> DataError:
        return DataError(f"The cache entry {self.folder} is damaged ({cause}). Delete it, and run again.")

    @cached_property
    def _open(self) -> _Mapped:
        try:
            columns, spans, ends, records = (np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ARRAYS)
            payloads = np.memmap(self.folder / PAYLOADS, np.uint8, "r", shape=int(ends[-1]))
        except (OSError, ValueError, EOFError) as error:
            raise self._damaged(error) from None
        return _Mapped(SampleTable(columns, spans), ends, records, payloads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

    def close(self) -> None:
        vars(self).pop("_open", None)

    def __len__(self) -> int:
        return len(self._range)

    def fit_rows(self, limits: RowLimits) -> None:
        self._fields = limits.fields

    def metadata(self, indices: np.ndarray) -> Metadata:
        return self._open.table.metadata(indices + self._range.start)

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._open.table.count_targets(indices + self._range.start, starts, stops)

    def _payload(self, index: int) -> np.ndarray:
        mapped, row = self._open, self._range[index]
        return mapped.payloads[mapped.ends[row - 1] if row else 0 : mapped.ends[row]]

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        samples = (_unpack_sample(self._payload(index)) for index in indices.tolist())
        return [
            sample if stop - start == len(sample["input_ids"]) else self._fields.cut(sample, start, stop)
            for sample, start, stop in zip(samples, starts.tolist(), stops.tolist(), strict=True)
        ]

    def origin(self, index: int) -> Origin:
        record = int(self._open.records[self._range[index]])
        file = int(self._firsts.searchsorted(record, "right")) - 1
        return Origin(self.files[file], record - int(self._firsts[file]) + 1)

    def file_ranges(self) -> list[tuple[str | None, range]]:
        edges = (self._open.records.searchsorted(self._firsts) - self._range.start).clip(0, len(self)).tolist()
        return [(file, range(*edges[at : at + 2])) for at, file in enumerate(self.files)]

    def list_shards(self) -> list[Shard]:
        # A split is a range of all records, which moves when a file comes or goes.
        if len(self) < len(self._open.table) or None in self.files:
            return []
        return [Shard(str(file), len(indices)) for file, indices in self.file_ranges()]

    def identify_shards(self) -> list[str]:
        return [self._fingerprint(indices) for _, indices in self.file_ranges()]

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        return LargestToken(self.summary.largest_id, True)

    def fingerprint(self) -> str:
        return self._fingerprint(range(len(self)))

    def _fingerprint(self, indices: range) -> str:
        lengths = self.metadata(indices.start + spread(len(indices), 1024)).tokens
        probed = [self._payload(indices[at]).tobytes() for at in spread(len(indices), 16).tolist()]
        return fingerprint("samples", len(indices), self._declared, lengths, *probed)


class _Made(NamedTuple):
    """A chunk's samples. counts: how many each record has.  errors: the position and the fault of each bad one."""

    payloads: list[bytes]
    table: SampleTable
    counts: list[int]
    errors: list[tuple[int, str]]
    totals: Counter[str]
    notes: Counter[str]
    unrendered: Counter[str]
    largest_id: int


def cache_samples(
    source: Input, transform: Transform, key: Any, cache_dir: str, max_skipped: int, before: Callable[[], None]
) -> Path:
    """The entry, which one process builds while the others wait. `key` is whatever decides a record's samples.

    Unlike a prepared folder, a build that was stopped starts again.
    """
    name = fingerprint(SAMPLES_VERSION, READING_VERSION, SampleInfo._fields, source.key(), key)

    def build(folder: Path) -> None:
        logger.info("Tokenising into %s, once.", folder.with_name(name))
        before()
        with_sure_ids(lambda: _write(folder, source, transform, SkipLimit(max_skipped, "preparing")))

    files = [PAYLOADS, SUMMARY, *(f"{array}.npy" for array in ARRAYS)]
    return cached_folder(cache_dir, "samples", name, build, needs=lambda _: files)


def _make(source: Input, transform: Transform, chunk: Records) -> _Made:
    notes, unrendered = transform.notes, transform.unrendered
    payloads, infos, counts, errors, largest = [], [], [], [], 0
    totals = Counter(records=len(chunk.raws))
    for position, outcome in enumerate(transform.apply(source.parse(chunk.raws))):
        try:
            if isinstance(outcome, RecordError):
                raise outcome
            kept = [(sample, info) for sample in outcome if (info := measure_sample(sample)).tokens]
            totals["dropped"] += not kept
        except RecordError as error:
            errors.append((position, str(error)))
            kept = []
        for sample, info in kept:
            totals.update(tokens=info.tokens, targets=count_sample_targets(sample))
            largest = max(largest, int(np.asarray(sample["input_ids"]).max()))
        payloads += [pack_sample(sample) for sample, _ in kept] or [b""]
        infos += [info for _, info in kept] or [SampleInfo(0)]
        counts.append(len(kept) or 1)
    notes, unrendered = transform.notes - notes, transform.unrendered - unrendered
    return _Made(payloads, SampleTable.of(infos), counts, errors, totals, notes, unrendered, largest)


def _write(folder: Path, source: Input, transform: Transform, budget: SkipLimit) -> None:
    totals = Counter(dict.fromkeys(("records", "tokens", "targets", "dropped", "skipped"), 0))
    notes, unrendered, sizes = Counter[str](), Counter[str](), Counter[int]()
    errors: list[str] = []
    tables, lengths, counts, largest = [], [], [], 0
    work = ordered_map(
        partial(_make, source, transform), in_chunks(source), core_count(), _IF_A_WORKER_DIES, quiet=True
    )
    with closing(Progress(sum(source.block_sizes()))) as progress, closing(work), open(folder / PAYLOADS, "wb") as file:
        for chunk, made in work:
            for position, fault in made.errors:
                totals["skipped"] += 1
                if len(errors) < NAMED_ERRORS or not budget.allows(totals["skipped"]):
                    errors.append(f"{source.where(chunk.raws[position])}: {fault}")
                    budget.check(totals["skipped"], errors[-1])
            file.writelines(made.payloads)
            tables.append(made.table)
            lengths.append(np.array(list(map(len, made.payloads)), np.int64))
            counts.append(np.array(made.counts, np.int64))
            for total, part in ((totals, made.totals), (notes, made.notes), (unrendered, made.unrendered)):
                total.update(part)
            sizes.update(raw.file for raw in chunk.raws)
            largest = max(largest, made.largest_id)
            progress.add(len(chunk.raws), made.totals["tokens"], chunk.done)
    check_totals(totals, errors, budget)
    table, records = SampleTable.concatenate(tables), np.repeat(np.arange(totals["records"]), np.concatenate(counts))
    arrays = table.columns, table.spans, np.cumsum(np.concatenate(lengths)), records
    for name, values in zip(ARRAYS, arrays, strict=True):
        np.save(folder / f"{name}.npy", values)
    summary = Summary(totals, errors, notes, unrendered, [sizes[at] for at in range(len(source.names))], largest)
    (folder / SUMMARY).write_text(json.dumps(summary._asdict()))
