import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from hyper_parallel.data.logger import logger

# One thread a process: the suite runs many processes side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
    messages, handler, level = [], logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield messages
    logger.setLevel(level)
