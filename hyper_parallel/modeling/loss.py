"""The loss of a micro-batch as its share of the step's mean, and its targets' log-probabilities."""

from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.auxiliary import auxiliary_loss, share_of_step
from hyper_parallel.modeling.head import Scoring
from hyper_parallel.modeling.prepare import ensure_prepared
from hyper_parallel.modeling.proof import logits_of


def loss_share(
    model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], *, auxiliary: bool = True
) -> torch.Tensor:
    """Over a step's micro-batches and ranks, these add up to the mean cross-entropy of its targets.

    With `auxiliary`, a mixture of experts' own loss is added, times this micro-batch's share of the step's targets.
    A model that was not prepared is proven now.
    """
    targets, count = loss_inputs["shift_labels"], loss_inputs["num_items_in_batch"]
    total, extra = _score(model, model_inputs, targets, summed=True)
    share = -total / count
    return share if extra is None or not auxiliary else share + extra * share_of_step(targets, count)


def target_logprobs(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """One float32 value for each target, by sample and then by token."""
    return _score(model, model_inputs, loss_inputs["shift_labels"], summed=False)[0]


def _score(
    model: Any, model_inputs: Mapping[str, Any], targets: torch.Tensor, summed: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    model, driver = ensure_prepared(model)
    driver.scoring = scoring = Scoring(targets, summed, driver.form.tail)
    try:
        output = model(**model_inputs)
    finally:
        was_driven, driver.scoring = driver.scoring is None, None
    if not was_driven:
        raise ConfigError("The model's forward was replaced after it was prepared. Change the model before that.")
    return scoring.result(logits_of(output)), auxiliary_loss(driver.inner, output)
