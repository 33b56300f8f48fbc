"""An image processor's rescaling and normalising as a table, with a value for each channel and level of 8 bits.

A tiling processor copies its tiles several times. As bytes they are a quarter the size, and one pass makes the floats.
"""

from typing import Any

import numpy as np
from PIL import Image

from hyper_parallel.data.kernel import kernel

AS_BYTES = {"do_rescale": False, "do_normalize": False}
_LEVELS = 256


@kernel
def _look_up(table: np.ndarray, planes: np.ndarray, out: np.ndarray) -> None:
    for plane in range(len(planes)):
        values, source, target = table[plane % len(table)], planes[plane], out[plane]
        for at in range(len(source)):
            target[at] = values[source[at]]


def apply_levels(table: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Of bytes as [..., channels, height, width]."""
    out, area = np.empty(pixels.shape, table.dtype), pixels.shape[-2] * pixels.shape[-1]
    _look_up(table, np.ascontiguousarray(pixels).reshape(-1, area), out.reshape(-1, area))
    return out


def find_levels(images: Any) -> np.ndarray | None:
    """From what a tiling processor makes of a tile with every level. None unless it fits that and a duller one."""
    rows, columns, channels = np.ogrid[:_LEVELS, :_LEVELS, :3]
    ramps = (columns + rows * (2 * channels + 1)).astype(np.uint8)
    tiles = [Image.fromarray(ramps), Image.fromarray(ramps // 3 + 20)]
    whole = {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": _LEVELS}}
    levels, wanted = (
        images(images=[tiles], return_tensors="pt", **whole, **options)["pixel_values"].numpy()
        for options in (AS_BYTES, {})
    )
    if levels.dtype != np.uint8 or wanted.dtype != np.float32 or wanted.shape != (1, 2, 3, _LEVELS, _LEVELS):
        return None
    table = wanted[0, 0, :, 0].copy()
    return table if np.array_equal(apply_levels(table, levels), wanted) else None
