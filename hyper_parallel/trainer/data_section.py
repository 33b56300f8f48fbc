"""Takes the `data` section apart: into its sources, and each into its builder's options and the recipe's own."""

from typing import Any

from hyper_parallel.data.attributes import ATTRIBUTE_KEYS
from hyper_parallel.data.blend import LIMIT_KEYS
from hyper_parallel.data.blend.fim_options import check_fim
from hyper_parallel.data.blend.nesting import flatten_sources, is_group
from hyper_parallel.data.errors import ConfigError, check_choice
from hyper_parallel.data.mixture.weights import source_option
from hyper_parallel.trainer.build_dataset import SPLIT_KINDS
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import plain_section

# The options that every source has, whatever its builder.
RECIPE_KEYS = (*LIMIT_KEYS, *ATTRIBUTE_KEYS, "split_by", "fim")


def take_recipe_options(section: dict[str, Any], key: str) -> dict[str, Any]:
    """Remove them, and return those that are set. One that a user's builder names stays the builder's."""
    taken, head = {}, {name: section.get(name) for name in ("type", "_target_")}
    for name in RECIPE_KEYS:
        if section.get(name) is None:
            section.pop(name, None)
        elif not DatasetConfig.from_config(head, key).target.accepts(name):
            taken[name] = section.pop(name)
    check_choice(f"{key}.split_by", taken.get("split_by", "position"), SPLIT_KINDS)
    if "fim" in taken:
        check_fim(key, taken["fim"])
    return taken


def take_attribute_options(recipe: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `with_attributes`. `where` is one of the limits too, so it stays among them."""
    taken = {key: recipe.pop(key) for key in ATTRIBUTE_KEYS if key in recipe}
    return taken | {key: recipe[key] for key in ("where",) if key in recipe}


def blend_sources(data: dict[str, Any]) -> dict[str, Any]:
    head = {key: data.get(key) for key in ("type", "_target_")}
    if "sources" not in data or not DatasetConfig.from_config(head).target.accepts("openers"):
        return {}
    if data.get("data_transform") is not None:
        raise ConfigError("A blend takes no data.data_transform. Set +data.sources.NAME.data_transform for a source.")
    named = plain_section(data["sources"] or {}, "data.sources")
    data["sources"] = (
        flatten_sources({name: node for name, node in named.items() if node is not None}) or data["sources"]
    )
    return {name: node for name, node in (data["sources"] or {}).items() if not is_group(node)}


def source_section(name: str, node: Any, blend: dict[str, Any]) -> DatasetConfig:
    """A source takes the blend's tokenizer and chat template unless it has its own."""
    key = source_option(name)
    values = {option: value for option, value in node.items() if option != "weight"}
    own = plain_section(values.get("model_assets") or {}, f"{key}.model_assets")
    shared = plain_section(blend.get("model_assets") or {}, "data.model_assets")
    values["model_assets"] = own if "_target_" in own else {**shared, **own}
    source = DatasetConfig.from_config(values, key)
    if values.get("split") is None and blend.get("split") is not None and source.target.accepts("split"):
        return DatasetConfig.from_config({**values, "split": blend["split"]}, key)
    return source
