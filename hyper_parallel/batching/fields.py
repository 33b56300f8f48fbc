"""The fields of a sample: the dimension that each is joined on, and what stands in where one is missing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import DEFAULT_FIELD_PACK_DIMS, IGNORE_INDEX, OMNI_CP_TOKEN_FIELDS, PAD_TOKEN_ID
from hyper_parallel.data.errors import ConfigError, DataError, check_integer, suggest
from hyper_parallel.data.omni.layout import layout_of

FieldDims = Mapping[str, int | None]

PER_TOKEN = -1
_BUILT_IN = DEFAULT_FIELD_PACK_DIMS | dict.fromkeys(OMNI_CP_TOKEN_FIELDS, PER_TOKEN)
_ON_PADDING = {"labels": IGNORE_INDEX, "token_types": -1}
# A sample without one of these masks is not masked by it.
_ON_TOKENS = {"stream_loss_mask": 1, "router_attention_mask": 1, "token_types": -1}


def resolve_dims(field_dims: FieldDims | None, dataset: Any = None) -> dict[str, int | None]:
    """The built-in fields, the dataset's and the user's. None means that a field is left out."""
    if field_dims is not None and not isinstance(field_dims, Mapping):
        raise ConfigError(f"field_dims={field_dims!r} must map field names to dimensions, such as {{depth_maps: 0}}.")
    for name, dim in (field_dims or {}).items():
        if dim is not None:
            check_integer(f"field_dims.{name}", dim, least=PER_TOKEN)
        if name in OMNI_CP_TOKEN_FIELDS and dim != PER_TOKEN:
            raise ConfigError(f"field_dims.{name}={dim} cannot be: {name} has one value a token. Remove the entry.")
    return {**_BUILT_IN, **layout_of(dataset).field_dims, **(field_dims or {})}


def resolve_pad_id(pad_id: int | None) -> int:
    if pad_id is None:
        return PAD_TOKEN_ID
    check_integer("pad_id", pad_id, least=PAD_TOKEN_ID)
    return pad_id


def unknown_field(name: str, dims: FieldDims) -> ConfigError:
    return ConfigError(
        f"A sample has the tensor field {name}, and nothing says how to pack it.{suggest(name, dims)} Declare it with "
        f"+dataloader.pack_fn.field_dims.{name}=-1 if it has one value a token, =0 to join it on its first "
        "dimension as media are, or =null to leave it out."
    )


def token_field(name: str, parts: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """An all-padding array that can hold `parts`: their leading axes, then `shape`."""
    axes = {part.shape[:-1] for part in parts}
    if len(axes) > 1:
        raise DataError(f"Samples differ in the leading dimensions of {name}: {sorted(axes)}. Give all the same.")
    return np.full((*axes.pop(), *shape), _ON_PADDING.get(name, 0), np.result_type(*{part.dtype for part in parts}))


def absent_value(name: str) -> int:
    """What the real tokens of a sample without this field get."""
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
