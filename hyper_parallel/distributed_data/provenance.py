"""Where a micro-batch's samples came from, as fields of it."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.permutation import MAX_SAMPLES
from hyper_parallel.data.windows import source_slots
from hyper_parallel.distributed_data.schema import MicroBatchPlan, sum_by_row

# A record's address, by the index of a sample that was read ahead of planning.
Addresses = Mapping[int, Sequence[int]]


def add_provenance(batch: Any, plan: MicroBatchPlan, addresses: Addresses) -> None:
    """`token_sample` numbers each token's sample, or is -1. `sample_source` and `sample_address` are by sample."""
    if not isinstance(batch, MutableMapping):
        raise ConfigError("dataloader.provenance needs micro-batches that are dicts. Unset it, or set a collate_fn.")
    # A constructor that takes groups apart has numbered their samples itself.
    indices = plan.indices[np.asarray(batch["sample_group"])] if "sample_group" in batch else plan.indices
    if "sample_group" not in batch:
        batch["token_sample"] = torch.from_numpy(_number_tokens(batch, plan))
    places = [addresses[index] if index < 0 else (0, index % MAX_SAMPLES) for index in indices.tolist()]
    batch["sample_source"] = torch.from_numpy(source_slots(indices))
    batch["sample_address"] = torch.from_numpy(np.array(places, np.int64).reshape(-1, 2))


def _number_tokens(batch: Mapping[str, Any], plan: MicroBatchPlan) -> np.ndarray:
    lengths = plan.stops - plan.starts
    by_row = sum_by_row(lengths, plan.row_starts)
    if "input_ids" not in batch or not np.array_equal(batch.get("packing_length", ()), by_row):
        raise ConfigError(
            "dataloader.provenance needs rows that hold their samples from the left, with input_ids and a "
            "packing_length, as the built-in dataloader.pack_fn and collate_fn give. Set dataloader.provenance=false."
        )
    numbers = np.full(tuple(batch["input_ids"].shape), -1, np.int32)
    numbers[np.arange(numbers.shape[1]) < by_row[:, None]] = np.repeat(np.arange(len(lengths)), lengths)
    return numbers


def origins_of(batch: Any, dataset: Any, names: Sequence[str]) -> list[Origin]:
    if not isinstance(batch, Mapping) or "sample_address" not in batch:
        raise ConfigError("loader.origins needs a micro-batch of a loader with dataloader.provenance=true.")
    return [
        (dataset.source(slot) if dataset.source_names else dataset).origin_at(*address)._replace(source=names[slot])
        for slot, address in zip(batch["sample_source"].tolist(), batch["sample_address"].tolist(), strict=True)
    ]
