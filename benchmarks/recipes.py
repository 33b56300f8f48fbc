"""How mixed steps are, beside megatron-core; how fair the order is to books; and the time to plan 4T tokens."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from peer import megatron_dataset, write_corpus

import hyper_parallel as hp
from hyper_parallel.data.indexed.writer import IndexedWriter
from hyper_parallel.tasks.cli import run_job

SEQ_LEN, BOOKS, SOURCES = 2048, 100, 30


def write_books(prefix):
    """Every token of a book is its number."""
    lengths = np.random.default_rng(0).lognormal(11.5, 0.5, BOOKS).astype(int)
    with IndexedWriter(prefix, "uint16") as writer:
        writer.add_documents(np.repeat(np.arange(BOOKS), lengths), lengths)


def open_loader(rows, *overrides):
    sizes = [
        f"dataloader.global_batch_size={rows}",
        f"dataloader.micro_batch_size={rows}",
        f"packing.seq_len={SEQ_LEN}",
    ]
    return hp.build_dataloader(hp.compose_config([*overrides, *sizes]))


def compare_books(folder):
    print(f"{BOOKS} books at 24 rows of {SEQ_LEN:,}: the median of the documents in a step")
    theirs = megatron_dataset([f"{folder}/books"], None, folder, seq_len=SEQ_LEN)
    steps = ([theirs[row]["tokens"] for row in range(first, first + 24)] for first in range(0, len(theirs) - 23, 24))
    print(f"  {'GPTDataset':<12}{np.median([len(np.unique(np.concatenate(step))) for step in steps]):4.0f}")
    with open_loader(24, f"data.path={folder}/books") as loader:
        counts = [len(batch["input_ids"][batch["input_ids"] >= 0].unique()) for batch in loader]
    print(f"  {'ours':<12}{np.median(counts):4.0f}   padding {_padding(loader):.2%}")


def compare_shares(folder):
    print("The books as 5% of a blend, at 256 rows: an epoch's steps, by the books' share of their tokens")
    sources = (
        f"{{books:{{type:indexed,path:{folder}/books,weight:5}},web:{{type:indexed,path:{folder}/web,weight:95}}}}"
    )
    blend = "data=blend", f"+data.sources={sources}", "data.stopping_strategy=first_exhausted"
    with open_loader(256, *blend) as loader:
        seen = np.array([[0, 0], *(list(loader.tokens_seen.values()) for _ in loader)])
    tokens = np.diff(seen, axis=0)
    shares = tokens[:, 0] / tokens.sum(axis=1)
    within = f"{np.mean(abs(shares - 0.05) <= 0.01):.1%} of {len(shares)} within a point"
    print(f"  {within}, {shares.min():.1%} to {shares.max():.1%}   padding {_padding(loader):.2%}")


def follow_books():
    print("1,000 books of 4,096 to 8,192 tokens as half of a blend, at 128 rows of 256")
    books = "books:{type:dummy,num_samples:1000,min_length:4096,max_length:8192,weight:1}"
    web = "web:{type:dummy,num_samples:48000,min_length:1,max_length:256,weight:1}"
    overrides = ["data=blend", f"+data.sources={{{books},{web}}}", "packing.seq_len=256"]
    overrides += ["dataloader.global_batch_size=128", "data.stopping_strategy=all_exhausted_without_replacement"]

    def pieces(*more):
        """Each piece of a book: its row's length, its book's length, its start and its stop."""
        with hp.build_dataloader(hp.compose_config([*overrides, *more])) as loader:
            found = []
            for block in loader.schedule.blocks(loader.cursor, loader.source):
                bins, is_book = block.bins, block.bins.indices < 2**40
                lengths = loader.source.source(0).metadata(bins.indices[is_book]).tokens
                found.append([np.full_like(lengths, block.seq_len), lengths, bins.starts[is_book], bins.stops[is_book]])
        return np.concatenate(found, axis=1)

    _, lengths, starts, stops = pieces()
    tokens = stops - starts
    quarters = 4 * (tokens.cumsum() - tokens) // tokens.sum()
    places = np.bincount(quarters, (starts + stops) / 2 / lengths * tokens) / np.bincount(quarters, tokens)
    print(f"  a token's mean place in its book, by quarter of the pass: {', '.join(f'{each:.3f}' for each in places)}")
    seq_lens, _, starts, stops = pieces("phases=[{start:6100000,seq_len:4096,global_batch_size:8}]")
    tokens = (stops - starts)[seq_lens == 4096]
    print(f"  rows of 4,096 from halfway: book tokens in full rows: {tokens[tokens == 4096].sum() / tokens.sum():.1%}")


def time_plan(folder, documents):
    """Every source reads the same pair, which spares the disk; each is still opened and measured apart."""
    tokens = write_corpus(f"{folder}/large", documents, with_tokens=False)
    sources = ",".join(
        f"s{n}:{{type:indexed,path:{folder}/large,weight:{n + 1},max_passes:{'null' if n % 3 else 4}}}"
        for n in range(SOURCES)
    )
    phases = "[{start:1e11,global_batch_size:2048},{start:3.8e12,seq_len:32768,global_batch_size:256,weights:{s1:99}}]"
    overrides = ["task=plan", "data=blend", f"+data.sources={{{sources}}}", f"phases={phases}", "train.max_tokens=4e12"]
    overrides += [
        "packing.seq_len=4096",
        "dataloader.global_batch_size=1024",
        "task.dp_size=256",
        "data.allow_overlap=true",
    ]
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        run = run_job(hp.compose_config(overrides), Path(folder, "plan"))["run"]
    print(
        f"task=plan for {run['tokens'] / 1e12:.1f}T tokens in {run['steps']:,} steps, over {SOURCES} sources of ",
        end="",
    )
    print(f"{tokens / 1e9:.1f}B: {time.process_time() - started:.1f} s of CPU")


def _padding(loader):
    return loader.stats.padding / (loader.stats.padding + loader.stats.tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, for the plan")
    is_quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        write_books(f"{folder}/books")
        write_corpus(f"{folder}/web", 400_000, with_tokens=False)
        compare_books(folder)
        compare_shares(folder)
        follow_books()
        time_plan(folder, 2_000_000 if is_quick else 20_000_000)


if __name__ == "__main__":
    main()
