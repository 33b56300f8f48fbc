import tracemalloc

import numpy as np
import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.distributed_data.forecast import Forecast
from tests.corpus import Measured, Unmeasured, make_loader, some_lengths

LENGTHS = some_lengths(150, longest=40)
RANKS, RATIO = 2, 4
DATA = {
    "plain": lambda: Measured(LENGTHS),
    "masked": lambda: Measured(LENGTHS, masked=True),
    "unmeasured": lambda: Unmeasured(LENGTHS, masked=True),
    "blend": lambda: blend(),
    "sharded blend": lambda: blend(blend_strategy="local_weighted"),
    "mixed blend": lambda: BlendDataset({"a": Measured(LENGTHS), "b": Unmeasured(LENGTHS[:40], first=10_000)}),
}
CASES = [
    *(("plain", {"strategy": name}) for name in ("tight", "best_fit", "greedy", "concat", "none")),
    *(("plain", {"oversized": name, "micro_batch_size": 2}) for name in ("truncate", "drop", "single")),
    *(("plain", {"balance": name, "drop_last": drop}) for name in ("none", "window") for drop in (False, True)),
    ("plain", {"balance": "window", "global_batch_size": RANKS}),
    ("plain", {"window": 3, "drop_last": True}),
    ("plain", {"skip_steps": [1, 2, 7, *range(20, 40)]}),
    ("plain", {"data_sharding": True}),
    ("plain", {"balance": "lockstep", "skip_steps": [2]}),
    ("mixed blend", {"balance": "lockstep", "micro_batch_size": 2}),
    ("masked", {"oversized": "cut"}),
    ("unmeasured", {"balance": "window", "oversized": "cut"}),
    ("blend", {"oversized": "drop", "drop_last": True}),
    ("sharded blend", {}),
    ("mixed blend", {}),
]


def blend(**options):
    sources = {"a": Measured(LENGTHS[:100]), "b": Measured(LENGTHS[100:120], first=10_000)}
    return BlendDataset(sources, {"a": 1, "b": 1}, stopping_strategy="all_exhausted", **options)


def loader_of(data, rank=0, **options):
    return make_loader(DATA[data](), dp_rank=rank, dp_size=RANKS, **{"window": 32, "attention_ratio": RATIO, **options})


def forecast_of(loader, max_steps=None):
    with loader:
        forecast = Forecast(loader)
        list(forecast.run(max_steps))
    return forecast


def delivered(data, **options):
    """The loader's counts, and figures worked out from nothing but every rank's tensors."""
    by_rank = []
    for rank in range(RANKS):
        with loader_of(data, rank, **options) as loader:
            rows = []
            for batch in loader:
                for positions, labels, length in zip(
                    *(batch[name].numpy() for name in ("position_ids", "labels", "packing_length")), strict=True
                ):
                    samples = np.diff([*np.flatnonzero(positions[:length] == 0), length])
                    cost, padding = length + (samples**2).sum() // RATIO, len(positions) - length
                    rows.append((length, padding, (labels != -100).sum(), cost, cost + padding + padding**2 // RATIO))
            by_rank.append(np.reshape(rows, (-1, loader.micro_batches_per_step, loader.micro_batch_size, 5)).sum(2))
    tokens, padding, targets, costs, times = np.sum(by_rank, axis=2).transpose(2, 1, 0)
    waves = np.array(by_rank)[..., 3]
    return loader.stats.to_dict(), {
        "steps": len(tokens),
        "tokens": tokens.sum(),
        "padding": padding.sum(),
        "targets": targets.sum(),
        "idle_share": pytest.approx(1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum()),
        "lockstep_idle_share": pytest.approx(1 - waves.mean(axis=0).sum() / waves.max(axis=0).sum()),
        "score": pytest.approx(tokens.sum() / times.max(axis=1).sum() / RANKS),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("data", "options"), CASES, ids=str)
@pytest.mark.sweep(every=2)
def test_the_forecast_equals_what_the_ranks_are_delivered(data, options):
    summary = forecast_of(loader_of(data, **options)).summary()
    counts, figures = delivered(data, **options)
    expected = {name: value for name, value in counts.items() if not name.startswith("lost_")} | figures
    if data == "masked":
        expected["targets"] = None
    assert {name: summary[name] for name in expected} == expected
    assert summary["whole_epoch"] and summary["tokens"] + summary["dropped_tokens"] == summary["tokens_read"]

    _, plain = delivered(data, **{**options, "balance": "none"})
    assert (summary["unbalanced_idle_share"], summary["unbalanced_score"]) == (plain["idle_share"], plain["score"])
    assert summary["unbalanced_lockstep_idle_share"] == plain["lockstep_idle_share"]


@pytest.mark.parametrize("data", ["plain", "unmeasured"])
@pytest.mark.parametrize("steps", [1, 5, 11])
def test_a_forecast_of_some_steps_equals_the_loaders_counts_after_them(data, steps):
    forecast = forecast_of(loader_of(data, skip_steps=[3], oversized="cut"), steps)
    with loader_of(data, skip_steps=[3], oversized="cut") as loader:
        next(batch for batch in loader if loader.step == steps)
    assert forecast.stats == loader.stats
    assert not forecast.whole_epoch


def test_a_limit_at_the_last_step_still_covers_the_epoch():
    whole = forecast_of(loader_of("plain")).summary()
    assert forecast_of(loader_of("plain"), whole["steps"]).summary() == whole
    assert not forecast_of(loader_of("plain"), whole["steps"] - 1).whole_epoch


def test_the_histogram_parts_the_samples_that_fit_a_row_from_those_that_do_not():
    lengths = forecast_of(loader_of("plain")).lengths
    assert (lengths.samples.sum(), lengths.tokens.sum()) == (len(LENGTHS), sum(LENGTHS))
    assert lengths.samples[lengths.edges > 16].sum() == sum(length > 16 for length in LENGTHS)


def test_the_rows_shown_are_those_that_their_ranks_get():
    shown = forecast_of(loader_of("plain")).shown
    for rank in range(RANKS):
        with loader_of("plain", rank) as loader:
            lengths = [int(batch["packing_length"]) for batch, _ in zip(loader, range(4), strict=False)]
        assert shown.bins.tokens[shown.ranks == rank].tolist() == lengths


def test_many_ranks_are_planned_without_reading_and_in_memory_that_does_not_grow(monkeypatch):
    monkeypatch.delattr(DummyDataset, "read_tokens")
    peaks = []
    # The plan holds the lengths of one pool, and of the next where a window spans both.
    for samples in (40_000, 1 << 17, 1 << 19):
        options = {"seq_len": 512, "strategy": "best_fit", "window": 8192, "global_batch_size": 2048}
        loader = make_loader(DummyDataset(num_samples=samples), dp_rank=0, dp_size=512, **options)
        tracemalloc.start()
        assert forecast_of(loader).stats.samples_read == samples
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
