"""Each example, ended on two ranks and resumed on two and on one, must reach the weights of a simple loop."""

import itertools
import os
import shutil
import sys
from functools import cache
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.modeling.loss import loss_share
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.feed import over_epochs
from hyper_parallel.trainer.losses import validation_loss
from hyper_parallel.trainer.models import build_tiny_model
from tests.examples.training import Killed, as_under_torchrun, weights
from tests.ranks import run_ranks
from tests.runs import ROOT, SMALL

pytestmark = pytest.mark.slow

STOP, END = 5, 10
MOMENTUM = {"plain_pytorch": 0.9, "transformers_trainer": 0.0, "lightning_trainer": 0.9}
MOMENTUM |= {"accelerate_loop": 0.9, "fsdp2": 0.9}
# These save every STOP steps, and are broken off in the middle of a later one.
BROKEN_OFF = ("transformers_trainer", "accelerate_loop", "fsdp2")


@cache
def simple_loop(momentum):
    """Plain SGD, which shows a wrong scale, on whole steps."""
    with hp.build_dataloader(hp.compose_config([*SMALL, "dataloader.micro_batch_size=6"])) as loader:
        model = build_tiny_model(dataset=loader.source)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        for batch in itertools.islice(over_epochs(loader), END):
            loss_share(model, *loader.get_batch(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loader.epoch == 1
    return weights(model)


def run_example(name, folder, steps, dies_after=None):
    """Its weights, and how many micro-batches the loader delivered."""
    delivered, get_batch = [], PackingDataLoader.get_batch

    def counting(self, batch):
        if len(delivered) == dies_after:
            raise Killed
        delivered.append(1)
        return get_batch(self, batch)

    options = {"devices": dist.get_world_size() if dist.is_initialized() else 1} if "lightning" in name else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackingDataLoader, "get_batch", counting)
        model = import_module(f"examples.{name}").train(str(folder), steps, SMALL, **options)
    return weights(model), len(delivered)


def stop_and_resume(folder):
    as_under_torchrun()
    results = {}
    for name in MOMENTUM:
        if name in BROKEN_OFF:
            with pytest.raises(Killed):
                run_example(name, folder / name, END, dies_after=3 * (STOP + 1) + 1)
        else:
            run_example(name, folder / name, STOP)
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.copytree(folder / name, folder / f"{name}-stopped")
        dist.barrier()
        results[name] = run_example(name, folder / name, END)
    return results


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return folder, run_ranks(2, stop_and_resume, folder, timeout=400)


@pytest.fixture
def own_environment():
    """Lightning and Accelerate set variables."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield


@pytest.mark.parametrize("name", MOMENTUM)
def test_an_example_resumes_on_two_ranks_with_no_replay_and_the_right_scale(two_ranks, name):
    for results in two_ranks[1]:
        found, delivered = results[name]
        np.testing.assert_allclose(found, simple_loop(MOMENTUM[name]), atol=1e-5)
        assert delivered == (END - STOP) * 3


@pytest.mark.parametrize("name", MOMENTUM)
def test_an_example_resumes_on_another_number_of_ranks(two_ranks, name, own_environment):
    if name in ("plain_pytorch", "fsdp2"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        found, delivered = run_example(name, two_ranks[0] / f"{name}-stopped", END)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    np.testing.assert_allclose(found, simple_loop(MOMENTUM[name]), atol=1e-5)
    assert delivered == (END - STOP) * 6


def test_the_transformers_trainer_takes_its_steps_from_the_loader_and_evaluates(tmp_path, own_environment):
    from transformers import TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    cfg = hp.compose_config([*SMALL, "data.split=[1,1,0]"])
    args = TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, eval_strategy="steps", eval_steps=2)
    with hp.build_dataloader(cfg) as loader, hp.build_dataloader(cfg, "valid") as valid:
        model = build_tiny_model(dataset=loader.source)
        trainer = PackedTrainer(model, args, loader=loader, valid_loader=valid)
        trainer.train()
        assert (loader.epoch, loader.step) == (1, trainer.state.global_step)
        assert any("eval_loss" in line for line in trainer.state.log_history)
        expected = validation_loss(valid, lambda *inputs: loss_share(model, *inputs))
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)


def test_a_lightning_checkpoint_from_inside_a_step_gives_that_step_again(tmp_path, own_environment):
    import lightning

    from examples.lightning_trainer import LanguageModel
    from hyper_parallel.trainer.adapters.lightning import PackedDataModule

    class SaveInside(LanguageModel):
        validated = 0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 14:
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")

        def validation_step(self, batch):
            self.validated += int((batch[1]["shift_labels"] != -100).sum())

    def fit(module, overrides, **options):
        trainer = lightning.Trainer(max_steps=3, logger=False, enable_checkpointing=False, **options)
        trainer.fit(module, datamodule=PackedDataModule(hp.compose_config([*SMALL, *overrides])))
        return trainer.datamodule

    module = SaveInside()
    data = fit(module, ["data.split=[9,1,0]"], val_check_interval=12, num_sanity_val_steps=0)
    assert module.validated == data.valid_loader.stats.targets > 0
    fit(SaveInside(), [], limit_val_batches=0)
    found, delivered = run_example("lightning_trainer", tmp_path, END)
    np.testing.assert_allclose(found, simple_loop(0.9), atol=1e-5)
    assert delivered == (END - 2) * 6


def use_fasta(folder):
    sys.path.insert(0, str(ROOT / "examples/fasta"))
    overrides = ["data=fasta", f"data.path={folder}/genes.fa", "packing.seq_len=8", "dataloader.global_batch_size=2"]
    overrides.append("model=none")

    def compose(*more):
        return hp.compose_config([*overrides, *more], config_dir=ROOT / "examples/fasta/conf")

    tokens = [run_job(compose(f"train.max_steps={last}"), folder / "run")["tokens"] for last in (1, "null")]
    with hp.build_dataloader(compose()) as loader:
        pairs = {
            pair
            for batch in loader
            for pair in zip(*(batch[key][0].tolist() for key in ("input_ids", "labels")), strict=True)
        }
    return tokens, pairs


def test_a_format_from_outside_runs_with_its_own_pack_fn_and_resumes(tmp_path):
    (tmp_path / "genes.fa").write_text(">one\nACGTAC\nGTNACG\n>two\nttgca\n" * 2)
    (tokens, pairs), (_, more) = run_ranks(2, use_fasta, tmp_path)
    assert sum(tokens) == 34 and min(tokens) > 0
    assert {pair for pair in pairs | more if pair[1] != -100} >= {(1, 4), (2, 3), (3, 2), (4, 1)}
    assert all(label in (-100, 5 - base) or base == label == 5 for base, label in pairs | more)
