"""What the tests of real trainers share."""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


class Killed(BaseException):
    """Ends a run where it stands, past any handler that would save."""


def weights(model):
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole]).numpy()


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def samples_of(batch):
    """The ids of each sample of a micro-batch."""
    rows = zip(batch["input_ids"], batch["position_ids"], batch["packing_length"], strict=True)
    return [
        ids
        for row, positions, length in rows
        if length
        for ids in row[:length].tensor_split(torch.nonzero(positions[:length] == 0)[1:, 0])
    ]
