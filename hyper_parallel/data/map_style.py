"""Adapts a user's map-style dataset to the interface that the loader reads."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset, Origin, RecordDataset, RowLimits
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.fields import Fields, target_mask
from hyper_parallel.data.hashing import fingerprint, spread, stable_content
from hyper_parallel.data.metadata import Metadata, SampleInfo, SampleTable, measure_sample
from hyper_parallel.data.transform import Transform, attempt
from hyper_parallel.data.vocabulary import Vocabulary

# Stored states depend on these two.
_PROBED_SAMPLES, _PROBED_RECORDS = 8, 16


def as_dataset(dataset: Any) -> Dataset:
    """Wrap a map-style dataset. With `lengths` it takes the direct route, and without them the exchange route."""
    if isinstance(dataset, Dataset):
        dataset.declare_groups(dataset)
        return dataset
    if isinstance(dataset, Mapping):
        raise dict_of_splits_error(dataset, "samples")
    if not is_map_style(dataset) or isinstance(dataset, str):
        raise ConfigError(
            f"The dataset is a {type(dataset).__name__}, but it must have a length and be indexed by position. "
            "For files too large to index, use data=stream."
        )
    if not len(dataset):
        raise DataError("The dataset is empty.")
    return DatasetWithLengths(dataset) if hasattr(dataset, "lengths") else DatasetWithoutLengths(dataset)


def is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def dict_of_splits_error(dataset: Mapping[Any, Any], items: str) -> ConfigError:
    return ConfigError(
        f"The dataset is a dict of {', '.join(map(str, list(dataset)[:8]))}, not a list of {items}. "
        "Choose one, as datasets.load_dataset does with split=train."
    )


class LockedDataset:
    """Serialises reads of a user's dataset, which may use one open file, between `state_dict` and loader threads."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._lock = dataset, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset,)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            return self.dataset[index]

    def own_fingerprint(self) -> Any:
        own = getattr(self.dataset, "fingerprint", None)
        return own() if callable(own) else own

    def fingerprint(self) -> Any:
        """The dataset's own fingerprint if it has one, or else the content of a few samples."""
        own, probed = self.own_fingerprint(), spread(len(self.dataset), _PROBED_SAMPLES).tolist()
        return [stable_content(self[index]) for index in probed] if own is None else own


class DatasetWithLengths(MeasuredDataset):
    """A user's dataset that has `lengths`, so that rows can be planned without reading it.

    Lengths say nothing of masks or media, so a few samples are probed. If they have masks, each step's samples are read
    to count its targets. If they have media, the samples that might be cut or capped are read to measure it.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._items = dataset, LockedDataset(dataset)
        self.lengths = np.asarray(dataset.lengths() if callable(dataset.lengths) else dataset.lengths)
        if self.lengths.shape != (len(dataset),) or self.lengths.dtype.kind not in "iu":
            raise DataError(f"The dataset's lengths must be one integer for each of its {len(dataset)} samples.")
        self.counts_by_reading = any(_has_mask(dataset[int(at)]) for at in spread(len(dataset), _PROBED_SAMPLES))
        self.declare_vocabulary(Vocabulary.declared_by(dataset))
        self.declare_groups(dataset)
        self._limits, self._has_media = RowLimits(Fields(), 0, False), False

    def __len__(self) -> int:
        return len(self.lengths)

    def fit_rows(self, limits: RowLimits) -> None:
        self._limits = limits
        at_risk = self._at_risk(self.lengths)
        probes = (self._items[int(at_risk[at])] for at in spread(len(at_risk), _PROBED_RECORDS))
        self._has_media = any(info.uncut or info.patches for info in map(_measure_media, probes))

    def _at_risk(self, lengths: np.ndarray) -> np.ndarray:
        return np.flatnonzero(lengths > (0 if self._limits.caps_patches else self._limits.whole_tokens))

    def metadata(self, indices: np.ndarray) -> Metadata:
        tokens = self.lengths[indices].astype(np.int64)
        masked = np.ones(len(indices), bool) if self.counts_by_reading else None
        patches = uncut = None
        if self._has_media:
            patches, uncut = np.zeros((2, len(indices)), np.int64)
            for at in self._at_risk(tokens).tolist():
                info = _measure_media(self._sample(int(indices[at])))
                patches[at], uncut[at] = info.patches, info.uncut
        return Metadata(tokens, masked, patches=patches, uncut=uncut, uncounted=masked)

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if not self.counts_by_reading:
            return super().count_targets(indices, starts, stops)
        table = SampleTable.of([measure_sample(self._sample(index)) for index in indices.tolist()])
        return table.count_targets(np.arange(len(indices)), starts, stops)

    def _sample(self, index: int) -> Any:
        sample = self._items[index]
        if isinstance(sample, Mapping) and "input_ids" in sample and len(sample["input_ids"]) != self.lengths[index]:
            raise DataError(
                f"Sample {index} has {len(sample['input_ids'])} tokens, but the dataset's lengths say "
                f"{self.lengths[index]}. Mend lengths, or remove it so that samples are measured."
            )
        if not self.counts_by_reading and _has_mask(sample):
            raise DataError(
                f"Sample {index} has labels or a loss mask, though others have none. Give every sample one, "
                "or remove the dataset's lengths so that samples are measured."
            )
        return sample

    def _piece(self, index: int, start: int, stop: int) -> Any:
        sample, is_whole = self._sample(index), stop - start == self.lengths[index]
        if not self._has_media and (self._limits.caps_patches or not is_whole):
            info = _measure_media(sample)
            if (info.patches and self._limits.caps_patches) or (start or stop) < info.uncut:
                raise DataError(
                    f"Sample {index} has media, which the dataset's lengths do not show and its row has no room for. "
                    "Remove the dataset's lengths so that samples are measured."
                )
        return sample if is_whole else self._limits.fields.cut(sample, start, stop)

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        return list(map(self._piece, indices.tolist(), starts.tolist(), stops.tolist()))

    def fingerprint(self) -> str:
        return fingerprint(len(self), self.lengths[spread(len(self), 4096)].tolist(), self._items.fingerprint())


def _has_mask(sample: Any) -> bool:
    return isinstance(sample, Mapping) and target_mask(sample) is not None


def _measure_media(sample: Any) -> SampleInfo:
    return measure_sample(sample) if isinstance(sample, Mapping) and "input_ids" in sample else SampleInfo(0)


class DatasetWithoutLengths(RecordDataset):
    """A user's dataset whose samples are measured as they are read. An item that is None is left out."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._items = dataset, LockedDataset(dataset)
        self.declare_vocabulary(Vocabulary.declared_by(dataset))
        self.declare_groups(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, items: Sequence[int]) -> list[list[Any] | Exception]:
        samples = [attempt(self._items.__getitem__, index) for index in items]
        return Transform(lambda sample: None if sample is None else [sample]).load(
            samples, items, lambda item: str(self.origin(item))
        )

    def origin(self, item: int) -> Origin:
        return Origin(None, item + 1)

    def fingerprint(self) -> str:
        return fingerprint(len(self), self._items.fingerprint())
