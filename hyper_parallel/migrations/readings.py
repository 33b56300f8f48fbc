"""A dataset as the first release read it, so that a state of that release can be replayed and go on by record.

That release passed over every column that it had no name for. It trained on the history of a DPO record and not on
`chosen`, on the bad answers of a KTO file, and on a packed row as one sample.

A state's order is replayed over the old dataset. A record is done if any of its tokens was delivered. Every other
record is to come as it is read today, even one that the old order had passed because it gave no sample.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.dataset import Dataset, Origin
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.mixture.position import RecordRange, SourcePosition
from hyper_parallel.data.mixture.readers import PoolSamples, SourceReader
from hyper_parallel.data.online.record_values import find_column
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.data.text.text_transform import TextConversationTransform
from hyper_parallel.data.transform import Outcome, Transform
from hyper_parallel.data.windows import ReadingGroup
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.migrations.order_1 import OldSource
from hyper_parallel.migrations.undelivered import OpenPool, whole_spans

# All the columns that the first release read, beside those that data.keys named.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "context", "history")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer")
_SETTINGS = ("tools", "functions", "system", "system_prompt")
_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")


class OldReading(NamedTuple):
    """A dataset as it was read, and how its samples correspond to today's.

    old_records, records: for a cached dataset, the number of the record that each sample came from, then and today.
        The samples of other datasets have their records' addresses, which are the same under both readings.
    """

    dataset: Dataset
    old_records: np.ndarray | None = None
    records: np.ndarray | None = None


def had_fingerprint(dataset: Dataset, fingerprint: str) -> bool:
    """Whether this same data had that fingerprint. The first release named a `partial` by its type alone."""
    if fingerprint == dataset.fingerprint():
        return True
    if not isinstance(dataset, StreamDataset | TransformedDataset) or not isinstance(dataset.transform, partial):
        return False
    unnamed = copy.copy(dataset)
    unnamed._transform = Transform(partial)
    return unnamed.fingerprint() == fingerprint


def find_old_reading(dataset: Dataset, fingerprint: str) -> OldReading | None:
    """The reading under which a cached dataset had this fingerprint, or None if that was other data.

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

    return OldReading(old, records_of(old), records_of(dataset))


def first_reading(dataset: Dataset, fingerprint: str) -> OldReading | None:
    """`find_old_reading` for any dataset. The fingerprint of raw records is the same however they are read."""
    if isinstance(dataset, IndexedDataset):
        return find_old_reading(dataset, fingerprint)
    old = as_first_read(dataset)
    return None if old is None else OldReading(old)


def by_record(
    reading: OldReading, sources: Sequence[OldSource], today: SourceReader, planner: Planner, ranks: ReadingGroup | None
) -> list[tuple[SourcePosition, list[OpenPool]]]:
    """`OldSource.position` in today's dataset, for each part of a source that was replayed under an old reading."""
    found = [source.position() for source in sources]
    if reading.records is None:
        return [(position, [_reread(pool, today, ranks) for pool in pools]) for position, pools in found]
    assert reading.old_records is not None
    old = sources[0].reader.dataset
    indices = np.arange(len(old))
    kept = planner.kept_tokens(old.metadata(indices))
    was_trained = old.count_targets(indices, np.zeros_like(kept), kept) > 0

    def delivered_in(pass_number: int) -> np.ndarray:
        """The records of which that pass has delivered any token."""
        was_read = np.zeros(len(old), bool)
        for source, (position, pools) in zip(sources, found, strict=True):
            if position.pass_number >= pass_number:
                is_open = position.unread and position.pass_number == pass_number
                stop = position.records if is_open else source.size
                was_read[source.indices(pass_number - source.first_pass, 0, stop)] = True
            for pool in pools:
                was_read[pool.samples.addresses[pool.untouched() & (pool.pass_number == pass_number), 1]] = False
        return reading.old_records[was_read & was_trained]  # type: ignore[index]

    migrated = []
    for source, (position, pools) in zip(sources, found, strict=True):
        # Today's samples have other indices, so each open pass becomes one pool of the whole source.
        passes = {pool.pass_number for pool in pools} | ({position.pass_number} if position.unread else set())
        group, present, whole = source.group(0)._replace(shards=today.table.present), today.table.present, []
        for number in sorted(passes) if today.span(group) else ():
            wanted = RecordRange(group._replace(name=f"{group.name} {number}"), 0, len(today.span(group)))
            samples = today.read(wanted, present, None).samples
            is_done = np.isin(reading.records[samples.addresses[:, 1]], delivered_in(number))
            whole.append(OpenPool(number, (wanted,), samples, [whole_spans(samples, np.flatnonzero(~is_done))]))
        migrated.append((position._replace(shards=present, unread=()), whole))
    return migrated


def _reread(old: OpenPool, today: SourceReader, ranks: ReadingGroup | None) -> OpenPool:
    """The same raw records as they are read today. One that still gives one sample of its length keeps its spans."""
    samples = today.read(old.ranges[0], today.table.present, ranks).samples
    before, now = (_samples_by_address(each) for each in (old.samples, samples))
    spans, is_untouched, left = old.spans(), old.untouched(), []
    for address, places in now.items():
        old_places = before.get(address, [])
        if is_untouched[old_places].all():
            left.append(whole_spans(samples, np.array(places)))
        elif len(places) == 1 and old.samples.metadata.tokens[old_places].tolist() == [
            samples.metadata.tokens[places[0]]
        ]:
            left.append(spans[spans[:, 0] == old_places[0]] + [places[0] - old_places[0], 0, 0])
    return OpenPool(old.pass_number, old.ranges, samples, left)


def _samples_by_address(samples: PoolSamples) -> dict[tuple[int, int], list[int]]:
    places: dict[tuple[int, int], list[int]] = {}
    for place, (group, number) in enumerate(samples.addresses.tolist()):
        places.setdefault((group, number), []).append(place)
    return places


def as_first_read(dataset: Dataset) -> Dataset | None:
    """The same records, split and route under the first reading. None unless a transform of that release reads them."""
    if not isinstance(corpus := dataset.corpus, RecordCorpus) or corpus.keeps_whole_samples():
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
