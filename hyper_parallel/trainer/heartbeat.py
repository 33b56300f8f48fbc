"""Ending a run in which a rank is frozen. The model's collectives would wait for it for half an hour."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from hyper_parallel.trainer.launch.ranks import world_size

_BEATS = 8
_runs = count()


@contextmanager
def heartbeat(timeout: float) -> Iterator[None]:
    """A thread on each rank counts in the job's store, and watches the next rank's count. A busy rank still counts.

    The block must end with a collective, so that no rank stops counting long before the others.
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
