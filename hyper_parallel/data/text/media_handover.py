"""Hands the records of `data=chat` and `data=preference` to `data=omni`, if they and the model have media."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.online.memory_records import MemoryRecords
from hyper_parallel.data.processor_files import processor_class
from hyper_parallel.data.record_warnings import kind_of, subject_of
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.data.text.preview import first_records
from hyper_parallel.data.transform import Transform
from hyper_parallel.data.vocabulary import is_processor

_MEDIA_TOKEN = re.compile(r"(?i)image|img|video|audio|sound")


def omni_options(kind: str, options: Mapping[str, Any], corpus: RecordCorpus) -> dict[str, Any] | None:
    """All arguments of `data=omni` for a builder's `options`, or None if its records are to be read as text.

    Only the first records are looked at. Media further on, and any under `data.cache=false`, are refused as text.
    """
    tokenizer, source = options["tokenizer"], options.get("source")
    if kind not in ("chat", "preference") or corpus.built_in is None or not options["cache"] or tokenizer is None:
        return None
    # The cheapest test comes first, so that a model of text alone costs nothing.
    may_take_media = is_processor(tokenizer) or any(map(_MEDIA_TOKEN.search, tokenizer.get_added_vocab()))
    if not (may_take_media and isinstance(source, MemoryRecords | None) and _has_media(corpus)):
        return None
    if not (is_processor(tokenizer) or (tokenizer.name_or_path and processor_class(tokenizer.name_or_path))):
        return None
    defaults = DATASET_REGISTRY.get("omni").__kwdefaults__ or {}
    given = {name: value for name, value in options.items() if name in defaults} | {"pairs": kind == "preference"}
    if source is not None:  # relative paths would otherwise be looked for beside the saved copy
        given |= {"path": source.saved(options["cache_dir"] or default_cache_dir()), "media_root": os.getcwd()}
    return defaults | given


def _has_media(corpus: RecordCorpus) -> bool:
    """A marker alone does not count, since it may be only text."""
    transform = Transform(corpus.built_in)
    with transform.uncounted():
        source = corpus.input()
        outcomes = transform.apply(source.parse(first_records(source)[0]))
        noted = [subject_of(each) for each in transform.notes if kind_of(each) == "no_media"]
    has_parts = any(isinstance(each, Exception) and "data=omni" in str(each) for each in outcomes)
    return has_parts or not all(each.startswith("the marker") for each in noted)
