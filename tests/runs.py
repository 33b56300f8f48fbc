"""Training runs for tests: in this process, or as a real command."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.tasks.cli import run_job

ROOT = Path(__file__).resolve().parents[1]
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
        if self.fails:
            raise DataError("row 17 of a.jsonl is unusable.")
        return self.layers(input_ids)


def train(folder, *overrides):
    return run_job(hp.compose_config([*SMALL, *overrides]), folder)


def read_metrics(folder, name=None):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("\n")]
    return rows if name is None else [row[name] for row in rows]


@contextmanager
def command(cwd, *arguments, torchrun=()):
    """train.py in a session of its own. Whatever is left of it afterwards is killed."""
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = [*launcher, "--local-addr=127.0.0.1", *torchrun] if torchrun else []
    process = psutil.Popen(
        [sys.executable, *launcher, str(ROOT / "train.py"), *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()
        process.stdout.close()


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
