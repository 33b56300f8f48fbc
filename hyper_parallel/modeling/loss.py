"""The loss of a micro-batch as its share of the step's mean, and its targets' log-probabilities."""

from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.batching.get_batch import count_targets, target_ids
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import has_weights
from hyper_parallel.data.logger import warn_once
from hyper_parallel.modeling.auxiliary import auxiliary_loss, share_of_step
from hyper_parallel.modeling.head import Scoring
from hyper_parallel.modeling.prepare import ensure_prepared
from hyper_parallel.modeling.proof import logits_of
from hyper_parallel.modeling.segments import unshared

__all__ = ["count_targets", "loss_share", "sample_logprobs", "target_logprobs"]


def loss_share(
    model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], *, auxiliary: bool = True
) -> torch.Tensor:
    """A micro-batch's share of the loss: a step's shares, over all ranks, add up to its targets' mean cross-entropy.

    With `auxiliary`, a mixture of experts' own loss is added, times `router_aux_loss_coef` and this micro-batch's
    share of the step's targets. It is taken over the tokens without padding, and counts a shared token once.
    A prepared model's own `loss` has the same scale if it is given `num_items_in_batch`.

    A model that was not prepared is proven now. One of your own that does not run on token ids alone cannot be, and
    gets its inputs as they are, with a warning.
    """
    return share_and_logprobs(model, model_inputs, loss_inputs, auxiliary=auxiliary)[0]


def share_and_logprobs(
    model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], *, auxiliary: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """`loss_share`, and at no further cost the values of `target_logprobs`, without their graph."""
    if "pairs" in loss_inputs:
        warn_once(
            "loss_share on pairs trains on the rejected answers too. Use modeling.preference.dpo_share, or data=chat."
        )
    if "stream_loss_mask" in loss_inputs and has_weights(loss_inputs["stream_loss_mask"]):
        warn_once("loss_share counts each target once, whatever its stream_loss_mask. Weigh hp.target_logprobs by it.")
    count = loss_inputs["num_items_in_batch"]
    total, extra, each = _score(model, model_inputs, loss_inputs, summed=True)
    share = -total / count
    if extra is not None and auxiliary:
        share = share + extra * share_of_step(target_ids(loss_inputs), count)
    return share, each


def target_logprobs(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """The float32 log-probability of each target, by sample and then by token. The model is run as in `loss_share`."""
    return _score(model, model_inputs, loss_inputs, summed=False)[0]


def sample_logprobs(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """The sums of `target_logprobs` by `target_sample`, up to the last sample that has a target or is in a pair.

    On a slice of `parallel.cp` they cover that slice's targets only, so add them up over the context ranks.
    """
    if "target_sample" not in loss_inputs:
        raise ConfigError("This micro-batch does not say which sample a target is of. Set dataloader.provenance=true.")
    logprobs, owners = target_logprobs(model, model_inputs, loss_inputs), loss_inputs["target_sample"]
    named = torch.cat([owners, loss_inputs.get("pairs", owners).flatten(), owners.new_full((1,), -1)])
    return logprobs.new_zeros(int(named.max()) + 1).index_add(0, owners.to(logprobs.device), logprobs)


def _score(
    model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], summed: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    model, driver = ensure_prepared(model)
    targets, listed = loss_inputs.get("shift_labels"), None
    if targets is None and driver.form.shares:
        listed = places, ids = loss_inputs["target_places"], loss_inputs["target_ids"]
        targets = torch.full_like(model_inputs["input_ids"], IGNORE_INDEX).put_(places, ids)
    elif targets is None:
        warn_once(
            f"{type(driver.inner or driver.model).__name__} cannot take shared prefixes, so it gets each sample whole, "
            "in longer rows than packing.seq_len. Set packing.share_prefixes=false."
        )
        model_inputs, targets = unshared(model_inputs, loss_inputs)
    driver.scoring = scoring = Scoring(targets, summed, driver.form.tail, listed)
    try:
        output = model(**model_inputs)
    finally:
        was_driven, driver.scoring = driver.scoring is None, None
    if not was_driven:
        raise ConfigError("The model's forward was replaced after it was prepared. Change the model before that.")
    return scoring.result(logits_of(output)), auxiliary_loss(driver.inner, output), scoring.each
