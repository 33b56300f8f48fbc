"""Any number of files as one range of addresses, within a process's limits on mappings and descriptors.

A set is mapped whole if the process has room for it. Otherwise each read opens the files that it needs, and closes them
again. A shuffle touches all shards equally often, so evicting one mapping for another would only add its cost.
"""

import ctypes
import os
import platform
import resource
import stat
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numba import types

from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.memory_map import has_room_for, map_watched, page_starts
from hyper_parallel.data.storage.paths import FileInfo

THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
# Spans of a file that lie no further apart take one system call.
_GAP_BYTES = 2048
# Reads that wait for a disk or a network go side by side, in so many threads with one descriptor each.
_THREADS = 16
# What is kept of each file, and of each run of bytes that is read from one. `_NAME` is the address of a C string.
_NAME, _SIZE, _MODIFIED = range(3)
_FILE, _OFFSET, _COUNT, _PLACE = range(4)
# Places in a struct stat, and that of the count of waits in a struct rusage, as arrays of int64.
_ST_SIZE, _ST_MTIME, _ST_CTIME = (12, 6, 8) if sys.platform == "darwin" else (6, 11, 13)
_ST_INO, _RU_NVCSW = 1, 16
# The place of the mode among a struct stat's 16-bit numbers, and its bits for the kind of file.
_ST_MODE = 2 if sys.platform == "darwin" else 12 if platform.machine() in ("x86_64", "ppc64le") else 8
_KIND_OF_FILE = 0o170000
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC

# Compiled, these calls leave the interpreter's lock to the training loop. In Python each would wait to get it back.
_open = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_stat = types.ExternalFunction("stat", types.intc(types.intp, types.intp))
_fstat = types.ExternalFunction("fstat", types.intc(types.intc, types.intp))
getrusage = types.ExternalFunction("getrusage", types.intc(types.intc, types.intp))


@kernel
def _join_spans(
    file_starts: np.ndarray, table: np.ndarray, starts: np.ndarray, stops: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The runs that cover the spans, which `order` sorts; what to add to each span's addresses; and the runs' bytes."""
    runs, shifts = np.empty((len(order), 4), np.int64), np.zeros(len(order), np.int64)
    count = total = file = 0
    for i in order:
        if stops[i] <= starts[i]:
            continue
        if starts[i] >= file_starts[file + 1]:
            file = np.searchsorted(file_starts, starts[i], "right") - 1
        start, stop = starts[i] - file_starts[file], min(stops[i] - file_starts[file], table[file, _SIZE])
        run = runs[max(count - 1, 0)]
        if not count or run[_FILE] != file or start > run[_OFFSET] + run[_COUNT] + _GAP_BYTES:
            run, count = runs[count], count + 1
            run[_FILE], run[_OFFSET], run[_COUNT], run[_PLACE] = file, start, 0, total
        run[_COUNT] = max(run[_COUNT], stop - run[_OFFSET])
        total, shifts[i] = run[_PLACE] + run[_COUNT], run[_PLACE] - run[_OFFSET] - file_starts[file]
    return runs[:count], shifts, total


@kernel
def _read_runs(table: np.ndarray, runs: np.ndarray, out: np.ndarray, is_patient: bool) -> int:
    """Read runs into `out`, and return how many were read from files that are unchanged.

    Unless it `is_patient`, it also stops once many have had to wait.
    """
    record, done, look_at = np.empty(32, np.int64), 0, 4
    getrusage(THIS_THREAD, record.ctypes.data)
    waits = record[_RU_NVCSW]
    while done < len(runs):
        file, stop = runs[done, _FILE], done
        descriptor = _open(table[file, _NAME], _OPEN_FLAGS)
        if descriptor < 0:
            return done
        is_good = True
        while is_good and stop < len(runs) and runs[stop, _FILE] == file:
            run, stop = runs[stop], stop + 1
            is_good = _pread(descriptor, out.ctypes.data + run[_PLACE], run[_COUNT], run[_OFFSET]) == run[_COUNT]
        # Checked after the reads: if the file is unchanged now, it was unchanged during them.
        is_good = is_good and _fstat(descriptor, record.ctypes.data) == 0
        _close(descriptor)
        modified = record[_ST_MTIME] * 10**9 + record[_ST_MTIME + 1]
        if not is_good or record[_ST_SIZE] != table[file, _SIZE] or modified != table[file, _MODIFIED]:
            return done
        done = stop
        if not is_patient and done >= look_at:
            getrusage(THIS_THREAD, record.ctypes.data)
            if 4 * (record[_RU_NVCSW] - waits) >= done:
                return done
            look_at = 2 * done
    return done


@kernel
def _status(names: np.ndarray) -> np.ndarray:
    record, found = np.empty(32, np.int64), np.full((len(names), 4), -1)
    mode = record.view(np.uint16)[_ST_MODE:]
    for i in range(len(names)):
        if _stat(names[i], record.ctypes.data) == 0 and mode[0] & _KIND_OF_FILE == stat.S_IFREG:
            found[i, 0], found[i, 3] = record[_ST_SIZE], record[_ST_INO]
            found[i, 1] = record[_ST_MTIME] * 10**9 + record[_ST_MTIME + 1]
            found[i, 2] = record[_ST_CTIME] * 10**9 + record[_ST_CTIME + 1]
    return found


def _c_strings(paths: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """An array that holds the local paths, and the address of each. A URL stands there as an empty one."""
    text = np.frombuffer(os.fsencode("\0".join(["", *[path if path[0] == "/" else "" for path in paths], ""])), "u1")
    return text, np.flatnonzero(text[:-1] == 0) + 1 + text.ctypes.data


def file_status(paths: Iterable[str]) -> np.ndarray:
    """[files, 4]: each one's size, times of modification and status change, and inode. -1 if it is no regular file."""
    _text, names = _c_strings(paths)
    return _status(names)


def version_of(files: Sequence[FileInfo]) -> str:
    """A cache key that changes with any of the files, as `Storage.version` does with one."""
    listed = "\0".join([f"{path}\0{size}\0{stamp}" for path, size, stamp in files])
    return fingerprint(os.fsencode(listed), file_status(file.path for file in files)[:, 2])


class FileSet:
    """Files end to end, each from a page's start. A remote one is read from its copy in the cache.

    starts: the address of each file's first byte.
    memory: all of them as one array, or None if they are not mapped.
    """

    def __init__(self, files: Sequence[FileInfo], storage: Storage) -> None:
        self._files, self._storage = files, storage
        sizes = [file.size for file in files]
        self._edges = page_starts(sizes)
        self.starts = self._edges[:-1]
        self.memory: np.ndarray | None = None
        if has_room_for(len(files)):
            self.memory, self._watch = map_watched([self._on_disk(file) for file in files])
            return
        text, names = _c_strings([file.path for file in files])
        modified = [int(stamp) if path[0] == "/" else 0 for path, _, stamp in files]
        self._table = np.stack([names, sizes, modified], axis=1)
        self._names: list[object] = [text]

    def _on_disk(self, file: FileInfo) -> FileInfo:
        return file if file.path[0] == "/" else self._storage.info(self._storage.local_path(file))

    def check(self, reads: int) -> None:
        """Before so many reads, raise if one of the next few mapped files has shrunk. Others are checked when read."""
        if self.memory is not None:
            self._watch.check(reads)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bytes that hold these spans, and for each span what to add to an address to find it among them.

        A span begins in a file, and ends with that file at the latest.
        """
        runs, shifts, total = _join_spans(self._edges, self._table, starts, stops, starts.argsort())
        out = np.empty(total, np.uint8)
        rest = runs[_read_runs(self._table, runs, out, False) :]
        if len(rest) > 1:
            with ThreadPoolExecutor(_THREADS, "reading") as pool:
                list(pool.map(partial(self._read_all, out), np.array_split(rest, min(_THREADS, len(rest)))))
        elif len(rest):
            self._read_all(out, rest)
        out.flags.writeable = False  # as a mapping is, so that one compiled kernel serves both
        return out, shifts

    def _read_all(self, out: np.ndarray, runs: np.ndarray) -> None:
        while len(runs := runs[_read_runs(self._table, runs, out, True) :]):
            # The file is not in the cache yet, or the read was cut short, or this raises an error that names the cause.
            (number, offset, count, place), runs = runs[0].tolist(), runs[1:]
            file = self._on_disk(self._files[number])
            out[place : place + count] = memoryview(self._storage.read_ranges([(file, offset, offset + count)])[0])
            if file is not self._files[number]:
                self._names.append(name := ctypes.create_string_buffer(os.fsencode(file.path)))
                self._table[number] = ctypes.addressof(name), file.size, int(file.stamp)
