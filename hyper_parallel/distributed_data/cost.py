"""What a row costs to train on, in tokens' worth of time."""

import numpy as np

from hyper_parallel.data.errors import check_integer


class AttentionCost:
    """`tokens + sum(length ** 2) // attention_ratio + encoder cost` for each row, in integers."""

    def __init__(self, attention_ratio: int = 20480) -> None:
        check_integer("packing.attention_ratio", attention_ratio, most=2**62)
        self.attention_ratio = int(attention_ratio)

    def __call__(
        self, lengths: np.ndarray, row_starts: np.ndarray, encoder_cost: np.ndarray | None = None
    ) -> np.ndarray:
        """Row r holds the samples `row_starts[r]:row_starts[r + 1]`; `encoder_cost` has one entry a sample."""
        lengths = np.asarray(lengths, dtype=np.int64)
        linear = lengths if encoder_cost is None else lengths + np.asarray(encoder_cost, dtype=np.int64)
        return _row_sums(linear, row_starts) + _row_sums(lengths * lengths, row_starts) // self.attention_ratio


def _row_sums(values: np.ndarray, row_starts: np.ndarray) -> np.ndarray:
    # The running total may wrap around; the differences are exact all the same.
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return np.diff(totals[row_starts])
