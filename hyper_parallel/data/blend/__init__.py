"""`data=blend`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from hyper_parallel.data.attributes import ATTRIBUTE_KEYS, with_attributes
from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.blend.fim_options import with_fim
from hyper_parallel.data.blend.nesting import flatten_sources, is_group
from hyper_parallel.data.errors import ConfigError, EmptySplitError, UserError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.mixture.weights import SEPARATOR, is_used, read_weight, source_option
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage

LIMIT_KEYS = ("max_passes", "exclude", "on_unmatched", "where", "repeats", "max_tokens")


def limits_in(options: Mapping[str, Any], keys: Sequence[str] = LIMIT_KEYS) -> dict[str, Any]:
    """A source's options among `keys`, unless the source's builder has an option of that name itself."""
    given = {key: options[key] for key in keys if key in options}
    is_known = given and options.get("type") in DATASET_REGISTRY
    named = inspect.signature(DATASET_REGISTRY.get(options["type"])).parameters if is_known else ()
    return {key: value for key, value in given.items() if key not in named}


def limit_keys(split_name: str) -> Sequence[str]:
    """An evaluation gives each document that `where` chooses, once."""
    return LIMIT_KEYS if split_name == "train" else ("where",)


def _open_by_type(name: str, options: Mapping[str, Any], shared: Mapping[str, Any]) -> Any:
    taken = ("type", "weight", *limits_in(options, (*LIMIT_KEYS, *ATTRIBUTE_KEYS, "fim")))
    own = {key: value for key, value in options.items() if key not in taken}
    if "type" not in options:
        raise ConfigError(f"{source_option(name)} needs a type: one of {', '.join(DATASET_REGISTRY)}.")
    builder = DATASET_REGISTRY.get(options["type"])
    named = inspect.signature(builder).parameters
    if shared["split_name"] != "train" and "split_name" not in named:
        raise EmptySplitError(f"It has no {shared['split_name']} split.")
    source = builder(**{**{key: value for key, value in shared.items() if key in named and value is not None}, **own})
    storage = shared["storage"] or Storage(cache_dir=shared["cache_dir"])
    source = with_attributes(source, source_option(name), storage, **limits_in(options, (*ATTRIBUTE_KEYS, "where")))
    fim = limits_in(options, ["fim"]).get("fim") if shared["split_name"] == "train" else None
    return with_fim(source, source_option(name), fim, lambda: own.get("tokenizer") or shared.get("tokenizer"))


def _open_if_there(name: str, opener: Callable[[], Any]) -> Any:
    """A source without weight may be one that is only evaluated, or one that was retired and deleted."""
    try:
        return opener()
    except EmptySplitError:
        raise
    except UserError as error:
        logger.warning("data.sources.%s, which has weight 0, is not evaluated: %s", name, error)
        raise EmptySplitError(str(error)) from error


@DATASET_REGISTRY.register("blend")
def build_blend_dataset(
    *,
    sources: Mapping[str, Mapping[str, Any]] | None = None,
    weight_unit: str = "tokens",
    blend_strategy: str = "global_interleave",
    stopping_strategy: str | None = None,
    split: SplitWeights = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
    openers: Mapping[str, Callable[[], Any]] | None = None,
    source_options: Mapping[str, Any] | None = None,
    fields: Mapping[str, str] | None = None,
    check_tokenizers: bool = True,
) -> BlendDataset:
    """Each source is `{type, weight, max_passes, exclude, ...that type's options}`; with none, demo data is blended.

    One with `sources` holds those: it has a `weight` and `max_tokens`, and its other options are their defaults.
    `source_options`, such as a tokenizer, go to each source that takes them. `openers` replace the registry.
    An evaluation split gives each sample of each source once, whatever the weights and strategies.
    """
    sources = sources or {"text": {"type": "indexed", "weight": 3}, "chat": {"type": "chat", "weight": 1}}
    sources = flatten_sources(sources)
    members = {name: options for name, options in sources.items() if not is_group(options)}
    shared: dict[str, Any] = {"split": split, "split_name": split_name, "storage": storage, "cache_dir": cache_dir}
    shared |= {"fields": fields, **(source_options or {})}
    opened: dict[str, Any] = {name: partial(_open_by_type, name, options, shared) for name, options in members.items()}
    opened |= openers or {}
    weights = {name: options.get("weight") for name, options in sources.items()}
    keys = limit_keys(split_name)
    limits = {
        name: read_limits(source_option(name), **limits_in(options, keys), storage=storage)
        for name, options in sources.items()
    }
    if split_name != "train":
        given = {name: weight for name, weight in weights.items() if weight is not None}
        unused = [name for name in given if not is_used(read_weight(f"{source_option(name)}.weight", given[name]))]
        in_unused = tuple(name + SEPARATOR for name in unused if name not in members)
        unused = [name for name in members if name in unused or name.startswith(in_unused)]
        opened |= {name: partial(_open_if_there, name, opened[name]) for name in unused}
        weights, weight_unit = dict.fromkeys(members, 1), "tokens"
        blend_strategy, stopping_strategy = "global_interleave", "all_exhausted_without_replacement"
    return BlendDataset(
        opened,
        weights,
        weight_unit=weight_unit,
        blend_strategy=blend_strategy,
        stopping_strategy=stopping_strategy,
        optional=split_name != "train",
        limits=limits,
        check_tokenizers=check_tokenizers,
    )
