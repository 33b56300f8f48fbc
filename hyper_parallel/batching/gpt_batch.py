"""The micro-batches and model inputs of `data=gpt`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch, Inputs
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.constants import IGNORE_INDEX, PAD_TOKEN_ID
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed.gpt import GPTDataset
from hyper_parallel.data.kernel import kernel
from hyper_parallel.distributed_data.data_constructor import Constructor

_NO_ID = -1  # no stored token is negative
_NO_MASK = np.empty(0, bool)


@kernel
def fill_rows(
    tokens: np.ndarray,
    mask: np.ndarray,
    offsets: np.ndarray,
    row_starts: np.ndarray,
    special: np.ndarray | tuple[int, int, int, int],
    fields: np.ndarray,
    by_row: np.ndarray,
) -> np.ndarray:
    """Fill the ids, labels and positions, and each row's length and next token. Return the segments' edges.

    special: four ids: the pad id, the id that is replaced by 0, the id after which positions restart, and the id after
    which a new segment begins.
    """
    pad_id, masked_id, position_eod, segment_eod = special
    rows, width = fields.shape[1:]
    edges = np.empty(rows + 1 if segment_eod == _NO_ID else rows * width + 1, np.int32)
    edges[0], count = 0, 1
    for row in range(rows):
        ids, labels, positions = fields[0, row], fields[1, row], fields[2, row]
        for column in range(width):
            positions[column] = column
        if row_starts[row] == row_starts[row + 1]:
            ids[:], labels[:] = pad_id, IGNORE_INDEX
            by_row[0, row], by_row[1, row] = 0, IGNORE_INDEX
        else:
            first = offsets[row_starts[row]]
            window = tokens[first : first + width + 1]
            for column in range(width):
                ids[column] = window[column]
            for column in range(width):
                labels[column] = window[column]
            labels[0], by_row[0, row], by_row[1, row] = IGNORE_INDEX, width, window[width]
            if len(mask):
                allowed = mask[first : first + width + 1]
                for column in range(width):
                    labels[column] = labels[column] if allowed[column] else IGNORE_INDEX
                    ids[column] = 0 if ids[column] == masked_id else ids[column]
                if not allowed[width]:
                    by_row[1, row] = IGNORE_INDEX
            if position_eod != _NO_ID:
                start = 0
                for column in range(width):
                    positions[column] = column - start
                    if window[column] == position_eod:
                        start = column + 1
            if segment_eod != _NO_ID:
                for column in range(width - 1):
                    if window[column] == segment_eod:
                        edges[count] = row * width + column + 1
                        count += 1
        edges[count] = (row + 1) * width
        count += 1
    return edges[:count].copy()


class GPTConstructor(Constructor):
    """One window a row. `position_ids` follow `reset_position_ids`, and `cu_seq_lens` follow `reset_attention_mask`."""

    takes_tokens = True
    takes_next_token = True

    def __init__(
        self, dataset: GPTDataset, pad_id: int | None = None, pack_fn: Any = None, collate_fn: Any = None
    ) -> None:
        if not isinstance(dataset, GPTDataset):
            raise ConfigError(
                "data=gpt builds batches of Megatron's samples only. For other data, choose another data=."
            )
        for name, given, stock in (("pack_fn", pack_fn, FieldPacker), ("collate_fn", collate_fn, RowCollator)):
            if given is not None and type(given) is not stock:
                raise ConfigError(
                    f"data=gpt builds its rows as Megatron does, and would never call dataloader.{name}. "
                    "Change the batch in dataloader.get_batch, or use data=indexed packing=concat."
                )
        self.seq_len: int = dataset.seq_len
        eod_id = _NO_ID if dataset.eod_id is None else int(dataset.eod_id)
        special = (
            PAD_TOKEN_ID if pad_id is None else int(pad_id),
            _NO_ID if dataset.masked_id is None else int(dataset.masked_id),
            eod_id if dataset.reset_position_ids else _NO_ID,
            eod_id if dataset.reset_attention_mask else _NO_ID,
        )
        self._special = np.array(special, np.int64)

    def construct(self, plan: Any, payloads: Any) -> dict[str, torch.Tensor]:
        """From a `MicroBatchPlan` and its `TokenPayloads`."""
        tokens, offsets, mask = payloads.spans
        rows, samples = len(plan), len(offsets) - 1
        if samples > rows or offsets[-1] - offsets[0] != samples * (self.seq_len + 1):
            raise ConfigError(f"Each row of data=gpt takes one sample of {self.seq_len} + 1 tokens.")
        if rows * self.seq_len >= 2**31:
            raise ConfigError("A micro-batch must hold fewer than 2**31 tokens. Lower dataloader.micro_batch_size.")
        fields, by_row = np.empty((3, rows, self.seq_len), np.int64), np.empty((2, rows), np.int64)
        mask = _NO_MASK if mask is None else mask
        edges = fill_rows(tokens, mask, offsets, plan.row_starts, self._special, fields, by_row)
        return {
            "input_ids": torch.from_numpy(fields[0]),
            "labels": torch.from_numpy(fields[1]),
            "position_ids": torch.from_numpy(fields[2]),
            "cu_seq_lens": torch.from_numpy(edges),
            "packing_length": torch.from_numpy(by_row[0]),
            "next_token": torch.from_numpy(by_row[1]),
        }


class GPTGetBatch(GetBatch):
    """A `GetBatch` that adds an `attention_mask` when Megatron's two reset flags differ.

    Without a mask, a transformers model separates attention exactly where `position_ids` restart. Flattened and
    context-parallel inputs need no mask: they carry `cu_seq_lens_q/k` for an attention kernel that reads those.
    """

    def __init__(self, dataset: Any = None, **options: Any) -> None:
        super().__init__(dataset=dataset, **options)
        if not isinstance(dataset, GPTDataset):
            raise ConfigError("GPTGetBatch needs the dataset of data=gpt. For other data, choose another data=.")
        self._parts_attention = dataset.reset_attention_mask
        self._needs_mask = dataset.reset_attention_mask != dataset.reset_position_ids
        self._needs_mask &= not self.flatten and self.cp_size == 1

    def __call__(self, batch: Mapping[str, Any]) -> tuple[Inputs, Inputs]:
        model_inputs, loss_inputs = super().__call__(batch)
        if self._needs_mask:
            ids = model_inputs["input_ids"]
            mask = _document_mask(batch["cu_seq_lens"], ids) if self._parts_attention else torch.ones_like(ids)
            model_inputs["attention_mask"] = mask
        return model_inputs, loss_inputs


def _document_mask(edges: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """An additive attention mask of [B, 1, S, S]. Eager attention would add a boolean mask as 0 and 1."""
    places = torch.arange(ids.numel(), device=ids.device, dtype=edges.dtype)
    segments = torch.bucketize(places, edges.to(ids.device), right=True).view(ids.shape)
    allowed = (segments[:, None, :, None] == segments[:, None, None, :]).tril_()
    return torch.where(allowed, 0.0, -torch.inf)
