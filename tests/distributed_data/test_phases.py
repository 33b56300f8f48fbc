"""Phases and changes on resume. Every token has its own id, so a loss or a repeat shows at once."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.state import BegunStep, State
from tests.corpus import Measured, join_ranks, make_loader, rows_of, run_job, some_lengths, tokens_of
from tests.ranks import run_ranks
from tests.shards import KINDS, NAMES, SHARD_SPAN, SHARDS, SOURCE_SPAN, open_source, tokens_in, write_shards

PACKINGS = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["tight", "tight", "greedy", "concat", "none"]),
        "window": st.sampled_from([5, 23, None]),
        "balance": st.sampled_from(["step", "step", "window"]),
        "sampler_type": st.sampled_from(["cyclic", "cyclic", "single"]),
    }
)
SETTINGS = st.fixed_dictionaries(
    {
        "seq_len": st.sampled_from([8, 16, 16, 40]),
        "global_batch_size": st.sampled_from([2, 4, 6]),
        "weights": st.tuples(st.sampled_from([1, 5]), st.sampled_from([0, 1, 3])),
    }
)
SOME_SHARDS = st.lists(st.sampled_from(SHARDS[1:]), unique=True).map(lambda more: [0, *more])
KIND_PAIRS = st.one_of(st.just(("indexed", "indexed")), st.tuples(*[st.sampled_from(KINDS)] * 2))
STRATEGIES = st.sampled_from(["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def steps_of(loader):
    while not loader.has_run_out:
        for step in loader.steps():
            yield [row for batch in step for row in rows_of(batch)]


def run(make_dataset, state=None, most=None, ranks=1, **options):
    """A job's steps, over epochs, and the state that follows them."""
    by_rank, states = [], []
    for rank in range(ranks):
        with make_loader(make_dataset(), dp_rank=rank, dp_size=ranks, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            by_rank.append(list(islice(steps_of(loader), most)))
            states.append(loader.state_dict())
    assert all(each == states[0] for each in states)
    return join_ranks(by_rank), states[0]


def blend(folder, kinds, weights, shards=(SHARDS, SHARDS), max_passes=None, **options):
    def make():
        sources = {name: open_source(folder, *own) for name, *own in zip("ab", kinds, "ab", shards, strict=True)}
        limits = dict.fromkeys(sources, read_limits("data", max_passes))
        return BlendDataset(sources, dict(zip("ab", weights, strict=True)), limits=limits, **options)

    return make


def sizes_of(values):
    return {name: values[name] for name in ("seq_len", "global_batch_size")}


def replayed(loader, state, step):
    replay = Simulator(loader)
    blocks = replay.blocks(loader.schedule.order.rewind(State.from_dict(state), step))
    block = next(block for block in blocks if block.start.step + block.steps >= step)
    return sorted(row for batch in replay.read(block, step).batches for row in rows_of(batch))


@pytest.mark.slow
@settings(max_examples=25)
@given(KIND_PAIRS, PACKINGS, STRATEGIES, st.lists(st.tuples(SETTINGS, st.integers(1, 14)), min_size=2, max_size=4))
def test_a_change_on_resume_gives_the_rows_of_the_same_change_as_a_phase(folder, kinds, packing, strategy, legs):
    steps, state, phases = [], None, []
    for number, (values, count) in enumerate(legs):
        weights = dict(zip("ab", values["weights"], strict=True))
        phases.append({"start": len(tokens_of(steps)), **sizes_of(values), "weights": weights})
        make = blend(folder, kinds, values["weights"], stopping_strategy=strategy)
        more, state = run(make, state, count, 1 + number % 2, **sizes_of(values), **packing)
        steps += more

    make = blend(folder, kinds, legs[0][0]["weights"], stopping_strategy=strategy)
    options = {"phases": phases[1:], **sizes_of(legs[0][0]), **packing}
    assert run(make, None, len(steps), use_background_prefetcher=True, **options)[0] == steps
    head, killed = run(make, None, len(steps) // 2, 2, **options)
    assert head + run(make, killed, len(steps) - len(head), **options)[0] == steps

    seen = Counter(tokens_of(steps))
    with make_loader(make(), **packing) as loader:
        for step in (1, legs[0][1] + 1, len(steps)):
            assert replayed(loader, state, step) == steps[step - 1]
        loader.load_state_dict(state)
        assert loader.tokens_seen == {name: sum(seen[token] for token in tokens_in(name)) for name in "ab"}
    for name in "ab" if strategy != "all_exhausted" else ():
        counts = [seen[token] for token in tokens_in(name)]
        assert max(counts) - min(counts) <= 1


@pytest.mark.slow
@settings(max_examples=25)
@given(
    KIND_PAIRS,
    PACKINGS,
    st.lists(st.tuples(SETTINGS, SOME_SHARDS, SOME_SHARDS, st.integers(1, 9), st.booleans()), min_size=1, max_size=4),
)
def test_whatever_changes_what_remains_is_delivered_once(folder, kinds, packing, legs):
    last = {"seq_len": 16, "global_batch_size": 4, "weights": (1, 1)}, *legs[-1][1:3], None, False
    steps, state, removed, had = [], None, [set(), set()], [set(), set()]
    for values, *shards, count, has_phase in [*legs, last]:
        # One that came back would wait for the next pass.
        shards = [[shard for shard in own if shard not in gone] for own, gone in zip(shards, removed, strict=True)]
        for own, gone, before in zip(shards, removed, had, strict=True):
            gone |= before - {*own}
            before |= {*own}
        phases = [{"start": len(tokens_of(steps)) + 60, "seq_len": 24, "weights": {"b": 2}}] * has_phase
        make = blend(folder, kinds, values["weights"], shards, max_passes=1)
        more, state = run(make, state, count, 1 + has_phase, phases=phases, **sizes_of(values), **packing)
        present = [token for name, own in zip("ab", shards, strict=True) for token in tokens_in(name, own)]
        assert {*tokens_of(more)} <= {*present}
        steps += more
        assert all(type(value) in (int, str) for value in state.values()) and len(json.dumps(state)) < 12_000
        if more:
            with make_loader(make(), **packing) as loader:
                assert replayed(loader, state, len(steps)) == steps[-1]
    seen = Counter(tokens_of(steps))
    assert max(seen.values()) == 1 and seen.keys() >= {*present}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", ["tight", "concat"])
def test_what_was_read_is_counted_once_across_phases(folder, kind, strategy):
    phases = [{"start": 100, "seq_len": 40}, {"start": 400, "global_batch_size": 2}, {"start": 600, "seq_len": 8}]
    loader = make_loader(open_source(folder, kind, "a"), phases=phases, strategy=strategy, global_batch_size=4)
    expected = len(loader) if kind == "indexed" else None
    batches, stats = list(loader), loader.stats
    assert stats.tokens == stats.tokens_read == len(tokens_in("a")) and stats.samples_read == 48
    assert stats.tokens + stats.padding == sum(batch["input_ids"].numel() for batch in batches)
    assert expected in (None, len(batches)) and loader.tokens_seen == {"data": stats.tokens}


def test_a_phase_holds_from_the_first_step_that_begins_at_or_after_its_start():
    phases = [{"start": 64, "global_batch_size": 4}, {"start": 129, "seq_len": 32}]
    loader = make_loader(Measured([16] * 40), global_batch_size=2, phases=phases, skip_steps=[2])
    shapes = [(len(step), step[0]["input_ids"].shape[1]) for step in loader.steps()]
    assert shapes[:4] == [(2, 16), (4, 16), (4, 16), (4, 32)]
    assert (loader.global_batch_size, loader.micro_batches_per_step, loader.seq_len) == (4, 4, 32)


def test_new_weights_hold_from_the_very_next_step():
    def make(weights):
        sources = {"a": Measured([16] * 500), "b": Measured([16] * 500, first=SOURCE_SPAN)}
        return lambda: BlendDataset(sources, weights)

    head, state = run(make({"a": 3, "b": 1}), most=2)
    tail = run(make({"a": 1, "b": 3}), state, most=2)[0]
    assert [sum(row[0] < SOURCE_SPAN for row in step) for step in head + tail] == [6, 6, 2, 2]


def test_a_longer_row_gets_what_is_left_of_each_document_in_at_most_two_pieces():
    phases = [{"start": 700, "seq_len": 640}]
    steps, _ = run_job(lambda: Measured([640] * 10), phases=phases, strategy="none")
    pieces = Counter(row[0] // 640 for step in steps[6:] for row in step if row)
    assert len(pieces) == 10 and max(pieces.values()) <= 2 and tokens_of(steps) == list(range(6400))


def test_a_state_from_inside_a_step_of_a_phase_resumes_on_the_same_layout_only():
    options = {"global_batch_size": 2, "phases": [{"start": 30, "seq_len": 32, "global_batch_size": 4}]}
    expected = [rows_of(batch) for batch in make_loader(Measured(some_lengths(60, 50)), **options)]
    first, second = (make_loader(Measured(some_lengths(60, 50)), **options) for _ in range(2))
    head = [rows_of(batch) for batch in islice(first, 5)]
    second.load_state_dict(first.state_dict())
    assert first.cursor.micro_batch and head + [rows_of(batch) for batch in second] == expected
    with pytest.raises(StateError, match=r"inside a step.*seq_len was 32 and is 16"):
        make_loader(Measured(some_lengths(60, 50)), global_batch_size=4).load_state_dict(first.state_dict())


def test_a_migrated_step_is_finished_under_drop_last_even_if_too_few_rows_are_left():
    loader = make_loader(Measured([16]), global_batch_size=4, drop_last=True)
    loader.rewind(loader.cursor._replace(micro_batch=2, begun=BegunStep(2, {"": 32}, 45, 4)))
    assert [rows_of(batch) for batch in loader] == [[tuple(range(16))], [()]]
    assert (loader.step, loader.tokens_seen) == (1, {"data": 48})


def test_a_batch_ramp_keeps_the_rows():
    options = {"global_batch_size": 2, "balance": "none"}
    plain = [rows_of(batch) for batch in make_loader(Measured(some_lengths(90, 40)), **options)]
    ramp = make_loader(Measured(some_lengths(90, 40)), phases=[{"start": 99, "global_batch_size": 6}], **options)
    assert [rows_of(batch) for batch in ramp][: len(plain)] == plain and ramp.global_batch_size == 6


@pytest.mark.parametrize("sharding", [{"data_sharding": True}, {"blend_strategy": "local_weighted"}], ids=str)
def test_ranks_that_own_their_shards_follow_phases_and_resume(sharding):
    lengths = some_lengths(120, 50)

    def make():
        if "data_sharding" in sharding:
            return Measured(lengths)
        sources = {"a": Measured(lengths[:70]), "b": Measured(lengths[70:], first=sum(lengths[:70]))}
        return BlendDataset(sources, **sharding)

    options = {"data_sharding": "data_sharding" in sharding, "window": 24, "phases": [{"start": 700, "seq_len": 40}]}
    whole, _ = run_job(make, 2, **options)
    head, state = run_job(make, 2, most=9, **options)
    assert head + run_job(make, 2, state, **options)[0] == whole and tokens_of(whole) == list(range(sum(lengths)))


def _two_ranks(folder, state):
    make = blend(folder, ("stream", "records"), (1, 2), ([0, 1, 2], SHARDS) if state else (SHARDS, SHARDS))
    phases = [{"start": 200, "seq_len": 40}, {"start": 900, "weights": {"a": 4}}]
    with make_loader(make(), phases=phases, window=20, global_batch_size=4, provenance=True) as loader:
        if state:
            loader.load_state_dict(state)
        return list(islice(steps_of(loader), 6)), loader.state_dict()


def _both_legs(folder):
    head, state = _two_ranks(folder, None)
    return head + _two_ranks(folder, state)[0]


@pytest.mark.slow
def test_ranks_that_share_the_reading_follow_phases_and_a_removal_as_one_does(folder):
    steps = join_ranks(run_ranks(2, _both_legs, folder))
    assert steps == join_ranks([_both_legs(folder)])
    assert not [token for token in tokens_of(steps[6:]) if token // SHARD_SPAN == 3]


def test_a_state_is_small_at_the_default_window():
    sources = {name: DummyDataset(num_samples=10**9, max_length=3000, seed=ord(name)) for name in NAMES}
    loader = make_loader(BlendDataset(sources), seq_len=2048, global_batch_size=4096, micro_batch_size=4096)
    block = next(loader.schedule.blocks(loader.cursor, loader.source))
    assert len(json.dumps(loader.schedule.order.state(block.cursor(block.steps // 2)).to_dict())) < 14_000


def test_groups_that_join_in_a_phase_are_known_from_the_start():
    turns = Measured([3, 3])
    turns.has_groups = True
    blend = BlendDataset({"plain": Measured([5] * 9), "turns": turns}, {"plain": 1, "turns": 0})
    with pytest.raises(ConfigError, match="packing=concat would part"):
        make_loader(blend, strategy="concat", phases=[{"start": 20, "weights": {"turns": 1}}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": {"start": 1}}, "phases must be a list"),
        ({"phases": [{"seq_len": 8}]}, "phases.0 needs a start"),
        ({"phases": [{"start": 0.5}]}, "phases.0.start=0.5 must be a whole number"),
        ({"phases": [{"start": 5}, {"start": 5}]}, "phases.1.start=5 must be above"),
        ({"phases": [{"start": 5, "seqlen": 8}]}, "Did you mean seq_len"),
        ({"phases": [{"start": 5, "seq_len": 0}]}, "phases.0.seq_len=0"),
        ({"phases": [{"start": 5, "weights": {"web": 1}}]}, "phases.0.weights.web is no source"),
        ({"phases": [{"start": 5, "weights": {"data": -1}}]}, "phases.0.weights.data=-1"),
        ({"phases": [{"start": 5, "weights": {"data": 0}}]}, "leaves every source at 0"),
        ({"phases": [{"start": 5, "global_batch_size": 3}], "micro_batch_size": 2}, "phases.0.global_batch_size=3"),
    ],
)
def test_a_wrong_recipe_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        make_loader(Measured([1]), **options)
