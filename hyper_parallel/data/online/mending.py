"""Archives that were cut short when a state was saved, and are whole now.

No reader gets past the end of a cut archive, so every place in the state means the same in the whole one.
"""

import copy
import io
import zlib
from collections import defaultdict

import numpy as np

from hyper_parallel.data.hashing import derive_seed
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.formats.text import CHUNK_BYTES, decompress
from hyper_parallel.data.storage.file_info import FileInfo


def list_archives(files: RecordFiles) -> np.ndarray:
    """The hash of each compressed file's name, and its size, as [2, archives]."""
    archives = [file for file, form in zip(files.files, files.formats, strict=True) if form.compression]
    return np.array([[_name(file) for file in archives], [file.size for file in archives]], np.int64)


def before_mending(files: RecordFiles, archives: np.ndarray) -> RecordFiles | None:
    """The files with the fingerprints that they had when `archives` were listed. None if none was mended since."""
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
    """Whether its first `size` bytes are no whole archive. One that was whole and has grown is edited, not mended."""
    from hyper_parallel.data.storage.ranged_file import RangedFile

    head = RangedFile(lambda start, stop: files.storage.read_ranges([(file, start, stop)])[0], size)
    try:
        with decompress(io.BufferedReader(head), compression) as text:
            while text.read(CHUNK_BYTES):
                pass
    except (OSError, EOFError, zlib.error):
        return True
    return size == 0
