"""Text to token ids, and character spans to token masks."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, RecordError

Span = tuple[int, int]


def check_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"its text holds {text[error.start]!a}, half of a surrogate pair, which is not valid Unicode."
        ) from None


class Encoder:
    """A tokenizer's own ids, with no special tokens added and any saved truncation or padding ignored."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer is None:
            raise ConfigError("Text needs a tokenizer. Set tokenizer.name to a hub name or a folder.")
        self.tokenizer = tokenizer
        self._backend: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "_backend": None}

    @property
    def backend(self) -> Any:
        """The Rust tokenizer, or None for one written in Python."""
        if self._backend is None and hasattr(self.tokenizer, "backend_tokenizer"):
            # A copy, because every call of the user's tokenizer sets truncation and padding on its own backend.
            backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = bool(getattr(self.tokenizer, "split_special_tokens", False))
            self._backend = backend
        return self._backend

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self.backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text when it adds its special tokens."""
        (bare,) = self.encode(["a"])
        full = self.tokenizer.encode("a") if self.backend is None else self.backend.encode("a").ids
        return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and a mask of the tokens that overlap one of its character spans."""
        if self.backend is None:
            return [self._mask_by_prefixes(*pair) for pair in zip(texts, spans, strict=True)]
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        return [self._mask_by_offsets(*pair) for pair in zip(encodings, spans, strict=True)]

    @staticmethod
    def _mask_by_offsets(encoding: Any, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array(encoding.ids, dtype=np.int64)
        mask = np.zeros(len(ids), dtype=bool)
        tokens, chars = range(len(ids)), encoding.token_to_chars
        for start, stop in spans:
            first = bisect_right(tokens, start, key=lambda token: chars(token)[1])
            mask[first : bisect_left(tokens, stop, first, key=lambda token: chars(token)[0])] = True
        return ids, mask

    def _mask_by_prefixes(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array(self.encode([text])[0], dtype=np.int64)
        mask = np.zeros(len(ids), dtype=bool)
        for start, stop in spans:
            before, through = self.encode([text[:start], text[:stop]])
            mask[len(before) : len(through)] = True
        return ids, mask
