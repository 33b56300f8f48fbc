"""One source of data, read whole in the way that suits its builder."""

import copy
from collections.abc import Mapping, Sequence, Sized
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.constants import ONLINE_SPLIT_NAMES
from hyper_parallel.data.dataset import Dataset, MeasuredDataset, RecordDataset
from hyper_parallel.data.errors import ConfigError, EmptySplitError, RecordError, UserError
from hyper_parallel.data.fields import refuse_extras
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.gpt import parse_blend
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.text.corpus import Corpus
from hyper_parallel.data.transform import Transform, skip_limit
from hyper_parallel.tasks.verify.files import RECORDS_A_CHUNK, scan_files
from hyper_parallel.tasks.verify.pairs import PairScan, Vocabularies
from hyper_parallel.tasks.verify.samples import SampleChecks
from hyper_parallel.trainer.build import LoaderParts, builder_arguments
from hyper_parallel.trainer.config.data import DatasetConfig

_BUILT_IN = ("indexed", "gpt", "text", "chat", "preference", "stream", "omni")
_MEASURED_A_CHUNK = 64


def scan_source(checks: SampleChecks, parts: LoaderParts, config: DatasetConfig, vocabularies: Vocabularies) -> None:
    kind = next((name for name in _BUILT_IN if DATASET_REGISTRY.get(name) is config.target.callable), None)
    if kind is None or (config.data_transform is not None and not config.target.accepts("data_transform")):
        _scan_splits(checks, parts, config)
        return
    # Calling the builder would use the cache, and stop at the first fault.
    options = builder_arguments(parts, config)
    paths = [options["path"]]
    if isinstance(options["path"], Mapping):
        paths = [path for path in options["path"].values() if path is not None]
    if kind in ("indexed", "gpt", "omni") and options.get("data_transform") is None:
        refuse_extras(parts.fields, kind)
    if kind in ("indexed", "gpt"):
        paths = [demo_indexed(parts.cache_dir) if path is None else path for path in paths]
        if kind == "gpt":  # its corpora are listed one by one, and may overlap
            paths = [corpus for path in paths for corpus in parse_blend(path)[0]]
        token_options = TokenOptions(options["token_dtype"], options["eod_id"], eod_has_other_use=kind == "gpt")
        PairScan(checks, parts.storage, vocabularies, kind == "gpt").run(paths, token_options)
        checks.check_split(options["split"])
        return
    if kind == "omni":
        from hyper_parallel.data.omni.choice import choose_transform, demo_path
        from hyper_parallel.data.omni.records import no_media_error

        transform, processor = choose_transform(options)
        if processor is not None:
            # A processor may add tokens.
            checks.limits["the tokenizer"] = len(processor.tokenizer)
        paths = [demo_path(parts.cache_dir, processor) if path is None else path for path in paths]
        # One record at a time, since decoded media are large.
        scan_files(checks, paths, transform, options, 1)
        if options["data_transform"] is None and checks.samples and not transform.has_met_media:
            checks.findings.add_unreadable(no_media_error(options["path"]))
    else:
        whole = {name: value for name, value in options.items() if name != "interleave"}
        corpus = Corpus(**{"kind": kind, **whole, "path": paths[0], "split": None})
        with suppress(UserError):  # the scan reports it
            corpus.learn_shapes()
        if options.get("source") is not None:
            _scan_dataset(checks, TransformedDataset(options["source"], corpus.transform))
        else:
            paths = [[file.path for file in corpus.files().files] if path is None else path for path in paths]
            scan_files(checks, paths, corpus.transform, options, RECORDS_A_CHUNK)
        transform = corpus.transform
    checks.add_notes(Transform.of(transform))
    if kind != "stream":
        checks.check_split(options["split"])
    checks.findings.allow_skips(skip_limit(options["on_error"], options["max_skipped"]))


def _scan_splits(checks: SampleChecks, parts: LoaderParts, config: DatasetConfig) -> None:
    """A builder that is not ours can only be asked for each split in turn."""
    limit = 0
    for split in ONLINE_SPLIT_NAMES:
        alone = copy.copy(parts)
        alone.data, alone.sources, alone.split = config, {}, split
        with suppress(EmptySplitError), closing(alone.dataset()) as dataset:
            limit = dataset.max_skipped if isinstance(dataset, RecordDataset) else 0
            for source in dataset.opened.values() if isinstance(dataset, BlendDataset) else [dataset]:
                _scan_dataset(checks, source)
    checks.findings.allow_skips(limit)


def _scan_dataset(checks: SampleChecks, dataset: Dataset) -> None:
    if not isinstance(dataset, MeasuredDataset | RecordDataset) or not isinstance(dataset, Sized):
        raise ConfigError(f"task=verify cannot read a {type(dataset).__name__} whole, because it has no length.")
    if dataset.vocab_size is not None:
        checks.limits["the dataset"] = dataset.vocab_size
    measured = isinstance(dataset, MeasuredDataset)
    load = partial(_read, dataset) if isinstance(dataset, MeasuredDataset) else dataset.load
    size = _MEASURED_A_CHUNK if measured else RECORDS_A_CHUNK
    for first in range(0, len(dataset), size):
        items = list(range(first, min(first + size, len(dataset))))
        checks.check_records(load, items, dataset.origin, placed=not measured)
        checks.show(min((first + size) / len(dataset), 1))


def _read(dataset: MeasuredDataset, items: Sequence[int]) -> list[Any]:
    indices = np.array(items, np.int64)
    samples = dataset.read(indices, np.zeros_like(indices), dataset.metadata(indices).tokens)
    return [RecordError("it fails to load.") if sample is None else [sample] for sample in samples]
