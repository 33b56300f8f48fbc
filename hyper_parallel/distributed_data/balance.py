"""Even out the ranks' work."""

import numpy as np

from hyper_parallel.data.hashing import shuffled_order


def deal_rows(costs: np.ndarray, dp_size: int) -> np.ndarray:
    steps, rows = costs.shape
    dealt = np.argsort(-costs, axis=1, kind="stable").reshape(steps, rows // dp_size, dp_size)
    dealt[:, 1::2] = dealt[:, 1::2, ::-1].copy()
    return np.ascontiguousarray(dealt.transpose(0, 2, 1))


def group_rows(costs: np.ndarray, batch_size: int, offset: int, key: int) -> np.ndarray:
    order = np.argsort(-costs, kind="stable")
    head = min((batch_size - offset) % batch_size, len(order))
    steps, tail = divmod(len(order) - head, batch_size)
    start = steps // 2 * batch_size
    whole = np.concatenate([order[:start], order[start + head + tail :]]).reshape(steps, batch_size)
    ends = order[start : start + head + tail]
    return np.concatenate([ends[:head], whole[shuffled_order(steps, key)].ravel(), ends[head:]])


def idle_share(rank_costs: np.ndarray) -> float:
    costs = np.asarray(rank_costs, dtype=np.float64)
    slowest = costs.max(axis=1).sum()
    return float(1 - costs.mean(axis=1).sum() / slowest) if slowest else 0.0
