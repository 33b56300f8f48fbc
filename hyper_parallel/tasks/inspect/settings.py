"""A past run's saved config, under the overrides of this command. Reading it imports nothing that it names."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage.paths import check_no_credentials
from hyper_parallel.trainer.build import compose_config
from hyper_parallel.trainer.config.composition import CONF_DIR
from hyper_parallel.trainer.config.target import dotted_name, plain

Key = tuple[Any, ...]

_SECTIONS = (
    "seed",
    "plugins",
    "storage",
    "data",
    "packing",
    "dataloader",
    "tokenizer",
    "parallel",
    "launcher",
    "train",
    "phases",
    "fields",
)
# What choosing from a group sets.
_GROUPS = {"packing": "packing.strategy", "sampler": "dataloader.sampler_type"}
_ABSENT = object()


def run_settings(folder: Path, args: DictConfig, trusted: bool) -> tuple[DictConfig, list[str]]:
    """The config, and the keys in which the command has changed it. `cache_dir` is always the command's."""
    saved, own = read_run_config(folder), plain(args, "")
    model = saved.get("model") or {}
    if model.get("name") and (saved["packing"].get("attention_ratio") == "auto" or not saved["packing"].get("seq_len")):
        own["model"] = {name: model.get(name) for name in ("name", "trust_remote_code")}
    merged = {**own, **{name: saved[name] for name in _SECTIONS if name in saved}}

    typed = list(HydraConfig.get().overrides.task) if HydraConfig.initialized() else []
    given = dict(override.lstrip("+").partition("=")[::2] for override in typed)
    changed, same_data = [], own["data"].get("_target_") == merged["data"].get("_target_")
    if "data" in given and not same_data:
        merged["data"] = own["data"]
        changed.append("data")
    # Naming the run's own kind of data only makes its options known to Hydra, and leaves their saved values.
    is_shipped = (CONF_DIR / "data" / f"{given.get('data')}.yaml").is_file()
    defaults = dict(_leaves(plain(compose_config([f"data={given['data']}"] if is_shipped and same_data else []), "")))
    named = {_GROUPS.get(key, key) for key in given} - {"data"}
    for key, value in _leaves({name: own[name] for name in _SECTIONS}):
        dotted = ".".join(map(str, key))
        is_named = any(dotted == name or dotted.startswith(f"{name}.") for name in named)
        if (
            dotted == "packing.default_seq_len"
            and "data" not in changed
            and OmegaConf.is_interpolation(args.packing, "default_seq_len")
        ):
            continue  # it follows from this command's sources, which may be only some of the run's
        if (is_named or value != defaults.get(key, _ABSENT)) and _put(merged, key, value):
            changed.append(dotted)

    if not trusted:
        _refuse_code(merged, plain(args, ""), folder)
    check_no_credentials(merged)
    return OmegaConf.create(_literal(merged)), changed


def read_run_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.yaml"
    try:
        saved = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"task.run={folder} is no run's folder: {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is damaged: {error}") from error
    if not isinstance(saved, dict) or not all(
        isinstance(saved.get(key), dict) for key in ("data", "packing", "dataloader")
    ):
        raise ConfigError(f"{path} is not a config that a run has saved. Give task.run a run's folder.")
    return saved


def _leaves(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _leaves(value, (*key, name))
    else:
        yield key, node


def _put(config: dict[str, Any], key: Key, value: Any) -> bool:
    """Whether that changed it."""
    for name in key[:-1]:
        if not isinstance(config.get(name), dict):
            config[name] = {}
        config = config[name]
    before, config[key[-1]] = config.get(key[-1], _ABSENT), value
    return before != value


def _code(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each setting that names code to run, and the name."""
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ():
        if key in ("_target_", "trust_remote_code") and value:
            yield f"{path}{key}", str(value)
        elif f"{path}{key}" == "plugins":
            yield from (("plugins", str(name)) for name in (value if isinstance(value, list) else [value]) if name)
        else:
            yield from _code(value, f"{path}{key}.")


def _refuse_code(merged: dict[str, Any], own: dict[str, Any], folder: Path) -> None:
    # Names are listed whole: a dotted name that only starts in this package can reach any module that it imports.
    shipped = {dotted_name(DATASET_REGISTRY.get(name)) for name in DATASET_REGISTRY}
    for path in (
        CONF_DIR / "config.yaml",
        *(CONF_DIR / "data").glob("*.yaml"),
        *(CONF_DIR / "experiment").glob("*.yaml"),
    ):
        named = _code(yaml.safe_load(path.read_bytes()))
        shipped |= {name for key, name in named if not key.startswith("hydra.") and "${" not in name}
    asked = set(_code(own))
    foreign = [
        f"{key}={name}"
        for key, name in _code(merged)
        if (key, name) not in asked and not (key.endswith("_target_") and name in shipped)
    ]
    if foreign:
        raise ConfigError(
            f"{folder / 'config.yaml'} names code that is not part of this package: {', '.join(foreign)}. "
            "Loading it would run that code. If you trust the run, add task.trust_run=true."
        )


def _literal(node: Any) -> Any:
    """Saved values are resolved already, so one that looks like an interpolation must not call a resolver."""
    if isinstance(node, dict):
        return {key: _literal(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_literal, node))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
