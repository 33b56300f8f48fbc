"""A source's `exclude` list: documents to pass over, named as task=inspect names them."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.attributes.sql import read_sql
from hyper_parallel.data.dataset import Dataset, Origin, RecordFinder, SourceLimits
from hyper_parallel.data.errors import ConfigError, check_choice, check_number
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import absolute, is_remote

MAX_LIST_BYTES = 64 << 20
# A sample's heading in task=inspect.
_SHOWN = re.compile(r"record (\d{1,18}) of (.{1,4096}?)(?: \(source (.{1,256})\))?(?: +tokens [\d,]+:[\d,]+(?:,.*)?)?")
_SHAPE = '{"file": "a.jsonl", "record": 17}, or {"file": "a.jsonl"} for all of a file, or as task=inspect shows it'


def read_limits(
    option: str,
    max_passes: Any = None,
    exclude: Any = None,
    storage: Storage | None = None,
    on_unmatched: str = "raise",
    where: Any = None,
    repeats: Any = None,
    max_tokens: Any = None,
) -> SourceLimits:
    """A dataset's `source_limits`, or an entry of a `BlendDataset`'s `limits`. `option` names its section in messages.

    `exclude` is a JSONL file of up to 64 MiB, or a list of what its lines would hold. An entry that names no
    document is refused when a loader is built, unless `on_unmatched` is `skip`. `where` and `repeats` are SQL.
    """
    if max_passes is not None:
        check_number(f"{option}.max_passes", max_passes)
    if max_tokens is not None:
        check_number(f"{option}.max_tokens", max_tokens)
    check_choice(f"{option}.on_unmatched", on_unmatched, ("raise", "skip"))
    entries = tuple(dict.fromkeys(read_origins(f"{option}.exclude", exclude, storage or Storage())))
    sql = read_sql(f"{option}.where", where), read_sql(f"{option}.repeats", repeats)
    return SourceLimits(max_passes, entries, on_unmatched == "skip", *sql, max_tokens and math.ceil(max_tokens))


def share_out(limits: Mapping[str, SourceLimits], names: Sequence[str]) -> dict[str, SourceLimits]:
    """The limits of a blend's sources, with each entry given to the source that it names, in whichever list it stood.

    An entry whose source is unknown, as after a rename, stays in its list, where it goes by its file.
    """
    shared = {}
    for name in names:
        own = limits.get(name, SourceLimits())
        entries = [entry for entry in own.exclude if entry.source == name or entry.source not in names]
        others = [each for each in limits.values() if any(entry.source == name for entry in each.exclude)]
        entries += [entry for each in others for entry in each.exclude if entry.source == name]
        skips = any(each.skips_unmatched for each in (own, *others))
        shared[name] = own._replace(exclude=tuple(dict.fromkeys(entries)), skips_unmatched=skips)
    return shared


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
    """The records of a dataset that some origins name.

    files: the file of the dataset that each origin names, if it names one.
    unknown: the origins that name none of its records.
    """

    def __init__(self, dataset: Dataset, entries: Sequence[Origin]) -> None:
        self.dataset, self.files = dataset, dict[Origin, str | None]()
        finder = dataset.record_finder() if entries else RecordFinder(dataset, [])
        by_name = defaultdict(list)
        for file in finder.files:
            by_name[(file or "").rpartition("/")[2]].append(file)
        named = {entry.file for entry in entries}
        matches = {file: files_named(file, by_name[(file or "").rpartition("/")[2]]) for file in named}
        wanted: dict[str | None, list[Origin]] = defaultdict(list)
        for entry in entries:
            if len(files := matches[entry.file]) > 1:
                raise _ambiguous(entry, *files[:2])
            if files:
                self.files[entry] = files[0]
                wanted[files[0]].append(entry)
        self.unknown = [entry for entry in entries if entry not in self.files]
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


def files_named(file: str | None, candidates: Sequence[Any]) -> list[Any]:
    """The candidates that are this file. Where no file has that path, a relative one may be the end of theirs."""
    if file in candidates or file is None or is_remote(file):
        return [file] if file in candidates else []
    real, parts = os.path.realpath(absolute(file)), [part for part in file.split("/") if part != "."]
    same = [each for each in candidates if each and not is_remote(each) and os.path.realpath(each) == real]
    if len(parts) > 1 and (same or os.path.exists(real)):
        return same
    return [each for each in candidates if (each or "").split("/")[-len(parts) :] == parts]


def check_matches(found: Mapping[str, DocumentSet], closed: Sequence[SourceLimits]) -> None:
    """Refuse entries that would remove nothing, or another file's record too. Sources may share a list.

    found: the documents of each open source's list, by the source's option.
    closed: the limits of the sources that are not open, whose entries cannot be looked for.
    """
    matched = {entry for limits in closed for entry in limits.exclude}
    places: dict[Origin, str] = {}
    for option, documents in found.items():
        # In a file that is split, a record that the train split lacks is held out, and so is not trained on.
        for entry in documents.files.keys() - (() if documents.dataset.is_split else documents.unknown):
            matched.add(entry)
            place = documents.files[entry] or (option if entry.source else "")
            if places.setdefault(entry, place) != place:
                raise _ambiguous(entry, places[entry], place)
    for option, documents in found.items():
        if unmatched := [entry for entry in documents.unknown if entry not in matched]:
            first = unmatched[0] if unmatched[0].record else unmatched[0].file
            summary = (
                f"{len(unmatched):,} of the entries of {option}.exclude name nothing in its data, such as {first}."
            )
            if not documents.dataset.source_limits.skips_unmatched:
                raise ConfigError(
                    f"{summary} If a folder was moved or renamed, give each file's path as it is now, or only the end "
                    f"of it. If those documents are no longer in the data, set ++{option}.on_unmatched=skip."
                )
            logger.info("%s", summary)


def _ambiguous(entry: Origin, one: str, other: str) -> ConfigError:
    return ConfigError(f"{entry.file or entry} may mean {one} or {other}. Give more of its path, or its source.")
