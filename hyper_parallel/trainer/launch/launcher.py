"""Starts ranks on this machine, with the elastic agent that torchrun uses."""

import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

# How long ranks may take to finish a step and save after a signal.
STOP_SECONDS = 600

_AGENT_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class RanksFailed(Exception):
    """The ranks did not finish. The message is empty if the rank that failed has printed its own error."""

    def __init__(self, exit_code: int, message: str = "") -> None:
        super().__init__(message)
        self.exit_code = exit_code


def launch(nproc: int, function: Callable[..., Any], *args: Any, preload: Sequence[str] = ()) -> Any:
    """Call `function(*args)` in `nproc` new processes with torchrun's environment, and return rank 0's result.

    preload: slow modules that the ranks need, which are imported only once where that is safe.
    """
    # The agent sets the ranks' own variables; the rest are passed on, because a fork server's may be out of date.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MASTER_", "TORCHELASTIC_")) and not name.endswith(("RANK", "WORLD_SIZE"))
    }
    environment.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // nproc, 1)))
    if sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(STOP_SECONDS))
    with tempfile.TemporaryDirectory() as logs, _quiet_agent():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method=_start_method(preload),
        )
        try:
            return elastic_launch(config, _run_rank)(environment, function, args)[0]
        except SignalException as error:
            raise RanksFailed(128 + error.sigval) from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode < 0:
                name = signal.Signals(-failure.exitcode).name
                hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
                raise RanksFailed(1, f"Rank {rank} was ended by {name}.{hint}") from None
            uncaught = isinstance(failure.message, dict)
            raise RanksFailed(failure.exitcode, str(error) if uncaught else "") from None


def _start_method(preload: Sequence[str]) -> str:
    """Use a fork server, which imports once for all ranks, unless there is CUDA, which does not survive a fork."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return "spawn"
    multiprocessing.set_forkserver_preload(["torch.distributed.launcher.api", *preload])
    # The server inherits this, and so outlasts a SIGTERM to the whole process group: ranks count as dead without it.
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    multiprocessing.forkserver.ensure_running()
    signal.signal(signal.SIGTERM, handler)
    return "forkserver"


@contextmanager
def _quiet_agent() -> Iterator[None]:
    """Silence the agent's traceback for a failed rank, and restore the signal handlers that it replaces."""
    handlers = {number: signal.getsignal(number) for number in _AGENT_SIGNALS}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _run_rank(environment: dict[str, str], function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Loader workers start as they would under torchrun.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_end_with_parent, name="parent-watch", daemon=True).start()
    return function(*args)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
