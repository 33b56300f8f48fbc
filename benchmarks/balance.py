"""Both kinds of idle time under each balance mode, and the time to plan, for log-normal(7, 1.6) in rows of 32,768."""

import argparse
import time
from typing import Any

import numpy as np

from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.forecast import Forecast
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner

SEQ_LEN = 32_768
# (ranks, rows a rank) -> (mode, its greatest idle share)
TARGETS = {(16, 4): ("step", 0.01), (64, 4): ("step", 0.01), (64, 1): ("window", 0.02)}
TARGETS |= {(1024, 1): ("window", 0.02), (1024, 4): ("window", 0.02)}
# In lockstep, over `step`'s idle share.
LOCKSTEP_TARGETS = {(16, 4): 0.5}


class Lengths:
    """Planning reads no token."""

    def __init__(self, samples: int, seed: int = 0) -> None:
        self.lengths = np.clip(np.random.RandomState(seed).lognormal(7, 1.6, samples), 1, SEQ_LEN).astype(np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.zeros(self.lengths[index], np.int64)}


def plan(data: Lengths, ranks: int, rows_a_rank: int, mode: str, rows: int, **options: Any) -> dict[str, Any]:
    """What `task=plan` says of the first `rows`, and the CPU milliseconds that it took for a step."""
    layout = {"global_batch_size": ranks * rows_a_rank, "dp_rank": 0, "dp_size": ranks, **options}
    planner = Planner(seq_len=SEQ_LEN, balance=mode)
    with PackingDataLoader(data, planner=planner, sampler=Sampler("cyclic"), **layout) as loader:
        forecast, start = Forecast(loader), time.process_time()
        list(forecast.run(rows // loader.global_batch_size))
        return forecast.summary() | {"ms": 1e3 * (time.process_time() - start) / forecast.stats.steps}


def verdict(name: str, value: float, most: float) -> str:
    return f"  {name} <= {most:.0%} {'met' if value <= most else 'MISSED'}"


def once_a_step(data: Lengths, rows: int) -> None:
    print(f"Idle share where ranks meet once a step, over {rows:,} rows")
    print(f"{'ranks':>6}{'rows a rank':>13}{'none':>9}{'step':>9}{'window':>9}  target")
    for layout in (16, 4), (64, 4), (1024, 4), (64, 8), (64, 2), (64, 1), (256, 1), (1024, 1):
        step, window = (plan(data, *layout, mode, rows) for mode in ("step", "window"))
        shares = {"none": step["unbalanced_idle_share"], "step": step["idle_share"], "window": window["idle_share"]}
        mode, most = TARGETS.get(layout, (None, 1))
        figures = "".join(f"{share:>9.2%}" for share in shares.values())
        print(f"{layout[0]:>6}{layout[1]:>13}{figures}{verdict(mode, shares[mode], most) if mode else ''}", flush=True)


def in_lockstep(data: Lengths, rows: int) -> None:
    print(f"\nIdle share where ranks meet at every micro-batch, over {rows:,} rows. Then, for lockstep: its idle share")
    print("where they meet once a step, and the CPU milliseconds that it adds to planning a step")
    print(f"{'ranks':>6}{'rows a rank':>13}{'none':>9}{'step':>9}{'lockstep':>9}{'window':>9}{'once':>9}{'ms':>9}")
    plan(data, 16, 4, "lockstep", 256)  # compiles
    for layout in (16, 4), (64, 4), (1024, 4), (16, 8), (16, 2):
        step, lockstep, window = (plan(data, *layout, mode, rows) for mode in ("step", "lockstep", "window"))
        shares = [each["lockstep_idle_share"] for each in (step, lockstep, window)]
        row = [step["unbalanced_lockstep_idle_share"], *shares, lockstep["idle_share"]]
        figures = "".join(f"{share:>9.2%}" for share in row) + f"{lockstep['ms'] - step['ms']:>9.1f}"
        if most := LOCKSTEP_TARGETS.get(layout):
            figures += verdict(f"{shares[1] / shares[0]:.1%} of step's", shares[1] / shares[0], most)
        print(f"{layout[0]:>6}{layout[1]:>13}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="an eighth of the rows")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data, part = Lengths(1 << 22, args.seed), 8 if args.quick else 1
    once_a_step(data, 262_144 // part)
    in_lockstep(data, 32_768 // part)


if __name__ == "__main__":
    main()
