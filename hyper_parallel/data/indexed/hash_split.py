"""`data.split_by=hash`: a document's split depends only on its own content.

Users' runs depend on which documents are held out, so no constant here may change.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.cache import MANY_SHARDS, cached_bytes, cached_folder
from hyper_parallel.data.dataset import MeasuredDataset, Origin, RecordFinder, RemoteTokens, Shards, Stamp, TokenSpans
from hyper_parallel.data.errors import EmptySplitError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.layout import RecordLayout
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.splits import HASH_RANGE, HashSplit
from hyper_parallel.data.vocabulary import LargestToken, Vocabulary

_SCANNED_DOCUMENTS, _SCANNED_TOKENS = 1 << 16, 1 << 24


@kernel
def _hash_documents(tokens: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    for document in range(len(hashes)):
        total = np.uint64(0)
        for place, token in enumerate(tokens[offsets[document] : offsets[document + 1]]):
            mixed = (np.uint64(token) + (np.uint64(place + 1) << np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += mixed ^ (mixed >> np.uint64(31))
        hashes[document] = total >> np.uint64(11)


class HashSplitDataset(MeasuredDataset):
    """One split of a tokenised dataset. Each shard is hashed once, and its held-out documents' numbers are cached."""

    is_split = True

    def __init__(self, whole: MeasuredDataset, split: HashSplit, cache_dir: str) -> None:
        self.whole, self.split, self._cache_dir = whole, split, cache_dir
        self.refusal = None if split.low else whole.refusal
        self.declare_vocabulary(Vocabulary.declared_by(whole))
        self.skipped_records, self.tokens_per_read = whole.skipped_records, whole.tokens_per_read
        shards = whole.shards()
        self._shard_names = shards and shards.names
        self._prints, self._sizes = (
            (shards.identify(), shards.sizes) if shards else ([whole.fingerprint()], [len(whole)])
        )
        # The first split is the large one, so what is noted for it is the documents that it lacks.
        self._is_rest, find = split.low == 0, self._find_noted
        is_many = len(self._sizes) >= MANY_SHARDS
        noted = cached_bytes(cache_dir, fingerprint("held out", self._prints, split), find) if is_many else find()
        self._noted = np.frombuffer(noted, np.int64)
        self._owned_before = self._noted - np.arange(len(self._noted))
        if not len(self):
            raise EmptySplitError(
                f"data.split gives this split none of the {len(whole):,} documents. Raise its weight."
            )

    def _find_noted(self) -> bytes:
        noted, first, sizes, split = [], 0, self._sizes, self.split
        with ProgressDisplay() as progress:
            for number, (size, known) in enumerate(zip(sizes, self._prints, strict=True), 1):
                build = partial(self._scan, range(first, first + size), progress, f"shard {number} of {len(sizes)}")
                key = fingerprint(known, split.low or split.high)
                places, hashes = np.load(cached_folder(self._cache_dir, "splits", key, build) / "held_out.npy")
                noted.append(first + places[self._is_rest | split.owns(hashes)])
                first += size
        return np.concatenate(noted).tobytes()

    def of(self, whole: MeasuredDataset) -> "HashSplitDataset":
        """The same split of another dataset."""
        return HashSplitDataset(whole, self.split, self._cache_dir)

    def _scan(self, shard: range, progress: ProgressDisplay, name: str, folder: Path) -> None:
        found = [np.empty((2, 0), np.int64)]
        for first in range(shard.start, shard.stop, _SCANNED_DOCUMENTS):
            progress.show(f"Hashing documents for data.split: {name}")
            indices = np.arange(first, min(first + _SCANNED_DOCUMENTS, shard.stop))
            lengths = self.whole.metadata(indices).tokens
            cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // _SCANNED_TOKENS)) + 1
            for some, stops in zip(np.split(indices, cuts), np.split(lengths, cuts), strict=True):
                spans, hashes = self.whole.read_tokens(some, np.zeros_like(some), stops), np.empty_like(some)
                _hash_documents(spans.tokens, spans.offsets, hashes)
                held = hashes >= (self.split.low or self.split.high) * HASH_RANGE
                found.append(np.stack([some[held] - shard.start, hashes[held]]))
        np.save(folder / "held_out.npy", np.concatenate(found, axis=1))

    def _count_below(self, indices: Any) -> Any:
        """How many of this split's documents come before each of these indices of the whole dataset."""
        noted = self._noted.searchsorted(indices)
        return indices - noted if self._is_rest else noted

    def _in_whole(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._owned_before.searchsorted(indices, "right") if self._is_rest else self._noted[indices]

    def __len__(self) -> int:
        return int(self._count_below(len(self.whole)))

    def metadata(self, indices: np.ndarray) -> Metadata:
        return self.whole.metadata(self._in_whole(indices))

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Any]:
        return self.whole.read(self._in_whole(indices), starts, stops)

    def read_ahead(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self.whole.read_ahead(self._in_whole(indices), starts, stops)

    def read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        return self.whole.read_tokens(self._in_whole(indices), starts, stops)

    def remote_tokens(self) -> RemoteTokens | None:
        # A small split has too few documents in any block.
        if 2 * len(self) < len(self.whole) or (remote := self.whole.remote_tokens()) is None:
            return None
        return remote._replace(locate=lambda indices, *spans: remote.locate(self._in_whole(indices), *spans))

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.whole.count_targets(self._in_whole(indices), starts, stops)

    def count_tokens(self) -> int | None:
        tokens = self.whole.count_tokens()
        return tokens and tokens * len(self) // len(self.whole)

    def origin(self, index: int) -> Origin:
        return self.whole.origin(int(self._in_whole(np.array([index]))[0]))

    def named_tokenizers(self) -> dict[str, str]:
        return self.whole.named_tokenizers()

    def record_finder(self) -> RecordFinder:
        ranges = self.whole.record_finder().ranges
        own = [(file, range(*self._count_below(np.array([each.start, each.stop])).tolist())) for file, each in ranges]
        return RecordFinder(self, own)

    def record_layout(self) -> RecordLayout:
        return self.whole.record_layout()._replace(take=self._in_whole, count_below=self._count_below)

    def shards(self) -> Shards | None:
        if self._shard_names is None:
            return None
        sizes = np.diff(self._count_below(np.cumsum([0, *self._sizes]))).tolist()
        return Shards(self._shard_names, sizes, lambda: [fingerprint(known, self.split) for known in self._prints])

    def fingerprint(self) -> str:
        return fingerprint("hashed", self.whole.fingerprint(), self.split)

    def stamp_lengths(self) -> Stamp | None:
        stamp = self.whole.stamp_lengths()
        return stamp and stamp._replace(key=[stamp.key, self._is_rest, fingerprint(self._noted)])

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken | None:
        return self.whole.largest_token_id(max_tokens)

    def close(self) -> None:
        self.whole.close()
