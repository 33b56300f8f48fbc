"""The loop's warm-up and decay as shares of the run, and its gradient checkpointing."""

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.config.schema import TrainConfig
from tests.runs import BIGRAM, read_metrics, train


def test_the_decay_takes_the_runs_last_share_and_begins_after_the_warm_up():
    config = TrainConfig(lr=1.0, warmup_ratio=0.07, decay_ratio=0.2)
    assert [config.lr_at(step, 100) for step in (1, 7, 80, 90, 100)] == pytest.approx([1 / 7, 1, 1, 0.55, 0.1])
    config = TrainConfig(lr=1.0, warmup_steps=2, decay_ratio=1)
    assert [config.lr_at(step, 6) for step in (1, 2, 4, 6, 9)] == pytest.approx([0.5, 1, 0.55, 0.1, 0.1])
    for options in ({"warmup_ratio": 1.5}, {"decay_ratio": 0.5, "decay_steps": 9}):
        with pytest.raises(ConfigError, match="_ratio"):
            TrainConfig(**options)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("budget", ["train.epochs=2", "train.max_tokens=1500", "train.max_steps=9"])
def test_the_shares_are_of_the_whole_run_under_any_budget_and_after_a_resume(tmp_path, budget):
    options = [*BIGRAM, budget, "train.lr=1", "train.warmup_ratio=0.25", "train.decay_ratio=1", "train.save_every=4"]
    steps = train(tmp_path / "whole", *options, "train.keep_checkpoints=null")["step"]
    rates = read_metrics(tmp_path / "whole", "lr")
    assert rates.index(1) + 1 == -(-steps // 4) and rates[-2] > rates[-1] == pytest.approx(0.1)
    train(tmp_path / "resumed", *options, f"train.resume={tmp_path}/whole/checkpoints/step-00000004")
    assert read_metrics(tmp_path / "resumed", "lr") == rates[4:]


def test_gradient_checkpointing_runs_each_layer_again_for_the_same_steps(tmp_path, monkeypatch):
    forward, calls, found = LlamaMLP.forward, [], []
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, states: calls.append(mlp.training) or forward(mlp, states))
    for name in ("false", "true"):
        calls.clear()
        options = ["model.layers=1", "dataloader.micro_batch_size=6", "train.max_steps=2"]
        train(tmp_path / name, *options, f"train.gradient_checkpointing={name}")
        found.append((sum(calls), read_metrics(tmp_path / name, "grad_norm")))
    assert found[1] == (2 * found[0][0], pytest.approx(found[0][1]))
    with pytest.raises(ConfigError, match="gradient_checkpointing needs a transformers model"):
        train(tmp_path / "own", *BIGRAM, "train.gradient_checkpointing=true")
