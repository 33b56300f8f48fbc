"""Which consecutive documents `join_by` makes into one, and what `where` and `repeats` mean for those.

A group is a run of documents, its members, that have one value. It may go on into the next shard. It belongs to the
split and the shard of its first member, so no split has a part of another's group.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyper_parallel.data.attributes.columns import DocumentColumns
from hyper_parallel.data.attributes.copies import Batch, DocumentCopies, Evaluation, record_lengths, stored_part
from hyper_parallel.data.attributes.sql import LENGTH, Query, distinct_columns
from hyper_parallel.data.attributes.tables import ATTRIBUTES_VERSION
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.layout import AttributeFiles, RecordLayout
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.data.storage.memory_map import map_array

# Reading any piece of a joined document looks up the lengths of all its members.
MAX_MEMBERS = 1 << 20
_CHUNK_GROUPS = 1 << 16


def sum_by_group(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum over each group's members, where every group has at least one."""
    return np.add.reduceat(values, np.cumsum(counts) - counts, dtype=np.int64)


class DocumentGroups:
    """The groups of one split, numbered from 0. Members have the numbers that the layout gives documents.

    where: a group is joined from the members that it chooses. A group with none keeps all, and has no copy.
    total: the number of groups in all splits.
    """

    def __init__(
        self, layout: RecordLayout, files: AttributeFiles, join_by: Any, where: str | None, option: str
    ) -> None:
        columns = distinct_columns([tuple(join_by.split("."))]) if isinstance(join_by, str) and join_by else []
        if columns in ([], [LENGTH]):
            raise ConfigError(f"{option}.join_by={join_by} must be the name of a column, such as repo or file.")
        self.whole, self._files, self._option = layout.whole, files, option
        self._subject = f"{option}.join_by={join_by}"
        values = DocumentColumns(layout, files, columns, option, self._subject)
        is_cached = all(shard.stamp is not None for shard in layout.shards)
        key = fingerprint([shard[:4] for shard in layout.shards], columns, values.stamp) if is_cached else None
        self._edges = self._stored(key, lambda: self._find_edges(layout, values))
        self.total = len(self._edges) - 1

        # Every member is evaluated, whatever its split, with its group's length as its own.
        shards = [shard._replace(stamp=key and [shard.stamp, key]) for shard in layout.shards]
        self._members = RecordLayout(shards, layout.whole, records=layout.records, lengths=self._joined_lengths)
        self._kept = None if where is None else self._evaluate(where, None, 0)

        size = int(layout.count_below(self._edges[-1:])[0])
        key = key and fingerprint(key, size, layout.take(spread(size, 4096)))
        self._owned = None
        if size < self._edges[-1]:
            self._owned = self._stored(key, lambda: self._find_owned(layout))
        is_cached = is_cached and (self._kept is None or self._kept.key is not None)
        self._key = fingerprint(key, self._kept and self._kept.key) if is_cached else None

    def __getstate__(self) -> dict[str, Any]:
        """Workers only read. They map what is in the cache again, and are not sent a copy of it."""
        arrays = {name: getattr(self, name) for name in ("_edges", "_owned")}
        paths = {name: Path(str(array.filename)) for name, array in arrays.items() if isinstance(array, np.memmap)}
        return vars(self) | paths | {"_members": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        mapped = {name: map_array(path) for name, path in state.items() if isinstance(path, Path)}
        vars(self).update(state | mapped)

    def _stored(self, key: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
        if key is None:
            return make()
        name, cache_dir = fingerprint(ATTRIBUTES_VERSION, "groups", key), self._files.storage.cache_dir
        folder = cached_folder(cache_dir, "attributes", name, lambda into: np.save(into / "array.npy", make()))
        return map_array(folder / "array.npy")

    def _find_edges(self, layout: RecordLayout, values: DocumentColumns) -> np.ndarray:
        """The first member of every group of any split, and then the number of documents. A null joins nothing."""
        edges, first, last = [], 0, None
        for number, shard in enumerate(layout.shards):
            for arrays, size in values.read(number, 0, shard.documents):
                (array,) = arrays.values()
                if pa.types.is_nested(array.type):
                    raise ConfigError(f"{self._subject} has lists or fields. Name a column of text or of numbers.")
                is_first = np.ones(size, bool)
                is_first[0] = last is None or array[0].as_py() != last
                if array.null_count < size:
                    is_first[1:] = pc.not_equal(array[1:], array[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
                edges.append(first + np.flatnonzero(is_first))
                first, last = first + size, array[-1].as_py()
        found = np.concatenate([*edges, [first]])
        if (most := int(np.diff(found).max())) > MAX_MEMBERS:
            raise ConfigError(
                f"{self._subject} would join {most:,} documents into one, over the limit of {MAX_MEMBERS:,}. "
                "Name a column with more values."
            )
        return found

    def _find_owned(self, layout: RecordLayout) -> np.ndarray:
        firsts = np.asarray(self._edges[:-1])
        return np.flatnonzero(layout.count_below(firsts + 1) > layout.count_below(firsts))

    def __len__(self) -> int:
        return self.total if self._owned is None else len(self._owned)

    def count_below(self, documents: Any) -> np.ndarray:
        """How many groups begin before each of these documents."""
        groups = self._edges.searchsorted(documents)
        return np.asarray(groups if self._owned is None else self._owned.searchsorted(groups))

    def _all_members(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.asarray(indices, np.int64)
        if indices.view(np.uint64).max(initial=0) >= len(self):
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all among {len(self)} samples.")
        groups = indices if self._owned is None else self._owned[indices]
        firsts = np.asarray(self._edges[groups])
        counts = np.asarray(self._edges[groups + 1]) - firsts
        return expand_ranges(firsts, counts), counts

    def _is_joined(self, members: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if self._kept is None:
            return np.ones(len(members), bool)
        is_chosen = self._kept.copies(members) > 0
        return is_chosen | np.repeat(sum_by_group(is_chosen, counts) == 0, counts)

    def members(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The members that these groups are joined from, end to end, and how many each group has."""
        members, counts = self._all_members(indices)
        is_joined = self._is_joined(members, counts)
        return members[is_joined], sum_by_group(is_joined, counts)

    def holding(self, documents: range) -> range:
        """The groups that are joined from any of these consecutive documents."""

        def holds(index: int) -> bool:
            members, _ = self.members(np.array([index]))
            return bool(((members >= documents.start) & (members < documents.stop)).any())

        start, stop = self.count_below([documents.start, documents.stop]).tolist()
        start -= start > 0 and holds(start - 1)
        return range(start, stop - (stop > start and not holds(stop - 1)))

    def identify(self, edges: list[int]) -> list[str]:
        """A fingerprint of the groups that begin between each two of these documents, which no others change."""

        def digest(first: int, groups: tuple[int, int]) -> str:
            chunks = map(self.members, _chunks(*groups))
            return fingerprint([fingerprint(members - first, counts) for members, counts in chunks])

        def make() -> np.ndarray:
            return np.array(list(map(digest, edges, pairwise(self.count_below(edges).tolist()))))

        return list(self._stored(self._key and [self._key, edges], make).tolist())

    def lengths(self, members: np.ndarray) -> np.ndarray:
        """The tokens of these documents. Raw records are transformed to learn them."""
        if isinstance(self.whole, MeasuredDataset):
            return self.whole.metadata(members).tokens
        return np.maximum(record_lengths(self.whole.load, members.tolist()), 0)

    def _joined_lengths(self, start: int, stop: int) -> np.ndarray:
        """For each of these documents, the tokens of all members of its group."""
        low, high = self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop)
        edges = np.asarray(self._edges[low : high + 1])
        lengths = sum_by_group(self.lengths(np.arange(edges[0], edges[-1])), np.diff(edges))
        return np.repeat(lengths, np.diff(edges.clip(start, stop)))

    def _evaluate(self, where: str | None, repeats: str | None, seed: int) -> DocumentCopies:
        query = Query(self._option, where, repeats)
        return Evaluation(self._members, self._files, query, seed, self._option).index([int(self._edges[-1])])

    def select(self, where: str | None, repeats: str | None, seed: int, sizes: list[int]) -> DocumentCopies:
        """A group comes if `where` chooses any member, as often as `repeats` says for the first that it chooses."""
        chosen = self._evaluate(where, None, seed) if where else None
        copies = self._evaluate(where, repeats, seed)

        def batches() -> Iterator[Batch]:
            for indices in _chunks(0, len(self)):
                members, counts = self._all_members(indices)
                is_joined = self._is_joined(members, counts)
                is_chosen = chosen.copies(members) > 0 if chosen else np.ones(len(members), bool)
                has_chosen = sum_by_group(is_chosen, counts) > 0
                if len(others := np.flatnonzero(np.repeat(has_chosen, counts) & (is_chosen != is_joined))):
                    raise ConfigError(
                        f"Under {self._subject}, where={where} would join other documents than {self._option}.where "
                        f"does, as at {self.whole.origin(int(members[others[0]]))}. During a run, where may change "
                        "only in which of the joined documents it chooses. Give the phase a source of its own."
                    )
                members, counts = members[is_joined], sum_by_group(is_joined, counts)
                own = copies.copies(members[np.cumsum(counts) - counts]).astype(np.uint16)
                is_measured = isinstance(self.whole, MeasuredDataset)
                yield Batch(own, sum_by_group(self.lengths(members), counts) if is_measured else None, 0)

        key, cache_dir = self._key and copies.key and [self._key, copies.key], self._files.storage.cache_dir
        found = DocumentCopies.join(cache_dir, key, lambda: [stored_part(cache_dir, None, batches)], sizes)
        found.totals = found.totals._replace(nulls=copies.totals.nulls)
        return found


def _chunks(start: int, stop: int) -> Iterator[np.ndarray]:
    return (np.arange(first, min(first + _CHUNK_GROUPS, stop)) for first in range(start, stop, _CHUNK_GROUPS))
