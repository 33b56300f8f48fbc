"""The collectives among context ranks, with their gradients.

Autograd runs a graph's nodes in the reverse of the order they were made in. So ranks that make the same collectives in
the forward pass, and use each one's result, make the same ones in the backward pass too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.modeling.segments import moved


class _Collective(torch.autograd.Function):
    """A linear collective, whose gradient goes through its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, run: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return run(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


class ContextGroup:
    """A process group of context ranks. A copy of a model shares it, and a pickled model has none."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def __deepcopy__(self, memo: Any) -> "ContextGroup":
        return self

    def __reduce__(self) -> Any:
        return type(None), ()

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send consecutive rows to each rank, as many as `sent` says, and return those that arrive, by rank."""
        return _Collective.apply(rows, partial(self._swap, sent, received), partial(self._swap, received, sent))

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. Each rank's part gets the gradients of all ranks' losses."""
        return _Collective.apply(tensor, self._sum, self._sum)

    def _swap(self, sent: list[int], received: list[int], rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group)
        return arrived

    def _sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total


@dataclass(frozen=True, eq=False)
class Exchange:
    """Gives a rank the tokens of other slices that its own depend on, beside its own, in the order of their places.

    leaving: this rank's tokens that others need, by rank. `sent` and `received` count the tokens for each rank.
    order: where each token of the result lies among this rank's tokens followed by those that arrive.
    own: where each of this rank's tokens lies in the result.
    load: the most tokens that any rank receives, over an even share of the micro-batch.
    """

    group: ContextGroup
    leaving: Tensor
    sent: list[int]
    received: list[int]
    order: Tensor
    own: Tensor
    load: float

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """One collective, for tensors of one dtype whose first dimension is this rank's tokens."""
        leaving, order = (moved(each, tensors[0].device) for each in (self.leaving, self.order))
        widths = [each[0].numel() for each in tensors]
        parts = [
            each.index_select(0, leaving).reshape(len(leaving), width)
            for each, width in zip(tensors, widths, strict=True)
        ]
        arrived = self.group.all_to_all(torch.cat(parts, 1), self.sent, self.received).split(widths, 1)
        return [
            torch.cat([each, more.reshape(len(more), *each.shape[1:])]).index_select(0, order)
            for each, more in zip(tensors, arrived, strict=True)
        ]

    def repeat_in_backward(self, tensors: Sequence[Tensor], results: Sequence[Tensor], output: Tensor) -> None:
        """Free the memory of a call's `results`, and fill it again when the backward pass reaches `output`."""
        # A checkpoint or an offloader already decides what is kept.
        if not output.requires_grad or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            return
        held = [(each.detach(), result.untyped_storage()) for each, result in zip(tensors, results, strict=True)]
        for _, storage in held:
            storage.resize_(0)

        def fill(_: Tensor) -> None:
            for (_, storage), result in zip(held, self(*(each for each, _ in held)) if held else (), strict=True):
                storage.resize_(result.untyped_storage().nbytes()).copy_(result.untyped_storage())
            held.clear()

        output.register_hook(fill)
