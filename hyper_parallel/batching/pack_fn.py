"""The default `pack_fn`, which concatenates samples into one row, field by field."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError, check_integer
from hyper_parallel.data.fields import (
    NEVER_TARGETS,
    PER_TOKEN,
    REBUILT,
    FieldDims,
    Fields,
    absent_value,
    layout_of,
    resolve_pad_id,
    target_mask,
    token_field,
)

Row = dict[str, Any]


class FieldPacker:
    """Called with `(samples, seq_len)`, it returns a row of NumPy arrays: the samples from the left, then padding.

    A row holds `input_ids`, `labels`, `position_ids`, its own `cu_seq_lens` and `packing_length`, and each declared
    field that a sample gives. Samples over `seq_len` in all make a longer row. Strings and scalars are left out.
    A media field is a list of its samples' arrays, so that large ones are copied once, by the collator.
    """

    def __init__(self, pad_id: int | None = None, field_dims: FieldDims | None = None, dataset: Any = None) -> None:
        self.pad_id = resolve_pad_id(pad_id)
        self.fields = Fields(field_dims, layout_of(dataset).field_dims, restarts=True)
        self.field_dims = self.fields.dims

    def __call__(self, samples: Sequence[Mapping[str, Any]], seq_len: int) -> Row:
        check_integer("packing.seq_len", seq_len)
        arrays = [sample for sample in map(self.fields.arrays, samples) if len(sample["input_ids"])]
        edges = np.cumsum([0, *(len(sample["input_ids"]) for sample in arrays)])
        used = int(edges[-1])
        width = max(used, seq_len)
        ends = np.append(edges, width) if used < width else edges
        ids, labels = np.full(width, self.pad_id, np.int64), np.full(width, IGNORE_INDEX, np.int64)
        spans = [slice(start, stop) for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)]
        for sample, span in zip(arrays, spans, strict=True):
            ids[span] = sample["input_ids"]
            labels[span] = sample.get("labels", sample["input_ids"])
            if "loss_mask" in sample or "stream_loss_mask" in sample:
                labels[span] = np.where(target_mask(sample), labels[span], IGNORE_INDEX)  # type: ignore[arg-type]
        labels[edges[:-1]] = IGNORE_INDEX
        if used and ids[:used].min() < 0:
            labels[np.isin(ids, NEVER_TARGETS)] = IGNORE_INDEX
        row = {
            "input_ids": ids,
            "labels": labels,
            "position_ids": np.arange(width) - np.repeat(ends[:-1], np.diff(ends)),
            "cu_seq_lens": ends.astype(np.int32),
            "packing_length": np.array(used, np.int64),
        }
        _add_position_axes(row, arrays, spans)
        for name in dict.fromkeys(name for sample in arrays for name in sample if name not in REBUILT):
            parts, dim = [sample[name] for sample in arrays if name in sample], self.field_dims[name]
            if dim == PER_TOKEN:
                row[name] = token_field(name, parts, (width,))
                for sample, span in zip(arrays, spans, strict=True):
                    row[name][..., span] = sample.get(name, absent_value(name))
            elif dim is not None:
                row[name] = parts
        return row


def _add_position_axes(row: Row, samples: list[dict[str, np.ndarray]], spans: list[slice]) -> None:
    """If any sample has multi-axis positions, give them to the row. Text has the same position on every axis."""
    given = [
        (sample["position_ids"], span)
        for sample, span in zip(samples, spans, strict=True)
        if np.ndim(sample.get("position_ids", 0)) > 1
    ]
    if given:
        positions = token_field("position_ids", [axes for axes, _ in given], row["input_ids"].shape).astype(np.int64)
        if positions.ndim != 2:
            raise DataError(f"A sample's position_ids has shape {given[0][0].shape}; give [axes, tokens].")
        positions[:] = row["text_position_ids"] = row["position_ids"]
        for axes, span in given:
            # A later piece of a split sample starts again too.
            positions[:, span] = axes - axes.min()
        row["position_ids"] = positions
