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
    gradient_checkpointing: bool = False
    warmup_ratio: float | None = None
    decay_ratio: float | None = None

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
        for name in ("warmup", "decay"):
            if (ratio := getattr(self, f"{name}_ratio")) is not None and not 0 <= ratio <= 1:
                raise ConfigError(f"train.{name}_ratio={ratio} must be a share of the run, from 0 to 1.")
            if ratio is not None and getattr(self, f"{name}_steps") is not None:
                raise ConfigError(f"train.{name}_steps and train.{name}_ratio are both set. Set one of them to null.")
        for name in ("lr", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ConfigError(f"train.{name}={getattr(self, name)} must be a finite number of at least 0.")
        check_number("train.dpo_beta", self.dpo_beta)
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ConfigError(f"train.max_grad_norm={self.max_grad_norm} must be above 0, or null for no clipping.")

    @property
    def _warmup(self) -> int:
        if self.warmup_steps is None:
            return WARMUP_STEPS if self.warmup_ratio is None else 0
        return self.warmup_steps

    @property
    def has_ratios(self) -> bool:
        """Whether the learning rate depends on the run's length."""
        return self.warmup_ratio is not None or self.decay_ratio is not None

    def warmup_in(self, run_steps: int) -> int:
        """The steps of warm-up in a run of this length."""
        return self._warmup if self.warmup_ratio is None else _steps_of(self.warmup_ratio, run_steps)

    def lr_at(self, step: int, run_steps: int = 0) -> float:
        """The learning rate of a step, counted from 1. Only the two ratios read `run_steps`, the run's length."""
        start, stop = self.warmup_in(run_steps), self.decay_steps
        if step <= start:
            return self.lr * step / start
        if self.decay_ratio:
            start, stop = max(start, run_steps - _steps_of(self.decay_ratio, run_steps)), run_steps
        if stop is None or step <= start:
            return self.lr
        done = min((step - start) / max(stop - start, 1), 1)
        return self.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))


def _steps_of(ratio: float, run_steps: int) -> int:
    return math.ceil(round(ratio * run_steps, 6))  # 0.07 * 100 is a little over 7


Section = TypeVar("Section")


@dataclass
class TokenizerConfig:
    """The `tokenizer` section. `name` is a hub name or a folder. `check=false` accepts data of another tokenizer."""

    name: str | None = None
    trust_remote_code: bool = False
    check: bool = True


@dataclass
class ParallelConfig:
    """The `parallel` section: the tensor, context and pipeline parallel sizes, and how rows are sliced.

    An unset `cp_layout` is `per_sample` in the built-in loop, and `contiguous` for a program's own kernels.
    """

    tp: int = 1
    cp: int = 1
    pp: int = 1
    cp_layout: str | None = None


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
