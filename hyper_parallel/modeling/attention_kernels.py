"""Other people's kernels that attend within all of a micro-batch's samples at once.

Each takes queries, keys and values as [tokens, heads, size]. A layer uses one only after `attention_trial.py` has
compared it with the plain loop.

Where samples share prefixes, only the tree's own keys are kept for the backward pass. FlexAttention and the CPU's
kernel read them where they lie. Flash attention needs each segment's keys side by side, so it runs in passes: each
copies no more keys than the tree has, and copies them again in the backward pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling import kernel_choice
from hyper_parallel.modeling.attention_cpu import TreeAttention, rectangles_of
from hyper_parallel.modeling.segments import OFFSETS, Segments, moved

FLEX = "FlexAttention"
CPU_FLASH = "torch's flash attention for the CPU"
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

    def behind(self, positions: np.ndarray) -> np.ndarray:
        """How many earlier keys the queries at these positions see."""
        behind = positions % self.chunk if self.chunk else positions
        return np.minimum(behind, self.window - 1) if self.window else behind


class Attention(NamedTuple):
    """One call of a layer: the implementation that the model was loaded with, and the options that the layer passes."""

    module: Any
    implementation: str
    locality: Locality
    options: Mapping[str, Any]


class Bounds(NamedTuple):
    """Where the samples lie, in tensors only, so that a compiled layer serves any lengths.

    passes: on the CPU, a row for each pass and one for their end. It holds the first segment, query and key, and two
        numbers that no segment's queries and keys exceed.
    key_places: the token of each key, where segments have prefixes.
    blocks: what FlexAttention or the CPU's kernel needs, if the bounds were made for that kernel.
    """

    query_edges: Tensor
    key_edges: Tensor
    passes: Tensor
    key_places: Tensor | None
    blocks: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, segments: Segments, locality: Locality, kernel: str) -> "Bounds":
        starts, key_lengths = np.append(segments.starts, segments.lengths.sum()), np.diff(segments.path_edges)
        rows = []
        for run in (*segments.passes, slice(len(key_lengths), None)):
            # With a longest of 1, flash attention would take its path for decoding, which no trial covers.
            longest = (sizes[run].max(initial=2) for sizes in (segments.lengths, key_lengths))
            rows.append([run.start, starts[run.start], segments.path_edges[run.start], *longest])
        tensors = segments.edges, segments.key_edges, torch.from_numpy(np.array(rows)), segments.key_places
        for tensor in tensors:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if kernel == FLEX:
            return cls(*tensors, _flex_blocks(segments, locality))
        return cls(*tensors, (rectangles_of(segments),) if kernel == CPU_FLASH else ())

    def to(self, device: torch.device) -> "Bounds":
        """For a layer on another device than the model's input."""
        if device == self.query_edges.device:
            return self
        places = None if self.key_places is None else moved(self.key_places, device)
        blocks = tuple(moved(each, device) for each in self.blocks)
        return Bounds(moved(self.query_edges, device), moved(self.key_edges, device), self.passes, places, blocks)


class _Pass(NamedTuple):
    """One call of flash attention: its queries, its keys' places, and its `OFFSETS`."""

    queries: slice
    key_places: Tensor | None
    offsets: tuple[Any, ...]

    def keys_from(self, states: Tensor) -> Tensor:
        return states if self.key_places is None else states.index_select(0, self.key_places)


def _passes(query_edges: Tensor, key_edges: Tensor, passes: Tensor, key_places: Tensor | None) -> Iterator[_Pass]:
    for (first, query, key, *longest), (stop, query_stop, key_stop, *_) in pairwise(passes.tolist()):
        edges = query_edges[first : stop + 1], key_edges[first : stop + 1]
        edges = (edges[0] - query, edges[1] - key) if first else edges
        places = None if key_places is None else key_places[key:key_stop]
        yield _Pass(slice(query, query_stop), places, (*edges, *longest))


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which would copy a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def with_copied_keys(attend: Callable[..., Any], states: Sequence[Tensor], places: Tensor | None) -> Any:
    """Call `attend` with the keys and values at `places`. It would keep those, so the backward pass calls it again."""

    def run(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return attend(query, key.index_select(0, places), value.index_select(0, places))  # type: ignore[arg-type]

    return attend(*states) if places is None else checkpoint(run, *states, use_reentrant=False)


def is_flash(attn_implementation: str | None) -> bool:
    """Whether this name of transformers' stands for a flash attention package."""
    return "flash" in (attn_implementation or "")


def candidates(attention: Attention, dtype: torch.dtype, device: torch.device, shares: bool) -> list[str]:
    """The names of the kernels that may serve this call, the preferred first. `shares` says if it has prefixes."""
    names, options = [], attention.options
    if options.get("position_bias") is not None:
        return []
    if device.type not in kernel_choice.DEVICES:
        has_more = options.get("softcap") or options.get("dropout") or options.get("s_aux") is not None
        return [CPU_FLASH] if shares and device.type == "cpu" and not (has_more or any(attention.locality)) else []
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
    if name not in (FLEX, CPU_FLASH, *_VERSIONS):
        return _transformers_flash(attention, states, bounds)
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
        if name == CPU_FLASH:
            output = TreeAttention.apply(query, key, value, *bounds.blocks, scale)
        else:
            offsets = bounds.query_edges, bounds.key_edges, bounds.passes, bounds.key_places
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
    passes: Tensor,
    key_places: Tensor | None,
    scale: float,
    window: int | None,
    dropout: float,
    version: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp of each query's scores, and the random state of each pass's dropout."""
    results = []
    with _flash_version(version):
        for each in _passes(query_edges, key_edges, passes, key_places):
            output, logsumexp, random_state, *_ = torch.ops.aten._flash_attention_forward(
                *(query[each.queries], each.keys_from(key), each.keys_from(value), *each.offsets),
                *(dropout, window is None, False),
                **_flash_options(scale, window),
            )
            results.append((output, logsumexp, random_state.view(torch.int64)))
    output, logsumexp, random_state = map(_joined, zip(*results, strict=True), (0, 1, 0))
    if sinks is not None:
        output, logsumexp = _with_sinks(output, logsumexp, sinks)
    return output.contiguous(), logsumexp.contiguous(), random_state


@torch.library.custom_op("hyper_parallel::flash_attention_backward", mutates_args=())
def _flash_backward(
    gradient: Tensor,
    saved: list[Tensor],
    key_places: Tensor | None,
    scale: float,
    window: int | None,
    dropout: float,
    version: str,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, output, logsumexp, query_edges, key_edges, passes, random_states = saved
    gradient, of_queries = gradient.contiguous(), []
    # A prefix's keys get a gradient from each branch.
    totals = [] if key_places is None else [torch.zeros_like(each, dtype=torch.float32) for each in (key, value)]
    with _flash_version(version):
        for number, each in enumerate(_passes(query_edges, key_edges, passes, key_places)):
            own, random_state = each.queries, random_states[2 * number : 2 * number + 2].view(torch.uint64)
            of_query, *of_keys = torch.ops.aten._flash_attention_backward(
                *(gradient[own], query[own], each.keys_from(key), each.keys_from(value)),
                *(output[own], logsumexp[:, own].contiguous(), *each.offsets),
                *(dropout, window is None, random_state, gradient.new_empty(0)),
                **_flash_options(scale, window),
            )
            of_queries.append(of_query)
            if each.key_places is not None:
                for total in totals:
                    total.index_add_(0, each.key_places, of_keys.pop(0).float())
    of_key, of_value = (each.to(key.dtype).contiguous() for each in totals or of_keys)
    return _joined(of_queries).contiguous(), of_key, of_value


@_flash.register_fake
def _flash_shapes(query: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp, passes = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32), others[5]
    return query.new_empty(query.shape), logsumexp, query.new_empty(2 * passes.shape[0] - 2, dtype=torch.int64)


@_flash_backward.register_fake
def _flash_backward_shapes(gradient: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(states.new_empty(states.shape) for states in saved[:3])


def _save_for_flash_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, query_edges, key_edges, passes, key_places, *ctx.settings = inputs
    attended, logsumexp, random_state = output
    ctx.mark_non_differentiable(logsumexp, random_state)
    ctx.set_materialize_grads(False)
    offsets = query_edges, key_edges, passes
    ctx.save_for_backward(sinks, key_places, query, key, value, attended, logsumexp, *offsets, random_state)


def _flash_gradients(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The kernel recomputes the probabilities from the log-sum-exp. One that includes the sinks makes it exact."""
    sinks, key_places, *saved = ctx.saved_tensors
    of_states, of_sinks = _flash_backward(gradient, saved, key_places, *ctx.settings), None
    if ctx.needs_input_grad[3]:
        output, logsumexp = saved[3:5]
        probabilities = (sinks.float()[:, None] - logsumexp).exp()
        of_sinks = -(probabilities * (gradient.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
    return *of_states, of_sinks, *[None] * 8


_flash.register_autograd(_flash_gradients, setup_context=_save_for_flash_gradients)


# FlexAttention, for soft caps, chunks, float32 and whatever else flash attention refuses.


def _flex_blocks(segments: Segments, locality: Locality) -> tuple[Tensor, ...]:
    """Two numbers for each query, two for each key, and then the eight tensors of a `BlockMask`.

    The numbers are those of `PrefixTree.preorder`: that of the first key that a query sees, its own, a key's own, and
    its end. All is worked out on the host. `create_block_mask` would test every pair of query and key.
    """
    if segments.key_starts is None:
        numbers, ends = segments.tree.preorder()
        own = numbers
    else:  # each sample's keys lie side by side
        numbers, own = np.arange(segments.paths.max() + 1), expand_ranges(segments.key_starts, segments.lengths)
        ends = np.full_like(numbers, len(numbers))
    positions = expand_ranges(segments.before, segments.lengths)
    behind = locality.behind(positions)
    first = numbers[segments.paths[np.repeat(segments.path_edges[:-1], segments.lengths) + positions - behind]]
    arrays = [np.pad(each, (0, -len(each) % _FLEX_BLOCK), "edge") for each in (first, own, numbers, ends)]
    # Blocks of queries go down, and blocks of keys across.
    firsts, queries, keys, ends = (each.reshape(-1, _FLEX_BLOCK) for each in arrays)
    lowest, highest = queries.min(1, keepdims=True), queries.max(1, keepdims=True)
    touched = (firsts.min(1, keepdims=True) <= keys.max(1)) & (highest >= keys.min(1)) & (lowest < ends.max(1))
    full = (firsts.max(1, keepdims=True) <= keys.min(1)) & (lowest >= keys.max(1)) & (highest < ends.min(1))
    full[len(own) // _FLEX_BLOCK :] = full[:, len(numbers) // _FLEX_BLOCK :] = False
    for chosen in (touched & ~full, full, (touched & ~full).T, full.T):
        arrays += [chosen.sum(1)[None, None], np.argsort(~chosen, axis=1, kind="stable")[None, None]]
    return tuple(upload(np.ascontiguousarray(array, np.int32), segments.device) for array in arrays)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: Any, scale: float, softcap: float | None
) -> Tensor:
    """From states of [1, heads, tokens, size] to an output of [tokens, heads, size]."""
    first, queries, keys, ends, *lists = blocks

    def sees(batch: Tensor, head: Tensor, query_place: Tensor, key_place: Tensor) -> Tensor:
        own, other = queries[query_place], keys[key_place]
        return (first[query_place] <= other) & (other <= own) & (own < ends[key_place])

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
    outputs, (query, key, value) = [], states
    for each in _passes(*bounds[:4]):
        attend = partial(_call_package, attention, each.offsets)
        outputs.append(with_copied_keys(attend, (query[each.queries], key, value), each.key_places))
    return _joined(outputs)


def _call_package(attention: Attention, offsets: Sequence[Any], *states: Tensor) -> Tensor:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    module, name = attention.module, attention.implementation
    options = {**attention.options, **dict(zip(OFFSETS, offsets, strict=True))}
    options["sliding_window"] = attention.locality.window
    # transformers loads the kernel that the config names.
    ours, module.config._attn_implementation_internal = module.config._attn_implementation, name
    try:
        rows = (each.contiguous().transpose(0, 1)[None] for each in states)
        return ALL_ATTENTION_FUNCTIONS[name](module, *rows, None, **options)[0][0]
    finally:
        module.config._attn_implementation_internal = ours
