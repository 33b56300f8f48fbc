import gc
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.distributed_data.loader import PackingDataLoader
from tests.corpus import Measured, Unmeasured, make_loader, rows_of, run_job, some_lengths, take_steps, tokens_of

LENGTHS = st.lists(st.integers(0, 50), min_size=1, max_size=60).filter(
    lambda lengths: any(0 < n <= 16 for n in lengths)
)
PACKINGS = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["tight", "best_fit", "greedy", "concat", "none"]),
        "window": st.sampled_from([1, 3, 7, 20, None]),
        "balance": st.sampled_from(["none", "step", "window"]),
        "sampler_type": st.sampled_from(["single", "cyclic"]),
    }
)


@given(LENGTHS, PACKINGS, st.sampled_from([1, 2, 8]), st.sampled_from([None, "single"]))
@example([3], {}, 8, None)
def test_an_epoch_delivers_every_token_exactly_once(lengths, packing, ranks, oversized):
    steps, state = run_job(lambda: Measured(lengths), ranks, oversized=oversized, **packing)
    assert tokens_of(steps) == list(range(sum(lengths)))
    assert {len(step) for step in steps} == {8}
    assert (state["epoch"], state["step"]) == (1, len(steps))


@given(LENGTHS, PACKINGS, st.sampled_from([(2, 1), (2, 2), (8, 1), (1, 4)]), st.booleans())
def test_steps_do_not_depend_on_ranks_micro_batches_or_prefetching(lengths, packing, layout, prefetch):
    expected, state = run_job(lambda: Measured(lengths), **packing)
    options = {"micro_batch_size": layout[1], "use_background_prefetcher": prefetch}
    assert run_job(lambda: Measured(lengths), layout[0], **options, **packing) == (expected, state)


@pytest.mark.slow
@settings(max_examples=5)
@given(LENGTHS, PACKINGS, st.booleans(), st.sampled_from([Measured, Unmeasured]))
def test_steps_do_not_depend_on_workers(lengths, packing, prefetch, kind):
    expected = run_job(lambda: kind(lengths), **packing)
    assert run_job(lambda: kind(lengths), 2, num_workers=2, use_background_prefetcher=prefetch, **packing) == expected


@given(LENGTHS, PACKINGS, st.booleans(), st.sampled_from([None, "split", "truncate", "drop", "single"]))
def test_both_routes_give_the_same_batches(lengths, packing, masked, oversized):
    lengths = [4, *lengths]
    masked = masked and packing["strategy"] != "concat"
    options = {**packing, "window": packing["window"] or 64, "oversized": oversized, "dp_rank": 1, "dp_size": 2}
    if masked:  # without its masks ahead, the direct route keeps the samples that have no target
        lengths = [min(max(length, 2), 16) for length in lengths]
    if max(lengths) > 16 or packing["strategy"] == "concat":
        # Pieces are spread beyond a window only where lengths are known.
        options["window"] = 4096
    direct, exchanged = (make_loader(kind(lengths, masked=masked), **options) for kind in (Measured, Unmeasured))
    torch.testing.assert_close(list(direct), list(exchanged), rtol=0, atol=0)


@given(LENGTHS, PACKINGS, st.sampled_from(["split", "truncate", "drop", "single"]), st.booleans(), st.booleans())
def test_tokens_read_equal_tokens_delivered_plus_dropped(lengths, packing, oversized, drop_last, skip):
    lengths = [16] * 9 + lengths
    options = {"oversized": oversized, "drop_last": drop_last, "skip_steps": [1, 3, 4] if skip else []}
    loader = make_loader(Measured(lengths), micro_batch_size=2, **options, **packing)
    expected = len(loader)
    batches = list(loader)
    stats = loader.stats
    assert len(batches) == expected == stats.steps * 4
    assert stats.tokens == sum(int(batch["packing_length"].sum()) for batch in batches)
    assert stats.tokens + stats.padding == sum(batch["input_ids"].numel() for batch in batches)
    assert stats.tokens + stats.dropped_tokens == stats.tokens_read == sum(lengths)


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("oversized", ["split", "truncate"])
def test_num_items_in_batch_counts_the_targets_of_the_whole_step(kind, oversized):
    options = {"oversized": oversized, "window": 9, "dp_size": 2, "micro_batch_size": 2}
    ranks = [list(make_loader(kind(some_lengths(80, 40), masked=True), dp_rank=rank, **options)) for rank in (0, 1)]
    for first in range(0, len(ranks[0]), 2):
        step = ranks[0][first : first + 2] + ranks[1][first : first + 2]
        targets = sum(int((batch["labels"] != -100).sum()) for batch in step)
        assert {int(batch["num_items_in_batch"]) for batch in step} == {max(targets, 1)}


@given(LENGTHS, st.sampled_from([2, 4, 8]), st.sampled_from([1, 10, None]), st.sampled_from([Measured, Unmeasured]))
def test_under_data_sharding_each_rank_reads_its_own_part_once(lengths, ranks, window, kind):
    edges = np.cumsum([0, *lengths])
    counts = set()
    for rank in range(ranks):
        steps = take_steps(make_loader(kind(lengths), data_sharding=True, window=window, dp_rank=rank, dp_size=ranks))
        first, stop = (edges[len(lengths) * part // ranks] for part in (rank, rank + 1))
        assert tokens_of(steps) == list(range(first, stop))
        counts.add(len(steps))
    assert len(counts) == 1


def test_unbalanced_dealing_gives_each_rank_a_micro_batch_in_turn():
    options = {"strategy": "none", "balance": "none", "sampler_type": "single", "micro_batch_size": 2}
    loader = make_loader(Measured([1] * 8), dp_rank=1, dp_size=2, **options)
    assert [rows_of(batch) for batch in loader] == [[(2,), (3,)], [(6,), (7,)]]


def test_balancing_evens_out_the_ranks():
    lengths = [16, 1, 16, 1]
    options = {"strategy": "none", "sampler_type": "single", "global_batch_size": 4, "dp_size": 2}
    for balance, expected in (("none", [[16, 16], [1, 1]]), ("step", [[16, 1], [16, 1]])):
        loaders = [make_loader(Measured(lengths), balance=balance, dp_rank=rank, **options) for rank in (0, 1)]
        assert [list(map(len, take_steps(loader)[0])) for loader in loaders] == expected


def test_iterations_go_on_from_the_cursor_and_then_into_the_next_epoch():
    first, second = (make_loader(Measured(some_lengths(100))) for _ in range(2))
    epochs = take_steps(first), take_steps(first)
    assert epochs[0] != epochs[1] and tokens_of(epochs[0]) == tokens_of(epochs[1]) and first.epoch == 2
    head = take_steps(second, 3)
    second.set_epoch(0)
    assert head + take_steps(second) == epochs[0]
    second.set_epoch(0)
    assert take_steps(second) == epochs[0]
    assert isinstance(first, StatefulDataLoader)


def test_an_evaluation_loader_starts_again_each_time():
    loader = make_loader(Measured(some_lengths(100)), restart=True)
    take_steps(loader, 2)
    assert take_steps(loader) == take_steps(loader) == take_steps(make_loader(Measured(some_lengths(100))))


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("window", [4, 1000])
def test_skipping_steps_leaves_the_others_unchanged(kind, window):
    steps = take_steps(make_loader(kind(some_lengths(100)), window=window))
    skipped = [1, 4, 5, len(steps)]
    loader = make_loader(kind(some_lengths(100)), window=window, skip_steps=skipped, use_background_prefetcher=True)
    assert take_steps(loader) == [step for number, step in enumerate(steps, 1) if number not in skipped]
    assert (loader.epoch, loader.step) == (1, len(steps))


def test_a_stale_iterator_raises():
    loader = make_loader(Measured(some_lengths(100)))
    stale = iter(loader)
    next(stale)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="Start a new iteration"):
        next(stale)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("workers", [0, 2])
def test_leaving_early_leaks_nothing_and_leaves_global_randomness_alone(kind, workers):
    before, random_state = set(multiprocessing.active_children()), torch.get_rng_state()
    loader = make_loader(kind(some_lengths(400)), window=16, num_workers=workers, use_background_prefetcher=True)
    for _ in loader:
        loader.state_dict()
        break
    gc.collect()
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("hyper_parallel")]
    assert set(multiprocessing.active_children()) <= before
    assert torch.equal(random_state, torch.get_rng_state())


def test_persistent_workers_serve_several_epochs_until_closed():
    expected = make_loader(Measured(some_lengths(60)))
    before = set(multiprocessing.active_children())
    loader = make_loader(Measured(some_lengths(60)), num_workers=1, persistent_workers=True)
    assert take_steps(loader, 1) + take_steps(loader) == take_steps(expected)
    workers = set(multiprocessing.active_children()) - before
    assert take_steps(loader) == take_steps(expected)
    assert len(workers) == 1 and set(multiprocessing.active_children()) - before == workers
    loader.close()
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"use_background_prefetcher": True}])
def test_an_error_comes_in_its_turn_and_leaves_the_cursor_before_it(options):
    dataset = Measured([16] * 40 + [17])
    loader = make_loader(dataset, oversized="error", window=8, sampler_type="single", **options)
    delivered = []
    with pytest.raises(DataError, match=r"seq_len=16 is shorter than record 41 .*\(17 tokens\)"):
        delivered.extend(iter(loader))
    assert (len(delivered), loader.step) == (32, 4)


def test_lengths_that_are_wrong_are_refused():
    class Lying(Unmeasured):
        lengths = (3, 3)

    with pytest.raises(DataError, match="Sample 1 has 4 tokens, but the dataset's lengths say 3"):
        take_steps(make_loader(Lying([3, 4])))


def test_a_plain_list_gives_tuples_of_its_own_samples():
    words = ["three", "a", "seventeen"]
    loader = PackingDataLoader(words, metadata_fn=len, global_batch_size=1)
    assert list(loader) == [(("three", "a", "seventeen"),)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_size": 5, "dp_rank": 0}, "Sizes that fit: 5, 10, 15"),
        ({"dp_size": 2, "dp_rank": 2}, "dp_rank=2 must be below"),
        ({"dp_size": 2}, "both dp_rank and dp_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": True}, "num_workers"),
        ({"pin_memory": 1}, "pin_memory"),
        ({"persistent_workers": "yes"}, "persistent_workers"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor"),
        ({"prefetch_factor": 2}, "prefetch_factor needs workers"),
        ({"persistent_workers": True}, "persistent_workers needs workers"),
        ({"in_order": False}, "in_order"),
        ({"dataloader_kwargs": {"in_order": False}}, "in_order"),
        ({"dataloader_kwargs": [1]}, "must be a mapping"),
        ({"dataloader_kwargs": {"shuffle": True, "sampler": None}}, "sampler, shuffle"),
        ({"dataloader_kwargs": {"timeuot": 1}}, "Did you mean timeout"),
        ({"skip_steps": [0]}, "skip_steps"),
        ({"device": "gpu"}, "dataloader.device"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        make_loader(Measured([1]), **options)


def test_dataloader_kwargs_reach_the_dataloader_and_stay_as_they_were():
    kwargs = {"timeout": 30}
    assert make_loader(Measured([1]), num_workers=1, dataloader_kwargs=kwargs).timeout == 30
    assert kwargs == {"timeout": 30}


def test_an_epoch_with_no_step_is_an_error():
    with pytest.raises(ConfigError, match="fills 1 rows"):
        take_steps(make_loader(Measured([5]), drop_last=True))
    with pytest.raises(DataError, match="no sample to train on"):
        take_steps(make_loader(Measured([50, 0]), oversized="drop"))


def test_ranks_without_a_process_group_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="every rank would get the same rows"):
        make_loader(Measured([1]))
