"""Log-probabilities through a plain linear output layer, with gradients taken chunk by chunk in one buffer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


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


class Chunks(NamedTuple):
    """The targets' states and ids, a layer, and how many targets' logits are made at once, in which dtype."""

    states: torch.Tensor
    targets: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    tail: Tail
    size: int
    dtype: torch.dtype

    def each(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """A chunk's place, states, weights and log-probabilities, and the loss's gradient by the layer's values."""
        tail, matrix = self.tail, self.weight.to(self.dtype)
        space = matrix.new_empty(min(self.size, len(self.states)), len(matrix))
        for first in range(0, len(self.states), self.size):
            part = slice(first, first + self.size)
            inputs, places = self.states[part].to(self.dtype), self.targets[part, None]
            logits = torch.mm(inputs, matrix.T, out=space[: len(inputs)])
            logits = (logits if self.bias is None else logits.add_(self.bias)).to(_exact(self.dtype))
            logits = logits if tail == Tail() else tail(logits)
            slope = tail.scale if tail.cap is None else tail.scale * (1 - (logits / tail.cap) ** 2)
            logprobs = torch.log_softmax(logits, 1, out=logits)
            values = logprobs.gather(1, places)[:, 0]
            grad = logprobs.exp_().scatter_add_(1, places, logprobs.new_full(places.shape, -1))
            yield part, inputs, matrix, values, (grad if tail == Tail() else grad.mul_(slope)).to(self.dtype)


def _exact(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _add(totals: list[Any], grad: torch.Tensor, inputs: torch.Tensor, factors: torch.Tensor | None = None) -> None:
    """To the gradients of the weight and the bias, where they are wanted; `factors` weigh the targets."""
    weight, bias = totals
    inputs = inputs if factors is None else (inputs * factors[:, None]).to(inputs.dtype)
    if weight is not None and weight.dtype == grad.dtype:
        weight.addmm_(grad.T, inputs)
    elif weight is not None:
        weight += grad.T @ inputs
    if bias is not None:
        bias += grad.sum(0, dtype=bias.dtype) if factors is None else factors.to(bias.dtype) @ grad.to(bias.dtype)


def _zeros(ctx: Any, *weights: Any) -> list[Any]:
    wanted = zip(weights, ctx.needs_input_grad[1:], strict=False)
    return [torch.zeros_like(each, dtype=_exact(ctx.dtype)) if is_needed else None for each, is_needed in wanted]


class LinearLogprobs(torch.autograd.Function):
    """Each target's log-probability, or with `summed` their sum.

    The states' gradient is known up to a factor for each target, so it is taken in the forward pass. So is the weights'
    for a sum; otherwise the logits are made again for it.
    `token` comes out again as a part of the graph, for wrappers that follow the model's output to its weights.
    Last come each target's values, without a graph.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Any, weight: Any, bias: Any, targets: Any, tail: Tail, size: int, summed: bool, token: Any
    ) -> Any:
        kind = states.device.type
        ctx.dtype = dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        ctx.tail, ctx.size, ctx.summed = tail, size, summed
        values, by_state = (
            states.new_empty(len(states), dtype=_exact(dtype)),
            torch.empty_like(states, dtype=_exact(dtype)),
        )
        totals = _zeros(ctx, weight, bias) if summed else [None, None]
        with torch.autocast(kind, enabled=False):
            for part, inputs, matrix, own, grad in Chunks(states, targets, weight, bias, tail, size, dtype).each():
                values[part], by_state[part] = own, grad @ matrix
                _add(totals, grad, inputs)
        ctx.save_for_backward(by_state, *(totals if summed else (states, targets, weight, bias)))
        ctx.mark_non_differentiable(each := values.clone())
        return values.sum() if summed else values, token.clone(), each

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        (by_state, *saved), factors = ctx.saved_tensors, -factors
        if ctx.summed:
            # In place, which spares a copy of the weights' size, unless the graph is kept for another pass.
            scale = torch.mul if torch._C._autograd._get_current_graph_task_keep_graph() else torch.Tensor.mul_
            totals = [None if total is None else scale(total, factors) for total in saved]
        else:
            states, targets, weight, bias = saved
            totals = _zeros(ctx, weight, bias)
            chunks = Chunks(states, targets, weight, bias, ctx.tail, ctx.size, ctx.dtype)
            with torch.autocast(states.device.type, enabled=False):
                for part, inputs, _matrix, _values, grad in chunks.each() if any(ctx.needs_input_grad[1:3]) else ():
                    _add(totals, grad, inputs, factors[part])
        return by_state * factors[..., None], *totals, None, None, None, None, None
