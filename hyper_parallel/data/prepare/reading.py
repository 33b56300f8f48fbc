"""Checks whether a folder that an older release prepared holds the tokens that this release would give.

Cache keys stay the same when a release corrects how some records are read, because new keys would also discard every
correct entry. Instead a folder stores the READING_VERSION that wrote it, and an older folder is compared with its
records once.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.environment import core_count
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.prepare.fastokens_switch import retry_without_fastokens
from hyper_parallel.data.prepare.inputs import Chunk, Input, in_chunks
from hyper_parallel.data.prepare.scan import RecordScan
from hyper_parallel.data.record_warnings import kind_of
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.transform import Outcome, Transform

# Raise it when some records would get other tokens under the same key. A folder without the file is of reading 1.
READING_VERSION = 4
# Beside the manifest and not in it, so that older releases still open the folder.
READING_NAME = "reading.json"
# Stands for the samples of a record that every release reads alike, which need not be tokenised.
_UNCHANGED: list[Any] = [None]


class ReadingReport(NamedTuple):
    """The contents of reading.json.

    notes: the transform's counts over all records (see data/record_warnings.py).
    differs: the location of a record that now gives other tokens than were stored, if there is one.
    """

    notes: Counter[str]
    differs: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": READING_VERSION, "notes": dict(sorted(self.notes.items())), "differs": self.differs}

    @staticmethod
    def is_stored(folder: str, storage: Storage) -> bool:
        """Whether the folder's reading.json is a report, of any version, and not a user's file."""
        try:
            return {"version", "notes", "differs"} <= json.loads(storage.read_bytes(f"{folder}/{READING_NAME}")).keys()
        except (ValueError, AttributeError):
            return False

    @classmethod
    def read(cls, folder: str, storage: Storage) -> "ReadingReport | None":
        """Return the folder's report, or None if an older release wrote any part of the folder."""
        path = f"{folder}/{READING_NAME}"
        try:
            fields = json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
            # Packed rows cannot be compared record by record, and have been read alike since reading 2.
            is_current = fields["version"] == READING_VERSION or "packed" in map(kind_of, fields["notes"])
            return cls(Counter(fields["notes"]), fields["differs"]) if is_current else None
        except (ValueError, LookupError, TypeError):
            return None


def compare(folder: str, source: Input, transform: Transform, storage: Storage) -> ReadingReport:
    """Transform the records again, and stop at the first one whose samples differ from its stored document."""
    return retry_without_fastokens(lambda: _compare(folder, source, transform, storage))


class _ComparingScan(RecordScan[int | None]):
    """Gives the position of a chunk's first record that differs from its stored document, if there is one."""

    def __init__(self, source: Input, transform: Transform, stored: IndexedDataset) -> None:
        super().__init__(source, transform)
        self._stored = stored

    def load(self, raws: Sequence[Any]) -> list[Outcome]:
        return [_UNCHANGED if each is None else each for each in self.transform.reread(self.source.parse(raws))]

    def collect(self, chunk: Chunk, converted: list[list[Any]]) -> int | None:
        # Unless it is a packed row, each record gave one document, so a record's number is its document's.
        return next((at for at, samples in enumerate(converted) if not self._is_stored(samples, chunk.tag + at)), None)

    def _is_stored(self, samples: list[Any], index: int) -> bool:
        if index >= len(self._stored):
            return False
        if samples is _UNCHANGED:
            return True
        document = self._stored[index]
        assert document is not None
        if not samples:
            return not len(document["input_ids"])
        has_same_fields = len(samples) == 1 and samples[0].keys() == document.keys()
        return has_same_fields and all(np.array_equal(values, document[name]) for name, values in samples[0].items())


def _compare(folder: str, source: Input, transform: Transform, storage: Storage) -> ReadingReport:
    with closing(IndexedDataset(f"{folder}/", storage=storage)) as stored:
        scan = _ComparingScan(source, transform, stored)
        with closing(scan.run(in_chunks(source), core_count())) as results:
            for chunk, differing, _ in results:
                if differing is not None:
                    return ReadingReport(Counter(), source.where(chunk.raws[differing]))
    return ReadingReport(scan.notes)
