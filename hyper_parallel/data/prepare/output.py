"""Writes a prepared folder: its shards, a receipt for each finished shard, and finally the manifest.

A shard's .records file holds each document's record in the shard, as int64 from 0. It is left out where every record
gave one document. The folder .receipts is needed only to resume.
"""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.disk import publish
from hyper_parallel.data.errors import ConfigError, DataError, NewerFormatError, RecordError, StoreError, from_stored
from hyper_parallel.data.fields import has_weights, target_mask
from hyper_parallel.data.indexed.formats import MANIFEST_NAME, SHARD_NAME, Manifest, ManifestShard
from hyper_parallel.data.indexed.writer import IndexedWriter, smallest_dtype
from hyper_parallel.data.online.files import RawRecord
from hyper_parallel.data.prepare.inputs import Chunk
from hyper_parallel.data.prepare.reading import READING_NAME, READING_VERSION, ReadingReport
from hyper_parallel.data.prepare.scan import ChunkCounts, RecordScan, flatten
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.paths import full_name, is_remote

# A block's number, and an offset in that block.
InputPosition = tuple[int, int]
_EMPTY_DOCUMENT = np.empty(0, np.int64), None


class TokenChunk(NamedTuple):
    """A chunk's documents, end to end. Every record has at least one, which is empty if the record gave no sample.

    tokens: [tokens].
    lengths: [documents].
    mask: [tokens], true at targets; or None where no document has a mask.
    masked: [documents], whether each has a mask.
    counts: [records], how many documents each gave.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray | None
    masked: np.ndarray
    counts: np.ndarray


class TokenScan(RecordScan[TokenChunk | None]):
    """Keeps each sample's ids and loss mask. A chunk with no records gives None."""

    if_a_worker_dies = "Run again to go on from the finished shards; task=prepare can use fewer, with task.workers."

    def convert(self, samples: list[Any]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        return [document for document in map(_ids_and_mask, samples) if len(document[0])]

    def collect(self, chunk: Chunk, converted: list[list[Any]]) -> TokenChunk | None:
        if not converted:
            return None
        documents, counts = flatten(converted, _EMPTY_DOCUMENT)
        tokens = np.concatenate([ids for ids, _ in documents], dtype=np.int64, casting="unsafe")
        lengths = np.array([len(ids) for ids, _ in documents])
        # Checked here, since once a chunk is much faster than once a sample.
        if tokens.min(initial=0) < 0:
            document = np.searchsorted(np.cumsum(lengths), tokens.argmin(), "right")
            raw = chunk.raws[int(np.searchsorted(np.cumsum(counts), document, "right"))]
            raise DataError(f"{self.source.where(raw)}: {_unstorable(f'holds the negative id {tokens.min()}')}")
        masked, mask = np.array([own is not None for _, own in documents]), None
        if masked.any():
            mask = np.concatenate([np.ones(len(ids), bool) if own is None else own for ids, own in documents])
        return TokenChunk(tokens.astype(smallest_dtype(tokens.max(initial=0))), lengths, mask, masked, np.array(counts))


def _unstorable(fault: str) -> DataError:
    return DataError(
        f"its sample {fault}, and prepared data holds only token ids and a loss mask. "
        "Set data.cache=false to transform records as they are read."
    )


def _ids_and_mask(sample: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a sample's ids and loss mask. Raise if it has any other field that could reach a model.

    Scalars, such as a record's id, are left out without an error.
    """
    if not isinstance(sample, (dict, Mapping)) or "input_ids" not in sample:
        raise _unstorable("is not a dict with input_ids")
    ids = np.asarray(sample["input_ids"])
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise RecordError(f"its input_ids must be integers in one dimension, not {ids.dtype} of shape {ids.shape}.")
    if len(sample) == 1:
        return ids, None
    for key, value in sample.items():
        if key == "input_ids" or value is None:
            continue
        if key not in ("labels", "loss_mask", "attention_mask"):
            if key == "group_lengths":
                raise DataError("its sample is a group. Give data.data_transform has_groups = True, or has_pairs.")
            if not isinstance(value, str | int | float | np.generic):
                raise _unstorable(f"has the field {key}")
            continue
        values = np.asarray(value)
        if values.shape != ids.shape:
            raise RecordError(f"its {key} has shape {values.shape}, and its input_ids {ids.shape}.")
        if key == "labels" and ((values != ids) & (values != IGNORE_INDEX)).any():
            raise _unstorable(f"has labels that are neither the token at their place nor {IGNORE_INDEX}")
        if key == "loss_mask" and has_weights(values):
            raise _unstorable("has weights in its loss_mask")
        if key == "attention_mask" and (values != 1).any():
            raise _unstorable("has an attention_mask that hides tokens")
    return ids, target_mask(sample)


@dataclass(frozen=True)
class ShardReceipt:
    """Records that a shard is completely written, so that a later run need not write it again.

    shard: its manifest entry. Each run's first record is left at 0, since earlier shards may be unfinished.
    next: where the unit's next shard begins, or None after the unit's last shard.
    reading: the READING_VERSION under which its records were read.
    """

    shard: ManifestShard
    largest_id: int
    errors: list[str]
    next: InputPosition | None
    notes: dict[str, int] = field(default_factory=dict)
    reading: int = 1


def files_of(shard: ManifestShard) -> list[str]:
    endings = ["bin", *["mask"] * shard.masked, *["records"] * (shard.documents > shard.records), "idx"]
    return [f"{shard.name}.{ending}" for ending in endings] if shard.records else []


class OutputFolder:
    """The local folder or URL that is written. `plan` is a digest of the data, the transform and the shard size."""

    def __init__(self, path: str, plan: str, storage: Storage) -> None:
        self.remote, self.path = is_remote(path), full_name(path)
        self._plan, self.storage = plan, storage
        self.local = Path(storage.cache_dir, "uploads") if self.remote else Path(self.path)
        self._receipt_ending = plan

    def claim(self) -> None:
        """Keep other datasets out of the folder before it has any receipt."""
        self.write_json(f".receipts/claim.{self._plan}", {})

    def record_fastokens_mismatch(self, finding: str) -> None:
        """Tell every rank, and every later run, that the shards written so far may hold wrong ids."""
        self.write_json(f".receipts/doubt.{self._plan}", {"finding": finding})

    def has_fastokens_mismatch(self) -> bool:
        """Whether any rank has recorded one. If so, receipts from before it are ignored from now on."""
        if has_mismatch := self.storage.exists(f"{self.path}/.receipts/doubt.{self._plan}"):
            self._receipt_ending = f"again.{self._plan}"
        return has_mismatch

    def finished(self, key: str) -> Manifest | None:
        """Return the manifest if this dataset is already complete here. Raise if the folder holds another dataset."""
        names = {file.path for file in self.storage.find(f"{self.path}/")}
        if f"{self.path}/{MANIFEST_NAME}" in names:
            try:
                manifest = Manifest.read(self.path, self.storage)
            except (NewerFormatError, StoreError):
                raise
            except DataError:
                self._refuse(f"a {MANIFEST_NAME} that this release did not write")
            if manifest.key != key:
                self._refuse("a dataset that was prepared from other files, file times or settings")
            if all(name in names for shard in manifest.shards for name in self._files(shard)):
                return manifest
        if f"{self.path}/{READING_NAME}" in names and not ReadingReport.is_stored(self.path, self.storage):
            self._refuse(f"a {READING_NAME} that task=prepare did not write")
        for name in names:
            if name.endswith((".bin", ".idx")) and not SHARD_NAME.fullmatch(name[len(self.path) + 1 : -4]):
                self._refuse(f"another dataset's {name}")
        if self.storage.exists(f"{self.path}.idx"):
            self._refuse(f"the name of {self.path}.idx, which data.path would find first")
        self.check_receipts()
        return None

    def check_receipts(self) -> None:
        if any(not file.path.endswith(f".{self._plan}") for file in self.storage.find(f"{self.path}/.receipts")):
            self._refuse("shards that were prepared from other files, file times, settings or task.shard_bytes")

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigError(f"task.output={self.path} already holds {what}. Delete it, or choose another task.output.")

    def _files(self, shard: ManifestShard) -> list[str]:
        return [f"{self.path}/{name}" for name in files_of(shard)]

    def receipt(self, name: str) -> ShardReceipt | None:
        path = f"{self.path}/.receipts/{name}.{self._receipt_ending}"
        if not self.storage.exists(path):
            return None
        try:
            fields = json.loads(self.storage.read_bytes(path))
        except json.JSONDecodeError:  # cut short by a crash of the machine, so the shard is made again
            return None
        receipt = from_stored(ShardReceipt, fields | {"shard": from_stored(ManifestShard, fields["shard"], path)}, path)
        return receipt if all(map(self.storage.exists, self._files(receipt.shard))) else None

    def stage(self, name: str) -> Path:
        """Make an empty local folder to write a shard in, and remove what a killed run left of that shard."""
        self.local.mkdir(parents=True, exist_ok=True)
        prefix = f".{name}.{self._plan}."
        for stale in () if self.remote else self.local.glob(f"{prefix}*"):
            shutil.rmtree(stale, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self.local))

    def publish(self, stage: Path, receipt: ShardReceipt) -> None:
        targets = {stage / path.rpartition("/")[2]: path for path in self._files(receipt.shard)}
        if self.remote:
            for staged, url in targets.items():
                self.storage.put(staged, url)
        else:
            publish({staged: Path(path) for staged, path in targets.items()})
        # Before the receipt, because nothing looks at a finished shard's leftovers again.
        shutil.rmtree(stage, ignore_errors=True)
        self.write_json(f".receipts/{receipt.shard.name}.{self._receipt_ending}", asdict(receipt))

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.local.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", prefix=".", dir=self.local) as file:
            json.dump(content, file)
            file.flush()
            self.storage.put(file.name, f"{self.path}/{name}")


class ShardWriter:
    """Writes one shard in a staging folder, and then publishes it with its receipt."""

    def __init__(self, output: OutputFolder, name: str, vocab_size: int | None) -> None:
        self._output, self._name = output, name
        self._stage = output.stage(name)
        self._pair = IndexedWriter(self._stage / name, smallest_dtype((vocab_size or 1) - 1))
        self._runs: list[list[int]] = []
        self._records = self._dropped = self._skipped = self._largest_id = 0
        self._unrendered: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()
        self.errors: list[str] = []

    def add(self, raws: list[RawRecord], documents: TokenChunk, counts: ChunkCounts) -> None:
        self._largest_id = max(self._largest_id, int(documents.tokens.max(initial=0)))
        self._pair.widen(self._largest_id)
        self._pair.add_documents(documents.tokens, documents.lengths, mask=documents.mask, masked=documents.masked)
        with open(self._stage / f"{self._name}.records", "ab") as file:
            file.write((self._records + np.repeat(np.arange(len(raws)), documents.counts)).astype("<i8").data)
        for raw in raws:
            if not self._runs or self._runs[-1][0] != raw.file:
                self._runs.append([raw.file, 0, 0])
            self._runs[-1][2] += 1
        self._records += len(raws)
        self._dropped += counts.dropped
        self._unrendered += counts.unrendered
        self._notes.update(counts.notes)
        self._skipped += len(counts.errors)

    def finish(self, following: InputPosition | None) -> None:
        pair = self._pair
        pair.close()
        counts = self._records, pair.documents, pair.tokens, pair.targets, self._dropped, self._skipped
        shard = ManifestShard(self._name, *counts, pair.masked, self._runs, dict(sorted(self._unrendered.items())))
        notes = dict(sorted(self._notes.items()))
        self._output.publish(
            self._stage, ShardReceipt(shard, self._largest_id, self.errors, following, notes, READING_VERSION)
        )

    def discard(self) -> None:
        self._pair.discard()
        shutil.rmtree(self._stage, ignore_errors=True)
