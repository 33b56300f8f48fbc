"""What `loader.set_weights` costs, and what frequent calls do to throughput, packing and the shares reached.

Times are CPU time, on rank 0 of 8. A call's is the training thread's. That of the next step is all threads', since the
training thread waits for them. The weights drift at random, by about 5% a call.
"""

import argparse
import json
import tempfile
import time

import numpy as np
from peer import write_corpus

import hyper_parallel as hp

RANKS, ROWS, SEQ_LEN = 8, 64, 4096


def build(kind, path, weights, *overrides):
    """Every source reads the same files, which spares the disk; each is still opened and shuffled apart."""
    sources = ",".join(f"s{n}:{{type:{kind},path:{path},weight:{weight}}}" for n, weight in enumerate(weights))
    options = ["data=blend", f"+data.sources={{{sources}}}", "data.allow_overlap=true", "dataloader.device=cpu"]
    options += [f"packing.seq_len={SEQ_LEN}", f"dataloader.global_batch_size={ROWS}", *overrides]
    return hp.build_dataloader(hp.compose_config(options), dp_rank=0, dp_size=RANKS)


def run(loader, weights, steps, every, away=0.0):
    """`away` is how long the training thread leaves the loader alone after a call."""
    random, names = np.random.default_rng(0), [f"s{n}" for n in range(len(weights))]
    calls, waits, wanted, before, coming = [], [], np.zeros(len(weights)), 0, loader.steps()
    start = time.process_time()
    for number in range(steps):
        if is_call := every and number and not number % every:
            weights = weights * np.exp(0.05 * random.standard_normal(len(weights)))
            given, began = dict(zip(names, weights.tolist(), strict=True)), time.thread_time()
            loader.set_weights(given)
            calls.append(time.thread_time() - began)
            time.sleep(away)
        began = time.process_time()
        list(next(coming))
        waits += [time.process_time() - began] * bool(is_call)
        wanted += (loader.stats.tokens - before) * weights / weights.sum()
        before = loader.stats.tokens
    seconds, stats = time.process_time() - start, loader.stats
    seen = np.array([loader.tokens_seen[name] for name in names])
    state = len(json.dumps(loader.state_dict()))
    loader.close()
    call, wait = (f"{1e3 * np.median(each):.1f} ({1e3 * max(each):.1f})" if each else "-" for each in (calls, waits))
    return (
        f"{call:>14}{wait:>16}{1e3 * seconds / steps:10.1f}{stats.padding / (stats.padding + stats.tokens):10.3%}"
        f"{stats.tokens / stats.by_source[0].sum():8.0f}{np.abs(seen - wanted).sum() / 2 / seen.sum():10.3%}"
        f"{state / 1e3:9.1f}"
    )


def write_stream(path):
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 40_000).astype(int) + 1
    with open(path, "w") as file:
        file.writelines(json.dumps({"input_ids": [7] * length}) + "\n" for length in lengths.tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps")
    steps = 30 if parser.parse_args().quick else 300
    print(f"{steps} steps of {ROWS} rows of {SEQ_LEN}. Milliseconds of CPU: median (most).")
    print(f"{'':<44}{'call, ms':>14}{'next step, ms':>16}{'ms a step':>10}{'padding':>10}{'length':>8}", end="")
    print(f"{'misplaced':>10}{'state kB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(f"{folder}/pair", 200_000, with_tokens=False)
        write_stream(f"{folder}/stream.jsonl")
        run(build("indexed", f"{folder}/pair", [1, 2]), np.array([1.0, 2.0]), 3, 1)  # compiles the kernels
        for kind, count, length in (("indexed", 100, steps), ("indexed", 5, steps), ("stream", 5, steps // 3)):
            weights, path = 1 / np.arange(1, count + 1), f"{folder}/{'pair' if kind == 'indexed' else 'stream.jsonl'}"
            for every, name in ((0, "never"), (10, "every 10 steps"), (1, "every step")):
                row = run(build(kind, path, weights), weights, length, every)
                print(f"{f'{count} {kind} sources, {name}':<44}{row}")
            if count == 100:
                row = run(build(kind, path, weights), weights, 30, 3, away=0.5)
                print(f"{'  with other work between call and step':<44}{row}")
    print("Target: a call under 10 ms. Length is a sample's mean; misplaced is the share of tokens off their weights.")


if __name__ == "__main__":
    main()
