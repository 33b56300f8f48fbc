"""Attention over shared prefixes and context slices on the CPU, with torch's flash kernel and no copy of any key.

A node of the tree is attended to in two calls: by itself, causally, and by all the tokens below it at once. A query's
results are merged by their log-sum-exps. Given the merged ones, the kernel's backward pass is exact for each call.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.modeling.segments import Segments


def rectangles_of(segments: Segments) -> Tensor:
    """The calls, as rows of (first query, end of queries, first key, end of keys, causal). Padding has no queries."""
    calls = []
    if segments.key_starts is not None:
        runs = np.stack([segments.starts, segments.key_starts, segments.lengths, segments.before], 1)
        for start, key, length, before in runs[~segments.padding].tolist():
            calls += [(start, start + length, key, key + length, True)]
            calls += [(start, start + length, key - before, key, False)] * (before > 0)
        return torch.tensor(calls, device="cpu")
    tree = segments.tree
    padding = segments.padding[segments.starts.searchsorted(tree.starts, "right") - 1]
    nodes = zip(tree.starts.tolist(), (tree.starts + tree.lengths).tolist(), strict=True)
    for node, below, is_padding in zip(nodes, tree.descendants(), padding, strict=True):
        calls += [(*queries, *node, queries == node) for queries in (below if is_padding else [node, *below])]
    return torch.tensor(calls, device="cpu")


def _by_head(states: Tensor, place: slice) -> Tensor:
    return states[None, place].transpose(1, 2)


class TreeAttention(torch.autograd.Function):
    """From queries, keys and values of [tokens, heads, size] to an output like the queries."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, rectangles: Tensor, scale: float) -> Tensor:
        calls = [(slice(*each[:2]), slice(*each[2:4]), bool(each[4])) for each in rectangles.tolist()]
        output = torch.zeros_like(query, dtype=torch.promote_types(query.dtype, torch.float32))
        logsumexp = output.new_full(query.shape[:2], -torch.inf)
        for queries, keys, is_causal in calls:
            states = _by_head(query, queries), _by_head(key, keys), _by_head(value, keys)
            part, own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *states, is_causal=is_causal, scale=scale
            )
            logsumexp[queries] = torch.logaddexp(logsumexp[queries], own[0].T)
            share = (own[0].T - logsumexp[queries]).exp()[..., None]
            output[queries].lerp_(part[0].transpose(0, 1).to(output.dtype), share)
        output = output.to(query.dtype)
        ctx.calls, ctx.scale = calls, scale
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        tensors = gradient.contiguous(), query, key, value, output, logsumexp
        totals = [torch.zeros_like(each, dtype=logsumexp.dtype) for each in (query, key, value)]
        for queries, keys, is_causal in ctx.calls:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *map(_by_head, tensors, (queries, queries, keys, keys, queries, queries)),
                dropout_p=0.0,
                is_causal=is_causal,
                scale=ctx.scale,
            )
            for total, part, place in zip(totals, parts, (queries, keys, keys), strict=True):
                _by_head(total, place).add_(part)
        return *(total.to(query.dtype) for total in totals), None, None
