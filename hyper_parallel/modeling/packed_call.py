"""Lays packed rows out as a form requires, and puts the model's outputs back in the places of their tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import host_copy, on_host, upload
from hyper_parallel.modeling.attention_kernels import is_flash
from hyper_parallel.modeling.context import ContextSlice
from hyper_parallel.modeling.context_group import ContextGroup
from hyper_parallel.modeling.linear_head import LogitTransform
from hyper_parallel.modeling.patch import ForwardPatch
from hyper_parallel.modeling.segments import OFFSETS, SampleRows, Segments, moved

# The kinds of form, the fastest first.
KINDS = {
    "samples": "attention runs sample by sample",
    "packed": "it separates a packed row's samples by position_ids",
    "flat": "it separates a packed row's samples by cu_seq_lens",
    "rows": "each sample gets a row of its own, so packing saves nothing (packing=none packing.pad=longest does)",
    "given": "its inputs reach it unchecked",
}


class Form(NamedTuple):
    """How a model is run on packed rows.

    sequence_layers: classes of layer that get each sample in a row of its own.
    rotaries: classes of rotary embedding that get one sample at a time.
    transform: how logits follow from the output layer; None where that is unknown, and all are made.
    shares: whether samples that begin alike may hold those tokens once.
    """

    kind: str
    sequence_layers: tuple[type, ...] = ()
    rotaries: tuple[type, ...] = ()
    transform: LogitTransform | None = None
    shares: bool = False

    def __str__(self) -> str:
        parts = [KINDS[self.kind]]
        if own := [kind.__name__ for kind in (*self.sequence_layers, *self.rotaries)]:
            parts.append(f"{' and '.join(own)} see{'s' * (len(own) == 1)} one sample at a time")
        parts.append("all logits are made" if self.transform is None else "logits are made at targets only")
        return "; ".join(parts)


# Looking through a large model's modules for each micro-batch would take a millisecond or more.
_AXES: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


def position_axes(model: Any) -> int:
    """The number of axes that a position has. It is read from the rotary module, since a config may not say."""
    if not isinstance(model, torch.nn.Module):
        return 1
    if model not in _AXES:
        sections = (getattr(module, "mrope_section", None) for module in model.modules())
        _AXES[model] = len(next(filter(None, sections), [0]))
    return _AXES[model]


def fit_positions(model: Any, model_inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model with several axes keeps samples apart only if it gets the plain positions and then all its axes."""
    positions = model_inputs.get("position_ids")
    if positions is None or positions.ndim != 2 or (axes := position_axes(model)) == 1:
        return model_inputs
    return {**model_inputs, "position_ids": positions.expand(axes + 1, -1, -1)}


def _per_token(inputs: Mapping[str, Any], shape: tuple[int, int]) -> dict[str, int]:
    """The inputs that have a value for each token, and the dimension of their rows."""
    found = {}
    for name, value in inputs.items():
        if name == "inputs_embeds" and value is not None:
            found[name] = 0
        elif torch.is_tensor(value) and value.shape[-2:] == shape and "_values" not in name and "grid" not in name:
            found[name] = value.ndim - 2
    return found


def flattened(inputs: Mapping[str, Any], segments: Segments) -> dict[str, Any]:
    """The inputs in one row, with the samples' offsets."""
    flat = {
        name: inputs[name].flatten(dim, dim + 1).unsqueeze(dim)
        for name, dim in _per_token(inputs, segments.shape).items()
    }
    edges, longest = segments.edges, int(segments.lengths.max())
    return {**inputs, **flat, **dict(zip(OFFSETS, (edges, edges, longest, longest), strict=True))}


def _take_rows(inputs: Mapping[str, Any], rows: SampleRows) -> dict[str, Any]:
    """The inputs with each sample in its own row. Media need no change, since the samples keep their order."""
    real, taken = rows.groups[0].real_tokens(), {}
    for name, dim in _per_token(inputs, rows.whole.shape).items():
        # Rows that are taken on the host have a copy there too, in which the loss finds its targets.
        known = host_copy(inputs[name])
        (value,) = rows.take(inputs[name] if known is None else known, dim)
        if name not in ("position_ids", "text_position_ids", "inputs_embeds"):
            value = value.masked_fill(moved(real, value.device) == 0, IGNORE_INDEX if "labels" in name else 0)
        taken[name] = moved(value, inputs[name].device)
    return {**inputs, **taken}


def _targets_in(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    if inputs.get("shift_labels") is not None:
        return inputs["shift_labels"]
    if (labels := inputs.get("labels")) is None:
        return None
    return upload(torch.nn.functional.pad(on_host(labels)[:, 1:], (0, 1), value=IGNORE_INDEX), labels.device)


class PackedCall:
    """One call of a model. It gets `args` and `inputs`, in which the samples and targets lie as the attributes say.

    inner: the transformers model in `model`, if there is one.
    scored: the targets, if the loss makes the call.
    segments: None if the inputs are not packed samples.
    context: None unless they are a context slice.
    """

    def __init__(
        self,
        model: Any,
        inner: Any,
        form: Form,
        args: tuple[Any, ...],
        inputs: Mapping[str, Any],
        scored: Any,
        cp_group: ContextGroup | None,
    ) -> None:
        self.args, self.inputs, self._inner, self._form = args, dict(inputs), inner, form
        self.targets: Any = _targets_in(inputs) if scored is None else scored
        self.is_scored = scored is not None
        self.segments: Any = None
        self.context: ContextSlice | None = None
        self.head: ForwardPatch | None = None
        self._given: Any = None
        self._rows: SampleRows | None = None
        if "prefix_parents" in inputs and not form.shares:
            raise ConfigError(
                f"{type(model).__name__} cannot take shared prefixes. Call it through hp.loss_share or "
                "hp.target_logprobs, which unshare them, or set packing.share_prefixes=false."
            )
        if form.kind == "given":
            return
        named = dict(zip(["input_ids"], args, strict=False)) | self.inputs
        has_tokens = any(named.get(name) is not None for name in ("input_ids", "inputs_embeds"))
        if "cp_token_index" in named:
            self._take_slice(type(model).__name__, named, cp_group)
            return
        segments = Segments.of(named, self.targets) if has_tokens else None
        if segments is None:
            self._check_as_given(type(model).__name__)
        elif self.is_scored or segments.are_packed or segments.padding.any():
            self.segments = self._given = segments
            self.args, self.inputs = (), dict(fit_positions(model, self._lay_out(named)))

    def _take_slice(self, name: str, inputs: dict[str, Any], cp_group: ContextGroup | None) -> None:
        if cp_group is None:
            raise ConfigError(
                f"{name} gets one context slice of parallel.cp, and would not see the others. Call hp.prepare_model("
                "model, cp_group=loader.cp_group), or if the model attends across slices itself, give form='given'."
            )
        if inputs.get("labels") is not None and inputs.get("shift_labels") is None:
            raise ConfigError("The labels of a context slice cannot be shifted. Give the model shift_labels too.")
        if inputs.get("attention_mask") is not None:
            raise ConfigError("A context slice takes no attention_mask, since its samples are known. Leave it out.")
        self.context = ContextSlice(inputs.pop("cp_token_index"), cp_group)
        self.segments = self._given = self.context.segments()
        inputs = self.context.with_whole_types(inputs) if self._inner.config.sub_configs else inputs
        self.args, self.inputs = (), dict(fit_positions(self._inner, self._lay_out(inputs)))

    def _lay_out(self, inputs: dict[str, Any]) -> dict[str, Any]:
        kind, mask = self._form.kind, inputs.get("attention_mask")
        if kind == "packed" and (self._needs_offsets(inputs) if mask is None else mask.ndim == 4):
            kind = "rows"
        if kind == "packed" and inputs.get("output_router_logits") and self.segments.padding.any():
            kind = "rows"  # with no mask, the padding would count in the router's loss
        if self._inner is not None or kind == "rows":
            inputs = {name: value for name, value in inputs.items() if name not in (*OFFSETS, "prefix_parents")}
        if kind != "packed":
            inputs.pop("attention_mask", None)
        if kind == "rows":
            inputs = self._in_rows(inputs)
        elif kind == "flat":
            inputs = flattened(inputs, self.segments)
            self.segments = replace(self.segments, shape=(1, int(self.segments.lengths.sum())))
        if self._inner is not None:
            inputs["use_cache"] = False
            if kind in ("samples", "rows"):
                # Given a mask, transformers looks for no packed samples, and keeps padding out of a router's loss.
                inputs["attention_mask"] = self.segments.real_tokens()
        return inputs

    def _needs_offsets(self, inputs: Mapping[str, Any]) -> bool:
        """Whether only `cu_seq_lens` tell where the samples are, and the model reads positions."""
        if self._inner is None or inputs.get("cu_seq_lens_q") is None:
            return False
        by_positions = Segments.of({**inputs, "cu_seq_lens_q": None}, self.targets)
        return by_positions is None or by_positions.starts.tolist() != self.segments.starts.tolist()

    def _in_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if torch.is_tensor(kept := inputs.get("logits_to_keep", 0)) or kept:
            raise ConfigError(
                "logits_to_keep counts places in a packed row, but this model gets a row for each sample. Leave it out."
            )
        self._rows = rows = self.segments.in_one_group
        (self.segments,) = rows.groups
        inputs, self.targets = _take_rows(inputs, rows), _take_rows({"labels": self.targets}, rows)["labels"]
        positions = inputs.get("position_ids")
        if self._inner is not None and positions is not None and positions.ndim == 2:
            counted = torch.arange(positions.shape[1], device="cpu")
            if ((on_host(positions) == counted) | (on_host(self.segments.real_tokens()) == 0)).all():
                del inputs["position_ids"]  # some models count from another number than 0
        return inputs

    def _check_as_given(self, name: str) -> None:
        """Inputs that are not packed samples reach the model as they are, unless that is known to be wrong."""
        mask, inner = self.inputs.get("attention_mask"), self._inner
        config: Any = None if inner is None else inner.config.get_text_config()
        advice = "If the model does handle that, call hp.prepare_model(model, form='given')."
        if self.is_scored and mask is not None and getattr(mask, "ndim", 0) == 4 and inner is not None:
            is_local = any(getattr(config, each, None) for each in ("sliding_window", "attention_chunk_size"))
            if (
                is_local
                or self._form.sequence_layers
                or self._form.kind == "rows"
                or is_flash(config._attn_implementation)
            ):
                raise ConfigError(f"Some layers of {name} would not follow a 4-D attention_mask of your own. {advice}")
            mask = torch.where(mask, 0, torch.finfo(inner.dtype).min) if mask.dtype == torch.bool else mask
            self.inputs["attention_mask"] = mask.to(inner.dtype)

    @property
    def moves_tokens(self) -> bool:
        return self.segments is not self._given

    def put_back(self, value: Any) -> Any:
        """An output with a value for each token, in the places that the tokens were given in."""
        rows, width = self.segments.shape
        if not torch.is_tensor(value) or value.ndim != 3 or value.shape[0] != rows or value.shape[1] < width:
            return value
        if self.head is not None and value.shape[:2] == (1, 1):
            return value  # the one token that the loss lets the output layer give
        value = value[:, -width:]  # behind any virtual tokens
        return value[0].unflatten(0, self._given.shape) if self._rows is None else self._rows.put_back([value])
