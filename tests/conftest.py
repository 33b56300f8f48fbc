import gc
import logging
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from hyper_parallel.data.logger import logger, tell_once, warn_once
from tests import hydra_cache

# One thread a process: the suite runs many processes side by side.
torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))

hydra_cache.install()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=40)
settings.load_profile("seeded")

_cases_seen = Counter()


def pytest_itemcollected(item):
    """Of a test that is marked `sweep(every=n)`, each n-th case is quick, and the others are exhaustive."""
    if sweep := item.get_closest_marker("sweep"):
        if _cases_seen[item.function] % sweep.kwargs["every"]:
            item.add_marker("exhaustive")
        _cases_seen[item.function] += 1


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection():
    """Imports make millions of lasting objects, which every full garbage collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with the most slow tests go first, so that the workers end on short files, at about the same time."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on the GPU where there is one."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data files are not at {folder}")
    return folder


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One cache for the whole run, shared by pytest's workers, so that each demo corpus is built once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"


@pytest.fixture
def logged(monkeypatch):
    """The package's messages from info up, however an earlier test left its logger."""
    warn_once.cache_clear()
    tell_once.cache_clear()
    messages, handler, level = [], logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield messages
    logger.setLevel(level)
