"""The typed sections. Every other section holds a `_target_`, whose signature is its schema."""

import math
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import ConfigError, check_choice, check_integer, check_number, suggest
from hyper_parallel.distributed_data.phases import read_steps, read_tokens
from hyper_parallel.trainer.config.target import plain, plain_section

WARMUP_STEPS = 5


@dataclass
class TrainConfig:
    """The `train` section: the options of the built-in loop, which docs/training.md describes."""

    max_steps: int | None = None
    epochs: int | None = None
    skip_steps: list[Any] = field(default_factory=list)
    resume: str | None = None
    trust_run: bool = False
    save_every: int | None = 1000
    keep_checkpoints: int | None = 3
    eval_every: int | None = 1000
    eval_steps: int | None = 8
    lr: float = 3e-3
    warmup_steps: int | None = None
    decay_steps: int | None = None
    weight_decay: float = 0.01
    max_grad_norm: float | None = 1.0
    bf16: bool | None = None
    hash_rows: bool = False
    dpo_beta: float = 0.1
    fsdp: bool = False
    max_tokens: float | None = None
    loggers: list[str] = field(default_factory=list)
    compile: bool = False
    export_template: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_steps", "epochs", "save_every", "keep_checkpoints", "eval_every"):
            if getattr(self, name) is not None:
                check_integer(f"train.{name}", getattr(self, name))
        if self.max_tokens is not None:
            self.max_tokens = read_tokens("train.max_tokens", self.max_tokens, least=1)
        read_steps(self.skip_steps)
        for name in self.loggers:
            check_choice("train.loggers", name, ("tensorboard", "wandb"))
        check_integer("train.warmup_steps", self._warmup, least=0)
        if self.eval_steps is not None:
            check_integer("train.eval_steps", self.eval_steps, least=0)
        if self.decay_steps is not None:
            check_integer("train.decay_steps", self.decay_steps, least=self._warmup + 1)
        for name in ("lr", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ConfigError(f"train.{name}={getattr(self, name)} must be a finite number of at least 0.")
        check_number("train.dpo_beta", self.dpo_beta)
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ConfigError(f"train.max_grad_norm={self.max_grad_norm} must be above 0, or null for no clipping.")

    @property
    def _warmup(self) -> int:
        return WARMUP_STEPS if self.warmup_steps is None else self.warmup_steps

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, counted from 1.

        It ignores `max_steps`, so extending a run does not change it.
        """
        if step <= self._warmup:
            return self.lr * step / self._warmup
        if self.decay_steps is None:
            return self.lr
        done = min((step - self._warmup) / (self.decay_steps - self._warmup), 1)
        return self.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))


Section = TypeVar("Section")


@dataclass
class TokenizerConfig:
    """The `tokenizer` section. `name` is a hub name or a folder. `check=false` accepts data of another tokenizer."""

    name: str | None = None
    trust_remote_code: bool = False
    check: bool = True


@dataclass
class ParallelConfig:
    """The `parallel` section: the tensor, context and pipeline parallel sizes, and how rows are sliced."""

    tp: int = 1
    cp: int = 1
    pp: int = 1
    cp_layout: str = "contiguous"


@dataclass
class LauncherConfig:
    """The `launcher` section. `nproc` ranks are started on this machine."""

    nproc: int = 1

    def __post_init__(self) -> None:
        check_integer("launcher.nproc", self.nproc, most=256)


SECTIONS: dict[str, Any] = {
    "tokenizer": TokenizerConfig,
    "parallel": ParallelConfig,
    "launcher": LauncherConfig,
    "train": TrainConfig,
}


def read_section(schema: type[Section], node: Any, key: str) -> Section:
    """Convert a section to its dataclass. Keys are checked here, because `+key=` bypasses Hydra's own check."""
    values = plain_section(node, key)
    known = [each.name for each in fields(schema)]  # type: ignore[arg-type]
    for name in values:
        if name not in known:
            raise ConfigError(f"{key}.{name} is not an option.{suggest(name, known)} {key} takes: {', '.join(known)}.")
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values))  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise ConfigError(f"{key}.{error.full_key}: {str(error).splitlines()[0]}") from error


def import_plugins(cfg: Any) -> None:
    """Import the modules that `plugins` names, so that they can register formats."""
    plugins = plain(cfg.plugins, "plugins")
    for name in plugins if isinstance(plugins, list) else [] if plugins is None else [plugins]:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise ConfigError(f"plugins names {name}, but it takes names of modules, such as [my_package.formats].")
        try:
            import_module(name)
        except ImportError as error:
            raise ConfigError(
                f"plugins names {name}, which cannot be imported: {error}. Install it, or put it on PYTHONPATH."
            ) from error
