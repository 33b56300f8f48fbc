"""Training runs for tests: in this process, or as a real command."""

import json
import multiprocessing
import os
import runpy
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed.run

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.tasks.cli import run_job
from tests import warm
from tests.warm import ROOT

# An epoch has about seven steps, and its last one holds empty rows.
SMALL = [
    "data=dummy",
    "data.num_samples=70",
    "data.min_length=3",
    "data.max_length=30",
    "data.vocab_size=64",
    "packing.seq_len=32",
    "packing.window=20",
    "dataloader.global_batch_size=6",
    "train.hash_rows=true",
]
# Spares a new process the import of transformers.
BIGRAM = ["model=none", "model._target_=tests.runs.Bigram"]


class Bigram(torch.nn.Module):
    def __init__(self, dataset, seed, dropout=0.0, failing_rank=None):
        super().__init__()
        torch.manual_seed(seed)
        size = dataset.vocab_size
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(size, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, size)
        )
        self.fails = failing_rank is not None and failing_rank == int(os.environ.get("RANK", 0))

    def forward(self, input_ids, **_):
        if self.fails and torch.is_grad_enabled():  # the proof runs with no gradient
            raise DataError("row 17 of a.jsonl is unusable.")
        return self.layers(input_ids)


def train(folder, *overrides):
    return run_job(hp.compose_config([*SMALL, *overrides]), folder)


def read_metrics(folder, name=None):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("\n")]
    return rows if name is None else [row[name] for row in rows]


class Command(psutil.Process):
    """A warm process that runs train.py, with the parts of `Popen` that tests use."""

    def __init__(self, *arguments):
        self._output, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            self._process = warm.start(_run_train_py, theirs, *arguments)
        super().__init__(self._process.pid)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout=240):
        printed, deadline = b"", time.monotonic() + timeout
        while True:
            assert self._output.poll(deadline - time.monotonic()), f"It did not end, and printed:\n{printed.decode()}"
            if not (more := os.read(self._output.fileno(), 2**16)):
                self._process.join()
                return printed.decode(), None
            printed += more

    def close(self):
        with suppress(psutil.NoSuchProcess):
            for member in [*self.children(recursive=True), self]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self._process.join()
        self._output.close()


def _run_train_py(output, cwd, arguments, torchrun, fresh):
    os.setsid()
    os.chdir(cwd)
    os.environ.update(PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo")
    for number in (1, 2):
        os.dup2(output.fileno(), number)
    output.close()
    sys.argv = [str(ROOT / "train.py"), *arguments]
    if torchrun:
        options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *torchrun]
        options += [] if fresh else ["--start-method=fork", "--run-path"]
        torch.distributed.run.main([*options, *sys.argv])
    elif fresh:
        os.execv(sys.executable, [sys.executable, *sys.argv])
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def command(cwd, *arguments, torchrun=(), fresh=False):
    """train.py in a session of its own. Whatever is left of it after the `with` block is killed.

    It is forked warm, as are torchrun's ranks. With `fresh` they are new Pythons, which take several seconds each.
    """
    return closing(Command(cwd, list(map(str, arguments)), torchrun, fresh))


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
