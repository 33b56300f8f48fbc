"""Composing the config from `conf/` and overrides."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from hyper_parallel.data.errors import ConfigError, suggest
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.trainer.config import CONF_DIR
from hyper_parallel.trainer.config.schema import SECTIONS
from hyper_parallel.trainer.config.secrets import values_in
from hyper_parallel.trainer.config.target import dotted_name


def _builder(kind: str | None, shipped: str) -> str | None:
    """The default `_target_` of a data section, or None if `data.type` is set, so that a user may set either."""
    return None if kind is not None else dotted_name(DATASET_REGISTRY.get(shipped))


@cache
def _default_row(choice: str) -> int:
    """The `packing.default_seq_len` that a file of `conf/` sets, or 0."""
    return OmegaConf.select(OmegaConf.load(CONF_DIR / choice), "packing.default_seq_len", default=0)


def _longest_row(sources: Any) -> int:
    """A blend's `packing.default_seq_len`: the largest of its sources' own."""
    # With no source, the demo blend has chat in it.
    named = [each for each in sources.values() if isinstance(each, Mapping)] if isinstance(sources, Mapping) else []
    held = [_longest_row(each["sources"]) for each in named if each.get("sources")]
    kinds = {str(each.get(key)) for each in named for key in ("type", "kind")} if sources else {"chat"}
    files = [f"data/{path.name}" for path in (CONF_DIR / "data").glob("*.yaml") if path.stem in kinds - {"blend"}]
    return max([*held, *map(_default_row, ["config.yaml", *files])])


def register() -> None:
    """Make the schemas and resolvers that `conf/` uses known to Hydra. Call it before composing."""
    OmegaConf.register_new_resolver("hp.builder", _builder, replace=True)
    OmegaConf.register_new_resolver("hp.cache_dir", default_cache_dir, replace=True)
    OmegaConf.register_new_resolver("hp.longest_row", _longest_row, replace=True)
    for name, schema in SECTIONS.items():
        ConfigStore.instance().store(f"hyper_parallel_{name}", schema, package=name)


def keys_of(overrides: Iterable[str]) -> list[str]:
    """The keys and groups that overrides set. A mapping sets only the keys that it has."""
    return [
        ".".join(takewhile(lambda name: isinstance(name, str), key))
        for override in OverridesParser.create().parse_overrides(list(overrides))
        for key, _ in list(values_in(override.value(), (override.key_or_group,))) or [((override.key_or_group,), None)]
    ]


def set_overridden_keys(cfg: DictConfig, keys: Iterable[str]) -> None:
    """Note which keys a command has set, since one that it set to its default cannot be told from the values.

    The note is in OmegaConf's cache, which is copied and pickled with a config but is none of its settings.
    """
    OmegaConf.get_cache(cfg)["hp.overridden"] = dict.fromkeys(sorted(keys))


def overridden_keys(cfg: DictConfig) -> list[str]:
    return list(OmegaConf.get_cache(cfg).get("hp.overridden", ()))


def check_no_group_is_added(overrides: Iterable[str]) -> None:
    """Refuse `+data=chat` and the like: a plus adds a group, and the config has these already."""
    defaults = yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())["defaults"]
    groups = {name for each in defaults if isinstance(each, dict) for name in each}
    for override in overrides:
        if (found := re.fullmatch(r"\+(\w+)=[\w,/-]+", override)) and found[1] in groups:
            raise ConfigError(f"{override} adds a second {found[1]}. Leave out the plus: {override[1:]}")


# What the user probably meant by a value that resembles none of the group's choices.
_INSTEAD = {"model": "For a hub name or a folder: model=pretrained model.name=", "data": "For files: data.path="}


def explain(error: HydraException | OmegaConfBaseException) -> ConfigError:
    """Turn an error from composing the config into a `ConfigError` that gives the cause and the fix."""
    text, cause = str(error).partition("Config search path")[0].strip(), error.__cause__
    if isinstance(error, OmegaConfBaseException):  # its later lines are about OmegaConf's own types
        text = f"{error.full_key}: " * bool(error.full_key) + text.partition("\n")[0]
    elif isinstance(error, OverrideParseException):
        text = _unreadable(error.override)
    elif isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        hint = suggest(choice, error.options) or (f" {_INSTEAD[group]}{choice}" if group in _INSTEAD else "")
        text = f"{group}={choice} is not one of {', '.join(error.options)}.{hint}"
    elif isinstance(cause, ConfigAttributeError | ConfigKeyError):
        text = _unknown(str(cause.full_key), cause)
    elif cause is not None:
        text = text.removeprefix("Error merging override ") + ": " + str(cause).partition("\n")[0]
    return ConfigError(" ".join(text.splitlines()))


def _unreadable(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        groups = [path.parent.name for path in sorted(CONF_DIR.glob("*/*.yaml")) if path.stem == key]
        hint = f" Did you mean {groups[0]}={key}?" if groups else ""
        return f"{key} is not a setting. Write each as KEY=VALUE, with no spaces.{hint}"
    if value.startswith(("[", "{")) or not re.fullmatch(r"[\w+~@./]+", key):
        return f"{override} cannot be read. Write KEY=VALUE with no spaces, a list as [a,b] and a mapping as {{a:1}}."
    return (
        f"{override} cannot be read. If a value holds =, ~, brackets or non-ASCII letters, quote it twice: "
        f"""{key}='"{value}"'"""
    )


def _unknown(key: str, cause: OmegaConfBaseException) -> str:
    section: Any = cause.parent_node
    group, text, plus = key.partition(".")[0], f"{key} is not in the config.", f" A new key needs a plus: +{key}=..."
    if not isinstance(section, DictConfig) or not section:
        return text + plus
    if choices := _choices_with(group, key):
        return f"{key} is an option only of {' or '.join(choices)}."
    root: Any = section._get_root()
    if key.count(".") < 2 and (namesakes := _namesakes(root, key.rpartition(".")[2])):
        return f"{text} Did you mean {' or '.join(namesakes)}?"
    known = [str(each) for each in section if each not in ("_target_", "hydra")]
    text += suggest(cause.key, known) or f" Beside it are: {', '.join(known) or 'no others'}."
    return text if section is root or group in SECTIONS else text + plus


def _namesakes(cfg: DictConfig, name: str) -> list[str]:
    """The keys in any section that end in this name."""
    whole: Any = OmegaConf.to_container(cfg)
    keys = [f"{top}.{key}" for top, part in whole.items() if isinstance(part, dict) and top != "hydra" for key in part]
    return [key for key in (*whole, *keys) if key == name or key.endswith((f".{name}", f"_{name}"))]


def _choices_with(group: str, key: str) -> list[str]:
    """The shipped choices that have this key."""
    paths = sorted((CONF_DIR / group).glob("*.yaml"))
    return [f"{group}={path.stem}" for path in paths if key.partition(".")[2] in _options_in(path, group)]


def _options_in(path: Path, group: str) -> set[str]:
    """The keys that a file gives its group, with those of the shared files that its defaults list names.

    A file holds them with or without the group's name, depending on its package.
    """
    file = yaml.safe_load(path.read_bytes())
    shared = [each[1:].partition("@")[0] for each in file.get("defaults", ()) if str(each).startswith("/")]
    return set(file.get(group, file)).union(*(_options_in(CONF_DIR / f"{name}.yaml", group) for name in shared))
