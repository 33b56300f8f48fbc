"""What a row costs to train on, in tokens' worth of time."""

import numpy as np

from hyper_parallel.data.errors import check_integer
from hyper_parallel.distributed_data.schema import sum_by_row


class AttentionCost:
    """`tokens + sum(length ** 2) // attention_ratio + encoder cost` for each row; exact up to 2**31 tokens a row."""

    def __init__(self, attention_ratio: int = 20480) -> None:
        check_integer("packing.attention_ratio", attention_ratio, most=2**62)
        self.attention_ratio = int(attention_ratio)

    def __call__(
        self, lengths: np.ndarray, row_starts: np.ndarray, encoder_cost: np.ndarray | None = None
    ) -> np.ndarray:
        """Row r holds the samples `row_starts[r]:row_starts[r + 1]`; `encoder_cost` has one entry a sample."""
        lengths = np.asarray(lengths, dtype=np.int64)
        linear = lengths if encoder_cost is None else lengths + np.asarray(encoder_cost, dtype=np.int64)
        return sum_by_row(linear, row_starts) + sum_by_row(lengths * lengths, row_starts) // self.attention_ratio


def attention_ratio(
    hidden_size: int,
    intermediate_size: int | None = None,
    *,
    num_attention_heads: int = 1,
    num_key_value_heads: int | None = None,
    head_dim: int | None = None,
    gated: bool = True,
    vocab_size: int = 0,
    num_hidden_layers: int = 1,
) -> int:
    """The length at which a decoder's attention costs as much as the rest of it. Names follow transformers' configs.

    In a layer, n tokens take n multiply-adds for each weight, and causal attention takes `n**2` for each query channel.
    Without `intermediate_size` the MLP is the classic one, of `8 * hidden_size**2` weights. For a mixture of experts,
    give the total width of the experts that one token visits. `vocab_size` spreads the output layer over the layers.
    """
    optional = {
        "intermediate_size": intermediate_size,
        "num_key_value_heads": num_key_value_heads,
        "head_dim": head_dim,
    }
    for name, size in optional.items():
        if size is not None:
            check_integer(name, size)
    check_integer("hidden_size", hidden_size)
    check_integer("num_attention_heads", num_attention_heads)
    check_integer("num_hidden_layers", num_hidden_layers)
    check_integer("vocab_size", vocab_size, least=0)

    query_channels = head_dim * num_attention_heads if head_dim else hidden_size
    key_channels = query_channels * (num_key_value_heads or num_attention_heads) // num_attention_heads
    mlp_channels = intermediate_size * (3 if gated else 2) if intermediate_size else 8 * hidden_size
    weights = hidden_size * (2 * query_channels + 2 * key_channels + mlp_channels + vocab_size // num_hidden_layers)
    # Fused attention does more than this count, as it recomputes its scores going backward. 5/6 takes the classic
    # layer's 12 * hidden_size to the 10 * hidden_size that was measured.
    return max(5 * weights // (6 * query_channels), 1)
