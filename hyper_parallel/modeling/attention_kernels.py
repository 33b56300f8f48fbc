"""GPU kernels that attend within all samples in one call. Each is compared with the plain loop before it is used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.segments import OFFSETS, Segments

# From queries, keys and values as [tokens, heads, size].
Kernel = Callable[[Sequence[torch.Tensor], Segments], torch.Tensor]

DEVICES = {"cuda"}
# What changes attention's result, and torch's kernel does not take.
_BEYOND_VARLEN = ("softcap", "s_aux", "position_bias")
_TRIAL_LENGTHS = np.array([5, 70, 1, 33])
_TRIAL_PREFIXES = [np.arange(0), np.arange(0), np.arange(5, 60), np.arange(5, 45)]
_verdicts: dict[Any, bool] = {}


class Attention(NamedTuple):
    """One layer's call: the implementation that the model was loaded with, and what the layer passes to it."""

    module: Any
    implementation: str
    window: int | None
    options: Mapping[str, Any]
    shares: bool


def is_flash(attn_implementation: str | None) -> bool:
    return "flash" in (attn_implementation or "")


def _arguments(states: Sequence[torch.Tensor], runs: Segments) -> tuple[Any, ...]:
    """Where a run has more keys than queries, the kernels take its queries for the last of them."""
    query, key, value = (state.contiguous() for state in states)
    edges = runs.edges.to(query.device), runs.key_edges.to(query.device)
    longest = int(runs.lengths.max()), int((runs.before + runs.lengths).max())
    return query, runs.keys_from(key), runs.keys_from(value), *edges, *longest


def _varlen(attention: Attention) -> Kernel:
    def run(states: Sequence[torch.Tensor], runs: Segments) -> Any:
        from torch.nn.attention import varlen

        query, key, value, *offsets = _arguments(states, runs)
        window = -1 if attention.window is None else attention.window - 1
        options = {"scale": attention.options.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
        return varlen.varlen_attn(query, key, value, *offsets, window_size=(window, 0), **options)

    return run


def _flash(attention: Attention) -> Kernel:
    def run(states: Sequence[torch.Tensor], runs: Segments) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        module, name = attention.module, attention.implementation
        options = dict(attention.options)
        query, key, value, *offsets = _arguments(states, runs)
        options |= dict(zip(OFFSETS, offsets, strict=True))
        # transformers loads the kernel that the config names.
        ours, module.config._attn_implementation_internal = module.config._attn_implementation, name
        try:
            rows = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
            return ALL_ATTENTION_FUNCTIONS[name](module, *rows, None, **options)[0][0]
        finally:
            module.config._attn_implementation_internal = ours

    return run


def find_kernel(attention: Attention, states: tuple[torch.Tensor, ...], plain: Kernel) -> Kernel | None:
    """One that gave `plain`'s result and gradients on such states, if there is any."""
    query, options = states[0], attention.options
    if query.device.type not in DEVICES or query.dtype not in (torch.float16, torch.bfloat16):
        return None
    special = tuple(name for name in _BEYOND_VARLEN if options.get(name) is not None)
    if is_flash(attention.implementation):
        make = _flash
    elif attention.implementation != "eager" and not special and not options.get("dropout"):
        make = _varlen
    else:
        return None
    key = (
        make,
        query.device,
        query.dtype,
        *(state.shape[1:] for state in states),
        attention.window,
        special,
        attention.shares,
    )
    if key not in _verdicts:
        trial = make(attention._replace(options={**options, "dropout": 0.0}))
        _verdicts[key] = _agrees(trial, plain, states, attention.shares)
    return make(attention) if _verdicts[key] else None


def _agrees(kernel: Kernel, plain: Kernel, like: tuple[torch.Tensor, ...], shares: bool) -> bool:
    tokens = int(_TRIAL_LENGTHS.sum())
    runs = Segments(
        (1, tokens), _TRIAL_LENGTHS, _TRIAL_LENGTHS < 0, like[0].device, _TRIAL_PREFIXES if shares else None
    )
    # Apart from the graph, so that a checkpoint around the caller records the same with and without this trial.
    unrecorded = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unrecorded:
        generator = torch.Generator().manual_seed(0)
        states = [torch.randn(tokens, *each.shape[1:], generator=generator).to(each).requires_grad_() for each in like]
        try:
            outputs = [plain(states, runs), kernel(states, runs)]
            expected, found = ([out, *torch.autograd.grad(out, states, outputs[0].detach())] for out in outputs)
            pairs = zip(expected, found, strict=True)
            fault = None if all((a - b).float().norm() <= 0.05 * a.float().norm() for a, b in pairs) else "other values"
        except Exception as error:  # a kernel may be missing, or refuse this GPU or head size, in any way
            fault = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    if fault:
        logger.warning("The fused attention kernel gave %s, so attention runs in a slower loop over samples.", fault)
    return fault is None


def forget_trials() -> None:
    """Have each kernel compared again, as after one was replaced."""
    _verdicts.clear()
