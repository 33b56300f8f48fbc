"""Tokenises records into a folder of indexed shards, for both `task=prepare` and `data.cache=true`.

The input's blocks are grouped into units, each of which can be read without the others. A unit gives one shard, or
several if it is larger than its stored size, as a compressed file is. Shard boundaries depend only on the data, so
ranks need no communication.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.disk import disk_errors, locked_folder
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import ConfigError, DataError, check_integer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.formats import MANIFEST_NAME, MANIFEST_VERSION, Manifest, shard_name
from hyper_parallel.data.logger import global_rank, logger
from hyper_parallel.data.online.files import RawRecord
from hyper_parallel.data.prepare.fastokens_switch import FastokensMismatch, switched_off
from hyper_parallel.data.prepare.inputs import CHUNK_BYTES, Chunk, Input
from hyper_parallel.data.prepare.output import (
    InputPosition,
    OutputFolder,
    ShardReceipt,
    ShardWriter,
    TokenScan,
    files_of,
)
from hyper_parallel.data.prepare.reading import READING_NAME, READING_VERSION, ReadingReport, compare
from hyper_parallel.data.prepare.scan import NAMED_ERRORS, ScanProgress, check_totals, report_totals
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.transform import SkipLimit, Transform

# Raise it when the same records would be stored differently or cut elsewhere, so that old work is not reused.
PREPARE_VERSION = 1
_SHARD_BYTES = 64 << 20
# Larger inputs get larger shards, which keeps well under the reader's limit on pairs even for compressed text.
_MOST_UNITS = 1024
# Comparing this many bytes of records with their tokens takes too little time to be worth a cache entry.
_COMPARED_EACH_TIME = 1 << 20


class _ShardPart(NamedTuple):
    """Says which shard a chunk belongs to.

    ends: whether it is the shard's last chunk.
    following: for a last chunk, where the unit's next shard begins, or None if there is no other.
    """

    shard: str
    ends: bool
    following: InputPosition | None


class Preparation:
    """Writes the samples of an input, under a transform, as indexed shards.

    assets: JSON values for anything else that decides the tokens. They become part of `key`.
    max_skipped: how many bad records may be stored as empty documents. It is not part of `key`.
    notes: the transform's counts over all records. They are set once `cached` or `write` has finished a folder.
    """

    def __init__(
        self,
        source: Input,
        transform: Any,
        *,
        assets: Any = None,
        storage: Storage | None = None,
        max_skipped: int = 0,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        tokenizer_name: str | None = None,
        vocab_fingerprint: str | None = None,
        chat_templates: Any = None,
    ) -> None:
        self.source, self.transform, self.max_skipped = source, transform, max_skipped
        self.vocab_size, self.pad_id, self.tokenizer_name = vocab_size, pad_id, tokenizer_name
        self.vocab_fingerprint, self.chat_templates = vocab_fingerprint, chat_templates
        self.storage = storage or Storage()
        self.notes: Counter[str] = Counter()
        self._transform, self._skip_limit = Transform(transform), SkipLimit(max_skipped)
        self.key = fingerprint(PREPARE_VERSION, MANIFEST_VERSION, source.key(), self._transform.prepared_key(), assets)

    def cached(self, cache_dir: str | Path, *, quiet: bool = False) -> Path:
        """Return the prepared folder in the cache. If it is missing, one process builds it while the others wait.

        An interrupted build continues from its finished shards. Rank 0 logs the totals, unless `quiet` is set.
        """
        should_log = not quiet and global_rank() == 0
        folder = self._entry(cache_dir, self.key)
        reading = self._reading(str(folder), cache_dir)
        if reading.differs is not None:
            # Build beside the old entry, which a job of the older release may be reading.
            stale, folder = folder, self._entry(cache_dir, fingerprint(self.key, READING_VERSION))
            if should_log:
                logger.warning(
                    "An older release misread this data, as at %s, so its cache entry %s is not used and can be "
                    "deleted.",
                    reading.differs,
                    stale,
                )
            reading = self._reading(str(folder), cache_dir)
        self.notes, manifest = reading.notes, Manifest.read(str(folder), self.storage)
        # Stored data may have been made under a looser data.on_error than today's.
        self._check(manifest)
        if should_log:
            _report(manifest)
        return folder

    def _entry(self, cache_dir: str | Path, name: str) -> Path:
        def build(folder: Path) -> None:
            logger.info("Tokenising into %s, once.", folder.with_name(name))
            self._write(str(folder), None, core_count(), 0, 1)

        def files(folder: Path) -> list[str]:
            if not (folder / MANIFEST_NAME).exists():
                return [MANIFEST_NAME]
            return [file for shard in Manifest.read(str(folder), self.storage).shards for file in files_of(shard)]

        return cached_folder(cache_dir, "prepared", name, build, resume=True, needs=files)

    def _reading(self, folder: str, cache_dir: str | Path | None = None) -> ReadingReport:
        """Return a folder's report. If an older release wrote the folder without one, compare it with its records.

        Plain text only has to be parsed for that, but conversations are tokenised. For a large input the result is kept
        in `cache_dir/compared`, so that it is compared only once.
        """
        reading = ReadingReport.read(folder, self.storage)
        if reading is not None or not self._transform.is_built_in:
            return reading or ReadingReport(Counter())
        if cache_dir is None or sum(self.source.block_sizes()) <= _COMPARED_EACH_TIME:
            return compare(folder, self.source, self._transform, self.storage)

        def build(verdict: Path) -> None:
            logger.info("An older release wrote %s. Comparing it with its records, once.", folder)
            reading = compare(folder, self.source, self._transform, self.storage)
            (verdict / READING_NAME).write_text(json.dumps(reading.to_dict()))

        # The key includes the manifest's time, since an entry may be deleted and written again.
        key = fingerprint(self.key, READING_VERSION, self.storage.info(f"{folder}/{MANIFEST_NAME}").stamp)
        verdict = cached_folder(cache_dir, "compared", key, build)
        return ReadingReport.read(str(verdict), self.storage) or self._reading(folder)

    def write(
        self,
        output: str,
        *,
        shard_bytes: int | None = None,
        workers: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        keep_columns: Any = None,
    ) -> Manifest | None:
        """Write this rank's unfinished shards. The rank that then finds all of them writes and returns the manifest.

        The files are the same for any number of ranks and workers, and memory does not grow with the input. A shard
        for a URL is built under `cache_dir` and then uploaded. An output that holds this dataset is left as it is,
        except that `keep_columns` replace the columns that it has kept.
        """
        for name, value in (("task.shard_bytes", shard_bytes), ("task.workers", workers)):
            check_integer(name, 1 if value is None else value)
        check_integer("RANK", rank, least=0, most=ranks - 1)
        local, columns = OutputFolder(output, "", self.storage), None
        if keep_columns:
            from hyper_parallel.data.prepare.kept_columns import KeptColumns

            columns = KeptColumns(self.source, keep_columns, self.storage)
        with ExitStack() as held, disk_errors(local.local, "cache_dir" if local.remote else "task.output"):

            def lock() -> None:
                if not local.remote:
                    held.enter_context(locked_folder(local.local, "task.output", rank, ranks, ".receipts/.job.lock"))

            part = workers or core_count(), rank, ranks
            manifest = self._write(output, shard_bytes, *part, lock, is_kept=True, columns=columns)
        if manifest is not None:
            reading = self._reading(local.path)
            if reading.differs is not None:
                raise ConfigError(
                    f"task.output={local.path} was prepared by an older release, which misread this data, as at "
                    f"{reading.differs}. Delete it, or choose another task.output."
                )
            self.notes = reading.notes
            self._check_notes(self.notes)
            self._check(manifest)
            _report(manifest)
        return manifest

    def _write(
        self,
        path: str,
        shard_bytes: int | None,
        workers: int,
        rank: int,
        ranks: int,
        lock: Callable[[], None] = lambda: None,
        is_kept: bool = False,
        columns: Any = None,
    ) -> Manifest | None:
        sizes = self.source.block_sizes()
        shard_bytes = shard_bytes or max(_SHARD_BYTES, sum(sizes) // _MOST_UNITS)
        output = OutputFolder(path, fingerprint(self.key, shard_bytes), self.storage)
        manifest = output.finished(self.key)
        if manifest is None or columns is not None:
            lock()  # only now, so that a finished or a foreign folder is left as it is
        if columns is not None:
            if manifest is None:
                output.claim()
            columns.write(output, self.key, workers, rank, ranks)
        if manifest is not None:
            return manifest
        units = _group_blocks(sizes, shard_bytes)
        write_own = partial(self._write_own_shards, output, sizes, units, shard_bytes, workers, rank, ranks)
        if not output.has_fastokens_mismatch():
            try:
                write_own()
            except FastokensMismatch as error:
                error.warn()
                output.record_fastokens_mismatch(error.finding)
        # Check again, since any rank may have found a mismatch. That shard has no receipt, so no rank has finished.
        if output.has_fastokens_mismatch():
            logger.info("fastokens gave wrong ids for this data, so every shard is written without it.")
            with switched_off():
                write_own()
        return self._finish(output, len(units), is_kept)

    def _write_own_shards(
        self,
        output: OutputFolder,
        sizes: list[int],
        units: list[range],
        shard_bytes: int,
        workers: int,
        rank: int,
        ranks: int,
    ) -> None:
        # With more ranks than units, a team of ranks reads the same unit, and its members take the shards in turn.
        teams = min(ranks, len(units))
        turn, team_size = rank // teams, len(range(rank % teams, ranks, teams))
        skipped, work = 0, []
        for unit in range(rank % teams, len(units), teams):
            receipts = _receipts(output, unit)
            skipped += sum(receipt.shard.skipped for receipt in receipts)
            cursor = receipts[-1].next if receipts else (units[unit].start, 0)
            if cursor is not None:
                work.append((unit, len(receipts), cursor))

        # Ranks that took a unit's shards in turn may have finished some that follow a missing one.
        is_finished = cache(lambda name: output.receipt(name) is not None)

        def chunks() -> Iterator[Chunk]:
            done = 0
            for unit, first_part, (first_block, offset) in work:
                for part, raws, block, ends, following in self._cut_into_chunks(
                    first_block, offset, units[unit].stop, shard_bytes
                ):
                    name = shard_name(unit, first_part + part)
                    if (first_part + part) % team_size == turn and not is_finished(name):
                        yield Chunk(raws, done + sum(sizes[first_block:block]), _ShardPart(name, ends, following))
                done += sum(sizes[first_block : units[unit].stop])

        total = sum(sum(sizes[block : units[unit].stop]) for unit, _, (block, _) in work)
        self._scan_into_shards(output, chunks(), workers, total, skipped)

    def _cut_into_chunks(
        self, first: int, offset: int, stop: int, shard_bytes: int
    ) -> Iterator[tuple[int, list[RawRecord], int, bool, InputPosition | None]]:
        """Yield a unit's chunks as (shard number, records, block, `ends`, `following`). See `_ShardPart`."""
        raws: list[RawRecord] = []
        part = in_shard = in_chunk = 0
        cursor = first, offset
        for block in range(first, stop):
            for raw, size, after in self.source.read(block, offset if block == first else 0):
                # Cutting only when another record has come means that no shard is empty.
                if in_shard >= shard_bytes:
                    yield part, raws, block, True, cursor
                    raws, part, in_shard, in_chunk = [], part + 1, 0, 0
                elif in_chunk >= CHUNK_BYTES:
                    yield part, raws, block, False, None
                    raws, in_chunk = [], 0
                raws.append(raw)
                in_shard, in_chunk, cursor = in_shard + size, in_chunk + size, (block, after)
        yield part, raws, stop, True, None

    def _scan_into_shards(
        self, output: OutputFolder, chunks: Iterator[Chunk], workers: int, total_bytes: int, skipped: int
    ) -> None:
        """Scan the chunks into their shards. `skipped` counts the bad records of the shards that are already done."""
        scan = TokenScan(self.source, self._transform, self._skip_limit)
        scan.skipped = skipped
        shard, errors_stored = None, 0
        try:
            with ScanProgress("Preparing", total_bytes) as progress, closing(scan.run(chunks, workers)) as results:
                for chunk, documents, counts in results:
                    part: _ShardPart = chunk.tag
                    shard = shard or ShardWriter(output, part.shard, self.vocab_size)
                    if documents is not None:
                        shard.add(chunk.raws, documents, counts)
                        shard.errors += scan.errors[errors_stored:]
                        errors_stored = len(scan.errors)
                        progress.add(chunk, len(documents.tokens))
                    if part.ends:
                        shard.finish(part.following)
                        shard = None
        finally:
            if shard is not None:
                shard.discard()

    def _finish(self, output: OutputFolder, units: int, is_kept: bool) -> Manifest | None:
        """Write and return the manifest, or return None if any rank's shard is still missing.

        is_kept: the folder is the user's and not a cache entry, so no loader will see its notes and refuse it.
        """
        output.check_receipts()
        receipts: list[ShardReceipt] = []
        for unit in reversed(range(units)):  # the last are the likeliest to be missing
            found = _receipts(output, unit)
            if not found or found[-1].next is not None:
                return None
            receipts[:0] = found
        shards, counted = [], Counter[int]()
        for shard in (receipt.shard for receipt in receipts if receipt.shard.records):
            shards.append(replace(shard, runs=[[file, counted[file] + 1, size] for file, _, size in shard.runs]))
            counted.update({file: size for file, _, size in shard.runs})
        errors = [error for receipt in receipts for error in receipt.errors][:NAMED_ERRORS]
        vocab_size = max([self.vocab_size or 1, *(receipt.largest_id + 1 for receipt in receipts)])
        tokenizer = vocab_size, self.pad_id, self.tokenizer_name
        manifest = Manifest(
            self.key, *tokenizer, self.source.names, errors, shards, self.vocab_fingerprint, self.chat_templates
        )
        self._check(manifest)
        if self._transform.record_warnings and all(receipt.reading == READING_VERSION for receipt in receipts):
            notes = sum((Counter(receipt.notes) for receipt in receipts), Counter[str]())
            if is_kept:
                self._check_notes(notes)
            output.write_json(READING_NAME, ReadingReport(notes).to_dict())
        output.write_json(MANIFEST_NAME, manifest.to_dict())
        return manifest

    def _check_notes(self, notes: Counter[str]) -> None:
        if (warnings := self._transform.record_warnings) and (refusal := warnings.refusal(notes)):
            raise DataError(refusal)

    def _check(self, manifest: Manifest) -> None:
        check_totals(manifest.totals(), manifest.errors, self._skip_limit)


def _report(manifest: Manifest) -> None:
    unrendered = sum((Counter(shard.unrendered) for shard in manifest.shards), Counter[str]())
    report_totals(manifest.totals(), manifest.errors, unrendered)


def _group_blocks(sizes: list[int], most: int) -> list[range]:
    """Group consecutive blocks into units of at most `most` bytes. A larger block is a unit by itself."""
    units, start, total = [], 0, 0
    for block, size in enumerate(sizes):
        if block > start and total + size > most:
            units.append(range(start, block))
            start, total = block, 0
        total += size
    return [*units, range(start, len(sizes))]


def _receipts(output: OutputFolder, unit: int) -> list[ShardReceipt]:
    """A unit's receipts, up to its last or to the first that is missing."""
    receipts = []
    for part in count():
        receipt = output.receipt(shard_name(unit, part))
        if receipt is not None:
            receipts.append(receipt)
        if receipt is None or receipt.next is None:
            break
    return receipts
