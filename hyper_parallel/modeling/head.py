"""The output layer at the targets only, a chunk of them at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError

# Logits made at once. Fewer would pass over the weights too often for what a GPU can multiply.
_CPU_LOGITS, _GPU_LOGITS = 1 << 24, 1 << 28
_FEWEST_TARGETS = 64


class Tail(NamedTuple):
    """What a model does to its output layer's values to make them logits: it scales them, and may cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = values.float()
        if self.cap is not None:
            return torch.tanh(values * (self.scale / self.cap)) * self.cap
        return values if self.scale == 1 else values * self.scale

    def gives(self, values: torch.Tensor, logits: torch.Tensor) -> bool:
        if values.shape != logits.shape:
            return False
        ours = self(values).to(logits.device)
        rounding = max(1e-5, 4 * max(torch.finfo(each.dtype).eps for each in (values, logits)))
        return not ((ours - logits).abs() > rounding * ours.abs().max()).any()


def chunk_size(vocab_size: int, device: torch.device) -> int:
    return max((_CPU_LOGITS if device.type == "cpu" else _GPU_LOGITS) // vocab_size, _FEWEST_TARGETS)


def logprobs_from(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


class Scoring:
    """One call's wish for its targets' log-probabilities, or with `summed` for their sum.

    The output layer works them out, while a sharded model has its weights at hand, and gives the model one token's
    values to go on with. Those come back as the model's logits, through whatever wraps it.
    listed: the flat places that predict the targets, and their ids, where a place may predict several.
    """

    def __init__(
        self, targets: torch.Tensor, summed: bool, tail: Tail | None, listed: tuple[torch.Tensor, ...] | None = None
    ) -> None:
        self.targets, self.summed, self.tail, self._listed = targets, summed, tail, listed
        self._values: torch.Tensor | None = None

    @torch.compiler.disable
    def run_head(self, head: Any, is_plain: bool, targets: torch.Tensor, forward: Any, hidden: torch.Tensor) -> Any:
        """In place of `head.forward`. `targets` are laid out as the model's input is, behind any virtual tokens."""
        if self.tail is None or any(hasattr(each, "device_mesh") for each in (hidden, getattr(head, "weight", None))):
            return forward(hidden)  # tensor parallelism has its own way with logits
        states, wanted = self._select(hidden, targets)
        with torch.no_grad():
            first = forward(hidden[:1, :1])
        size = chunk_size(first.shape[-1], hidden.device)
        if self.summed and is_plain and torch.is_grad_enabled():
            self._values, first = _SummedLogprobs.apply(states, head.weight, head.bias, wanted, self.tail, size, first)
        else:
            run = partial(checkpoint, use_reentrant=False) if torch.is_grad_enabled() else lambda work, *a: work(*a)
            chunks = zip(states.split(size), wanted.split(size), strict=True) if len(wanted) else ()
            values = torch.cat([states[:0, 0].float(), *(run(_chunk, forward, self.tail, *each) for each in chunks)])
            self._values = values.sum() if self.summed else values
            # Made last, so that the backward pass comes this way first and meets the hooks that gather the weights.
            first = forward(hidden[:1, :1]) if torch.is_grad_enabled() else first
        self._first = first.detach().clone()
        return first

    def _select(self, values: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values that predict a target, and the targets."""
        flat = targets.flatten()
        places, wanted = self._listed or ((at := (flat != IGNORE_INDEX).nonzero()[:, 0]), flat[at])
        values = values[:, -targets.shape[1] :] if values.ndim == 3 else values
        return values.flatten(0, -2).index_select(0, places.to(values.device)), wanted.to(values.device)

    def result(self, logits: torch.Tensor) -> torch.Tensor:
        """From what the model returned."""
        if self._values is None or self.tail is None:
            values = logprobs_from(*self._select(logits, self.targets))
            return values.sum() if self.summed else values
        if not self.tail.gives(self._first, logits.detach()):
            raise ConfigError(
                "The model's logits no longer follow from its output layer as they did when it was prepared. "
                "Call hp.prepare_model after the last change to the model."
            )
        # The graph must not keep itself alive through this object.
        values, self._values = self._values, None
        return values.to(logits.device) + logits[..., :0].sum()


def _chunk(forward: Callable[..., Any], tail: Tail, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logprobs_from(tail(forward(states[None])[0]), targets)


class _SummedLogprobs(torch.autograd.Function):
    """A sum's gradient is known up to a factor, so it is taken with each chunk and no logits are made twice.

    `token` comes out again as a part of the graph, for wrappers that follow the model's output to its weights.
    """

    @staticmethod
    def forward(ctx: Any, states: Any, weight: Any, bias: Any, targets: Any, tail: Tail, size: int, token: Any) -> Any:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        wanted = zip((states, weight, bias), ctx.needs_input_grad, strict=False)
        grads = [torch.zeros_like(given, dtype=exact) if is_needed else None for given, is_needed in wanted]
        total = states.new_zeros((), dtype=exact)
        with torch.autocast(kind, enabled=False):
            matrix, space = weight.to(dtype), states.new_empty(min(size, len(states)), len(weight), dtype=dtype)
            for first in range(0, len(states), size):
                inputs, places = states[first : first + size].to(dtype), targets[first : first + size, None]
                logits = torch.mm(inputs, matrix.T, out=space[: len(inputs)])
                logits = (logits if bias is None else logits.add_(bias)).to(exact)
                if tail != Tail():
                    logits = tail(logits)
                slope = tail.scale if tail.cap is None else tail.scale * (1 - (logits / tail.cap) ** 2)
                logprobs = torch.log_softmax(logits, 1, out=logits)
                total += logprobs.gather(1, places).sum()
                # Of the loss, which is the negative of the sum.
                grad = logprobs.exp_().scatter_add_(1, places, logprobs.new_full(places.shape, -1))
                grad = (grad if tail == Tail() else grad.mul_(slope)).to(dtype)
                if grads[0] is not None:
                    grads[0][first : first + size] = grad @ matrix
                if grads[1] is not None and dtype == exact:
                    grads[1].addmm_(grad.T, inputs)
                elif grads[1] is not None:
                    grads[1] += grad.T @ inputs
                if grads[2] is not None:
                    grads[2] += grad.sum(0, dtype=exact)
        ctx.save_for_backward(*grads)
        return total, token.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
        # In place, which spares a copy of the weights' size, unless the graph is kept for another pass.
        scale = torch.mul if torch._C._autograd._get_current_graph_task_keep_graph() else torch.Tensor.mul_
        return *(None if grad is None else scale(grad, -factor) for grad in ctx.saved_tensors), None, None, None, None
