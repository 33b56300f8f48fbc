import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.balance import LOCKSTEP_TARGETS, TARGETS, Lengths, plan
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import fingerprint, hash_integers
from hyper_parallel.distributed_data import balance
from hyper_parallel.distributed_data.balance import deal_rows, group_rows, idle_share
from hyper_parallel.distributed_data.simulator import Simulator
from tests.corpus import Measured, make_loader


def hashed(count, most, key=0):
    return (hash_integers(np.arange(count), key) % np.uint64(most + 1)).astype(np.int64)


@st.composite
def steps(draw):
    ranks, places = draw(st.sampled_from([1, 2, 3, 5, 70])), draw(st.sampled_from([1, 2, 3, 4, 6, 12]))
    costs = hashed(20 * ranks * places, draw(st.sampled_from([0, 3, 20, 10**12])), draw(st.integers(0, 2**32)))
    return costs.reshape(20, -1), ranks


def plain_longest_first(costs, ranks):
    hands = [[] for _ in range(ranks)]
    for cost in sorted(costs, reverse=True):
        min((hand for hand in hands if len(hand) < len(costs) // ranks), key=sum).append(cost)
    return max(map(sum, hands))


def held_costs(costs, ranks):
    return np.take_along_axis(costs[:, None], deal_rows(costs, ranks), axis=2)


@settings(max_examples=100)
@given(steps())
def test_every_row_is_dealt_once_heaviest_first_and_each_step_on_its_own(problem):
    costs, ranks = problem
    hands = deal_rows(costs, ranks)
    assert (hands.shape, hands.dtype) == ((len(costs), ranks, costs.shape[1] // ranks), np.int64)
    assert (np.sort(hands.reshape(costs.shape)) == np.arange(costs.shape[1])).all()
    assert (np.diff(held_costs(costs, ranks)) <= 0).all()
    assert np.array_equal(deal_rows(costs[7:8], ranks), hands[7:8])


@settings(max_examples=100)
@given(steps())
def test_dealing_is_never_worse_than_longest_first_or_micro_batches_of_any_size_in_turn(problem):
    costs, ranks = problem
    slowest = held_costs(costs, ranks).sum(axis=2).max(axis=1)
    assert slowest[0] <= plain_longest_first(costs[0].tolist(), ranks)
    places = costs.shape[1] // ranks
    for size in (size for size in range(1, places + 1) if places % size == 0):
        assert (slowest <= costs.reshape(len(costs), -1, ranks, size).sum(axis=(1, 3)).max(axis=1)).all()


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_step_that_is_even_when_dealt_in_turn_stays_even(size):
    """Swaps alone would not find these deals again."""
    hands = hashed(5 * 6, 10**6).reshape(5, 6)
    hands[:, 0] += 10**7 - hands.sum(axis=1)
    hands[:, 1:] += 10**6
    costs = hands.reshape(5, -1, size).transpose(1, 0, 2).reshape(1, -1)
    assert idle_share(held_costs(costs, 5).sum(axis=2)) == 0


def test_the_kernels_deal_as_plain_python_does(monkeypatch):
    problems = [(hashed(4 * ranks * 4, 10**12).reshape(4, -1), ranks) for ranks in (2, 3, 70)]
    compiled = [deal_rows(*problem).tolist() for problem in problems]
    for name, value in list(vars(balance).items()):
        if hasattr(value, "py_func"):
            monkeypatch.setattr(balance, name, value.py_func)
    assert [deal_rows(*problem).tolist() for problem in problems] == compiled


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_no_steps_give_no_hands(ranks):
    assert deal_rows(np.empty((0, 4), np.int64), ranks).shape == (0, ranks, 4 // ranks)


@pytest.mark.parametrize(
    ("costs", "ranks", "message"),
    [
        ([[1, 2, 3]], 2, "3 rows cannot be dealt evenly to 2"),
        ([[1.5, 2]], 2, "must be integers"),
        ([1, 2], 2, "shape"),
        ([[-1, 2]], 2, "from 0"),
        ([[2**62, 2]], 2, "from 0"),
        ([[1, 2]], 0, "dp_size=0"),
    ],
)
def test_costs_that_cannot_be_dealt_are_refused(costs, ranks, message):
    with pytest.raises(ValueError, match=message):
        deal_rows(np.array(costs), ranks)


@given(st.integers(0, 80), st.integers(1, 12), st.integers(0, 11), st.integers(0, 2**63 - 1))
def test_whole_steps_hold_neighbouring_costs_and_the_ends_come_from_the_middle(count, batch_size, offset, key):
    offset %= batch_size
    costs = np.argsort(hashed(count, 10**9, key))
    order = group_rows(costs, batch_size, offset, key)
    assert sorted(order) == list(range(count))
    head = min((batch_size - offset) % batch_size, count)
    stop = count - (count - head) % batch_size
    ends = np.concatenate([costs[order[:head]], costs[order[stop:]]])
    assert (abs(ends - (count - 1) / 2) <= len(ends) / 2).all()
    whole = np.sort(costs[order[head:stop]].reshape(-1, batch_size))
    assert (np.diff(whole[np.argsort(whole[:, 0])].ravel()) > 0).all()


def test_grouped_steps_come_in_no_order_of_cost():
    costs = np.arange(8000)
    first, second = (group_rows(costs, 8, 0, key)[::8] for key in (1, 2))
    assert abs(np.corrcoef(first, np.arange(1000))[0, 1]) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_idle_share_weighs_steps_by_their_length():
    assert idle_share(np.array([[10, 0], [30, 30]])) == pytest.approx(1 - 35 / 40)
    assert idle_share(np.zeros((3, 2))) == idle_share(np.zeros((0, 2))) == 0


@pytest.mark.parametrize("layout", [(16, 4), (64, 4), (64, 1), (1024, 1)])
def test_each_balance_mode_meets_its_target(layout):
    mode, most = TARGETS[layout]
    summary = plan(Lengths(1 << 20), *layout, mode, 65_536 if layout[0] > 64 else 13_000)
    assert summary["idle_share"] <= most and summary["unbalanced_idle_share"] > 0.2


def test_lockstep_halves_the_idle_time_of_ranks_that_meet_at_every_micro_batch():
    step, lockstep = (plan(Lengths(1 << 16), 16, 4, mode, 4096)["lockstep_idle_share"] for mode in ("step", "lockstep"))
    assert lockstep <= LOCKSTEP_TARGETS[16, 4] * step


def windows_of(make_dataset, ranks=1, state=None, **options):
    """The rows of the first windows, each step's samples, and the state after the first window's third step."""
    options = {"seq_len": 512, "global_batch_size": 1024, "balance": "window", "strategy": "best_fit", **options}
    with make_loader(make_dataset(), dp_rank=0, dp_size=ranks, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        block = next(Simulator(loader).blocks(loader.cursor))
        steps = [block.step_bins(step).indices.tolist() for step in range(block.steps)]
        return len(block.windows[0].plan.window.lengths), steps, loader.schedule.order.state(block.cursor(3)).to_dict()


def short_samples(seed=0):
    return DummyDataset(num_samples=400_000, min_length=16, max_length=256, seed=seed)


@pytest.mark.parametrize("make", [short_samples, lambda: BlendDataset({"a": short_samples(), "b": short_samples(1)})])
def test_a_window_grows_with_the_batch_size_but_not_the_ranks_and_resumes(make):
    size, steps, state = windows_of(make)
    assert size > 65_536 and 27 <= len(steps) <= 32
    assert windows_of(make, 64, state)[1] == steps[3:]


@pytest.mark.parametrize("options", [{"window": 65_536}, {"balance": "step"}, {"global_batch_size": 64}], ids=str)
def test_a_window_keeps_its_size_where_it_is_set_and_where_it_is_enough(options):
    assert 57_000 < windows_of(short_samples, **options)[0] <= 65_536


@pytest.mark.parametrize(("before", "after"), [(None, 65_536), (65_536, None)])
def test_setting_or_unsetting_the_window_on_resume_is_refused(before, after):
    first, second = (make_loader(Measured([9] * 40), balance="window", window=each) for each in (before, after))
    next(iter(first))
    with pytest.raises(StateError, match=r"packing\.window was"):
        second.load_state_dict(first.state_dict())


def test_deals_and_groups_are_pinned():
    assert deal_rows(np.array([[1, 8, 3, 7, 0, 5]]), 2).tolist() == [[[1, 2, 0], [3, 5, 4]]]
    assert group_rows(np.array([5, 1, 9, 3, 7, 2, 8, 4]), 2, 1, 7).tolist() == [0, 2, 6, 1, 5, 3, 4, 7]
    costs = hashed(4096, 10**6)
    deals = [deal_rows(costs.reshape(-1, rows), ranks) for rows, ranks in ((8, 2), (256, 64), (4096, 1024))]
    assert fingerprint(deals) == "5465fffa061eeb010c010920"
    assert fingerprint(group_rows(costs // 1000, 24, 5, 2**62).tolist()) == "a405b0394ec3be31a7a2c922"
