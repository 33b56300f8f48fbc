"""Attention within each sample, as an implementation and a mask that transformers can be given by name."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling import kernel_choice
from hyper_parallel.modeling.attention_kernels import (
    FLEX,
    Attention,
    Bounds,
    Locality,
    candidates,
    is_flash,
    run_kernel,
    with_copied_keys,
)
from hyper_parallel.modeling.attention_trial import try_kernel
from hyper_parallel.modeling.context import TOKEN_TYPES, Reach
from hyper_parallel.modeling.kernel_choice import autocast_type, choice_of, choose
from hyper_parallel.modeling.segments import OFFSETS, Segments, computed_once, moved

NAME = "hyper_parallel"
# Options of a layer that describe the whole micro-batch, and so no sample of it.
_MICRO_BATCH_OPTIONS = ("position_ids", *OFFSETS, *TOKEN_TYPES)
# A decoder layer keeps about 16 values for each value of its queries. Where the keys and values from other context
# ranks would add more than this many, the backward pass fetches them again.
_MOST_KEPT = 2


class KernelUse(NamedTuple):
    """Whether fused kernels may run in a forward pass, and which of them are traced into compiled layers."""

    allowed: bool = True
    traced: frozenset[str] = frozenset()


class AttentionSwitch(NamedTuple):
    """What holds for a config while its attention is switched to ours.

    own: the implementation that the config named.
    plain: whichever of `sdpa` and `eager` gives the same result as that one.
    """

    config: Any
    own: str
    plain: str
    segments: Segments
    kernels: KernelUse


_switched: dict[int, AttentionSwitch] = {}


def plain_implementation(model: Any, config: Any) -> str | None:
    """`sdpa` or `eager`, or None for an implementation that is not transformers' own, which may do anything."""
    own = config._attn_implementation or "eager"
    if own in ("sdpa", "eager"):
        return own
    if not is_flash(own) and own != "flex_attention":
        return None
    return "sdpa" if model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None) else "eager"


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)


def switch_on(model: Any, config: Any, segments: Segments, kernels: KernelUse) -> None:
    """Switch this config alone. Its own setter would switch the configs of the media encoders too."""
    _register()
    switch_off(config)
    own, plain = config._attn_implementation, plain_implementation(model, config)
    if plain is None:
        raise ConfigError(f"The model's attention became {own} after it was prepared. Call hp.prepare_model again.")
    _switched[id(config)] = AttentionSwitch(config, own, plain, segments, kernels)
    config._attn_implementation_internal = NAME


def switch_off(config: Any) -> None:
    if (switch := _switched.pop(id(config), None)) is not None:
        config._attn_implementation_internal = switch.own


def _attention_function(name: str, module: Any) -> Callable[..., Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name]
    # Each model's file has its own eager function, with that model's sinks or soft cap.
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(names["eager_attention_forward"] for names in files if "eager_attention_forward" in names)


def _mask_function(name: str) -> Callable[..., Any]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return ALL_MASK_ATTENTION_FUNCTIONS[name]


def length_class(width: int) -> int:
    """A power of two that no sample exceeds, in a row of this width or in a trial. A larger window counts as none."""
    return max(1 << (width - 1).bit_length(), 512)


class SampleMask:
    """Stands in for a micro-batch's mask. It gives each sample the mask that transformers would make for it alone.

    request: the arguments with which transformers asked for the mask.
    traced_bounds: what a compiled layer gives its kernel, or None where attention stays outside the graph.
    reach: on a context slice, the keys that its queries see. The segments of `switch` then count among those.
    """

    def __init__(self, switch: AttentionSwitch, request: dict[str, Any]) -> None:
        from transformers.masking_utils import causal_mask_function

        self.switch, self.request, self.implementation = switch, request, switch.own
        # A mask that is not causal looks tokens up by their place in the row, as when an image's tokens see each other.
        self.is_causal = request.get("allow_is_causal_skip", True) or request["mask_function"] is causal_mask_function
        self.locality, size = Locality(), request.get("local_size")
        self._context = context = switch.segments.context
        if size is not None and size < length_class((context.whole if context else switch.segments).shape[1]):
            is_chunk = size == getattr(switch.config, "attention_chunk_size", None)
            self.locality = Locality(chunk=size) if is_chunk else Locality(window=size)
        self.reach: Reach | None = None
        if context is not None:
            if not (self.is_causal or context.has_whole_types):
                raise ConfigError(
                    "This model's mask depends on places in the row, and not through token types, so it cannot take "
                    "context slices. Unset parallel.cp."
                )
            self.reach = context.reach(self.locality, self.is_causal)
            self.switch = switch = switch._replace(segments=self.reach.segments)
        self.traced_bounds: Bounds | None = None
        self._bounds: dict[str, Bounds] = {}
        # The CPU has a kernel for shared prefixes only, so there they are another kind of call.
        has_gpu_kernels = switch.segments.device.type in kernel_choice.DEVICES
        self.shares_on_cpu = switch.segments.prefixes is not None and not has_gpu_kernels

    def over(self, segments: Segments) -> "SampleMask":
        """The same kind of mask for other segments."""
        if not self.is_causal:
            raise ConfigError(
                "This model's mask depends on places in the row, and one of its layers needs each sample in a row of "
                "its own. Call hp.prepare_model(model, form='rows'), or set model.form=rows."
            )
        return SampleMask(self.switch._replace(segments=segments), self.request)

    def bounds(self, kernel: str) -> Bounds:
        """Made once for all layers, and like `computed_once` hidden from selective checkpointing."""
        if kernel not in self._bounds:
            with _disable_current_modes():
                self._bounds[kernel] = Bounds.of(self.switch.segments, self.locality, kernel)
        return self._bounds[kernel]

    @computed_once
    def by_segment(self) -> list[torch.Tensor | None]:
        """Each segment's own mask. It is None for padding, and where transformers needs none."""
        segments = self.switch.segments
        return [None if skip else self._of_segment(number) for number, skip in enumerate(segments.padding)]

    def _of_segment(self, number: int) -> torch.Tensor | None:
        """The mask for a segment's tokens, which come last among its keys."""
        segments, allows = self.switch.segments, self.request["mask_function"]
        length, before = int(segments.lengths[number]), int(segments.before[number])
        row, columns = 0, None
        if not self.is_causal:
            places, width = segments.paths[slice(*segments.path_edges[number : number + 2])], segments.shape[1]
            if self.reach is not None:
                places, width = np.maximum(self.reach.places[places], 0), self._context.whole.shape[1]
            elif before:
                raise ConfigError(
                    "This model's mask depends on places in the row, so its samples cannot share their prefixes. "
                    "Set packing.share_prefixes=false."
                )
            row, columns = int(places[0]) // width, upload(places % width, segments.device)

        def shifted(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return allows(batch + row, head, *((query, key) if columns is None else (columns[query], columns[key])))

        sizes = {"batch_size": 1, "q_length": length, "q_offset": before, "kv_length": before + length}
        request = self.request | sizes | {"attention_mask": None, "mask_function": shifted}
        return _mask_function(self.switch.plain)(**request)


@torch._disable_dynamo
def _make_mask(**request: Any) -> Any:
    switch = _switched[id(request["config"])]
    rows, width = switch.segments.shape
    if (request["batch_size"], request["q_length"], request["kv_length"]) != (rows, width, width):
        return _mask_function(switch.own)(**request)
    mask, traced = SampleMask(switch, request), switch.kernels.traced
    if traced and mask.is_causal:
        mask.traced_bounds = mask.bounds(FLEX if FLEX in traced else min(traced))
    return mask


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
    """`torch.compile` traces this, so it reads no lengths, and leaves all but a chosen kernel to `_attend_eagerly`."""
    mask = attention_mask
    if isinstance(mask, SampleMask) and mask.traced_bounds is not None:
        attention, states = _call_of(module, mask, options, query.shape[2]), _by_token(query, key, value, cast=True)
        choice = choice_of(module, _kind_of(attention, mask, states[0]))
        if choice is not None and choice.kernel is not None and query.device == mask.traced_bounds.query_edges.device:
            output = run_kernel(choice.kernel, attention, states, mask.traced_bounds)
            return output.unflatten(0, (query.shape[0], query.shape[2])), None
    return _attend_eagerly(module, query, key, value, mask, options)


@torch._disable_dynamo
def _attend_eagerly(module: Any, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> Any:
    if not isinstance(mask, SampleMask):
        switch = _switched[id(module.config)]
        if (len(query), query.shape[2], key.shape[2]) == (*switch.segments.shape, switch.segments.shape[1]):
            raise _needs_rows(module, "a mask of its own")
        return _attention_function(switch.own, module)(module, query, key, value, mask, **options)
    switch, segments = mask.switch, mask.switch.segments
    attention, states = _call_of(module, mask, options, segments.shape[1]), _by_token(query, key, value, cast=True)
    if is_flash(switch.own) and states[0].dtype == torch.float32:
        raise ConfigError(
            f"attn_implementation={switch.own} takes only 16-bit values, and the model computes in float32. "
            "Set train.bf16=true (in your own loop, use torch.autocast), or use sdpa."
        )
    function = _attention_function(switch.plain, module)
    kernel = _choose_kernel(attention, mask, states, function) if switch.kernels.allowed else None
    exchange, own_keys = mask.reach and mask.reach.exchange, states[1:]
    if exchange is not None:
        states[1:] = exchange(*own_keys)
    if kernel is not None:
        output = run_kernel(kernel, attention, states, mask.bounds(kernel).to(query.device))
    else:
        # Under autocast, an eager function chooses the precision of each step itself.
        is_uncast = switch.plain == "eager" and exchange is None
        given = _by_token(query, key, value, cast=False) if is_uncast else states
        output = _loop(partial(function, module, **attention.options), given, mask)
    if exchange is not None and exchange.load * (key.numel() + value.numel()) > _MOST_KEPT * query.numel():
        exchange.repeat_in_backward(own_keys, states[1:], output)
    return output.unflatten(0, segments.shape), None


def _call_of(module: Any, mask: SampleMask, options: Mapping[str, Any], width: int) -> Attention:
    options = {name: option for name, option in options.items() if name not in _MICRO_BATCH_OPTIONS}
    for name, option in options.items():
        if torch.is_tensor(option) and option.ndim > 2 and width in option.shape[1:]:
            raise _needs_rows(module, f"{name} for the whole row")
    return Attention(module, mask.implementation, mask.locality, options)


def _by_token(query: Any, key: Any, value: Any, cast: bool) -> list[torch.Tensor]:
    """From [rows, heads, width, size] to [tokens, heads, size]. With `cast` they take autocast's type, if it is on."""
    states = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    dtype = autocast_type(query.device) if cast else None
    return states if dtype is None else [each.to(dtype) for each in states]


def _kind_of(attention: Attention, mask: SampleMask, query: torch.Tensor) -> Hashable:
    """All that may differ between two calls of one layer, and change which kernel is right."""
    options, locality = attention.options, attention.locality
    features = options.get("softcap") is None, options.get("s_aux") is None, options.get("position_bias") is None
    of_mask = mask.is_causal, mask.shares_on_cpu, locality.window, locality.chunk
    return str(query.device), query.dtype, attention.implementation, *of_mask, *features, not options.get("dropout")


def _choose_kernel(
    attention: Attention, mask: SampleMask, states: Sequence[torch.Tensor], function: Callable[..., Any]
) -> str | None:
    def plain(layer: Any, options: Mapping[str, Any], trial_states: Sequence[torch.Tensor], segments: Segments) -> Any:
        return _loop(partial(function, layer, **options), trial_states, mask.over(segments))

    query = states[0]
    return choose(
        attention.module,
        _kind_of(attention, mask, query),
        query.device,
        kernels=lambda: candidates(attention, query.dtype, query.device, mask.shares_on_cpu) if mask.is_causal else [],
        trial=partial(try_kernel, attention, states, plain),
        plain="a loop over samples" + ("" if mask.is_causal else ", since its mask is not causal"),
    ).kernel


def _needs_rows(module: Any, what: str) -> ConfigError:
    """A sparse attention may do this in long rows only, which the proof has not met."""
    return ConfigError(
        f"{type(module).__name__} gives attention {what}, so it cannot run sample by sample. "
        "Call hp.prepare_model(model, form='rows'), or set model.form=rows."
    )


def _loop(function: Callable[..., Any], states: Sequence[torch.Tensor], mask: SampleMask) -> torch.Tensor:
    """Call the model's own attention on each segment. The padding gets zeros."""
    segments, (query, key, value) = mask.switch.segments, states
    lengths, key_lengths = segments.lengths.tolist(), (segments.before + segments.lengths).tolist()
    masks, edges = mask.by_segment, segments.path_edges

    def attend(run: slice, *own_states: torch.Tensor) -> list[torch.Tensor | None]:
        # Slices would do too, but the backward pass of each would fill a tensor of the whole size.
        sizes = lengths[run], key_lengths[run], key_lengths[run]
        parts = (each[None].transpose(1, 2).split(size, 2) for each, size in zip(own_states, sizes, strict=True))
        return [
            None if is_padding else function(*sample, own if own is None else own.to(query.device))[0][0]
            for *sample, own, is_padding in zip(*parts, masks[run], segments.padding[run], strict=True)
        ]

    outputs, places = [], segments.key_places
    for run, queries in zip(segments.passes, query.split([sum(lengths[run]) for run in segments.passes]), strict=True):
        own_places = None if places is None else moved(places, query.device)[edges[run.start] : edges[run.stop]]
        outputs += with_copied_keys(partial(attend, run), (queries, key, value), own_places)
    like = next(output for output in outputs if output is not None)
    sizes = zip(outputs, lengths, strict=True)
    return torch.cat([like.new_zeros(length, *like.shape[1:]) if each is None else each for each, length in sizes])
