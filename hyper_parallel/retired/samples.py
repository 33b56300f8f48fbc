"""Functions whose work `Transform`, `Budget` and `Fields` do."""

from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.data.budget import Budget
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.fields import FieldDims, Fields, Sample
from hyper_parallel.data.omni.layout import layout_of
from hyper_parallel.data.transform import Transform


def transform_fingerprint(transform: Any) -> str:
    return Transform(transform).fingerprint()


def transform_key(transform: Any) -> list[Any]:
    return Transform(transform).prepared_key()


def transform_records(transform: Any, records: Sequence[Any]) -> list[Any]:
    return Transform(transform).apply(records)


def load_records(transform: Any, records: Sequence[Any], items: Sequence[Any], where: Callable[[Any], str]) -> Any:
    return Transform(transform).load(records, items, where)


def too_many(where: str, cause: object, limit: int) -> RecordError:
    return Budget(limit, "measuring").refusal(f"{where}: {cause}")


def cut_sample(sample: Any, start: int, stop: int) -> Sample:
    return Fields().cut(sample, start, stop)


def resolve_dims(field_dims: FieldDims | None, dataset: Any = None) -> dict[str, int | None]:
    return Fields(field_dims, layout_of(dataset).field_dims).dims
