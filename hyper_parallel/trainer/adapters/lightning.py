"""Our loader as a Lightning data module."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from omegaconf import DictConfig

from hyper_parallel.data.errors import ConfigError, EmptySplitError
from hyper_parallel.modeling.loss import loss_share
from hyper_parallel.trainer.build import build_dataloader
from hyper_parallel.trainer.feed import StepFeed, check_even_steps, check_ranks, micro_batch_counts


class PackedDataModule(LightningDataModule):
    """Batches are `(model_inputs, loss_inputs)`. Training is one endless epoch, which `max_steps` ends.

    It sets `accumulate_grad_batches`, anew in each phase. The loaders are built in `setup`, once the ranks exist.
    The loader's state is kept in Lightning's checkpoint, and one taken inside a step resumes at that step's start.
    Lightning's progress bar counts micro-batches against a total of steps.
    """

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.loader: Any = None
        self.valid_loader: Any = None
        self._batches: StepFeed | None = None
        self._step_start: tuple[int, dict[str, Any]] | None = None

    def setup(self, stage: str) -> None:
        if self.loader is None:
            self.loader = build_dataloader(self.cfg)
            try:
                self.valid_loader = build_dataloader(self.cfg, split="valid")
            except EmptySplitError:
                self.valid_loader = None
        trainer, micro_batches = self.trainer, self.loader.micro_batches_per_step
        check_ranks(self.loader, trainer.world_size)
        if trainer.strategy.handles_gradient_accumulation:
            check_even_steps(self.loader, type(trainer.strategy).__name__)
        if stage == "fit" and trainer.max_steps < 0:
            raise ConfigError("Set Trainer(max_steps=...): Lightning sees the loader's epochs as one endless epoch.")
        if trainer.accumulate_grad_batches not in {1, *micro_batch_counts(self.loader)}:
            raise ConfigError(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches}, but a step of the loader has "
                f"{micro_batches} micro-batches. Leave it out, and set dataloader.global_batch_size."
            )
        trainer.accumulate_grad_batches = micro_batches

    def train_dataloader(self) -> Any:
        # Only placeholders, because Lightning fetches one batch ahead and a saved state would then skip it.
        return itertools.repeat(0)

    def val_dataloader(self) -> Any:
        return [] if self.valid_loader is None else _Unsharded(self.valid_loader)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.trainer.training:
            return self.valid_loader.get_batch(batch)
        if self._batches is None:
            self._batches = StepFeed(self.loader)
        if self._batches.is_between_steps:
            self._step_start = self.trainer.global_step, self.loader.state_dict()
            self._accumulate(len(self._batches.coming_step() or ()))
        return self.loader.get_batch(next(self._batches))

    def training_loss(self, model: Any, batch: Any) -> torch.Tensor:
        """For `training_step` to return. Its mean over a step's micro-batches and ranks is the step's loss."""
        return loss_share(model, *batch) * self.loader.dp_size * self.trainer.accumulate_grad_batches

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint taken inside a step holds no gradients, so that step must come again whole.
        if self._step_start is not None and self._step_start[0] == self.trainer.global_step:
            return self._step_start[1]
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
        self._batches = self._step_start = None

    def teardown(self, stage: str) -> None:
        self._batches = None
        for loader in (self.loader, self.valid_loader):
            if loader is not None:
                loader.close()

    def _accumulate(self, micro_batches: int) -> None:
        """Lightning steps by a count of micro-batches, which a phase or a checkpoint from other ranks puts out."""
        trainer, counts = self.trainer, self.trainer.fit_loop.epoch_loop.batch_progress.current
        trainer.accumulate_grad_batches = micro_batches
        if counts.ready % micro_batches:
            counts.ready = counts.started = counts.processed = counts.completed = trainer.global_step * micro_batches
            # Lightning clears gradients by this micro-batch's number, which it has already taken from the old count.
            for optimizer in trainer.optimizers:
                optimizer.zero_grad()


class _Unsharded:
    """Hides that the loader is a DataLoader, to which Lightning would add a DistributedSampler."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)
