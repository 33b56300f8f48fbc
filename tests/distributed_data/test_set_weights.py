"""`loader.set_weights`. Every token has its own id, so a loss or a repeat shows at once."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.distributed_data import agreement
from tests.corpus import Measured, join_ranks, make_loader, rows_of, some_lengths, tokens_of
from tests.distributed_data.test_phases import KIND_PAIRS, PACKINGS, blend, replayed, run, steps_of
from tests.ranks import run_ranks
from tests.shards import SOURCE_SPAN, tokens_in, write_shards

CALLS = {0: {"a": 2}, 3: {"a": 0}, 5: {"a": 5, "b": 1}, 6: {"b": 0}, 8: {"b": 7}}
DIRECT, EXCHANGE = ("indexed", "indexed"), ("stream", "records")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def listed(weights, count=300, **options):
    """Sources in which a token's id tells the source."""

    def make():
        sources = {name: Measured(some_lengths(count, seed=at), at * SOURCE_SPAN) for at, name in enumerate(weights)}
        return BlendDataset(sources, weights, **options)

    return make


def follow(loader, calls, until=None):
    """This rank's steps. `calls` has the weights that are set after so many steps."""
    steps, coming = [], steps_of(loader)
    while loader.step != until:
        if loader.step in calls:
            loader.set_weights(calls[loader.step])
        if (step := next(coming, None)) is None:
            break
        steps.append(step)
    return steps


def job(make, calls, until=None, state=None, ranks=1, **options):
    by_rank, states = [], []
    for rank in range(ranks):
        with make_loader(make(), dp_rank=rank, dp_size=ranks, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            by_rank.append(follow(loader, calls, until))
            states.append(loader.state_dict())
    assert all(each == states[0] for each in states)
    return join_ranks(by_rank), states[0]


def sources_in(*steps):
    return {token // SOURCE_SPAN for token in tokens_of(steps)}


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (DIRECT, {"use_background_prefetcher": True}),
        (DIRECT, {"strategy": "concat", "window": 23}),
        (EXCHANGE, {"use_background_prefetcher": True}),
        pytest.param(DIRECT, {"use_background_prefetcher": True, "num_workers": 2}, marks=pytest.mark.slow),
        pytest.param(EXCHANGE, {"num_workers": 1, "strategy": "concat"}, marks=pytest.mark.exhaustive),
        pytest.param(DIRECT, {"num_workers": 1, "balance": "window"}, marks=pytest.mark.exhaustive),
        pytest.param(("indexed", "stream"), {"sampler_type": "single", "window": 9}, marks=pytest.mark.exhaustive),
    ],
)
def test_weights_hold_from_the_next_step_and_resume_on_other_ranks_with_no_token_lost(folder, kinds, options):
    make = blend(folder, kinds, (1, 1), max_passes=1)
    options = {"global_batch_size": 4, **options}
    with make_loader(make(), **options) as loader:
        steps, stats = [sorted(step) for step in follow(loader, CALLS)], loader.stats
    assert (sources_in(*steps[3:5]), sources_in(*steps[6:8])) == ({1}, {0})
    assert tokens_of(steps) == tokens_in("a") + tokens_in("b")
    assert stats.tokens_read == stats.tokens and stats.samples_read == 96

    options |= {"use_background_prefetcher": False, "num_workers": 0}
    head, state = job(make, CALLS, 7, ranks=2, **options)
    assert head + job(make, CALLS, state=state, ranks=1, **options)[0] == steps
    with make_loader(make(), **options) as loader:
        assert [replayed(loader, state, step) for step in (2, 6, 8)] == [steps[1], steps[5], steps[7]]


@pytest.mark.exhaustive
@settings(max_examples=40)
@given(
    KIND_PAIRS,
    PACKINGS,
    st.dictionaries(st.integers(0, 20), st.sampled_from([(0, 1), (1, 0), (1, 9), (5, 1), (2, 2)])),
    st.sampled_from([{}, {"seq_len": 8}, {"global_batch_size": 6}, {"weights": {"a": 1, "b": 3}}]),
    st.integers(1, 20),
)
def test_whatever_is_set_and_wherever_the_run_stops_every_token_comes_once(folder, kinds, packing, pairs, phase, stop):
    calls = {step: dict(zip("ab", pair, strict=True)) for step, pair in (pairs | {21: (1, 1)}).items()}
    make, options = blend(folder, kinds, (1, 1), max_passes=1), {"global_batch_size": 2, **packing}
    options["phases"] = [{"start": 200, **phase}]
    steps = job(make, calls, use_background_prefetcher=True, **options)[0]
    assert tokens_of(steps) == tokens_in("a") + tokens_in("b")
    head, state = job(make, calls, stop, ranks=2, **options)
    tail, state = job(make, calls, state=state, **options)
    with make_loader(make(), **options) as loader:
        assert head + tail == steps and replayed(loader, state, stop) == steps[stop - 1]


def test_a_call_gives_the_rows_of_the_same_change_as_a_phase_and_one_that_changes_nothing_does_nothing():
    make = listed({"a": 1, "b": 1})
    steps = job(make, {4: {"b": torch.tensor(3.0)}, 6: {"a": np.float32(1), "b": 3}}, 9)[0]
    assert steps == run(make, None, 9, phases=[{"start": len(tokens_of(steps[:4])), "weights": {"b": 3}}])[0]


def test_a_state_that_is_saved_right_after_a_call_has_it_and_the_last_call_at_a_step_holds():
    make = listed({"a": 1, "b": 1})
    with make_loader(make(), use_background_prefetcher=True) as loader:
        coming = steps_of(loader)
        next(coming)
        for weights in ({"a": 0}, {"a": 1}, {"b": 0}):
            loader.set_weights(weights)
        state, step = loader.state_dict(), sorted(next(coming))
        assert loader.weights == {"a": 1, "b": 0}
    assert sources_in(step) == {0} and job(make, {}, 2, state)[0] == [step]


def test_a_call_before_a_step_is_touched_holds_for_that_step_even_if_it_ends_the_epoch():
    with make_loader(listed({"a": 9, "b": 1}, 30)(), use_background_prefetcher=True) as loader:
        for step in loader.steps():
            if loader.step == 8:
                loader.set_weights({"b": 0})
                assert sources_in([row for batch in step for row in rows_of(batch)]) == {0}
                break
        assert (loader.step, loader.epoch) == (9, 1)


def test_a_call_after_an_epochs_last_step_ends_the_iteration_and_len_follows_the_weights():
    with make_loader(listed({"a": 1, "b": 1}, 60)(), use_background_prefetcher=True) as loader:
        before, count = len(loader), 0
        for count, _ in enumerate(loader, 1):
            if count == 16:
                loader.set_weights({"a": 3})
                expected = len(loader)
            if loader.epoch:
                loader.set_weights({"a": 0})
        assert count == expected > before
        loader.set_epoch(5)
        assert sources_in(*follow(loader, {}, loader.step + 2)) == {1}


@pytest.mark.parametrize("strategy", ["tight", "concat"])
def test_a_call_at_every_step_reaches_the_shares_of_small_sources_and_leaves_the_state_small(strategy):
    weights = {"a": 90, "b": 9, "c": 1}
    make, options = listed(weights, 1200), {"global_batch_size": 2, "strategy": strategy, "window": 400}
    calls = {step: {"a": 90 + step % 2 / 100} for step in range(200)}
    with make_loader(make(), **options) as loader:
        steps, early = follow(loader, calls, 63), loader.state_dict()
        steps, state = steps + follow(loader, calls, 200), loader.state_dict()
        seen = loader.tokens_seen
        assert all(abs(seen[name] - sum(seen.values()) * weights[name] / 100) < 32 for name in weights)
        assert max(Counter(tokens_of(steps)).values()) == 1
        assert len(json.dumps(state)) < 1.2 * len(json.dumps(early)) < 20_000
        assert [replayed(loader, state, step) for step in (1, 170)] == [sorted(steps[0]), sorted(steps[169])]
        with pytest.raises(StateError, match="only the latest calls of set_weights"):
            replayed(loader, state, 50)


def test_a_later_phase_replaces_the_weights_that_it_names_and_a_call_replaces_a_schedule():
    phases = [{"start": 300, "seq_len": 32}, {"start": 900, "weights": {"b": 4}}]
    with make_loader(listed({"a": [[0, 1], [5000, 9]], "b": 1, "c": 1})(), phases=phases) as loader:
        follow(loader, {1: {"a": 1, "b": 0, "c": 3}}, 4)
        assert (loader.seq_len, loader.weights) == (32, {"a": 0.25, "b": 0, "c": 0.75})
        assert 1 in sources_in(*follow(loader, {}, 9)) and loader.weights == {"a": 0.125, "b": 0.5, "c": 0.375}
        loader.set_weights({"c": 11})
        assert loader.weights["b"] == 0.25


def test_a_resume_keeps_the_weights_through_a_rename_and_not_under_other_configured_ones():
    state = job(listed({"a": 1, "b": 1}), {1: {"a": 3}}, 2)[1]
    for configured, expected in (({"a": 1, "b": 1}, 0.75), ({"A": 1, "b": 1}, 0.75), ({"a": 1, "b": 4}, 0.2)):
        with make_loader(listed(configured)()) as loader:
            loader.load_state_dict(state)
            assert next(iter(loader.weights.values())) == expected


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_source_joins_from_weight_0(folder, kind):
    make, calls = blend(folder, ("indexed", kind), (1, 0)), {2: {"a": 0, "b": 1}}
    steps = job(make, calls, 6, use_background_prefetcher=True)[0]
    assert (sources_in(*steps[:2]), sources_in(*steps[2:])) == ({0}, {1})
    assert job(make, {}, 6, job(make, calls, 4)[1])[0] == steps[4:]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"aa": 1}, "aa is no source. Did you mean a"),
        ({"a": -1}, "set_weights: a=-1 must be"),
        ({"a": float("nan")}, "a=nan"),
        ({"a": 0, "b": 0}, "every source at 0"),
        ([1, 2], "by the name of each source"),
        ({"c": 1}, "exclude name nothing"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(weights, message):
    make = listed({"a": 1, "b": 1, "c": 0}, limits={"c": read_limits("c", exclude=[{"record": 999}])})
    with make_loader(make(), use_background_prefetcher=True) as loader:
        coming = steps_of(loader)
        next(coming)
        with pytest.raises(ConfigError, match=message):
            loader.set_weights(weights)
        assert sorted(next(coming)) == job(make, {}, 2)[0][1]


def test_a_call_inside_a_step_or_on_a_lone_dataset_is_refused():
    with make_loader(listed({"a": 1, "b": 1})()) as loader, pytest.raises(ConfigError, match="between steps"):
        next(iter(loader))
        loader.set_weights({"a": 2})
    with pytest.raises(ConfigError, match="data=blend"):
        make_loader(Measured([3, 4])).set_weights({"data": 2})


def on_ranks(folder):
    agreement.WAIT_SECONDS, rank, results = 0.5, dist.get_rank(), {}
    cases = {"same": CALLS, "other": {3: {"a": 2 + rank}}, "none": {3: {"a": 2}} if rank else {}}
    for seed, (case, kinds) in enumerate((case, kinds) for case in cases for kinds in (DIRECT, EXCHANGE)):
        dist.barrier()
        with make_loader(blend(folder, kinds, (1, 1))(), seed=seed, use_background_prefetcher=True) as loader:
            try:
                results[case, kinds] = follow(loader, cases[case], 10 if case == "same" else 4)
            except ConfigError as error:
                results[case, kinds] = str(error)
    return results


@pytest.mark.slow
def test_ranks_follow_the_same_calls_as_one_does_and_are_refused_if_one_differs_or_makes_none(folder):
    results = run_ranks(2, on_ranks, folder)
    for seed, kinds in enumerate((DIRECT, EXCHANGE)):
        alone = job(blend(folder, kinds, (1, 1)), CALLS, 10, seed=seed)[0]
        assert join_ranks([each["same", kinds] for each in results]) == alone
        for error in (results[0]["other", kinds], results[1]["other", kinds], results[1]["none", kinds]):
            assert "ranks disagree" in error and "before step 4" in error
