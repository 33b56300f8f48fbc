"""A source's `exclude` list: documents to pass over, named as task=inspect names them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, Origin, RecordFinder, SourceLimits
from hyper_parallel.data.errors import ConfigError, check_number
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.storage import Storage

MAX_LIST_BYTES = 64 << 20
# A sample's heading in task=inspect.
_SHOWN = re.compile(r"record (\d{1,18}) of (.{1,4096}?)(?: \(source (.{1,256})\))?(?: +tokens [\d,]+:[\d,]+(?:,.*)?)?")
_SHAPE = '{"file": "a.jsonl", "record": 17}, or {"file": "a.jsonl"} for all of a file, or as task=inspect shows it'


def read_limits(
    option: str, max_passes: Any = None, exclude: Any = None, storage: Storage | None = None
) -> SourceLimits:
    """A dataset's `source_limits`, or an entry of a `BlendDataset`'s `limits`. `option` names its section in messages.

    `exclude` is a JSONL file of up to 64 MiB, or a list of what its lines would hold. In a blend, an entry for another
    source is passed over. One that names nothing gets a warning.
    """
    if max_passes is not None:
        check_number(f"{option}.max_passes", max_passes)
    entries = tuple(dict.fromkeys(read_origins(f"{option}.exclude", exclude, storage or Storage())))
    return SourceLimits(max_passes, entries)


def read_origins(option: str, given: Any, storage: Storage) -> Iterator[Origin]:
    """The entries of a file or a list. A record of 0 stands for the whole file."""
    if isinstance(given, str | Path):
        file = storage.info(str(given))
        if file.size > MAX_LIST_BYTES:
            raise ConfigError(f"{option}={given} is over the limit of {MAX_LIST_BYTES >> 20} MiB. Filter the data.")
        for number, line in enumerate(storage.read_bytes(file).splitlines(), 1):
            if line.strip():
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = _read_shown(line.decode("utf-8-sig", "replace"))
                yield _read_entry(entry, f"Line {number} of {option}={given}")
    elif isinstance(given, Sequence):
        yield from (_read_entry(entry, f"Entry {number} of {option}") for number, entry in enumerate(given, 1))
    elif given is not None:
        raise ConfigError(f"{option} must be a JSONL file or a list, with entries such as {_SHAPE}.")


def _read_shown(line: str) -> dict[str, Any] | None:
    if (found := _SHOWN.fullmatch(line.strip())) is None:
        return None
    return {"record": int(found[1]), "file": None if found[2] == "the dataset" else found[2], "source": found[3]}


def _read_entry(entry: Any, place: str) -> Origin:
    entry = entry._asdict() if isinstance(entry, Origin) else entry
    if isinstance(entry, Mapping):
        file, record, source = (entry.get(name) for name in Origin._fields)
        is_whole_file = file is not None and entry.keys() <= {"file", "source"}
        is_record = type(record) is int and record > 0
        if isinstance(file, str | None) and isinstance(source, str | None) and (is_whole_file or is_record):
            return Origin(file, record or 0, source)
    raise ConfigError(f"{place} must be like {_SHAPE}. Records count from 1.")


def identify(entries: Sequence[Origin]) -> tuple[int, str]:
    """What a state keeps of a list: its length and a fingerprint. Folders are left out, since files may move."""
    return len(entries), fingerprint([[(entry.file or "").rpartition("/")[2], entry.record] for entry in entries])


class DocumentSet:
    """The records of a dataset that some origins name. `unknown` holds the origins that name none."""

    def __init__(self, dataset: Dataset, entries: Sequence[Origin]) -> None:
        self.unknown: list[Origin] = []
        finder = dataset.record_finder() if entries else RecordFinder(dataset, [])
        by_name = defaultdict(list)
        for file in finder.files:
            by_name[(file or "").rpartition("/")[2]].append(file)
        wanted: dict[str | None, list[Origin]] = defaultdict(list)
        for entry in entries:
            matches = _nearest(entry.file, by_name[(entry.file or "").rpartition("/")[2]])
            if len(matches) > 1:
                raise ConfigError(f"{entry.file} may mean {matches[0]} or {matches[1]}. Give more of its path.")
            (wanted[matches[0]] if matches else self.unknown).append(entry)
        spans = defaultdict(list)
        for file, own in wanted.items():
            for entry, found in zip(own, finder.find(file, [entry.record for entry in own]), strict=True):
                self.unknown += [] if found else [entry]
                for group, places in found:
                    spans[group].append((places.start, places.stop))
        self._bounds = {group: np.sort(np.array(own, np.int64), axis=0).T for group, own in spans.items()}

    def hold(self, addresses: np.ndarray) -> np.ndarray:
        """Which of these addresses, as [records, 2], are among them."""
        held = np.zeros(len(addresses), bool)
        for group in self._bounds.keys() & np.unique(addresses[:, 0]).tolist() if self._bounds else ():
            (starts, stops), own = self._bounds[group], addresses[:, 0] == group
            held[own] = starts.searchsorted(addresses[own, 1], "right") > stops.searchsorted(addresses[own, 1], "right")
        return held


def _nearest(file: str | None, candidates: list[str | None]) -> list[str | None]:
    """The candidates whose paths end like `file`. A file of the same name in another folder is no match."""
    if file in candidates:
        return [file]
    parts = [part for part in (file or "").split("/") if part != "."]
    tails = [each for each in candidates if (each or "").split("/")[-len(parts) :] == parts]
    return tails or [each for each in candidates if (each or "").split("/")[-2:] == parts[-2:]]
