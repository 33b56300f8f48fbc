"""task=prepare against bare `encode_batch_fast`, `datasets.map` and datatrove on the same text, and its peak memory.

The text does not repeat, since tokenizers cache words. Imports and loading the tokenizer are left out on every side;
hashing it, and loading and proving fastokens, count against task=prepare. CPU time includes that of workers.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import resource
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from hyper_parallel.data.environment import core_count
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.fastokens_switch import SWITCH
from hyper_parallel.data.prepare.inputs import FileInput
from hyper_parallel.data.text import build_text_transform, build_tokenizer
from hyper_parallel.data.vocabulary import Vocabulary

BATCH, RECORD_CHARACTERS = 1000, 2500


def installed_text():
    """JSON lines of about a web page's size, from the installed packages' source. No line of it comes twice."""
    seen, text = set(), ""
    for path in sorted(Path(find_spec("torch").origin).parents[1].rglob("*.py")):
        for line in path.read_text(errors="replace").splitlines(keepends=True):
            if (key := hash(line.strip())) not in seen:
                seen.add(key)
                text += line
            if len(text) >= RECORD_CHARACTERS:
                yield json.dumps({"text": text}).encode() + b"\n"
                text = ""


def distinct_lines(source):
    return iter(Path(source).read_bytes().splitlines(keepends=True)) if source else installed_text()


def write_lines(path, lines, megabytes):
    size = 0
    with gzip.open(path, "wb", compresslevel=1) if path.suffix == ".gz" else open(path, "wb") as file:
        while size < megabytes * 1e6 and (line := next(lines, None)):
            size += file.write(line)
    return path


def write_corpus(path, source, megabytes):
    """`source`, repeated to size."""
    return write_lines(path, cycle(distinct_lines(source)), megabytes)


def clock():
    """Seconds, and the CPU seconds of this process and of the workers that have ended."""
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return np.array([time.perf_counter(), sum(each.ru_utime + each.ru_stime for each in used)])


def bare(tokenizer, path, _):
    """The texts are already in memory, and the ids are thrown away. One end token a text is added to the count."""
    texts = iter([json.loads(line)["text"] for line in path.read_bytes().splitlines()])
    started, tokens = clock(), 0
    while batch := list(islice(texts, BATCH)):
        tokens += sum(map(len, tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
        tokens += len(batch)
    return tokens, *clock() - started


def prepare(tokenizer, path, output):
    started = clock()
    transform, vocabulary = build_text_transform("text", tokenizer=tokenizer), Vocabulary.of_tokenizer(tokenizer)
    source = FileInput(RecordFiles(path, columns=transform.columns))
    preparation = Preparation(source, transform, vocab_size=vocabulary.size, vocab_fingerprint=vocabulary.fingerprint)
    return preparation.write(str(output)).totals()["tokens"], *clock() - started


def datasets_map(tokenizer, path, output):
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    started = clock()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(output))
    rows = rows.map(lambda batch: tokenizer(batch["text"], **options), batched=True, remove_columns="text")
    taken = clock() - started
    return pc.sum(pc.list_value_length(rows.data["input_ids"])).as_py() + len(rows), *taken


def datatrove(tokenizer, path, output):
    """Its reader and tokenizer as one task, with no shuffle."""
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from datatrove.utils.logging import logger

    logger.remove()
    tokenizer.save_pretrained(output)
    options = {"eos_token": tokenizer.eos_token, "shuffle_documents": False, "batch_size": BATCH}
    step = DocumentTokenizer(str(output / "tokens"), str(output / "tokenizer.json"), **options)
    width = step.token_size  # which loads its tokenizer
    started = clock()
    step.run(JsonlReader(str(path.parent), glob_pattern=path.name).run())
    return sum(file.stat().st_size for file in output.glob("tokens/*.ds")) // width, *clock() - started


def under(variables, function, *arguments):
    os.environ.update(variables)
    return function(*arguments)


SIDES = {
    "bare": bare,
    "bare, one thread": partial(under, {"TOKENIZERS_PARALLELISM": "false"}, bare),
    "task=prepare": prepare,
    "without fastokens": partial(under, {SWITCH: "0"}, prepare),
    "datasets.map": datasets_map,
    "datatrove": datatrove,
}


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


def speed(corpus, output, sides, repeats):
    runs = np.array([[measure(SIDES[name], corpus, output) for name in sides] for _ in range(repeats)])
    # Each is held against the bare tokenizer at its best: its threads save time, and cost CPU time.
    rates = (runs[..., :1] / runs[..., 1:]).max(axis=0)
    best = rates[[name.startswith("bare") for name in sides]].max(axis=0)
    print(f"{corpus.stat().st_size / 1e6:.0f} MB of text on {core_count()} cores; target: 4x in CPU time")
    print(f"{'':20}{'tokens':>12}{'a second':>12}{'x bare':>8}{'a CPU second':>14}{'x bare':>8}")
    for name, tokens, rate, ratio in zip(sides, runs[0, :, 0], rates, rates / best, strict=True):
        print(f"{name:20}{tokens:12,.0f}{rate[0]:12,.0f}{ratio[0]:8.2f}{rate[1]:14,.0f}{ratio[1]:8.2f}")


def memory(corpus, output, megabytes):
    sizes, path = (megabytes / 3, 10 * megabytes / 3), corpus.with_name("one.jsonl.gz")
    small, large = (measure(peak_memory, write_corpus(path, corpus, size), output) for size in sizes)
    print(
        f"Peak memory on one gzip file: {small / 1e6:.0f} MB for {sizes[0]:.0f} MB of text, "
        f"{large / 1e6:.0f} MB for {sizes[1]:.0f} MB: {large / small:.2f}x  target: flat"
    )


def main():
    global TOKENIZER
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--text", help="a JSONL file with a text column; by default the installed packages' source")
    parser.add_argument("--megabytes", type=float, default=60, help="at most this much of it")
    parser.add_argument("--repeats", type=int, default=1, help="the best run of each side counts")
    parser.add_argument("--without", nargs="*", default=[], choices=[*list(SIDES)[1:], "memory"], help="left out")
    parser.add_argument("--folder", type=Path, help="keep the generated input here")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    megabytes, repeats = (5, 1) if args.quick else (args.megabytes, args.repeats)
    left_out = [*args.without, *["datatrove"] * (not find_spec("datatrove"))]
    TOKENIZER = build_tokenizer(args.tokenizer)
    with tempfile.TemporaryDirectory() as temporary:
        folder, output = args.folder or Path(temporary), Path(temporary, "output")
        folder.mkdir(parents=True, exist_ok=True)
        corpus = write_lines(folder / "corpus.jsonl", distinct_lines(args.text), megabytes)
        speed(corpus, output, [name for name in SIDES if name not in left_out], repeats)
        if "memory" not in left_out:
            memory(corpus, output, megabytes)


if __name__ == "__main__":
    main()
