"""Runs a model's output layer at the targets only, a chunk of them at a time."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.checkpoint import checkpoint

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.linear_head import LinearLogprobs, LogitTransform, Measures
from hyper_parallel.modeling.patch import ForwardPatch, gathers_weights, is_fully_sharded

# The logits that are made at once. With fewer, reading the weights would take longer than multiplying by them.
_CPU_LOGITS, _GPU_LOGITS = 1 << 24, 1 << 28
_FEWEST_TARGETS = 64


def chunk_size(vocab_size: int, device: torch.device) -> int:
    """The targets in a chunk. On a GPU it is a multiple of the tiles that matrix products work in."""
    if device.type == "cpu":
        return max(_CPU_LOGITS // vocab_size, _FEWEST_TARGETS)
    return max(_GPU_LOGITS // vocab_size // 256, 1) * 256


class LogprobsRequest:
    """A request that the next forward pass compute its targets' log-probabilities, or with `summed` their sum.

    They are computed in place of the output layer, which is when a sharded model has that layer's weights gathered.
    The model goes on with the layer's values for one token, and returns those as its logits, through any wrapper.

    listed: the flat places that predict the targets, and the targets' ids, for rows where a place may predict several.
    """

    def __init__(
        self,
        targets: torch.Tensor,
        summed: bool,
        transform: LogitTransform | None,
        listed: tuple[torch.Tensor, ...] | None,
        temperature: float,
        measures: Measures,
    ) -> None:
        self.targets, self.summed, self.transform, self._listed = targets, summed, transform, listed
        self._temperature, self._measures = temperature, measures
        self._results: tuple[torch.Tensor, torch.Tensor] | None = None

    @torch._disable_dynamo
    def run_head(self, head: Any, is_plain: bool, targets: torch.Tensor, forward: Any, hidden: torch.Tensor) -> Any:
        """In place of `head.forward`. `targets` are laid out as the model's input is, behind any virtual tokens."""
        if self.transform is None or _is_distributed(hidden):
            return forward(hidden)
        has_sharded_parts = any(map(is_fully_sharded, list(head.modules())[1:]))
        if has_sharded_parts:
            token, head = _call_and_copy(head, forward, hidden[:1, :1])
        if _is_distributed(getattr(head, "weight", None)):
            return forward(hidden)  # under tensor parallelism, each rank makes its own part of all logits
        states, ids = self._select(hidden, targets)
        if not (is_plain or has_sharded_parts) and gathers_weights(head):
            # Under FSDP1 and ZeRO-3 each call runs collectives, so every rank makes one, whatever targets it has.
            values = forward(torch.cat([hidden[0, :1], states])[None])
            self._results = self._results_of(self._measure(self.transform, values[0, 1:], ids))
            self._token = values[:, :1].detach().clone()
            return values[:, :1].clone()
        if not has_sharded_parts:
            with torch.no_grad(), _sharing_casts(hidden.device, False):  # autocast would keep its copy of the weight
                token = forward(hidden[:1, :1])
        size = chunk_size(token.shape[-1], hidden.device)
        if is_plain and torch.is_grad_enabled() and (self.summed or not self._measures.entropy):
            transform = self.transform.at(self._temperature)
            logprobs, token, measured = LinearLogprobs.apply(
                states, head.weight, head.bias, ids, transform, size, self.summed, token, self._measures
            )
            self._results = logprobs, measured
        else:
            layer = head.forward if has_sharded_parts else forward
            measured = _by_chunks(head, layer, partial(self._measure, self.transform), states, ids, size)
            self._results = self._results_of(measured.view(len(ids), 1 + sum(self._measures)))
            if torch.is_grad_enabled():
                # Made last, so that the backward pass comes this way first and meets the hooks that gather the weights.
                token = token.clone() if has_sharded_parts else forward(hidden[:1, :1])
        self._token = token.detach().clone()
        return token

    def _measure(self, transform: LogitTransform, values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logits = transform.at(self._temperature)(values).float()
        return self._measures(logits.log_softmax(1), ids.to(logits.device)[:, None])

    def _results_of(self, measured: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (measured[:, 0].sum(), measured.detach()) if self.summed else (measured[:, 0], measured)

    def _select(self, values: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values that predict a target, and the targets' ids. They are found on the host, without waiting."""
        if self._listed is None:
            flat = on_host(targets).flatten()
            found = (flat != IGNORE_INDEX).nonzero()[:, 0]
            places, ids = upload(found, values.device), upload(flat[found], values.device)
        else:
            places, ids = (each.to(values.device) for each in self._listed)
        values = values[:, -targets.shape[1] :] if values.ndim == 3 else values
        return values.flatten(0, -2).index_select(0, places), ids

    def result(self, model: torch.nn.Module, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities or their sum, and what `measures` gives, from the logits that `model` returned.

        The entropies have a graph, unless `summed`.
        """
        if self._results is None or self.transform is None:
            return self._results_of(self._measure(LogitTransform(), *self._select(logits, self.targets)))
        if not _all_passed(model, self.transform.gives(self._token, logits.detach())):
            raise ConfigError(
                "The model's logits no longer follow from its output layer as they did when it was prepared. "
                "Call hp.prepare_model after the last change to the model."
            )
        # The graph must not keep itself alive through this object.
        (logprobs, measured), self._results = self._results, None
        # A backward pass from either result must come through the model's output, where wrappers wait for it.
        zero, measured = logits[..., :0].sum(), measured.to(logits.device)
        return logprobs.to(logits.device) + zero, measured + zero if measured.requires_grad else measured


def _is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _sharing_casts(device: torch.device, shares: bool) -> torch.autocast:
    """Autocast as it is now, with or without its cache of the weights' 16-bit copies."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=shares)


def _by_chunks(
    head: torch.nn.Module,
    forward: Callable[..., Any],
    measure: Callable[..., torch.Tensor],
    states: torch.Tensor,
    ids: torch.Tensor,
    size: int,
) -> torch.Tensor:
    """What `measure` makes of any layer's values, flattened. The backward pass makes each chunk's logits again."""
    trains = torch.is_grad_enabled()
    weights = _Float32Weights(head if trains and len(ids) > size else torch.nn.Identity())

    def score(states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        with weights.in_place():
            return measure(forward(states[None])[0], ids).flatten()

    run = partial(checkpoint, score, use_reentrant=False) if trains else score
    chunks = zip(states.split(size), ids.split(size), strict=True) if len(ids) else ()
    # If the chunks shared autocast's copy of a weight, their gradients would be summed in 16 bits.
    with _sharing_casts(states.device, not trains):
        return torch.cat([states[:0, 0].float(), *(run(*chunk) for chunk in chunks)])


class _Float32Weights:
    """Float32 copies of a layer's trained 16-bit weights, at which the gradients of several calls are summed."""

    def __init__(self, layer: torch.nn.Module) -> None:
        # FSDP1 keeps the views of its flat parameter as plain attributes.
        holders = [holder for module in layer.modules() for holder in (module._parameters, vars(module))]
        self._copies: list[tuple[Any, str, torch.dtype, torch.Tensor]] = [
            (holder, name, weight.dtype, weight.float())
            for holder in holders
            for name, weight in holder.items()
            if torch.is_tensor(weight) and weight.requires_grad and weight.itemsize == 2
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The layer computes with the copies, cast back to 16 bits for this call alone."""
        with ExitStack() as restore:
            for holder, name, dtype, copy in self._copies:
                restore.callback(holder.__setitem__, name, holder[name])
                holder[name] = copy.to(dtype)
            yield


def _call_and_copy(head: Any, forward: Callable[..., Any], token: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Call a layer whose parts FSDP2 shards one by one, as it does PEFT's. Returns its output, and an unsharded copy.

    Each call of such a layer runs collectives, and ranks have different numbers of chunks. So the layer is called
    once, and the chunks go through the copy, whose weights pass their gradients on to the gathered ones.
    """
    gathered: dict[torch.nn.Module, dict[str, Any]] = {}

    def copy_weights(part: torch.nn.Module, *_: Any) -> None:
        for module in part.modules():
            weights = module._parameters.items()
            gathered.setdefault(module, {name: None if each is None else each.clone() for name, each in weights})

    def unsharded(module: Any) -> Any:
        made: Any = object.__new__(type(module).__mro__[2] if is_fully_sharded(module) else type(module))
        vars(made).update(vars(module))
        ForwardPatch.strip(vars(made))
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            vars(made)[name] = OrderedDict(each for each in vars(module)[name].items() if not _is_fsdp_hook(each[1]))
        made._parameters = gathered.get(module) or dict(module._parameters)
        made._modules = {name: None if child is None else unsharded(child) for name, child in module._modules.items()}
        return made

    with ExitStack() as hooks:
        for part in filter(is_fully_sharded, list(head.modules())[1:]):
            hooks.enter_context(part.register_forward_hook(copy_weights, prepend=True))
        output = forward(token)
    return output, unsharded(head)


def _is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


# For each model on a GPU, the results of checks that are on their way to the host, and the events that mark them there.
_PENDING_CHECKS: WeakKeyDictionary[torch.nn.Module, deque[tuple[torch.Tensor, Any]]] = WeakKeyDictionary()


def _all_passed(model: torch.nn.Module, passed: torch.Tensor) -> bool:
    """Whether the model's checks have passed. On a GPU only the first is waited for; others count as they arrive."""
    if not passed.is_cuda or model not in _PENDING_CHECKS:
        _PENDING_CHECKS.setdefault(model, deque())
        return bool(passed)
    pending, arrived = _PENDING_CHECKS[model], []
    pending.append((passed.to("cpu", non_blocking=True), torch.cuda.current_stream(passed.device).record_event()))
    while pending and pending[0][1].query():
        arrived.append(bool(pending.popleft()[0]))
    return all(arrived)
