"""A dataset of records with media. Samples are measured once from file headers, and decoded only when they are read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.dataset import Origin, RowLimits
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.fields import Fields, MediaLayout, Sample
from hyper_parallel.data.groups import member_lengths, members
from hyper_parallel.data.hashing import derive_seed, fingerprint, spread
from hyper_parallel.data.layout import RecordLayout
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import SampleInfo, SampleTable, count_placeholders, measure_sample
from hyper_parallel.data.online.blocks import RawRecord
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.prepare.inputs import Chunk, DatasetInput, in_chunks
from hyper_parallel.data.prepare.sample_store import STORE_FILES, SampleStore, StoreDataset
from hyper_parallel.data.prepare.scan import NAMED_ERRORS, RecordScan, ScanProgress, flatten
from hyper_parallel.data.splits import FileSplit, SplitWeights
from hyper_parallel.data.text.preview import Preview, log_preview
from hyper_parallel.data.transform import Outcome, SkipLimit, Transform, attempt

# Raise it when the same samples would be measured or stored differently.
MEASURES_VERSION = 1
# Up to this many records are measured in this process, since starting workers would take longer.
_RECORDS_WITHOUT_WORKERS = 2048
# How many good records, and how many bad ones, are measured again at each start.
_RECHECKED = 64
# [2, samples]: each sample's record, and its digest.
_PLACES = "places.npy"


class SampleMeasure(NamedTuple):
    """A sample's metadata. `digest` covers its ids and targets, and shows whether it is the same once decoded."""

    info: SampleInfo
    digest: int
    modalities: frozenset[str]
    position_axes: int


_NO_SAMPLE = SampleMeasure(SampleInfo(0, []), 0, frozenset(), 1)


def _measure(sample: Sample) -> SampleMeasure:
    """The costs are the sample's own `encoder_cost` and `patches`, or else its number of input placeholders."""
    info = measure_sample(sample)
    ids = np.asarray(sample["input_ids"], np.int64)
    positions = np.asarray(sample.get("position_ids")).shape
    if sample.get("is_pair") and info.uncut:  # a pair is cut at one length on both sides
        ends = (measure_sample({"input_ids": side}).uncut for side in members(ids, member_lengths(sample)))
        info = info._replace(uncut=min(2 * max(ends), len(ids)))
    return SampleMeasure(
        info._replace(encoder_cost=int(sample.get("encoder_cost", count_placeholders(ids)))),
        derive_seed(ids, info.target_spans),
        frozenset(modality for modality, index in TYPE2INDEX["input"].items() if index in ids),
        positions[0] if len(positions) > 1 else 1,
    )


def _transform_records(records: IndexedRecords, transform: Transform, indices: Sequence[int]) -> Iterator[Outcome]:
    """Yield each record's samples or its error. Only one record's decoded media are in memory at a time."""
    for raw in records.read(indices):
        yield attempt(lambda one: transform.apply([records.files.parse(one)])[0], raw)


class _MeasuredChunk(NamedTuple):
    """`table` and `places` have a row for each sample. A row of `places` is its record's number and its digest."""

    table: SampleTable
    places: np.ndarray
    modalities: frozenset[str]
    position_axes: int


class _MeasuringScan(RecordScan[_MeasuredChunk]):
    if_a_worker_dies = "Lower data.measure_workers."
    # What a chat template leaves out of these records is only logged, and not counted.
    quiet_workers = False

    def __init__(self, records: IndexedRecords, transform: Transform, skip_limit: SkipLimit) -> None:
        super().__init__(DatasetInput(records), transform, skip_limit)
        self._indexed = records

    def load(self, raws: Sequence[RawRecord]) -> Iterable[Outcome]:
        return _transform_records(self._indexed, self.transform.measuring(), [raw.place for raw in raws])

    def convert(self, samples: list[Sample]) -> list[SampleMeasure]:
        return list(map(_measure, samples))

    def collect(self, chunk: Chunk, converted: list[list[SampleMeasure]]) -> _MeasuredChunk:
        measures, counts = flatten(converted, _NO_SAMPLE)
        infos, digests, modalities, axes = zip(*measures, strict=True)
        places = np.stack([np.repeat([raw.place for raw in chunk.raws], counts), digests], axis=1, dtype=np.int64)
        return _MeasuredChunk(SampleTable.of(infos), places, frozenset().union(*modalities), max(axes))


class MeasuredRecords:
    """Records, their transform, and the cached measures of all their samples. Making one measures them if need be.

    A cache key cannot cover the media files, because there are too many. Instead, some evenly spaced records and some
    bad ones are measured again at each start. If any now gives other tokens, all are measured again into a new entry.
    Every other record is compared with its digest when it is read.

    errors: the cause of each bad record, by its number.
    modalities: those that occur in any sample.
    position_axes: the most axes that any sample's `position_ids` has.
    """

    def __init__(
        self, records: IndexedRecords, transform: Any, cache_dir: str, *, max_skipped: int, workers: int | None
    ) -> None:
        self.records, self.transform, self.skip_limit = records, Transform(transform), SkipLimit(max_skipped)
        self._workers = workers or min(core_count(), 32)
        self._is_fresh = False
        # The key has the paths too, because the same records in another folder refer to other media files.
        paths = [file.path for file in records.files.files]
        key = fingerprint(MEASURES_VERSION, records.cache_key(), paths, self.transform.measured_key())
        while True:
            folder = cached_folder(cache_dir, "omni", key, self._build, needs=lambda _: (*STORE_FILES, _PLACES))
            self.store = SampleStore(folder, _PLACES)
            self.errors: dict[int, str] = dict(self.store.summary["errors"])
            if not (changes := self._changed_records()):
                break
            if self._is_fresh:
                raise ConfigError(
                    f"{records.where(min(changes))} gave other tokens when it was measured twice. "
                    "data.data_transform must give a record the same ids and labels each time."
                )
            key = fingerprint(key, sorted(changes.items()))
        self.modalities: list[str] = self.store.summary["modalities"]
        self.position_axes: int = self.store.summary["position_axes"]
        self._check_errors()

    def digests_of(self, record: int) -> list[int]:
        """The digest of each of a record's samples."""
        rows = self.store.rows_of(range(record, record + 1))
        return self.store.array(_PLACES)[1, rows.start : rows.stop].tolist()

    def log_preview(self, tokenizer: Any, token_ids: Mapping[str, int]) -> None:
        """Log how the records were read, and the first sample, in which each image, video or sound is one token."""
        records, tokens = self.records, self.store.table.columns[:, 0]
        first = int(self.store.record_of[np.argmax(tokens > 0)])
        (outcome,) = _transform_records(records, self.transform.measuring(), [first])
        samples = [] if isinstance(outcome, RecordError) else [_for_display(sample, token_ids) for sample in outcome]
        good, dropped = len(records) - len(self.errors), int(np.count_nonzero(tokens == 0)) - len(self.errors)
        preview = Preview(good, True, self.store.summary.get("notes", {}), dropped, samples, {})
        log_preview(preview, [file.path for file in records.files.files], tokenizer)

    def _check_errors(self) -> None:
        """The entry may have been built under a higher `data.max_skipped` than this run's."""
        where, errors = self.records.where, list(self.errors.items())
        if not self.skip_limit.allows(len(errors)):
            index, cause = errors[self.skip_limit.limit]
            raise self.skip_limit.refusal(f"{where(index)}: {cause}")
        if not self.store.summary["tokens"]:
            first = "".join(f" {where(index)}: {cause}" for index, cause in errors[:1])
            raise DataError(f"None of the {len(self.records)} records has anything to train on.{first}")
        for index, cause in errors[:NAMED_ERRORS]:
            logger.warning("Skipping %s (one of %d): %s", where(index), len(errors), cause)

    def _changed_records(self) -> dict[int, list[int]]:
        """The new digests of each rechecked record that differs from the store.

        A record that has turned bad does not count. It fails when it is read, so the run's plan can stay as it was.
        """
        bad = list(self.errors)
        indices = {*spread(len(self.records), _RECHECKED).tolist(), *(bad[at] for at in spread(len(bad), _RECHECKED))}
        scan, changes = _MeasuringScan(self.records, self.transform, self.skip_limit), {}
        for index in sorted(indices):
            result, counts = scan.process(Chunk([RawRecord(0, index, None)]))
            digests = result.places[:, 1].tolist()
            if not counts.errors and (index in self.errors or digests != self.digests_of(index)):
                changes[index] = digests
        return changes

    def _build(self, folder: Path) -> None:
        logger.info("Measuring %s records, once; the result is kept in the cache", f"{len(self.records):,}")
        scan = _MeasuringScan(self.records, self.transform, self.skip_limit)
        workers = self._workers if len(self.records) > _RECORDS_WITHOUT_WORKERS else 1
        measured, errors = [], []
        with (
            ScanProgress("Measuring", sum(scan.source.block_sizes())) as progress,
            closing(scan.run(in_chunks(scan.source), workers)) as results,
        ):
            for chunk, result, counts in results:
                measured.append(result)
                errors += [(chunk.raws[position].place, str(error)) for position, error in counts.errors]
                progress.add(chunk, int(result.table.columns[:, 0].sum()))
        table = SampleTable.concatenate([each.table for each in measured])
        places = np.concatenate([each.places for each in measured]).T.copy()
        summary = {
            "errors": errors,
            "digest": fingerprint(table.columns, places),
            "modalities": sorted(set().union(*(each.modalities for each in measured))),
            "position_axes": max(each.position_axes for each in measured),
            "notes": dict(scan.notes),
            "tokens": int(table.columns[:, 0].sum()),
        }
        SampleStore.write(folder, table, {_PLACES: places}, summary)
        self._is_fresh = True


def _for_display(sample: Sample, token_ids: Mapping[str, int]) -> Sample:
    """The sample with one of the tokenizer's own media tokens in place of each run of placeholders."""
    ids = sample["input_ids"]
    kept = (ids >= 0) | (np.diff(ids, prepend=0) != 0)
    for modality, token in token_ids.items():
        ids = np.where(ids == TYPE2INDEX["input"][modality], token, ids)
    shown = {"input_ids": ids[kept], "labels": sample["labels"][kept]}
    lengths = [int(each.sum()) for each in members(kept, member_lengths(sample))]
    return shown | ({"group_lengths": lengths, "is_pair": True} if sample.get("is_pair") else {})


class OmniCorpus(NamedTuple):
    """What makes a dataset again, once a migration has changed its `built_in` transform."""

    built_in: Any
    measure: Callable[[], MeasuredRecords]
    select: Callable[[MeasuredRecords], "OmniDataset"]

    def mapping(self) -> "OmniDataset":
        return self.select(self.measure())


class OmniDataset(StoreDataset):
    """One split of `MeasuredRecords`. It holds no media: `read` decodes only the samples that it is asked for."""

    media_layout: MediaLayout

    def __init__(
        self, measured: MeasuredRecords, layout: MediaLayout, *, split: SplitWeights = None, split_name: str = "train"
    ) -> None:
        records = measured.records.select(FileSplit(split, split_name))
        super().__init__(measured.store, records)
        self.measured, self.media_layout = measured, layout
        self.skipped_records = sum(index in records for index in measured.errors)
        self.declare_groups(measured.transform.function)
        self._failed: set[int] = set()
        self._fields = Fields(None, layout.field_dims)

    def fit_rows(self, limits: RowLimits) -> None:
        self._fields = Fields(limits.fields.dims, self.media_layout.field_dims, limits.fields.restarts)

    def fingerprint(self) -> str:
        own, digest, rows = self.measured.transform.own_fingerprint, self.store.summary["digest"], self._rows
        return fingerprint(self.measured.records.fingerprint(), own and own(), digest, *rows.bounds)

    def origin(self, index: int) -> Origin:
        return self.measured.records.origin(self._record_number(index))

    def record_layout(self) -> RecordLayout:
        records = self.measured.records
        return self._lay_out([file.path for file in records.files.files], records.first_records(), records.files)

    def record(self, index: int) -> dict[str, Any]:
        """The record that a sample is made from."""
        return self.measured.records[self._record_number(index)]

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Sample | None]:
        rows = self._rows.take(indices)
        records = self.store.record_of[rows].tolist()
        wanted = np.flatnonzero(stops > starts).tolist()
        samples: list[Sample | None] = [{"input_ids": np.empty(0, np.int64)} for _ in records]
        outcomes = _transform_records(self.measured.records, self.measured.transform, [records[at] for at in wanted])
        for at, outcome in zip(wanted, outcomes, strict=True):
            try:
                sample = self._checked_sample(outcome, records[at], int(rows[at]))
                is_whole = stops[at] - starts[at] == len(sample["input_ids"])
                samples[at] = sample if is_whole else self._fields.cut(sample, starts[at], stops[at])
            except RecordError as error:
                self._skip_or_raise(records[at], error)
                samples[at] = None
        return samples

    def _checked_sample(self, outcome: Outcome, record: int, row: int) -> Sample:
        """This row's sample among the record's. Raises a `RecordError` unless it is the one that was measured."""
        if isinstance(outcome, RecordError):
            raise outcome
        rows, digest = self.store.rows_of(range(record, record + 1)), self.store.array(_PLACES)[1, row]
        if len(outcome) != len(rows) or _measure(outcome[row - rows.start]).digest != digest:
            raise RecordError(
                "it gives other tokens than were planned: its media or the transform changed after it was measured. "
                f"Delete {self.store.folder} to measure again."
            )
        processor, sample = self.media_layout.processor, outcome[row - rows.start]
        return sample if processor is None else processor.with_positions(sample)

    def _skip_or_raise(self, record: int, error: RecordError) -> None:
        where = self.measured.records.where(record)
        self._failed.add(record)
        self.measured.skip_limit.check(len(self._failed) + len(self.measured.errors), f"{where}: {error}")
        logger.warning("Padding stands in for %s: %s", where, error)
