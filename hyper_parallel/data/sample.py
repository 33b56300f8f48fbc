"""A sample: a dict with `input_ids`, and perhaps `labels` aligned with them, masks and media fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX, OMNI_CONCAT_FIELDS, OMNI_CP_TOKEN_FIELDS
from hyper_parallel.data.errors import ConfigError

Sample = dict[str, Any]


def target_mask(sample: Mapping[str, Any]) -> np.ndarray | None:
    """Which tokens `labels` and the loss masks allow as targets, or None where the sample has none of these.

    A first token is never a target, whatever this says of it.
    """
    masks = [np.asarray(sample[key]) != 0 for key in ("loss_mask", "stream_loss_mask") if sample.get(key) is not None]
    if sample.get("labels") is not None:
        masks.append(np.asarray(sample["labels"]) != IGNORE_INDEX)
    return np.logical_and.reduce(masks) if masks else None


def cut_sample(sample: Any, start: int, stop: int) -> Sample:
    """Tokens `start` to `stop` of every per-token field. Media stay with the first piece, which holds their spans."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise ConfigError(
            "Only a dict with input_ids can be cut to fit a row. Raise packing.seq_len, "
            "or set packing.oversized to drop or single."
        )
    length = len(sample["input_ids"])
    piece = {}
    for key, value in sample.items():
        if key in OMNI_CONCAT_FIELDS:
            if start == 0:
                piece[key] = value
        elif value is not None and (key in OMNI_CP_TOKEN_FIELDS or getattr(value, "shape", ())[-1:] == (length,)):
            piece[key] = np.asarray(value)[..., start:stop]
        else:
            piece[key] = value
    return piece
