import pytest

from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor, default_collate_fn, default_pack_fn
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey

A, B, C = SampleKey(0, 5), SampleKey(1, 0), SampleKey(1, 2)


def construct(plan, payloads):
    return PackingDataConstructor(default_pack_fn, default_collate_fn, seq_len=8).construct(plan, payloads)


def test_bins_are_packed_in_plan_order_and_samples_are_left_alone():
    plan = [PackingBinPlan((C, A), 8), PackingBinPlan((), 0), PackingBinPlan((B,), 9, oversized=True)]
    assert construct(plan, {A: "a", B: None, C: 3}) == ((3, "a"), (), (None,))
    assert sorted([C, B, A]) == [A, B, C]


def test_payloads_must_be_exactly_the_plans():
    with pytest.raises(ValueError, match=r"missing \[.*index=5.*unexpected \[.*index=2"):
        construct([PackingBinPlan((A, B), 2)], {B: 1, C: 2})
    with pytest.raises(ValueError, match=r"repeated in the plan \[.*index=5"):
        construct([PackingBinPlan((A,), 1), PackingBinPlan((A,), 1)], {A: 1})


def test_a_long_bin_must_be_marked():
    with pytest.raises(ValueError, match="not marked oversized"):
        construct([PackingBinPlan((A,), 9)], {A: 1})


@pytest.mark.parametrize("seq_len", [0, -1, True, 2.0, "8", None])
def test_seq_len_must_be_a_positive_integer(seq_len):
    with pytest.raises(ValueError, match="seq_len"):
        PackingDataConstructor(default_pack_fn, default_collate_fn, seq_len=seq_len)
    with pytest.raises(ValueError, match="seq_len"):
        default_pack_fn([], seq_len)


def test_callbacks_must_be_callable():
    with pytest.raises(ValueError, match="pack_fn must be callable"):
        PackingDataConstructor(None, default_collate_fn, seq_len=8)
    with pytest.raises(ValueError, match="collate_fn must be callable"):
        PackingDataConstructor(default_pack_fn, 3, seq_len=8)
