"""Refuses a run whose token files, text sources and model go by different tokenizers."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.mixture.weights import source_option
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.data.vocabulary import VOUCH, is_processor, vocab_fingerprint, vocab_fingerprint_of


class _KnownTokenizer:
    """What one part of a run knows of its tokenizer. `options` say how to load it, if only its name is known."""

    def __init__(self, subject: str, name: str | None, fingerprint: str | None = None, **options: Any) -> None:
        self.subject, self.name, self._known, self._options = subject, name, fingerprint, options

    def __str__(self) -> str:
        return f"{self.subject} {self.name or 'a tokenizer without a name'}"

    @cached_property
    def fingerprint(self) -> str | None:
        """That of its vocabulary, or None if the tokenizer cannot be loaded."""
        if self._known is not None or self.name is None:
            return self._known
        if os.path.isfile(self.name):  # datatrove may name a tokenizer.json
            with suppress(OSError, ValueError, KeyError, TypeError), open(self.name, "rb") as file:
                return vocab_fingerprint(json.load(file)["model"]["vocab"])
        with suppress(ConfigError):
            return vocab_fingerprint_of(build_tokenizer(self.name, **self._options))
        return None

    def agrees_with(self, other: "_KnownTokenizer") -> bool:
        if self._known and other._known:
            return self._known == other._known
        if self.name == other.name and not os.path.exists(self.name or ""):
            return True
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self._short_name == other._short_name

    @property
    def _short_name(self) -> str:
        """gpt2 and openai-community/gpt2 are one tokenizer."""
        return (self.name or "").removesuffix("/tokenizer.json").rstrip("/").rpartition("/")[2].lower()


def check_tokenizers(cfg: Any, sources: Mapping[Any, Dataset], given: Any = None, is_used: bool = False) -> None:
    """Compare all that is known of the tokenizers of the open `sources`, the config and the model.

    given: a tokenizer or processor that stands for `tokenizer.name`.
    is_used: a source was tokenised with that tokenizer, and so speaks for it.
    """
    claims = [claim for name, source in sources.items() for claim in _of_source(name, source)]
    trusts, model = cfg.tokenizer.trust_remote_code, cfg.get("model") or {}
    expected = []
    if given is not None and not is_used:
        given = given.tokenizer if is_processor(given) else given
        expected.append(_KnownTokenizer("the tokenizer is", given.name_or_path, vocab_fingerprint_of(given)))
    elif cfg.tokenizer.name is not None and not is_used and cfg.tokenizer.name != model.get("name"):
        expected.append(_KnownTokenizer("tokenizer.name is", cfg.tokenizer.name, trust_remote_code=trusts))
    if model.get("name") is not None and not (is_used and given is None and model["name"] == cfg.tokenizer.name):
        expected.append(_KnownTokenizer("the model is", model["name"], trust_remote_code=trusts))
    # A vocabulary is the surest thing to compare the others with.
    claims.sort(key=lambda claim: claim._known is None)
    for claim in [*claims[1:], *expected] if claims else ():
        # A model that was saved without a tokenizer says nothing of its ids.
        if not claim.agrees_with(claims[0]) and (claim not in expected or claim.fingerprint):
            is_sure = claim.fingerprint and claims[0].fingerprint
            raise ConfigError(
                f"The tokenizers differ: {claims[0]}, but {claim}. "
                + (
                    "Their vocabularies differ"
                    if is_sure
                    else "One of them is not at hand to compare, but their names differ"
                )
                + f", so the same id would mean two things. Tokenise all the data with the model's tokenizer. {VOUCH}"
            )


def _of_source(name: str | None, source: Dataset) -> Iterator[_KnownTokenizer]:
    if source.vocab_fingerprint is not None:
        option = "the data" if name is None else source_option(name)
        yield _KnownTokenizer(f"{option} was tokenised with", source.tokenizer_name, source.vocab_fingerprint)
    for tokenizer, file in source.named_tokenizers().items():
        # A name in a data file is never fetched.
        yield _KnownTokenizer(f"{file} was written with", tokenizer, local_files_only=True)
