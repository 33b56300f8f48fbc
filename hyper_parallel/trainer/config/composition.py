"""Composing the config from `conf/` and overrides."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.trainer.config import CONF_DIR
from hyper_parallel.trainer.config.checks import check_config
from hyper_parallel.trainer.config.refusals import explain
from hyper_parallel.trainer.config.schema import SECTIONS
from hyper_parallel.trainer.config.target import dotted_name


def _builder(kind: str | None, shipped: str) -> str | None:
    """A shipped `_target_` gives way to `data.type`, so that a user may set either."""
    return None if kind is not None else dotted_name(DATASET_REGISTRY.get(shipped))


@cache
def _default_row(choice: str) -> int:
    """The `packing.seq_len` that a file of `conf/` sets, or 0."""
    return OmegaConf.select(OmegaConf.load(CONF_DIR / choice), "packing.seq_len", default=0)


def _longest_row(sources: Any) -> int:
    """A blend of conversations needs the rows that they get alone, or it would lose their answers."""
    # With no source, the demo blend has chat in it.
    named = [each for each in sources.values() if isinstance(each, Mapping)] if isinstance(sources, Mapping) else []
    kinds = {str(each.get(key)) for each in named for key in ("type", "kind")} if sources else {"chat"}
    files = [f"data/{path.name}" for path in (CONF_DIR / "data").glob("*.yaml") if path.stem in kinds - {"blend"}]
    return max(map(_default_row, ["config.yaml", *files]))


def register() -> None:
    """Make the schemas and resolvers that `conf/` uses known to Hydra. Call it before composing."""
    OmegaConf.register_new_resolver("hp.builder", _builder, replace=True)
    OmegaConf.register_new_resolver("hp.cache_dir", default_cache_dir, replace=True)
    OmegaConf.register_new_resolver("hp.longest_row", _longest_row, replace=True)
    for name, schema in SECTIONS.items():
        ConfigStore.instance().store(f"hyper_parallel_{name}", schema, package=name)


def compose_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """The checked config for these command-line overrides. `config_dir` adds a folder of your own choices."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of strings, such as {overrides.split()}.")
    register()
    setup_globals()
    search_path = create_config_search_path(f"file://{CONF_DIR}")
    if config_dir is not None:
        search_path.prepend("config_dir", f"file://{Path(config_dir).resolve()}", SearchPathQuery(provider="schema"))
    # Hydra's public compose works through global state, which belongs to the caller's own application.
    try:
        cfg = ConfigLoaderImpl(search_path).load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
    except HydraException as error:
        raise explain(error) from error
    with open_dict(cfg):
        del cfg["hydra"]
    check_config(cfg)
    return cfg
