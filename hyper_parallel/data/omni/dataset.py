"""Records with media: planned from their measures, decoded when they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import MeasuredDataset, Origin, RowLimits
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.fields import Fields, MediaLayout, Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.omni.survey import Survey, measure, transform_at
from hyper_parallel.data.splits import SplitWeights, split_range


class OmniDataset(MeasuredDataset):
    """One split of a survey. It holds no media, and `read` decodes only what it is asked for."""

    media_layout: MediaLayout

    def __init__(
        self, survey: Survey, layout: MediaLayout, *, split: SplitWeights = None, split_name: str = "train"
    ) -> None:
        self.survey, self.media_layout = survey, layout
        records = split_range(split, split_name, len(survey.records))
        self._rows = survey.samples_of(records)
        self.skipped_records = sum(index in records for index in survey.errors)
        self._failed: set[int] = set()
        self._fields = Fields(None, layout.field_dims)

    def fit_rows(self, limits: RowLimits) -> None:
        self._fields = Fields(limits.fields.dims, self.media_layout.field_dims, limits.fields.restarts)

    def __len__(self) -> int:
        return len(self._rows)

    def fingerprint(self) -> str:
        survey = self.survey
        transform = survey.adapter.own_fingerprint and survey.adapter.own_fingerprint()
        return fingerprint(survey.records.fingerprint(), transform, survey.digest, self._rows.start, self._rows.stop)

    def metadata(self, indices: np.ndarray) -> Metadata:
        return self.survey.table.metadata(indices + self._rows.start)

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.survey.table.count_targets(indices + self._rows.start, starts, stops)

    def origin(self, index: int) -> Origin:
        return self.survey.records.origin(int(self.survey.record_of[self._rows[index]]))

    def record(self, index: int) -> dict[str, Any]:
        """What a sample is made from."""
        return self.survey.records[int(self.survey.record_of[self._rows[index]])]

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Sample | None]:
        survey, rows = self.survey, indices + self._rows.start
        records = survey.record_of[rows].tolist()
        wanted = np.flatnonzero(stops > starts).tolist()
        samples: list[Sample | None] = [{"input_ids": np.empty(0, np.int64)} for _ in records]
        outcomes = transform_at(survey.records, survey.adapter, [records[at] for at in wanted])
        for at, outcome in zip(wanted, outcomes, strict=True):
            try:
                sample = self._planned(outcome, records[at], int(rows[at]))
                is_whole = stops[at] - starts[at] == len(sample["input_ids"])
                samples[at] = sample if is_whole else self._fields.cut(sample, starts[at], stops[at])
            except RecordError as error:
                self._lose(records[at], error)
                samples[at] = None
        return samples

    def _planned(self, outcome: list[Sample] | RecordError, record: int, row: int) -> Sample:
        if isinstance(outcome, RecordError):
            raise outcome
        rows = self.survey.samples_of(range(record, record + 1))
        if len(outcome) != len(rows) or measure(outcome[row - rows.start]).digest != self.survey.digests[row]:
            raise RecordError(
                "it gives other tokens than were planned: its media or the transform changed after it was measured. "
                f"Delete {self.survey.folder} to measure again."
            )
        processor, sample = self.media_layout.processor, outcome[row - rows.start]
        return sample if processor is None else processor.with_positions(sample)

    def _lose(self, record: int, error: RecordError) -> None:
        where = self.survey.records.where(record)
        self._failed.add(record)
        self.survey.budget.check(len(self._failed) + len(self.survey.errors), f"{where}: {error}")
        logger.warning("Padding stands in for %s: %s", where, error)
