"""Building the index of `where` and `repeats`: CPU time and peak memory, beside DuckDB alone on the same files.

Each figure is from a new process with one thread. DuckDB alone only counts, with no lengths and no index.
The shards are hard links to a few distinct ones, so a billion documents take 1 GB of disk; each is evaluated in full.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from peer import write_corpus

from hyper_parallel.data.attributes import select_documents, with_attributes
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.storage import Storage

SHARD, DISTINCT = 10_000_000, 2
WHERE = "quality > 0.375 and lang = 'en'"
RULES = {
    "where": (WHERE, None),
    "repeats": (WHERE, "case when quality > 0.95 then 3 else 1 end"),
    "fractions": (WHERE, "quality * 2"),
}


def write_shard(folder, number, documents=SHARD, is_link=False):
    names = [f"pairs/{number:04}.bin", f"pairs/{number:04}.idx", f"scores/{number:04}.parquet"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if is_link:
        for name in names:
            os.link(folder / name.replace(f"{number:04}", f"{number % DISTINCT:04}"), folder / name)
        return
    write_corpus(folder / f"pairs/{number:04}", documents, with_tokens=False)
    random = np.random.default_rng(number)
    languages = pa.array(["en", "de", "fr", "zh"]).take(random.choice(4, documents, p=[0.8, 0.1, 0.05, 0.05]))
    pq.write_table(pa.table({"quality": random.random(documents, np.float32), "lang": languages}), folder / names[2])


def select(folder, rule):
    storage = Storage(cache_dir=folder / "cache")
    data = with_attributes(IndexedDataset(f"{folder}/pairs", storage=storage), "data", storage, folder / "scores")
    return sum(select_documents(data, *rule, 0).counts[:1])


def count(folder, rule):
    query = f"select count(*) from read_parquet(?) where {rule[0]}"
    database = duckdb.connect(config={"threads": 1}).execute("set enable_progress_bar = false")
    return database.execute(query, [f"{folder}/scores/*.parquet"]).fetchone()[0]


def measure(action, folder, rule):
    pa.set_cpu_count(1)
    select(folder / "small", (f"{WHERE} and {os.getpid()} > 0", rule[1]))  # for imports and compiled code
    start = time.process_time()
    chosen = action(folder, rule)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, chosen


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1000, help="in millions")
    parser.add_argument("--quick", action="store_true", help="50M documents")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    options = parser.parse_args()
    shards = max((50 if options.quick else options.documents) * 10**6 // SHARD, DISTINCT)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_shard(folder / "small", 0, 1000)
        for number in range(shards):
            alone(write_shard, folder, number) if number < DISTINCT else write_shard(folder, number, is_link=True)

        def report(title, action, rule):
            seconds, megabytes, chosen = alone(measure, action, folder, rule)
            print(f"{title:<32}{seconds:8.2f}{megabytes:9.0f}{chosen:16,}", flush=True)

        print(f"{f'{shards * SHARD:,} documents':<32}   CPU s  peak MB          chosen")
        report("DuckDB alone", count, RULES["where"])
        for name in options.rules:
            shutil.rmtree(folder / "cache", ignore_errors=True)
            report(name, select, RULES[name])
            size = max(file.stat().st_size for file in folder.glob("cache/attributes/*/planes.npy"))
            report(f"  cached, {size / 1e6:,.0f} MB", select, RULES[name])
        # A new link would change the status of the files that it shares, and so make them count as new.
        alone(write_shard, folder, shards)
        report("  with one more shard", select, RULES[options.rules[-1]])


if __name__ == "__main__":
    main()
