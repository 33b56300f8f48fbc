"""Our loader as the data iterator of Megatron-LM or Megatron Bridge."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from hyper_parallel.batching.get_batch import GetBatch, context_columns
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.indexed.gpt import GPTDataset
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.trainer.feed import check_even_steps, over_epochs, plain_inputs


class MegatronIterator:
    """Endless micro-batches with Megatron's keys, on the CPU: an `external` dataloader.

    The rows of `data=gpt` stay rows. Any others become one packed sequence, for `packed_seq_params`.

    - `cp_size`: the context size, where Megatron slices the batch itself. Under `parallel.cp` it comes sliced.
    - `attention_mask`: for `data=gpt`, Megatron's dense mask; by default under `data.reset_attention_mask`.
    """

    def __init__(self, loader: Any, cp_size: int = 1, attention_mask: bool | None = None) -> None:
        check_integer("cp_size", cp_size)
        check_even_steps(loader, "Megatron")
        if cp_size > 1 and loader.cp_size > 1:
            raise ConfigError(f"cp_size={cp_size} would slice again what parallel.cp has sliced. Leave one out.")
        planner, slices = loader.schedule.planner, cp_size * loader.cp_size
        self.loader, self._multiple = loader, planner.pad_multiple
        self._is_dense = isinstance(loader.source, GPTDataset)
        if attention_mask and not self._is_dense:
            raise ConfigError("Packed rows take no attention_mask. Give the model packed_seq_params(batch).")
        by_default = self._is_dense and loader.source.reset_attention_mask
        self._has_mask = by_default if attention_mask is None else attention_mask
        option, size = ("seq_len", planner.seq_len) if self._is_dense else ("pad_multiple", planner.pad_multiple)
        if slices > 1 and size % (2 * slices):
            raise ConfigError(
                f"Megatron cuts each sequence into {2 * slices} equal parts for {slices} context ranks. "
                f"Set packing.{option} to a multiple of {2 * slices}."
            )
        self._whole = GetBatch(dataset=loader.source)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        loader = self.loader
        self._batches = self._batches or over_epochs(loader)
        batch = next(self._batches)
        inputs = plain_inputs(*self._whole(batch), "Megatron")
        if self._is_dense:
            edges = batch["cu_seq_lens"] if self._has_mask else None
            return dense_batch(*inputs, edges, loader.cp_rank, loader.cp_size)
        edges, lengths = batch["cu_seq_lens"], batch["packing_length"]
        return packed_batch(*inputs, edges, lengths, self._multiple, loader.cp_rank, loader.cp_size)

    def save_state(self) -> dict[str, Any]:
        """The same on every rank, so any one rank's file restores any number of them."""
        return self.loader.state_dict()

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Go on from what `save_state` gave."""
        self.loader.load_state_dict(state)
        self._batches = None


def packed_seq_params(batch: Mapping[str, torch.Tensor], device: Any = None) -> Any:
    """The model's `packed_seq_params` for a batch of `MegatronIterator`: None for `data=gpt`."""
    from megatron.core.packed_seq_params import PackedSeqParams

    if "cu_seqlens" not in batch:
        return None
    real, padded = (batch[name][0].to(device) for name in ("cu_seqlens_unpadded", "cu_seqlens"))
    longest = int(batch["max_seqlen"])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


Batch = dict[str, torch.Tensor]


def dense_batch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    edges: torch.Tensor | None,
    cp_rank: int,
    cp_size: int,
) -> Batch:
    """Megatron's batch of rows, [B, S / cp].

    Given the segments' `edges`, it has an `attention_mask` of [B, 1, S / cp, S] that is true where attention is
    blocked.
    """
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
    """The batch under Megatron's keys. Masked labels become 0, because some of its loss kernels do not accept -100."""
    mask = targets != IGNORE_INDEX
    return {"tokens": ids, "labels": targets * mask, "loss_mask": mask.float(), "position_ids": positions}
