"""Copies the columns that the `fields` setting names from a record into its samples, and checks their values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, DataError, RecordError, suggest
from hyper_parallel.data.fields import Fields, Sample, count_sample_targets, to_array
from hyper_parallel.data.groups import declared_groups
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.online.record_values import (
    as_flag,
    column_names,
    find_column,
    from_json,
    is_missing,
    list_columns,
)
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.tokenised import is_tokenised, token_places
from hyper_parallel.data.transform import Outcome, Transform


class WithFields:
    """Wraps a transform, and adds each of `fields` to the samples that do not have it yet.

    hides_columns: keep the fields' columns from the transform, which would otherwise report them as unused, or drop a
        record whose `label` is false.
    shapes: each field's dimensions apart from tokens, once `learn_shapes` has been called.
    """

    def __init__(self, transform: Any, fields: Mapping[str, str], hides_columns: bool = False) -> None:
        self._inner, self._fields, self._hides_columns = (
            Transform(transform),
            Fields(extras=dict(sorted(fields.items()))),
            hides_columns,
        )
        inner = self._inner
        for key, column in getattr(transform, "keys", {}).items() if hides_columns else ():
            if str(column).lower() in map(str.lower, fields):
                raise ConfigError(
                    f"data.keys.{key} names the column {column}, and a column in fields is only a field. Unset one."
                )
        self.columns = inner.columns and list(dict.fromkeys([*inner.columns, *sorted(fields)]))
        self.optional_columns, self.record_warnings, self.vocabulary = (
            inner.optional_columns,
            inner.record_warnings,
            inner.vocabulary,
        )
        self.has_groups, self.has_pairs = declared_groups(transform)
        self.unrendered: Any = getattr(transform, "unrendered", Counter())
        self.shapes: dict[str, tuple[int, ...]] = {}

    def fingerprint(self) -> str:
        return fingerprint("fields", self._inner.fingerprint(), self._fields.extras)

    def learn_shapes(self, samples: Sequence[Sample]) -> None:
        for name in self._fields.extras:
            for shape, _ in Counter(self._fields.extra(each, name).shape[1:] for each in samples).most_common(1):
                self.shapes[name] = shape

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        outcomes = self._inner.apply(list(map(self._shown, records)))
        for at, (record, samples) in enumerate(zip(records, outcomes, strict=True)):
            if not isinstance(samples, RecordError):
                try:
                    outcomes[at] = self._add(record, samples)
                except RecordError as error:
                    outcomes[at] = error
        return outcomes

    def __call__(self, record: Any) -> list[Sample]:
        (outcome,) = self.batch([record])
        if isinstance(outcome, RecordError):
            raise outcome
        return outcome

    def _shown(self, record: Any) -> Any:
        if not self._hides_columns or not isinstance(record, Mapping):
            return record
        try:
            hidden = {find_column(record, name) for name in self._fields.extras}
        except RecordError as error:
            return error
        return {column: value for column, value in record.items() if column not in hidden}

    def _add(self, record: Any, samples: list[Any]) -> list[Any]:
        if not all(isinstance(sample, Mapping) and "input_ids" in sample for sample in samples):
            raise RecordError("its sample is not a dict with input_ids, so it cannot have fields.")
        samples, notes = list(map(dict, samples)), []
        for name, kind in self._fields.extras.items():
            if all(sample.get(name) is not None for sample in samples):
                values = [_numbers(name, sample[name]) for sample in samples]
            else:
                if self.has_pairs and len(samples) > 1 and name.startswith("ref_"):
                    raise RecordError(
                        f"it gives {len(samples)} pairs, and fields.{name} is the reference's value for only one. "
                        "Write a record for each pair, or unset that field."
                    )
                given = _numbers(name, _column(record, name))
                is_whole = kind == "sample" or not given.ndim
                values = [given] * len(samples) if is_whole else self._divide(name, given, record, samples)
            notes.append(note("column", f"{name} → fields.{name}"))
            for sample, value in zip(samples, values, strict=True):
                sample[name] = value
                self._check(sample, name)
        if self.record_warnings is not None:
            self.record_warnings.add(notes)
        return samples

    def _divide(self, name: str, values: np.ndarray, record: Any, samples: list[Sample]) -> list[np.ndarray]:
        """Divide a record's values among its samples. There is one for each token, target, or id in the record."""
        tokens, targets = [len(sample["input_ids"]) for sample in samples], list(map(count_sample_targets, samples))
        for sizes in (tokens, targets):
            if sum(sizes) == len(values):
                return np.split(values, np.cumsum(sizes)[:-1])
        if self._hides_columns and is_tokenised(record):
            length, places = token_places(record)
            if len(values) == length and len(places) == len(samples):
                return [values[own] for own in places]
        raise RecordError(
            f"its {name} has {len(values)} values, and fields.{name}=token needs one for each of its "
            f"{sum(tokens)} tokens, or of its {sum(targets)} targets."
        )

    def _check(self, sample: Sample, name: str) -> None:
        shape = check_field(self._fields, sample, name)
        if shape != self.shapes.get(name, shape):
            raise RecordError(
                f"its {name} has the shape {shape} for each {self._fields.extras[name]}, "
                f"and that of the first records has {self.shapes[name]}."
            )


def check_field(fields: Fields, sample: Sample, name: str) -> tuple[int, ...]:
    """Return a field's dimensions apart from tokens. Raise a `RecordError` if its value does not fit the sample."""
    try:
        return fields.extra(sample, name).shape[1:]
    except DataError as error:
        raise RecordError(str(error).replace("A sample's", "its", 1).replace("A sample", "its sample", 1)) from None


def _column(record: Any, name: str) -> Any:
    columns = record if isinstance(record, Mapping) else {}
    if (column := find_column(columns, name)) is None:
        raise RecordError(
            f"it has no column {name}, which fields.{name} declares; {list_columns(columns)}."
            f"{suggest(name, column_names(columns))}"
        )
    if is_missing(columns[column]):
        raise RecordError(f"its {column} is empty, and fields.{name} needs a value in every record.")
    return columns[column]


def _numbers(name: str, value: Any) -> np.ndarray:
    """Convert a value from JSON, a table or a CSV cell to an array of the dtype that a micro-batch has."""
    if isinstance(value, str):
        flag = as_flag(value) if value.strip().isalpha() else None
        value = from_json(value, f"its {name}") if flag is None else flag
    with suppress(ValueError, OverflowError):
        values = to_array(value)
        if values.dtype.kind in "biu" or (values.dtype.kind == "f" and not np.isnan(values).any()):
            return values.astype({"f": np.float32, "b": bool}.get(values.dtype.kind, np.int64))
    raise RecordError(f"its {name} must hold only numbers, with no null or NaN, in lists of equal lengths.")
