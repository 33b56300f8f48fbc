"""The training loop."""

import itertools
import math
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.data.errors import ConfigError, UserError
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.auxiliary import with_router_loss
from hyper_parallel.modeling.limits import ModelLimits
from hyper_parallel.modeling.loss import share_and_scores
from hyper_parallel.modeling.patch import language_model
from hyper_parallel.modeling.prepare import compile_layers, describe_kernels, prepare_for_loader
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.feed import over_epochs
from hyper_parallel.trainer.launch.ranks import add_up, world_size
from hyper_parallel.trainer.launch.stopping import LoaderFailureGuard
from hyper_parallel.trainer.losses import SourceLosses, validation_loss
from hyper_parallel.trainer.objective import choose_dpo
from hyper_parallel.trainer.sharding import shard_model, whole

Metrics = dict[str, Any]


def uses_bf16(config: TrainConfig, device: torch.device) -> bool:
    """`train.bf16`, or where that is unset, whether the device is a GPU that computes in bfloat16."""
    if config.bf16 is not None:
        return config.bf16
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


class Loop:
    """Optimizer steps over a loader. With no model it only pulls the batches.

    The host waits for the device once in a step, to read the loss and the gradient's norm before the update.

    run_steps: the length of the run, which `train.warmup_ratio` and `train.decay_ratio` are shares of.
    first_wait: the seconds until this rank had its first micro-batch, which go to planning and compiling.
    waited: the seconds that it has spent waiting for the later micro-batches.
    """

    def __init__(
        self,
        loader: Any,
        model: torch.nn.Module | None,
        config: TrainConfig,
        device: torch.device,
        seed: int,
        run_steps: int = 0,
    ) -> None:
        self.loader, self.model, self.config, self.device, self.seed = loader, model, config, device, seed
        self.run_steps, self.first_wait, self.waited, self.halt = run_steps, 0.0, 0.0, LoaderFailureGuard()
        self.optimizer: torch.optim.Optimizer | None = None
        self._bf16, self._has_named_kernels = uses_bf16(config, device), False
        if model is not None:
            with self._explaining_memory(is_micro_batch=False):
                self._set_up(model)

    def _set_up(self, model: torch.nn.Module) -> None:
        config, device = self.config, self.device
        self._limits = ModelLimits.of(model)
        shards = config.fsdp and world_size() > 1
        prepare_for_loader((model if shards else model.to(device)).train(), self.loader)
        self._dpo = choose_dpo(self.loader, model, config.dpo_beta)
        references = [] if self._dpo is None or self._dpo.reference is None else [self._dpo.reference]
        if config.gradient_checkpointing:
            _checkpoint_layers(model)
        for each in (*references, model):
            if config.compile:
                compile_layers(each)
            if shards:
                shard_model(each, device)
        self._replica: Any = model if shards else _replicate(model, device)
        self.optimizer = _build_optimizer(model, config)

    @property
    def finished(self) -> bool:
        config, loader = self.config, self.loader
        coming = next(step for step in itertools.count(loader.step + 1) if step not in loader.skip_steps)
        if coming > (config.max_steps or math.inf) or loader.epoch >= (config.epochs or math.inf):
            return True
        return loader.cursor.total >= (config.max_tokens or math.inf) or loader.has_run_out

    def steps(self) -> Iterator[Metrics]:
        """Train until the budget or the data ends, and yield between steps, where the state may be saved."""
        loader = self.loader
        batches = self.halt.guard(self._timed(over_epochs(loader, self.config.epochs, may_run_out=True)))
        if self.model is not None and loader.cp_size > 1:
            batches = self.halt.together(batches, loader.topology.context_ranks, loader.exchange_timeout)
        while not self.finished:
            start, before = loader.cursor, loader.stats.by_source
            try:
                if (first := next(batches, None)) is None:
                    return
                # Once a step is delivered, the loader speaks of the next, which a phase may have made larger.
                size = loader.micro_batches_per_step if loader.cursor.micro_batch or self.halt.fault else 1
                metrics = self._step(itertools.chain([first], itertools.islice(batches, size - 1)), size)
            finally:
                if self.halt.is_agreed:
                    loader.rewind(start)
            if len(loader.source_names) > 1:
                tokens = (loader.stats.by_source - before)[1].tolist()
                metrics |= {f"tokens/{name}": count for name, count in zip(loader.source_names, tokens, strict=True)}
            yield metrics

    def _step(self, batches: Iterable[Any], size: int) -> Metrics:
        by_source = SourceLosses(self.loader.source_names)
        loader, loss, row_hash = self.loader, torch.zeros((), device=self.device), 0
        for number, batch in enumerate(batches, 1):
            model_inputs, loss_inputs = loader.get_batch(batch)
            if self.config.hash_rows:
                row_hash += _hash_rows(batch, trimmed=loader.schedule.planner.pad == "longest")
            if self.model is not None:
                # Dropout then repeats after a resume, with no generator to save.
                torch.manual_seed(
                    derive_seed(self.seed, loader.step, loader.dp_rank * loader.cp_size + loader.cp_rank, number)
                )
                loss += self._accumulate(model_inputs, loss_inputs, by_source, is_last=number == size)
        norm = None if self.model is None else self._clip(self.model)
        step_loss, step_hash, faults = add_up(loss.item(), row_hash, self.halt.fault is not None)
        if faults:
            self.halt.stop()
        # Whatever is read from the device is read before the update, which the next step need then not wait for.
        source_losses = by_source.means("loss")
        metrics = {"step": loader.step} | ({} if norm is None else self._update(step_loss, norm.item())) | source_losses
        if loader.tokens_seen is not None:
            metrics["tokens_seen"] = loader.cursor.total
        if self.config.hash_rows:
            metrics["row_hash"] = int(step_hash) * loader.dp_size // world_size()
        return metrics

    def _accumulate(self, model_inputs: Any, loss_inputs: Any, by_source: SourceLosses, is_last: bool) -> torch.Tensor:
        """Add a micro-batch's gradient to the weights', and return its share of the loss."""
        exchanges = is_last or self._replica is self.model
        with self._explaining_memory(is_micro_batch=True), nullcontext() if exchanges else self._replica.no_sync():
            share = self._share(self._replica, model_inputs, loss_inputs, by_source)
            # DDP and FSDP average the ranks' gradients, and the shares must add up.
            (share * self.loader.dp_size * self.loader.cp_size).backward()
        if self.model is not None and not self._has_named_kernels:
            self._has_named_kernels = True
            precision = "bfloat16" if self._bf16 else "the dtype of the weights"
            logger.info("Training on %s in %s.", self.device.type, precision)
            for line in describe_kernels(self.model):
                logger.info("%s.", line)
        return share.detach()

    def _share(
        self, model: Any, model_inputs: Any, loss_inputs: Any, by_source: SourceLosses, auxiliary: bool = True
    ) -> torch.Tensor:
        self._limits.check(model_inputs, loss_inputs)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            if self._dpo is not None:
                return self._dpo.share(model, model_inputs, loss_inputs)
            model_inputs = with_router_loss(model, model_inputs) if auxiliary else model_inputs
            share, scores = share_and_scores(model, model_inputs, loss_inputs, auxiliary=auxiliary)
        by_source.add(scores.each, loss_inputs)
        return share

    def _clip(self, model: torch.nn.Module) -> torch.Tensor:
        """Clip the gradient, and return the norm that it had."""
        return whole(torch.nn.utils.clip_grad_norm_(model.parameters(), self.config.max_grad_norm or math.inf))

    def _update(self, loss: float, norm: float) -> Metrics:
        assert self.optimizer is not None
        step, lr = self.loader.step, self.config.lr_at(self.loader.step, self.run_steps)
        if not math.isfinite(loss + norm):
            raise UserError(
                f"Step {step} has loss {loss} and gradient norm {norm}. Lower train.lr, or look at its rows with "
                f"task=inspect task.step={step} and resume with train.skip_steps=[{step}]."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        metrics = {"loss": loss, "grad_norm": norm, "lr": lr} | ({} if self._dpo is None else self._dpo.end_step())
        with self._explaining_memory(is_micro_batch=False):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics

    def validate(self, loader: Any) -> float | None:
        return self.evaluate(loader).get("valid_loss")

    def evaluate(self, loader: Any) -> Metrics:
        """The validation loss, and each source's. It is empty if there is no target."""
        assert self.model is not None
        by_source = SourceLosses(loader.source_names)

        def share(model_inputs: Any, loss_inputs: Any) -> torch.Tensor:
            with self._explaining_memory(is_micro_batch=True):
                return self._share(self.model, model_inputs, loss_inputs, by_source, auxiliary=False)

        self.model.eval()
        loss = validation_loss(loader, share, self.config.eval_steps)
        self.model.train()
        return ({} if loss is None else {"valid_loss": loss}) | by_source.means("valid_loss")

    @contextmanager
    def _explaining_memory(self, is_micro_batch: bool) -> Iterator[None]:
        """Turn a lack of the device's memory into an error that names the options that would help."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            options = []
            if is_micro_batch:
                options += ["lower dataloader.micro_batch_size (if it is above 1) or packing.seq_len"]
                options += ["set train.bf16=true"] * (not self._bf16)
                options += ["set train.gradient_checkpointing=true"] * (not self.config.gradient_checkpointing)
                options += ["set train.compile=true"] * (not self.config.compile)
                options += ["divide each row among GPUs with parallel.cp"]
            options.append(
                "divide the model among more GPUs with launcher.nproc" + " and train.fsdp=true" * (not self.config.fsdp)
            )
            what = "A micro-batch does" if is_micro_batch else "The weights, gradients and AdamW's moments do"
            raise UserError(
                f"{what} not fit the memory of {self.device}. To need less, {'; or '.join(options)}. PyTorch says: "
                + str(error).partition(" If reserved but unallocated")[0]
            ) from error

    def _timed(self, batches: Iterable[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for number, batch in enumerate(batches):
            if number:
                self.waited += time.perf_counter() - asked
            else:
                self.first_wait = time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()


def _checkpoint_layers(model: torch.nn.Module) -> None:
    inner = language_model(model)
    if inner is None or not inner.supports_gradient_checkpointing:
        raise ConfigError(
            f"train.gradient_checkpointing needs a transformers model that supports it, and {type(model).__name__} is "
            "none. Unset it, and call torch.utils.checkpoint in the model's forward."
        )
    # transformers 5.23 renamed the method.
    enable = getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def _replicate(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    if world_size() == 1:
        return model
    return DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        # A rank's rows may hold no media, which leaves an encoder out of its backward pass.
        find_unused_parameters=bool(getattr(getattr(model, "config", None), "sub_configs", None)),
    )


def _build_optimizer(model: torch.nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=(0.9, 0.95), fused=True)


def _hash_rows(batch: Any, trimmed: bool) -> int:
    """The sum of the rows' hashes, which does not depend on which rank or micro-batch holds a row."""
    widths = batch["packing_length"].tolist() if trimmed else [None] * len(batch["input_ids"])
    second = batch["labels" if "labels" in batch else "prefix_parents"]
    rows = zip(batch["input_ids"].numpy(force=True), second.numpy(force=True), widths, strict=True)
    return sum(zlib.crc32(ids[:width].tobytes() + labels[:width].tobytes()) for ids, labels, width in rows)
