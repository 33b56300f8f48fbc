"""The loader: it owns the cursor, which moves only when a micro-batch is delivered."""

import atexit
import threading
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from hyper_parallel.data.dataset import Dataset, Origin, RowLimits
from hyper_parallel.data.errors import ConfigError, OversizedError, StateError, check_bool, check_integer
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.logger import logger
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.data.mixture.position import PhaseSettings
from hyper_parallel.data.mixture.weights import Weight
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.agreement import Agreement, WeightAgreement
from hyper_parallel.distributed_data.data_constructor import Constructor, PackingDataConstructor, as_constructor
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, WorkerOptions
from hyper_parallel.distributed_data.device import Staged, resolve_device, to_device
from hyper_parallel.distributed_data.iteration import Iteration, Step, check_options
from hyper_parallel.distributed_data.peers import Peers
from hyper_parallel.distributed_data.phases import open_sources, read_phases, read_steps
from hyper_parallel.distributed_data.pipeline import (
    DirectPipeline,
    ExchangePipeline,
    JobFeed,
    JobRunner,
    Pipeline,
    RelayPipeline,
    run_jobs,
    stop_workers,
    unchanged,
)
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.provenance import origins_of
from hyper_parallel.distributed_data.rank_jobs import BatchPosition, RankJobs
from hyper_parallel.distributed_data.route import Route
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.stats import Stats
from hyper_parallel.distributed_data.store_reader import StoreReader, shared_reading
from hyper_parallel.distributed_data.topology import Topology, find_topology

_INTERRUPTED = "The loader was closed, moved or iterated anew. Start a new iteration."


class PackingDataLoader(StatefulDataLoader):
    """Yields one rank's micro-batches. An iteration goes on from the cursor to the end of its epoch.

    `hp.build_dataloader` makes one from a config. Without Hydra:

    ```python
    samples = [{"input_ids": list(range(length))} for length in (5, 3, 4, 2)]
    constructor = build_constructor(FieldPacker(), RowCollator(), seq_len=8, dataset=samples)
    loader = PackingDataLoader(
        samples, planner=Planner(seq_len=8), constructor=constructor, get_batch=GetBatch(), global_batch_size=2
    )
    ```

    `dataset` is a `Dataset`, or any map-style dataset of samples. That may have a `lengths` array, which puts it on the
    direct route, and a `fingerprint()` to replace the default one, which reads eight samples. With both `lengths` and
    labels, each rank reads a whole step to count its targets, and a sample with none is packed all the same; a
    `MeasuredDataset` can count them cheaply. Within a process, no two of its samples are read at once.

    On the exchange route, `metadata_fn` gives the length or `SampleInfo` of a sample of any shape.
    With no `constructor`, a micro-batch is a tuple of rows, each a tuple of samples.
    With `restart`, for evaluation, every iteration starts from the beginning.
    Ranks come from `topology`, or `dp_rank` and `dp_size`, or else torch.distributed.
    The other options are the config's keys of the same names.

    The loader has the dataset as `source`, its sources' names as `source_names`, and the job's counts as `stats`.
    """

    # Accelerate's `prepare` then returns the loader as it is, and its `save_state` and `load_state` include it.
    _is_accelerate_prepared = use_stateful_dataloader = True

    def __init__(
        self,
        dataset: Any,
        *,
        planner: Planner | None = None,
        sampler: Sampler | None = None,
        constructor: Any = None,
        get_batch: Callable[[Any], Any] | None = None,
        metadata_fn: Callable[[Any], Any] | None = None,
        global_batch_size: int = 24,
        micro_batch_size: int = 1,
        drop_last: bool = False,
        skip_steps: Collection[Any] = (),
        phases: Sequence[Any] = (),
        provenance: bool = False,
        restart: bool = False,
        topology: Topology | None = None,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        device: Any = "auto",
        use_background_prefetcher: bool = False,
        prefetch_batches: int = 8,
        exchange_timeout: float = 600,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        options = WorkerOptions(
            num_workers, pin_memory, prefetch_factor, persistent_workers, in_order, dataloader_kwargs
        )
        check_options(drop_last, use_background_prefetcher, prefetch_batches, exchange_timeout, device)
        planner, sampler = planner or Planner(), sampler or Sampler()
        constructor = constructor or PackingDataConstructor(seq_len=planner.seq_len)
        self.source = as_dataset(dataset)
        planner = _validate_components(self.source, sampler, planner, as_constructor(constructor), phases, provenance)
        self.topology = ranks = topology or find_topology(dp_rank=dp_rank, dp_size=dp_size)
        self.dp_rank, self.dp_size = ranks.dp_rank, ranks.dp_size
        self.cp_rank, self.cp_size = ranks.cp_rank, ranks.cp_size
        self.schedule = Schedule(
            self.source,
            sampler,
            planner,
            global_batch_size=global_batch_size,
            micro_batch_size=micro_batch_size,
            dp_size=ranks.dp_size,
            drop_last=drop_last or (not restart and self.source.drop_last),
            phases=phases,
        )
        if metadata_fn is not None and not self.schedule.exchanges:
            logger.warning("dataloader.metadata_fn has no effect, because the dataset gives its own lengths.")
        self.micro_batch_size, self.source_names = self.schedule.micro_batch_size, self.schedule.order.mixture.names
        self.reader = DatasetReader(
            self.source,
            constructor,
            seq_len=planner.seq_len,
            micro_batch_size=self.micro_batch_size,
            rank=ranks.dp_rank,
            metadata_fn=metadata_fn,
            provenance=provenance,
        )
        self.stats = Stats(blend=self.source if self.source.source_names else None)
        self.restart, self.device, self.exchange_timeout = restart, device, exchange_timeout
        self.use_background_prefetcher, self.prefetch_batches = use_background_prefetcher, prefetch_batches
        self._get_batch = get_batch
        self._place: Cursor | BatchPosition = self.schedule.order.start()
        self._length: tuple[int, int] | None = None
        self._iteration: Iteration | None = None
        self._peers: Peers | None = None
        # What reads a store in blocks, and the sources' readers that it was opened for.
        self._store_reader: StoreReader | None = None
        self._block_sources: list[Any] = []
        self._staged: Staged | None = None
        self._agreement = Agreement(ranks)
        self._weight_agreement = WeightAgreement(self._agreement, exchange_timeout)
        # Where the cursor stood before `set_weights`, until the iteration has taken the new weights up.
        self._reweighed_at: Cursor | BatchPosition | None = None
        self.skip_steps = skip_steps

        generator = torch.Generator().manual_seed(derive_seed(sampler.seed, "workers", ranks.dp_rank))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*set_vital.*")
            super().__init__(
                JobRunner(self.reader),
                batch_size=None,
                sampler=JobFeed(),
                collate_fn=unchanged,
                generator=generator,
                **options.to_kwargs(),
            )

    @property
    def cp_group(self) -> Any:
        """The context ranks' process group for `prepare_model`, or None without `parallel.cp`. Each must read it."""
        return self.topology.cp_group()

    @property
    def cursor(self) -> Cursor:
        """The place after the last micro-batch that was delivered, for `rewind`."""
        place = self._place
        return place.block.cursor(place.steps, place.micro_batch) if isinstance(place, BatchPosition) else place

    @property
    def epoch(self) -> int:
        """The epoch, from 0, that the next micro-batch belongs to."""
        return self.cursor.epoch

    @property
    def step(self) -> int:
        """Steps finished over all epochs, skipped ones included: after a step's last micro-batch, its number."""
        return self.cursor.step

    @property
    def tokens_seen(self) -> dict[str, int] | None:
        """Each source's real tokens in the finished steps. None in a run that began before states counted them."""
        return self.schedule.order.tokens_by_name(self.cursor)

    @property
    def has_run_out(self) -> bool:
        """Whether every source has reached its `max_passes` or `max_tokens`. Iterating then raises."""
        return self.schedule.order.has_run_out(self.cursor)

    @property
    def seq_len(self) -> int:
        """The length of a row in the coming step."""
        return self._settings.seq_len

    @property
    def global_batch_size(self) -> int:
        """The rows in the coming step, over all ranks. Only a phase or a resume changes it."""
        return self._settings.global_batch_size

    @property
    def _settings(self) -> PhaseSettings:
        phases = self.schedule.order.phase_schedule
        return phases.at(self.cursor.total if len(phases.starts) > 1 else 0)

    @property
    def micro_batches_per_step(self) -> int:
        """This rank's micro-batches in the coming step."""
        return self.schedule.micro_batches_of(self.global_batch_size)

    def origins(self, batch: Any) -> list[Origin]:
        """Where each sample of a micro-batch came from. It needs `provenance`, and never communicates."""
        return origins_of(batch, self.source, self.source_names)

    @property
    def skip_steps(self) -> frozenset[int]:
        """Steps, numbered from 1, that are passed over unread. Setting it ends an iteration that is under way."""
        return self._skip_steps

    @skip_steps.setter
    def skip_steps(self, steps: Collection[Any]) -> None:
        skipped = read_steps(steps)
        self._move_to(self.cursor)
        self._skip_steps = skipped

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. With the current one it does nothing."""
        check_integer("epoch", epoch, least=0)
        if epoch != self.epoch and not self.restart:
            self._move_to(self.schedule.order.start(int(epoch), self.cursor))

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the coming step under the weights, by name. They add up to 1."""
        return self.schedule.order.shares_by_name(self.cursor)

    def set_weights(self, weights: Mapping[str, Weight]) -> None:
        """Give sources of a blend these weights from the next step on. The others keep theirs.

        Call it between steps, on every rank, and with the same values; otherwise the next step raises `ConfigError`.
        An iteration that is under way goes on. The state keeps the weights, which hold until a later phase sets
        them, or until a resume under other configured weights.
        """
        order, cursor = self.schedule.order, self.cursor
        if self.restart or not self.source.source_names:
            raise ConfigError("set_weights needs the training loader of data=blend, with weights for its sources.")
        if cursor.micro_batch:
            raise ConfigError(
                f"set_weights was called after {cursor.micro_batch} of a step's {self.micro_batches_per_step} "
                "micro-batches. Call it between steps."
            )
        run_weights = order.weights_in(order.mixture)
        reweighed = cursor._replace(reweighing=run_weights.after_call(cursor.reweighing, cursor.total, weights))
        if closed := run_weights.closed_sources(reweighed.reweighing, cursor.total):
            if self._iteration is not None:
                self._iteration.stop(None)
            stop_workers(self)  # they would lack the source
            self._plan_anew(cursor, in_background=False)
            order.open_more(closed)
        if order.settings_at(reweighed) != order.settings_at(cursor):
            # Workers are forked by the caller's thread, and every rank must begin the same exchanges.
            has_workers = not self.num_workers or self._iterator is not None
            relays = self._store_reader is not None and self._store_reader.relays
            self._plan_anew(reweighed, in_background=has_workers and not (self.schedule.exchanges or relays or closed))

    def _plan_anew(self, cursor: Cursor, in_background: bool) -> None:
        """Move to a cursor at the same step, and let an iteration go on from it."""
        self._reweighed_at = self._reweighed_at or self._place
        self._place, self._length = cursor, None
        if (iteration := self._iteration) is not None:
            is_over = isinstance(self._reweighed_at, BatchPosition) and self._reweighed_at.ends_epoch
            reopen = partial(self._open_pipeline, cursor, iteration.pipeline.route)
            iteration.restart(reopen, in_background and not is_over)

    def _take_up_weights(self) -> bool:
        """Take back the counts that the new plan brings again. Returns whether the epoch had ended before the call."""
        place, self._reweighed_at, order = self._reweighed_at, None, self.schedule.order
        if not isinstance(place, BatchPosition):
            return False
        before = place.block.cursor(place.steps)
        # Where a phase has just begun, its block has done that.
        if order.settings_at(before).keeps_rows_of(before.history[-1].settings):
            is_redrawn = not order.settings_at(self.cursor).keeps_rows_of(before.history[-1].settings)
            self.stats.add(place.block.counted_ahead(place.steps, is_redrawn).negated())
        return place.ends_epoch

    def limit_samples(self, context: int) -> None:
        """Make a chat oversized if it is longer than a model's context. A `seq_len` or a begun run keeps its limit."""
        if not (self.step or self.cursor.micro_batch):
            self._move_to(self.cursor)
            self.schedule.order.limit_samples(context)

    def rewind(self, cursor: Cursor) -> None:
        """Go back to an earlier `cursor`, as to the start of a step that could not be finished."""
        self._move_to(cursor)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, flat and always with the same keys, and the same on every rank. It never communicates.

        It holds the place in the current window, with a bit for each of that window's pieces; each source's tokens; a
        history of changes; and about 20 characters for each shard. An epoch ends with its last micro-batch, so a state
        from there resumes into a full next epoch. If its last step is skipped, it ends with the iteration.
        """
        return self.schedule.order.state(self.cursor).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of any release, or raise a `StateError` that names what cannot be resumed."""
        self._end_iteration()
        simulator, order = Simulator(self), self.schedule.order
        kept_earlier_defaults = order.keeps_earlier_defaults
        try:
            self._move_to(order.resume(simulator.open_state(state_dict)))
        except StateError:
            simulator.use_defaults(kept_earlier_defaults)
            raise
        stop_workers(self)  # a blend may have opened a source that they lack

    def fingerprints(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return self.schedule.order.fingerprints(self.cursor)

    def get_batch(self, batch: Any) -> Any:
        """`(model_inputs, loss_inputs)`: on the device, shifted, and sliced for this context rank."""
        if self._get_batch is None:
            raise ConfigError("This loader has no get_batch. Set dataloader.get_batch, or pass get_batch=GetBatch().")
        return self._get_batch(to_device(batch, resolve_device(self.device), self._staged))

    def close(self) -> None:
        """End threads, workers and connections. The cursor stays, and a new iteration starts them again."""
        self._end_iteration()
        stop_workers(self)
        if self._peers is not None:
            self._peers.close()
        self.source.close()

    def __enter__(self) -> "PackingDataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The micro-batches in the whole current epoch. The first call plans the rest of it, unless that is cached."""
        if self.schedule.exchanges:
            raise TypeError("This loader has no length, because its samples are measured only as they are read.")
        cursor = self.schedule.order.start() if self.restart else self.cursor
        if self._length is None or self._length[0] != cursor.epoch:
            try:
                self._length = cursor.epoch, Simulator(self).count_micro_batches(cursor, self._skip_steps)
            except OversizedError:
                if cursor.step:
                    raise
                # Trainers ask before they load a state, which may be of a run that cuts. Iterating refuses.
                with self.schedule.order.cutting():
                    self._length = cursor.epoch, Simulator(self).count_micro_batches(cursor, self._skip_steps)
        return self._length[1]

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def steps(self) -> Iterator[Step]:
        """An iteration, a step at a time. A step that the caller leaves the loop before touching is not delivered."""
        batches = self._iterate(announce=True)  # it ends when neither this nor an unfinished step holds it
        for sizes in batches:
            yield (step := Step(batches, *sizes))
            step[-1]

    def _iterate(self, announce: bool = False) -> Generator[Any, None, None]:
        """With `announce`, each step's sizes, as `Step` takes them, come before its micro-batches."""
        self._end_iteration()
        self.schedule.order.check_recipe()  # a held-out split may take up the training loader's reading here
        self.schedule.order.mixture.raise_refusals()
        if self.restart:
            self._place = self.schedule.order.start()
        else:
            self.schedule.order.mixture.identify_raw_files()
        if self._agreement.is_due:
            place = {"the epoch": self.epoch, "the step": self.step, "the micro-batch": self.cursor.micro_batch}
            reading = {} if self.restart else shared_reading(self.schedule, self.topology)
            skipped = {"train.skip_steps": sorted(self._skip_steps)}
            self._agreement.compare({**self.fingerprints(), **place, **skipped, **reading})
        self._take_up_weights()
        # A blend's ranks tell each other of every step, so that one which has not set the weights is found out.
        tells_steps = len(self.source_names) > 1 and not self.restart and self._agreement.has_neighbours
        if tells_steps:
            self._weight_agreement.check(self.cursor)
        depth = self.prefetch_batches if self.use_background_prefetcher else 0
        device = resolve_device(self.device)
        self._iteration = iteration = Iteration(self._open_pipeline(self.cursor), device, depth, self.pin_memory)
        # Threads that are still at work when the interpreter exits would be cut off inside compiled code.
        atexit.register(self._end_iteration)
        block, failure, begins_step, is_announced, deliveries = None, None, True, False, iter(iteration)
        own: Any = vars(self)  # the DataLoader's __setattr__ would take a tenth of a small micro-batch's time
        try:
            while True:
                if self._reweighed_at is not None:
                    if self._take_up_weights() and not is_announced:
                        break
                    if tells_steps:
                        self._weight_agreement.check(self.cursor)
                    deliveries = iter(iteration)
                if (delivery := next(deliveries, None)) is None:  # another thread has closed the loader
                    break
                built, position, own["_staged"] = delivery
                if announce and begins_step and built is not None and not is_announced:
                    is_announced = True
                    rows, seq_len = position.block.batch_size, position.block.seq_len
                    yield self.schedule.micro_batches_of(rows) - self.cursor.micro_batch, rows, seq_len
                    if self._iteration is not iteration:
                        raise RuntimeError(_INTERRUPTED)
                    if self._reweighed_at is not None:
                        continue
                if tells_steps and begins_step and built is not None:
                    self._weight_agreement.tell(self.cursor)
                own["_place"], begins_step = position, position.totals is not None
                if built is None:
                    self.stats.add(iteration.pipeline.rank_jobs.leftover())
                    if not is_announced:
                        break
                    # New weights have ended the epoch, so the step that was announced is the next one's first.
                    self._plan_anew(self.cursor, in_background=False)
                    continue
                is_announced = False
                if position.block is not block and iteration.pipeline.delivered(position):
                    block = position.block
                self.stats.lost_samples += built.lost_samples
                self.stats.lost_tokens += built.lost_tokens
                if position.totals is not None:
                    position.totals.add_to(self.stats, position.block.batch_size)
                yield built.batch
                if self._iteration is not iteration:
                    if position.ends_epoch:
                        break
                    raise RuntimeError(_INTERRUPTED)
        except Exception as error:
            failure = error
            raise
        finally:
            # The garbage collector may get here in one of the threads that are to be joined. They are then left
            # for the next iteration, `close` or the exit to end.
            if self._iteration is iteration and not threading.current_thread().name.startswith("hyper_parallel-"):
                self._end_iteration(failure)

    def _open_pipeline(self, cursor: Cursor, earlier: Route | None = None) -> Pipeline:
        """`earlier` is the route of a pipeline that this one replaces, with the samples that it has read."""
        schedule, reader = self.schedule, self.reader
        jobs = RankJobs(schedule, self.source, self.dp_rank, self._skip_steps)
        workers = partial(run_jobs, self) if self.num_workers else None
        route = earlier if earlier is not None and earlier.exchanges == schedule.exchanges else None
        earlier_peers, sources = self._peers, list(schedule.order.mixture.readers.values())
        if sources != self._block_sources and not self.restart:
            self._store_reader = StoreReader.open(schedule, cursor, self.topology, self._connect)
            self._block_sources = sources
        blocks = self._store_reader
        if not schedule.exchanges:
            route = route or Route(schedule, reader)
            if blocks is None or not blocks.relays:
                return DirectPipeline(cursor, jobs, reader, route, workers, blocks)
            return RelayPipeline(cursor, jobs, reader, route, self._connect(), self.topology, store_reader=blocks)
        if (peers := self._connect()) is not earlier_peers:
            route = None
        if workers is not None and (route is None or self._iterator is None):
            workers(())  # fork them before there are threads
        route = route or Route(schedule, reader, peers, workers, self.num_workers)
        return ExchangePipeline(cursor, jobs, reader, route, peers, self.topology, earlier is not None, blocks)

    def _connect(self) -> Peers:
        if self._peers is None or not self._peers.usable:
            self._peers = Peers(self.topology.peers, self.exchange_timeout)
        return self._peers

    def _move_to(self, cursor: Cursor) -> None:
        self._end_iteration()
        self._place, self._length, self._reweighed_at = cursor, None, None

    def _end_iteration(self, failure: BaseException | None = None) -> None:
        iteration, self._iteration = self._iteration, None
        if iteration is not None:
            atexit.unregister(self._end_iteration)
            self._agreement.withdraw()
            iteration.stop(failure)
            if failure is not None or not self.persistent_workers:
                stop_workers(self)


def _validate_components(
    dataset: Dataset,
    sampler: Sampler,
    planner: Planner,
    constructor: Constructor,
    phases: Sequence[Any],
    provenance: bool,
) -> Planner:
    """Refuse parts that disagree, and tell the dataset how its samples will be cut. Returns the planner for it."""
    phases = read_phases(phases)
    open_sources(dataset, phases)
    planner = planner.for_groups() if dataset.has_groups or dataset.has_pairs else planner
    if constructor.seq_len not in (None, planner.seq_len):
        raise ConfigError(f"The constructor's seq_len={constructor.seq_len} is not the planner's {planner.seq_len}.")
    if planner.pad == "longest" and not constructor.pads_to_longest:
        raise ConfigError(
            "packing.pad=longest needs the built-in dataloader.pack_fn, collate_fn and constructor, built with "
            "pad=longest, and not data=gpt. Unset it."
        )
    for is_needed, is_there, cause in (
        (planner.share_prefixes, constructor.shares_prefixes, "packing.share_prefixes=true needs"),
        (planner.takes_groups, constructor.takes_groups, "Pairs and groups of turns need"),
    ):
        if is_needed and not is_there:
            raise ConfigError(f"{cause} the built-in dataloader.pack_fn, collate_fn and constructor, and not data=gpt.")
    check_bool("dataloader.provenance", provenance)
    if provenance and dataset.gives_rows:
        raise ConfigError("A row of data=gpt is one sample of many documents. Set dataloader.provenance=false.")
    dataset.check_loader(sampler, planner, constructor)
    lengths = [phase.seq_len for phase in phases if phase.seq_len]
    for length in lengths:
        planner.check_row_length(length)
    shortest = min([planner.seq_len, *lengths])
    whole_tokens = 0 if planner.strategy == "concat" else shortest
    dataset.row_limits = RowLimits(constructor.sample_fields, whole_tokens, planner.max_patches is not None)
    dataset.fit_rows(dataset.row_limits)
    return planner
