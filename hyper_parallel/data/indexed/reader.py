"""Any number of .bin/.idx pairs as one dataset."""

import copy
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import MeasuredDataset, Origin, RecordFinder, Shards, Stamp, TokenSpans
from hyper_parallel.data.errors import DataError, EmptyDataError, check_choice
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.indexed.formats import MEND, NO_MASK, IndexFile, Manifest
from hyper_parallel.data.indexed.mapped_pairs import ItemLocations, MappedPairs
from hyper_parallel.data.indexed.pairs import Pair, find_pairs
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.layout import RecordLayout, RecordRun, RecordShard, kept_columns_path
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.splits import FileSplit, Selection, SplitWeights, split_paths
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.vocabulary import LargestToken, Vocabulary

_SCAN_ITEMS = 1 << 16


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
        self.pairs = find_pairs(path, self._storage, token_options=token_options)
        self._mapped: MappedPairs | None = None
        if not self._open.count:
            raise EmptyDataError(f"data.path={path} holds no {unit}s.")
        self._selection = rule.of_ranges(self._ranges_by_file(rule), self._open.count)
        self.is_split = len(self) < self._open.count
        self.declare_vocabulary(
            Vocabulary.merge({pair.prefix: Vocabulary.declared_by(pair.manifest) for pair in self.pairs})
        )
        self.skipped_records = sum(pair.shard.skipped for pair in self.pairs if pair.shard)

    def _ranges_by_file(self, rule: FileSplit) -> Iterator[np.ndarray]:
        """The start and stop of each stretch of documents that the split owns."""
        first, by_folder = 0, {}
        for pair, size in zip(self.pairs, self._open.sizes.tolist(), strict=True):
            if pair.manifest is None or pair.shard is None:
                yield np.add(rule.of_file(pair.bin.path, size), first)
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
            mapped = self._mapped = MappedPairs(self.pairs, self.unit, self._storage)
        return mapped

    @property
    def index_files(self) -> list[IndexFile]:
        """The parsed .idx of each pair, whatever the split."""
        return self._open.index_files

    @property
    def masked(self) -> bool:
        """Whether any pair has loss masks."""
        return self._open.masked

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
            return Origin(pair.bin.path, item + 1)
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
        return self._open.token_count * len(self) // self._open.count

    def named_tokenizers(self) -> dict[str, str]:
        return {pair.tokenizer: pair.bin.path for pair in self.pairs if pair.tokenizer}

    def record_finder(self) -> RecordFinder:
        stretches: list[tuple[str | None, int]] = []
        for pair, size in zip(self.pairs, self._open.sizes.tolist(), strict=True):
            if pair.manifest is None or pair.shard is None:
                stretches.append((pair.bin.path, size))
                continue
            stops = self._first_documents(pair, np.cumsum([count for _, _, count in pair.shard.runs]))
            files = (pair.manifest.sources[source] for source, _, _ in pair.shard.runs)
            stretches += zip(files, np.diff(stops, prepend=0).tolist(), strict=True)
        ranges = self._selection.between(np.cumsum([0, *(size for _, size in stretches)]))
        return RecordFinder(self, [(file, own) for (file, _), own in zip(stretches, ranges, strict=True)])

    def record_layout(self) -> RecordLayout:
        whole = copy.copy(self)
        whole._mapped, whole._selection = self._open, Selection([(0, self._open.count)])
        shards, totals = [], {}
        for pair, size in zip(self.pairs, self._open.sizes.tolist(), strict=True):
            runs, numbers = [RecordRun(pair.bin.path, 0, size, size)], None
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
            ranges = self._selection.between(np.cumsum([0, *self._open.sizes.tolist()]))
            shards = Shards([pair.prefix for pair in self.pairs], list(map(len, ranges)), list)
        return shards._replace(identify=partial(self._identify_shards, shards.sizes))

    def _identify_shards(self, sizes: list[int]) -> list[str]:
        firsts = np.cumsum([0, *sizes]).tolist()
        probes = [first + spread(size, 4) for first, size in zip(firsts, sizes, strict=False)]
        indices = np.concatenate(probes)
        stops = np.minimum(self.metadata(indices).tokens, 256)
        tokens, offsets, _ = self.read_tokens(indices, np.zeros_like(stops), stops)
        edges, prints = offsets[np.cumsum([0, *map(len, probes)])], []
        for at, size in enumerate(sizes):
            measured = self._open.locate(self._items(firsts[at] + spread(size, 256)))
            own = tokens[edges[at] : edges[at + 1]].astype(np.int64)
            prints.append(fingerprint(size, measured.lengths, measured.targets, own))
        return prints

    def fingerprint(self) -> str:
        """A digest of the documents, which does not depend on their dtype or on how they are divided into pairs."""
        measured = self._open.locate(self._items(spread(len(self), 1024)))
        indices = spread(len(self), 64)
        stops = np.minimum(self.metadata(indices).tokens, 1024)
        tokens, _, mask = self.read_tokens(indices, np.zeros_like(stops), stops)
        sizes = [self._selection.key, len(self), self._open.count, self._open.token_count]
        return fingerprint("indexed", sizes, measured.lengths, measured.targets, tokens.astype(np.int64), mask)

    def stamp_lengths(self) -> Stamp | None:
        indexes = (file for pair in self.pairs for file in (pair.idx, pair.mask) if file)
        files = [file._replace(stamp=self._storage.version(file)) for file in indexes]
        key = [self.unit, *self._selection.bounds, files]
        return Stamp(key, str(self._storage.cache_dir)) if type(self) is IndexedDataset else None

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        """The largest id in all pairs, whatever the split, from about `max_tokens` tokens at most."""
        exact = max(self._open.token_count, self._open.count) <= max_tokens
        largest = 0
        for items in self._all_items() if exact else [spread(self._open.count, min(max_tokens, 1024))]:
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
        for start in range(0, self._open.count, _SCAN_ITEMS):
            yield np.arange(start, min(start + _SCAN_ITEMS, self._open.count))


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
