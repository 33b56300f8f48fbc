"""`data=dummy`: seeded synthetic samples, computed from their index."""

from collections.abc import Mapping

import numpy as np

from hyper_parallel.data.dataset import MeasuredDataset, TokenSpans
from hyper_parallel.data.errors import check_integer
from hyper_parallel.data.fields import Sample, refuse_extras
from hyper_parallel.data.hashing import derive_seed, fingerprint, hash_integers
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.permutation import MAX_SAMPLES
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights, split_range


@DATASET_REGISTRY.register("dummy")
class DummyDataset(MeasuredDataset):
    """Samples of uniformly drawn lengths. Each counts upward from a random id, so a model has something to learn."""

    tokens_per_read = 1 << 18

    def __init__(
        self,
        *,
        num_samples: int = 10_000,
        min_length: int = 16,
        max_length: int = 512,
        vocab_size: int = 1024,
        split: SplitWeights = None,
        split_name: str = "train",
        seed: int = 1234,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        refuse_extras(fields, "dummy")
        check_integer("data.num_samples", num_samples, most=MAX_SAMPLES)
        check_integer("data.min_length", min_length)
        check_integer("data.max_length", max_length, least=min_length, most=2**31 - 1)
        check_integer("data.vocab_size", vocab_size)
        self.records = split_range(split, split_name, num_samples)
        self.is_split = len(self.records) < num_samples
        self.min_length, self.max_length, self.seed = min_length, max_length, seed
        self.vocab_size: int = vocab_size

    def __len__(self) -> int:
        return len(self.records)

    def _draw(self, what: str, indices: np.ndarray, choices: int) -> np.ndarray:
        hashes = hash_integers(indices + self.records.start, derive_seed(self.seed, "dummy", what))
        return (hashes % np.uint64(choices)).astype(np.int64)

    def metadata(self, indices: np.ndarray) -> Metadata:
        return Metadata(self.min_length + self._draw("length", indices, self.max_length - self.min_length + 1))

    def read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        tokens = expand_ranges(self._draw("first", indices, self.vocab_size) + starts, stops - starts)
        return TokenSpans(tokens % self.vocab_size, np.concatenate([[0], np.cumsum(stops - starts)]))

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        spans = self.read_tokens(indices, starts, stops)
        return [spans.sample(position) for position in range(len(indices))]

    def fingerprint(self) -> str:
        return fingerprint(
            "dummy", self.records.start, self.records.stop, self.min_length, self.max_length, self.vocab_size, self.seed
        )
