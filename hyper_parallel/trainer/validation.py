"""The loss of a validation set."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.batching.targets import loss_items
from hyper_parallel.trainer.launch.ranks import add_up


@torch.no_grad()
def validation_loss(loader: Any, share: Callable[[Any, Any], torch.Tensor], steps: int | None = None) -> float | None:
    """The mean loss of the targets in a loader's first `steps` steps, over all ranks; None if they hold none."""
    total, count = 0.0, 0
    for batch in itertools.islice(loader, None if steps is None else steps * loader.micro_batches_per_step):
        model_inputs, loss_inputs = loader.get_batch(batch)
        own, in_step = loss_items(loss_inputs)
        total, count = total + share(model_inputs, loss_inputs).item() * in_step, count + own
    total, targets = add_up(total, count)
    return total / targets if targets else None
