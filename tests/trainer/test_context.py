"""Runs under parallel.cp on four Gloo processes, beside the same runs in one."""

import json
import os

import numpy as np
import pytest
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.cli import run_job
from tests.examples.training import weights
from tests.modeling.families import tiny_model
from tests.ranks import run_ranks
from tests.runs import SMALL, read_metrics

pytestmark = pytest.mark.exhaustive
STEPS = [
    "train.max_steps=3",
    "train.lr=3e-3",
    "train.eval_steps=1",
    "train.warmup_steps=1",
    "dataloader.global_batch_size=2",
]
TEXT = [*SMALL, "data.split=[8,2,0]", "model=pretrained"]
SHARDED = ["train.fsdp=true", "train.gradient_checkpointing=true"]
IN_PAIRS = ["data=preference", "packing.seq_len=320", "data.split=[8,2,0]", "packing.oversized=drop"]
WITH_MEDIA = ["data=omni", "packing=none", "packing.pad=longest"]
# For each case, the options of both runs, and those of the divided one.
CASES = {
    "chat": (["data=chat"], ["parallel.cp=4"]),
    "experts": ([*TEXT, "model.name={}/mixtral"], ["parallel.cp=2", "parallel.cp_layout=zigzag"]),
    "sharded hybrid": ([*TEXT, "model.name={}/lfm2"], ["parallel.cp=2", *SHARDED]),
    "adapter": ([*TEXT, "model.name={}/mixtral", "model.lora.r=2"], ["parallel.cp=4", *SHARDED]),
    "megatron's rows": (["data=gpt", "packing.seq_len=64"], ["parallel.cp=4"]),
    "pairs": (IN_PAIRS, ["parallel.cp=2", "parallel.cp_layout=per_document"]),
    "media": (WITH_MEDIA, ["parallel.cp=4"]),
    "sharded media": (WITH_MEDIA, ["parallel.cp=2", "parallel.cp_layout=contiguous", *SHARDED]),
}
RESUMED = ("pairs",)


def run(folder, cache_dir, case, name, *more):
    options = [option.replace("{}", str(folder)) for option in CASES[case][0]]
    run_job(hp.compose_config([*options, *STEPS, f"cache_dir={cache_dir}", *more]), folder / case / name)


def packed_trainer(folder, cp, **options):
    from trl import SFTConfig

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    sgd = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 2, "logging_steps": 1, "max_grad_norm": 0}
    args = SFTConfig(folder / f"trainer{cp}", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **sgd)
    cfg = hp.compose_config([*SMALL, "data.split=[1,1,0]", f"parallel.cp={cp}"])
    loaders = {"loader": hp.build_dataloader(cfg), "valid_loader": hp.build_dataloader(cfg, "valid")}
    return PackedTrainer(tiny_model("mixtral", router_aux_loss_coef=0.5), args, **loaders, **options)


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    names = ("loss", "aux_loss", "mean_token_accuracy", "eval_loss")
    return weights(trainer.model), [line[name] for line in trainer.state.log_history for name in names if name in line]


def divided_runs(folder, cache_dir):
    for case, (_, options) in CASES.items():
        run(folder, cache_dir, case, "divided", *options)
    for case in RESUMED:
        run(folder, cache_dir, case, "resumed", "parallel.cp=4", "train.max_steps=2")
        run(folder, cache_dir, case, "resumed", "parallel.cp=2")
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
    with pytest.raises(ConfigError, match=r"compute_metrics needs .* unset parallel\.cp"):
        packed_trainer(folder, 2, compute_metrics=json.dumps)
    return trained(packed_trainer(folder, 2))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("context")
    tiny_model("mixtral", router_aux_loss_coef=0.5).save_pretrained(folder / "mixtral")
    tiny_model("lfm2").save_pretrained(folder / "lfm2")
    for case in CASES:
        run(folder, cache_dir, case, "whole")
    for case in RESUMED:
        run(folder, cache_dir, case, "resumed", "train.max_steps=1")
    return folder, run_ranks(4, divided_runs, folder, cache_dir, timeout=900)


@pytest.mark.parametrize(
    ("case", "name"), [*((case, "divided") for case in CASES), *((case, "resumed") for case in RESUMED)]
)
def test_context_ranks_take_the_steps_of_one_process(runs, case, name):
    found, expected = (read_metrics(runs[0] / case / each) for each in (name, "whole"))
    assert len(found) == len(expected) == 3
    for ours, theirs in zip(found, expected, strict=True):
        for key in theirs.keys() & {"loss", "grad_norm", "tokens", "margin", "valid_loss"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), key


def test_packed_trainer_takes_the_steps_of_one_process(runs):
    expected_weights, expected_logs = trained(packed_trainer(runs[0], 1))
    for found_weights, found_logs in runs[1]:
        np.testing.assert_allclose(found_weights, expected_weights, atol=1e-5)
        assert len(found_logs) == 7 and found_logs == pytest.approx(expected_logs, rel=1e-3)
