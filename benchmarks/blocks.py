"""Token files in a store, ten times a node's cache: an epoch's requests and bytes for each node, and the order's mix.

One node is a whole loader that reads from an S3 server on loopback. For 8 and 64 nodes of 8 ranks, each node's own
fetching and reading run in turn in this process, against a folder that is read as a store and counts its requests;
nothing is sent between nodes. Each takes the `strata` that the loader advises. `by ranges` is `storage.cache_size=0`,
measured on the first reads of one rank and scaled to the epoch.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
from storage import serve

import hyper_parallel as hp
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.data.permutation import BLOCK
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.storage.remote import ObjectStore
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.rank_jobs import RankJobs
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.store_choice import remote_sources
from hyper_parallel.distributed_data.store_forecast import StoreForecast
from hyper_parallel.distributed_data.store_reader import NodePlace, StoreReader, spans_of

SEQ_LEN, ROWS, RANKS_A_NODE = 4096, 512, 8
REQUESTS = []


def count_requests():
    fetch = ObjectStore._fetch

    def counted(self, file, start, stop):
        REQUESTS.extend([stop - start] * file.path.endswith(".bin"))
        return fetch(self, file, start, stop)

    ObjectStore._fetch = counted


def document_lengths(count):
    return (np.random.default_rng(0).lognormal(6.2, 0.9, count) + 2).astype(np.int64)


def build(overrides, dp_size=1):
    settings = [f"packing.seq_len={SEQ_LEN}", f"dataloader.global_batch_size={max(dp_size, 64)}", *overrides]
    return hp.build_dataloader(hp.compose_config(settings), dp_rank=0, dp_size=dp_size)


def forecast(loader, nodes):
    return StoreForecast(loader, remote_sources(loader.schedule, loader.cursor), nodes)


def by_ranges(overrides, dp_size):
    """Requests and bytes for each token."""
    with build([*overrides, "storage.cache_size=0", "dataloader.use_background_prefetcher=false"], dp_size) as loader:
        loader.state_dict()
        REQUESTS.clear()
        tokens = sum(int(batch["packing_length"].sum()) for batch in islice(loader, 512))
    return np.array([len(REQUESTS), sum(REQUESTS)]) / tokens


def checksum(loader):
    return [zlib.crc32(batch["input_ids"].numpy()) for batch in loader]


def nodes_in_turn(loader, choice, cache):
    """Each node's requests and bytes."""
    jobs, simulator = RankJobs(loader.schedule, loader.source, 0, ()), Simulator(loader)
    blocks = simulator.epoch_blocks(loader.cursor)
    groups = [spans_of(group.all_rows()) for block in blocks for group in jobs.job_groups(block, loader.source)]
    for node in range(choice.nodes):
        REQUESTS.clear()
        reader = StoreReader(loader.source, choice, NodePlace(node, choice.nodes), choice.cache_size)
        for spans in groups:
            list(reader.read_share(spans))
        yield len(REQUESTS), sum(REQUESTS)
        shutil.rmtree(next(Path(cache).glob("objects/blocks-*"), "none"), ignore_errors=True)


def measure_requests(folder, documents):
    lengths = document_lengths(documents)
    with IndexedWriter(f"{folder}/corpus/web", np.uint16) as writer:
        for some in np.array_split(lengths, 20):
            writer.add_documents(np.random.default_rng(some[0]).integers(0, 50_000, some.sum(), np.uint16), some)
    pipe, theirs = multiprocessing.Pipe()
    settings = f"{folder}/corpus", 0, False, theirs
    multiprocessing.get_context("fork").Process(target=serve, args=settings, daemon=True).start()
    environment, prefixes = pipe.recv()
    for name, value in environment.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})

    tokens, cache, window = int(lengths.sum()), f"{folder}/cache", documents // 100
    shared = [f"cache_dir={cache}", f"storage.cache_size={2 * tokens // 10}", f"packing.window={window}"]
    counted = [*shared, f"data.path=local://{folder}/corpus/web"]
    print(f"{documents:,} documents, {2 * tokens / 1e6:.0f} MB, packing.window={window}. Figures are for a node.")
    print("Targets: a fiftieth of the requests by ranges, and at most twice the bytes used.")
    names = "nodes", "strata", "by ranges", "requests", "most", "planned", "fewer", "MB", "most", "planned", "of used"
    print("".join(f"{name:>10}" for name in (*names, "CPU s")))
    for nodes in (1, 8, 64):
        dp_size = 1 if nodes == 1 else nodes * RANKS_A_NODE
        ranges = by_ranges(counted, dp_size)[0] * tokens / nodes
        with build(counted, dp_size) as loader:
            strata = re.search(r"\+dataloader\S+", forecast(loader, nodes).choice.advice())[0]
        with build([*(counted if nodes > 1 else [*shared, f"data.path={prefixes['s3']}"]), strata], dp_size) as loader:
            plan = forecast(loader, nodes)
            list(plan.run(len(loader) // loader.micro_batches_per_step, np.inf))
            planned, started = plan.summary(tokens), time.process_time()
            if nodes > 1:
                found = np.array(list(nodes_in_turn(loader, plan.choice, cache)))
            else:
                pipe.send(True), pipe.recv()
                rows = checksum(loader)
                pipe.send(True)
                found = np.array([[len(served := pipe.recv()), sum(stop - start for start, stop in served)]])
                shutil.rmtree(next(Path(cache).glob("objects/blocks-*")))
        seconds, (requests, size), (most_requests, most) = time.process_time() - started, found.mean(0), found.max(0)
        if nodes == 1:
            with build([*shared, f"data.path={folder}/corpus/web", strata]) as loader:
                assert checksum(loader) == rows, "the rows differ from the disk's"
        cells = nodes, int(strata.partition("=")[2]), ranges, requests, most_requests, planned["requests"] / nodes
        cells += ranges / requests, size / 1e6, most / 1e6, planned["bytes"] / nodes / 1e6
        print("".join(f"{cell:10,.0f}" for cell in cells) + f"{size * nodes / 2 / tokens:10.2f}{seconds:10.1f}")
    pipe.send(False)


class Lengths:
    def __init__(self, count):
        self.lengths = document_lengths(count)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"input_ids": np.ones(self.lengths[index], np.int64)}


def measure_mix(documents):
    """On a corpus that is sorted by topic, which is the worst case."""
    dataset, topics = Lengths(documents), 20
    print(f"\nSteps of {ROWS} rows from {documents:,} documents, sorted into {topics} topics of one size.")
    print(f"{'strata':>10}{'documents':>11}{'topics off by':>15}{f'runs of {BLOCK}':>13}{'largest run':>13}")
    for strata in (None, 16384, 4096, 1024, 256, 64, 16):
        parts = {"planner": Planner(seq_len=SEQ_LEN), "sampler": Sampler("cyclic", strata=strata)}
        loader, found = PackingDataLoader(dataset, **parts, global_batch_size=ROWS), []
        for block in islice(Simulator(loader).epoch_blocks(loader.cursor), 4):
            for step in range(block.steps):
                indices = np.unique(block.step_bins(step).indices)
                shares = np.bincount(indices * topics // documents, minlength=topics) / len(indices)
                runs = np.unique(indices // BLOCK, return_counts=True)[1]
                found.append(
                    [len(indices), np.abs(shares - 1 / topics).sum() / 2, len(runs), runs.max() / len(indices)]
                )
        size, off, runs, largest = np.mean(found, axis=0)
        print(f"{strata or 'null':>10}{size:11,.0f}{off:15.1%}{runs:13,.0f}{largest:13.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000, help="of 740 tokens on average; no fewer than this")
    parser.add_argument("--quick", action="store_true", help="leave out the mix")
    arguments = parser.parse_args()
    count_requests()
    with tempfile.TemporaryDirectory() as folder:
        measure_requests(folder, arguments.documents)
    if not arguments.quick:
        measure_mix(20_000_000)


if __name__ == "__main__":
    main()
