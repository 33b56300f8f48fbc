"""Records to a cache entry of whole samples, which `StoredSamples` reads."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.budget import Budget
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.fast_switch import with_sure_ids
from hyper_parallel.data.fields import count_sample_targets
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import SampleInfo, SampleTable, measure_sample
from hyper_parallel.data.prepare.inputs import Input, Records, in_chunks
from hyper_parallel.data.prepare.pool import core_count, ordered_map
from hyper_parallel.data.prepare.progress import Progress
from hyper_parallel.data.prepare.reading import READING_VERSION
from hyper_parallel.data.prepare.totals import NAMED_ERRORS, check_totals
from hyper_parallel.data.stored_samples import ARRAYS, PAYLOADS, SUMMARY, Summary, pack_sample
from hyper_parallel.data.transform import Transform

# Raise it when the same samples would be stored or measured differently.
SAMPLES_VERSION = 1
_IF_A_WORKER_DIES = "Run again, or set data.cache=false."


class _Made(NamedTuple):
    """A chunk's samples. counts: how many each record has.  errors: the position and the fault of each bad one."""

    payloads: list[bytes]
    table: SampleTable
    counts: list[int]
    errors: list[tuple[int, str]]
    totals: Counter[str]
    notes: Counter[str]
    unrendered: Counter[str]
    largest_id: int


def cache_samples(
    source: Input, transform: Transform, key: Any, cache_dir: str, max_skipped: int, before: Callable[[], None]
) -> Path:
    """The entry, which one process builds while the others wait. `key` is whatever decides a record's samples.

    Unlike a prepared folder, a build that was stopped starts again.
    """
    name = fingerprint(SAMPLES_VERSION, READING_VERSION, SampleInfo._fields, source.key(), key)

    def build(folder: Path) -> None:
        logger.info("Tokenising into %s, once.", folder.with_name(name))
        before()
        with_sure_ids(lambda: _write(folder, source, transform, Budget(max_skipped, "preparing")))

    files = [PAYLOADS, SUMMARY, *(f"{array}.npy" for array in ARRAYS)]
    return cached_folder(cache_dir, "samples", name, build, needs=lambda _: files)


def _make(source: Input, transform: Transform, chunk: Records) -> _Made:
    notes, unrendered = transform.notes, transform.unrendered
    payloads, infos, counts, errors, largest = [], [], [], [], 0
    totals = Counter(records=len(chunk.raws))
    for position, outcome in enumerate(transform.apply(source.parse(chunk.raws))):
        try:
            if isinstance(outcome, RecordError):
                raise outcome
            kept = [(sample, info) for sample in outcome if (info := measure_sample(sample)).tokens]
            totals["dropped"] += not kept
        except RecordError as error:
            errors.append((position, str(error)))
            kept = []
        for sample, info in kept:
            totals.update(tokens=info.tokens, targets=count_sample_targets(sample))
            largest = max(largest, int(np.asarray(sample["input_ids"]).max()))
        payloads += [pack_sample(sample) for sample, _ in kept] or [b""]
        infos += [info for _, info in kept] or [SampleInfo(0)]
        counts.append(len(kept) or 1)
    notes, unrendered = transform.notes - notes, transform.unrendered - unrendered
    return _Made(payloads, SampleTable.of(infos), counts, errors, totals, notes, unrendered, largest)


def _write(folder: Path, source: Input, transform: Transform, budget: Budget) -> None:
    totals = Counter(dict.fromkeys(("records", "tokens", "targets", "dropped", "skipped"), 0))
    notes, unrendered, sizes = Counter[str](), Counter[str](), Counter[int]()
    errors: list[str] = []
    tables, lengths, counts, largest = [], [], [], 0
    work = ordered_map(
        partial(_make, source, transform), in_chunks(source), core_count(), _IF_A_WORKER_DIES, quiet=True
    )
    with closing(Progress(sum(source.block_sizes()))) as progress, closing(work), open(folder / PAYLOADS, "wb") as file:
        for chunk, made in work:
            for position, fault in made.errors:
                totals["skipped"] += 1
                if len(errors) < NAMED_ERRORS or not budget.allows(totals["skipped"]):
                    errors.append(f"{source.where(chunk.raws[position])}: {fault}")
                    budget.check(totals["skipped"], errors[-1])
            file.writelines(made.payloads)
            tables.append(made.table)
            lengths.append(np.array(list(map(len, made.payloads)), np.int64))
            counts.append(np.array(made.counts, np.int64))
            for total, part in ((totals, made.totals), (notes, made.notes), (unrendered, made.unrendered)):
                total.update(part)
            sizes.update(raw.file for raw in chunk.raws)
            largest = max(largest, made.largest_id)
            progress.add(len(chunk.raws), made.totals["tokens"], chunk.done)
    check_totals(totals, errors, budget)
    table, records = SampleTable.concatenate(tables), np.repeat(np.arange(totals["records"]), np.concatenate(counts))
    arrays = table.columns, table.spans, np.cumsum(np.concatenate(lengths)), records
    for name, values in zip(ARRAYS, arrays, strict=True):
        np.save(folder / f"{name}.npy", values)
    summary = Summary(totals, errors, notes, unrendered, [sizes[at] for at in range(len(source.names))], largest)
    (folder / SUMMARY).write_text(json.dumps(summary._asdict()))
