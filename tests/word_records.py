"""Small raw corpora whose text spells out its token ids, and a transform that needs no tokenizer."""

import gzip
import json

import numpy as np

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.inputs import FileInput


class Words:
    """Each word is an id, masked if it has a minus sign. `|` parts samples. `seen` holds the texts of this process."""

    def __init__(self, version=1):
        self.version, self.seen = version, []

    def fingerprint(self):
        return str(self.version)

    def __call__(self, record):
        self.seen.append(record["text"])
        if "bad" in record["text"]:
            raise RecordError("it is bad.")
        parts = [np.array(part.split(), np.int64) for part in record["text"].split("|") if part.strip()]
        return [
            {"input_ids": abs(ids)} | ({"labels": np.where(ids < 0, -100, ids)} if (ids < 0).any() else {})
            for ids in parts
        ]


def numbered_texts(count, first=1):
    """Texts in which no id repeats."""
    return [
        " ".join(str(8 * number + word) for word in range(2 + number % 6)) for number in range(first, first + count)
    ]


def write_records(path, texts):
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def prepare(path, output, transform, *, block_bytes=200, max_skipped=0, storage=None, workers=1, **options):
    source = FileInput(RecordFiles(path, block_bytes=block_bytes))
    preparation = Preparation(source, transform, max_skipped=max_skipped, storage=storage)
    return preparation.write(str(output), workers=workers, **options)


def texts_of(dataset):
    """The texts that `Words` would turn into the dataset's documents."""
    samples = (dataset[index] for index in range(len(dataset)))
    signed = (np.where(each.get("labels", 0) == -100, -1, 1) * each["input_ids"] for each in samples)
    return [" ".join(map(str, ids)) for ids in signed]
