"""Real Gloo processes, forked from a server that has already imported what they need."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

from tests import warm


def _run_rank(function, args, rank, size, store, pipe):
    import torch.distributed as dist

    multiprocessing.set_start_method("fork", force=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    # Stay until every rank has answered: leaving early would break a peer's last collective.
    pipe.recv()


def run_ranks(size, function, *args, timeout=180, may_die=()):
    """Each rank's `function(*args)`. The function is at a module's top level, and returns plain values or arrays."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes, results = [], [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            processes.append(warm.start(_run_rank, function, args, rank, size, f"{folder}/s", theirs))
            theirs.close()
            pipes.append(ours)
        try:
            for rank, pipe in enumerate(pipes):
                if rank in may_die:
                    results.append(None)
                    continue
                assert pipe.poll(timeout), f"rank {rank} did not finish in {timeout} s"
                succeeded, result = pipe.recv()
                assert succeeded, f"rank {rank} failed:\n{result}"
                results.append(result)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return results
