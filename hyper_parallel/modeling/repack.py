"""Has a model's backbone compute a padded batch without its padding, and equal beginnings once.

The trainer above it sees no change. A call that cannot be repacked with the same result reaches the backbone as it is.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import has_weights
from hyper_parallel.data.logger import warn_once
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.packed_call import Form, position_axes
from hyper_parallel.modeling.packed_forward import CACHES, PackedForward
from hyper_parallel.modeling.patch import is_pretrained, language_model
from hyper_parallel.modeling.proof import differ, proving
from hyper_parallel.modeling.repack_images import RowImages
from hyper_parallel.modeling.repack_row import MEDIA, PackedRow, kind_of_padding, token_dim

# The masks that each kind of padding is proven on. Holes are left alone: a loss reads the state at a hole's end as the
# prediction of the next token, and that state depends on the tokens before it.
_PROBE_MASKS = {
    "right": ["11111111111", "11111110000", "11100000000"],
    "left": ["11111111111", "00001111111", "00111100000"],
}
# The two ways in which models give a padded batch positions. Under the first, more rows begin alike.
_COUNTINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tokens": lambda real: (real.cumsum(1) - 1).clip(0),
    "columns": lambda real: np.ones_like(real).cumsum(1) - 1,
}
# The names of a layer's rates of dropout and of other noise.
_NOISE = re.compile("drop|jitter|noise")
# The head's inputs, which transformers hands on to the backbone too.
_OF_THE_HEAD = ("labels", "shift_labels", "logits_to_keep", "num_items_in_batch")


def backbone_of(model: torch.nn.Module) -> Any:
    """The part that every head calls: the decoder, or in a model with media the part that also encodes those."""
    inner = language_model(model)
    if inner is not None and not inner.config.is_encoder_decoder:
        tokens, base = inner.get_input_embeddings(), inner.base_model
        holders = [each for each in inner.modules() if is_pretrained(each) and tokens in each.modules()]
        backbone = base if base.config.sub_configs and base.get_output_embeddings() is None else holders[-1]
        if backbone.get_output_embeddings() is None:
            return backbone
    raise ConfigError(
        f"repack=True needs a decoder-only transformers model with a backbone below its head, and "
        f"{type(model).__name__} holds none. Leave repack out, and pack the samples with hp.pack_step."
    )


@dataclass(frozen=True)
class NoCache:
    """Stands where a repacked call would have returned a cache that nobody asked for, and is refused as an input."""


class Repack(PackedForward):
    """Takes over a backbone's `forward` for padded batches, as well as for packed rows.

    prove: gives the backbone's form. It is asked again when layers of a new class appear, such as an adapter's.
    pools: whether the head reads each row at its last id that is not `pad_token_id`, whatever the mask says.
    """

    def __init__(self, backbone: Any, prove: Callable[[Any], Form], pools: bool) -> None:
        super().__init__(backbone, prove(backbone), watches=True)
        self._prove, self._pools = prove, pools
        self._arguments = list(inspect.signature(type(backbone).forward).parameters)[1:]
        self._rates = {type(layer): _noise_rates(layer) for layer in backbone.modules()}
        self._countings = _prove_countings(backbone, self.form)

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trains = True  # a padded call's backward pass may follow a repacked one's, even the first
        inputs = dict(zip(self._arguments, args, strict=False)) | kwargs
        row = None if self._is_paused or self.request is not None else self._pack(inputs)
        if row is None:
            return super().__call__(forward, *args, **kwargs)
        return self._unpack(row, inputs, super().__call__(forward, **row.inputs | {"return_dict": True}))

    @torch._disable_dynamo
    def _pack(self, inputs: Mapping[str, Any]) -> PackedRow | None:
        """The call as one row. None if that would save nothing, or might give another result."""
        inputs = {name: value for name, value in inputs.items() if value is not None and name not in _OF_THE_HEAD}
        if not self._is_plain_batch(inputs):
            return None
        mask, layers = on_host(inputs["attention_mask"]), _modules_in(self.model)
        if has_weights(mask) or not mask.any() or any(map(_reads_rows, layers)):
            return None
        self._follow_changes(layers)
        real = (mask != 0).numpy()
        positions = self._positions(inputs, real)
        if positions is None or self._pools_padding(inputs, real):
            return None
        images = RowImages.of(inputs, getattr(self.model.config, "image_token_id", None), real)
        shares = self.form.shares and not self._is_noisy(layers) and not self._uncompared(inputs, images)
        row = PackedRow(real, inputs | {"position_ids": positions}, shares, images if shares else None)
        return row if row.width < real.size else None

    def _is_plain_batch(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the inputs are tokens under a 2-D mask and their media, and only states are asked for."""
        for name in CACHES:
            if isinstance(inputs.get(name), NoCache):
                raise ConfigError(f"This {name} is from a repacked call, which makes none. Give that use_cache=True.")
        mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids", inputs.get("inputs_embeds"))
        if not torch.is_tensor(mask) or tokens is None or mask.shape != tokens.shape[:2]:
            return False
        if inputs.get("use_cache") or inputs.get("is_causal") is False or self._option(inputs, "output_attentions"):
            return False
        if "seq_idx" in inputs or "prefix_parents" in inputs:
            return False
        has_placeholders = any(name.endswith(("_token_id", "_token_index")) for name in _media_of(self.model.config))

        def is_known(name: str, value: Any) -> bool:
            if not torch.is_tensor(value) or name == "position_ids":
                return name == "position_ids" or isinstance(value, int | float | str) or name.startswith("output_")
            return has_placeholders if MEDIA.match(name) else token_dim(name, value, mask.shape) is not None

        return all(is_known(name, value) for name, value in inputs.items())

    def _option(self, inputs: Mapping[str, Any], name: str) -> Any:
        """The call's value, or else the config's."""
        value = inputs.get(name)
        return getattr(self.model.config, name, getattr(self.configs[0], name, None)) if value is None else value

    def _follow_changes(self, layers: list[torch.nn.Module]) -> None:
        """Prove the backbone again if it has a new class of layer. torch's wrappers and basic layers change nothing."""
        added = {type(layer): layer for layer in layers if type(layer) not in self._rates}
        if any(not kind.__module__.startswith("torch.") for kind in added):
            if (form := self._prove(self.model)) != self.form:
                super().__init__(self.model, form, watches=True)
            self._countings = _prove_countings(self.model, form)
        self._rates |= {kind: _noise_rates(layer) for kind, layer in added.items()}

    def _positions(self, inputs: Mapping[str, Any], real: np.ndarray) -> torch.Tensor | None:
        """The position of each place, as the padded call would have it. None if the result depends on more."""
        kind, config, (rows, width) = kind_of_padding(real), self.configs[0], real.shape
        if kind not in self._countings:
            what = "padding between a row's tokens" if kind == "holes" else f"{kind} padding"
            warn_once(f"{type(self.model).__name__} does not repack batches with {what}, as the result may differ.")
            return None
        positions = inputs.get("position_ids")
        if positions is None and position_axes(self.model) > 1 and any(map(MEDIA.match, inputs)):
            if (compute := getattr(self.model, "compute_3d_position_ids", None)) is None:
                return None
            positions = compute(**{name: inputs.get(name) for name in inspect.signature(compute).parameters})
        if positions is None:
            positions, reach = upload(_COUNTINGS[self._countings[kind]](real), inputs["attention_mask"].device), width
        elif positions.ndim in (2, 3) and positions.shape[-2:] in (real.shape, (1, width)):
            positions = positions.expand(*positions.shape[:-2], rows, width)
            if _restart(given := on_host(positions).numpy(), real):
                return None
            reach = given.max() + 1
        else:
            return None
        # Beyond its original length, such a rotary embedding gives every row the frequencies of the longest.
        return None if self.form.rotaries and reach > _original_length(config) else positions

    def _pools_padding(self, inputs: Mapping[str, Any], real: np.ndarray) -> bool:
        if not self._pools:
            return False
        pad_id, columns = self.configs[0].pad_token_id, np.arange(real.shape[1])
        is_read = np.ones_like(real) if "input_ids" not in inputs else on_host(inputs["input_ids"]).numpy() != pad_id
        return not real[np.arange(len(real)), (columns * is_read).argmax(1)].all()

    def _uncompared(self, inputs: Mapping[str, Any], images: RowImages | None) -> set[str]:
        """The inputs that may set rows apart whose ids, positions and images are equal."""
        compared = {"input_ids", "attention_mask", "position_ids", *(images.parts if images else ())}
        if position_axes(self.model) > 1:  # there they only give the positions, and elsewhere a mask
            compared.add("mm_token_type_ids")
        return {name for name, value in inputs.items() if torch.is_tensor(value)} - compared

    def _is_noisy(self, layers: list[torch.nn.Module]) -> bool:
        """Whether equal tokens would get different states, which sharing would make the same."""
        return any(getattr(layer, name, 0) for layer in layers if layer.training for name in self._rates[type(layer)])

    @torch._disable_dynamo
    def _unpack(self, row: PackedRow, inputs: Mapping[str, Any], output: Any) -> Any:
        fields = row.put_back(output)
        if self._option(inputs, "use_cache"):
            fields |= {name: NoCache() for name in CACHES if name in output.__dataclass_fields__}
        output = type(output)(**fields)
        return output.to_tuple() if self._option(inputs, "return_dict") is False else output


def _prove_countings(backbone: Any, form: Form) -> dict[str, str]:
    """For each kind of padding, the positions under which the packed row gives what the padded batch gives."""
    if form.kind != "samples":  # under any other form, the row would cost as much as the batch or more
        return {}
    countings: dict[str, str] = {}
    with proving(backbone) as proof:
        PackedForward(proof.probe, form, watches=True, fused=False)
        for kind, marks in _PROBE_MASKS.items():
            real = np.array(list(map(list, marks))) == "1"
            ids = proof.batches[0]["input_ids"].flatten()[: real.size].view(real.shape)
            mask = torch.tensor(real)
            expected = proof.probe(input_ids=ids, attention_mask=mask.long(), use_cache=False)
            for name, count in _COUNTINGS.items():
                row = PackedRow(real, {"input_ids": ids, "position_ids": torch.tensor(count(real))}, shares=False)
                found = row.put_back(proof.probe(**row.inputs))
                # An output for each row, such as a pooled state, keeps the packed row's shape.
                fits = all(found[key].shape == value.shape for key, value in expected.items() if torch.is_tensor(value))
                if fits and not differ(expected.last_hidden_state[mask], found["last_hidden_state"][mask]):
                    countings[kind] = name
                    break
    return countings


def _modules_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """`model.modules()` without the names that it builds, which would slow every call."""
    found = [model]
    for module in found:
        found += (child for child in module._modules.values() if child is not None)
    return found


def _noise_rates(layer: torch.nn.Module) -> list[str]:
    if isinstance(layer, torch.nn.modules.dropout._DropoutNd):
        return ["p"]
    return [name for name, value in vars(layer).items() if type(value) in (int, float) and _NOISE.search(name)]


def _reads_rows(layer: torch.nn.Module) -> bool:
    """PEFT's hooks give a layer an adapter or an offset for each row, and NEFTune scales its noise by the width."""
    hooks = layer._forward_pre_hooks
    if hooks and any(str(getattr(each, "func", each).__module__).startswith("peft.") for each in hooks.values()):
        return True
    return layer.training and "neftune_noise_alpha" in vars(layer)


def _media_of(config: Any) -> list[str]:
    return [name for name in (*vars(config), *config.attribute_map) if MEDIA.match(name)]


def _restart(positions: np.ndarray, real: np.ndarray) -> bool:
    """Whether they go back within a row. Only some attention takes that for a new sample. Media's axes do go back."""
    if positions.ndim == 3:
        return len(positions) > 3 and _restart(positions[0], real)
    highest = np.maximum.accumulate(np.where(real, positions, -1), 1)
    return bool((real[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any())


def _original_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings
