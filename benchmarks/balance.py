"""Idle share under each balance mode, and the time to deal a step, on log-normal(7, 1.6) lengths in rows of 32,768."""

import argparse
import time

import numpy as np

from hyper_parallel import pack_lengths
from hyper_parallel.distributed_data.balance import deal_rows, group_rows, idle_share
from hyper_parallel.distributed_data.cost import AttentionCost

SEQ_LEN = 32_768
# (ranks, rows a rank) -> (mode, its greatest idle share)
TARGETS = {(16, 4): ("step", 0.01), (64, 4): ("step", 0.01), (64, 1): ("window", 0.02)}


def window_costs(windows: int, samples: int = 65_536) -> list[np.ndarray]:
    """The cost of each row of each window, in the planner's order."""
    random = np.random.RandomState(0)
    costs = []
    for _ in range(windows):
        lengths = np.clip(random.lognormal(7, 1.6, samples), 1, SEQ_LEN).astype(np.int64)
        rows = pack_lengths(lengths, SEQ_LEN)
        row_starts = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        costs.append(AttentionCost()(lengths[np.argsort(rows, kind="stable")], row_starts))
    return costs


def whole_steps(windows: list[np.ndarray], batch_size: int, grouped: bool = False) -> np.ndarray:
    """The windows' rows as one stream, cut into [steps, batch_size]."""
    stream, rows = [], 0
    for key, costs in enumerate(windows):
        stream.append(costs[group_rows(costs, batch_size, rows % batch_size, key)] if grouped else costs)
        rows += len(costs)
    return np.concatenate(stream)[: rows - rows % batch_size].reshape(-1, batch_size)


def idle(windows: list[np.ndarray], ranks: int, rows_a_rank: int, mode: str) -> float:
    steps = whole_steps(windows, ranks * rows_a_rank, grouped=mode == "window")
    if mode == "none":
        return idle_share(steps.reshape(-1, rows_a_rank, ranks).sum(axis=1))
    return idle_share(np.take_along_axis(steps[:, None], deal_rows(steps, ranks), axis=2).sum(axis=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="4 windows, not 32")
    windows = window_costs(4 if parser.parse_args().quick else 32)

    print(f"Idle share over {len(windows)} windows of 65,536 samples")
    print(f"{'ranks':>6}{'rows a rank':>13}{'none':>9}{'step':>9}{'window':>9}  target")
    for layout in (16, 4), (64, 4), (1024, 4), (64, 8), (64, 2), (64, 1), (256, 1), (1024, 1):
        shares = {mode: idle(windows, *layout, mode) for mode in ("none", "step", "window")}
        verdict = ""
        if layout in TARGETS:
            mode, most = TARGETS[layout]
            verdict = f"  {mode} <= {most:.0%} {'met' if shares[mode] <= most else 'MISSED'}"
        print(f"{layout[0]:>6}{layout[1]:>13}{''.join(f'{share:>9.2%}' for share in shares.values())}{verdict}")

    print(f"\n{'rows':>6}{'ranks':>13}  CPU microseconds to deal a step, best of five")
    for batch_size, ranks in (8, 1), (8, 2), (256, 64), (4096, 8), (4096, 1024):
        steps, times = whole_steps(windows, batch_size), []
        for _ in range(5):
            start = time.process_time()
            deal_rows(steps, ranks)
            times.append(time.process_time() - start)
        print(f"{batch_size:>6}{ranks:>13}{1e6 * min(times) / len(steps):>9.1f}")


if __name__ == "__main__":
    main()
