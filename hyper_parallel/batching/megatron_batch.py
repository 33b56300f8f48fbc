"""A micro-batch in Megatron's two layouts, whole or as one context rank's slice."""

import numpy as np
import torch

from hyper_parallel.batching.context_parallel import context_columns
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.metadata import expand_ranges

Batch = dict[str, torch.Tensor]


def dense_batch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    edges: torch.Tensor | None,
    cp_rank: int,
    cp_size: int,
) -> Batch:
    """[B, S / cp]. With the segments' `edges`, an `attention_mask` of [B, 1, S / cp, S] that is true where hidden."""
    rows, width = ids.shape
    layout = "zigzag" if cp_size > 1 else "contiguous"
    columns = torch.from_numpy(context_columns(1, width, None, cp_rank, cp_size, layout)[0])
    batch = _named(ids[:, columns], positions[:, columns], targets[:, columns])
    if edges is not None:
        segments = torch.bucketize(torch.arange(rows * width), edges.long(), right=True).view(rows, 1, 1, width)
        is_later = torch.arange(width) > columns[:, None]
        batch["attention_mask"] = (segments.transpose(2, 3)[:, :, columns] != segments) | is_later
    return batch


def packed_batch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    edges: torch.Tensor,
    used: torch.Tensor,
    multiple: int,
    cp_rank: int,
    cp_size: int,
) -> Batch:
    """[1, B·S / cp], with each sample padded to `multiple`. What is left of a row is a sequence with no target.

    The keys are Megatron Bridge's, where `cu_seqlens` counts the padding and an `argmin` is a tensor's length.
    """
    rows, width = ids.shape
    starts, lengths = edges.numpy()[:-1].astype(np.int64), edges.diff().numpy().astype(np.int64)
    is_sample = starts % width < used.numpy()[starts // width]
    starts, lengths = starts[is_sample], lengths[is_sample]
    room, row_of = -(-lengths // multiple) * multiple, starts // width
    taken = np.bincount(row_of, room, rows).astype(np.int64)
    # Only packing.oversized=single and packing.pad=longest give rows of a width that the planner did not fill.
    left = max(-(-width // multiple) * multiple, taken.max()) - taken
    order = np.argsort(np.concatenate([row_of, np.flatnonzero(left)]), kind="stable")
    real, padded = (np.concatenate([sizes, left[left > 0]])[order] for sizes in (lengths, room))
    bounds = np.concatenate([[0], np.cumsum(padded)])

    source = torch.from_numpy(expand_ranges(starts, lengths))
    place = torch.from_numpy(expand_ranges(bounds[:-1][order < len(lengths)], lengths))
    total = int(bounds[-1])
    counting = torch.from_numpy(expand_ranges(np.zeros_like(padded), padded))
    fills = torch.zeros(total, dtype=ids.dtype), counting, torch.full((total,), IGNORE_INDEX)
    fields = [
        fill.index_copy(0, place, values.flatten()[source])
        for fill, values in zip(fills, (ids, positions, targets), strict=True)
    ]
    columns = torch.from_numpy(context_columns(1, total, bounds, cp_rank, cp_size, "per_document"))
    return _named(*(values[columns] for values in fields)) | {
        "cu_seqlens": torch.tensor(bounds[None], dtype=torch.int32),
        "cu_seqlens_unpadded": torch.tensor(np.concatenate([[0], np.cumsum(real)])[None], dtype=torch.int32),
        "cu_seqlens_argmin": torch.tensor([[len(bounds)]]),
        "cu_seqlens_unpadded_argmin": torch.tensor([[len(bounds)]]),
        "max_seqlen": torch.tensor([[padded.max()]], dtype=torch.int32),
    }


def _named(ids: torch.Tensor, positions: torch.Tensor, targets: torch.Tensor) -> Batch:
    """Megatron's loss takes any id where `loss_mask` is 0, but not -100 in every kernel."""
    mask = targets != IGNORE_INDEX
    return {"tokens": ids, "labels": targets * mask, "loss_mask": mask.float(), "position_ids": positions}
