"""Runs a recurrent layer on a tree of shared prefixes, so that it too computes each token once.

In transformers, such a layer mixes tokens only in a few functions of its model's file, which call a package's kernel
where it is installed. While the layer runs, those functions are given the tree: a convolution gets each segment behind
the last tokens of its prefix, and a scan gets each node with the state in which its parent ended. A layer runs this way
only after `sequence_layers.py` has compared that with whole samples.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils._python_dispatch import _disable_current_modes

from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.device import upload
from hyper_parallel.modeling.segments import Segments, group_by_length, moved

# A scan rounds a length up to its chunks, which have at least this many tokens.
_CHUNK = 64
_ZERO = -1


class _Layout:
    """An order of the tokens for a kernel, in which a token may come again, and `_ZERO` stands for zeros.

    own: for each token, the place in that order of its own result.
    """

    def __init__(self, segments: Segments, places: np.ndarray, own: np.ndarray) -> None:
        self._shape = segments.shape
        self._places, self._own = upload(places + 1, segments.device), upload(own, segments.device)

    def take(self, states: Tensor) -> Tensor:
        """From [rows, width, ...] to [places, ...]."""
        if states.shape[:2] != self._shape:
            raise ValueError(f"a kernel got states of {tuple(states.shape)}, for rows of {self._shape}")
        with_zeros = torch.cat([states.new_zeros(1, *states.shape[2:]), states.flatten(0, 1)])
        return with_zeros.index_select(0, moved(self._places, states.device))

    def put_back(self, results: Tensor) -> Tensor:
        return results.index_select(0, moved(self._own, results.device)).unflatten(0, self._shape)


class _ConvolutionLayout(_Layout):
    """One row, in which each segment follows the `reach` tokens that come before it in its samples."""

    def __init__(self, segments: Segments, reach: int) -> None:
        starts = segments.starts + reach * np.arange(1, len(segments.starts) + 1)
        own = expand_ranges(starts, segments.lengths)
        places = np.full(own[-1] + 1, _ZERO)
        places[own] = np.arange(len(own))
        for start, prefix in zip(starts.tolist(), segments.prefixes or (), strict=False):
            seen = prefix[max(len(prefix) - reach, 0) :]
            places[start - len(seen) : start] = seen
        super().__init__(segments, places, own)


class _ScanLayout(_Layout):
    """Batches of nodes of similar length, each after its parents' batches. A node is a row, filled with zeros.

    batches: each one's nodes and width.
    """

    def __init__(self, segments: Segments) -> None:
        tree = segments.tree
        # Nothing waits for a leaf, so leaves of all depths share the last calls.
        is_early = np.isin(np.arange(len(tree.parents)), tree.parents) | (tree.parents < 0)
        stages, rounded = np.where(is_early, tree.depths, len(is_early)), -(-tree.lengths // _CHUNK)
        groups = (
            each for stage in np.unique(stages) for each in group_by_length(np.flatnonzero(stages == stage), rounded)
        )
        self.batches = [(nodes, int(tree.lengths[nodes].max())) for nodes in groups]
        starts, size = np.empty_like(tree.starts), 0
        for nodes, width in self.batches:
            starts[nodes], size = size + width * np.arange(len(nodes)), size + width * len(nodes)
        own, places = expand_ranges(starts, tree.lengths), np.full(size, _ZERO)
        places[own] = np.arange(len(own))
        super().__init__(segments, places, own)


_LAYOUTS: WeakKeyDictionary[Segments, dict[Any, Any]] = WeakKeyDictionary()


def _layout(kind: type, segments: Segments, *settings: int) -> Any:
    """Made once for all layers, and hidden from selective checkpointing, which expects a layer to repeat its work."""
    made = _LAYOUTS.setdefault(segments, {})
    if (kind, settings) not in made:
        with _disable_current_modes():
            made[kind, settings] = kind(segments, *settings)
    return made[kind, settings]


def _convolve(segments: Segments, kernel: Any, states: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """A causal convolution of states of [rows, channels, width]."""
    layout = _layout(_ConvolutionLayout, segments, (weight.shape[-1] - 1) * options.get("dilation", 1))
    output = kernel(layout.take(states.mT).T[None], weight, *args, **options)
    return layout.put_back(output[0].T).mT


def _scan(segments: Segments, step: Callable[..., Any], initial: str, *args: Any, **options: Any) -> Tensor:
    """`step` takes a first state as `initial`, keeps its state through zeros, and returns its output and last state."""
    layout, parents = _layout(_ScanLayout, segments), segments.tree.parents
    sizes = [len(nodes) * width for nodes, width in layout.batches]

    def by_batch(value: Any) -> list[Any]:
        if not torch.is_tensor(value) or value.ndim < 3:  # a weight has no more than heads and their sizes
            return [value] * len(sizes)
        parts = zip(layout.take(value).split(sizes), layout.batches, strict=True)
        return [part.unflatten(0, (-1, width)) for part, (_, width) in parts]

    given, named = list(map(by_batch, args)), {name: by_batch(value) for name, value in options.items()}
    outputs, states = [], dict[int, Tensor]()
    for number, (nodes, _) in enumerate(layout.batches):
        own = {name: values[number] for name, values in named.items()}
        if parents[nodes[0]] >= 0:
            own[initial] = torch.stack([states[parent] for parent in parents[nodes].tolist()])
        output, last = step(*(values[number] for values in given), **own)
        states.update(zip(nodes.tolist(), last.unbind(), strict=True))
        outputs.append(output.flatten(0, 1))
    return layout.put_back(torch.cat(outputs))


def _delta_rule(segments: Segments, kernel: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return _scan(segments, kernel, "initial_state", *args, **options | {"output_final_state": True}), None


def _mamba2(segments: Segments, kernel: Any, states: Tensor, steps: Tensor, *args: Any, **options: Any) -> Tensor:
    """The time steps are finished here, since the kernel's bias and limits would make a zero change the state."""
    steps, bias = steps.float(), options.pop("dt_bias", None)
    steps = steps if bias is None else steps + bias
    steps = softplus(steps) if options.pop("dt_softplus", False) else steps
    steps = steps.clamp(*options.pop("dt_limit", (0.0, math.inf)))
    return _scan(segments, kernel, "initial_states", states, steps, *args, **options | {"return_final_states": True})


# By their names in a model's file. If the last returns None, as it does without its package, a layer calls the others.
_ON_A_TREE: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": lambda *args, **options: None,
}
_replacing = threading.RLock()


def kernels_of(layer: torch.nn.Module) -> list[tuple[Any, str]]:
    """The functions that can be given a tree, among those that the layer may call, as (Python module, name)."""
    files = {sys.modules.get(kind.__module__) for kind in type(layer).__mro__}
    return [(file, name) for file in files for name in _ON_A_TREE if file is not None and name in vars(file)]


@contextmanager
def carrying_state(layer: torch.nn.Module, segments: Segments) -> Iterator[None]:
    """In this context the layer's kernels follow the tree. Another thread, which may be generating, gets them plain."""
    thread = threading.get_ident()

    def call(name: str, kernel: Any, *args: Any, **options: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return _ON_A_TREE[name](segments, kernel, *args, **options) if is_ours else kernel(*args, **options)

    with _replacing, ExitStack() as restore:
        for file, name in kernels_of(layer):
            restore.callback(setattr, file, name, getattr(file, name))
            setattr(file, name, partial(call, name, getattr(file, name)))
        yield
