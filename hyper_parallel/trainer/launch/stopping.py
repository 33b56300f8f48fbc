"""Stops a run cleanly: after SIGTERM or Ctrl-C, after a loader's failure, or when a rank no longer answers."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Self

import torch.distributed as dist
from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from hyper_parallel.data.errors import UserError
from hyper_parallel.distributed_data.peers import PeerError, Peers
from hyper_parallel.distributed_data.pipeline import abandon_workers, worker_exit_code
from hyper_parallel.trainer.launch.ranks import add_up, world_size

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_active_requests: list["StopRequest"] = []


class StopRequest:
    """A context in which SIGTERM and Ctrl-C are recorded instead of ending the process. A second Ctrl-C does end it."""

    def __init__(self) -> None:
        self._signal = 0
        self._time = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        _active_requests.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_requests.remove(self)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def agree(self) -> int:
        """The number of a signal that any rank has received, or 0. Collective."""
        counts = add_up(*(self._signal == number for number in _SIGNALS))
        return next((int(number) for number, count in zip(_SIGNALS, counts, strict=True) if count), 0)

    def _on_signal(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._time = number, time.monotonic()
        # One key press arrives twice under a launcher: from the terminal, and passed on by the agent.
        elif number == signal.SIGINT and time.monotonic() - self._time > 1:
            raise KeyboardInterrupt


def _leave_process_group() -> None:
    """Keep a forked worker alive for the last step, when its job's process group or all its processes get a signal."""
    if _active_requests:
        os.setpgrp()
        # Blocked, since torch gives each worker a handler that would replace SIG_IGN.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        _active_requests[-1].__exit__()
        threading.Thread(target=_end_on_parents_signal, name="signal-watch", daemon=True).start()


def _end_on_parents_signal() -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)


os.register_at_fork(after_in_child=_leave_process_group)


class LoaderFailureGuard:
    """Keeps a rank whose loader has failed in step with the others, until they learn of it at the end of the step.

    That rank repeats its last micro-batch, so it still joins all of the model's collectives, and the step is then
    discarded. `is_agreed` means that all ranks stopped before the optimizer's step, so all can save a checkpoint.
    """

    def __init__(self) -> None:
        self.fault: Exception | None = None
        self.is_agreed = False
        self._death: str | None = None

    @contextmanager
    def watching_workers(self, loaders: Sequence[Any]) -> Iterator[None]:
        """Inside the block, a worker's death makes its loader fail, like any other fault in the data.

        torch would raise it from a signal handler, in the middle of the optimizer's step or of a checkpoint.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def on_child_exit(*_: object) -> None:
            for loader in loaders:
                if code := worker_exit_code(loader):
                    cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                    self._death = self._death or f"A loader worker {cause}."
                # Workers that were forked later hold the dead one's pipe open too.
                if code or (self._death and loader.persistent_workers):
                    abandon_workers(loader)

        _set_SIGCHLD_handler()  # torch sets its handler once in a process, which must not be inside the block
        handler = signal.signal(signal.SIGCHLD, on_child_exit)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, handler)

    def guard(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch = None
        try:
            for batch in batches:
                yield batch
        except Exception as error:
            if batch is None:  # nothing was trained, so nothing is lost
                raise
            advice = "If memory ran out, lower dataloader.num_workers."
            self.fault = error if self._death is None else UserError(f"{self._death} {advice}")
        if self.fault is not None and world_size() == 1:
            self.stop()
        while self.fault is not None:
            yield batch

    def together(self, batches: Iterator[Any], context_ranks: Sequence[int], timeout: float) -> Iterator[Any]:
        """Context ranks must run the same micro-batch, so all repeat the last that they shared once one has failed."""
        peers, shared = Peers(context_ranks, timeout), None
        for batch in batches:
            shared = shared if peers.combine(self.fault is not None, any) else batch
            yield shared

    def stop(self) -> None:
        """Raise the original failure on every rank, rather than a `PeerError` that followed from it. Collective."""
        own = self.fault
        said = own and (str(own) if isinstance(own, UserError) else f"{type(own).__name__}: {own}")
        faults: list[Any] = [own and (isinstance(own, PeerError), said)] * world_size()
        if world_size() > 1:
            dist.all_gather_object(faults, faults[0])
        rank, (_, first) = min(((rank, fault) for rank, fault in enumerate(faults) if fault), key=lambda x: x[1][0])
        self.is_agreed = True
        if own is not None and said == first:
            raise own
        raise PeerError(f"Rank {rank} failed while loading data: {first}")


_BEATS = 8
_runs = count()


@contextmanager
def heartbeat(timeout: float) -> Iterator[None]:
    """End the job if a rank is silent for `timeout` seconds. A rank that is only busy is not silent.

    A thread on each rank increments a counter in the job's store, and watches the next rank's counter. The block must
    end with a collective, so that no rank stops counting long before the others.
    """
    if world_size() == 1:
        yield
        return
    rank, other = dist.get_rank(), (dist.get_rank() + 1) % world_size()
    # A connection of its own, since a call that waits holds up all others on the same one.
    shared: Any = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"hyper_parallel/beats/{next(_runs)}", shared.clone())
    ended, tick = threading.Event(), min(timeout / _BEATS, 3600)
    # Ticks and not seconds, so that a job which is suspended as a whole goes on afterwards.
    silent = {"store": 0, "rank": 0}

    def beat() -> None:
        seen = 0
        with suppress(RuntimeError):  # the store has gone with its process, which ends every collective too
            while not ended.wait(tick):
                store.add(str(rank), 1)
                last, seen = seen, store.add(str(other), 0)
                silent.update(store=0, rank=0 if seen != last else silent["rank"] + 1)
        ended.set()

    def watch() -> None:
        while not ended.wait(tick):
            silent["store"] += 1
            if max(silent.values()) * tick > timeout:
                who = f"Rank {other}" if silent["rank"] >= silent["store"] else "The process that holds the job's store"
                print(
                    f"Error: {who} has not answered for dataloader.exchange_timeout={timeout:g} s: it is stopped, or "
                    "its machine hangs. The last checkpoint is whole; start the run again.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)  # the main thread is in a collective

    threads = [threading.Thread(target=work, name="heartbeat", daemon=True) for work in (beat, watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join(min(timeout, 10))
