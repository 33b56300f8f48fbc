"""The losses that a run reports beside its training loss: on the validation set, and for each source of a blend."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hyper_parallel.batching.get_batch import loss_items
from hyper_parallel.trainer.launch.ranks import add_up


@torch.no_grad()
def validation_loss(loader: Any, share: Callable[[Any, Any], torch.Tensor], steps: int | None = None) -> float | None:
    """The mean loss of the targets in a loader's first `steps` steps, over all ranks; None if they hold none."""
    total: Any = 0.0
    count = 0.0
    for batch in itertools.islice(loader, None if steps is None else steps * loader.micro_batches_per_step):
        model_inputs, loss_inputs = loader.get_batch(batch)
        own, in_step = loss_items(loss_inputs, loader.cp_size)
        total, count = total + share(model_inputs, loss_inputs).double() * in_step, count + own
    total, targets = add_up(float(total), count)
    return total / targets if targets else None


class SourceLosses:
    """Sums the losses of each source over micro-batches that have provenance, without leaving their device."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._sums: Any = 0

    def add(self, logprobs: torch.Tensor, loss_inputs: Mapping[str, Any]) -> None:
        if "sample_source" in loss_inputs and len(self.names) > 1:
            sources = loss_inputs["sample_source"][loss_inputs["target_sample"]].to(logprobs.device)
            values = torch.stack([-logprobs.detach().float(), torch.ones_like(logprobs, dtype=torch.float32)])
            self._sums = self._sums + values.new_zeros(2, len(self.names)).index_add(1, sources, values)

    def means(self, prefix: str) -> dict[str, float]:
        """The mean loss over all ranks, for each source that had a target. Collective."""
        if not torch.is_tensor(self._sums):
            return {}
        sums = add_up(*self._sums.flatten().tolist())
        counted = zip(self.names, sums, sums[len(self.names) :], strict=False)
        return {f"{prefix}/{name}": total / count for name, total, count in counted if count}
