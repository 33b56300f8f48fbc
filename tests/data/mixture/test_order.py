"""What the order is for: no hidden repeats, spread pieces and mixed steps."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.mixture import pool_size
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.window_planner import _mix
from tests.corpus import Measured, Unmeasured, make_loader, run_job, some_lengths, take_steps, tokens_of

SPAN = 10**7


def first_block(dataset, **options):
    loader = make_loader(dataset, **options)
    return next(loader.schedule.blocks(loader.cursor, loader.source))


def web_and_wiki(kind=Measured, **options):
    options = {"stopping_strategy": "first_exhausted", **options}
    return BlendDataset(
        {"web": kind([8] * 400), "wiki": Measured([8] * 10, first=SPAN)}, {"web": 4, "wiki": 1}, **options
    )


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
def test_no_document_comes_twice_before_all_of_its_source_have_come_once(kind):
    loader = make_loader(web_and_wiki(kind))
    seen = Counter(token for _ in range(9) for token in tokens_of(take_steps(loader)))
    web = Counter(seen[token] for token in range(3200))
    assert {seen[SPAN + token] for token in range(80)} == {9}
    assert web.keys() == {0, 1} and web[1] == pytest.approx(9 * 320, abs=40)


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


def test_set_epoch_does_not_take_a_lone_dataset_past_its_max_passes():
    dataset, tokens = as_dataset(Measured([16] * 40)), []
    dataset.source_limits = read_limits("data", 1)
    loader = make_loader(dataset)
    for epoch in range(3):
        loader.set_epoch(epoch)
        tokens += tokens_of(take_steps(loader, 2))
    assert sorted(tokens) == list(range(640)) and loader.has_run_out


def test_with_no_weights_a_parquet_stream_is_mixed_evenly_however_well_it_compresses(tmp_path):
    pq.write_table(pa.table({"input_ids": [[SPAN] * 16] * 400}), tmp_path / "a.parquet", compression="zstd")
    sources = {"a": StreamDataset(RecordFiles(str(tmp_path / "a.parquet")), None), "b": Measured([16] * 400)}
    with make_loader(BlendDataset(sources), global_batch_size=100, micro_batch_size=100, window=128) as loader:
        assert [sum(row[0] == SPAN for row in step) for step in take_steps(loader)] == pytest.approx([50] * 8, abs=3)


@pytest.mark.parametrize("strategy", ["global_interleave", "local_weighted"])
def test_a_source_is_refused_only_if_no_rank_has_a_record_of_it_to_train_on(strategy):
    def blend(*lengths):
        return lambda: BlendDataset({"a": Measured(lengths, SPAN), "b": Measured([5] * 9)}, blend_strategy=strategy)

    assert len(tokens_of(run_job(blend(0, 3), 4)[0])) == 48
    with pytest.raises(DataError, match=r"sources\.a has no record to train on"):
        run_job(blend(0, 0), 4)


def test_several_sources_of_a_few_rows_each_leave_the_rows_full():
    sizes = {"large": 10_000, "small": 200, "smaller": 130}
    sources = {name: DummyDataset(num_samples=size, max_length=500) for name, size in sizes.items()}
    loader = make_loader(BlendDataset(sources, {"large": 2, "small": 1, "smaller": 1}), seq_len=32768)
    tokens = np.concatenate([block.rows.tokens for block in loader.schedule.blocks(loader.cursor, loader.source)])
    assert tokens.mean() > 0.96 * 32768


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("strategy", ["tight", "concat"])
def test_a_step_holds_pieces_of_many_books(kind, strategy):
    loader = make_loader(kind([800] * 100), global_batch_size=24, strategy=strategy)
    assert np.median([len({row[0] // 800 for row in step}) for step in take_steps(loader, 20)]) >= 21


def books_and_web(books=1000):
    """Each source has about the same tokens, and half of the blend."""
    sources = {
        "books": DummyDataset(num_samples=books, min_length=4096, max_length=8192),
        "web": DummyDataset(num_samples=books * 48, max_length=256),
    }
    return BlendDataset(sources, {"books": 1, "web": 1}, stopping_strategy="all_exhausted_without_replacement")


def book_pieces(loader):
    """The row length, index, start and stop of each piece of a book in the first epoch, in order."""
    columns = []
    for block in loader.schedule.blocks(loader.cursor, loader.source):
        bins = block.bins
        spans = np.stack([np.full_like(bins.indices, block.seq_len), bins.indices, bins.starts, bins.stops])
        columns.append(spans[:, bins.indices < 2**40])
    return np.concatenate(columns, axis=1)


@pytest.mark.parametrize("seed", [0, 1, 1234])
def test_every_quarter_of_a_pass_holds_the_books_beginnings_and_ends_alike(seed):
    loader = make_loader(books_and_web(), seq_len=256, global_batch_size=128, seed=seed)
    _, indices, starts, stops = book_pieces(loader)
    places, tokens = (starts + stops) / 2 / loader.source.opened["books"].metadata(indices).tokens, stops - starts
    quarters = 4 * (tokens.cumsum() - tokens) // tokens.sum()
    assert np.bincount(quarters, places * tokens) / np.bincount(quarters, tokens) == pytest.approx([0.5] * 4, abs=0.05)


def test_a_phase_with_long_rows_in_the_middle_of_a_pass_gets_long_samples():
    phases = [{"start": 6_100_000, "seq_len": 4096, "global_batch_size": 8}]
    seq_lens, _, starts, stops = book_pieces(
        make_loader(books_and_web(), seq_len=256, global_batch_size=128, phases=phases)
    )
    lengths = (stops - starts)[seq_lens == 4096]
    assert lengths[lengths == 4096].sum() / lengths.sum() > 0.5
    assert lengths.sum() / (stops - starts).sum() == pytest.approx(0.5, abs=0.02)


def test_where_lengths_are_known_a_book_is_spread_over_the_epoch_whatever_the_window():
    steps = take_steps(make_loader(Measured([320] + [16] * 380), window=8))
    holding = [number for number, step in enumerate(steps) if any(row[0] < 320 for row in step)]
    assert holding[0] < 4 and holding[-1] > 45 and max(np.diff(holding)) < 8


def test_a_book_that_has_begun_counts_as_a_part_of_a_pass():
    loader = make_loader(BlendDataset({"books": Measured([800] * 10)}))
    take_steps(loader, 5)
    books = loader.stats.to_dict()["sources"]["books"]
    assert (books["tokens"], books["passes"]) == (640, 0.08)


def test_a_corpus_of_several_pools_is_delivered_once(monkeypatch):
    for name, size in (("POOL_RECORDS", 16), ("MIN_POOL_RECORDS", 4)):
        monkeypatch.setattr(pool_size, name, size)
    lengths = some_lengths(100, 50)
    head, state = run_job(lambda: Measured(lengths), most=7, window=11)
    assert tokens_of(head + run_job(lambda: Measured(lengths), state=state, window=11, seq_len=7)[0]) == list(
        range(sum(lengths))
    )


def test_every_step_is_close_to_the_mixture_and_the_packing_is_tight():
    sources = {
        "books": DummyDataset(num_samples=100, min_length=20_000, max_length=60_000),
        "code": DummyDataset(num_samples=10**6, max_length=300),
        "web": DummyDataset(num_samples=10**6, max_length=900),
    }
    dataset = BlendDataset(sources, {"books": 5, "code": 25, "web": 70})
    block = first_block(dataset, seq_len=512, global_batch_size=256, window=16384)
    tokens = np.diff(block.source_tokens, axis=0)
    assert abs(tokens / tokens.sum(axis=1, keepdims=True) - [0.05, 0.25, 0.7]).max() < 0.01
    assert block.bins.tokens.mean() > 0.999 * 512


def test_the_compiled_mixer_equals_its_source():
    random = np.random.default_rng(0)
    sources, lengths = random.integers(0, 3, 300), random.integers(1, 99, 300)
    arguments = np.arange(0, 301, 3), sources, lengths, np.bincount(sources, lengths) / lengths.sum(), np.arange(3)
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


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
def test_a_planner_with_its_own_plan_follows_phases_and_repeats_of_a_source(kind):
    class LastRowFirst(Planner):
        def plan(self, window, samples):
            bins, stats = super().plan(window, samples)
            return bins.take(np.arange(bins.rows)[::-1]), stats

    lengths, limits = some_lengths(60, 50), {"a": read_limits("a", 1), "b": read_limits("b", 9)}
    dataset = BlendDataset({"a": Measured(lengths), "b": kind([5, 30], first=SPAN)}, {"a": 3, "b": 1}, limits=limits)
    phases = [{"start": 300, "seq_len": 40}, {"start": 900, "seq_len": 7}]
    loader = PackingDataLoader(dataset, planner=LastRowFirst(seq_len=16), phases=phases, global_batch_size=4)
    seen = Counter(token for batch in loader for row in batch for sample in row for token in sample["input_ids"])
    assert seen == Counter([*range(sum(lengths)), *list(range(SPAN, SPAN + 35)) * 9])
