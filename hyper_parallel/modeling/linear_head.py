"""Log-probabilities through a plain linear output layer, with the gradients computed a chunk of targets at a time.

A chunk costs three matrix products, and between them one softmax that turns its logits into their gradient.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.kernel_choice import autocast_type, summary_of

# The logits' gradient lies within ±1 until the loss's scale is known. Times this, it uses float16's whole range.
_GRADIENT_SCALE = 2.0**14
# Its exponential is 0 in any type. An id that a model rules out has -inf, which would make the entropy NaN.
_LEAST_LOGPROB = -1e4


class LogitTransform(NamedTuple):
    """What a model does to its output layer's values to make them logits: it scales them, and may cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(_sum_dtype(values.dtype))
        if self.cap is not None:
            return torch.tanh(values * (self.scale / self.cap)) * self.cap
        return values if self.scale == 1 else values * self.scale

    def at(self, temperature: float) -> "LogitTransform":
        """The transform whose logits are this one's divided by `temperature`."""
        return LogitTransform(self.scale / temperature, None if self.cap is None else self.cap / temperature)

    def gives(self, values: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Whether it turns `values` into `logits`, up to rounding. A tensor, so that asking waits for no device."""
        if values.shape != logits.shape:
            return torch.tensor(False)
        ours = self(values).to(logits.device)
        rounding = max(1e-5, 4 * max(torch.finfo(each.dtype).eps for each in (values, logits)))
        return ~((ours - logits).abs() > rounding * ours.abs().max()).any()


class Measures(NamedTuple):
    """What is measured at each target beside its log-probability: the entropy, and whether no id is more likely."""

    entropy: bool = False
    accuracy: bool = False

    def __call__(self, logprobs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """From `logprobs`, [targets, vocabulary], and a column of ids: their log-probabilities, then each measure."""
        columns = [logprobs.gather(1, targets)]
        if self.entropy:
            columns.append(-(logprobs.exp() * logprobs.clamp(min=_LEAST_LOGPROB)).sum(1, keepdim=True))
        if self.accuracy:
            columns.append((columns[0] >= logprobs.amax(1, keepdim=True)).to(logprobs.dtype))
        return torch.cat(columns, 1)


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _weighted_softmax(
    values: torch.Tensor, targets: torch.Tensor, factors: torch.Tensor, transform: LogitTransform, measures: Measures
) -> tuple[torch.Tensor, torch.Tensor]:
    """All the work that passes over a chunk's values, of shape [targets, vocabulary]. It may overwrite them.

    Returns what `measures` gives, and all probabilities times `factors` and the soft cap's slope, in the dtype of
    `values`. `targets` and `factors` are columns.
    """
    logits = transform(values)
    weights = factors if transform.cap is None else factors * (1 - (logits / transform.cap) ** 2)
    logprobs = torch.log_softmax(logits, 1, out=logits)
    return measures(logprobs, targets), logprobs.exp_().mul_(weights).to(values.dtype)


class FusedSoftmax:
    """`_weighted_softmax`, which on a GPU is compiled into one kernel that stores no float32 copy of the chunk."""

    def __init__(self, devices: tuple[str, ...] = ("cuda",)) -> None:
        self._devices = devices
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, values: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if values.device.type in self._devices:
            self._compiled = self._compiled or torch.compile(_weighted_softmax)
            # The last chunk of each micro-batch has another number of targets.
            for tensor in (values, *arguments[:2]):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            try:
                return self._compiled(values, *arguments)
            except torch._dynamo.exc.TorchDynamoException as error:  # many images for training have no C compiler
                self._devices = ()
                logger.warning("The loss could not be compiled, so it runs more slowly (%s).", summary_of(error))
        return _weighted_softmax(values, *arguments)


_softmax = FusedSoftmax()


class _Chunk(NamedTuple):
    """Some of the targets: where they lie among all, their states, and what `Measures` gives for them.

    grad: the gradient of their weighted cross-entropy by the layer's values, without the factor `transform.scale`.
    """

    rows: slice
    states: torch.Tensor
    measured: torch.Tensor
    grad: torch.Tensor


class _Layer(NamedTuple):
    """An output layer in the dtype that it multiplies in, and how many targets' logits it makes at once."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    transform: LogitTransform
    chunk_size: int

    @classmethod
    def of(cls, ctx: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> "_Layer":
        return cls(weight.to(ctx.dtype), None if bias is None else bias.to(ctx.dtype), ctx.transform, ctx.chunk_size)

    def chunks(
        self, states: torch.Tensor, targets: torch.Tensor, factors: torch.Tensor, measures: Measures
    ) -> Iterator[_Chunk]:
        """`factors` weigh the targets. Each chunk's `grad` may be overwritten by the next."""
        weight, bias, transform, size = self
        buffer = weight.new_empty(min(size, len(states)), len(weight))
        for first in range(0, len(states), size):
            rows = slice(first, first + size)
            inputs, ids, weights = states[rows].to(weight.dtype), targets[rows, None], factors[rows, None]
            values = buffer[: len(inputs)]
            torch.mm(inputs, weight.T, out=values) if bias is None else torch.addmm(bias, inputs, weight.T, out=values)
            slope = 1 if transform.cap is None else 1 - (transform(values.gather(1, ids)) / transform.cap) ** 2
            # None is passed as a view, since compiled code would be specialised for the tensor that it views.
            measured, grad = _softmax(values.detach(), ids.clone(), weights.clone(), transform, measures)
            # A target's own entry is its probability less one, which 16 bits would round away where it is near zero.
            grad.scatter_(1, ids, (measured[:, :1].expm1() * weights * slope).to(grad.dtype))
            yield _Chunk(rows, inputs, measured, grad)
            del grad


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total += left @ right`, where a product of 16-bit matrices is not rounded to 16 bits on its way."""
    if left.dtype != total.dtype and _multiplies_into_float32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _multiplies_into_float32(matrix: torch.Tensor) -> bool:
    """cuBLAS does for float16 on any GPU, and for bfloat16 from Ampere on."""
    if not matrix.is_cuda or torch.version.hip:
        return False
    return matrix.dtype == torch.float16 or torch.cuda.get_device_capability(matrix.device) >= (8, 0)


def _zero_gradients(ctx: Any, weight: Any, bias: Any) -> list[Any]:
    """For the weight and the bias, in float32 at least; None for one that is not trained."""
    trained: Any = zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
    return [torch.zeros_like(each, dtype=_sum_dtype(ctx.dtype)) if is_trained else None for each, is_trained in trained]


def _add_gradients(totals: list[Any], chunk: _Chunk) -> None:
    by_weight, by_bias = totals
    if by_weight is not None:
        _add_product(by_weight, chunk.grad.T, chunk.states)
    if by_bias is not None:
        by_bias += chunk.grad.sum(0, dtype=by_bias.dtype)


class LinearLogprobs(torch.autograd.Function):
    """Each target's log-probability, or with `summed` their sum; then `token`; then, with no graph, `measures`.

    The states' gradient is known up to a factor for each target, so the forward pass computes it. So it does the
    weights' gradient for a sum; otherwise the backward pass makes the logits again. These gradients stay in float32
    until the backward pass has applied the factors, so float16 overflows only under a loss scale that is too large.

    `token` comes out again as a part of the graph, for wrappers that follow the model's output to its weights.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Any,
        weight: Any,
        bias: Any,
        targets: Any,
        transform: LogitTransform,
        size: int,
        summed: bool,
        token: Any,
        measures: Measures = Measures(),  # noqa: B008
    ) -> Any:
        ctx.dtype = autocast_type(states.device) or weight.dtype
        ctx.transform, ctx.chunk_size, ctx.summed = transform, size, summed
        by_state = torch.zeros_like(states, dtype=_sum_dtype(ctx.dtype))
        measured = by_state.new_empty(len(states), 1 + sum(measures))
        factors = by_state.new_full([len(states)], _GRADIENT_SCALE)
        totals = _zero_gradients(ctx, weight, bias) if summed else [None, None]
        layer = _Layer.of(ctx, weight, bias)
        with torch.autocast(states.device.type, enabled=False):
            for chunk in layer.chunks(states, targets, factors, measures):
                measured[chunk.rows] = chunk.measured
                _add_product(by_state[chunk.rows], chunk.grad, layer.weight)
                _add_gradients(totals, chunk)
                del chunk  # before the next is made
        ctx.save_for_backward(by_state, *(totals if summed else (states, targets, weight, bias)))
        ctx.mark_non_differentiable(measured)
        return measured[:, 0].sum() if summed else measured[:, 0].clone(), token.clone(), measured

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_logprob: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        (by_state, *saved), factors = ctx.saved_tensors, by_logprob * -ctx.transform.scale
        unscaled = factors / _GRADIENT_SCALE
        if ctx.summed:
            # In place, which spares a copy of the weights' size, unless the graph is kept for another pass.
            multiply = torch.mul if torch._C._autograd._get_current_graph_task_keep_graph() else torch.Tensor.mul_
            totals = [None if total is None else multiply(total, unscaled) for total in saved]
        else:
            states, targets, weight, bias = saved
            totals = _zero_gradients(ctx, weight, bias)
            if any(ctx.needs_input_grad[1:3]):
                with torch.autocast(states.device.type, enabled=False):
                    for chunk in _Layer.of(ctx, weight, bias).chunks(states, targets, factors, Measures()):
                        _add_gradients(totals, chunk)
                        del chunk
        return by_state * unscaled[..., None], *totals, None, None, None, None, None, None
