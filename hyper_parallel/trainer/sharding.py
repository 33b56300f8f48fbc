"""`train.fsdp`: a model whose weights, gradients and moments are divided among the ranks by FSDP2."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.lora import has_adapter
from hyper_parallel.modeling.patch import decoder_layers


def shard_model(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Shard each decoder layer, and then the rest. Layers go to the device singly, so the model need not fit it."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    layers = decoder_layers(model)
    if not layers:
        logger.warning("train.fsdp finds no list of layers in the model, so each rank gathers all of it at once.")
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    assert isinstance(model, FSDPModule)
    # A rank's rows may hold no media, or reach no token of some expert.
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
    else:  # torch 2.11
        for module in (*layers, model):
            module.register_forward_hook(_start_gradients_at_zero, prepend=True)
    return model


def _start_gradients_at_zero(module: torch.nn.Module, _: Any, output: Any) -> None:
    """Give each gathered weight a gradient, used or not, so that all ranks reduce the same ones."""
    gathered = [weight for weight in module.parameters() if weight.requires_grad and not isinstance(weight, DTensor)]

    def fill(_: torch.Tensor) -> None:
        for weight in gathered:
            if weight.grad is None:
                weight.grad = weight.new_zeros(weight.shape)

    for leaf in tree_leaves(output):
        if torch.is_tensor(leaf) and leaf.requires_grad:
            leaf.register_hook(fill)


def is_sharded(model: torch.nn.Module | None) -> bool:
    return isinstance(model, FSDPModule)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor. It is a collective if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def saved_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What a checkpoint holds of a model: its state dict, or only its adapter's weights if it has one."""
    weights = model.state_dict(keep_vars=True)
    return {name: weight for name, weight in weights.items() if weight.requires_grad} if has_adapter(model) else weights


def whole_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`saved_weights` on rank 0's CPU, with tied weights still one tensor, and empty on other ranks. Collective."""
    weights, gathered = {}, {}
    for name, tensor in saved_weights(model).items():
        if tensor not in gathered:
            found = whole(tensor.detach())
            gathered[tensor] = found.cpu() if dist.get_rank() == 0 else torch.empty(0)
        if dist.get_rank() == 0:
            weights[name] = gathered[tensor]
    return weights
