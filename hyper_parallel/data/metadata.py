"""What the planner knows about samples without reading them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.fields import target_mask

_PLACEHOLDERS = [index for indices in TYPE2INDEX.values() for index in indices.values()]


@dataclass(frozen=True)
class Metadata:
    """Arrays with one entry per sample. A field that is None is zero, or false, for every sample.

    - `tokens`: its length, int64; 0 for a dropped record.
    - `masked`: whether it has a loss mask, which keeps it whole by default and rules out `concat`.
    - `encoder_cost`: the work of encoding its media, in tokens' worth.
    - `patches`: what `packing.max_patches` caps in a row.
    - `uncut`: how many leading tokens must stay together: the end of its last media span.
    - `uncounted`: whether its targets are known only by reading it, so that it is packed even if it has none.
    """

    tokens: np.ndarray
    masked: np.ndarray | None = None
    encoder_cost: np.ndarray | None = None
    patches: np.ndarray | None = None
    uncut: np.ndarray | None = None
    uncounted: np.ndarray | None = None

    @classmethod
    def concatenate(cls, parts: Sequence["Metadata"]) -> "Metadata":
        """The samples of all parts, in order."""
        stops = np.cumsum([len(part.tokens) for part in parts], dtype=np.int64).tolist()
        filled = [(slice(stop - len(part.tokens), stop), part) for stop, part in zip(stops, parts, strict=True)]
        return cls.merge(max(stops, default=0), filled)

    @classmethod
    def merge(cls, count: int, parts: Sequence[tuple[np.ndarray | slice, "Metadata"]]) -> "Metadata":
        """Metadata of `count` samples, from parts that each say which positions they fill."""
        columns = {"tokens": np.zeros(count, np.int64)}
        for positions, part in parts:
            for field in fields(cls):
                values = getattr(part, field.name)
                if values is not None:
                    if field.name not in columns:
                        columns[field.name] = np.zeros(count, values.dtype)
                    columns[field.name][positions] = values
        return cls(**columns)

    def select(self, positions: np.ndarray | slice) -> "Metadata":
        """The samples at these positions."""
        return Metadata(**{name: values[positions] for name, values in vars(self).items() if values is not None})


class SampleInfo(NamedTuple):
    """The metadata of one sample. `target_spans` holds sorted, disjoint (start, stop) pairs; None means no mask."""

    tokens: int
    target_spans: Any = None
    encoder_cost: int = 0
    patches: int = 0
    uncut: int = 0


def measure_sample(sample: Any) -> SampleInfo:
    """The default metadata function. Patches are the sample's own `patches`, or else its input placeholders."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        found = f"keys {', '.join(map(str, sample))}" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise RecordError(
            f"a sample needs input_ids, and this has {found}. Set data.data_transform to tokenise it, "
            "or dataloader.metadata_fn to measure it"
        )
    ids = np.asarray(sample["input_ids"])
    if ids.ndim != 1:
        raise RecordError(f"input_ids must have one dimension, not shape {ids.shape}")
    mask = target_mask(sample)
    if mask is not None and mask.shape != ids.shape:
        raise RecordError(f"its labels or loss mask have shape {mask.shape}, and its input_ids {ids.shape}")
    spans = None if mask is None else np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    media, patches = ids[:0], sample.get("patches")
    if len(ids) and ids.min() < 0:
        media = np.flatnonzero(np.isin(ids, _PLACEHOLDERS))
    if not len(media) and sample.get("mm_token_type_ids") is not None:
        media = np.flatnonzero(np.asarray(sample["mm_token_type_ids"]) > 0)
    if patches is None or np.ndim(patches):  # an array of that name is a field, not a count
        patches = count_placeholders(ids) if len(media) else 0
    return SampleInfo(len(ids), spans, patches=int(patches), uncut=int(media[-1]) + 1 if len(media) else 0)


def count_placeholders(ids: np.ndarray) -> int:
    """The number of placeholders for input media among the ids."""
    return int(np.isin(ids, list(TYPE2INDEX["input"].values())).sum())


def measure_with(metadata_fn: Callable[[Any], SampleInfo | int], sample: Any) -> SampleInfo:
    """Measure a sample with a user's `metadata_fn`, which may return a `SampleInfo` or only a length."""
    info = metadata_fn(sample)
    if isinstance(info, Integral):
        # A bare length says nothing of a mask, and the step's targets must still be counted.
        own = measure_sample(sample) if isinstance(sample, Mapping) and "input_ids" in sample else None
        return own if own is not None and own.tokens == info else SampleInfo(int(info))
    if not isinstance(info, SampleInfo):
        raise ConfigError(f"dataloader.metadata_fn must return a length or a SampleInfo, not {info!r}.")
    return info


@dataclass(frozen=True)
class SampleTable:
    """Many `SampleInfo`s as two int64 arrays, which can be sent, stored and memory-mapped.

    columns: [samples, 6]: tokens, encoder cost, patches, uncut, first span, span count (-1 for no mask).
    spans: [spans, 2].
    """

    columns: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, infos: Sequence[SampleInfo]) -> "SampleTable":
        """Build a table with one row for each `SampleInfo`."""
        rows, spans, first = [], [np.empty((0, 2), np.int64)], 0
        for info in infos:
            count = -1 if info.target_spans is None else len(info.target_spans)
            rows.append((info.tokens, info.encoder_cost, info.patches, info.uncut, first, count))
            if count > 0:
                spans.append(np.asarray(info.target_spans, np.int64))
                first += count
        return cls(np.array(rows, np.int64).reshape(-1, 6), np.concatenate(spans))

    @classmethod
    def concatenate(cls, tables: Sequence["SampleTable"]) -> "SampleTable":
        """The rows of all tables, in order."""
        columns = np.concatenate([table.columns for table in tables])
        firsts = np.cumsum([0, *(len(table.spans) for table in tables[:-1])])
        columns[:, 4] += np.repeat(firsts, [len(table) for table in tables])
        return cls(columns, np.concatenate([table.spans for table in tables]))

    def __len__(self) -> int:
        return len(self.columns)

    def select(self, rows: np.ndarray) -> "SampleTable":
        """A table of these rows."""
        columns = self.columns[rows]
        counts = np.maximum(columns[:, 5], 0)
        spans = self.spans[expand_ranges(columns[:, 4], counts)]
        columns[:, 4] = np.cumsum(counts) - counts
        return SampleTable(columns, spans)

    def metadata(self, indices: np.ndarray) -> Metadata:
        """What `MeasuredDataset.metadata` gives for these rows."""
        tokens, encoder_cost, patches, uncut, _, span_count = np.ascontiguousarray(self.columns[indices].T)
        return Metadata(tokens, span_count >= 0, encoder_cost, patches, uncut)

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The number of targets in each span. The first token of a span is never a target."""
        first, count = self.columns[indices, 4], self.columns[indices, 5]
        targets = np.where(count < 0, np.maximum(stops - starts - 1, 0), 0)
        count = np.maximum(count, 0)
        owner = np.repeat(np.arange(len(indices)), count)
        spans = self.spans[expand_ranges(first, count)]
        overlap = np.minimum(spans[:, 1], stops[owner]) - np.maximum(spans[:, 0], starts[owner] + 1)
        np.add.at(targets, owner, np.maximum(overlap, 0))
        return targets


def expand_ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(first, first + count)` for each pair, joined."""
    ends = np.cumsum(counts)
    return np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)
