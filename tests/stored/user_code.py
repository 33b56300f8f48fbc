"""A user's own parts. Stored states and cache keys hold these names, so none may move or change."""

import numpy as np

import hyper_parallel as hp
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.planner import Planner


def _ids(record, offset):
    return {"input_ids": [int(word[1:]) + offset for word in record["text"].split()] + [1]}


class WordNumbers:
    def __init__(self, offset=4):
        self.offset = offset

    def __call__(self, record):
        return _ids(record, self.offset)

    def fingerprint(self):
        return f"word numbers from {self.offset}"


def word_numbers(record):
    return _ids(record, 4)


def shifted_word_numbers(record, offset):
    return _ids(record, offset)


class Counting:
    vocab_size = 40

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"input_ids": [(index + step) % 40 for step in range(2 + index * 7 % 29)]}


class CountingWithLengths(Counting):
    @property
    def lengths(self):
        return [len(self[index]["input_ids"]) for index in range(len(self))]


def counting(with_lengths, path=None, split=None):
    return CountingWithLengths() if with_lengths else Counting()


def listed_samples(record):
    return [{"input_ids": ids} for ids in record["samples"]]


class ListedSamples:
    def __call__(self, record):
        return listed_samples(record)

    def fingerprint(self):
        return "listed samples"


class Backwards(Sampler):
    def indices(self, positions, size, epoch, source=""):
        return (size - 1 - positions + 7 * epoch) % size


class AtMostTwo(Planner):
    def assign_rows(self, lengths, room):
        return hp.pack_lengths(lengths, room, weights=np.ones_like(lengths), max_weight=2)


class LastRowFirst(Planner):
    def plan(self, window, samples):
        bins, stats = super().plan(window, samples)
        return bins.take(np.arange(bins.rows)[::-1]), stats
