"""Memory-mapped .bin/.idx pairs: finds where documents or sequences lie, and copies their tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.formats import (
    INDEX_PREAMBLE,
    MEND,
    NO_MASK,
    IndexFile,
    count_bits,
    mask_layout,
)
from hyper_parallel.data.indexed.pairs import Pair
from hyper_parallel.data.indexed.read_ahead import Column, ReadAhead, TrackingReadAhead
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.memory_map import map_watched, page_by_page

ABSENT = -1
# A name that ends in _at is a byte of `memory`, or ABSENT. `shift` is log2 of a token's bytes.
LAYOUT = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("lengths_at", "pointers_at", "documents_at", "bin_at", "bits_at", "counts_at"),
            *("sequences", "documents", "bin_size", "shift"),
        )
    ]
)


@kernel
def _int32(memory: np.ndarray, at: int) -> np.int32:
    # The arrays of an .idx are unaligned. With unsigned indices these bytes compile to one load.
    value = np.uint64(0)
    for byte in range(4):
        value |= np.uint64(memory[np.uint64(at) + np.uint64(byte)]) << np.uint64(8 * byte)
    return np.int32(value)


@kernel
def _int64(memory: np.ndarray, at: int) -> np.int64:
    value = np.uint64(0)
    for byte in range(8):
        value |= np.uint64(memory[np.uint64(at) + np.uint64(byte)]) << np.uint64(8 * byte)
    return np.int64(value)


@kernel
def find_files(firsts: np.ndarray, items: np.ndarray, files: np.ndarray) -> None:
    """Fill in each item's file, and number the item within it. `firsts` holds each file's first item."""
    for i in range(len(items)):
        file, count = 0, len(firsts)
        while count > 1:
            half = count >> 1
            file += half * (firsts[np.uint64(file + half)] <= items[i])
            count -= half
        files[i] = file
        items[i] -= firsts[file]


@kernel
def find_sequences(
    memory: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    documents: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> int:
    """Fill in each document's range of sequences. Returns the first that is out of order with its neighbours, or -1."""
    for i in range(len(files)):
        pair, document = layout[np.uint64(files[i])], documents[i]
        at = pair.documents_at
        low, high = _int64(memory, at + 8 * document), _int64(memory, at + 8 * document + 8)
        before = _int64(memory, at + 8 * max(document - 1, 0))
        after = _int64(memory, at + 8 * min(document + 2, pair.documents))
        if not 0 <= before <= low <= high <= after <= pair.sequences:
            return i
        if low in (high, before):
            # A zeroed stretch looks like empty documents and then a long one, so look further back.
            step = 2
            while step <= document:
                if _int64(memory, at + 8 * (document - step)) > low:
                    return i
                step *= 2
        lows[i], highs[i] = low, high
    return -1


@kernel
def find_tokens(
    memory: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    positions: np.ndarray,
    lengths: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Fill in each range of sequences' first token in its .bin, its length, and its stored target count.

    Returns the first range whose sequences do not lie end to end inside the .bin, or -1.
    """
    for i in range(len(files)):
        pair, low, high = layout[np.uint64(files[i])], lows[i], highs[i]
        start = end = _int64(memory, pair.pointers_at + 8 * low) if low < high else np.int64(0)
        if not 0 <= start <= pair.bin_size or start & ((1 << pair.shift) - 1):
            return i
        for sequence in range(low, high):
            length = _int32(memory, pair.lengths_at + 4 * sequence)
            end += np.int64(length) << pair.shift
            last = sequence + 1 == pair.sequences
            following = pair.bin_size if last else _int64(memory, pair.pointers_at + 8 * sequence + 8)
            if length < 0 or end != following or end > pair.bin_size:
                return i
        positions[i], lengths[i], targets[i] = start >> pair.shift, (end - start) >> pair.shift, NO_MASK
        if pair.counts_at != ABSENT and high == low + 1:
            targets[i] = _int32(memory, pair.counts_at + 4 * low)
            if not NO_MASK <= targets[i] < max(lengths[i], 1):
                return i
    return -1


@kernel
def find_lengths(memory: np.ndarray, layout: np.ndarray, files: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """The stored length of each sequence, unchecked."""
    lengths = np.empty_like(sequences)
    for i in range(len(files)):
        lengths[i] = _int32(memory, layout[np.uint64(files[i])].lengths_at + 4 * sequences[i])
    return lengths


@kernel
def copy_spans(source: np.ndarray, firsts: np.ndarray, counts: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """`out[place:place + count] = source[first:first + count]` for each span."""
    for i in range(len(firsts)):
        span, target = source[firsts[i] :], out[places[i] : places[i] + counts[i]]
        for step in range(len(target)):
            target[step] = span[step]


@kernel
def copy_bits(memory: np.ndarray, firsts: np.ndarray, counts: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """Like `copy_spans`, but the source is the bits of `memory`."""
    for i in range(len(firsts)):
        first, place = np.uint64(firsts[i]), np.uint64(places[i])
        for step in range(np.uint64(counts[i])):
            bit = first + step
            out[place + step] = (memory[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & np.uint64(1)


# A source with about this many items or more is shuffled in strata.
_LARGE_INDEX = 1 << 24


class ItemLocations(NamedTuple):
    """For each item: its pair, its number in that pair, its first token in the .bin, its length, and its targets.

    `targets` is `NO_MASK` for an item without a loss mask.
    """

    files: np.ndarray
    items: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray


class MappedPairs:
    """Open pairs, whose items (documents or sequences) are numbered consecutively across all pairs.

    Opening checks only what takes constant time per pair. Index entries are checked when they are read.
    """

    def __init__(self, pairs: Sequence[Pair], unit: str, storage: Storage) -> None:
        self._pairs, self._unit, self._storage = pairs, unit, storage
        ranged = [storage.is_ranged(pair.bin) for pair in pairs]
        files = [file for pair in pairs for file in (pair.idx, pair.mask) if file]
        files += [pair.bin for pair, remote in zip(pairs, ranged, strict=True) if not remote]
        self._memory, starts, self._watch = map_watched([(storage.local_path(file), file.size) for file in files])
        at = {file.path: start for file, start in zip(files, starts, strict=True)}
        with page_by_page(self._memory):
            self.index_files = [IndexFile(p.idx.path, self._memory[at[p.idx.path] :][: p.idx.size]) for p in pairs]
            rows = [self._lay_out(pair, index, at) for pair, index in zip(pairs, self.index_files, strict=True)]
            self.token_count = sum(index.token_count for index in self.index_files)
        self._layout = layout = np.array(rows, LAYOUT)
        self.sizes = counts = self._layout[f"{unit}s"]
        self.count = int(counts.sum())
        self._firsts = np.cumsum(counts) - counts
        self.masked = any(pair.mask for pair in pairs)

        # Pairs of one kind, the same dtype and both local or both remote, are read by one kernel call.
        kinds = [(index.dtype, remote) for index, remote in zip(self.index_files, ranged, strict=True)]
        self._kinds = list(dict.fromkeys(kinds))
        self._kind_of_file = np.array([self._kinds.index(kind) for kind in kinds])
        self._first_token = self._layout["bin_at"] >> self._layout["shift"]
        self._dtype = np.result_type(*(dtype for dtype, _ in self._kinds))

        # An entry is checked against its neighbours, so they are read with it.
        sequences = [Column(layout["lengths_at"], 32), Column(layout["pointers_at"], 64, after=8)]
        index_end = max(at[file.path] + file.size for pair in pairs for file in (pair.idx, pair.mask) if file)
        of_index = partial(TrackingReadAhead, size=index_end) if self.count > _LARGE_INDEX else ReadAhead
        self._lengths_ahead = of_index(self._memory, sequences[:1], len(pairs))
        is_plain = not self.masked and (unit == "sequence" or (layout["sequences"] == layout["documents"]).all())
        # In a large index whose items are one sequence each, planning reads the lengths alone: a fifth of the bytes.
        self.plans_by_lengths = is_plain and self.count > _LARGE_INDEX
        self._documents_ahead, self._sequences_ahead, self._tokens_ahead, self._bits_ahead = (
            kind(self._memory, columns, len(pairs))
            for kind, columns in (
                (of_index, [Column(layout["documents_at"], 64, before=8, after=16)]),
                (of_index, sequences + [Column(layout["counts_at"], 32)] * self.masked),
                (ReadAhead, [Column(layout["bin_at"], 8 << layout["shift"])]),
                (ReadAhead, [Column(layout["bits_at"], 1)]),
            )
        )

    def _lay_out(self, pair: Pair, index: IndexFile, at: dict[str, int]) -> tuple[int, ...]:
        index.check_bin(pair.bin.path, pair.bin.size)
        if self._unit == "document":
            index.check_document_ends()
        sequences, documents = len(index.lengths), len(index.document_starts) - 1
        if pair.shard and (pair.shard.documents, pair.shard.tokens) != (documents, index.token_count):
            raise DataError(f"{pair.idx.path} does not match the manifest of its folder. {MEND}")
        if index.needs_mask and not pair.mask:
            raise DataError(
                f"{pair.prefix}.mask is missing, so the prompts in {pair.bin.path} would be trained on. Copy it too."
            )
        bits_at = counts_at = ABSENT
        if pair.mask:
            start = at[pair.mask.path]
            content = self._memory[start : start + pair.mask.size]
            bits_at, counts_at = (start + offset for offset in mask_layout(pair.mask.path, content, index))
        lengths_at = at[pair.idx.path] + INDEX_PREAMBLE.size
        return (
            *(lengths_at, lengths_at + 4 * sequences, lengths_at + 12 * sequences),
            *(at.get(pair.bin.path, ABSENT), bits_at, counts_at),
            *(sequences, documents, pair.bin.size, index.dtype.itemsize.bit_length() - 1),
        )

    def number(self, items: np.ndarray) -> np.ndarray:
        """Return each item's pair, and overwrite `items`, which must be in range, with their numbers in those pairs."""
        files = np.zeros(len(items), np.int64)
        if len(self._pairs) > 1:
            find_files(self._firsts, items, files)
        return files

    def look_ahead(self, items: np.ndarray) -> None:
        """Start reading the first index entries that `locate` will need. This overwrites `items`."""
        ahead = self._documents_ahead if self._unit == "document" else self._sequences_ahead
        ahead = self._lengths_ahead if self.plans_by_lengths else ahead
        ahead.request(self.number(items), items, np.ones(len(items), np.int64))

    def lengths(self, items: np.ndarray) -> np.ndarray:
        """Where it `plans_by_lengths`, the items' lengths. `locate` checks them against the other entries later."""
        self._watch.check()
        files = self.number(numbers := items.copy())
        self._lengths_ahead.request(files, numbers, np.ones(len(items), np.int64))
        lengths = find_lengths(self._memory, self._layout, files, numbers)
        # An item that looks empty is never read, so it is checked now.
        if (is_empty := lengths <= 0).any():
            lengths[is_empty] = self.locate(items[is_empty]).lengths
        return lengths

    def scan_lengths(self, start: int, stop: int) -> np.ndarray:
        """`lengths` for consecutive items of one pair. They are read and not mapped, so a scan holds no memory."""
        file = int(self._firsts.searchsorted(start, "right")) - 1
        at = INDEX_PREAMBLE.size + 4 * (start - int(self._firsts[file]))
        path = self._storage.local_path(self._pairs[file].idx)
        return np.fromfile(path, "<i4", stop - start, offset=at).astype(np.int64)

    def locate(self, items: np.ndarray) -> ItemLocations:
        """Find the items and check their index entries. This overwrites `items`, as `number` does."""
        if len(items) > 1:  # for one item it would cost more than the read
            self._watch.check()
        files = self.number(items)
        lows, highs, *found = (np.empty(len(items), np.int64) for _ in range(5))
        if self._unit == "document":
            self._documents_ahead.request(files, items, np.ones(len(items), np.int64))
            damaged = find_sequences(self._memory, self._layout, files, items, lows, highs)
        else:
            damaged, lows[:], highs[:] = -1, items, items + 1
        if damaged < 0 and self.plans_by_lengths and (is_other := (lows != items) | (highs != items + 1)).any():
            raise DataError(
                f"{self._pairs[files[is_other.argmax()]].idx.path} has as many documents as sequences, but document "
                f"{items[is_other.argmax()] + 1} is not the sequence of that number. {MEND}"
            )
        if damaged < 0:
            self._sequences_ahead.request(files, lows, highs - lows)
            damaged = find_tokens(self._memory, self._layout, files, lows, highs, *found)
        if damaged >= 0:
            pair = self._pairs[files[damaged]]
            raise DataError(
                f"{pair.idx.path}{' or its .mask' if pair.mask else ''} is damaged at {self._unit} "
                f"{items[damaged] + 1}: its entries disagree with their neighbours or point outside the .bin. {MEND}"
            )
        return ItemLocations(files, items, *found)

    def read_ahead(self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray) -> None:
        """Start reading the spans' tokens and masks from local files. Call it before `tokens` and `mask`."""
        positions = places.positions + starts
        self._tokens_ahead.request(places.files, positions, counts)
        if self.masked:
            self._bits_ahead.request(places.files, positions, counts * (places.targets != NO_MASK))

    def tokens(self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The spans' tokens, concatenated, and checked to be integers of at least 0."""
        tokens = np.empty(offsets[-1], self._dtype)
        positions = places.positions + starts
        fetched = self._fetch(places.files, positions, counts)
        for kind, (dtype, remote) in enumerate(self._kinds):
            chosen = np.flatnonzero(self._kind_of_file[places.files] == kind) if len(self._kinds) > 1 else slice(None)
            sizes = counts[chosen]
            if remote:
                source = np.frombuffer(b"".join(fetched.get(i, b"") for i in np.arange(len(counts))[chosen]), dtype)
                firsts = np.cumsum(sizes) - sizes
            else:
                source = self._memory.view(dtype)
                firsts = self._first_token[places.files[chosen]] + positions[chosen]
            copy_spans(source, firsts, sizes, offsets[:-1][chosen], tokens)
        if tokens.dtype.kind == "f":
            self._refuse(~((tokens >= 0) & (tokens < 2**53) & (tokens == np.floor(tokens))), tokens, places, offsets)
            return tokens.astype(np.int64)
        if tokens.dtype.kind == "i" and tokens.min(initial=0) < 0:
            self._refuse(tokens < 0, tokens, places, offsets)
        return tokens

    def _fetch(self, files: np.ndarray, positions: np.ndarray, counts: np.ndarray) -> dict[int, bytes]:
        """The bytes of each remote span, from one call to the storage."""
        if not any(remote for _, remote in self._kinds):
            return {}
        chosen = np.flatnonzero((self._layout["bin_at"][files] == ABSENT) & (counts > 0))
        files, shifts = files[chosen], self._layout["shift"][files[chosen]]
        starts, stops = positions[chosen] << shifts, (positions + counts)[chosen] << shifts
        ranges = list(zip([self._pairs[file].bin for file in files], starts.tolist(), stops.tolist(), strict=True))
        pieces = self._storage.read_ranges(ranges)
        for (file, start, stop), piece in zip(ranges, pieces, strict=True):
            if len(piece) != stop - start:
                raise DataError(f"{file.path} gave {len(piece):,} bytes for bytes {start:,} to {stop:,}: it changed.")
        return dict(zip(chosen.tolist(), pieces, strict=True))

    def _refuse(self, bad: np.ndarray, tokens: np.ndarray, places: ItemLocations, offsets: np.ndarray) -> None:
        if bad.any():
            span = np.searchsorted(offsets, bad.argmax(), "right") - 1
            raise DataError(
                f"{self._unit.capitalize()} {places.items[span] + 1} of {self._pairs[places.files[span]].bin.path} "
                f"holds {tokens[bad.argmax()]}, and a token id is a whole number of at least 0. "
                "The file is damaged, or was written with a dtype too small for its vocabulary. Prepare it again."
            )

    def mask(
        self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray | None:
        """The spans' loss masks, concatenated, or None if no item has one. An item without a mask is all true."""
        chosen = np.flatnonzero(places.targets != NO_MASK) if self.masked else ()
        if not len(chosen):
            return None
        mask = np.ones(offsets[-1], bool)
        copy_bits(self._memory, self._first_bits(places, starts)[chosen], counts[chosen], offsets[chosen], mask)
        return mask

    def count_targets(
        self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray, recount: bool = False
    ) -> np.ndarray:
        """The number of targets after each span's first token. Whole items use their stored count, unless `recount`."""
        after_first = np.maximum(counts - 1, 0)
        masked = places.targets != NO_MASK
        targets = np.where(masked, places.targets, after_first)
        chosen = np.flatnonzero(masked & ((counts < places.lengths) | recount))
        if len(chosen):
            self._bits_ahead.request(places.files[chosen], (places.positions + starts)[chosen], counts[chosen])
            firsts = self._first_bits(places, starts)[chosen] + 1
            targets[chosen] = count_bits(self._memory, firsts, after_first[chosen])
        return targets

    def _first_bits(self, places: ItemLocations, starts: np.ndarray) -> np.ndarray:
        return 8 * self._layout["bits_at"][places.files] + places.positions + starts
