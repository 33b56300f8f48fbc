"""The states, cache entries and sharded checkpoint that came with version 2 of the order, as kept in `v2_more`.

`python -m tests.stored.later_cases` writes the cases that are not there yet, and never changes one that is.
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np

import hyper_parallel as hp
from hyper_parallel.distributed_data import landmarks
from hyper_parallel.tasks.cli import run_job
from tests.ranks import run_ranks
from tests.runs import read_metrics
from tests.stored import more_cases
from tests.stored.cases import HERE, SHAPE, TRAINING
from tests.stored.more_cases import MODIFIED, ONE_RANK, SECOND_OF_TWO, TOKENIZER, keep, next_digests, write_json

LATER = HERE / "v2_more"
PAIRS = ["data=preference", "data.path=pairs.jsonl", TOKENIZER, "packing.seq_len=48"]
TURNS = ["data=chat", "data.path=turns.jsonl", TOKENIZER, "packing.seq_len=48"]
SHARED = "packing.share_prefixes=true"
LOCKSTEP = ["packing.balance=lockstep", "packing.attention_ratio=4", "dataloader.global_batch_size=12"]
# Enough samples a row, and rows a window, for the packer's linear program and lockstep's trades to matter.
MANY = ["data=dummy", "data.num_samples=3000", "data.min_length=8", "data.max_length=70", "packing.seq_len=128"]
# The keys of a token file's index and of a plan hold the file's path, which only in a store is the same everywhere.
LOADERS = {
    "pairs": PAIRS,
    "pairs_stream": ["data=stream", "data.kind=preference", *PAIRS[1:]],
    "pairs_shared": [*PAIRS, SHARED],
    "pairs_lockstep": [*PAIRS, *LOCKSTEP],
    "turns_shared": [*TURNS, "data.train_on=each_turn", SHARED],
    "fields": ["data=text", "data.path=scored.jsonl", TOKENIZER, "+fields={score:sample,logprobs:token}"],
    "large_window": [*MANY, "packing.window=2000"],
    "lockstep": [*MANY, "packing.window=200", *LOCKSTEP],
    "datatrove": ["data.path=memory://stored/tokens.ds"],
    "numpy": ["data.path=memory://stored/tokens.npy", "data.eod_id=1"],
    "hash_split": ["data.path=prepared", "data.split=[3,1]", "data.split_by=hash"],
    "plan": ["data.path=memory://stored/prepared/", "packing.window=8"],
}
RANKS = {"lockstep": SECOND_OF_TWO, "pairs_lockstep": SECOND_OF_TWO}
# The loaders whose cache entries are kept, with the kind of entry.
CACHED = {
    "pairs": "samples",
    "fields": "samples",
    "datatrove": "tokens",
    "numpy": "tokens",
    "hash_split": "splits",
    "plan": "plans",
}
# In micro-batches. A state is saved inside a step, where it depends on the most.
BEFORE, AFTER = 5, 16
SHARDED = [*TRAINING, "train.max_steps=5"]


@contextmanager
def lay_out(folder):
    """The inputs of `v1_more` and of these cases, in a folder and in a store."""
    with more_cases.lay_out(folder):
        shutil.copytree(LATER / "inputs", folder, dirs_exist_ok=True)
        for path in folder.glob("*.jsonl"):
            os.utime(path, (MODIFIED.timestamp(),) * 2)
        store = fsspec.filesystem("memory")
        for path in (*folder.glob("tokens.*"), *folder.glob("prepared/*")):
            store.pipe(name := f"/stored/{path.relative_to(folder)}", path.read_bytes())
            store.store[name].created = store.store[name].modified = MODIFIED
        yield folder


def open_case(name, cache_dir):
    cfg = hp.compose_config([*SHAPE, *LOADERS[name], f"cache_dir={cache_dir}"])
    return hp.build_dataloader(cfg, **RANKS.get(name, ONE_RANK))


def close_landmarks():
    """A plan is kept only for millions of samples, and the stride is no part of its format."""
    return mock.patch.object(landmarks, "STRIDE", 10)


def write_inputs(folder):
    random = np.random.default_rng(3)

    def words(most=5):
        return [f"w{number}" for number in random.integers(0, 36, random.integers(1, most))]

    def turns(*roles):
        return [{"role": role, "content": " ".join(words())} for role in roles]

    def scored():
        text = words(20)
        return {"text": " ".join(text), "score": len(text) / 4, "logprobs": [-int(word[1:]) / 8 for word in text]}

    kinds = {
        "pairs": lambda: {"prompt": turns("user"), "chosen": turns("assistant"), "rejected": turns("assistant")},
        "turns": lambda: {"messages": turns("user", "assistant", "user", "assistant")},
        "scored": scored,
    }
    for name, make in kinds.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make()) + "\n" for _ in range(40)))
    documents = [[*random.integers(4, 40, random.integers(1, 20)), 1] for _ in range(40)]
    tokens = np.concatenate(documents).astype("<u2")
    np.save(folder / "tokens.npy", tokens)
    tokens.tofile(folder / "tokens.ds")
    np.cumsum(list(map(len, documents))).astype("<u8").tofile(folder / "tokens.ds.index")
    (tokens % 5 > 0).tofile(folder / "tokens.ds.loss")


def write_loader(name):
    cache_dir = Path("caches", name)
    with open_case(name, cache_dir) as loader:
        stored = {"before": next_digests(loader, BEFORE), "state": loader.state_dict()}
        stored["after"] = next_digests(loader, AFTER)
    if name == "plan":
        with close_landmarks(), open_case(name, cache_dir) as loader:
            stored["length"] = len(loader)
    if name in CACHED:
        keep(cache_dir / CACHED[name], LATER / cache_dir / CACHED[name])
    write_json(LATER / f"loaders/{name}.json", stored)


def train_sharded(folder):
    with chdir(folder):
        run_job(hp.compose_config([*SHARDED, "train.fsdp=true", "train.save_every=2", "cache_dir=cache"]), "sharded")


def write_sharded():
    run_ranks(2, train_sharded, Path.cwd())
    keep("sharded/checkpoints/step-00000002", LATER / "sharded")
    write_json(LATER / "sharded.json", [[step["row_hash"], step["loss"]] for step in read_metrics("sharded")[2:]])


if __name__ == "__main__":
    if not LATER.exists():
        (LATER / "inputs").mkdir(parents=True)
        (LATER / ".gitattributes").write_text("* -text\n")
        write_inputs(LATER / "inputs")
    with tempfile.TemporaryDirectory() as scratch, lay_out(Path(scratch)), chdir(scratch):
        for case in LOADERS:
            if not (LATER / f"loaders/{case}.json").exists():
                write_loader(case)
        if not (LATER / "sharded.json").exists():
            write_sharded()
