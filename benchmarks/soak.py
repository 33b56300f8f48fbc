"""Pull 100,000 micro-batches, and check that memory, open files and threads stay flat under a limit of 1,024 files."""

import argparse
import gc
import itertools
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import hyper_parallel as hp
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.trainer.feed import over_epochs

FILE_LIMIT, READINGS = 1024, 20
ALLOWED_GROWTH = {"memory (MB)": 16, "open files": 4, "threads": 1}


def write_shards(folder, shards, documents):
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(0)
    for shard in range(shards):
        lengths = chance.integers(8, 200, documents // shards)
        with IndexedWriter(str(folder / f"shard-{shard:05}"), "uint16") as writer:
            writer.add_documents(chance.integers(0, 5000, lengths.sum()), lengths)
    return ["data=indexed", f"data.path='{folder}'"]


def write_stream(path, records):
    chance = np.random.default_rng(0)
    with path.open("w") as file:
        for length in chance.integers(8, 200, records):
            print(json.dumps({"input_ids": chance.integers(0, 5000, length).tolist()}), file=file)
    return ["data=stream", f"data.path='{path}'"]


def measure():
    """Over this process and its workers. Mapped pages of the data are the system's cache, and do not count."""
    gc.collect()
    usage = np.zeros(3)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        memory = process.memory_info()
        usage += ((memory.rss - memory.shared) / 2**20, process.num_fds(), process.num_threads())
    return usage


def soak(overrides, batches):
    """The highest usage in the second quarter of the run, when caches have filled, and in the last."""
    readings = []
    with hp.build_dataloader(hp.compose_config(["packing.seq_len=256", *overrides])) as loader:
        stream = over_epochs(loader)
        for _ in range(READINGS):
            for batch in itertools.islice(stream, batches // READINGS):
                loader.get_batch(batch)
            json.dumps(loader.state_dict())
            readings.append(measure())
    quarters = np.reshape(readings, (4, -1, 3)).max(axis=1)
    return quarters[1], quarters[3], loader.epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--shards", type=int, default=5000)
    parser.add_argument("--quick", action="store_true", help="2,000 batches and 1,200 shards")
    parser.add_argument("--folder", type=Path, help="keep the generated data here")
    parser.add_argument("overrides", nargs="*", help="such as dataloader.num_workers=2")
    args = parser.parse_args()
    batches, shards = (2000, 1200) if args.quick else (args.batches, args.shards)
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    is_flat, documents = True, max(batches // 5, shards)
    print(f"{'data':<14}{'epochs':>7}  {'':<12}{'early':>8}{'late':>8}{'growth':>8}{'allowed':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        cases = {
            "one pair": write_shards(folder / "one", 1, documents),
            f"{shards:,} shards": write_shards(folder / "many", shards, documents),
            "JSONL stream": write_stream(folder / "stream.jsonl", documents),
        }
        for name, overrides in cases.items():
            early, late, epochs = soak([*overrides, f"cache_dir='{folder}/cache'", *args.overrides], batches)
            for (what, allowed), before, after in zip(ALLOWED_GROWTH.items(), early, late, strict=True):
                print(f"{name:<14}{epochs:>7}  {what:<12}{before:>8.0f}{after:>8.0f}{after - before:>8.0f}{allowed:>8}")
                is_flat &= bool(after - before <= allowed)
    sys.exit(0 if is_flat else 1)


if __name__ == "__main__":
    main()
