"""task=prepare against bare `encode_batch_fast` and `datasets.map` on the same text and cores, and its peak memory.

Times are of the work alone: imports and loading the tokenizer are left out on every side.
"""

import argparse
import gzip
import json
import multiprocessing
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import psutil

from hyper_parallel.data.demo import demo_text, demo_tokenizer
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.inputs import FileInput
from hyper_parallel.data.prepare.pool import core_count
from hyper_parallel.data.text import build_text_transform, build_tokenizer

BATCH = 1000


def write_corpus(path, source, megabytes):
    lines, size = cycle(Path(source).read_bytes().splitlines(keepends=True)), 0
    with gzip.open(path, "wb", compresslevel=1) if path.suffix == ".gz" else open(path, "wb") as file:
        while size < megabytes * 1e6:
            size += file.write(next(lines))
    return path


def bare(tokenizer, path, _):
    """The texts are already in memory, and the ids are thrown away. One end token a text is added to the count."""
    texts = iter([json.loads(line)["text"] for line in path.read_bytes().splitlines()])
    started, tokens = time.perf_counter(), 0
    while batch := list(islice(texts, BATCH)):
        tokens += sum(map(len, tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
        tokens += len(batch)
    return tokens, time.perf_counter() - started


def prepare(tokenizer, path, output):
    started = time.perf_counter()
    transform = build_text_transform("text", tokenizer=tokenizer)
    source = FileInput(RecordFiles(path, columns=transform.columns))
    manifest = Preparation(source, transform, vocab_size=len(tokenizer)).write(str(output))
    return manifest.totals()["tokens"], time.perf_counter() - started


def datasets_map(tokenizer, path, output):
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    started = time.perf_counter()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(output))
    rows = rows.map(lambda batch: tokenizer(batch["text"], **options), batched=True, remove_columns="text")
    seconds = time.perf_counter() - started
    return pc.sum(pc.list_value_length(rows.data["input_ids"])).as_py() + len(rows), seconds


def peak_memory(tokenizer, path, output):
    """The most that this process and its workers held together; a page that they share counts once."""
    peak, finished = 0, threading.Event()

    def watch():
        nonlocal peak
        while not finished.wait(0.2):
            try:
                family = [psutil.Process(), *psutil.Process().children()]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            except psutil.Error:  # a worker ended between the two calls
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    prepare(tokenizer, path, output)
    finished.set()
    watcher.join()
    return peak


def measure(function, path, output):
    """In a process of its own, so that no side inherits another's threads, word cache or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result = pool.submit(run, function, path, output).result()
    shutil.rmtree(output, ignore_errors=True)
    return result


def run(function, path, output):
    return function(TOKENIZER, path, output)


def main():
    global TOKENIZER
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="a hub name or a folder; the demo tokenizer by default")
    parser.add_argument("--text", help="a JSONL file with a text column, repeated to size; the demo text by default")
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=2, help="the best run of each side counts")
    parser.add_argument("--folder", type=Path, help="keep the generated input here")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    megabytes, repeats = (5, 1) if args.quick else (args.megabytes, args.repeats)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        source, output = args.text or demo_text(folder), Path(temporary, "output")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            TOKENIZER = build_tokenizer(args.tokenizer or pool.submit(demo_tokenizer, folder).result())
        corpus = write_corpus(folder / "corpus.jsonl", source, megabytes)

        sides = {"encode_batch_fast": bare, "task=prepare": prepare, "datasets.map": datasets_map}
        runs = [{name: measure(side, corpus, output) for name, side in sides.items()} for _ in range(repeats)]
        speeds = {name: max(run[name][0] / run[name][1] for run in runs) for name in sides}
        print(f"{megabytes:g} MB of text on {core_count()} cores")
        print(f"{'':20}{'tokens':>12}{'tokens/s':>12}{'of bare':>9}")
        for name, speed in speeds.items():
            target = "  target: 85% or more" if name == "task=prepare" else ""
            print(f"{name:20}{runs[0][name][0]:12,}{speed:12,.0f}{speed / speeds['encode_batch_fast']:9.0%}{target}")

        sizes = megabytes / 3, 10 * megabytes / 3
        small, large = (
            measure(peak_memory, write_corpus(folder / "one.jsonl.gz", source, size), output) for size in sizes
        )
        print(
            f"Peak memory on one gzip file: {small / 1e6:.0f} MB for {sizes[0]:.0f} MB of text, "
            f"{large / 1e6:.0f} MB for {sizes[1]:.0f} MB: {large / small:.2f}x  target: flat"
        )


if __name__ == "__main__":
    main()
