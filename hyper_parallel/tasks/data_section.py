"""What a data section would hand to its builder, without building the dataset."""

import inspect
from dataclasses import replace
from functools import wraps
from typing import Any

from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target


def configured_tokenizer(config: DatasetConfig, args: Any) -> Any:
    """What a builder that asked for one would get; None while `tokenizer.name` is unset."""
    return replace(config, target=Target(lambda tokenizer: tokenizer), data_transform=None).build(args=args)


def builder_arguments(parts: LoaderParts, config: DatasetConfig) -> dict[str, Any]:
    """All that the builder would be called with for the train split, its defaults included."""
    builder = config.target.callable

    # It wears the builder's signature, so that the tokenizer and the rest are built for it in the same way.
    @wraps(builder)
    def describe(**options: Any) -> dict[str, Any]:
        arguments = inspect.signature(builder).bind(**options)
        arguments.apply_defaults()
        return arguments.arguments

    target = Target.from_config(config.target.to_dict() | {"_target_": describe}, "data")
    runtime = {"args": parts.cfg, "base": None, "seed": parts.cfg.seed, "seq_len": parts.seq_len}
    return replace(config, target=target).build(**runtime, cache_dir=parts.cache_dir, storage=parts.storage)
