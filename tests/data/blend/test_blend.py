import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import ConfigError, DataError, RecordError, StateError
from hyper_parallel.data.mixture.pool import PoolCache
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset
from tests.corpus import Measured, Unmeasured, join_ranks, make_loader, run_job, some_lengths, take_steps, tokens_of
from tests.ranks import run_ranks

# A token's id tells its source.
SPAN = 10**7
SIZES = {"a": 60, "b": 25, "c": 40}


def source(name, kind=Measured):
    return kind(some_lengths(SIZES[name], seed=ord(name)), first=SPAN * "abc".index(name))


def blend(weights, kind=Measured, **options):
    return lambda: BlendDataset(
        {name: source(name, kind if name == "b" else Measured) for name in weights}, weights, **options
    )


def all_tokens(*names):
    return [token for name in names for token in range(*source(name).edges[[0, -1]])]


def stream_of(path, lengths, first=SPAN):
    dataset = Unmeasured(lengths, first)
    path.write_text(
        "".join(json.dumps({"input_ids": dataset[n]["input_ids"].tolist()}) + "\n" for n in range(len(dataset)))
    )
    return path


def open_stream(path):
    return StreamDataset(RecordFiles(str(path), block_bytes=2048), None)


def windows(dataset, count, **options):
    order = make_loader(dataset, **options).schedule.order
    position, cache = order.start().window, PoolCache()
    for _ in range(count):
        window = order.mixture.draw(position, order.phase_schedule.at(0), None, cache)
        position = window.after
        yield window.pieces


@pytest.mark.parametrize("unit", ["tokens", "samples"])
def test_shares_hold_in_every_window_when_documents_differ_fifty_fold(unit):
    short, long = (DummyDataset(num_samples=10**7, min_length=1, max_length=length) for length in (40, 2000))
    dataset = BlendDataset({"long": long, "short": short}, {"long": 1, "short": 3}, weight_unit=unit)
    for window in windows(dataset, 5, window=8192, seq_len=2048):
        units = window.metadata.tokens if unit == "tokens" else np.ones(8192)
        assert len(window.indices) == 8192
        assert units[window.indices < 2**40].sum() / units.sum() == pytest.approx(0.25, abs=0.01)


def test_tokens_that_truncation_discards_do_not_count_toward_a_share():
    dataset = BlendDataset({"a": Measured([8] * 500), "b": Measured([160] * 500, first=SPAN)}, {"a": 1, "b": 1})
    tokens = np.array(tokens_of(take_steps(make_loader(dataset, oversized="truncate"))))
    assert (tokens < SPAN).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("long_is_streamed", [False, True])
def test_a_stream_gets_its_share_over_the_run(tmp_path, long_is_streamed):
    lengths = [some_lengths(6000, 8), some_lengths(400, 400)]
    stream = open_stream(stream_of(tmp_path / "b.jsonl", lengths[long_is_streamed]))
    dataset = BlendDataset({"a": Measured(lengths[not long_is_streamed]), "b": stream}, {"a": 1, "b": 1})
    loader = make_loader(dataset, window=1024, seq_len=512)
    tokens = np.array(tokens_of(take_steps(loader)))
    assert (tokens < SPAN).mean() == pytest.approx(0.5, abs=0.01)
    assert loader.stats.to_dict()["sources"]["a"]["tokens"] == (tokens < SPAN).sum()


def test_a_tiny_weight_gets_its_share_in_the_long_run():
    sources = {name: DummyDataset(num_samples=10**6) for name in "ab"}
    dataset = BlendDataset(sources, {"a": 9999, "b": 1}, weight_unit="samples")
    assert sum(int((window.indices >= 2**40).sum()) for window in windows(dataset, 200, window=500, seq_len=4096)) in (
        9,
        10,
        11,
    )


def test_a_source_at_zero_weight_is_never_opened():
    def explode():
        raise AssertionError("opened")

    dataset = BlendDataset({"a": source("a"), "b": explode}, {"a": 1, "b": 0})
    assert tokens_of(run_job(lambda: dataset)[0]) == all_tokens("a")


@pytest.mark.slow
@given(
    st.sampled_from([Measured, Unmeasured]), st.sampled_from([1, 7, 50, None]), st.sampled_from(["tokens", "samples"])
)
def test_each_stopping_strategy_ends_the_epoch_where_it_says(kind, window, unit):
    def counts(strategy):
        steps, _ = run_job(blend({"a": 1, "b": 1}, kind, stopping_strategy=strategy, weight_unit=unit), window=window)
        seen = Counter(tokens_of(steps))
        return [{seen[token] for token in all_tokens(name)} for name in "ab"]

    assert counts("first_exhausted") == [{0, 1}, {1}]
    assert counts("all_exhausted") == [{1}, {2, 3}]
    assert counts("all_exhausted_without_replacement") == [{1}, {1}]


def test_the_summary_tells_how_often_each_source_was_passed_over():
    loader = make_loader(blend({"a": 1, "b": 1}, stopping_strategy="all_exhausted", weight_unit="samples")())
    take_steps(loader)
    sources = loader.stats.to_dict()["sources"]
    assert sources["a"]["passes"] == 1 and sources["b"]["passes"] == pytest.approx(60 / 25, abs=0.05)
    assert sources["b"]["share"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
@given(
    st.sampled_from([Measured, Unmeasured]),
    st.sampled_from(["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]),
    st.integers(1, 6),
    st.sampled_from([5, 32]),
)
def test_a_blend_keeps_the_law_and_resumes_whatever_the_order_of_its_sources(kind, strategy, stop, window):
    forward, backward = (
        blend(weights, kind, stopping_strategy=strategy) for weights in ({"a": 2, "b": 1}, {"b": 1, "a": 2})
    )
    head, state = run_job(forward, 2, most=stop, window=window)
    assert head + run_job(backward, 4, state, window=window)[0] == run_job(forward, window=window)[0]


@pytest.mark.slow
@given(st.sampled_from([Measured, Unmeasured]), st.integers(1, 5), st.integers(1, 5))
def test_weights_and_sources_can_change_on_resume_with_nothing_lost_or_repeated(kind, first, second):
    options = {"stopping_strategy": "all_exhausted_without_replacement"}
    steps, state = run_job(blend({"b": 1, "c": 1}, kind, **options), most=first, window=12)
    more, state = run_job(blend({"a": 5, "b": 0, "c": 1}, kind, **options), 2, state, second, window=12)
    rest, _ = run_job(blend({"a": 1, "b": 3, "c": 1}, kind, **options), 1, state, window=12)
    assert tokens_of(steps + more + rest) == all_tokens("a", "b", "c")


def test_other_data_under_the_same_name_is_refused():
    _, state = run_job(blend({"a": 1, "b": 1}), most=1)
    with pytest.raises(StateError, match=r"other data.*data.sources.b"):
        run_job(lambda: BlendDataset({"a": source("a"), "b": source("c")}, {"a": 1, "b": 1}), state=state)


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
def test_without_weights_an_epoch_is_each_record_once_and_the_sources_are_mixed_throughout(kind):
    loader = make_loader(BlendDataset({"a": Measured([4] * 900), "b": kind([12] * 60, first=SPAN)}), window=200)
    for _ in range(2):
        steps = take_steps(loader)
        assert tokens_of(steps) == [*range(3600), *range(SPAN, SPAN + 720)]
        for first in range(0, 32, 8):
            assert (np.array(tokens_of(steps[first : first + 8])) >= SPAN).mean() == pytest.approx(1 / 6, abs=0.04)


def test_with_weights_an_epoch_lasts_until_every_source_has_been_seen():
    seen = Counter(tokens_of(run_job(blend({"a": 1, "b": 1, "c": 1}))[0]))
    assert seen.keys() == {*all_tokens("a", "b", "c")} and {seen[token] for token in all_tokens("a")} == {1}


@pytest.mark.parametrize("strategy", [None, "first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
@pytest.mark.parametrize("batch_size", [8, 24, 44])
@pytest.mark.sweep(every=2)
def test_no_step_of_a_run_over_many_epochs_is_nearly_empty(strategy, batch_size):
    loader = make_loader(blend({"a": 3, "b": 1, "c": 1}, stopping_strategy=strategy)(), global_batch_size=batch_size)
    steps = [step for _ in range(6) for step in take_steps(loader)]
    assert min(sum(map(bool, step)) for step in steps) >= batch_size // 2


def test_an_epoch_of_repeating_sources_that_is_under_half_a_step_takes_in_the_next():
    loader = make_loader(blend({"b": 1, "c": 1})(), global_batch_size=200)
    (step,) = take_steps(loader)
    assert 100 <= sum(map(bool, step)) <= 200 and loader.epoch == 1


@given(st.integers(1, 12), st.sampled_from([6, 10, 14]), st.sampled_from([7, None]))
def test_the_evened_last_steps_of_an_epoch_are_the_same_after_a_resume(stop, batch_size, window):
    make, options = blend({"a": None, "b": None}), {"global_batch_size": batch_size, "window": window}
    whole, _ = run_job(make, **options)
    head, state = run_job(make, 2, most=min(stop, len(whole) - 1), **options)
    assert head + run_job(make, 1, state, **options)[0] == whole


def test_a_blend_that_names_no_strategy_keeps_the_one_of_its_state():
    named = blend({"a": 1, "b": 1}, stopping_strategy="first_exhausted")
    _, state = run_job(named, most=1)
    assert run_job(blend({"a": 1, "b": 1}), state=state)[0] == run_job(named, state=state)[0]
    with pytest.raises(StateError, match="stopping_strategy was first_exhausted and is all_exhausted"):
        run_job(blend({"a": 1, "b": 1}, stopping_strategy="all_exhausted"), state=state)


def test_weights_follow_their_schedule_across_epochs():
    sources = {"a": Measured([10] * 100), "b": Measured([10] * 100, first=SPAN)}
    weights = {"a": [[0, 1], [4000, 0]], "b": [[0, 0], [4000, 1]]}
    loader = make_loader(BlendDataset(sources, weights, stopping_strategy="first_exhausted"), window=10)
    shares = [(np.array(tokens_of(take_steps(loader))) >= SPAN).mean() for _ in range(4)]
    assert shares == sorted(shares) and shares[0] < 0.2 and shares[3] == 1


def test_local_weighted_gives_each_rank_its_own_shard_of_each_source():
    make = blend(
        {"a": 1, "b": 1}, blend_strategy="local_weighted", stopping_strategy="all_exhausted_without_replacement"
    )
    steps = take_steps(make_loader(make(), window=16, dp_rank=1, dp_size=2))
    own = [token for name in "ab" for token in range(*source(name).edges[[SIZES[name] // 2, -1]])]
    assert tokens_of(steps) == own
    head, state = run_job(make, 2, most=3, window=16)
    assert tokens_of(head + run_job(make, 2, state, window=16)[0]) == all_tokens("a", "b")
    with pytest.raises(StateError, match="own shards was 2 and is 1"):
        run_job(make, 1, state, window=16)


def _mixed(path, strategy):
    return BlendDataset({"a": source("a"), "b": open_stream(path)}, {"a": 1, "b": 2}, **strategy)


def _train(path, strategy, state, most, workers):
    with make_loader(_mixed(path, strategy), window=24, global_batch_size=6, num_workers=workers) as loader:
        if state:
            loader.load_state_dict(state)
        return take_steps(loader, most), loader.state_dict()


@pytest.mark.slow
def test_a_blend_with_a_stream_saved_on_two_ranks_resumes_on_one_and_on_three(tmp_path):
    path, strategy = stream_of(tmp_path / "b.jsonl", some_lengths(70)), {"stopping_strategy": "all_exhausted"}
    expected = join_ranks([_train(path, strategy, None, None, 0)[0]])
    head, states = zip(*run_ranks(2, _train, path, strategy, None, 7, 1), strict=True)
    tail, _ = zip(*run_ranks(3, _train, path, strategy, states[0], None, 0), strict=True)
    assert join_ranks(head) + join_ranks(tail) == expected
    assert join_ranks([_train(path, strategy, states[1], None, 2)[0]]) == expected[7:]


@pytest.mark.slow
@pytest.mark.parametrize("records", [3, 70])
def test_local_weighted_shards_a_stream_too(tmp_path, records):
    lengths = some_lengths(records)
    strategy = {"blend_strategy": "local_weighted", "stopping_strategy": "all_exhausted_without_replacement"}
    steps, _ = zip(
        *run_ranks(2, _train, stream_of(tmp_path / "b.jsonl", lengths), strategy, None, None, 0), strict=True
    )
    assert tokens_of(join_ranks(steps)) == all_tokens("a") + list(range(SPAN, SPAN + sum(lengths)))


@pytest.mark.parametrize("weight", [-1, "3", True, float("inf"), [], [[5, 1], [0, 1]], [[0, 1, 2]]])
def test_a_wrong_weight_is_refused(weight):
    with pytest.raises(ConfigError, match=r"data.sources.a.weight"):
        BlendDataset({"a": source("a")}, {"a": weight})


@pytest.mark.parametrize("weight", [1e308, 1e-300, float("nan")])
def test_a_weight_near_the_limits_of_a_float_is_refused(weight):
    with pytest.raises(ConfigError, match="from 1e-30 to 1e30"):
        BlendDataset({"a": source("a")}, {"a": weight})


def test_a_small_source_counts_a_bad_record_once_however_often_it_repeats():
    def fail_on_first(record):
        if record["input_ids"][0] == SPAN:
            raise RecordError("it is bad")
        return record

    small = TransformedDataset(Unmeasured([4] * 3, SPAN), fail_on_first, on_error="skip", max_skipped=1)
    dataset = BlendDataset({"a": source("a"), "b": small}, weight_unit="samples", stopping_strategy="all_exhausted")
    assert Counter(tokens_of(take_steps(make_loader(dataset))))[SPAN + 4] >= 19


def test_a_stream_with_no_record_is_refused_for_training(tmp_path):
    empty = StreamDataset(RecordFiles(str(stream_of(tmp_path / "b.jsonl", [3]))), None, split=[1e-9, 1])
    with pytest.raises(DataError, match=r"data.sources.b has no record"):
        take_steps(make_loader(BlendDataset({"a": source("a"), "b": empty})))
