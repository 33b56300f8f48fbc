"""Replaces one module's `forward`, and finds a model and its parts inside the wrappers around it."""

import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

# Each wrapper's class and the attribute that holds the model, by the Python module, which is never imported for this.
_WRAPPERS = {
    "torch.nn.parallel.distributed": ("DistributedDataParallel", "module"),
    "torch.distributed.fsdp.fully_sharded_data_parallel": ("FullyShardedDataParallel", "module"),
    "torch._dynamo.eval_frame": ("OptimizedModule", "_orig_mod"),
    "deepspeed.runtime.engine": ("DeepSpeedEngine", "module"),
}
_ATTRIBUTE = "_hyper_parallel_patch"


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def unwrap(model: Any) -> Any:
    """The model inside DDP, FSDP, DeepSpeed and `torch.compile`."""
    for module, (name, inner) in _WRAPPERS.items():
        if _is(model, module, name):
            return unwrap(getattr(model, inner))
    return model


def is_pretrained(module: Any) -> bool:
    """Whether it is a transformers model."""
    return _is(module, "transformers.modeling_utils", "PreTrainedModel")


def is_fully_sharded(module: Any) -> bool:
    return _is(module, "torch.distributed.fsdp", "FSDPModule")


def gathers_weights(module: torch.nn.Module) -> bool:
    """Whether calling its `forward` starts a collective."""
    inner = list(module.modules())[1:]
    sharded = (
        is_fully_sharded(each) or _is(each, "torch.distributed.fsdp", "FullyShardedDataParallel") for each in inner
    )
    return any(sharded) or any(hasattr(weight, "ds_id") for weight in module.parameters())


class ForwardPatch:
    """Calls `run(forward, ...)` while that is set, and is the module's own `forward` otherwise.

    Unlike a hook, it also serves callers that skip `__call__`, as PEFT does. It is copied and pickled with its module.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        self.run: Callable[..., Any] | None = None

    @classmethod
    def on(cls, module: torch.nn.Module) -> "ForwardPatch":
        """The module's patch, which is put in place if there is none."""
        patch = cls.found_on(module)
        if patch is None or patch.is_bypassed:
            vars(module)["forward"] = vars(module)[_ATTRIBUTE] = cls(module)
        return vars(module)[_ATTRIBUTE]

    @staticmethod
    def found_on(module: Any) -> "ForwardPatch | None":
        return vars(module).get(_ATTRIBUTE)

    @property
    def is_bypassed(self) -> bool:
        """Whether another method has taken its place, as Liger's does. A wrapper such as accelerate's keeps it."""
        forward = vars(self.module).get("forward")
        return isinstance(forward, MethodType) and inspect.unwrap(forward, stop=lambda each: each is self) is not self

    @staticmethod
    def strip(attributes: dict[str, Any]) -> None:
        """Take the patch out of a copy of a module's attributes."""
        patch: Any = attributes.pop(_ATTRIBUTE, None)
        if patch is None:
            return
        replaced = patch.replaced
        if attributes.get("forward") is patch:
            del attributes["forward"]
            attributes |= {"forward": replaced} if replaced else {}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`, whose signature `generate` and the Trainer read."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.run is not None:
            return self.run(self._forward, *args, **kwargs)
        return self._forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def language_model(model: torch.nn.Module) -> Any:
    """The outermost transformers model in it, if any."""
    return next(filter(is_pretrained, model.modules()), None)


def decoder_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The decoder's list of layers with the most weights. Every rank calls these once for each micro-batch."""
    inner = language_model(model)
    decoder = model if inner is None else inner.get_decoder()
    lists = [each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=()))


def text_configs(model: Any) -> list[Any]:
    """The config objects that the decoder's layers and masks read."""
    if model is None:
        return []
    text = model.config.get_text_config()
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in (text, *held) if type(config) is type(text)}.values())
