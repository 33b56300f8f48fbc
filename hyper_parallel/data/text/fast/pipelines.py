"""The tokenizers that fastokens is given: byte-level BPE, with text split in one of the ways that it scans natively.

It matches any other pattern with PCRE2, whose character classes are not those of `tokenizers`, and on long texts
with a pool of threads that a forked worker would wait for in vain.
"""

import json
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


def _either(*choices: str) -> str:
    return "|".join([*choices, _SPACES])


# Each family's `Split` patterns in order, to the letter.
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


def _is_scanned(steps: list[dict[str, Any]]) -> bool:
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


def obstacle(backend: Any) -> str | None:
    """Why this `tokenizers.Tokenizer` is not one of them, as a clause."""
    model = backend.model
    if (kind := type(model).__name__) != "BPE":
        return f"its model is {kind}, not BPE"
    if model.dropout is not None or model.continuing_subword_prefix or model.end_of_word_suffix:
        return "its BPE has dropout, or marks the parts of words"
    if other := [step["type"] for step in _steps(backend.normalizer, "normalizers") if step["type"] != "NFC"]:
        return f"it has the normalizer {other[0]}"
    if not _is_scanned(_steps(backend.pre_tokenizer, "pretokenizers")):
        return "it does not split text as one of the known byte-level families does"
    return None
