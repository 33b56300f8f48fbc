"""Phases under Megatron's loop, with megatron-core's own micro-batch calculator as the oracle."""

import itertools
import json
import re
from collections import Counter
from unittest import mock

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.trainer.adapters.megatron import MegatronIterator
from hyper_parallel.trainer.feed import over_epochs
from tests.data.indexed.corpora import write_corpus
from tests.runs import SMALL

pytestmark = pytest.mark.slow
RAMP, LAST = [2, 2, 21], 8


@pytest.fixture
def megatron():
    from megatron.core import num_microbatches_calculator

    yield num_microbatches_calculator
    num_microbatches_calculator.destroy_num_microbatches_calculator()


@pytest.fixture
def gpt(tmp_path):
    path = write_corpus(tmp_path / "a", 200, longest=20)
    return ["data=gpt", f"data.path={path}", "data.num_samples=200", "packing.seq_len=8", f"cache_dir={tmp_path}"]


def build(overrides, rank=0, ranks=1):
    return hp.build_dataloader(hp.compose_config(overrides), dp_rank=rank, dp_size=ranks)


def rows_of(loader, step):
    return [loader.get_batch(batch)[0]["input_ids"][0].tolist() for batch in step]


def train(megatron, overrides, steps, ranks=1, saved=(0, None), ramp=RAMP, rows=LAST, stopped=None, **options):
    """Each step's rows, as Megatron's loop takes them, and what a checkpoint would keep."""
    megatron.reconfigure_num_microbatches_calculator(0, ramp, rows, 1, ranks)
    iterators = [MegatronIterator(build(overrides, rank, ranks), **options) for rank in range(ranks)]
    (consumed, state), found = saved, []
    for each in iterators if state else ():
        each.restore_state(state)
    while len(found) < steps and not (stopped and stopped.called):
        megatron.update_num_microbatches(consumed)
        count = megatron.get_num_microbatches()
        found.append([next(each)["tokens"][0].tolist() for _ in range(count) for each in iterators])
        consumed += count * ranks
        assert not any(each.loader.cursor.micro_batch for each in iterators)
    return found, (consumed, iterators[0].save_state())


def advised(megatron, overrides, **options):
    with pytest.raises(ConfigError, match="not those of --rampup-batch-size") as refusal:
        train(megatron, [*overrides, "dataloader.global_batch_size=2"], 1, **options)
    return list(re.search(r"or else (\S+) '(.*)'", str(refusal.value)).groups())


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("consumed", [0, 12])
@pytest.mark.parametrize("has_phases", [True, False])
def test_gpt_samples_come_in_order_in_the_calculators_sizes_through_a_resume_in_mid_ramp(
    megatron, gpt, has_phases, consumed
):
    with build([*gpt, "dataloader.global_batch_size=1"]) as loader:
        samples = [batch["input_ids"][0].tolist() for batch in loader]
    gpt, start = [*gpt, f"data.consumed_samples={consumed}"], (consumed, None)
    gpt += advised(megatron, gpt, saved=start) if has_phases else [f"dataloader.global_batch_size={LAST}"]
    before, saved = train(megatron, gpt, 2 if consumed else 5, ranks=2, saved=start)
    after, (end, _) = train(megatron, gpt, 4, saved=saved)
    assert [len(rows) for rows in before + after] == ([4, 6, 8, 8, 8, 8] if consumed else [2, 2, 2, 2, 4, 4, 6, 8, 8])
    assert [row for rows in before + after for row in rows] == samples[consumed:end]
    if has_phases:  # task=plan goes by these
        with build(gpt) as loader:
            for rows, step in zip(before + after, loader.steps(), strict=False):
                assert rows == rows_of(loader, step)


@pytest.mark.parametrize("has_phases", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_packed_steps_follow_the_ramp_on_any_ranks_and_can_be_replayed_from_the_state(megatron, has_phases):
    data = [*SMALL, *(advised(megatron, SMALL) if has_phases else [f"dataloader.global_batch_size={LAST}"])]
    whole, (_, state) = train(megatron, data, 11)
    before, saved = train(megatron, data, 5, ranks=2)
    after, _ = train(megatron, data, 6, saved=saved)
    assert [len(rows) for rows in whole] == [2, 2, 2, 2, 4, 4, 6, 8, 8, 8, 8]
    assert [sorted(rows) for rows in before + after] == [sorted(rows) for rows in whole]
    with build(data) as loader:
        simulator = Simulator(loader)
        loader.rewind(loader.schedule.order.rewind(simulator.open_state(state), 1))
        for rows, step in zip(whole, over_epochs(loader, steps=True), strict=False):
            assert rows == rows_of(loader, step)


def test_a_loop_with_no_calculator_is_told_each_steps_micro_batches():
    batches = MegatronIterator(build([*SMALL, "phases=[{start:200,global_batch_size:2}]", "train.skip_steps=[2]"]))
    assert [len(list(itertools.islice(batches, batches.num_microbatches))) for _ in range(3)] == [6, 2, 2]
    assert batches.loader.step == 4


def test_it_stops_at_a_phase_that_megatron_cannot_follow_and_the_flags_go_on(megatron, logged):
    data, stop = [*SMALL, "phases=[{start:250,seq_len:48,global_batch_size:3}]"], mock.Mock()
    before, saved = train(megatron, data, 9, ramp=None, rows=6, stopped=stop, seq_length=32, stop=stop)
    (flags,) = (line.partition("same command with: ")[2] for line in logged if "same command" in line)
    assert flags == "--seq-length 48 --global-batch-size 3"
    with pytest.raises(ConfigError, match=flags):
        train(megatron, data, 1, saved=saved, ramp=None, rows=6, seq_length=32, stop=stop)
    after, _ = train(megatron, data, 3, saved=saved, ramp=None, rows=3, seq_length=48, stop=stop)
    stop.assert_called_once()
    with build(data) as loader:
        steps = itertools.islice(loader.steps(), 5)
        assert before + after == [rows_of(loader, step) for step in steps]


@pytest.mark.parametrize(
    ("override", "options", "message"),
    [
        ("phases=[{start:250,global_batch_size:3}]", {}, "has no --rampup-batch-size"),
        ("phases=[{start:250,seq_len:48}]", {"seq_length": 32}, "keeps its seq_length"),
        ("dataloader.global_batch_size=3", {}, "--global-batch-size 3"),
        ("dataloader.micro_batch_size=2", {}, "--micro-batch-size 2"),
        ("phases=[{start:9,global_batch_size:8}]", {"ramp": RAMP, "rows": LAST}, "not those of --rampup"),
        ("seed=0", {"ramp": [2, 1, 20], "ranks": 2}, "--rampup-batch-size=3 must be a multiple of 2"),
    ],
)
def test_sizes_that_megatron_would_not_follow_are_refused_before_the_first_step(megatron, override, options, message):
    with pytest.raises(ConfigError, match=message):
        train(megatron, [*SMALL, override], 1, **{"ramp": None, "rows": 6} | options)


def test_a_loader_for_other_ranks_than_megatrons_is_refused(megatron):
    megatron.reconfigure_num_microbatches_calculator(0, None, 6, 1, 2)
    with pytest.raises(ConfigError, match="built for 1 data-parallel ranks"):
        next(MegatronIterator(build(SMALL)))


@pytest.mark.exhaustive
def test_a_stream_read_by_a_worker_gives_each_record_once_through_the_ramp(megatron, tmp_path):
    records = [{"input_ids": [number] * (3 + number % 9)} for number in range(1, 301)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    data = ["data=stream", "data.kind=identity", f"data.path={tmp_path}/a.jsonl", "packing.seq_len=32"]
    data += ["packing.window=20", f"dataloader.global_batch_size={LAST}", "dataloader.num_workers=1"]
    before, saved = train(megatron, data, 5)
    after, _ = train(megatron, data, 4, saved=saved)
    assert before + after == train(megatron, data, 9)[0]
    counts = Counter(token for rows in before + after for row in rows for token in row if token)
    assert len(counts) > 100 and all(count == 3 + number % 9 for number, count in counts.items())


def test_pipeline_stages_refuse_a_length_that_they_cannot_be_stopped_at(megatron, monkeypatch):
    from megatron.core import parallel_state

    monkeypatch.setattr(parallel_state, "is_initialized", lambda: True)
    monkeypatch.setattr(parallel_state, "get_pipeline_model_parallel_world_size", lambda: 2)
    with pytest.raises(ConfigError, match="pipeline stages keep one"):
        train(megatron, [*SMALL, "phases=[{start:250,seq_len:48}]"], 1, ramp=None, rows=6)


def test_validation_keeps_its_size_under_a_ramp_and_never_ends(megatron):
    megatron.reconfigure_num_microbatches_calculator(0, RAMP, LAST, 1, 1)
    with hp.build_dataloader(hp.compose_config([*SMALL, "data.split=[9,1,0]"]), "valid") as loader:
        count, batches = len(loader), MegatronIterator(loader)
        passes = [torch.cat([next(batches)["tokens"] for _ in range(count)]) for _ in range(5)]
        assert batches.num_microbatches == 6 and all(each.equal(passes[0]) for each in passes)
