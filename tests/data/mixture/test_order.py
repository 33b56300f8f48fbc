"""What version 2 of the order is for: no hidden repeats, spread pieces and mixed steps."""

from collections import Counter

import numpy as np
import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.mixture import cursor
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.mixing import _mix
from hyper_parallel.distributed_data.planner import Planner
from tests.corpus import Measured, Unmeasured, make_loader, run_job, some_lengths, take_steps, tokens_of

SPAN = 10**7


def first_block(dataset, **options):
    loader = make_loader(dataset, **options)
    return next(loader.schedule.blocks(loader.cursor, loader.source))


def web_and_wiki(kind=Measured, **options):
    return BlendDataset(
        {"web": kind([8] * 400), "wiki": Measured([8] * 10, first=SPAN)}, {"web": 4, "wiki": 1}, **options
    )


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
def test_no_document_comes_twice_before_all_of_its_source_have_come_once(kind):
    def web_counts(version):
        loader = make_loader(web_and_wiki(kind), order_version=version)
        seen = Counter(token for _ in range(9) for token in tokens_of(take_steps(loader)))
        assert {seen[SPAN + token] for token in range(80)} == {9}
        return Counter(seen[token] for token in range(3200))

    assert web_counts(2).keys() == {0, 1} and web_counts(2)[1] == pytest.approx(9 * 320, abs=40)
    assert web_counts(1)[2] > 100


def test_a_source_goes_into_its_next_pass_under_a_new_shuffle_without_ending_the_epoch():
    loader = make_loader(web_and_wiki(), strategy="none", global_batch_size=1)
    epochs = [[step[0][0] for step in take_steps(loader)] for _ in range(21)]
    web = [first for epoch in epochs for first in epoch if first < SPAN]
    assert sorted(web[:400]) == sorted(web[400:800]) == list(range(0, 3200, 8)) and web[:400] != web[400:800]
    assert {sum(first >= SPAN for first in epoch) for epoch in epochs} == {10}


def test_a_blend_that_leaves_an_epoch_early_keeps_its_place():
    loader, tokens = make_loader(web_and_wiki()), []
    for epoch in range(8):
        loader.set_epoch(epoch)
        tokens += [token for token in tokens_of(take_steps(loader, 2)) if token < SPAN]
    assert len(tokens) == len(set(tokens)) > 1000


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("strategy", ["tight", "concat"])
def test_a_step_holds_pieces_of_many_books(kind, strategy):
    def documents_a_step(version):
        loader = make_loader(kind([800] * 100), global_batch_size=24, strategy=strategy, order_version=version)
        return np.median([len({row[0] // 800 for row in step}) for step in take_steps(loader, 20)])

    assert documents_a_step(2) >= 21 and documents_a_step(1) <= 2


def test_where_lengths_are_known_a_book_is_spread_over_the_epoch_whatever_the_window():
    steps = take_steps(make_loader(Measured([320] + [16] * 380), window=8))
    holding = [number for number, step in enumerate(steps) if any(row[0] < 320 for row in step)]
    assert holding[0] < 4 and holding[-1] > 45 and max(np.diff(holding)) < 8


def test_a_book_that_has_begun_counts_as_a_part_of_a_pass():
    loader = make_loader(BlendDataset({"books": Measured([800] * 10)}))
    take_steps(loader, 5)
    assert loader.stats.to_dict()["sources"]["books"] == {"samples": 10, "tokens": 640, "share": 1, "passes": 0.08}


def test_a_corpus_of_several_pools_is_delivered_once(monkeypatch):
    for name, size in (("POOL_RECORDS", 16), ("_LEAST_MEASURED", 4)):
        monkeypatch.setattr(cursor, name, size)
    lengths = some_lengths(100, 50)
    head, state = run_job(lambda: Measured(lengths), most=7, window=11)
    assert tokens_of(head + run_job(lambda: Measured(lengths), state=state, window=11, seq_len=7)[0]) == list(
        range(sum(lengths))
    )


def test_every_step_is_close_to_the_mixture_and_the_packing_is_as_tight():
    def block(version):
        sources = {
            "books": DummyDataset(num_samples=100, min_length=20_000, max_length=60_000),
            "code": DummyDataset(num_samples=10**6, max_length=300),
            "web": DummyDataset(num_samples=10**6, max_length=900),
        }
        dataset = BlendDataset(sources, {"books": 5, "code": 25, "web": 70})
        return first_block(dataset, seq_len=512, global_batch_size=256, window=16384, order_version=version)

    new, old = block(2), block(1)
    tokens = np.diff(new.source_tokens, axis=0)
    assert abs(tokens / tokens.sum(axis=1, keepdims=True) - [0.05, 0.25, 0.7]).max() < 0.01
    assert new.bins.tokens.mean() >= old.bins.tokens.mean() * 0.9995


def test_the_compiled_mixer_equals_its_source():
    random = np.random.default_rng(0)
    sources, lengths = random.integers(0, 3, 300), random.integers(1, 99, 300)
    arguments = np.arange(0, 301, 3), sources, lengths, np.bincount(sources, lengths) / lengths.sum()
    assert _mix(*arguments).tolist() == _mix.py_func(*arguments).tolist() != sorted(_mix(*arguments)) == [*range(100)]


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
def test_a_source_stops_at_its_max_passes_and_the_others_take_up_its_share(kind, strategy):
    limits = {"web": read_limits("web", 0.5), "wiki": read_limits("wiki", 2)}
    loader, tokens = make_loader(web_and_wiki(kind, limits=limits, stopping_strategy=strategy)), []
    while not loader.has_run_out:
        tokens += tokens_of(take_steps(loader))
    assert loader.tokens_seen == {"web": 1600, "wiki": 160} and len(set(tokens)) == 1680
    with pytest.raises(DataError, match="reached its max_passes, after 1,760 tokens"):
        take_steps(loader)


def test_max_passes_is_refused_in_the_first_order():
    with pytest.raises(ConfigError, match=r"data.sources.wiki.max_passes needs version 2.*local_weighted"):
        make_loader(web_and_wiki(limits={"wiki": read_limits("wiki", 2)}, blend_strategy="local_weighted"))


def test_a_users_own_order_and_plan_are_followed_as_given():
    class Backwards(Sampler):
        def indices(self, positions, size, epoch, source=""):
            return size - 1 - positions

    class OddOnly(Planner):
        def plan(self, window, samples):
            odd = np.flatnonzero(window.indices % 2)
            return super().plan(
                window._replace(indices=window.indices[odd], metadata=window.metadata.select(odd)), samples
            )

    def firsts(planner):
        parts = {"planner": planner(seq_len=4, strategy="none"), "sampler": Backwards("cyclic"), "global_batch_size": 1}
        return [int(batch[0][0]["input_ids"][0]) for batch in PackingDataLoader(Measured([4, 12, 4]), **parts)]

    assert firsts(Planner) == [16, 4, 8, 12, 0] and firsts(OddOnly) == [4, 8, 12]
