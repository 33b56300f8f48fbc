"""Reads records that already hold token ids, with their masks and the boundaries of packed rows."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.fields import Sample, has_weights
from hyper_parallel.data.online.record_values import find_column, is_missing, list_columns, structure_of
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.encoder import Encoder, check_unicode

TOKEN_COLUMNS = ["input_ids", "labels", "attention_mask", "loss_mask", "completion_mask", "assistant_masks"]
_MASK_COLUMNS = [name for name in TOKEN_COLUMNS if name not in ("input_ids", "attention_mask")]
_LIKE_A_MASK = re.compile(r"(?i)(?!special_tokens_mask).*(mask|weights|label_ids|target_ids)")
# How a packed row says where its samples begin. The first that it has counts.
BOUNDARY_COLUMNS = {
    **dict.fromkeys(("seq_lengths", "seq_lens"), "lengths"),
    **dict.fromkeys(("cu_seqlens", "cu_seq_lens", "seq_start_id"), "starts"),
    "position_ids": "positions",
    **dict.fromkeys(("seq_idx", "document_ids"), "numbers"),
}
_COMPARED_IDS = 256


def is_tokenised(record: Mapping[str, Any]) -> bool:
    return not is_missing(record.get("input_ids"))


def is_numbers(value: Any) -> bool:
    """Whether it is an array, as a mask or weights would be."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, int | float | list) or bool(getattr(value, "ndim", 0))


def unused_kind(record: Mapping[str, Any], name: str) -> str:
    """The kind of note for a column beside `input_ids` that is not read."""
    if not is_numbers(record.get(name)):
        return "other_column"
    is_mask = _LIKE_A_MASK.match(name) and not any(is_numbers(record.get(each)) for each in _MASK_COLUMNS)
    return "unread_mask" if is_mask else "token_column"


def unread_masks(notes: Mapping[str, int], unread_columns: Sequence[str]) -> dict[str, int]:
    """The same notes for a table's columns that the transform was not given, judged by those that it was."""
    tokenised, *masked = (notes.get(note("column", f"{name} → tokens"), 0) for name in ("input_ids", *_MASK_COLUMNS))
    names = filter(_LIKE_A_MASK.match, unread_columns) if tokenised and not any(masked) else ()
    return {note("unread_mask", name): tokenised for name in names}


def masked_samples(ids: np.ndarray, mask: np.ndarray) -> list[Sample]:
    return [{"input_ids": ids, "labels": np.where(mask, ids, IGNORE_INDEX)}] if mask[1:].any() else []


def read_tokenised(record: Mapping[str, Any], id_limit: int, notes: set[str]) -> list[Sample]:
    return _read(record, id_limit, notes)[0]


def token_places(record: Mapping[str, Any]) -> tuple[int, list[np.ndarray]]:
    """How many input_ids a record has, and which of them each of its samples holds."""
    _, kept, pieces = _read(record, 2**63 - 1, set())
    places = np.flatnonzero(kept)
    return len(kept), [places[piece] for piece in pieces]


def _read(record: Mapping[str, Any], id_limit: int, notes: set[str]) -> tuple[list[Sample], np.ndarray, list[slice]]:
    """Return the samples, an array that is zero at padding, and each sample's slice of the unpadded tokens."""
    fields = {name: values for name in TOKEN_COLUMNS if (values := _integers(record, name)) is not None}
    if "input_ids" not in fields:
        raise RecordError(f"it has no input_ids; {list_columns(record)}.")
    for name, values in fields.items():
        if len(values) != len(fields["input_ids"]):
            raise RecordError(f"it has {len(fields['input_ids'])} input_ids but {len(values)} {name}.")
    notes.update(note("column", f"{name} → tokens") for name in fields)
    attended = fields.pop("attention_mask", None)
    kept = np.ones_like(fields["input_ids"]) if attended is None else attended
    cuts = _sample_starts(record, kept, notes)
    if attended is not None:
        fields = {name: values[attended != 0] for name, values in fields.items()}
    ids = fields.pop("input_ids")
    if len(outside := ids[(ids < 0) | (ids >= id_limit)]):
        raise RecordError(f"its input_ids hold {outside[0]}, and the tokenizer's ids are 0 to {id_limit - 1}.")
    pieces = [slice(*span) for span in pairwise([0, *cuts, len(ids)]) if span[0] < span[1]]
    if not fields:
        return [{"input_ids": ids[piece]} for piece in pieces], kept, pieces
    for name in fields.keys() - {"labels"}:
        if has_weights(fields[name]):
            raise RecordError(f"its {name} holds values other than 0 and 1, and a mask cannot weigh tokens.")
    mask = np.logical_and.reduce([each != (IGNORE_INDEX if name == "labels" else 0) for name, each in fields.items()])
    if "labels" in fields and (fields["labels"] != ids)[mask].any():
        raise RecordError(
            f"its labels differ from its input_ids. Each must be the id at the same place, or {IGNORE_INDEX}; "
            "do not shift them."
        )
    # Packers mask each sample's first token, which is no target anyway.
    if pieces and (all(mask[piece][1:].all() for piece in pieces) and mask.any() if cuts else mask.all()):
        notes.add(note("plain_labels"))
        return [{"input_ids": ids[piece]} for piece in pieces], kept, pieces
    pieces = [piece for piece in pieces if mask[piece][1:].any()]
    return [sample for piece in pieces for sample in masked_samples(ids[piece], mask[piece])], kept, pieces


def _integers(record: Mapping[str, Any], name: str) -> np.ndarray | None:
    column = find_column(record, name)
    if column is None or is_missing(record[column]):
        return None
    try:
        values = np.asarray(structure_of(record[column]))
    except ValueError:
        values = np.asarray(None)
    is_flags = "mask" in name and values.dtype.kind in "bf" and np.isin(values, (0, 1)).all()
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu" and not is_flags):
        raise RecordError(f"its {name} must be a flat list of integers.")
    return values.astype(np.int64)


def _sample_starts(record: Mapping[str, Any], attended: np.ndarray, notes: set[str]) -> list[int]:
    """The offsets at which the second and later samples of a row begin, once its padding is removed."""
    kept = attended != 0
    names = {str(column).strip().lower() for column in record}
    given = (name for name in BOUNDARY_COLUMNS if name in names and np.ndim(_shallow(record, name)) == 1)
    name = next(given, "attention_mask")
    # With no such column, an attention mask may number the samples: 1, 1, 2, 2, 2.
    values = attended if name == "attention_mask" else _integers(record, name)
    assert values is not None
    form, size = BOUNDARY_COLUMNS.get(name, "numbers"), int(kept.sum())
    if form in ("positions", "numbers"):
        if len(values) != len(kept):
            raise RecordError(f"it has {len(kept)} input_ids but {len(values)} {name}.")
        steps = np.diff(values[kept])
        cuts = np.flatnonzero(steps <= 0 if form == "positions" else steps) + 1
    else:
        cuts = np.cumsum(values) if form == "lengths" else values
        end = int(cuts[-1]) if len(cuts) else 0
        fits = end in (size, len(kept)) if form == "lengths" else end <= len(kept)
        if not fits or (np.diff(cuts, prepend=0) < 0).any():
            raise RecordError(f"its {name} do not divide its {len(kept)} input_ids into samples.")
        if end != size:  # they count the padding too
            cuts = np.concatenate([[0], np.cumsum(kept)])[cuts]
    inside = [cut for cut in cuts.tolist() if 0 < cut < size]
    if name != "attention_mask":
        notes.add(note("column", f"{name} → boundaries"))
    if inside:
        notes.add(note("packed", name))
    return inside


def _shallow(record: Mapping[str, Any], name: str) -> Any:
    """Enough of a column to tell a flat list from a single value, or from rows of positions."""
    value = structure_of(record[find_column(record, name) or name])
    return value[:1] if isinstance(value, list | tuple) and value else None if isinstance(value, list) else value


def are_ids_of(text: str, ids: np.ndarray, encoder: Encoder) -> bool:
    """Whether this tokenizer could have made `ids` from `text`, allowing for truncation, chunks and a template."""
    check_unicode(text)
    head = ids[:_COMPARED_IDS].tolist()
    said, wanted = (_letters(each) for each in (encoder.tokenizer.decode(head, skip_special_tokens=True), text[:4096]))
    if not said or not wanted or wanted[:64] in said or (len(said) > 3 and said[:64] in wanted):
        return True
    (own,) = encoder.encode([text])
    given = ids.tolist()
    theirs, ours = (set(pairwise(each)) if min(len(own), len(given)) > 3 else set(each) for each in (given, own))
    return 3 * len(theirs & ours) >= min(len(theirs), len(ours))


def _letters(text: str) -> str:
    return "".join(text.casefold().split())
