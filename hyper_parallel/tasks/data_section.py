"""What a data section would hand to its builder, without building the dataset."""

import inspect
from dataclasses import replace
from typing import Any

from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target


def configured_tokenizer(config: DatasetConfig, args: Any) -> Any:
    """What a builder that asked for one would get; None while `tokenizer.name` is unset."""
    return replace(config, target=Target(lambda tokenizer: tokenizer), data_transform=None).build(args=args)


def builder_arguments(parts: LoaderParts, config: DatasetConfig) -> dict[str, Any]:
    """All that the builder would be called with for the train split, its defaults included."""
    target = Target.from_config(
        config.target.to_dict() | {"_target_": config.target.callable, "_partial_": True}, "data"
    )
    runtime = {"args": parts.cfg, "base": None, "seed": parts.cfg.seed, "seq_len": parts.seq_len}
    runtime |= {"fields": parts.fields} if parts.fields else {}
    bound = replace(config, target=target).build(**runtime, cache_dir=parts.cache_dir, storage=parts.storage)
    # The signature of a partial has its bound arguments as defaults.
    return {name: each.default for name, each in inspect.signature(bound).parameters.items()}


def configured_template(config: DatasetConfig, args: Any) -> Any:
    """The chat template that the section names; None for the tokenizer's own."""
    return replace(config, target=Target(lambda chat_template: chat_template), data_transform=None).build(args=args)
