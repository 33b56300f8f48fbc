"""A source's shards, known by their content, and what has become of them since a state was saved."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.mixture.leg import Ranges, from_ranges, to_ranges
from hyper_parallel.data.mixture.packed import pack, unpack_integers

# Each costs a state about 20 characters. A source with more is known as a whole.
MAX_SHARDS = 20_000
_SIZE, _CONTENT, _NAME, _FOLDER = range(4)


class Listing:
    """The shards that a dataset has now. Their content is probed only for a state."""

    def __init__(self, dataset: Dataset, size: int) -> None:
        shards = dataset.list_shards()
        self.dataset, self.is_whole = dataset, not 0 < len(shards) <= MAX_SHARDS
        self.names = [""] if self.is_whole else [shard.name for shard in shards]
        self.sizes = np.array([size] if self.is_whole else [shard.size for shard in shards], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint()

    @cached_property
    def columns(self) -> np.ndarray:
        """Each shard's size and the hashes of its content, its name and its folder's name, as [4, shards]."""
        contents = [self.fingerprint] if self.is_whole else self.dataset.identify_shards()
        paths = [name.rpartition("/") for name in self.names]
        return np.array(
            [
                self.sizes,
                [derive_seed(content) >> 15 for content in contents],
                [derive_seed(name) >> 31 for _, _, name in paths],
                [derive_seed(folder.rpartition("/")[2]) >> 47 for folder, _, _ in paths],
            ],
            np.int64,
        )

    def shares_content_with(self, saved: Mapping[str, Any]) -> bool:
        known = unpack_integers(saved["table"], 4)[_CONTENT]
        return saved["fingerprint"] == self.fingerprint or bool(np.isin(self.columns[_CONTENT], known).any())


class ShardTable:
    """Every shard that a source has had, numbered for good. Sizes count records, or a stream's blocks.

    present: those that it has now, in the order of its listing.
    firsts: where each begins in the dataset; -1 if its content is not there.
    """

    def __init__(self, listing: Listing) -> None:
        self.listing, self.sizes = listing, listing.sizes
        self.present: Ranges = [[0, len(self.sizes)]]
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.appended: list[int] = []
        self.removed: list[int] = []
        self._columns: np.ndarray | None = None

    @property
    def columns(self) -> np.ndarray:
        return self.listing.columns if self._columns is None else self._columns

    @cached_property
    def saved(self) -> dict[str, Any]:
        saved = {"fingerprint": self.listing.fingerprint, "present": self.present, "table": pack(self.columns)}
        archives = self.listing.dataset.list_archives()
        return saved | ({"archives": pack(archives)} if 0 < archives.shape[1] <= MAX_SHARDS else {})

    def twins(self, numbers: list[int], others: list[int]) -> np.ndarray:
        """Which of `numbers` have the content of one of `others`."""
        return np.isin(self.columns[_CONTENT, numbers], self.columns[_CONTENT, others])

    @classmethod
    def resume(cls, listing: Listing, saved: Mapping[str, Any], option: str) -> "ShardTable":
        """The saved table with today's shards. One that comes back gets a new number; a mended one keeps its own."""
        former = listing.dataset.before_mending(unpack_integers(saved["archives"], 2)) if "archives" in saved else None
        if former is None:
            return cls._resume(listing, saved, option)
        table = cls._resume(Listing(former, int(listing.sizes.sum())), saved, option)
        table.columns[:, from_ranges(table.present)] = listing.columns
        table.listing = listing
        return table

    @classmethod
    def _resume(cls, listing: Listing, saved: Mapping[str, Any], option: str) -> "ShardTable":
        table, now = cls(listing), listing.columns
        known, before = unpack_integers(saved["table"], 4).copy(), from_ranges(saved["present"])
        waiting = defaultdict(list)
        for number in reversed(before):
            waiting[known[_CONTENT, number]].append(number)
        numbers = np.array([waiting[content].pop() if waiting[content] else -1 for content in now[_CONTENT]])
        new, gone = np.flatnonzero(numbers < 0), sorted(number for left in waiting.values() for number in left)
        is_same = saved["fingerprint"] == listing.fingerprint

        if is_same and len(new) and sorted(known[_SIZE, before]) != sorted(now[_SIZE]):
            # The same records in other files, as after merging them: the run goes on by the shards that it knew.
            table._columns, table.sizes, table.present = known, known[_SIZE], saved["present"]
            table.firsts = np.full(known.shape[1], -1)
            table.firsts[before] = np.cumsum(table.sizes[before]) - table.sizes[before]
            return table
        if len(new) == len(numbers) or (not is_same and numbers.tolist() == before):
            hint = " Shards can come and go where data.split is unset or data.split_by=hash." * listing.is_whole
            raise StateError(
                f"The state was saved with other data: the fingerprint of {option} was {saved['fingerprint']} and is "
                f"{listing.fingerprint}. Check its path, split, tokenizer, transform and other options.{hint}"
            )
        for shard in _edited(known[:, before], known[:, gone], now, new)[:1]:
            raise StateError(
                f"The state was saved with other data: {listing.names[shard]} of {option} was edited, so what was "
                "trained on cannot be told from what was not. Restore it, or leave it out."
            )

        numbers[new] = known.shape[1] + np.arange(len(new))
        known = np.concatenate([known, now[:, new]], axis=1)
        known[:, numbers] = now
        by_content = dict(zip(now[_CONTENT].tolist(), table.firsts.tolist(), strict=True))
        firsts = np.array([by_content.get(content, -1) for content in known[_CONTENT].tolist()])
        firsts[numbers] = table.firsts
        table._columns, table.sizes, table.firsts = known, known[_SIZE], firsts
        table.present, table.appended, table.removed = to_ranges(numbers.tolist()), numbers[new].tolist(), gone
        return table


def _edited(before: np.ndarray, gone: np.ndarray, now: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The new shards that have the name of one that is gone. Where names repeat, the folder's counts too."""
    repeats = any(len(np.unique(columns[_NAME])) < columns.shape[1] for columns in (before, now))
    old_names, names = (columns[_NAME] << 16 | columns[_FOLDER] * repeats for columns in (gone, now[:, new]))
    return new[np.isin(names, old_names)]
