"""The built-in `pack_fn` and `collate_fn` as one compiled pass, for datasets that hold only tokens and masks."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.target_constructor import TargetConstructor
from hyper_parallel.data.constants import IGNORE_INDEX, PAD_TOKEN_ID
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey, TokenPayloads

_NO_MASK = np.empty(0, np.bool_)


@kernel
def _measure(offsets: np.ndarray, starts: np.ndarray, stops: np.ndarray, row_starts: np.ndarray) -> int:
    """The length of the longest row, or -1 if a span's length differs from the plan's."""
    for sample in range(len(starts)):
        if offsets[sample + 1] - offsets[sample] != stops[sample] - starts[sample]:
            return -1
    longest = 0
    for row in range(len(row_starts) - 1):
        longest = max(longest, offsets[row_starts[row + 1]] - offsets[row_starts[row]])
    return longest


@kernel
def _fill(
    tokens: np.ndarray,
    mask: np.ndarray,
    offsets: np.ndarray,
    row_starts: np.ndarray,
    pad_id: int,
    ids: np.ndarray,
    labels: np.ndarray,
    positions: np.ndarray,
    edges: np.ndarray,
    used: np.ndarray,
) -> int:
    """Write every output, and return how many of `edges` were used. Loops over slices, from 0, are vectorised."""
    width = ids.shape[1]
    edges[0], count = 0, 1
    for row in range(len(row_starts) - 1):
        column = 0
        for sample in range(row_starts[row], row_starts[row + 1]):
            source = tokens[offsets[sample] : offsets[sample + 1]]
            stop = column + len(source)
            to_ids, to_labels = ids[row, column:stop], labels[row, column:stop]
            to_positions = positions[row, column:stop]
            for at in range(len(source)):
                token = np.int64(source[at])
                to_ids[at], to_labels[at], to_positions[at] = token, token, at
            if len(mask):
                allowed = mask[offsets[sample] : offsets[sample + 1]]
                for at in range(len(source)):
                    to_labels[at] = to_labels[at] if allowed[at] else IGNORE_INDEX
            if len(source):
                to_labels[0] = IGNORE_INDEX
                edges[count] = row * width + stop
                count += 1
            column = stop
        used[row] = column
        if column < width:
            for at in range(column, width):
                ids[row, at], labels[row, at], positions[row, at] = pad_id, IGNORE_INDEX, at - column
            edges[count] = (row + 1) * width
            count += 1
    return count


def _with_one_pad_id(pack_fn: FieldPacker, collate_fn: RowCollator) -> RowCollator:
    """The collator, with the pad id that either of the two was given. It is the collator that writes the padding."""
    if pack_fn.pad_id in (PAD_TOKEN_ID, collate_fn.pad_id):
        return collate_fn
    if collate_fn.pad_id != PAD_TOKEN_ID:
        raise ConfigError(
            f"dataloader.pack_fn.pad_id={pack_fn.pad_id} and dataloader.collate_fn.pad_id={collate_fn.pad_id} "
            "differ. Set one of them."
        )
    collate_fn = copy(collate_fn)
    collate_fn.pad_id = pack_fn.pad_id
    return collate_fn


class TokenConstructor(PackingDataConstructor):
    """Gives what `PackingDataConstructor` gives with a `FieldPacker` and a `RowCollator`, many times faster."""

    takes_tokens = True

    def __init__(self, pack_fn: FieldPacker, collate_fn: RowCollator, *, seq_len: int) -> None:
        super().__init__(pack_fn, collate_fn, seq_len=seq_len)
        self.pad_id = _with_one_pad_id(pack_fn, collate_fn).pad_id

    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        if not isinstance(payloads, TokenPayloads) or payloads.plan is not plan:
            return super().construct(plan, payloads)
        (tokens, offsets, mask), arrays = payloads.spans, payloads.plan
        row_starts = arrays.row_starts
        sound = len(offsets) == len(arrays.starts) + 1 and offsets[-1] <= len(tokens if mask is None else mask)
        longest = _measure(offsets, arrays.starts, arrays.stops, row_starts) if sound else -1
        if longest < 0:
            raise DataError("The dataset's read_tokens gave spans of other lengths than its metadata promised.")
        shape = len(row_starts) - 1, max(longest, 1 if self.pads_to_longest else self.seq_len)
        ids, labels, positions = np.empty(shape, np.int64), np.empty(shape, np.int64), np.empty(shape, np.int64)
        edges, used = np.empty(len(offsets) + shape[0], np.int32), np.empty(shape[0], np.int64)
        mask = _NO_MASK if mask is None else mask
        count = _fill(tokens, mask, offsets, row_starts, self.pad_id, ids, labels, positions, edges, used)
        return {
            "input_ids": torch.from_numpy(ids),
            "labels": torch.from_numpy(labels),
            "position_ids": torch.from_numpy(positions),
            "packing_length": torch.from_numpy(used),
            "cu_seq_lens": torch.from_numpy(edges[:count]),
        }


def build_constructor(
    pack_fn: Callable[..., Any],
    collate_fn: Callable[..., Any],
    *,
    seq_len: int,
    dataset: Any = None,
    pad: str = "seq_len",
    fields: Mapping[str, str] | None = None,
    share_prefixes: bool = False,
) -> PackingDataConstructor:
    """Choose a constructor: the compiled one if it gives the same batches, and otherwise a general one."""
    if type(pack_fn) is FieldPacker and type(collate_fn) is RowCollator:
        collate_fn = copy(_with_one_pad_id(pack_fn, collate_fn))
        collate_fn.trims = pad == "longest"
        groups, pairs = (dataset.has_groups, dataset.has_pairs) if isinstance(dataset, Dataset) else (False, False)
        if fields or share_prefixes or groups or pairs:
            return TargetConstructor(
                pack_fn, collate_fn, seq_len=seq_len, fields=fields, share_prefixes=share_prefixes, pairs=pairs
            )
        is_compiled = isinstance(dataset, Dataset) and dataset.read_tokens is not None
        constructor = (TokenConstructor if is_compiled else PackingDataConstructor)(
            pack_fn, collate_fn, seq_len=seq_len
        )
        constructor.pads_to_longest = collate_fn.trims
        return constructor
    return PackingDataConstructor(pack_fn, collate_fn, seq_len=seq_len)
