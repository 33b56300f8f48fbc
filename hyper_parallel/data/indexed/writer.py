"""Writes a .bin/.idx pair, and a .mask beside it where any document has a loss mask."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hyper_parallel.data.disk import publish
from hyper_parallel.data.errors import DataError, check_choice
from hyper_parallel.data.indexed.formats import (
    DTYPE_CODES,
    MASK_HEADER,
    MASK_PREAMBLE,
    MASK_VERSION,
    MASKED_MODE,
    MAX_SEQUENCE_TOKENS,
    NO_MASK,
    read_pieces,
    write_sequences,
)


def smallest_dtype(largest_id: int) -> np.dtype:
    """The narrowest integer dtype of the format that holds ids up to `largest_id`."""
    return np.dtype(next((t for t in ("uint8", "uint16", "int32") if largest_id <= np.iinfo(t).max), "int64"))


class IndexedWriter:
    """Streams documents to `prefix.bin` and `prefix.idx` in constant memory. The pair appears at `close()`.

    As a context manager it closes on success, and after an error leaves nothing behind.
    """

    def __init__(self, prefix: str | os.PathLike[str], dtype: DTypeLike) -> None:
        self.prefix, self.dtype = os.path.abspath(prefix), np.dtype(dtype)
        check_choice("dtype", str(self.dtype), DTYPE_CODES)
        self.sequences = self.documents = self.tokens = self.targets = 0
        self.masked = self._has_modes = self._closed = False
        self._odd_bits = np.empty(0, bool)
        folder = os.path.dirname(self.prefix)
        os.makedirs(folder, exist_ok=True)
        self._files = ExitStack()
        self._folder = self._files.enter_context(tempfile.TemporaryDirectory(prefix=".writing-", dir=folder))
        self._bin, self._idx, self._mask = self._open("bin"), self._open("idx"), self._open("mask")
        self._starts, self._modes, self._targets = self._open("starts"), self._open("modes"), self._open("targets")
        self._lengths = self._open("lengths")
        self._mask.seek(MASK_PREAMBLE.size)
        self._starts.write(bytes(8))

    def _open(self, name: str) -> IO[bytes]:
        return self._files.enter_context(open(os.path.join(self._folder, name), "w+b"))

    def add_document(
        self,
        tokens: ArrayLike,
        lengths: Sequence[int] | None = None,
        *,
        modes: Sequence[int] | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Add one document. `lengths` cuts it into sequences, each with a mode; `mask` is true on its targets."""
        sizes = np.array([np.size(tokens)] if lengths is None else lengths, np.int64)
        if mask is not None and len(sizes) != 1:
            raise DataError("A document with a loss mask must be one sequence.")
        if modes is not None and len(modes) != len(sizes):
            raise DataError(f"A document of {len(sizes)} sequences needs as many modes, not {len(modes)}.")
        codes = np.zeros(len(sizes), np.int8) if modes is None else np.array(modes, np.int8)
        self._add_sequences(tokens, sizes, mask, None, codes)
        self._has_modes |= modes is not None
        self._end_documents(np.array([self.sequences]))

    def add_documents(
        self, tokens: ArrayLike, lengths: ArrayLike, *, mask: ArrayLike | None = None, masked: ArrayLike | None = None
    ) -> None:
        """Add documents of one sequence each, end to end. `masked` says which of them `mask` applies to (all)."""
        sizes = np.asarray(lengths, np.int64)
        self._add_sequences(tokens, sizes, mask, masked, np.zeros(len(sizes), np.int8))
        self._end_documents(np.arange(self.sequences - len(sizes), self.sequences) + 1)

    def widen(self, largest_id: int) -> None:
        """Change to a wider integer dtype if `largest_id` needs one, rewriting the tokens so far."""
        if self.dtype.kind == "f" or largest_id <= np.iinfo(self.dtype.name).max:
            return
        dtype = smallest_dtype(largest_id)
        wider = self._open(dtype.name)
        wider.writelines(np.frombuffer(piece, self.dtype).astype(dtype).data for piece in read_pieces(self._bin))
        self._bin.truncate(0)
        self._bin, self.dtype = wider, dtype

    def _end_documents(self, ends: np.ndarray) -> None:
        self._starts.write(ends.astype("<i8").data)
        self.documents += len(ends)

    def _add_sequences(
        self,
        tokens: ArrayLike,
        lengths: np.ndarray,
        mask: ArrayLike | None,
        masked: ArrayLike | None,
        modes: np.ndarray,
    ) -> None:
        ids = self._stored(np.asarray(tokens))
        if lengths.min(initial=0) < 0 or lengths.max(initial=0) > MAX_SEQUENCE_TOKENS or lengths.sum() != len(ids):
            raise DataError(f"Lengths must be from 0 to {MAX_SEQUENCE_TOKENS:,} and add up to the {len(ids)} tokens.")
        bits, targets = np.ones(len(ids), bool), np.full(len(lengths), NO_MASK)
        if mask is not None:
            if np.shape(mask) != ids.shape:
                raise DataError(f"A mask of shape {np.shape(mask)} does not fit {len(ids)} tokens.")
            chosen = np.ones(len(lengths), bool) if masked is None else np.asarray(masked, bool)
            bits = np.asarray(mask, bool) | np.repeat(~chosen, lengths)
            before, ends = np.concatenate([[0], np.cumsum(bits)]), np.cumsum(lengths)
            targets = np.where(chosen, before[ends] - before[np.minimum(ends - lengths + 1, ends)], NO_MASK)
            self.masked |= bool(chosen.any())
        bits = np.concatenate([self._odd_bits, bits])
        whole = len(bits) // 8 * 8
        self._mask.write(np.packbits(bits[:whole], bitorder="little").data)
        self._odd_bits = bits[whole:].copy()
        self._bin.write(ids.data)
        self._lengths.write(lengths.astype("<i4").data)
        self._targets.write(targets.astype("<i4").data)
        self._modes.write(modes.data)
        self.sequences += len(lengths)
        self.tokens += len(ids)
        self.targets += int(np.where(targets == NO_MASK, np.maximum(lengths - 1, 0), targets).sum())

    def _stored(self, ids: np.ndarray) -> np.ndarray:
        if ids.ndim != 1 or ids.dtype.kind not in "iuf":
            raise DataError(f"Tokens must be numbers in one dimension, not {ids.dtype} of shape {ids.shape}.")
        with np.errstate(invalid="ignore", over="ignore"):
            stored = np.ascontiguousarray(ids, self.dtype)
            bad = (
                (ids < 0) | (stored.astype(np.int64) != ids)
                if ids.dtype != self.dtype or ids.dtype.kind == "f"
                else ids < 0
            )
        if bad.any():
            raise DataError(
                f"{ids[bad.argmax()]} cannot be stored in {self.prefix}.bin: "
                f"a token id is a whole number of at least 0 that fits {self.dtype}."
            )
        return stored

    def close(self) -> None:
        """Publish the files, replacing any pair at the prefix. The .idx comes last."""
        if self._closed:
            return
        try:
            # Megatron cannot map an empty .bin, so one that has only empty sequences gets a token that none covers.
            filler = int(self.sequences > 0 and self.tokens == 0)
            self._bin.write(bytes(filler * self.dtype.itemsize))
            self._write_index(filler)
            files = (
                {"bin": self._bin} | ({"mask": self._finish_mask(filler)} if self.masked else {}) | {"idx": self._idx}
            )
            for file in files.values():
                file.flush()
            publish(
                {Path(file.name): Path(f"{self.prefix}.{ending}") for ending, file in files.items()},
                stale=[Path(f"{self.prefix}.{ending}") for ending in ("idx", "mask")],
            )
        finally:
            self.discard()

    def _write_index(self, position: int) -> None:
        write_sequences(self._idx, self.dtype, self._lengths, self.sequences, self.documents, position)
        self._idx.writelines(read_pieces(self._starts))
        if self._has_modes:
            self._idx.writelines(read_pieces(self._modes))
        elif self.masked:
            self._idx.writelines(np.full(len(piece), MASKED_MODE, np.int8).data for piece in read_pieces(self._modes))

    def _finish_mask(self, filler: int) -> IO[bytes]:
        self._mask.write(np.packbits(self._odd_bits, bitorder="little").tobytes() + bytes(filler))
        self._mask.writelines(read_pieces(self._targets))
        self._mask.seek(0)
        self._mask.write(MASK_PREAMBLE.pack(MASK_HEADER, MASK_VERSION, self.sequences, self.tokens + filler))
        return self._mask

    def discard(self) -> None:
        """Drop whatever has not been published."""
        self._closed = True
        with suppress(OSError):  # on a full disk, closing fails to flush what is being thrown away
            self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if error_type is None:
            self.close()
        else:
            self.discard()
