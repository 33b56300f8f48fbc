"""Small pictures of a sample's media. Pillow and PyAV are imported with this module."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.omni.references import MediaReference
from hyper_parallel.data.omni.transform import OmniTransform
from hyper_parallel.data.storage.paths import redact

_SIDE, _FRAMES, _WAVE_SIZE, _WAVE_RATE = 160, 6, (320, 64), 8000


class Medium(NamedTuple):
    """`pictures` are JPEG files: an image, some of a video's frames, or a sound's waveform."""

    label: str
    pictures: list[bytes]


def media_of(dataset: Any, index: int, is_rejected: bool = False) -> list[Medium]:
    """A user's own transform does not tell where its media are, so it gives none."""
    transform = dataset.measured.transform.function
    if not isinstance(transform, OmniTransform):
        return []
    record = dataset.record(index)
    if transform.has_pairs:
        references = list(transform.reader.read_pairs(record, set())[1][is_rejected])
    else:
        references = transform.reader.read(record)[1]
    return [_describe(reference, transform.decoder) for reference in references]


def _describe(reference: MediaReference, decoder: Any) -> Medium:
    name = "held in the record" if isinstance(reference.source, bytes) else redact(str(reference.source))
    try:
        if reference.modality == "image":
            pictures = [decoder.image(reference)]
            size = f"{pictures[0].width} x {pictures[0].height}"
        elif reference.modality == "video":
            count, height, width = decoder.video_shape(reference)
            chosen = set(np.linspace(0, count - 1, _FRAMES).round().tolist())
            pictures = [frame for number, frame in enumerate(decoder.frames(reference)) if number in chosen]
            size = f"{count} frames of {width} x {height}"
        else:
            samples = decoder.audio(reference, _WAVE_RATE)
            pictures, size = [_waveform(samples)], f"{len(samples) / _WAVE_RATE:.1f} s"
    except RecordError as error:
        return Medium(str(error), [])
    return Medium(f"{reference.modality}, {size}: {name}", list(map(_thumbnail, pictures)))


def _waveform(samples: np.ndarray) -> Image.Image:
    """At full scale, so that silence and clipping show."""
    width, height = _WAVE_SIZE
    picture = Image.new("RGB", _WAVE_SIZE, "#f1f4f8")
    draw = ImageDraw.Draw(picture)
    for column, part in enumerate(np.array_split(np.nan_to_num(samples).clip(-1, 1), width)):
        top, bottom = ((1 - level) * (height - 1) / 2 for level in (part.max(initial=0), part.min(initial=0)))
        draw.line((column, top, column, bottom), "#0072b2")
    return picture


def _thumbnail(picture: Image.Image) -> bytes:
    picture.thumbnail((2 * _SIDE, _SIDE))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85)
    return file.getvalue()
