"""A model's probe: its modules and code, with random float32 weights that take next to no memory or time.

A proof on the probe is the same on every rank, needs no weights, and is not fooled by weights that hide a leak, such as
zeros. Large matrices are overlapping views of a short vector, and are multiplied at a low rank.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from hyper_parallel.modeling.attention import plain_implementation
from hyper_parallel.modeling.patch import ForwardPatch, is_fully_sharded, is_pretrained, unwrap

_LARGE = 1 << 16
_RANK = 32
# The chunk of a state-space layer. Triton kernels take no smaller one than the second.
_CHUNK, _GPU_CHUNK = 8, 64
# In a longer list of layers, only the first of each kind runs.
_FEW_LAYERS = 8
# The hooks and wrappers of these packages move or gather weights, and change no value.
_WEIGHT_MOVERS = ("torch.distributed", "accelerate", "deepspeed")
# Where accelerate keeps a `forward` that it has wrapped.
_WRAPPED_FORWARDS = ("_old_forward", "_original_forward")
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, torch.mm)


def make_probe_model(model: torch.nn.Module, device: torch.device, seed: int, thin: bool) -> torch.nn.Module:
    """The probe is in eval mode. With `thin`, it skips each layer that is of the same kind as an earlier one."""
    probe = _Copier(device, seed).copy(model, None)
    for module in probe.modules():
        if isinstance(vars(module).get("chunk_size"), int):  # a state-space layer pads the shortest sample to this
            vars(module)["chunk_size"] = min(vars(module)["chunk_size"], _CHUNK if device.type == "cpu" else _GPU_CHUNK)
    for layers in probe.modules() if thin else ():
        if isinstance(layers, torch.nn.ModuleList) and len(layers) > _FEW_LAYERS:
            _skip_repeated_layers(layers)
    return probe


def make_probe_layer(layer: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """The probe of one layer, with all of that layer's sizes."""
    return _Copier(device, seed=0).copy(layer, None)


class _Copier:
    """Copies modules without calling their constructors, and gives the copies random weights."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(seed)
        self._copies: dict[int, Any] = {}

    def copy(self, module: Any, owner: Any) -> Any:
        module = unwrap(module)
        if id(module) in self._copies:
            return self._copies[id(module)]
        if _is_quantised_linear(module):
            module = torch.nn.Linear(module.in_features, module.out_features, device="meta")
            self._copies[-id(module)] = module  # kept alive, so that its id is not used again
        kind = type(module).__mro__[2] if is_fully_sharded(module) else type(module)
        probe: Any = object.__new__(kind)
        self._copies[id(module)] = probe
        own = vars(probe)
        own |= vars(module)
        ForwardPatch.strip(own)
        if any(own.pop(name, None) is not None for name in _WRAPPED_FORWARDS):
            own.pop("forward", None)
        own |= {"training": False, "_compiled_call_impl": None}
        owner = probe if is_pretrained(module) else owner
        for name, value in list(own.items()):
            if name != "_modules":
                own[name] = self._attribute(name, value, module, probe)
        self._fill_tensors(probe, owner)
        own["_modules"] = {}
        for name, child in module._modules.items():
            own["_modules"][name] = None if child is None else self.copy(child, owner)
        return probe

    def _attribute(self, name: str, value: Any, module: Any, probe: Any) -> Any:
        if name.endswith("_hooks") and isinstance(value, dict):
            return OrderedDict((key, hook) for key, hook in value.items() if not _only_moves_weights(hook))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, probe)
        if hasattr(type(value), "_attn_implementation"):
            config = copy.deepcopy(value, self._copies)
            if is_pretrained(module):
                config._attn_implementation_internal = (
                    plain_implementation(module, config) or config._attn_implementation
                )
                config._experts_implementation_internal = "eager"
            return config
        if torch.is_tensor(value) and not value.is_meta:
            return self._moved(value)
        return copy.copy(value) if isinstance(value, dict | set | list) else value

    def _fill_tensors(self, probe: Any, owner: Any) -> None:
        weights, buffers = dict(probe._parameters), probe._buffers
        empty = [name for name, buffer in buffers.items() if buffer is not None and buffer.is_meta]
        for name, buffer in buffers.items():
            if buffer is not None:
                buffers[name] = self._moved(torch.ones_like(buffer, device="cpu") if name in empty else buffer)
        if empty and owner is not None:
            # transformers sets buffers with the weights, which it cannot reach from here.
            probe._modules = {}
            probe._parameters |= {
                name: torch.nn.Parameter(torch.empty(each.shape, device="meta"))
                for name, each in weights.items()
                if each is not None
            }
            with suppress(AttributeError):
                owner._init_weights(probe)
        for name, weight in weights.items():
            if weight is not None and id(weight) not in self._copies:
                shape = getattr(weight, "ds_shape", weight.shape)
                values = self._random(name, shape) if weight.is_floating_point() else self._moved(weight)
                self._copies[id(weight)] = torch.nn.Parameter(values, requires_grad=False)
            probe._parameters[name] = None if weight is None else self._copies[id(weight)]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self._device, torch.float32 if tensor.is_floating_point() else None, copy=True)

    def _random(self, name: str, shape: torch.Size) -> torch.Tensor:
        is_large = math.prod(shape) > _LARGE and len(shape) > 1
        noise = torch.randn([sum(shape)] if is_large else shape, generator=self._generator, device="cpu")
        if len(shape) > 1:
            noise /= math.sqrt(shape[-1])
        else:
            noise = noise / 8 + ("bias" not in name)
        noise = noise.to(self._device, torch.float32)
        return noise.as_strided(shape, [1] * len(shape)) if is_large else noise


def _is_quantised_linear(module: torch.nn.Module) -> bool:
    if not hasattr(module, "in_features"):
        return False
    # bitsandbytes can store its 4-bit weights in a tensor of any type, and FSDP needs a floating one.
    if "quant_storage" in vars(module):
        return True
    stored = (each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None)
    return any(each.ndim > 1 and (each.itemsize == 1 or not each.is_floating_point()) for each in stored)


def _only_moves_weights(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_WEIGHT_MOVERS)


def _skip_repeated_layers(layers: torch.nn.ModuleList) -> None:
    last_outputs: dict[Any, list[Any]] = {}
    for number, layer in enumerate(layers):
        kind = _layer_kind(layer, number)
        if kind in last_outputs:
            layer.forward = partial(_skip, last_outputs[kind])
        else:
            layer.register_forward_hook(partial(_keep_output, last_outputs.setdefault(kind, [])))


def _layer_kind(layer: torch.nn.Module, number: int) -> Any:
    """Everything but its number that could make the layer act unlike another."""
    kinds = []
    for module in layer.modules():
        own = vars(module)
        settings = [
            (name, value)
            for name, value in own.items()
            if isinstance(value, bool | int | str | None) and not (type(value) is int and "layer" in name)
        ]
        by_number = getattr(own.get("config"), "layer_types", None) or ()
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), own.get("forward")]
        kinds.append((type(module), *settings, *by_number[number : number + 1], *map(id, hooks)))
    return tuple(kinds)


def _keep_output(last: list[Any], module: Any, args: Any, output: Any) -> None:
    last[:] = [output]


def _skip(last: list[Any], *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    return (hidden, *last[0][1:]) if last and isinstance(last[0], tuple | list) else hidden


def _is_overlapping_view(tensor: Any) -> bool:
    return (
        torch.is_tensor(tensor)
        and tensor.ndim > 1
        and tensor.stride()[-2:] == (1, 1)
        and min(tensor.shape[-2:]) > _RANK
    )


class LowRankProducts(TorchFunctionMode):
    """In this mode, a probe's large matrices are multiplied as the product of their first rows and first columns.

    shifted: a `torch.arange` of this length gets much larger values, as if the row had begun long before.
    """

    shifted: int | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear and len(args) > 1 and _is_overlapping_view(weight := args[1]):
            narrow = linear(args[0], weight[:_RANK]) * math.sqrt(weight.shape[1] / _RANK)
            return linear(narrow, weight[:, :_RANK], *args[2:], **kwargs)
        if func in _PRODUCTS and len(args) == 2 and _is_overlapping_view(weight := args[1]):
            narrow = func(args[0], weight[..., :_RANK]) * weight.shape[-1] / math.sqrt(weight.shape[-2] * _RANK)
            return func(narrow, weight[..., :_RANK, :])
        result = func(*args, **kwargs)
        return result + (1 << 20) if func is torch.arange and len(result) == self.shifted else result
