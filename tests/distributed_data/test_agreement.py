import time

import pytest
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data import agreement
from tests.ranks import run_ranks
from tests.runs import SMALL

pytestmark = pytest.mark.slow
DIFFERENCES = {
    "seed=7": "seed is",
    "data.num_samples=71": "disagree",
    "packing.balance=none": "balance",
    "dataloader.global_batch_size=12": "global_batch_size",
    "train.skip_steps=[2]": "skip_steps",
}


def build(*overrides, **ranks):
    return hp.build_dataloader(hp.compose_config([*SMALL, *overrides]), **ranks)


def first_step(loader, delay=0.0):
    """The error, if any. As in training, a rank stays in its step until the other has come."""
    time.sleep(delay)
    batches, error = iter(loader), None
    try:
        next(batches)
    except ConfigError as failure:
        error = str(failure)
    dist.barrier()
    loader.close()
    return error


def compare():
    agreement.WAIT_SECONDS, rank, results = 0.3, dist.get_rank(), {}
    if rank == 0:
        build("seed=100")
        results["alone"] = len(list(build("seed=101")))
    dist.barrier()
    results["same"] = first_step(build(), delay=0.5 * (rank == 0))
    results["own"] = first_step(build(f"seed={rank}", dp_rank=0, dp_size=1))
    for number, difference in enumerate(DIFFERENCES):
        loader = build(f"packing.window={21 + number}", *[difference][:rank])
        dist.barrier()
        results[difference] = first_step(loader)
    results["late"] = first_step(build(f"seed={200 + rank}", dp_rank=rank, dp_size=2), delay=1.0 * rank)
    loader = build("seed=300")
    loader.set_epoch(rank)
    results["place"] = first_step(loader)
    return results


@pytest.fixture(scope="module")
def results():
    return run_ranks(2, compare)


@pytest.mark.exhaustive
def test_a_loader_on_one_rank_alone_neither_hangs_nor_disturbs_the_next(results):
    assert results[0]["alone"] > 0
    assert [each[case] for each in results for case in ("same", "own")] == [None] * 4


@pytest.mark.parametrize(("case", "named"), [*DIFFERENCES.items(), ("place", "the epoch is")])
def test_ranks_that_differ_are_told_in_what(results, case, named):
    assert any(named in (each[case] or "") for each in results), results


def test_a_rank_that_comes_late_still_finds_the_difference(results):
    assert "seed is 201 on rank 1 and 200 on rank 0" in results[1]["late"]
