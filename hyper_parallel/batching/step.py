"""`pack_step`, which packs the samples of one step, such as RL rollouts, into balanced micro-batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch, Inputs
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.target_constructor import TargetConstructor
from hyper_parallel.data.errors import DataError, check_bool, check_integer
from hyper_parallel.data.fields import Fields, count_sample_targets, has_weights, to_array
from hyper_parallel.data.text.tokenised import TOKEN_COLUMNS
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.device import on_host, resolve_device, to_device, upload
from hyper_parallel.distributed_data.micro_batch_balance import pack_micro_steps, pack_shared_micro_steps
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN
from hyper_parallel.distributed_data.schedule import MAX_BATCH_SIZE


class PackedStep:
    """A packed step. `indices[rank][micro_batch]` lists the samples of a micro-batch, which is one unpadded row."""

    def __init__(
        self, samples: Sequence[Mapping[str, Any]], indices: list[list[list[int]]], constructor: TargetConstructor
    ) -> None:
        self.indices, self._samples, self._constructor = indices, samples, constructor

    @cached_property
    def num_items_in_batch(self) -> int:
        """The number of targets in the step. Counting checks all samples, so every rank refuses the same bad one."""
        total, fields = 0, self._constructor.sample_fields
        for number, sample in enumerate(self._samples):
            try:
                total += count_sample_targets(sample)
                for name in fields.extras:
                    fields.extra(sample, name)
            except DataError as error:
                raise DataError(f"samples[{number}]: {error}") from None
        return total

    def batches(self, rank: int, device: Any = "auto") -> Iterator[tuple[Inputs, Inputs]]:
        """Yield `(model_inputs, loss_inputs)` for each of a rank's micro-batches. `target_sample` indexes the samples.

        A rank with less work may get empty micro-batches. It must still run them, to stay in step with the others.
        """
        check_integer("rank", rank, least=0, most=len(self.indices) - 1)
        count, device = torch.tensor(max(self.num_items_in_batch, 1)), resolve_device(device)
        if self._constructor.sample_fields.extras and not all(self.indices[rank]):
            self._constructor.build([[self._samples[0]]])  # shows it the fields' shapes
        for indices in self.indices[rank]:
            batch = self._constructor.build([[self._samples[index] for index in indices]])
            model_inputs, loss_inputs = GetBatch()(to_device(batch | {"num_items_in_batch": count}, device, None))
            owners = torch.tensor(indices, dtype=torch.int64)[on_host(loss_inputs["target_sample"])]
            yield model_inputs, loss_inputs | {"target_sample": upload(owners, device)}


def pack_step(
    samples: Sequence[Mapping[str, Any]],
    seq_len: int,
    dp_size: int = 1,
    *,
    share_prefixes: bool = False,
    fields: Mapping[str, str] | None = None,
    cost_model: Callable[..., np.ndarray] | None = None,
) -> PackedStep:
    """Pack `samples` into one step. Each is a dict of `input_ids`, optional `labels` and masks, and the `fields`.

    A target is a token that `labels`, `loss_mask`, `completion_mask` and `assistant_masks` all allow. Tokens where an
    `attention_mask` is 0 are padding, and are dropped.

    Every rank computes the same plan, and gets the same number of micro-batches, of at most `seq_len` tokens. The k-th
    micro-batches of all ranks cost about the same under `cost_model`, because sharded ranks wait for each other at each
    one. A sample over `seq_len` raises an error that names it.
    """
    check_integer("seq_len", seq_len, most=MAX_SEQ_LEN)
    check_integer("dp_size", dp_size, most=MAX_BATCH_SIZE)
    check_bool("share_prefixes", share_prefixes)
    collator = RowCollator()
    collator.trims = True
    constructor = TargetConstructor(
        FieldPacker(), collator, seq_len=seq_len, fields=fields, share_prefixes=share_prefixes
    )
    samples = [_apply_masks(number, sample, constructor.sample_fields) for number, sample in enumerate(samples)]
    cost_model = cost_model or AttentionCost()
    lengths = _lengths(samples, seq_len)
    if share_prefixes:
        layout = pack_shared_micro_steps(
            [to_array(sample["input_ids"]) for sample in samples], cost_model, seq_len, dp_size
        )
    else:
        costs = np.asarray(cost_model(lengths, np.arange(len(lengths) + 1), None), np.int64)
        layout = pack_micro_steps(lengths, costs, seq_len, dp_size)
    indices: list[list[list[int]]] = [[[] for _ in range(layout.depth)] for _ in range(dp_size)]
    for index, row in enumerate(layout.rows.tolist()):
        indices[row % dp_size][row // dp_size].append(index)
    return PackedStep(samples, indices, constructor)


def _apply_masks(number: int, sample: Any, fields: Fields) -> Any:
    """The sample without its padding, and with its masks of targets as one `loss_mask`."""
    if not isinstance(sample, Mapping) or sample.get("input_ids") is None:
        return sample
    names = [name for name in TOKEN_COLUMNS if "mask" in name and name in sample and name not in fields.extras]
    if not names:
        return sample
    shape = to_array(sample["input_ids"]).shape
    masks = {name: to_array(sample[name]) for name in names if sample[name] is not None}
    for name, mask in masks.items():
        if mask.shape != shape or has_weights(mask):
            raise DataError(f"samples[{number}]: its {name} must hold a 0 or a 1 for each of its input_ids.")
    kept = masks.pop("attention_mask", np.ones(shape)) != 0
    sample = {name: value for name, value in sample.items() if name not in names}
    if masks:
        sample["loss_mask"] = np.logical_and.reduce(list(masks.values()))
    for name, value in () if kept.all() else sample.items():
        if fields.extras.get(name) == "token" and np.shape(value)[:1] == shape:
            sample[name] = to_array(value)[kept]
        elif name in fields.per_token and np.shape(value)[-1:] == shape:
            sample[name] = to_array(value)[..., kept]
    return sample


def _lengths(samples: Sequence[Any], seq_len: int) -> np.ndarray:
    if not samples:
        raise DataError("pack_step needs at least one sample.")
    lengths = []
    for number, sample in enumerate(samples):
        ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
        if ids is None or not len(ids) or getattr(ids, "ndim", 1) != 1 or "group_lengths" in sample:
            raise DataError(f"samples[{number}] must be a dict whose input_ids are one sequence of one or more ids.")
        if len(ids) > seq_len:
            raise DataError(f"seq_len={seq_len} is shorter than samples[{number}] ({len(ids)} tokens). Raise it.")
        lengths.append(len(ids))
    return np.array(lengths, np.int64)
