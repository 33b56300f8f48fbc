"""What a dataset knows about the tokenizer behind its ids, and the check that two datasets share one."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.garbage import without_collections
from hyper_parallel.data.hashing import fingerprint

# Each fact's name on a dataset and in a manifest.
ATTRIBUTES = ("vocab_size", "pad_id", "tokenizer_name", "vocab_fingerprint", "media_token_ids", "chat_templates")
VOUCH = "If you know that their ids mean the same, set tokenizer.check=false."


@without_collections()
def vocab_fingerprint(vocabulary: Mapping[str, int]) -> str:
    """A digest of a vocabulary. Leave out added tokens, so that a base model and its chat model agree."""
    return fingerprint(dict(vocabulary))


def is_tokenizer(value: Any) -> bool:
    """Whether the value is a transformers tokenizer. It does not import transformers."""
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__)


def is_processor(value: Any) -> bool:
    return any(kind.__name__ == "ProcessorMixin" for kind in type(value).__mro__)


def vocab_fingerprint_of(tokenizer: Any) -> str:
    """The `vocab_fingerprint` of a transformers tokenizer."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return vocab_fingerprint(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False))
    base = {token: number for token, number in tokenizer.get_vocab().items() if number < tokenizer.vocab_size}
    return vocab_fingerprint(base)


def _vocabulary_mismatch(first: str, second: str) -> Exception:
    return DataError(
        f"{first} and {second} were prepared with different vocabularies, so their ids mean different things. "
        "Prepare them with one tokenizer."
    )


class Vocabulary(NamedTuple):
    """Facts about the tokenizer that made a dataset's ids. Each is None if it is unknown.

    - `name`: a hub name or a folder.
    - `fingerprint`: of the base vocabulary, without added tokens.
    - `media_token_ids`: placeholder id to the model's own id.
    - `chat_templates`: each different one that rendered the data, as a tokenizer's `chat_template` would hold it.
    """

    size: int | None = None
    pad_id: int | None = None
    name: str | None = None
    fingerprint: str | None = None
    media_token_ids: Mapping[int, int] | None = None
    chat_templates: Sequence[Any] | None = None

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "Vocabulary":
        """The vocabulary of a transformers tokenizer, or an unknown one for None."""
        if tokenizer is None:
            return cls()
        name = tokenizer.name_or_path or None
        name = os.path.abspath(name) if name and os.path.isdir(name) else name
        return cls(len(tokenizer), tokenizer.pad_token_id, name, vocab_fingerprint_of(tokenizer))

    @classmethod
    def declared_by(cls, owner: Any) -> "Vocabulary":
        """Read the `ATTRIBUTES` that a dataset, a manifest or a user's object has."""
        return cls(*(getattr(owner, name, None) for name in ATTRIBUTES))

    @classmethod
    def merge(
        cls,
        parts: Mapping[str, "Vocabulary"],
        mismatch: Callable[[str, str], Exception] = _vocabulary_mismatch,
        unanimous: bool = True,
        check: bool = True,
    ) -> "Vocabulary":
        """Combine the vocabularies of datasets that are trained on together, by name. Raise if their ids conflict.

        unanimous: keep a pad id or a name only if all parts have the same. Otherwise the first known one is kept.
        check: false accepts different vocabularies.
        """
        owners = {part.fingerprint: name for name, part in parts.items() if part.fingerprint is not None}
        if len(owners) > 1 and check:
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

        templates = {fingerprint(each): each for part in parts.values() for each in part.chat_templates or ()}
        sizes = [part.size for part in parts.values() if part.size is not None]
        return cls(
            max(sizes) if len(sizes) == len(parts) else None,
            shared([part.pad_id for part in parts.values()]),
            shared([part.name for part in parts.values()]),
            next(iter(owners), None),
            {placeholder: token for placeholder, (token, _) in media.items()} or None,
            list(templates.values()) or None,
        )


class LargestToken(NamedTuple):
    """The largest token id found. `exact` is false if only part of the corpus was read, so a larger may exist."""

    id: int
    exact: bool
