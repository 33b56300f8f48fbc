"""The transform and the processor that the options of `data=omni` choose."""

from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.omni.demo import demo_media, demo_processor
from hyper_parallel.data.omni.loading import processor_class
from hyper_parallel.data.omni.processor import MediaProcessor
from hyper_parallel.data.omni.references import MediaLocator
from hyper_parallel.data.omni.transform import OmniTransform
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.data.transform import check_transform
from hyper_parallel.data.vocabulary import is_processor


def choose_transform(options: Mapping[str, Any]) -> tuple[Any, MediaProcessor | None]:
    """From all of the builder's arguments. A user's own transform may have no processor."""

    def named(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names}

    tokenizer, transform, settings = options["tokenizer"], options["data_transform"], options["processor_options"]
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"data.processor_options={settings!r} must be a mapping of settings.")
    check_transform(transform)
    decoder = MediaDecoder(**named("storage", "fps", "max_frames", "max_pixels", "max_seconds"))
    locator = MediaLocator(options["allow_urls"], options.get("media_root"))
    if transform is not None:
        for name in filter(options.get, ("media_root", "caption_prompt")):
            raise ConfigError(f"data.data_transform reads its records itself, so data.{name} has no effect. Unset it.")
        if is_processor(tokenizer):
            return transform, MediaProcessor(tokenizer, settings)
        if tokenizer is None or options["input_token_ids"] or processor_class(tokenizer.name_or_path) is None:
            return transform, None
        return transform, MediaProcessor(tokenizer, settings)
    tokenizer = build_tokenizer(demo_processor(options["cache_dir"])) if tokenizer is None else tokenizer
    processor = MediaProcessor(tokenizer, settings)
    own = named("chat_template", "train_on", "keys", "patch_cost", "second_cost")
    own |= {name: options[name] for name in ("roles", "caption_prompt") if name in options}
    return OmniTransform(processor, decoder=decoder, locator=locator, **own), processor


def demo_path(cache_dir: str, processor: MediaProcessor | None) -> str:
    """Demo records with the media that this processor takes."""
    return demo_media(cache_dir, list(processor.tokens) if processor else ["image"])
