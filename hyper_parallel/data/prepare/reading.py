"""How a prepared folder's records were read, and whether an older release's tokens are still the right ones.

Keys do not change when a misreading is mended, since that would throw away every entry that was right. Instead a folder
says which reading made it, and an older one is compared with its records once.
"""

import json
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.prepare.fastokens_switch import with_sure_ids
from hyper_parallel.data.prepare.inputs import Input, Records, in_chunks
from hyper_parallel.data.prepare.workers import ordered_map
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.transform import Transform

# Raise it when some records would get other tokens under the same key. A folder without the file is of reading 1.
READING_VERSION = 2
# Beside the manifest and not in it, so that older releases still open the folder.
READING_NAME = "reading.json"


class Reading(NamedTuple):
    """notes: see data/notes.py.  differs: the place of a record that is now read in another way."""

    notes: Counter[str]
    differs: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": READING_VERSION, "notes": dict(sorted(self.notes.items())), "differs": self.differs}

    @classmethod
    def read(cls, folder: str, storage: Storage) -> "Reading | None":
        """None where an older release wrote any of the folder."""
        path = f"{folder}/{READING_NAME}"
        try:
            fields = json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
            return cls(Counter(fields["notes"]), fields["differs"]) if fields["version"] == READING_VERSION else None
        except (ValueError, LookupError, TypeError):
            return None


def compare(folder: str, source: Input, transform: Transform, storage: Storage) -> Reading:
    """Read the records as they are read today, up to the first whose stored document is not what it gives."""
    return with_sure_ids(lambda: _compare(folder, source, transform, storage))


def _compare(folder: str, source: Input, transform: Transform, storage: Storage) -> Reading:
    stored = IndexedDataset(f"{folder}/", storage=storage)

    def check(chunk: Records) -> tuple[int | None, Counter[str]]:
        raws, first, _ = chunk
        before, outcomes = transform.notes, transform.reread(source.parse(raws))
        # Reading 1 gave each record one document.
        same = (first + at < len(stored) and _is_stored(each, stored, first + at) for at, each in enumerate(outcomes))
        return next((at for at, is_same in enumerate(same) if not is_same), None), transform.notes - before

    notes = Counter[str]()
    with (
        closing(ordered_map(check, in_chunks(source), core_count(), "Run again.", quiet=True)) as results,
        closing(stored),
    ):
        for chunk, (differing, more) in results:
            if differing is not None:
                return Reading(Counter(), source.where(chunk.raws[differing]))
            notes += more
    return Reading(notes)


def _is_stored(outcome: Any, stored: IndexedDataset, index: int) -> bool:
    if outcome is None:
        return True
    document = stored[index]
    assert document is not None
    if isinstance(outcome, RecordError) or not outcome:
        return not len(document["input_ids"])
    sample = outcome[0]
    is_alike = len(outcome) == 1 and sample.keys() == document.keys()
    return is_alike and all(np.array_equal(sample[name], document[name]) for name in sample)
