"""A blend of 100 indexed sources and 100M samples: our first batch, against Megatron building its blend index alone."""

import argparse
import tempfile
import warnings
from functools import partial

import numpy as np
from peer import SEQ_LEN, write_corpus
from resume import alone, measure, resume_ours

import hyper_parallel as hp

SOURCES = 100
WEIGHTS = np.arange(1, SOURCES + 1) / np.arange(1, SOURCES + 1).sum()


def config(prefix):
    """Every source reads the same pair, which spares the disk; each is still opened, checked and shuffled apart."""
    sources = ",".join(f"s{n}:{{type:indexed,path:{prefix},weight:{weight}}}" for n, weight in enumerate(WEIGHTS))
    return hp.compose_config(
        ["data=blend", f"+data.sources={{{sources}}}", "data.allow_overlap=true", f"packing.seq_len={SEQ_LEN}"]
    )


def measure_ours(small, large):
    return measure(partial(resume_ours, config(small), None), partial(resume_ours, config(large), None))


def build_megatron_index(samples):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets import helpers

    tables = np.zeros(samples, np.int16), np.zeros(samples, np.int64)
    helpers.build_blending_indices(*tables, WEIGHTS, SOURCES, samples, False)
    return tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    samples = 10_000_000 if parser.parse_args().quick else 100_000_000
    rows = {"Megatron's blend index": alone(measure, *(partial(build_megatron_index, n) for n in (10, samples)))}
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(f"{folder}/small", 20, with_tokens=False)
        for count in (samples, samples // 10):
            write_corpus(f"{folder}/{count}", count // SOURCES, with_tokens=False)
            rows[f"first batch, {count / 1e6:g}M samples"] = alone(measure_ours, f"{folder}/small", f"{folder}/{count}")
    print(f"{SOURCES} sources, {samples:,} samples; targets: at least 10x sooner, memory flat")
    for name, (seconds, memory) in rows.items():
        print(f"{name:<30}{seconds:8.3f} s{memory / 1e6:8.0f} MB{next(iter(rows.values()))[0] / seconds:8.1f}x")


if __name__ == "__main__":
    main()
