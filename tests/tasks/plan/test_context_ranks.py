"""What a plan says of the context ranks is what real ones then do."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from benchmarks.context_parallel import HEAD_DIM, MOST_IDLE, SHAPES, batch_of, counting_bytes, narrow_model
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch
from hyper_parallel.data.logger import warn_once
from hyper_parallel.distributed_data.forecast import MicroBatchLengths
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.tasks.plan.context_ranks import predict_slices
from hyper_parallel.trainer.build import build_loop_loader
from tests.ranks import run_ranks
from tests.runs import SMALL
from tests.tasks.plan.test_plan import QUIET, plan

ROWS = [np.array([70, 3, 20]), np.array([5, 9, 31, 2])]


def _bytes_received():
    model = hp.prepare_model(narrow_model(layers=1), cp_group=dist.group.WORLD)
    received = []
    for layout in CP_LAYOUTS:
        get_batch = GetBatch(cp_rank=dist.get_rank(), cp_size=3, cp_layout=layout, attention_ratio=100)
        with counting_bytes() as counts, torch.no_grad():
            hp.loss_share(model, *get_batch(batch_of(ROWS, 100)))
        received.append(sum(counts))
    return received


def test_the_predicted_bytes_are_those_counted_in_the_collectives():
    figures = [predict_slices([MicroBatchLengths(ROWS, 100)], 3, layout, 100) for layout in CP_LAYOUTS]
    predicted = [each["received_tokens"] * 2 * HEAD_DIM * 4 for each in figures]
    assert np.sum(run_ranks(3, _bytes_received), axis=0).tolist() == predicted and min(predicted) > 0


@pytest.mark.parametrize("shape", SHAPES.values(), ids=["long", "megatron"])
def test_per_sample_meets_its_targets_on_the_benchmarks_lengths(shape):
    figures = shape.predict(shape.rows(600))
    # The backward pass may fetch the keys again, which makes three collectives of two.
    assert figures["exchanged_share"] * 1.5 < shape.most_bytes
    assert figures["idle_share"] < MOST_IDLE and figures["peak_tokens_ratio"] < 1.15


@pytest.mark.parametrize("layout", ["null", pytest.param("zigzag", marks=pytest.mark.exhaustive)])
def test_a_plan_shows_the_slices_that_the_loop_gets(tmp_path, capsys, layout):
    options = ["parallel.cp=2", f"parallel.cp_layout={layout}", "packing.attention_ratio=16"]
    options += ["dataloader.micro_batch_size=2"]
    figures = plan(tmp_path, QUIET, *options)["context"]
    assert "Key bytes exchanged" in capsys.readouterr().out
    positions = []
    for rank in range(2):
        with build_loop_loader(hp.compose_config([*SMALL, *options]), dp_rank=0, dp_size=1, cp_rank=rank) as loader:
            positions.append([_positions_of_samples(batch, loader.get_batch(batch)[0]) for batch in loader])
    work = np.array([[float((1 + (2 * own + 1) / 16).sum()) for own in rank] for rank in positions])
    assert figures["cp_layout"] == layout.replace("null", "per_sample") and figures["micro_batches"] == work.shape[1]
    assert figures["idle_share"] == pytest.approx(1 - work.mean(0).sum() / work.max(0).sum())
    assert figures["peak_tokens"] == max(len(own) for rank in positions for own in rank)


def test_a_plan_says_that_context_ranks_compute_shared_prompts_again(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    warn_once.cache_clear()

    def peak_tokens(*options):
        cfg = hp.compose_config(["data=dummy", "task=plan", QUIET, "packing.seq_len=64", "parallel.cp=2", *options])
        cfg.data = {"_target_": "tests.trainer.test_fine_tuning.build_pairs", "prompt": 20, "answer": 5}
        return run_job(cfg, tmp_path / str(len(options)))["context"]["peak_tokens"]

    assert peak_tokens() > 64  # more than one rank would hold, which shares them
    assert "which context ranks compute again" in capsys.readouterr().out
    assert "start a run with packing.share_prefixes=false" in caplog.text
    assert peak_tokens("packing.share_prefixes=false") <= 32


def _positions_of_samples(batch, inputs):
    is_token = torch.arange(batch["input_ids"].shape[1]) < batch["packing_length"][:, None]
    places = inputs["cp_token_index"]
    return inputs["position_ids"][(places >= 0) & is_token.flatten()[places]].double()
