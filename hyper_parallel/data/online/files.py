"""A set of raw data files, read block by block."""

import copy
import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.dataset import Origin, Shards
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.hashing import derive_seed, fingerprint
from hyper_parallel.data.online.blocks import (
    BLOCK_BYTES,
    FAULT_KEY,
    MAX_RECORD_BYTES,
    BlockList,
    Cuts,
    FileBlock,
    RawRecord,
    ReadOptions,
)
from hyper_parallel.data.online.columns import check_lone_column, match_columns
from hyper_parallel.data.online.csv_reader import CsvReader
from hyper_parallel.data.online.event_log import EVENTS, ChatJsonReader
from hyper_parallel.data.online.json_reader import JsonReader, parse_json
from hyper_parallel.data.online.listing import FileFormat, file_format, find_files
from hyper_parallel.data.online.mds_reader import MdsReader
from hyper_parallel.data.online.tar_reader import TarReader
from hyper_parallel.data.online.text_reader import CHUNK_BYTES, DocumentReader, TextReader, decompress, document_text
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo, is_remote

if TYPE_CHECKING:
    from hyper_parallel.data.online.table_reader import ArrowReader, ParquetReader

__all__ = ["BLOCK_BYTES", "MAX_RECORD_BYTES", "FileBlock", "RawRecord", "RecordFiles"]

# Blocks, places and offsets are stored in states and caches: a change to any of them is a new version.
READER_VERSION = 1
_KEPT_READERS = 64
_PROBED_FOOTERS = 16


class RecordFiles:
    """The records of a file, glob, folder or list. It holds no open file, and pickles.

    `read_block(block)` gives the raw records of one of `blocks`, and `parse(raw)` makes a dict of one.
    `IndexedRecords` reads them by number.

    columns: those that may be needed, the main one first. A table must have one; case and outer spaces are ignored.
    max_record_bytes: a larger record is a bad record.
    block_bytes: the size of a block, where the format lets us choose.
    csv_delimiter, csv_header_line: None takes them from the file.
    csv_quotes: false reads `"` as ordinary text. None is true, except that a TSV row is bad if it may be several.
    skips: false raises at a record over `max_record_bytes` as soon as it is, without passing over the rest of it.
    document: what a record of a text file is: a line, a paragraph or the file.
    optional_columns: these join `columns`, and so the cache key, only where the first table of a format has them.
        With `events` among them, a JSON log gives a record for each thread, and a JSON list is a record's `messages`.
    """

    # The sizes that truncated archives had before they were replaced. Only fingerprints use them: see `before_mending`.
    former_sizes: Mapping[FileInfo, int] | None = None

    def __init__(
        self,
        path: Any,
        *,
        storage: Storage | None = None,
        columns: Sequence[str] | None = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
        block_bytes: int = BLOCK_BYTES,
        csv_delimiter: str | None = None,
        csv_header_line: int | None = None,
        csv_quotes: bool | None = None,
        document: str = "line",
        optional_columns: Sequence[str] = (),
        skips: bool = True,
    ) -> None:
        delimiter = "\t" if csv_delimiter in ("tab", "\\t") else csv_delimiter
        wanted = tuple(columns) if columns else None
        table = delimiter, csv_header_line, csv_quotes
        self.options = ReadOptions(
            wanted, max_record_bytes, block_bytes, *table, document, skips, EVENTS in optional_columns
        )
        self.storage = storage or Storage()
        self.files = find_files(path, self.storage, document=document)
        self.formats = [cast(FileFormat, file_format(file.path, document)) for file in self.files]
        self._reader = lru_cache(_KEPT_READERS)(self._make_reader)
        # One file of each format shows a wrong column or encoding at once, without opening a whole corpus.
        firsts = {form: file for file, form in reversed(list(enumerate(self.formats)))}.values()
        for file in firsts:
            self._reader(file).check()
        names = tuple(dict.fromkeys(name for file in firsts for name in self._reader(file).column_names()))
        # A table without the main column is read whole.
        self.unread_columns: list[str] = []
        if wanted and wanted[0] in (read := match_columns(names, wanted)).values():
            found = match_columns(names, tuple(optional_columns)) if "input_ids" in read.values() else {}
            self.unread_columns = [name for name in names if name and name not in read | found]
            if found:
                self.options = replace(self.options, columns=(*wanted, *found.values()))
                self._reader.cache_clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reader = lru_cache(_KEPT_READERS)(self._make_reader)

    def _make_reader(self, file: int) -> "TextReader | ParquetReader | ArrowReader | TarReader | MdsReader":
        form = self.formats[file]
        arguments = (self.files[file], form, self.storage, self.options)
        if form.name in ("parquet", "arrow"):
            from hyper_parallel.data.online.table_reader import ArrowReader, ParquetReader

            return ParquetReader(*arguments) if form.name == "parquet" else ArrowReader(*arguments)
        if self.options.document != "line":
            return DocumentReader(*arguments)
        if form.name in ("tar", "mds"):
            return TarReader(*arguments) if form.name == "tar" else MdsReader(*arguments)
        json_reader = ChatJsonReader if self.options.reads_logs else JsonReader
        return {"json": json_reader, "csv": CsvReader, "text": TextReader}[form.name](*arguments)

    @cached_property
    def _fingerprint(self) -> str:
        options = self.options.identity()
        forms = [(form.name, form.compression) for form in self.formats]
        return fingerprint(
            "files", READER_VERSION, self.storage.fingerprint(self.files, self.former_sizes), forms, options
        )

    def fingerprint(self) -> str:
        """A digest of the content and the read options; moving or touching the files keeps it."""
        return self._fingerprint

    def _vouched_quotes(self) -> list[str]:
        """What a cache key needs beside the fingerprint, since `csv_quotes=true` reads rows that None refuses."""
        return ["quotes"] * bool(self.options.csv_quotes and any(form.name == "csv" for form in self.formats))

    def cache_key(self) -> str:
        """The fingerprint with each file's size and version, so that an edit changes it."""
        versions = [(file.size, self.storage.version(file)) for file in self.files]
        return fingerprint(self.fingerprint(), *self._vouched_quotes(), self.options.columns, versions)

    @cached_property
    def blocks(self) -> BlockList:
        """All blocks, in file order. A block may turn out to hold no record.

        Listing them reads the footer of each Parquet and Arrow file, and the first bytes of each large .json file.
        """

        def cut(file: int) -> Cuts:
            return self._reader(file).cuts()

        numbers = range(len(self.files))
        if not any(is_remote(file.path) for file in self.files):
            return BlockList([cut(file) for file in numbers])
        with ThreadPoolExecutor(16) as pool:
            return BlockList(list(pool.map(cut, numbers)))

    def refusal(self) -> str | None:
        """Why these files cannot be trained on, though each of their records can be read; or None if they can."""
        tables = [file for file, form in enumerate(self.formats) if form.name == "arrow"]
        with ThreadPoolExecutor(16) as pool:
            finished = list(pool.map(lambda file: cast("ArrowReader", self._reader(file)).is_finished(), tables))
        if all(finished):
            return None
        return (
            f"{finished.count(False):,} of {len(tables):,} Arrow files have no end-of-stream mark, so they may have "
            f"been cut short, such as {self.files[tables[finished.index(False)]].path}. Copy them again or leave them "
            "out. If they are whole, write them again, and close the writer."
        )

    def estimate_rows(self) -> float | None:
        """The rows in all files, judged by the counts in the first few. None unless all are Parquet or MDS."""
        if any(form.name not in ("parquet", "mds") for form in self.formats):
            return None
        probed = self.files[:_PROBED_FOOTERS]
        rows = sum(cast("ParquetReader | MdsReader", self._reader(file)).count_rows() for file in range(len(probed)))
        return rows * sum(file.size for file in self.files) / sum(file.size for file in probed)

    def read_block(self, block: FileBlock, offset: int = 0) -> Iterator[tuple[RawRecord, int]]:
        """The block's records, each with the offset that resumes after it. Damage to a whole file is a `DataError`.

        Resuming seeks to the record. In Parquet it decodes from the start of a row group, and in a compressed file or
        a remote Arrow stream from the start of the file. Memory is bounded by the largest record, Parquet page or
        compressed Arrow batch.
        """
        file = block.file
        for place, data, after in self._reader(file).read(block, offset):
            yield RawRecord(file, place, data), after

    def parse(self, raw: Sequence[Any]) -> dict[str, Any]:
        """The record, with its file under `ONLINE_SOURCE_PATH_KEY`. A `RecordError` gives only the cause."""
        file, _, data = raw
        if isinstance(data, dict):
            if FAULT_KEY in data:
                raise RecordError(f"{data[FAULT_KEY]}.")
            record = dict(data)
        elif self.formats[file].name == "json":
            # A byte-order mark and a line end may lie outside the record.
            is_whole_file = not self.formats[file].compression and len(data) + 5 >= self.files[file].size
            record = parse_json(data, self.options.columns, is_whole_file, self.options.reads_logs)
            if "text" not in record and self.options.columns and self.options.columns[:2] == ("text", "input_ids"):
                check_lone_column(record, lambda: cast(JsonReader, self._reader(file)).lone_column)
        else:
            record = {"text": document_text(data, self.options.document)}
        record[ONLINE_SOURCE_PATH_KEY] = self.files[file].path
        return record

    def parse_each(self, raws: Iterable[Sequence[Any]]) -> list[Any]:
        """Parse several records. A bad one gives its `RecordError` in its place."""
        records: list[Any] = []
        for raw in raws:
            try:
                records.append(self.parse(raw))
            except RecordError as error:
                records.append(error)
        return records

    def origin(self, raw: Sequence[Any]) -> Origin:
        """The record's file, and its line, element or row number from 1. This may read the file up to the record."""
        return Origin(self.files[raw[0]].path, self._reader(raw[0]).number(raw[1]))

    def where(self, raw: Sequence[Any]) -> str:
        """The record's location for a message, such as `line 17 of a.jsonl`."""
        return f"{self._reader(raw[0]).where(raw[1])} of {self.files[raw[0]].path}"


def shards_of_files(files: RecordFiles, sizes: list[int], code: Callable[[], str], split: Any) -> Shards:
    """The shards of a dataset over raw files. `code` gives the transform's fingerprint, and `split` names the split."""

    def identify() -> list[str]:
        with ThreadPoolExecutor(16) as pool:
            contents = pool.map(lambda file: files.storage.fingerprint([file], files.former_sizes), files.files)
        reading = files.options.identity(), code() + str(split or "")
        return [
            fingerprint(READER_VERSION, content, form.name, form.compression, *reading, size)
            for content, form, size in zip(contents, files.formats, sizes, strict=True)
        ]

    return Shards([file.path for file in files.files], sizes, identify)


def list_archives(files: RecordFiles) -> np.ndarray:
    """[2, compressed files]: a hash of each compressed file's name, and its size."""
    archives = [file for file, form in zip(files.files, files.formats, strict=True) if form.compression]
    return np.array([[_name(file) for file in archives], [file.size for file in archives]], np.int64)


def before_mending(files: RecordFiles, archives: np.ndarray) -> RecordFiles | None:
    """A copy of `files` with the fingerprints that they had when `archives` was listed, or None if none changed.

    This lets a run resume after a truncated archive has been replaced by its complete version.
    """
    known = set(zip(*archives.tolist(), strict=True))
    gone = defaultdict(list)
    for name, size in sorted(known - set(zip(*list_archives(files).tolist(), strict=True))):
        gone[name].append(size)
    sizes = {
        file: size
        for file, form in zip(files.files, files.formats, strict=True)
        if form.compression and (_name(file), file.size) not in known
        for size in gone[_name(file)]
        if size < file.size and _is_cut(files, file, form.compression, size)
    }
    if not sizes:
        return None
    former = copy.copy(files)
    former.former_sizes = sizes
    vars(former).pop("_fingerprint", None)
    return former


def _name(file: FileInfo) -> int:
    return derive_seed(file.path.rpartition("/")[2]) >> 39


def _is_cut(files: RecordFiles, file: FileInfo, compression: str, size: int) -> bool:
    """Whether the file's first `size` bytes are a truncated archive. If they are a complete one, it was appended to."""
    from hyper_parallel.data.storage.remote import RangedFile

    head = RangedFile(lambda start, stop: files.storage.read_ranges([(file, start, stop)])[0], size)
    try:
        with decompress(io.BufferedReader(head), compression) as text:
            while text.read(CHUNK_BYTES):
                pass
    except (OSError, EOFError, zlib.error):
        return True
    return size == 0
