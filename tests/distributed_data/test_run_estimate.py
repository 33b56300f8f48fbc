import gzip

import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.distributed_data.run_estimate import Budget, RunEstimator
from hyper_parallel.trainer.budget import describe_repeats
from tests.corpus import Measured, make_loader

PHASES = [{"start": 3e5, "global_batch_size": 32}, {"start": 2e6, "seq_len": 1024, "weights": {"code": 60}}]


def loader_of(weight=30, caps=(), scale=1, **options):
    sizes = {"web": (6000, 900), "code": (3000, 300), "wiki": (500, 500)}
    sources = {name: DummyDataset(num_samples=count * scale, max_length=most) for name, (count, most) in sizes.items()}
    limits = {name: read_limits(name, cap) for name, cap in dict(caps).items()}
    dataset = BlendDataset(sources, {"web": 60, "code": weight, "wiki": 10}, limits=limits, **options)
    return make_loader(dataset, seq_len=256, global_batch_size=16, micro_batch_size=16, phases=PHASES, window=1024)


@pytest.mark.parametrize(
    ("budget", "options"),
    [
        (Budget(tokens=3e6), {"caps": {"wiki": 1.5}}),
        (Budget(steps=300), {"weight_unit": "samples"}),
        (Budget(epochs=3), {}),
        (Budget(epochs=1), {"stopping_strategy": "all_exhausted"}),
        (Budget(tokens=5e6), {"stopping_strategy": "all_exhausted_without_replacement"}),
        (Budget(tokens=3e6), {"weight": [[0, 5], [2e6, 60]]}),
        (Budget(tokens=1e7), {"caps": {"web": 0.5, "code": 2, "wiki": 4}}),
    ],
)
def test_an_estimate_is_close_to_the_count(budget, options):
    estimator = RunEstimator(loader_of(**options), budget)
    counted, estimated = estimator.count().to_dict(), estimator.estimate_from_windows().to_dict()
    # A schedule of weights moves a window at a time, and the estimate evenly.
    error = 0.1 if "weight" in options else 0.03
    assert (counted.pop("is_exact"), estimated.pop("is_exact")) == (True, False)
    for name, source in counted.pop("sources").items():
        for figure, value in source.items():
            near = None if value is None else pytest.approx(value, rel=error, abs=2 * ("step" in figure))
            assert estimated["sources"][name][figure] == near, (name, figure)
    del estimated["sources"]
    assert estimated.pop("is_short") == counted.pop("is_short")
    assert estimated == pytest.approx(counted, rel=error)


def test_the_count_is_what_the_loader_then_delivers_also_from_a_state():
    loader, seen = loader_of(caps={"wiki": 0.2}), {}
    outlooks = [RunEstimator(loader, Budget(tokens=5e5)).count().to_dict()]
    while sum(loader.tokens_seen.values()) < 5e5:
        for _ in loader:
            seen[loader.step] = loader.tokens_seen["wiki"]
            if loader.step == 20:
                outlooks.append(RunEstimator(loader, Budget(tokens=5e5)).count().to_dict())
            if sum(loader.tokens_seen.values()) >= 5e5:
                break
    for outlook in outlooks:
        assert {name: each["tokens"] for name, each in outlook["sources"].items()} == loader.tokens_seen
        assert outlook["steps"] == loader.step
        assert outlook["sources"]["wiki"]["runs_out_at_step"] == min(
            step for step in seen if seen[step] == seen[loader.step]
        )


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted_without_replacement"])
def test_a_budget_of_any_size_is_estimated_in_a_few_stretches(strategy):
    estimator = RunEstimator(loader_of(stopping_strategy=strategy), Budget(tokens=4e12))
    outlook = estimator.estimate()
    assert outlook.total == pytest.approx(4e12) and len(outlook.curve) < 2000 and not estimator.can_count(outlook)


def test_beside_a_stream_of_unknown_size_the_start_says_how_fast_a_source_repeats(tmp_path):
    (tmp_path / "web.jsonl.gz").write_bytes(gzip.compress(b'{"input_ids": [1, 2, 3]}\n' * 5000))
    sources = {"web": StreamDataset(RecordFiles([str(tmp_path / "web.jsonl.gz")]), None), "wiki": Measured([10] * 20)}
    with make_loader(BlendDataset(sources, {"web": 9, "wiki": 1})) as loader:
        (said,) = describe_repeats(RunEstimator(loader, Budget(epochs=1)).estimate())
    assert said.startswith("Source wiki will be repeated: one pass in about every 2,000 tokens")
