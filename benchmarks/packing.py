"""Rows and seconds of our packers, beside lightbinpack's `obfd` and TRL's best-fit-decreasing."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hyper_parallel as hp

# What a fresh run packs with.
pack_lengths = partial(hp.pack_lengths, version=2)


class Case(NamedTuple):
    """`target` is the most rows over the bound that `tight` may take, in percent; None for no more than best-fit."""

    name: str
    instances: list[np.ndarray]
    seq_len: int
    target: float | None
    optimum: int | None = None

    def percent_over(self, count_rows: Callable[[np.ndarray, int], int]) -> float:
        bound = self.optimum or sum(-(-int(lengths.sum()) // self.seq_len) for lengths in self.instances)
        return 100 * (sum(count_rows(lengths, self.seq_len) for lengths in self.instances) / bound - 1)


def clipped(values: np.ndarray, seq_len: int) -> np.ndarray:
    return np.clip(np.rint(values), 1, seq_len).astype(np.int64)


def generated_cases(count: int = 65_536, seed: int = 0) -> Iterator[Case]:
    random = np.random.RandomState(seed)  # its streams are frozen across NumPy releases

    def case(name: str, values: np.ndarray, target: float | None, seq_len: int = 4096) -> Case:
        return Case(name, [clipped(values, seq_len)], seq_len, target)

    def triplets(rows: int) -> np.ndarray:
        first = random.randint(380, 491, rows)
        second = random.randint(250, (1000 - first) // 2 + 1)
        return random.permutation(np.concatenate([first, second, 1000 - first - second]))

    yield case("normal(1200, 300)", random.normal(1200, 300, count), 0.1)
    yield case("normal(550, 150)", random.normal(550, 150, count), 0.1, 2048)
    yield case("triplets", triplets(count // 3), 2.5, 1000)
    yield case("triplets, 501 samples", triplets(167), 2.5, 1000)
    yield case("uniform, 1/5 to 1/2", random.randint(820, 2049, count), 2)
    yield case("skewed: log-normal(7.1, 0.25)", random.lognormal(7.1, 0.25, count), 0.3)
    yield case("skewed: triangular", random.triangular(600, 800, 2200, count), 0.3)
    yield case("two peaks", random.normal(random.choice([800, 1600], count), 150), 0.3)
    yield case("three peaks", random.normal(random.choice([700, 1200, 1500], count), 80), 0.3)
    yield case("normal(38400, 9600)", random.normal(38400, 9600, count), 0.3, 131_072)
    yield case("narrow: normal(1250, 150)", random.normal(1250, 150, count), None)
    yield case("web: log-normal(6, 1.1)", random.lognormal(6, 1.1, count), None)


def smooth_shapes(shapes: int = 53, count: int = 65_536, seq_len: int = 4096) -> Iterator[np.ndarray]:
    """Random ones with three or four samples a row: skewed, or with two or three peaks."""
    random = np.random.RandomState(0)
    for number in range(shapes):
        peaks, mean = 1 + number % 3, seq_len / random.uniform(3, 4.2)
        if peaks == 1:
            spread = random.uniform(0.15, 0.45)
            kinds = random.lognormal(0, spread, count), random.gamma(spread**-2, 1, count)
            values = [*kinds, random.normal(1, spread * 0.8, count)][number // 3 % 3]
        else:
            centres, widths = random.uniform(0.5, 1.5, peaks), random.uniform(0.04, 0.2, peaks)
            peak = random.choice(peaks, count, p=random.dirichlet([3] * peaks))
            values = random.normal(centres[peak], widths[peak])
        yield clipped(values * mean / values.mean(), seq_len)


def real_cases(data: Path, quick: bool = False) -> Iterator[Case]:
    """The cases whose files are in `data`/lengths. `quick` leaves out Wikipedia's 16M samples."""
    folder = data / "lengths"
    if (path := folder / "falkenauer_u500.jsonl").exists():
        problems = [json.loads(line) for line in path.read_text().splitlines()]
        instances = [np.array(problem["items"]) for problem in problems]
        optimum = sum(problem["optimum"] for problem in problems)
        yield Case("Falkenauer u500", instances, problems[0]["capacity"], 0.4, optimum)
    for name, file, target in ("SQuAD", "squad_1_1_384.json", None), ("Wikipedia", "wikipedia_bert_512.json", 0.03):
        if (path := folder / file).exists() and not (quick and name == "Wikipedia"):
            histogram = json.loads(path.read_text())
            lengths = np.repeat(np.arange(1, len(histogram["counts"]) + 1), histogram["counts"])
            yield Case(name, [lengths], histogram["max_length"], target)
    if (path := folder / "openchat_v1.json").exists():
        yield Case("OpenChat", [np.array(json.loads(path.read_text()))], 2048, None)


def our_rows(lengths: np.ndarray, seq_len: int, strategy: str) -> int:
    rows = pack_lengths(lengths, seq_len, strategy)
    tokens = np.bincount(rows, lengths)
    assert 0 < tokens.min() <= tokens.max() <= seq_len
    return len(tokens)


def trl_packer(lengths: np.ndarray, seq_len: int) -> Callable[[], int]:
    """TRL packs tokens, not lengths, so it gets one byte a token, in one batch, and its time includes moving them."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    column = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="lengths")
    return lambda: len(pack_dataset(dataset, seq_len, "bfd", {"batch_size": len(lengths)}))


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def print_quality(cases: list[Case]) -> None:
    from lightbinpack import obfd

    print("Rows over the lower bound (Falkenauer: over the optima). TRL is left out past 100M tokens.")
    print(f"{'lengths':<31}{'seq_len':>8}{'obfd':>9}{'TRL':>9}{'best_fit':>9}{'tight':>9}  target")
    for case in cases:
        peer = case.percent_over(lambda lengths, seq_len: len(obfd(lengths.tolist(), seq_len)))
        trl = "-"
        if sum(lengths.sum() for lengths in case.instances) <= 10**8:
            trl = f"{case.percent_over(lambda lengths, seq_len: trl_packer(lengths, seq_len)()):.3f}%"
        best_fit, tight = (case.percent_over(partial(our_rows, strategy=name)) for name in ("best_fit", "tight"))
        target, limit = ("best_fit", best_fit) if case.target is None else (f"{case.target}%", case.target)
        figures = f"{peer:>8.3f}%{trl:>9}{best_fit:>8.3f}%{tight:>8.3f}%"
        print(f"{case.name:<31}{case.seq_len:>8}{figures}  <= {target} {'met' if tight <= limit else 'MISSED'}")


def print_smooth(shapes: list[np.ndarray], seq_len: int = 4096) -> None:
    from lp_bound import lp_bound

    by_tokens = np.array([-(-int(lengths.sum()) // seq_len) for lengths in shapes])
    by_program = np.array([lp_bound(lengths, seq_len) for lengths in shapes])
    print(
        f"\n{len(shapes)} random smooth shapes: how many are 0.3% over each bound, and the most. Target: none, by LP."
    )
    print(f"{'':<17}{'over the tokens':>18}{'over the LP bound':>19}{'CPU ms: mean, most':>20}")
    for version in 1, 2:
        calls = [partial(hp.pack_lengths, lengths, seq_len, version=version) for lengths in shapes]
        rows, times = np.array([call().max() + 1 for call in calls]), [1e3 * seconds(call, 1) for call in calls]
        overs = (rows / bound - 1 for bound in (by_tokens, by_program))
        figures = "".join(f"{(over > 0.003).sum():>10}{over.max():>9.2%}" for over in overs)
        print(f"tight, version {version}{figures}{np.mean(times):>14.0f}{max(times):>6.0f}")


def print_speed(count: int) -> None:
    from lightbinpack import obfd

    random = np.random.RandomState(0)
    shapes = [
        ("log-normal(6, 1.1)", random.lognormal(6, 1.1, count), 4096),
        ("uniform, 1 to 4096", random.randint(1, 4097, count), 4096),
        ("uniform, 1/5 to 1/2", random.randint(820, 2049, count), 4096),
        ("normal(38400, 9600)", random.normal(38400, 9600, count), 131_072),
    ]
    print("\nCPU seconds, best of three, and speed against obfd. Targets: best_fit 5x, tight 1x.")
    print(f"{'lengths':<22}{'samples':>10}{'seq_len':>8}{'obfd':>8}{'TRL':>8}{'best_fit':>16}{'tight':>16}")
    for name, values, seq_len in shapes:
        for size in count // 16, count:
            lengths = clipped(values[:size], seq_len)
            peer = seconds(partial(obfd, lengths.tolist(), seq_len))
            trl = f"{seconds(trl_packer(lengths, seq_len), 1):.3f}" if size < count and seq_len == 4096 else "-"
            ours = [seconds(partial(pack_lengths, lengths, seq_len, strategy)) for strategy in ("best_fit", "tight")]
            figures = "".join(f"{own:>9.4f}{peer / own:>6.1f}x" for own in ours)
            print(f"{name:<22}{size:>10,}{seq_len:>8}{peer:>8.3f}{trl:>8}{figures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("--data", type=Path, default=default, help="holds lengths/; absent files are skipped")
    parser.add_argument("--quick", action="store_true", help="smaller inputs, for which the targets are not meant")
    args = parser.parse_args()
    if not (args.data / "lengths").is_dir():
        print(f"No {args.data / 'lengths'}: the real lengths are skipped.")
    print_quality([*generated_cases(8192 if args.quick else 65_536), *real_cases(args.data, args.quick)])
    print_smooth(list(smooth_shapes(count=8192 if args.quick else 65_536)))
    print_speed(100_000 if args.quick else 1_000_000)


if __name__ == "__main__":
    main()
