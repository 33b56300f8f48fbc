"""The measuring pass: what the planner needs of every record, kept in the cache."""

import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import derive_seed, fingerprint, spread
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import SampleInfo, SampleTable, count_placeholders, measure_sample
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.prepare.workers import ordered_map
from hyper_parallel.data.record_warnings import MAX_NOTES
from hyper_parallel.data.text import preview as telling
from hyper_parallel.data.transform import SkipLimit, Transform

SURVEY_VERSION = 1
_CHUNK = 256
# Starting processes costs more than this many chunks do.
_FEW_CHUNKS = 8
_RECHECKED = 64
_FILES = ("summary.json", "columns.npy", "spans.npy", "places.npy")


class Measure(NamedTuple):
    """A sample's metadata, and a digest by which the decoded sample is known to be the one that was planned."""

    info: SampleInfo
    digest: int
    modalities: frozenset[str]
    position_axes: int


_DROPPED = Measure(SampleInfo(0, []), 0, frozenset(), 1)
_Chunk = tuple[list[list[Measure] | str], Counter[str]]


def measure(sample: Sample) -> Measure:
    """Costs are the sample's own `encoder_cost` and `patches`, or else its count of input placeholders."""
    info = measure_sample(sample)
    ids = np.asarray(sample["input_ids"], np.int64)
    positions = np.asarray(sample.get("position_ids")).shape
    return Measure(
        info._replace(encoder_cost=int(sample.get("encoder_cost", count_placeholders(ids)))),
        derive_seed(ids, info.target_spans),
        frozenset(modality for modality, index in TYPE2INDEX["input"].items() if index in ids),
        positions[0] if len(positions) > 1 else 1,
    )


def transform_at(records: IndexedRecords, transform: Any, indices: Sequence[int]) -> Iterator[Any]:
    """Each record's samples or its `RecordError`, one at a time, so that few decoded media are held."""
    transform = Transform.of(transform)
    for raw in records.read(indices):
        try:
            yield transform.apply([records.files.parse(raw)])[0]
        except RecordError as error:
            yield error


def _measure_records(
    records: IndexedRecords, transform: Transform, indices: Sequence[int]
) -> list[list[Measure] | str]:
    """Each record's measures, or why it is bad. A record with no sample keeps an empty one."""
    results: list[list[Measure] | str] = []
    for outcome in transform_at(records, transform.measuring(), indices):
        try:
            if isinstance(outcome, RecordError):
                raise outcome
            results.append([measure(sample) for sample in outcome] or [_DROPPED])
        except RecordError as error:
            results.append(str(error))
    return results


def _shown(sample: Sample, token_ids: Mapping[str, int]) -> Sample:
    ids = sample["input_ids"]
    kept = (ids >= 0) | (np.diff(ids, prepend=0) != 0)
    for modality, token in token_ids.items():
        ids = np.where(ids == TYPE2INDEX["input"][modality], token, ids)
    return {"input_ids": ids[kept], "labels": sample["labels"][kept]}


def _measure_chunk(records: IndexedRecords, transform: Transform, indices: Sequence[int]) -> _Chunk:
    """With what the transform noted of these records, since a worker's counts stay in the worker."""
    before = transform.notes
    return _measure_records(records, transform, indices), transform.notes - before


class Survey:
    """`table` has a row a sample; `places` its record and its digest; `errors` the bad records and their causes.

    Media files are too many to go into a cache key. Instead, a spread of records and the bad ones are measured again
    at each start, and one that now gives other tokens leads to a new pass. Reading checks each of the rest.
    """

    def __init__(
        self, records: IndexedRecords, transform: Any, cache_dir: str, *, limit: int, workers: int | None
    ) -> None:
        self.records, self.transform, self.limit = records, transform, limit
        self.adapter, self.budget = Transform(transform), SkipLimit(limit, "measuring")
        self.workers = workers or min(core_count(), 32)
        self._built = False
        # The paths too: the same records in another folder name other media.
        paths = [file.path for file in records.files.files]
        key = fingerprint(SURVEY_VERSION, records.cache_key(), paths, self.adapter.measured_key())
        while True:
            self.folder = cached_folder(cache_dir, "omni", key, self._build, needs=lambda _: _FILES)
            summary = json.loads((self.folder / "summary.json").read_text())
            self.errors: dict[int, str] = dict(summary["errors"])
            self.digest: str = summary["digest"]
            self.modalities: list[str] = summary["modalities"]
            self.position_axes: int = summary["position_axes"]
            self.notes: dict[str, int] = summary.get("notes", {})
            self._open()
            if not (changes := self._changes()):
                break
            if self._built:
                raise ConfigError(
                    f"{records.where(min(changes))} gave other tokens when it was measured twice. "
                    "data.data_transform must give a record the same ids and labels each time."
                )
            key = fingerprint(key, sorted(changes.items()))
        self._check_errors(self.errors)
        if not summary["tokens"]:
            first = "".join(f" {records.where(index)}: {cause}" for index, cause in list(self.errors.items())[:1])
            raise DataError(f"None of the {len(records)} records has anything to train on.{first}")
        for index, cause in list(self.errors.items())[:5]:
            logger.warning("Skipping %s (one of %d): %s", records.where(index), len(self.errors), cause)

    def tell(self, tokenizer: Any, token_ids: Mapping[str, int]) -> None:
        """Say what was understood of the records, and show the first sample with each medium as one token."""
        records, tokens = self.records, self.table.columns[:, 0]
        first = int(self.record_of[np.argmax(tokens > 0)])
        (outcome,) = transform_at(records, self.adapter.measuring(), [first])
        samples = [] if isinstance(outcome, RecordError) else [_shown(sample, token_ids) for sample in outcome]
        good, dropped = len(records) - len(self.errors), int(np.count_nonzero(tokens == 0)) - len(self.errors)
        files = records.files.files
        name = files[0].path + f" and {len(files) - 1:,} more" * (len(files) > 1)
        telling.tell(telling.Survey(good, True, self.notes, dropped, samples, {}), name, tokenizer)

    def _open(self) -> None:
        arrays = [np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ("columns", "spans", "places")]
        self.table = SampleTable(arrays[0], arrays[1])
        self.record_of, self.digests = arrays[2]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("table", "record_of", "digests")}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def samples_of(self, records: range) -> range:
        return range(*np.searchsorted(self.record_of, [records.start, records.stop]).tolist())

    def _check_errors(self, errors: dict[int, str]) -> None:
        if not self.budget.allows(len(errors)):
            index = list(errors)[self.limit]
            raise self.budget.refusal(f"{self.records.where(index)}: {errors[index]}")

    def _changes(self) -> dict[int, list[int]]:
        """A record that has turned bad is no change: it fails when it is read, and the plan stays as it was."""
        bad = list(self.errors)
        indices = {*spread(len(self.records), _RECHECKED).tolist(), *(bad[at] for at in spread(len(bad), _RECHECKED))}
        changes = {}
        for index in sorted(indices):
            (result,) = _measure_records(self.records, self.adapter, [index])
            if not isinstance(result, str):
                now, rows = [entry.digest for entry in result], self.samples_of(range(index, index + 1))
                if index in self.errors or now != self.digests[rows.start : rows.stop].tolist():
                    changes[index] = now
        return changes

    def _chunks(self) -> Generator[tuple[range, _Chunk], None, None]:
        count = len(self.records)
        chunks = [range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK)]
        workers = 1 if len(chunks) <= _FEW_CHUNKS else self.workers
        measure_chunk = partial(_measure_chunk, self.records, self.adapter)
        return ordered_map(measure_chunk, chunks, workers, "Lower data.measure_workers.")

    def _build(self, folder: Path) -> None:
        logger.info("Measuring %s records, once; the result is kept in the cache", f"{len(self.records):,}")
        tables, places, index, axes = [], [], 0, 1
        errors: dict[int, str] = {}
        modalities: set[str] = set()
        notes: Counter[str] = Counter()
        with closing(self._chunks()) as chunks:
            for _, (results, noted) in chunks:
                notes += noted
                found = []
                for result in results:
                    if isinstance(result, str):
                        errors[index], result = result, [_DROPPED]
                        self._check_errors(errors)
                    found += [(index, entry) for entry in result]
                    index += 1
                tables.append(SampleTable.of([entry.info for _, entry in found]))
                places.append(np.array([(record, entry.digest) for record, entry in found], np.int64))
                modalities.update(*(entry.modalities for _, entry in found))
                axes = max(axes, *(entry.position_axes for _, entry in found))
        table = SampleTable.concatenate(tables)
        arrays = {"columns": table.columns, "spans": table.spans, "places": np.concatenate(places).T.copy()}
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        summary = {
            "errors": list(errors.items()),
            "digest": fingerprint(table.columns, arrays["places"]),
            "modalities": sorted(modalities),
            "position_axes": axes,
            "notes": dict(notes.most_common(MAX_NOTES)),
            "tokens": int(table.columns[:, 0].sum()),
        }
        (folder / "summary.json").write_text(json.dumps(summary))
        self._built = True
