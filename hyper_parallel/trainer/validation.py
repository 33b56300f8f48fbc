"""The loss of a validation set."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.trainer.launch.ranks import add_up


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
