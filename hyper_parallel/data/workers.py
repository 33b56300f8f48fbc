"""Applies a function to many items in forked processes, for the passes over data that come before training."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any

from hyper_parallel.data.environment import environment
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.garbage import frozen_heap
from hyper_parallel.data.logger import logger

# How many items may be waiting for each worker.
_AHEAD = 4
# In a worker, the function that it applies.
_function: Callable[[Any], Any]


def ordered_map(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int, advice: str, *, quiet: bool = False
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each item with `function(item)`, in order. Closing the generator ends the workers.

    Only a bounded number of items is held at once. Workers are forked, so `function` is never pickled and nothing is
    imported again.

    advice: what a user can do if a worker dies.
    quiet: whether workers log only errors.
    """
    items = iter(items)
    if multiprocessing.current_process().daemon:  # such as a DataLoader's worker, which may have no children
        workers = 1
    # The library's own threads do not survive a fork, and the workers already fill the cores.
    with environment(TOKENIZERS_PARALLELISM="false"), frozen_heap():
        # The first item runs here: a small input needs no workers, and they inherit whatever it set up.
        for item in islice(items, 1 if workers > 1 else None):
            yield item, function(item)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function, quiet))
        pending: deque[tuple[Any, Future[Any]]] = deque()
        try:
            while True:
                for item in islice(items, _AHEAD * workers - len(pending)):
                    pending.append((item, pool.submit(_call, item)))
                if not pending:
                    return
                item, future = pending.popleft()
                yield item, future.result()
        except BrokenProcessPool as error:
            raise DataError(f"A worker process died, perhaps for want of memory. {advice}") from error
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any], quiet: bool) -> None:
    global _function
    _function = function
    # Otherwise each collection walks, and so copies, every object of the parent.
    gc.freeze()
    if quiet:
        logger.setLevel(logging.ERROR)
    # Torch's threads do not survive a fork either.
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    # An orphan would wait for work forever, holding the cache's lock.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
