"""Turns a micro-batch into the inputs of a model and of its loss, and counts the targets in those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from hyper_parallel.batching.context_slices import ContextSlices
from hyper_parallel.batching.sample_placement import place_samples
from hyper_parallel.data.constants import IGNORE_INDEX, PAD_TOKEN_ID, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, check_bool, check_choice, check_integer
from hyper_parallel.data.fields import (
    EXTRA,
    FOR_THE_LOSS,
    NOT_FOR_THE_MODEL,
    SHIFTED,
    FieldDims,
    Fields,
    check_loss_mask,
    layout_of,
    slice_padding,
)
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.device import host_copy, on_host, upload

Inputs = dict[str, Any]

_TOKEN_TYPES = {TYPE2INDEX["input"][modality]: kind for kind, modality in enumerate(("image", "video", "audio"), 1)}
_PLACEHOLDERS = {index: (side, modality) for side, row in TYPE2INDEX.items() for modality, index in row.items()}
_NEEDED = frozenset(("input_ids", "labels", "position_ids"))
_PLAIN = _NEEDED | {"cu_seq_lens", "packing_length", "next_token", "num_items_in_batch"}
_INT64, _NO_NEXT = np.dtype(np.int64), np.empty(0, np.int64)


class GetBatch:
    """Called with a micro-batch, it returns `(model_inputs, loss_inputs)` on the same device.

    The batch is unchanged.

    It turns placeholders and unknown padding into the model's ids, shifts the labels, flattens, and slices, in that
    order. `loss_mask` and `stream_loss_mask` come out aligned with `shift_labels`. `model_inputs` has `use_cache=False`
    and no `attention_mask`, since a transformers model keeps packed samples apart only then.

    - `flatten`: one row, with `cu_seq_lens_q/k` and `max_length_q/k` for variable-length attention kernels.
    - `cp_rank`, `cp_size`, `cp_layout`: this rank's slice of every row. Rows are first padded until they divide, with
      -100 in labels, -1 in `token_types` and `mm_token_type_ids`, and otherwise 0. `cp_token_index` gives each token's
      place among the whole micro-batch's B·S, which `cu_seq_lens_q/k` still describe, or -1 for added padding.
      Under `per_sample` a slice is one row, whose width differs from rank to rank, and no rank takes the rows' padding.
    - `attention_ratio`: that of `AttentionCost`, by which `per_sample` evens out the ranks' work.
    - `media_token_ids`: placeholder id to the model's own id.
    - `position_axes`: 3 for a model with M-RoPE; by default the dataset's.

    To put gathered slices back in order (under `per_sample`, this gives the samples' tokens without padding):

    ```python
    places = torch.cat([index.flatten() for index in gathered_indices])  # each rank's cp_token_index
    values = torch.cat([part.flatten(0, 1) for part in gathered_parts])  # each rank's [B, slice, ...]
    whole = values[places.argsort()][(places < 0).sum() :]  # [B·S, ...]
    ```
    """

    def __init__(
        self,
        flatten: bool = False,
        cp_rank: int = 0,
        cp_size: int = 1,
        cp_layout: str | None = None,
        media_token_ids: Mapping[int, int] | None = None,
        position_axes: int | None = None,
        field_dims: FieldDims | None = None,
        dataset: Any = None,
        attention_ratio: int = AttentionCost().attention_ratio,
    ) -> None:
        check_bool("dataloader.get_batch.flatten", flatten)
        check_integer("parallel.cp", cp_size)
        check_integer("cp_rank", cp_rank, least=0, most=cp_size - 1)
        cp_layout = "contiguous" if cp_layout is None else cp_layout
        check_choice("parallel.cp_layout", cp_layout, CP_LAYOUTS)
        layout = layout_of(dataset)
        self.flatten, self.cp_rank, self.cp_size, self.cp_layout = flatten, cp_rank, cp_size, cp_layout
        self.attention_ratio = AttentionCost(attention_ratio).attention_ratio
        self.media_token_ids = dict(media_token_ids or {})
        for placeholder, token in self.media_token_ids.items():
            if placeholder not in _PLACEHOLDERS:
                raise ConfigError(f"media_token_ids maps {placeholder!r}, which is none of {sorted(_PLACEHOLDERS)}.")
            check_integer(f"media_token_ids[{placeholder}]", token, least=0)
        self.position_axes = layout.position_axes if position_axes is None else position_axes
        check_integer("dataloader.get_batch.position_axes", self.position_axes)
        self.input_names = layout.input_names
        self.token_fields = Fields(field_dims, layout.field_dims).per_token

    def __call__(self, batch: Mapping[str, Any]) -> tuple[Inputs, Inputs]:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not torch.is_tensor(ids) or ids.is_cpu:
            return self._split(batch)
        copies = {name: host_copy(value) for name, value in batch.items() if torch.is_tensor(value)}
        if any(copy is None for copy in copies.values()):
            return self._split(batch)
        # Working on the CPU never waits for the device, and leaves each result a host copy for the model and the loss.
        on_device = {id(copy): batch[name] for name, copy in copies.items() if batch[name].device == ids.device}

        def moved(value: Any) -> Any:
            if torch.is_tensor(value) and id(value) not in on_device:
                on_device[id(value)] = upload(value, ids.device)
            return on_device.get(id(value), value)

        model_inputs, loss_inputs = self._split({**batch, **copies})
        if (index := model_inputs.get("cp_token_index")) is not None and (slices := ContextSlices.of(index)):
            slices.note(moved(index))
        return (
            {name: moved(value) for name, value in model_inputs.items()},
            {name: moved(value) for name, value in loss_inputs.items()},
        )

    def _split(self, batch: Mapping[str, Any]) -> tuple[Inputs, Inputs]:
        if type(batch) is dict and _NEEDED <= batch.keys() <= _PLAIN and (inputs := self._of_plain(batch)):
            return inputs
        is_shared = isinstance(batch, Mapping) and "prefix_parents" in batch
        needed = ("input_ids", "target_ids" if is_shared else "labels", "position_ids")
        if not isinstance(batch, Mapping) or not all(name in batch for name in needed):
            raise ConfigError(
                "GetBatch needs a dict with input_ids, labels and position_ids. "
                "If dataloader.collate_fn gives something else, set dataloader.get_batch too."
            )
        fields = {name: value for name, value in batch.items() if not name.startswith(EXTRA)}
        extras = {name.removeprefix(EXTRA): value for name, value in batch.items() if name not in fields}
        if is_shared:
            self.check_sharing()
            fields["input_ids"] = fields["input_ids"].clamp(min=0)
        else:
            extras = self._align(fields, extras)
        model_inputs = {
            self.input_names.get(name, name): fields[name] for name in fields if name not in NOT_FOR_THE_MODEL
        }
        # A cache, like a mask, turns off transformers' detection of packed samples.
        model_inputs["use_cache"] = False
        return model_inputs, {name: fields[name] for name in FOR_THE_LOSS if name in fields} | extras

    def _of_plain(self, batch: Inputs) -> tuple[Inputs, Inputs] | None:
        """A compiled fast path for CPU batches of text that only need their labels shifted. None for other batches."""
        if self.flatten or self.cp_size > 1 or self.media_token_ids or self.position_axes > 1 or self.input_names:
            return None
        given, labels = batch["input_ids"], batch["labels"]
        if not (given.is_cpu and labels.is_cpu):
            return None
        ids, targets, last = given.numpy(), labels.numpy(), batch.get("next_token", _NO_NEXT)
        if last is not _NO_NEXT and (type(last) is not torch.Tensor or (last := last.numpy()).shape != (len(targets),)):
            return None
        if not (ids.dtype is targets.dtype is last.dtype is _INT64 and ids.ndim == targets.ndim == 2 and targets.size):
            return None
        shifted, mask = np.empty(targets.shape, np.int64), np.empty(targets.shape, np.bool_)
        if _shift_rows(ids, targets, last, shifted, mask):
            given = _without_padding(given)
        loss_inputs = {"labels": labels, "loss_mask": torch.from_numpy(mask), "shift_labels": torch.from_numpy(shifted)}
        if "num_items_in_batch" in batch:
            loss_inputs["num_items_in_batch"] = batch["num_items_in_batch"]
        return {"input_ids": given, "position_ids": batch["position_ids"], "use_cache": False}, loss_inputs

    def check_sharing(self) -> None:
        """Raise if these settings cannot be used with shared prefixes."""
        for option, is_set in (("parallel.cp", self.cp_size > 1), ("dataloader.get_batch.flatten", self.flatten)):
            if is_set:
                raise ConfigError(f"packing.share_prefixes=true does not go with {option}. Unset one of them.")

    def _align(self, fields: Inputs, extras: Inputs) -> Inputs:
        """Shift, flatten and slice `fields`. Returns the part of `extras` that belongs to this rank's targets."""
        self._replace_placeholders(fields)
        _shift(fields)
        self._stack_positions(fields)
        if extras and self.cp_size > 1:
            fields["token_target"] = fields["loss_mask"].flatten().cumsum(0).view_as(fields["labels"]) - 1
        if self.flatten:
            for name in self.token_fields & fields.keys():
                fields[name] = fields[name].flatten(-2).unsqueeze(-2)
        if self.flatten or self.cp_size > 1:
            _describe_segments(fields)
        if self.cp_size > 1:
            self._slice_context(fields)
        if "token_sample" in fields:
            fields["target_sample"] = fields["token_sample"][fields["loss_mask"]].long()
        if "token_target" not in fields:
            return extras
        own = fields.pop("token_target")[fields["loss_mask"]]
        return {name: values[own] for name, values in extras.items()}

    def _replace_placeholders(self, fields: Inputs) -> None:
        given = fields["input_ids"]
        if given.is_cpu and not self.media_token_ids:
            fields["input_ids"] = _without_padding(given)
            return
        ids = given.masked_fill(given == PAD_TOKEN_ID, 0)
        if self.media_token_ids:
            kinds = fields.get("mm_token_type_ids", torch.zeros_like(given))
            for placeholder, token in self.media_token_ids.items():
                here = given == placeholder
                ids.masked_fill_(here, token)
                if placeholder in _TOKEN_TYPES:
                    kinds = kinds.masked_fill(here, _TOKEN_TYPES[placeholder])
                else:
                    fields["labels"] = fields["labels"].masked_fill(fields["labels"] == placeholder, token)
            fields["mm_token_type_ids"] = kinds
        # Looking would make a text run wait for its device, whose embedding refuses a negative id anyway.
        if self.media_token_ids and (lowest := int(ids.min())) < 0:
            raise _unmapped(lowest)
        fields["input_ids"] = ids

    def _stack_positions(self, fields: Inputs) -> None:
        """M-RoPE models keep packed samples apart only when plain positions come as an extra first axis."""
        positions = fields["position_ids"]
        if positions.ndim == 2 and self.position_axes > 1:
            fields["text_position_ids"] = positions
            positions = positions.expand(self.position_axes, -1, -1)
        if positions.ndim == 3 and "text_position_ids" in fields:
            fields["position_ids"] = torch.cat([fields["text_position_ids"][None], positions])

    def _slice_context(self, fields: Inputs) -> None:
        rows, width = fields["input_ids"].shape
        edges = fields["cu_seq_lens"].numpy(force=True)
        if self.cp_layout == "per_sample":
            owners = sample_owners(edges, _padding_of(fields), self.cp_size, self.attention_ratio)
            own = np.flatnonzero(owners == self.cp_rank)
            places = own[None] if len(own) else np.full((1, 1), -1)
        else:
            padded = context_owners(rows, width, edges, self.cp_size, self.cp_layout)
            owners, columns = padded[:, :width].ravel(), np.nonzero(padded == self.cp_rank)[1].reshape(rows, -1)
            places = np.where(columns < width, np.arange(rows)[:, None] * width + columns, -1)
        slices = ContextSlices(owners, self.cp_rank, self.cp_size, dict(fields))
        index = torch.from_numpy(places).to(fields["input_ids"].device, non_blocking=True)
        for name in self.token_fields & fields.keys():
            # The place -1 reads the padding that is added at the end.
            fields[name] = pad(fields[name].flatten(-2), (0, 1), value=slice_padding(name))[..., index]
        fields["cp_token_index"] = index
        slices.note(index)


def _padding_of(fields: Inputs) -> np.ndarray:
    """Which places of the flattened rows lie past their row's samples, and predict nothing."""
    is_padding = ~fields["loss_mask"].numpy(force=True).ravel()
    if "packing_length" not in fields:
        return np.zeros_like(is_padding)
    used = fields["packing_length"].numpy(force=True).reshape(-1, 1)
    return is_padding & (np.arange(len(is_padding) // len(used)) >= used).ravel()


def _without_padding(ids: torch.Tensor) -> torch.Tensor:
    # NumPy is several times faster than torch on small int64 arrays, and most batches need no change.
    values = ids.numpy()
    if (lowest := int(values.min())) < PAD_TOKEN_ID:
        raise _unmapped(lowest)
    return torch.from_numpy(np.maximum(values, 0)) if lowest < 0 else ids


@kernel
def _shift_rows(ids: np.ndarray, labels: np.ndarray, last: np.ndarray, shifted: np.ndarray, mask: np.ndarray) -> bool:
    """Fill `shifted` and `mask`; `last` ends the rows, unless it is empty. Returns whether any id is negative."""
    for row in range(len(labels)):
        source, target, is_target = labels[row, 1:], shifted[row], mask[row]
        for at in range(len(source)):
            target[at] = source[at]
        target[-1] = last[row] if len(last) else IGNORE_INDEX
        for at in range(len(target)):
            is_target[at] = target[at] != IGNORE_INDEX
    bits = 0
    for row in range(len(ids)):
        source = ids[row]
        for at in range(len(source)):
            bits |= source[at]
    return bits < 0


def _shift(fields: Inputs) -> None:
    if "loss_mask" in fields:
        check_loss_mask(fields["loss_mask"])
        fields["labels"] = fields["labels"].masked_fill(fields["loss_mask"] == 0, IGNORE_INDEX)
    labels, last = fields["labels"], fields.get("next_token", IGNORE_INDEX)
    shifted = labels.new_empty(labels.shape)
    # Through NumPy views on the CPU, for speed.
    source, target = (labels.numpy(), shifted.numpy()) if labels.is_cpu else (labels, shifted)
    target[:, :-1] = source[:, 1:]
    target[:, -1] = last.numpy() if labels.is_cpu and torch.is_tensor(last) else last
    fields["shift_labels"], fields["loss_mask"] = shifted, torch.as_tensor(target != IGNORE_INDEX, device=labels.device)
    for name in SHIFTED:
        if name in fields:
            fields[name] = pad(fields[name][..., 1:], (0, 1))


def _describe_segments(fields: Inputs) -> None:
    if "cu_seq_lens" not in fields:
        raise ConfigError("Flattening and context parallelism need cu_seq_lens. Have dataloader.collate_fn give it.")
    edges = fields["cu_seq_lens"]
    fields["max_length_q"] = fields["max_length_k"] = int(edges.diff().max())
    fields["cu_seq_lens_q"] = fields["cu_seq_lens_k"] = edges.to(fields["input_ids"].device, non_blocking=True)


def _unmapped(token: int) -> ConfigError:
    if token not in _PLACEHOLDERS:
        return ConfigError(f"A sample holds the id {token}, which is no token and no placeholder. Mend its transform.")
    side, modality = _PLACEHOLDERS[token]
    return ConfigError(
        f"A sample holds the {side} {modality} placeholder {token}, and the model's id for it is unknown. "
        f"Set +data.{side}_token_ids.{modality} under data=omni, or give GetBatch media_token_ids."
    )


def target_ids(loss_inputs: Mapping[str, Any]) -> torch.Tensor:
    """The targets' ids in order, with or without shared prefixes. `IGNORE_INDEX` may stand between them."""
    return loss_inputs["shift_labels" if "shift_labels" in loss_inputs else "target_ids"]


def count_targets(loss_inputs: Mapping[str, Any]) -> int:
    """How many targets this micro-batch has."""
    return int((on_host(target_ids(loss_inputs)) != IGNORE_INDEX).sum())


def loss_items(loss_inputs: Mapping[str, Any], cp_size: int = 1) -> tuple[float, int]:
    """The number of items in this micro-batch and in its whole step. Items are pairs if it has any, or else targets.

    A context slice has all pairs of its micro-batch, and counts its share of them.
    """
    if "pairs" in loss_inputs:
        return len(loss_inputs["pairs"]) / cp_size, _count(loss_inputs["num_pairs_in_batch"])
    return count_targets(loss_inputs), _count(loss_inputs["num_items_in_batch"])


def _count(value: torch.Tensor | int) -> int:
    return int(on_host(value) if isinstance(value, torch.Tensor) else value)


CP_LAYOUTS = ("contiguous", "zigzag", "per_document", "per_sample")


def context_columns(
    rows: int, width: int, cu_seq_lens: np.ndarray | None, cp_rank: int, cp_size: int, layout: str
) -> np.ndarray:
    """The columns of each row that one context-parallel rank takes: [rows, n], ascending, with n equal on all ranks.

    A column of `width` or more is padding, added so that the row divides evenly.
    """
    return np.nonzero(context_owners(rows, width, cu_seq_lens, cp_size, layout) == cp_rank)[1].reshape(rows, -1)


def context_owners(rows: int, width: int, cu_seq_lens: np.ndarray | None, cp_size: int, layout: str) -> np.ndarray:
    """The rank of each token, in rows that are padded until they divide evenly. Not for `per_sample`.

    Only `per_document` reads `cu_seq_lens`, the segment ends over the flattened rows.
    """
    chunks = 2 * cp_size if layout == "zigzag" else cp_size
    chunk = -(-width // chunks)
    if layout == "per_document":
        edges = np.arange(rows + 1) * width if cu_seq_lens is None else cu_seq_lens.astype(np.int64)
        owners = _document_owners(edges, cp_size).reshape(rows, width)
        # Tokens left over from the zigzag, and then the padding, are dealt in turn: the counts come out equal.
        owners = np.pad(owners, ((0, 0), (0, chunk * chunks - width)), constant_values=-1)
        spare = owners < 0
        owners[spare] = np.arange(np.count_nonzero(spare)) % cp_size
        return owners
    numbers = np.arange(chunks)
    ranks = np.minimum(numbers, chunks - 1 - numbers) if layout == "zigzag" else numbers
    return np.tile(np.repeat(ranks, chunk), (rows, 1))


def sample_owners(cu_seq_lens: np.ndarray, is_padding: np.ndarray, cp_size: int, attention_ratio: int) -> np.ndarray:
    """The rank of each token of the flattened rows under `per_sample`, or -1 in the segments that are all padding."""
    lengths = np.diff(cu_seq_lens)
    lengths = lengths[lengths > 0]
    is_sample = ~np.logical_and.reduceat(is_padding, np.cumsum(lengths) - lengths)
    runs, ranks = place_samples(lengths[is_sample], cp_size, attention_ratio)
    owners = np.full(len(is_padding), -1)
    owners[np.repeat(is_sample, lengths)] = np.repeat(ranks, runs)
    return owners


def _document_owners(edges: np.ndarray, cp_size: int) -> np.ndarray:
    """Each token's rank when every segment is divided by zigzag, or -1 for the tokens that are left over.

    Those are the first tokens of a segment, which attend to the fewest others and so matter least to the balance.
    """
    lengths = np.diff(edges)
    chunk, spare = np.divmod(lengths, 2 * cp_size)
    offset = np.arange(edges[-1]) - np.repeat(edges[:-1] + spare, lengths)
    number = offset // np.repeat(np.maximum(chunk, 1), lengths)
    return np.where(offset < 0, -1, np.minimum(number, 2 * cp_size - 1 - number))
