"""Compares an attention kernel with the model's own function, on random states that cross every threshold.

A kernel may be right on short samples and still ignore a window, a soft cap, sinks or dropout, or hand longer samples
to other code. So each of these gets a case in which it decides the result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling.attention_kernels import Attention, Bounds, run_kernel
from hyper_parallel.modeling.kernel_choice import TOLERANCE, WrongResult, compare
from hyper_parallel.modeling.segments import Segments

# The model's own function, sample by sample: from a layer, its options, the states and their segments.
PlainLoop = Callable[[Any, Mapping[str, Any], Sequence[Tensor], Segments], Tensor]

# Kernels work in tiles of up to 128 tokens, and torch may pick another one where a sample has more.
_SHORT_LENGTHS = [5, 70, 1, 33, 41]
_PREFIXES = [range(0), range(0), range(5, 60), range(5, 45), range(3)]
_CHECKED_QUERIES = 150
_DROPOUT = 0.25


class _Case(NamedTuple):
    """The kernel gets `segments`, and the plain loop the same samples as `checked`, whose padding is not compared.

    spread: the standard deviation of the scores.
    """

    name: str
    segments: Segments
    checked: Segments
    spread: float


class _Overridden:
    """A layer with other values for some attributes."""

    def __init__(self, layer: Any, **values: Any) -> None:
        vars(self).update(values, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def try_kernel(attention: Attention, like: Sequence[Tensor], plain: PlainLoop, name: str) -> None:
    """Raise unless the kernel gives the outputs and gradients that `plain` gives in float32, on states like these."""
    trial = _Trial(name, attention, like, plain)
    cases = _cases(attention, like[0].device)
    with torch.autocast(like[0].device.type, enabled=False):
        for case in cases:
            trial.check(case)
        if attention.options.get("dropout"):
            trial.check_dropout(cases[1]._replace(spread=1.0))  # with prefixes, each pass has its own random state


def _cases(attention: Attention, device: torch.device) -> list[_Case]:
    def segments(lengths: list[int], prefixes: list[range] | None = None, skipped: int | None = None) -> Segments:
        places = None if prefixes is None else [np.array(each, np.int64) for each in prefixes]
        return Segments((1, sum(lengths)), np.array(lengths), np.arange(len(lengths)) == skipped, device, places)

    short, shared = segments(_SHORT_LENGTHS), segments(_SHORT_LENGTHS, _PREFIXES)
    # The loop's memory grows with the square of a length, so it computes only the last queries of the long sample.
    local = attention.locality.window or attention.locality.chunk or 0
    skipped = max(local * 3 // 2, 2 * _CHECKED_QUERIES) - _CHECKED_QUERIES // 2
    last_queries = segments([skipped, _CHECKED_QUERIES], [range(0), range(skipped)], skipped=0)
    return [
        _Case("short samples", short, short, 1.0),
        _Case("large scores and shared prefixes", shared, shared, (attention.options.get("softcap") or 16) / 2),
        _Case("a long sample", segments([skipped + _CHECKED_QUERIES]), last_queries, 1.0),
    ]


class _Trial:
    def __init__(self, name: str, attention: Attention, like: Sequence[Tensor], plain: PlainLoop) -> None:
        self._name, self._attention, self._like, self._plain = name, attention, like, plain
        self._generator = torch.Generator(like[0].device).manual_seed(0)

    def check(self, case: _Case) -> None:
        inputs = self._inputs(case)
        exact = [each.detach().float().requires_grad_() for each in inputs]
        is_checked = upload(np.repeat(~case.checked.padding, case.checked.lengths), inputs[0].device)[:, None, None]
        found, expected = self._by_kernel(case, inputs) * is_checked, self._by_loop(case, exact)
        compare(found, expected, f"outputs on {case.name}")
        weights = self._random(expected.shape, found.dtype)
        gradients = torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, exact, weights.float())
        for pair in zip(*gradients, strict=True):
            compare(*pair, f"gradients on {case.name}")
        # Such a weight may be zero now, and would never learn.
        if case.checked is case.segments and self._by_loop(case, [each.detach() for each in exact]).requires_grad:
            raise WrongResult("no gradient to a weight that the model's own attention reads")

    def check_dropout(self, case: _Case) -> None:
        """It must move the output as far as the plain code's does, and drop the same scores in the backward pass."""
        inputs = self._inputs(case)
        exact = [each.detach().float() for each in inputs]
        found, whole = self._by_kernel(case, inputs, _DROPOUT), self._by_loop(case, exact)
        ratio = (found - whole).norm() / (self._by_loop(case, exact, _DROPOUT) - whole).norm()
        # The output is linear in the values, so both sums are its squared norm if the same scores were dropped.
        (gradient,) = torch.autograd.grad(found, inputs[2], found.detach())
        agreement = (gradient.float() * exact[2]).sum() / found.float().square().sum()
        if not (2 / 3 < ratio < 3 / 2 and abs(agreement - 1) < TOLERANCE):
            raise WrongResult("a dropout other than the plain code's")

    def _random(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self._like[0].device)

    def _inputs(self, case: _Case) -> list[Tensor]:
        """Queries, keys, values and any sinks. The sinks are about as large as the log-sum-exp that they join."""
        inputs = [self._random((case.segments.shape[1], *each.shape[1:]), each.dtype) for each in self._like]
        options, size = self._attention.options, inputs[0].shape[-1]
        inputs[0] *= case.spread / ((options.get("scaling") or size**-0.5) * size**0.5)
        if (sinks := options.get("s_aux")) is not None:
            inputs.append(self._random(sinks.shape, sinks.dtype) + 2 + 2 * case.spread)
        return [each.requires_grad_() for each in inputs]

    def _options(self, inputs: Sequence[Tensor], dropout: float) -> dict[str, Any]:
        return {**self._attention.options, "dropout": dropout} | ({"s_aux": inputs[3]} if inputs[3:] else {})

    def _by_kernel(self, case: _Case, inputs: Sequence[Tensor], dropout: float = 0.0) -> Tensor:
        bounds = Bounds.of(case.segments, self._attention.locality, self._name)
        attention = self._attention._replace(options=self._options(inputs, dropout))
        return run_kernel(self._name, attention, inputs[:3], bounds)

    def _by_loop(self, case: _Case, inputs: Sequence[Tensor], dropout: float = 0.0) -> Tensor:
        layer = self._attention.module
        # A model's own function reads the sinks from its layer.
        own = layer.named_parameters(recurse=False)
        sinks = {name: each for name, weight in own for each in inputs[3:] if weight.shape == each.shape}
        return self._plain(_Overridden(layer, **sinks), self._options(inputs, dropout), inputs[:3], case.checked)
