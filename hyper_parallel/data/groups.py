"""A group is samples that must reach one micro-batch. It travels as one sample: theirs end to end, and two more keys.

`group_lengths` lists their lengths. `is_pair` says that they are a chosen and a rejected answer, in that order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError

GROUP_KEYS = ("group_lengths", "is_pair")


def declared_groups(giver: Any) -> tuple[bool, bool]:
    """A dataset's or a transform's `has_groups` and `has_pairs`. Pairs are groups."""
    has_groups, has_pairs = (bool(getattr(giver, name, False)) for name in ("has_groups", "has_pairs"))
    return has_groups or has_pairs, has_pairs


def join_group(samples: Sequence[Mapping[str, Any]], is_pair: bool = False) -> dict[str, Any]:
    """From samples of `input_ids` and optional `labels`."""
    lengths = np.array([len(sample["input_ids"]) for sample in samples], np.int64)
    if not len(samples) or not lengths.all() or (is_pair and len(samples) != 2):
        raise DataError("A group needs one or more samples, a pair exactly two, and none may be empty.")
    ids = np.concatenate([sample["input_ids"] for sample in samples], dtype=np.int64)
    labels = np.concatenate([sample.get("labels", sample["input_ids"]) for sample in samples], dtype=np.int64)
    labels[np.cumsum(lengths) - lengths] = IGNORE_INDEX
    return {"input_ids": ids, "labels": labels, "group_lengths": lengths, "is_pair": is_pair}


def member_lengths(sample: Mapping[str, Any]) -> np.ndarray:
    """A sample that is no group is a group of one."""
    if sample.get("group_lengths") is None:
        return np.array([len(sample["input_ids"])], np.int64)
    return np.asarray(sample["group_lengths"], np.int64)


def members(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Each sample's part of values that are given for each token."""
    return np.split(values, np.cumsum(lengths)[:-1])


def cut_lengths(sample: Mapping[str, Any], total: int) -> np.ndarray:
    """What is left of each of a group's samples when `total` tokens are kept in all.

    Both sides of a pair are cut at the same length. Of any other group, the first samples are kept.
    """
    lengths = member_lengths(sample)
    if not sample.get("is_pair"):
        return np.clip(total - (np.cumsum(lengths) - lengths), 0, lengths)
    return np.minimum(lengths, max(total // 2, total - int(lengths.min())))
