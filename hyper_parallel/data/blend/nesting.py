"""Sources that hold sources. A blend is flat, so a member of the group `code` is the source `code/NAME`."""

from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.mixture.weights import SEPARATOR, source_option

_OF_GROUP = ("weight", "max_tokens")
_OF_BLEND = ("weight_unit", "blend_strategy", "stopping_strategy")
_MAX_DEPTH = 8


def is_group(options: Any) -> bool:
    """Whether a source's options are those of one that holds sources."""
    if not isinstance(options, Mapping) or options.get("_target_") is not None:
        return False
    return "sources" in options and options.get("type") in (None, "blend")


def flatten_sources(sources: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Each group with just its weight and budget, and then its members. Its other options are their defaults."""
    flat: dict[str, Any] = {}
    for name, options in sources.items():
        own = {name: options}
        if is_group(options):
            own = {name: {"sources": {}} | {key: options[key] for key in _OF_GROUP if key in options}}
            own |= flatten_sources(_members(name, options, depth), depth + 1)
        for twice in flat.keys() & own.keys():
            raise ConfigError(f"data.sources has two sources that are called {twice}. Rename one.")
        flat |= own
    return flat


def _members(name: str, options: Mapping[str, Any], depth: int) -> dict[str, Any]:
    for key in options.keys() & _OF_BLEND:
        raise ConfigError(f"{source_option(name)}.{key} holds for a whole blend. Set data.{key}.")
    members = options["sources"]
    if not isinstance(members, Mapping) or not all(isinstance(own, Mapping | None) for own in members.values()):
        raise ConfigError(f"{source_option(name)}.sources must give each source's options by its name.")
    if depth >= _MAX_DEPTH:
        raise ConfigError(f"{source_option(name)} is nested more than {_MAX_DEPTH} deep.")
    for member in (member for member, own in members.items() if options.get("exclude") and "exclude" in (own or ())):
        raise ConfigError(
            f"{source_option(name)} and its member {member} both have exclude, and the group's list would not hold "
            "for that member. Give all entries in one of them."
        )
    shared = {key: value for key, value in options.items() if key not in ("type", "sources", *_OF_GROUP)}
    return {f"{name}{SEPARATOR}{member}": {**shared, **own} for member, own in members.items() if own is not None}
