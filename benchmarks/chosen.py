"""Loading under `where` and `repeats`, as a share of the same corpus's speed with neither. One thread, in CPU time.

The scores are random, so the chosen documents are as long as the others. Their index is built before the clock starts.
"""

import argparse
import tempfile
import time
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from peer import SEQ_LEN, best_seconds, write_corpus

import hyper_parallel as hp

ROWS = 64
CASES = {
    "everything": {},
    "half": {"where": "score < 0.5"},
    "a tenth": {"where": "score < 0.1"},
    "half, a tenth 3 times": {"where": "score < 0.5", "repeats": "case when score < 0.1 then 3 else 1 end"},
    "the longest 0.1%": {"where": "length > 12000"},
}


def open_loader(folder, options):
    overrides = [
        f"data.path={folder}/corpus",
        f"data.attributes={folder}/scores.parquet",
        *(f'data.{name}="{sql}"' for name, sql in options.items()),
        f"cache_dir={folder}/cache",
        f"packing.seq_len={SEQ_LEN}",
        f"dataloader.global_batch_size={ROWS}",
        f"dataloader.micro_batch_size={ROWS}",
        "dataloader.use_background_prefetcher=false",
    ]
    return hp.build_dataloader(hp.compose_config(overrides))


def batches_of(loader):
    while True:
        yield from loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=float, default=2, help="in millions; 1.5 GB of page cache each")
    parser.add_argument("--quick", action="store_true", help="shorter runs")
    options = parser.parse_args()
    documents, steps = int(options.documents * 1e6), 400 if options.quick else 2000
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(f"{folder}/corpus", documents, with_tokens=False)
        scores = np.random.default_rng(0).random(documents, np.float32)
        pq.write_table(pa.table({"score": scores}), f"{folder}/scores.parquet")
        # The first start builds the index and compiles.
        for case in CASES.values():
            next(iter(open_loader(folder, case)))
        starts = [lambda case=case: next(iter(open_loader(folder, case))) for case in CASES.values()]
        running = [batches_of(open_loader(folder, case)) for case in CASES.values()]
        runs = [lambda own=own: sum(1 for _ in islice(own, steps)) for own in running]
        first, seconds = (best_seconds(actions, 3, time.process_time) for actions in (starts, runs))
    print(f"{f'{documents:,} documents':<26}first step, s  M tokens/s   share")
    for name, start, own in zip(CASES, first, seconds, strict=True):
        print(f"{name:<26}{start:13.2f}{steps * ROWS * SEQ_LEN / own / 1e6:12.0f}{seconds[0] / own:8.2f}")


if __name__ == "__main__":
    main()
