"""The targets that `loss_inputs` holds, with or without shared prefixes."""

from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.distributed_data.delivery.device import on_host


def target_ids(loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """The targets' ids in order, perhaps with `IGNORE_INDEX` between them."""
    return loss_inputs["shift_labels" if "shift_labels" in loss_inputs else "target_ids"]


def count_targets(loss_inputs: Mapping[str, Any]) -> int:
    """How many targets this micro-batch has."""
    return int((on_host(target_ids(loss_inputs)) != IGNORE_INDEX).sum())


def loss_items(loss_inputs: Mapping[str, Any]) -> tuple[int, int]:
    """What a loss is the mean over, pairs or else targets: those of this micro-batch, and of its step."""
    if "pairs" in loss_inputs:
        return len(loss_inputs["pairs"]), _count(loss_inputs["num_pairs_in_batch"])
    return count_targets(loss_inputs), _count(loss_inputs["num_items_in_batch"])


def _count(value: torch.Tensor | int) -> int:
    return int(on_host(value) if isinstance(value, torch.Tensor) else value)
