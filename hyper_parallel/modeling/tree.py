"""Rows in which samples share their beginnings: `prefix_parents` gives the column of the token before each, or -1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.constants import IGNORE_INDEX


def flat_parents(prefix_parents: torch.Tensor) -> np.ndarray:
    """As places in the flattened rows."""
    columns = prefix_parents.numpy(force=True).astype(np.int64)
    return np.where(columns < 0, -1, columns + np.arange(len(columns))[:, None] * columns.shape[1]).ravel()


def begins_a_run(parents: np.ndarray) -> np.ndarray:
    """Within a run each token follows its left neighbour."""
    return (parents < 0) | (parents != np.arange(len(parents)) - 1)


def prefixes_of(parents: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """For each run, the places of the tokens that come before it in its samples."""
    prefixes: list[np.ndarray] = []
    for parent in parents[starts].tolist():
        prefixes.append(np.empty(0, np.int64) if parent < 0 else _path(parent, starts, prefixes))
    return prefixes


def _path(place: int, starts: np.ndarray, prefixes: list[np.ndarray]) -> np.ndarray:
    run = int(np.searchsorted(starts, place, "right")) - 1
    return np.concatenate([prefixes[run], np.arange(starts[run], place + 1)])


def unshared(model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
    """The same samples in full, in one packed row, and its `shift_labels`."""
    parents, ids = flat_parents(model_inputs["prefix_parents"]), model_inputs["input_ids"]
    starts = np.flatnonzero(begins_a_run(parents))
    prefixes = prefixes_of(parents, starts)
    # A micro-batch with no sample keeps one token.
    paths = [_path(end, starts, prefixes) for end in loss_inputs["sample_ends"].tolist() or [0]]
    places = torch.from_numpy(np.concatenate(paths)).to(ids.device)
    inputs = {name: value for name, value in model_inputs.items() if name != "prefix_parents"}
    inputs |= {name: model_inputs[name].flatten()[places][None] for name in ("input_ids", "position_ids")}
    firsts = torch.tensor(np.cumsum([0, *map(len, paths)]), device=ids.device)
    # `target_sample` may be numbered otherwise, but a sample's targets are together and in order.
    owners = torch.repeat_interleave(loss_inputs["sample_targets"].to(ids.device))
    predicting = firsts[owners] + model_inputs["position_ids"].flatten()[loss_inputs["target_places"]]
    labels = torch.full_like(places, IGNORE_INDEX).index_put((predicting,), loss_inputs["target_ids"])
    return inputs, labels[None]
