"""Datasets, samples and batches of a user's own making."""

import atexit
import os
import threading
import time
from collections import UserDict

import numpy as np
import pytest
import torch

from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from tests.corpus import Measured, Unmeasured, make_loader
from tests.ranks import run_ranks


def test_tensors_from_workers_arrive_unchanged_and_hold_no_file_open():
    samples = [
        {
            "input_ids": torch.arange(8)[::2] + n,
            "more": [torch.tensor(n, dtype=torch.bfloat16), torch.empty(0, 2), torch.ones(2, 3, dtype=torch.bool).T],
        }
        for n in range(200)
    ]
    options = {"constructor": PackingDataConstructor(seq_len=16), "sampler_type": "single", "strategy": "greedy"}
    before = len(os.listdir("/dev/fd"))
    with make_loader(samples, num_workers=1, balance="none", **options) as loader:
        arrived = [sample for (row,) in loader for sample in row]
    assert len(os.listdir("/dev/fd")) < before + 50
    torch.testing.assert_close(arrived, samples, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["measured", "unmeasured", "transformed"])
def test_saving_a_state_never_reads_a_dataset_beside_the_loaders_threads(kind):
    busy, clashes = threading.Lock(), []

    class OneFile(Measured if kind == "measured" else Unmeasured):
        def __getitem__(self, index):
            clashes.append(busy.locked())
            with busy:
                time.sleep(0.002)
            return super().__getitem__(index)

    dataset = TransformedDataset(OneFile([4] * 200), None) if kind == "transformed" else OneFile([4] * 200)
    with make_loader(dataset, window=40, use_background_prefetcher=True) as loader:
        for _ in loader:
            loader.state_dict()
            break
    assert clashes and not any(clashes)


def test_a_batch_of_any_mapping_type_gets_the_steps_targets():
    constructor = PackingDataConstructor(collate_fn=lambda rows: UserDict(rows=rows), seq_len=16)
    assert next(iter(make_loader(Measured([4] * 3), constructor=constructor)))["num_items_in_batch"] == 9


def _threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("hyper_parallel")]


def test_exit_ends_a_live_iteration_and_leaves_the_iterator_nothing_to_do(monkeypatch):
    at_exit, before = [], _threads()
    loader = make_loader(Unmeasured([4] * 200), window=40, use_background_prefetcher=True)
    batches = iter(loader)
    monkeypatch.setattr(atexit, "register", at_exit.append)
    next(batches)
    at_exit[-1]()
    assert _threads() == before
    # By the time the iterator is collected, the interpreter has emptied its modules.
    for module in ("loader", "pipeline"):
        monkeypatch.setattr(f"hyper_parallel.distributed_data.{module}.threading", None)
    batches.close()


def _two_loaders():
    def loader(first, **options):
        samples = [(f"name {n}", np.full(n % 7 + 1, n), b"\xff") for n in range(first, first + 60)]
        constructor = PackingDataConstructor(lambda row, _: [int(each[1][0]) for each in row], list, seq_len=16)
        options |= {"constructor": constructor, "metadata_fn": lambda sample: len(sample[1]), "window": 16}
        return make_loader(samples, global_batch_size=4, use_background_prefetcher=True, **options)

    seen, evaluations = [], []
    with loader(0) as train, loader(100, restart=True, sampler_type="single") as valid:
        for (row,) in train:
            seen += row
            evaluations.append([number for (other,) in valid for number in other])
    return seen, evaluations


@pytest.mark.slow
def test_train_and_valid_loaders_exchange_tuples_side_by_side():
    seen, evaluations = zip(*run_ranks(2, _two_loaders), strict=True)
    assert sorted(seen[0] + seen[1]) == list(range(60))
    assert {tuple(sorted(a + b)) for a, b in zip(*evaluations, strict=True)} == {tuple(range(100, 160))}
