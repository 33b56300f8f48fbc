"""Readers for text files, plain or compressed: a record per line, per paragraph or per file."""

import gzip
import zlib
from bisect import bisect_right, insort
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.online.blocks import (
    FAULT_KEY,
    Cuts,
    EvenCuts,
    FileBlock,
    ReadOptions,
    RecordTooLargeError,
    whole_file,
)
from hyper_parallel.data.online.listing import FileFormat
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo
from hyper_parallel.data.transform import SkipLimit

CHUNK_BYTES = 128 << 10
LINE_ENDS = (b"\n", b"\r")
# A message counts lines through at most this many bytes; further on it names the byte.
_COUNTED_BYTES = 256 << 20
_MARK_BYTES = 1 << 20

_NOT_UTF8 = "is UTF-16 or UTF-32 text. Save it as UTF-8"
_SIGNATURES = {
    BOM_UTF16_LE: _NOT_UTF8,
    BOM_UTF16_BE: _NOT_UTF8,
    b"\x1f\x8b": "holds gzip data. Add .gz to its name",
    b"\x28\xb5\x2f\xfd": "holds zstd data. Add .zst to its name",
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as UTF-8 text",
    b"PAR1\x15": "is a Parquet file. Give it the ending .parquet",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with git lfs pull",
}

# A record's data, its first byte, a byte from which the next record is found, and its line or element number.
Scanned = tuple[Any, int, int, int]


def decode(data: bytes) -> str:
    try:
        return data.removeprefix(BOM_UTF8).decode()  # the codec that does both is written in Python
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 12, 0) : error.end + 12]
        raise RecordError(f"it is not UTF-8 text, near {repr(near)[1:]}. Save the file as UTF-8.") from None


def decompress(stream: BinaryIO, compression: str) -> Any:
    if compression == "gzip":
        return gzip.GzipFile(fileobj=stream)
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")


def split_lines(stream: BinaryIO, limit: int) -> Iterator[bytes]:
    """Yield lines with their ends (LF, CRLF or CR). A line over `limit` bytes may come in several pieces."""
    held: list[bytes] = []
    size, ahead = 0, b""
    while chunk := stream.read(CHUNK_BYTES):
        # A last CR waits for the next chunk, which may begin with its LF.
        chunk, ahead = ahead + chunk, b"\r" if chunk.endswith(b"\r") else b""
        body = chunk[: len(chunk) - len(ahead)]
        # Looking for a line end is many times faster than splitting, which counts in a very long line.
        lines = body.splitlines(keepends=True) if b"\n" in body or b"\r" in body else [body]
        tail = lines.pop() if lines and not lines[-1].endswith(LINE_ENDS) else b""
        if lines and held:
            lines[0] = b"".join([*held, lines[0]])
            held, size = [], 0
        yield from lines
        held.append(tail)
        size += len(tail)
        if size > limit:
            yield b"".join(held)
            held, size = [], 0
    if last := b"".join([*held, ahead]):
        yield last


class TextReader:
    """Reads one record per line. Subclasses override `scan` for other formats.

    In a plain file a place is the record's first byte, so reading can start anywhere and numbers are counted only
    for messages. A compressed file is always read from its start, so there a place is the number itself.
    """

    def __init__(self, file: FileInfo, form: FileFormat, storage: Storage, options: ReadOptions) -> None:
        self.file, self.form, self.storage, self.options = file, form, storage, options
        self._head: bytes | None = None
        self._marks = [(0, 1)]

    def unit(self) -> str:
        return "line"

    def oversized(self) -> dict[str, Any]:
        return self.options.oversized()

    def stop_unless_skipping(self, start: int, number: int) -> None:
        """Called as soon as a record is over the size limit."""
        if not self.options.skips:
            raise RecordTooLargeError(start, number)

    def check(self) -> None:
        """Raise if the file as a whole is unreadable, such as by its encoding."""
        self.head()

    def column_names(self) -> list[str]:
        """All column names if the file is a table, including those that are not read."""
        return []

    def head(self) -> bytes:
        """The first bytes of the text."""
        if self._head is None:
            with self.open() as stream:
                head = stream.read(8 << 10)
            for signature, fault in _SIGNATURES.items():
                if head.startswith(signature):
                    raise DataError(f"{self.file.path} {fault}.")
            if b"\0" in head[:2] and head[:64].count(0) * 3 > len(head[:64]):
                raise DataError(f"{self.file.path} is binary, or {_NOT_UTF8}.")
            self._head = head
        return self._head

    @contextmanager
    def open(self, position: int = 0) -> Iterator[BinaryIO]:
        """Open the decompressed text at byte `position`, which must be 0 for a compressed file."""
        try:
            with self.storage.open(self.file) as stream:
                if self.form.compression is None:
                    stream.seek(position)
                    yield stream
                elif self.file.size == 0:
                    raise EOFError("it is empty")
                else:
                    with decompress(stream, self.form.compression) as text:
                        yield text
        except (OSError, EOFError, zlib.error) as error:
            fault = f"is not a whole {self.form.compression} archive" if self.form.compression else "cannot be read"
            raise DataError(f"{self.file.path} {fault}: {error}. Copy it again, or leave it out.") from None

    def cuts(self) -> Cuts:
        if not self.form.compression:
            return EvenCuts(self.file.size, self.options.block_bytes, self.file.size)
        # An empty archive is a truncated one, so it keeps a block that will say so.
        return whole_file(max(self.file.size, 1))

    def scan(self, start: int, stop: float, number: int) -> Iterator[Scanned]:
        """Yield the records that begin in bytes `start` to `stop`. The line at `start` has the number `number`."""
        limit = self.options.max_record_bytes
        # Starting one byte early makes the first line the rest of one that is not ours, even if only its end.
        position, inside = max(start - 1, 0), start > 0
        with self.open(position) as stream:
            for line in split_lines(stream, limit):
                end = position + len(line)
                if not inside:
                    if len(line) > limit:
                        self.stop_unless_skipping(position, number)
                        yield self.oversized(), position, position + 1, number
                    elif not line.isspace() and (line[0] != BOM_UTF8[0] or line.rstrip() != BOM_UTF8):
                        yield line, position, end, number
                    number += 1
                if end >= stop:
                    return
                position, inside = end, not line.endswith(LINE_ENDS)

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        """Each record's place, its data, and the offset that resumes after it."""
        self.check()
        try:
            if self.form.compression:
                for data, _, _, number in self.scan(0, float("inf"), 1):
                    if number > offset:
                        yield number, data, number
            elif (start := offset or block.start) < block.stop:
                for data, first, after, _ in self.scan(start, block.stop, 1):
                    yield first, data, after
        except RecordTooLargeError as error:
            where = self.where(error.number if self.form.compression else error.start)
            raise SkipLimit(0).refusal(f"{where} of {self.file.path}: {self.oversized()[FAULT_KEY]}") from None

    def number(self, place: int) -> int:
        if self.form.compression:
            return place
        self.check()
        mark, number = self._marks[bisect_right(self._marks, place, key=lambda known: known[0]) - 1]
        try:
            for _, first, _, found in self.scan(mark, place + 1, number):
                if first - mark >= _MARK_BYTES:
                    insort(self._marks, (mark := first, found))
                if first >= place:
                    return found
        except RecordTooLargeError as error:
            if error.start >= place:
                return error.number
            # Blocks are read in any order, so this earlier record has not stopped the run yet.
            skipping = type(self)(self.file, self.form, self.storage, replace(self.options, skips=True))
            return skipping.number(place)
        raise DataError(f"{self.file.path} has changed while it was in use. Start again.")

    def where(self, place: int) -> str:
        if not self.form.compression and place - self._marks[-1][0] > _COUNTED_BYTES:
            return f"the record at byte {place}"
        return f"{self.unit()} {self.number(place)}"


def document_text(data: bytes, document: str) -> str:
    """Decode a document. A whole file keeps its final line end, as source code needs; a line or paragraph does not."""
    text = decode(data)
    if document == "line":
        return text.rstrip("\r\n")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if document == "file" else text.removesuffix("\n")


class DocumentReader(TextReader):
    """Reads a whole file, or paragraphs between blank lines. A document's number is that of its first line."""

    def cuts(self) -> Cuts:
        return super().cuts() if self.form.compression else whole_file(self.file.size)

    def scan(self, start: int, stop: float, number: int) -> Iterator[Scanned]:
        limit, is_whole = self.options.max_record_bytes, self.options.document == "file"
        held: list[bytes] = []
        first, position, first_number, inside = start, start, number, False
        with self.open(start) as stream:
            for line in split_lines(stream, limit):
                is_blank = not is_whole and not inside and not line.removeprefix(BOM_UTF8).strip()
                if is_blank and position > first:
                    yield self._data(held, position - first), first, position, first_number
                position, inside = position + len(line), not line.endswith(LINE_ENDS)
                number += not inside
                if is_blank:
                    held, first, first_number = [], position, number
                elif position - first <= limit:
                    held.append(line)
                else:
                    self.stop_unless_skipping(first, first_number)
        if position > first:
            yield self._data(held, position - first), first, position, first_number

    def _data(self, lines: list[bytes], size: int) -> object:
        return b"".join(lines) if size <= self.options.max_record_bytes else self.oversized()
