"""Small corpora on each route, and what a model would be trained on from them."""

import json
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.registry import build_dataset
from tests.data.online.reading import raw_records

CASES = Path(__file__).with_name("cases")
ROUTES = ("cached", "uncached", "stream")


def stock(name):
    if find_spec("trl") is None:
        pytest.skip("trl is not installed")
    return str(Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja")


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def open_corpus(kind, path, folder, route="cached", **options):
    options |= {"path": str(path), "cache_dir": str(folder / "cache")}
    if kind == "chat":
        options = {"chat_template": "chatml"} | options
    if route == "stream":
        return build_dataset("stream", kind=kind, **options)
    return build_dataset(kind, cache=route == "cached", **options)


def samples_of(dataset):
    """In the files' order, with the error of a bad record."""
    if isinstance(dataset, MeasuredDataset):
        return [sample for at in range(len(dataset)) if len((sample := dataset[at])["input_ids"])]
    items = raw_records(dataset.files) if hasattr(dataset, "files") else range(len(dataset))
    return [each for outcome in dataset.load(items) for each in (outcome if isinstance(outcome, list) else [outcome])]


def members_of(group):
    cuts = np.cumsum(group["group_lengths"])[:-1]
    parts = (np.split(group[name], cuts) for name in ("input_ids", "labels"))
    return [{"input_ids": ids, "labels": labels} for ids, labels in zip(*parts, strict=True)]


def targets_of(tokenizer, sample):
    """Each stretch of targets, without its end of turn."""
    runs = groupby(sample["labels"].tolist(), lambda label: label != -100)
    texts = [tokenizer.decode(list(run)) for is_target, run in runs if is_target]
    return [text.removesuffix("<|im_end|>").removesuffix(tokenizer.eos_token) for text in texts]
