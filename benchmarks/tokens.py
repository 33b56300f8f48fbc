"""Other tools' token files against our own pairs: tokens a CPU second, over an epoch in batches of 8 x 4096.

The first epoch starts from an empty cache, so it includes making the index. Each is beside a pair of the same width.
"""

import argparse
import gzip
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from loader import ROWS, drain_ours
from peer import EOD, SEQ_LEN, best_seconds, write_corpus

import hyper_parallel as hp
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter


def write_formats(folder, documents):
    """Each format's file, its options and its peer. Gives the token count too."""
    count = write_corpus(f"{folder}/uint16", documents, with_tokens=True)
    tokens = np.fromfile(folder / "uint16.bin", np.uint16)
    lengths = IndexedDataset(folder / "uint16").index_files[0].lengths
    ends = np.cumsum(lengths, dtype=np.int64)
    with IndexedWriter(folder / "int32", "int32") as writer:
        for part in np.array_split(np.arange(documents), 64):
            writer.add_documents(tokens[ends[part[0]] - lengths[part[0]] : ends[part[-1]]], lengths[part])
    for name in ("datatrove.ds", "nanogpt.bin"):
        (folder / name).hardlink_to(folder / "uint16.bin")
    ends.tofile(folder / "datatrove.ds.index")
    (folder / "dolma.npy").hardlink_to(folder / "int32.bin")
    with gzip.open(folder / "dolma.csv.gz", "wt", compresslevel=1) as file:
        rows = enumerate(zip(ends - lengths, ends, strict=True))
        file.writelines(f"{start},{end},{row:040x},corpus/part-0000.json.gz,{row}\n" for row, (start, end) in rows)
    with open(folder / "llmc.bin", "wb") as file:
        file.writelines([np.pad(np.array([20240520, 1, count], "<i4"), (0, 253)).data, tokens.data])
    np.save(folder / "numpy.npy", tokens)
    eod = f"data.eod_id={EOD}"
    return count, {
        "datatrove.ds": ([], "uint16"),
        "dolma.npy": ([], "int32"),
        "llmc.bin": ([eod], "uint16"),
        "nanogpt.bin": ([eod, "data.token_dtype=uint16"], "uint16"),
        "numpy.npy": ([eod], "uint16"),
    }


def drain_anew(cfg, tokens):
    shutil.rmtree(cfg.cache_dir, ignore_errors=True)
    drain_ours(cfg, tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    documents = 30_000 if parser.parse_args().quick else 300_000
    with tempfile.TemporaryDirectory() as folder:
        tokens, formats = write_formats(Path(folder), documents)
        shared = [f"cache_dir={folder}/cache", f"packing.seq_len={SEQ_LEN}", f"dataloader.micro_batch_size={ROWS}"]
        print(f"{documents:,} documents, {tokens / 1e6:.0f}M tokens; target: at least 80%")
        for name, (options, peer) in formats.items():
            theirs = hp.compose_config([*shared, f"data.path={folder}/{name}", *options])
            ours = hp.compose_config([*shared, f"data.path={folder}/{peer}"])
            runs = [(drain_ours, ours), (drain_anew, theirs), (drain_ours, theirs)]
            own, first, later = best_seconds([partial(*run, tokens) for run in runs], 4, time.process_time)
            print(f"{name:<14}{tokens / later / 1e6:7.1f}M tokens/s{own / later:6.0%}; first epoch{own / first:6.0%}")


if __name__ == "__main__":
    main()
