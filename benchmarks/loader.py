"""data=indexed against megatron-core's GPTDataset in a DataLoader: tokens/s in batches of 8 x 4096.

Our time is a whole epoch from a new loader, with composing the config left out: opening, shuffling, packing,
balancing and building. Megatron's index is built beforehand, and it reads a quarter of an epoch.
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import islice

import torch
from peer import SEQ_LEN, best_seconds, megatron_dataset, write_corpus

import hyper_parallel as hp

ROWS = 8
SETTINGS = {
    "hyper_parallel, defaults": [],
    "hyper_parallel, no prefetch thread": ["dataloader.use_background_prefetcher=false"],
    "hyper_parallel, one micro-batch a step": [f"dataloader.global_batch_size={ROWS}"],
}


def drain_ours(cfg, tokens):
    with hp.build_dataloader(cfg) as loader:
        for _ in loader:
            pass
    assert loader.stats.tokens == tokens


def drain_megatron(dataset, workers, batches):
    for _ in islice(torch.utils.data.DataLoader(dataset, ROWS, num_workers=workers), batches):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument("--cpu", action="store_true", help="in CPU time and without workers, for a busy machine")
    options = parser.parse_args()
    workers, clock = (range(1), time.process_time) if options.cpu else (range(3), time.perf_counter)
    documents = 30_000 if options.quick else 300_000
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_corpus(f"{folder}/corpus", documents, with_tokens=True)
        theirs, batches = megatron_dataset([f"{folder}/corpus"], None, folder), tokens // SEQ_LEN // ROWS // 4
        overrides = [f"data.path={folder}/corpus", f"packing.seq_len={SEQ_LEN}", f"dataloader.micro_batch_size={ROWS}"]
        peers = {f"GPTDataset, {count} workers": partial(drain_megatron, theirs, count, batches) for count in workers}
        ours = {
            name: partial(drain_ours, hp.compose_config(overrides + more), tokens) for name, more in SETTINGS.items()
        }
        seconds = best_seconds([*peers.values(), *ours.values()], repeats=4, clock=clock)
    rates = [batches * ROWS * SEQ_LEN] * len(peers) + [tokens] * len(ours)
    rates = rates / seconds
    print(f"{documents:,} documents, {tokens / 1e6:.0f}M tokens; target: at least 10x")
    for name, rate in zip([*peers, *ours], rates, strict=True):
        print(f"{name:<42}{rate / 1e6:7.1f}M tokens/s{rate / rates[: len(peers)].max():7.1f}x")


if __name__ == "__main__":
    main()
