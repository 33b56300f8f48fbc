"""Sources of a few shards on disk, in which a token's id tells its source and its shard."""

import json

import numpy as np

from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.indexed.writer import IndexedWriter
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset

SOURCE_SPAN, SHARD_SPAN = 10**6, 10**4
NAMES, SHARDS, KINDS = "abc", range(4), ("indexed", "stream", "records")


def documents(name, shard):
    """Mostly short, and some of several rows."""
    random = np.random.default_rng([ord(name), shard])
    lengths = np.where(random.random(12) < 0.25, random.integers(17, 90, 12), random.integers(1, 15, 12))
    edges = SOURCE_SPAN * NAMES.index(name) + SHARD_SPAN * shard + np.cumsum([0, *lengths])
    return [list(range(*edges[at : at + 2])) for at in range(len(lengths))]


def tokens_in(name, shards=SHARDS):
    return [token for shard in shards for document in documents(name, shard) for token in document]


def write_shard(prefix, content):
    with IndexedWriter(prefix, "int32") as writer:
        for document in content:
            writer.add_document(document)
    prefix.with_suffix(".jsonl").write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in content))


def write_shards(folder):
    for name in NAMES:
        for shard in SHARDS:
            write_shard(folder / f"{name}{shard}", documents(name, shard))
    return folder


def open_source(folder, kind, name, shards=SHARDS):
    if kind == "indexed":
        return IndexedDataset([str(folder / f"{name}{shard}") for shard in shards])
    files = RecordFiles([str(folder / f"{name}{shard}.jsonl") for shard in shards], block_bytes=1024)
    if kind == "stream":
        return StreamDataset(files, None, interleave=3)
    return TransformedDataset(IndexedRecords(files, str(folder / "cache")), None)
