"""Runs a model on packed rows in a given form. Between such calls the model is as it was.

Attention and the output layer stay outside `torch.compile`'s graphs, so that new lengths compile nothing again. Under
`rows` the input's shape varies, which compiles once more, for dynamic shapes.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from hyper_parallel.modeling.attention import switch_off, switch_on
from hyper_parallel.modeling.auxiliary import rescale_auxiliary_loss
from hyper_parallel.modeling.head import Scoring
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

_CACHES = ("cache", "past_key_values", "cache_params")


class PackedForward:
    """Takes over `model.forward`. With `watches` it also does so for direct calls with packed rows.

    scoring: set by the loss for the one call that follows.
    """

    def __init__(self, model: torch.nn.Module, form: Form, watches: bool) -> None:
        self.model, self.form, self.watches = model, form, watches
        self.inner = language_model(model)
        self.configs = text_configs(self.inner)
        self.scoring: Scoring | None = None
        self._sequence_layers, self._rotaries = (
            [ForwardPatch.on(module) for module in model.modules() if isinstance(module, kinds)]
            for kinds in (form.sequence_layers, form.rotaries)
        )
        self._trains = self._is_set_up = self._is_paused = False
        # A model inside this one may be prepared too, and must leave this one's calls alone.
        inside = list(model.modules())[1:]
        self._inside = [module for module in inside if is_pretrained(module) or PackedForward.found_on(module)]
        if (earlier := PackedForward.found_on(model)) is not None:
            earlier.release()
        ForwardPatch.on(model).run = self

    @staticmethod
    def found_on(model: Any) -> "PackedForward | None":
        patch = ForwardPatch.found_on(model)
        return patch.run if patch is not None and isinstance(patch.run, PackedForward) else None

    def release(self) -> None:
        self._set_up(None)
        ForwardPatch.on(self.model).run = None

    def __call__(self, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        if self._is_paused:
            return forward(*args, **inputs)
        may_be_packed = self.watches and inputs.get("position_ids") is not None and len(args) <= 1
        if self.scoring is None and not (may_be_packed and all(inputs.get(name) is None for name in _CACHES)):
            if self._is_set_up:  # by a backward pass that failed
                self._set_up(None)
            output = forward(*args, **inputs)
            return self._finish(output, None) if self._trains and torch.is_grad_enabled() else output
        call = self._begin(args, inputs)
        try:
            output = forward(*call.args, **call.inputs)
        finally:
            self._end(call)
        return self._finish(output, call)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> PackedCall:
        scoring, self.scoring = self.scoring, None
        call = PackedCall(self.model, self.inner, self.form, args, inputs, None if scoring is None else scoring.targets)
        if scoring is not None and scoring.tail is not None:
            head = unwrap(self.inner.get_output_embeddings())
            call.head = ForwardPatch.on(head)
            is_plain = type(head).forward is torch.nn.Linear.forward and call.head.replaced is None
            call.head.run = partial(scoring.run_head, head, is_plain, call.targets)
        self._set_up(call.segments)
        self._pause_inside(True)
        return call

    @torch.compiler.disable
    def _end(self, call: PackedCall) -> None:
        self._set_up(None)
        self._pause_inside(False)
        if call.head is not None:
            call.head.run = None

    def _pause_inside(self, is_paused: bool) -> None:
        for packed_forward in filter(None, map(PackedForward.found_on, self._inside)):
            packed_forward._is_paused = is_paused

    @torch.compiler.disable
    def _finish(self, output: Any, call: PackedCall | None) -> Any:
        # A user's own class of output holds its tensors as attributes.
        is_tree = isinstance(output, torch.Tensor | tuple | list | dict)
        values = output if is_tree else getattr(output, "__dict__", {})
        if call is not None:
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
                leaf.register_hook(partial(self._before_backward, None if call is None else call.segments))
                self._trains = True
        return output

    def _before_backward(self, segments: Segments | None, _: torch.Tensor) -> None:
        self._set_up(segments)
        torch.autograd.Variable._execution_engine.queue_callback(partial(self._set_up, None))

    @torch.compiler.disable
    def _set_up(self, segments: Segments | None) -> None:
        self._is_set_up = segments is not None
        for config in self.configs if self.form.kind == "samples" else ():
            switch_off(config) if segments is None else switch_on(self.inner, config, segments)
        for patch in self._sequence_layers:
            patch.run = None if segments is None else partial(run_by_sample, segments, gathers_weights(patch.module))
        for patch in self._rotaries:
            patch.run = None if segments is None else partial(rotate_by_sample, segments)
