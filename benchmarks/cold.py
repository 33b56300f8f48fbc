"""data=indexed and data=gpt against megatron-core's GPTDataset, with none of the corpus in the page cache.

Every run is a new loader, timed from opening its files, which are evicted first, the cached tables too. It takes a
hundredth of an epoch, as a corpus far larger than memory gives little twice. Megatron runs with 0 to 8 workers,
and then the best of those and ours take turns, for the best of three times.
The pages needed hold the tokens that were delivered, and the entries of the .idx and the tables that were looked up.
"""

import argparse
import gc
import mmap
import os
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from peer import EOD, SEQ_LEN, megatron_dataset, write_corpus

import hyper_parallel as hp
from hyper_parallel.data.indexed.formats import INDEX_PREAMBLE, IndexFile
from hyper_parallel.data.metadata import expand_ranges

ROWS = 8


def write_tokens(prefix, documents):
    tokens, random = write_corpus(prefix, documents, with_tokens=False), np.random.default_rng(0)
    with open(f"{prefix}.bin", "wb") as file:
        for first in range(0, tokens, 1 << 24):
            random.integers(0, EOD, min(tokens - first, 1 << 24), np.uint16).tofile(file)
    return tokens


def evict(folder):
    """A page that is still mapped would stay, and Megatron's cache of lookups keeps its last .idx mapped."""
    if module := sys.modules.get("megatron.core.datasets.indexed_dataset"):
        module._IndexReader.__getitem__.cache_clear()
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text(), "A file is still mapped."
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    """By this process, and by its workers once they have ended."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def measure(folder, open_batches, count):
    """Seconds and bytes."""
    evict(folder)
    start, before = time.perf_counter(), bytes_read()
    with open_batches() as batches:
        assert sum(1 for _ in islice(batches, count)) == count
        seconds = time.perf_counter() - start
    return seconds, bytes_read() - before


def pages(starts, sizes):
    firsts = starts // mmap.PAGESIZE
    return set(expand_ranges(firsts, (starts + sizes - 1) // mmap.PAGESIZE - firsts + 1).tolist())


def pair_pages(prefix, looked_up, documents, starts, stops, by_document):
    """Worked out from the format, apart from the reader."""
    index = IndexFile(f"{prefix}.idx")
    arrays = [(0, 4, 4), (4, 8, 16)] + [(12, 8, 16)] * by_document
    entries = [
        pages(INDEX_PREAMBLE.size + at * len(index.lengths) + looked_up * step, size) for at, step, size in arrays
    ]
    return len(set().union(*entries)) + len(pages(index.pointers[documents] + 2 * starts, 2 * (stops - starts)))


def needed_by_indexed(cfg, prefixes, count):
    """The planner looks up a whole window's lengths before its first batch."""
    with hp.build_dataloader(cfg) as loader:
        sources = list(loader.source.opened.values()) if loader.source.source_names else [loader.source]
        looked_up, spans = [[] for _ in sources], [[] for _ in sources]
        for source, seen in zip(sources, looked_up, strict=True):
            source.metadata = lambda indices, own=source.metadata, seen=seen: seen.append(indices) or own(indices)
        rows = count * ROWS
        for block in loader.schedule.blocks(loader.cursor, loader.source):
            dealt = loader.schedule.deal(block, np.arange(block.steps)).ravel()[:rows]
            bins, rows = block.bins.take(dealt), rows - len(dealt)
            for slot, own in enumerate(spans):
                own.append(np.stack([bins.indices % (1 << 40), bins.starts, bins.stops])[:, bins.indices >> 40 == slot])
            if not rows:
                break
    return sum(
        pair_pages(prefix, np.concatenate(seen), *np.concatenate(own, axis=1), by_document=True)
        for prefix, seen, own in zip(prefixes, looked_up, spans, strict=True)
    )


def needed_by_gpt(dataset, prefixes, count):
    """From Megatron's own tables, which ours equal."""
    total = 0
    for slot, prefix in enumerate(prefixes):
        part, samples = dataset, np.arange(count * ROWS)
        if len(prefixes) > 1:
            part = dataset.datasets[slot]
            samples = dataset.dataset_sample_index[samples][dataset.dataset_index[samples] == slot]
        part[0]  # opens its tables
        windows = part.shuffle_index[samples].astype(np.int64)
        (first, offset), (last, end) = (part.sample_index[windows + step].T.astype(np.int64) for step in (0, 1))
        places, ends = expand_ranges(first, last - first + 1), np.cumsum(last - first + 1)
        documents = part.document_index[places].astype(np.int64)
        starts, stops = np.zeros_like(documents), part.dataset.sequence_lengths[documents].astype(np.int64)
        starts[ends - (last - first + 1)], stops[ends - 1] = offset, end + 1
        total += len(pages(4 * samples, 4)) + len(pages(8 * windows, 16)) + len(pages(4 * places, 4))
        total += pair_pages(prefix, documents, documents, starts, stops, by_document=False)
    return total


def compare(folder, prefixes, count, repeats):
    path = prefixes if len(prefixes) == 1 else [item for prefix in prefixes for item in (1, prefix)]
    samples = None if len(prefixes) == 1 else count * ROWS * 90
    common = [f"packing.seq_len={SEQ_LEN}", f"dataloader.micro_batch_size={ROWS}", f"cache_dir={folder}/cache"]
    indexed = [f"data.path={prefixes[0]}"]
    if len(prefixes) > 1:
        sources = ",".join(f"s{slot}:{{type:indexed,path:{prefix}}}" for slot, prefix in enumerate(prefixes))
        indexed = ["data=blend", f"+data.sources={{{sources}}}"]
    gpt = ["data=gpt", f"data.path=[{','.join(map(str, path))}]", f"data.num_samples={samples or 'null'}"]
    indexed, gpt = (hp.compose_config(overrides + common) for overrides in (indexed, gpt))

    def megatron():
        return megatron_dataset(path, samples, f"{folder}/cache")

    @contextmanager
    def theirs(workers):
        yield torch.utils.data.DataLoader(megatron(), ROWS, num_workers=workers)

    loaders = {f"GPTDataset, {workers} workers": lambda workers=workers: theirs(workers) for workers in (0, 2, 4, 8)}
    loaders |= {"data=indexed": lambda: hp.build_dataloader(indexed), "data=gpt": lambda: hp.build_dataloader(gpt)}
    needed = [needed_by_gpt(megatron(), prefixes, count)] * len(loaders)
    needed[-2] = needed_by_indexed(indexed, prefixes, count)
    for open_batches in list(loaders.values())[-2:]:  # builds the tables, and loads compiled code
        measure(folder, open_batches, 1)
    first = [measure(folder, open_batches, 1) for open_batches in loaders.values()]
    openers = list(loaders.values())
    runs = [[measure(folder, open_batches, count)] for open_batches in openers]
    for number in [runs.index(min(runs[:-2])), -2, -1] * (repeats - 1):
        runs[number].append(measure(folder, openers[number], count))
    seconds, read = np.array([min(own) for own in runs]).T
    rates = count * ROWS * SEQ_LEN / seconds
    if not read.all():
        raise SystemExit(f"Nothing in {folder} was read from a disk. Give --folder on a local one.")
    print(f"{'':24}{'tokens/s':>9}{'ratio':>8}{'MB read':>9}{'/ needed':>10}{'first batch':>21}")
    for number, name in enumerate(loaders):
        print(
            f"{name:24}{rates[number] / 1e6:8.1f}M{rates[number] / rates[:-2].max():7.1f}x"
            f"{read[number] / 1e6:9.0f}{read[number] / mmap.PAGESIZE / needed[number]:10.2f}"
            f"{first[number][0]:10.2f} s{first[number][1] / 1e6:6.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument("--folder", help="where the generated files go while it runs: 4.5 GB, on the disk to measure")
    parser.add_argument("--share", type=float, default=0.01, help="of an epoch that a run takes")
    parser.add_argument("--pairs", type=int, nargs="+", default=[1, 8], help="in each corpus; several are a blend")
    options = parser.parse_args()
    documents, repeats = (300_000, 1) if options.quick else (3_000_000, 3)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Megatron asks for its rank before it stores a blend's tables.
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    print("Targets: 4x or more, and at most 1.5 times the pages needed.")
    for parts in options.pairs:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            prefixes = [f"{folder}/corpus{part}" for part in range(parts)]
            tokens = sum(write_tokens(prefix, documents // parts + part) for part, prefix in enumerate(prefixes))
            count = int(tokens * options.share) // (ROWS * SEQ_LEN)
            name = "One pair" if parts == 1 else f"A blend of {parts} pairs"
            print(
                f"\n{name}: {documents:,} documents, {2 * tokens / 1e9:.1f} GB; {count} batches of {ROWS} x {SEQ_LEN}"
            )
            compare(folder, prefixes, count, repeats)


if __name__ == "__main__":
    main()
