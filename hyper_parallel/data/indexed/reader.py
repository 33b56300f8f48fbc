"""Any number of .bin/.idx pairs as one dataset."""

import copy
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import MeasuredDataset, Origin, RecordFinder, RemoteTokens, Shards, Stamp, TokenSpans
from hyper_parallel.data.errors import DataError, EmptyDataError, check_choice
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.indexed.formats import MEND, NO_MASK, IndexFile, Manifest
from hyper_parallel.data.indexed.mapped_pairs import ItemLocations, MappedPairs
from hyper_parallel.data.indexed.pair_table import PairTable
from hyper_parallel.data.indexed.pairs import Pair
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.layout import RecordLayout, RecordRun, RecordShard, kept_columns_path
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.splits import FileSplit, Selection, SplitWeights, split_paths
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.block_cache import ByteRange
from hyper_parallel.data.storage.paths import is_remote
from hyper_parallel.data.vocabulary import LargestToken

_SCAN_ITEMS, _PROBED_SHARDS = 1 << 16, 1 << 10
_SAMPLED_PAIRS = 64


class IndexedDataset(MeasuredDataset):
    """Megatron pairs and other tools' token files as one dataset. Opening takes constant time a pair.

    A sample is a document, or with `unit="sequence"` a sequence. It has `input_ids`, and `labels` if it is masked.

    - `path`: a prefix, file, glob, folder, URL or list of them, or a mapping from split name to any of these.
    - `split`: weights that cut each file into consecutive ranges. A prepared folder's files are those of its records.
    - `token_options`: what other tools' token files do not say of themselves.
    """

    tokens_per_read = 1 << 19
    # For a cache, whose pairs are cut anew when the files that it was made from come or go.
    shards_are_files = False

    def __init__(
        self,
        path: Any,
        *,
        split: SplitWeights = None,
        split_name: str = "train",
        storage: Storage | None = None,
        unit: str = "document",
        token_options: TokenOptions | None = None,
    ) -> None:
        check_choice("unit", unit, ("document", "sequence"))
        path, split, split_name = split_paths(path, split, split_name)
        rule = FileSplit(split, split_name)
        self.unit = unit
        self._storage = storage or Storage()
        self.table = PairTable(path, unit, self._storage, token_options)
        sampled = [self.table.files[number] for number in spread(len(self.table.files), _SAMPLED_PAIRS)]
        # An .idx has 20 bytes for a document of one sequence.
        record_bytes = 20 * sum(pair.bin.size for pair in sampled) / max(sum(pair.idx.size for pair in sampled), 1)
        if any(self._storage.is_ranged(pair.bin) for pair in sampled):
            self._storage = self._storage.for_records(record_bytes)
        self._mapped: MappedPairs | None = None
        if not self.table.count:
            raise EmptyDataError(f"data.path={path} holds no {unit}s.")
        self._selection = rule.of_ranges(self._owned_ranges(rule, [repr(split), split_name]), self.table.count)
        self.is_split = len(self) < self.table.count
        self.declare_vocabulary(self.table.vocabulary)
        self.skipped_records = self.table.skipped
        self._mapped = self._open  # a mapped file may be deleted from now on, and forked workers share the mapping

    @cached_property
    def pairs(self) -> list[Pair]:
        """With their manifests. Training does without those, and takes `table.files`."""
        return self.table.pairs

    def _owned_ranges(self, rule: FileSplit, key: Any) -> Iterator[list[int]]:
        def find() -> bytes:
            return np.array(list(self._ranges_by_file(rule)), np.int64).tobytes()

        found = self.table.remember(["split", key], find, reads_manifests=True)
        yield from np.frombuffer(found, np.int64).reshape(-1, 2).tolist()

    def _ranges_by_file(self, rule: FileSplit) -> Iterator[np.ndarray]:
        """The start and stop of each stretch of documents that the split owns."""
        first, by_folder = 0, {}
        for pair, size in zip(self.pairs, self.table.sizes.tolist(), strict=True):
            if pair.manifest is None or pair.shard is None:
                yield np.add(rule.of_file(pair.name, size), first)
            else:
                if (folder := pair.prefix.rpartition("/")[0]) not in by_folder:
                    by_folder[folder] = _records_by_shard(pair.manifest, rule)
                yield from first + self._first_documents(pair, np.array(by_folder[folder][pair.shard.name], np.int64))
            first += size

    def _first_documents(self, pair: Pair, records: np.ndarray) -> np.ndarray:
        """Where these records of a prepared pair begin among its documents."""
        if pair.shard is None or pair.shard.documents <= pair.shard.records:
            return records
        return self._record_numbers(pair).searchsorted(records)

    def _record_numbers(self, pair: Pair) -> np.ndarray:
        """Each document's record in a prepared pair that has more documents than records."""
        return np.frombuffer(self._storage.read_bytes(self._storage.info(f"{pair.prefix}.records")), "<i8")

    @property
    def _open(self) -> MappedPairs:
        mapped = self._mapped
        if mapped is None:
            mapped = self._mapped = MappedPairs(self.table, self._storage)
        return mapped

    @property
    def index_files(self) -> list[IndexFile]:
        """The parsed .idx of each pair, whatever the split. Each takes a mapping; `table.index_file` gives one."""
        return [self.table.index_file(number) for number in range(len(self.table.files))]

    @property
    def masked(self) -> bool:
        """Whether any pair has loss masks."""
        return self.table.masked

    def close(self) -> None:
        self._mapped = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": None, "corpus": None, "raw_records": None}

    def __len__(self) -> int:
        return len(self._selection)

    def _items(self, indices: np.ndarray) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        # Seen as unsigned, a negative index is too large as well.
        if indices.view(np.uint64).max(initial=0) >= len(self):
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all among {len(self)} samples.")
        return self._selection.take(indices)

    def _spans(
        self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[ItemLocations, np.ndarray, np.ndarray]:
        places = self._open.locate(self._items(indices))
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        if not starts.shape == stops.shape == places.lengths.shape:
            raise ValueError("There must be one start and one stop for each index.")
        if ((starts < 0) | (stops < starts) | (stops > places.lengths)).any():
            raise IndexError("A span reaches outside its sample.")
        return places, starts, stops - starts

    def _gather(self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray) -> TokenSpans:
        if self.masked:  # the two waits overlap
            self._open.read_ahead(places, starts, counts)
        offsets = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, out=offsets[1:])
        spans = places, starts, counts, offsets
        return TokenSpans(self._open.tokens(*spans), offsets, self._open.mask(*spans))

    def metadata(self, indices: np.ndarray) -> Metadata:
        if self._open.plans_by_lengths:
            return Metadata(self._open.lengths(self._items(indices)))
        places = self._open.locate(self._items(indices))
        return Metadata(places.lengths, places.targets != NO_MASK if self.masked else None)

    def look_ahead(self, indices: np.ndarray) -> None:
        """Start reading the index entries that `metadata` will need."""
        self._open.look_ahead(self._items(indices))

    def read_ahead(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self._open.read_ahead(*self._spans(indices, starts, stops))

    def remote_tokens(self) -> RemoteTokens | None:
        if not self._storage.block_bytes:
            return None
        size = sum(pair.bin.size for pair in self.pairs)
        indexes = sum(file.size for pair in self.pairs for file in (pair.idx, pair.mask) if file and is_remote(file))
        return RemoteTokens(self._storage, max(size / self.table.count, 1), indexes, self._remote_ranges)

    def _remote_ranges(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[ByteRange]:
        places, starts, counts = self._spans(indices, starts, stops)
        files = {number: self.pairs[number].bin for number in np.unique(places.files).tolist()}
        files = {number: file for number, file in files.items() if self._storage.is_ranged(file)}
        spans = np.stack([places.files, *self._open.byte_ranges(places, starts, counts)], axis=1).tolist()
        return [ByteRange(files[number], start, stop) for number, start, stop in spans if number in files]

    def read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        """The spans end to end, in a new array of the files' integer dtype (int64 for floats)."""
        return self._gather(*self._spans(indices, starts, stops))

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        places, starts, counts = self._spans(indices, starts, stops)
        tokens, offsets, mask = self._gather(places, starts, counts)
        ids = tokens.astype(np.int64, copy=False)
        labels = ids if mask is None else np.where(mask, ids, IGNORE_INDEX)
        return [
            {"input_ids": ids[start:stop]} | ({} if targets == NO_MASK else {"labels": labels[start:stop]})
            for start, stop, targets in zip(offsets[:-1], offsets[1:], places.targets, strict=True)
        ]

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if not self.masked:
            return super().count_targets(indices, starts, stops)
        return self._open.count_targets(*self._spans(indices, starts, stops))

    def origin(self, index: int) -> Origin:
        """The file and record that a prepared document was made from; otherwise its .bin and its number there."""
        items = self._items(np.array([index]))
        pair, item = self.pairs[self._open.number(items)[0]], int(items[0])
        if pair.manifest is None or pair.shard is None:
            return Origin(pair.name, item + 1)
        if pair.shard.documents > pair.shard.records:
            file = self._storage.info(f"{pair.prefix}.records")
            item = int.from_bytes(self._storage.read_ranges([(file, 8 * item, 8 * item + 8)])[0], "little")
        for source, first, count in pair.shard.runs:
            if item < count:
                return Origin(pair.manifest.sources[source], first + item)
            item -= count
        raise DataError(f"{pair.idx.path} does not match the manifest of its folder. {MEND}")

    def count_tokens(self) -> int:
        """The number of tokens. For a split it is estimated from the split's share of the samples."""
        return self.table.token_count * len(self) // self.table.count

    def named_tokenizers(self) -> dict[str, str]:
        return {pair.tokenizer: pair.name for pair in self.table.files if pair.tokenizer}

    def record_finder(self) -> RecordFinder:
        stretches: list[tuple[str | None, int]] = []
        for pair, size in zip(self.pairs, self.table.sizes.tolist(), strict=True):
            if pair.manifest is None or pair.shard is None:
                stretches.append((pair.name, size))
                continue
            stops = self._first_documents(pair, np.cumsum([count for _, _, count in pair.shard.runs]))
            files = (pair.manifest.sources[source] for source, _, _ in pair.shard.runs)
            stretches += zip(files, np.diff(stops, prepend=0).tolist(), strict=True)
        ranges = self._selection.between(np.cumsum([0, *(size for _, size in stretches)]))
        return RecordFinder(self, [(file, own) for (file, _), own in zip(stretches, ranges, strict=True)])

    def record_layout(self) -> RecordLayout:
        whole = copy.copy(self)
        whole._mapped, whole._selection = self._open, Selection([(0, self.table.count)])
        shards, totals = [], {}
        for pair, size in zip(self.pairs, self.table.sizes.tolist(), strict=True):
            runs, numbers = [RecordRun(pair.name, 0, size, size)], None
            if pair.manifest is not None and pair.shard is not None:
                if (folder := pair.prefix.rpartition("/")[0]) not in totals:
                    totals[folder] = _records_by_source(pair.manifest)
                names, sizes = pair.manifest.sources, totals[folder]
                runs = [
                    RecordRun(names[source], first - 1, count, sizes[source], kept_columns_path(folder, source))
                    for source, first, count in pair.shard.runs
                ]
                numbers = partial(self._record_numbers, pair) if size > pair.shard.records else None
            stamp = [self.unit, pair.idx.size, self._storage.version(pair.idx)]
            shards.append(RecordShard(pair.prefix, runs, size, stamp, numbers))
        split, lengths = self._selection, self._open.scan_lengths if self._open.plans_by_lengths else None
        return RecordLayout(shards, whole, split.take, split.count_below, self.raw_records, lengths)

    def shards(self) -> Shards | None:
        if not self._selection.is_by_file:
            return None
        if self.shards_are_files:
            shards = Shards.of_ranges(self.record_finder().ranges, list)
        else:
            sizes = np.diff(self._selection.count_below(self.table.sizes.cumsum()), prepend=0)
            shards = Shards([pair.prefix for pair in self.table.files], sizes.tolist(), list)
        return shards._replace(identify=partial(self._identify_shards, shards.sizes))

    def _identify_shards(self, sizes: list[int]) -> list[str]:
        def read() -> bytes:
            edges = np.cumsum([0, *sizes])
            parts = (edges[at : at + _PROBED_SHARDS + 1] for at in range(0, len(sizes), _PROBED_SHARDS))
            return " ".join(each for part in parts for each in self._probe_shards(part[:-1], np.diff(part))).encode()

        return self.table.remember(["shards", self._selection.bounds, np.array(sizes)], read).decode().split()

    def _probe_shards(self, firsts: np.ndarray, sizes: np.ndarray) -> Iterator[str]:
        indices, probes = _spread_over(firsts, sizes, 4)
        stops = np.minimum(self.metadata(indices).tokens, 256)
        tokens, offsets, _ = self.read_tokens(indices, np.zeros_like(stops), stops)
        indices, edges = _spread_over(firsts, sizes, 256)
        measured = self._open.locate(self._items(indices))
        by_shard = (np.split(column, edges) for column in (measured.lengths, measured.targets))
        return map(fingerprint, sizes.tolist(), *by_shard, np.split(tokens.astype(np.int64), offsets[probes]))

    def fingerprint(self) -> str:
        """A digest of the documents, which does not depend on their dtype or on how they are divided into pairs."""
        key = ["fingerprint", self._selection.bounds]
        return self.table.remember(key, lambda: self._probe_documents().encode()).decode()

    def _probe_documents(self) -> str:
        measured = self._open.locate(self._items(spread(len(self), 1024)))
        indices = spread(len(self), 64)
        stops = np.minimum(self.metadata(indices).tokens, 1024)
        tokens, _, mask = self.read_tokens(indices, np.zeros_like(stops), stops)
        sizes = [self._selection.key, len(self), self.table.count, self.table.token_count]
        return fingerprint("indexed", sizes, measured.lengths, measured.targets, tokens.astype(np.int64), mask)

    def stamp_lengths(self) -> Stamp | None:
        key = [self.unit, *self._selection.bounds, self.table.version]
        return Stamp(key, str(self._storage.cache_dir)) if type(self) is IndexedDataset else None

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        """The largest id in all pairs, whatever the split, from about `max_tokens` tokens at most."""
        exact = max(self.table.token_count, self.table.count) <= max_tokens
        largest = 0
        for items in self._all_items() if exact else [spread(self.table.count, min(max_tokens, 1024))]:
            places = self._open.locate(items)
            counts = places.lengths if exact else np.minimum(places.lengths, max_tokens // len(items))
            largest = max(largest, int(self._gather(places, np.zeros_like(counts), counts).tokens.max(initial=0)))
        return LargestToken(largest, exact)

    def check(self) -> None:
        """Check every index entry and stored target count, whatever the split. Reads no tokens."""
        for items in self._all_items():
            places = self._open.locate(items)
            counted = self._open.count_targets(places, np.zeros_like(items), places.lengths, recount=True)
            for wrong in np.flatnonzero((places.targets != NO_MASK) & (places.targets != counted))[:1]:
                raise DataError(
                    f"{self.pairs[places.files[wrong]].prefix}.mask is damaged at {self.unit} {items[wrong] + 1}: "
                    f"it marks {counted[wrong]} targets and counts {places.targets[wrong]}. {MEND}"
                )

    def _all_items(self) -> Iterator[np.ndarray]:
        for start in range(0, self.table.count, _SCAN_ITEMS):
            yield np.arange(start, min(start + _SCAN_ITEMS, self.table.count))


def _spread_over(firsts: np.ndarray, sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """`first + spread(size, most)` for each shard, end to end, and where each shard's end."""
    taken = np.minimum(sizes, most)
    steps = expand_ranges(np.zeros_like(taken), taken)
    firsts, sizes, gaps = (np.repeat(each, taken) for each in (firsts, sizes, np.maximum(taken - 1, 1)))
    return firsts + steps * (sizes - 1) // gaps, np.cumsum(taken)


def _records_by_source(manifest: Manifest) -> Counter[int]:
    sizes = Counter[int]()
    for source, _, count in (run for shard in manifest.shards for run in shard.runs):
        sizes[source] += count
    return sizes


def _records_by_shard(manifest: Manifest, rule: FileSplit) -> dict[str, list[tuple[int, int]]]:
    """The ranges of each shard's records that the split owns. They do not depend on where the shards were cut."""
    sizes, passed = _records_by_source(manifest), Counter[int]()
    owned = {source: rule.of_file(manifest.sources[source], size) for source, size in sizes.items()}
    by_shard: dict[str, list[tuple[int, int]]] = {}
    for shard in manifest.shards:
        first, ranges = 0, by_shard.setdefault(shard.name, [])
        for source, _, count in shard.runs:
            start, stop = (first + min(max(edge - passed[source], 0), count) for edge in owned[source])
            ranges.append((start, stop))
            first, passed[source] = first + count, passed[source] + count
    return by_shard
