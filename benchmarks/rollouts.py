"""pack_step: the ranks' idle time when they wait at each micro-batch, its own time, and what shared prefixes save.

Idle time is the cost model's. Times are CPU seconds on one thread; the model has SmolLM2-135M's shape.
"""

import argparse
from types import SimpleNamespace

import numpy as np
from model_step import best_time, build_model

import hyper_parallel as hp
from hyper_parallel.distributed_data.cost import AttentionCost

SAMPLES, RANKS, SEQ_LEN, DRAWS = 4096, 64, 32_768, 10


def idle_share(step, lengths):
    rows = [row for rank in step.indices for row in rank]
    costs = AttentionCost()(lengths[np.concatenate(rows).astype(int)], np.cumsum([0, *map(len, rows)])).reshape(
        RANKS, -1
    )
    return 1 - costs.mean(axis=0).sum() / costs.max(axis=0).sum()


def planning(options):
    print(
        f"{SAMPLES:,} log-normal(7.5, 1) lengths, {RANKS} ranks, rows of {SEQ_LEN:,}; median and worst of {DRAWS} draws"
    )
    for cap in (SEQ_LEN // 2, SEQ_LEN):
        idle, seconds = [], []
        for seed in range(DRAWS):
            lengths = np.random.default_rng(seed).lognormal(7.5, 1, SAMPLES).clip(1, cap).astype(np.int64)
            samples = [{"input_ids": np.zeros(length, np.int32)} for length in lengths]
            idle.append(idle_share(hp.pack_step(samples, SEQ_LEN, RANKS), lengths))
            seconds.append(best_time(lambda samples=samples: hp.pack_step(samples, SEQ_LEN, RANKS), options))
        times = f"{np.median(seconds) * 1e3:.0f} and {max(seconds) * 1e3:.0f} ms"
        print(f"capped at {cap:>6,}: idle {np.median(idle):.2%} and {max(idle):.2%}; planned in {times}")


def sharing(options):
    random, model, seconds = np.random.default_rng(0), hp.prepare_model(build_model(options, options.layers)), {}
    prompt = random.integers(1000, size=768).tolist()
    answers = [random.integers(1000, size=random.integers(112, 145)).tolist() for _ in range(8)]
    samples = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
    hp.target_logprobs(
        model, *next(hp.pack_step([{"input_ids": [1, 2]}], 2).batches(0, options.device))
    ).sum().backward()
    for share in (True, False):
        batches = list(hp.pack_step(samples, 2048, share_prefixes=share).batches(0, options.device))
        steps = (lambda inputs=inputs: hp.target_logprobs(model, *inputs).sum().backward() for inputs in batches)
        seconds[share] = sum(best_time(step, options) for step in steps)
        tokens = sum(model_inputs["input_ids"].numel() for model_inputs, _ in batches)
        print(f"8 answers on a prompt of 768, share_prefixes={share}: {tokens:,} tokens, {seconds[share]:.1f} s")
    print(f"shared is {seconds[False] / seconds[True]:.2f}x as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="one run of each, not the best of two")
    parser.add_argument(
        "--layers", type=int, default=30, help="with few, the output layer, which shares nothing, is much"
    )
    given = parser.parse_args()
    planning(SimpleNamespace(device="cpu", repeats=2))
    sharing(
        SimpleNamespace(device=given.device, attention="sdpa", layers=given.layers, repeats=1 if given.quick else 2)
    )
