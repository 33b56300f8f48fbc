"""Attention sample by sample, as an implementation and a mask that transformers can be given by name."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.attention_kernels import Attention, find_kernel, is_flash
from hyper_parallel.modeling.segments import OFFSETS, Segments

NAME = "hyper_parallel"
# Arguments of a layer that describe the whole micro-batch.
_OF_THE_WHOLE = ("position_ids", *OFFSETS)


class AttentionSwitch(NamedTuple):
    """A config's own implementation, the one of `sdpa` and `eager` that equals it, and the micro-batch under way."""

    config: Any
    own: str
    plain: str
    segments: Segments


_switched: dict[int, AttentionSwitch] = {}


def plain_implementation(model: Any, config: Any) -> str | None:
    """None for an implementation that is not transformers' own, which may do anything."""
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


def switch_on(model: Any, config: Any, segments: Segments) -> None:
    """Only this config: its setter would switch the encoders' too."""
    _register()
    switch_off(config)
    own, plain = config._attn_implementation, plain_implementation(model, config)
    if plain is None:
        raise ConfigError(f"The model's attention became {own} after it was prepared. Call hp.prepare_model again.")
    _switched[id(config)], config._attn_implementation_internal = AttentionSwitch(config, own, plain, segments), NAME


def switch_off(config: Any) -> None:
    if (switch := _switched.pop(id(config), None)) is not None:
        config._attn_implementation_internal = switch.own


def _function(name: str, module: Any) -> Callable[..., Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name]
    # Each model has its own, with its sinks or soft cap.
    homes = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(home["eager_attention_forward"] for home in homes if "eager_attention_forward" in home)


def _mask_function(name: str) -> Callable[..., Any]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return ALL_MASK_ATTENTION_FUNCTIONS[name]


class SampleMask:
    """Stands in for a micro-batch's mask. It gives each sample the mask that transformers would make for it alone."""

    def __init__(self, switch: AttentionSwitch, request: dict[str, Any]) -> None:
        self.switch, self.request = switch, request
        # Otherwise it also looks tokens up by their place in the row, as where an image's tokens all see each other.
        self.is_causal = request.get("allow_is_causal_skip", True)

    def over(self, segments: Segments) -> "SampleMask":
        if not self.is_causal:
            raise ConfigError("This model's mask reads the row, and a layer of it needs each sample in its own row.")
        return SampleMask(self.switch._replace(segments=segments), self.request)

    def of_sample(self, length: int, before: int = 0, start: int = 0) -> torch.Tensor | None:
        """For the last `length` tokens of a sample that has `before` more."""
        if before and not self.is_causal:
            raise ConfigError("This model's mask reads the row, so its samples cannot share their beginnings.")
        row, column = (0, 0) if self.is_causal else divmod(start, self.switch.segments.shape[1])
        allows = self.request["mask_function"]

        def within(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return allows(batch + row, head, query + column, key + column)

        own = {
            "batch_size": 1,
            "q_length": length,
            "q_offset": before,
            "kv_length": before + length,
            "attention_mask": None,
        }
        return _mask_function(self.switch.plain)(**self.request | own | {"mask_function": within})

    @cached_property
    def of_each(self) -> list[torch.Tensor | None]:
        segments = self.switch.segments
        places = zip(segments.lengths.tolist(), segments.before.tolist(), segments.starts.tolist(), strict=True)
        return [None if skip else self.of_sample(*place) for place, skip in zip(places, segments.padding, strict=True)]


@torch.compiler.disable
def _make_mask(**request: Any) -> Any:
    switch = _switched[id(request["config"])]
    rows, width = switch.segments.shape
    if (request["batch_size"], request["q_length"], request["kv_length"]) != (rows, width, width):
        return _mask_function(switch.own)(**request)
    return SampleMask(switch, request)


@torch.compiler.disable
def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
    mask = attention_mask
    if not isinstance(mask, SampleMask):
        switch = _switched[id(module.config)]
        if (len(query), query.shape[2], key.shape[2]) == (*switch.segments.shape, switch.segments.shape[1]):
            raise _beyond(module, "a mask of its own")
        return _function(switch.own, module)(module, query, key, value, mask, **options)
    switch, segments, device = mask.switch, mask.switch.segments, query.device.type
    options = {name: option for name, option in options.items() if name not in _OF_THE_WHOLE}
    for name, option in options.items():
        if torch.is_tensor(option) and option.ndim > 2 and segments.shape[1] in option.shape[1:]:
            raise _beyond(module, f"{name} for the whole row")
    states = tuple(state.transpose(1, 2).flatten(0, 1) for state in (query, key, value))
    if torch.is_autocast_enabled(device) and switch.plain != "eager":
        states = tuple(state.to(torch.get_autocast_dtype(device)) for state in states)
    elif is_flash(switch.own) and not torch.is_autocast_enabled(device) and query.dtype == torch.float32:
        raise ConfigError(
            f"attn_implementation={switch.own} takes only 16-bit values, and the model computes in float32. "
            "Set train.bf16=true (in your own loop, use torch.autocast), or use sdpa."
        )
    function = partial(_function(switch.plain, module), module)

    def plain(trial: Sequence[torch.Tensor], runs: Segments) -> torch.Tensor:
        return _loop(partial(function, **options | {"dropout": 0.0}), trial, runs, mask.over(runs).of_each)

    longest, local = int((segments.before + segments.lengths).max()), mask.request.get("local_size")
    window = local if local is not None and options.get("sliding_window") == local else None
    kernel = None
    if mask.is_causal and (local is None or window is not None or longest <= local):
        attention = Attention(module, switch.own, window, options, segments.prefixes is not None)
        kernel = find_kernel(attention, states, plain)
    if kernel is not None:
        output = kernel(states, segments)
    else:
        output = _loop(partial(function, **options), states, segments, mask.of_each)
    return output.unflatten(0, segments.shape), None


def _beyond(module: Any, what: str) -> ConfigError:
    """A sparse attention may do this only in long rows, which no proof has met."""
    return ConfigError(
        f"{type(module).__name__} gives attention {what}, so it cannot run sample by sample. "
        "Call hp.prepare_model(model, form='rows'), or set model.form=rows."
    )


def _loop(
    function: Callable[..., Any], states: Sequence[torch.Tensor], runs: Segments, masks: list[Any]
) -> torch.Tensor:
    lengths, key_lengths = runs.lengths.tolist(), (runs.before + runs.lengths).tolist()
    # Split, not sliced: each slice's backward pass would fill a tensor of the whole size.
    queries = states[0][None].transpose(1, 2).split(lengths, 2)
    keys, values = (runs.keys_from(state)[None].transpose(1, 2).split(key_lengths, 2) for state in states[1:])
    samples = zip(queries, keys, values, masks, runs.padding, strict=True)
    outputs = [
        None if is_padding else function(query, key, value, mask if mask is None else mask.to(query.device))[0][0]
        for query, key, value, mask, is_padding in samples
    ]
    like = next(output for output in outputs if output is not None)
    sizes = zip(outputs, lengths, strict=True)
    return torch.cat([like.new_zeros(length, *like.shape[1:]) if each is None else each for each, length in sizes])
