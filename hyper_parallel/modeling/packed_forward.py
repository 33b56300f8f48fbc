"""Runs a model on packed rows in a given form. Between such calls the model is as it was.

Everything that reads the samples' lengths stays outside `torch.compile`'s graphs, so that new lengths compile nothing
again. Under `rows` the input's shape varies, which compiles once more, for dynamic shapes.

`torch._disable_dynamo` is `torch.compiler.disable` without the seconds that importing the compiler takes.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from hyper_parallel.modeling import kernel_choice
from hyper_parallel.modeling.attention import KernelUse, length_class, switch_off, switch_on
from hyper_parallel.modeling.attention_kernels import compiled
from hyper_parallel.modeling.auxiliary import rescale_auxiliary_loss, restore_auxiliary_loss
from hyper_parallel.modeling.context_group import ContextGroup
from hyper_parallel.modeling.context_media import encoding_once
from hyper_parallel.modeling.head import LogprobsRequest
from hyper_parallel.modeling.kernel_choice import autocast_type, choices_in
from hyper_parallel.modeling.packed_call import Form, PackedCall
from hyper_parallel.modeling.patch import (
    ForwardPatch,
    gathers_weights,
    is_pretrained,
    language_model,
    text_configs,
    unwrap,
)
from hyper_parallel.modeling.segments import Segments
from hyper_parallel.modeling.sequence_layers import rotate_by_sample, run_by_sample

_WINDOWS = ("sliding_window", "attention_chunk_size")
CACHES = ("cache", "past_key_values", "cache_params")


class _Setup(NamedTuple):
    """How the layers run in one call, and again when a checkpoint repeats them. The default leaves them as they are."""

    segments: Segments | None = None
    kernels: KernelUse = KernelUse()
    is_compiled: bool = False


def _is_sharded(model: torch.nn.Module) -> bool:
    return gathers_weights(model) or any(hasattr(weight, "device_mesh") for weight in model.parameters())


def _outermost(module: torch.nn.Module, kinds: tuple[type, ...]) -> list[torch.nn.Module]:
    """The modules of these classes that lie in no other such module, which has kept the samples apart for them."""
    if isinstance(module, kinds):
        return [module]
    return [found for child in module.children() for found in _outermost(child, kinds)]


def _call_layer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


_call_uncompiled = torch._disable_dynamo(_call_layer)


def _run_experts(experts: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Experts whose weights are not bfloat16 run between the layer's graphs."""
    call = _call_layer if next(experts.parameters()).dtype == torch.bfloat16 else _call_uncompiled
    return call(forward, *args, **kwargs)


def _run_compiled(layer: Any, call: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint stays outside the graph. Inside, one graph break would leave the whole layer uncompiled."""
    checkpoint: Any = vars(layer).get("_gradient_checkpointing_func")
    # Older versions of transformers put the checkpoint in `__call__`, and newer ones in `forward`.
    is_in_forward = checkpoint is not None and type(layer).__call__ is torch.nn.Module.__call__
    if not (is_in_forward and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return call(forward, *args, **kwargs)
    layer._gradient_checkpointing_func = lambda function, *inputs: checkpoint(partial(call, function), *inputs)
    try:
        return forward(*args, **kwargs)
    finally:
        layer._gradient_checkpointing_func = checkpoint


class PackedForward:
    """Takes over `model.forward` for the calls that the loss makes.

    watches: whether it also takes over direct calls with packed rows.
    fused: whether layers may get fused kernels.
    cp_group: the ranks that hold the other slices of a micro-batch.
    request: set by the loss, for the one call that follows.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        form: Form,
        watches: bool,
        fused: bool = True,
        cp_group: ContextGroup | None = None,
    ) -> None:
        self.model, self.form, self.watches, self._fused, self.cp_group = model, form, watches, fused, cp_group
        self.inner = language_model(model)
        self.configs = text_configs(self.inner)
        self.request: LogprobsRequest | None = None
        self._sequence_layers = list(map(ForwardPatch.on, _outermost(model, form.sequence_layers)))
        self._rotaries = list(map(ForwardPatch.on, _outermost(model, form.rotaries)))
        self._trains = self._is_paused = False
        self._setup = _Setup()
        self._compiled_layers: list[ForwardPatch] = []
        self._compiled: Any = None
        self._modes: set[Hashable] = set()
        self._experts: list[ForwardPatch] = []
        self._kernels_by_kind: dict[Hashable, frozenset[str]] = {}
        # A model inside this one may be prepared too, and must leave this one's calls alone.
        inside = list(model.modules())[1:]
        self._inside = [module for module in inside if is_pretrained(module) or PackedForward.found_on(module)]
        if (earlier := PackedForward.found_on(model)) is not None:
            earlier.release()
        self._patch = ForwardPatch.on(model)
        self._patch.run = self

    @staticmethod
    def found_on(model: Any) -> "PackedForward | None":
        patch = ForwardPatch.found_on(model)
        return patch.run if patch is not None and isinstance(patch.run, PackedForward) else None

    @property
    def is_in_place(self) -> bool:
        return not self._patch.is_bypassed

    def release(self) -> None:
        self._set_up(_Setup())
        self._patch.run = None

    def compile(self, layers: list[torch.nn.Module], options: Mapping[str, Any]) -> None:
        """The layers share their graphs, since one function calls them all."""
        self._compiled_layers = list(map(ForwardPatch.on, layers))
        self._compiled = compiled(_call_layer, **options)
        # Before it had this operator, transformers' backward pass for experts in other types than bfloat16 read values.
        if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
            inside = (module for layer in layers for module in layer.modules())
            self._experts = [ForwardPatch.on(module) for module in inside if hasattr(module, "_apply_gate")]

    def __call__(self, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        if self._is_paused:
            return forward(*args, **inputs)
        may_be_packed = self.watches and inputs.get("position_ids") is not None and len(args) <= 1
        if self.request is None and not (may_be_packed and all(inputs.get(name) is None for name in CACHES)):
            if self._setup.segments is not None or self._setup.is_compiled:  # left by a backward pass that failed
                self._set_up(_Setup())
            output = forward(*args, **inputs)
            return self._finish(output, None, _Setup()) if self._trains and torch.is_grad_enabled() else output
        call = self._begin(args, inputs)
        try:
            setup, kind = self._choose_setup(forward, call)
            with nullcontext() if call.context is None else encoding_once(self.inner, call.context):
                output = forward(*call.args, **call.inputs)
        finally:
            self._end(call)
        if kind is not None:
            self._note_kernels(kind)
        return self._finish(output, call, setup)

    @torch._disable_dynamo
    def _begin(self, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> PackedCall:
        request, self.request = self.request, None
        targets = None if request is None else request.targets
        call = PackedCall(self.model, self.inner, self.form, args, inputs, targets, self.cp_group)
        if request is not None and request.transform is not None:
            head = unwrap(self.inner.get_output_embeddings())
            call.head = ForwardPatch.on(head)
            is_plain = type(head).forward is torch.nn.Linear.forward and call.head.replaced is None
            call.head.run = partial(request.run_head, head, is_plain, call.targets)
        self._pause_inside(call.is_scored or call.segments is not None)  # a padded batch is the backbone's to repack
        return call

    @torch._disable_dynamo
    def _choose_setup(self, forward: Callable[..., Any], call: PackedCall) -> tuple[_Setup, Hashable]:
        """Set the layers up for the call. Also returns its kind if it is the one that chooses that kind's kernels.

        A trial cannot be traced. So a new kind of call is first rehearsed uncompiled, and the call that counts is
        compiled like every later one, with the same rounding and dropout.
        """
        kind, setup = self._kind_of(call), _Setup(call.segments, KernelUse(self._fused))
        mode = self.model.training, torch.is_autocast_enabled("cuda")
        is_new_on_every_rank = call.is_scored and mode not in self._modes
        self._modes.add(mode)
        if kind is not None and kind not in self._kernels_by_kind:
            self._set_up(setup)
            # In a sharded model the rehearsal runs collectives, and other ranks may have met this kind before.
            if not is_new_on_every_rank and _is_sharded(self.model):
                return setup, kind
            device = call.segments.device
            with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                forward(*call.args, **call.inputs)
            self._note_kernels(kind)
        traced = frozenset() if kind is None else self._kernels_by_kind[kind]
        setup = _Setup(call.segments, KernelUse(self._fused, traced), is_compiled=self._compiled is not None)
        self._set_up(setup)
        return setup, None

    def _kind_of(self, call: PackedCall) -> Hashable:
        """What may make a layer ask for another kernel. None if no kernel is traced into a compiled layer."""
        segments = call.segments
        has_kernels = segments is not None and segments.device.type in kernel_choice.DEVICES
        if self._compiled is None or self.form.kind != "samples" or not has_kernels or call.context is not None:
            return None
        windows = (getattr(config, name, None) for config in self.configs for name in _WINDOWS)
        are_local = tuple(size < length_class(segments.shape[1]) for size in windows if isinstance(size, int))
        return are_local, frozenset(call.inputs), segments.device, autocast_type(segments.device), self.model.training

    @torch._disable_dynamo
    def _note_kernels(self, kind: Hashable) -> None:
        self._kernels_by_kind[kind] = frozenset(each.kernel for _, each in choices_in(self.model) if each.kernel)

    @torch._disable_dynamo
    def _end(self, call: PackedCall) -> None:
        self._set_up(_Setup())
        self._pause_inside(False)
        if call.head is not None:
            call.head.run = None

    def _pause_inside(self, is_paused: bool) -> None:
        for packed_forward in filter(None, map(PackedForward.found_on, self._inside)):
            packed_forward._is_paused = is_paused

    @torch._disable_dynamo
    def _finish(self, output: Any, call: PackedCall | None, setup: _Setup) -> Any:
        # A user's own class of output holds its tensors as attributes.
        is_tree = isinstance(output, torch.Tensor | tuple | list | dict)
        values = output if is_tree else getattr(output, "__dict__", {})
        if call is not None:
            restore_auxiliary_loss(self.inner, output, call.segments, call.context)
            rescale_auxiliary_loss(self.inner, output, call.inputs, call.targets)
            moved = tree_map(call.put_back, values) if call.moves_tokens else values
            if is_tree:
                output = values = moved
            else:
                values.update(moved)
        # Checkpointed layers run again in the backward pass, perhaps after other calls. It enters this call's graph
        # through one of these tensors, and finishes a later call's graph before it begins an earlier one's.
        for leaf in tree_leaves(values):
            if torch.is_tensor(leaf) and leaf.grad_fn is not None:
                leaf.register_hook(partial(self._before_backward, setup))
                self._trains = True
        return output

    def _before_backward(self, setup: _Setup, _: torch.Tensor) -> None:
        self._set_up(setup)
        torch.autograd.Variable._execution_engine.queue_callback(partial(self._set_up, _Setup()))

    @torch._disable_dynamo
    def _set_up(self, setup: _Setup) -> None:
        self._setup, segments = setup, setup.segments
        for config in self.configs if self.form.kind == "samples" else ():
            switch_off(config) if segments is None else switch_on(self.inner, config, segments, setup.kernels)
        for patch in self._compiled_layers:
            patch.run = partial(_run_compiled, patch.module, self._compiled) if setup.is_compiled else None
        for patch in self._experts:
            patch.run = partial(_run_experts, patch.module) if setup.is_compiled else None
        # These come last, since a whole decoder layer may need each sample alone, and is then left uncompiled.
        for patch in self._sequence_layers:
            patch.run = None if segments is None else partial(run_by_sample, patch.module, segments, self._fused)
        for patch in self._rotaries:
            patch.run = None if segments is None else partial(rotate_by_sample, segments)
