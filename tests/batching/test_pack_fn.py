from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.fields import MediaLayout


def batch_of(rows, seq_len, **options):
    return RowCollator(**options)([FieldPacker(**options)(row, seq_len) for row in rows])


@given(st.lists(st.lists(st.integers(0, 6), max_size=4), min_size=1, max_size=4), st.integers(1, 12))
def test_a_text_micro_batch_equals_one_built_token_by_token(lengths, seq_len):
    tokens = iter(range(1, 1000))
    rows = [[{"input_ids": [next(tokens) for _ in range(length)]} for length in row] for row in lengths]
    width = max(seq_len, *map(sum, lengths))
    ids, labels, positions, edges = [], [], [], [0]
    for row, sizes in zip(rows, lengths, strict=True):
        for segment in filter(None, [*(sample["input_ids"] for sample in row), [-1] * (width - sum(sizes))]):
            ids += segment
            labels += [token if place and token > 0 else -100 for place, token in enumerate(segment)]
            positions += range(len(segment))
            edges.append(len(ids))
    expected = {
        "input_ids": torch.tensor(ids).view(-1, width),
        "labels": torch.tensor(labels).view(-1, width),
        "position_ids": torch.tensor(positions).view(-1, width),
        "cu_seq_lens": torch.tensor(edges, dtype=torch.int32),
        "packing_length": torch.tensor(list(map(sum, lengths))),
    }
    torch.testing.assert_close(batch_of(rows, seq_len), expected)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, lambda values: np.array(values, np.uint16)])
def test_masks_fold_into_labels_whatever_holds_them(container):
    sample = {"input_ids": [1, 2, 3], "loss_mask": [1, 0, 1], "attention_mask": [1, 1, 1]}
    sample = {name: container(value) for name, value in sample.items()} | {"id": 7, "source": "web", "labels": None}
    batch = batch_of([[sample]], 4, pad_id=9)
    assert set(batch) == {"input_ids", "labels", "position_ids", "cu_seq_lens", "packing_length"}
    assert batch["input_ids"].tolist() == [[1, 2, 3, 9]]
    assert batch["labels"].tolist() == [[-100, -100, 3, -100]]


def test_text_shares_rows_and_micro_batches_with_media():
    picture = {
        "input_ids": [1, -200, -200, 2],
        "position_ids": [[0, 1, 1, 3], [0, 1, 1, 3], [0, 1, 2, 3]],
        "token_types": [-1, 4, 4, -1],
        "router_attention_mask": [1, 0, 0, 1],
        "pixel_values": torch.ones(2, 3),
    }
    text = {"input_ids": [5, 6]}
    batch = batch_of([[text, picture], [text], [picture | {"pixel_values": torch.zeros(1, 3)}]], 7)
    assert batch["position_ids"].shape == (3, 3, 7)
    assert batch["position_ids"][0, :2].tolist() == [[0, 1, 0, 1, 1, 3, 0], [0, 1, 0, 1, 2, 3, 4]]
    assert batch["text_position_ids"][:2].tolist() == [[0, 1, 0, 1, 2, 3, 0], [0, 1, 0, 1, 2, 3, 4]]
    assert batch["token_types"][:2].tolist() == [[-1, -1, -1, 4, 4, -1, -1], [-1] * 7]
    assert batch["router_attention_mask"][:2].tolist() == [[1, 1, 1, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0, 0]]
    assert batch["labels"][0].tolist() == [-100, 6, -100, -100, -100, 2, -100]
    assert batch["pixel_values"][:, 0].tolist() == [1, 1, 0]


def test_an_unknown_tensor_field_is_refused_until_it_is_declared():
    sample = {"input_ids": [1, 2], "weights": [0.5, 2.0], "depth": np.ones((1, 4)), "scores": np.ones(9)}
    with pytest.raises(ConfigError, match=r"field_dims\.weights=-1"):
        batch_of([[sample]], 3)
    batch = batch_of([[sample, sample]], 5, field_dims={"weights": -1, "depth": 0, "scores": None})
    assert batch["weights"].tolist() == [[0.5, 2, 0.5, 2, 0]]
    assert batch["depth"].shape == (2, 4)
    assert "scores" not in batch


def test_a_micro_batch_shares_no_memory_with_its_samples():
    sample = {"input_ids": np.array([1, -200]), "pixel_values": np.ones((1, 2))}
    for value in batch_of([[sample]], 2).values():
        value.zero_()
    assert sample["input_ids"].all() and sample["pixel_values"].all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [1]}, "labels has shape"),
        ({"input_ids": [1.5, 2.0]}, "integers"),
        ({"input_ids": [[1, 2]]}, "input_ids has shape"),
        ({"attention_mask": [0, 1]}, "without padding"),
        ({"pixel_values": np.ones((1, 5))}, "cannot be joined"),
    ],
)
def test_a_sample_that_would_make_a_wrong_row_is_refused(fields, message):
    good = {"input_ids": [1, 2], "pixel_values": np.ones((1, 4))}
    with pytest.raises(DataError, match=message):
        batch_of([[good, good | fields]], 8)


@pytest.mark.parametrize(("seq_len", "ids"), [(5, [1, 2, -200, -200, -1]), (2, [1, 2, -200, -200])])
def test_a_dummy_goes_into_the_padding_of_a_micro_batch_without_media(seq_len, ids):
    dummy = {"input_ids": np.array([-200, -200]), "pixel_values": np.zeros((2, 3))}
    dataset = SimpleNamespace(media_layout=MediaLayout(dummies={-200: dummy}))
    batch = batch_of([[{"input_ids": [1, 2]}]], seq_len, dataset=dataset)
    assert batch["input_ids"].tolist() == [ids]
    assert batch["cu_seq_lens"].tolist() == [0, 2, len(ids)]
    assert (batch["labels"] != -100).sum() == 1
    assert batch["pixel_values"].shape == (2, 3)
    real = {"input_ids": [1, -200], "pixel_values": np.ones((1, 3))}
    assert batch_of([[real]], seq_len, dataset=dataset)["pixel_values"].shape == (1, 3)
