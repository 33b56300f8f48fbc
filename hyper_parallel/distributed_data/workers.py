"""Jobs through a StatefulDataLoader's worker processes."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.errors import UserError
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, LoadJob, ReadJob

# A tensor crosses in shared memory and holds a file descriptor for as long as it lives; a small one is cheaper copied.
_COPIED_BYTES = 1 << 20


class _Copied(NamedTuple):
    array: np.ndarray


def _shrink(value: Any) -> Any:
    if type(value) is torch.Tensor and value.nbytes < _COPIED_BYTES and value.dtype != torch.bfloat16:
        return _Copied(value.numpy(force=True))
    return value


def _restore(value: Any) -> Any:
    return torch.from_numpy(value.array) if type(value) is _Copied else value


def _convert(batch: Any, function: Any) -> Any:
    return {key: function(value) for key, value in batch.items()} if type(batch) is dict else batch


class JobRunner:
    """The DataLoader's dataset: indexed by a job, it gives the job's result."""

    def __init__(self, reader: DatasetReader) -> None:
        self.reader = reader

    def __getitem__(self, job: ReadJob | LoadJob) -> Any:
        # Workers already fill the cores, and a tokenizer's thread pool does not survive a fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            if isinstance(job, LoadJob):
                return self.reader.load(job)
            return [built._replace(batch=_convert(built.batch, _shrink)) for built in self.reader.build(job)]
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
    if isinstance(result, list):
        return [built._replace(batch=_convert(built.batch, _restore)) for built in result]
    return result


def stop_workers(loader: StatefulDataLoader) -> None:
    iterator, loader._iterator = loader._iterator, None
    loader.sampler.jobs = ()
    if iterator is not None:
        iterator._shutdown_workers()
