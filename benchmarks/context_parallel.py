"""How far context ranks differ in causal attention work, on log-normal(7, 1.6) lengths packed in rows of 32,768."""

import argparse

import numpy as np
import torch

from hyper_parallel import pack_lengths
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker

SEQ_LEN = 32_768
TARGET = 0.02


def gap(batch: dict, cp_size: int, layout: str) -> float:
    """The busiest rank's query-key pairs over the idlest rank's, less one. A token attends to its position plus one."""
    work = []
    for rank in range(cp_size):
        inputs, _ = GetBatch(cp_rank=rank, cp_size=cp_size, cp_layout=layout)(batch)
        work.append(int((inputs["position_ids"] + 1)[inputs["cp_token_index"] >= 0].sum()))
    return max(work) / min(work) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="128 documents, not 1,024")
    count = 128 if parser.parse_args().quick else 1024
    torch.set_num_threads(1)
    lengths = np.clip(np.random.RandomState(0).lognormal(7, 1.6, count), 1, SEQ_LEN).astype(np.int64)
    row_of = pack_lengths(lengths, SEQ_LEN)
    rows = [[{"input_ids": np.ones(n, np.int64)} for n in lengths[row_of == row]] for row in range(row_of.max() + 1)]
    batches = [RowCollator()([FieldPacker()(row, SEQ_LEN)]) for row in rows]

    print(f"Gap between the busiest and the idlest rank over {len(rows)} rows: median, and worst row")
    print(f"{'cp':>3}{''.join(f'{layout:>24}' for layout in CP_LAYOUTS)}  target")
    for cp_size in 2, 4, 8, 16:
        gaps = {layout: [gap(batch, cp_size, layout) for batch in batches] for layout in CP_LAYOUTS}
        cells = "".join(f"{np.median(each):>13.3%}{max(each):>11.3%}" for each in gaps.values())
        verdict = "met" if max(gaps["per_document"]) <= TARGET else "MISSED"
        print(f"{cp_size:>3}{cells}  per_document <= {TARGET:.0%} {verdict}")


if __name__ == "__main__":
    main()
