"""Builds micro-batches for post-training, with groups of samples, per-target `fields` and shared prefixes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.fields import EXTRA, Fields
from hyper_parallel.data.groups import GROUP_KEYS, member_lengths
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.packing.prefixes import lay_out_tree, sort_by_prefix
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey

_SHARABLE = {"input_ids", "labels", "position_ids", "cu_seq_lens", "packing_length"}


class TargetConstructor(PackingDataConstructor):
    """A constructor whose micro-batches also say which sample each token belongs to, and which group each sample.

    `like` has an empty array for each field, with its dtype and trailing dimensions, for micro-batches with no sample.
    With `keeps_whole`, rows that were planned with shared prefixes hold each sample in full, and so may be longer.
    """

    takes_groups, keeps_whole = True, False
    pack_fn: FieldPacker
    collate_fn: RowCollator

    def __init__(
        self,
        pack_fn: FieldPacker,
        collate_fn: RowCollator,
        *,
        seq_len: int,
        fields: Mapping[str, str] | None = None,
        share_prefixes: bool = False,
        pairs: bool = False,
    ) -> None:
        super().__init__(pack_fn, collate_fn, seq_len=seq_len)
        self.sample_fields = Fields(pack_fn.field_dims, restarts=True, extras=fields)
        self.shares_prefixes, self.pairs, self.pads_to_longest = share_prefixes, pairs, collate_fn.trims
        self.like: dict[str, np.ndarray] = {}

    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        bins = list(plan)
        self._check(bins, payloads)
        return self.build([[payloads[key] for key in row.sample_keys] for row in bins])

    def build(self, rows: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, torch.Tensor]:
        parts = [[self._members(given) for given in row] for row in rows]
        samples = [[sample for group in row for sample in group] for row in parts]
        batch = self.collate_fn([self.pack_fn(row, self.seq_len) for row in samples])
        lengths = np.array([len(sample["input_ids"]) for row in samples for sample in row], np.int64)
        is_real = np.arange(batch["labels"].shape[1]) < batch["packing_length"].numpy()[:, None]
        labels = batch["labels"].numpy()[is_real]
        groups = np.array([len(group) for row in parts for group in row], np.int64)
        more: dict[str, np.ndarray] = {"sample_group": np.repeat(np.arange(len(groups)), groups)}
        given = [each for row in rows for each in row]
        if self.pairs:
            if not all(each.get("is_pair") for each in given):
                raise DataError("Pairs cannot be trained on beside samples that are no pairs. Give only pairs.")
            more["pairs"] = np.arange(len(lengths)).reshape(-1, 2)
        for name in self.sample_fields.extras:
            more[EXTRA + name] = self._by_target(name, given, labels != IGNORE_INDEX)
        if self.shares_prefixes and not self.keeps_whole:
            if others := batch.keys() - _SHARABLE:
                raise ConfigError(
                    f"Samples with {min(others)} cannot share their beginnings, since it may differ where their ids "
                    "do not. Declare a value for the loss in fields, or set packing.share_prefixes=false."
                )
            tokens = (np.split(each, np.cumsum(lengths)[:-1]) for each in (batch["input_ids"].numpy()[is_real], labels))
            each_sample: Any = zip(*tokens, strict=True)
            shared = [[next(each_sample) for _ in row] for row in samples]
            more |= share_rows(shared, 1 if self.pads_to_longest else self.seq_len, self.collate_fn.pad_id)
            batch = {}
        else:
            more["token_sample"] = np.full(is_real.shape, -1, np.int32)
            more["token_sample"][is_real] = np.repeat(np.arange(len(lengths)), lengths)
        return batch | {name: torch.from_numpy(values) for name, values in more.items()}

    def _members(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not isinstance(given, Mapping) or given.get("input_ids") is None:
            return [given]  # type: ignore[list-item]  # for the packer to refuse
        own = {name: value for name, value in given.items() if name not in (*self.sample_fields.extras, *GROUP_KEYS)}
        if given.get("group_lengths") is None:
            return [own]
        stops = np.cumsum(member_lengths(given)).tolist()
        if stops[-1] != len(given["input_ids"]):
            raise DataError(
                f"A group's group_lengths add up to {stops[-1]}, and it has {len(own['input_ids'])} tokens."
            )
        return [self.sample_fields.cut(own, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    def _by_target(self, name: str, given: Sequence[Mapping[str, Any]], is_target: np.ndarray) -> np.ndarray:
        values = [self.sample_fields.extra(each, name) for each in given]
        if not values:
            return self.like.get(name, np.empty(0, np.float32)).copy()
        if len(shapes := {each.shape[1:] for each in values}) > 1:
            raise DataError(
                f"Samples differ in the trailing dimensions of {name}: {sorted(shapes)}. Give all the same."
            )
        masks = np.split(is_target, np.cumsum(list(map(len, values)))[:-1])
        joined = np.concatenate([each[mask] for each, mask in zip(values, masks, strict=True)])
        joined = joined.astype({"f": np.float32, "b": bool}.get(joined.dtype.kind, np.int64), copy=False)
        self.like[name] = joined[:0].copy()
        return joined


_NONE = np.empty(0, np.int64)


def share_rows(
    rows: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]], least_width: int, pad_id: int
) -> dict[str, np.ndarray]:
    """Build rows that store common prefixes once, from each sample's (ids, labels).

    Samples keep their numbers, but are laid out sorted by their ids. `prefix_parents` gives the column of each token's
    predecessor, or -1 for a first token.
    """
    trees = [lay_out_tree(sort_by_prefix([ids for ids, _ in row]), [len(ids) for ids, _ in row]) for row in rows]
    used = [len(own_parents) for _, own_parents in trees]
    width = max(least_width, *used)
    ids, positions = np.full((len(rows), width), pad_id, np.int64), np.empty((len(rows), width), np.int64)
    parents = np.tile(np.arange(width) - 1, (len(rows), 1))
    places, targets, ends = [], [], []
    for number, (row, (paths, own_parents), column) in enumerate(zip(rows, trees, used, strict=True)):
        parents[number, :column], parents[number, column : column + 1] = own_parents, -1
        positions[number, column:] = np.arange(width - column)
        for path, (own_ids, labels) in zip(paths, row, strict=True):
            if own_ids.min() < 0:
                raise ConfigError("Samples with media cannot share their beginnings. Set packing.share_prefixes=false.")
            ids[number, path], positions[number, path] = own_ids, np.arange(len(path))
            is_target = labels[1:] != IGNORE_INDEX
            places.append(number * width + path[:-1][is_target])
            targets.append(labels[1:][is_target])
            ends.append(number * width + path[-1])
    counts = np.array(list(map(len, targets)), np.int64)
    return {
        "input_ids": ids,
        "position_ids": positions,
        "prefix_parents": parents,
        "packing_length": np.array(used, np.int64),
        "target_places": np.concatenate([_NONE, *places]),
        "target_ids": np.concatenate([_NONE, *targets]),
        "target_sample": np.repeat(np.arange(len(counts)), counts),
        "sample_ends": np.array(ends, np.int64),
        "sample_targets": counts,
    }
