"""Qwen's vision models: media as a grid of patches, with positions on three axes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import RecordError

GRID_FIELDS = {"image": "image_grid_thw", "video": "video_grid_thw"}


def video_patches(frame_processor: Any, frames: Iterable[Any]) -> dict[str, np.ndarray]:
    """`pixel_values_videos` and `video_grid_thw`, made with an image processor.

    That repeats an image over a patch's depth in time; here each step of the depth takes the next frame instead.
    """
    depth, area = frame_processor.temporal_patch_size, frame_processor.patch_size**2
    groups = []
    for number, frame in enumerate(frames):
        output = frame_processor(images=[frame], return_tensors="np")
        patches = output["pixel_values"].reshape(len(output["pixel_values"]), -1, depth, area)
        if number % depth == 0:
            groups.append(patches)
        else:
            # To the end of the depth, so that a last frame fills its group.
            groups[-1][:, :, number % depth :] = patches[:, :, :1]
    _, height, width = output["image_grid_thw"][0]
    return {
        "pixel_values_videos": np.concatenate(groups).reshape(len(groups) * height * width, -1),
        "video_grid_thw": np.array([[len(groups), height, width]], np.int64),
    }


def grid_positions(sample: Mapping[str, Any], merge_size: int) -> np.ndarray:
    """[3, tokens]: time, row and column within media; after them, text counts on from the largest."""
    ids = np.asarray(sample["input_ids"])
    grids = {
        TYPE2INDEX["input"][modality]: iter(np.asarray(sample.get(name, [])).tolist())
        for modality, name in GRID_FIELDS.items()
    }
    media = np.append(np.flatnonzero(np.isin(ids, list(grids))), len(ids))
    positions = np.empty((3, len(ids)), np.int64)
    done = position = 0
    while True:
        start = int(media[np.searchsorted(media, done)])
        positions[:, done:start] = position + np.arange(start - done)
        if start == len(ids):
            return positions
        position += start - done
        depth, height, width = next(grids[int(ids[start])], (0, 0, 0))
        cells = np.indices((depth, height // merge_size, width // merge_size)).reshape(3, -1)
        done = start + cells.shape[1]
        if not cells.size or done > len(ids) or (ids[start:done] != ids[start]).any():
            raise RecordError("its placeholders do not match its image_grid_thw and video_grid_thw.")
        positions[:, start:done] = position + cells
        position += int(cells.max()) + 1
