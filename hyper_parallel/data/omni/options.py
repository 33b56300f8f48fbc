"""The options that a record gives one of its media, under the names that Qwen's tools and Gemini use."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import is_blank
from hyper_parallel.data.record_warnings import note

SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width", "total_pixels")
CLIP_ENDS = ("video_start", "video_end")
_ALIASES = {
    **{"sample_fps": "fps", "num_frames": "nframes"},
    **{"startOffset": "video_start", "start_offset": "video_start"},
    **{"endOffset": "video_end", "end_offset": "video_end"},
}
# Objects that hold further options.
_NESTED = ("videoMetadata", "video_metadata")
# These keys describe a medium, and ask for nothing.
_DESCRIPTIONS = {
    *("type", "id", "name", "filename", "file_name", "mime_type", "mimeType", "media_type", "format"),
    *("width", "height", "duration", "sampling_rate", "array", "cache_control"),
}
# OpenAI's `detail`. Every level but the lowest leaves the size to the model's processor.
_DETAILS: dict[str, dict[str, int]] = {"low": {"max_pixels": 512 * 512}, "auto": {}, "high": {}, "original": {}}
# The most frames that a record may ask for, which is also the most that Qwen's processors take.
MAX_FRAMES = 768


class MediaOptions(NamedTuple):
    """None leaves an option to the settings. Times are in seconds, and sizes in pixels.

    fps: how many frames to take a second; for a list of frames, how many it has a second.
    nframes: exactly how many frames to take.
    min_pixels, max_pixels: bounds on an image or on each frame.
    total_pixels: a bound on a whole video, in which frames that share a patch count once.
    """

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    total_pixels: int | None = None
    fps: float | None = None
    video_start: float | None = None
    video_end: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None

    def size_names(self) -> list[str]:
        """The names of the options that are set, among those that change the size."""
        return [name for name in SIZE_OPTIONS if getattr(self, name) is not None]


NO_OPTIONS = MediaOptions()
# Every key that changes what is taken from a medium.
OPTION_KEYS = (*MediaOptions._fields, *_ALIASES, *_NESTED, "detail", "index", "objects")
_TAKEN = {"image": SIZE_OPTIONS[:-1], "video": MediaOptions._fields, "audio": ()}


def read_options(modality: str, given: Mapping[str, Any], ignored: Collection[str], notes: set[str]) -> MediaOptions:
    """Check a medium's keys, apart from its source. A key that cannot be followed gets a note that refuses the data."""
    flat = {key: value for key, value in given.items() if key not in _DESCRIPTIONS and key not in ignored}
    for key in _NESTED:
        if isinstance(flat.get(key), Mapping):
            flat |= {inner: value for inner, value in flat.pop(key).items() if inner not in ignored}
    if modality == "image" and isinstance(flat.get("detail"), str) and flat["detail"] in _DETAILS:
        flat = _DETAILS[flat.pop("detail")] | flat
    values: dict[str, Any] = {}
    for key, value in flat.items():
        if is_blank(value):
            continue
        if (name := _ALIASES.get(key, key)) not in _TAKEN[modality]:
            notes.add(note("unread_media_option", key))
        elif values.setdefault(name, number := _number(modality, key, name, value)) != number:
            raise RecordError(f"its {modality} gives {name} twice, the second time as {key}. Remove one.")
    notes.update(note("media_option", name) for name in values)
    options = MediaOptions(**values)
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames"), CLIP_ENDS):
        if values.get(low, 0) > values.get(high, math.inf):
            raise RecordError(f"its {modality}'s {low}={values[low]} is above its {high}={values[high]}.")
    if (options.resized_height is None) != (options.resized_width is None):
        raise RecordError(f"its {modality} has only one of resized_height and resized_width. Give both.")
    return options


def _number(modality: str, key: str, name: str, value: Any) -> float:
    try:
        # Gemini writes a time as "6.5s".
        number = float(value.removesuffix("s") if isinstance(value, str) and name in CLIP_ENDS else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    is_count = name not in ("fps", *CLIP_ENDS)
    is_in_range = number >= 1 if is_count else number > 0 or (number == 0 and name == "video_start")
    most = MAX_FRAMES if name in ("nframes", "min_frames") else 2**40
    if isinstance(value, bool) or not is_in_range or number > most:
        limit = f" up to {most}" * (number > most)
        raise RecordError(
            f"its {modality}'s {key} is {value!r:.60}, and must be a positive number{limit}. "
            f"To pass over it, set data.ignore_media_options=[{key}]."
        )
    return int(number) if is_count else number
