"""Samples to one row, field by field."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from hyper_parallel.batching.fields import (
    PER_TOKEN,
    FieldDims,
    absent_value,
    resolve_dims,
    resolve_pad_id,
    token_field,
    unknown_field,
)
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError, check_integer
from hyper_parallel.data.sample import NEVER_TARGETS, target_mask

Row = dict[str, Any]

# Made here for the whole row, or folded into its labels and positions.
_REBUILT = {"input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "text_position_ids"}


class FieldPacker:
    """`(samples, seq_len)` to a row of NumPy arrays: samples from the left, then padding.

    A row holds `input_ids`, `labels`, `position_ids`, its own `cu_seq_lens` and `packing_length`, and each declared
    field that a sample gives. Samples over `seq_len` in all make a longer row. Strings and scalars are left out.
    A media field is a list of its samples' arrays, so that large ones are copied once, by the collator.
    """

    def __init__(self, pad_id: int | None = None, field_dims: FieldDims | None = None, dataset: Any = None) -> None:
        self.pad_id = resolve_pad_id(pad_id)
        self.field_dims = resolve_dims(field_dims, dataset)

    def __call__(self, samples: Sequence[Mapping[str, Any]], seq_len: int) -> Row:
        check_integer("packing.seq_len", seq_len)
        arrays = [sample for sample in map(self._arrays, samples) if len(sample["input_ids"])]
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
        for name in dict.fromkeys(name for sample in arrays for name in sample if name not in _REBUILT):
            parts, dim = [sample[name] for sample in arrays if name in sample], self.field_dims[name]
            if dim == PER_TOKEN:
                row[name] = token_field(name, parts, (width,))
                for sample, span in zip(arrays, spans, strict=True):
                    row[name][..., span] = sample.get(name, absent_value(name))
            elif dim is not None:
                row[name] = parts
        return row

    def _arrays(self, sample: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(sample, Mapping) or sample.get("input_ids") is None:
            raise DataError(
                "Only a dict with input_ids can be packed by field. Set data.data_transform to tokenise the samples, "
                "or dataloader.pack_fn to pack them your own way."
            )
        length, arrays = len(sample["input_ids"]), {}
        for name, value in sample.items():
            if name not in self.field_dims:
                if _is_tensor(value):
                    raise unknown_field(name, self.field_dims)
            elif value is not None and self.field_dims[name] is not None:
                arrays[name] = array = _to_array(value)
                shape = array.shape[-1:] if name not in _REBUILT or name == "position_ids" else array.shape
                if self.field_dims[name] == PER_TOKEN and shape != (length,):
                    raise DataError(
                        f"A sample's {name} has shape {array.shape}, and needs one value for each of {length} tokens."
                    )
        if length and arrays["input_ids"].dtype.kind not in "iu":
            raise DataError(f"A sample's input_ids must be integers, not {arrays['input_ids'].dtype}.")
        if "attention_mask" in arrays and not arrays["attention_mask"].all():
            raise DataError(
                "A sample's attention_mask has zeros, and a packed row has no mask. Tokenise without padding."
            )
        return arrays


def _add_position_axes(row: Row, samples: list[dict[str, np.ndarray]], spans: list[slice]) -> None:
    """Where a sample has multi-axis positions, the row gets them too; text counts alike on every axis."""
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


def _is_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], Number) or _is_tensor(value[0]))
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds it exactly.
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)
