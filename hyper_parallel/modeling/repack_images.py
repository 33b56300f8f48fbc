"""Finds the rows of a padded batch that hold the same image, so that they can share it and its tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hyper_parallel.distributed_data.device import on_host

_OF_IMAGES = re.compile(r"pixel_values|pixel_attention_mask|image_grid_thw|image_sizes|spatial_shapes")


class RowImages(NamedTuple):
    """The image inputs of a batch in which every row has one entry of them.

    parts: for each of those inputs, each row's part of it.
    placeholders: [rows, width], true at the images' tokens.
    """

    parts: dict[str, Sequence[torch.Tensor]]
    placeholders: np.ndarray

    @classmethod
    def of(cls, inputs: Mapping[str, Any], placeholder: int | None, real: np.ndarray) -> "RowImages | None":
        """None unless it is plain which row each image belongs to."""
        images = {name: value for name, value in inputs.items() if _OF_IMAGES.fullmatch(name)}
        if "pixel_values" not in images or images["pixel_values"].requires_grad or "input_ids" not in inputs:
            return None
        parts: dict[str, Sequence[torch.Tensor]] = {}
        for name, value in images.items():
            by_patch = name == "pixel_values" and "image_grid_thw" in images
            sizes = on_host(images["image_grid_thw"]).prod(1).tolist() if by_patch else [1] * len(value)
            if len(sizes) != len(real) or sum(sizes) != len(value):
                return None
            parts[name] = value.split(sizes)
        placeholders = (on_host(inputs["input_ids"]).numpy() == placeholder) & real
        return cls(parts, placeholders) if placeholders.any(1).all() else None

    def mark(self, ids: np.ndarray) -> np.ndarray:
        """The ids, in which the tokens of each distinct image have a negative id of their own."""
        rows = list(zip(*self.parts.values(), strict=True))
        sums = torch.stack([each.sum(dtype=torch.float32) for each in self.parts["pixel_values"]]).tolist()
        marked = ids.astype(np.int64)
        for row, own in enumerate(rows):
            alike = (other for other in range(row) if sums[other] == sums[row])
            first = next((other for other in alike if all(map(torch.equal, own, rows[other]))), row)
            marked[row, self.placeholders[row]] = -1 - first
        return marked

    def of_rows(self, rows: Sequence[int]) -> dict[str, torch.Tensor]:
        return {name: torch.cat([parts[row] for row in rows]) for name, parts in self.parts.items()}
