"""Sources that hold sources, and budgets in tokens. Every token has its own id, which tells its source."""

from collections import Counter

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.distributed_data.run_estimate import Budget, RunEstimator
from tests.corpus import Measured, Unmeasured, make_loader, tokens_of
from tests.distributed_data.test_phases import run, steps_of
from tests.distributed_data.test_set_weights import follow
from tests.shards import KINDS, SOURCE_SPAN, open_source, tokens_in, write_shards
from tests.tasks.configs import compose

WEB, PY, JS = "type:indexed,path:'a*.bin'", "type:indexed,path:'b*.bin'", "type:indexed,path:'c*.bin'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def build(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def build(sources, *overrides, split="train"):
        sizes = ["packing.seq_len=16", "dataloader.global_batch_size=4"]
        return hp.build_dataloader(compose(["data=blend", f"+data.sources={{{sources}}}", *sizes, *overrides]), split)

    return build


def shares_in(steps):
    counts = np.bincount(np.array(tokens_of(steps)) // SOURCE_SPAN, minlength=3)
    return counts / counts.sum()


def test_members_divide_their_groups_weight_and_take_up_the_share_of_one_that_runs_out(build):
    code = f"weight:3,sources:{{py:{{{PY},weight:2,max_tokens:640}},js:{{{JS},weight:1}}}}"
    with build(f"web:{{{WEB},weight:1}},code:{{{code}}}") as loader:
        assert loader.weights == {"code/js": 0.25, "code/py": 0.5, "web": 0.25}
        assert shares_in(follow(loader, {}, 18)) == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
        follow(loader, {}, 25)
        assert shares_in(follow(loader, {}, 45)) == pytest.approx([0.25, 0, 0.75], abs=0.03)
        assert 640 <= loader.tokens_seen["code/py"] < 656


def test_phases_schedules_and_set_weights_name_a_group_or_a_member_at_any_depth(build):
    code = f"weight:0,sources:{{old:{{weight:1,sources:{{py:{{{PY}}}}}}},js:{{{JS},weight:[[0,1],[1,3]]}}}}"
    with build(f"web:{{{WEB},weight:1}},code:{{{code}}}", "phases=[{start:100,weights:{code:1}}]") as loader:
        assert shares_in(follow(loader, {}, 2)).tolist() == [1, 0, 0]
        assert loader.weights == {"code/js": 0.375, "code/old/py": 0.125, "web": 0.5}
        assert shares_in(follow(loader, {2: {"web": 0, "code/old": 0}}, 4)).tolist() == [0, 0, 1]


def test_set_weights_refuses_shares_of_the_whole_that_leave_out_a_group(build):
    with build(f"web:{{{WEB},weight:70}},code:{{weight:30,sources:{{py:{{{PY}}},js:{{{JS}}}}}}}") as loader:
        shares = loader.weights
        with pytest.raises(ConfigError, match="Name code too"):
            loader.set_weights(shares)
        loader.set_weights(shares | {"code": 0.3})
        assert loader.weights == pytest.approx(shares)


def test_a_source_that_was_given_no_weight_counts_as_1_beside_those_of_set_weights(build):
    with build(f"web:{{{WEB}}},py:{{{PY}}},js:{{type:indexed,path:c0}}") as loader:
        loader.set_weights({"web": 3, "py": 1})
        assert loader.weights == {"js": 0.2, "py": 0.2, "web": 0.6}


def test_members_with_no_weights_go_by_size_and_have_their_groups_other_options(build):
    code = f"weight:1,max_passes:1,split:[3,1],sources:{{py:{{{PY}}},js:{{type:indexed,path:c0}}}}"
    with build(f"web:{{{WEB},weight:1,max_passes:1}},code:{{type:blend,{code}}}") as loader:
        weights, trained = loader.weights, tokens_of(list(steps_of(loader)))
        sizes = loader.tokens_seen
    assert weights["code/py"] / weights["code/js"] == pytest.approx(sizes["code/py"] / sizes["code/js"])
    with build(f"web:{{{WEB},weight:1}},code:{{{code}}}", split="valid") as valid:
        held_out = tokens_of([next(steps_of(valid))])
    assert held_out and max(Counter(trained + held_out).values()) == 1


def test_with_no_weights_an_epoch_has_each_document_once_and_a_source_keeps_its_place_when_it_joins_a_group(build):
    with build(f"web:{{{WEB}}},py:{{{PY}}}") as loader:
        head, state = follow(loader, {}, 7), loader.state_dict()
    with build(
        f"web:{{{WEB}}},code:{{sources:{{py:{{{PY}}}}},max_passes:1}}", "+data.sources.web.max_passes=1"
    ) as loader:
        loader.load_state_dict(state)
        assert tokens_of(head + follow(loader, {})) == tokens_in("a") + tokens_in("b")


def test_a_groups_budget_counts_all_its_members_and_a_plan_foresees_it(build):
    code = f"weight:3,max_tokens:700,sources:{{py:{{{PY},weight:2}},js:{{{JS},weight:1}}}}"
    with build(f"web:{{{WEB},weight:1,max_tokens:2e3}},code:{{{code}}}") as loader:
        estimator = RunEstimator(loader, Budget(tokens=5000))
        estimate, counted = estimator.estimate(), estimator.count()
        follow(loader, {})
        seen = loader.tokens_seen
    assert 700 <= seen["code/py"] + seen["code/js"] < 716 and 2000 <= seen["web"] < 2016
    assert counted.tokens.tolist() == list(seen.values()) == pytest.approx(estimate.tokens, abs=32)
    assert estimate.is_short and counted.is_short and not np.isnan([estimate.runs_out_at, counted.runs_out_at]).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_is_raised_on_resume_goes_on_with_what_was_not_delivered(folder, kind):
    def source(**limits):
        dataset = open_source(folder, kind, "a")
        dataset.source_limits = read_limits("data", **limits)
        return dataset

    head, state = run(lambda: source(max_tokens=300), ranks=2, strategy="concat")
    assert 300 <= len(tokens_of(head)) < 316
    rest = run(lambda: source(max_tokens=9000, max_passes=1), state, strategy="concat")[0]
    assert tokens_of(head + rest) == tokens_in("a")


@pytest.mark.parametrize(("kind", "passes"), [(Measured, 0.5), (Measured, 1.5), (Unmeasured, 1.5), (Measured, 2.25)])
def test_a_fraction_of_a_pass_is_right_in_tokens_whatever_the_documents_lengths(kind, passes):
    lengths = [2] * 40 + [90, 200, 330]

    def make():
        limits = {"a": read_limits("a", passes), "b": read_limits("b", 1)}
        return BlendDataset({"a": kind(lengths), "b": Measured([9], SOURCE_SPAN)}, {"a": 9, "b": 1}, limits=limits)

    head, state = run(make, most=3)
    seen = Counter(token for token in tokens_of(head + run(make, state, ranks=2)[0]) if token < SOURCE_SPAN)
    assert 0 <= seen.total() - passes * sum(lengths) < 16
    assert {seen[token] for token in range(sum(lengths))} == {int(passes), int(passes) + 1}


def test_ranks_that_own_their_shards_divide_a_budget():
    dataset = as_dataset(Measured([8] * 100))
    dataset.source_limits = read_limits("data", max_tokens=160)
    with make_loader(dataset, data_sharding=True, dp_rank=0, dp_size=2) as loader:
        assert len(tokens_of(list(steps_of(loader)))) == 80


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sources:{}", "data.sources.code is no source, and holds none"),
        (f"exclude:[{{file:b0.bin}}],sources:{{py:{{{PY},exclude:[{{file:b1.bin}}]}}}}", "both have exclude"),
        ("sources:[a]", "by its name"),
        (f"weight_unit:samples,sources:{{py:{{{PY}}}}}", "Set data.weight_unit"),
        (f"max_tokens:0,sources:{{py:{{{PY}}}}}", "data.sources.code.max_tokens=0"),
        (f"weight:0,sources:{{py:{{{PY},weight:1}}}}", "weight 0"),
    ],
)
def test_a_wrong_group_is_refused_by_name(build, code, message):
    with pytest.raises(ConfigError, match=message):
        build(f"code:{{{code}}}")
