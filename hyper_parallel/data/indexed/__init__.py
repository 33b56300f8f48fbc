"""Megatron's .bin/.idx pairs, and other tools' token files."""

from hyper_parallel.data.indexed.reader import IndexedDataset
from hyper_parallel.data.indexed.writer import IndexedWriter

__all__ = ["IndexedDataset", "IndexedWriter"]
