"""Turns an image, a video or a sound into placeholder tokens and features, with a model's processor."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hyper_parallel.data.constants import OMNI_CP_TOKEN_FIELDS, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, MediaError, RecordError, UserError
from hyper_parallel.data.fields import MediaLayout, Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.omni.decoder import Clip
from hyper_parallel.data.omni.grids import GRID_FIELDS, GRID_PROCESSORS, QWEN2, VideoGrids, picture_size, resized
from hyper_parallel.data.omni.loading import load_processor
from hyper_parallel.data.omni.options import NO_OPTIONS, MediaOptions
from hyper_parallel.data.omni.sampling import FrameTimes

_TILING_PROCESSORS = ("Idefics3Processor", "SmolVLMProcessor")
# The side of a patch, for `packing.max_patches` and costs, if the processor does not give one.
_USUAL_PATCH_SIZE = 16
_MEMO_SIZE = 16384

MediaFields = dict[str, np.ndarray]
# Processor options that leave pixels as uint8.
AS_BYTES = {"do_rescale": False, "do_normalize": False}
_LEVELS = 256


class Expansion(NamedTuple):
    """What replaces a medium's token: the text, the number of placeholders in it, and the number of patches."""

    text: str
    tokens: int
    patches: int


class MediaProcessor:
    """Applies a model's processor to media, without their text. `tokens` has a token for each modality it takes."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.processor = processor = load_processor(tokenizer, options)
        self.tokenizer, self.name = processor.tokenizer, type(processor).__name__
        if self.tokenizer.eos_token is None:
            raise ConfigError("The tokenizer has no end-of-text token. Set +data.model_assets.tokenizer.eos_token=.")
        self.images: Any = getattr(processor, "image_processor", None)
        self.sounds: Any = getattr(processor, "audio_processor", None) or getattr(processor, "feature_extractor", None)
        self.is_grid = "image_grid_thw" in getattr(self.images, "model_input_names", ())
        if self.is_grid and self.name not in GRID_PROCESSORS:
            raise self._unsupported("position ids")
        self.grids: Any = VideoGrids(processor, options or {}) if self.is_grid else None
        parts = {"image": self.images, "video": self.grids, "audio": self.sounds}
        self.tokens = {
            modality: str(token)
            for modality, part in parts.items()
            if part is not None and (token := getattr(processor, f"{modality}_token", None))
        }
        vocabulary = self.tokenizer.get_vocab()
        self.tokens = {modality: token for modality, token in self.tokens.items() if token in vocabulary}
        self.token_ids = {modality: vocabulary[token] for modality, token in self.tokens.items()}
        self._audio_field = self.sounds.model_input_names[0] if self.sounds is not None else None
        self._expansions: dict[Hashable, Expansion] = {}

    def fingerprint(self) -> str:
        """Saved states hold it, so it leaves out the video settings of families whose video they never had."""
        frames = self.grids.frames if self.name == QWEN2 else None
        parts = [part.to_json_string() for part in (self.images, frames, self.sounds) if part is not None]
        return fingerprint(self.name, self.processor.to_json_string(), parts)

    def layout(self) -> MediaLayout:
        others = {*OMNI_CP_TOKEN_FIELDS, *self.tokenizer.model_input_names, self._audio_field}
        return MediaLayout(
            position_axes=3 if self.is_grid else 1,
            field_dims={name: 0 for name in self.processor.model_input_names if name not in others},
            input_names={"audio_values": self._audio_field} if self._audio_field else {},
            processor=self,
        )

    def measure(self, modality: str, shape: Any, options: MediaOptions = NO_OPTIONS) -> Expansion:
        """The expansion of an image's (height, width), a video's `Clip` or a sound's length, without decoding it.

        A grid processor's is computed. Any other processor is run on a blank medium, and the result is cached for all
        shapes that expand alike.
        """
        with self._as_record_errors(modality):
            if modality == "video":
                text, patches = self.grids.measure(shape, options)
                return Expansion(text, patches // self.images.merge_size**2, patches)
            if self.is_grid and modality == "image":
                height, width = picture_size(self.images, shape[0], shape[1], options)
                return self._grid_expansion(height * width // self.images.patch_size**2)
            key = modality, self._shape_class(modality, shape)
        if key not in self._expansions:
            if len(self._expansions) >= _MEMO_SIZE:
                self._expansions.clear()
            self._expansions[key] = self.process(modality, [_blank(modality, shape)])[0][0]
        return self._expansions[key]

    def _shape_class(self, modality: str, shape: Any) -> Hashable:
        if modality == "audio":
            self._check_length(shape)
            return -(-shape // self.sounds.hop_length) if type(self.sounds).__name__.startswith("Whisper") else shape
        images = self.images
        is_tiled = self.name in _TILING_PROCESSORS and images.do_resize
        # Its count of tiles is exact only where the resized image is whole tiles wide.
        if is_tiled and images.size["longest_edge"] % images.max_image_size["longest_edge"] == 0:
            return "tiles", images.get_number_of_image_patches(*shape, {})
        return shape

    def _check_length(self, samples: int) -> None:
        """Refuse a sound that the feature extractor would silently truncate, since its text would no longer match."""
        most = getattr(self.processor, "max_audio_len", None) or getattr(self.sounds, "chunk_length", None)
        if most and samples > most * self.sounds.sampling_rate:
            seconds = samples / self.sounds.sampling_rate
            raise MediaError(f"its audio lasts {seconds:.1f} s, and {self.name} takes {most} s at most. Cut it.")

    def process(
        self, modality: str, media: Sequence[Any], options: Sequence[MediaOptions] = ()
    ) -> tuple[list[Expansion], MediaFields]:
        """Return each medium's expansion, and the fields of all of them concatenated on axis 0.

        `media` are images, pairs of a `Clip` and its frames, or mono sounds. `options` has an entry for each, or none.
        """
        options = options or [NO_OPTIONS] * len(media)
        with self._as_record_errors(modality):
            if modality == "image":
                # All images go in one call, since each call of a processor costs as much as a small image does.
                return self._grid_images(media, options) if self.is_grid else self._images(media)
            results = list(map(self._video, media, options) if modality == "video" else map(self._sound, media))
            expansions, parts = zip(*results, strict=True)
            fields = (
                parts[0]
                if len(parts) == 1
                else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            )
            return [expansion for (expansion,) in expansions], fields

    @cached_property
    def _levels(self) -> np.ndarray | None:
        return find_levels(self.images) if self.name in _TILING_PROCESSORS else None

    def _images(self, images: Sequence[Any]) -> tuple[list[Expansion], MediaFields]:
        if self._levels is not None and all(getattr(image, "mode", None) == "RGB" for image in images):
            expansions, fields = self._call("image", len(images), images=[list(images)], **AS_BYTES)
            # Padding would be zeros after normalising, which no level stands for.
            if fields["pixel_values"].dtype == np.uint8 and np.all(fields.get("pixel_attention_mask", True)):
                return expansions, fields | {"pixel_values": apply_levels(self._levels, fields["pixel_values"])}
        return self._call("image", len(images), images=[list(images)])

    def _grid_images(
        self, images: Sequence[Any], options: Sequence[MediaOptions]
    ) -> tuple[list[Expansion], MediaFields]:
        settings = {}
        if any(each.size_names() for each in options):
            sizes = (
                picture_size(self.images, each.height, each.width, own)
                for each, own in zip(images, options, strict=True)
            )
            images = [resized(self.images, each, size) for each, size in zip(images, sizes, strict=True)]
            settings = {"do_resize": False}
        fields = dict(self.images(images=list(images), return_tensors="np", **settings))
        return list(map(self._grid_expansion, fields["image_grid_thw"].prod(axis=1))), fields

    def _video(self, video: tuple[Clip, Iterable[Any]], options: MediaOptions) -> tuple[list[Expansion], MediaFields]:
        clip, frames = video
        return [self.measure("video", clip, options)], self.grids.fields(clip.chosen, frames, options)

    def _sound(self, samples: np.ndarray) -> tuple[list[Expansion], MediaFields]:
        self._check_length(len(samples))
        return self._call("audio", 1, audio=[samples], sampling_rate=self.sounds.sampling_rate)

    def _call(self, modality: str, count: int, **media: Any) -> tuple[list[Expansion], MediaFields]:
        """Run the processor on a text that has only media tokens, separated by end-of-text."""
        token, end = self.token_ids[modality], self.tokenizer.eos_token
        text = end.join([self.tokens[modality]] * count)
        output = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        if "token_type_ids" in output and output["token_type_ids"].any():
            raise self._unsupported("token_type_ids")
        text_fields = (*OMNI_CP_TOKEN_FIELDS, *self.tokenizer.model_input_names)
        fields = {
            "audio_values" if name == self._audio_field else name: value.numpy()
            for name, value in output.items()
            if name not in text_fields
        }
        if "pixel_attention_mask" in fields:
            # As int64 the mask would be two thirds the size of the pixels.
            fields["pixel_attention_mask"] = fields["pixel_attention_mask"].astype(bool)
            # Tiles come as [1, tiles, ...]. The model flattens both axes, so [tiles, 1, ...] joins with no padding.
            fields = {name: value.swapaxes(0, 1) for name, value in fields.items()}
        groups = groupby(output["input_ids"][0].tolist(), self.tokenizer.eos_token_id.__eq__)
        pieces = [list(ids) for is_end, ids in groups if not is_end]
        counts = [ids.count(token) for ids in pieces]
        if len(pieces) != count or not all(counts):
            raise MediaError(f"its {modality} is too small or too short to give {self.name} a token.")
        side = getattr(self.processor, "patch_size", None) or _USUAL_PATCH_SIZE
        patches = fields["pixel_values"].size // (3 * side**2) if "pixel_values" in fields else 0
        texts = [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in pieces]
        return [
            Expansion(text, own, patches * own // sum(counts)) for text, own in zip(texts, counts, strict=True)
        ], fields

    def dummy(self, modality: str) -> Sample:
        """A minimal sample of placeholders and their features, with no text, for `data.dummy_media`."""
        shapes = {"image": (32, 32), "video": (32, 32), "audio": getattr(self.sounds, "sampling_rate", 0) // 5}
        (expansion,), fields = self.process(modality, [_blank(modality, shapes[modality])])
        tokens = expansion.tokens
        if "pixel_attention_mask" in fields:
            tokens //= len(fields["pixel_values"])
            fields = {name: value[:1].copy() for name, value in fields.items()}
        return {"input_ids": np.full(tokens, TYPE2INDEX["input"][modality], np.int64), **fields}

    def with_positions(self, sample: Sample) -> Sample:
        """The sample, with M-RoPE positions if its grids call for them and it has none."""
        if self.is_grid and "position_ids" not in sample and any(name in sample for name in GRID_FIELDS.values()):
            return {**sample, "position_ids": self.grids.positions(sample)}
        return sample

    def _unsupported(self, field: str) -> ConfigError:
        return ConfigError(
            f"{self.name}'s models need {field} that the loader cannot make. Set data.data_transform to a transform "
            "that gives them, and data.input_token_ids to the model's placeholder tokens."
        )

    def _grid_expansion(self, patches: int) -> Expansion:
        tokens = int(patches) // self.images.merge_size**2
        return Expansion(self.tokens["image"] * tokens, tokens, int(patches))

    @contextmanager
    def _as_record_errors(self, modality: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (ValueError, ZeroDivisionError) as error:
            raise RecordError(f"{self.name} refuses its {modality} ({str(error).rstrip('.')}).") from None


def _blank(modality: str, shape: Any) -> Any:
    if modality == "audio":
        return np.zeros(shape, np.float32)
    image = Image.new("RGB", shape[::-1], "white")
    return (Clip(FrameTimes((0.0,), 1.0), *shape), [image]) if modality == "video" else image


@kernel
def _look_up(table: np.ndarray, planes: np.ndarray, out: np.ndarray) -> None:
    for plane in range(len(planes)):
        values, source, target = table[plane % len(table)], planes[plane], out[plane]
        for at in range(len(source)):
            target[at] = values[source[at]]


def apply_levels(table: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Normalise uint8 pixels of shape [..., channels, height, width] by the table from `find_levels`."""
    out, area = np.empty(pixels.shape, table.dtype), pixels.shape[-2] * pixels.shape[-1]
    _look_up(table, np.ascontiguousarray(pixels).reshape(-1, area), out.reshape(-1, area))
    return out


def find_levels(images: Any) -> np.ndarray | None:
    """A [3, 256] table of the value that a tiling processor gives each byte in each channel.

    A lookup is faster than the processor's own arithmetic. Returns None unless the table reproduces the processor's
    output on two test tiles, a bright one and a dull one.
    """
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
