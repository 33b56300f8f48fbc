"""Break a run again and again, resume it on 1, 2 or 3 ranks each time, and compare with an unbroken run.

--kills: SIGKILL the real command at random moments. Most of the time goes into starting Python anew.
--faults: damage and mend a shard, purge the cache, fill the disk, stop the store, and kill or freeze a rank.
The seed fixes the data, and each fault's kind, victim and step.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from fault_injection import FaultyRun
from safetensors.torch import load_file

from hyper_parallel.trainer.checkpoint import MODEL, list_checkpoints

HERE = Path(__file__).resolve().parent
MOMENTS = ("cache build", "checkpoint", "step", "start", "step", "checkpoint")
VOCABULARY, STEPS_PER_KILL, PATIENCE = 500, 8, 600


class Bigram(torch.nn.Module):
    """A model that spares each start the import of transformers."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))

    def forward(self, input_ids, **_):
        return self.layers(input_ids)


class Run:
    """One command, which continues its own work each time that it is started."""

    def __init__(self, folder, name, options):
        self.folder, self.cache, self.log = folder / name, folder / f"{name}-cache", folder / f"{name}.log"
        self.options = [*options, f"hydra.run.dir='{self.folder}'", f"cache_dir='{self.cache}'"]

    def start(self, ranks):
        command = [sys.executable, str(HERE.parent / "train.py"), *self.options, f"launcher.nproc={ranks}"]
        paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        with self.log.open("w") as log:
            return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | {"PYTHONPATH": paths})

    def finish(self, ranks):
        if self.start(ranks).wait(PATIENCE):
            sys.exit(f"The run failed:\n{self.log.read_text()}")

    def metrics(self):
        path = self.folder / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def is_building_cache(self):
        return any(self.cache.glob("*/.*.partial"))


def kill_once(run, ranks, moment, chance):
    """Start the run and kill it. Returns who was killed."""
    steps, delay, everyone, choice = chance.randint(1, 4), chance.random(), chance.random() < 0.5, chance.random()
    if moment == "cache build":
        shutil.rmtree(run.cache, ignore_errors=True)
    goal, started = len(run.metrics()) + steps, time.monotonic()
    has_come = {
        "start": lambda: time.monotonic() - started > 5 * delay,
        "cache build": run.is_building_cache,
        "step": lambda: len(run.metrics()) >= goal,
        "checkpoint": lambda: (run.folder / "checkpoints" / ".partial").exists() and len(run.metrics()) >= goal,
    }[moment]
    process = run.start(ranks)
    while not has_come():
        if process.poll() is not None or time.monotonic() - started > PATIENCE:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            sys.exit(f"The run ended or hung before its kill during a {moment}:\n{run.log.read_text()}")
        time.sleep(0.001)
    family = [process, *process.children(recursive=True)]
    if moment == "step":
        time.sleep(0.02 * delay)
    workers = [member for member in family if _is_rank(member)]
    if everyone or moment in ("cache build", "checkpoint"):
        victims, who = family[::-1], "every process"
    elif workers and choice < 0.5:
        victims, who = [workers[int(2 * choice * len(workers))]], "one rank"
    else:
        victims, who = [process], "the first process"
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    deadline = time.monotonic() + 60
    while survivors := [member for member in family if _is_alive(member)]:
        if time.monotonic() > deadline:
            for survivor in survivors:
                survivor.kill()
            sys.exit(f"{len(survivors)} processes outlived the kill of {who}.")
        time.sleep(0.05)
    process.wait()
    return who


def _is_rank(process):
    """A rank is a child of the launcher's fork server."""
    try:
        return "forkserver" in " ".join(process.parent().cmdline())
    except psutil.Error:
        return False


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def drill(folder, kills, seed, model):
    chance, corpus = random.Random(seed), folder / "corpus.jsonl"
    with corpus.open("w") as file:
        for _ in range(40 * kills + 200):
            first, length = chance.randrange(VOCABULARY), int(chance.lognormvariate(3, 0.9)) + 2
            print(json.dumps({"input_ids": [(first + place) % VOCABULARY for place in range(length)]}), file=file)
    options = ["data=text", f"data.path='{corpus}'", "packing.seq_len=64", "packing.window=100", f"seed={seed}"]
    options += ["dataloader.global_batch_size=12", f"train.max_steps={STEPS_PER_KILL * kills + 20}"]
    options += ["train.save_every=2", "train.hash_rows=true", f"model.vocab_size={VOCABULARY}"]
    if model == "bigram":
        options[-1:] = ["model=none", "model._target_=fault_drill.Bigram"]

    unbroken, broken, ranks = Run(folder, "unbroken", options), Run(folder, "broken", options), 2
    unbroken.finish(ranks)
    for number in range(kills):
        moment = MOMENTS[number] if number < len(MOMENTS) else chance.choice(MOMENTS)
        who = kill_once(broken, ranks, moment, chance)
        cut = ", inside a checkpoint" if (broken.folder / "checkpoints" / ".partial").exists() else ""
        print(
            f"kill {number + 1:2}: nproc={ranks}, at a {moment}, {who}, after step {len(broken.metrics())}{cut}",
            flush=True,
        )
        ranks = chance.choice((1, 2, 3))
    broken.finish(ranks)
    return compare(unbroken, broken)


def fault_drill(folder, faults, seed):
    chance = random.Random(seed)
    with FaultyRun(folder, chance, VOCABULARY) as job:
        options = [*job.options, f"seed={seed}", "model._target_=fault_drill.Bigram"]
        unbroken, broken = Run(folder, "unbroken", options), Run(folder, "broken", options)
        for number in range(faults):
            kind = job.KINDS[number] if number < len(job.KINDS) else chance.choice(job.KINDS[:-1])
            ranks = chance.choice((2, 3) if number < len(job.KINDS) else (1, 2, 3))
            print(f"fault {number + 1:2}: {ranks} ranks, {kind}: {job.suffer(broken, ranks, kind)}", flush=True)
        steps = len(broken.metrics()) + 5
        job.finish(broken, chance.choice((1, 2, 3)), steps)
        job.finish(unbroken, 1, steps)
    return compare(unbroken, broken)


def compare(unbroken, broken):
    """Returns the steps compared, those whose rows differ, and the largest differences in loss and in weights."""
    pairs = list(zip(unbroken.metrics(), broken.metrics(), strict=True))
    wrong = [
        one["step"] for one, other in pairs if (one["step"], one["row_hash"]) != (other["step"], other["row_hash"])
    ]
    weights = [load_file(list_checkpoints(run.folder)[-1] / MODEL) for run in (unbroken, broken)]
    weight_gap = max((weights[0][name] - weights[1][name]).abs().max().item() for name in weights[0])
    return len(pairs), wrong, max(abs(one["loss"] - other["loss"]) for one, other in pairs), weight_gap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--faults", type=int, help="this many faults in place of the kills, with the bigram model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=("tiny", "bigram"), default="tiny")
    parser.add_argument("--quick", action="store_true", help="3 kills, and the bigram model")
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the runs")
    args = parser.parse_args()
    kills, model = (3, "bigram") if args.quick else (args.kills, args.model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch) / "drill").resolve()
        folder.mkdir(parents=True)
        steps, wrong, loss_gap, weight_gap = (
            fault_drill(folder, args.faults, args.seed) if args.faults else drill(folder, kills, args.seed, model)
        )
    print(f"\n{'':<28}{'measured':>10}{'target':>10}")
    print(f"{f'steps with other rows, of {steps}':<28}{len(wrong):>10}{0:>10}")
    print(f"{'largest loss difference':<28}{loss_gap:>10.1e}{1e-4:>10.0e}")
    print(f"{'largest weight difference':<28}{weight_gap:>10.1e}")
    sys.exit(1 if wrong or loss_gap > 1e-4 else 0)


if __name__ == "__main__":
    main()
