"""A mixture of experts' auxiliary loss. Each micro-batch's is weighted by its share of the step's targets."""

from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def auxiliary_loss(model: Any, output: Any) -> torch.Tensor | None:
    """The loss times its coefficient. A model gives one only under `config.output_router_logits`."""
    loss = getattr(output, "aux_loss", None)
    if model is None or not torch.is_tensor(loss):
        return None
    owners = (model, model.config.get_text_config())
    known = (getattr(owner, name, None) for owner in owners for name in _COEFFICIENTS)
    coefficient = next((value for value in known if value is not None), None)
    if coefficient is None:
        raise ConfigError(
            f"{type(model).__name__} gives an auxiliary loss, and its weight is unknown. "
            "Set config.router_aux_loss_coef, or config.output_router_logits=False."
        )
    return coefficient * loss


def share_of_step(targets: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
    return (targets != IGNORE_INDEX).sum() / num_items_in_batch


def rescale_auxiliary_loss(model: Any, output: Any, inputs: Mapping[str, Any], targets: torch.Tensor | None) -> None:
    """A model that is told the step's targets divides its cross-entropy by them, and adds its auxiliary loss whole."""
    count = inputs.get("num_items_in_batch")
    if count is None or targets is None or getattr(output, "loss", None) is None:
        return
    if (auxiliary := auxiliary_loss(model, output)) is not None:
        output.loss = output.loss + auxiliary * (share_of_step(targets, count) - 1)
