"""Reads a whole source for `task=verify`: as raw files, as indexed files, or through its own builder."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.constants import ONLINE_SPLIT_NAMES
from hyper_parallel.data.errors import DataError, EmptyDataError, EmptySplitError, UserError
from hyper_parallel.data.fields import refuse_extras
from hyper_parallel.data.held_out import for_split
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.gpt import parse_blend
from hyper_parallel.data.indexed.pairs import find_pairs
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.online.hub import resolve_hub_names
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.data.text.media_handover import omni_options
from hyper_parallel.data.transform import Transform, skip_limit
from hyper_parallel.tasks.verify.checks import SampleChecks
from hyper_parallel.tasks.verify.records import scan_dataset, scan_files
from hyper_parallel.trainer.build import LoaderParts, builder_arguments
from hyper_parallel.trainer.config.data import DatasetConfig

_BUILT_IN = ("indexed", "gpt", "text", "chat", "preference", "stream", "omni")
TOKENS_PER_READ, _ITEMS_PER_READ = 1 << 23, 1 << 16
# Finding each damaged entry takes a search, and past this many the pair is of no use anyway.
MAX_FAULTS_PER_PAIR = 100

Vocabularies = dict[str, str]


def scan_source(checks: SampleChecks, parts: LoaderParts, config: DatasetConfig, vocabularies: Vocabularies) -> None:
    """Give all of a source's samples to `checks`, and add the vocabularies of its prepared data to `vocabularies`."""
    kind = next((name for name in _BUILT_IN if DATASET_REGISTRY.get(name) is config.target.callable), None)
    if kind is None or (config.data_transform is not None and not config.target.accepts("data_transform")):
        _scan_splits(checks, parts, config)
        return
    # Calling the builder would use the cache, and stop at the first fault.
    options = builder_arguments(parts, config)
    if kind not in ("indexed", "gpt"):
        options["path"] = resolve_hub_names(options["path"], options["split"], parts.storage)
    paths = [options["path"]]
    if isinstance(options["path"], Mapping):
        paths = [for_split(path, name) for name, path in options["path"].items() if path is not None]
    if kind in ("chat", "preference"):
        corpus = RecordCorpus(**{"kind": kind, **options, "path": paths[0], "split": None})
        with suppress(DataError):  # the scan reports it
            if own := omni_options(kind, options, corpus):
                kind, options, paths = "omni", own, paths if options["source"] is None else [own["path"]]
    if kind in ("indexed", "gpt", "omni") and options.get("data_transform") is None:
        refuse_extras(parts.fields, kind)
    if kind in ("indexed", "gpt"):
        paths = [demo_indexed(parts.cache_dir) if path is None else path for path in paths]
        if kind == "gpt":  # its corpora are listed one by one, and may overlap
            paths = [corpus for path in paths for corpus in parse_blend(path)[0]]
        token_options = TokenOptions(options["token_dtype"], options["eod_id"], eod_has_other_use=kind == "gpt")
        IndexedFileChecks(checks, parts.storage, vocabularies, kind == "gpt").run(paths, token_options)
        return
    if kind == "omni":
        from hyper_parallel.data.omni.records import no_media_error
        from hyper_parallel.data.omni.transform import choose_transform, demo_path

        transform, processor = choose_transform(options)
        if processor is not None:
            # A processor may add tokens.
            checks.limits["the tokenizer"] = len(processor.tokenizer)
        paths = [demo_path(parts.cache_dir, processor) if path is None else path for path in paths]
        scan_files(checks, paths, transform, options, one_by_one=True)
        if options["data_transform"] is None and checks.samples and not transform.has_met_media:
            checks.findings.add_unreadable(no_media_error(options["path"]))
    else:
        whole = {name: value for name, value in options.items() if name != "interleave"}
        corpus = RecordCorpus(**{"kind": kind, **whole, "path": paths[0], "split": None})
        with suppress(UserError):  # the scan reports it
            corpus.learn_shapes()
        if options.get("source") is not None:
            scan_dataset(checks, TransformedDataset(options["source"], corpus.transform))
        else:
            paths = [[file.path for file in corpus.files().files] if path is None else path for path in paths]
            scan_files(checks, paths, corpus.transform, options)
        transform = corpus.transform
    checks.add_notes(Transform(transform))
    checks.findings.allow_skips(skip_limit(options["on_error"], options["max_skipped"]))


def _scan_splits(checks: SampleChecks, parts: LoaderParts, config: DatasetConfig) -> None:
    """Check a user's builder by building each split in turn."""
    limit = 0
    for split in ONLINE_SPLIT_NAMES:
        alone = copy.copy(parts)
        alone.data, alone.sources, alone.split = config, {}, split
        with suppress(EmptySplitError), closing(alone.dataset()) as dataset:
            limit = getattr(dataset, "max_skipped", 0)
            for source in dataset.opened.values() if isinstance(dataset, BlendDataset) else [dataset]:
                scan_dataset(checks, source)
    checks.findings.allow_skips(limit)


class IndexedFileChecks:
    """Checks every document of .bin/.idx pairs.

    Each vocabulary fingerprint in their manifests is added to `vocabularies`, with a description of the data.
    """

    def __init__(self, checks: SampleChecks, storage: Storage, vocabularies: Vocabularies, is_gpt: bool) -> None:
        self._checks, self._storage, self._vocabularies, self._is_gpt = checks, storage, vocabularies, is_gpt
        self._reported: set[str] = set()
        self._faults = 0

    def run(self, entries: Sequence[Any], token_options: TokenOptions | None = None) -> None:
        """Check the pairs that each of `entries` lists. A pair that several of them list is read once."""
        found = (pair for path in entries for pair in find_pairs(path, self._storage, self._report, token_options))
        pairs = {pair.name: pair for pair in found}.values()
        done, total = 0, max(sum(pair.bin.size for pair in pairs), 1)
        for pair in pairs:
            try:
                dataset = IndexedDataset(pair, storage=self._storage, unit="sequence" if self._is_gpt else "document")
                self._scan(dataset, done / total, pair.bin.size / total)
            except EmptyDataError:
                pass  # One shard of a prepared folder may be empty; whether all are shows in the totals.
            except DataError as error:
                self._report(error)
            done += pair.bin.size

    def _report(self, fault: object) -> None:
        # A folder's fault comes again with each of its pairs.
        if str(fault) not in self._reported:
            self._reported.add(str(fault))
            self._checks.findings.add_unreadable(fault)

    def _scan(self, dataset: IndexedDataset, done: float, share: float) -> None:
        checks, (pair,) = self._checks, dataset.pairs
        checks.limits.pop("the manifest", None)
        if dataset.vocab_size is not None:
            checks.limits["the manifest"] = dataset.vocab_size
        if dataset.vocab_fingerprint is not None:
            folder = pair.prefix.rpartition("/")[0]
            self._vocabularies.setdefault(
                dataset.vocab_fingerprint, f"{folder} was prepared with {dataset.tokenizer_name}"
            )
        if pair.manifest is not None:
            new = (
                [error for error in pair.manifest.errors if error not in self._reported]
                if dataset.skipped_records
                else []
            )
            self._reported.update(new)
            checks.findings.add("skipped_at_prepare", dataset.skipped_records, new, error=False)
        if self._is_gpt and dataset.masked:
            self._report(f"{pair.prefix} has loss masks, which data=gpt would lose. Read it with data=indexed.")
        self._faults = 0
        tokens_per_item = max(dataset.table.token_count // len(dataset), 1)
        size = min(max(TOKENS_PER_READ // 2 // tokens_per_item, 1), _ITEMS_PER_READ)
        for first in range(0, len(dataset), size):
            self._scan_items(dataset, np.arange(first, min(first + size, len(dataset))))
            checks.show(done + share * min((first + size) / len(dataset), 1))
        if not self._faults and dataset.masked:
            dataset.check()

    def _scan_items(self, dataset: IndexedDataset, items: np.ndarray) -> None:
        """Check some items, halving them until they fit in memory and until a damaged one is alone."""
        try:
            metadata = dataset.metadata(items)
            fits = len(items) == 1 or metadata.tokens.sum() <= TOKENS_PER_READ
            largest = _largest_ids(dataset, items, metadata.tokens) if fits else None
        except DataError as error:
            largest = None
            if len(items) == 1:
                self._checks.findings.add_unreadable(error)
                self._faults += 1
                if self._faults == MAX_FAULTS_PER_PAIR:
                    raise DataError(f"{dataset.pairs[0].prefix} was left unread after {self._faults} faults.") from None
                return
        if largest is None:
            for half in np.array_split(items, 2):
                self._scan_items(dataset, half)
            return

        def where(at: int) -> str:
            origin, file = dataset.origin(int(items[at])), dataset.pairs[0].name
            return str(origin) if origin.file == file else f"{origin} ({dataset.unit} {items[at] + 1} of {file})"

        self._checks.check_ids(largest, where)
        if self._is_gpt:
            # Its sequences are joined, so none is too long or too short.
            self._checks.add_totals(len(items), *[int(metadata.tokens.sum())] * 2)
        else:
            starts = np.zeros_like(items)
            count = partial(dataset.count_targets, items, starts)
            self._checks.check_samples(metadata, count, where, lambda at: dataset.origin(int(items[at])))


def _largest_ids(dataset: IndexedDataset, items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    largest = np.zeros(len(items), np.int64)
    for start in range(0, int(lengths.max()), TOKENS_PER_READ):
        own = np.flatnonzero(lengths > start)
        spans = dataset.read_tokens(
            items[own], np.full(len(own), start), np.minimum(lengths[own], start + TOKENS_PER_READ)
        )
        largest[own] = np.maximum(largest[own], np.maximum.reduceat(spans.tokens, spans.offsets[:-1]))
    return largest
