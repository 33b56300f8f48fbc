"""A blend of very many shards under Linux's default limits: the start, memory, loading, a state and a resume.

Each start is a process of its own, and is timed in three parts: composing the config, which imports the tasks; opening
the data, and on resume loading the state; and the first batch. The shards are hard links to a few, so every file is in
memory. Times are CPU seconds.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import psutil
from peer import SEQ_LEN, write_corpus

import hyper_parallel as hp
from hyper_parallel.data.indexed.formats import MANIFEST_NAME, Manifest, ManifestShard, shard_name

ROWS, DOCUMENTS, ORIGINALS = 8, 200, 64


def write_sources(folder, sources, shards):
    """Folders as task=prepare writes them. Those that are there already are kept."""
    tokens = {}
    os.makedirs(folder, exist_ok=True)
    for original in range(ORIGINALS):
        prefix = f"{folder}/original-{original}"
        if not os.path.exists(f"{prefix}.bin"):
            write_corpus(prefix, DOCUMENTS + original, with_tokens=True)
        tokens[original] = os.path.getsize(f"{prefix}.bin") // 2
    for source in range(sources):
        if (own := Path(f"{folder}/{shards}/s{source:03}")).exists():
            continue
        own.mkdir(parents=True)
        entries, blank = [], ManifestShard("", 0, 0, 0, 0, 0, 0, False, [])
        for shard in range(shards):
            name, original = shard_name(shard, 0), (source + shard) % ORIGINALS
            for ending in ".bin", ".idx":
                os.link(f"{folder}/original-{original}{ending}", own / f"{name}{ending}")
            size = DOCUMENTS + original
            counts = {"records": size, "documents": size, "tokens": tokens[original]}
            entries.append(replace(blank, name=name, runs=[[shard, 1, size]], **counts))
        files = [f"/raw/s{source}/{shard}.jsonl" for shard in range(shards)]
        (own / MANIFEST_NAME).write_text(json.dumps(Manifest("", 50257, None, None, files, [], entries).to_dict()))


def run(folder, overrides, state, steps):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    build, found, clock = hp.build_dataloader, {}, time.process_time
    began = clock()
    cfg = hp.compose_config(["+experiment=many", *overrides], folder)
    found["config, s"], began = clock() - began, clock()
    with build(cfg) as loader:
        if state:
            loader.load_state_dict(state)
        found["opening, s"], began = clock() - began, clock()
        next(batches := iter(loader))
        found["first batch, s"], began, before = clock() - began, clock(), loader.stats.tokens
        found["peak by then, MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        for _ in islice(batches, steps):
            pass
        found["M tokens/s"], began = (loader.stats.tokens - before) / (clock() - began) / 1e6, clock()
        state = loader.state_dict()
        found["first state, s"], began = clock() - began, clock()
        loader.state_dict()
        found["next state, s"], found["state, MB"] = clock() - began, len(json.dumps(state)) / 1e6
        found["mappings"] = len(Path("/proc/self/maps").read_text().splitlines())
        memory = psutil.Process().memory_info()
    return found | {"at the end without mapped files, MB": (memory.rss - memory.shared) / 1e6}, state


def write_recipe(folder, sources, shards):
    named = {f"s{n:03}": {"type": "indexed", "path": f"{folder}/{shards}/s{n:03}"} for n in range(sources)}
    recipe = {
        "defaults": [{"override /data": "blend"}],
        "data": {"sources": named},
        "packing": {"seq_len": SEQ_LEN},
        "dataloader": {"micro_batch_size": ROWS, "global_batch_size": ROWS},
        "cache_dir": f"{folder}/cache",
    }
    Path(folder, "experiment").mkdir(exist_ok=True)
    Path(folder, "experiment", "many.yaml").write_text(f"# @package _global_\n{json.dumps(recipe)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, default=500)
    parser.add_argument("--shards", type=int, default=400, help="of each source")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--folder", help="keep the shards and the cache here")
    parser.add_argument("overrides", nargs="*")
    options, state = parser.parse_args(), None
    with tempfile.TemporaryDirectory() as temporary:
        write_sources(folder := options.folder or temporary, options.sources, options.shards)
        write_recipe(folder, options.sources, options.shards)
        print(f"{options.sources * options.shards:,} shards in {options.sources} sources; target: 5 s and 2,000 MB")
        for name in "first start", "second start", "resume":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                saved = state if name == "resume" else None
                found, state = pool.submit(run, folder, options.overrides, saved, options.steps).result()
            print(f"{name:<14}" + "; ".join(f"{key} {value:,.{2 * (value < 100)}f}" for key, value in found.items()))


if __name__ == "__main__":
    main()
