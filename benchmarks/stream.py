"""data=stream against bare `encode_batch_fast` and `datasets` streaming, and what it costs as the corpus grows.

`datasets` shuffles and tokenises but packs nothing. Imports and loading the tokenizer are left out on every side.
Our time starts with opening the dataset, so it holds loading and proving fastokens. The text does not repeat.
"""

import argparse
import multiprocessing
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet
import torch
from prepare import bare, clock, distinct_lines, write_corpus, write_lines
from resume import alone, measure

import hyper_parallel as hp
from hyper_parallel.data.text import build_tokenizer

SHARDS = 4


def stream_config(path, tokenizer, workers):
    overrides = ["data=stream", f"data.path={path}", f"tokenizer.name={tokenizer}", f"dataloader.num_workers={workers}"]
    return hp.compose_config([*overrides, "packing.seq_len=4096", "dataloader.micro_batch_size=8"])


def open_stream(path, tokenizer):
    return hp.build_dataloader(stream_config(path, tokenizer, 0))


def bare_tokenizer(folder, tokenizer, _):
    loaded = build_tokenizer(tokenizer)
    return tuple(map(sum, zip(*(bare(loaded, path, None) for path in sorted(folder.iterdir())), strict=True)))


def ours(folder, tokenizer, workers):
    config, loaded = stream_config(folder, tokenizer, workers), build_tokenizer(tokenizer)
    started = clock()
    with hp.build_dataloader(config, tokenizer=loaded) as loader:
        tokens = sum(int(batch["packing_length"].sum()) for batch in loader)
    return tokens, *clock() - started


def datasets_streaming(folder, tokenizer, workers):
    import datasets

    encode = partial(build_tokenizer(tokenizer), add_special_tokens=False, return_attention_mask=False, verbose=False)
    rows = datasets.load_dataset("json", data_files=sorted(map(str, folder.iterdir())), split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=4096).map(encode, input_columns="text", remove_columns="text", batched=True)
    started = clock()
    loader = torch.utils.data.DataLoader(rows, 64, num_workers=workers, collate_fn=join_rows)
    return sum(len(ids) + count for ids, count in loader), *clock() - started


def with_usual_workers(function, *arguments):
    """A spawned process would spawn its workers too, and each would import torch and transformers on the clock."""
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    return function(*arguments)


def join_rows(rows):
    return torch.tensor([token for row in rows for token in row["input_ids"]]), len(rows)


def first_batches(loader, state):
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    return next(batches), batches


def start_cost(small, path, tokenizer, state):
    """The dataset is opened beforehand, with the tokenizer; finding its blocks and fingerprint is timed."""
    return measure(
        partial(list, open_stream(small, tokenizer)), partial(first_batches, open_stream(path, tokenizer), state)
    )


def late_state(path, tokenizer):
    """A state from 90% of the corpus, and the peak memory of reading that far."""
    with open_stream(path, tokenizer) as loader:
        states = []

        def read():
            for _ in islice(loader, 0, None, 3):
                states.append(loader.state_dict())

        _, memory = measure(partial(next, iter(open_stream(path, tokenizer))), read)
    return states[len(states) * 9 // 10], memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="throughput on a quarter of the size")
    parser.add_argument("--text", help="a JSONL file with a text column; by default the installed packages' source")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--alone", action="store_true", help="leave datasets out")
    parser.add_argument("--growth", action="store_true", help="time to start and to resume, and memory, at 1x and 10x")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.growth:
            growth(Path(name), options.text, options.tokenizer)
        else:
            throughput(Path(name), options.text, options.tokenizer, 15 if options.quick else 60, options.alone)


def throughput(folder, text, tokenizer, megabytes, is_alone):
    lines = distinct_lines(text)
    paths = [write_lines(folder / f"{shard}.jsonl", lines, megabytes / SHARDS) for shard in range(SHARDS)]
    size = sum(path.stat().st_size for path in paths)
    for path in paths:
        if not path.stat().st_size:
            path.unlink()
    runs = {"encode_batch_fast": (bare_tokenizer, 0)}
    for workers in (0, 2):
        runs[f"data=stream, {workers} workers"] = ours, workers
        if not is_alone:
            runs[f"datasets, {workers} workers"] = datasets_streaming, workers
    print(f"{size / 1e6:.0f} MB; target: 200% of the bare tokenizer's speed, with two workers")
    print(f"{'':26}{'tokens':>12}{'a second':>12}{'of bare':>8}{'a CPU second':>14}{'of bare':>8}")
    rates = []
    for name, (function, workers) in runs.items():
        tokens, *seconds = alone(with_usual_workers, function, folder, tokenizer, workers)
        rates.append(tokens / np.array(seconds))
        rate, share = rates[-1], rates[-1] / rates[0]
        print(f"{name:<26}{tokens:12,}{rate[0]:12,.0f}{share[0]:8.0%}{rate[1]:14,.0f}{share[1]:8.0%}", flush=True)


def growth(folder, text, tokenizer):
    """The smaller corpus holds two windows, since one window trains while the next is read."""
    small = write_corpus(folder / "small.jsonl", text, 0.2)
    print(f"{'':<22}{'first batch':>12}{'resume at 90%':>15}{'peak memory':>13}")
    for megabytes in (20, 200):
        lines = write_corpus(folder / "corpus.jsonl", text, megabytes)
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), folder / "corpus.parquet", row_group_size=1000)
        for path in (lines, folder / "corpus.parquet"):
            state, memory = alone(late_state, path, tokenizer)
            first, resumed = (alone(start_cost, small, path, tokenizer, each)[0] for each in (None, state))
            print(f"{path.suffix:<10}{megabytes:>8g} MB {first:10.2f} s{resumed:13.2f} s{memory / 1e6:10.0f} MB")


if __name__ == "__main__":
    main()
