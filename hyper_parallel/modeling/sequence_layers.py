"""Layers that know nothing of packing, run so that each sample is alone in them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from hyper_parallel.modeling.attention import SampleMask
from hyper_parallel.modeling.segments import Segments


def has_a_value_a_token(value: Any, shape: tuple[int, int]) -> bool:
    return torch.is_tensor(value) and value.shape[:2] == shape


@torch.compiler.disable
def run_by_sample(segments: Segments, once: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A convolution, a recurrence or the like, on rows of one sample each. Samples of like length share a call.

    once: all share one, because each call is a collective and other ranks have other samples.
    """
    leaves, structure = tree_flatten((args, kwargs))
    if not any(has_a_value_a_token(leaf, segments.shape) for leaf in leaves):
        return forward(*args, **kwargs)
    rows, width = segments.in_one_group if once else segments.by_length, segments.shape[1]

    def by_group(leaf: Any) -> list[Any]:
        if isinstance(leaf, SampleMask):
            return list(map(leaf.over, rows.groups))
        if torch.is_tensor(leaf) and leaf.ndim == 4 and leaf.shape[1:] == (1, width, width):
            return rows.take_mask(leaf)
        return rows.take(leaf) if has_a_value_a_token(leaf, segments.shape) else [leaf] * len(rows.groups)

    calls = (tree_unflatten(own, structure) for own in zip(*map(by_group, leaves), strict=True))
    outputs = [forward(*own_args, **own_kwargs) for own_args, own_kwargs in calls]

    def join(*parts: Any) -> Any:
        return rows.put_back(parts) if has_a_value_a_token(parts[0], rows.groups[0].shape) else parts[0]

    return tree_map(join, *outputs)


@torch.compiler.disable
def rotate_by_sample(
    segments: Segments, forward: Callable[..., Any], x: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A rotary embedding that chooses its frequencies by the largest position that it is given."""
    if position_ids.shape[-2:] != segments.shape:
        return forward(x, position_ids, *args, **kwargs)
    outputs = []
    for own in position_ids.flatten(-2).unsqueeze(-2).split(segments.lengths.tolist(), -1):
        # A dynamic one keeps the frequencies of a longer sample until it is shown a short one.
        forward(x, torch.zeros_like(own[..., :1]), *args, **kwargs)
        outputs.append(forward(x, own, *args, **kwargs))
    return tree_map(lambda *parts: torch.cat(parts, -2).squeeze(-3).unflatten(-2, segments.shape), *outputs)
