"""The `data` and `dataloader` sections. In YAML they are flat: a key that is no field here goes to the `_target_`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from hyper_parallel.data.errors import ConfigError, check_bool, check_choice, suggest
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.trainer.config.target import Function, Target, dotted_name, plain_section


@dataclass
class ModelAssetsConfig:
    """The tokenizer and the chat template that turn text into a model's tokens."""

    chat_template: str | Target[Any] | None = None
    tokenizer: Target[Any] | None = None

    @classmethod
    def from_config(cls, node: Any, key: str = "data.model_assets") -> "ModelAssetsConfig":
        """From a DictConfig or a dict. `key` is its dotted path, for messages."""
        values = {} if node is None else plain_section(node, key)
        template, tokenizer = values.pop("chat_template", None), values.pop("tokenizer", None)
        for name in values:
            raise ConfigError(f"{key}.{name} is not an option.{suggest(name, [each.name for each in fields(cls)])}")
        if not isinstance(template, str):
            template = _optional_target(template, f"{key}.chat_template")
        return cls(template, _optional_target(tokenizer, f"{key}.tokenizer"))

    def to_dict(self) -> dict[str, Any]:
        """The shape that the section has in YAML."""
        return _fields_to_dict(self)


@dataclass
class DatasetConfig:
    """The `data` section: a dataset's builder, and the tokenizer, template and transform that it is given."""

    target: Target[Any]
    model_assets: ModelAssetsConfig | Target[Any] = field(default_factory=ModelAssetsConfig)
    data_transform: Target[Any] | None = None

    @classmethod
    def from_config(cls, node: Any, key: str = "data") -> "DatasetConfig":
        """From a DictConfig or a dict. `key` is its dotted path, for messages."""
        values = plain_section(node, key)
        assets, transform = values.pop("model_assets", None), values.pop("data_transform", None)
        values["_target_"] = _choose_builder(values.pop("type", None), values.get("_target_"), key)
        if isinstance(assets, Target) or (isinstance(assets, dict) and "_target_" in assets):
            # The shipped tokenizer and chat template are still in the section, and this target replaces them.
            assets = Target.from_config(_without_shipped_assets(assets), f"{key}.model_assets", shipped=tuple)
        else:
            assets = ModelAssetsConfig.from_config(assets, f"{key}.model_assets")
        target = Target.from_config(values, key, shipped=_shipped_builders)
        # A key at another type's default is dropped as left over. These defaults are not what other types do.
        for name in ("reset_attention_mask", "reset_position_ids"):
            if values.get(name) is not None and not target.accepts(name) and target.callable in _shipped_builders():
                raise ConfigError(
                    f"{key}.{name} is an option only of data=gpt. Every other type keeps samples apart, and starts the "
                    "positions of each at 0. Unset it, or use data=gpt."
                )
        return cls(target, assets, _optional_target(transform, f"{key}.data_transform"))

    def build(self, **runtime: Any) -> Any:
        """Build the dataset. `tokenizer`, `chat_template` and `data_transform` are built if needed and not passed."""

        @functools.cache
        def part(name: str) -> Any:
            if name in runtime:
                return runtime[name]
            if name == "data_transform":
                return self.data_transform and self.data_transform.build_callback(**arguments(self.data_transform, 3))
            if isinstance(self.model_assets, Target):
                if name == "model_assets":
                    return self.model_assets.build(**runtime)
                assets = part("model_assets")
                return assets.get(name) if isinstance(assets, dict) else getattr(assets, name, None)
            value = getattr(self.model_assets, name, None)
            return value.build(**arguments(value, _PARTS.index(name))) if isinstance(value, Target) else value

        def arguments(target: Target[Any], count: int) -> dict[str, Any]:
            # A value that the target's own section sets is more specific than the shared one.
            names = [name for name in _PARTS[:count] if target.accepts(name) and target.arguments.get(name) is None]
            return {**runtime, **{name: part(name) for name in names}}

        if self.data_transform is not None and not self.target.accepts("data_transform"):
            raise ConfigError(f"data.data_transform is set, but {dotted_name(self.target.callable)} takes none.")
        return self.target.build(**arguments(self.target, len(_PARTS)))

    def to_dict(self) -> dict[str, Any]:
        """The shape that the section has in YAML."""
        return _fields_to_dict(self)

    def __getattr__(self, name: str) -> Any:
        return _target_argument(self, name)


# In the order of building: each may ask for those before it.
_PARTS = ("model_assets", "tokenizer", "chat_template", "data_transform")


@dataclass
class DataLoaderConfig:
    """The `dataloader` section: a loader, its callbacks and its sampling order."""

    target: Target[Any]
    collate_fn: Target[Any] | None = None
    get_batch: Target[Any] | None = None
    sampler_type: Literal["single", "cyclic"] = "single"
    data_rearrange_map: Any = None
    data_sharding: bool = False
    use_background_prefetcher: bool = False

    def __post_init__(self) -> None:
        check_choice("dataloader.sampler_type", self.sampler_type, ("single", "cyclic"))
        check_bool("dataloader.data_sharding", self.data_sharding)
        check_bool("dataloader.use_background_prefetcher", self.use_background_prefetcher)

    @classmethod
    def from_config(cls, node: Any, key: str = "dataloader") -> "DataLoaderConfig":
        """From a DictConfig or a dict. `key` is its dotted path, for messages."""
        values = plain_section(node, key)
        reserved = {each.name: values.pop(each.name) for each in fields(cls)[1:] if each.name in values}
        for name in ("collate_fn", "get_batch"):
            node = reserved.get(name)
            reserved[name] = None if node is None else Target.from_config(node, f"{key}.{name}", _shipped_loaders)
        return cls(Target.from_config(values, key, shipped=_shipped_loaders), **reserved)

    def build(self, **runtime: Any) -> Any:
        """Build the loader. It also gets each other field of this class that its signature names."""
        own = {}
        for each in fields(self)[1:]:
            if each.name not in runtime and self.target.accepts(each.name):
                value = getattr(self, each.name)
                if value is not None:
                    own[each.name] = value.build_callback(**runtime) if isinstance(value, Target) else value
        return self.target.build(**own, **runtime)

    def to_dict(self) -> dict[str, Any]:
        """The shape that the section has in YAML."""
        return _fields_to_dict(self)

    def __getattr__(self, name: str) -> Any:
        return _target_argument(self, name)


def _optional_target(node: Any, key: str) -> Target[Any] | None:
    return None if node is None else Target.from_config(node, key)


def _choose_builder(kind: str | None, target: Any, key: str) -> Any:
    if kind is None:
        if target is None:
            raise ConfigError(f"Set {key}.type to one of {', '.join(DATASET_REGISTRY)}, or {key}._target_.")
        return target
    builder = DATASET_REGISTRY.get(str(kind))
    if target not in (None, dotted_name(builder)):
        if Target.from_config({"_target_": target}, key).callable is not builder:
            raise ConfigError(
                f"{key}.type={kind} means {dotted_name(builder)}, but {key}._target_ is {target}. Set only one of them."
            )
        return target
    # A builder defined inside a function has no name that could be imported.
    return builder if "<" in dotted_name(builder) else dotted_name(builder)


def _without_shipped_assets(assets: Any) -> Any:
    if isinstance(assets, Target):
        return assets
    target = Target.from_config({"_target_": assets["_target_"]}, "data.model_assets")
    return {name: value for name, value in assets.items() if name != "tokenizer" or target.accepts(name)}


def _shipped_builders() -> Iterator[Function]:
    builders = map(DATASET_REGISTRY.get, DATASET_REGISTRY)
    return (builder for builder in builders if builder.__module__.startswith("hyper_parallel."))


def _shipped_loaders() -> list[Function]:
    names = ("distributed_data.loader.PackingDataLoader", "batching.get_batch.GetBatch")
    return [Target(f"hyper_parallel.{name}").callable for name in names]


def _fields_to_dict(config: Any) -> dict[str, Any]:
    values = {each.name: getattr(config, each.name) for each in fields(config)}
    values = {name: value.to_dict() if hasattr(value, "to_dict") else value for name, value in values.items()}
    return {**values.pop("target", {}), **values}


def _target_argument(config: Any, name: str) -> Any:
    # Through __dict__, because copy and pickle ask for attributes before there are any.
    target = config.__dict__.get("target")
    arguments = {} if target is None else target.arguments
    if name not in arguments:
        raise AttributeError(f"{type(config).__name__} has no field or argument {name!r}.{suggest(name, arguments)}")
    return arguments[name]


def configured_tokenizer(config: DatasetConfig, args: Any) -> Any:
    """The tokenizer that the section's builder would get, or None if `tokenizer.name` is unset."""
    return replace(config, target=Target(lambda tokenizer: tokenizer), data_transform=None).build(args=args)


def configured_template(config: DatasetConfig, args: Any) -> Any:
    """The chat template that the section names, or None if it is the tokenizer's own."""
    return replace(config, target=Target(lambda chat_template: chat_template), data_transform=None).build(args=args)
