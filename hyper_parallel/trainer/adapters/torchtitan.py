"""Our loader as a dataloader of torchtitan 0.3."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.components.dataloader import BaseDataLoader

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.vocabulary import Vocabulary
from hyper_parallel.trainer.build import build_dataloader, compose_config
from hyper_parallel.trainer.feed import StepFeed, check_even_steps, over_epochs, plain_inputs


class PackedDataLoader(BaseDataLoader):
    """Whole rows, whose `positions` restart at each sample: torchtitan makes its document masks and slices from them.

    Its state is the same on every rank, so a checkpoint resumes on any number of them.

    The `Trainer` that builds it follows a phase's `global_batch_size`. At a phase of another `seq_len` it saves a
    checkpoint and stops, and the log gives the flags with which the same command goes on.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The row length, the micro-batch size and the ranks come from torchtitan, and any other setting from here."""

        # Not a list, which torchtitan's command line would split at every comma.
        overrides: Sequence[str] = field(default_factory=list)
        """hyper_parallel's settings, such as data=indexed data.path=corpus/web."""

        config_dir: str | None = None
        """A folder of your own choices for them."""

        split: str = "train"

        global_batch_size: int = -1
        """Unset: training.global_batch_size, which it must equal. For the validator, a micro-batch a rank."""

        first_seq_len: int = -1
        """The row length before any phase, for a run that has gone on with a phase's. Unset: training.seq_len."""

        infinite: bool = True
        """Go on after the end of an epoch. The validator sets it."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        seq_len: int,
        local_batch_size: int,
        tokenizer: Any = None,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        if config.dataset or config.dataset_path:
            raise ConfigError("PackedDataLoader does not read dataset or dataset_path. Put data.path in its overrides.")
        trainer, rows = _building_trainer(), local_batch_size * dp_world_size
        if trainer is not None:
            rows *= trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
            if config.global_batch_size > 0 and config.global_batch_size != rows:
                raise ConfigError(
                    f"dataloader.global_batch_size={config.global_batch_size}, and a step of torchtitan has {rows} "
                    "rows. Leave it out, and set training.global_batch_size."
                )
        elif config.global_batch_size > 0:
            rows = config.global_batch_size
        first_seq_len = config.first_seq_len if config.first_seq_len > 0 else seq_len
        taken = {
            "packing.seq_len": (first_seq_len, "training.seq_len"),
            "dataloader.micro_batch_size": (local_batch_size, "training.local_batch_size"),
            "dataloader.global_batch_size": (rows, "training.global_batch_size"),
            "parallel.cp": (1, "parallelism.context_parallel_degree"),
        }
        # torchtitan counts a step's targets on the CPU, and then moves each micro-batch itself.
        defaults = ["dataloader.device=cpu", *(f"{name}={value}" for name, (value, _) in taken.items())]
        # The validator's overrides may be the training loader's, whose packing.seq_len a phase has left behind.
        last = [] if config.split == "train" else [f"packing.seq_len={first_seq_len}"]
        cfg = compose_config([*defaults, *config.overrides, *last], config.config_dir)
        for name, (value, source) in taken.items():
            section, key = name.split(".")
            if cfg[section][key] != value:
                raise ConfigError(f"Leave {name}={cfg[section][key]} out of the overrides. torchtitan takes {source}.")
        self.infinite, self.seq_len = config.infinite, seq_len
        self.loader = loader = build_dataloader(cfg, config.split, **_ranks(dp_rank, dp_world_size))
        self._trainer, self._feed = trainer, StepFeed(loader, None if config.infinite else 1)
        if trainer is not None:
            _check_phases(loader, trainer)
            # torchtitan asks this before each step, and has no other hook between two.
            self._has_steps_left, trainer.should_continue_training = trainer.should_continue_training, self._begin_step
            self._has_trained = False
        else:
            check_even_steps(loader, "A trainer that is not torchtitan's Trainer")
            if len({phase.seq_len for phase in loader.schedule.order.phases}) > 1:
                raise ConfigError("Only torchtitan's Trainer can be stopped at a phase's seq_len. Unset it.")
            if snapshot_every_n_steps is not None and snapshot_every_n_steps % loader.micro_batches_per_step:
                raise ConfigError(
                    f"dataloader.global_batch_size={rows} is not the trainer's, so its checkpoints would fall inside "
                    "a step. Give both the same value."
                )
        size = Vocabulary.declared_by(loader.source).size
        if tokenizer is not None and size and size > tokenizer.get_vocab_size():
            raise ConfigError(
                f"The data's vocabulary has {size:,} ids, and torchtitan's tokenizer {tokenizer.get_vocab_size():,}. "
                "Set hf_assets_path to the tokenizer that the data was made with."
            )

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        loader = self.loader
        batches: Iterable[Any] = self._feed
        if loader.restart and self._trainer is None:
            batches = over_epochs(loader) if self.infinite else loader
        try:
            for batch in batches:
                model_inputs, loss_inputs = loader.get_batch(batch)
                ids, positions, targets = plain_inputs(model_inputs, loss_inputs, "torchtitan")
                if ids.shape != (loader.micro_batch_size, self.seq_len):
                    raise ConfigError(
                        f"torchtitan needs rows of training.seq_len={self.seq_len} tokens, and got {ids.shape[1]}. "
                        "Unset packing.pad=longest and packing.oversized=single."
                    )
                yield {"input": ids, "positions": positions}, targets
        finally:
            # The validator builds a loader each time, and closes none.
            if loader.restart:
                loader.close()

    def _begin_step(self) -> bool:
        """Whether the trainer takes another step. If so, it is given that step's number of micro-batches."""
        trainer = self._trainer
        if not self._has_steps_left():
            return False
        if (step := self._feed.coming_step()) is None:
            return True  # torchtitan finds that the data has run out, and says so
        if step.seq_len == self.seq_len:
            trainer.gradient_accumulation_steps = len(step) // trainer.num_pipeline_parallel_microbatches
            self._has_trained = True
            return True
        first, checkpointer = self.loader.schedule.order.phases[0].seq_len, trainer.checkpointer
        flags = f"--training.seq_len {step.seq_len} --dataloader.first_seq_len {first}"
        cause = f"The rows of step {trainer.step + 1:,} have {step.seq_len:,} tokens, and torchtitan keeps one length."
        if not self._has_trained:
            raise ConfigError(f"{cause} To go on, run the same command with: {flags}")
        if trainer.step % checkpointer.interval:
            # `last_step=True` would save the model alone.
            checkpointer.interval = 1
            checkpointer.save(trainer.step)
        checkpointer.maybe_wait_for_saving()
        flags += " --checkpoint.load_step -1" * (trainer.config.checkpoint.load_step != -1)
        unset = "unset checkpoint.exclude_from_loading, and " * bool(trainer.config.checkpoint.exclude_from_loading)
        logger.warning(
            "%s It has saved a checkpoint, and stops. To go on, %srun the same command with: %s", cause, unset, flags
        )
        return False

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
        self._feed.reset()


def _building_trainer() -> Any:
    """The trainer whose constructor is building its training loader. torchtitan passes on neither it nor its config."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if hasattr(owner, "should_continue_training") and hasattr(owner, "num_pipeline_parallel_microbatches"):
            return None if hasattr(owner, "dataloader") else owner
        frame = frame.f_back
    return None


def _check_phases(loader: Any, trainer: Any) -> None:
    """Refuse a phase that the run could not follow, or go on from."""
    config, sizes, (first, *phases) = trainer.config, trainer.parallel_dims, loader.schedule.order.phases
    rows = config.training.local_batch_size * loader.dp_size
    tokens = (sizes.tp if config.parallelism.enable_sequence_parallel else 1) * (2 * sizes.cp if sizes.cp > 1 else 1)
    for number, phase in enumerate(phases):
        if phase.global_batch_size % rows:
            raise ConfigError(
                f"phases.{number}.global_batch_size={phase.global_batch_size} must be a multiple of {rows}, which is "
                "training.local_batch_size on every data-parallel rank."
            )
        if phase.seq_len % tokens:
            raise ConfigError(
                f"phases.{number}.seq_len={phase.seq_len} must be a multiple of {tokens}, for torchtitan's sequence "
                "and context parallelism."
            )
        if phase.seq_len != first.seq_len and (not config.checkpoint.enable or config.checkpoint.load_only):
            raise ConfigError(
                f"torchtitan keeps one row length, so at phases.{number}.seq_len it must stop with a checkpoint. "
                "Set checkpoint.enable, and unset checkpoint.load_only."
            )


def _ranks(dp_rank: int, dp_size: int) -> dict[str, Any]:
    """Replicas share the reading of a stream only if they know each other, and torchtitan passes no mesh."""
    groups = list(dist.distributed_c10d._world.pg_map) if dp_size > 1 and dist.is_initialized() else []
    for group in reversed(groups):
        is_batch = group.group_desc == "mesh_batch" or group is dist.group.WORLD
        if is_batch and (group.rank(), group.size()) == (dp_rank, dp_size):
            return {"mesh": DeviceMesh.from_group(group, "cpu")}
    return {"dp_rank": dp_rank, "dp_size": dp_size}
