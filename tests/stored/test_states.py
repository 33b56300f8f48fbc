"""The loader states that earlier releases saved go on, whole. Never edit a stored case to make this pass."""

import json
import shutil
from collections import Counter
from itertools import islice, takewhile

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import StateError
from hyper_parallel.tasks.cli import run_job
from tests.stored.cases import all_cases, compose, deliveries, rows_in, tokens_in
from tests.stored.wholeness import Pass, assert_whole

CASES = all_cases()
# One of each kind of state. The checks that every kind shares are made on the others only by `make test-all`.
TYPICAL = {
    f"v2_full/{name}{order}"
    for name in (
        "books",
        "lockstep_inside_a_step",
        "stream_in_a_later_epoch",
        "several_samples",
        "media",
        "batch_size_phases",
        "blend_of_both_routes_in_a_later_pass",
    )
    for order in ("", "_order_1")
} | {
    f"v2_full/{name}"
    for name in ("data_sharding", "local_weighted", "gpt_inside_a_step", "blend_phases_in", "seq_len_phases_before")
}
RETURNING = {f"v2_full/blend_without_replacement_by_samples{order}" for order in ("", "_order_1")}
LARGE = {"v1/strata", "v2/strata", "v2_more/lockstep", "v2_more/large_window", "v2_full/pools_of_a_lone_source"}


def cases(where=lambda case: True, quick=TYPICAL):
    chosen = [
        pytest.param(case, id=name, marks=[] if name in quick else [pytest.mark.exhaustive])
        for name, case in CASES.items()
        if where(case)
    ]
    return pytest.mark.parametrize("case", chosen, indirect=True)


def trains(case):
    return case.truth["split"] == "train"


def may_change_ranks(case):
    bound = ("data=gpt", "data_sharding", "local_weighted", "lockstep")
    # A phase of v2/phases has steps too small for two ranks.
    is_fixed = case.state["micro_batch"] or case.name == "v2/phases"
    return not is_fixed and not any(word in each for each in case.overrides for word in bound)


def stopped_at_its_first_exhausted_source(case):
    named = any("stopping_strategy" in each for each in case.overrides)
    was_lone = case.name == "v2/becomes_a_source"
    return trains(case) and "data=blend" in case.overrides and not named and not was_lone


def course(loaders, count):
    return [(each.epoch, each.step, rows_in(each)) for each in islice(deliveries(loaders), count)]


@cases(quick=set(CASES) - LARGE)
@pytest.mark.sweep(every=3)
def test_a_stored_state_goes_on_whole(case):
    assert_whole(case)


@cases(may_change_ranks, quick={"v2_full/books", "v2_full/books_order_1"})
def test_a_stored_state_goes_on_whole_on_other_ranks(case):
    assert_whole(case, ranks=3 - case.truth["ranks"])


@cases(trains)
def test_steps_and_tokens_are_counted_on(case):
    truth = case.truth
    with case.resume() as loaders:
        loader = loaders[0]
        assert (loader.step, loader.epoch) == (truth["step"], truth["epoch"])
        assert truth["tokens_seen"] is None or loader.tokens_seen == truth["tokens_seen"]
        if loader.has_run_out:
            return
        rest = list(islice(deliveries(loaders), loader.micro_batches_per_step - case.state["micro_batch"]))
        assert [each.step for each in rest] == [truth["step"]] * len(rest), "The step ended early."
        assert loader.step == truth["step"] + 1, "The step did not end with its last micro-batch."
        if truth["tokens_seen"] is not None and "rows" not in truth:
            in_step = truth["tokens_in_step"] + sum(tokens_in(loaders, each).total() for each in rest)
            # An excluded document holds its place, and so counts as seen.
            in_step += loader.stats.dropped_tokens * any("exclude" in each for each in case.overrides)
            if "packing.share_prefixes=true" not in case.overrides:
                assert sum(loader.tokens_seen.values()) == sum(truth["tokens_seen"].values()) + in_step


@cases(lambda case: any(each.startswith("phases=") for each in case.overrides))
def test_phases_begin_at_their_tokens(case):
    cfg = compose(case.overrides)
    with case.resume() as loaders:
        loader = loaders[0]
        for _ in islice(deliveries(loaders), 40):
            due = {"seq_len": cfg.packing.seq_len, "global_batch_size": cfg.dataloader.global_batch_size}
            for phase in cfg.phases:
                if phase.start <= sum(loader.tokens_seen.values()):
                    due |= {key: phase[key] for key in due if key in phase}
            assert {"seq_len": loader.seq_len, "global_batch_size": loader.global_batch_size} == due


@cases(stopped_at_its_first_exhausted_source, quick={"v2_full/blend_unweighted", "v2_full/blend_order_1"})
def test_a_blend_keeps_the_default_stopping_strategy_of_its_release(case):
    with case.resume() as by_default, case.resume("data.stopping_strategy=first_exhausted") as by_name:
        assert course(by_default, 60) == course(by_name, 60)


@cases(trains)
@pytest.mark.sweep(every=3)
def test_a_resumed_run_that_is_saved_again_gives_its_own_unbroken_rows(case):
    with case.resume() as loaders:
        states, unbroken = [loaders[0].state_dict()], []
        for delivery in islice(deliveries(loaders), 24):
            unbroken.append((delivery.epoch, delivery.step, rows_in(delivery)))
            states.append(loaders[0].state_dict())
    for stop in (0, 1, 4, 13):
        if stop < len(states):
            with case.resume(state=states[stop]) as loaders:
                assert course(loaders, 24 - stop) == unbroken[stop:], f"It was saved {stop} micro-batches on."


@cases(lambda case: case.name in RETURNING, quick=RETURNING)
def test_a_source_that_has_no_weight_when_its_state_is_migrated_goes_on_whole_when_it_returns(case):
    passes = {each["source"]: Pass(each) for each in case.truth["passes"]}
    state = case.state
    for overrides, count in ((["data.sources.b.weight=0"], 8), ([], None)):
        with case.resume(*overrides, state=state) as loaders:
            in_epoch = takewhile(lambda delivery: delivery.epoch == case.truth["epoch"], deliveries(loaders))
            for delivery in islice(in_epoch, count):
                for token, number in tokens_in(loaders, delivery).items():
                    passes[token.source].came[token] += number
            state = loaders[0].state_dict()
    for each in passes.values():
        each.check("in the rest of its epoch", each.to_come, each.to_come)


@cases(lambda case: case.name == "v2_full/data_sharding")
def test_ranks_that_own_their_shards_go_on_from_the_start_of_a_later_epoch(case):
    window = json.dumps({**json.loads(case.state["window"]), "at": 0})
    state = {**case.state, "epoch": 2, "epoch_step": 0, "bins": 0, "checksum": 0, "micro_batch": 0, "window": window}
    (truth,) = map(Pass, case.truth["passes"])
    with case.resume(state=state) as loaders:
        for delivery in takewhile(lambda delivery: delivery.epoch == 2, deliveries(loaders)):
            truth.came += tokens_in(loaders, delivery)
    truth.check("in that epoch", truth.whole, truth.whole)


def test_a_state_keeps_its_split_and_its_folders_held_out_files_and_so_does_validation(inputs, tmp_path, monkeypatch):
    def course_of(loader):
        return [batch["input_ids"].tolist() for batch in loader]

    monkeypatch.chdir(inputs / "v2")
    case = CASES["v2/hash_split"]
    for part, name in (("part1", "test"), ("part2", "train")):
        shutil.copy(f"{part}.jsonl", tmp_path / f"{name}.jsonl")
    with case.resume() as (listed,), case.resume(f"data.path={tmp_path}") as (loader,):
        state = loader.state_dict()
        assert course_of(loader) == (expected := course_of(listed))
    with case.resume(f"data.path={tmp_path}", state=state) as (loader,):
        assert course_of(loader) == expected

    case = CASES["v2/stream"]
    cfg = compose([*case.overrides, "cache_dir=cache"])
    todays, before = course_of(hp.build_dataloader(cfg, "valid")), hp.build_dataloader(cfg, "valid")
    hp.build_dataloader(cfg).load_state_dict(case.state)
    with case.resume("data.split_by=position", state=None, split="valid") as (by_position,):
        assert course_of(before) == course_of(hp.build_dataloader(cfg, "valid")) == course_of(by_position) != todays
    hp.build_dataloader(cfg)
    assert course_of(hp.build_dataloader(cfg, "valid")) == todays


def can_be_located(case):
    is_typical = case.name in TYPICAL and case.truth["ranks"] == 1
    return is_typical and "data=gpt" not in case.overrides


@cases(can_be_located, quick={"v2_full/books_order_1"})
def test_the_steps_after_a_migration_are_inspected_and_located(case, tmp_path):
    with case.resume() as loaders:
        loader, steps = loaders[0], {}
        first = loader.step + 1 + bool(case.state["micro_batch"])
        for delivery in deliveries(loaders):
            steps.setdefault(delivery.step + 1, Counter()).update(tokens_in(loaders, delivery))
            if loader.step == first + 3:
                break
        (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))

    def job(*overrides):
        cfg = compose([*case.overrides, *overrides, f"task.state={tmp_path}/state.json", "cache_dir=cache"])
        return run_job(cfg, tmp_path / "look")

    assert job("task=inspect", f"task.step={first + 1}")["tokens"] == steps[first + 1].total()
    source, record, _ = next(iter(steps[first + 1]))
    file, number = record.split(":")
    asked = ["task=locate", f"task.file={file}", f"task.record={number}", f"task.last_step={first + 3}"]
    asked += [f"task.source={source}"] * (len(loader.source_names) > 1)
    holding = [step for step in range(first, first + 4) if any(each[:2] == (source, record) for each in steps[step])]
    assert job(*asked, f"task.first_step={first}")["steps"] == holding
    if case.state["step"]:
        with pytest.raises(StateError, match=f"task.first_step to {case.state['step'] + 1} "):
            job(*asked)
