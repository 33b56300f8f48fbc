"""Saves a trained model and its adapter, with the tokenizer or processor, as folders that `from_pretrained` loads."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.disk import publish
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.fields import layout_of
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text.chat_template import NO_TEMPLATE, build_chat_template
from hyper_parallel.data.vocabulary import is_tokenizer
from hyper_parallel.modeling.lora import has_adapter
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import configured_template, configured_tokenizer
from hyper_parallel.trainer.run_folder import check_model_is_ours, mark_exported
from hyper_parallel.trainer.serving import keep_chat_template, trained_template


def export_model(model: Any, run: Path, args: Any, dataset: Dataset, weights: Any = None) -> dict[str, str]:
    """Write the run's `model/`, and return the folders by name. For a sharded model, pass its gathered `weights`.

    An adapter is saved in `adapter/`, and is then merged into `model`, which cannot be trained any further.
    """
    tokenizer, processor = _assets(model, args, dataset)
    if tokenizer is not None:
        keep_chat_template(model, processor or tokenizer, dataset, template_to_export(args, dataset))
    folders = {}

    @contextmanager
    def writing(name: str) -> Iterator[Path]:
        folders[name] = str(run / name)
        with _replacing(run / name) as partial:
            yield partial
            if processor is not None:
                _save_processor(processor, getattr(layout_of(dataset).processor, "grids", None), partial)
            elif tokenizer is not None:
                tokenizer.save_pretrained(partial)

    if has_adapter(model):
        if (base := Path(args.model.name)).is_dir():  # so that the adapter finds its base from any working folder
            model.active_peft_config.base_model_name_or_path = str(base.resolve())
        with writing("adapter") as partial:
            model.save_pretrained(partial, save_embedding_layers=False)
            model.generation_config.save_pretrained(partial)
        model = model.merge_and_unload()
    with writing("model") as partial:
        model.save_pretrained(partial, state_dict=weights)
    return folders


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Yields a path to write a folder at, which then replaces `folder` atomically."""
    partial, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "old"))
    try:
        for stale in (partial, old):
            shutil.rmtree(stale, ignore_errors=True)
        yield partial
        mark_exported(partial)
        check_model_is_ours(folder.parent, folder=folder.name)
        with suppress(FileNotFoundError):
            folder.rename(old)
        publish({partial: folder})
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise StateError(f"Cannot write {folder}: {error}. Free some space, and run the same command again.") from error


def check_export(args: Any, dataset: Dataset, is_resumed: bool) -> None:
    """Raise before training what `export_model` would raise about the chat template. A resumed run is only warned."""
    try:
        if (named := args.train.get("export_template")) is None:
            trained_template(dataset, "train.export_template")
        elif is_tokenizer(tokenizer := configured_tokenizer(LoaderParts(args).data, args)):
            media = layout_of(dataset).processor
            build_chat_template(named, tokenizer if media is None else media.processor)
    except ConfigError as error:
        if not is_resumed:
            raise
        logger.warning("The run will save checkpoints, but no model. %s", error)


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


def _save_processor(processor: Any, grids: Any, folder: Path) -> None:
    """Its video processor was never loaded, so its settings are the original's, as `grids` changed them."""
    from hyper_parallel.data.omni.loading import video_config

    processor.save_pretrained(folder)
    if video := video_config(processor) | (grids.options if grids else {}):
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video, indent=2), encoding="utf-8")


def template_to_export(args: Any, dataset: Dataset) -> Any:
    """`train.export_template`, or else the one that the data was rendered with. None if the data has no chats."""
    if (template := args.train.get("export_template") or trained_template(dataset, "train.export_template")) is None:
        # A user's own builder or transform, and data that an older release prepared, do not tell theirs.
        parts = LoaderParts(args)
        named = (configured_template(config, args) for config in (*parts.sources.values(), parts.data))
        template = next((each for each in named if each not in (None, NO_TEMPLATE)), None)
    return template
