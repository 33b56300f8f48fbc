"""The scan of `task=verify` over records: those of raw files, and the items of any dataset that has a length."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX, PAD_TOKEN_ID, TYPE2INDEX
from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, DataError, RecordError, UserError
from hyper_parallel.data.metadata import SampleInfo, SampleTable
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.listing import find_files
from hyper_parallel.data.prepare.inputs import Chunk, FileInput, in_chunks
from hyper_parallel.data.prepare.scan import RecordScan
from hyper_parallel.data.text.field_columns import check_field
from hyper_parallel.data.transform import Outcome, Transform
from hyper_parallel.tasks.verify.checks import SampleChecks

_VALID_NEGATIVE_IDS = [IGNORE_INDEX, PAD_TOKEN_ID, *(index for side in TYPE2INDEX.values() for index in side.values())]
_ITEMS_PER_CHUNK = 64


class _LoadFailure(RecordError):
    """Reading or transforming a record raised something that `data.on_error=skip` would not skip."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.kind = "unreadable" if isinstance(cause, DataError) else "transform"


class _CheckedSample(NamedTuple):
    """What the checks need of a sample. `group` is the sample itself if it is a group."""

    info: SampleInfo
    largest_id: int = 0
    group: Any = None


class _VerifyingScan(RecordScan[list[list[_CheckedSample]]]):
    """Gives every sample to `checks`, and turns every failure into a finding.

    origin: gives the `Origin` of a raw record.
    one_by_one: transform a single record at a time, because decoded media are large.
    """

    def __init__(
        self,
        checks: SampleChecks,
        source: Any,
        transform: Transform,
        origin: Callable[[Any], Origin],
        one_by_one: bool = False,
    ) -> None:
        super().__init__(source, transform)
        self._checks, self._origin, self._one_by_one = checks, origin, one_by_one

    def load(self, raws: Sequence[Any]) -> Iterable[Outcome]:
        for batch in [[raw] for raw in raws] if self._one_by_one else [raws]:
            yield from self._load_or_bisect(batch)

    def _load_or_bisect(self, raws: Sequence[Any]) -> list[Outcome]:
        """If loading a batch raises, load each half, until the record that raises is alone."""
        try:
            return list(super().load(raws))
        except ConfigError:
            raise
        except Exception as error:  # A user's transform may raise anything.
            if len(raws) == 1:
                return [_LoadFailure(error)]
        half = len(raws) // 2
        return self._load_or_bisect(raws[:half]) + self._load_or_bisect(raws[half:])

    def convert(self, samples: list[Any]) -> list[_CheckedSample]:
        checked, fields = [], self._checks.fields
        for sample in samples:
            is_group = isinstance(sample, Mapping) and sample.get("group_lengths") is not None
            info = self._checks.measure(sample)
            checked.append(_CheckedSample(info, _largest_id(sample), sample if is_group else None))
            for name in fields.extras:
                if len(sample["input_ids"]):
                    check_field(fields, sample, name)
        return checked or [_CheckedSample(SampleInfo(0))]

    def collect(self, chunk: Chunk, converted: list[list[_CheckedSample]]) -> list[list[_CheckedSample]]:
        return converted

    def check(self, chunk: Chunk) -> None:
        """Scan a chunk, and add its findings."""
        checks = self._checks
        converted, counts = self.process(chunk)
        for position, error in counts.errors:
            describe = partial(self._describe, chunk.raws[position], error)
            if isinstance(error, _LoadFailure):
                checks.findings.add_one(error.kind, describe)
            elif isinstance(error, RecordError):
                checks.add_bad_record(error, describe)
            else:
                checks.findings.add_one("unreadable", describe)
        raw_of = [raw for raw, own in zip(chunk.raws, converted, strict=True) for _ in own]
        samples = [sample for own in converted for sample in own]
        groups = {at: sample.group for at, sample in enumerate(samples) if sample.group is not None}
        checks.pairs += sum(bool(group.get("is_pair")) for group in groups.values())
        table, rows = SampleTable.of([sample.info for sample in samples]), np.arange(len(samples))

        def where(at: int) -> str:
            return self.source.where(raw_of[at])

        checks.check_ids(np.array([sample.largest_id for sample in samples], np.int64), where)
        count = partial(table.count_targets, rows, np.zeros_like(rows))
        checks.check_samples(table.metadata(rows), count, where, lambda at: self._origin(raw_of[at]), groups)

    def _describe(self, raw: Any, error: Exception) -> str:
        """The record's location and its error. The errors of a dataset's `load` already start with the location."""
        where = self.source.where(raw)
        return str(error) if str(error).startswith(f"{where}: ") else f"{where}: {error}"


def _largest_id(sample: Any) -> int:
    """The largest of a sample's ids and labels. A negative one with no special meaning raises a `RecordError`."""
    largest = 0
    for key in ("input_ids", "labels") if isinstance(sample, Mapping) else ():
        if sample.get(key) is not None and (ids := np.asarray(sample[key])).size:
            if ids.min() < 0 and len(wrong := ids[(ids < 0) & ~np.isin(ids, _VALID_NEGATIVE_IDS)]):
                raise RecordError(f"its {key} hold the negative id {wrong[0]}.")
            largest = max(largest, int(ids.max()))
    return largest


def scan_files(
    checks: SampleChecks, paths: Sequence[Any], function: Any, options: Mapping[str, Any], *, one_by_one: bool = False
) -> None:
    """Check raw files without the cache. Each is opened by itself, so that a damaged one hides no other's faults.

    `paths` has a `data.path` for each split, `function` is the transform, and `options` are the builder's arguments.
    """
    transform, report = Transform(function), checks.findings.add_unreadable
    document = options.get("document", "line")
    sizes = {file.path: file.size for path in paths for file in find_files(path, options["storage"], report, document)}
    reading = {name: options[name] for name in inspect.signature(RecordFiles).parameters if name in options}
    reading |= {"columns": transform.columns, "optional_columns": transform.optional_columns}
    del reading["path"]
    done, total = 0, max(sum(sizes.values()), 1)
    for path, size in sizes.items():
        try:
            source = FileInput(files := RecordFiles(path, **reading))
            source.block_sizes()  # reads a table's footer, which may be damaged
        except UserError as error:
            report(error)
        else:
            scan = _VerifyingScan(checks, source, transform, files.origin, one_by_one)
            for chunk in in_chunks(source, on_damage=report):
                scan.check(chunk)
                checks.show((done + chunk.bytes_done) / total)
        done += size


class _DatasetItems:
    """A dataset as the input of a scan. A raw record is an index, and parsing it gives its finished samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def parse(self, items: Sequence[int]) -> list[Any]:
        dataset = self._dataset
        if hasattr(dataset, "load"):
            return dataset.load(items)
        indices = np.array(items, np.int64)
        samples = dataset.read(indices, np.zeros_like(indices), dataset.metadata(indices).tokens)
        return [RecordError("it fails to load.") if sample is None else [sample] for sample in samples]

    def origin(self, item: int) -> Origin:
        return self._dataset.origin(item)

    def where(self, item: int) -> str:
        return str(getattr(self._dataset, "where", self._dataset.origin)(item))


def scan_dataset(checks: SampleChecks, dataset: Any) -> None:
    """Check every item of a dataset that has been built."""
    if not isinstance(dataset, Sized) or not (hasattr(dataset, "load") or hasattr(dataset, "read")):
        raise ConfigError(f"task=verify cannot read a {type(dataset).__name__} whole, because it has no length.")
    if (vocab_size := getattr(dataset, "vocab_size", None)) is not None:
        checks.limits["the dataset"] = vocab_size
    source = _DatasetItems(dataset)
    scan = _VerifyingScan(checks, source, Transform(list), source.origin)
    items: Any = range(len(dataset))
    for first in items[::_ITEMS_PER_CHUNK]:
        scan.check(Chunk(list(items[first : first + _ITEMS_PER_CHUNK])))
        checks.show(min((first + _ITEMS_PER_CHUNK) / len(items), 1))
