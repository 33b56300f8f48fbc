"""`data.split_by`, which any builder's dataset may be divided by."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hyper_parallel.data.dataset import Dataset, MeasuredDataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed.hash_split import HashSplitDataset
from hyper_parallel.data.online.files import split_paths
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.splits import HashSplit
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target

SPLIT_KINDS = ("position", "hash")
Build = Callable[[DatasetConfig, dict[str, Any]], Dataset]


def split_by_hash(build: Build, config: DatasetConfig, runtime: dict[str, Any]) -> Dataset:
    """Build all of the data, and take the split from that."""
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
