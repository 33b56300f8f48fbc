"""The training loop."""

import itertools
import math
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hyper_parallel.data.errors import UserError
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.modeling.limits import ModelLimits
from hyper_parallel.modeling.loss import share_and_logprobs
from hyper_parallel.modeling.prepare import ensure_prepared
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.feed import over_epochs
from hyper_parallel.trainer.launch.ranks import add_up, world_size
from hyper_parallel.trainer.launch.stopping import LoaderFailureGuard
from hyper_parallel.trainer.losses import SourceLosses, validation_loss
from hyper_parallel.trainer.objective import choose_dpo
from hyper_parallel.trainer.sharding import shard_model, whole

Metrics = dict[str, Any]


class Loop:
    """Optimizer steps over a loader. With no model it only pulls the batches.

    first_wait: the seconds until this rank had its first micro-batch, which go to planning and compiling.
    waited: those that it has spent waiting for the others.
    """

    def __init__(
        self, loader: Any, model: torch.nn.Module | None, config: TrainConfig, device: torch.device, seed: int
    ) -> None:
        self.loader, self.model, self.config, self.device, self.seed = loader, model, config, device, seed
        self.first_wait, self.waited, self.halt = 0.0, 0.0, LoaderFailureGuard()
        self.optimizer: torch.optim.Optimizer | None = None
        if model is not None:
            self._limits = ModelLimits.of(model)
            shards = config.fsdp and world_size() > 1
            ensure_prepared((model if shards else model.to(device)).train())
            self._dpo = choose_dpo(loader, model, config.dpo_beta)
            if shards and self._dpo is not None and self._dpo.reference is not None:
                shard_model(self._dpo.reference, device)
            self._replica: Any = shard_model(model, device) if shards else _replicate(model, device)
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
                self._limits.check(model_inputs, loss_inputs)
                # Dropout then repeats after a resume, with no generator to save.
                torch.manual_seed(derive_seed(self.seed, loader.step, loader.dp_rank, number))
                is_last = number == size
                with nullcontext() if is_last or self._replica is self.model else self._replica.no_sync():
                    with self._autocast():
                        share = self._share(self._replica, model_inputs, loss_inputs, by_source)
                    # DDP averages the ranks' gradients, and the shares must add up.
                    (share * loader.dp_size).backward()
                loss += share.detach()
        step_loss, step_hash, faults = add_up(loss.item(), row_hash, self.halt.fault is not None)
        if faults:
            self.halt.stop()
        metrics = {"step": loader.step} | ({} if self.model is None else self._update(step_loss))
        metrics |= by_source.means("loss")
        if loader.tokens_seen is not None:
            metrics["tokens_seen"] = loader.cursor.total
        if self.config.hash_rows:
            metrics["row_hash"] = int(step_hash) * loader.dp_size // world_size()
        return metrics

    def _share(
        self, model: Any, model_inputs: Any, loss_inputs: Any, by_source: SourceLosses, auxiliary: bool = True
    ) -> torch.Tensor:
        if self._dpo is not None:
            return self._dpo.share(model, model_inputs, loss_inputs)
        share, logprobs = share_and_logprobs(model, model_inputs, loss_inputs, auxiliary=auxiliary)
        by_source.add(logprobs, loss_inputs)
        return share

    def _update(self, loss: float) -> Metrics:
        assert self.model is not None and self.optimizer is not None
        step, lr = self.loader.step, self.config.lr_at(self.loader.step)
        norm: Any = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.max_grad_norm or math.inf)
        norm = whole(norm).item()
        if not math.isfinite(loss + norm):
            raise UserError(
                f"Step {step} has loss {loss} and gradient norm {norm}. Lower train.lr, or look at its rows with "
                f"task=inspect task.step={step} and resume with train.skip_steps=[{step}]."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss, "grad_norm": norm, "lr": lr} | ({} if self._dpo is None else self._dpo.end_step())

    def validate(self, loader: Any) -> float | None:
        return self.evaluate(loader).get("valid_loss")

    def evaluate(self, loader: Any) -> Metrics:
        """The validation loss, and each source's; nothing if there is no target."""
        assert self.model is not None
        by_source = SourceLosses(loader.source_names)

        def share(model_inputs: Any, loss_inputs: Any) -> torch.Tensor:
            self._limits.check(model_inputs, loss_inputs)
            with self._autocast():
                return self._share(self.model, model_inputs, loss_inputs, by_source, auxiliary=False)

        self.model.eval()
        loss = validation_loss(loader, share, self.config.eval_steps)
        self.model.train()
        return ({} if loss is None else {"valid_loss": loss}) | by_source.means("valid_loss")

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.bf16)

    def _timed(self, batches: Iterable[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for number, batch in enumerate(batches):
            if number:
                self.waited += time.perf_counter() - asked
            else:
                self.first_wait = time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()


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
    """A sum, so that it does not depend on which rank or micro-batch holds a row."""
    widths = batch["packing_length"].tolist() if trimmed else [None] * len(batch["input_ids"])
    second = batch["labels" if "labels" in batch else "prefix_parents"]
    rows = zip(batch["input_ids"].numpy(force=True), second.numpy(force=True), widths, strict=True)
    return sum(zlib.crc32(ids[:width].tobytes() + labels[:width].tobytes()) for ids, labels, width in rows)
