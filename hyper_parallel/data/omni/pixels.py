"""Grey images of more than 8 bits, as 8 bits. Pillow's own conversion would clip them to black or white."""

import numpy as np
from PIL import Image, TiffImagePlugin

_UNSIGNED = (1,)
# Floats that are meant to lie between 0 and 1 often pass it a little.
_NEAR_ONE = 2


def eight_bit_grey(image: Image.Image) -> Image.Image:
    """Of an image in mode I, I;16 or F that is not loaded yet."""
    if image.mode != "F" and (image.mode != "I" or image.format != "TIFF"):
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    is_unsigned = False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        is_unsigned = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED
        _read_in_native_order(image)
    values = np.asarray(image)
    return Image.fromarray(_scaled(values.view(np.uint32) if is_unsigned else values))


def _read_in_native_order(image: TiffImagePlugin.TiffImageFile) -> None:
    """libtiff, which decodes compressed files, swaps a big-endian file's bytes, and Pillow would swap them back."""
    tile = image.tile[0]
    if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
        image.tile = [tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))]


def _scaled(values: np.ndarray) -> np.ndarray:
    """32 bits do not say what white is. It is 1.0, 255, 65,535 or the type's largest, whichever the values come near.

    Any other range is stretched from black to white.
    """
    is_float = values.dtype.kind == "f"
    whites = [255, 65535] if is_float else [255, 65535, np.iinfo(values.dtype).max]
    finite = np.isfinite(values)
    values = values.astype(np.float64)
    low, high = (float(bound(initial=0, where=finite)) for bound in (values.min, values.max))
    white = next((each for each in whites if high <= each), np.inf)
    if is_float and low > -0.1 and high <= _NEAR_ONE:
        levels = values * 255 + 0.5
    elif low == 0 and (high >= white / 16 or (white == 255 and not is_float)):
        levels = values * (256 / (white + 1))
    else:
        levels = (values - low) * (255 / (high - low)) + 0.5
    return np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
