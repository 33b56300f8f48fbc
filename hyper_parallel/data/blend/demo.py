"""Demo sources for a recipe: the demo corpus's short and long documents, each in a few shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import ConfigError, check_choice
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.writer import IndexedWriter, smallest_dtype
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.data.vocabulary import Vocabulary

_PARTS, _SHARDS, _SHORT_TOKENS = ("short", "long"), 4, 1024


def build_demo_source(
    *,
    part: str,
    shards: Sequence[int] = range(_SHARDS),
    split: SplitWeights = None,
    split_name: str = "train",
    cache_dir: str | None = None,
) -> IndexedDataset:
    """`shards` lists those to read, of 0 to 3."""
    check_choice("part", part, _PARTS)
    if not isinstance(shards, Sequence) or not all(shard in range(_SHARDS) for shard in shards):
        raise ConfigError(f"shards={shards} must be a list of numbers from 0 to {_SHARDS - 1}.")
    cache_dir = cache_dir or default_cache_dir()
    whole = IndexedDataset(demo_indexed(cache_dir))

    def build(folder: Path) -> None:
        lengths = whole.metadata(np.arange(len(whole))).tokens
        chosen = np.flatnonzero((lengths > _SHORT_TOKENS) == (part == "long"))
        for number, indices in enumerate(np.array_split(chosen, _SHARDS)):
            with IndexedWriter(folder / f"{part}-{number}", smallest_dtype((whole.vocab_size or 1) - 1)) as writer:
                tokens = whole.read_tokens(indices, np.zeros_like(indices), lengths[indices]).tokens
                writer.add_documents(tokens, lengths[indices])

    folder = cached_folder(cache_dir, "demo", f"{part}-{whole.fingerprint()}", build)
    dataset = IndexedDataset([f"{folder}/{part}-{shard}" for shard in shards], split=split, split_name=split_name)
    dataset.declare_vocabulary(Vocabulary.declared_by(whole))
    return dataset
