"""The fields of a sample, and how each is cut, joined, padded, shifted and sliced.

A sample is a dict with `input_ids`. It may also have `labels` that are aligned with them, masks and media.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from hyper_parallel.data.constants import (
    DEFAULT_FIELD_PACK_DIMS,
    IGNORE_INDEX,
    OMNI_CP_PAD_VALUES,
    OMNI_CP_TOKEN_FIELDS,
    OMNI_INTERNAL_FIELDS,
    OMNI_LOSS_INPUT_FIELDS,
    PAD_TOKEN_ID,
    TYPE2INDEX,
)
from hyper_parallel.data.errors import ConfigError, DataError, RecordError, check_choice, check_integer, suggest
from hyper_parallel.data.groups import GROUP_KEYS, cut_lengths, member_lengths

Sample = dict[str, Any]
FieldDims = Mapping[str, int | None]

PER_TOKEN = -1
NEVER_TARGETS = [PAD_TOKEN_ID, *TYPE2INDEX["input"].values()]
# These are rebuilt for a whole row, or folded into the row's labels and positions.
REBUILT = {"input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "text_position_ids"}
# These describe the token that is predicted, so they move one place to the left with the labels.
SHIFTED = ("stream_loss_mask",)
# In a micro-batch, the per-target values of `fields.NAME` have the key EXTRA + NAME.
EXTRA = "fields."
# With shared prefixes: the flat place that predicts each target, its id, and each sample's last place and targets.
SHARED_TARGETS = ("target_places", "target_ids", "sample_ends", "sample_targets")
OF_PAIRS = ("pairs", "num_pairs_in_batch")
FOR_THE_LOSS = (
    *SHARED_TARGETS,
    *OF_PAIRS,
    *OMNI_LOSS_INPUT_FIELDS,
    "shift_labels",
    "num_items_in_batch",
    "target_sample",
    "sample_source",
)
# With an attention_mask, transformers would let packed samples attend to each other.
NOT_FOR_THE_MODEL = {
    *FOR_THE_LOSS,
    *OMNI_INTERNAL_FIELDS,
    "attention_mask",
    "next_token",
    "token_sample",
    "sample_address",
    "sample_group",
}

_BUILT_IN = DEFAULT_FIELD_PACK_DIMS | dict.fromkeys(OMNI_CP_TOKEN_FIELDS, PER_TOKEN)
_ON_PADDING = {"labels": IGNORE_INDEX, "token_types": -1}
_ON_SLICE_PADDING = OMNI_CP_PAD_VALUES | {"shift_labels": IGNORE_INDEX}
# A sample without one of these masks is not masked by it.
_ON_TOKENS = {"stream_loss_mask": 1, "router_attention_mask": 1, "token_types": -1}


class Fields:
    """All fields that samples may have: the built-in ones, those of the dataset's media, and the user's.

    dims: for each field, `PER_TOKEN` if it has one value per token, None if it is left out, and otherwise the dimension
        on which the samples' values are concatenated, as for media.
    extras: the `fields` setting, which declares values for the loss only, one per `sample` or per `token`.
    restarts: whether each piece of a split sample counts its positions from 0, as in the built-in rows.
    """

    def __init__(
        self,
        field_dims: FieldDims | None = None,
        media_dims: FieldDims | None = None,
        restarts: bool = False,
        extras: Mapping[str, str] | None = None,
    ) -> None:
        if field_dims is not None and not isinstance(field_dims, Mapping):
            raise ConfigError(
                f"field_dims={field_dims!r} must map field names to dimensions, such as {{depth_maps: 0}}."
            )
        for name, dim in (field_dims or {}).items():
            if dim is not None:
                check_integer(f"field_dims.{name}", dim, least=PER_TOKEN)
            if name in OMNI_CP_TOKEN_FIELDS and dim != PER_TOKEN:
                raise ConfigError(
                    f"field_dims.{name}={dim} is not allowed: {name} has one value per token. Remove the entry."
                )
        self.dims: dict[str, int | None] = {**_BUILT_IN, **(media_dims or {}), **(field_dims or {})}
        self.restarts, self.extras = restarts, check_extras(extras, self.dims)

    @property
    def per_token(self) -> set[str]:
        """The names of the fields that flattening and context parallelism apply to."""
        return {
            "shift_labels",
            "token_sample",
            "token_target",
            *(name for name, dim in self.dims.items() if dim == PER_TOKEN),
        }

    def cut(self, sample: Any, start: int, stop: int) -> Sample:
        """Return tokens `start` to `stop` of a sample. Whole-sample values, such as media, stay with the first piece.

        An undeclared field, which only a user's own `pack_fn` accepts, is cut if it is as long as the sample.
        """
        if not isinstance(sample, Mapping) or "input_ids" not in sample:
            raise ConfigError(
                "Only a dict with input_ids can be cut to fit a row. Raise packing.seq_len, "
                "or set packing.oversized to drop or single."
            )
        length, piece = len(sample["input_ids"]), {}
        kept: Any = slice(start, stop)
        if sample.get("group_lengths") is not None:
            whole, lengths = member_lengths(sample), cut_lengths(sample, stop)
            kept = np.flatnonzero(np.arange(length) < np.repeat(np.cumsum(whole) - whole + lengths, whole))
        for name, value in sample.items():
            dim = self.dims.get(name, PER_TOKEN if _last_size(value) == length else None)
            if name == "group_lengths" and value is not None:
                piece[name] = lengths[lengths > 0]
            elif name in self.extras:
                piece[name] = self.extra(sample, name)[kept] if self.extras[name] == "token" else value
            elif value is None or dim is None:
                piece[name] = value
            elif dim == PER_TOKEN:
                piece[name] = _check_per_token(name, to_array(value), length)[..., kept]
            elif start == 0:
                piece[name] = value
        if self.restarts and np.ndim(piece.get("position_ids", 0)) == 1:
            piece["position_ids"] = piece["position_ids"] - start
        return piece

    def extra(self, sample: Mapping[str, Any], name: str) -> np.ndarray:
        """A sample's values of one of `extras`, as [tokens, ...]. A `token` field may list only the targets' values."""
        if sample.get(name) is None:
            raise DataError(f"A sample has no {name}, which fields.{name} declares.{suggest(name, sample)}")
        try:
            values, length = to_array(sample[name]), len(sample["input_ids"])
            if values.dtype.kind not in "biuf":
                raise ValueError
        except ValueError:
            raise DataError(f"A sample's {name} must hold only numbers, in lists of equal lengths.") from None
        if self.extras[name] == "sample":
            return np.broadcast_to(values, (length, *values.shape))
        if values.shape[:1] == (length,):
            return values
        mask = target_mask(sample)
        targets = np.arange(1, length) if mask is None else np.flatnonzero(mask[1:]) + 1
        if values.shape[:1] != targets.shape:
            raise DataError(
                f"A sample's {name} has shape {values.shape}, and fields.{name}=token needs a value for each of its "
                f"{length} tokens, or of its {len(targets)} targets, first."
            )
        spread = np.zeros((length, *values.shape[1:]), values.dtype)
        spread[targets] = values
        return spread

    def arrays(self, sample: Any) -> dict[str, np.ndarray]:
        """Check a sample, and return its declared fields as arrays. Undeclared strings and scalars are left out."""
        if not isinstance(sample, Mapping) or sample.get("input_ids") is None:
            raise DataError(
                "Only a dict with input_ids can be packed by field. Set data.data_transform to tokenise the samples, "
                "or dataloader.pack_fn to pack them your own way."
            )
        length, arrays = len(sample["input_ids"]), {}
        for name, value in sample.items():
            if name not in self.dims:
                if _is_tensor(value):
                    raise unknown_field(name, self.dims)
            elif value is not None and (dim := self.dims[name]) is not None:
                array = to_array(value)
                if dim == PER_TOKEN:
                    arrays[name] = _check_per_token(name, array, length, name in REBUILT and name != "position_ids")
                else:
                    arrays[name] = array if array.ndim else array[None]
        if length and arrays["input_ids"].dtype.kind not in "iu":
            raise DataError(f"A sample's input_ids must be integers, not {arrays['input_ids'].dtype}.")
        if "attention_mask" in arrays and not arrays["attention_mask"].all():
            raise DataError(
                "A sample's attention_mask has zeros, and a packed row has no mask. Tokenise without padding."
            )
        if "loss_mask" in arrays:
            check_loss_mask(arrays["loss_mask"])
        positions = arrays.get("position_ids")
        if positions is not None and positions.ndim == 1 and (positions != np.arange(length)).any():
            raise DataError(
                "A sample's position_ids do not count 0, 1, 2, ..., and a packed row marks where each sample begins "
                "by them. Leave them out, and give samples that were already packed one by one."
            )
        return arrays


def check_extras(extras: Any, dims: FieldDims = _BUILT_IN) -> dict[str, str]:
    if not isinstance(extras, Mapping | None):
        raise ConfigError(f"fields={extras!r} must map names to sample or token, as +fields.advantage=sample does.")
    for name, kind in (extras or {}).items():
        check_choice(f"fields.{name}", kind, ("sample", "token"))
        if name in dims or name in NOT_FOR_THE_MODEL or name in GROUP_KEYS:
            raise ConfigError(f"fields.{name} has the name of a built-in field, or of one in field_dims. Rename it.")
    return dict(extras or {})


def refuse_extras(extras: Mapping[str, str] | None, kind: str) -> None:
    """Raise if the `fields` setting is used with `data=kind`, whose samples cannot have extra fields."""
    if extras:
        raise ConfigError(
            f"fields.{min(extras)} is declared, and data={kind} cannot give it. "
            "Remove it, or use data=text, chat, preference or stream."
        )


def _check_per_token(name: str, array: np.ndarray, length: int, flat: bool = False) -> np.ndarray:
    if (array.shape if flat else array.shape[-1:]) != (length,):
        raise DataError(f"A sample's {name} has shape {array.shape}, and needs one value for each of {length} tokens.")
    return array


def is_torch(value: Any) -> bool:
    # This layer runs without torch, and a value can be a tensor only once somebody has imported it.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], Number) or _is_tensor(value[0]))
    return (isinstance(value, np.ndarray) or is_torch(value)) and value.ndim > 0


def _last_size(value: Any) -> int | None:
    if not _is_tensor(value):
        return None
    if isinstance(value, list | tuple):
        return len(value) if isinstance(value[0], Number) else None
    return value.shape[-1]


def to_array(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray) and is_torch(value):
        # NumPy has no bfloat16, and float32 holds it exactly.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    return np.asarray(value)


def has_weights(mask: Any) -> bool:
    """Whether an array or a tensor holds anything but 0 and 1."""
    return bool(((mask != 0) & (mask != 1)).any())


def check_loss_mask(mask: Any) -> None:
    if has_weights(mask):
        raise DataError(
            "A loss_mask holds values other than 0 and 1, and it only says which tokens are targets. "
            "Give weights as stream_loss_mask."
        )


def target_mask(sample: Mapping[str, Any]) -> np.ndarray | None:
    """Which tokens may be targets, by `labels`, the loss masks and media placeholders. None if there is no mask.

    A first token is never a target, whatever this says of it.
    """
    masks = [to_array(sample[key]) != 0 for key in ("loss_mask", "stream_loss_mask") if sample.get(key) is not None]
    if sample.get("labels") is not None:
        masks.append(to_array(sample["labels"]) != IGNORE_INDEX)
    ids = to_array(sample.get("input_ids", ()))
    if ids.size and ids.min() < 0:
        masks.append(~np.isin(ids, NEVER_TARGETS))
    if len({mask.shape for mask in masks}) > 1:
        raise RecordError(f"its labels and loss masks differ in shape: {', '.join(str(mask.shape) for mask in masks)}")
    return np.logical_and.reduce(masks) if masks else None


def count_sample_targets(sample: Mapping[str, Any]) -> int:
    mask, length = target_mask(sample), len(sample["input_ids"])
    if mask is not None and mask.shape != (length,):
        raise RecordError(f"its labels or loss mask have shape {mask.shape}, and it has {length} tokens.")
    return max(length - 1, 0) if mask is None else int(mask[1:].sum())


def resolve_pad_id(pad_id: int | None) -> int:
    if pad_id is None:
        return PAD_TOKEN_ID
    check_integer("pad_id", pad_id, least=PAD_TOKEN_ID)
    return pad_id


def unknown_field(name: str, dims: FieldDims) -> ConfigError:
    # Declaring such a mask, or leaving it out, would make targets of the tokens that it masks.
    is_mask = "mask" in name.lower()
    first = " If it says which tokens are targets, name it loss_mask. If not:" if is_mask else suggest(name, dims)
    return ConfigError(
        f"A sample has the tensor field {name}, and nothing says how to pack it.{first} Declare it with "
        f"+dataloader.pack_fn.field_dims.{name}=-1 if it has one value a token, =0 to join it on its first "
        "dimension as media are, or =null to leave it out. "
        f"If it is for the loss alone, set +fields.{name}=token or =sample."
    )


def token_field(name: str, parts: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """An array full of the field's padding, whose shape is the leading axes of `parts` and then `shape`."""
    axes = {part.shape[:-1] for part in parts}
    if len(axes) > 1:
        raise DataError(f"Samples differ in the leading dimensions of {name}: {sorted(axes)}. Give all the same.")
    return np.full((*axes.pop(), *shape), _ON_PADDING.get(name, 0), np.result_type(*{part.dtype for part in parts}))


def absent_value(name: str) -> int:
    """The value of this field on the tokens of a sample that does not have it."""
    return _ON_TOKENS.get(name, 0)


def join_media(name: str, parts: Sequence[np.ndarray], dim: int) -> np.ndarray:
    try:
        return np.concatenate(parts, axis=dim)
    except ValueError:
        shapes = ", ".join(map(str, sorted({part.shape for part in parts})[:4]))
        raise DataError(
            f"{name} cannot be joined on dimension {dim}: it has the shapes {shapes}. Make the other dimensions "
            f"alike in every sample, or set +dataloader.pack_fn.field_dims.{name} to the one that varies."
        ) from None


def slice_padding(name: str) -> int:
    """The value of this field on the padding that context parallelism adds to a row."""
    return _ON_SLICE_PADDING.get(name, 0)


@dataclass(frozen=True)
class MediaLayout:
    """What the batching layer must know of a dataset's media. It applies to micro-batches of only text too.

    position_axes: 3 where the model takes multi-axis (M-RoPE) positions.
    field_dims: the processor's fields beyond the default ones, and the dimension that each is joined on.
    input_names: a field's name in the model, where that differs.
    dummies: placeholder id to a small sample of that modality, for micro-batches that lack it.
    processor: the `MediaProcessor` behind the samples, if any; `model=tiny` is built to fit it.
    """

    position_axes: int = 1
    field_dims: Mapping[str, int] = field(default_factory=dict)
    input_names: Mapping[str, str] = field(default_factory=dict)
    dummies: Mapping[int, Sample] = field(default_factory=dict)
    processor: Any = None


def layout_of(dataset: Any) -> MediaLayout:
    return getattr(dataset, "media_layout", None) or MediaLayout()


def merge_layouts(layouts: Iterable[MediaLayout | None]) -> MediaLayout | None:
    """Combine the layouts of a blend's sources. A source with only text has None."""
    given = [layout for layout in layouts if layout is not None]
    if not given:
        return None
    if len({layout.position_axes for layout in given}) > 1:
        raise ConfigError("The media sources of a blend differ in their position axes. Give all the same processor.")
    return MediaLayout(
        given[0].position_axes,
        {name: dim for layout in given for name, dim in layout.field_dims.items()},
        {name: own for layout in given for name, own in layout.input_names.items()},
        {placeholder: dummy for layout in given for placeholder, dummy in layout.dummies.items()},
        next((layout.processor for layout in given if layout.processor is not None), None),
    )
