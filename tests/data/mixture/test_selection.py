"""The order under `where` and `repeats`. Every token has its own id, so a loss or a repeat shows at once."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch.distributed as dist

from hyper_parallel.data.attributes import with_attributes
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.mixture import pool_size
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.samplers import Sampler
from tests.corpus import Measured, join_ranks, make_loader, run_job, take_steps, tokens_of
from tests.ranks import run_ranks
from tests.shards import KINDS, SHARD_SPAN, SHARDS, documents, open_source, write_shard

# Each rule as SQL, and as what it means for a document's score and length.
RULES = {
    "all": (None, None, lambda score, length: 1),
    "high": ("score >= 5", None, lambda score, length: score >= 5),
    "low": ("score < 7", None, lambda score, length: score < 7),
    "long": ("length > 16", "2", lambda score, length: 2 * (length > 16)),
    "graded": ("score > 1", "score // 3", lambda score, length: score // 3),
    "peak": (None, "case when score = 9 then 5 else 1 end", lambda score, length: 5 if score == 9 else 1),
}
ONE_QUICK = ["indexed", *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in KINDS[1:])]


def scores(name, shard):
    return np.random.default_rng([shard, ord(name)]).integers(0, 10, 12).tolist()


def write_scores(folder, name, shard, values):
    (folder / "scores").mkdir(exist_ok=True)
    (folder / "scores" / f"{name}{shard}.jsonl").write_text("".join(f'{{"score": {each}}}\n' for each in values))


def write_corpus(folder):
    for name, shard in ((name, shard) for name in "ab" for shard in SHARDS):
        write_shard(folder / f"{name}{shard}", documents(name, shard))
        write_scores(folder, name, shard, scores(name, shard))
        records = zip(documents(name, shard), scores(name, shard), strict=True)
        lines = (json.dumps({"input_ids": ids, "score": score}) + "\n" for ids, score in records)
        (folder / f"{name}{shard}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("scored"))


def source(folder, kind, rule, shards=SHARDS, name="a", **limits):
    def make():
        dataset = open_source(folder, kind, name, shards)
        if kind == "indexed":
            with_attributes(dataset, attributes=[str(folder / "scores" / f"{name}{shard}.jsonl") for shard in shards])
        where, repeats, _ = RULES.get(rule, (rule, None, None))
        dataset.source_limits = read_limits("data", where=where, repeats=repeats, **limits)
        return dataset

    return make


def blend(weights=None, strategy=None, **makers):
    return lambda: BlendDataset({name: make() for name, make in makers.items()}, weights, stopping_strategy=strategy)


def wanted(rule, shards=SHARDS, name="a"):
    """How often a pass has each token."""
    scored = (each for shard in shards for each in zip(documents(name, shard), scores(name, shard), strict=True))
    return +Counter({token: int(RULES[rule][2](score, len(ids))) for ids, score in scored for token in ids})


def counted(steps):
    return Counter(tokens_of(steps))


def by_length(lengths, where=None, repeats=None):
    dataset = as_dataset(Measured(lengths))
    dataset.source_limits = read_limits("data", where=where, repeats=repeats)
    return dataset


@pytest.mark.parametrize("kind", KINDS)
def test_each_document_comes_its_number_of_times_in_each_pass_on_any_ranks(folder, kind):
    steps, state = run_job(source(folder, kind, "graded"))
    following = run_job(source(folder, kind, "graded"), state=state)[0]
    assert counted(steps) == counted(following) == wanted("graded") and steps != following
    head, state = run_job(source(folder, kind, "graded"), ranks=2, most=3)
    assert head + run_job(source(folder, kind, "graded"), state=state)[0] == steps


@pytest.mark.parametrize("kind", ONE_QUICK)
def test_a_sharded_order_follows_a_rule_and_a_change_of_it(folder, kind):
    def make(rule):
        return lambda: BlendDataset({"a": source(folder, kind, rule)()}, blend_strategy="local_weighted")

    head, state = run_job(make("file like '%a0%'"), ranks=2, most=1)
    assert {token // SHARD_SPAN for token in tokens_of(head)} == {0}
    assert counted(head + run_job(make("peak"), ranks=2, state=state)[0]) == wanted("peak")


def test_one_corpus_is_several_sources_which_are_weighed_by_what_they_keep(folder):
    both = blend(high=source(folder, "indexed", "high"), long=source(folder, "indexed", "long"))
    loader = make_loader(both(), strategy="none")
    weights = {key: points[0][1] for key, points in loader.cursor.history[0].settings.weights.items()}
    firsts = [ids[0] for shard in SHARDS for ids in documents("a", shard)]
    assert weights == {rule: sum(wanted(rule)[token] for token in firsts) for rule in weights}
    size, steps = len(loader), take_steps(loader)
    assert counted(steps) == wanted("high") + wanted("long") and size == len(steps) * loader.micro_batches_per_step
    assert {name: round(own["passes"], 3) for name, own in loader.stats.to_dict()["sources"].items()} == {
        "high": 1,
        "long": 1,
    }


def test_renamed_sources_of_one_corpus_keep_their_own_places(folder):
    high, long = (source(folder, "indexed", rule) for rule in ("high", "long"))
    head, state = run_job(blend(a=high, b=long), most=3)
    assert counted(head + run_job(blend(x=long, y=high), state=state)[0]) == wanted("high") + wanted("long")


@pytest.mark.parametrize("kind", KINDS)
def test_a_where_that_keeps_nothing_is_refused(folder, kind):
    with pytest.raises(ConfigError, match='data has no document with where="score > 9"'):
        run_job(source(folder, kind, "score > 9"))


def test_a_phase_that_keeps_nothing_or_names_no_source_is_refused_at_the_start(folder):
    with pytest.raises(ConfigError, match="no document with"):
        make_loader(source(folder, "indexed", "all")(), phases=[{"start": 10**9, "where": "score > 9"}])
    with pytest.raises(ConfigError, match=r"phases\.0\.where goes by name"):
        make_loader(blend(a=source(folder, "indexed", "all"))(), phases=[{"start": 9, "where": "score > 1"}])


def test_a_fraction_of_a_pass_counts_what_is_chosen(folder):
    loader, tokens = make_loader(source(folder, "indexed", "graded", max_passes=1.5)()), 0
    while not loader.has_run_out:
        tokens += len(tokens_of(take_steps(loader)))
    assert tokens == pytest.approx(1.5 * wanted("graded").total(), abs=16)


@pytest.mark.parametrize("kind", ["direct", "stream", "blend"])
def test_copies_lie_far_apart(kind, tmp_path):
    lengths = [3, 4, 5] * 300
    dataset = by_length(lengths, repeats="length - 2")
    if kind == "stream":
        write_shard(tmp_path / "a0", [each["input_ids"].tolist() for each in map(dataset.__getitem__, range(900))])
        dataset = source(tmp_path, "stream", "all", [0])()
        dataset.source_limits = read_limits("data", repeats="length - 2")
    elif kind == "blend":
        dataset = BlendDataset({"a": dataset, "b": Measured(lengths, first=10**6)})
    rows = [row for step in take_steps(make_loader(dataset, global_batch_size=64, micro_batch_size=64)) for row in step]
    places = {}
    for number, row in enumerate(rows):
        for token in row:
            places.setdefault(token, []).append(number)
    gaps = [later - earlier for own in places.values() for earlier, later in pairwise(own)]
    assert len(gaps) == 300 * (4 + 2 * 5) and min(gaps) > len(rows) / 12
    # The repeats are not left to the end.
    assert 0.4 < np.mean([own for own in places.values() if len(own) == 3]) / len(rows) < 0.6


@pytest.mark.parametrize("where", ["length = 1", "length <= 200"])
def test_pools_are_full_however_little_is_chosen(where, monkeypatch):
    monkeypatch.setattr(pool_size, "POOL_RECORDS", 64)
    monkeypatch.setattr(pool_size, "MIN_POOL_RECORDS", 64)
    dataset = DummyDataset(num_samples=300_000, min_length=1, max_length=1000)
    dataset.source_limits = read_limits("data", where=where)
    loader = make_loader(dataset, seq_len=1024, strata=4)
    window = next(loader.schedule.blocks(loader.cursor, dataset)).windows[0].plan.window
    assert 45 < len(window.lengths) < 85 and window.lengths.max() <= 200


def test_a_change_is_exact_under_strata():
    lengths, options = [2, 3, 4] * 1500, {"strata": 2, "global_batch_size": 128, "micro_batch_size": 128}
    head, state = run_job(lambda: by_length(lengths, "length < 4", "2"), most=3, **options)
    tail = run_job(lambda: by_length(lengths, "length > 2"), state=state, **options)[0]
    chosen = Counter(np.flatnonzero(np.repeat(lengths, lengths) > 2).tolist())
    assert counted(tail) == chosen - counted(head)


def check_random_changes(folder, seed, kind):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    options = {"strategy": pick("tight", "concat"), "window": pick(None, 7, 20), "global_batch_size": 4, "seed": seed}
    options["sampler_type"] = pick("cyclic", "cyclic", "single")
    seen, state, shards, unused = Counter(), None, [0, 1, 2], [3]
    for most in (*random.integers(1, 5, 5).tolist(), None):
        rule, change = pick(*RULES), pick(None, None, None, "append", "remove") if state else None
        shards += [unused.pop()] if change == "append" and unused else []
        shards = shards[1:] if change == "remove" and len(shards) > 2 else shards
        make = source(folder, kind, rule, shards, max_passes=1)
        if not (owed := wanted(rule, shards) - seen):
            continue
        steps, state = run_job(make, state=state, most=most, seq_len=pick(16, 16, 24), **options)
        assert counted(steps) == owed if most is None or len(steps) < most else counted(steps) <= owed
        seen += counted(steps)


@pytest.mark.parametrize("kind", KINDS)
def test_after_any_changes_a_pass_gives_just_what_it_still_owes(folder, kind):
    check_random_changes(folder, KINDS.index(kind), kind)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_after_many_more_changes_too(folder, kind):
    for seed in range(3, 15):
        check_random_changes(folder, seed, kind)


@pytest.mark.parametrize("kind", ONE_QUICK)
def test_a_change_loses_nothing_of_a_small_source_that_has_several_passes_open(folder, kind):
    def make(rule):
        small = source(folder, kind, rule, [0], max_passes=6)
        return blend({"a": 1, "b": 1}, a=small, b=source(folder, "indexed", "all", name="b", max_passes=1))

    options = {"seq_len": 96, "global_batch_size": 2}
    steps, state = run_job(make("high"), most=5, **options)
    loader = make_loader(make("low")(), **options)
    loader.load_state_dict(state)
    assert len(loader.cursor.undelivered().parts[0]["a"].pools) > 1
    while not loader.has_run_out:
        steps += take_steps(loader)
    always = wanted("high", [0]) & wanted("low", [0])
    assert {counted(steps)[token] for token in always} == {6} and max(counted(steps).values()) == 6


def in_thirds(record):
    return [{"input_ids": record["input_ids"][first::3]} for first in range(3)]


def test_a_change_is_exact_where_a_record_gives_several_samples(folder):
    def make(rule):
        dataset = StreamDataset(RecordFiles([str(folder / f"a{shard}.jsonl") for shard in SHARDS]), in_thirds)
        dataset.source_limits = read_limits("data", where=RULES[rule][0], repeats=RULES[rule][1])
        return dataset

    head, state = run_job(lambda: make("graded"), most=3, seq_len=8)
    assert counted(run_job(lambda: make("peak"), state=state, seq_len=8)[0]) == wanted("peak") - counted(head)


def _share_the_reading(folder, kind, state, most):
    phases = [{"start": 900, "where": RULES["graded"][0], "repeats": RULES["graded"][1]}]
    place = {"dp_rank": dist.get_rank(), "dp_size": dist.get_world_size()} if dist.is_initialized() else {}
    with make_loader(source(folder, kind, "peak")(), phases=phases, global_batch_size=6, window=20, **place) as loader:
        if state:
            loader.load_state_dict(state)
        return take_steps(loader, most), loader.state_dict()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["stream", "records"])
def test_real_ranks_that_share_the_reading_give_the_same_steps(folder, kind):
    head, states = zip(*run_ranks(3, _share_the_reading, folder, kind, None, 12), strict=True)
    tail = [steps for steps, _ in run_ranks(2, _share_the_reading, folder, kind, states[0], None)]
    assert join_ranks(head) + join_ranks(tail) == join_ranks([_share_the_reading(folder, kind, None, None)[0]])


def test_what_is_newly_chosen_is_mixed_with_the_rest():
    lengths, options = [3, 4] * 1000, {"strategy": "none", "global_batch_size": 100, "micro_batch_size": 100}
    state = run_job(lambda: by_length(lengths, "length = 3"), most=5, **options)[1]
    steps = run_job(lambda: by_length(lengths), state=state, **options)[0]
    assert [sum(len(row) == 4 for row in step) for step in steps] == pytest.approx([67] * 15, abs=17)


def test_a_sampler_of_ones_own_may_have_its_rule_changed(monkeypatch):
    class Backwards(Sampler):
        def indices(self, positions, size, epoch, source=""):
            return size - 1 - positions

    monkeypatch.setattr("tests.corpus.Sampler", Backwards)
    head, state = run_job(lambda: by_length([3, 4] * 20, "length = 3"), most=1, strategy="none")
    tail = run_job(lambda: by_length([3, 4] * 20), state=state, strategy="none")[0]
    assert tokens_of(head)[0] == 84 and tokens_of(head + tail) == list(range(140))


def test_attributes_that_changed_under_a_state_are_refused_by_the_shard(tmp_path):
    folder = write_corpus(tmp_path)
    head, state = run_job(source(folder, "indexed", "high"), most=1)
    write_scores(folder, "a", 1, [score + 0.5 for score in scores("a", 1)])
    assert counted(head + run_job(source(folder, "indexed", "high"), state=state)[0]) == wanted("high")
    write_scores(folder, "a", 2, scores("a", 2)[::-1])
    for rule in ("high", "all"):
        with pytest.raises(StateError, match=r'other attributes: where="score >= 5".*a2'):
            run_job(source(folder, "indexed", rule), state=state, most=0)
    assert run_job(source(folder, "indexed", "high", [0, 1, 3]), state=state)[0]


def test_all_of_it_together_on_changing_ranks_with_phases_and_a_changed_shard(folder):
    phases = [
        {"start": 200, "seq_len": 32, "where": {"a": "score < 7"}, "repeats": {"a": None}},
        {"start": 700, "where": {"a": None, "b": None}, "repeats": {"a": RULES["peak"][1]}},
    ]

    def make(shards):
        return blend(a=source(folder, "indexed", "graded", shards), b=source(folder, "stream", "high", name="b"))

    def job(shards, ranks, state=None, most=None):
        return run_job(make(shards), ranks, state, most, phases=phases, global_batch_size=4)

    first, state = job([0, 1, 2], 1, most=3)
    second, state = job([0, 1, 2], 2, state, 2)
    assert first + second == job([0, 1, 2], 1, most=5)[0]
    third, state = job([1, 2, 3], 2, state, 5)
    rest = job([1, 2, 3], 1, state)[0]
    before = counted(first + second + third)
    assert counted(rest) == (wanted("peak", [1, 2, 3]) + wanted("all", name="b")) - before
    assert before <= (wanted("graded") | wanted("peak")) + wanted("all", name="b")
    assert not any(token < SHARD_SPAN for token in tokens_of(third))
