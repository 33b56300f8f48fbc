"""A map-style dataset whose records are transformed as they are read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hyper_parallel.data.dataset import Origin, RecordDataset
from hyper_parallel.data.errors import ConfigError, DataError, RecordError, check_choice, check_integer
from hyper_parallel.data.hashing import fingerprint, spread, stable_content, transform_fingerprint
from hyper_parallel.data.map_style import OneAtATime
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.splits import SplitWeights, split_range

_SAMPLED_RECORDS = 16


def skip_limit(on_error: str, max_skipped: int) -> int:
    """How many bad records may be passed over."""
    check_choice("data.on_error", on_error, ("raise", "skip"))
    check_integer("data.max_skipped", max_skipped, least=0)
    return max_skipped if on_error == "skip" else 0


def check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise ConfigError(f"data.data_transform must be callable, and is a {type(transform).__name__}.")


def transform_records(transform: Callable[[Any], Any] | None, records: Sequence[Any]) -> list[list[Any] | RecordError]:
    """Each record's samples, or its `RecordError`. One given in place of a record passes through.

    A transform may return a list of samples, one sample, or None. With no transform a record is its own sample.
    """
    good = [record for record in records if not isinstance(record, RecordError)]
    if transform is None:
        results: Sequence[Any] = [[record] for record in good]
    elif hasattr(transform, "batch"):
        results = transform.batch(good) if good else []
        if len(results) != len(good):
            raise ConfigError(f"data.data_transform's batch gave {len(results)} results for {len(good)} records.")
    else:
        results = [_attempt(transform, record) for record in good]
    remaining = iter(results)
    return [record if isinstance(record, RecordError) else _as_samples(next(remaining)) for record in records]


def load_records(
    transform: Callable[[Any], Any] | None, records: Sequence[Any], items: Sequence[Any], where: Callable[[Any], str]
) -> list[list[Any] | Exception]:
    """`transform_records`, with the place of its item put before each error."""
    return [
        RecordError(f"{where(item)}: {result}") if isinstance(result, RecordError) else result
        for item, result in zip(items, transform_records(transform, records), strict=True)
    ]


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except RecordError as error:
        return error


def _as_samples(result: Any) -> list[Any] | RecordError:
    if isinstance(result, list | RecordError):
        return result
    return [] if result is None else [result]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


class TransformedDataset(RecordDataset):
    """One split of `IndexedRecords` or of any map-style dataset, with `transform` applied on each read."""

    def __init__(
        self,
        records: Any,
        transform: Callable[[Any], Any] | None,
        *,
        split: SplitWeights = None,
        split_name: str = "train",
        on_error: str = "raise",
        max_skipped: int = 1000,
    ) -> None:
        self.max_skipped = skip_limit(on_error, max_skipped)
        if isinstance(records, Mapping) and not all(isinstance(key, int) for key in records):
            raise ConfigError(
                f"The dataset is a dict of {', '.join(map(str, list(records)[:8]))}, not a list of records. "
                "Choose one, as datasets.load_dataset does with split=train."
            )
        if not hasattr(records, "__len__") or not hasattr(records, "__getitem__"):
            raise ConfigError(
                f"A {type(records).__name__} is not a map-style dataset: it needs __len__ and __getitem__."
            )
        check_transform(transform)
        if len(records) == 0:
            raise DataError("The data holds no records. Check data.path.")
        self.records, self.transform = records, transform
        self._items = OneAtATime(records)
        self._range = split_range(split, split_name, len(records))
        # `datasets` keeps rows in Arrow structs, which give each nested dict the keys of all the others, as nulls.
        self._from_arrow = type(records).__module__.startswith("datasets.")

    def __len__(self) -> int:
        return len(self._range)

    def _record(self, index: int) -> Any:
        record = self._items[index]
        return {key: _without_nulls(value) for key, value in record.items()} if self._from_arrow else record

    def read_records(self, items: Sequence[int]) -> list[Any]:
        """The records before the transform, with a `RecordError` (the cause only) in place of a bad one."""
        indices = [self._range[item] for item in items]
        if isinstance(self.records, IndexedRecords):
            return self.records.files.parse_each(self.records.read(indices))
        return [_attempt(self._record, index) for index in indices]

    def load(self, items: Sequence[int]) -> list[list[Any] | Exception]:
        return load_records(self.transform, self.read_records(items), items, self.where)

    def origin(self, item: int) -> Origin:
        index = self._range[item]
        return self.records.origin(index) if isinstance(self.records, IndexedRecords) else Origin(None, index + 1)

    def where(self, item: int) -> str:
        """The place for a message."""
        if isinstance(self.records, IndexedRecords):
            return self.records.where(self._range[item])
        return str(self.origin(item))

    def fingerprint(self) -> str:
        if callable(getattr(self.records, "fingerprint", None)):
            data = self.records.fingerprint()
        else:
            indices = spread(len(self.records), _SAMPLED_RECORDS).tolist()
            data = [len(self.records), [stable_content(_attempt(self._record, index)) for index in indices]]
        code = transform_fingerprint(self.transform)
        return fingerprint("transformed", data, self._range.start, self._range.stop, code)
