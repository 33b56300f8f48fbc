"""Finds the token files of other tools (llm.c, datatrove, Dolma and NumPy), and reads their headers."""

import glob
import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from hyper_parallel.data.errors import ConfigError, DataError, check_choice, check_integer
from hyper_parallel.data.logger import printable, warn_once
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import FileInfo, OnFault, full_name

TOKEN_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
NO_EOD = "none"
COPY_AGAIN = "Copy it again."


@dataclass(frozen=True)
class TokenOptions:
    """What the user says about token files.

    dtype: the dtype of files that do not state theirs.
    eod_id: the token that ends a document in files with no index, or `NO_EOD`.
    eod_has_other_use: do not warn if no file needs `eod_id`.
    """

    dtype: str | None = None
    eod_id: int | str | None = None
    eod_has_other_use: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            check_choice("data.token_dtype", self.dtype, TOKEN_DTYPES)
        if isinstance(self.eod_id, str) and self.eod_id != NO_EOD:
            raise ConfigError(f"data.eod_id={self.eod_id!r} must be an integer, such as 50256, or the word {NO_EOD}.")
        if self.eod_id not in (None, NO_EOD):
            check_integer("data.eod_id", self.eod_id, least=0, most=2**63 - 1)


class TokenFile(NamedTuple):
    """A token file and the files that accompany it.

    `ending` is in lower case, `ends` is the index of its documents, and `loss` has a flag for each token.
    """

    tokens: FileInfo
    ending: str
    ends: FileInfo | None = None
    metadata: FileInfo | None = None
    loss: FileInfo | None = None

    @property
    def paths(self) -> list[str]:
        return [file.path for file in (self.tokens, self.ends, self.metadata, self.loss) if file]


class TokenFileInfo(NamedTuple):
    """What a token file's header and accompanying files say. None means that they do not say.

    offset: the byte of the first token.
    tokens: the number of tokens.
    row: the tokens in each row, if the file is a matrix.
    ends: yields the documents' end positions in tokens, in chunks of bounded size.
    lacks: the start of the error message to give if the dtype stays unknown.
    """

    offset: int = 0
    dtype: np.dtype | None = None
    tokens: int | None = None
    row: int | None = None
    ends: Iterator[np.ndarray] | None = None
    tokenizer: str | None = None
    lacks: str = ""


_HEADER_BYTES = 1024
# The magic number, the version and the token count. Zeros fill the rest.
_FIELDS = struct.Struct("<iii")
_KINDS: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
_OTHER_FILES = {20240326: "a model", 20240328: "a tokenizer", 20240522: "an evaluation set"}


def _describe_bin(file: TokenFile, head: bytes, storage: Storage) -> TokenFileInfo:
    path, size = file.tokens.path, file.tokens.size
    magic, version, count = _FIELDS.unpack_from(head.ljust(_FIELDS.size, b"\0"))
    if magic in _OTHER_FILES:
        raise DataError(f"{path} is {_OTHER_FILES[magic]} of llm.c, not tokens. Leave it out of data.path by a glob.")
    if magic not in _KINDS:
        is_padded = not any(head[_FIELDS.size : _HEADER_BYTES])
        if is_padded and count > 0 and size - _HEADER_BYTES in (2 * count, 4 * count):
            raise DataError(f"{path} has llm.c's header with the unknown magic number {magic}. {COPY_AGAIN}")
        return TokenFileInfo(lacks=f"{path[:-4]}.idx is missing. Copy it too, if {path} is half of a Megatron pair")
    if size < _HEADER_BYTES:
        raise DataError(f"{path} is truncated: its {size} bytes do not hold llm.c's header. {COPY_AGAIN}")
    known, dtype = _KINDS[magic]
    if version != known:
        raise DataError(f"{path} has llm.c's magic number {magic} with version {version}, not {known}. {COPY_AGAIN}")
    return TokenFileInfo(_HEADER_BYTES, dtype, count)


_PIECE_BYTES, _METADATA_BYTES = 8 << 20, 8 << 10
# The tokenizer, with a token's bytes after a bar in all but early versions; then the token count.
_METADATA = re.compile(r"(?P<tokenizer>[^\r\n]*?)(\|(?P<width>[24]))? *[\r\n]+(?P<tokens>[0-9]{1,19})\s")


def _describe_ds(file: TokenFile, head: bytes, storage: Storage) -> TokenFileInfo:
    contents = TokenFileInfo(
        ends=_ds_ends(file.ends, storage) if file.ends else None,
        lacks=f"{file.tokens.path}.index is missing. Copy it too, if datatrove wrote one",
    )
    if file.metadata is None:
        return contents
    (text,) = storage.read_ranges([(file.metadata, 0, min(file.metadata.size, _METADATA_BYTES))])
    found = _METADATA.match(text.decode("utf-8-sig", "replace") + "\n")
    if found is None:
        raise DataError(
            f"{file.metadata.path} is damaged: it must be UTF-8 text with a line for the tokenizer, and one for the "
            "token count. Copy it again, or delete it."
        )
    dtype = np.dtype(f"<u{found['width']}") if found["width"] else None
    return contents._replace(dtype=dtype, tokens=int(found["tokens"]), tokenizer=found["tokenizer"])


def _ds_ends(index: FileInfo, storage: Storage) -> Iterator[np.ndarray]:
    if index.size % 8:
        raise DataError(f"{index.path} is truncated: its {index.size:,} bytes are not entries of 8. {COPY_AGAIN}")
    for start in range(0, index.size, _PIECE_BYTES):
        yield np.frombuffer(storage.read_ranges([(index, start, min(start + _PIECE_BYTES, index.size))])[0], "<i8")


_SAVE_AGAIN = "Save it again, as np.save(path, np.ascontiguousarray(tokens, np.uint32))."


def _describe_npy(file: TokenFile, head: bytes, storage: Storage) -> TokenFileInfo:
    path = file.tokens.path
    ends = _npy_ends(file.ends, storage) if file.ends else None
    if not head.startswith(npy_format.MAGIC_PREFIX) and b"'fortran_order'" not in head[:128]:
        lacks = f"{path} has no header, and {path[:-4]}.csv.gz is missing. Copy that too, if Dolma wrote one"
        return TokenFileInfo(ends=ends, lacks=lacks)
    shape, by_columns, dtype, offset = _header(path, head)
    if dtype.kind not in "iu":
        raise DataError(f"{path} holds {dtype}, and token ids are integers. Leave it out of data.path by a glob.")
    if len(shape) not in (1, 2):
        raise DataError(f"{path} has the shape {shape}, and tokens come in one dimension, or in rows. {_SAVE_AGAIN}")
    if dtype.byteorder == ">" or (by_columns and len(shape) == 2) or offset % dtype.itemsize:
        raise DataError(f"{path} is big-endian, in Fortran order or unaligned, so not read in place. {_SAVE_AGAIN}")
    # A single column is a list of tokens, not documents of one token.
    return TokenFileInfo(offset, dtype, math.prod(shape), shape[1] if len(shape) == 2 and shape[1] > 1 else None, ends)


def _header(path: str, head: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    stream = io.BytesIO(head)
    try:
        version = npy_format.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"there is no version {version}")
        # Version 3 differs from 2 only in the encoding of field names.
        read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except Exception as error:  # The header is parsed as a Python literal, which fails in many ways.
        raise DataError(f"{path} has a cut or damaged header ({printable(str(error)[:100])}). {COPY_AGAIN}") from None
    return shape, by_columns, dtype, stream.tell()


def mask_offset(mask: FileInfo, storage: Storage) -> int:
    """The byte at which a loss mask's flags begin: after the header, if np.save wrote the file."""
    (head,) = storage.read_ranges([(mask, 0, min(mask.size, _METADATA_BYTES))])
    if not head.startswith(npy_format.MAGIC_PREFIX):
        return 0
    _, by_columns, dtype, offset = _header(mask.path, head)
    if dtype.itemsize != 1 or by_columns:
        raise DataError(
            f"{mask.path} holds {dtype}{' in Fortran order' * by_columns}, and a mask has a byte for each token. "
            "Save it again, as np.save(path, np.ascontiguousarray(mask, bool))."
        )
    return offset


def _npy_ends(index: FileInfo, storage: Storage) -> Iterator[np.ndarray]:
    rows = end = 0
    for starts, ends in _columns(index, storage):
        expected = np.concatenate([[end], ends[:-1]])
        for row in np.flatnonzero(starts != expected)[:1]:
            raise DataError(
                f"{index.path} is damaged at row {rows + row + 1}: it starts at token {starts[row]}, not at "
                f"{expected[row]}, and documents must lie end to end. {COPY_AGAIN}"
            )
        rows, end = rows + len(ends), ends[-1]
        yield ends


def _columns(index: FileInfo, storage: Storage) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    import pyarrow as pa
    from pyarrow import csv

    path, compression = storage.local_path(index), "gzip" if index.path.lower().endswith(".gz") else None
    types = dict.fromkeys(("f0", "f1"), pa.int64())
    try:
        with pa.input_stream(path, compression) as stream:
            if not stream.read(1):
                return
        with pa.input_stream(path, compression) as stream:
            for batch in csv.open_csv(
                stream,
                csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
            ):
                if len(batch):
                    yield np.from_dlpack(batch["f0"]), np.from_dlpack(batch["f1"])
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{index.path} is cut or damaged, or is not UTF-8 rows that begin with a start and an end "
            f"({printable(str(error)[:160])}). {COPY_AGAIN}"
        ) from None


class TokenFormat(NamedTuple):
    """`sidecars` maps the ending of each file that may accompany a token file to its field in `TokenFile`."""

    describe: Callable[[TokenFile, bytes, Storage], TokenFileInfo]
    sidecars: dict[str, str]


FORMATS = {
    ".bin": TokenFormat(_describe_bin, {}),
    ".ds": TokenFormat(_describe_ds, {".ds.index": "ends", ".ds.metadata": "metadata", ".ds.loss": "loss"}),
    ".npy": TokenFormat(_describe_npy, {".csv": "ends", ".csv.gz": "ends"}),
}
_ENDINGS = (*FORMATS, *(ending for form in FORMATS.values() for ending in form.sidecars), ".idx")
# The indexes that are a sure sign of a file of tokens.
_OWNERS = {".ds.index": ".ds", ".csv.gz": ".npy"}
_PACKED = re.compile(r"\.(bin|ds|npy)\.(gz|zstd?|bz2|xz|lz4|zip)$", re.IGNORECASE)
_LABELS = re.compile(r"(labels?|loss|attention)_mask|^labels(?![a-z])", re.IGNORECASE)
# OLMo names a mask as its tokens, but for one word: token_ids_part_0000.npy and labels_mask_part_0000.npy.
_TOKENS_WORD, _MASK_WORDS = re.compile(r"(token|input)_ids|tokens"), ("labels_mask", "label_mask", "loss_mask")
_MEGATRON_TABLE = re.compile(r"(_idx|_index)\.npy$")


def _split(path: str) -> tuple[str, str]:
    """Split a path into its stem and its known ending, in lower case. The ending is empty if it is unknown."""
    ending = next((ending for ending in _ENDINGS if path[-len(ending) :].lower() == ending), "")
    return path[: len(path) - len(ending)], ending


def find_token_files(
    entry: str, found: Sequence[FileInfo], storage: Storage, on_fault: OnFault
) -> list[TokenFile] | None:
    """The token files among `found`, which is what `entry` matches, or None if there are none.

    Their indexes are looked for too, since the entry may not match those. Endings may be in any letter case.
    """
    if not found and not entry.endswith(("/", "**")):
        found = [file for ending in (".ds", ".npy") for file in storage.find(entry + ending)]
    chosen = sorted({file for file in found if _split(file.path)[1] in FORMATS})
    if not chosen:
        return None
    files = {_split(file.path): file for file in [*found, *_beside(entry, chosen, found, storage)]}
    for (stem, ending), file in files.items():
        if ending == ".idx":
            on_fault(DataError(f"{file.path} and its .bin are read as a pair only with lower-case endings."))
        elif ending in _OWNERS and (stem, _OWNERS[ending]) not in files:
            if any(_split(other.path)[1] == _OWNERS[ending] for other in chosen):
                on_fault(DataError(f"{stem}{_OWNERS[ending]} is missing, and {file.path} is there. Copy it too."))
        elif _PACKED.search(file.path) and _split(file.path.rpartition(".")[0]) not in files:
            on_fault(DataError(f"{file.path} is compressed, so it cannot be read in place. Unpack it."))

    # Earlier releases read no such masks, and a run that they began goes on without.
    masks = {} if getattr(entry, "split_name", "train") is None else _find_masks(chosen, storage, on_fault)
    token_files, mask_files = [], set(masks.values())
    for file in chosen:
        stem, ending = _split(file.path)
        if file in mask_files:
            continue
        if _LABELS.search(basename(stem)) and file.path != full_name(entry):
            on_fault(
                DataError(
                    f"By its name {file.path} holds labels or a mask, and no token file is named to match it, as "
                    "token_ids_0.npy matches labels_mask_0.npy. Rename them so. To train on every token, name the "
                    "token files alone in data.path, by a glob."
                )
            )
            continue
        parts: dict[str, Any] = {
            field: files[stem, other] for other, field in FORMATS[ending].sidecars.items() if (stem, other) in files
        }
        token_files.append(TokenFile(file, ending, **{"loss": masks.get(file), **parts}))
    return token_files


def _find_masks(chosen: Sequence[FileInfo], storage: Storage, on_fault: OnFault) -> dict[FileInfo, FileInfo]:
    """The loss mask beside each .npy of tokens that has one. Files with the same word in one folder all need one."""
    series = defaultdict(list)
    for file in chosen:
        folder, _, name = file.path.rpartition("/")
        if name.lower().endswith(".npy") and not _LABELS.search(name) and (word := _TOKENS_WORD.search(name)):
            series[folder, name[: word.end()]].append((file, word))
    masks = {}
    for (folder, _), files in series.items():
        beside = {basename(file.path): file for file in storage.find(f"{glob.escape(folder)}/*_mask*.npy")}
        unmasked = []
        for file, word in files:
            names = (word.string[: word.start()] + each + word.string[word.end() :] for each in _MASK_WORDS)
            if mask := next((beside[name] for name in names if name in beside), None):
                masks[file] = mask
            else:
                unmasked.append(file)
        kin = files[0][1].string[: files[0][1].start()]
        if unmasked and any(name.startswith(kin + each) for name in beside for each in _MASK_WORDS):
            on_fault(
                DataError(
                    f"{unmasked[0].path} has no loss mask, though its folder has masks, so its prompts would be "
                    "trained on. Copy its mask too."
                )
            )
    return masks


def _beside(entry: str, chosen: Sequence[FileInfo], found: Sequence[FileInfo], storage: Storage) -> list[FileInfo]:
    """Find the accompanying files that `found` lacks. For a glob one more glob does it, which saves many requests."""
    if all(file.path.startswith(full_name(entry) + "/") for file in chosen):
        return []
    indexed = {stem for stem, ending in (_split(file.path) for file in found) if ending in _OWNERS}
    lone = [file.path for file in chosen if not (glob.has_magic(entry) and _split(file.path)[0] in indexed)]
    names = set()
    for name in [entry] if _split(entry)[1] in FORMATS else lone:
        stem, ending = _split(name)
        for other in FORMATS[ending].sidecars:
            names |= {stem + other, stem + other.upper(), stem + other.replace(ending, name[len(stem) :], 1)}
    return [file for name in sorted(names) for file in storage.find(name)]


def warn_of_token_files(entry: str, paths: Iterable[str]) -> None:
    """Warn of token files that are ignored because the entry has Megatron pairs. Megatron's own .npy are not."""
    others = sorted(path for path in paths if _split(path)[1] in (".ds", ".npy") and not _MEGATRON_TABLE.search(path))
    if others:
        warn_once(
            f"data.path={entry}: read its .bin/.idx pairs, and passed over {len(others)} files such as {others[0]!r}. "
            "If they are tokens, name them in a list."
        )
