"""Values as short text, for a state that must be JSON."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from hyper_parallel.data.errors import StateError

_MAX_BYTES = 1 << 28


def pack(values: np.ndarray) -> str:
    """Booleans or integers. Like bytes of all integers are kept together, where they compress best."""
    if values.dtype == bool:
        data = np.packbits(values).tobytes()
    else:
        data = np.ascontiguousarray(values, "<i8").reshape(-1, 1).view(np.uint8).T.tobytes()
    return _pack(data)


def pack_json(value: Any) -> str:
    return _pack(json.dumps(value, sort_keys=True).encode())


def unpack_json(text: str) -> Any:
    return json.loads(_unpack(text).tobytes())


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpack(text: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BYTES), np.uint8)
    except (ValueError, TypeError, zlib.error) as error:
        raise StateError("The loader state is damaged: its window is missing or wrong.") from error


def unpack_bits(text: str) -> np.ndarray:
    return np.unpackbits(_unpack(text)).view(bool)


def unpack_integers(text: str, rows: int) -> np.ndarray:
    return np.ascontiguousarray(_unpack(text).reshape(8, -1).T).view("<i8").reshape(rows, -1)
