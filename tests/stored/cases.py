"""How a stored case is opened, and how what it delivers is read. It uses public names only.

`truth/FOLDER/NAME.json` describes a case: the `overrides` to resume it with, its `ranks`, where its `state` lies, and
what had been delivered and was to come. `write_cases.py` wrote those files, and explains their keys.
"""

import copy
import json
import os
import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import fsspec
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import hyper_parallel as hp

HERE = Path(__file__).resolve().parent
SHAPE = ["packing.seq_len=24", "packing.window=16", "dataloader.global_batch_size=4", "dataloader.micro_batch_size=2"]
# The run that wrote the checkpoints of v1, v2 and v2_more.
TRAINING = ["data.path=prepared", *SHAPE, "model.hidden_size=8", "model.layers=1", "train.hash_rows=true"]
# Cache keys hold each file's modification time, which git does not keep.
MODIFIED = datetime(2025, 1, 1, tzinfo=UTC)
GROUPS = ("data", "packing", "sampler", "model", "task")


@contextmanager
def lay_out(root):
    """Copies each folder's inputs to `root / FOLDER`, against which its cases' paths resolve.

    Some also go to a store in memory, since only there is a cache key that holds a path the same on every machine.
    """
    for name in ("v1", "v2"):
        shutil.copytree(HERE / name, root / name)
    shutil.copytree(HERE / "v1", root / "v1_more")
    shutil.copytree(HERE / "v1_more/inputs", root / "v1_more", dirs_exist_ok=True)
    shutil.copytree(root / "v1_more", root / "v2_more")
    shutil.copytree(HERE / "v2_more/inputs", root / "v2_more", dirs_exist_ok=True)
    shutil.copytree(HERE / "v2_full/inputs", root / "v2_full")
    shutil.copytree(HERE / "v1_readings/inputs", root / "v1_readings")
    shutil.copytree(HERE / "v2_full/inputs/tokenizer", root / "v1_readings/tokenizer")
    for path in root.rglob("*"):
        os.utime(path, (MODIFIED.timestamp(),) * 2)
    store, folder = fsspec.filesystem("memory"), root / "v2_more"
    for pattern in ("omni.jsonl", "text.jsonl", "*.png", "tokens.*", "prepared/*"):
        for path in folder.glob(pattern):
            store.pipe(name := f"/stored/{path.relative_to(folder)}", path.read_bytes())
            store.store[name].created = store.store[name].modified = MODIFIED
    try:
        yield root
    finally:
        store.rm("/stored", recursive=True)


@cache
def _compose_groups(choices):
    return hp.compose_config(list(choices))


@cache
def _parse(override):
    parsed = OverridesParser.create().parse_override(override)
    return parsed.key_or_group, parsed.value()


def compose(overrides):
    """What `hp.compose_config` gives. Composing takes longer than a case, so it is done once for a choice of groups."""
    settings = [_parse(override) for override in overrides]
    choices = {key: value for key, value in settings if key in GROUPS}
    cfg = copy.deepcopy(_compose_groups(tuple(f"{key}={value}" for key, value in sorted(choices.items()))))
    for key, value in settings:
        if key not in GROUPS:
            OmegaConf.update(cfg, key, value, force_add=True)
    return cfg


@contextmanager
def open_ranks(overrides, ranks, cache_dir, split="train", state=None, saved_config=None):
    """A loader for each data-parallel rank, all in this process. A `saved_config` stands in for the overrides."""
    cfg = OmegaConf.load(saved_config) if saved_config else compose(overrides)
    OmegaConf.update(cfg, "dataloader.provenance", "data=gpt" not in overrides, force_add=True)
    cfg.dataloader.use_background_prefetcher = False
    cfg.cache_dir = str(cache_dir)
    with ExitStack() as stack:
        loaders = [
            stack.enter_context(hp.build_dataloader(cfg, split, dp_rank=rank, dp_size=ranks)) for rank in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        yield loaders


def read_stored(place):
    """From `FILE#KEY`."""
    file, key = place.split("#")
    return json.loads((HERE / file).read_text())[key]


class Case:
    """A stored state and its truth. Its name is `FOLDER/NAME`, and it is opened from within its folder's inputs."""

    def __init__(self, name):
        self.name, self.folder = name, name.split("/")[0]
        self.truth = json.loads((HERE / f"truth/{name}.json").read_text())
        self.overrides, self.state = self.truth["overrides"], read_stored(self.truth["state"])

    def resume(self, *overrides, cache_dir="cache", **changes):
        options = {"ranks": self.truth["ranks"], "split": self.truth["split"], "state": self.state, **changes}
        return open_ranks([*self.overrides, *overrides], cache_dir=cache_dir, **options)


def all_cases():
    names = sorted(f"{path.parent.name}/{path.stem}" for path in HERE.glob("truth/*/*.json"))
    return {name: Case(name) for name in names}


class Token(NamedTuple):
    """`record` is `FILE:NUMBER`. Where ids are not unique, a record may hold equal tokens, so they are counted."""

    source: str
    record: str
    id: int


class Delivery(NamedTuple):
    """One micro-batch of every rank. `step` counts the steps that were finished before it."""

    epoch: int
    step: int
    batches: list


def deliveries(loaders):
    """From where the loaders stand, over all epochs, until their sources have run out."""
    while not loaders[0].has_run_out:
        epoch, step = loaders[0].epoch, loaders[0].step
        for batches in zip(*loaders, strict=True):
            yield Delivery(epoch, step, list(batches))
            step = loaders[0].step
        if loaders[0].restart:
            return


def samples_in(loader, batch):
    """The tokens of each sample or piece. Rows that share prefixes hold only the targets once for each sample."""
    ids, numbers = ("target_ids", "target_sample") if "prefix_parents" in batch else ("input_ids", "token_sample")
    origins = [(each.source, f"{Path(each.file or '').name}:{each.record}") for each in loader.origins(batch)]
    samples = [[] for _ in origins]
    for token, number in zip(batch[ids].flatten().tolist(), batch[numbers].flatten().tolist(), strict=True):
        if number >= 0:
            samples[number].append(Token(*origins[number], token))
    return samples


def tokens_in(loaders, delivery):
    pairs = zip(loaders, delivery.batches, strict=True)
    return Counter(token for loader, batch in pairs for sample in samples_in(loader, batch) for token in sample)


def rows_in(delivery):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in delivery.batches]


def write_tokens(tokens):
    """One source's tokens by record, as runs of ids: `{"a.bin:3": "10-17 20"}`."""
    runs = {}
    for _, record, token in sorted(tokens.elements()):
        own = runs.setdefault(record, [])
        if own and own[-1][1] + 1 == token:
            own[-1][1] = token
        else:
            own.append([token, token])
    return {
        record: " ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in own)
        for record, own in runs.items()
    }


def read_tokens(source, written):
    tokens = Counter()
    for record, runs in written.items():
        for run in runs.split():
            first, last = (run, run) if run.startswith("-") or "-" not in run else run.split("-")
            tokens.update(Token(source, record, token) for token in range(int(first), int(last) + 1))
    return tokens
