import time

import pytest

from hyper_parallel.distributed_data.delivery.prefetch import Prefetcher
from tests.runs import wait_until


@pytest.mark.parametrize("depth", [1, 4])
def test_the_queue_is_refilled_while_the_caller_is_away_and_never_overfilled(depth):
    made = []
    prefetcher = Prefetcher((made.append(number) or number for number in range(1000)), depth)
    taken = []
    for burst in (0, 1, 9, 2):
        taken += [next(prefetcher) for _ in range(burst)]
        wait_until(lambda taken=taken: len(made) >= len(taken) + depth, seconds=20)
        time.sleep(0.01)
        assert len(made) == len(taken) + depth
    prefetcher.stop()
    prefetcher.join()
    assert taken == list(range(12))


def test_an_exception_comes_after_the_items_before_it():
    prefetcher = Prefetcher((1 // number for number in (1, 1, 0)), 8)
    prefetcher.join()
    assert [next(prefetcher), next(prefetcher)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(prefetcher)
