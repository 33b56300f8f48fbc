"""Copies of a micro-batch on the model's device, which remember the CPU tensors they were made from.

Reading a GPU tensor makes the host wait for all the work queued before it. A micro-batch starts on the CPU, so a step
finds its samples and targets in the CPU tensors (`on_host`), and sends what it derives from them with `upload`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from hyper_parallel.data.constants import PACKING_METADATA_FIELDS
from hyper_parallel.data.errors import ConfigError

_CPU = torch.device("cpu")


def parse_device(device: Any) -> torch.device:
    """`auto` is the current CUDA device once this process has used CUDA, and the CPU until then."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"dataloader.device={device} must be auto or a torch device, such as cuda:0.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"dataloader.device={device}, but CUDA is not available.")
    return device


def resolve_device(device: Any) -> torch.device:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_initialized()):  # asked for every micro-batch
        return _CPU
    device = parse_device(device)
    # The current device belongs to a thread, so the prefetcher must be told which one is meant.
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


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


def _movable(batch: Any) -> dict[str, torch.Tensor]:
    """The packing metadata stays on the CPU, where reading it does not wait for the GPU."""
    items = batch.items() if isinstance(batch, dict) else ()
    return {key: value for key, value in items if torch.is_tensor(value) and key not in PACKING_METADATA_FIELDS}


def pin(batch: Any) -> None:
    """Replace the batch's tensors by copies in pinned memory."""
    if isinstance(batch, dict):
        batch.update({key: value.pin_memory() for key, value in _movable(batch).items()})


class Staged:
    """A micro-batch's tensors on their way to a GPU, on a side stream."""

    def __init__(self, batch: Any, stream: "torch.cuda.Stream") -> None:
        self.device = stream.device
        with torch.cuda.stream(stream):
            self._copies = {
                key: (value, version_of(value), value.pin_memory().to(self.device, non_blocking=True))
                for key, value in _movable(batch).items()
            }
            self._done = stream.record_event()

    def take(self, batch: Any) -> dict[str, torch.Tensor]:
        """The copies of those of the batch's tensors that the caller has neither replaced nor changed."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._done)
        copies, self._copies = self._copies, {}
        valid = {
            key: remember(copy, value)
            for key, (value, version, copy) in copies.items()
            if batch.get(key) is value and version is not None and version_of(value) == version
        }
        for copy in valid.values():
            copy.record_stream(stream)
        return valid


def to_device(batch: Any, device: torch.device, staged: Staged | None) -> Any:
    if device is _CPU or device.type == "cpu" or not isinstance(batch, dict):
        return batch
    ready = staged.take(batch) if staged is not None and staged.device == device else {}
    rest = {
        key: upload(value, device) if value.is_cpu else value.to(device, non_blocking=True)
        for key, value in _movable(batch).items()
        if key not in ready
    }
    return {**batch, **ready, **rest}
