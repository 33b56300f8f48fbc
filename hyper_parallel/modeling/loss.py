"""The loss of a micro-batch as its share of the step's mean, and its targets' log-probabilities."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from hyper_parallel.batching.context_slices import ContextSlices
from hyper_parallel.batching.get_batch import count_targets, target_ids
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, check_bool, check_number
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.text.conversation.names import USUAL_KEYS
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.auxiliary import auxiliary_loss, share_of_step
from hyper_parallel.modeling.head import LogprobsRequest
from hyper_parallel.modeling.linear_head import Measures
from hyper_parallel.modeling.patch import ForwardPatch
from hyper_parallel.modeling.prepare import cp_group_of, ensure_prepared
from hyper_parallel.modeling.proof import logits_of
from hyper_parallel.modeling.segments import unshared

__all__ = ["count_targets", "loss_share", "sample_logprobs", "target_logprobs"]


class Scores(NamedTuple):
    """What one forward pass says of a micro-batch's targets.

    logprobs: each target's log-probability, or their sum.
    each: each target's, without a graph.
    auxiliary: the model's own further loss times its coefficient, if it has one.
    entropies, is_top1: on request, the entropy where each target is predicted, and whether no id is more likely.
    """

    logprobs: torch.Tensor
    each: torch.Tensor
    auxiliary: torch.Tensor | None
    entropies: torch.Tensor | None
    is_top1: torch.Tensor | None


def loss_share(
    model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], *, auxiliary: bool = True
) -> torch.Tensor:
    """A micro-batch's share of the loss: a step's shares, over all ranks, add up to its targets' mean cross-entropy.

    With `auxiliary`, two more terms are added where the model has them, each times this micro-batch's share of the
    step's targets: AdaLoRA's regulariser, and a mixture of experts' own loss times `router_aux_loss_coef`. The latter
    is taken over the tokens without padding, and counts a shared token once.
    A prepared model's own `loss` has the same scale if it is given `num_items_in_batch`.

    A target's cross-entropy is multiplied by its `stream_loss_mask`, if there is one. Pairs, and a field that labels
    answers as good or bad, are refused, since this loss would teach the bad answers too.

    A model that was not prepared is proven now, and refused if it cannot be.
    """
    return share_and_scores(model, model_inputs, loss_inputs, auxiliary=auxiliary)[0]


def share_and_scores(
    model: Any,
    model_inputs: Mapping[str, Any],
    loss_inputs: Mapping[str, Any],
    *,
    auxiliary: bool = True,
    entropy: bool = False,
    accuracy: bool = False,
) -> tuple[torch.Tensor, Scores]:
    """`loss_share`, and the scores from the same forward pass."""
    refuse_bad_answers(loss_inputs)
    count, weights = loss_inputs["num_items_in_batch"], target_weights(loss_inputs)
    scores = score_targets(model, model_inputs, loss_inputs, summed=weights is None, entropy=entropy, accuracy=accuracy)
    logprobs = scores.logprobs
    share = -(logprobs if weights is None else (logprobs * upload(weights, logprobs.device)).sum()) / count
    if scores.auxiliary is not None and auxiliary:
        share = share + scores.auxiliary * share_of_step(target_ids(loss_inputs), count)
    return share, scores


def refuse_bad_answers(names: Collection[str]) -> None:
    """Raise if `loss_inputs` with these keys hold answers that cross-entropy must not be taken on."""
    if "pairs" in names:
        raise ConfigError(
            "The data has pairs, and cross-entropy would teach their rejected answers too. Set data=chat to train on "
            "the chosen answers alone, or take the loss from hyper_parallel.modeling.preference.dpo_share."
        )
    for name in names:
        if name.lower() in USUAL_KEYS["label"]:
            raise ConfigError(
                f"fields.{name} keeps the answers that are labelled bad, and cross-entropy would teach them too. "
                "Unset it to train on the good answers alone, or build a loss of your own on hp.target_logprobs."
            )


def target_weights(loss_inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """Each target's `stream_loss_mask`, on the CPU. None if all targets weigh 1."""
    if "stream_loss_mask" not in loss_inputs:
        return None
    weights = on_host(loss_inputs["stream_loss_mask"])[on_host(loss_inputs["shift_labels"]) != IGNORE_INDEX]
    return weights.float() if (weights != 1).any() else None


def target_logprobs(
    model: Any,
    model_inputs: Mapping[str, Any],
    loss_inputs: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Any:
    """The float32 log-probability of each target, by sample and then by token. The model is run as in `loss_share`.

    The logits are first divided by `temperature`, so give the one that the targets were sampled at. With `entropy`, it
    returns `(logprobs, entropies)`: the entropy in nats of each target's whole distribution, with its gradient.
    """
    check_number("temperature", temperature)
    check_bool("entropy", entropy)
    scores = score_targets(model, model_inputs, loss_inputs, temperature=temperature, entropy=entropy)
    return (scores.logprobs, scores.entropies) if entropy else scores.logprobs


def sample_logprobs(model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """The sums of `target_logprobs` by `target_sample`, up to the last sample that has a target or is in a pair.

    With a `cp_group`, each context rank gets the whole sums, and the gradient of its own targets. So a loss of them is
    the whole micro-batch's on each rank, and its gradients add up over the ranks as those of `loss_share` do. Under
    the form `given`, the sums cover a slice's targets only.
    """
    return sum_by_sample(target_logprobs(model, model_inputs, loss_inputs), model, model_inputs, loss_inputs)


def sum_by_sample(
    values: torch.Tensor, model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]
) -> torch.Tensor:
    """Each sample's sum of a value for each target, as in `sample_logprobs`."""
    if "target_sample" not in loss_inputs:
        raise ConfigError("This micro-batch does not say which sample a target is of. Set dataloader.provenance=true.")
    owners, slices = loss_inputs["target_sample"], ContextSlices.of(model_inputs.get("cp_token_index"))
    group = slices and cp_group_of(model)
    all_owners = on_host(owners)
    if slices and group:
        all_owners = on_host(slices.whole["token_sample"])[on_host(slices.whole["loss_mask"])]
    named = torch.cat([all_owners, on_host(loss_inputs.get("pairs", owners)).flatten(), torch.tensor([-1])])
    sums = values.new_zeros(int(named.max()) + 1).index_add(0, owners.to(values.device), values)
    return group.add_up(sums.detach()) + (sums - sums.detach()) if group else sums


def score_targets(
    model: Any,
    model_inputs: Mapping[str, Any],
    loss_inputs: Mapping[str, Any],
    *,
    summed: bool = False,
    temperature: float = 1.0,
    entropy: bool = False,
    accuracy: bool = False,
) -> Scores:
    """Run the model once. With `summed`, only the log-probabilities' sum and the auxiliary loss have a graph."""
    model, packed_forward = ensure_prepared(model)
    targets, listed = loss_inputs.get("shift_labels"), None
    if targets is None and packed_forward.form.shares:
        listed = places, ids = loss_inputs["target_places"], loss_inputs["target_ids"]
        tokens = model_inputs["input_ids"]
        targets = upload(torch.full(tokens.shape, IGNORE_INDEX).put_(on_host(places), on_host(ids)), tokens.device)
    elif targets is None:
        warn_once(
            f"{type(packed_forward.inner or packed_forward.model).__name__} cannot take shared prefixes, so it gets "
            "each sample whole, in longer rows than packing.seq_len. Set packing.share_prefixes=false."
        )
        model_inputs, targets = unshared(model_inputs, loss_inputs)
    transform, measures = packed_forward.form.transform, Measures(entropy, accuracy)
    packed_forward.request = request = LogprobsRequest(targets, summed, transform, listed, temperature, measures)
    try:
        with _loss_for_a_regulariser(packed_forward.model, packed_forward.inner) as is_regularised:
            output = model(**model_inputs)
    finally:
        was_taken, packed_forward.request = packed_forward.request is None, None
    if not was_taken:
        raise ConfigError("The model's forward was replaced after it was prepared. Change the model before that.")
    extra = auxiliary_loss(packed_forward.inner, output)
    if is_regularised:
        extra = output.loss if extra is None else extra + output.loss
    logprobs, measured = request.result(packed_forward.model, logits_of(output))
    entropies, is_top1 = measured[:, 1] if entropy else None, measured[:, -1] > 0 if accuracy else None
    return Scores(logprobs, measured[:, 0].detach(), extra, entropies, is_top1)


@contextmanager
def _loss_for_a_regulariser(model: Any, inner: Any) -> Iterator[bool]:
    """AdaLoRA adds its regulariser only to a loss that the model inside it returns, so that model returns a zero.

    Yields whether `model` has such an adapter, in which case its output's `loss` is the regulariser.
    """
    adapters = getattr(inner, "peft_config", {}).values()
    if model is inner or not any(getattr(adapter, "orth_reg_weight", 0) for adapter in adapters):
        yield False
        return
    patch = ForwardPatch.on(inner)
    earlier, patch.run = patch.run, _with_zero_loss
    try:
        yield True
    finally:
        patch.run = earlier


def _with_zero_loss(forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    output = forward(*args, **inputs)
    output["loss"] = output.logits.new_zeros((), dtype=torch.float32)
    return output
