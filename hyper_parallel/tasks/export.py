"""Saves a trained model, with its tokenizer or processor, as a folder that `from_pretrained` loads."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.disk import publish
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.fields import layout_of
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text.chat_template import build_chat_template
from hyper_parallel.data.vocabulary import is_tokenizer
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import configured_template, configured_tokenizer


def export_model(model: Any, folder: Path, args: Any, dataset: Dataset, weights: Any = None) -> Path:
    """Write the folder atomically, replacing an earlier one. For a sharded model, pass its gathered `weights`."""
    partial, old = folder.with_name(".model.partial"), folder.with_name(".model.old")
    tokenizer, processor = _assets(model, args, dataset)
    if tokenizer is not None and (template := _template(args, tokenizer)) is not None:
        tokenizer.chat_template = template
        if processor is not None:
            processor.chat_template = processor.tokenizer.chat_template = template
        _stop_at_end_of_turn(model, tokenizer)
    try:
        for stale in (partial, old):
            shutil.rmtree(stale, ignore_errors=True)
        model.save_pretrained(partial, state_dict=weights)
        if processor is not None:
            _save_processor(processor, partial)
        elif tokenizer is not None:
            tokenizer.save_pretrained(partial)
        with suppress(FileNotFoundError):
            folder.rename(old)
        publish({partial: folder})
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise StateError(f"Cannot write {folder}: {error}. Free some space, and run the same command again.") from error
    return folder


def _assets(model: Any, args: Any, dataset: Dataset) -> tuple[Any, Any]:
    """The tokenizer and the processor that the data was read with, or else the model's own."""
    if (media := layout_of(dataset).processor) is not None:
        return media.tokenizer, media.processor
    try:
        tokenizer = configured_tokenizer(LoaderParts(args).data, args)
        if not is_tokenizer(tokenizer):
            raise ValueError("tokenizer.name is unset")
    except ValueError as error:  # token ids need no tokenizer, so the run may never have loaded one
        logger.warning("The model is saved without a tokenizer: %s", error)
        return None, None
    if not model.config.sub_configs:
        return tokenizer, None
    from hyper_parallel.data.omni.loading import load_processor

    try:
        return tokenizer, load_processor(tokenizer)
    except ConfigError as error:
        logger.warning("The model is saved without a processor: %s", error)
        return tokenizer, None


def _save_processor(processor: Any, folder: Path) -> None:
    """Save the processor. Its video processor was never loaded, so those settings are copied from the original."""
    from hyper_parallel.data.omni.loading import read_config

    processor.save_pretrained(folder)
    name, file = processor.tokenizer.name_or_path, "video_preprocessor_config.json"
    video = read_config(name, "processor_config.json").get("video_processor") or read_config(name, file)
    if video := video or read_config(name, "preprocessor_config.json"):
        (folder / file).write_text(json.dumps(video, indent=2), encoding="utf-8")


def _template(args: Any, tokenizer: Any) -> Any:
    """The source of the template that was trained on, where that is not the tokenizer's own."""
    parts = LoaderParts(args)
    named = {name: configured_template(config, args) for name, config in (parts.sources or {"": parts.data}).items()}
    sources = {name: build_chat_template(given, tokenizer).source for name, given in named.items() if given is not None}
    if len(set(map(str, sources.values()))) > 1:
        logger.warning("The sources use different chat templates. The model is saved with that of %s.", min(sources))
    return sources[min(sources)] if sources else None


def _stop_at_end_of_turn(model: Any, tokenizer: Any) -> None:
    """Add the chat template's end-of-turn token to the tokens at which generation stops."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
    ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Goodbye")[2].strip()
    ids, stops = tokenizer.encode(ending, add_special_tokens=False), model.generation_config.eos_token_id
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if ids and ids[0] in tokenizer.get_added_vocab().values() and ids[0] not in stops:
        model.generation_config.eos_token_id = [*stops, ids[0]]
