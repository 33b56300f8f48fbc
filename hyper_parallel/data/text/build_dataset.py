"""The builders of `data=indexed`, `text`, `chat` and `stream`."""

from typing import Any

from hyper_parallel.data.demo import demo_indexed
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage, default_cache_dir


@DATASET_REGISTRY.register("indexed")
def build_indexed_text_dataset(
    *,
    path: Any = None,
    split: SplitWeights = None,
    split_name: str = "train",
    storage: Storage | None = None,
    cache_dir: str | None = None,
) -> IndexedDataset:
    """Megatron .bin/.idx pairs, such as task=prepare writes."""
    if path is None:
        path = demo_indexed(cache_dir or default_cache_dir())
    return IndexedDataset(path, split=split, split_name=split_name, storage=storage)
