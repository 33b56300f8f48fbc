import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.target_constructor import TargetConstructor
from tests.modeling.families import tiny_model
from tests.ranks import run_ranks


def _rewards():
    from examples.grpo import train

    return train(steps=6)


@pytest.mark.slow
def test_grpo_raises_the_reward_on_two_ranks():
    first, second = run_ranks(2, _rewards)
    assert first == second and first[-1] > first[0] + 0.15


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
def test_the_reward_model_scores_each_answer_as_it_would_alone(share):
    from examples.reward_model import pair_losses

    # The last target of the second and the third pair is the first token in which their sides differ.
    pairs = [([5, 6, 7, 8], [5, 9, 7]), ([5, 6, 7], [5, 6, 8]), ([9, 8, 7], [9, 8])]
    records = [
        {"input_ids": [3, 4, *chosen, 3, 4, *rejected], "group_lengths": [2 + len(chosen), 2 + len(rejected)]}
        for chosen, rejected in pairs
    ]
    constructor = TargetConstructor(FieldPacker(), RowCollator(), seq_len=24, share_prefixes=share, pairs=True)
    records = [record | {"is_pair": True} for record in records]
    model_inputs, loss_inputs = GetBatch()(constructor.build([records[:1], records[1:]]))
    decoder, head = tiny_model("llama").model, torch.nn.Linear(32, 1)

    def alone(answer):
        return head(decoder(torch.tensor([[3, 4, *answer]])).last_hidden_state[0, -1])[0]

    expected = [torch.nn.functional.softplus(alone(rejected) - alone(chosen)) for chosen, rejected in pairs]
    packed = pair_losses(hp.prepare_model(decoder), head, model_inputs, loss_inputs)
    torch.testing.assert_close(packed, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_reward_model_learns_to_prefer_the_chosen_answer():
    from examples.reward_model import train

    losses = train(steps=12)
    assert sum(losses[-3:]) < 0.8 * sum(losses[:3])
