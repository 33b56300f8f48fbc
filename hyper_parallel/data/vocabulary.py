"""What token ids mean: a tokenizer's facts, as a dataset knows them."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.hashing import fingerprint

# Each fact's name on a dataset and in a manifest.
ATTRIBUTES = ("vocab_size", "pad_id", "tokenizer_name", "vocab_fingerprint", "media_token_ids")


@contextmanager
def without_collections() -> Iterator[None]:
    """An object for each token sets off full collections, which with torch imported take longer than the work."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collections()
def vocab_fingerprint(vocabulary: Mapping[str, int]) -> str:
    """For a vocabulary without its added tokens, so that a base model and its chat model agree."""
    return fingerprint(dict(vocabulary))


def is_tokenizer(value: Any) -> bool:
    """Whether it is one of transformers', which a user's `_target_` need not be."""
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__)


def is_processor(value: Any) -> bool:
    return any(kind.__name__ == "ProcessorMixin" for kind in type(value).__mro__)


def vocab_fingerprint_of(tokenizer: Any) -> str:
    """For a transformers tokenizer."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return vocab_fingerprint(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False))
    base = {token: number for token, number in tokenizer.get_vocab().items() if number < tokenizer.vocab_size}
    return vocab_fingerprint(base)


def _prepared_apart(first: str, second: str) -> Exception:
    return DataError(
        f"{first} and {second} were prepared with different vocabularies, so their ids mean different things. "
        "Prepare them with one tokenizer."
    )


class Vocabulary(NamedTuple):
    """Each fact is None where it is unknown.

    - `name`: a hub name or a folder.
    - `fingerprint`: of the base vocabulary, without added tokens.
    - `media_token_ids`: placeholder id to the model's own id.
    """

    size: int | None = None
    pad_id: int | None = None
    name: str | None = None
    fingerprint: str | None = None
    media_token_ids: Mapping[int, int] | None = None

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "Vocabulary":
        """Of a transformers tokenizer; nothing is known of None."""
        if tokenizer is None:
            return cls()
        name = tokenizer.name_or_path or None
        name = os.path.abspath(name) if name and os.path.isdir(name) else name
        return cls(len(tokenizer), tokenizer.pad_token_id, name, vocab_fingerprint_of(tokenizer))

    @classmethod
    def declared_by(cls, owner: Any) -> "Vocabulary":
        """From those of `ATTRIBUTES` that a dataset, a manifest or a user's object has."""
        return cls(*(getattr(owner, name, None) for name in ATTRIBUTES))

    @classmethod
    def merge(
        cls,
        parts: Mapping[str, "Vocabulary"],
        mismatch: Callable[[str, str], Exception] = _prepared_apart,
        unanimous: bool = True,
    ) -> "Vocabulary":
        """Of data that is trained on together, by each part's name. Parts whose ids mean other things are refused.

        unanimous: a pad id or a name holds only if every part has it; otherwise the first that is known holds.
        """
        owners = {part.fingerprint: name for name, part in parts.items() if part.fingerprint is not None}
        if len(owners) > 1:
            raise mismatch(*list(owners.values())[:2])
        media: dict[int, tuple[int, str]] = {}
        for name, part in parts.items():
            for placeholder, token in (part.media_token_ids or {}).items():
                known, owner = media.setdefault(placeholder, (token, name))
                if known != token:
                    raise ConfigError(
                        f"{owner} gives the media placeholder {placeholder} the id {known}, and {name} the id {token}. "
                        "Give both the same processor and token ids."
                    )

        def shared(values: list[Any]) -> Any:
            if unanimous:
                return values[0] if len(set(values)) == 1 else None
            return next((value for value in values if value is not None), None)

        sizes = [part.size for part in parts.values() if part.size is not None]
        return cls(
            max(sizes) if len(sizes) == len(parts) else None,
            shared([part.pad_id for part in parts.values()]),
            shared([part.name for part in parts.values()]),
            next(iter(owners), None),
            {placeholder: token for placeholder, (token, _) in media.items()} or None,
        )


class LargestToken(NamedTuple):
    """`exact` is false where only part of the corpus was read, so that a larger id may exist."""

    id: int
    exact: bool
