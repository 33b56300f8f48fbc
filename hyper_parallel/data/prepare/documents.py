"""Records to the arrays that a shard stores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.fields import has_weights, target_mask
from hyper_parallel.data.indexed.writer import smallest_dtype
from hyper_parallel.data.transform import Transform

_NOTHING = np.empty(0, np.int64)


class Documents(NamedTuple):
    """Documents end to end, at least one for each record. `mask` is None where no document is `masked`.

    counts: each record's documents.  dropped: records that gave no token.
    errors: the position of each bad record, and its error, which is a `RecordError` where it may be skipped.
    unrendered: how much the transform's counter of that name grew.  notes: the same, for its record_warnings.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray | None
    masked: np.ndarray
    counts: np.ndarray
    dropped: int
    errors: list[tuple[int, DataError]]
    unrendered: Counter[str]
    notes: Mapping[str, int] = MappingProxyType({})


def make_documents(transform: Any, records: Sequence[Any]) -> Documents:
    documents: list[tuple[np.ndarray, np.ndarray | None]] = []
    counts, errors, dropped = [], [], 0
    transform = Transform.of(transform)
    before, noted = transform.unrendered, transform.notes
    for position, outcome in enumerate(transform.apply(records)):
        try:
            if isinstance(outcome, RecordError):
                raise outcome
            made = [document for document in map(_storable, outcome) if len(document[0])]
            dropped += not made
        except DataError as error:
            errors.append((position, error))
            made = []
        documents += made or [(_NOTHING, None)]
        counts.append(len(made) or 1)
    tokens = np.concatenate([ids for ids, _ in documents], dtype=np.int64, casting="unsafe")
    masked = np.array([mask is not None for _, mask in documents])
    masks = [np.ones(len(ids), bool) if mask is None else mask for ids, mask in documents] if masked.any() else None
    lengths = np.array([len(ids) for ids, _ in documents])
    if tokens.min(initial=0) < 0:
        document = np.searchsorted(np.cumsum(lengths), tokens.argmin(), "right")
        position = int(np.searchsorted(np.cumsum(counts), document, "right"))
        errors.append((position, _unstorable(f"holds the negative id {tokens.min()}")))
    tokens = tokens.astype(smallest_dtype(tokens.max(initial=0)))
    mask = None if masks is None else np.concatenate(masks)
    unrendered = transform.unrendered - before
    return Documents(
        tokens, lengths, mask, masked, np.array(counts), dropped, errors, unrendered, transform.notes - noted
    )


def _unstorable(fault: str) -> DataError:
    return DataError(
        f"its sample {fault}, and prepared data holds only token ids and a loss mask. "
        "Set data.cache=false to transform records as they are read."
    )


def _storable(sample: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """A sample's ids and mask. Anything else in it that could reach a model is an error, and never lost silently.

    Single values, such as a record's id, are left out.
    """
    if not isinstance(sample, (dict, Mapping)) or "input_ids" not in sample:
        raise _unstorable("is not a dict with input_ids")
    ids = np.asarray(sample["input_ids"])
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise RecordError(f"its input_ids must be integers in one dimension, not {ids.dtype} of shape {ids.shape}.")
    if len(sample) == 1:
        return ids, None
    for key, value in sample.items():
        if key == "input_ids" or value is None:
            continue
        if key not in ("labels", "loss_mask", "attention_mask"):
            if key == "group_lengths":
                raise DataError("its sample is a group. Give data.data_transform has_groups = True, or has_pairs.")
            if not isinstance(value, str | int | float | np.generic):
                raise _unstorable(f"has the field {key}")
            continue
        values = np.asarray(value)
        if values.shape != ids.shape:
            raise RecordError(f"its {key} has shape {values.shape}, and its input_ids {ids.shape}.")
        if key == "labels" and ((values != ids) & (values != IGNORE_INDEX)).any():
            raise _unstorable(f"has labels that are neither the token at their place nor {IGNORE_INDEX}")
        if key == "loss_mask" and has_weights(values):
            raise _unstorable("has weights in its loss_mask")
        if key == "attention_mask" and (values != 1).any():
            raise _unstorable("has an attention_mask that hides tokens")
    return ids, target_mask(sample)
