"""Small corpora in which every token has its own id, and ways to read steps back from loaders."""

import json

import numpy as np

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner

PACKING = ("seq_len", "strategy", "window", "oversized", "balance", "attention_ratio", "max_patches", "keep_all")
SAMPLING = ("sampler_type", "seed", "data_rearrange_map", "data_sharding", "strata")


class Unmeasured:
    """Ids count up from `first`. With `masked`, each sample's first half is no target."""

    def __init__(self, lengths, first=0, masked=False):
        self.edges, self.masked = first + np.cumsum([0, *lengths]), masked

    def __len__(self):
        return len(self.edges) - 1

    def __getitem__(self, index):
        ids = np.arange(self.edges[index], self.edges[index + 1])
        labels = np.where(np.arange(len(ids)) < len(ids) // 2, -100, ids)
        return {"input_ids": ids, "labels": labels} if self.masked else {"input_ids": ids}


class Measured(Unmeasured):
    @property
    def lengths(self):
        return np.diff(self.edges)


def some_lengths(count, longest=24, seed=0):
    return np.random.default_rng(seed).integers(1, longest + 1, count).tolist()


def make_loader(dataset, **options):
    options = {"seq_len": 16, "sampler_type": "cyclic", "global_batch_size": 8, "attention_ratio": 4, **options}
    planner = Planner(**{name: options.pop(name) for name in PACKING if name in options})
    sampler = Sampler(**{name: options.pop(name) for name in SAMPLING if name in options})
    constructor = build_constructor(FieldPacker(), RowCollator(), seq_len=planner.seq_len, dataset=dataset)
    options = {"constructor": constructor, "get_batch": GetBatch(), **options}
    return PackingDataLoader(dataset, planner=planner, sampler=sampler, **options)


def rows_of(batch):
    lengths = batch["packing_length"].tolist()
    return [tuple(row[:length]) for row, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]


def take_steps(loader, most=None):
    """This rank's rows in each step, to the end of the epoch or for `most` steps."""
    steps = []
    if most != 0:
        for number, batch in enumerate(loader):
            if number % loader.micro_batches_per_step == 0:
                steps.append([])
            steps[-1] += rows_of(batch)
            if most and number + 1 == most * loader.micro_batches_per_step:
                break
    return steps


def join_ranks(by_rank):
    """Each step's rows over all ranks, sorted. Ranks must have the same number of steps."""
    return [sorted(row for rows in step for row in rows) for step in zip(*by_rank, strict=True)]


def run_job(make_dataset, ranks=1, state=None, most=None, **options):
    """The steps of a whole job, through each rank's view, and the state that follows."""
    by_rank, states = [], []
    for rank in range(ranks):
        with make_loader(make_dataset(), dp_rank=rank, dp_size=ranks, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            by_rank.append(take_steps(loader, most))
            states.append(loader.state_dict())
    assert all(each == states[0] for each in states)
    return join_ranks(by_rank), states[0]


def tokens_of(steps):
    return sorted(token for step in steps for row in step for token in row)
