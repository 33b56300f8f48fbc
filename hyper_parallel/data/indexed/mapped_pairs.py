"""Open pairs: items to places in their files, and places to tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed import gather
from hyper_parallel.data.indexed.file_map import map_watched, page_by_page
from hyper_parallel.data.indexed.formats.idx import INDEX_PREAMBLE, MEND, IndexFile
from hyper_parallel.data.indexed.formats.mask import NO_MASK, mask_layout
from hyper_parallel.data.indexed.pairs import Pair
from hyper_parallel.data.indexed.read_ahead import Column, ReadAhead, ReadAheadOfNew
from hyper_parallel.data.storage import Storage

# From about here on, a source is shuffled in strata.
_LARGE_INDEX = 1 << 24


class Places(NamedTuple):
    """For each item: its pair, its number there, its first token in the .bin, its length, its targets or NO_MASK."""

    files: np.ndarray
    items: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray


class MappedPairs:
    """Pairs, checked as far as constant time allows. Items, documents or sequences, are numbered across them."""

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
        self._layout = layout = np.array(rows, gather.LAYOUT)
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
        of_index = partial(ReadAheadOfNew, size=index_end) if self.count > _LARGE_INDEX else ReadAhead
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
        bits_at = counts_at = gather.ABSENT
        if pair.mask:
            start = at[pair.mask.path]
            content = self._memory[start : start + pair.mask.size]
            bits_at, counts_at = (start + offset for offset in mask_layout(pair.mask.path, content, index))
        lengths_at = at[pair.idx.path] + INDEX_PREAMBLE.size
        return (
            *(lengths_at, lengths_at + 4 * sequences, lengths_at + 12 * sequences),
            *(at.get(pair.bin.path, gather.ABSENT), bits_at, counts_at),
            *(sequences, documents, pair.bin.size, index.dtype.itemsize.bit_length() - 1),
        )

    def number(self, items: np.ndarray) -> np.ndarray:
        """Each item's pair. `items`, which must be in range, becomes each one's number in that pair."""
        files = np.zeros(len(items), np.int64)
        if len(self._pairs) > 1:
            gather.find_files(self._firsts, items, files)
        return files

    def look_ahead(self, items: np.ndarray) -> None:
        """Start reading the first entries that `locate` needs. Takes over `items` too."""
        ahead = self._documents_ahead if self._unit == "document" else self._sequences_ahead
        ahead.request(self.number(items), items, np.ones(len(items), np.int64))

    def locate(self, items: np.ndarray) -> Places:
        """Where the items lie, with each one's index entries checked. Takes over `items`, as `number` does."""
        if len(items) > 1:  # for one item it would cost more than the read
            self._watch.check()
        files = self.number(items)
        lows, highs, *found = (np.empty(len(items), np.int64) for _ in range(5))
        if self._unit == "document":
            self._documents_ahead.request(files, items, np.ones(len(items), np.int64))
            damaged = gather.find_sequences(self._memory, self._layout, files, items, lows, highs)
        else:
            damaged, lows[:], highs[:] = -1, items, items + 1
        if damaged < 0:
            self._sequences_ahead.request(files, lows, highs - lows)
            damaged = gather.find_tokens(self._memory, self._layout, files, lows, highs, *found)
        if damaged >= 0:
            pair = self._pairs[files[damaged]]
            raise DataError(
                f"{pair.idx.path}{' or its .mask' if pair.mask else ''} is damaged at {self._unit} "
                f"{items[damaged] + 1}: its entries disagree with their neighbours or point outside the .bin. {MEND}"
            )
        return Places(files, items, *found)

    def read_ahead(self, places: Places, starts: np.ndarray, counts: np.ndarray) -> None:
        """Start reading the spans' tokens and masks from local files. It comes before `tokens` and `mask`."""
        positions = places.positions + starts
        self._tokens_ahead.request(places.files, positions, counts)
        if self.masked:
            self._bits_ahead.request(places.files, positions, counts * (places.targets != NO_MASK))

    def tokens(self, places: Places, starts: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The spans end to end, as integers that are known not to be negative."""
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
            gather.copy_spans(source, firsts, sizes, offsets[:-1][chosen], tokens)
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
        chosen = np.flatnonzero((self._layout["bin_at"][files] == gather.ABSENT) & (counts > 0))
        files, shifts = files[chosen], self._layout["shift"][files[chosen]]
        starts, stops = positions[chosen] << shifts, (positions + counts)[chosen] << shifts
        ranges = list(zip([self._pairs[file].bin for file in files], starts.tolist(), stops.tolist(), strict=True))
        pieces = self._storage.read_ranges(ranges)
        for (file, start, stop), piece in zip(ranges, pieces, strict=True):
            if len(piece) != stop - start:
                raise DataError(f"{file.path} gave {len(piece):,} bytes for bytes {start:,} to {stop:,}: it changed.")
        return dict(zip(chosen.tolist(), pieces, strict=True))

    def _refuse(self, bad: np.ndarray, tokens: np.ndarray, places: Places, offsets: np.ndarray) -> None:
        if bad.any():
            span = np.searchsorted(offsets, bad.argmax(), "right") - 1
            raise DataError(
                f"{self._unit.capitalize()} {places.items[span] + 1} of {self._pairs[places.files[span]].bin.path} "
                f"holds {tokens[bad.argmax()]}, and a token id is a whole number of at least 0. "
                "The file is damaged, or was written with a dtype too small for its vocabulary. Prepare it again."
            )

    def mask(self, places: Places, starts: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
        """The spans' masks end to end, true all through an item without one. None where no item has one."""
        chosen = np.flatnonzero(places.targets != NO_MASK) if self.masked else ()
        if not len(chosen):
            return None
        mask = np.ones(offsets[-1], bool)
        gather.copy_bits(self._memory, self._first_bits(places, starts)[chosen], counts[chosen], offsets[chosen], mask)
        return mask

    def count_targets(
        self, places: Places, starts: np.ndarray, counts: np.ndarray, recount: bool = False
    ) -> np.ndarray:
        """The targets after each span's first token. A whole item's count is stored, and used unless `recount`."""
        after_first = np.maximum(counts - 1, 0)
        masked = places.targets != NO_MASK
        targets = np.where(masked, places.targets, after_first)
        chosen = np.flatnonzero(masked & ((counts < places.lengths) | recount))
        if len(chosen):
            self._bits_ahead.request(places.files[chosen], (places.positions + starts)[chosen], counts[chosen])
            firsts = self._first_bits(places, starts)[chosen] + 1
            targets[chosen] = gather.count_bits(self._memory, firsts, after_first[chosen])
        return targets

    def _first_bits(self, places: Places, starts: np.ndarray) -> np.ndarray:
        return 8 * self._layout["bits_at"][places.files] + places.positions + starts
