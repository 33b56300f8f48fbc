"""`task=prepare`: tokenises raw files into indexed shards."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from hyper_parallel.data.attributes import ATTRIBUTE_KEYS
from hyper_parallel.data.blend import LIMIT_KEYS
from hyper_parallel.data.environment import core_count
from hyper_parallel.data.errors import ConfigError, DataError, check_bool
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.logger import logger
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.distributed_data.slurm import TaskIndex, array_task, step_task
from hyper_parallel.tasks.report import plural
from hyper_parallel.trainer.build import LoaderParts, builder_arguments
from hyper_parallel.trainer.launch.ranks import launched_ranks


def run(
    args: Any,
    output: str | None = None,
    workers: int | None = None,
    shard_bytes: int | None = None,
    array: bool = True,
    keep_columns: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Write this rank's shards to `output`. The last rank to end writes the manifest.

    array: the jobs of a Slurm array divide the work too.
    keep_columns: the records' columns to store beside the tokens, for `where`, `repeats` and `join_by`.
    """
    if not isinstance(output, str) or not output:
        raise ConfigError("task=prepare needs a folder or a URL to write to. Set, for example, task.output=corpus/web.")
    check_bool("task.array", array)
    job, jobs = array_task() if array else TaskIndex()
    ranks = launched_ranks() or int(os.environ.get("WORLD_SIZE", "1"))
    rank = int(os.environ.get("RANK", "0"))
    started = time.monotonic()
    corpus = _corpus(args)
    preparation = corpus.preparation()
    if refusal := corpus.refusal_of_files(preparation.source):
        raise DataError(refusal)
    if workers is None:
        workers = _own_cores(ranks)
    part = {"rank": job * ranks + rank, "ranks": jobs * ranks}
    manifest = preparation.write(output, shard_bytes=shard_bytes, workers=workers, keep_columns=keep_columns, **part)
    summary = {"output": output, "finished": manifest is not None, "seconds": round(time.monotonic() - started, 3)}
    if manifest is None:
        logger.info(
            "This rank's shards are written. %s is whole once the last rank adds manifest.json; "
            "if none does, check that all ranks see the same folder, and run this again.",
            output,
        )
        if jobs > 1:
            logger.info("The %d jobs of this array divide the files. If each has its own, set task.array=false.", jobs)
        return summary
    with closing(IndexedDataset(f"{output.rstrip('/')}/", storage=preparation.storage)) as stored:
        corpus.log_prepared(preparation, stored)
    totals = manifest.totals()
    print(
        f"Prepared {totals['records']:,} records ({totals['dropped']:,} dropped, {totals['skipped']:,} skipped): "
        f"{totals['tokens']:,} tokens in {plural(len(manifest.shards), 'shard')}.\n"
        f"Train on them with: data=indexed {shlex.quote(f'data.path={output}')}"
    )
    return summary | {"shards": len(manifest.shards), **totals}


def _own_cores(ranks: int) -> int:
    if step_task().total == ranks and (granted := os.environ.get("SLURM_CPUS_PER_TASK")):
        return min(core_count(), int(granted))
    return max(core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def _corpus(args: Any) -> RecordCorpus:
    """The records and the transform from which the configured builder would make its dataset."""
    parts = LoaderParts(args)
    config = parts.data
    builder = config.target.callable
    kind = next((name for name in ("text", "chat", "preference") if DATASET_REGISTRY.get(name) is builder), None)
    if kind is None:
        raise ConfigError("task=prepare tokenises raw files. Add data=text or data=chat.")
    if isinstance(config.target.arguments.get("path"), Mapping):
        raise ConfigError(
            "task=prepare writes one dataset, and data.path names files for each split. "
            "Prepare each to its own task.output, and give data=indexed the mapping."
        )
    for name in ("split", *LIMIT_KEYS, *ATTRIBUTE_KEYS):
        if args.data.get(name) is not None:
            raise ConfigError(
                f"task=prepare stores every record, so data.{name} would have no effect. Set data.{name}=null here, "
                "and give it when you train on the result."
            )
    options = builder_arguments(parts, config)
    options["split"] = None
    return RecordCorpus(kind=kind, **options)
