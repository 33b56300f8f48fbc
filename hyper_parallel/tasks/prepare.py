"""task=prepare: raw files to indexed shards."""

import os
import shlex
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.logger import logger
from hyper_parallel.data.prepare.pool import core_count
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.text.corpus import Corpus
from hyper_parallel.tasks.data_section import builder_arguments
from hyper_parallel.tasks.report.wording import plural
from hyper_parallel.trainer.build import LoaderParts


def run(
    args: Any, output: str | None = None, workers: int | None = None, shard_bytes: int | None = None
) -> dict[str, Any]:
    """Write this rank's shards to `output`. The last rank to end writes the manifest."""
    if not isinstance(output, str) or not output:
        raise ConfigError("task=prepare needs a folder or a URL to write to. Set, for example, task.output=corpus/web.")
    started = time.monotonic()
    corpus = _corpus(args)
    preparation = corpus.preparation()
    if workers is None:
        workers = max(core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    manifest = preparation.write(output, shard_bytes=shard_bytes, workers=workers, rank=rank, ranks=ranks)
    summary = {"output": output, "finished": manifest is not None, "seconds": round(time.monotonic() - started, 3)}
    if manifest is None:
        logger.info(
            "This rank's shards are written. %s is whole once the last rank adds manifest.json; "
            "if none does, check that all ranks see the same folder, and run this again.",
            output,
        )
        return summary
    with closing(IndexedDataset(f"{output.rstrip('/')}/", storage=preparation.storage)) as stored:
        corpus.tell_of(preparation, stored)
    totals = manifest.totals()
    print(
        f"Prepared {totals['records']:,} records ({totals['dropped']:,} dropped, {totals['skipped']:,} skipped): "
        f"{totals['tokens']:,} tokens in {plural(len(manifest.shards), 'shard')}.\n"
        f"Train on them with: data=indexed {shlex.quote(f'data.path={output}')}"
    )
    return summary | {"shards": len(manifest.shards), **totals}


def _corpus(args: Any) -> Corpus:
    """What the configured builder would make its dataset from."""
    parts = LoaderParts(args)
    config = parts.data
    builder = config.target.callable
    kind = next((name for name in ("text", "chat") if DATASET_REGISTRY.get(name) is builder), None)
    if kind is None:
        raise ConfigError("task=prepare tokenises raw files. Add data=text or data=chat.")
    if isinstance(config.target.arguments.get("path"), Mapping):
        raise ConfigError(
            "task=prepare writes one dataset, and data.path names files for each split. "
            "Prepare each to its own task.output, and give data=indexed the mapping."
        )
    if config.target.arguments.get("split") is not None:
        logger.warning("task=prepare stores every record. Give data.split again when you train on the result.")
    options = builder_arguments(parts, config)
    options["split"] = None
    return Corpus(kind=kind, **options)
