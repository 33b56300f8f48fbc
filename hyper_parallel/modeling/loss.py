"""The loss of a micro-batch, as its share of the step's mean."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.modeling.positions import fit_positions


def loss_share(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """Over a step's micro-batches and ranks, these add up to the mean cross-entropy of its targets.

    It is taken from the logits, because some models' own loss ignores `shift_labels` or `num_items_in_batch`.
    """
    output = model(**fit_positions(model, model_inputs))
    logits = output if isinstance(output, torch.Tensor) else output.logits
    targets = loss_inputs["shift_labels"].flatten()
    total = cross_entropy(logits.flatten(0, -2).float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / loss_inputs["num_items_in_batch"]
