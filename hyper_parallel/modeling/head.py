"""The output layer at the targets only, a chunk of them at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.linear_head import LinearLogprobs, Tail

# Logits made at once. Fewer would pass over the weights too often for what a GPU can multiply.
_CPU_LOGITS, _GPU_LOGITS = 1 << 24, 1 << 28
_FEWEST_TARGETS = 64


def chunk_size(vocab_size: int, device: torch.device) -> int:
    return max((_CPU_LOGITS if device.type == "cpu" else _GPU_LOGITS) // vocab_size, _FEWEST_TARGETS)


def logprobs_from(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


class Scoring:
    """One call's wish for its targets' log-probabilities, or with `summed` for their sum.

    The output layer works them out, while a sharded model has its weights at hand, and gives the model one token's
    values to go on with. Those come back as the model's logits, through whatever wraps it.
    listed: the flat places that predict the targets, and their ids, where a place may predict several.
    each: the targets' values without their graph, also where only their sum is wanted.
    """

    def __init__(
        self, targets: torch.Tensor, summed: bool, tail: Tail | None, listed: tuple[torch.Tensor, ...] | None = None
    ) -> None:
        self.targets, self.summed, self.tail, self._listed = targets, summed, tail, listed
        self._values: torch.Tensor | None = None
        self.each = torch.empty(0)

    @torch.compiler.disable
    def run_head(self, head: Any, is_plain: bool, targets: torch.Tensor, forward: Any, hidden: torch.Tensor) -> Any:
        """In place of `head.forward`. `targets` are laid out as the model's input is, behind any virtual tokens."""
        if self.tail is None or any(hasattr(each, "device_mesh") for each in (hidden, getattr(head, "weight", None))):
            return forward(hidden)  # tensor parallelism has its own way with logits
        states, wanted = self._select(hidden, targets)
        with torch.no_grad():
            first = forward(hidden[:1, :1])
        size = chunk_size(first.shape[-1], hidden.device)
        if is_plain and torch.is_grad_enabled():
            layer = head.weight, head.bias
            self._values, first, self.each = LinearLogprobs.apply(
                states, *layer, wanted, self.tail, size, self.summed, first
            )
        else:
            run = partial(checkpoint, use_reentrant=False) if torch.is_grad_enabled() else lambda work, *a: work(*a)
            chunks = zip(states.split(size), wanted.split(size), strict=True) if len(wanted) else ()
            values = torch.cat([states[:0, 0].float(), *(run(_chunk, forward, self.tail, *each) for each in chunks)])
            self._values, self.each = values.sum() if self.summed else values, values.detach()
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
            self.each = values.detach()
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
