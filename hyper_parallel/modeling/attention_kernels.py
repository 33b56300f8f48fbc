"""Other people's GPU kernels that attend within all of a micro-batch's samples in one call.

Each takes queries, keys and values as [tokens, heads, size]. A layer uses one only after `attention_trial.py` has
compared it with the plain loop.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling.segments import OFFSETS, Segments, moved

FLEX = "FlexAttention"
# Torch's name for each version of flash attention, and ours. Version 2 is built in, and the others need a package.
_TORCH_FLASH = {
    "FA4": "torch's flash attention 4",
    "FA3": "torch's flash attention 3",
    "FA2": "torch's flash attention 2",
}
_VERSIONS = {name: version for version, name in _TORCH_FLASH.items()}
# By the major number of the card's compute capability, the newest first.
_NEWER_FLASH = {9: ("FA4", "FA3"), 10: ("FA4",)}
_FLEX_BLOCK = 128


class Locality(NamedTuple):
    """A query sees only its last `window` keys, or only those in its own `chunk` of the sample."""

    window: int | None = None
    chunk: int | None = None


class Attention(NamedTuple):
    """One call of a layer: the implementation that the model was loaded with, and the options that the layer passes."""

    module: Any
    implementation: str
    locality: Locality
    options: Mapping[str, Any]


class Bounds(NamedTuple):
    """Where the samples lie, in tensors only, so that a compiled layer serves any lengths.

    longest: no segment has more queries, or more keys, than these two numbers. It is on the CPU.
    key_places: the token of each key, where segments have prefixes.
    blocks: what FlexAttention needs, if it was asked for.
    """

    query_edges: Tensor
    key_edges: Tensor
    longest: Tensor
    key_places: Tensor | None
    blocks: tuple[Tensor, ...] | None

    @classmethod
    def of(cls, segments: Segments, locality: Locality, with_blocks: bool) -> "Bounds":
        # With a longest of 1, flash attention would take its path for decoding, which no trial covers.
        longest = [int(sizes.max(initial=2)) for sizes in (segments.lengths, segments.before + segments.lengths)]
        blocks = _flex_blocks(segments, locality) if with_blocks else None
        for tensor in (segments.edges, segments.key_edges, segments.key_places):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return cls(segments.edges, segments.key_edges, torch.tensor(longest, device="cpu"), segments.key_places, blocks)

    def to(self, device: torch.device) -> "Bounds":
        """For a layer on another device than the model's input."""
        if device == self.query_edges.device:
            return self
        places = None if self.key_places is None else moved(self.key_places, device)
        blocks = None if self.blocks is None else tuple(moved(each, device) for each in self.blocks)
        return Bounds(moved(self.query_edges, device), moved(self.key_edges, device), self.longest, places, blocks)


def is_flash(attn_implementation: str | None) -> bool:
    """Whether this name of transformers' stands for a flash attention package."""
    return "flash" in (attn_implementation or "")


def candidates(attention: Attention, dtype: torch.dtype, device: torch.device) -> list[str]:
    """The names of the kernels that may serve this call, the preferred first."""
    names, options = [], attention.options
    if options.get("position_bias") is not None:
        return []
    if dtype in (torch.float16, torch.bfloat16) and attention.locality.chunk is None:
        if is_flash(attention.implementation):
            names.append(attention.implementation)
        if options.get("softcap") is None:
            newer = _NEWER_FLASH.get(_generation(device), ())
            versions = (torch_attention.current_flash_attention_impl(), *newer, "FA2")
            names += dict.fromkeys(_TORCH_FLASH[each] for each in versions if each in _TORCH_FLASH)
    return names if options.get("dropout") else [*names, FLEX]


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def run_kernel(name: str, attention: Attention, states: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Where a segment has more keys than queries, its queries belong to the last of those keys."""
    query, key, value = states
    if bounds.key_places is not None:
        key, value = key.index_select(0, bounds.key_places), value.index_select(0, bounds.key_places)
    if name != FLEX and name not in _VERSIONS:
        return _transformers_flash(attention, (query, key, value), bounds)
    options, value_size = attention.options, value.shape[-1]
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    if name == FLEX:
        query, key, value = (
            _widened(each, max(each.shape[-1], 16))[None].transpose(1, 2) for each in (query, key, value)
        )
        flex = _flex if torch.compiler.is_compiling() else _compiled_flex()
        output = flex(query, key, value, options.get("s_aux"), bounds.blocks, scale, options.get("softcap"))
    else:
        # Flash attention takes one size for all three, in multiples of 8. Latent attention's values are smaller.
        size = (max(query.shape[-1], value_size) + 7) // 8 * 8
        query, key, value = (_widened(each, size) for each in (query, key, value))
        offsets = bounds.query_edges, bounds.key_edges, bounds.longest
        settings = scale, attention.locality.window, options.get("dropout") or 0.0, _VERSIONS[name]
        output = _flash(query, key, value, options.get("s_aux"), *offsets, *settings)[0]
    return output if output.shape[-1] == value_size else output[..., :value_size]


def _widened(states: Tensor, size: int) -> Tensor:
    """Zeros change neither a score nor the output's other columns."""
    return (states if states.shape[-1] == size else pad(states, (0, size - states.shape[-1]))).contiguous()


def _with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more score for each query, whose value is zero. `logsumexp` is [heads, tokens]."""
    total = torch.logaddexp(logsumexp, sinks.float()[:, None])
    return (output * (logsumexp - total).exp().T[..., None]).to(output.dtype), total


# Torch's flash attention. `varlen_attn` calls the same two operators, but it has no dropout, drops the gradient of the
# log-sum-exp, and takes the longest length as an integer, which a compiled graph would depend on.


@contextmanager
def _flash_version(version: str) -> Iterator[None]:
    """Torch's choice holds for the whole process, and the newer versions refuse calls that the built-in one takes."""

    def activate(name: str) -> None:
        if name == "FA2":
            torch_attention.restore_flash_attention_impl()
        else:
            torch_attention.activate_flash_attention_impl(name)

    before = torch_attention.current_flash_attention_impl() or "FA2"
    try:
        if version != before:
            activate(version)
        yield
    finally:
        if (torch_attention.current_flash_attention_impl() or "FA2") != before:
            activate(before)


def _flash_options(scale: float, window: int | None) -> dict[str, Any]:
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return {"scale": scale, **sides}


@torch.library.custom_op("hyper_parallel::flash_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    query_edges: Tensor,
    key_edges: Tensor,
    longest: Tensor,
    scale: float,
    window: int | None,
    dropout: float,
    version: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp of each query's scores, and the random state of the dropout."""
    offsets = query_edges, key_edges, *longest.tolist()
    with _flash_version(version):
        output, logsumexp, random_state, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *offsets, dropout, window is None, False, **_flash_options(scale, window)
        )
    if sinks is not None:
        output, logsumexp = _with_sinks(output, logsumexp, sinks)
    return output.contiguous(), logsumexp.contiguous(), random_state


@torch.library.custom_op("hyper_parallel::flash_attention_backward", mutates_args=())
def _flash_backward(
    gradient: Tensor,
    saved: list[Tensor],
    scale: float,
    window: int | None,
    dropout: float,
    version: str,
) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, longest, random_state = saved
    randomness = dropout, window is None, random_state, gradient.new_empty(0)
    with _flash_version(version):
        query, key, value = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), *tensors, *longest.tolist(), *randomness, **_flash_options(scale, window)
        )
    return query.contiguous(), key.contiguous(), value.contiguous()


@_flash.register_fake
def _flash_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp, query.new_empty(2, dtype=torch.uint64)


@_flash_backward.register_fake
def _flash_backward_shapes(gradient: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(states.new_empty(states.shape) for states in saved[:3])


def _save_for_flash_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, query_edges, key_edges, longest, *ctx.settings = inputs
    attended, logsumexp, random_state = output
    ctx.mark_non_differentiable(logsumexp, random_state)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(sinks, query, key, value, attended, logsumexp, query_edges, key_edges, longest, random_state)


def _flash_gradients(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The kernel recomputes the probabilities from the log-sum-exp. One that includes the sinks makes it exact."""
    sinks, *saved = ctx.saved_tensors
    of_states, of_sinks = _flash_backward(gradient, saved, *ctx.settings), None
    if ctx.needs_input_grad[3]:
        output, logsumexp = saved[3:5]
        probabilities = (sinks.float()[:, None] - logsumexp).exp()
        of_sinks = -(probabilities * (gradient.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
    return *of_states, of_sinks, *[None] * 7


_flash.register_autograd(_flash_gradients, setup_context=_save_for_flash_gradients)


# FlexAttention, for soft caps, chunks, float32 and whatever else flash attention refuses.


def _flex_blocks(segments: Segments, locality: Locality) -> tuple[Tensor, ...]:
    """The first and the last key that each query sees, and then the eight tensors of a `BlockMask`.

    They are worked out on the host from the segments. `create_block_mask` would test every pair of query and key.
    """
    key_lengths = segments.before + segments.lengths
    positions = expand_ranges(segments.before, segments.lengths)
    last = np.repeat(np.cumsum(key_lengths) - key_lengths, segments.lengths) + positions
    behind = positions % locality.chunk if locality.chunk else positions
    first = last - (np.minimum(behind, locality.window - 1) if locality.window else behind)
    # The rows that fill the last block see no key.
    fill, keys = (0, -len(last) % _FLEX_BLOCK), int(key_lengths.sum())
    first, last = np.pad(first, fill, constant_values=keys), np.pad(last, fill, constant_values=-1)
    firsts, lasts = first.reshape(-1, _FLEX_BLOCK, 1), last.reshape(-1, _FLEX_BLOCK, 1)
    starts = np.arange(0, keys, _FLEX_BLOCK)
    touched = (firsts.min(1) < starts + _FLEX_BLOCK) & (starts <= lasts.max(1))
    full = (firsts.max(1) <= starts) & (starts + _FLEX_BLOCK - 1 <= lasts.min(1))
    arrays = [first, last]
    for chosen in (touched & ~full, full, (touched & ~full).T, full.T):
        arrays += [chosen.sum(1)[None, None], np.argsort(~chosen, axis=1, kind="stable")[None, None]]
    tensors = tuple(upload(np.ascontiguousarray(array, np.int32), segments.device) for array in arrays)
    if segments.prefixes is not None:  # the number of keys changes from one micro-batch to the next
        for number, dim in ((3, 3), (5, 3), (6, 2), (7, 2), (8, 2), (9, 2)):
            torch._dynamo.maybe_mark_dynamic(tensors[number], dim)
    return tensors


def _flex(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: Any, scale: float, softcap: float | None
) -> Tensor:
    """From states of [1, heads, tokens, size] to an output of [tokens, heads, size]."""
    first, last, *lists = blocks

    def sees(batch: Tensor, head: Tensor, query_place: Tensor, key_place: Tensor) -> Tensor:
        return (first[query_place] <= key_place) & (key_place <= last[query_place])

    def capped(score: Tensor, batch: Tensor, head: Tensor, query_place: Tensor, key_place: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap  # type: ignore[operator]

    sizes = {"BLOCK_SIZE": (_FLEX_BLOCK, _FLEX_BLOCK), "mask_mod": sees}
    mask = BlockMask((query.shape[2], key.shape[2]), *lists, **sizes)  # type: ignore[arg-type]
    output, extra = flex_attention(
        query,
        key,
        value,
        score_mod=None if softcap is None else capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
        return_aux=AuxRequest(lse=sinks is not None),
        kernel_options={"BACKEND": "TRITON"},  # or rows of under 128 tokens get a kernel that no trial covers
    )
    output = output[0].transpose(0, 1)
    return output if sinks is None or extra.lse is None else _with_sinks(output, extra.lse[0], sinks)[0]


@cache
def _compiled_flex() -> Any:
    """Uncompiled, FlexAttention would hold every score in memory, and `fullgraph` raises before it comes to that."""
    return compiled(_flex, fullgraph=True)


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile` for a function that serves many kinds of layer.

    Each kind, with and without gradients and prefixes, is a graph, and torch would stop at eight. It would also turn a
    float that differs between the kinds into a tensor, which FlexAttention does not take as a scale.
    """
    return torch._dynamo.config.patch(recompile_limit=64, specialize_float=True)(torch.compile(function, **options))


@torch._disable_dynamo
def _transformers_flash(attention: Attention, states: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """The flash attention package that the model was loaded with."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    module, name = attention.module, attention.implementation
    offsets = dict(zip(OFFSETS, (bounds.query_edges, bounds.key_edges, *bounds.longest.tolist()), strict=True))
    options = {**attention.options, **offsets, "sliding_window": attention.locality.window}
    # transformers loads the kernel that the config names.
    ours, module.config._attn_implementation_internal = module.config._attn_implementation, name
    try:
        rows = (each.contiguous().transpose(0, 1)[None] for each in states)
        return ALL_ATTENTION_FUNCTIONS[name](module, *rows, None, **options)[0][0]
    finally:
        module.config._attn_implementation_internal = ours
