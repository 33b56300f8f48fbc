"""A tokenizer's ids from fastokens, where they are proved to be the same.

Which library encodes a text depends on the tokenizer and the text alone, so every rank and worker chooses alike.
A tokenizer must be of a family in `pipelines`, and agree on the texts of `awkward`. A text that fastokens misreads or
refuses goes to the tokenizer's own library. A sample of the rest is compared, and `fast_switch` says what follows a
mismatch.
"""

import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np

from hyper_parallel.data.environment import environment
from hyper_parallel.data.fast_switch import IdsDiffer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text.fast.awkward import awkward_texts
from hyper_parallel.data.text.fast.pipelines import obstacle
from hyper_parallel.data.text.long_text import Encode

# All of the first characters are compared with the tokenizer's own ids, and then one text in this many.
_COMPARED_FIRST, _COMPARED_ONE_IN = 1 << 17, 64
# The long s: where a contraction may have any case, `tokenizers` takes it for an s and fastokens does not.
_MISREAD = "\u017f"
_KEPT_TOKENIZERS = 4

# fastokens works without the GIL and takes locks of its own, which a child must not inherit held.
_busy = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)


def _is_refusal(error: BaseException) -> bool:
    # A Rust panic is no `Exception`, and its class cannot be imported.
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


class _Native:
    """fastokens' copy of a tokenizer."""

    def __init__(self, rules: str, splits_specials: bool) -> None:
        from fastokens import Tokenizer

        self._splits_specials = splits_specials
        # It reads these once. One thread outruns all that feeds it, and its optional caches serve repeated prompts.
        threads = os.environ.get("FASTOKENS_BPE_THREADS", "1")
        with environment(FASTOKENS_BPE_THREADS=threads, FASTOKENS_INPUT_CACHE=None, FASTOKENS_SEGMENT_CACHE=None):
            self._tokenizer = Tokenizer.from_json_str(rules)
            self.encode(["a", "b"])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray | None]:
        """None for a text that it misreads or refuses, as it does one with a byte that the vocabulary lacks."""
        try:
            with _busy:
                flat, ends = self._tokenizer.encode_batch_flat(texts, False, self._splits_specials)
        except BaseException as error:
            if not _is_refusal(error):
                raise
            half = len(texts) // 2
            return self.encode(texts[:half]) + self.encode(texts[half:]) if half else [None] * len(texts)
        ids, spans = np.frombuffer(flat, np.uint32), pairwise(np.frombuffer(ends, np.uint64).tolist())
        return [None if _MISREAD in text else ids[start:stop] for text, (start, stop) in zip(texts, spans, strict=True)]


def _difference(texts: Sequence[str], found: Sequence[np.ndarray | None], own: Encode) -> str | None:
    """A clause about the first text whose ids are not those of `own`."""
    for text, ids, right in zip(texts, found, own(texts), strict=True):
        if ids is not None and not np.array_equal(ids, right):
            shared = min(len(ids), len(right))
            at = int(np.append(ids[:shared] != right[:shared], True).argmax())
            return (
                f"gives {ids[at : at + 4].tolist()} in place of {right[at : at + 4].tolist()} "
                f"at token {at:,} of the text that begins {text[:60]!a}"
            )
    return None


class FastEncoder:
    """Gives the ids of `own`, or raises `IdsDiffer`."""

    def __init__(self, native: _Native, own: Encode) -> None:
        self._native, self._own, self._seen = native, own, 0

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        found: list[Any] = self._native.encode(texts)
        refused, compared = [], []
        for at, ids in enumerate(found):
            if ids is None:
                refused.append(at)
            elif self._seen < _COMPARED_FIRST:
                compared.append(at)
                self._seen += len(texts[at])
            # By content, so that a record which stopped a job stops it again, whoever reads it.
            elif not crc32(ids) % _COMPARED_ONE_IN:
                compared.append(at)
        if compared and (
            fault := _difference([texts[at] for at in compared], [found[at] for at in compared], self._own)
        ):
            raise IdsDiffer(f"fastokens does not match the tokenizer: it {fault}.")
        for at, ids in zip(refused, self._own([texts[at] for at in refused]) if refused else (), strict=True):
            found[at] = ids
        return found


def _rules(backend: Any) -> str:
    rules: str = backend.to_str()
    if len({token.normalized for token in backend.get_added_tokens_decoder().values()}) < 2:
        return rules
    # Added tokens that are not normalized are found before those that are. fastokens knows that only with a normalizer.
    return rules.replace('"normalizer":null', '"normalizer":{"type":"Sequence","normalizers":[]}', 1)


def _prove(rules: str, backend: Any, own: Encode) -> _Native | str:
    """It, or why it cannot be used."""
    try:
        native = _Native(rules, backend.encode_special_tokens)
    except BaseException as error:
        if not _is_refusal(error):
            raise
        return "fastokens is not installed" if isinstance(error, ImportError) else f"fastokens refuses it ({error})"
    texts = awkward_texts(backend)
    fault = _difference(texts, native.encode(texts), own)
    return native if fault is None else f"fastokens {fault}"


# Each split and each source has its own encoder, mostly of one tokenizer.
_verdicts: dict[str, _Native | str] = {}


def fast_encoder(backend: Any, own: Encode, name: str) -> FastEncoder | None:
    """For a private `tokenizers.Tokenizer`, whose ids `own` gives. Where there is none, the log says why."""
    verdict: _Native | str | None
    if type(backend).__module__ != "tokenizers":
        verdict = "it is not one of the tokenizers library"
    elif (verdict := obstacle(backend)) is None:
        with _busy:
            rules = _rules(backend)
            key = fingerprint(rules.encode(), backend.encode_special_tokens)
            verdict = _verdicts[key] = _verdicts.pop(key, "") or _prove(rules, backend, own)
            if len(_verdicts) > _KEPT_TOKENIZERS:
                del _verdicts[next(iter(_verdicts))]
    if isinstance(verdict, _Native):
        return FastEncoder(verdict, own)
    _say_once(f"The tokenizer{f' {name}' if name else ''} runs without fastokens, and so more slowly: {verdict}.")
    return None


@lru_cache(maxsize=64)
def _say_once(message: str) -> None:
    logger.info("%s", message)
