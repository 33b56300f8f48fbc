"""A mixture of experts' auxiliary loss. Each micro-batch's is weighted by its share of the step's targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling.context import ContextSlice
from hyper_parallel.modeling.patch import language_model
from hyper_parallel.modeling.segments import Segments

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def _coefficient(model: Any) -> float | None:
    known = (getattr(owner, name, None) for owner in (model, model.config.get_text_config()) for name in _COEFFICIENTS)
    return next((value for value in known if value is not None), None)


def _mixture_of_experts(model: Any) -> Any:
    """The transformers model inside any wrappers, if it can give its routers' logits, and else None."""
    inner = language_model(model) if isinstance(model, torch.nn.Module) else None
    return inner if inner is not None and hasattr(inner.config.get_text_config(), "output_router_logits") else None


def gives_router_logits(model: Any) -> bool:
    return _mixture_of_experts(model) is not None


def router_loss_weight(model: Any) -> float:
    """The coefficient of the model's load-balancing loss, or 0 if it has none."""
    return 0.0 if (inner := _mixture_of_experts(model)) is None else _coefficient(inner) or 0.0


def set_router_loss_weight(model: Any, weight: float | None) -> None:
    """Replace the coefficient, unless `weight` is None. The config, which is saved with the model, keeps its own."""
    if (inner := _mixture_of_experts(model)) is not None and weight is not None:
        inner.router_aux_loss_coef = weight
    elif weight:
        raise ConfigError(
            f"router_aux_loss_coef={weight}, but {type(model).__name__} is no mixture of experts that gives its "
            "routers' logits. Leave it out."
        )


def with_router_loss(model: Any, model_inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, with a request for the load-balancing loss if the model gives that a weight. TRL's trainers do so."""
    return {**model_inputs, "output_router_logits": True} if router_loss_weight(model) else dict(model_inputs)


def auxiliary_loss(model: Any, output: Any) -> torch.Tensor | None:
    """The loss times its coefficient. A model gives one only under `output_router_logits`."""
    loss = getattr(output, "aux_loss", None)
    if model is None or not torch.is_tensor(loss):
        return None
    if (coefficient := _coefficient(model)) is None:
        raise ConfigError(
            f"{type(model).__name__} gives an auxiliary loss, and its weight is unknown. "
            "Set config.router_aux_loss_coef, or config.output_router_logits=False."
        )
    return coefficient * loss


def balancing_loss(
    model: Any, router_logits: Sequence[torch.Tensor], counts: torch.Tensor, add_up: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """The Switch Transformer's loss, with each token `counts` times. `add_up` extends sums to all context ranks."""
    top_k, sums = model.config.get_text_config().num_experts_per_tok, []
    for logits in router_logits:
        probabilities = logits.to(counts.device).flatten(0, -2).softmax(1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        by_expert = [(each.float() * counts[:, None]).sum(0) for each in (chosen, probabilities)]
        sums.append(torch.stack([*by_expert, counts.sum().expand(len(by_expert[0]))]))
    choices, probabilities, tokens = add_up(torch.stack(sums).sum(0))
    return len(choices) * (choices * probabilities / tokens.clamp(min=1) ** 2).sum()


def restore_auxiliary_loss(model: Any, output: Any, segments: Segments | None, context: ContextSlice | None) -> None:
    """Give a slice, or samples that share prefixes, the auxiliary loss of their micro-batch of whole samples.

    That is no mean of the slices', and it counts a shared token once for each sample.
    """
    if not torch.is_tensor(own := getattr(output, "aux_loss", None)):
        return

    def counted(counts: np.ndarray, add_up: Callable[..., torch.Tensor] = lambda sums: sums) -> torch.Tensor:
        return balancing_loss(model, output.router_logits, upload(counts.astype(np.float32), own.device), add_up)

    if context is not None:
        output.aux_loss = counted(context.places >= 0, context.group.add_up)
    elif segments is not None and segments.prefixes is not None:
        is_real = np.repeat(~segments.padding, segments.lengths)
        output.aux_loss = counted(is_real * segments.tree.count_samples())
    else:
        return
    if getattr(output, "loss", None) is not None:
        output.loss = output.loss + (_coefficient(model) or 0.0) * (output.aux_loss - own)


def share_of_step(targets: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
    return (targets != IGNORE_INDEX).sum() / num_items_in_batch


def rescale_auxiliary_loss(model: Any, output: Any, inputs: Mapping[str, Any], targets: torch.Tensor | None) -> None:
    """A model that is told the step's targets divides its cross-entropy by them, and adds its auxiliary loss whole."""
    count = inputs.get("num_items_in_batch")
    if count is None or targets is None or getattr(output, "loss", None) is None:
        return
    if (auxiliary := auxiliary_loss(model, output)) is not None:
        output.loss = output.loss + auxiliary * (share_of_step(targets, count) - 1)
