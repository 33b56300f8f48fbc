"""The default `collate_fn`, which stacks rows into one micro-batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.constants import PACKING_METADATA_FIELDS, PAD_TOKEN_ID
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import (
    PER_TOKEN,
    FieldDims,
    Fields,
    absent_value,
    join_media,
    layout_of,
    resolve_pad_id,
    token_field,
    unknown_field,
)

_REQUIRED = ("input_ids", "labels", "position_ids", *PACKING_METADATA_FIELDS)


class RowCollator:
    """Stacks `FieldPacker`'s rows into a dict of new tensors, as wide as the longest row.

    Per-token fields are `[B, S]` or `[axes, B, S]`; media are joined in row order. A dataset's dummy media go into the
    padding of the emptiest row, which is widened if they do not fit. With no `pad_id`, rows keep their own padding.
    Once `trims` is set, padding past the longest row's last token is left out.
    """

    def __init__(self, pad_id: int | None = None, field_dims: FieldDims | None = None, dataset: Any = None) -> None:
        self.pad_id = resolve_pad_id(pad_id)
        self.layout = layout_of(dataset)
        self.trims = False
        self.field_dims = Fields(field_dims, self.layout.field_dims).dims

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if not rows or not all(isinstance(row, Mapping) and all(name in row for name in _REQUIRED) for row in rows):
            raise ConfigError(
                f"RowCollator needs one or more rows, each a dict with {', '.join(_REQUIRED)}. "
                "If dataloader.pack_fn gives something else, set dataloader.collate_fn too."
            )
        rows = [{name: self._arrays(name, value) for name, value in row.items()} for row in rows]
        lengths = np.array([row["packing_length"] for row in rows], np.int64)
        dummies = [
            {name: self._arrays(name, value) for name, value in dummy.items()}
            for placeholder, dummy in self.layout.dummies.items()
            if not any((row["input_ids"] == placeholder).any() for row in rows)
        ]
        dummy_ids = np.concatenate([np.empty(0, np.int64), *(dummy["input_ids"] for dummy in dummies)])
        widths = [*lengths.tolist(), 1] if self.trims else [len(row["input_ids"]) for row in rows]
        width = max(int(lengths.min()) + len(dummy_ids), *widths)

        batch = {"input_ids": np.full((len(rows), width), self.pad_id, np.int64)}
        for number, row in enumerate(rows):
            kept = min(len(row["input_ids"]), width) if self.pad_id == PAD_TOKEN_ID else lengths[number]
            batch["input_ids"][number, :kept] = row["input_ids"][:kept]
        batch["input_ids"][lengths.argmin(), lengths.min() : lengths.min() + len(dummy_ids)] = dummy_ids
        batch |= self._segments(rows, lengths, width)
        for name in dict.fromkeys(name for row in [*rows, *dummies] for name in row if name not in batch):
            if name not in self.field_dims:
                raise unknown_field(name, self.field_dims)
            parts, dim = [row[name] for row in [*rows, *dummies] if name in row], self.field_dims[name]
            if dim == PER_TOKEN:
                batch[name] = token_field(name, parts, (len(rows), width))
                for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
                    batch[name][..., number, :length] = row[name][..., :length] if name in row else absent_value(name)
            elif dim is not None:
                batch[name] = join_media(name, [array for part in parts for array in part], dim)
        return {name: torch.from_numpy(batch[name]) for name in dict.fromkeys([*_REQUIRED, *batch])}

    def _arrays(self, name: str, value: Any) -> Any:
        """The value as one array, or as a list of arrays for a media field."""
        if self.field_dims.get(name, PER_TOKEN) == PER_TOKEN:
            return np.asarray(value)
        is_parts = isinstance(value, list) and all(isinstance(part, np.ndarray) for part in value)
        return value if is_parts else [np.asarray(value)]

    def _segments(self, rows: Sequence[Mapping[str, Any]], lengths: np.ndarray, width: int) -> dict[str, np.ndarray]:
        ends = [np.zeros(1, np.int64)]
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            own = row["cu_seq_lens"][1:].astype(np.int64)
            ends.append(number * width + np.append(own[(own <= length) & (own < width)], width))
        edges = np.concatenate(ends)
        positions = (np.arange(edges[-1]) - np.repeat(edges[:-1], np.diff(edges))).reshape(len(rows), width)
        fields = {"position_ids": positions, "cu_seq_lens": edges.astype(np.int32), "packing_length": lengths}
        given = [row["position_ids"] for row in rows if row["position_ids"].ndim > 1]
        if given or self.layout.position_axes > 1:
            like = given or [np.empty((self.layout.position_axes, 0), np.int64)]
            fields["position_ids"] = token_field("position_ids", like, positions.shape)
            fields["position_ids"][:] = fields["text_position_ids"] = positions
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            fields["position_ids"][..., number, :length] = row["position_ids"][..., :length]
        return fields
