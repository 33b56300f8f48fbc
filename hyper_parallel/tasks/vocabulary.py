"""The tokenizer that a data section configures, and whether prepared ids are its own."""

from dataclasses import replace
from typing import Any

from hyper_parallel.data.indexed.manifest import vocab_fingerprint
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target


def configured_tokenizer(config: DatasetConfig, args: Any) -> Any:
    """What a builder that asked for one would get; None while `tokenizer.name` is unset."""
    return replace(config, target=Target(lambda tokenizer: tokenizer), data_transform=None).build(args=args)


def fingerprint_of(tokenizer: Any) -> str:
    """As a manifest stores it."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return vocab_fingerprint(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False))
    return vocab_fingerprint({token: id for token, id in tokenizer.get_vocab().items() if id < tokenizer.vocab_size})
