"""A past run's saved config, under the overrides of this command. Reading it imports nothing that it names."""

import copy
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage.paths import check_no_credentials
from hyper_parallel.migrations.configs import migrate_config
from hyper_parallel.trainer.build import compose_config
from hyper_parallel.trainer.checkpoint import choose_checkpoint
from hyper_parallel.trainer.config.composition import CONF_DIR, overridden_keys, set_overridden_keys
from hyper_parallel.trainer.config.schema import SECTIONS
from hyper_parallel.trainer.config.secrets import (
    Key,
    private_interpolations,
    references,
    replace_values,
    resolve_public,
    values_in,
    without_secrets,
)
from hyper_parallel.trainer.config.target import dotted_name
from hyper_parallel.trainer.launch.ranks import launched_ranks
from hyper_parallel.trainer.run_folder import TRAIN_TASK, model_digest, read_config, read_record

Config = dict[str, Any]

_PLAN_TASK = "hyper_parallel.tasks.plan.run"
_NO_MODEL = "hyper_parallel.trainer.models.no_model"
# These belong to one start, so they are always the command's.
_OF_THE_COMMAND = (("cache_dir",), ("task",), ("train", "trust_run"))
# What choosing from a group sets.
_GROUPS = {
    "data": "data._target_",
    "model": "model._target_",
    "packing": "packing.strategy",
    "sampler": "dataloader.sampler_type",
}
_ABSENT = object()


class Settings(NamedTuple):
    """cfg: the run's config under the command.

    before: the run's config as it was saved.
    changed: the keys in which the command has changed it.
    kept: the keys in which it differs from what the command alone would give.
    """

    cfg: DictConfig
    before: Config
    changed: list[str]
    kept: list[str]


def resumed_config(args: DictConfig, folder: Path) -> DictConfig:
    """The config of a job in `folder`. If it resumes a run, that run's settings hold unless the command sets them."""
    task, resume = args.task.get("_target_"), args.train.resume
    if task != TRAIN_TASK and not (task == _PLAN_TASK and resume is not None):
        return args
    resume = resume and str(Path(resume).expanduser().resolve())
    if task == _PLAN_TASK and Path(resume).is_file():  # a bare state
        return args
    if (checkpoint := choose_checkpoint(folder, resume)) is None:
        return args
    run, trains = checkpoint.path.parent.parent, task == TRAIN_TASK
    # A checkpoint that was copied out of its run has no config.
    if checkpoint.path.parent.name != "checkpoints" or read_config(run).get("task", {}).get("_target_") != TRAIN_TASK:
        return args
    own: list[Key] = [("train", "resume"), *([("launcher",)] if launched_ranks() is not None else [])]
    settings = run_settings(run, args, args.train.get("trust_run"), "train.trust_run", own, builds_model=trains)
    if trains and checkpoint.files:
        _check_same_model(settings, run, is_in_place=run.resolve() == folder.resolve())
    before, after = without_secrets(settings.before), without_secrets(resolve_public(settings.cfg))
    if settings.kept:
        kept = ", ".join(f"{key}={_show(after, key)}" for key in settings.kept)
        logger.info("Keeping the settings of %s: %s.", run, kept)
    for key in settings.changed:
        logger.info("The command changes %s from %s to %s.", key, _show(before, key), _show(after, key))
    return settings.cfg


def run_settings(
    folder: Path,
    args: DictConfig,
    trusted: bool,
    trust_option: str = "task.trust_run",
    own_keys: Iterable[Key] = (),
    builds_model: bool = False,
) -> Settings:
    """Merge the config of the run in `folder` with the command's. `own_keys` are always the command's."""
    saved, own = migrate_config(read_run_config(folder)), resolve_public(args)
    written: Any = OmegaConf.to_container(args)
    named, named_before = set(overridden_keys(args)), set(read_record(folder).overridden)
    merged = copy.deepcopy(own | saved)
    for key in (*_OF_THE_COMMAND, *own_keys):
        _put(merged, key, _get(own, key))
    before = copy.deepcopy(merged)

    _choose_kinds(merged, own, named)
    defaults: Any = OmegaConf.to_container(compose_config(_choices(own)))
    for key, value in _leaves(written):
        is_default = value == _get(defaults, key)
        # What a config file sets counts as the command's too, except where an earlier command overrode that file.
        if _is_named(key, named) or not (is_default or _is_named(key, named_before)):
            _put(merged, key, _get(own, key))
    for key, value in _leaves(written):
        # A default such as ${tokenizer.name} goes on following what it names, if it did so in the run.
        if isinstance(value, str) and re.fullmatch(r"\$\{(oc\.select:)?[\w.,]+\}", value):
            (source,) = references(key, value)
            if _get(merged, key) == _get(before, source) and _get(merged, source) != _get(before, source):
                _put(merged, key, _get(merged, source))
    _remove_sources(merged, own, named, named_before)
    changed = _differences(before, merged)

    if not builds_model:
        _leave_out_model_code(merged, own)
    if not trusted:
        _refuse_code(merged, own, written, folder, trust_option)
    _refuse_missing_secrets(merged, folder)
    check_no_credentials(merged)
    cfg = OmegaConf.create(_literal(merged))
    # A typed section converts what it reads from the environment. `check_config` explains one that does not fit.
    for name, schema in SECTIONS.items():
        with suppress(OmegaConfBaseException):
            cfg[name] = OmegaConf.merge(OmegaConf.structured(schema), cfg[name])
    set_overridden_keys(cfg, named | named_before)
    return Settings(cfg, saved, changed, [key for key in _differences(own, merged) if _get(merged, key) is not _ABSENT])


def read_run_config(folder: Path) -> Config:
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


def _builder(section: Config) -> str | None:
    kind: Any = section.get("type")
    return section.get("_target_") or (dotted_name(DATASET_REGISTRY.get(kind)) if kind in DATASET_REGISTRY else kind)


def _choices(config: Config) -> list[str]:
    """The shipped choices of data and model that a config has."""
    choices = [
        f"data={name}"
        for name in DATASET_REGISTRY
        if _builder({"type": name}) == _builder(config["data"]) and (CONF_DIR / "data" / f"{name}.yaml").is_file()
    ]
    for path in sorted((CONF_DIR / "model").glob("*.yaml")):
        if config["model"].get("_target_") in dict(_code(yaml.safe_load(path.read_bytes()))).values():
            choices.append(f"model={path.stem}")
    return choices


def _choose_kinds(merged: Config, own: Config, named: set[str]) -> None:
    """Take the command's whole section where it chooses another kind of data or model, which has other options."""
    choices = _choices(own)
    for name, default in (("data", "indexed"), ("model", "tiny")):
        is_chosen = f"{name}={default}" not in choices or {name, f"{name}._target_", f"{name}.type"} & named
        if is_chosen and _builder(own[name]) != _builder(merged[name]):
            merged[name] = copy.deepcopy(own[name])


def _is_named(key: Key, named: set[str]) -> bool:
    dotted = ".".join(map(str, key))
    return any(f"{dotted}.".startswith(f"{_GROUPS.get(name, name)}.") for name in named)


def _remove_sources(merged: Config, own: Config, named: set[str], named_before: set[str]) -> None:
    """Remove a source that the command sets to null, or that a config file which lists the blend no longer has."""
    sources, listed = merged["data"].get("sources"), own["data"].get("sources") or {}
    if not isinstance(sources, dict):
        return
    is_from_file = any(not _is_named(key, named) for key, _ in _leaves(listed, ("data", "sources")))
    for name in list(sources):
        was_added = any(_is_named(("data", "sources", name, key), named_before) for key in ("type", "_target_"))
        if sources[name] is None or (is_from_file and name not in listed and not was_added):
            del sources[name]


def _leave_out_model_code(merged: Config, own: Config) -> None:
    """A task that builds no model reads at most its config file, for `attention_ratio=auto` or an unset `seq_len`."""
    if merged["model"].get("_target_") not in _shipped_code():
        merged["model"] = own["model"]
    elif merged["packing"].get("attention_ratio") != "auto" and merged["packing"].get("seq_len"):
        merged["model"].pop("trust_remote_code", None)


def _check_same_model(settings: Settings, run: Path, is_in_place: bool) -> None:
    """Refuse a change that the shapes of the weights would not show."""
    before, after = settings.before["model"], resolve_public(settings.cfg)["model"]
    if after.get("_target_") == _NO_MODEL and not is_in_place:
        return
    advice = (
        "To train that model, choose a new hydra.run.dir and leave train.resume out. "
        f"If it is the same model under a new name, write that name in {run / 'config.yaml'}."
    )
    for name in ("_target_", "name", "heads", "lora.r", "lora.alpha", "lora.targets"):
        old, new = (None if (value := _get(section, name)) is _ABSENT else value for section in (before, after))
        if old != new and not (name == "name" and os.path.realpath(str(old)) == os.path.realpath(str(new))):
            raise StateError(
                f"The weights in {run} are another model's: it has model.{name}={old}, and this command {new}. {advice}"
            )
    if "${" in str(after.get("name")) and read_record(run).model not in (None, model_digest(settings.cfg)):
        raise StateError(f"The weights in {run} are another model's: {after['name']} had another value then. {advice}")


def _leaves(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each setting with its key. A list is one setting."""
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _leaves(value, (*key, name))
    else:
        yield key, node


def _get(config: Any, key: Key | str) -> Any:
    for name in key.split(".") if isinstance(key, str) else key:
        config = config.get(name, _ABSENT) if isinstance(config, Mapping) else _ABSENT
    return config


def _put(config: Config, key: Key, value: Any) -> None:
    if value is _ABSENT:
        return
    for name in key[:-1]:
        if not isinstance(config.get(name), dict):
            config[name] = {}
        config = config[name]
    config[key[-1]] = copy.deepcopy(value)


def _differences(first: Config, second: Config) -> list[str]:
    """The dotted keys whose values differ. A setting that is absent counts as null."""
    one, other = dict(_leaves(first)), dict(_leaves(second))
    return [".".join(map(str, key)) for key in one | other if one.get(key) != other.get(key)]


def _show(config: Config, key: str) -> str:
    value = _get(config, key)
    return "null" if value is _ABSENT else value if isinstance(value, str) else json.dumps(value, default=str)


def _code(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each setting that names code to run, and the name."""
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ():
        if key in ("_target_", "trust_remote_code") and value:
            yield f"{path}{key}", str(value)
        elif f"{path}{key}" == "plugins":
            yield from (("plugins", str(name)) for name in (value if isinstance(value, list) else [value]) if name)
        else:
            yield from _code(value, f"{path}{key}.")


def _shipped_code() -> set[str]:
    # Names are listed whole: a dotted name that only starts in this package can reach any module that it imports.
    shipped = {dotted_name(DATASET_REGISTRY.get(name)) for name in DATASET_REGISTRY}
    groups = (path for group in ("data", "model", "experiment") for path in (CONF_DIR / group).glob("*.yaml"))
    for path in (CONF_DIR / "config.yaml", *groups):
        named = _code(yaml.safe_load(path.read_bytes()))
        shipped |= {name for key, name in named if not key.startswith("hydra.") and "${" not in name}
    return shipped


def _refuse_code(merged: Config, own: Config, written: Config, folder: Path, trust_option: str) -> None:
    """Refuse code, and reads of the environment, that only the saved config asks for. A URL could carry those away."""
    shipped, asked = _shipped_code(), set(_code(own))
    code = [
        f"{key}={name}"
        for key, name in _code(merged)
        if (key, name) not in asked and not (key.endswith("_target_") and name in shipped)
    ]
    if code:
        raise ConfigError(
            f"{folder / 'config.yaml'} names code that is not part of this package: {', '.join(code)}. "
            f"Loading it would run that code. If you trust the run, add {trust_option}=true."
        )
    given = {**dict(values_in(written)), **private_interpolations(own)}
    reads = [(key, text) for key, text in private_interpolations(merged).items() if given.get(key) != text]
    if shown := ", ".join(f"{'.'.join(map(str, key))}={text}" for key, text in reads):
        raise ConfigError(
            f"{folder / 'config.yaml'} reads your environment: {shown}. If you trust the run, add {trust_option}=true."
        )


def _refuse_missing_secrets(merged: Config, folder: Path) -> None:
    if keys := [".".join(map(str, key)) for key, value in values_in(merged) if value == MISSING]:
        kind = "".join(f"{choice} " for choice in _choices(merged) if keys[0].startswith(choice.partition("=")[0]))
        raise ConfigError(
            f"{folder} was given a secret that it did not save: {', '.join(keys)}. "
            f"Give it again, as in {kind}++{keys[0]}=VALUE, or set it to null to go without."
        )


def _literal(config: Config) -> Config:
    """Escape what only looks like an interpolation: all saved values but the private ones are resolved already."""
    private = private_interpolations(config)
    texts = {key: value for key, value in values_in(config) if isinstance(value, str) and key not in private}
    return replace_values(config, {key: re.sub(r"(\\*)\$\{", r"\1\1\\${", text) for key, text in texts.items()})
