"""The `meta` device stands in for a GPU: its tensors hold no values, so any read of one raises."""

import pytest
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch, loss_items
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.distributed_data.device import host_copy, on_host, to_device, upload

META = torch.device("meta")


@pytest.mark.parametrize("options", [{}, {"flatten": True}, {"cp_size": 2}, {"media_token_ids": {-200: 3}}])
def test_the_inputs_of_a_batch_on_a_device_can_be_read_on_the_host(options):
    rows = [[{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], [{"input_ids": [4, 5]}]]
    batch = RowCollator()([FieldPacker()(row, 6) for row in rows]) | {"num_items_in_batch": torch.tensor(4)}
    expected, found = GetBatch(**options)(batch), GetBatch(**options)(to_device(batch, META, None))
    for plain, moved in zip(expected, found, strict=True):
        assert all(value.is_meta for value in moved.values() if torch.is_tensor(value))
        read = {name: on_host(value) if torch.is_tensor(value) else value for name, value in moved.items()}
        torch.testing.assert_close(read, plain)
    assert loss_items(found[1]) == loss_items(expected[1])


@pytest.mark.parametrize("side", [0, 1])
def test_a_write_to_either_copy_ends_the_link(side):
    original = torch.arange(4)
    copy = upload(original, META)
    assert host_copy(copy) is original
    (original, copy)[side][1:].zero_()
    assert host_copy(copy) is None
