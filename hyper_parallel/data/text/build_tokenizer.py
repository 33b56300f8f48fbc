"""Loads a tokenizer, and computes its fingerprint."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from hyper_parallel.data.errors import ConfigError, check_bool
from hyper_parallel.data.garbage import without_collections
from hyper_parallel.data.hashing import fingerprint

_PROBE = "Hello, World!  Ça va?\n\t12345 你好 🙂 don't"


def __getattr__(name: str) -> Any:
    if name != "AutoTokenizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from transformers import AutoTokenizer

    return AutoTokenizer


def build_tokenizer(name: str | Path | None = None, trust_remote_code: bool = False, **options: Any) -> Any:
    """The tokenizer of a hub name or a folder, or None with no name. `options` go to `from_pretrained`."""
    if name is None:
        return None
    check_bool("tokenizer.trust_remote_code", trust_remote_code)
    name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
    advice = "Give a hub name, or a folder that save_pretrained wrote."
    if Path(name).is_file():
        raise ConfigError(f"tokenizer.name={name} is a file. {advice}")
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise ConfigError(f"tokenizer.name={name}: there is no such folder. {advice}")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # The hub client, the JSON parser and the Rust library share no narrower class.
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"tokenizer.name={name} needs its own Python code. "
                "If you trust that code, set tokenizer.trust_remote_code=true."
            ) from error
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".: ")
        raise ConfigError(f"tokenizer.name={name} cannot be loaded ({cause}). {advice}") from error
    # A folder that holds only a model's config loads as a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ConfigError(f"tokenizer.name={name} holds no vocabulary. {advice}")
    return tokenizer


def _without_unset(values: dict[str, Any]) -> dict[str, Any]:
    """Drop fields that are off. A new release of `tokenizers` may add some, and must not change fingerprints."""
    return {name: value for name, value in values.items() if value is not None and value is not False}


# Each split, and each use of a stream's state, asks again.
@lru_cache(maxsize=1)
@without_collections()
def _rules(saved: str) -> bytes:
    """The parts of a saved tokenizer that decide its ids, serialized as `fingerprint` would serialize them."""
    rules = json.loads(saved, object_hook=_without_unset)
    for key in ("truncation", "padding", "decoder"):
        rules.pop(key, None)
    return json.dumps(rules, sort_keys=True, check_circular=False).encode()


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A digest of what decides the ids. The name, the folder, and saved truncation and padding are left out."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules: Any = _rules(tokenizer.backend_tokenizer.to_str())
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.encode(_PROBE)]
    splits_specials = bool(getattr(tokenizer, "split_special_tokens", False))
    return fingerprint(rules, tokenizer.bos_token_id, tokenizer.eos_token_id, splits_specials)
