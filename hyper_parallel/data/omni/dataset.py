"""Records with media: planned from their measures, decoded when they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import OMNI_CONCAT_FIELDS
from hyper_parallel.data.dataset import MeasuredDataset, Origin
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.omni.layout import MediaLayout
from hyper_parallel.data.omni.survey import Survey, measure, too_many, transform_at
from hyper_parallel.data.sample import Sample, cut_sample
from hyper_parallel.data.splits import SplitWeights, split_range


class OmniDataset(MeasuredDataset):
    """One split of a survey. It holds no media, and `read` decodes only what it is asked for."""

    def __init__(
        self, survey: Survey, layout: MediaLayout, *, split: SplitWeights = None, split_name: str = "train"
    ) -> None:
        self.survey, self.media_layout = survey, layout
        records = split_range(split, split_name, len(survey.records))
        self._rows = survey.samples_of(records)
        self.skipped_records = sum(index in records for index in survey.errors)
        self._failed: set[int] = set()

    def __len__(self) -> int:
        return len(self._rows)

    def fingerprint(self) -> str:
        survey = self.survey
        transform = survey.transform.fingerprint() if hasattr(survey.transform, "fingerprint") else None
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
        outcomes = transform_at(survey.records, survey.transform, [records[at] for at in wanted])
        for at, outcome in zip(wanted, outcomes, strict=True):
            try:
                samples[at] = self._cut(self._planned(outcome, records[at], int(rows[at])), starts[at], stops[at])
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

    def _cut(self, sample: Sample, start: int, stop: int) -> Sample:
        if start == 0 and stop == len(sample["input_ids"]):
            return sample
        # Set aside by name, since a medium's last dimension may happen to equal the sample's length.
        names = {*OMNI_CONCAT_FIELDS, *self.media_layout.field_dims}
        piece = cut_sample({name: value for name, value in sample.items() if name not in names}, start, stop)
        return piece | {name: value for name, value in sample.items() if name in names and start == 0}

    def _lose(self, record: int, error: RecordError) -> None:
        where = self.survey.records.where(record)
        self._failed.add(record)
        if len(self._failed) + len(self.survey.errors) > self.survey.limit:
            raise too_many(where, error, self.survey.limit) from None
        logger.warning("Padding stands in for %s: %s", where, error)
