"""The typed sections. Every other section holds a `_target_`, whose signature is its schema."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import ConfigError, check_integer, suggest
from hyper_parallel.trainer.config.target import plain, plain_section
from hyper_parallel.trainer.config.train import TrainConfig

Section = TypeVar("Section")


@dataclass
class TokenizerConfig:
    """The `tokenizer` section. `name` is a hub name or a folder."""

    name: str | None = None
    trust_remote_code: bool = False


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
    """The section as its dataclass. Keys are checked again here, because `+key=` gets past Hydra's own check."""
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
    """Import the modules that it names, so that they can register formats."""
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
