"""Adapts the `data` section to a dataset passed to `build_dataloader`, and to `data.split_by`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from hyper_parallel.data.dataset import Dataset, MeasuredDataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed.hash_split import HashSplitDataset
from hyper_parallel.data.map_style import is_map_style
from hyper_parallel.data.online.record_values import find_column
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import MemoryRecords, TransformedDataset, holds_records
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import ByPosition, HashSplit, split_paths
from hyper_parallel.data.text.conversation.names import USUAL_KEYS
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target, dotted_name

_TYPES_THAT_TAKE_A_DATASET = ("indexed", "text", "chat", "preference", "stream", "omni")


def with_dataset(config: DatasetConfig, dataset: Any, runtime: dict[str, Any]) -> tuple[DatasetConfig, dict[str, Any]]:
    """The section and run-time arguments that read `dataset`.

    Without `data.split`, all of it is the split asked for.
    """
    if isinstance(dataset, Mapping):
        raise ConfigError(
            f"dataset= is a dict of {', '.join(map(str, list(dataset)[:8]))}, not a list of records. "
            "Pass one split, such as dataset['train'], or make columns into rows with datasets.Dataset.from_dict."
        )
    if isinstance(dataset, str) or not is_map_style(dataset) or "Iterable" in type(dataset).__name__:
        raise ConfigError(
            f"dataset= is a {type(dataset).__name__}, but it must have a length and be indexed by position, as a list "
            "or a datasets.Dataset is. For files, set data.path."
        )
    target = config.target
    kind = next((name for name in _TYPES_THAT_TAKE_A_DATASET if DATASET_REGISTRY.get(name) is target.callable), None)
    if kind is None and not target.accepts("source"):
        raise ConfigError(
            f"dataset= cannot be given to {dotted_name(target.callable)}. Use data=text, chat, stream or omni."
        )
    for option in ("path", "source"):
        if target.arguments.get(option) is not None:
            raise ConfigError(f"dataset= and data.{option} are both set, and each names the data. Unset one.")
    split = target.arguments.get("split")
    runtime = runtime if split is not None else runtime | {"split_name": "train"}
    records = MemoryRecords(dataset) if holds_records(dataset) else dataset
    if kind == "indexed":  # the default, so nothing says what the records are
        if isinstance(records, MemoryRecords):
            builder = DATASET_REGISTRY.get("chat" if _is_conversation(records[0]) else "text")
            return replace(config, target=Target(builder, split=split)), runtime | {"source": records}
        if split is not None:
            raise ConfigError("data.split does not divide a dataset of your own class. Add data=text or data=chat.")
        return replace(config, target=Target(lambda split_name: dataset)), runtime
    if target.accepts("source"):
        return config, runtime | {"source": records}
    if not isinstance(records, MemoryRecords):
        records = MemoryRecords([dataset[index] for index in range(len(dataset))])
    # Relative media paths would otherwise be looked for beside the saved copy.
    root = {"media_root": os.getcwd()} if config.data_transform is None else {}
    return config, runtime | root | {"path": records.saved(runtime["cache_dir"])}


def _is_conversation(record: Any) -> bool:
    def has(*names: str) -> bool:
        return isinstance(record, Mapping) and any(find_column(record, name) for name in names)

    return has("messages", "conversations") or (
        not has("text") and has(*USUAL_KEYS["messages"], *USUAL_KEYS["prompt"], "chosen")
    )


SPLIT_KINDS = ("position", "hash")
Build = Callable[[DatasetConfig, dict[str, Any]], Dataset]


def split_by_position(config: DatasetConfig) -> DatasetConfig:
    """The section with its split cut by position. A `split` that is no list of weights is a user's builder's own."""
    split, is_ours = (
        config.target.arguments.get("split"),
        dotted_name(config.target.callable).startswith("hyper_parallel."),
    )
    is_weights = isinstance(split, list) and all(isinstance(weight, int | float) for weight in split)
    if split is None or not (is_ours or is_weights):
        return config
    return replace(config, target=config.target.with_arguments(split=ByPosition.of(split)))


def split_by_hash(build: Build, config: DatasetConfig, runtime: dict[str, Any]) -> Dataset:
    """Build the whole dataset, and select one split of it by the hash of each document."""
    target = config.target
    if (weights := target.arguments.get("split")) is None:
        return build(config, runtime)
    split_paths(target.arguments.get("path"), weights, runtime["split_name"])  # refuses files for each split
    split = HashSplit.of(weights, runtime["split_name"])
    unsplit = Target.from_config({**target.to_dict(), "_target_": target.callable, "split": None}, "data")
    whole = build(replace(config, target=unsplit), {**runtime, "split_name": "train"})
    if isinstance(whole, StreamDataset | TransformedDataset):
        whole.hash_split = split
        return whole
    if isinstance(whole, MeasuredDataset) and whole.read_tokens is not None and not whole.gives_rows:
        return HashSplitDataset(whole, split, runtime["cache_dir"])
    raise ConfigError(
        "data.split_by=hash divides tokens or raw records, and not data=gpt or data=omni. "
        "Unset it, or name each split's files in data.path. For pairs, each_turn or fields, set data.cache=false."
    )
