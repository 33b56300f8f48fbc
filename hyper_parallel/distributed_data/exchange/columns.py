"""Tables of integers in few bytes, for what every rank must be told of every record."""

import zlib
from typing import Any

import numpy as np


def squeeze(table: np.ndarray) -> list[Any]:
    """Of [rows, columns]. A column takes the bytes that its range needs, or that of its differences if that is less."""
    columns, planes = [], []
    for values in np.ascontiguousarray(table.T, np.int64) if len(table) else ():
        steps = np.diff(values, prepend=values[0])
        is_stepped = bool(np.abs(steps).mean() < (values - values.min()).mean() / 4)
        chosen = steps if is_stepped else values
        above = (chosen - (least := int(chosen.min()))).astype("<u8")
        width = -(-int(above.max()).bit_length() // 8)
        columns.append([int(values[0]) if is_stepped else None, least, width])
        planes.append(above.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
    return [*table.shape, columns, zlib.compress(b"".join(planes), 1)]


def expand(squeezed: list[Any]) -> np.ndarray:
    rows, count, columns, data = squeezed
    planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(-1, max(rows, 1))
    table = np.empty((rows, count), np.int64)
    for number, (first, least, width) in enumerate(columns):
        above = np.zeros((rows, 8), np.uint8)
        above[:, :width], planes = planes[:width].T, planes[width:]
        values = above.view("<i8")[:, 0] + least
        table[:, number] = values if first is None else first + np.cumsum(values)
    return table
