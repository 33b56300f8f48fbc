"""manifest.json: what a prepared folder holds. It is written last, so a folder without one is unfinished."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.versions import NewerFormatError, from_stored

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 1
SHARD_NAME = re.compile(r"prepared-\d{5,}-\d{5,}")


def shard_name(unit: int, part: int) -> str:
    return f"prepared-{unit:05d}-{part:05d}"


@dataclass(frozen=True)
class Shard:
    """One pair of a prepared folder. A dropped or skipped record is an empty document in it.

    masked: whether it has a .mask file.
    runs: [source file, first record, count] for each stretch of its records, in order.
    unrendered: by kind of data, the conversations in which the chat template left it out.
    """

    name: str
    records: int
    documents: int
    tokens: int
    targets: int
    dropped: int
    skipped: int
    masked: bool
    runs: list[list[int]]
    unrendered: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """key: stands for the input and the transform.  errors: why the first few skipped records were skipped."""

    key: str
    vocab_size: int | None
    pad_id: int | None
    tokenizer_name: str | None
    sources: list[str | None]
    errors: list[str]
    shards: list[Shard]
    vocab_fingerprint: str | None = None

    def totals(self) -> dict[str, int]:
        names = ("records", "documents", "tokens", "targets", "dropped", "skipped")
        return {name: sum(getattr(shard, name) for shard in self.shards) for name in names}

    def to_dict(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, "totals": self.totals(), **asdict(self)}

    @classmethod
    def read(cls, folder: str, storage: Storage) -> "Manifest":
        path = f"{folder}/{MANIFEST_NAME}"
        if not storage.exists(path):
            raise DataError(
                f"{folder} is unfinished: it has prepared shards and no {MANIFEST_NAME}. "
                "Run the same task=prepare again to finish it, or copy the whole folder."
            )
        content = storage.read_bytes(storage.info(path))
        try:
            fields = json.loads(content)
            version = fields.pop("version")
            if version == MANIFEST_VERSION:
                del fields["totals"]
                shards = [from_stored(Shard, shard, path) for shard in fields["shards"]]
                return from_stored(cls, fields | {"shards": shards}, path)
        except NewerFormatError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged ({error!r}). Copy or prepare it again.") from error
        raise DataError(
            f"{path} has manifest version {version}, and this release reads {MANIFEST_VERSION}. Upgrade it."
        )
