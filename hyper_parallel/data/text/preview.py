"""What was understood of a corpus, said once at the start: its columns, what is unused, and one sample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple, cast

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.groups import member_lengths, members
from hyper_parallel.data.logger import logger, printable
from hyper_parallel.data.online.blocks import RawRecord
from hyper_parallel.data.prepare.fastokens_switch import IdsDiffer, switch_off
from hyper_parallel.data.prepare.inputs import Input
from hyper_parallel.data.record_warnings import (
    NOTABLE_SHARE,
    RecordWarnings,
    kind_of,
    note,
    remarks,
    unrendered_warning,
)
from hyper_parallel.data.transform import Transform

# Records that have not all been read are judged by the first, whose file every rank has opened anyway.
_RECORDS, _BYTES = 512, 1 << 20
_SHOWN_STRETCHES, _SHOWN_CHARACTERS = 8, 200


class Survey(NamedTuple):
    """Counts over `records`, which are all of the corpus if it `is_whole`.

    samples: some of theirs.  dropped: those that gave none.  unrendered: as a transform counts it.
    """

    records: int
    is_whole: bool
    notes: Mapping[str, int]
    dropped: int
    samples: Sequence[Sample]
    unrendered: Mapping[str, int]


def survey(source: Input, transform: Transform) -> Survey:
    """Of the first records. Bad ones are left for reading to meet, and the transform's counts as they were."""
    try:
        return _survey(source, transform)
    except IdsDiffer as error:
        # Nothing has been handed out yet, and every rank surveys the same records.
        error.warn()
        switch_off()
        return _survey(source, transform)


def _survey(source: Input, transform: Transform) -> Survey:
    record_warnings = transform.record_warnings or RecordWarnings()
    raws: list[RawRecord] = []
    room, is_whole = _BYTES, False
    with suppress(DataError):
        for raw, size, _ in (each for block in range(source.block_count()) for each in source.read(block, 0)):
            if len(raws) == _RECORDS or room <= 0:
                break
            raws.append(raw)
            room -= size
        else:
            is_whole = True
    was_quiet = record_warnings.is_quiet
    counts, record_warnings.counts, record_warnings.is_quiet = record_warnings.counts, Counter(), True
    before = transform.unrendered
    try:
        outcomes = [each for each in transform.apply(source.parse(raws)) if not isinstance(each, RecordError)]
    except DataError:
        outcomes = []
    finally:
        notes, record_warnings.counts, record_warnings.is_quiet = record_warnings.counts, counts, was_quiet
        if unrendered := transform.unrendered - before:
            cast(Any, transform.function).unrendered -= unrendered
    samples = [sample for outcome in outcomes for sample in outcome]
    return Survey(len(outcomes), is_whole, notes, sum(not outcome for outcome in outcomes), samples, unrendered)


def tell(found: Survey, name: str, tokenizer: Any, unread_columns: Sequence[str] = ()) -> None:
    """`unread_columns` are those of a table that the transform was not handed."""
    if not found.records:
        return
    name, notes = printable(name), dict(found.notes)
    notes |= {note("other_column", column): found.records for column in unread_columns}
    extent = f"{found.records:,} record{'s' * (found.records != 1)}"
    scope = name if found.is_whole else f"the first {extent} of {name}"
    said = remarks(notes, found.records)
    lines = [f"Reading {scope}.", *(each.text for each in said if not each.is_warning)]
    if found.samples and found.samples[0].get("group_lengths") is not None:
        group = found.samples[0]
        shown = [show_sample(member, tokenizer) for member in _members(group)[:2]]
        names = ("Chosen", "Rejected") if group.get("is_pair") else ("Its first", "Its second")
        lines.append(f"A group of {len(group['group_lengths'])} samples, with their targets in ⟦ ⟧.")
        lines += [f"{name}: {text}" for name, text in zip(names, shown, strict=False)]
    elif found.samples:
        lines.append(f"A sample, with its targets in ⟦ ⟧: {show_sample(found.samples[0], tokenizer)}")
    logger.info("%s", "\n  ".join(lines))
    warnings = [each.text for each in said if each.is_warning]
    if found.unrendered:
        warnings.append(unrendered_warning(found.unrendered))
    explained = sum(count for each, count in notes.items() if kind_of(each) in ("rejected", "equal"))
    if found.dropped - explained > NOTABLE_SHARE * found.records:
        warnings.append(
            f"{found.dropped:,} of {extent} ({found.dropped / found.records:.1%}) are dropped as empty or without a "
            "target. task=verify names them."
        )
    for warning in warnings:
        logger.warning("In %s: %s", scope, warning)


def _members(group: Sample) -> list[Sample]:
    ids, lengths = np.asarray(group["input_ids"]), member_lengths(group)
    parts = members(ids, lengths), members(np.asarray(group.get("labels", ids)), lengths)
    return [{"input_ids": own, "labels": labels} for own, labels in zip(*parts, strict=True)]


def show_sample(sample: Sample, tokenizer: Any) -> str:
    """On one line of a bounded length."""
    stretches = list(islice(_stretches(sample), 2 * _SHOWN_STRETCHES))
    shown = []
    for ids, is_target in stretches[:_SHOWN_STRETCHES]:
        half = _SHOWN_CHARACTERS // 2
        head, tail = (_decode(part, tokenizer) for part in (ids[: 4 * half], ids[-4 * half :]))
        text = head if len(ids) <= 4 * half and len(head) <= 3 * half else f"{head[:half]} … {tail[-half:]}"
        text = printable(text).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7").replace("\n", "\\n")
        shown.append(f"⟦{text}⟧" if is_target else text)
    return "".join(shown) + " …" * (len(stretches) > _SHOWN_STRETCHES)


def _stretches(sample: Sample) -> Iterator[tuple[list[int], bool]]:
    ids = np.asarray(sample["input_ids"])
    targets = np.asarray(sample.get("labels", ids)) != IGNORE_INDEX
    targets[:1] = False  # nothing comes before it
    start = 0
    for is_target, run in groupby(targets.tolist()):
        stop = start + sum(1 for _ in run)
        yield ids[start:stop].tolist(), is_target
        start = stop


def _decode(ids: list[int], tokenizer: Any) -> str:
    return " ".join(map(str, ids)) if tokenizer is None else str(tokenizer.decode(ids))
