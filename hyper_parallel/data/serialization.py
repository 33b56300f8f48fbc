"""Encodes nested values as one flat buffer: a JSON header, then the arrays' bytes. Decoding runs no code."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.fields import is_torch

_ALIGNMENT = 16
_PLAIN = frozenset({int, float, str, bool, type(None)})


def encode(value: Any) -> bytes:
    """Encode a value. The length is a multiple of 16, so the arrays stay aligned when buffers are concatenated."""
    chunks: list[bytes] = []
    size = 0

    def store(data: bytes) -> list[int]:
        nonlocal size
        span = [size, size + len(data)]
        chunks.extend((data, bytes(-len(data) % _ALIGNMENT)))
        size += len(data) + len(chunks[-1])
        return span

    def describe(item: Any) -> Any:
        if type(item) in _PLAIN:
            return item
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufcSU":
            kind = "array" if isinstance(item, np.ndarray) else "scalar"
            return {kind: [*store(item.tobytes()), item.dtype.str, item.shape]}
        if isinstance(item, list):
            return item if _PLAIN.issuperset(map(type, item)) else [describe(each) for each in item]
        if isinstance(item, tuple):
            return {"tuple": describe(list(item))}
        if isinstance(item, Mapping):
            return {"dict": [describe(list(item)), describe(list(item.values()))]}
        if isinstance(item, bytes | bytearray):
            return {"bytes": store(bytes(item))}
        if is_torch(item):
            data = tensor_to_bytes(item).tobytes()
            return {"tensor": [*store(data), str(item.dtype).removeprefix("torch."), list(item.shape)]}
        raise DataError(
            f"A sample holds a {type(item).__name__}, which cannot be sent to another rank, or cached. "
            "Use dicts and lists of arrays, tensors, bytes, strings and numbers."
        )

    header = json.dumps(describe(value), separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    return b"".join([len(header).to_bytes(_ALIGNMENT, "little"), header, *chunks])


def decode(buffer: np.ndarray) -> Any:
    """Decode a uint8 array. The arrays in the result are views of `buffer`."""
    body_start = _ALIGNMENT + int.from_bytes(buffer[:_ALIGNMENT].tobytes(), "little")
    body = buffer[body_start:]

    def build(tagged: dict[str, Any]) -> Any:
        ((kind, parts),) = tagged.items()
        if kind == "dict":
            return dict(zip(*parts, strict=True))
        if kind == "tuple":
            return tuple(parts)
        data = body[parts[0] : parts[1]]
        if kind == "bytes":
            return data.tobytes()
        if kind == "tensor":
            import torch

            return tensor_from_bytes(data, getattr(torch, parts[2]), parts[3])
        array = data.view(parts[2]).reshape(parts[3])
        return array if kind == "array" else array[()]

    return json.loads(buffer[_ALIGNMENT:body_start].tobytes(), object_hook=build)


def tensor_to_bytes(tensor: Any) -> np.ndarray:
    """A dense tensor's data as a flat uint8 array. It works for dtypes that NumPy lacks, such as bfloat16."""
    import torch

    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy(force=True)


def tensor_from_bytes(data: np.ndarray, dtype: Any, shape: Sequence[int]) -> Any:
    """The inverse of `tensor_to_bytes`. The tensor shares the memory of `data`."""
    import torch

    return torch.from_numpy(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)
