import threading
import time

import pytest
import torch
from torch.utils._pytree import tree_map_only

from hyper_parallel.distributed_data.iteration import Prefetcher
from tests.corpus import Measured, make_loader, some_lengths
from tests.ranks import run_ranks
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


def test_the_thread_works_on_the_gpu_of_its_caller(monkeypatch):
    """As in CUDA, each thread has a current device, which starts as 0."""
    current, pinned_on = {threading.current_thread(): 3}, []

    def current_device():
        return current.get(threading.current_thread(), 0)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: current.update({threading.current_thread(): gpu.index}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned_on.append(current_device()) or tensor)
    options = {"device": "cpu", "pin_memory": True, "use_background_prefetcher": True}
    with make_loader(Measured(some_lengths(60)), **options) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: len(pinned_on) > 20, seconds=20)
    assert len(current) == 2 and set(pinned_on) == {3}


@pytest.mark.parametrize("pin_memory", [False, True])
def test_prefetched_batches_keep_their_values_while_the_device_is_busy(device, pin_memory):
    dataset, work = Measured(some_lengths(200)), torch.eye(2048 if device.type == "cuda" else 2, device=device)
    with make_loader(dataset, device="cpu") as plain:
        expected = [plain.get_batch(batch) for batch in plain]
    found = []
    with make_loader(dataset, device=device, use_background_prefetcher=True, pin_memory=pin_memory) as loader:
        for batch in loader:
            inputs = loader.get_batch(batch)
            # The clones run behind this product, so they would see memory that was reused too early.
            work = work @ work
            found.append(tree_map_only(torch.Tensor, torch.clone, inputs))
    assert {model_inputs["input_ids"].device.type for model_inputs, _ in found} == {device.type}
    torch.testing.assert_close(found, expected, check_device=False)


def test_a_change_to_a_prefetched_batch_reaches_the_device(device):
    with make_loader(Measured(some_lengths(60)), device=device, use_background_prefetcher=True) as loader:
        for batch in loader:
            batch["input_ids"].fill_(7)
            assert (loader.get_batch(batch)[0]["input_ids"] == 7).all()


def _gpus_with_a_context():
    torch.cuda.set_device(1)
    with make_loader(Measured(some_lengths(200)), use_background_prefetcher=True, pin_memory=True) as loader:
        for batch in loader:
            loader.get_batch(batch)
            time.sleep(0.002)  # the thread only works while its caller is away
    return [number for number in range(2) if torch._C._cuda_hasPrimaryContext(number)]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_rank_opens_no_context_on_another_gpu():
    assert run_ranks(1, _gpus_with_a_context) == [[1]]
