"""What a context slice tells a model about the other slices of its micro-batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

_BY_INDEX = WeakTensorKeyDictionary()


@dataclass(frozen=True, eq=False)
class ContextSlices:
    """How a micro-batch is divided among `size` context ranks. Each rank works it out alone, and finds the same.

    It goes with the tensor `cp_token_index` and has no key of its own, so a model with its own kernels never meets it.
    A slice holds its rank's tokens in the order of their places, and may have added padding between samples.

    owners: the rank that holds each token of the flattened rows, or -1 for padding that none does.
    whole: the micro-batch's fields before they were sliced.
    """

    owners: np.ndarray
    rank: int
    size: int
    whole: Mapping[str, Any]

    def note(self, cp_token_index: torch.Tensor) -> None:
        _BY_INDEX[cp_token_index] = self

    @staticmethod
    def of(cp_token_index: torch.Tensor | None) -> "ContextSlices | None":
        """None for anything that `GetBatch` did not return, such as a copy."""
        return None if cp_token_index is None else _BY_INDEX.get(cp_token_index)
