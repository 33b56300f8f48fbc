"""Users' own map-style datasets, given the interface that the loader reads."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset, Origin, RecordDataset
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.hashing import fingerprint, spread, stable_content
from hyper_parallel.data.metadata import Metadata, SampleTable, measure_sample
from hyper_parallel.data.sample import cut_sample, target_mask

_FINGERPRINTED_SAMPLES = 8


def as_dataset(dataset: Any) -> Dataset:
    """One with a `lengths` array takes the direct route, and any other the exchange route."""
    if isinstance(dataset, Dataset):
        return dataset
    if isinstance(dataset, Mapping):
        raise ConfigError(
            f"The dataset is a dict of {', '.join(map(str, list(dataset)[:8]))}, not a list of samples. "
            "Choose one, as datasets.load_dataset does with split=train."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
        raise ConfigError(
            f"The dataset is a {type(dataset).__name__}, but it must have a length and be indexed by position. "
            "For files too large to index, use data=stream."
        )
    if not len(dataset):
        raise DataError("The dataset is empty.")
    return DatasetWithLengths(dataset) if hasattr(dataset, "lengths") else DatasetWithoutLengths(dataset)


class OneAtATime:
    """A user's dataset may share one open file, and `state_dict` reads it while the loader's threads do."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._lock = dataset, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset,)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            return self.dataset[index]


def _own_fingerprint(items: OneAtATime) -> Any:
    own = getattr(items.dataset, "fingerprint", None)
    if own is not None:
        return own() if callable(own) else own
    return [stable_content(items[int(index)]) for index in spread(len(items.dataset), _FINGERPRINTED_SAMPLES)]


def _adopt(wrapper: Dataset, dataset: Any) -> None:
    for name in ("vocab_size", "pad_id", "tokenizer_name", "media_token_ids"):
        setattr(wrapper, name, getattr(dataset, name, None))


class DatasetWithLengths(MeasuredDataset):
    """Masks are not among the lengths, so where samples have them, a step's samples are read to count its targets."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._items = dataset, OneAtATime(dataset)
        self.lengths = np.asarray(dataset.lengths() if callable(dataset.lengths) else dataset.lengths)
        if self.lengths.shape != (len(dataset),) or self.lengths.dtype.kind not in "iu":
            raise DataError(f"The dataset's lengths must be one integer for each of its {len(dataset)} samples.")
        probes = (dataset[int(index)] for index in spread(len(dataset), _FINGERPRINTED_SAMPLES))
        self.counts_by_reading = any(self._has_mask(sample) for sample in probes)
        _adopt(self, dataset)

    @staticmethod
    def _has_mask(sample: Any) -> bool:
        return isinstance(sample, Mapping) and target_mask(sample) is not None

    def __len__(self) -> int:
        return len(self.lengths)

    def metadata(self, indices: np.ndarray) -> Metadata:
        masked = np.ones(len(indices), bool) if self.counts_by_reading else None
        return Metadata(self.lengths[indices].astype(np.int64), masked, uncounted=masked)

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
        if not self.counts_by_reading and self._has_mask(sample):
            raise DataError(
                f"Sample {index} has labels or a loss mask, though others have none. Give every sample one, "
                "or remove the dataset's lengths so that samples are measured."
            )
        return sample

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        return [
            self._sample(index) if stop - start == self.lengths[index] else cut_sample(self._sample(index), start, stop)
            for index, start, stop in zip(indices.tolist(), starts.tolist(), stops.tolist(), strict=True)
        ]

    def fingerprint(self) -> str:
        return fingerprint(len(self), self.lengths[spread(len(self), 4096)].tolist(), _own_fingerprint(self._items))


class DatasetWithoutLengths(RecordDataset):
    """Each item is one sample, or None for none."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._items = dataset, OneAtATime(dataset)
        _adopt(self, dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, items: Sequence[int]) -> list[list[Any] | Exception]:
        loaded: list[list[Any] | Exception] = []
        for index in items:
            try:
                sample = self._items[index]
                loaded.append([] if sample is None else [sample])
            except RecordError as error:
                loaded.append(RecordError(f"{self.origin(index)}: {error}"))
        return loaded

    def origin(self, item: int) -> Origin:
        return Origin(None, item + 1)

    def fingerprint(self) -> str:
        return fingerprint(len(self), _own_fingerprint(self._items))
