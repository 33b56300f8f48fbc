"""Open .bin/.idx pairs: finds where documents or sequences lie, and copies their tokens.

The kernels take `memory` and `at` as `ColumnReader.read` gives them.
"""

from typing import NamedTuple

import numpy as np

from hyper_parallel.data.constants import INDEX_DTYPE_CODES
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.formats import INDEX_PREAMBLE, MEND, NO_MASK, count_bits
from hyper_parallel.data.indexed.pair_table import ABSENT, PairTable
from hyper_parallel.data.indexed.read_ahead import Column, ColumnReader, ReadAhead, TrackingReadAhead
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_set import FileSet

# `shift` is log2 of a token's bytes.
LAYOUT = np.dtype(
    [(name, np.int64) for name in ("sequences", "documents", "bin_size", "shift", "has_mask", "has_gaps")]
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
    at: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    documents: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> tuple[int, np.ndarray]:
    """Fill in each document's range of sequences.

    Returns the first that is out of order with its neighbours, or -1; and those that are empty or follow one that is.
    """
    suspects, count = np.empty_like(files), 0
    for i in range(len(files)):
        pair, document, first = layout[np.uint64(files[i])], documents[i], at[i, 0]
        low, high = _int64(memory, first + 8 * document), _int64(memory, first + 8 * document + 8)
        before = _int64(memory, first + 8 * max(document - 1, 0))
        after = _int64(memory, first + 8 * min(document + 2, pair.documents))
        if not 0 <= before <= low <= high <= after <= pair.sequences:
            return i, suspects[:0]
        if low in (high, before) and document > 1:
            suspects[count], count = i, count + 1
        lows[i], highs[i] = low, high
    return -1, suspects[:count]


@kernel
def find_tokens(
    memory: np.ndarray,
    at: np.ndarray,
    layout: np.ndarray,
    files: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    positions: np.ndarray,
    lengths: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Fill in each range of sequences' first byte in its .bin, its length, and its stored target count.

    Returns the first range whose sequences do not lie end to end inside the .bin, or -1.
    """
    for i in range(len(files)):
        pair, low, high = layout[np.uint64(files[i])], lows[i], highs[i]
        lengths_at, pointers_at = at[i, 0], at[i, 1]
        start = end = _int64(memory, pointers_at + 8 * low) if low < high else np.int64(0)
        if not 0 <= start <= pair.bin_size or (
            high > low + 1 if pair.has_gaps else start & ((1 << pair.shift) - 1) > 0
        ):
            return i
        for sequence in range(low, high):
            length = _int32(memory, lengths_at + 4 * sequence)
            end += np.int64(length) << pair.shift
            last = sequence + 1 == pair.sequences
            following = pair.bin_size if last else _int64(memory, pointers_at + 8 * sequence + 8)
            if length < 0 or (end != following and not (pair.has_gaps and end < following)) or end > pair.bin_size:
                return i
        positions[i], lengths[i], targets[i] = start, (end - start) >> pair.shift, NO_MASK
        if pair.has_mask and high == low + 1:
            targets[i] = _int32(memory, at[i, 2] + 4 * low)
            if not NO_MASK <= targets[i] < max(lengths[i], 1):
                return i
    return -1


@kernel
def find_entries(memory: np.ndarray, at: np.ndarray, numbers: np.ndarray, width: int) -> np.ndarray:
    """The integers of `width` bytes at these places of the first column, unchecked."""
    entries = np.empty_like(numbers)
    for i in range(len(numbers)):
        first = at[i, 0] + width * numbers[i]
        entries[i] = _int32(memory, first) if width == 4 else _int64(memory, first)
    return entries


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
    """For each item: its pair, its number in that pair, its first byte in the .bin, its length, and its targets.

    `targets` is `NO_MASK` for an item without a loss mask.
    """

    files: np.ndarray
    items: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray


class MappedPairs:
    """Open pairs, whose items (documents or sequences) are numbered consecutively across all pairs.

    Index entries are checked when they are read.
    """

    def __init__(self, table: PairTable, storage: Storage) -> None:
        self._pairs, self._unit, self._storage, self.masked = table.files, table.unit, storage, table.masked
        pairs, headers = table.files, table.headers
        self._firsts = np.cumsum(table.sizes) - table.sizes
        self._is_ranged = ranged = np.array([pair.bin.path[0] != "/" and storage.is_ranged(pair.bin) for pair in pairs])

        # Pairs of one kind, the same dtype and both local or both remote, are read by one kernel call.
        kinds, self._kind_of_file = np.unique(2 * headers["dtype"] + ranged, return_inverse=True)
        self._kinds = [(np.dtype(INDEX_DTYPE_CODES[kind // 2]), kind % 2 == 1) for kind in kinds.tolist()]
        self._dtype = np.result_type(*(dtype for dtype, _ in self._kinds))
        self._shifts = np.array([dtype.itemsize.bit_length() - 1 for dtype, _ in self._kinds])[self._kind_of_file]

        self._layout = layout = np.empty(len(pairs), LAYOUT)
        sequences, has_mask = headers["sequences"], headers["bits_at"] != ABSENT
        layout["sequences"], layout["documents"], layout["shift"] = sequences, headers["documents"], self._shifts
        layout["bin_size"], layout["has_gaps"] = [pair.bin.size for pair in pairs], [pair.has_gaps for pair in pairs]
        layout["has_mask"] = has_mask

        # The index comes first to the process's mappings: every rank reads all of it, and only its own tokens.
        self._index = FileSet([pair.idx for pair in pairs] + [pair.mask for pair in pairs if pair.mask], storage)
        self._bins = FileSet([pairs[number].bin for number in np.flatnonzero(~ranged).tolist()], storage)
        lengths_at = self._index.starts[: len(pairs)] + INDEX_PREAMBLE.size
        bin_at, mask_at = np.full(len(pairs), ABSENT), np.zeros(len(pairs), np.int64)
        bin_at[~ranged], mask_at[has_mask] = self._bins.starts, self._index.starts[len(pairs) :]

        is_large = table.count > _LARGE_INDEX
        is_plain = not self.masked and (self._unit == "sequence" or (sequences == headers["documents"]).all())
        # Where items are one sequence each, planning can read the lengths alone: a fifth of the bytes, in one place.
        self.plans_by_lengths = is_plain and (is_large or self._index.memory is None)

        def of_index(*columns: Column) -> ColumnReader:
            return ColumnReader(self._index, columns, len(pairs), TrackingReadAhead if is_large else ReadAhead)

        # An entry is checked against its neighbours, so they are read with it.
        lengths, pointers = Column(lengths_at, 32), Column(lengths_at + 4 * sequences, 64, after=8)
        self._lengths = of_index(lengths)
        self._documents = of_index(Column(lengths_at + 12 * sequences, 64, before=8, after=16))
        self._sequences = of_index(lengths, pointers, *[Column(mask_at + headers["counts_at"], 32)] * self.masked)
        self._bits = ColumnReader(self._index, [Column(mask_at + headers["bits_at"], 1)], len(pairs))
        self._bytes = ColumnReader(self._bins, [Column(bin_at, 8)], len(pairs))

    def number(self, items: np.ndarray) -> np.ndarray:
        """Return each item's pair, and overwrite `items`, which must be in range, with their numbers in those pairs."""
        files = np.zeros(len(items), np.int64)
        if len(self._pairs) > 1:
            find_files(self._firsts, items, files)
        return files

    def look_ahead(self, items: np.ndarray) -> None:
        """Start reading the first index entries that `locate` will need. This overwrites `items`."""
        ahead = self._documents if self._unit == "document" else self._sequences
        ahead = self._lengths if self.plans_by_lengths else ahead
        ahead.request(self.number(items), items, np.ones(len(items), np.int64))

    def lengths(self, items: np.ndarray) -> np.ndarray:
        """Where it `plans_by_lengths`, the items' lengths. `locate` checks them against the other entries later."""
        self._index.check(len(items))
        files = self.number(numbers := items.copy())
        lengths = find_entries(*self._lengths.read(files, numbers, np.ones(len(items), np.int64)), numbers, 4)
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
            self._index.check(len(items))
            self._bins.check(len(items))
        files = self.number(items)
        lows, highs, *found = (np.empty(len(items), np.int64) for _ in range(5))
        if self._unit == "document":
            entries = self._documents.read(files, items, np.ones(len(items), np.int64))
            damaged, suspects = find_sequences(*entries, self._layout, files, items, lows, highs)
            if len(suspects):
                damaged = self._find_zeroed(suspects, files, items, lows)
        else:
            damaged, lows[:], highs[:] = -1, items, items + 1
        if damaged < 0 and self.plans_by_lengths and (is_other := (lows != items) | (highs != items + 1)).any():
            raise DataError(
                f"{self._pairs[files[is_other.argmax()]].idx.path} has as many documents as sequences, but document "
                f"{items[is_other.argmax()] + 1} is not the sequence of that number. {MEND}"
            )
        if damaged < 0:
            entries = self._sequences.read(files, lows, highs - lows)
            damaged = find_tokens(*entries, self._layout, files, lows, highs, *found)
        if damaged >= 0:
            pair = self._pairs[files[damaged]]
            raise DataError(
                f"{pair.idx.path}{' or its .mask' if pair.mask else ''} is damaged at {self._unit} "
                f"{items[damaged] + 1}: its entries disagree with their neighbours or point outside the .bin. {MEND}"
            )
        return ItemLocations(files, items, *found)

    def _find_zeroed(self, suspects: np.ndarray, files: np.ndarray, documents: np.ndarray, lows: np.ndarray) -> int:
        """A zeroed stretch looks like empty documents and then a long one, so look further back for one, or -1."""
        earlier = documents[suspects, None] - (2 << np.arange(int(documents[suspects].max()).bit_length()))
        which, earlier = suspects[np.nonzero(earlier >= 0)[0]], earlier[earlier >= 0]
        entries = self._documents.read(files[which], earlier, np.ones_like(earlier), ahead=False)
        damaged = which[find_entries(*entries, earlier, 8) > lows[which]]
        return int(damaged[0]) if len(damaged) else -1

    def byte_ranges(
        self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each span's start and stop in its .bin, in bytes."""
        shifts = self._shifts[places.files]
        firsts = places.positions + (starts << shifts)
        return firsts, firsts + (counts << shifts)

    def read_ahead(self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray) -> None:
        """Start reading the spans' tokens and masks from local files."""
        firsts, stops = self.byte_ranges(places, starts, counts)
        self._bytes.request(places.files, firsts, stops - firsts)
        if self.masked:
            self._bits.request(places.files, self._first_bits(places, starts), counts * (places.targets != NO_MASK))

    def tokens(self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The spans' tokens, concatenated, and checked to be integers of at least 0."""
        tokens = np.empty(offsets[-1], self._dtype)
        firsts, stops = self.byte_ranges(places, starts, counts)
        fetched = self._fetch(places.files, firsts, stops)
        for kind, (dtype, remote) in enumerate(self._kinds):
            chosen = np.flatnonzero(self._kind_of_file[places.files] == kind) if len(self._kinds) > 1 else slice(None)
            sizes = (stops - firsts)[chosen]
            packed = sizes.cumsum() - sizes
            if remote:
                own = np.frombuffer(b"".join(fetched.get(i, b"") for i in np.arange(len(counts))[chosen]), dtype)
            else:
                # Bytes are copied, since tokens may be unaligned in their file.
                memory, at = self._bytes.read(places.files[chosen], firsts[chosen], sizes)
                own = tokens if len(self._kinds) == 1 else np.empty(counts[chosen].sum(), dtype)
                copy_spans(memory, at[:, 0] + firsts[chosen], sizes, packed, own.view(np.uint8))
            if own is not tokens:
                copy_spans(own, packed // dtype.itemsize, counts[chosen], offsets[:-1][chosen], tokens)
        if tokens.dtype.kind == "f":
            self._refuse(~((tokens >= 0) & (tokens < 2**53) & (tokens == np.floor(tokens))), tokens, places, offsets)
            return tokens.astype(np.int64)
        if tokens.dtype.kind == "i" and tokens.min(initial=0) < 0:
            self._refuse(tokens < 0, tokens, places, offsets)
        return tokens

    def _fetch(self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> dict[int, bytes]:
        """The bytes of each remote span, from one call to the storage."""
        if not any(remote for _, remote in self._kinds):
            return {}
        chosen = np.flatnonzero(self._is_ranged[files] & (stops > starts))
        bins = [self._pairs[file].bin for file in files[chosen]]
        ranges = list(zip(bins, starts[chosen].tolist(), stops[chosen].tolist(), strict=True))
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
        if not self.masked or not len(chosen := np.flatnonzero(places.targets != NO_MASK)):
            return None
        mask = np.ones(offsets[-1], bool)
        copy_bits(*self._read_bits(places, starts, counts, chosen), counts[chosen], offsets[chosen], mask)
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
            memory, firsts = self._read_bits(places, starts, counts, chosen)
            targets[chosen] = count_bits(memory, firsts + 1, after_first[chosen])
        return targets

    def _first_bits(self, places: ItemLocations, starts: np.ndarray) -> np.ndarray:
        return (places.positions >> self._shifts[places.files]) + starts

    def _read_bits(
        self, places: ItemLocations, starts: np.ndarray, counts: np.ndarray, chosen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bytes that hold the masks of the chosen spans, and each one's first bit there."""
        firsts = self._first_bits(places, starts)[chosen]
        memory, at = self._bits.read(places.files[chosen], firsts, counts[chosen])
        return memory, 8 * at[:, 0] + firsts
