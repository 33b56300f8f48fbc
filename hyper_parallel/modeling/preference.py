"""Direct preference optimisation on packed pairs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.auxiliary import with_router_loss
from hyper_parallel.modeling.lora import adapter_off, has_adapter
from hyper_parallel.modeling.loss import sample_logprobs, score_targets, sum_by_sample
from hyper_parallel.modeling.patch import unwrap
from hyper_parallel.modeling.prepare import cp_group_of

# The `sample` fields that hold a reference's summed log-probabilities, as TRL names its columns.
REFERENCE_FIELDS = ("ref_chosen_logps", "ref_rejected_logps")


def dpo_share(
    model: Any,
    reference: Any,
    model_inputs: Mapping[str, Any],
    loss_inputs: Mapping[str, Any],
    beta: float = 0.1,
    *,
    auxiliary: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """This micro-batch's share of the step's mean loss over pairs, and each pair's margin of reward.

    `reference` is a model, or None to read the `sample` fields `ref_chosen_logps` and `ref_rejected_logps`. Without
    those either, a PEFT model with its adapter off is the reference.
    With `auxiliary`, a mixture of experts' load-balancing loss is added as TRL adds it, unasked by the model's config.
    It is weighted by this micro-batch's share of the step's pairs.
    """
    if "pairs" not in loss_inputs:
        raise ConfigError("DPO needs pairs, and this micro-batch has none. Set data=preference.")
    ranks = 1
    if "cp_token_index" in model_inputs:
        groups = [cp_group_of(each) for each in (model, reference) if each is not None]
        if not all(groups):
            raise ConfigError(
                "DPO needs each answer whole, and a slice of parallel.cp holds a part of it. Call "
                "hp.prepare_model(model, cp_group=loader.cp_group) on the model and on any reference."
            )
        ranks = groups[0].size  # type: ignore[union-attr]
    pairs = loss_inputs["pairs"]
    known = _reference_logprobs(unwrap(model), reference, model_inputs, loss_inputs)
    scores = score_targets(model, with_router_loss(model, model_inputs) if auxiliary else model_inputs, loss_inputs)
    rewards = beta * (sum_by_sample(scores.logprobs, model, model_inputs, loss_inputs)[pairs] - known)
    margins = rewards[:, 0] - rewards[:, 1]
    total = -logsigmoid(margins).sum()
    # Each context rank has the whole value, and its own part of the gradient.
    total = total.detach() / ranks + (total - total.detach())
    if auxiliary and scores.auxiliary is not None:
        total = total + scores.auxiliary * len(pairs) / ranks
    return total / loss_inputs["num_pairs_in_batch"], margins.detach()


@torch.no_grad()
def _reference_logprobs(
    model: Any, reference: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]
) -> torch.Tensor:
    """The reference's summed log-probability of each side, as [pairs, 2]."""
    pairs = loss_inputs["pairs"]
    if reference is not None:
        return sample_logprobs(reference, model_inputs, loss_inputs)[pairs]
    if all(name in loss_inputs for name in REFERENCE_FIELDS):
        # A field is repeated for each target, and those may lie on several context ranks.
        values = [loss_inputs[name].double() for name in REFERENCE_FIELDS]
        counts, *sums = (
            sum_by_sample(each, model, model_inputs, loss_inputs)[pairs].sum(1)
            for each in (torch.ones_like(values[0]), *values)
        )
        return (torch.stack(sums, dim=1) / counts[:, None]).float()
    if not has_adapter(model):
        raise ConfigError(
            f"With no reference model, set {' and '.join(f'+fields.{name}=sample' for name in REFERENCE_FIELDS)}."
        )
    with adapter_off(model):
        return sample_logprobs(model, model_inputs, loss_inputs)[pairs]
