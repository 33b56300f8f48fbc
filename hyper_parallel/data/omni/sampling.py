"""Chooses the frames of a video. Where a model is told their times, they are the frames that its processor takes."""

import math
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.errors import MediaError
from hyper_parallel.data.omni.options import MAX_FRAMES, MediaOptions

# A time such as 0.1 is not exact in binary, and must still name the frame at 0.1 s.
_EPSILON = 1e-6


class Footage(NamedTuple):
    """What there is to choose from. A list of frames is taken whole, since its author has sampled it already.

    is_counted: the container gives `frames`, which is otherwise worked out from the rate.
    """

    seconds: float
    frames: int
    rate: float
    is_listed: bool = False
    is_counted: bool = True


class FrameTimes(NamedTuple):
    """Each chosen frame's seconds from the start of the whole video, and how many were chosen a second."""

    times: tuple[float, ...]
    rate: float


class FrameRule(NamedTuple):
    """How a family of models spaces its frames.

    spacing: `seconds` for equal steps of time, `frames` for equal steps from the first frame, or `ends` for equal steps
        from the first frame to the last.
    multiple: the number of frames is rounded down to a multiple of this.
    """

    spacing: str = "seconds"
    min_frames: int = 1
    multiple: int = 1

    def choose(self, footage: Footage, options: MediaOptions, fps: float, max_frames: int) -> FrameTimes:
        """`fps` and `max_frames` are the settings, which `options` overrule."""
        start, end = options.video_start or 0.0, min(options.video_end or math.inf, footage.seconds)
        # As in Qwen's tools, a frame at the very end of a clip belongs to it.
        first = math.ceil(start * footage.rate - _EPSILON)
        stop = footage.frames if end == footage.seconds else math.floor(end * footage.rate + _EPSILON) + 1
        if (available := min(stop, footage.frames) - first) < 1 or start >= end:
            raise MediaError(
                f"its video lasts {footage.seconds:.2f} s, and has no frame from video_start={start:g} to {end:g} s."
            )
        by_seconds, fps = self.spacing == "seconds" and not footage.is_listed, options.fps or fps
        if options.nframes is not None:
            count = options.nframes
            if count > available:
                raise MediaError(f"its video has {available} frames to choose from, and nframes={count}. Lower that.")
        else:
            wanted = round((end - start) * fps) if by_seconds else int(available / footage.rate * fps)
            most = min(options.max_frames or max(max_frames, options.min_frames or 1), max(max_frames, MAX_FRAMES))
            count = min(max(available if footage.is_listed else wanted, options.min_frames or self.min_frames), most)
            count = min(count, available) if footage.is_counted or not by_seconds else count
            count = count if footage.is_listed else count - count % self.multiple or count
        if by_seconds:
            times = start + np.arange(count) * ((end - start) / count)
            return FrameTimes(tuple(times.tolist()), count / (end - start))
        if self.spacing == "ends":
            numbers = np.linspace(first, first + available - 1, count).round().astype(np.int64)
        else:
            numbers = first + np.arange(count) * available // count
        return FrameTimes(tuple((numbers / footage.rate).tolist()), count / available * footage.rate)
