"""One rank of 4,096 on a synthetic index that is not in memory: reads a step, the epoch's length, and a far step.

Each measurement is a process that starts with a cold index and may use 2 GB. That counts its own memory, which
RLIMIT_DATA bounds too, and every byte that it has read from the disk since it last dropped the index from the page
cache. It drops all of the index whenever the two together reach the cap. Linux only; the folder must be on a disk.
"""

import argparse
import ctypes
import mmap
import multiprocessing
import os
import resource
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from peer import SEQ_LEN, write_corpus

import hyper_parallel as hp
from hyper_parallel.distributed_data.simulator import Simulator

CAP, SHARD, RANKS = 2 * 10**9, 5_000_000, 4096
PLAIN = "+dataloader.sampler.strata=null"


def write_shards(folder, documents):
    """Gives their prefixes. Shards that are there already are kept."""
    prefixes = [f"{folder}/part-{number:04}" for number in range(documents // SHARD)]
    for number, prefix in enumerate(prefixes):
        if not os.path.exists(f"{prefix}.bin"):
            write_corpus(prefix, SHARD + number, with_tokens=False)
    os.sync()
    return prefixes


class Cap(threading.Thread):
    def __init__(self, prefixes):
        super().__init__(daemon=True)
        self.files, self.process = [f"{prefix}.idx" for prefix in prefixes], psutil.Process()
        self.peak, self.own_peak, self.drops = 0, 0, -1
        self.drop()

    def drop(self):
        self.read_before, self.drops = self.process.io_counters().read_bytes, self.drops + 1
        # The kernel keeps pages that are mapped.
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.endswith(".idx"):
                start, stop = (int(address, 16) for address in line.split()[0].split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
        for path in self.files:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def run(self):
        while True:
            memory = self.process.memory_info()
            own = memory.rss - memory.shared
            used = own + self.process.io_counters().read_bytes - self.read_before
            self.peak, self.own_peak = max(self.peak, used), max(self.own_peak, own)
            if used > 0.95 * CAP:
                self.drop()
            time.sleep(0.02)


def open_loader(prefixes, cache, *more):
    shape = [f"packing.seq_len={SEQ_LEN}", f"dataloader.global_batch_size={4 * RANKS}", "dataloader.micro_batch_size=4"]
    overrides = [
        f"data.path=[{','.join(prefixes)}]",
        f"cache_dir={cache}",
        "dataloader.use_background_prefetcher=false",
    ]
    return hp.build_dataloader(hp.compose_config([*overrides, *shape, *more]), dp_rank=3, dp_size=RANKS)


def train(report, opened, steps, *more):
    batches = iter(opened(*more))
    next(batches)
    report("first step")
    if steps:
        assert sum(1 for _ in islice(batches, steps)) == steps
        report(f"each of {steps} more", steps)


def count(report, opened):
    steps = len(opened())
    report(f"{steps:,} steps")
    return steps


def inspect(report, opened, step):
    loader = opened()
    replay = Simulator(loader)
    block = next(each for each in replay.blocks(loader.cursor, step) if each.start.step + each.steps >= step)
    replay.read(block, step)
    report(f"step {step:,}")


def measure(title, action, prefixes, folder, *arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    # For imports and compiled code.
    next(iter(open_loader([f"{folder}/small"], f"{folder}/cache")))
    next(iter(hp.build_dataloader(hp.compose_config(["data=dummy", "data.num_samples=100000000"]))))
    cap = Cap(prefixes)
    cap.start()

    def counters():
        return np.array([time.perf_counter(), time.process_time(), cap.process.io_counters().read_bytes / 1e6])

    def report(what, parts=1):
        now = counters()
        wall, cpu, read = (now - before) / parts
        memory = f"{cap.own_peak / 1e6:8.0f}{cap.peak / 1e6:8.0f}{cap.drops:7}"
        print(f"{title + ': ' + what:<42}{wall:8.2f}{cpu:8.2f}{read:10.1f}{memory}", flush=True)
        before[:] = now

    before = counters()
    return action(report, lambda *more: open_loader(prefixes, f"{folder}/cache", *more), *arguments)


def alone(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[50, 500], help="in millions; 20 MB of disk each")
    parser.add_argument("--quick", action="store_true", help="20M documents")
    parser.add_argument("--only", choices=["steps", "plan"])
    parser.add_argument("--plain", action="store_true", help="also a first step without strata: minutes at 500M")
    parser.add_argument("--folder", help="keep the index here, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or scratch
        write_corpus(f"{folder}/small", 2_000, with_tokens=False)
        for millions in [20] if options.quick else options.documents:
            data = write_shards(folder, millions * 10**6), folder
            print(f"{f'{millions}M documents':<42}  wall s   CPU s   MB read  own MB  capped  drops", flush=True)
            if options.only != "plan":
                alone("strata", train, *data, 100)
            if options.plain:
                alone("plain shuffle", train, *data, 0, PLAIN)
            if options.only != "steps":
                shutil.rmtree(f"{folder}/cache", ignore_errors=True)
                steps = alone("len(loader)", count, *data)
                alone("len(loader), cached", count, *data)
                alone("a far step, cached", inspect, *data, steps * 9 // 10)


if __name__ == "__main__":
    main()
