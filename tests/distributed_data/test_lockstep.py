from functools import partial
from itertools import chain

import numpy as np
import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.metadata import SampleInfo
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from tests.corpus import Measured, Unmeasured, make_loader, rows_of, some_lengths, take_steps
from tests.ranks import run_ranks

LENGTHS = (np.multiply(some_lengths(240, 10), some_lengths(240, 9, seed=1))).tolist()
OPTIONS = {"seq_len": 64, "window": 100, "global_batch_size": 12, "balance": "lockstep", "oversized": "cut"}


def blend():
    return BlendDataset({"a": Measured(LENGTHS), "b": Unmeasured(LENGTHS[:90], first=100_000, masked=True)})


def samples_of(batch):
    """Each row's, as tuples of ids."""
    return [
        [tuple(part) for part in np.split(row, np.flatnonzero(positions[: len(row)] == 0))[1:]]
        for row, positions in zip(rows_of(batch), batch["position_ids"].numpy(), strict=True)
    ]


def job(make_dataset, ranks, state=None, most=None, **options):
    """Each step's samples and count of targets, its rows, and the last rank's loader."""
    steps, rows = {}, {}
    for rank in range(ranks):
        with make_loader(make_dataset(), dp_rank=rank, dp_size=ranks, **{**OPTIONS, **options}) as loader:
            if state is not None:
                loader.load_state_dict(state)
            for step in loader.steps():
                number = loader.step + 1
                for batch in step:
                    own = samples_of(batch)
                    rows.setdefault(number, []).extend(own)
                    steps.setdefault((number, int(batch["num_items_in_batch"])), []).extend(chain(*own))
                if number == most:
                    break
    return {step: sorted(samples) for step, samples in steps.items()}, rows, loader


@pytest.mark.parametrize(
    ("make_dataset", "options"),
    [
        (partial(Measured, LENGTHS), {}),
        (partial(Measured, LENGTHS), {"strategy": "concat"}),
        (partial(Measured, LENGTHS), {"strategy": "greedy", "micro_batch_size": 2}),
        (partial(Measured, LENGTHS), {"oversized": "single", "drop_last": True, "skip_steps": [2]}),
        (partial(Unmeasured, LENGTHS, masked=True), {}),
        (blend, {"phases": [{"start": 1500, "seq_len": 48, "global_batch_size": 9, "weights": {"b": 3}}]}),
    ],
)
def test_each_step_keeps_its_samples_and_its_ranks_wait_less(make_dataset, options):
    expected, _, plain = job(make_dataset, 3, **{**options, "balance": "step"})
    steps, rows, loader = job(make_dataset, 3, **options)
    assert steps == expected
    assert all(len(row) == 1 or sum(map(len, row)) <= 64 for step in rows.values() for row in step)
    assert loader.stats.lockstep_idle_cost < 0.95 * plain.stats.lockstep_idle_cost
    assert (loader.stats.targets, loader.stats.rows) == (plain.stats.targets, plain.stats.rows)
    assert loader.state_dict() == plain.state_dict()


@pytest.mark.parametrize(("ranks", "options"), [(3, {"strategy": "none"}), (1, {})])
def test_rows_stay_whole_at_one_sample_a_row_and_on_one_rank(ranks, options):
    plain, levelled = (job(partial(Measured, LENGTHS), ranks, balance=each, **options) for each in ("step", "lockstep"))
    assert [sorted(step) for step in levelled[1].values()] == [sorted(step) for step in plain[1].values()]
    assert levelled[2].stats.lockstep_idle_cost <= plain[2].stats.lockstep_idle_cost


@pytest.mark.parametrize("later", [{"ranks": 2}, {"ranks": 4, "balance": "step"}])
def test_a_run_resumes_on_other_ranks_with_the_same_samples_in_each_step(later):
    head, _, loader = job(blend, 3, most=2)
    tail, _, _ = job(blend, state=loader.state_dict(), **later)
    assert head | tail == job(blend, 1)[0]


def test_inside_a_step_it_resumes_to_the_same_batches_and_refuses_another_layout():
    def open_loader(**options):
        return make_loader(blend(), **{**OPTIONS, "dp_rank": 1, "dp_size": 3, **options})

    with open_loader() as loader:
        batches, states = zip(*((rows_of(batch), loader.state_dict()) for batch in loader), strict=True)
    for done in (1, 6, 15):
        with open_loader() as loader:
            loader.load_state_dict(states[done - 1])
            assert tuple(map(rows_of, loader)) == batches[done:]
    for change, words in ({"dp_size": 2}, "ranks was 3"), ({"balance": "step"}, "was lockstep, in version 1"):
        with pytest.raises(StateError, match=words):
            open_loader(**change).load_state_dict(states[0])


def test_rows_keep_the_cap_on_patches_and_the_room_for_padding_and_count_the_encoder():
    def describe(sample):
        return SampleInfo(len(sample["input_ids"]), encoder_cost=9 * patches(sample), patches=patches(sample))

    def patches(sample):
        return int(sample["input_ids"][0]) % 14

    def idle(balance):
        costs = []
        for rank in range(3):
            caps = {"max_patches": 12, "pad_multiple": 4, "oversized": "single"}
            planner = Planner(seq_len=64, balance=balance, attention_ratio=1, **caps)
            layout = {"global_batch_size": 12, "dp_rank": rank, "dp_size": 3}
            loader = PackingDataLoader(Unmeasured(LENGTHS), planner=planner, metadata_fn=describe, **layout)
            for (row,) in loader:
                lengths, weight = np.array([len(each["input_ids"]) for each in row]), sum(map(patches, row))
                assert len(row) == 1 or (weight <= 12 and (-(-lengths // 4)).sum() <= 16)
                costs.append(lengths.sum() + (lengths**2).sum() + 9 * weight)
        waves = np.reshape(costs, (3, -1))
        assert loader.stats.lockstep_idle_cost == (waves.max(axis=0) - waves).sum()
        return loader.stats.lockstep_idle_cost

    assert idle("lockstep") < idle("step")


def test_a_sample_that_moves_keeps_its_origin():
    with make_loader(blend(), provenance=True, dp_rank=1, dp_size=3, **OPTIONS) as loader:
        edges = {name: source.edges for name, source in (("a", Measured(LENGTHS)), ("b", Measured(LENGTHS, 100_000)))}
        for batch in loader:
            for sample, origin in zip(samples_of(batch)[0], loader.origins(batch), strict=True):
                assert edges[origin.source].searchsorted(sample[0], "right") == origin.record


def _train():
    with make_loader(blend(), use_background_prefetcher=True, skip_steps=[2], **OPTIONS) as loader:
        return take_steps(loader)


@pytest.mark.slow
def test_ranks_that_exchange_samples_get_the_rows_that_each_would_plan_alone():
    alone = [take_steps(make_loader(blend(), dp_rank=rank, dp_size=2, skip_steps=[2], **OPTIONS)) for rank in range(2)]
    assert run_ranks(2, _train) == alone
