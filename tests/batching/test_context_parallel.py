import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch, context_columns
from hyper_parallel.batching.pack_fn import FieldPacker

PADDING = {"labels": -100, "shift_labels": -100, "token_types": -1, "mm_token_type_ids": -1}
SLICED = {*PADDING, "input_ids", "position_ids", "text_position_ids", "loss_mask", "stream_loss_mask", "weights"}


@given(
    st.lists(st.lists(st.integers(1, 19), max_size=3), min_size=1, max_size=3),
    st.integers(2, 5),
    st.sampled_from(CP_LAYOUTS),
    st.booleans(),
)
def test_slices_put_together_equal_the_whole_batch(lengths, cp_size, layout, flatten):
    tokens, dims = iter(range(1, 1000)), {"weights": -1}

    def sample(length):
        ids = np.array([next(tokens) for _ in range(length)])
        return {
            "input_ids": np.where(ids % 5 == 0, -200, ids),
            "position_ids": np.arange(length) // np.array([[1], [2], [3]]),
            "pixel_values": ids[:, None] / 2,
        } | dict.fromkeys(("token_types", "stream_loss_mask", "weights"), ids)

    batch = RowCollator(field_dims=dims)([FieldPacker(field_dims=dims)(list(map(sample, row)), 23) for row in lengths])
    options = {"flatten": flatten, "media_token_ids": {-200: 2000}, "field_dims": dims, "cp_layout": layout}
    whole = dict.__or__(*GetBatch(**options)(batch))
    slices = [dict.__or__(*GetBatch(cp_rank=rank, cp_size=cp_size, **options)(batch)) for rank in range(cp_size)]

    places = torch.cat([part["cp_token_index"].flatten() for part in slices])
    is_held = (batch["input_ids"] != -1) | (layout != "per_sample")
    assert sorted(places[places >= 0].tolist()) == is_held.flatten().nonzero().flatten().tolist()
    assert layout == "per_sample" or len({part["input_ids"].shape for part in slices}) == 1
    for name in SLICED & whole.keys():
        joined = torch.cat([part[name].flatten(-2) for part in slices], -1)
        assert torch.equal(joined[..., places >= 0], whole[name].flatten(-2)[..., places[places >= 0]])
        assert (joined[..., places < 0] == PADDING.get(name, 0)).all()
    for part in slices:
        assert torch.equal(part["cu_seq_lens_q"], batch["cu_seq_lens"])
        assert part.get("pixel_values") is batch.get("pixel_values")


@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        ("contiguous", [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]),
        ("zigzag", [[0, 1, 2, 9, 10, 11], [3, 4, 5, 6, 7, 8]]),
        ("per_document", [[0, 1, 4, 6, 7, 10], [2, 3, 5, 8, 9, 11]]),
    ],
)
def test_the_layouts_are_pinned(layout, columns):
    assert [context_columns(1, 11, np.array([0, 5, 11]), rank, 2, layout)[0].tolist() for rank in (0, 1)] == columns


def test_per_document_evens_out_attention_work_in_a_packed_row():
    lengths = np.array([20011, 7001, 3003, 1500, 700, 300, 200, 50, 3])
    work = np.concatenate([np.arange(1, length + 1) for length in lengths])
    edges = np.cumsum([0, *lengths])

    def spread(layout):
        ranks = [work[context_columns(1, 32768, edges, rank, 8, layout)].sum() for rank in range(8)]
        return max(ranks) / min(ranks) - 1

    assert spread("per_document") < 0.001 and spread("zigzag") > 0.5
