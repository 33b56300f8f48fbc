"""Text to token ids, and character spans to token masks."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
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

    def __getstate__(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer}

    @cached_property
    def _backend(self) -> Any:
        """The Rust tokenizer, or None for one written in Python."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return None
        # A copy, because every call of the user's tokenizer sets truncation and padding on its own backend.
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(getattr(self.tokenizer, "split_special_tokens", False))
        # All that it would do here is to trim white space from offsets.
        backend.post_processor = None
        return backend

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text when it adds its special tokens."""
        bare, full = (self.tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and a mask of the tokens that overlap one of its character spans, which are in order."""
        if self._backend is None:
            return [self._mask_by_pieces(*pair) for pair in zip(texts, spans, strict=True)]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [self._mask_by_offsets(*each) for each in zip(texts, spans, encodings, strict=True)]

    @staticmethod
    def _mask_by_offsets(text: str, spans: Sequence[Span], encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        ids = np.fromiter(encoding.ids, np.int64, len(encoding))
        mask = np.zeros(len(ids), dtype=bool)
        # Searching asks for a few offsets a span; listing them all would cost a tuple a token.
        tokens, chars = range(len(ids)), encoding.token_to_chars
        last = 0
        for start, stop in spans:
            first = bisect_left(tokens, (start,), last, key=chars)
            if first and (before := chars(first - 1))[1] > start:
                # A header's special token may swallow the white space after it, and is a header still.
                is_header = text[start : before[1]].isspace() and not text[before[0] : start].isspace()
                first -= not is_header
            last = bisect_left(tokens, (stop,), first, key=chars)
            mask[first:last] = True
        return ids, mask

    def _mask_by_pieces(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """With no offsets: count the tokens between the spans' ends, or else those of each prefix."""
        cuts = [cut for span in spans for cut in span]
        whole, *pieces = self.encode([text, *(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))])
        if list(chain.from_iterable(pieces)) == whole:
            places = list(accumulate(map(len, pieces[:-1])))
        else:
            places = []
            for number, prefix in enumerate(self.encode([text[:cut] for cut in cuts])):
                differing = (at for at, pair in enumerate(zip(prefix, whole, strict=False)) if pair[0] != pair[1])
                shared = next(differing, min(len(prefix), len(whole)))
                # The first token that differs lies across the cut, so it is in the span at either end.
                places.append(shared + (number % 2 and shared < len(prefix)))
        mask = np.zeros(len(whole), dtype=bool)
        for first, last in zip(places[::2], places[1::2], strict=True):
            mask[first:last] = True
        return np.array(whole, dtype=np.int64), mask
