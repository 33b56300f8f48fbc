"""data=gpt against megatron-core's GPTDataset: tokens/s for identical batches, and the time to build the index."""

import argparse
import tempfile
from functools import partial
from itertools import islice

import torch
from peer import EOD, FLAGS, SEQ_LEN, best_seconds, megatron_dataset, write_corpus

import hyper_parallel as hp
from hyper_parallel.data.indexed.gpt import build_gpt_dataset


def write_samples(prefix, documents, with_tokens):
    return prefix, write_corpus(prefix, documents, with_tokens, mu=6.5, sigma=0.9) // SEQ_LEN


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
        torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
        small, samples = write_samples(f"{folder}/small", 30_000 // scale, with_tokens=True)
        print(f"Million tokens/s over {samples:,} samples of {SEQ_LEN}, one process. Target: 4x or more.")
        print(f"{'':34}{'GPTDataset':>11}{'data=gpt':>10}{'ratio':>8}{'with get_batch':>16}{'ratio':>8}")
        for rows, flags, thread in ((8, False, True), (8, True, True), (1, False, True), (1, False, False)):
            theirs, ours, whole = compare_delivery(small, samples, rows, flags, thread, folder, repeats) / 1e6
            name = f"micro-batch of {rows}{', all three flags' * flags}{', no thread' * (not thread)}"
            print(f"{name:34}{theirs:11.1f}{ours:10.1f}{ours / theirs:7.1f}x{whole:16.1f}{whole / theirs:7.1f}x")

        large, one_epoch = write_samples(f"{folder}/large", 10_000_000 // scale, with_tokens=False)
        other, _ = write_samples(f"{folder}/other", 2_000_000 // scale, with_tokens=False)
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
