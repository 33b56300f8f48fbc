"""Lightning and PackedTrainer under phases, against a plain loop over the loader's steps."""

import itertools
import os
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.inspect.past import read_state
from hyper_parallel.trainer.feed import over_epochs
from hyper_parallel.trainer.models import build_tiny_model
from tests.examples.training import weights
from tests.runs import SMALL

pytestmark = pytest.mark.slow
STEPS = 6
PHASES = "phases=[{start:100,global_batch_size:3},{start:300,seq_len:48,global_batch_size:2}]"
RECIPE = (*SMALL, "dataloader.global_batch_size=1", PHASES, "train.skip_steps=[2,3,4]")


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@cache
def plain_loop(momentum):
    with hp.build_dataloader(hp.compose_config(list(RECIPE))) as loader:
        model, sizes = build_tiny_model(dataset=loader.source), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        for step in itertools.islice(over_epochs(loader, steps=True), STEPS):
            sum(hp.loss_share(model, *loader.get_batch(batch)) for batch in step).backward()
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(len(step))
    assert sizes == [1, 3, 3, 2, 2, 2]
    return weights(model)


@pytest.mark.parametrize("stops", [[], pytest.param([1, 4], marks=pytest.mark.exhaustive)])
def test_lightning_follows_the_phases(tmp_path, stops):
    from examples import lightning_trainer

    for steps in (*stops, STEPS):
        model = lightning_trainer.train(tmp_path, steps, RECIPE)
    np.testing.assert_allclose(weights(model), plain_loop(0.9), atol=1e-5)


@pytest.mark.parametrize("start", [None, *(pytest.param(step, marks=pytest.mark.exhaustive) for step in (1, 3, 4))])
def test_packed_trainer_follows_the_phases(tmp_path, start):
    from transformers import TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    def build(**arguments):
        sgd = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        loader = hp.build_dataloader(hp.compose_config(list(RECIPE)))
        args = TrainingArguments(tmp_path, use_cpu=True, **sgd, **arguments)
        return PackedTrainer(build_tiny_model(dataset=loader.source), args, loader=loader)

    with pytest.raises(ConfigError, match="Set max_steps"):
        build()
    if start:
        build(max_steps=STEPS, save_steps=1).train()
        assert read_state(tmp_path / f"checkpoint-{start}", "task.state")["step"] == start + 3 * (start > 1)
    trainer = build(max_steps=STEPS, save_strategy="no")
    trainer.train(resume_from_checkpoint=start and str(tmp_path / f"checkpoint-{start}"))
    np.testing.assert_allclose(weights(trainer.model), plain_loop(0), atol=1e-5)
