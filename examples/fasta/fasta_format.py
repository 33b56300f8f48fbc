"""A format from outside the package: DNA sequences in a FASTA file, with a pack_fn of its own.

PYTHONPATH=examples/fasta python train.py --config-dir examples/fasta/conf data=fasta data.path=genes.fa

This module registers a builder, which takes its options as keywords. conf/data/fasta.yaml lists the module in `plugins`
and names the pack_fn. That may change the targets' values, but not which tokens are targets, because
`num_items_in_batch` comes from the plan.
"""

from pathlib import Path

import numpy as np

from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import MeasuredDataset, Origin
from hyper_parallel.data.errors import ConfigError, EmptySplitError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.registry import DATASET_REGISTRY

# Id 0 is padding, and any letter that is not a base is 5.
IDS = np.full(256, 5)
IDS[list(b"ACGT")] = [1, 2, 3, 4]


class FastaDataset(MeasuredDataset):
    """A small file, held in memory. Knowing its lengths lets each rank read only its own samples."""

    vocab_size, pad_id = 6, 0

    def __init__(self, path):
        self.path = path
        entries = (b"\n" + Path(path).read_bytes()).split(b"\n>")[1:]
        self.sequences = [b"".join(entry.splitlines()[1:]).upper() for entry in entries]
        self.lengths = np.array([len(sequence) for sequence in self.sequences], np.int64)

    def __len__(self):
        return len(self.sequences)

    def metadata(self, indices):
        return Metadata(self.lengths[indices])

    def read(self, indices, starts, stops):
        pieces = [self.sequences[index][start:stop] for index, start, stop in zip(indices, starts, stops, strict=True)]
        return [{"input_ids": IDS[np.frombuffer(piece, np.uint8)]} for piece in pieces]

    def origin(self, index):
        return Origin(self.path, index + 1)

    def fingerprint(self):
        return fingerprint(*self.sequences)


@DATASET_REGISTRY.register("fasta")
def build_fasta_dataset(*, path=None, split_name="train"):
    if path is None or not Path(path).is_file():
        raise ConfigError(f"data.path={path} must name a FASTA file.")
    if split_name != "train":
        raise EmptySplitError("A FASTA file is all training data.")
    return FastaDataset(path)


def pack_complements(samples, seq_len, pad_id=0):
    """A row whose targets are the bases of the opposite strand. Which tokens are targets stays as it was planned."""
    row = FieldPacker(pad_id)(samples, seq_len)
    is_base = (row["labels"] != IGNORE_INDEX) & (row["labels"] != 5)
    row["labels"] = np.where(is_base, 5 - row["labels"], row["labels"])
    return row
