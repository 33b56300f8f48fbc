"""Typed records and arrays as JSON values, and back. A stored state is written through these functions alone."""

import base64
import json
import re
import zlib
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from hyper_parallel.data.errors import StateError

_MAX_BYTES = 1 << 28
# Every range of a pass holds its earlier sweeps, and so the same long texts.
_SHARED_TEXT = re.compile(r'(?<="undelivered":")[^"]+')
_field_types = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """A named tuple becomes an object, without the fields that have their default values."""
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if not isinstance(value, tuple):
        return value
    if not hasattr(value, "_fields"):
        return [to_json(item) for item in value]
    defaults, fields = value._field_defaults, zip(value._fields, value, strict=True)  # type: ignore[attr-defined]
    return {name: to_json(field) for name, field in fields if name not in defaults or field != defaults[name]}


def from_json(kind: Any, value: Any) -> Any:
    """The value of the type `kind` that `to_json` wrote."""
    if not isinstance(value, list | dict):
        return value
    if get_origin(kind) is UnionType:
        kind = next(option for option in get_args(kind) if issubclass(get_origin(option) or option, tuple | dict))
    arguments = get_args(kind)
    if isinstance(value, list):
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(from_json(*pair) for pair in zip(kinds, value, strict=True))
    if get_origin(kind) is dict:
        return {key: from_json(arguments[1], item) for key, item in value.items()}
    return kind(**{name: from_json(_field_types(kind)[name], item) for name, item in value.items()})


def pack(values: np.ndarray) -> str:
    """Booleans or integers as short text. The integers' first bytes go together, and so on, which compresses best."""
    if values.dtype == bool:
        return _compress(np.packbits(values).tobytes())
    return _compress(np.ascontiguousarray(values, "<i8").reshape(-1, 1).view(np.uint8).T.tobytes())


def unpack_bits(text: str) -> np.ndarray:
    return np.unpackbits(_decompress(text)).view(bool)


def unpack_integers(text: str, rows: int) -> np.ndarray:
    return np.ascontiguousarray(_decompress(text).reshape(8, -1).T).view("<i8").reshape(rows, -1)


def write_json(value: Any, sort_keys: bool = True) -> str:
    """Compact JSON, in which a shared text that came before is replaced by `#` and its number."""
    seen: dict[str, str] = {}

    def shorten(found: re.Match[str]) -> str:
        is_new, name = found[0] not in seen, seen.setdefault(found[0], f"#{len(seen)}")
        return found[0] if is_new else name

    return _SHARED_TEXT.sub(shorten, json.dumps(value, sort_keys=sort_keys, separators=(",", ":")))


def read_json(text: str) -> Any:
    texts = [each for each in _SHARED_TEXT.findall(text) if not each.startswith("#")]
    named = {f"#{number}": each for number, each in enumerate(texts)}
    return json.loads(_SHARED_TEXT.sub(lambda found: named.get(found[0], found[0]), text))


def pack_json(value: Any) -> str:
    return _compress(write_json(value).encode())


def unpack_json(text: str) -> Any:
    return read_json(_decompress(text).tobytes().decode())


def damaged_state(part: str = "window") -> StateError:
    return StateError(f"The loader state is damaged: its {part} is missing or wrong.")


def _compress(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _decompress(text: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BYTES), np.uint8)
    except (ValueError, TypeError, zlib.error) as error:
        raise damaged_state() from error
