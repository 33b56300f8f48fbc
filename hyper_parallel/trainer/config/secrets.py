"""Keeps a config's secrets, and what it reads from the environment, out of files and messages."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import logger
from hyper_parallel.trainer.config.target import plain

Key = tuple[Any, ...]

_VARIABLE = "HYPER_PARALLEL_SECRET_"
_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|connection_string|^(pwd|auth|authorization|key|sig|signature)$"
    r"|(api|access|account|private|auth|license|subscription)[-_]?key"
    r"|(^|[-_]|access|auth|api)(?<!bos_)(?<!eos_)(?<!eod_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$"
)
_SECTIONS = ("auth", "cookies", "credential", "credentials", "headers", "secrets")
# The keys below these are the names of a user's sources, columns and roles.
_FREE_NAMES = ("sources", "fields", "keys", "roles")
_WELL_KNOWN = re.compile(r"(hf_|gh[pos]_|github_pat_|sk-(\w+-)*)[A-Za-z0-9]{20,}[\w-]*|Bearer \S+")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]+)\s*[,}]")
# Replacing a shorter text would garble messages.
_SHORTEST_SCRUBBED = 6

_known: set[str] = set()


def is_secret(key: Key, value: Any) -> bool:
    """Whether a setting is a credential, by its name, by the section that it is in, or by the form of its value."""
    names = [str(name).lower() for name in key if not isinstance(name, int)]
    names = [name for parent, name in zip(["", *names], names, strict=False) if parent not in _FREE_NAMES] or [""]
    if not isinstance(value, str):
        return type(value) is int and "passw" in names[-1]
    if not value or names[-1] == "_target_" or _SPECIAL_TOKEN.fullmatch(value):
        return False
    # Alone, `key` is as often a column as a login. It is a login among the options of an object store.
    is_named = _NAME.search(names[-1]) and (names[-1] != "key" or any("options" in name for name in names))
    return bool(is_named or _WELL_KNOWN.fullmatch(value) or set(names) & set(_SECTIONS))


def is_literal_secret(key: Key, value: Any) -> bool:
    return is_secret(key, value) and "${" not in str(value)


def values_in(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each scalar in nested mappings and lists, with its key."""
    if isinstance(node, Mapping | list):
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from values_in(value, (*key, name))
    else:
        yield key, node


def replace_values(node: Any, values: Mapping[Key, Any], key: Key = ()) -> Any:
    """A copy of nested mappings and lists, with `values` at their keys."""
    if key in values:
        return values[key]
    if isinstance(node, Mapping):
        return {name: replace_values(value, values, (*key, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [replace_values(value, values, (*key, place)) for place, value in enumerate(node)]
    return node


def references(key: Key, text: str) -> list[Key]:
    """The keys that the interpolations in a setting's text name."""
    return [(*(key[: -len(dots)] if dots else ()), *name.split(".")) for dots, name in _REFERENCE.findall(text)]


def private_interpolations(config: Any) -> dict[Key, str]:
    """The interpolations of an unresolved config that would give a secret or a value of the environment."""
    values = dict(values_in(config))
    texts = {key: text for key, text in values.items() if isinstance(text, str) and "${" in text}
    found = {key: text for key, text in texts.items() if "oc.env:" in text}
    secrets = [key for key, value in values.items() if value == MISSING or is_secret(key, value)]

    def leads_there(key: Key, text: str) -> bool:
        private = [tuple(map(str, each)) for each in (*found, *secrets)]
        return any(each[: len(named)] == named for named in references(key, text) for each in private)

    # The package's own resolvers give only a builder's name or a length.
    others = {key: text for key, text in texts.items() if not text.startswith("${hp.")}
    while more := {key: text for key, text in others.items() if key not in found and leads_there(key, text)}:
        found |= more
    return found


def resolve_public(cfg: DictConfig) -> dict[str, Any]:
    """The config as plain values. Its `private_interpolations` stay as they were written."""
    return replace_values(plain(cfg, ""), private_interpolations(OmegaConf.to_container(cfg)))


def without_secrets(config: Any) -> Any:
    """Plain values, with OmegaConf's mark of a missing value in place of each secret."""
    hidden = (key for key, value in values_in(config) if _VARIABLE in str(value) or is_literal_secret(key, value))
    return replace_values(config, dict.fromkeys(hidden, MISSING))


def move_to_environment(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command line with an `${oc.env:...}` for each secret, and those variables.

    Hydra prints and saves overrides, and may name folders by them, and W&B records the command line.
    """
    moved, variables = [], dict[str, str]()
    for argument in arguments:
        name, equals, text = argument.partition("=")
        for secret in dict.fromkeys(_secrets_of(argument)):
            variable = f"{_VARIABLE}{len(variables) + 1}"
            whole = rf"""(?<![^\s:,\[('"]){re.escape(secret)}(?![^\s,}}\])'"])"""
            variables[variable], text = secret, re.sub(whole, f"${{oc.env:{variable}}}", text)
        moved.append(name + equals + text)
        if _secrets_of(moved[-1]):
            raise _unreadable(name)
    _known.update(variables.values())
    return moved, variables


def _secrets_of(argument: str) -> list[str]:
    name, equals, text = argument.partition("=")
    if not equals or name.startswith("-"):
        return []
    key = tuple(name.lstrip("+~").split("."))
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:
        # Hydra's message would quote it.
        if is_secret(key, text) or any(is_secret((inner,), text) for inner in re.findall(r"([\w-]+):(?!//)", text)):
            raise _unreadable(name) from None
        return []
    value = list(override.sweep_iterator()) if override.is_choice_sweep() else override.value()
    values = ((at, each.text if isinstance(each, QuotedString) else each) for at, each in values_in(value, key))
    return [str(each) for at, each in values if is_literal_secret(at, each)]


def _unreadable(name: str) -> ConfigError:
    return ConfigError(
        f"{name} holds a secret, and cannot be read. Put the secret in a variable, and write '${{oc.env:NAME}}' for it."
    )


def remember(cfg: DictConfig) -> None:
    """Have `scrub`, and with it the package's log, hide this config's secrets from now on."""
    _known.update(str(value) for key, value in values_in(plain(cfg, "")) if is_secret(key, value))
    logger.addFilter(_scrub_record)


def scrub(text: str) -> str:
    """A message without the secrets that this process has seen, which another library's error may quote."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SCRUBBED else text
    return text


def _scrub_record(record: logging.LogRecord) -> bool:
    if (shown := scrub(message := record.getMessage())) != message:
        record.msg, record.args = shown, None
    return True
