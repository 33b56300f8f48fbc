"""The report at the start of a run: which columns are read, which are unused, and one sample with its targets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.groups import member_lengths, members
from hyper_parallel.data.logger import logger, printable
from hyper_parallel.data.online.blocks import RawRecord
from hyper_parallel.data.prepare.fastokens_switch import FastokensMismatch, switch_off
from hyper_parallel.data.prepare.inputs import Chunk, Input
from hyper_parallel.data.prepare.scan import RecordScan
from hyper_parallel.data.record_warnings import (
    NOTABLE_SHARE,
    kind_of,
    note,
    remarks,
    unrendered_warning,
)
from hyper_parallel.data.transform import Transform

# A corpus that is not read whole is previewed by its first records, whose file every rank has opened anyway.
_RECORDS, _BYTES = 512, 1 << 20
_SHOWN_RUNS, _SHOWN_CHARACTERS = 8, 200


class Preview(NamedTuple):
    """What the transform made of some records.

    records: how many good records were read.
    is_whole: whether those are all the records of the corpus.
    notes, unrendered: the transform's counters of those names.
    dropped: how many of the records gave no sample.
    samples: some of their samples.
    """

    records: int
    is_whole: bool
    notes: Mapping[str, int]
    dropped: int
    samples: Sequence[Sample]
    unrendered: Mapping[str, int]

    @property
    def extent(self) -> str:
        return f"{self.records:,} record{'s' * (self.records != 1)}"

    def scope(self, files: Sequence[str | None]) -> str:
        """What was read, for a message."""
        return name_files(files) if self.is_whole else f"the first {self.extent} of {name_files(files)}"


def name_files(files: Sequence[str | None]) -> str:
    return printable(files[0] or "the dataset") + f" and {len(files) - 1:,} more" * (len(files) > 1)


def preview_records(source: Input, transform: Transform) -> Preview:
    """Transform the first records. Bad ones are ignored here, and are reported when training reads them."""
    try:
        return _preview_records(source, transform)
    except FastokensMismatch as error:
        # No sample has been delivered yet, and every rank previews the same records, so all ranks switch together.
        error.warn()
        switch_off()
        return _preview_records(source, transform)


class _PreviewScan(RecordScan[list[Sample]]):
    def collect(self, chunk: Chunk, converted: list[list[Sample]]) -> list[Sample]:
        return [sample for samples in converted for sample in samples]


def _preview_records(source: Input, transform: Transform) -> Preview:
    raws, is_whole = first_records(source)
    try:
        with transform.uncounted():
            samples, counts = _PreviewScan(source, transform).process(Chunk(raws))
    except DataError:
        return Preview(0, is_whole, {}, 0, [], {})
    return Preview(len(raws) - len(counts.errors), is_whole, counts.notes, counts.dropped, samples, counts.unrendered)


def first_records(source: Input) -> tuple[list[RawRecord], bool]:
    """The records to preview, and whether they are all that there are."""
    raws: list[RawRecord] = []
    room = _BYTES
    with suppress(DataError):
        for raw, size, _ in (each for block in range(source.block_count()) for each in source.read(block, 0)):
            if len(raws) == _RECORDS or room <= 0:
                return raws, False
            raws.append(raw)
            room -= size
        return raws, True
    return raws, False


def log_preview(
    preview: Preview, files: Sequence[str | None], tokenizer: Any, unread_columns: Sequence[str] = ()
) -> None:
    """Log the report and its warnings. `unread_columns` are a table's columns that the transform was not given."""
    if not preview.records:
        return
    notes = dict(preview.notes)
    notes |= {note("other_column", column): preview.records for column in unread_columns}
    extent, scope = preview.extent, preview.scope(files)
    said = remarks(notes, preview.records)
    lines = [f"Reading {scope}.", *(each.text for each in said if not each.is_warning)]
    if preview.samples and preview.samples[0].get("group_lengths") is not None:
        group = preview.samples[0]
        shown = [show_sample(member, tokenizer) for member in _members(group)[:2]]
        names = ("Chosen", "Rejected") if group.get("is_pair") else ("Its first", "Its second")
        lines.append(f"A group of {len(group['group_lengths'])} samples, with their targets in ⟦ ⟧.")
        lines += [f"{name}: {text}" for name, text in zip(names, shown, strict=False)]
    elif preview.samples:
        lines.append(f"A sample, with its targets in ⟦ ⟧: {show_sample(preview.samples[0], tokenizer)}")
    logger.info("%s", "\n  ".join(lines))
    warnings = [each.text for each in said if each.is_warning]
    if preview.unrendered:
        warnings.append(unrendered_warning(preview.unrendered))
    explained = sum(count for each, count in notes.items() if kind_of(each) in ("rejected", "equal", "tied", "no_best"))
    if preview.dropped - explained > NOTABLE_SHARE * preview.records:
        warnings.append(
            f"{preview.dropped:,} of {extent} ({preview.dropped / preview.records:.1%}) are dropped as empty or "
            "without a target. task=verify names them."
        )
    for warning in warnings:
        logger.warning("In %s: %s", scope, warning)


def _members(group: Sample) -> list[Sample]:
    ids, lengths = np.asarray(group["input_ids"]), member_lengths(group)
    parts = members(ids, lengths), members(np.asarray(group.get("labels", ids)), lengths)
    return [{"input_ids": own, "labels": labels} for own, labels in zip(*parts, strict=True)]


def show_sample(sample: Sample, tokenizer: Any) -> str:
    """The sample's text on one line of bounded length, with its targets in brackets."""
    stretches = list(islice(_target_runs(sample), 2 * _SHOWN_RUNS))
    shown = []
    for ids, is_target in stretches[:_SHOWN_RUNS]:
        half = _SHOWN_CHARACTERS // 2
        head, tail = (_decode(part, tokenizer) for part in (ids[: 4 * half], ids[-4 * half :]))
        text = head if len(ids) <= 4 * half and len(head) <= 3 * half else f"{head[:half]} … {tail[-half:]}"
        text = printable(text).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7").replace("\n", "\\n")
        shown.append(f"⟦{text}⟧" if is_target else text)
    return "".join(shown) + " …" * (len(stretches) > _SHOWN_RUNS)


def _target_runs(sample: Sample) -> Iterator[tuple[list[int], bool]]:
    ids = np.asarray(sample["input_ids"])
    targets = np.asarray(sample.get("labels", ids)) != IGNORE_INDEX
    targets[:1] = False  # no token predicts the first
    start = 0
    for is_target, run in groupby(targets.tolist()):
        stop = start + sum(1 for _ in run)
        yield ids[start:stop].tolist(), is_target
        start = stop


def _decode(ids: list[int], tokenizer: Any) -> str:
    return " ".join(map(str, ids)) if tokenizer is None else str(tokenizer.decode(ids))
