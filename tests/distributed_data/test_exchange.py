import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.serialization import decode, encode
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.peers import PeerError, Peers
from hyper_parallel.distributed_data.topology import find_topology
from tests.corpus import Unmeasured, join_ranks, make_loader, run_job, some_lengths, take_steps
from tests.ranks import run_ranks

LENGTHS = some_lengths(200, 40)
OPTIONS = {"window": 16, "global_batch_size": 6, "oversized": "cut"}


class Watched(Unmeasured):
    """Notes what it is asked for, and calls `fault` first if one is set."""

    fault = None

    def __init__(self):
        super().__init__(LENGTHS, masked=True)
        self.read = []

    def fingerprint(self):
        return "watched"

    def __getitem__(self, index):
        self.read.append(index)
        if self.fault and len(self.read) > 30:
            self.fault()
        return super().__getitem__(index)


def _train(state, most, options):
    dataset = Watched()
    with make_loader(dataset, use_background_prefetcher=True, **OPTIONS | options) as loader:
        if state:
            loader.load_state_dict(state)
        steps = take_steps(loader, most)
    leaked = [thread.name for thread in threading.enumerate() if thread.name.startswith("hyper_parallel")]
    return steps, loader.state_dict(), dataset.read, leaked + multiprocessing.active_children()


@pytest.mark.slow
def test_ranks_share_the_reading_and_deliver_what_one_process_would():
    steps, states, reads, _ = zip(*run_ranks(3, _train, None, None, {}), strict=True)
    assert (join_ranks(steps), states[0]) == run_job(Watched, **OPTIONS)
    assert states[0] == states[1] == states[2]
    assert sorted(index for read in reads for index in read) == list(range(200))
    assert min(map(len, reads)) > 55


@pytest.mark.slow
def test_a_run_stopped_on_two_ranks_resumes_on_one_and_on_three():
    expected, _ = run_job(Watched, **OPTIONS)
    head, states, _, leaks = zip(*run_ranks(2, _train, None, 5, {"num_workers": 1}), strict=True)
    assert states[0] == states[1] and leaks == ([], [])
    tail = [result[0] for result in run_ranks(3, _train, states[0], None, {"num_workers": 2})]
    assert join_ranks(head) + join_ranks(tail) == expected
    assert run_job(Watched, 1, states[0], **OPTIONS)[0] == expected[5:]


def test_an_exchange_starts_with_a_delivery_and_not_with_the_prefetcher():
    dataset = Watched()
    with make_loader(dataset, use_background_prefetcher=True, prefetch_batches=1000, **OPTIONS) as loader:
        next(iter(loader))
    assert len(dataset.read) == 32


def _beside_collectives():
    loader = make_loader(Watched(), topology=find_topology(tp=2), use_background_prefetcher=True, **OPTIONS)
    totals, rows = [], []
    for _ in range(2):
        for batch in loader:
            total = (batch["labels"] != -100).sum()
            dist.all_reduce(total)
            totals.append(int(total))
            rows.append(batch["input_ids"].tolist())
    return rows, sum(totals), loader.stats.targets


@pytest.mark.slow
def test_ranks_of_one_replica_get_the_same_rows_beside_the_models_collectives():
    rows, summed, planned = zip(*run_ranks(4, _beside_collectives), strict=True)
    assert rows[0] == rows[1] != rows[2] == rows[3]
    assert summed[0] == 2 * planned[0]


def _raise():
    raise OSError("the disk is on fire")


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _failing_pack(samples, seq_len):
    _raise()


def _fail(fault):
    dataset, options = Watched(), {"exchange_timeout": 2 if fault == "stalled" else 60}
    if dist.get_rank() == 1:
        dataset.fault = {"reader": _raise, "worker": _die, "rank": _die, "stalled": lambda: time.sleep(0.5)}.get(fault)
        if fault == "worker":
            options["num_workers"] = 1
        if fault == "pack_fn":
            options["constructor"] = PackingDataConstructor(_failing_pack, seq_len=16)
    dist.barrier()
    try:
        with make_loader(dataset, **OPTIONS, **options) as loader:
            for _ in loader:
                pass
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.sweep(every=2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reader", "Rank 1 failed while loading data: OSError: the disk is on fire"),
        ("pack_fn", "Rank 1 failed while loading data: OSError: the disk is on fire"),
        ("worker", "Rank 1 failed while loading data: RuntimeError: DataLoader worker"),
        ("rank", "Another rank died"),
        ("stalled", "dataloader.exchange_timeout=2 s"),
    ],
)
def test_a_fault_on_one_rank_ends_every_rank_and_names_the_cause(fault, message):
    # The ranks outlive their failures here, and this limit is below the exchange's own, so no timeout ends them.
    errors = run_ranks(3, _fail, fault, may_die=[1] if fault == "rank" else (), timeout=50)
    assert message in errors[0] and message in errors[2]
    assert errors[1] or fault == "rank"


def _freeze_the_rank_with_the_store():
    rank, port = dist.get_rank(), [None]
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port = [store.port]
    dist.broadcast_object_list(port)
    store = store if rank == 0 else dist.TCPStore("127.0.0.1", port[0])
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return _freeze(0)


def _freeze(frozen):
    peers = Peers(range(dist.get_world_size()), 2)
    dist.barrier()
    if dist.get_rank() == frozen:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(PeerError) as caught:
        peers.gather(1)
    peers.fail(caught.value)
    return str(caught.value)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_frozen_rank_that_holds_the_store_does_not_hold_the_others():
    assert "exchange_timeout=2 s" in run_ranks(2, _freeze_the_rank_with_the_store, may_die=[0], timeout=60)[1]


def test_payloads_cross_the_wire_unchanged():
    value = {
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.empty((0, 4)), np.array(True)],
        "tensors": (torch.ones(3, dtype=torch.bfloat16), torch.tensor(5), torch.empty(0, 2)),
        "plain": [b"\x00\xff", "text \ud800", 2**70, 0.1, None, np.float32(2), [], {}, {"dict": 1}, {3: (4,)}],
    }
    buffer = np.frombuffer(bytearray(encode(value)), np.uint8)
    assert repr(decode(buffer)) == repr(value)


def test_an_object_is_refused_and_never_pickled():
    with pytest.raises(DataError, match="holds a set"):
        encode({"tags": {1}})
