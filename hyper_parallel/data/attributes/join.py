"""`join_by`: a dataset whose documents are those of another, joined by group."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.attributes.groups import DocumentGroups, sum_by_group
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import (
    Dataset,
    MeasuredDataset,
    Origin,
    RecordDataset,
    RecordFinder,
    RemoteTokens,
    Shards,
    Stamp,
    TokenSpans,
)
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError
from hyper_parallel.data.fields import Sample, target_mask
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.vocabulary import LargestToken, Vocabulary

_TOKEN_FIELDS = ("input_ids", "labels", "loss_mask", "attention_mask")


def join_documents(dataset: Dataset, join_by: Any, where: str | None, option: str) -> "JoinedDataset":
    """The dataset with each run of documents that have one value in the column `join_by` as one document."""
    is_raw = isinstance(dataset, TransformedDataset) and not dataset.has_groups
    if not is_raw and dataset.read_tokens is None:
        raise ConfigError(f"{option}.join_by joins token ids and loss masks, and not pairs, groups, fields or media.")
    if is_raw and getattr(dataset, "hash_split", None):
        raise ConfigError(f"{option}.join_by with split_by=hash needs the tokens ahead of time. Set cache=true.")
    assert dataset.attribute_files is not None
    groups = DocumentGroups(dataset.record_layout(), dataset.attribute_files, join_by, where, option)
    if not len(groups):
        raise EmptySplitError(f"No document that {option}.join_by joins begins in this split. Raise its weight.")
    joined = (JoinedRecords if is_raw else JoinedTokens)(dataset, groups)
    joined.is_split = dataset.is_split or where is not None
    return joined


class JoinedDataset(Dataset):
    """What both kinds share. A joined document's origin is that of its first member."""

    def __init__(self, parts: Any, groups: DocumentGroups) -> None:
        self.groups, self._whole, self._has_shards = groups, groups.whole, parts.shards() is not None
        self.declare_vocabulary(Vocabulary.declared_by(parts))
        told = ("skipped_records", "refusal", "tokens_per_read", "source_limits", "max_skipped")
        vars(self).update({name: getattr(parts, name) for name in told if hasattr(parts, name)})

    def __len__(self) -> int:
        return len(self.groups)

    def _members_of(self, index: int) -> list[int]:
        return list(self.groups.members(np.array([index]))[0].tolist())

    def origin(self, index: int) -> Origin:
        return self._whole.origin(self._members_of(index)[0])

    def members(self, index: int, start: int, stop: int) -> list[tuple[Origin, int, int]]:
        """The members that these tokens of a joined document come from, each with the start and stop of its part."""
        members = np.array(self._members_of(index))
        edges = np.cumsum([0, *self.groups.lengths(members).tolist()]).tolist()
        return [
            (self._whole.origin(member), max(start - low, 0), min(stop, high) - low)
            for member, (low, high) in zip(members.tolist(), pairwise(edges), strict=True)
            if max(low, start) < min(high, stop)
        ]

    def record_finder(self) -> RecordFinder:
        return _JoinedFinder(self, self._whole.record_finder())

    @cached_property
    def _shard_edges(self) -> list[int]:
        shards = self._whole.shards()
        return list(np.cumsum([0, *(shards.sizes if shards else [len(self._whole)])]).tolist())

    def shards(self) -> Shards | None:
        if not self._has_shards:
            return None
        whole, edges = self._whole.shards(), self._shard_edges

        def identify() -> list[str]:
            return list(map(fingerprint, whole.identify(), self.groups.identify(edges)))

        return Shards(whole.names, np.diff(self.groups.count_below(edges)).tolist(), identify)

    def fingerprint(self) -> str:
        return fingerprint("joined", self._whole.fingerprint(), self.groups.identify(self._shard_edges))

    def named_tokenizers(self) -> dict[str, str]:
        return dict(self._whole.named_tokenizers())

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken | None:
        return self._whole.largest_token_id(max_tokens)

    def close(self) -> None:
        self._whole.close()


class _JoinedFinder(RecordFinder):
    """A record leads to the whole document that it was joined into."""

    def __init__(self, dataset: JoinedDataset, members: RecordFinder) -> None:
        self._groups, self._members = dataset.groups, members
        count_below = dataset.groups.count_below
        ranges = [(file, range(*count_below([own.start, own.stop]).tolist())) for file, own in members.ranges]
        super().__init__(dataset, ranges)

    def find(self, file: str | None, records: Sequence[int]) -> list[list[tuple[int, range]]]:
        return [
            [(0, groups) for _, members in found if (groups := self._groups.holding(members))]
            for found in self._members.find(file, records)
        ]


class JoinedTokens(JoinedDataset, MeasuredDataset):
    """Joins a dataset of token ids and loss masks."""

    def metadata(self, indices: np.ndarray) -> Metadata:
        members, counts = self.groups.members(indices)
        own = self._whole.metadata(members)
        masked = None if own.masked is None else sum_by_group(own.masked, counts) > 0
        return Metadata(sum_by_group(own.tokens, counts), masked)

    def _member_spans(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """The indices, starts and stops of the members that these spans cover, in order."""
        groups, which = np.unique(indices, return_inverse=True)
        members, counts = self.groups.members(groups)
        # Positions count tokens across all these members.
        edges = np.concatenate([[0], np.cumsum(self._whole.metadata(members).tokens)])
        group_edges = edges[np.concatenate([[0], np.cumsum(counts)])]
        lows, highs = group_edges[which] + starts, group_edges[which] + stops
        if ((starts < 0) | (stops < starts) | (highs > group_edges[which + 1])).any():
            raise IndexError("A span reaches outside its sample.")
        firsts = edges.searchsorted(lows, "right") - 1
        sizes = np.where(highs > lows, edges.searchsorted(highs) - firsts, 0)
        at = expand_ranges(firsts, sizes)
        ends = (np.repeat(each, sizes).clip(edges[at], edges[at + 1]) - edges[at] for each in (lows, highs))
        return [members[at], *ends]

    def read_ahead(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self._whole.read_ahead(*self._member_spans(indices, starts, stops))

    def read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        tokens, _, mask = self._whole.read_tokens(*self._member_spans(indices, starts, stops))
        return TokenSpans(tokens, np.concatenate([[0], np.cumsum(stops - starts)]), mask)

    def remote_tokens(self) -> RemoteTokens | None:
        remote: RemoteTokens | None = self._whole.remote_tokens()
        if remote is None:
            return None
        return remote._replace(
            record_bytes=remote.record_bytes * len(self._whole) / self.groups.total,
            locate=lambda *spans: remote.locate(*self._member_spans(*spans)),
        )

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        return list(map(self.read_tokens(indices, starts, stops).sample, range(len(indices))))

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        targets = super().count_targets(indices, starts, stops)
        if (masked := self.metadata(indices).masked) is not None and masked.any():
            # The first token of a member may be a target here, which the members' own counts leave out.
            _, offsets, mask = self.read_tokens(indices[masked], starts[masked], stops[masked])
            if mask is not None:
                before = np.concatenate([[0], np.cumsum(mask)])
                targets[masked] = before[offsets[1:]] - before[np.minimum(offsets[:-1] + 1, offsets[1:])]
        return targets

    def count_tokens(self) -> int | None:
        """For a split it is estimated from the split's share of the groups."""
        tokens = self._whole.count_tokens()
        return tokens and tokens * len(self) // self.groups.total

    def stamp_lengths(self) -> Stamp | None:
        stamp = self._whole.stamp_lengths()
        return stamp and stamp._replace(key=[stamp.key, self.groups.identify(self._shard_edges)])


class JoinedRecords(JoinedDataset, RecordDataset):
    """Joins the samples of records as they are read. One bad record makes the whole joined document a bad one."""

    def record_sizes(self, indices: np.ndarray) -> np.ndarray | None:
        members, counts = self.groups.members(indices)
        sizes = self._whole.record_sizes(members)
        return None if sizes is None else sum_by_group(sizes, counts)

    def load(self, items: Sequence[Any]) -> list[list[Any] | Exception]:
        members, counts = self.groups.members(np.array(items, np.int64))
        outcomes = self._whole.load(members.tolist())
        return [self._join(outcomes[start:stop]) for start, stop in pairwise(np.cumsum([0, *counts]).tolist())]

    def _join(self, outcomes: list[Any]) -> list[Any] | Exception:
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                return outcome
        if not (samples := [sample for outcome in outcomes for sample in outcome]):
            return []
        for sample in samples:
            fields: Any = (
                sample.items() if isinstance(sample, Mapping) and "input_ids" in sample else [("no input_ids", [])]
            )
            for name in (name for name, value in fields if name not in _TOKEN_FIELDS and np.ndim(value)):
                raise DataError(f"join_by joins only token ids and loss masks, and a sample has {name}.")
        ids = [np.asarray(sample["input_ids"], np.int64) for sample in samples]
        joined, masks = {"input_ids": np.concatenate(ids)}, list(map(target_mask, samples))
        if any(mask is not None for mask in masks):
            labels = (
                own if mask is None else np.where(mask, sample.get("labels", own), IGNORE_INDEX)
                for own, mask, sample in zip(ids, masks, samples, strict=True)
            )
            joined["labels"] = np.concatenate(list(labels))
        return [joined]
