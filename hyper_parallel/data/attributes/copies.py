"""How often each document of a dataset comes in a pass: the result of `where` and `repeats`, as an index in the cache.

Each shard's result is an entry of its own, so that a new shard is all that is evaluated when one is added. Those are
then joined into one entry, which is the only one that a later start opens. It takes a bit for each document, and one
more for each doubling of the largest `repeats`.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hyper_parallel.data.attributes.columns import DocumentColumns, locate_records, record_numbers
from hyper_parallel.data.attributes.sql import LENGTH, Query
from hyper_parallel.data.attributes.tables import ATTRIBUTES_VERSION, IS_BAD
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.dataset import MeasuredDataset
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import derive_seed, fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.layout import AttributeFiles, RecordLayout, RecordRun
from hyper_parallel.data.mds.shard import SHARD_ENDING
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.storage.memory_map import map_array
from hyper_parallel.data.transform import Transform

MAX_COPIES = 1000
_TRANSFORMED_RECORDS = 256


@kernel
def _look_up(planes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    copies = np.zeros(len(indices), np.int64)
    for plane in range(len(planes)):
        bits = planes[plane]
        for i in range(len(indices)):
            index = np.uint64(indices[i])
            copies[i] |= np.int64((bits[index >> np.uint64(3)] >> (index & np.uint64(7))) & np.uint64(1)) << plane
    return copies


@kernel
def _round(values: np.ndarray, identities: np.ndarray, key: np.uint64, copies: np.ndarray) -> int:
    """Round each value up with the chance of its fraction, by `hash_integers` of its identity.

    Returns the position of the first value that is out of bounds, or -1.
    """
    for i in range(len(values)):
        if not 0 <= values[i] <= MAX_COPIES:
            return i
        mixed = np.uint64(identities[i]) * np.uint64(0x9E3779B97F4A7C15) + key
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform, whole = np.int64((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53, np.int64(values[i])
        copies[i] = whole + (uniform < values[i] - whole)
    return -1


@kernel
def _count(copies: np.ndarray, lengths: np.ndarray, documents: np.ndarray, tokens: np.ndarray) -> None:
    """Add each document, and its length, to the totals of those with as many copies."""
    for i in range(len(copies)):
        documents[copies[i]] += 1
        tokens[copies[i]] += lengths[i]


@kernel
def _move_bits(source: np.ndarray, start: int, count: int, target: np.ndarray, at: int) -> None:
    """Copy `count` bits of each plane from bit `start` to bit `at` of `target`, which is zero there.

    Both need a spare byte after those bits.
    """
    for plane in range(len(source)):
        old, new = source[plane, start >> 3 :], target[plane, at >> 3 :]
        for i in range((count + 7) >> 3):
            bits = (np.int64(old[i]) | np.int64(old[i + 1]) << 8) >> (start & 7) & (1 << min(count - 8 * i, 8)) - 1
            new[i] |= np.uint8(bits << (at & 7) & 255)
            new[i + 1] |= np.uint8(bits << (at & 7) >> 8)


def _pack(copies: np.ndarray) -> np.ndarray:
    """Bit planes, as [bits of the largest value, bytes], with a spare byte."""
    planes = np.zeros((int(copies.max()).bit_length(), (len(copies) + 7) // 8 + 1), np.uint8)
    for bit, plane in enumerate(planes):
        plane[:-1] = np.packbits(copies & 1 << bit != 0, bitorder="little")
    return planes


class Totals(NamedTuple):
    """What a choice keeps of a dataset. The counts of tokens are None where lengths are not known ahead.

    nulls: the documents that were left out because `where` or `repeats` gave null.
    repeated_tokens: those of a pass, with every copy.
    """

    documents: int = 0
    nulls: int = 0
    tokens: int | None = 0
    chosen_tokens: int | None = 0
    repeated_tokens: int | None = 0

    def plus(self, other: Sequence[Any]) -> "Totals":
        return Totals._make(None if None in pair else sum(pair) for pair in zip(self, other, strict=True))


class Batch(NamedTuple):
    """Consecutive documents: their copies, their lengths if those are known, and how many of them gave null."""

    copies: np.ndarray
    lengths: np.ndarray | None
    nulls: int


class Tally:
    """Writes batches to a file as bit planes, and counts them.

    histogram: how many documents have each number of copies.
    """

    def __init__(self, batches: Iterable[Batch], file: IO[bytes]) -> None:
        self.totals, self.sizes, self.histogram = Totals(), [], np.zeros(MAX_COPIES + 1, np.int64)
        for copies, lengths, nulls in (batch for batch in batches if len(batch.copies)):
            np.save(file, _pack(copies))
            self.sizes.append(len(copies))
            by_copies = np.zeros_like(self.histogram)
            known = np.zeros(len(copies), np.int64) if lengths is None else lengths
            _count(copies.astype(np.uint16, copy=False), known, self.histogram, by_copies)
            tokens: list[Any] = [by_copies.sum(), by_copies[1:].sum(), by_copies @ np.arange(len(by_copies))]
            tokens = [None if lengths is None else int(each) for each in tokens]
            self.totals = self.totals.plus([len(copies), nulls, *tokens])

    def summary(self) -> dict[str, Any]:
        return {"totals": self.totals, "sizes": self.sizes, "histogram": np.trim_zeros(self.histogram, "b").tolist()}


# A tally's summary, and what opens its file.
Part = tuple[dict[str, Any], Callable[[], IO[bytes]]]


def stored_part(cache_dir: str, key: Any, batches: Callable[[], Iterable[Batch]]) -> Part:
    """The batches as a part of an index. It is kept in the cache, unless `key` is None."""
    if key is None:
        summary = Tally(batches(), content := io.BytesIO()).summary()
        return summary, partial(io.BytesIO, content.getvalue())

    def build(folder: Path) -> None:
        with open(folder / "planes", "wb") as file:
            (folder / "summary.json").write_text(json.dumps(Tally(batches(), file).summary()))

    folder = cached_folder(cache_dir, "attributes", fingerprint(ATTRIBUTES_VERSION, "part", key), build)
    return json.loads((folder / "summary.json").read_bytes()), lambda: open(folder / "planes", "rb")


class DocumentCopies:
    """How often each document comes in a pass, by the dataset's own indices.

    counts: `counts[c]` documents have more than `c` copies. It is empty if nothing is chosen.
    tokens: those of a pass, with every copy, or None where lengths are not known ahead.
    fingerprints: of each shard's copies. One does not depend on the other shards.
    key: changes with anything that it was made from; None if it is not in the cache.
    """

    def __init__(self, planes: np.ndarray, summary: dict[str, Any], key: str | None) -> None:
        self._planes, self.key = planes, key
        self.totals = Totals(*summary["totals"])
        self.counts: list[int] = summary["counts"]
        self.fingerprints: list[str] = summary["fingerprints"]
        self.tokens = self.totals.repeated_tokens

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the cache's file again, and is not sent a copy of it."""
        return vars(self) | ({"_planes": self._planes.filename} if isinstance(self._planes, np.memmap) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(self._planes, np.ndarray):
            self._planes = map_array(self._planes)

    @classmethod
    def join(cls, cache_dir: str, key: Any, parts: Callable[[], list[Part]], sizes: Sequence[int]) -> "DocumentCopies":
        """The index of these parts, end to end, for shards of these `sizes`. It is cached unless `key` is None."""
        if key is None:
            return cls(*_join(parts(), sizes), None)

        def build(folder: Path) -> None:
            planes, summary = _join(parts(), sizes)
            np.save(folder / "planes.npy", planes)
            (folder / "summary.json").write_text(json.dumps(summary))

        folder = cached_folder(cache_dir, "attributes", fingerprint(ATTRIBUTES_VERSION, key, sizes), build)
        summary = json.loads((folder / "summary.json").read_bytes())
        return cls(map_array(folder / "planes.npy"), summary, folder.name)

    def copies(self, indices: np.ndarray) -> np.ndarray:
        """The copies of the documents at these indices, as int64."""
        indices = np.asarray(indices, np.int64)
        # Seen as unsigned, a negative index is too large as well.
        if len(indices) and indices.view(np.uint64).max() >= self.totals.documents:
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all among {self.totals.documents}.")
        return np.asarray(_look_up(np.asarray(self._planes), indices))

    def chosen(self, copy: int = 0) -> np.ndarray:
        """The sorted indices of the documents that have more than `copy` copies."""
        if copy >= len(self.counts):
            return np.empty(0, np.int64)
        # Compares 64 documents at a time, from the lowest bit up.
        is_more = np.zeros(self._planes.shape[1] // 8, np.uint64)
        for bit, plane in enumerate(self._planes):
            (np.bitwise_and if copy >> bit & 1 else np.bitwise_or)(is_more, plane.view(np.uint64), out=is_more)
        words = np.flatnonzero(is_more)
        bits = np.flatnonzero(np.unpackbits(is_more[words].view(np.uint8), bitorder="little").view(bool))
        return words[bits >> 6] * 64 + (bits & 63)


def _join(parts: Sequence[Part], sizes: Sequence[int]) -> tuple[np.ndarray, dict[str, Any]]:
    totals, histogram = Totals(), np.zeros(MAX_COPIES + 1, np.int64)
    for summary, _ in parts:
        totals = totals.plus(summary["totals"])
        histogram[: len(summary["histogram"])] += np.array(summary["histogram"], np.int64)
    counts = np.trim_zeros(totals.documents - np.cumsum(histogram), "b").tolist()
    planes, first = np.zeros((max(len(counts).bit_length(), 1), totals.documents // 64 * 8 + 16), np.uint8), 0
    for summary, opener in parts:
        with opener() as file:
            for size in summary["sizes"]:
                _move_bits(np.load(file), 0, size, planes, first)
                first += size

    def identify(start: int, stop: int) -> str:
        own = np.zeros((len(planes), (stop - start + 7) // 8 + 1), np.uint8)
        _move_bits(planes, start, stop - start, own, 0)
        # Other shards decide how many planes there are.
        return fingerprint([[bit, fingerprint(plane)] for bit, plane in enumerate(own) if plane.any()])

    prints = [identify(*edges) for edges in pairwise(np.cumsum([0, *sizes]).tolist())]
    return planes, {"totals": totals, "counts": counts, "fingerprints": prints}


def round_copies(values: np.ndarray, identify: Callable[[], np.ndarray], seed: int, subject: str) -> np.ndarray:
    """Whole copies from what `Query.evaluate` gave. `identify` gives the int64 that seeds each one's share."""
    if values.dtype == bool:
        return values.view(np.uint8)
    copies = np.empty(len(values), np.uint16)
    if (wrong := _round(values, identify(), np.uint64(derive_seed(seed, "repeats")), copies)) >= 0:
        raise ConfigError(
            f"{subject} gives {values[wrong]:g} repeats, and they must be from 0 to {MAX_COPIES}. "
            "Bound them with least() and greatest()."
        )
    return copies


def record_lengths(load: Callable[[Any], list[Any]], items: Sequence[Any]) -> np.ndarray:
    """The tokens that each raw record gives, or -1 for a bad one."""
    lengths = []
    for first in range(0, len(items), _TRANSFORMED_RECORDS):
        for outcome in load(list(items[first : first + _TRANSFORMED_RECORDS])):
            is_bad = isinstance(outcome, Exception)
            lengths.append(-1 if is_bad else sum(len(sample["input_ids"]) for sample in outcome))
    return np.array(lengths, np.int64)


class Evaluation:
    """Evaluates a query over the documents that a layout's split owns."""

    def __init__(self, layout: RecordLayout, files: AttributeFiles, query: Query, seed: int, option: str) -> None:
        self._layout, self._storage, self._query, self._seed = layout, files.storage, query, seed
        self._columns = DocumentColumns(layout, files, query.columns, option, query.name)
        self._is_measured = isinstance(layout.whole, MeasuredDataset)
        self._firsts = np.cumsum([0, *(shard.documents for shard in layout.shards)]).tolist()
        self._owned = layout.count_below(np.array(self._firsts)).tolist()

    def index(self, sizes: Sequence[int]) -> DocumentCopies:
        """`sizes` are those of the shards that a state knows, which need not be the layout's."""
        layout, cache_dir, (where, repeats) = self._layout, self._storage.cache_dir, self._query.texts
        key: list[Any] = [where, repeats, repeats and self._seed]
        is_cached = all(shard.stamp is not None for shard in layout.shards)
        if LENGTH in self._query.columns and not self._is_measured:
            code = Transform(getattr(layout.whole, "transform", None)).own_fingerprint
            key, is_cached = [key, code and code()], is_cached and code is not None
        stamps = [[key, *shard[:4], self._split_stamp(number)] for number, shard in enumerate(layout.shards)]

        def parts() -> list[Part]:
            """All counts are checked before any shard is evaluated."""
            keys, found = [[stamp, self._columns.shard_stamp(number)] for number, stamp in enumerate(stamps)], []
            with ProgressDisplay(len(keys)) as progress:
                for number, own in enumerate(keys):
                    progress.show(f"Choosing documents: shard {number + 1:,} of {len(keys):,}", number)
                    found.append(stored_part(cache_dir, own if is_cached else None, partial(self._batches, number)))
            return found

        return DocumentCopies.join(cache_dir, [stamps, self._columns.stamp] if is_cached else None, parts, sizes)

    def _split_stamp(self, number: int) -> list[Any]:
        """The count of a shard's documents that the split owns, and a sample of their numbers."""
        start, stop = self._owned[number : number + 2]
        if stop - start == self._layout.shards[number].documents:
            return [stop - start]
        probes = np.linspace(start, stop - 1, min(stop - start, 256)).astype(np.int64)
        return [stop - start, fingerprint(self._layout.take(probes) - self._firsts[number])]

    def _lengths(self, start: int, stop: int) -> np.ndarray | None:
        layout = self._layout
        if not self._is_measured and LENGTH not in self._query.columns:
            return None
        if layout.lengths is not None:
            return layout.lengths(start, stop)
        if self._is_measured:
            return np.asarray(layout.whole.metadata(np.arange(start, stop)).tokens)
        return record_lengths(layout.whole.load, range(start, stop))

    def _batches(self, number: int) -> Iterator[Batch]:
        layout, shard, first = self._layout, self._layout.shards[number], self._firsts[number]
        index, end = self._owned[number : number + 2]
        if index == end:
            return
        start, last = (layout.take(np.array([index, end - 1])) - first).tolist()
        records, place = record_numbers(shard), shard.name or "the dataset"
        keys = cache(lambda: np.array(list(map(self._share_key, shard.runs)), np.int64))

        def identify(start: int, stop: int, lengths: Any) -> np.ndarray:
            runs, numbers = locate_records(shard, records, start, stop)
            numbers += keys()[runs]
            return numbers + (lengths << 32) if self._is_known_by_name(shard.runs[0]) else numbers

        for arrays, size in self._columns.read(number, start, last + 1, bad=not self._is_measured):
            if (lengths := self._lengths(first + start, first + start + size)) is not None:
                arrays[LENGTH] = lengths
            values, is_null = self._query.evaluate(arrays, size, place)
            copies = round_copies(
                values, partial(identify, start, start + size, lengths), self._seed, f"In {place}, {self._query.name}"
            )
            if not self._is_measured:
                copies, lengths = with_bad_records(copies, arrays), None
                is_null = None if is_null is None else is_null & (copies == 0)
            stop = int(layout.count_below(np.array([first + start + size]))[0])
            own = slice(None) if stop - index == size else layout.take(np.arange(index, stop)) - (first + start)
            nulls = 0 if is_null is None else int(np.count_nonzero(is_null[own]))
            yield Batch(copies[own], None if lengths is None else lengths[own], nulls)
            start, index = start + size, stop

    def _is_known_by_name(self, run: RecordRun) -> bool:
        """Whether a file was prepared and may be gone, or is an MDS shard of tokens and may be unpacked.

        Its name may repeat, so lengths help to tell its records.
        """
        is_mds = self._is_measured and SHARD_ENDING.search(run.file or "") is not None
        return (run.kept is not None or is_mds) and not isinstance(self._layout.records, RecordFiles)

    def _share_key(self, run: RecordRun) -> int:
        """Seeds the fractions of a file's records. Moving the file, or adding others, does not change it."""
        if run.file is None or self._is_known_by_name(run):
            return derive_seed(SHARD_ENDING.sub(".mds", run.file or "").rpartition("/")[2], run.total) >> 1
        return derive_seed(self._storage.fingerprint([self._storage.info(run.file)])) >> 1


def with_bad_records(copies: np.ndarray, arrays: dict[Any, Any]) -> np.ndarray:
    """A bad record that has not been reported yet comes once, so that `data.on_error` decides what becomes of it."""
    is_bad = np.zeros(len(copies), bool)
    if IS_BAD in arrays:
        is_bad |= arrays[IS_BAD].cast("bool").fill_null(False).to_numpy(zero_copy_only=False)
    if LENGTH in arrays:
        is_bad |= arrays[LENGTH] < 0
    return np.where(is_bad, 1, copies).astype(copies.dtype)
