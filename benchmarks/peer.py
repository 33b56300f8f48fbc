"""What the benchmarks against megatron-core share: a corpus, Megatron's dataset over it, and a fair clock."""

import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hyper_parallel.data.constants import INDEX_HEADER, INDEX_VERSION
from hyper_parallel.data.indexed.formats import INDEX_PREAMBLE

SEQ_LEN, EOD = 4096, 50_256
FLAGS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")


def write_corpus(prefix, documents, with_tokens, mu=6.0, sigma=1.1):
    """Log-normal lengths in uint16. Without tokens the .bin is a hole, which reads as zeros. Gives its tokens."""
    random = np.random.default_rng(documents)
    lengths = (random.lognormal(mu, sigma, documents) + 2).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(INDEX_PREAMBLE.pack(INDEX_HEADER, INDEX_VERSION, 8, documents, documents + 1))
        for array in lengths, 2 * (ends - lengths), np.arange(documents + 1, dtype="<i8"):
            array.tofile(file)
    with Path(f"{prefix}.bin").open("wb") as file:
        file.truncate(2 * ends[-1])
        if with_tokens:
            tokens = random.integers(0, EOD, ends[-1], np.uint16)
            tokens[ends - 1] = EOD
            tokens.tofile(file)
    return int(ends[-1])


def megatron_dataset(path, num_samples, cache, flags=False, seq_len=SEQ_LEN):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.utils import get_blend_from_list

    config = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=seq_len,
        blend=get_blend_from_list([str(item) for item in path]),
        split="1",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(eod=EOD, vocab_size=EOD + 1, unique_identifiers={}),
        create_attention_mask=False,  # its fastest setting
        **dict.fromkeys(FLAGS, flags),
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [num_samples, 0, 0], lambda: True, config).build()[0]


def best_seconds(actions, repeats, clock=time.perf_counter):
    """Each action's best time. They take turns, so that a busy moment does not fall on one alone."""
    times = np.zeros((repeats, len(actions)))
    for repeat, number in np.ndindex(times.shape):
        start = clock()
        actions[number]()
        times[repeat, number] = clock() - start
    return times.min(axis=0)
