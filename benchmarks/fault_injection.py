"""The faults of `fault_drill.py --faults`, on a blend of gzip shards, a cached corpus and a store on loopback.

Ranks run the real command line, and are forked from this process, which has already imported and compiled everything.
"""

import contextlib
import gzip
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hyper_parallel as hp
from hyper_parallel.tasks import cli
from hyper_parallel.trainer.checkpoint import Checkpoint, list_checkpoints

FORK = multiprocessing.get_context("fork")
CONF = Path(__file__).resolve().parents[1] / "conf"
PATIENCE, FROZEN_SECONDS = 300, 8


class RangeHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        content = self.server.content
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_rank(options, rank, ranks, port, pipe):
    for stream in (1, 2):
        os.dup2(pipe, stream)
    place = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items() if ranks > 1}, GLOO_SOCKET_IFNAME="lo")
    sys.argv[1:] = options
    cli.main(str(CONF))


class FaultyRun:
    # The last costs seconds of waiting, so it comes once.
    KINDS = ("damaged shard", "purged cache", "full disk", "stopped store", "killed rank", "frozen rank")

    def __init__(self, folder, chance, vocabulary):
        self.chance, self.port, self.ranks, self.store = chance, free_port(), [], None

        def records(count):
            spans = [(chance.randrange(vocabulary), int(chance.lognormvariate(3, 0.7)) + 2) for _ in range(count)]
            lines = (json.dumps({"input_ids": [(first + at) % vocabulary for at in range(n)]}) for first, n in spans)
            return "".join(f"{line}\n" for line in lines).encode()

        self.shards = [folder / f"shard-{number}.jsonl.gz" for number in range(3)]
        for shard in self.shards:
            shard.write_bytes(gzip.compress(records(15)))
        (folder / "cached.jsonl").write_bytes(records(50))
        self.content, self.url = records(45), f"http://127.0.0.1:{self.port}/web.jsonl"
        sources = {"shards": f"{folder}/shard-*", "web": self.url}
        self.options = ["data=blend", f"+data.sources.cached={{type:text,path:'{folder}/cached.jsonl',weight:1}}"]
        for name, path in sources.items():
            self.options.append(f"+data.sources.{name}={{type:stream,kind:identity,path:'{path}',weight:1}}")
        self.options += ["packing.seq_len=64", "packing.window=30", "dataloader.global_batch_size=12", "model=none"]
        self.options += ["train.save_every=5", "train.hash_rows=true", "storage.retries=1", "storage.backoff=0"]
        self.warm_up = [*self.options, f"cache_dir='{folder}/warm-cache'", "dataloader.use_background_prefetcher=false"]

    def __enter__(self):
        import torch._dynamo  # noqa: F401  (any optimizer imports it)

        import hyper_parallel.tasks.train  # noqa: F401

        self.start_store()
        with hp.build_dataloader(hp.compose_config(self.warm_up)) as loader:
            for batch in loader:
                loader.get_batch(batch)
        return self

    def __exit__(self, *_):
        self.kill([*self.ranks, self.store])

    @staticmethod
    def kill(processes):
        for process in processes:
            process.kill()
            process.join()

    def start_store(self):
        with ThreadingHTTPServer(("127.0.0.1", self.port), RangeHandler) as server:
            server.content = self.content
            self.store = FORK.Process(target=server.serve_forever)
            self.store.start()

    def start(self, run, ranks, *options):
        self.output, pipe = os.pipe()  # not a file, which a full disk would silence
        os.set_blocking(self.output, False)
        port, self.said = free_port(), b""
        arguments = [([*run.options, *options], rank, ranks, port, pipe) for rank in range(ranks)]
        self.ranks = [FORK.Process(target=run_rank, args=each) for each in arguments]
        for process in self.ranks:
            process.start()
        os.close(pipe)

    def wait(self, condition):
        """Until it holds, or every rank has ended. Returns all that they have said."""
        deadline = time.monotonic() + PATIENCE
        while True:
            is_over = condition() or not any(process.is_alive() for process in self.ranks)
            with contextlib.suppress(BlockingIOError):
                self.said += os.read(self.output, 1 << 20)
            if is_over:
                return self.said.decode()
            self.expect(time.monotonic() < deadline, "it hung")
            time.sleep(0.01)

    def expect(self, holds, problem):
        if not holds:
            sys.exit(f"The drill failed: {problem}.\n{self.said.decode()}")

    def finish(self, run, ranks, steps):
        self.start(run, ranks, f"train.max_steps={steps}")
        self.wait(lambda: False)
        os.close(self.output)
        self.expect(not any(process.exitcode for process in self.ranks), "a run with no fault failed")

    def suffer(self, run, ranks, kind):
        """Start the run, break it a few steps on, see that it ends as it should, and mend the fault."""
        metrics = run.folder / "metrics.jsonl"

        def steps():
            return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

        goal, victim = steps() + self.chance.randint(1, 4), self.chance.randrange(ranks)
        timeout = FROZEN_SECONDS if kind == "frozen rank" else PATIENCE
        self.start(run, ranks, "train.max_steps=1000000", f"dataloader.exchange_timeout={timeout}")
        self.wait(lambda: steps() >= goal)
        self.expect(all(process.is_alive() for process in self.ranks), "the run ended before its fault")
        outcome = getattr(self, kind.replace(" ", "_"))(run, self.ranks[victim])
        self.kill(self.ranks)
        os.close(self.output)
        saved = [Checkpoint.read(path).step for path in list_checkpoints(run.folder)] or [0]
        if kind in ("damaged shard", "stopped store"):
            self.expect(saved[-1] == steps(), f"it trained {steps()} steps and saved {saved[-1]}")
        return f"ended after step {steps()}, saved {saved[-1]}{outcome or ''}"

    def ends_naming(self, name):
        said = self.wait(lambda: False)
        errors = [line for line in said.splitlines() if line.startswith("Error: ")]
        self.expect(any(str(name) in line for line in errors), f"no error names {name}")
        self.expect(all(process.exitcode for process in self.ranks), "a rank ended as if all were well")

    def damaged_shard(self, run, victim):
        shard = self.chance.choice(self.shards)
        whole = shard.read_bytes()
        os.truncate(shard, self.chance.randrange(len(whole)))
        self.ends_naming(shard)
        shard.write_bytes(whole)

    def purged_cache(self, run, victim):
        """A running job keeps its mappings, so it is the next one that meets the purge."""
        pattern = self.chance.choice(("*.bin", "*.idx", "*.json", "*", None))
        for file in list(run.cache.rglob(pattern)) if pattern else ():
            if file.is_file():
                file.unlink()
        if pattern is None:
            shutil.rmtree(run.cache)
        goal = len(run.metrics()) + 3
        self.wait(lambda: len(run.metrics()) >= goal)
        return f", without {pattern or 'the whole folder'}"

    def full_disk(self, run, victim):
        """Only for rank 0, which writes: no file may grow much past the metrics. That or a checkpoint fails."""
        size = (run.folder / "metrics.jsonl").stat().st_size + self.chance.choice((10, 3000))
        resource.prlimit(self.ranks[0].pid, resource.RLIMIT_FSIZE, (size, size))
        self.ends_naming(run.folder)

    def stopped_store(self, run, victim):
        self.kill([self.store])
        self.ends_naming(self.url)
        self.start_store()

    def killed_rank(self, run, victim):
        victim.kill()
        self.wait(lambda: False)

    def frozen_rank(self, run, victim):
        os.kill(victim.pid, signal.SIGSTOP)
        began = time.monotonic()
        said = self.wait(lambda: not any(process.is_alive() for process in self.ranks if process is not victim))
        waited = time.monotonic() - began
        self.expect("exchange_timeout" in said and waited < 5 * FROZEN_SECONDS, f"the others waited {waited:.0f} s")
        return f"; rank {self.ranks.index(victim)} has not answered, and the others left in {waited:.0f} s"
