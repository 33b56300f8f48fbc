"""A dataset as the first release read it, so that a state of that release can be replayed and go on by record.

That release passed over every column that it had no name for. It trained on the history of a DPO record and not on
`chosen`, on the bad answers of a KTO file, and on a packed row as one sample.

To migrate a state, replay its order over the old dataset. A record is done if any of its tokens was delivered. Every
other record is to come as it is read today, even one that the old order had passed because it gave no sample.

- A cached dataset's fingerprint is of its tokens. Where a state's differs, `find_old_reading` gives the old dataset.
- The fingerprint of a stream, or of an uncached dataset, is of its raw records, so it is the same under both readings.
  Where the replayed window's checksum differs, replay it over `as_first_read(dataset)`, which has the same addresses.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.dataset import Dataset, Origin
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.online.record_values import find_column
from hyper_parallel.data.text.text_transform import TextConversationTransform
from hyper_parallel.data.transform import Outcome, Transform

# All the columns that the first release read, beside those that data.keys named.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "context", "history")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer")
_SETTINGS = ("tools", "functions", "system", "system_prompt")
_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")


class OldReading(NamedTuple):
    """A cached dataset as it was, and how its samples correspond to today's. Indices are those within the split.

    - `dataset`: the old dataset, whose `fingerprint()` is the state's. Its `metadata` says which samples had labels.
    - `lengths`: int64 [old samples], the tokens of each. A record that gave no sample has one of length 0.
    - `old_records`: int64 [old samples], the record that each came from.
    - `records`: int64 [today's samples], the same for today's dataset. Equal numbers in the two are the same record.
    """

    dataset: IndexedDataset
    lengths: np.ndarray
    old_records: np.ndarray
    records: np.ndarray


def find_old_reading(dataset: Dataset, fingerprint: str) -> OldReading | None:
    """The reading under which `dataset` had this fingerprint, or None if that was other data.

    `dataset` is a lone one or one source of a blend. Its records are tokenised once more, into the cache.
    """
    if not isinstance(dataset, IndexedDataset):
        return None
    old = as_first_read(dataset)
    if not isinstance(old, IndexedDataset) or old.fingerprint() != fingerprint:
        return None
    numbers: dict[Origin, int] = {}

    def records_of(samples: IndexedDataset) -> np.ndarray:
        origins = map(samples.origin, range(len(samples)))
        return np.fromiter((numbers.setdefault(origin, len(numbers)) for origin in origins), np.int64, len(samples))

    lengths = old.metadata(np.arange(len(old))).tokens.astype(np.int64)
    return OldReading(old, lengths, records_of(old), records_of(dataset))


def as_first_read(dataset: Dataset) -> Dataset | None:
    """The same records, split and route under the first reading. None unless a transform of that release reads them."""
    if (corpus := dataset.corpus) is None:
        return None
    old = corpus.with_transform(_FirstReading(corpus.transform))
    interleave = getattr(dataset, "interleave", None)
    return old.mapping() if interleave is None else old.stream(interleave)


class _FirstReading:
    """Today's transform, shown only what the first release looked at. A bad record gives no sample."""

    def __init__(self, transform: Any) -> None:
        self._transform, self.columns = Transform(transform), transform.columns
        self._keys = transform.keys if isinstance(transform, TextConversationTransform) else None
        self._reads_ids = getattr(transform, "text_key", None) in (None, "input_ids")

    def fingerprint(self) -> str:
        return self._transform.fingerprint()

    def __call__(self, record: Any) -> Outcome:
        return self.batch([record])[0]

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        visible = [self._visible_part(record) for record in records]
        with self._transform.uncounted():
            outcomes = self._transform.apply(visible)
        return [
            [] if isinstance(outcome, RecordError) else self._with_plain_labels(record, outcome)
            for record, outcome in zip(visible, outcomes, strict=True)
        ]

    def _is_tokenised(self, record: Mapping[str, Any]) -> bool:
        return self._reads_ids and record.get("input_ids") is not None

    def _visible_part(self, record: Any) -> Any:
        if not isinstance(record, Mapping):
            return record
        try:
            if self._is_tokenised(record):
                visible = _only(record, ["input_ids", *_MASKS])
                # Its numbers marked no boundaries then.
                attended = _first_value(record, ["attention_mask"])
                if isinstance(attended, list | np.ndarray):
                    visible["attention_mask"] = [int(value != 0) for value in attended]
                return visible
            return record if self._keys is None else _only(record, _chat_columns(record, self._keys))
        except RecordError as error:
            return error

    def _with_plain_labels(self, record: Mapping[str, Any], samples: list[Any]) -> list[Any]:
        """A mask that hides nothing was kept as labels."""
        if self._is_tokenised(record) and _first_value(record, _MASKS) is not None:
            return [{"labels": sample["input_ids"], **sample} for sample in samples if len(sample["input_ids"]) > 1]
        return samples


def _chat_columns(record: Mapping[str, Any], keys: Mapping[str, Any]) -> list[str]:
    """Beside messages, a prompt or a completion was passed over."""
    named = [name for name in keys.values() if isinstance(name, str)]
    names_a_pair = "messages" not in keys and ("prompt" in keys or "completion" in keys)
    messages = [keys["messages"]] if keys.get("messages") else _MESSAGES
    if not names_a_pair and _first_value(record, messages) is not None:
        return [*messages, *_SETTINGS, *named]
    return [*_PROMPTS, *_COMPLETIONS, *_SETTINGS, *named]


def _only(record: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    columns = (find_column(record, name) for name in (*names, ONLINE_SOURCE_PATH_KEY))
    return {column: record[column] for column in columns if column is not None}


def _first_value(record: Mapping[str, Any], names: Sequence[str]) -> Any:
    """That of the first of these columns which is there and not null."""
    columns = (find_column(record, name) for name in names)
    return next((record[column] for column in columns if column is not None and record[column] is not None), None)
