"""Reading raw files whole, with no cache. Each is opened by itself, so that one fault hides no other."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from hyper_parallel.data.errors import DataError, UserError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.listing import find_files
from hyper_parallel.data.prepare.inputs import FileInput
from hyper_parallel.data.transform import Transform
from hyper_parallel.tasks.verify.samples import SampleChecks

RECORDS_A_CHUNK, _BYTES_A_CHUNK = 512, 4 << 20


def scan_files(
    checks: SampleChecks, entries: Sequence[Any], transform: Any, options: Mapping[str, Any], records_a_chunk: int
) -> None:
    """`entries` has a path for each split. `options` are the builder's; those that `RecordFiles` names go to it."""
    transform, document = Transform.of(transform), options.get("document", "line")
    found = (
        file
        for path in entries
        for file in find_files(path, options["storage"], checks.findings.add_unreadable, document)
    )
    sizes = {file.path: file.size for file in found}
    reading = {name: options[name] for name in inspect.signature(RecordFiles).parameters if name in options}
    del reading["path"]
    done, total = 0, max(sum(sizes.values()), 1)
    for path, size in sizes.items():
        try:
            files = RecordFiles(path, columns=transform.columns, optional_columns=transform.optional_columns, **reading)
            source, read = FileInput(files), 0
            block_sizes = source.block_sizes()
        except UserError as error:
            checks.findings.add_unreadable(error)
            block_sizes = []
        for block, block_size in enumerate(block_sizes):
            for raws in _chunks(checks, source, block, records_a_chunk):
                checks.check_records(partial(_load, source, transform), raws, source.where)
                checks.show((done + read) / total)
            read += block_size
        done += size


def _load(source: FileInput, transform: Transform, raws: Sequence[Any]) -> Any:
    return transform.apply(source.parse(raws))


def _chunks(checks: SampleChecks, source: FileInput, block: int, records: int) -> Iterator[list[Any]]:
    """The records before a block's damage come too."""
    chunk, size = [], 0
    try:
        for raw, raw_size, _ in source.read(block, 0):
            chunk.append(raw)
            size += raw_size
            if len(chunk) == records or size >= _BYTES_A_CHUNK:
                yield chunk
                chunk, size = [], 0
    except DataError as error:
        checks.findings.add_unreadable(error)
    if chunk:
        yield chunk
