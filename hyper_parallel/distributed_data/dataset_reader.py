"""Reading: jobs to micro-batches and records to samples, in this process or in workers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.dataset import TokenSpans
from hyper_parallel.data.errors import ConfigError, RecordError, check_bool, check_integer, suggest
from hyper_parallel.data.metadata import SampleInfo, SampleTable, measure_sample, measure_with
from hyper_parallel.data.mixture.fim import rearrange, rearrange_samples
from hyper_parallel.data.mixture.position import Fim
from hyper_parallel.distributed_data.data_constructor import as_constructor
from hyper_parallel.distributed_data.provenance import Addresses, add_provenance
from hyper_parallel.distributed_data.schema import Bins, MicroBatchPlan, TokenPayloads

OWNED_OPTIONS = (
    "batch_sampler",
    "batch_size",
    "collate_fn",
    "dataset",
    "drop_last",
    "generator",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "sampler",
    "shuffle",
)


@dataclass(frozen=True)
class WorkerOptions:
    """The DataLoader's worker options, checked."""

    num_workers: int = 0
    pin_memory: bool = False
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    in_order: bool = True
    dataloader_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_integer("dataloader.num_workers", self.num_workers, least=0)
        check_bool("dataloader.pin_memory", self.pin_memory)
        check_bool("dataloader.persistent_workers", self.persistent_workers)
        if self.prefetch_factor is not None:
            check_integer("dataloader.prefetch_factor", self.prefetch_factor)
        for name in ("prefetch_factor", "persistent_workers"):
            if getattr(self, name) and not self.num_workers:
                raise ConfigError(f"dataloader.{name} needs workers. Unset it, or raise dataloader.num_workers.")
        extra = {} if self.dataloader_kwargs is None else self.dataloader_kwargs
        if not isinstance(extra, Mapping):
            raise ConfigError(f"dataloader.dataloader_kwargs must be a mapping, not a {type(extra).__name__}.")
        if self.in_order is not True or extra.get("in_order", True) is not True:
            raise ConfigError("dataloader.in_order must be true: steps and resume depend on the order of batches.")
        if owned := [name for name in OWNED_OPTIONS if name in extra]:
            raise ConfigError(f"dataloader.dataloader_kwargs holds {', '.join(owned)}, which the loader sets itself.")
        known = inspect.signature(StatefulDataLoader).parameters
        for name in extra:
            if name not in known:
                raise ConfigError(f"dataloader.dataloader_kwargs.{name} is no DataLoader option.{suggest(name, known)}")

    def to_kwargs(self) -> dict[str, Any]:
        """As arguments of a `StatefulDataLoader`."""
        own = {name: value for name, value in vars(self).items() if name != "dataloader_kwargs"}
        # torchdata's snapshots serve its own state, which the loader replaces.
        return {"snapshot_every_n_steps": None, **(self.dataloader_kwargs or {}), **own}


class ReadJob(NamedTuple):
    """The rows of some of one rank's micro-batches, and for each of those the targets in its whole step.

    seq_len: that of the rows, where it may not be the reader's.
    num_samples: for each micro-batch, the samples or groups in its whole step.
    fim: that of each source which has one, by slot.
    """

    bins: Bins
    num_items: list[int]
    seq_len: int | None = None
    num_samples: Sequence[int] = ()
    fim: Mapping[int, Fim] = {}


class LoadJob(NamedTuple):
    """Records of the source `slot` to transform and measure."""

    slot: int
    items: Sequence[Any]


class Loaded(NamedTuple):
    """`counts` says how many of the samples each record gave."""

    samples: list[Any]
    table: SampleTable
    counts: list[int]
    errors: list[str]


class Built(NamedTuple):
    """A micro-batch, and what failed after planning and became padding."""

    batch: Any
    lost_samples: int = 0
    lost_tokens: int = 0


class DatasetReader:
    """Reads and builds one rank's jobs. It is all that a worker needs."""

    def __init__(
        self,
        dataset: Any,
        constructor: Any,
        *,
        seq_len: int,
        micro_batch_size: int,
        rank: int = 0,
        metadata_fn: Callable[[Any], SampleInfo | int] | None = None,
        provenance: bool = False,
    ) -> None:
        self.provenance = provenance
        self.dataset, self.constructor, self.metadata_fn = dataset, constructor, metadata_fn or measure_sample
        self.seq_len, self.micro_batch_size, self.rank = seq_len, micro_batch_size, rank
        declared = as_constructor(constructor)
        self.fields, self._takes_tokens = declared.sample_fields, declared.takes_tokens

    def source(self, slot: int) -> Any:
        """A blend's source, or the lone dataset."""
        return self.dataset.source(slot) if self.dataset.source_names else self.dataset

    def build(self, job: ReadJob, samples: Any = None, addresses: Addresses | None = None) -> Iterator[Built]:
        """Read once, from `samples` or else the dataset, and construct each micro-batch when it is asked for.

        addresses: of the samples that were read ahead of planning, for `provenance`.
        """
        samples = self.dataset if samples is None else samples
        row_starts, indices, starts, stops = job.bins[:4]
        as_tokens = self._takes_tokens and samples is self.dataset and samples.read_tokens is not None
        if not len(indices):
            read = TokenSpans(np.empty(0, np.uint16), np.zeros(1, np.int64)) if as_tokens else []
        else:
            read = (samples.read_tokens if as_tokens else samples.read)(indices, starts, job.bins.read_stops)
            if job.bins.fim_seeds is not None:
                read = (rearrange if as_tokens else rearrange_samples)(read, indices, job.bins.fim_seeds, job.fim)
        rows, seq_len = self.micro_batch_size, job.seq_len or self.seq_len
        constructor = self.constructor if seq_len == self.seq_len else as_constructor(self.constructor).resized(seq_len)
        edges = row_starts[::rows].tolist()
        own_rows = row_starts[rows * np.arange(len(job.num_items))[:, None] + np.arange(rows + 1)]
        own_rows -= own_rows[:, :1]
        for number, num_items in enumerate(job.num_items):
            first, stop = edges[number], edges[number + 1]
            plan = MicroBatchPlan(
                own_rows[number], indices[first:stop], starts[first:stop], stops[first:stop], seq_len, self.rank
            )
            if isinstance(read, TokenSpans):
                spans = TokenSpans(read.tokens, read.offsets[first : stop + 1], read.mask)
                built = Built(constructor.construct(plan, TokenPayloads(plan, spans)))
            else:
                built, plan = self._construct(constructor, plan, read[first:stop])
            if self.provenance:
                add_provenance(built.batch, plan, addresses or {})
            if type(built.batch) is dict or isinstance(built.batch, MutableMapping):
                built.batch["num_items_in_batch"] = torch.from_numpy(np.array(num_items, np.int64))
                if self.dataset.has_pairs and job.num_samples:
                    built.batch["num_pairs_in_batch"] = torch.tensor(job.num_samples[number])
            yield built

    def _construct(
        self, constructor: Any, plan: MicroBatchPlan, payloads: Sequence[Any]
    ) -> tuple[Built, MicroBatchPlan]:
        """The micro-batch, and its plan without the samples that failed."""
        lost = np.array([payload is None for payload in payloads], bool)
        lost_tokens = int((plan.stops - plan.starts)[lost].sum())
        if lost.any():
            row_starts = np.concatenate([[0], np.cumsum(~lost)])[plan.row_starts]
            kept = (column[~lost] for column in (plan.indices, plan.starts, plan.stops))
            plan = MicroBatchPlan(row_starts, *kept, plan.seq_len, self.rank)  # type: ignore[call-arg]
            payloads = [payload for payload in payloads if payload is not None]
        by_key = {plan.key(slot): payload for slot, payload in enumerate(payloads)}
        return Built(constructor.construct(list(plan), by_key), int(lost.sum()), lost_tokens), plan

    def load(self, job: LoadJob) -> Loaded:
        """Transform and measure records, for the exchange route."""
        source = self.source(job.slot)
        samples, infos, counts, errors = [], [], [], []
        for item, loaded in zip(job.items, source.load(job.items), strict=True):
            if not isinstance(loaded, Exception):
                try:
                    infos += [self.measure(sample) for sample in loaded]
                except RecordError as error:
                    loaded = RecordError(f"{source.origin(item)}: {error}")
            if isinstance(loaded, Exception):
                errors.append(str(loaded))
                loaded = []
            samples += loaded
            counts.append(len(loaded))
        return Loaded(samples, SampleTable.of(infos), counts, errors)

    def measure(self, sample: Any) -> SampleInfo:
        """What the planner is told of a sample."""
        return measure_with(self.metadata_fn, sample)
