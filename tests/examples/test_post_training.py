import pytest

from tests.ranks import run_ranks


def _rewards():
    from examples.grpo import train

    return train(steps=6)


@pytest.mark.slow
def test_grpo_raises_the_reward_on_two_ranks():
    first, second = run_ranks(2, _rewards)
    assert first == second and first[-1] > first[0] + 0.15
