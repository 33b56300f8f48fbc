"""The one pass over records that transforms them and counts the bad ones.

Each use of it is a subclass of `RecordScan` that says what to keep of the samples: token shards (`output.py`), whole
samples (`sample_store.py`), the sizes of samples with media (`omni/dataset.py`), the report at the start of a run
(`text/preview.py`), and the checks of `task=verify`.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar

from hyper_parallel.data.errors import DataError, RecordError, UndecidedRecordError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.prepare.inputs import Chunk, Input
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.record_warnings import unrendered_warning
from hyper_parallel.data.transform import Outcome, SkipLimit, Transform
from hyper_parallel.data.workers import ordered_map

T = TypeVar("T")

# How many bad records a report names. It is small because finding a line's number can take a pass over its file.
NAMED_ERRORS = 5


class ChunkCounts(NamedTuple):
    """What a scan counted in one chunk.

    errors: each bad record's position in the chunk, and its error.
    dropped: how many good records gave no sample.
    notes, unrendered: how much the transform's counters of those names grew.
    """

    errors: list[tuple[int, DataError]]
    dropped: int
    notes: Counter[str]
    unrendered: Counter[str]


class RecordScan(ABC, Generic[T]):
    """Transforms the records of `source` a chunk at a time, and makes a `T` of each chunk.

    `load`, `convert` and `collect` may run in forked workers, so they must return whatever they find.
    With a `skip_limit`, `run` raises at the first bad record over that limit. Without one, it never stops at a bad
    record, and the caller finds them in each chunk's counts.

    `run` adds up its chunks in these attributes:

    - `records`, `dropped`, `skipped`: how many records there were, how many gave no sample, and how many were bad.
    - `notes`, `unrendered`: the transform's counters, summed over all workers.
    - `errors`: under a `skip_limit`, the place and the cause of the first few bad records.
    """

    # What the user can do if a worker process dies.
    if_a_worker_dies = "Run again."
    # Workers log only errors, since each would repeat the same warnings. Callers report the totals instead.
    quiet_workers = True

    def __init__(self, source: Input, transform: Transform, skip_limit: SkipLimit | None = None) -> None:
        self.source, self.transform, self.skip_limit = source, transform, skip_limit
        self.records = self.dropped = self.skipped = 0
        self.notes, self.unrendered = Counter[str](), Counter[str]()
        self.errors: list[str] = []

    def load(self, raws: Sequence[Any]) -> Iterable[Outcome]:
        """Each raw record's samples, or its `RecordError`."""
        return self.transform.apply(self.source.parse(raws))

    def convert(self, samples: list[Any]) -> list[Any]:
        """What to keep of one record's samples. Raising a `RecordError` makes it a bad record."""
        return samples

    @abstractmethod
    def collect(self, chunk: Chunk, converted: list[list[Any]]) -> T:
        """The chunk's result, from what `convert` gave for each record. A bad record has an empty list."""

    def process(self, chunk: Chunk) -> tuple[T, ChunkCounts]:
        """Scan one chunk in this process. The totals and the limit on bad records are left to `run`."""
        transform = self.transform
        notes, unrendered = transform.notes, transform.unrendered
        converted: list[list[Any]] = []
        errors: list[tuple[int, DataError]] = []
        for position, outcome in enumerate(self.load(chunk.raws)):
            try:
                if isinstance(outcome, RecordError):
                    raise outcome
                converted.append(self.convert(outcome))
            except DataError as error:
                # Its traceback would keep the record's samples alive, and those may hold decoded media.
                errors.append((position, error.with_traceback(None)))
                converted.append([])
        dropped = converted.count([]) - len(errors)
        counts = ChunkCounts(errors, dropped, transform.notes - notes, transform.unrendered - unrendered)
        return self.collect(chunk, converted), counts

    def run(self, chunks: Iterable[Chunk], workers: int = 1) -> Generator[tuple[Chunk, T, ChunkCounts], None, None]:
        """Yield each chunk with its result and its counts, in order. Closing the generator ends the workers."""
        results = ordered_map(self.process, chunks, workers, self.if_a_worker_dies, quiet=self.quiet_workers)
        with closing(results):
            for chunk, (result, counts) in results:
                for position, error in counts.errors:
                    self.skipped += 1
                    if self.skip_limit is not None:
                        self._skip_or_raise(self.skip_limit, chunk.raws[position], error)
                self.records += len(chunk.raws)
                self.dropped += counts.dropped
                self.notes.update(counts.notes)
                self.unrendered.update(counts.unrendered)
                yield chunk, result, counts

    def _skip_or_raise(self, limit: SkipLimit, raw: Any, error: DataError) -> None:
        if not isinstance(error, RecordError) or isinstance(error, UndecidedRecordError):
            raise DataError(f"{self.source.where(raw)}: {error}")
        if len(self.errors) < NAMED_ERRORS or not limit.allows(self.skipped):
            self.errors.append(f"{self.source.where(raw)}: {error}")
            limit.check(self.skipped, self.errors[-1])


def flatten(converted: list[list[T]], placeholder: T) -> tuple[list[T], list[int]]:
    """All records' items in one list, and how many each record has.

    A record with none gets `placeholder`, so that skipping it moves no other record into another split.
    """
    return [item for items in converted for item in items or (placeholder,)], [len(items) or 1 for items in converted]


class ScanProgress(ProgressDisplay):
    """Shows how much of `total_bytes` has been scanned. A compressed file counts only once it is finished."""

    def __init__(self, activity: str, total_bytes: int) -> None:
        self._activity, self._total_bytes = activity, max(total_bytes, 1)
        self._records = self._tokens = 0
        self._started = time.perf_counter()
        super().__init__(self._total_bytes)

    def add(self, chunk: Chunk, tokens: int) -> None:
        self._records += len(chunk.raws)
        self._tokens += tokens
        rate = self._tokens / (time.perf_counter() - self._started)
        counts = f"{self._records:,} records, {self._tokens:,} tokens, {rate:,.0f} a second"
        self.show(f"{self._activity}: {chunk.bytes_done / self._total_bytes:.0%}, {counts}", chunk.bytes_done)


def check_totals(totals: Mapping[str, int], errors: Sequence[str], skip_limit: SkipLimit) -> None:
    """Raise if a finished scan met too many bad records, or found nothing to train on.

    `totals` counts records, tokens, targets, dropped and skipped. `errors` describes the first bad records.
    """
    example = next(iter(errors), "")
    skip_limit.check(totals["skipped"], example)
    if not totals["records"]:
        raise DataError("The data holds no records. Check data.path.")
    if not totals["targets"]:
        cause = f"The first bad one is {example}" if example else "Check data.text_key, data.keys and data.train_on."
        raise DataError(
            f"None of the {totals['records']:,} records has a token to train on: {totals['dropped']:,} were "
            f"dropped as empty or without a target, and {totals['skipped']:,} skipped as bad. {cause}"
        )


def report_totals(totals: Mapping[str, int], errors: Sequence[str], unrendered: Mapping[str, int]) -> None:
    """Log a finished scan's totals, and warn of the data that it left out."""
    logger.info(
        "{records:,} records: {tokens:,} tokens, {targets:,} targets; "
        "{dropped:,} dropped as empty or without a target.".format(**totals)
    )
    if unrendered:
        logger.warning("%s", unrendered_warning(unrendered))
    if totals["skipped"]:
        logger.warning("Skipped %d bad records, such as:\n  %s", totals["skipped"], "\n  ".join(errors))
