"""Runs layers that mix tokens along a row, such as convolutions and recurrences, so that they keep samples apart.

Such a layer is always right on rows of one whole sample each, for which a tree of shared prefixes is unfolded. Two
faster ways are used where a trial shows that they give the same: offsets, and on a tree, carrying the state.
On a context slice it first gathers each divided sample, up to the slice's last token of it.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten

from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling import kernel_choice
from hyper_parallel.modeling.attention import SampleMask
from hyper_parallel.modeling.attention_kernels import Locality
from hyper_parallel.modeling.carried_state import carrying_state, kernels_of
from hyper_parallel.modeling.context import TOKEN_TYPES
from hyper_parallel.modeling.kernel_choice import TOLERANCE, autocast_type, choose, compare
from hyper_parallel.modeling.patch import gathers_weights
from hyper_parallel.modeling.probe_model import make_probe_layer
from hyper_parallel.modeling.segments import SampleRows, Segments, moved

_BY_OFFSETS = "its own kernels with cu_seqlens and seq_idx"
_BY_CARRYING = "its own kernels, with the state carried from a prefix to its branches"
_ADVICE = " Gated delta rules, Mamba-2 and convolutions have one in the extra hyper-parallel[hybrid]."
# In the trial, a short sample follows each long one, whose larger values would swamp it if they leaked. The longest
# spans two of Mamba's chunks.
_TRIAL_LENGTHS = np.array([300, 3, 70, 2, 21, 1])
_TRIAL_GAINS = np.array([8.0, 1.0] * 3)
# As a tree, they have a prefix that is shorter than a convolution, a branch of a branch, and a node that gets padded.
_TRIAL_PREFIXES = [np.r_[:0], np.r_[:263], np.r_[:0], np.r_[303:304], np.r_[:263, 300:302], np.r_[303:363]]
# The relative error that a trial allows in float32 on the CPU, whose kernels round nothing more coarsely.
_EXACT_TOLERANCE = 1e-3


def is_per_token(value: Any, shape: tuple[int, int]) -> bool:
    """Whether it is a tensor with a value for each token of rows of this shape."""
    return torch.is_tensor(value) and value.shape[:2] == shape


@torch._disable_dynamo
def run_by_sample(
    layer: torch.nn.Module, segments: Segments, fused: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the layer once in a way that has passed its trial, and otherwise on padded rows.

    fused: whether such a way may be tried.
    """
    leaves, structure = tree_flatten((args, kwargs))
    if not any(is_per_token(leaf, segments.shape) for leaf in leaves):
        return forward(*args, **kwargs)
    if segments.context is not None and segments.context.is_divided:
        return _on_gathered(layer, segments, fused, forward, args, kwargs)
    if fused and (way := _choose_way(layer, segments, leaves, structure)) is not None:
        return _WAYS[way](layer, forward, segments, leaves, structure)
    # If each call is a collective, all ranks must make as many, whatever samples they have.
    rows = segments.in_one_group if gathers_weights(layer) else segments.grouped_by_length
    return _in_rows(forward, rows, leaves, structure)


def _on_gathered(
    layer: torch.nn.Module, segments: Segments, fused: bool, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Run the layer on this slice's tokens and all that come before them, and keep the results for the slice's."""
    _, places, exchange = segments.context.reach(Locality())
    gathered = segments.context.segments_at(places, (1, len(places)))

    def gather(name: str, leaf: Any) -> Any:
        if not is_per_token(leaf, segments.shape):
            return leaf
        # A model may leave out a mask that has no padding, so only some ranks would send one.
        if "mask" in name and leaf.ndim == 2:
            return moved(gathered.real_tokens(), leaf.device).to(leaf.dtype)
        return exchange(leaf.flatten(0, 1))[0][None]

    def keep_own(leaf: Any) -> Any:
        if not is_per_token(leaf, gathered.shape):
            return leaf
        return leaf[0].index_select(0, moved(exchange.own, leaf.device)).unflatten(0, segments.shape)

    names = chain(list(inspect.signature(type(layer).forward).parameters)[1:], repeat(""))
    args = [tree_map(partial(gather, name), value) for value, name in zip(args, names, strict=False)]
    kwargs = {name: tree_map(partial(gather, name), value) for name, value in kwargs.items() if name not in TOKEN_TYPES}
    return tree_map(keep_own, run_by_sample(layer, gathered, fused, forward, *args, **kwargs))


def _offset_names(layer: torch.nn.Module) -> list[str]:
    """The arguments by which the layer may be told where the samples are."""
    names, taken = ["seq_idx", "cu_seq_lens_q", "cu_seqlens_cpu"], inspect.signature(type(layer).forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return [name for name in names if takes_any or name in taken]


def _by_offsets(
    layer: torch.nn.Module, forward: Callable[..., Any], segments: Segments, leaves: list[Any], structure: TreeSpec
) -> Any:
    """fla takes offsets in a single row only. Without `cu_seqlens_cpu` it would read them back from the device."""
    device = next(leaf.device for leaf in leaves if is_per_token(leaf, segments.shape))
    offsets = {
        "seq_idx": moved(segments.numbers, device),
        "cu_seq_lens_q": moved(segments.edges, device),
        "cu_seqlens_cpu": on_host(segments.edges),
    }
    flat = [leaf.flatten(0, 1)[None] if is_per_token(leaf, segments.shape) else leaf for leaf in leaves]
    args, kwargs = tree_unflatten(flat, structure)
    output = forward(*args, **kwargs | {name: offsets[name] for name in _offset_names(layer)})
    one_row = 1, segments.shape[0] * segments.shape[1]
    return tree_map(lambda leaf: leaf[0].unflatten(0, segments.shape) if is_per_token(leaf, one_row) else leaf, output)


def _by_carrying(
    layer: torch.nn.Module, forward: Callable[..., Any], segments: Segments, leaves: list[Any], structure: TreeSpec
) -> Any:
    args, kwargs = tree_unflatten(leaves, structure)
    with carrying_state(layer, segments):
        return forward(*args, **kwargs)


_WAYS = {_BY_OFFSETS: _by_offsets, _BY_CARRYING: _by_carrying}


def _choose_way(layer: torch.nn.Module, segments: Segments, leaves: list[Any], structure: TreeSpec) -> str | None:
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    hidden = next(leaf for leaf in tensors if is_per_token(leaf, segments.shape))
    # A layer that takes a mask of attention is no recurrence, and that mask does not fit the flattened row.
    has_mask = any(isinstance(leaf, SampleMask) for leaf in leaves) or any(leaf.ndim == 4 for leaf in tensors)
    device, shares = hidden.device, segments.prefixes is not None
    # A checkpoint inside the layer would run it again after its kernels have been given back.
    has_checkpoint = bool(getattr(layer, "gradient_checkpointing", False))

    def ways() -> list[str]:
        if shares:
            return [_BY_CARRYING] if kernels_of(layer) and not has_checkpoint else []
        return [_BY_OFFSETS] if _offset_names(layer) and device.type in kernel_choice.DEVICES else []

    return choose(
        layer,
        (str(device), hidden.dtype, autocast_type(device), layer.training, has_mask, shares, shares and has_checkpoint),
        device,
        kernels=lambda: [] if has_mask else ways(),
        trial=partial(_try_way, layer, segments.shape, leaves, structure),
        plain="padded rows of one sample each" + ", with its prefix" * shares,
        advice="" if has_mask or shares else _ADVICE,
    ).kernel


def _try_way(
    layer: torch.nn.Module, shape: tuple[int, int], like: Sequence[Any], structure: TreeSpec, way: str
) -> None:
    """Compare a way with padded rows. It runs a probe, as the layer's weights may be sharded or hide a leak."""
    hidden = next(leaf for leaf in like if is_per_token(leaf, shape) and leaf.is_floating_point())
    device, tokens, carries = hidden.device, int(_TRIAL_LENGTHS.sum()), way == _BY_CARRYING
    segments = Segments((1, tokens), _TRIAL_LENGTHS, _TRIAL_LENGTHS < 0, device, _TRIAL_PREFIXES if carries else None)
    gains = upload(np.repeat(_TRIAL_GAINS, _TRIAL_LENGTHS).astype(np.float32), device)
    probe = make_probe_layer(layer, device).to(hidden.dtype).train(layer.training)
    for module in probe.modules():
        if isinstance(module, torch.nn.Dropout):  # an adapter's, which would make any two calls differ
            module.eval()
        if carries and "A_log" in module._parameters:  # or the state would fade within a token, and not be missed
            module.A_log = torch.nn.Parameter(module.get_parameter("A_log") - 5)
    generator = torch.Generator(device).manual_seed(0)

    def random(size: Sequence[int]) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device)

    states = (random((1, tokens, *hidden.shape[2:])).movedim(1, -1) * gains).movedim(-1, 1).to(hidden.dtype)
    leaves = [leaf.new_ones(1, tokens, *leaf.shape[2:]) if is_per_token(leaf, shape) else leaf for leaf in like]
    leaves[next(number for number, leaf in enumerate(like) if leaf is hidden)] = states.requires_grad_()
    # The kernels compute the gradients of the small weights themselves.
    weights = [each.requires_grad_() for each in probe.parameters() if each.is_floating_point() and each.ndim != 2]
    found, expected = (
        next(leaf for leaf in tree_leaves(output) if is_per_token(leaf, segments.shape))
        for output in (
            _WAYS[way](probe, probe, segments, leaves, structure),
            _in_rows(probe, segments.grouped_by_length, leaves, structure),
        )
    )
    is_exact = device.type == "cpu" and (autocast_type(device) or hidden.dtype).itemsize >= 4
    check = partial(compare, tolerance=_EXACT_TOLERANCE if is_exact else TOLERANCE)
    for chosen in (gains > 1, gains == 1):
        check(found[0, chosen], expected[0, chosen], "outputs")
    everywhere = random(expected.shape).to(expected.dtype)
    # In the second, the long samples get only the gradient that comes back from their short branches.
    in_branches = (everywhere.movedim(1, -1) * (gains == 1)).movedim(-1, 1)
    for direction in [everywhere, in_branches] if carries else [everywhere]:
        found_gradients, expected_gradients = (
            torch.autograd.grad(output, [states, *weights], direction, retain_graph=carries, materialize_grads=True)
            for output in (found, expected)
        )
        for chosen in (gains > 1, gains == 1):
            check(found_gradients[0][0, chosen], expected_gradients[0][0, chosen], "gradients")
        if weights:
            joined = (torch.cat([each.flatten() for each in own[1:]]) for own in (found_gradients, expected_gradients))
            check(next(joined), next(joined), "gradients")


def _in_rows(forward: Callable[..., Any], rows: SampleRows, leaves: list[Any], structure: TreeSpec) -> Any:
    """Call the layer once for each group of rows, and put the results back in the tokens' places."""
    segments, width = rows.whole, rows.whole.shape[1]

    def by_group(leaf: Any) -> list[Any]:
        if isinstance(leaf, SampleMask):
            return list(map(leaf.over, rows.groups))
        if torch.is_tensor(leaf) and leaf.ndim == 4 and leaf.shape[1:] == (1, width, width):
            return rows.take_mask(leaf)
        return rows.take(leaf) if is_per_token(leaf, segments.shape) else [leaf] * len(rows.groups)

    calls = (tree_unflatten(own, structure) for own in zip(*map(by_group, leaves), strict=True))
    outputs = [forward(*own_args, **own_kwargs) for own_args, own_kwargs in calls]

    def join(*parts: Any) -> Any:
        return rows.put_back(parts) if is_per_token(parts[0], rows.groups[0].shape) else parts[0]

    return tree_map(join, *outputs)


@torch._disable_dynamo
def rotate_by_sample(
    segments: Segments, forward: Callable[..., Any], x: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run a rotary embedding on one sample at a time, since it chooses its frequencies by the largest position."""
    if position_ids.shape[-2:] != segments.shape:
        return forward(x, position_ids, *args, **kwargs)
    outputs, largest = [], segments.context and segments.context.largest_positions().tolist()
    for number, own in enumerate(position_ids.flatten(-2).unsqueeze(-2).split(segments.lengths.tolist(), -1)):
        # A dynamic embedding keeps the frequencies of a longer sample until it is shown a short one.
        forward(x, torch.zeros_like(own[..., :1]), *args, **kwargs)
        if largest is None:
            outputs.append(forward(x, own, *args, **kwargs))
        else:  # the sample's end may lie in another slice
            output = forward(x, pad(own, (0, 1), value=largest[number]), *args, **kwargs)
            outputs.append(tree_map(lambda each: each[..., :-1, :], output))
    return tree_map(lambda *parts: torch.cat(parts, -2).squeeze(-3).unflatten(-2, segments.shape), *outputs)
