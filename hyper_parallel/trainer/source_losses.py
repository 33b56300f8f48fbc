"""The loss of each source of a blend."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hyper_parallel.trainer.launch.ranks import add_up


class SourceLosses:
    """Adds up micro-batches that have provenance, on their device."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._sums: Any = 0

    def add(self, logprobs: torch.Tensor, loss_inputs: Mapping[str, Any]) -> None:
        if "sample_source" in loss_inputs and len(self.names) > 1:
            sources = loss_inputs["sample_source"][loss_inputs["target_sample"]].to(logprobs.device)
            values = torch.stack([-logprobs.detach().float(), torch.ones_like(logprobs, dtype=torch.float32)])
            self._sums = self._sums + values.new_zeros(2, len(self.names)).index_add(1, sources, values)

    def means(self, prefix: str) -> dict[str, float]:
        """Over all ranks, for the sources that had a target. Collective."""
        if not torch.is_tensor(self._sums):
            return {}
        sums = add_up(*self._sums.flatten().tolist())
        counted = zip(self.names, sums, sums[len(self.names) :], strict=False)
        return {f"{prefix}/{name}": total / count for name, total, count in counted if count}
