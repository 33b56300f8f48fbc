import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import TokenConstructor, build_constructor
from hyper_parallel.data.dataset import TokenSpans
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import DataError
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.schema import MicroBatchPlan, TokenPayloads
from tests.corpus import make_loader


def payloads_of(rows, dtype=np.uint16, masked=False):
    lengths = np.array([length for row in rows for length in row], np.int64)
    offsets = 3 + np.cumsum([0, *lengths])
    plan = MicroBatchPlan(np.cumsum([0, *map(len, rows)]), np.arange(len(lengths)), lengths, 2 * lengths, 8)
    mask = np.random.default_rng(0).random(offsets[-1]) < 0.5 if masked else None
    return TokenPayloads(plan, TokenSpans(np.arange(offsets[-1], dtype=dtype), offsets, mask))


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(1, 8), max_size=3), min_size=1, max_size=4),
    st.sampled_from([np.uint16, np.int64]),
    st.booleans(),
    st.sampled_from([None, 0, 7]),
)
def test_the_compiled_constructor_equals_the_general_one(rows, dtype, masked, pad_id):
    payloads = payloads_of(rows, dtype, masked)
    compiled, general = (
        kind(FieldPacker(pad_id), RowCollator(pad_id), seq_len=8).construct(payloads.plan, payloads)
        for kind in (TokenConstructor, PackingDataConstructor)
    )
    torch.testing.assert_close(compiled, general, rtol=0, atol=0)


def test_it_is_chosen_only_for_the_built_in_callbacks():
    class Mine(FieldPacker):
        pass

    assert build_constructor(FieldPacker(), RowCollator(), seq_len=8, dataset=DummyDataset()).takes_tokens
    assert not build_constructor(Mine(), RowCollator(), seq_len=8, dataset=DummyDataset()).takes_tokens
    assert not build_constructor(FieldPacker(), RowCollator(), seq_len=8, dataset=[]).takes_tokens


def test_spans_that_differ_from_the_plan_are_refused():
    payloads = payloads_of([[3, 4]])
    payloads.spans.offsets[1] += 1
    with pytest.raises(DataError, match="other lengths"):
        TokenConstructor(FieldPacker(), RowCollator(), seq_len=8).construct(payloads.plan, payloads)


@pytest.mark.slow
def test_the_caller_owns_each_batch():
    def batches():
        return make_loader(DummyDataset(num_samples=200, min_length=1, max_length=16), use_background_prefetcher=True)

    copies = [{key: value.clone() for key, value in batch.items()} for batch in batches()]
    torch.testing.assert_close(list(batches()), copies, rtol=0, atol=0)
