"""Builds an .idx in the cache for another tool's token file, so that the file is read in place as a .bin."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.cache import MANY_SHARDS, cached_bytes, cached_folder, lease
from hyper_parallel.data.constants import INDEX_HEADER, INDEX_VERSION
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.formats import (
    DTYPE_CODES,
    INDEX_PREAMBLE,
    MASK_HEADER,
    MASK_PREAMBLE,
    MASK_VERSION,
    MAX_SEQUENCE_TOKENS,
    NO_MASK,
    IndexFile,
    count_bits,
    write_sequences,
)
from hyper_parallel.data.indexed.mds_tokens import MdsTokens
from hyper_parallel.data.indexed.token_files import (
    COPY_AGAIN,
    FORMATS,
    NO_EOD,
    TokenFile,
    TokenFileInfo,
    TokenOptions,
    mask_offset,
)
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.mds.shard import MdsShard
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.file_set import file_status, version_of
from hyper_parallel.data.storage.memory_map import map_files
from hyper_parallel.data.storage.paths import FileInfo, OnFault, stop_at

# Raise it when a file would get other documents.
TOKEN_INDEX_VERSION = 1
MDS_ENDING = ".mds"
_HEAD_BYTES, _PIECE_ITEMS = 16 << 10, 1 << 18
# A local piece fits the processor's cache. A remote one is several requests, which go side by side.
_LOCAL_BYTES, _REMOTE_BYTES = 2 << 20, 32 << 20
_NOT_TOKENS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    b"PK\x03\x04": "a zip archive, such as torch.save or np.savez writes. Leave it out of data.path by a glob",
    b"\x1f\x8b\x08\x00": "gzip data. Unpack it",
    b"\x1f\x8b\x08\x08": "gzip data. Unpack it",
    b"\x28\xb5\x2f\xfd": "zstd data. Unpack it",
}
# The .idx has no code for these. An id that reads as negative is damage in either.
_SIGNED = {"uint32": "int32", "uint64": "int64"}


class TokenIndex(NamedTuple):
    """The cached index of a token file.

    copy: the tokens, if they cannot be read where they lie.
    empty: the number of documents with no token.
    eods: how often `eod_id` occurs, or None if it was not searched for.
    """

    idx: FileInfo
    mask: FileInfo | None
    copy: FileInfo | None
    documents: int
    empty: int
    eods: int | None
    tokenizer: str | None


def index_tokens(file: TokenFile, options: TokenOptions, storage: Storage) -> TokenIndex:
    """Return the file's index. It is built only once for each version of the file and each set of options."""
    versions = [part._replace(stamp=storage.version(part)) if isinstance(part, FileInfo) else part for part in file]
    key = fingerprint(TOKEN_INDEX_VERSION, versions, options.dtype, None if file.ends else options.eod_id)
    build = partial(_build_mds if file.ending == MDS_ENDING else _build, file, options, storage)
    folder = cached_folder(storage.cache_dir, "tokens", key, build, needs=_files)
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        mask = storage.info(folder / "tokens.mask") if summary.pop("masked") else None
        copy = storage.info(folder / "tokens.bin") if summary.pop("copied", False) else None
        return TokenIndex(storage.info(folder / "tokens.idx"), mask, copy, **summary)
    except (OSError, ValueError) as error:
        raise DataError(f"The index of {file.tokens.path} in the cache is damaged. Delete {folder}.") from error


def _files(folder: Path) -> list[str]:
    with suppress(ValueError, KeyError):  # a damaged summary is reported when it is read
        summary = json.loads((folder / "summary.json").read_bytes())
        return ["tokens.idx", *["tokens.mask"] * summary["masked"], *["tokens.bin"] * summary.get("copied", False)]
    return ["tokens.idx"]


def _build(file: TokenFile, options: TokenOptions, storage: Storage, folder: Path) -> None:
    (head,) = storage.read_ranges([(file.tokens, 0, min(file.tokens.size, _HEAD_BYTES))])
    for signature, what in _NOT_TOKENS.items():
        if head.startswith(signature):
            raise DataError(f"{file.tokens.path} is {what}.")
    contents: TokenFileInfo = FORMATS[file.ending].describe(file, head, storage)
    lengths, eods = folder / "lengths", None
    if contents.ends is not None:
        documents, empty, count = _write_lengths(contents.ends, lengths, file)
        if contents.tokens not in (None, count):
            raise DataError(
                f"{file.paths[1]} covers {count:,} tokens, and {(file.metadata or file.tokens).path} counts "
                f"{contents.tokens:,}. One of them is truncated or damaged. {COPY_AGAIN}"
            )
        # Dolma leaves a file at its full size, all zeros, if it wrote no document to it.
        is_blank = not documents and not any(head)
        dtype = (
            np.dtype("u2") if is_blank else resolve_dtype(file, contents._replace(tokens=count), head, options.dtype)
        )
    else:
        dtype = resolve_dtype(file, contents, head, options.dtype)
        scan = _Scan(file.tokens, contents, dtype, options.eod_id)
        documents, empty, count = _write_lengths(scan.ends(storage), lengths, file)
        eods = scan.eods

    with open(folder / "tokens.idx", "wb") as idx, open(lengths, "rb") as pieces:
        stored = np.dtype(_SIGNED.get(dtype.name, dtype.name))
        write_sequences(idx, stored, pieces, documents, documents, contents.offset // dtype.itemsize)
        for first in range(0, documents + 1, _PIECE_ITEMS):
            idx.write(np.arange(first, min(first + _PIECE_ITEMS, documents + 1), dtype="<i8").data)
    lengths.unlink()
    masked = False
    if file.loss is not None:
        flags = _loss_flags(file.loss, count, storage)
        masked = _write_mask(folder / "tokens.mask", flags, IndexFile(folder / "tokens.idx"))
    summary = {"documents": documents, "empty": empty, "eods": eods, "tokenizer": contents.tokenizer, "masked": masked}
    (folder / "summary.json").write_text(json.dumps(summary))


def _build_mds(file: TokenFile, options: TokenOptions, storage: Storage, folder: Path) -> None:
    """Index an MDS shard. Its documents have other bytes between them, so each gets its own pointer."""
    tokens = MdsTokens(MdsShard(file.tokens, storage), options)
    in_place = tokens.in_place()
    found = in_place or tokens.copy_to(folder / "tokens.bin")
    count, code = len(found.lengths), DTYPE_CODES[_SIGNED.get(found.dtype.name, found.dtype.name)]
    with open(folder / "tokens.idx", "wb") as idx:
        idx.write(INDEX_PREAMBLE.pack(INDEX_HEADER, INDEX_VERSION, code, count, count + 1))
        idx.writelines([found.lengths.data, found.pointers.data, np.arange(count + 1, dtype="<i8").data])
    masked = bool(found.masks) and _write_mask(
        folder / "tokens.mask", [found.target_flags()], IndexFile(folder / "tokens.idx")
    )
    counts = {"documents": count, "empty": int((found.lengths == 0).sum()), "eods": tokens.eods}
    summary = counts | {"tokenizer": None, "masked": masked, "copied": in_place is None}
    (folder / "summary.json").write_text(json.dumps(summary))


def _write_lengths(pieces: Iterable[np.ndarray], path: Path, file: TokenFile) -> tuple[int, int, int]:
    """Write documents' lengths, given their ends. Return the numbers of documents, empty documents and tokens."""
    documents = empty = last = 0
    with open(path, "wb") as out:
        for ends in filter(len, pieces):
            lengths = np.diff(ends, prepend=last)
            for wrong in np.flatnonzero((ends < 0) | (lengths < 0) | (ends > file.tokens.size))[:1]:
                raise DataError(
                    f"{file.paths[1]} is damaged, or {file.tokens.path} is truncated: document {documents + wrong + 1} "
                    f"ends at token {ends[wrong]:,}, before it starts or beyond the file. {COPY_AGAIN}"
                )
            if lengths.max() > MAX_SEQUENCE_TOKENS:
                raise DataError(
                    f"Document {documents + lengths.argmax() + 1} of {file.tokens.path} has {lengths.max():,} tokens, "
                    f"over the limit of {MAX_SEQUENCE_TOKENS:,}. Check data.eod_id, or cut the file into parts."
                )
            out.write(lengths.astype("<i4").data)
            documents, empty, last = documents + len(ends), empty + int((lengths == 0).sum()), int(ends[-1])
    return documents, empty, last


class _Scan:
    """Finds the documents of a file with no index. One ends after each `eod_id`, each row, and the file's end."""

    def __init__(self, file: FileInfo, contents: TokenFileInfo, dtype: np.dtype, eod_id: int | str | None) -> None:
        self._file, self._offset, self._dtype = file, contents.offset, dtype
        self._count = (file.size - contents.offset) // dtype.itemsize
        self._row = contents.row or self._count or 1
        if eod_id is None and self._count:
            raise ConfigError(
                f"{file.path} has no index of its documents. Set data.eod_id to the token that ends one, such as "
                f"50256 for GPT-2, or to {NO_EOD} to read each {'row' if contents.row else 'file'} as one document."
            )
        self._eod_id = None if eod_id in (None, NO_EOD) else int(eod_id)
        self.eods = None if self._eod_id is None else 0

    def ends(self, storage: Storage) -> Iterator[np.ndarray]:
        if self.eods is None:
            for first in range(0, self._count, _PIECE_ITEMS * self._row):
                yield self._row_ends(first, min(first + _PIECE_ITEMS * self._row, self._count))
            return
        first = 0
        for piece in _pieces(self._file, self._offset, storage):
            ids = piece.view(self._dtype)
            found, ends = np.flatnonzero(ids == self._eod_id) + first + 1, self._row_ends(first, first + len(ids))
            self.eods, first = self.eods + len(found), first + len(ids)
            yield np.union1d(ends, found) if len(ends) else found

    def _row_ends(self, first: int, stop: int) -> np.ndarray:
        return np.arange(first // self._row + 1, stop // self._row + 1) * self._row


def _pieces(file: FileInfo, offset: int, storage: Storage) -> Iterator[np.ndarray]:
    """Yield the file's bytes from `offset` on. A local file is mapped, since copying is slower than searching it."""
    if storage.is_ranged(file):
        for start in range(offset, file.size, _REMOTE_BYTES):
            yield np.frombuffer(
                storage.read_ranges([(file, start, min(start + _REMOTE_BYTES, file.size))])[0], np.uint8
            )
    elif offset < file.size:
        with storage.open(file) as stream:
            content = np.asarray(np.memmap(stream, np.uint8, "r"))
        yield from (content[start : start + _LOCAL_BYTES] for start in range(offset, file.size, _LOCAL_BYTES))


def _loss_flags(loss: FileInfo, count: int, storage: Storage) -> Iterator[np.ndarray]:
    offset = mask_offset(loss, storage)
    if (size := loss.size - offset) != count:
        raise DataError(f"{loss.path} has {size:,} bytes, not one for each of {count:,} tokens. {COPY_AGAIN}")
    for flags in _pieces(loss, offset, storage):
        if flags.max() > 1:
            raise DataError(f"{loss.path} is damaged: it holds the byte {flags.max()}, not only 0 and 1. {COPY_AGAIN}")
        yield flags


def _write_mask(path: Path, flags: Iterable[np.ndarray], index: IndexFile) -> bool:
    """Write a .mask file, and return whether any document needs it.

    A document that is all targets gets no mask, so that a long one is split rather than truncated.
    """
    masked = False
    with open(path, "wb") as file:
        places = index.bin_size // index.dtype.itemsize
        file.write(MASK_PREAMBLE.pack(MASK_HEADER, MASK_VERSION, len(index.lengths), places))
        # Bits are numbered as places in the token file are, so its header has some too.
        pending = np.zeros(index.pointers[:1].sum() // index.dtype.itemsize, np.uint8)
        for more in flags:
            whole, pending = np.split(np.concatenate([pending, more]), [(len(pending) + len(more)) // 8 * 8])
            file.write(np.packbits(whole, bitorder="little").data)
        file.write(np.packbits(pending, bitorder="little").data)
        file.flush()
        bits = map_files([(str(path), file.tell())])[0]
        for first in range(0, len(index.lengths), _PIECE_ITEMS):
            piece = slice(first, first + _PIECE_ITEMS)
            after_first = np.maximum(index.lengths[piece].astype(np.int64) - 1, 0)
            starts = 8 * MASK_PREAMBLE.size + index.pointers[piece] // index.dtype.itemsize + 1
            targets = count_bits(bits, starts, after_first)
            masked |= bool((targets < after_first).any())
            file.write(np.where(targets < after_first, targets, NO_MASK).astype("<i4").data)
    return masked


# No vocabulary comes near this id, but two narrower ids that are read as one mostly exceed it.
_HUGE_ID = 1 << 21
# The upper half of an id stays under this.
_SMALL_HALF = 16
_ENOUGH_TOKENS = 32


def resolve_dtype(file: TokenFile, contents: TokenFileInfo, head: bytes, given: str | None) -> np.dtype:
    """Decide the file's dtype, and check that its size matches `contents.tokens` where that count is known."""
    path, size, count = file.tokens.path, file.tokens.size - contents.offset, contents.tokens
    count_file = file.ends or file.metadata
    source = count_file.path if count_file else "its header"
    dtype: np.dtype | None = contents.dtype
    if dtype is not None and given is not None and np.dtype(given).itemsize != dtype.itemsize:
        raise DataError(f"{path} says that it holds {dtype}, and data.token_dtype={given}. Unset that.")
    if dtype is None and given is not None:
        dtype = np.dtype(given)
    if count is None:
        if dtype is None:
            raise DataError(
                f"{contents.lacks}. To read it as bare tokens, whose width it does not settle, set data.token_dtype "
                "(uint16 or uint32, as it was written) and data.eod_id."
            )
        if size % dtype.itemsize:
            raise DataError(f"{path} is truncated, or does not hold {dtype}: it has {size:,} bytes. Check both.")
        if evidence := _wrong_width(head, dtype):
            raise DataError(f"{path} does not hold {dtype}: read so, {evidence}. Check data.token_dtype.")
        return dtype

    choices: list[np.dtype] = [np.dtype("uint16"), np.dtype("uint32")] if dtype is None else [dtype]
    fitting = next((choice for choice in choices if count * choice.itemsize == size), None)
    if fitting is None:
        hint = "" if contents.dtype else " If they have another width, set data.token_dtype to it."
        raise DataError(
            f"{path} has {size:,} bytes of tokens, and {source} promises {count:,} tokens of "
            f"{' or '.join(map(str, choices))}. A file is truncated or damaged: copy it again.{hint}"
        )
    # A file of uint32 that is cut in half has the size of one of uint16, and the reverse goes for its index.
    if dtype is None and (evidence := _wrong_width(head, fitting)):
        raise DataError(
            f"{path} has the size of {fitting} by {source}, but read so, {evidence}. One of the two is truncated: "
            f"copy it again. If the ids are right, set data.token_dtype={fitting}."
        )
    return fitting


def _wrong_width(head: bytes, dtype: np.dtype) -> str | None:
    """Describe the evidence that the first tokens were written with another width, or return None."""
    ids = np.frombuffer(head, f"<u{dtype.itemsize}", len(head) // dtype.itemsize)
    if len(ids) < _ENOUGH_TOKENS:
        return None
    if dtype.itemsize > 2 and np.count_nonzero(ids >= _HUGE_ID) > len(ids) / 2:
        return f"most ids are over {_HUGE_ID:,}"
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if (upper == 0 < lower) or (upper < _SMALL_HALF and lower > 255):
        return f"every second id is {upper}{' or less' * (upper > 0)}"
    return None


_FILES_AT_ONCE = 8
_Indexes = dict[TokenFile, TokenIndex]


def index_token_files(
    files: Sequence[TokenFile], options: TokenOptions, storage: Storage, on_fault: OnFault
) -> _Indexes:
    """Index the files in parallel. Damaged files go to `on_fault`, and those with no document are left out."""
    # Another split, or another corpus of data=gpt, may have the files that these options are for.
    advice = "Unset it, unless other files need it."
    if options.dtype is not None and not files:
        warn_once(f"data.token_dtype is not used for .bin/.idx pairs, whose .idx gives their dtype. {advice}")
    if options.eod_id is not None and not options.eod_has_other_use and all(file.ends for file in files):
        warn_once(f"data.eod_id is not used for files that have an index of their documents. {advice}")
    if not files:
        return {}
    index_all = cache(lambda: _index_all(files, options, storage, on_fault))
    is_remembered = len(files) >= MANY_SHARDS and on_fault is stop_at
    indexes = (is_remembered and _remembered(files, options, storage, index_all)) or index_all()
    _check_together({file.tokens.path: index for file, index in indexes.items()}, options)
    return {file: index for file, index in indexes.items() if index.documents}


def _remembered(
    files: Sequence[TokenFile], options: TokenOptions, storage: Storage, index_all: Callable[[], _Indexes]
) -> _Indexes | None:
    """The files' indexes, from one list of them in the cache. None if any has been pruned or cut since."""
    version = version_of([part for file in files for part in file if isinstance(part, FileInfo)])
    key = fingerprint(TOKEN_INDEX_VERSION, version, options.dtype, options.eod_id, storage.cache_dir)
    rows = json.loads(cached_bytes(storage.cache_dir, key, lambda: json.dumps(list(index_all().values())).encode()))
    lease(Path(storage.cache_dir), *("/".join(row[0][0].split("/")[-3:-1]) for row in rows))
    parts = [part for row in rows for part in row[:3] if part]
    sizes, times = file_status(path for path, _, _ in parts)[:, :2].T.tolist()
    if sizes != [size for _, size, _ in parts]:
        return None
    # An index that was built again has the same content, and a later time.
    now = {path: FileInfo(path, size, str(time)) for (path, size, _), time in zip(parts, times, strict=True)}
    indexes = (TokenIndex._make([*(part and now[part[0]] for part in row[:3]), *row[3:]]) for row in rows)
    return dict(zip(files, indexes, strict=True))


def _index_all(files: Sequence[TokenFile], options: TokenOptions, storage: Storage, on_fault: OnFault) -> _Indexes:
    indexes = {}
    pool = ThreadPoolExecutor(_FILES_AT_ONCE, "indexing")
    try:
        with ProgressDisplay(len(files)) as progress:
            futures = [pool.submit(index_tokens, file, options, storage) for file in files]
            for done, (file, future) in enumerate(zip(files, futures, strict=True)):
                progress.show(f"Indexing token files, once: {done:,} of {len(files):,}", done)
                try:
                    indexes[file] = future.result()
                except DataError as error:
                    on_fault(error)
    finally:
        pool.shutdown(cancel_futures=True)
    return indexes


def _check_together(indexes: dict[str, TokenIndex], options: TokenOptions) -> None:
    scanned = {path: index.eods for path, index in indexes.items() if index.eods is not None and index.documents}
    if without := [path for path, eods in scanned.items() if not eods]:
        if len(without) == len(scanned):
            raise ConfigError(
                f"data.eod_id={options.eod_id} occurs nowhere in {_some(without)}. Check it and data.token_dtype, "
                "or set data.eod_id=none if the documents have no end token."
            )
        warn_once(
            f"data.eod_id={options.eod_id} does not occur in {_some(without)}. Check that one tokenizer wrote all."
        )
    if blank := [path for path, index in indexes.items() if not index.documents]:
        warn_once(f"There is no document in {_some(blank)}. Check that the job which wrote them finished.")
    if with_empty := {path: index.empty for path, index in indexes.items() if index.empty}:
        warn_once(
            f"{sum(with_empty.values()):,} documents are empty in {_some(list(with_empty))}. "
            "Unless their texts were empty, an index is damaged: copy it again."
        )


def _some(paths: Sequence[str]) -> str:
    return paths[0] + f" and {len(paths) - 1:,} more files" * (len(paths) > 1)
