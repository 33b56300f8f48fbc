"""Loads a model's processor without its video processor, which would need torchvision."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import transformers

from hyper_parallel.data.errors import ConfigError, suggest
from hyper_parallel.data.processor_files import processor_class, read_config
from hyper_parallel.data.vocabulary import is_processor

# The settings that only videos have. The last is the model's own, for a processor with no config.json beside it.
_VIDEO_SETTINGS = ("min_frames", "cap_pixels_per_frame", "max_video_tokens", "tokens_per_second")


def video_config(processor: Any, or_images: bool = True) -> dict[str, Any]:
    """The settings of a processor's video processor. With none of its own, transformers gives it those of images."""
    if or_images and (loaded := getattr(processor, "video_processor", None)) is not None:
        return loaded.to_dict()
    name = processor.tokenizer.name_or_path
    saved = read_config(name, "processor_config.json").get("video_processor")
    saved = saved or read_config(name, "video_preprocessor_config.json")
    return saved or (read_config(name, "preprocessor_config.json") if or_images else {})


def load_processor(tokenizer: Any, options: Mapping[str, Any] | None = None) -> Any:
    """The processor that is stored beside `tokenizer`. `options` replace its saved settings."""
    if is_processor(tokenizer):  # a program's own, as it has changed it
        if options:
            raise ConfigError("data.processor_options do not reach a processor that is passed in. Set them on it.")
        given = copy.deepcopy(tokenizer)
        given.chat_template = given.chat_template or given.tokenizer.chat_template
        return given
    name = tokenizer.name_or_path
    kind = processor_class(name)
    if kind is None:
        raise ConfigError(
            f"tokenizer.name={name} has no processor for images, video or audio. Name a multimodal model, "
            "such as HuggingFaceTB/SmolVLM-256M-Instruct, or set data.data_transform."
        )
    try:
        # A copy, because a processor may add tokens, and other sources of a blend share the tokenizer.
        processor = _without_video(kind).from_pretrained(name, tokenizer=copy.deepcopy(tokenizer), **(options or {}))
    except Exception as error:  # The hub client, the JSON parser and the processors share no narrower class.
        cause = str(error).strip().partition("\n")[0][:500].rstrip(".: ")
        raise ConfigError(f"The {kind.__name__} of tokenizer.name={name} cannot be loaded ({cause}).") from error
    parts = [processor, *(getattr(processor, part) for part in processor.get_attributes() if part != "tokenizer")]
    known = {
        key
        for part in parts
        for key in [*vars(part), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())]
    }
    known |= {*_VIDEO_SETTINGS} if "video_processor" in kind.get_attributes() else set()
    for key in options or {}:
        if key not in known:
            raise ConfigError(f"data.processor_options.{key} is no setting of {kind.__name__}.{suggest(key, known)}")
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


@cache
def _without_video(kind: Any) -> Any:
    """A subclass of the processor class `kind` that has no video processor."""
    attributes = [name for name in kind.get_attributes() if name != "video_processor"]

    def construct(self: Any, *parts: Any, **options: Any) -> None:
        # Subclasses hand over their parts by position, the absent video processor among them.
        named = dict(zip(kind.get_attributes(), parts, strict=False)) | options
        named.pop("video_processor", None)
        transformers.ProcessorMixin.__init__(self, **named)

    # Between `kind` and ProcessorMixin in the order of calls.
    base = type("WithoutVideo", (transformers.ProcessorMixin,), {"__init__": construct})
    members = {
        "get_attributes": classmethod(lambda _: attributes),
        "__reduce__": lambda self: (_new_without_video, (kind,), vars(self)),
    }
    return type(kind.__name__, (kind, base), members) if attributes != kind.get_attributes() else kind


def _new_without_video(kind: Any) -> Any:
    return object.__new__(_without_video(kind))
