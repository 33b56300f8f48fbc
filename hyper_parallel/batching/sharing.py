"""A micro-batch's rows with the common beginnings of their samples held once."""

from collections.abc import Sequence

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.packing.prefixes import sort_by_prefix

_NONE = np.empty(0, np.int64)


def share_rows(
    rows: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]], least_width: int, pad_id: int
) -> dict[str, np.ndarray]:
    """From each sample's ids and labels. Samples keep their numbers, but lie in the order of their ids.

    `prefix_parents` gives the column of the token before each, which is then mostly its neighbour, or -1.
    """
    orders = [sort_by_prefix([ids for ids, _ in row]) for row in rows]
    used = [sum(len(ids) for ids, _ in row) - int(order.common.sum()) for row, order in zip(rows, orders, strict=True)]
    width = max(least_width, *used)
    ids, positions = np.full((len(rows), width), pad_id, np.int64), np.empty((len(rows), width), np.int64)
    parents = np.tile(np.arange(width) - 1, (len(rows), 1))
    places, targets, ends = [], [], []
    for number, (row, order) in enumerate(zip(rows, orders, strict=True)):
        paths, path, column = {}, _NONE, 0
        for sample, common in zip(order.order.tolist(), order.common.tolist(), strict=True):
            own = row[sample][0][common:]
            if len(own) and own.min() < 0:
                raise ConfigError("Samples with media cannot share their beginnings. Set packing.share_prefixes=false.")
            columns = np.arange(column, column + len(own))
            ids[number, columns], positions[number, columns] = own, columns - column + common
            parents[number, columns[:1]] = path[common - 1] if common else -1
            paths[sample] = path = np.concatenate([path[:common], columns])
            column += len(own)
        positions[number, column:], parents[number, column : column + 1] = np.arange(width - column), -1
        for sample, (_, labels) in enumerate(row):
            is_target = labels[1:] != IGNORE_INDEX
            places.append(number * width + paths[sample][:-1][is_target])
            targets.append(labels[1:][is_target])
            ends.append(number * width + paths[sample][-1])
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
