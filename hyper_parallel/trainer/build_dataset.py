"""Builds one section's dataset: with its transform, from an object that a program passes, and by `data.split_by`."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from hyper_parallel.data.dataset import Dataset, MeasuredDataset
from hyper_parallel.data.errors import ConfigError, EmptySplitError, suggest
from hyper_parallel.data.held_out import named_for_other_splits, split_named
from hyper_parallel.data.indexed.hash_split import HashSplitDataset
from hyper_parallel.data.map_style import as_dataset, is_map_style
from hyper_parallel.data.online.event_log import first_event
from hyper_parallel.data.online.memory_records import MemoryRecords, holds_records, save_iterable
from hyper_parallel.data.online.record_values import find_column
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset, is_from_datasets
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import ByPosition, HashSplit, split_paths
from hyper_parallel.data.text.conversation.names import USUAL_KEYS
from hyper_parallel.data.text.field_columns import WithFields
from hyper_parallel.data.vocabulary import Vocabulary, is_tokenizer
from hyper_parallel.migrations.defaults import EARLIER_SPLIT
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target, dotted_name

_TYPES_THAT_TAKE_A_DATASET = ("indexed", "text", "chat", "preference", "stream", "omni")
_SHARED_BY_SOURCES = ("model_assets", "allow_overlap", EARLIER_SPLIT)


def build_section(config: DatasetConfig, runtime: dict[str, Any]) -> Dataset:
    target = config.target
    if runtime["split_name"] != "train" and not target.accepts("split_name"):
        raise EmptySplitError(f"The dataset has no {runtime['split_name']} split: its builder takes no split_name.")
    # An option that the section sets is more specific than a shared one of the same name.
    runtime = {name: value for name, value in runtime.items() if target.arguments.get(name) is None}
    if config.data_transform is not None and not target.accepts("data_transform"):
        return _with_transform(config, runtime)
    return as_dataset(config.build(**runtime))


def _with_transform(config: DatasetConfig, runtime: dict[str, Any]) -> Dataset:
    """A builder that knows nothing of transforms gives records, which are transformed as they are read."""

    def wrap(data_transform: Any) -> Dataset:
        fields, is_ours = runtime.get("fields"), dotted_name(config.target.callable).startswith("hyper_parallel.")
        # Ours would refuse the fields that the transform is there to give.
        own = {name: value for name, value in runtime.items() if name != "fields" or not is_ours}
        records = DatasetConfig(config.target, config.model_assets).build(**own)
        if isinstance(records, Dataset) and records.gives_rows:
            raise ConfigError("data=gpt gives finished rows, so it takes no data.data_transform. Unset it.")
        return TransformedDataset(records, WithFields(data_transform, fields) if fields else data_transform)

    def wrap_tokenising(data_transform: Any, tokenizer: Any) -> Dataset:
        dataset = wrap(data_transform)
        if dataset.vocab_fingerprint is None and is_tokenizer(tokenizer):
            known = Vocabulary.of_tokenizer(tokenizer)
            dataset.declare_vocabulary(Vocabulary(name=known.name, fingerprint=known.fingerprint))
        return dataset

    transform = config.data_transform
    tokenises = transform is not None and transform.accepts("tokenizer") and not transform.arguments.get("tokenizer")
    return DatasetConfig(
        Target(wrap_tokenising if tokenises else wrap), config.model_assets, config.data_transform
    ).build(**runtime)


def assign_datasets(data: dict[str, Any], dataset: Any) -> tuple[dict[str, Any], dict[str | None, Any]]:
    """The `data` section for `dataset=`, and each source's dataset by name, which is None for a lone one.

    A dict of datasets is a blend. Unless the section is one already, each source has the section's options.
    """
    is_blend = DatasetConfig.from_config({key: data.get(key) for key in ("type", "_target_")}).target.accepts("openers")
    named = {name: node for name, node in (data.get("sources") or {}).items() if node is not None} if is_blend else {}
    if dataset is None:
        return data, {}
    if not isinstance(dataset, Mapping) or (_holds_splits(dataset) and not dataset.keys() <= named.keys()):
        if is_blend:
            raise ConfigError("For data=blend, dataset= is a dict from each source's name to its dataset.")
        return data, {None: dataset}
    if not dataset:
        raise ConfigError("dataset= is an empty dict.")
    for name, own in dataset.items():
        if named and name not in named:
            raise ConfigError(f"dataset= has {name!r}, which is not in data.sources.{suggest(str(name), named)}")
        if not named and not (isinstance(name, str) and _is_whole_dataset(own)):
            raise ConfigError(
                f"dataset= is a dict, and its {name!r} may be a column and not a dataset. Make columns into rows with "
                "datasets.Dataset.from_dict. For a blend, name each source in data.sources."
            )
    if not is_blend:
        shared = {key: data.pop(key) for key in _SHARED_BY_SOURCES if key in data}
        named, data = dict.fromkeys(dataset, data), {"type": "blend", **shared}
    for name in dataset:
        if isinstance(own := named.get(name, {}), Mapping) and not (own.get("type") or own.get("_target_")):
            named[name] = {**own, "type": "indexed"}
    return data | {"sources": named}, dict(dataset)


def _holds_splits(datasets: Mapping[Any, Any]) -> bool:
    names = list(map(str, datasets))
    return is_from_datasets(datasets) or any(map(split_named, names)) or any(named_for_other_splits(names, True))


def _is_whole_dataset(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return not isinstance(value, str) and not hasattr(value, "dtype")


def _choose_split(datasets: Mapping[Any, Any], split_name: str) -> Any:
    own = [name for name in datasets if split_named(name) == split_name]
    if len(own) != 1:
        raise (ConfigError if own or split_name == "train" else EmptySplitError)(
            f"dataset= has the splits {', '.join(map(str, datasets))}, which do not say which is {split_name}. "
            f"Pass that one, as in dataset[{next(iter(datasets), split_name)!r}]."
        )
    return datasets[own[0]]


def with_dataset(
    config: DatasetConfig, dataset: Any, runtime: dict[str, Any], keeps_order: bool
) -> tuple[DatasetConfig, dict[str, Any]]:
    """The section and run-time arguments that read `dataset`, or the split of it that is asked for.

    `data.split` divides it, or its train split. `keeps_order` says that the sampler does not shuffle.
    """
    if isinstance(dataset, Mapping):
        is_divided = config.target.arguments.get("split") is not None
        dataset = _choose_split(dataset, "train" if is_divided else runtime["split_name"])
    # PyTorch's iterable datasets inherit a __getitem__ that raises.
    is_indexed = is_map_style(dataset) and not any("Iterable" in kind.__name__ for kind in type(dataset).__mro__)
    if isinstance(dataset, str | bytes) or not (is_indexed or isinstance(dataset, Iterable)):
        raise ConfigError(
            f"dataset= is a {type(dataset).__name__}, but it must hold records, as a list, a datasets.Dataset or an "
            "iterable does. For files, set data.path."
        )
    target = config.target
    kind = next((name for name in _TYPES_THAT_TAKE_A_DATASET if DATASET_REGISTRY.get(name) is target.callable), None)
    if kind is None and not target.accepts("source" if is_indexed else "path"):
        raise ConfigError(
            f"dataset= cannot be given to {dotted_name(target.callable)}. Use data=text, chat, stream or omni."
        )
    for option in ("path", "source"):
        if target.arguments.get(option) is not None:
            raise ConfigError(f"dataset= and data.{option} are both set, and each names the data. Unset one.")
    split = target.arguments.get("split")
    runtime = runtime if split is not None else runtime | {"split_name": "train"}
    # Relative media paths would otherwise be looked for beside the saved copy.
    root = {"media_root": os.getcwd()} if config.data_transform is None else {}
    if not is_indexed:
        path = save_iterable(dataset, runtime["cache_dir"], keeps_order)
        if kind == "indexed":
            with open(path, "rb") as file:
                config = _for_record(config, json.loads(file.readline()))
        return config, runtime | root | {"path": path}
    records = MemoryRecords(dataset) if holds_records(dataset) else dataset
    if kind == "indexed":  # the default, so nothing says what the records are
        if isinstance(records, MemoryRecords):
            return _for_record(config, records[0]), runtime | {"source": records}
        if split is not None:
            raise ConfigError("data.split does not divide a dataset of your own class. Add data=text or data=chat.")
        return replace(config, target=Target(lambda split_name: dataset)), runtime
    # A table of messages or events is gathered into conversations by the reader of files.
    is_read_as_usual = kind in ("chat", "preference") and not (config.data_transform or target.arguments.get("keys"))
    is_log = is_read_as_usual and isinstance(records, MemoryRecords) and first_event(records)
    if target.accepts("source") and not is_log:
        return config, runtime | {"source": records}
    if not isinstance(records, MemoryRecords):
        records = MemoryRecords([dataset[index] for index in range(len(dataset))])
    return config, runtime | root | {"path": records.saved(runtime["cache_dir"])}


def _for_record(config: DatasetConfig, record: Any) -> DatasetConfig:
    """The section as `data=chat` or `data=text`, whichever reads this record."""
    builder = DATASET_REGISTRY.get("chat" if _is_conversation(record) else "text")
    return replace(config, target=Target(builder, split=config.target.arguments.get("split")))


def _is_conversation(record: Any) -> bool:
    def has(*names: str) -> bool:
        return isinstance(record, Mapping) and any(find_column(record, name) for name in names)

    return has("messages", "conversations") or (
        not has("text") and has(*USUAL_KEYS["messages"], *USUAL_KEYS["prompt"], "chosen")
    )


SPLIT_KINDS = ("position", "hash")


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


def split_by_hash(config: DatasetConfig, runtime: dict[str, Any]) -> Dataset:
    """Build the whole dataset, and select one split of it by the hash of each document."""
    target = config.target
    if (weights := target.arguments.get("split")) is None:
        return build_section(config, runtime)
    split_paths(target.arguments.get("path"), weights, runtime["split_name"])  # refuses files for each split
    split = HashSplit.of(weights, runtime["split_name"])
    unsplit = Target.from_config({**target.to_dict(), "_target_": target.callable, "split": None}, "data")
    whole = build_section(replace(config, target=unsplit), {**runtime, "split_name": "train"})
    if isinstance(whole, StreamDataset | TransformedDataset):
        whole.hash_split = split
        return whole
    if isinstance(whole, MeasuredDataset) and whole.read_tokens is not None and not whole.gives_rows:
        return HashSplitDataset(whole, split, runtime["cache_dir"])
    raise ConfigError(
        "data.split_by=hash divides tokens or raw records, and not data=gpt or data=omni. "
        "Unset it, or name each split's files in data.path. For pairs, each_turn or fields, set data.cache=false."
    )
