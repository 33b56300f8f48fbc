"""Another job, for tests of locks: a process that does something and then waits to be killed."""

import subprocess
import sys
from contextlib import contextmanager

from tests.runs import ROOT


@contextmanager
def other_process(code):
    """`code` has run when the block begins, and its process is killed when the block ends."""
    command = [sys.executable, "-c", f"{code}\nprint('ready', flush=True)\ninput()"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield
        finally:
            process.kill()
