"""Copies of a micro-batch on the model's device."""

from typing import Any

import torch

from hyper_parallel.data.constants import PACKING_METADATA_FIELDS
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.delivery.host_copies import remember, upload, version_of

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
