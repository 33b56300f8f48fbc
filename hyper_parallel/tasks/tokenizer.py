"""The tokenizer that a data section configures."""

from dataclasses import replace
from typing import Any

from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target


def configured_tokenizer(config: DatasetConfig, args: Any) -> Any:
    """What a builder that asked for one would get; None while `tokenizer.name` is unset."""
    return replace(config, target=Target(lambda tokenizer: tokenizer), data_transform=None).build(args=args)
