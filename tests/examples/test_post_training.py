import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model
from tests.ranks import run_ranks


def _rewards():
    from examples.grpo import train

    return train(steps=6)


@pytest.mark.slow
def test_grpo_raises_the_reward_on_two_ranks():
    first, second = run_ranks(2, _rewards)
    assert first == second and first[-1] > first[0] + 0.15


@pytest.mark.slow
def test_the_reward_model_scores_each_answer_as_it_would_alone():
    from examples.reward_model import pair_losses

    cfg = hp.compose_config(["data=preference", "packing.share_prefixes=false", "dataloader.device=cpu"])
    with hp.build_dataloader(cfg) as loader:
        decoder = build_tiny_model(dataset=loader.source).model
        model_inputs, loss_inputs = loader.get_batch(next(iter(loader)))
    head = torch.nn.Linear(decoder.config.hidden_size, 1)
    starts = (model_inputs["position_ids"].flatten() == 0).nonzero()[:, 0]
    targets = loss_inputs["loss_mask"].flatten().nonzero()[:, 0]

    def alone(sample):
        last = targets[loss_inputs["target_sample"] == sample][-1] + 1
        ids = model_inputs["input_ids"].flatten()[starts[starts < last][-1] : last + 1]
        return head(decoder(ids[None]).last_hidden_state[0, -1])[0]

    expected = [torch.nn.functional.softplus(alone(b) - alone(a)) for a, b in loss_inputs["pairs"]]
    packed = pair_losses(hp.prepare_model(decoder), head, model_inputs, loss_inputs)
    assert len(expected) > 1
    torch.testing.assert_close(packed, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_reward_model_learns_to_prefer_the_chosen_answer():
    from examples.reward_model import train

    losses = train(steps=12)
    assert sum(losses[-3:]) < 0.8 * sum(losses[:3])
