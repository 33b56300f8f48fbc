"""Qwen's vision models, which see a grid of patches: its size, a video's patches and frame times, and the positions.

transformers' own video processors need torchvision, so frames go through the image processor instead.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_utils import IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import MediaError, RecordError
from hyper_parallel.data.omni.decoder import Clip
from hyper_parallel.data.omni.loading import video_config
from hyper_parallel.data.omni.options import MediaOptions
from hyper_parallel.data.omni.sampling import FrameRule, FrameTimes
from hyper_parallel.data.processor_files import read_config

QWEN2, QWEN2_5, QWEN3 = GRID_PROCESSORS = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
GRID_FIELDS = {"image": "image_grid_thw", "video": "video_grid_thw"}
_FRAME_SETTINGS = ("size", "min_pixels", "max_pixels", "image_mean", "image_std", "resample")
# What each video processor has where its saved settings are silent. Qwen2-VL's frames follow its images.
_VIDEO_DEFAULTS: dict[str, dict[str, Any]] = {
    QWEN2: {},
    QWEN2_5: {
        "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        **{"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD, "min_frames": 4, "max_video_tokens": 128000},
    },
    QWEN3: {
        "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        **{"image_mean": IMAGENET_STANDARD_MEAN, "image_std": IMAGENET_STANDARD_STD},
        **{"min_frames": 4, "max_video_tokens": 768},
    },
}
# The most that one side of a picture may exceed the other, and the largest picture that a record may ask for.
_MAX_ASPECT, _MAX_PIXELS = 200, 64_000_000
# Qwen2_5_VLVisionConfig's own, for a config.json that leaves it out.
_TOKENS_PER_SECOND = 4


def _fit(height: int, width: int, side: int, least: float, most: float, frames: int = 1) -> tuple[int, int]:
    """The nearest size in whole cells of `side` pixels at which `frames` pictures have `least` to `most` pixels."""
    if max(height, width) > _MAX_ASPECT * min(height, width):
        raise ValueError(f"its aspect ratio is over {_MAX_ASPECT}")
    cells, area = [round(each / side) for each in (height, width)], frames * height * width
    if (rounded := frames * cells[0] * cells[1] * side**2) > most:
        cells = [math.floor(each / math.sqrt(area / most) / side) for each in (height, width)]
    elif rounded < least:
        cells = [math.ceil(each * math.sqrt(least / area) / side) for each in (height, width)]
    return max(cells[0], 1) * side, max(cells[1], 1) * side


def picture_size(images: Any, height: int, width: int, options: MediaOptions, most: float = 0) -> tuple[int, int]:
    """The height and width that an image processor gives a picture. `options` overrule its bounds, and `most`."""
    side = images.patch_size * images.merge_size
    most = options.max_pixels or max(most or images.size["longest_edge"], options.min_pixels or 0)
    least = options.min_pixels or min(images.size["shortest_edge"], options.max_pixels or math.inf)
    if options.resized_height and options.resized_width:
        height, width, least, most = options.resized_height, options.resized_width, 0, math.inf
    size = _fit(height, width, side, least, most)
    if options.size_names() and size[0] * size[1] > _MAX_PIXELS:
        raise ValueError(f"its options ask for {size[1]} x {size[0]}, which is over {_MAX_PIXELS:,} pixels")
    return size


def resized(images: Any, picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return picture.resize(size[::-1], images.resample)


class VideoGrids:
    """Does the work of a Qwen processor's video processor, and of its model's `get_rope_index`.

    A step is the frames that share a patch. Qwen2-VL counts a video's steps, Qwen2.5-VL spaces their positions by
    seconds, and Qwen3-VL writes the time before each.

    options: those of `data.processor_options` that its video processor would take.
    frames: an image processor with the video processor's settings.
    tokens_per_second: Qwen2.5-VL's positions a second. It is the model's setting, and None if that is unknown.
    """

    def __init__(self, processor: Any, options: Mapping[str, Any]) -> None:
        self.family, images = type(processor).__name__, processor.image_processor
        saved = video_config(processor, or_images=self.family != QWEN2)
        given = {key: value for key, value in {**saved, **options}.items() if value is not None}
        if self.family == QWEN3:  # its video processor reads neither
            given = {key: value for key, value in given.items() if key not in ("min_pixels", "max_pixels")}
        self.options = {key: given[key] for key in options if key in given and key != "tokens_per_second"}
        settings = _VIDEO_DEFAULTS[self.family] | given
        own = {key: value for key, value in images.to_dict().items() if key not in ("min_pixels", "max_pixels")}
        settings |= {"size": dict(settings["size"])} if "size" in settings else {}
        self.frames = type(images)(**own | {key: settings[key] for key in _FRAME_SETTINGS if key in settings})
        self.depth, self.merge_size = images.temporal_patch_size, images.merge_size
        self.rule = {
            QWEN2_5: FrameRule("frames", settings.get("min_frames", 1), self.depth),
            QWEN3: FrameRule("ends", settings.get("min_frames", 1)),
        }.get(self.family, FrameRule())
        self._token_cap = settings.get("max_video_tokens") if settings.get("cap_pixels_per_frame") else None
        self.tokens_per_second = options.get("tokens_per_second")
        if self.family == QWEN2_5 and self.tokens_per_second is None:
            vision = read_config(processor.tokenizer.name_or_path, "config.json").get("vision_config")
            self.tokens_per_second = None if vision is None else vision.get("tokens_per_second", _TOKENS_PER_SECOND)
        self._token = processor.video_token
        self._ends = (processor.vision_start_token, processor.vision_end_token) if self.family == QWEN3 else None

    def cache_key(self) -> list[Any]:
        return [self.frames.to_json_string(), list(self.rule), self._token_cap, self.tokens_per_second is None]

    def _frame_size(self, count: int, height: int, width: int, options: MediaOptions) -> tuple[int, int]:
        side, steps = self.frames.patch_size * self.merge_size, -(-count // self.depth)
        least, most = self.frames.size["shortest_edge"], self.frames.size["longest_edge"]
        if self.family == QWEN3:  # its bounds are on all frames together
            if self._token_cap:
                most = count * max(min(self._token_cap * side**2, most // count), int(least * 1.05))
            if not options.size_names():
                scale = max(side / height, side / width, 1)
                return _fit(int(height * scale), int(width * scale), side, least, most, steps * self.depth)
            most /= steps * self.depth
            options = options._replace(min_pixels=options.min_pixels or max(least // (steps * self.depth), 1))
        elif self._token_cap:
            most = max(min(most, int(self._token_cap * side**2 * 0.9) * self.depth // count), int(least * 1.05))
        if options.total_pixels:
            options = options._replace(max_pixels=min(options.max_pixels or most, options.total_pixels // steps or 1))
        if options.max_pixels and options.min_pixels:
            options = options._replace(min_pixels=min(options.min_pixels, options.max_pixels))
        return picture_size(self.frames, height, width, options, most)

    def measure(self, clip: Clip, options: MediaOptions) -> tuple[str, int]:
        """The text that replaces a video's token, and the video's number of patches."""
        if self.family == QWEN2_5:
            self._needed_tokens_per_second()
        count, patch = len(clip.chosen.times), self.frames.patch_size
        height, width = self._frame_size(count, clip.height, clip.width, options)
        steps, patches = -(-count // self.depth), (height // patch) * (width // patch)
        step = self._token * (patches // self.merge_size**2)
        if self._ends is None:
            return step * steps, steps * patches
        groups = (clip.chosen.times[at : at + self.depth] for at in range(0, count, self.depth))
        framed = step.join(self._ends)
        return "".join(f"<{(times[0] + times[-1]) / 2:.1f} seconds>{framed}" for times in groups), steps * patches

    def fields(self, chosen: FrameTimes, frames: Iterable[Image.Image], options: MediaOptions) -> dict[str, np.ndarray]:
        """A video's inputs to the model. Every frame gets the size of the first.

        An image processor repeats the image along a patch's time axis. Here consecutive frames fill that axis instead.
        """
        depth, size, steps = self.depth, None, []
        for number, frame in enumerate(frames):
            size = size or self._frame_size(len(chosen.times), frame.height, frame.width, options)
            output = self.frames(images=[resized(self.frames, frame, size)], do_resize=False, return_tensors="np")
            patches = output["pixel_values"].reshape(len(output["pixel_values"]), -1, depth, self.frames.patch_size**2)
            if number % depth == 0:
                steps.append(patches)
            else:
                # To the end of the depth, so that a last frame fills its step.
                steps[-1][:, :, number % depth :] = patches[:, :, :1]
        _, height, width = output["image_grid_thw"][0]
        fields = {
            "pixel_values_videos": np.concatenate(steps).reshape(len(steps) * height * width, -1),
            "video_grid_thw": np.array([[len(steps), height, width]], np.int64),
        }
        seconds = {"second_per_grid_ts": np.array([depth / chosen.rate], np.float32)} if self.family == QWEN2_5 else {}
        return fields | seconds

    def _needed_tokens_per_second(self) -> int:
        if self.tokens_per_second is None:
            raise MediaError(
                "its video's positions depend on the model's tokens_per_second, and there is no config.json beside the "
                "processor. Set tokenizer.name to the model, or +data.processor_options.tokens_per_second to its value."
            )
        return self.tokens_per_second

    def _runs(self, sample: Mapping[str, Any], modality: str) -> Iterator[tuple[np.ndarray, int, int]]:
        """For each run of a modality's placeholders: the time positions of its steps, and its rows and columns."""
        for number, (steps, height, width) in enumerate(np.asarray(sample.get(GRID_FIELDS[modality], [])).tolist()):
            times, cells = np.arange(steps), (height // self.merge_size, width // self.merge_size)
            if modality == "video" and self.family == QWEN3:
                yield from [(times[:1], *cells)] * steps
                continue
            if modality == "video" and self.family == QWEN2_5:
                seconds = sample["second_per_grid_ts"][number] if "second_per_grid_ts" in sample else 1
                # In float32, so that each is rounded down as the model rounds it.
                interval = np.float32(self._needed_tokens_per_second()) * np.float32(seconds)
                times = (times.astype(np.float32) * interval).astype(np.int64)
            yield times, *cells

    def positions(self, sample: Mapping[str, Any]) -> np.ndarray:
        """M-RoPE position ids of shape [3, tokens]: the time, the row and the column of each media token.

        Text has the same position on all three axes, and continues from the largest position before it.
        """
        ids = np.asarray(sample["input_ids"])
        runs = {TYPE2INDEX["input"][modality]: self._runs(sample, modality) for modality in GRID_FIELDS}
        media = np.append(np.flatnonzero(np.isin(ids, list(runs))), len(ids))
        positions = np.empty((3, len(ids)), np.int64)
        done = position = 0
        while True:
            start = int(media[np.searchsorted(media, done)])
            positions[:, done:start] = position + np.arange(start - done)
            if start == len(ids):
                return positions
            position += start - done
            times, rows, columns = next(runs[int(ids[start])], (ids[:0], 0, 0))
            cells = np.indices((len(times), rows, columns)).reshape(3, -1)
            cells[0] = times[cells[0]]
            done = start + cells.shape[1]
            if not cells.size or done > len(ids) or (ids[start:done] != ids[start]).any():
                raise RecordError("its placeholders do not match its image_grid_thw and video_grid_thw.")
            positions[:, start:done] = position + cells
            position += int(cells.max()) + 1
