"""The interface of a transform, which turns one record into zero or more samples, and the limit on bad records."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from hyper_parallel.data.errors import (
    ConfigError,
    DataError,
    MediaError,
    RecordError,
    UndecidedRecordError,
    check_choice,
    check_integer,
)
from hyper_parallel.data.hashing import fingerprint, stable_content
from hyper_parallel.data.record_warnings import RecordWarnings
from hyper_parallel.data.splits import HashSplit
from hyper_parallel.data.vocabulary import Vocabulary, is_tokenizer, vocab_fingerprint_of

Outcome = list[Any] | RecordError
# Handed to a function that names them. They differ between the runs of one job, and decide no token.
_SURROUNDINGS = ("args", "base", "storage", "cache_dir")


def check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise ConfigError(f"data.data_transform must be callable, and is a {type(transform).__name__}.")


def attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call the function, and return its result or the `RecordError` that it raised."""
    try:
        return function(argument)
    except RecordError as error:
        return error


class Transform:
    """Wraps a transform: a callable that returns a list of samples, one sample, or None.

    With no callable, a record is its own sample. The callable may also have:

    - `batch(records)`: each record's result or `RecordError`, faster than one by one.
    - `fingerprint()`: a string that changes with its behaviour.
    - `cache_key()`: the same, for the measures of data=omni.
    - `columns`: the only ones that it reads.
    - `unrendered`: a counter of the data that it left out, by kind.
    - `optional_columns`: those that it reads too where a table has them.
    - `record_warnings`: a `RecordWarnings` of how it understood its records.
    - `reread(records)`: see that method of this class.
    - `has_groups`, `has_pairs`: true if its samples are groups, or pairs, as `join_group` makes them.
    - `vocabulary`: the `Vocabulary` of the ids that it gives.
    - `measure(record)`, `dummy(modality)`, `media_layout`, `processor`: see docs/omni.md.
    """

    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        self.function = function
        self.columns, self.media_layout, self.processor, vocabulary = (
            getattr(function, name, None) for name in ("columns", "media_layout", "processor", "vocabulary")
        )
        self.vocabulary = vocabulary if isinstance(vocabulary, Vocabulary) else None
        self.optional_columns: Sequence[str] = getattr(function, "optional_columns", ())
        record_warnings = getattr(function, "record_warnings", None)
        self.record_warnings = record_warnings if isinstance(record_warnings, RecordWarnings) else None
        self._batch, self.own_fingerprint, self._cache_key, self._measure, self.dummy = (
            method if callable(method := getattr(function, name, None)) else None
            for name in ("batch", "fingerprint", "cache_key", "measure", "dummy")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function,)

    @property
    def unrendered(self) -> Counter[str]:
        """A copy of the counts of data that the transform has left out so far, by kind."""
        return Counter(getattr(self.function, "unrendered", {}))

    @property
    def notes(self) -> Counter[str]:
        """A copy of the counts in `record_warnings` so far."""
        return Counter(self.record_warnings.counts if self.record_warnings else ())

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For records that will be read again: nothing is logged, and the counters are put back afterwards."""
        warnings, unrendered = self.record_warnings or RecordWarnings(), self.unrendered
        saved = warnings.counts, warnings.is_quiet
        warnings.counts, warnings.is_quiet = Counter(), True
        try:
            yield
        finally:
            warnings.counts, warnings.is_quiet = saved
            if added := self.unrendered - unrendered:
                cast(Any, self.function).unrendered -= added

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of ours, whose behaviour may change between releases while its fingerprint does not."""
        return self.record_warnings is not None and type(self.function).__module__.startswith("hyper_parallel.")

    def reread(self, records: Sequence[Any]) -> list[Outcome | None]:
        """Like `apply`, for a built-in transform, but with None for each record that all releases read the same way."""
        good = [record for record in records if not isinstance(record, RecordError)]
        results = iter(cast(Any, self.function).reread(good))
        return [record if isinstance(record, RecordError) else next(results) for record in records]

    def measuring(self) -> "Transform":
        """A transform that gives the same ids and labels, without decoding media if this one has `measure`."""
        return self if self._measure is None else Transform(self._measure)

    def apply(self, records: Sequence[Any]) -> list[Outcome]:
        """Each record's samples, or its `RecordError`.

        An error that is given in place of a record is returned as is.
        """
        good = [record for record in records if not isinstance(record, RecordError)]
        if self.function is None:
            results: Sequence[Any] = [[record] for record in good]
        elif self._batch is not None:
            results = self._batch(good) if good else []
            if len(results) != len(good):
                raise ConfigError(f"data.data_transform's batch gave {len(results)} results for {len(good)} records.")
        else:
            results = [attempt(self.function, record) for record in good]
        remaining = iter(results)
        return [record if isinstance(record, RecordError) else _as_samples(next(remaining)) for record in records]

    def load(
        self, records: Sequence[Any], items: Sequence[Any], where: Callable[[Any], str], split: HashSplit | None = None
    ) -> list[list[Any] | Exception]:
        """Like `apply`, but each error starts with `where(item)`. A record outside `split` gives no sample."""
        if split is not None:
            owned = [at for at, record in enumerate(records) if split.owns_record(record)]
            outcomes = self.load([records[at] for at in owned], [items[at] for at in owned], where)
            by_position = dict(zip(owned, outcomes, strict=True))
            return [by_position.get(at, []) for at in range(len(records))]
        results = list(zip(items, self.apply(records), strict=True))
        for item, result in results:
            if isinstance(result, UndecidedRecordError):
                raise DataError(f"{where(item)}: {result}")
        return [_placed(result, where(item)) if isinstance(result, RecordError) else result for item, result in results]

    def fingerprint(self) -> str:
        """Identifies the transform in a saved state: its own `fingerprint()`, or else its name and bound arguments."""
        function = self.function
        if self.own_fingerprint is not None:
            return self.own_fingerprint()
        if type(function) is not partial or hasattr(function, "__qualname__"):
            return _name(function)
        bound = {name: _bound(value) for name, value in function.keywords.items() if name not in _SURROUNDINGS}
        return fingerprint(Transform(function.func).fingerprint(), stable_content(function.args), bound)

    def prepared_key(self) -> list[Any]:
        """The cache key for its stored tokens. A transform without a `fingerprint()` of its own is refused."""
        method, kind = self.own_fingerprint, type(self.function)
        ours = [str(getattr(each, "__module__", "")).startswith("hyper_parallel.") for each in (kind, method)]
        if method is None or ours == [False, True]:
            raise ConfigError(
                "data.data_transform has no fingerprint() of its own, so stored tokens could outlive a change to it. "
                "Give it one that returns a string which changes with its behaviour, or set data.cache=false."
            )
        return [kind.__qualname__, method()]

    def measured_key(self) -> list[Any]:
        """The cache key for its stored lengths. They are checked again on reading, so its name and settings suffice."""
        if (method := self._cache_key or self.own_fingerprint) is not None:
            return [type(self.function).__qualname__, method()]
        function = getattr(self.function, "func", self.function)
        settings = {**getattr(self.function, "__dict__", {}), **getattr(self.function, "keywords", {})}
        plain = {name: value for name, value in settings.items() if isinstance(value, str | int | float)}
        return [function.__module__, _name(function), plain]


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _bound(value: Any) -> Any:
    if is_tokenizer(value):
        return vocab_fingerprint_of(value)
    return Transform(value).fingerprint() if callable(value) else stable_content(value)


def _as_samples(result: Any) -> Outcome:
    if isinstance(result, list | RecordError):
        return result
    return [] if result is None else [result]


def _placed(error: RecordError, place: str) -> RecordError:
    return (MediaError if isinstance(error, MediaError) else RecordError)(f"{place}: {error}")


def skip_limit(on_error: str, max_skipped: int) -> int:
    """Check `data.on_error` and `data.max_skipped`, and return how many bad records may be skipped."""
    check_choice("data.on_error", on_error, ("raise", "skip"))
    check_integer("data.max_skipped", max_skipped, least=0)
    return max_skipped if on_error == "skip" else 0


class SkipLimit(NamedTuple):
    """Allows `limit` bad records to be skipped. The caller keeps the count, which is part of a state or a manifest."""

    limit: int

    def allows(self, count: int) -> bool:
        return count <= self.limit

    def refusal(self, cause: str) -> RecordError:
        """The error for the record that exceeds the limit. `cause` names the record and its fault."""
        if self.limit:
            advice = f"More than data.max_skipped={self.limit} records are bad. Mend them, or raise that limit."
        else:
            advice = "Mend the record, or set data.on_error=skip."
        return RecordError(f"{cause.rstrip('.')}. {advice}")

    def check(self, count: int, cause: str) -> None:
        if not self.allows(count):
            raise self.refusal(cause) from None
