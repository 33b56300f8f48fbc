"""Raw records with their transform, as the options of `data=text`, `chat`, `preference` and `stream` describe them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Dataset, MeasuredDataset, RecordDataset
from hyper_parallel.data.demo import demo_chat, demo_preference, demo_text, demo_tokenizer
from hyper_parallel.data.errors import ConfigError, check_bool, check_choice
from hyper_parallel.data.fields import check_extras
from hyper_parallel.data.groups import declared_groups
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.logger import global_rank, logger, warn_once
from hyper_parallel.data.metadata import SampleTable, measure_sample
from hyper_parallel.data.online.columns import SAMPLED_RECORDS, lone_column
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.hub import resolve_hub_names
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset, source_key
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.inputs import DatasetInput, FileInput, Input
from hyper_parallel.data.prepare.sample_store import CachedSamples, cache_samples
from hyper_parallel.data.prepare.scan import check_totals, report_totals
from hyper_parallel.data.splits import SplitWeights, split_paths, split_shares
from hyper_parallel.data.storage import Storage, default_cache_dir
from hyper_parallel.data.text.build_tokenizer import build_tokenizer, tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import NO_TEMPLATE, build_chat_template, templates_of
from hyper_parallel.data.text.field_columns import WithFields
from hyper_parallel.data.text.preference import build_preference_transform
from hyper_parallel.data.text.preview import Preview, log_preview, name_files, preview_records
from hyper_parallel.data.text.text_transform import CHAT_OPTIONS, PlaintextTransform, build_text_transform
from hyper_parallel.data.text.tokenised import unread_masks
from hyper_parallel.data.transform import SkipLimit, Transform, check_transform, skip_limit
from hyper_parallel.data.vocabulary import Vocabulary, is_processor

_READ_OPTIONS = ("max_record_bytes", "csv_delimiter", "csv_header_line", "csv_quotes", "document")
_SEARCHED_FOR_A_SAMPLE = 1024
_DEMOS = {"text": demo_text, "chat": demo_chat, "preference": demo_preference}


def check_options_are_used(options: Mapping[str, Any], defaults: Mapping[str, Any], kind: str | None = None) -> None:
    """Refuse an option that is set and that the built-in transform `kind` does not use.

    None means a user's transform. It is passed no option, but may read the config itself, so that is only a warning.
    """
    used = {"text": ["text_key", "special_tokens"], "chat": CHAT_OPTIONS, "preference": CHAT_OPTIONS}
    # Saved configs of earlier releases have the default of their time.
    options = {name: value for name, value in options.items() if (name, value) != ("on_unrendered", "warn")}
    for name, value in options.items():
        if name in used.get(kind or "", ()) or value in (defaults.get(name), None, {}):
            continue
        if kind:
            raise ConfigError(f"data.{name} is not used under data.kind={kind}. Unset it, or change data.kind.")
        if global_rank() == 0:
            warn_once(f"data.{name} is not passed to data.data_transform. Give it to that transform, or unset it.")


class RecordCorpus:
    """Raw records with their transform. It gives them as a cached, an uncached or a streamed dataset.

    It takes the arguments of a builder in `build_dataset.py`, where their defaults are. Those in `options` go to the
    file reader or to the transform.
    """

    def __init__(
        self,
        *,
        kind: str,
        path: Any,
        split: SplitWeights,
        split_name: str,
        on_error: str,
        max_skipped: int,
        storage: Storage | None,
        cache_dir: str | None,
        tokenizer: Any,
        chat_template: Any,
        data_transform: Any,
        source: Any = None,
        cache: bool = False,
        fields: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        check_choice("data.kind", kind, ("text", "chat", "preference", "identity"))
        self._fields = check_extras(fields)
        check_bool("data.cache", cache)
        if source is not None and path is not None:
            raise ConfigError("data.source and data.path are both set, and each names the data. Unset one.")
        self._skip_limit = skip_limit(on_error, max_skipped)
        self._cache_dir = cache_dir or default_cache_dir()
        self._storage = storage or Storage(cache_dir=self._cache_dir)
        path, split, split_name = split_paths(resolve_hub_names(path, split, self._storage), split, split_name)
        # Check this before any work, because a trainer asks for a valid split only to learn whether there is one.
        split_shares(split, split_name)
        # Only the train split logs, since other splits of the same files would repeat the report.
        self._should_log = split_name == "train" and global_rank() == 0
        self._split: dict[str, Any] = {"split": split, "split_name": split_name}
        self._errors: dict[str, Any] = {"on_error": on_error, "max_skipped": max_skipped}
        if is_processor(tokenizer):
            processor, tokenizer = tokenizer, copy.copy(tokenizer.tokenizer)
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self._source, self._cache, self._chat_template = source, cache, chat_template
        self._read_options = {name: options.pop(name) for name in _READ_OPTIONS if name in options}
        self._read_options["skips"] = bool(self._skip_limit)

        if self._read_options.get("document", "line") != "line" and (source is not None or kind != "text"):
            raise ConfigError("data.document says how text files are cut, and this data is not text files. Unset it.")
        if path is None and source is None:
            if kind == "identity":
                raise ConfigError("data.kind=identity has no demo data. Set data.path.")
            path = _DEMOS[kind](self._cache_dir)
            tokenizer = build_tokenizer(demo_tokenizer(self._cache_dir)) if tokenizer is None else tokenizer
        self._path, self._tokenizer = path, tokenizer
        self._is_built_in = data_transform is None
        self._refuses_files = self._is_built_in and split_name == "train"
        if split_name == "train":
            check_options_are_used(options, CHAT_OPTIONS, kind if self._is_built_in else None)
        if data_transform is None and kind == "preference":
            data_transform = build_preference_transform(tokenizer, chat_template, **options)
        elif data_transform is None:
            kind = "identity" if tokenizer is None and self._is_tokenised() else kind
            data_transform = build_text_transform(kind, tokenizer=tokenizer, chat_template=chat_template, **options)
            if self._fields and isinstance(data_transform, PlaintextTransform):
                # It is not shown the fields' columns, and would take any other that is left alone for the text.
                data_transform.lone_column = ""
            elif source is not None and isinstance(data_transform, PlaintextTransform):
                records = TransformedDataset(source, None)
                first = records.read_records(range(min(len(records), SAMPLED_RECORDS)))
                data_transform.lone_column = lone_column(first) or ""
        check_transform(data_transform)
        self._bare_transform, self.built_in = data_transform, data_transform if self._is_built_in else None
        if self._is_built_in and split_name != "train":  # it is not trained on, so its warnings are enough
            data_transform.record_warnings.refused = ()
        self.transform = WithFields(data_transform, self._fields, self._is_built_in) if self._fields else data_transform

    def _is_tokenised(self) -> bool:
        """Whether the first record holds input_ids, so that no tokenizer is needed."""
        if self._source is not None:
            records = TransformedDataset(self._source, None).read_records([0])
        else:
            files = self._files(None)
            raws = (raw for block in files.blocks for raw, _ in files.read_block(block))
            records = FileInput(files).parse([raw] if (raw := next(raws, None)) else [])
        return any(isinstance(each, Mapping) and "input_ids" in each for each in records)

    def _files(self, columns: Any, optional: Sequence[str] = ()) -> RecordFiles:
        return RecordFiles(
            self._path, storage=self._storage, columns=columns, optional_columns=optional, **self._read_options
        )

    def files(self) -> RecordFiles:
        transform = Transform(self.transform)
        return self._files(transform.columns, transform.optional_columns)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        known = Transform(self.transform).vocabulary or Vocabulary.of_tokenizer(self._tokenizer)
        return known._replace(chat_templates=known.chat_templates or templates_of(self._bare_transform))

    def _with_vocabulary(self, dataset: Dataset) -> Dataset:
        """Declare the current vocabulary. The stored name and pad token may be stale, as the cache key omits them."""
        if (size := self.vocabulary.size) is not None:
            dataset.declare_vocabulary(self.vocabulary._replace(size=max(size, dataset.vocab_size or 0)))
        dataset.corpus = self if self._is_built_in else None
        return dataset

    def refusal(self, notes: Mapping[str, int], scope: str = "the data") -> str | None:
        """Why records with these notes cannot be trained on until an option is set, or None if they can."""
        warnings = Transform(self.transform).record_warnings
        cause = warnings and warnings.refusal(notes)
        return f"In {scope}: {cause}" if cause else None

    def refusal_of_files(self, source: Input) -> str | None:
        return source.refusal() if self._refuses_files and isinstance(source, FileInput) else None

    def _refusal_of(self, source: Input, notes: Mapping[str, int], scope: str) -> str | None:
        return self.refusal_of_files(source) or self.refusal(
            {**notes, **unread_masks(notes, source.unread_columns)}, scope
        )

    def _with_notes(self, dataset: Dataset, notes: Mapping[str, int], source: Input) -> Dataset:
        dataset.notes, dataset.refusal = notes, self._refusal_of(source, notes, name_files(source.names))
        dataset.raw_records = source.records
        return self._with_vocabulary(dataset)

    def with_transform(self, transform: Any) -> "RecordCorpus":
        """The same records and split under another transform. Its datasets log no preview."""
        other = copy.copy(self)
        other.transform = other._bare_transform = transform
        other._is_built_in = other._should_log = False
        return other

    def preparation(self) -> Preparation:
        if self.keeps_whole_samples():
            what = f"fields.{min(self._fields)}" if self._fields else "groups, such as pairs or data.train_on=each_turn"
            raise ConfigError(
                f"Prepared data holds only token ids and loss masks, so it cannot hold {what}. "
                "Train on the raw files: data.cache=true tokenises them once."
            )
        if self._source is not None and source_key(self._source) is None:
            raise ConfigError(
                "data.source has no cache_key(), so prepared data could not be matched to it. "
                "Give it one that returns a string which changes with any of its records."
            )
        return Preparation(
            self.input(),
            self.transform,
            assets=self._assets(),
            storage=self._storage,
            max_skipped=self._skip_limit,
            vocab_size=self.vocabulary.size,
            pad_id=self.vocabulary.pad_id,
            tokenizer_name=self.vocabulary.name,
            vocab_fingerprint=self.vocabulary.fingerprint,
            chat_templates=self.vocabulary.chat_templates,
        )

    def keeps_whole_samples(self) -> bool:
        return bool(self._fields) or declared_groups(self.transform)[0]

    def input(self) -> Input:
        """The input for a scan over all the records."""
        if self._is_built_in:
            self._bare_transform.record_warnings.is_quiet = True  # the totals are logged after the scan
        return FileInput(self.files()) if self._source is None else DatasetInput(self._source)

    def _assets(self) -> list[Any]:
        """Fingerprints of the tokenizer and template for the cache key, since a user's transform may use them."""
        specials = getattr(self.built_in, "specials", None)
        assets = list(specials.cache_key) if specials else []
        if not self._is_built_in and self._tokenizer is not None:
            assets.append(tokenizer_fingerprint(self._tokenizer))
            if self._chat_template == NO_TEMPLATE:
                assets.append(NO_TEMPLATE)
            elif self._chat_template is None:
                assets.append(self._tokenizer.chat_template)
            else:
                assets.append(build_chat_template(self._chat_template, self._tokenizer).fingerprint())
        return assets

    def mapping(self) -> Dataset:
        """The cached dataset, or one that transforms records as they are read."""
        if self._source is not None and not (self._cache and source_key(self._source) is not None):
            dataset = TransformedDataset(self._source, self.transform, **self._split, **self._errors)
            if self._cache:
                logger.info("data.source has no cache_key(), so its records are transformed as they are read.")
            return self._previewed(dataset, DatasetInput(self._source))
        if not self._cache:
            records = IndexedRecords(self.files(), self._cache_dir)
            dataset = TransformedDataset(records, self.transform, **self._split, **self._errors)
            return self._previewed(dataset, FileInput(records.files))
        if self.keeps_whole_samples():
            return self._cached_samples()
        preparation = self.preparation()
        folder = preparation.cached(self._cache_dir, quiet=not self._should_log)
        cached = IndexedDataset(f"{folder}/", storage=self._storage, **self._split)
        # The files may have moved since they were cached, and origins should name them where they are.
        assert cached.pairs[0].manifest is not None
        manifest = replace(cached.pairs[0].manifest, sources=preparation.source.names)
        cached.pairs = [pair._replace(manifest=manifest) for pair in cached.pairs]
        if self._should_log:
            self.log_prepared(preparation, cached)
        cached.shards_are_files = True
        return self._with_notes(cached, preparation.notes, preparation.source)

    def _cached_samples(self) -> Dataset:
        source, transform = self.input(), Transform(self.transform)
        key = [Transform(self._bare_transform).prepared_key(), self._assets(), self._fields]
        folder = cache_samples(
            source, transform, key, self._cache_dir, self._skip_limit, lambda: self.learn_shapes(source)
        )
        cached = CachedSamples(folder, source.names, self._fields, **self._split)
        cached.declare_groups(self.transform)
        summary = cached.summary
        check_totals(summary.totals, summary.errors, SkipLimit(self._skip_limit))
        if self._should_log:
            report_totals(summary.totals, summary.errors, summary.unrendered)
            self._log_stored(cached, summary.totals, summary.notes, source)
        return self._with_notes(cached, summary.notes, source)

    def learn_shapes(self, source: Input | None = None) -> None:
        """Take each field's shape from the first records, so that every reader refuses the same other shapes."""
        if self._fields:
            self.transform.learn_shapes(preview_records(source or self.input(), Transform(self.transform)).samples)

    def stream(self, interleave: int) -> Dataset:
        dataset = StreamDataset(self.files(), self.transform, interleave=interleave, **self._split, **self._errors)
        return self._previewed(dataset, FileInput(dataset.files))

    def log_prepared(self, preparation: Preparation, stored: IndexedDataset) -> None:
        """Log the preview from stored data, so that a warm cache reports what a cold one does and reads no record."""
        assert stored.pairs[0].manifest is not None
        self._log_stored(stored, stored.pairs[0].manifest.totals(), preparation.notes, preparation.source)

    def _log_stored(
        self, stored: MeasuredDataset, totals: Mapping[str, int], notes: Mapping[str, int], source: Input
    ) -> None:
        first = np.flatnonzero(stored.metadata(np.arange(min(len(stored), _SEARCHED_FOR_A_SAMPLE))).tokens)[:1]
        samples = [sample for at in first.tolist() if (sample := stored[at])]
        records = totals["records"] - totals["skipped"]
        preview = Preview(records, True, notes, totals["dropped"], samples, {})
        log_preview(preview, source.names, self._tokenizer, source.unread_columns)

    def _previewed(self, dataset: RecordDataset, source: Input) -> Dataset:
        """Preview the first records under a built-in transform, and log the result on rank 0.

        Every rank previews them, so that none repeats later a warning that rank 0 logs now.
        """
        self.learn_shapes(source)
        transform = Transform(self.transform)
        if transform.record_warnings is not None and transform.is_built_in:
            preview = preview_records(source, transform)
            transform.record_warnings.said = {*preview.notes, *preview.unrendered}
            dataset.refusal = self._refusal_of(source, preview.notes, preview.scope(source.names))
            dataset.surveyed = SampleTable.of(list(map(measure_sample, preview.samples)))
            if self._should_log:
                log_preview(preview, source.names, self._tokenizer, source.unread_columns)
        return self._with_vocabulary(dataset)
