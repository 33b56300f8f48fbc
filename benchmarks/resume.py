"""Resuming at 90% of 50M documents: the time and memory to the first batch, against StatefulDistributedSampler.

Each side runs in a process of its own, after a small run that pays for imports and compilation.
The peer only has to give indices; we open the files, plan a window and build the batch.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
from peer import SEQ_LEN, write_corpus
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import hyper_parallel as hp


def config(prefix):
    return hp.compose_config([f"data.path={prefix}", f"packing.seq_len={SEQ_LEN}", "dataloader.global_batch_size=256"])


def state_at(prefix, records):
    """The state after a step of the window that holds the `records`-th, reached by planning every window before it."""
    loader = hp.build_dataloader(config(prefix))
    passed = 0
    for block in loader.schedule.blocks(loader.cursor, loader.source):
        passed += int((block.bins.starts == 0).sum())
        if passed >= records:
            return loader.schedule.order.state(block.cursor(1)).to_dict()


def resume_ours(cfg, state):
    loader = hp.build_dataloader(cfg, dp_rank=3, dp_size=8)
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    return next(batches), batches


def resume_peer(documents):
    sampler = StatefulDistributedSampler(range(documents), num_replicas=8, rank=3)
    sampler.load_state_dict({"yielded": len(sampler) * 9 // 10})
    return next(iter(sampler))


def measure(warm_up, action):
    """Seconds, and the peak growth of memory that is not a mapped file's."""
    warm_up()

    def allocated():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch():
        while not finished.wait(0.002):
            peaks.append(allocated())

    peaks, finished = [allocated()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - started
    finished.set()
    watcher.join()
    peaks.append(allocated())
    del result
    return seconds, max(peaks) - peaks[0]


def measure_ours(small, large, state):
    return measure(partial(resume_ours, config(small), None), partial(resume_ours, config(large), state))


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    documents = 5_000_000 if parser.parse_args().quick else 50_000_000
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(f"{folder}/small", 2_000, with_tokens=False)
        write_corpus(f"{folder}/large", documents, with_tokens=False)
        ours = alone(measure_ours, f"{folder}/small", f"{folder}/large", state_at(f"{folder}/large", documents * 0.9))
    theirs = alone(measure, partial(resume_peer, 1000), partial(resume_peer, documents))
    print(f"{documents:,} documents; targets: at least 60x sooner, under 100 MB")
    for name, (seconds, memory) in (("StatefulDistributedSampler", theirs), ("hyper_parallel", ours)):
        print(f"{name:<30}{seconds:8.3f} s{memory / 1e6:8.0f} MB{theirs[0] / seconds:8.1f}x")


if __name__ == "__main__":
    main()
