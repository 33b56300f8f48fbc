import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.distributed_data.cost import AttentionCost, attention_ratio

samples = st.tuples(st.integers(1, 2**24), st.integers(0, 10**9))


@given(st.lists(st.lists(samples, max_size=4), max_size=6), st.integers(1, 10**6))
def test_a_row_costs_its_tokens_its_attention_and_its_encoder(rows, ratio):
    lengths, encoder = np.array([sample for row in rows for sample in row], np.int32).reshape(-1, 2).T
    row_starts = np.cumsum([0, *map(len, rows)])
    text = [sum(n for n, _ in row) + sum(n * n for n, _ in row) // ratio for row in rows]
    assert AttentionCost(ratio)(lengths, row_starts).tolist() == text
    both = [cost + sum(extra for _, extra in row) for cost, row in zip(text, rows, strict=True)]
    assert AttentionCost(ratio)(lengths, row_starts, encoder).tolist() == both


def test_costs_stay_exact_when_a_window_sums_past_int64():
    costs = AttentionCost()(np.full(70_000, 2**24), np.arange(70_001))
    assert (costs == 2**24 + 2**48 // 20480).all()


@pytest.mark.parametrize("ratio", [0, -1, 0.5, True, None])
def test_a_ratio_that_is_not_a_positive_integer_is_refused(ratio):
    with pytest.raises(ValueError, match="attention_ratio"):
        AttentionCost(ratio)


def test_the_classic_layer_of_the_measured_width_gives_the_default_ratio():
    assert attention_ratio(2048) == attention_ratio(2048, 8192, gated=False) == AttentionCost().attention_ratio


def test_the_ratio_counts_each_weight_against_the_query_channels():
    layer = 1024 * (2048 + 1024 + 1024 + 2048) + 3 * 1024 * 3072
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    assert attention_ratio(1024, 3072, **heads) == layer / 2048 * 5 / 6
    with_output = attention_ratio(1024, 3072, **heads, vocab_size=24_000, num_hidden_layers=20)
    assert with_output == (layer + 1024 * 24_000 / 20) / 2048 * 5 / 6


@pytest.mark.parametrize("name", ["hidden_size", "intermediate_size", "head_dim", "num_hidden_layers"])
def test_a_model_size_of_zero_is_refused_by_name(name):
    with pytest.raises(ValueError, match=name):
        attention_ratio(**{"hidden_size": 64, name: 0})
