"""Device tensors that remember the CPU tensor they were copied from.

Reading a GPU tensor makes the host wait for all the work queued before it. A micro-batch starts on the CPU, so a step
finds its samples and targets in the CPU tensors (`on_host`), and sends what it derives from them with `upload`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary


class _HostCopy(NamedTuple):
    tensor: torch.Tensor
    versions: tuple[int | None, int | None]


_HOST_COPIES = WeakTensorKeyDictionary()


def version_of(tensor: torch.Tensor) -> int | None:
    """What changes when the tensor is written to. One made under `inference_mode` does not tell, and has None."""
    return None if tensor.is_inference() else tensor._version


def remember(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Record that `copy` holds the values of the CPU tensor `original`, for as long as `copy` lives. Returns `copy`."""
    if original.is_cpu and not copy.is_cpu:
        _HOST_COPIES[copy] = _HostCopy(original, (version_of(copy), version_of(original)))
    return copy


def host_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same values on the CPU, if they are known: the tensor is there, or neither copy has been written to."""
    if tensor.is_cpu:
        return tensor
    known = _HOST_COPIES.get(tensor)
    if known is None or None in known.versions:
        return None
    return known.tensor if known.versions == (version_of(tensor), version_of(known.tensor)) else None


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values on the CPU, for reading only. It waits for the device only if the tensor has no `host_copy`."""
    known = host_copy(tensor)
    return tensor.cpu() if known is None else known


def upload(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """CPU values on `device`, without waiting for it. The result has them as its `host_copy`."""
    with torch.inference_mode(False):
        original = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        if device.type == "cpu":
            return original
        if device.type == "cuda":
            # Only a copy from pinned memory is sure not to wait. Pinning opens a context on the current GPU.
            with torch.cuda.device(device):
                original = original.contiguous().pin_memory()
        return remember(original.to(device, non_blocking=True), original)
