"""Turns text into token ids, and character spans into token masks."""

import copy
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.prepare.fastokens_switch import is_fastokens_on
from hyper_parallel.data.text.fast_encoder import Encode, FastEncoder, fast_encoder
from hyper_parallel.data.text.template_marks import tag_pattern

Span = tuple[int, int]

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


_PIECE_CHARACTERS, _BATCH_CHARACTERS, _CONTEXT_CHARACTERS = 1 << 17, 1 << 21, 256
_OVERLAP_CHARACTERS, _STARTS_TRIED = 1024, 128
# The first characters of the planes of Unicode that are private or unassigned.
_ALIAS_PLANES = [plane << 16 for plane in (16, 15, *range(4, 14))]
_WORD_END = re.compile(r"(?<=[^\W\d_])[ \n,.\uff0c\u3002]")


def check_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"its text holds {text[error.start]!a}, half of a surrogate pair, which is not valid Unicode."
        ) from None


class _TokenBytes(dict[int, bytes]):
    """Maps each token of a byte-level tokenizer to its bytes. Summing their lengths is a fast way to get offsets."""

    def __init__(self, backend: Any) -> None:
        super().__init__(
            {number: token.content.encode() for number, token in backend.get_added_tokens_decoder().items()}
        )
        self._backend = backend

    def __missing__(self, number: int) -> bytes:
        self[number] = bytes(_BYTE_OF.get(letter, 0xFF) for letter in self._backend.id_to_token(number))
        return self[number]

    def mask(self, text: str, spans: Sequence[Span], ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the ids and their mask, or None if the tokens' bytes are not exactly those of the text."""
        pieces = list(map(self.__getitem__, ids.tolist()))
        if b"".join(pieces) != text.encode():
            return None
        ends = list(accumulate(map(len, pieces)))
        cuts = [cut for span in spans for cut in span]
        if not text.isascii():
            cuts = list(accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *cuts])))
        mask = np.zeros(len(ids), dtype=bool)
        for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
            if start < stop:
                first = bisect_right(ends, start)
                outside = len(pieces[first]) - (ends[first] - start)
                if outside and _is_header(pieces[first][:outside], pieces[first][outside:]):
                    first += 1
                mask[first : bisect_left(ends, stop) + 1] = True
        return ids.astype(np.int64), mask


def _is_header(outside: str | bytes, inside: str | bytes) -> bool:
    """Whether a token that crosses a span's start is the end of a header, plus the white space after it."""
    return inside.isspace() and not outside.isspace()


def _copy(backend: Any) -> Any:
    """Copy a backend tokenizer. The model is shared where possible, since it takes far the longest to copy."""
    if type(backend).__module__ == "tokenizers":
        light, added = type(backend)(backend.model), backend.get_added_tokens_decoder()
        light.normalizer, light.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        light.add_tokens([token for _, token in sorted(added.items())])
        if light.get_added_tokens_decoder() == added:
            return light
    return copy.deepcopy(backend)


def _reference_ids(backend: Any, texts: Sequence[str]) -> list[np.ndarray]:
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    return [np.fromiter(encoding.ids, np.uint32, len(encoding)) for encoding in encodings]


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
        backend = _copy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(getattr(self.tokenizer, "split_special_tokens", False))
        # Without special tokens, a post-processor would only trim white space from offsets.
        backend.post_processor = None
        return backend

    @cached_property
    def _token_bytes(self) -> "_TokenBytes | None":
        """None if even a plain text is not the bytes of its tokens, so that no text is tokenised twice in vain."""
        token_bytes = _TokenBytes(self._backend)
        text = f"Plain text,{self.tokenizer.eos_token or ''} \nand more: é"
        return token_bytes if token_bytes.mask(text, [], np.array(self.encode([text])[0])) else None

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text when it adds its special tokens."""
        bare, full = (self.tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])

    def frame(self) -> tuple[list[int], int]:
        """The ids that open a document, and the one that ends it."""
        end = self.tokenizer.sep_token_id if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        if end is None:
            raise ConfigError(
                "The tokenizer has no end-of-text token to end documents with. "
                "Name one with +data.model_assets.tokenizer.eos_token=."
            )
        return self.start_ids, end

    @cached_property
    def _fast(self) -> FastEncoder | None:
        return fast_encoder(self._backend, partial(_reference_ids, self._backend), self.tokenizer.name_or_path)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, from the tokenizer itself and never from fastokens. For many texts, `each` is faster."""
        if self._backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [ids.tolist() for ids in encode_each(partial(_reference_ids, self._backend), texts, self._backend)]

    def each(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the ids that `encode` gives, as arrays that may share memory, without holding all of them at once."""
        if is_fastokens_on() and self._fast is not None:
            return encode_each(self._fast.encode, texts, self._backend)
        if self._backend is None:
            return (np.array(self.encode([text])[0], np.uint32) for text in texts)
        return encode_each(partial(_reference_ids, self._backend), texts, self._backend)

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], literals: Sequence[Sequence[int] | None] = ()
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and a mask of the tokens that overlap one of its character spans, which are in order.

        A text that has `literals` is read as `spell` reads it.
        """
        if any(own is not None for own in literals):
            plain = [at for at, own in enumerate(literals) if own is None]
            encoded = iter(self.encode_spans([texts[at] for at in plain], [spans[at] for at in plain]))
            return [
                next(encoded) if own is None else self.spell(text, own, its_spans)
                for text, its_spans, own in zip(texts, spans, literals, strict=True)
            ]
        if self._backend is None:
            return [self._mask_by_pieces(*pair) for pair in zip(texts, spans, strict=True)]
        results: list[Any] = [None] * len(texts)
        for at, text in enumerate(texts):
            if len(text) > _BATCH_CHARACTERS:
                results[at] = self._mask_long(text, spans[at])
        if self._token_bytes is not None:
            short = [at for at, result in enumerate(results) if result is None]
            for at, ids in zip(short, self.each([texts[at] for at in short]), strict=True):
                results[at] = self._token_bytes.mask(texts[at], spans[at], ids)
        if rest := [at for at, result in enumerate(results) if result is None]:
            encodings = self._backend.encode_batch([texts[at] for at in rest], add_special_tokens=False)
            for at, encoding in zip(rest, encodings, strict=True):
                ids = np.fromiter(encoding.ids, np.int64, len(encoding))
                results[at] = self._mask_by_offsets(texts[at], spans[at], ids, encoding.token_to_chars)
        return results

    def spell(self, text: str, literals: Sequence[int], spans: Sequence[Span] = ()) -> tuple[np.ndarray, np.ndarray]:
        """One text's ids and mask, with the special tokens that begin at `literals` spelt as ordinary text."""
        planes = (plane for plane in _ALIAS_PLANES if not re.search(f"[{chr(plane)}-{chr(plane + 0xFFFF)}]", text))
        if (plane := next(planes, _ALIAS_PLANES[0])) not in self._spellers:
            self._spellers[plane] = _Speller(self.tokenizer, plane)
        return self._spellers[plane].read(text, set(literals), spans)

    @cached_property
    def _spellers(self) -> dict[int, "_Speller"]:
        return {}

    def _mask_long(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        ids, starts, stops = np.concatenate(list(_in_windows(self._backend, text)), axis=1)
        return self._mask_by_offsets(text, spans, ids.astype(np.int64), lambda at: (int(starts[at]), int(stops[at])))

    @staticmethod
    def _mask_by_offsets(
        text: str, spans: Sequence[Span], ids: np.ndarray, chars: Callable[[int], Span]
    ) -> tuple[np.ndarray, np.ndarray]:
        mask = np.zeros(len(ids), dtype=bool)
        # Searching asks for a few offsets a span; listing them all would cost a tuple a token.
        tokens, last = range(len(ids)), 0
        for start, stop in spans:
            first = bisect_left(tokens, (start, -1), last, key=chars)
            if first and (before := chars(first - 1))[1] > start:
                first -= not _is_header(text[before[0] : start], text[start : before[1]])
            last = bisect_left(tokens, (stop, -1), first, key=chars)
            mask[first:last] = True
        return ids, mask

    def _mask_by_pieces(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """Mask without offsets, which a Python tokenizer lacks, by counting the tokens of each piece or prefix."""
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


class _Speller(Encoder):
    """Reads every special token as text. Where one is meant as the token, an alias stands for it.

    An alias is one character of an unused Unicode `plane`, repeated to the token's length so that no span moves. The
    text is still tokenised in one call, and so gets the same ids around each token as the tokenizer would give it.
    """

    def __init__(self, tokenizer: Any, plane: int) -> None:
        super().__init__(tokenizer)
        self._ids = special_tokens_of(tokenizer)
        self._aliases = {token: chr(plane + at) * len(token) for at, token in enumerate(self._ids)}
        self._tokens = tag_pattern("", self._ids)

    @cached_property
    def _backend(self) -> Any:
        if (backend := super()._backend) is None:
            return None
        backend.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                type(token)(self._aliases[token.content], **{flag: getattr(token, flag) for flag in flags})
                for token in backend.get_added_tokens_decoder().values()
                if token.content in self._aliases
            ]
        )
        return backend

    @cached_property
    def _fast(self) -> None:
        """Few texts come here, so a second copy of the tokenizer in fastokens would cost more than it saves."""

    @cached_property
    def _replacements(self) -> dict[int, list[int]]:
        """The token of each alias; and ordinary tokens for each special one, which a Unigram model finds by itself."""
        backend, replacements = self._backend, {}
        for token, number in self._ids.items():
            if (alias := backend.token_to_id(self._aliases[token])) is not None:
                replacements[alias] = [number]
            if len(token) > 1 and token != self.tokenizer.unk_token and type(backend.model).__name__ == "Unigram":
                replacements[number] = [
                    each.id for part in (token[0], token[1:]) for each in backend.model.tokenize(part)
                ]
        return replacements

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is not None:
            return super().encode(texts)
        aliases, by_alias = tag_pattern("", self._aliases.values()), {self._aliases[x]: self._ids[x] for x in self._ids}
        spell = partial(self.tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [
            [
                each
                for part in aliases.split(text)
                if part
                for each in ([by_alias[part]] if part in by_alias else spell(part))
            ]
            for text in texts
        ]

    def read(self, text: str, literals: Collection[int], spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        text = self._tokens.sub(lambda found: found[0] if found.start() in literals else self._aliases[found[0]], text)
        ((ids, mask),) = self.encode_spans([text], [spans])
        if self._backend is None:
            return ids, mask
        places = np.flatnonzero(np.isin(ids, list(self._replacements)))
        replaced = [self._replacements[each] for each in ids[places].tolist()]
        counts = np.ones(len(ids), np.int64)
        counts[places] = list(map(len, replaced))
        is_replaced = np.repeat(np.isin(ids, ids[places]), counts)
        ids = np.repeat(ids, counts)
        ids[is_replaced] = list(chain.from_iterable(replaced))
        return ids, np.repeat(mask, counts)


def special_tokens_of(tokenizer: Any) -> dict[str, int]:
    """The id of each special token that the tokenizer would find in a text."""
    added = getattr(tokenizer, "added_tokens_decoder", None)
    added = added if isinstance(added, dict) else {}
    named = set(tokenizer.all_special_tokens)
    return {
        token.content: number
        for number, token in added.items()
        if (token.special or token.content in named) and token.content.strip()
    }


def encode_each(encode: Encode, texts: Sequence[str], backend: Any) -> Iterator[np.ndarray]:
    """Yield each text's ids, while passing `encode` only a bounded number of characters at a time."""
    for batch in _batches(texts):
        short = iter(encode([text for text in batch if len(text) <= 2 * _PIECE_CHARACTERS]))
        for text in batch:
            yield next(short) if len(text) <= 2 * _PIECE_CHARACTERS else _encode_long(encode, text, backend)


def _batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    first = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or stop == len(texts):
            yield texts[first:stop]
            first, size = stop, 0


def _encode_long(encode: Encode, text: str, backend: Any) -> np.ndarray:
    """Encode a long text in pieces that end at word boundaries.

    Each piece is encoded with some of the text before it, so that it is not treated as the start of a text. A boundary
    is used only if the text after it changes none of the tokens before it. A long piece with no such boundary goes to
    `_in_windows`.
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

    def encoded() -> Iterator[np.ndarray]:
        for batch in _batches(pieces):
            short = iter(encode([piece for piece in batch if len(piece) <= 2 * _PIECE_CHARACTERS]))
            for piece in batch:
                if len(piece) <= 2 * _PIECE_CHARACTERS:
                    yield next(short)
                else:
                    yield np.concatenate([tokens[0].copy() for tokens in _in_windows(backend, piece)])

    return np.concatenate([ids[count:] for ids, count in zip(encoded(), skipped, strict=True)])


def _in_windows(backend: Any, text: str) -> Iterator[np.ndarray]:
    """Yield a text's tokens a part at a time, as [3, tokens]: each one's id, its first character and its end.

    It needs no word boundary. Windows of the text overlap, and are joined inside a stretch on which they agree. In a
    run of one character the tokens depend on where a window starts, so several starts are tried. If none agrees, the
    window is doubled.
    """

    def tokens(start: int, stop: int) -> np.ndarray:
        encoding = backend.encode(text[start:stop], add_special_tokens=False)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.uint32, 2 * len(encoding)) + np.uint32(start)
        return np.stack([np.array(encoding.ids, np.uint32), offsets[::2], offsets[1::2]])

    def between(found: np.ndarray, low: int, high: int) -> np.ndarray:
        return found[:, slice(*found[1].searchsorted([low, high]))]

    def next_start(found: np.ndarray, stop: int) -> int | None:
        low, high = stop - 2 * _OVERLAP_CHARACTERS, stop - _OVERLAP_CHARACTERS
        shared, before = between(found, low, high), between(found, low - 2 * _OVERLAP_CHARACTERS, low)
        starts = range(int(before[1, 0]), 0, -1)[:_STARTS_TRIED] if shared.size and before.size else ()
        return next((at for at in starts if np.array_equal(between(tokens(at, stop), low, high), shared)), None)

    start, done, stop = 0, 0, _PIECE_CHARACTERS
    # A Unigram model splits a word by the best path through all of it, which no window of the word can show.
    while stop < len(text) and type(backend.model).__name__ != "Unigram":
        found = tokens(start, stop)
        if (following := next_start(found, stop)) is None:
            stop += stop - start
            continue
        yield between(found, done, stop - _OVERLAP_CHARACTERS)
        start, done, stop = following, stop - _OVERLAP_CHARACTERS, stop + _PIECE_CHARACTERS
    yield between(tokens(start, len(text)), done, len(text) + 1)
