"""Packed, balanced, exactly resumable training batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hyper_parallel.batching.step import pack_step
    from hyper_parallel.distributed_data.packing import pack_lengths
    from hyper_parallel.modeling.loss import loss_share, sample_logprobs, target_logprobs
    from hyper_parallel.modeling.prepare import check_model, prepare_model
    from hyper_parallel.trainer.build import build_dataloader, compose_config

__all__ = [
    "build_dataloader",
    "check_model",
    "compose_config",
    "loss_share",
    "pack_lengths",
    "pack_step",
    "prepare_model",
    "sample_logprobs",
    "target_logprobs",
]

# Lazy, so that the packer alone costs neither torch nor Hydra.
_EXPORTS = {
    "build_dataloader": "hyper_parallel.trainer.build",
    "check_model": "hyper_parallel.modeling.prepare",
    "compose_config": "hyper_parallel.trainer.build",
    "pack_lengths": "hyper_parallel.distributed_data.packing",
    "loss_share": "hyper_parallel.modeling.loss",
    "pack_step": "hyper_parallel.batching.step",
    "sample_logprobs": "hyper_parallel.modeling.loss",
    "prepare_model": "hyper_parallel.modeling.prepare",
    "target_logprobs": "hyper_parallel.modeling.loss",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
