"""Another job, for tests of locks: a process that does something and then waits to be killed."""

import multiprocessing
from contextlib import contextmanager

from tests import warm


def _run_and_wait(code, pipe):
    kept = {}
    exec(code, kept)
    pipe.send("ready")
    pipe.recv()


@contextmanager
def other_process(code):
    """`code` has run when the block begins, and its process is killed when the block ends."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = warm.start(_run_and_wait, code, theirs)
    try:
        assert ours.recv() == "ready"
        yield
    finally:
        process.kill()
        process.join()
