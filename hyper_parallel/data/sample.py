"""A sample: a dict with `input_ids`, and perhaps `labels` aligned with them, masks and media fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.constants import (
    IGNORE_INDEX,
    OMNI_CONCAT_FIELDS,
    OMNI_CP_TOKEN_FIELDS,
    PAD_TOKEN_ID,
    TYPE2INDEX,
)
from hyper_parallel.data.errors import ConfigError, RecordError

Sample = dict[str, Any]

NEVER_TARGETS = [PAD_TOKEN_ID, *TYPE2INDEX["input"].values()]


def target_mask(sample: Mapping[str, Any]) -> np.ndarray | None:
    """Which tokens `labels`, the loss masks and placeholders allow as targets; None where there are none of these.

    A first token is never a target, whatever this says of it.
    """
    masks = [np.asarray(sample[key]) != 0 for key in ("loss_mask", "stream_loss_mask") if sample.get(key) is not None]
    if sample.get("labels") is not None:
        masks.append(np.asarray(sample["labels"]) != IGNORE_INDEX)
    ids = np.asarray(sample.get("input_ids", ()))
    if ids.size and ids.min() < 0:
        masks.append(~np.isin(ids, NEVER_TARGETS))
    if len({mask.shape for mask in masks}) > 1:
        raise RecordError(f"its labels and loss masks differ in shape: {', '.join(str(mask.shape) for mask in masks)}")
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
