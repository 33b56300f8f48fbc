"""Useful tokens a second under each packing and balance mode, with one device standing in for every rank.

Each rank's micro-batches go forward and backward through a prepared Llama, and a step takes as
long as its slowest rank. Gradient exchange and the optimizer are left out. Lengths are log-normal(7, 1.6), clipped to
a row. A default run is 3,840 micro-batches of 32k tokens, for an 80 GB GPU; --ranks 16 takes a quarter of the time.
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

import numpy as np
import torch

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.errors import UserError
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.rank_jobs import RankLoads

SETTINGS = {
    "one sample a row": ("none", "none"),
    "greedy": ("greedy", "none"),
    "tight, balance=none": ("tight", "none"),
    "tight, balance=step": ("tight", "step"),
    "tight, balance=window": ("tight", "window"),
}
GOAL_SETTING, GOAL, GOAL_SIZE = "tight, balance=step", 1.25, (32_768, 4)
# The vocabulary is small so that the output layer weighs on four layers about as it does on a full model.
FULL = {"seq_len": 32_768, "ranks": 64, "rows": 4, "samples": 262_144, "steps": 3}
FULL |= {"hidden": 2048, "layers": 4, "vocab": 4096, "attention_ratio": 20_480}
TINY = {"seq_len": 512, "ranks": 2, "rows": 4, "samples": 2048, "steps": 2}
TINY |= {"hidden": 32, "layers": 1, "vocab": 64, "attention_ratio": 320}


class Corpus:
    """Random tokens. Lengths scale with the row, so that a small run has the shape of the full one."""

    def __init__(self, options: argparse.Namespace) -> None:
        lengths = np.random.RandomState(0).lognormal(7, 1.6, options.samples) * options.seq_len / FULL["seq_len"]
        self.lengths, self.vocab_size = lengths.clip(1, options.seq_len).astype(np.int64), options.vocab

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.random.default_rng(index).integers(self.vocab_size, size=self.lengths[index])}


class Steps(NamedTuple):
    """The useful tokens of each step, and the time of its slowest rank."""

    tokens: np.ndarray
    times: np.ndarray

    @property
    def speed(self) -> float:
        return self.tokens.sum() / self.times.sum()


def make_loader(corpus: Corpus, options: argparse.Namespace, setting: str, rank: int = 0) -> PackingDataLoader:
    strategy, balance = SETTINGS[setting]
    return PackingDataLoader(
        corpus,
        planner=Planner(
            seq_len=options.seq_len, strategy=strategy, balance=balance, attention_ratio=options.attention_ratio
        ),
        sampler=Sampler(sampler_type="cyclic", seed=0),
        constructor=build_constructor(FieldPacker(), RowCollator(), seq_len=options.seq_len, dataset=corpus),
        get_batch=GetBatch(),
        global_batch_size=options.ranks * options.rows,
        drop_last=True,
        dp_rank=rank,
        dp_size=options.ranks,
        device="cpu" if options.predict_only else options.device,
    )


def predict(loader: PackingDataLoader) -> Steps:
    """Every step of the epoch, in the cost model's units."""
    schedule, tokens, times = loader.schedule, [], []
    for block in schedule.blocks(schedule.order.start(), loader.source):
        dealt = schedule.deal(block, np.arange(block.steps))
        loads = RankLoads.of(schedule, block.bins.tokens[dealt], block.bins.costs[dealt])
        tokens.append(loads.tokens.sum(axis=1))
        times.append(loads.times.max(axis=1))
    return Steps(np.concatenate(tokens), np.concatenate(times))


def typical_steps(predicted: Steps, count: int) -> np.ndarray:
    """Steps at even quantiles of predicted speed. Under balance=window the first few may be far from typical."""
    order = np.argsort(predicted.tokens / predicted.times, kind="stable")
    return np.unique(order[(2 * np.arange(count) + 1) * len(order) // (2 * count)])


def build_model(options: argparse.Namespace, device: torch.device) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=options.vocab,
        hidden_size=options.hidden,
        intermediate_size=-(-options.hidden // 48) * 128,  # 8/3 of the width, rounded up for the matrix kernels
        num_hidden_layers=options.layers,
        num_attention_heads=max(options.hidden // 128, 2),
        max_position_embeddings=options.seq_len,
    )
    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_config(config, attn_implementation=options.attention, dtype=dtype)
    return hp.prepare_model(model.to(device).train())


def time_micro_batch(model: torch.nn.Module, model_inputs: dict[str, Any], loss_inputs: dict[str, Any]) -> float:
    def now() -> float:
        if model_inputs["input_ids"].is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    hp.loss_share(model, model_inputs, loss_inputs).backward()
    return now() - start


def measure(
    model: torch.nn.Module, corpus: Corpus, options: argparse.Namespace, setting: str, steps: np.ndarray, epoch: int
) -> tuple[Steps, list[tuple[int, float]]]:
    """Of the epoch's steps, these, in seconds; and each micro-batch's sum of squared segment lengths, with its time."""
    tokens, seconds, points = np.zeros(len(steps), np.int64), np.zeros((len(steps), options.ranks)), []
    for rank in range(options.ranks):
        with make_loader(corpus, options, setting, rank) as loader:
            loader.skip_steps = (np.setdiff1d(np.arange(epoch), steps) + 1).tolist()
            # All are built first, so that no planning competes with the model for the CPU.
            for number, batch in enumerate(list(loader)):
                inputs = loader.get_batch(batch)
                for _ in range(0 if points else 3):
                    time_micro_batch(model, *inputs)
                points.append(
                    (int(batch["cu_seq_lens"].long().diff().square().sum()), time_micro_batch(model, *inputs))
                )
                seconds[number // options.rows, rank] += points[-1][1]
                tokens[number // options.rows] += int(batch["packing_length"].sum())
    return Steps(tokens, seconds.max(axis=1)), points


def fit_ratio(points: list[tuple[int, float]], seq_len: int) -> tuple[float, float] | None:
    """The ratio in `seconds = k * (seq_len + squares / ratio)`, and the median error. None if the times do not fit."""
    squares, seconds = np.array(points, np.float64).T
    terms = np.stack([np.ones_like(squares), squares / seq_len**2], axis=1)
    (linear, quadratic), _, rank, _ = np.linalg.lstsq(terms / seconds[:, None], np.ones_like(seconds))
    if rank < 2 or linear <= 0 or quadratic <= 0:
        return None
    return seq_len * linear / quadratic, float(np.median(np.abs(terms @ (linear, quadratic) / seconds - 1)))


def read_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu, which makes every size tiny")
    parser.add_argument("--predict-only", action="store_true", help="the cost model alone: no device, no model")
    parser.add_argument("--attention", default="sdpa", help="or a flash implementation")
    parser.add_argument("--quick", action="store_true", help="8 ranks and one step of each setting")
    meanings = {"rows": "a rank, in a step", "steps": "timed for each setting", "samples": "in the epoch"}
    for name, value in FULL.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=f"{meanings.get(name, '')} (default {value})")
    options = parser.parse_args(arguments)
    defaults = TINY if options.device == "cpu" else FULL | ({"ranks": 8, "steps": 1} if options.quick else {})
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return options


def print_goal(options: argparse.Namespace, ratio: float, kind: str) -> None:
    if (options.seq_len, options.rows) == GOAL_SIZE:
        print(f"{GOAL_SETTING}: {ratio:.2f}x greedy, {kind}; goal {GOAL}x {'met' if ratio >= GOAL else 'MISSED'}")


def main(arguments: list[str] | None = None) -> None:
    options = read_options(arguments)
    device, corpus = torch.device(options.device), Corpus(options)
    if device.type != "cpu" and not options.predict_only:
        if not torch.cuda.is_available():
            sys.exit("There is no CUDA device. Use --predict-only, or --device cpu for a tiny run.")
        torch.cuda.set_device(device.index or 0)
    epochs = {setting: predict(make_loader(corpus, options, setting)) for setting in SETTINGS}
    print(
        f"{options.ranks} ranks x {options.rows} rows x {options.seq_len:,} tokens; {options.samples:,} samples; "
        f"attention ratio {options.attention_ratio:,}\n\nPredicted by the cost model, over the epoch"
    )
    print(f"{'':<24}{'steps':>7}{'padding':>9}{'score':>8}{'x greedy':>10}")
    for setting, epoch in epochs.items():
        padding = 1 - epoch.tokens.mean() / (options.ranks * options.rows * options.seq_len)
        score, ratio = epoch.speed / options.ranks, epoch.speed / epochs["greedy"].speed
        print(f"{setting:<24}{len(epoch.times):>7,}{padding:>9.2%}{score:>8.3f}{ratio:>10.2f}")
    print_goal(options, epochs[GOAL_SETTING].speed / epochs["greedy"].speed, "predicted")
    if options.predict_only:
        return

    name = "the CPU, where times say nothing of a GPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    print(f"\nMeasured on {name}: layers={options.layers}, hidden={options.hidden}", flush=True)
    model, measured, predicted, points = build_model(options, device), {}, {}, []
    for setting, epoch in epochs.items():
        steps = typical_steps(epoch, options.steps)
        predicted[setting] = Steps(epoch.tokens[steps], epoch.times[steps])
        measured[setting], own = measure(model, corpus, options, setting, steps, len(epoch.times))
        np.testing.assert_array_equal(measured[setting].tokens, predicted[setting].tokens)
        points += own
    print(f"{'':<24}{'steps':>7}{'useful tokens/s a rank':>24}{'x greedy':>10}{'predicted':>11}")
    for setting, steps in measured.items():
        ratio, expected = (each[setting].speed / each["greedy"].speed for each in (measured, predicted))
        print(f"{setting:<24}{len(steps.times):>7}{steps.speed / options.ranks:>24,.0f}{ratio:>10.2f}{expected:>11.2f}")
    print_goal(options, measured[GOAL_SETTING].speed / measured["greedy"].speed, "measured")
    if (fit := fit_ratio(points, options.seq_len)) is None:
        print("No attention ratio fits these times: attention is too small a part of them.")
    else:
        print(f"Fitted packing.attention_ratio={fit[0]:.0f}; median error {fit[1]:.1%} over {len(points):,} rows")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
