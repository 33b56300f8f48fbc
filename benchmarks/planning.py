"""The time that one rank spends planning a step of 4,096 rows: shuffle, metadata, packing, dealing and its own bins."""

import argparse
import tempfile
from functools import partial

from peer import SEQ_LEN, best_seconds, write_corpus

import hyper_parallel as hp
from hyper_parallel.distributed_data.rank_jobs import RankJobs

RANKS = (8, 1024, 4096)


def plan_epoch(loader):
    jobs = RankJobs(loader.schedule, loader.source, loader.dp_rank, ())
    for block in loader.schedule.blocks(loader.cursor, loader.source):
        for _ in jobs.jobs(block, loader.source):
            pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    documents = 300_000 if parser.parse_args().quick else 3_000_000
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(f"{folder}/corpus", documents, with_tokens=False)
        overrides = [f"data.path={folder}/corpus", f"packing.seq_len={SEQ_LEN}", "dataloader.global_batch_size=4096"]
        loaders = [hp.build_dataloader(hp.compose_config(overrides), dp_rank=3, dp_size=ranks) for ranks in RANKS]
        steps = len(loaders[0]) // loaders[0].micro_batches_per_step
        seconds = best_seconds([partial(plan_epoch, loader) for loader in loaders], repeats=4)
    print(f"{documents:,} documents in {steps} steps; target: 1,024 ranks at most 2x the time of 8")
    for ranks, each in zip(RANKS, seconds, strict=True):
        print(f"one rank of {ranks:<6,}{each / steps * 1e3:7.2f} ms a step{each / seconds[0]:7.2f}x")


if __name__ == "__main__":
    main()
