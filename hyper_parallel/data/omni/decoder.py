"""Decodes images, video and audio with Pillow and PyAV, and reads their sizes from their headers."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from hyper_parallel.data.errors import (
    ConfigError,
    DataError,
    MediaError,
    RecordError,
    StoreError,
    check_integer,
    check_number,
)
from hyper_parallel.data.omni.references import FrameList, MediaReference, TarSlice
from hyper_parallel.data.omni.sampling import Footage, FrameRule, FrameTimes
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.local import Stream
from hyper_parallel.data.storage.remote import RangedFile

# Only these formats are opened, since Pillow hands EPS to another program, and
# FFmpeg's playlist formats open further files and URLs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,asf,gif,wav,flac,mp3,ogg,aac,aiff"
# In these formats the header's duration may be only a guess from the bit rate, so all packets are read.
_UNTIMED = ("mp3", "aac")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SEEK_SECONDS, _BOXES = 10.0, 16
# A remote video up to this size is fetched in one request, and a larger one by ranges.
_WHOLE_VIDEO_BYTES = 256 << 20
# Codecs add and drop a little at the ends. More than this is a file that was cut short.
_SLACK_SECONDS = 0.25
# The TIFF SampleFormat of unsigned integers.
_UNSIGNED = (1,)
# Floats that are meant to lie between 0 and 1 often pass it a little.
_NEAR_ONE = 2


class VideoShape(NamedTuple):
    """The number of sampled frames, and their height and width as stored, before any rotation."""

    frames: int
    height: int
    width: int


class Clip(NamedTuple):
    """The frames that are taken from a video, and their height and width as stored."""

    chosen: FrameTimes
    height: int
    width: int


class _StreamLength(NamedTuple):
    """The length of a video or audio stream. `frames` is 0 if the container does not give it."""

    seconds: float
    frames: int


@dataclass(frozen=True)
class MediaDecoder:
    """Decodes media within limits. A file that is missing, damaged or too large is a `RecordError`.

    Each `*_shape` method decodes nothing. It reads a header, or all the packets where that gives no true length, as
    in MP3, AAC and fragmented MP4.
    """

    storage: Storage = field(default_factory=Storage)
    fps: float = 2.0
    max_frames: int = 32
    max_pixels: int = 64_000_000
    max_seconds: float = 3600.0
    rule: FrameRule = field(default_factory=FrameRule)

    def __post_init__(self) -> None:
        check_integer("data.max_frames", self.max_frames)
        check_integer("data.max_pixels", self.max_pixels)
        check_number("data.fps", self.fps)
        check_number("data.max_seconds", self.max_seconds)

    def image_shape(self, reference: MediaReference) -> tuple[int, int]:
        """The image's height and width, after its EXIF rotation."""
        with self._image(reference) as (image, orientation):
            return (image.width, image.height) if orientation > 4 else (image.height, image.width)

    def image(self, reference: MediaReference) -> Image.Image:
        """Decode an image as upright RGB, with white behind transparent parts. An animation gives its first frame."""
        with self._image(reference, whole=True) as (image, orientation):
            if image.mode.startswith(("I", "F")):
                image = eight_bit_grey(image)
            image.load()
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image

    def clip(self, reference: MediaReference) -> Clip:
        """Choose `fps` frames a second, or `max_frames` spread evenly, unless the record's options say otherwise."""
        if isinstance(reference.source, FrameList):
            chosen, images = self._listed_frames(reference, reference.source)
            shape, *_ = map(self.image_shape, images)
            return Clip(chosen, *shape)
        with self._stream(reference) as (_, stream, length):
            return Clip(self._choose(reference, _footage(stream, length)), stream.height, stream.width)

    def video_shape(self, reference: MediaReference) -> VideoShape:
        chosen, height, width = self.clip(reference)
        return VideoShape(len(chosen.times), height, width)

    def frames(self, reference: MediaReference) -> Iterator[Image.Image]:
        """Yield the frames of `clip`, upright."""
        if isinstance(reference.source, FrameList):
            yield from map(self.image, self._listed_frames(reference, reference.source)[1])
            return
        with self._stream(reference, whole=True) as (container, stream, length):
            size = stream.width, stream.height
            for frame in _frames_at(container, stream, self._choose(reference, _footage(stream, length)).times):
                image = Image.fromarray(frame.to_ndarray(width=size[0], height=size[1], format="rgb24"))
                yield image.rotate(90 * round(frame.rotation / 90), expand=True) if frame.rotation else image

    def audio_shape(self, reference: MediaReference, rate: int) -> int:
        """How many samples `audio` gives."""
        with self._stream(reference) as (_, _, (seconds, _)):
            return round(seconds * rate)

    def audio(self, reference: MediaReference, rate: int) -> np.ndarray:
        """Decode a sound as the mean of its channels, in float32 with `rate` samples per second."""
        with self._stream(reference, whole=True) as (container, stream, (seconds, _)):
            samples = np.zeros(round(seconds * rate), np.float32)
            filled = 0
            for chunk in _mono_chunks(container, stream, rate):
                room = samples[filled : filled + len(chunk)]
                room[:] = chunk[: len(room)]
                filled += len(chunk)
                if filled > len(samples) + _SLACK_SECONDS * rate:
                    raise ValueError(f"it goes on past the {seconds:.2f} s that its header gives")
            if filled < max(len(samples) - _SLACK_SECONDS * rate, 1):
                raise ValueError(f"it ends after {filled / rate:.2f} of {seconds:.2f} s")
            return samples

    def _choose(self, reference: MediaReference, footage: Footage) -> FrameTimes:
        return self.rule.choose(footage, reference.options, self.fps, self.max_frames)

    def _listed_frames(self, reference: MediaReference, listed: FrameList) -> tuple[FrameTimes, list[MediaReference]]:
        count, rate = len(listed.frames), reference.options.fps or self.fps
        chosen = self._choose(reference, Footage(count / rate, count, rate, is_listed=True))
        return chosen, [listed.frames[round(time * rate)] for time in chosen.times]

    def _check_pixels(self, reference: MediaReference, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise MediaError(
                f"{reference} is {width} x {height}, over data.max_pixels={self.max_pixels}. Shrink it, or raise that."
            )

    def _open(self, reference: MediaReference, whole: bool) -> BinaryIO:
        source = reference.source
        assert not isinstance(source, FrameList)
        if isinstance(source, TarSlice):
            _, shard, first, size = source

            def fetch(start: int, stop: int) -> bytes:
                return self.storage.read_ranges([(shard, first + start, first + stop)])[0]

            if not whole or size > _WHOLE_VIDEO_BYTES:
                return Stream(RangedFile(fetch, size))
            source = fetch(0, size)
        elif isinstance(source, str) and self.storage.is_ranged(source) and (whole or source.endswith(_UNTIMED)):
            is_small = reference.modality != "video" or self.storage.info(source).size <= _WHOLE_VIDEO_BYTES
            source = self.storage.read_bytes(source) if is_small else source
        return io.BytesIO(source) if isinstance(source, bytes) else self.storage.open(source)

    @contextmanager
    def _file(self, reference: MediaReference, whole: bool) -> Iterator[BinaryIO]:
        try:
            with self._open(reference, whole) as file:
                yield file
        except (RecordError, ConfigError, StoreError):
            raise
        except DataError as error:
            if isinstance(reference.source, TarSlice):  # its whole shard has gone
                raise StoreError(str(error)) from None
            hint = " A relative one lies beside the record's file, or under data.media_root."
            cause = f"{error}{hint * str(error).endswith('Check the path.')}"
            raise MediaError(f"its {reference.modality} cannot be read: {cause}") from None
        except Image.UnidentifiedImageError:
            raise MediaError(f"{reference} is damaged, or is none of {', '.join(_IMAGE_FORMATS)}.") from None
        except Exception as error:  # Decoders raise almost anything on damaged bytes.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise MediaError(f"{reference} cannot be decoded ({cause}).") from None

    @contextmanager
    def _image(self, reference: MediaReference, whole: bool = False) -> Iterator[tuple[Image.Image, int]]:
        with self._file(reference, whole) as file:
            try:
                image = Image.open(file, formats=_IMAGE_FORMATS)
            except Image.DecompressionBombError as error:
                raise MediaError(f"{reference} is too large for any data.max_pixels ({error})") from None
            except Image.UnidentifiedImageError:
                if file.seek(0) == 0 and file.read(4) in TiffImagePlugin.PREFIXES:
                    raise MediaError(
                        f"{reference} is damaged, or is a TIFF that Pillow cannot decode, such as one in colour with "
                        "32 bits a channel. Convert it to PNG."
                    ) from None
                raise
            self._check_pixels(reference, *image.size)
            # Pillow turns a TIFF by itself, and a PNG's own getexif would decode the pixels.
            orientation = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            yield image, orientation if orientation in _EXIF_TRANSPOSES else 1

    @contextmanager
    def _stream(self, reference: MediaReference, whole: bool = False) -> Iterator[tuple[Any, Any, _StreamLength]]:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        with self._file(reference, whole) as file, ExitStack() as stack:
            is_fragmented = _is_fragmented(file)
            container = stack.enter_context(av.open(file, "r", container_options=options, metadata_errors="ignore"))
            streams = getattr(container.streams, reference.modality)
            if not streams:
                raise MediaError(f"{reference} has no {reference.modality} stream.")
            stream = streams[0]
            if reference.modality == "video":
                self._check_pixels(reference, stream.width, stream.height)
            length = self._count(container, stream) if is_fragmented else self._length(container, stream)
            if length.seconds > self.max_seconds:
                raise MediaError(
                    f"{reference} is longer than data.max_seconds={self.max_seconds}. Cut it, or raise that."
                )
            if length.seconds <= 0:
                raise MediaError(f"{reference} is empty.")
            yield container, stream, length

    def _length(self, container: Any, stream: Any) -> _StreamLength:
        return _StreamLength(self._seconds(container, stream), stream.frames)

    def _seconds(self, container: Any, stream: Any) -> float:
        if stream.duration and container.format.name not in _UNTIMED:
            return float(stream.duration * stream.time_base)
        if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
            # Matroska keeps a stream's end there.
            hours, minutes, seconds = map(float, tag.groups())
            return 3600 * hours + 60 * minutes + seconds - float((stream.start_time or 0) * stream.time_base)
        # The container's own duration is that of its longest stream.
        return self._count(container, stream).seconds

    def _count(self, container: Any, stream: Any) -> _StreamLength:
        """Measure a stream from the timestamps of its packets, without decoding them."""
        start, end, packets = stream.start_time or 0, 0, 0
        for packet in container.demux(stream):
            if packet.pts is not None:
                end, packets = max(end, packet.pts + (packet.duration or 1)), packets + 1
            if (end - start) * stream.time_base > self.max_seconds:
                break
        container.seek(0, stream=stream)
        return _StreamLength(float((end - start) * stream.time_base), packets)


def _footage(stream: Any, length: _StreamLength) -> Footage:
    rate = float(stream.average_rate or stream.guessed_rate or 25)
    frames = length.frames or max(round(length.seconds * rate), 1)
    # A header's rate may be only nominal, and frame numbers must not lead past the end.
    is_true = abs(frames - length.seconds * rate) <= 1
    return Footage(length.seconds, frames, rate if is_true else frames / length.seconds, is_counted=bool(length.frames))


def _is_fragmented(file: BinaryIO) -> bool:
    """Whether it is an MP4 with a fragment among its first boxes. Its header then covers only what comes before."""
    position = 0
    try:
        for _ in range(_BOXES):
            file.seek(position)
            header = file.read(16)
            size, kind = int.from_bytes(header[:4], "big"), header[4:8]
            size = int.from_bytes(header[8:], "big") if size == 1 else size
            if kind == b"moof" or not 8 <= size < 1 << 48 or (position == 0 and kind != b"ftyp"):
                break
            position += size
        return kind == b"moof"
    finally:
        file.seek(0)


def _frames_at(container: Any, stream: Any, times: Sequence[float]) -> Iterator[Any]:
    """Yield the frame that is shown at each of `times`, which are in seconds."""
    start, rate = stream.start_time or 0, float(stream.average_rate or stream.guessed_rate or 25)

    def timed(first: float) -> Iterator[tuple[float, Any]]:
        for number, frame in enumerate(container.decode(stream)):
            yield first + number / rate if frame.pts is None else float((frame.pts - start) * stream.time_base), frame

    # Only an index makes a seek land on the key frame before a time.
    can_seek = any(name in container.format.name for name in ("mp4", "matroska"))
    frames = timed(0)
    shown, coming = None, next(frames, None)
    for time in times:
        if can_seek and coming is not None and time - coming[0] > _SEEK_SECONDS:
            # A fragmented MP4 seeks by decoding times, and so may land after the frame.
            for earlier in (time, time - _SEEK_SECONDS, 0):
                container.seek(start + int(earlier / stream.time_base), stream=stream)
                frames = timed(earlier)
                shown, coming = None, next(frames, None)
                if coming is not None and coming[0] <= time + 1e-3:
                    break
        # Some containers round times to milliseconds.
        while coming is not None and (shown is None or coming[0] <= time + 1e-3):
            shown, coming = coming, next(frames, None)
        if shown is None:
            raise ValueError(f"it has no frame at {time:.2f} s")
        held = max(float((shown[1].duration or 0) * stream.time_base), 1 / rate)
        if coming is None and time > shown[0] + held + _SLACK_SECONDS:
            raise ValueError(f"it ends at {shown[0]:.2f} s, before its header says")
        yield shown[1]


def _mono_chunks(container: Any, stream: Any, rate: int) -> Iterator[np.ndarray]:
    # FFmpeg's own downmix of float samples is louder than the mean.
    resampler = av.AudioResampler(format="flt", rate=rate)

    def mixed(frame: Any) -> Iterator[np.ndarray]:
        for piece in resampler.resample(frame):
            yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1)

    for frame in container.decode(stream):
        yield from mixed(frame)
    yield from mixed(None)


def eight_bit_grey(image: Image.Image) -> Image.Image:
    """Convert an image of mode I, I;16 or F to 8-bit grey. Its pixels must not have been loaded yet."""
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
    """Scale 32-bit pixels to bytes. The file does not say which value is white, so that is inferred.

    White is 1.0, 255, 65,535 or the type's maximum, whichever the values come near. Any other range is stretched from
    black to white.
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
