"""Groups of samples that must reach the same micro-batch, such as a chosen and a rejected answer.

A group is stored as one sample: its members concatenated, with two more keys. `group_lengths` lists the members'
lengths, and `is_pair` says that they are a chosen and a rejected answer, in that order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError

GROUP_KEYS = ("group_lengths", "is_pair")


def declared_groups(giver: Any) -> tuple[bool, bool]:
    """Return the `has_groups` and `has_pairs` of a dataset or a transform. Having pairs implies having groups."""
    has_groups, has_pairs = (bool(getattr(giver, name, False)) for name in ("has_groups", "has_pairs"))
    return has_groups or has_pairs, has_pairs


def join_group(samples: Sequence[Mapping[str, Any]], is_pair: bool = False) -> dict[str, Any]:
    """Make one group from samples that have `input_ids` and optional `labels`."""
    lengths = np.array([len(sample["input_ids"]) for sample in samples], np.int64)
    if not len(samples) or not lengths.all() or (is_pair and len(samples) != 2):
        raise DataError("A group needs one or more samples, a pair exactly two, and none may be empty.")
    ids = np.concatenate([sample["input_ids"] for sample in samples], dtype=np.int64)
    labels = np.concatenate([sample.get("labels", sample["input_ids"]) for sample in samples], dtype=np.int64)
    labels[np.cumsum(lengths) - lengths] = IGNORE_INDEX
    return {"input_ids": ids, "labels": labels, "group_lengths": lengths, "is_pair": is_pair}


def member_lengths(sample: Mapping[str, Any]) -> np.ndarray:
    """The lengths of a group's members. An ordinary sample counts as a group of one."""
    if sample.get("group_lengths") is None:
        return np.array([len(sample["input_ids"])], np.int64)
    return np.asarray(sample["group_lengths"], np.int64)


def members(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Split a group's per-token values into one array for each member."""
    return np.split(values, np.cumsum(lengths)[:-1])


def cut_lengths(sample: Mapping[str, Any], total: int) -> np.ndarray:
    """The lengths of a group's members after the group is truncated to `total` tokens.

    Both sides of a pair are cut at the same length. Of any other group, the first samples are kept.
    """
    lengths = member_lengths(sample)
    if not sample.get("is_pair"):
        return np.clip(total - (np.cumsum(lengths) - lengths), 0, lengths)
    return np.minimum(lengths, max(total // 2, total - int(lengths.min())))
