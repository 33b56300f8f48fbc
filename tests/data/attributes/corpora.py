"""Small corpora with attributes. Document `n` holds only the token `n + 1`, so a token tells its document."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hyper_parallel as hp
from hyper_parallel.data.attributes import select_documents
from hyper_parallel.data.indexed.writer import IndexedWriter
from hyper_parallel.trainer.build import build_data

SHARDS = [range(30), range(30, 41), range(41, 100)]


def length(n):
    return 2 + n % 7


def quality(n):
    return n * 37 % 100 / 100


def record(n):
    return {
        "input_ids": [n + 1] * length(n),
        "n": n,
        "site": "abc"[n % 3],
        "quality": quality(n),
        "metadata": {"lang": ["en", "fr"][n % 2]},
    }


def write_rows(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **{"row_group_size": 8, **options})
    else:
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_pair(prefix, numbers):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with IndexedWriter(prefix, "int32") as writer:
        for n in numbers:
            writer.add_document([n + 1] * length(n))


def write_corpus(folder, shards=SHARDS, make=record):
    """The same documents as pairs with `scores` beside them, as JSON Lines and as Parquet."""
    for at, numbers in enumerate(shards):
        rows = list(map(make, numbers))
        write_pair(folder / "pairs" / f"s{at}", numbers)
        write_rows(folder / "scores" / f"s{at}.parquet", [{k: row[k] for k in list(row)[1:]} for row in rows])
        write_rows(folder / "jsonl" / f"s{at}.jsonl", rows)
        write_rows(folder / "parquet" / f"s{at}.parquet", rows)
    return folder


def config(folder, kind, *overrides, **data):
    """`kind` is pairs, cached, uncached or stream, and the last three read the folder `jsonl` unless `path` is set."""
    choice = {"pairs": "indexed", "stream": "stream"}.get(kind, "text")
    cfg = hp.compose_config([f"data={choice}", f"cache_dir={folder}/cache", *overrides])
    own = (
        {"path": f"{folder}/pairs", "attributes": f"{folder}/scores"}
        if kind == "pairs"
        else {"path": f"{folder}/jsonl"}
    )
    for name, value in (own | ({"cache": False} if kind == "uncached" else {}) | data).items():
        cfg.data[name] = value
    return cfg


def dataset(folder, kind, split_name="train", **data):
    return build_data(config(folder, kind, **data), split_name)


def samples(data):
    """The token ids of each of its documents."""
    if hasattr(data, "load"):
        return [[int(each) for one in own for each in one["input_ids"]] for own in data.load(range(len(data)))]
    return [data[index]["input_ids"].tolist() for index in range(len(data))]


def copies(data, where=None, repeats=None, seed=0):
    """The copies of each document that has any, by its number."""
    found = select_documents(data, where, repeats, seed)
    if hasattr(data, "lanes"):
        blocks = [(block, [raw for raw, _ in data.files.read_block(block)]) for block in data.files.blocks]
        pairs = [
            (data.files.parse(raw)["input_ids"], count)
            for block, raws in blocks
            for raw, count in zip(raws, found.copies(block, raws), strict=True)
        ]
    else:
        pairs = zip(samples(data), found.copies(np.arange(len(data))), strict=True)
    return {ids[0] - 1: int(count) for ids, count in pairs if count and ids}
