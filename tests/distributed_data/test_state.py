import json

import pytest
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.errors import StateError
from tests.corpus import (
    Measured,
    Unmeasured,
    join_ranks,
    make_loader,
    rows_of,
    run_job,
    some_lengths,
    take_steps,
    tokens_of,
)
from tests.ranks import run_ranks

LENGTHS = some_lengths(70, 30)
PACKINGS = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["tight", "greedy", "concat", "none"]),
        "window": st.sampled_from([2, 8, 25, None]),
        "balance": st.sampled_from(["none", "step", "window"]),
    }
)
KINDS = st.sampled_from([Measured, Unmeasured])


@pytest.mark.slow
@settings(max_examples=12)
@given(PACKINGS, KINDS, st.booleans())
def test_a_state_from_any_step_resumes_on_other_ranks(packing, kind, drop_last):
    options = {**packing, "drop_last": drop_last}
    loader = make_loader(kind(LENGTHS), use_background_prefetcher=True, **options)
    states = [loader.state_dict()] + [loader.state_dict() for number, _ in enumerate(loader, 1) if number % 8 == 0]
    first, second = run_job(lambda: kind(LENGTHS), **options)[0], join_ranks([take_steps(loader)])
    for step, state in enumerate(states):
        assert run_job(lambda: kind(LENGTHS), 2, state, most=0, **options)[1] == state
        assert run_job(lambda: kind(LENGTHS), 2, state, **options)[0] == (first[step:] or second)


@pytest.mark.slow
@given(PACKINGS, KINDS, st.lists(st.tuples(st.sampled_from([2, 4, 6, 12]), st.integers(1, 3)), max_size=3))
def test_changing_the_batch_size_on_resume_loses_and_repeats_nothing(packing, kind, legs):
    steps, state = [], None
    for size, count in [*legs, (4, None)]:
        if state is None or state["epoch"] == 0:
            more, state = run_job(lambda: kind(LENGTHS), 2, state, count, global_batch_size=size, **packing)
            steps += more
    assert tokens_of(steps) == list(range(sum(LENGTHS)))


def _resume(state):
    loader = make_loader(Measured(LENGTHS), window=20, num_workers=2)
    loader.load_state_dict(json.loads(state))
    return take_steps(loader)


@pytest.mark.slow
def test_a_state_resumes_in_new_processes_with_workers():
    head, state = run_job(lambda: Measured(LENGTHS), 4, most=3, window=20)
    assert (
        head + join_ranks(run_ranks(2, _resume, json.dumps(state))) == run_job(lambda: Measured(LENGTHS), window=20)[0]
    )


@pytest.mark.slow
@given(PACKINGS, KINDS, st.integers(1, 20))
def test_a_state_from_inside_a_step_resumes_on_the_same_layout_only(packing, kind, stop):
    options = {**packing, "dp_rank": 1, "dp_size": 2}
    expected = [rows_of(batch) for batch in make_loader(kind(LENGTHS), **options)]
    first, second = (make_loader(kind(LENGTHS), **options) for _ in range(2))
    head = [rows_of(batch) for _, batch in zip(range(stop), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert head + [rows_of(batch) for batch in second] == expected
    if stop % 4:
        with pytest.raises(StateError, match=r"inside a step.*ranks was 2 and is 1"):
            make_loader(kind(LENGTHS), **packing).load_state_dict(first.state_dict())


def test_resuming_reads_no_skipped_sample():
    class Watched(Measured):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read = []
    options = {"strategy": "none", "sampler_type": "single", "window": 30}
    _, state = run_job(lambda: Watched([4] * 100), most=10, **options)
    loader = make_loader(Watched([4] * 100), **options)
    loader.load_state_dict(state)
    read.clear()
    take_steps(loader)
    assert sorted(read) == list(range(80, 100))


def test_the_length_is_that_of_the_whole_epoch_after_a_load():
    steps, _ = run_job(lambda: Measured(LENGTHS), window=10)
    loader = make_loader(Measured(LENGTHS), window=10)
    loader.load_state_dict(run_job(lambda: Measured(LENGTHS), most=3, window=10)[1])
    assert len(loader) == 8 * len(steps)
    with pytest.raises(TypeError, match="no length"):
        len(make_loader(Unmeasured(LENGTHS)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 7}, "seed was 1234 and is 7"),
        ({"strategy": "greedy"}, "packing was tight and is greedy"),
        ({"window": 5}, "packing.window was None and is 5"),
        ({"oversized": "drop"}, "packing.oversized"),
        ({"sampler_type": "single"}, "sampler_type was cyclic and is single"),
        ({"data_sharding": True}, "data_sharding"),
        ({"attention_ratio": 99}, "attention_ratio"),
        ({"dataset": Measured(LENGTHS[:-1])}, "other data"),
        ({"dataset": Measured(LENGTHS, first=1)}, "other data"),
    ],
)
def test_what_cannot_be_resumed_exactly_is_refused_by_name(change, message):
    _, state = run_job(lambda: Measured(LENGTHS), most=1, balance="window")
    loader = make_loader(**{"dataset": Measured(LENGTHS), "balance": "window", **change})
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state)
    assert loader.step == 0


def test_data_sharding_resumes_on_the_same_number_of_ranks_only():
    options = {"data_sharding": True, "window": 12}
    head, state = run_job(lambda: Measured(LENGTHS), 2, most=3, **options)
    assert (
        head + run_job(lambda: Measured(LENGTHS), 2, state, **options)[0]
        == run_job(lambda: Measured(LENGTHS), 2, **options)[0]
    )
    with pytest.raises(StateError, match="ranks that own shards was 2 and is 4"):
        run_job(lambda: Measured(LENGTHS), 4, state, **options)


def test_a_change_that_the_fingerprint_misses_is_noticed_in_the_window():
    _, state = run_job(lambda: Unmeasured(LENGTHS), most=1)
    edited = [LENGTHS[0], LENGTHS[1] + 1, LENGTHS[2] - 1, *LENGTHS[3:]]
    with pytest.raises(StateError, match="no longer packs as it did"):
        run_job(lambda: Unmeasured(edited), state=state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 4}, "format version 4"),
        ({"format": None}, "not a hyper_parallel loader state"),
        ({"bins": -1}, "damaged: its bins"),
        ({"window": "{"}, "damaged: its window"),
        ({"window": "{}"}, "damaged: its window"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(damage, message):
    loader = make_loader(Measured(LENGTHS))
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(loader.state_dict() | damage)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_restores_the_whole_state(tmp_path):
    first, second = (make_loader(Measured(LENGTHS), balance="window") for _ in range(2))
    next(iter(first))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert second.state_dict() == first.state_dict()
