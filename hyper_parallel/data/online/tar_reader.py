"""WebDataset shards. The members of a tar file whose names agree up to the first dot form one record."""

import io
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.online.blocks import FAULT_KEY, Cuts, FileBlock, ReadOptions, whole_file
from hyper_parallel.data.online.columns import excerpt
from hyper_parallel.data.online.json_reader import parse_json
from hyper_parallel.data.online.listing import FileFormat
from hyper_parallel.data.online.text_reader import decode
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo

# A member that is not text stays in the shard. Its column holds {"path": its name, MEMBER_KEY: where it lies}.
MEMBER_KEY = "__tar_member__"
MAX_MEMBERS = 2_000_000
_MAX_HEADER_BYTES, _MAX_PADDING_BYTES = 1 << 20, 4 << 20
_FETCHED_RECORDS, _FETCHED_BYTES = 256, 8 << 20
_TEXT_ENDINGS = ("txt", "text", "caption", "transcript", "cls", "json")
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/|__\w+__[./])")
_NOTICE = re.compile(r"(.*/)?((readme|licen[cs]e)\.(md|txt)|thumbs\.db)", re.IGNORECASE)


class TarMember(NamedTuple):
    """A file in a shard. `suffix` follows the first dot, in lower case. `start` is None unless it is a plain file."""

    name: str
    suffix: str
    start: int | None
    size: int

    @property
    def is_text(self) -> bool:
        return self.suffix.rpartition(".")[2] in _TEXT_ENDINGS


def is_member(value: Any) -> bool:
    return isinstance(value, Mapping) and MEMBER_KEY in value


class _Headers(io.RawIOBase):
    """Limits the size of `tarfile`'s reads, since it would allocate whatever size a damaged header claims."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return self._stream.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


class TarReader:
    """A place is a record's number. A record's members need not be adjacent, so all headers are read first."""

    def __init__(self, file: FileInfo, form: FileFormat, storage: Storage, options: ReadOptions) -> None:
        self.file, self.storage, self.options = file, storage, options

    def check(self) -> None:
        with self._open():
            pass

    def column_names(self) -> list[str]:
        return []

    def cuts(self) -> Cuts:
        return whole_file(max(self.file.size, 1))

    def number(self, place: int) -> int:
        return place

    def where(self, place: int) -> str:
        return f"sample {place}"

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        """Each record's place, its data, and the offset that resumes after it."""
        groups = islice(self._groups(), offset, None)
        for number, record in enumerate(self._records(groups), offset + 1):
            yield number, record, number

    @contextmanager
    def _open(self) -> Iterator[tarfile.TarFile]:
        try:
            with self.storage.open(self.file) as stream:
                yield tarfile.TarFile(fileobj=_Headers(stream), encoding="utf-8", errors="replace")
        except DataError:
            raise
        except (tarfile.TarError, OSError, ValueError, OverflowError, IndexError, RecursionError) as error:
            raise DataError(
                f"{self.file.path} is not a whole, uncompressed tar archive ({error}). Copy it again, or leave it out."
            ) from None

    def _members(self) -> Iterator[tarfile.TarInfo]:
        with self._open() as archive:
            for count, member in enumerate(iter(archive.next, None)):
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size < 0 or archive.offset <= member.offset or archive.offset > self.file.size:
                    raise tarfile.ReadError(f"{excerpt(member.name)} does not end inside it")
                if count == MAX_MEMBERS:
                    raise DataError(f"{self.file.path} has over {MAX_MEMBERS:,} members. Split it into shards.")
                yield member
            # tarfile takes a cut or damaged header for the end.
            end, rest = archive.offset, self.file.size - archive.offset
            is_padding = tarfile.BLOCKSIZE <= rest <= _MAX_PADDING_BYTES
            if not is_padding or self.storage.read_ranges([(self.file, end, self.file.size)])[0].strip(b"\0"):
                raise tarfile.ReadError(f"at byte {end:,} there is neither a header nor its end")

    def _groups(self) -> list[dict[str, TarMember]]:
        """Each record's members by suffix, in the order of first members. A repeated name begins a new record."""
        groups: list[dict[str, TarMember]] = []
        by_key: dict[str, dict[str, TarMember]] = {}
        for entry in self._members():
            folder, _, name = entry.name.rpartition("/")
            stem, _, suffix = name.partition(".")
            if entry.isdir() or not suffix or _HIDDEN.search(entry.name):
                continue
            key, suffix = f"{folder}/{stem}", suffix.lower()
            if key not in by_key or suffix in by_key[key]:
                groups.append({})
                by_key[key] = groups[-1]
            start = entry.offset_data if entry.isreg() and not entry.issparse() else None
            by_key[key][suffix] = TarMember(entry.name, suffix, start, entry.size)
        return [group for group in groups if not all(_NOTICE.fullmatch(member.name) for member in group.values())]

    def _records(self, groups: Iterator[dict[str, TarMember]]) -> Iterator[dict[str, Any]]:
        """Yield the records. Their texts are fetched in batches, so that a remote store serves them in parallel."""
        batch: list[list[TarMember]] = []
        size = 0
        for group in groups:
            batch.append(list(group.values()))
            size += _text_bytes(batch[-1])
            if len(batch) == _FETCHED_RECORDS or size >= _FETCHED_BYTES:
                yield from self._fetch(batch)
                batch, size = [], 0
        yield from self._fetch(batch)

    def _fetch(self, batch: Sequence[list[TarMember]]) -> Iterator[dict[str, Any]]:
        limit = self.options.max_record_bytes
        ranges = {
            member: (self.file, member.start, member.start + member.size)
            for members in batch
            if _text_bytes(members) <= limit
            for member in members
            if member.is_text and member.start is not None
        }
        texts = dict(zip(ranges, self.storage.read_ranges(list(ranges.values())), strict=True))
        for members in batch:
            yield self._record(members, texts) if _text_bytes(members) <= limit else self.options.oversized("its text")

    def _record(self, members: Sequence[TarMember], texts: Mapping[TarMember, bytes]) -> dict[str, Any]:
        described: dict[str, Any] = {}
        columns: dict[str, Any] = {}
        for member in members:
            name, _, ending = member.suffix.rpartition(".")
            try:
                if member.start is None:
                    raise RecordError("it is a link or a sparse file. Pack the shard with tar -h --hard-dereference")
                if not member.is_text:
                    place = [member.start, member.size, self.file.size, self.file.stamp]
                    columns[member.suffix] = {"path": member.name, MEMBER_KEY: place}
                elif ending != "json":
                    text = decode(texts[member]).replace("\r\n", "\n").rstrip("\r\n")
                    columns[name or {"txt": "text"}.get(ending, ending)] = text
                elif not name and decode(texts[member]).lstrip().startswith("{"):
                    described = parse_json(texts[member], None, False)
                else:
                    wrapped = f'{{"value": {decode(texts[member])}}}'.encode()
                    columns[name or "messages"] = parse_json(wrapped, None, False)["value"]
            except RecordError as error:
                return {FAULT_KEY: f"of its member {excerpt(member.name, 80)}, {str(error).rstrip('.')}"}
        return described | columns


def _text_bytes(members: Sequence[TarMember]) -> int:
    return sum(member.size for member in members if member.is_text)
