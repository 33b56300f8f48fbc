"""A run that an earlier release began goes on reading its records as that release did.

Those releases took the text of a special token for that token, wrapped a templated prompt in the template again, left
a last answer open where the template does, and trained on the records that today's release refuses. Each later state of
such a run says so, in `SourceIdentity.reading`.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.position import SourceIdentity
from hyper_parallel.data.mixture.sources import LONE_NAME
from hyper_parallel.data.record_warnings import kind_of
from hyper_parallel.data.text.special_tokens import SpecialTokens
from hyper_parallel.data.vocabulary import ATTRIBUTES

FORMER_READING = 2
# The notes of the records that give other tokens today.
_CHANGED = ("special", "templated_prompt", "templated", "closed")


class _FormerSpecialTokens(SpecialTokens):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, "keep")
        self.cache_key, self.identity, self._splits_all = [f"reading {FORMER_READING}"], [], False

    def is_templated(self, text: str) -> bool:
        return False


def restore_readings(dataset: Any, sources: Mapping[str, SourceIdentity] | None) -> None:
    """Make the datasets of a state's `sources` read as they did. None stands for a state of an earlier release."""
    names = set(dataset.source_names or [LONE_NAME])
    if sources is not None:
        known, former = ({each.name for each in sources.values() if each.reading or all_} for all_ in (True, False))
        # A source that has left under one name may have come back under another.
        names = (names & former) | (names - known if former - names else set())
    if not dataset.source_names:
        _restore_if_named(names, LONE_NAME, dataset)
        return
    dataset.after_opening = partial(_restore_if_named, names)
    for name, source in dataset.opened.items():
        dataset.after_opening(name, source)


def _restore_if_named(names: Collection[str], name: str, dataset: Any) -> None:
    if name in names:
        _restore(dataset)


def _restore(dataset: Any) -> None:
    """Change the dataset in place, since every part of its loader holds it."""
    if (whole := getattr(dataset, "whole", None)) is not None:
        before = whole.fingerprint()
        _restore(whole)
        if whole.fingerprint() != before:
            _replace(dataset, dataset.of(whole))
        dataset.reading, dataset.refusal = whole.reading, None
        return
    if dataset.reading or (corpus := dataset.corpus) is None:
        return
    transform, was_refused, notes = corpus.built_in, dataset.refusal is not None, dataset.notes
    transform.record_warnings.refused = ()
    if not hasattr(transform, "specials"):  # token ids are read as ever, and only a refusal is new
        if was_refused or notes is None:
            dataset.reading, dataset.refusal = FORMER_READING, None
        return
    today, transform.specials = transform.specials, _FormerSpecialTokens(transform.tokenizer)
    transform.closes_last_answer = False
    splits = getattr(transform.tokenizer, "split_special_tokens", False)
    # Only a dataset that was measured ahead knows whether any of its records is read differently.
    may_differ = notes is None or today.identity or splits or any(kind_of(each) in _CHANGED for each in notes)
    if notes is not None and may_differ:
        _replace(dataset, corpus.mapping())
    if may_differ or was_refused:
        dataset.reading, dataset.refusal = FORMER_READING, None
        logger.info("This run was begun by an earlier release, and goes on reading its records as that release did.")


def _replace(dataset: Any, other: Any) -> None:
    """What the loader and the builder have told the dataset stays, and what it has worked out from its data goes."""
    told = {
        name: value
        for name, value in vars(dataset).items()
        if name in (*ATTRIBUTES, "source_limits", "fim", "attribute_files", "row_limits", "_fields")
    }
    dataset.__dict__ = vars(other) | told
