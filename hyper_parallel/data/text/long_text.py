"""Tokenising in bounded memory: a tokenizer takes over 100 bytes for each character that it is given at once."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

Encode = Callable[[Sequence[str]], list[np.ndarray]]

_PIECE_CHARACTERS, _BATCH_CHARACTERS, _CONTEXT_CHARACTERS = 1 << 17, 1 << 21, 256
_WORD_END = re.compile(r"(?<=[^\W\d_])[ \n,.\uff0c\u3002]")


def encode_each(encode: Encode, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """What `encode` gives for each text, from calls on a bounded number of characters."""
    for batch in _batches(texts):
        short = iter(encode([text for text in batch if len(text) <= 2 * _PIECE_CHARACTERS]))
        for text in batch:
            yield next(short) if len(text) <= 2 * _PIECE_CHARACTERS else _encode_long(encode, text)


def _batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    first = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or stop == len(texts):
            yield texts[first:stop]
            first, size = stop, 0


def _encode_long(encode: Encode, text: str) -> np.ndarray:
    """In pieces that end with a word. Each is encoded after some of the text before it, so it is not taken for a start.

    A cut stands only if what follows it changes none of the tokens before it.
    """
    cuts, skipped, position = [0], [0], _PIECE_CHARACTERS
    while found := _WORD_END.search(text, position):
        cut, start = found.start(), found.start() - _CONTEXT_CHARACTERS
        before, around = encode([text[start:cut], text[start : cut + _CONTEXT_CHARACTERS]])
        position = cut + _CONTEXT_CHARACTERS
        if np.array_equal(around[: len(before)], before):
            cuts.append(cut)
            skipped.append(len(before))
            position = cut + _PIECE_CHARACTERS
    pieces = [text[max(start - _CONTEXT_CHARACTERS, 0) : stop] for start, stop in pairwise([*cuts, len(text)])]
    encoded = (ids for batch in _batches(pieces) for ids in encode(batch))
    return np.concatenate([ids[count:] for ids, count in zip(encoded, skipped, strict=True)])
