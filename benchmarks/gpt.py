"""data=gpt against megatron-core's GPTDataset: tokens/s for identical batches, and the time to build the index."""

import argparse
import tempfile
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import hyper_parallel as hp
from hyper_parallel.data.constants import INDEX_HEADER, INDEX_VERSION
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from hyper_parallel.data.indexed.index_file import INDEX_PREAMBLE

with warnings.catch_warnings(action="ignore"):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

SEQ_LEN, EOD = 4096, 50_256
FLAGS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")


def write_corpus(prefix, documents, with_tokens):
    """Lengths like those of web text. Without tokens the .bin is a hole, which will do for building an index."""
    random = np.random.default_rng(documents)
    lengths = (random.lognormal(6.5, 0.9, documents) + 2).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    preamble = INDEX_PREAMBLE.pack(INDEX_HEADER, INDEX_VERSION, 8, documents, documents + 1)
    arrays = lengths, 2 * (ends - lengths), np.arange(documents + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(preamble + b"".join(array.tobytes() for array in arrays))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * ends[-1])
        if with_tokens:
            tokens = random.integers(0, EOD, ends[-1], np.uint16)
            tokens[ends - 1] = EOD
            tokens.tofile(file)
    return str(prefix), int(ends[-1]) // SEQ_LEN


def megatron_dataset(path, num_samples, cache, flags=False):
    config = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=SEQ_LEN,
        blend=get_blend_from_list([str(item) for item in path]),
        split="1",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(eod=EOD, vocab_size=EOD + 1, unique_identifiers={}),
        create_attention_mask=False,  # its fastest setting
        **dict.fromkeys(FLAGS, flags),
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [num_samples, 0, 0], lambda: True, config).build()[0]


def best_seconds(actions, repeats):
    """Each action's best time. They take turns, so that a busy moment does not fall on one alone."""
    times = np.zeros((repeats, len(actions)))
    for repeat, number in np.ndindex(times.shape):
        start = time.perf_counter()
        actions[number]()
        times[repeat, number] = time.perf_counter() - start
    return times.min(axis=0)


def compare_delivery(prefix, samples, rows, flags, thread, folder, repeats):
    overrides = ["data=gpt", f"data.path={prefix}", f"packing.seq_len={SEQ_LEN}", f"cache_dir={folder}"]
    overrides += [f"data.{name}={flags}" for name in FLAGS] + [f"data.eod_id={EOD}", "dataloader.device=cpu"]
    overrides += ["dataloader.global_batch_size=64", f"dataloader.micro_batch_size={rows}"]
    overrides += [f"dataloader.use_background_prefetcher={thread}"]
    count = samples // 64 * 64 // rows
    theirs = torch.utils.data.DataLoader(megatron_dataset([prefix], None, folder, flags), rows)
    with hp.build_dataloader(hp.compose_config(overrides)) as ours:
        start = ours.state_dict()
        for batch, expected in islice(zip(ours, theirs, strict=False), 64):
            inputs, loss = ours.get_batch(batch)
            assert torch.equal(inputs["input_ids"], expected["tokens"])
            assert torch.equal(inputs["position_ids"], expected["position_ids"])
            assert torch.equal(loss["shift_labels"], expected["labels"].masked_fill(expected["loss_mask"] == 0, -100))

        def drain(loader, finish=None):
            if loader is ours:
                ours.load_state_dict(start)
            for batch in islice(loader, count):
                if finish:
                    finish(batch)

        actions = [partial(drain, theirs), partial(drain, ours), partial(drain, ours, ours.get_batch)]
        return count * rows * SEQ_LEN / best_seconds(actions, repeats)


def compare_index(path, num_samples, folder, repeats):
    """From nothing to tables that are stored and open."""

    def build(function):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            function(cache)[0]

    def ours(cache):
        return build_gpt_dataset(path=path, num_samples=num_samples, seq_len=SEQ_LEN, cache_dir=cache)

    return best_seconds([partial(build, partial(megatron_dataset, path, num_samples)), partial(build, ours)], repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument("--folder", help="where the generated files go while it runs")
    arguments = parser.parse_args()
    scale, repeats = (10, 2) if arguments.quick else (1, 3)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        # Megatron asks for its rank before it stores a blend's tables.
        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=torch.distributed.HashStore())
        small, samples = write_corpus(f"{folder}/small", 30_000 // scale, with_tokens=True)
        print(f"Million tokens/s over {samples:,} samples of {SEQ_LEN}, one process. Target: 4x or more.")
        print(f"{'':34}{'GPTDataset':>11}{'data=gpt':>10}{'ratio':>8}{'with get_batch':>16}{'ratio':>8}")
        for rows, flags, thread in ((8, False, True), (8, True, True), (1, False, True), (1, False, False)):
            theirs, ours, whole = compare_delivery(small, samples, rows, flags, thread, folder, repeats) / 1e6
            name = f"micro-batch of {rows}{', all three flags' * flags}{', no thread' * (not thread)}"
            print(f"{name:34}{theirs:11.1f}{ours:10.1f}{ours / theirs:7.1f}x{whole:16.1f}{whole / theirs:7.1f}x")

        large, one_epoch = write_corpus(f"{folder}/large", 10_000_000 // scale, with_tokens=False)
        other, _ = write_corpus(f"{folder}/other", 2_000_000 // scale, with_tokens=False)
        build_gpt_dataset(path=[1, small, 1, small], seq_len=SEQ_LEN, cache_dir=folder)
        print("\nSeconds to build and store the index, with compiled code loaded on both sides. Target: 1.2x or less.")
        print(f"{'':34}{'GPTDataset':>11}{'data=gpt':>10}{'ratio':>8}")
        for name, path, size in (
            (f"{10 // scale}M documents, one epoch", [large], None),
            (f"{2 / scale:g}M documents, 4.5 epochs", [other], int(one_epoch * 0.9)),
            ("a blend of both", [0.7, large, 0.3, other], one_epoch),
        ):
            theirs, ours = compare_index(path, size, folder, repeats)
            print(f"{name:34}{theirs:11.2f}{ours:10.2f}{ours / theirs:7.2f}x")


if __name__ == "__main__":
    main()
