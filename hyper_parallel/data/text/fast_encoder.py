"""Tokenises with fastokens, for tokenizers on which it is known to give the same ids.

The choice of library depends only on the tokenizer and the text, so every rank and worker chooses alike. A tokenizer
must belong to a known byte-level family, and both libraries must agree on `probe_texts`. A text that fastokens misreads
or refuses goes to the tokenizer's own library. A sample of the other texts is compared, and
`prepare/fastokens_switch.py` says what happens after a mismatch.
"""

import json
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np

from hyper_parallel.data.environment import environment
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.logger import logger
from hyper_parallel.data.prepare.fastokens_switch import FastokensMismatch

# Gives the token ids of each of some texts.
Encode = Callable[[Sequence[str]], list[np.ndarray]]

# All of the first characters are compared with the tokenizer's own ids, and then one text in this many.
_COMPARED_FIRST, _COMPARED_ONE_IN = 1 << 17, 64
# The long s: where a contraction may have any case, `tokenizers` takes it for an s and fastokens does not.
_MISREAD = "\u017f"
_KEPT_TOKENIZERS = 4

# fastokens works without the GIL and takes locks of its own, which a child must not inherit held.
_busy = threading.RLock()


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


_SPACES = " \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff"
_DIGITS = "7\u0663\u0969\uff13\xb2\xbd\u2167\u3007\U0001d7d9"
_LETTERS = "\xe9\xdf\u0130\u0131\u01c5\u02b0\u212a\u042f\u0627\u0e01\u3005\u30fc\u4e2d\u9fa6\ud55c\ufb01"
_MARKS = "\u0301\u0345\u093e\u20dd\ufe0f\u200d\U0001f642\ufffd\ue000"
# From Unicode 14 on, and beyond: the libraries have their own tables, which must end at the same version.
_RECENT = "\U00010570\U00011f04\U0002ebf0\U000105c0\U00010d40\U00010940\U00011de0\U000323b0\U00018e00\U0003d000"
# With ASCII, they hold every byte that UTF-8 can: a vocabulary may lack some.
_EVERY_BYTE = [*range(0xC0), *range(0xC0, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000), 0x10000]
_EVERY_BYTE += range(0x40000, 0x110000, 0x40000)
_MOST_ADDED, _TOKENS = 32, 512

_FIXED = [
    "",
    "It's, they'RE, we'Ve; I'M he'll 'd ''s ' s don\u2019t CamelCaseHTTPServer snake_case a/b/\n/c .method(x)",
    "1 12 123 1234 12345678901 3.14 1,000,000 a1b22c333 -1e-9 0x1F",
    "e\u0301 e\u0323\u0301 e\u0301\u0323 \u212b \u1100\u1161\u11a8 \u0958 \u06e0\u07fd \u0301\u0301",
    "天气很好。今日はいい天気ですね、カタカナ。 Привет, мир! مرحبا ١٢٣ नमस्ते १२३ 👩\u200d👩\u200d👧",
    *(f"{run}a{run}1{run}!{run}" for each in (" ", "\n", "\r\n", " \n", "\t") for run in (each, each * 2, each * 67)),
    *(each * 131 for each in "a=9中"),
    *(f"a{x}A{x}{x}1{x}'s {x}'s!{x} \n{x}\n '{x}e  {x}" for x in _SPACES + _DIGITS + _LETTERS + _MARKS + _RECENT),
    *(f"a{chr(code) * 2} {chr(code)}" for code in _EVERY_BYTE),
]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)


def _is_refusal(error: BaseException) -> bool:
    # A Rust panic is no `Exception`, and its class cannot be imported.
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


class _FastokensTokenizer:
    """fastokens' copy of a tokenizer."""

    def __init__(self, rules: str, splits_specials: bool) -> None:
        from fastokens import Tokenizer

        self._splits_specials = splits_specials
        # fastokens reads these variables once. One thread is fast enough, and its caches help only repeated prompts.
        threads = os.environ.get("FASTOKENS_BPE_THREADS", "1")
        with environment(FASTOKENS_BPE_THREADS=threads, FASTOKENS_INPUT_CACHE=None, FASTOKENS_SEGMENT_CACHE=None):
            self._tokenizer = Tokenizer.from_json_str(rules)
            self.encode(["a", "b"])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray | None]:
        """Each text's ids, or None if fastokens misreads or refuses it, as for a byte that the vocabulary lacks."""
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
    """Describe the first text whose ids differ from those of `own`, or return None if all agree."""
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
    """Encodes with fastokens, and raises `FastokensMismatch` if a spot check differs from the reference `own`."""

    def __init__(self, native: _FastokensTokenizer, own: Encode) -> None:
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
            # The sample is chosen by content, so that a record which stopped a job stops it again, whoever reads it.
            elif not crc32(ids) % _COMPARED_ONE_IN:
                compared.append(at)
        if compared and (
            fault := _difference([texts[at] for at in compared], [found[at] for at in compared], self._own)
        ):
            raise FastokensMismatch(f"fastokens does not match the tokenizer: it {fault}.")
        for at, ids in zip(refused, self._own([texts[at] for at in refused]) if refused else (), strict=True):
            found[at] = ids
        return found


def _rules(backend: Any) -> str:
    rules: str = backend.to_str()
    if len({token.normalized for token in backend.get_added_tokens_decoder().values()}) < 2:
        return rules
    # Added tokens that are not normalized are found before those that are. fastokens knows that only with a normalizer.
    return rules.replace('"normalizer":null', '"normalizer":{"type":"Sequence","normalizers":[]}', 1)


def _load_and_check(rules: str, backend: Any, own: Encode) -> _FastokensTokenizer | str:
    """Load the tokenizer into fastokens and check it on `probe_texts`. Return it, or the reason it cannot be used."""
    try:
        native = _FastokensTokenizer(rules, backend.encode_special_tokens)
    except BaseException as error:
        if not _is_refusal(error):
            raise
        return "fastokens is not installed" if isinstance(error, ImportError) else f"fastokens refuses it ({error})"
    texts = probe_texts(backend)
    fault = _difference(texts, native.encode(texts), own)
    return native if fault is None else f"fastokens {fault}"


# Results of `_load_and_check`. Each split and source has its own encoder, but most share one tokenizer.
_checked_tokenizers: dict[str, _FastokensTokenizer | str] = {}


def fast_encoder(backend: Any, own: Encode, name: str) -> FastEncoder | None:
    """Return a `FastEncoder`, or log why there is none.

    `backend` is a `tokenizers.Tokenizer` that nothing else changes, and `own` gives its ids.
    """
    verdict: _FastokensTokenizer | str | None
    if type(backend).__module__ != "tokenizers":
        verdict = "it is not one of the tokenizers library"
    elif (verdict := unsupported_reason(backend)) is None:
        with _busy:
            rules = _rules(backend)
            key = fingerprint(rules.encode(), backend.encode_special_tokens)
            verdict = _checked_tokenizers[key] = _checked_tokenizers.pop(key, "") or _load_and_check(
                rules, backend, own
            )
            if len(_checked_tokenizers) > _KEPT_TOKENIZERS:
                del _checked_tokenizers[next(iter(_checked_tokenizers))]
    if isinstance(verdict, _FastokensTokenizer):
        return FastEncoder(verdict, own)
    _log_once(f"The tokenizer{f' {name}' if name else ''} runs without fastokens, and so more slowly: {verdict}.")
    return None


@lru_cache(maxsize=64)
def _log_once(message: str) -> None:
    logger.info("%s", message)


def _either(*choices: str) -> str:
    return "|".join([*choices, _WHITESPACE])


# Each known family's exact `Split` patterns, in order.
PATTERNS = {
    "llama3": [_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*")],
    "qwen2": [_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*")],
    "qwen3.5": [_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")],
    "o200k": [_either(*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*")],
    "tekken": [_either(*_CASED, r"\p{N}", _SIGNS + r"[\r\n/]*")],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    rules = part and json.loads(part.__getstate__())
    return [] if part is None else rules[key] if rules["type"] == "Sequence" else [rules]


def _has_known_pre_tokenizer(steps: list[dict[str, Any]]) -> bool:
    if not steps or steps[-1]["type"] != "ByteLevel":
        return False
    *before, last = steps
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in before)
    ways = [("Isolated", False), *[("Removed", True)] * (len(before) == 1)]
    patterns = [
        step["type"] == "Split" and (step["behavior"], step["invert"]) in ways and step["pattern"].get("Regex")
        for step in before
    ]
    return not last["add_prefix_space"] and patterns in PATTERNS.values()


def unsupported_reason(backend: Any) -> str | None:
    """Why this `tokenizers.Tokenizer` belongs to no known family, as a clause; or None if it does."""
    model = backend.model
    if (kind := type(model).__name__) != "BPE":
        return f"its model is {kind}, not BPE"
    if model.dropout is not None or model.continuing_subword_prefix or model.end_of_word_suffix:
        return "its BPE has dropout, or marks the parts of words"
    if other := [step["type"] for step in _steps(backend.normalizer, "normalizers") if step["type"] != "NFC"]:
        return f"it has the normalizer {other[0]}"
    if not _has_known_pre_tokenizer(_steps(backend.pre_tokenizer, "pretokenizers")):
        return "it does not split text as one of the known byte-level families does"
    return None


def probe_texts(backend: Any) -> list[str]:
    """Texts on which the two libraries are likely to differ: fixed ones, and some from this tokenizer's tokens."""
    from tokenizers.decoders import ByteLevel

    added = sorted(backend.get_added_tokens_decoder().items())
    # Every setting of the flags, and an even spread of the tokens.
    kinds = {(t.lstrip, t.rstrip, t.single_word, t.normalized, t.special): t.content for _, t in added}
    tokens = list(dict.fromkeys([*kinds.values(), *(added[at][1].content for at in spread(len(added), _MOST_ADDED))]))
    framed = [f"{x}a{x} b {x}  \n{x}{x}\u0301 {x[:-1]} {x[1:]}{x[:-1]}{x}\n {x}" for x in tokens]
    numbers = spread(backend.get_vocab_size(with_added_tokens=False), _TOKENS).tolist()
    words = [ByteLevel().decode([token]) for token in map(backend.id_to_token, numbers) if token]
    lines = [joint.join(words[at : at + 32]) for at in range(0, len(words), 32) for joint in ("", "\n")]
    return [*_FIXED, *framed, "".join(tokens), *lines]
