"""Processes that start warm. A new Python takes several seconds to import torch and transformers.

They are forked from multiprocessing's fork server, which has imported `tests.preload` and has run no test.
"""

import multiprocessing
import os
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_CONTEXT = multiprocessing.get_context("forkserver")


def start(function, *args):
    """A process that calls `function(*args)` with the caller's environment and working folder."""
    _CONTEXT.set_forkserver_preload(["tests.preload"])
    with chdir(ROOT):  # where the server finds the `tests` package
        forkserver.ensure_running()
    process = _CONTEXT.Process(target=_call, args=(dict(os.environ), function, args))
    process.start()
    return process


def _call(environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    function(*args)
