"""Jobs through a StatefulDataLoader's worker processes."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.errors import UserError
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, LoadJob, ReadJob

# A tensor crosses in shared memory and holds a file descriptor for as long as it lives; a small one is cheaper copied.
_COPIED_BYTES = 1 << 20


def _reduce(tensor: torch.Tensor, shared_from: float) -> Any:
    if tensor.layout != torch.strided or tensor.nbytes >= shared_from:
        return reduce_tensor(tensor)
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy(force=True)
    return _rebuild, (data, tensor.dtype, tuple(tensor.shape))


def _rebuild(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)


class JobRunner:
    """The DataLoader's dataset: indexed by a job, it gives the job's result."""

    def __init__(self, reader: DatasetReader) -> None:
        self.reader = reader

    def __getitem__(self, job: ReadJob | LoadJob) -> Any:
        # Workers already fill the cores, and a tokenizer's thread pool does not survive a fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        # For this worker's results, wherever a tensor lies in them. A window's samples all live at once, so none of
        # theirs is shared.
        shared_from = math.inf if isinstance(job, LoadJob) else _COPIED_BYTES
        ForkingPickler.register(torch.Tensor, partial(_reduce, shared_from=shared_from))
        try:
            return self.reader.load(job) if isinstance(job, LoadJob) else list(self.reader.build(job))
        except UserError as error:
            # Raised here, the DataLoader would bury the message in a traceback.
            return error


class JobFeed:
    """The DataLoader's sampler: the jobs that were last handed to it."""

    def __init__(self) -> None:
        self.jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


def unchanged(result: Any) -> Any:
    return result


def run_jobs(loader: StatefulDataLoader, jobs: Iterable[Any]) -> Iterator[Any]:
    """Start the loader's workers on `jobs` at once, and give their results in order."""
    loader.sampler.jobs = jobs
    # Workers outlive a run of jobs, since the exchange route has one for each window; `stop_workers` ends them.
    # The DataLoader forbids assigning this option, hence `vars`.
    persistent, vars(loader)["persistent_workers"] = loader.persistent_workers, True
    try:
        return map(_unwrap, StatefulDataLoader.__iter__(loader))
    finally:
        vars(loader)["persistent_workers"] = persistent


def _unwrap(result: Any) -> Any:
    if isinstance(result, UserError):
        raise result
    return result


def stop_workers(loader: StatefulDataLoader) -> None:
    iterator, loader._iterator = loader._iterator, None
    loader.sampler.jobs = ()
    if iterator is not None:
        iterator._shutdown_workers()
