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
_CHUNK = 8
# In a longer list of layers, only the first of each kind runs.
_FEW_LAYERS = 8
# Their hooks and wrappers move or gather weights, and change no value.
_PLUMBING = ("torch.distributed", "accelerate", "deepspeed")
_WRAPPED_FORWARDS = ("_old_forward", "_original_forward")
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, torch.mm)


def make_probe_model(model: torch.nn.Module, device: torch.device, seed: int, thin: bool) -> torch.nn.Module:
    """In eval mode. With `thin`, layers that repeat an earlier one's kind are passed over."""
    probe = _Copier(device, seed).copy(model, None)
    for layers in probe.modules() if thin else ():
        if isinstance(layers, torch.nn.ModuleList) and len(layers) > _FEW_LAYERS:
            _pass_over_repeats(layers)
    return probe


class _Copier:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(seed)
        self._made: dict[int, Any] = {}

    def copy(self, module: Any, owner: Any) -> Any:
        module = unwrap(module)
        if id(module) in self._made:
            return self._made[id(module)]
        stored = [*module._parameters.values(), *module._buffers.values()]
        if hasattr(module, "in_features") and any(each is not None and _is_quantised(each) for each in stored):
            module = torch.nn.Linear(module.in_features, module.out_features, device="meta")
            self._made[-id(module)] = module  # alive, so that its id is not used again
        kind = type(module).__mro__[2] if is_fully_sharded(module) else type(module)
        probe: Any = object.__new__(kind)
        self._made[id(module)] = probe
        own = vars(probe)
        own |= vars(module)
        ForwardPatch.strip(own)
        if any(own.pop(name, None) is not None for name in _WRAPPED_FORWARDS):
            own.pop("forward", None)
        own |= {"training": False, "_compiled_call_impl": None}
        if isinstance(own.get("chunk_size"), int):  # a state-space layer pads the shortest sample to this
            own["chunk_size"] = min(own["chunk_size"], _CHUNK)
        owner = probe if is_pretrained(module) else owner
        for name, value in list(own.items()):
            if name != "_modules":
                own[name] = self._attribute(name, value, module, probe)
        self._fill(probe, owner)
        own["_modules"] = {}
        for name, child in module._modules.items():
            own["_modules"][name] = None if child is None else self.copy(child, owner)
        return probe

    def _attribute(self, name: str, value: Any, module: Any, probe: Any) -> Any:
        if name.endswith("_hooks") and isinstance(value, dict):
            return OrderedDict((key, hook) for key, hook in value.items() if not _is_plumbing(hook))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, probe)
        if hasattr(type(value), "_attn_implementation"):
            config = copy.deepcopy(value, self._made)
            if is_pretrained(module):
                config._attn_implementation_internal = (
                    plain_implementation(module, config) or config._attn_implementation
                )
                config._experts_implementation_internal = "eager"
            return config
        if torch.is_tensor(value) and not value.is_meta:
            return self._moved(value)
        return copy.copy(value) if isinstance(value, dict | set | list) else value

    def _fill(self, probe: Any, owner: Any) -> None:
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
            if weight is not None and id(weight) not in self._made:
                shape = getattr(weight, "ds_shape", weight.shape)
                values = self._random(name, shape) if weight.is_floating_point() else self._moved(weight)
                self._made[id(weight)] = torch.nn.Parameter(values, requires_grad=False)
            probe._parameters[name] = None if weight is None else self._made[id(weight)]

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


def _is_quantised(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point())


def _is_plumbing(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_PLUMBING)


def _pass_over_repeats(layers: torch.nn.ModuleList) -> None:
    last_outputs: dict[Any, list[Any]] = {}
    for number, layer in enumerate(layers):
        kind = _kind(layer, number)
        if kind in last_outputs:
            layer.forward = partial(_pass_over, last_outputs[kind])
        else:
            layer.register_forward_hook(partial(_remember, last_outputs.setdefault(kind, [])))


def _kind(layer: torch.nn.Module, number: int) -> Any:
    """All that could make it act unlike another layer, but for its number."""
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


def _remember(last: list[Any], module: Any, args: Any, output: Any) -> None:
    last[:] = [output]


def _pass_over(last: list[Any], *args: Any, **kwargs: Any) -> Any:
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
    """Under it, a probe's large matrices are multiplied as the product of their first rows and first columns.

    shifted: a size of `torch.arange` whose values are moved far on, as if the row began long before.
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
