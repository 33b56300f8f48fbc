"""The loss of a micro-batch, as its share of the step's mean, and that of a validation set."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.trainer.positions import fit_positions
from hyper_parallel.trainer.ranks import add_up


def loss_share(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """Over a step's micro-batches and ranks, these add up to the mean cross-entropy of its targets.

    It is taken from the logits, because some models' own loss ignores `shift_labels` or `num_items_in_batch`.
    """
    output = model(**fit_positions(model, model_inputs))
    logits = output if isinstance(output, torch.Tensor) else output.logits
    targets = loss_inputs["shift_labels"].flatten()
    total = cross_entropy(logits.flatten(0, -2).float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / loss_inputs["num_items_in_batch"]


@torch.no_grad()
def validation_loss(loader: Any, share: Callable[[Any, Any], torch.Tensor], steps: int | None = None) -> float | None:
    """The mean loss of the targets in a loader's first `steps` steps, over all ranks; None if they hold none."""
    total, count = 0.0, 0
    for batch in itertools.islice(loader, None if steps is None else steps * loader.micro_batches_per_step):
        model_inputs, loss_inputs = loader.get_batch(batch)
        total += share(model_inputs, loss_inputs).item() * int(loss_inputs["num_items_in_batch"])
        count += int((loss_inputs["shift_labels"] != IGNORE_INDEX).sum())
    total, targets = add_up(total, count)
    return total / targets if targets else None
