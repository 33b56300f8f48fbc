"""Range mode over s3:// and msc://: bytes fetched against bytes used, and speed against one range after another.

The server runs on loopback and adds a delay to each request. moto answers everything but the .bin's ranges, which are
cut from the file: moto copies the whole object for each one, so its own speed would be measured (see --moto-ranges).
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np

import hyper_parallel as hp
from hyper_parallel.data.indexed import IndexedWriter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.object_store import Store

SEQ_LEN = 4096
SAMPLES_A_READ = 128


def byte_range(header):
    first, last = map(int, re.findall(r"\d+", header))
    return first, last + 1


def serve(folder, delay, moto_ranges, pipe):
    """In a process of its own. It answers each message with the .bin's ranges that were asked for since the last."""
    store = Store()
    url, content = store.upload(folder), Path(folder, "web.bin").read_bytes()
    proxy, to_moto = store.proxy, store.proxy.forward
    etag = to_moto("HEAD", f"/{url.removeprefix('s3://')}/web.bin", {}, b"")[1]["etag"]

    def forward(method, path, headers, body):
        if moto_ranges or not path.endswith(".bin") or "Range" not in headers:
            return to_moto(method, path, headers, body)
        start, stop = byte_range(headers["Range"])
        reply = {"etag": etag, "content-length": str(stop - start)}
        return 206, reply | {"content-range": f"bytes {start}-{stop - 1}/{len(content)}"}, content[start:stop]

    proxy.forward, proxy.delay = forward, delay
    pipe.send((store.environment, {protocol: f"{store.spell(url, protocol)}/web" for protocol in ("s3", "msc")}))
    while pipe.recv():
        pipe.send([byte_range(request.range) for request in proxy.gets(".bin")])
        proxy.requests.clear()


def measure(data, prefix, reads, cache, pipe):
    def ranges_since():
        pipe.send(True)
        return pipe.recv()

    overrides = [f"data={data}", f"data.path={prefix}", f"packing.seq_len={SEQ_LEN}", f"cache_dir={cache}"]
    # With no thread reading ahead, every byte that was fetched belongs to a batch that was counted.
    overrides += ["dataloader.global_batch_size=32", "dataloader.use_background_prefetcher=false"]
    ranges_since()
    with hp.build_dataloader(hp.compose_config(overrides)) as loader:
        batches = (int(batch["packing_length"].sum()) for batch in loader)
        early = sum(islice(batches, SAMPLES_A_READ))  # loads compiled code and opens connections
        opening = ranges_since()
        start, cpu_start = time.perf_counter(), time.process_time()
        tokens = sum(islice(batches, reads * SAMPLES_A_READ))
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    ranges = ranges_since()
    fetched = sum(stop - start for start, stop in opening + ranges) / (2 * (early + tokens))

    # The same client on the same ranges, already merged; a sample of them, since each takes as long as the next.
    system, path = fsspec.url_to_fs(f"{prefix}.bin")
    system.cat_file(path, start=0, end=1)
    start = time.perf_counter()
    for first, stop in ranges[:60]:
        system.cat_file(path, start=first, end=stop)
    in_turn = (time.perf_counter() - start) * len(ranges) / len(ranges[:60])
    return fetched, len(ranges) / tokens * 1e6, cpu / len(ranges) * 1e3, tokens / in_turn, tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller corpus, and fewer reads")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--moto-ranges", action="store_true", help="let moto serve the ranges too")
    arguments = parser.parse_args()
    documents, reads = (4000, 2) if arguments.quick else (50_000, 4)
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        lengths = (random.lognormal(6.5, 0.9, documents) + 2).astype(np.int64)
        with IndexedWriter(f"{folder}/corpus/web", np.uint16) as writer:
            writer.add_documents(random.integers(0, 50_000, lengths.sum(), np.uint16), lengths)
        pipe, theirs = multiprocessing.Pipe()
        settings = f"{folder}/corpus", arguments.delay, arguments.moto_ranges, theirs
        server = multiprocessing.get_context("fork").Process(target=serve, args=settings, daemon=True)
        server.start()
        theirs.close()
        environment, prefixes = pipe.recv()
        for name, value in environment.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

        print(f"{2 * lengths.sum() / 1e6:.0f} MB of tokens, {arguments.delay * 1000:g} ms added to each request.")
        print("Targets: fetched/used 1.5 or less; 10x or more the tokens/s of one range after another.")
        costs = f"{'fetched/used':>13}{'GETs/M tokens':>15}{'CPU ms/GET':>12}"
        print(f"{'':20}{costs}{'in turn':>10}{'range mode':>12}{'ratio':>8}")
        for protocol, prefix in prefixes.items():
            for data in ("indexed", "gpt"):
                fetched, gets, cpu, in_turn, ours = measure(data, prefix, reads, f"{folder}/cache", pipe)
                name = f"{protocol}:// data={data}"
                costs = f"{fetched:13.2f}{gets:15.0f}{cpu:12.1f}"
                print(f"{name:20}{costs}{in_turn:10,.0f}{ours:12,.0f}{ours / in_turn:7.1f}x")
        pipe.send(False)
        server.join()


if __name__ == "__main__":
    main()
