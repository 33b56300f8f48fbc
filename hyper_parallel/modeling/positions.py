"""Plain positions for a model that takes them on several axes (M-RoPE)."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

# Looking through a large model's modules for each micro-batch would take a millisecond or more.
_AXES: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


def position_axes(model: Any) -> int:
    """From the rotary module, since a config may leave the sections to the model's defaults."""
    if not isinstance(model, torch.nn.Module):
        return 1
    if model not in _AXES:
        sections = (getattr(module, "mrope_section", None) for module in model.modules())
        _AXES[model] = len(next(filter(None, sections), [0]))
    return _AXES[model]


def fit_positions(model: Any, model_inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Such a model keeps packed samples apart only when it gets all its axes, and the plain positions before them."""
    positions = model_inputs.get("position_ids")
    if positions is None or positions.ndim != 2 or (axes := position_axes(model)) == 1:
        return model_inputs
    return {**model_inputs, "position_ids": positions.expand(axes + 1, -1, -1)}
