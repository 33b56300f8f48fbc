"""A run that an earlier release began goes on reading its records as that release did.

Those releases took the text of a special token for that token, wrapped a templated prompt in the template again, left
a last answer open where the template does, gave a template calls, results and reasoning as the record had them, knew
no rankings and no options of media, and trained on the records that today's release refuses. Each later state of such a
run says so, in `SourceIdentity.reading`.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, DataError, RecordError, UserError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.position import SourceIdentity
from hyper_parallel.data.mixture.sources import LONE_NAME
from hyper_parallel.data.omni.options import OPTION_KEYS
from hyper_parallel.data.omni.references import MediaLocator
from hyper_parallel.data.record_warnings import kind_of
from hyper_parallel.data.text.conversation.flags import allows_training
from hyper_parallel.data.text.conversation.form import Call, Message
from hyper_parallel.data.text.conversation.names import LOSS_FLAGS
from hyper_parallel.data.text.conversation.turns import MessageBuilder
from hyper_parallel.data.text.corpus import RecordCorpus
from hyper_parallel.data.text.special_tokens import SpecialTokens
from hyper_parallel.data.vocabulary import ATTRIBUTES

FORMER_READING = 2
# The notes of the records that give other tokens today.
_CHANGED = ("special", "templated_prompt", "templated", "closed", "own_end")


class _FormerSpecialTokens(SpecialTokens):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, "keep")
        self.cache_key, self.identity, self._splits_all = [f"reading {FORMER_READING}"], [], False

    def is_templated(self, text: str) -> bool:
        return False

    def up_to_own_end(self, text: str, notes: set[str]) -> str:
        return text


class _FormerMessages(MessageBuilder):
    """Takes each turn as it stands. What it does not know becomes JSON, or is dropped."""

    def usual_turns(self, item: Mapping[str, Any]) -> None:
        return None

    def check_json(self, value: Any, subject: str, option: str, is_answer: bool, is_named: bool) -> None:
        return None

    def set_reasoning(self, message: Message, reasoning: str) -> None:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
        if message["content"] and "tool_calls" in message:
            del message["thinking"]

    def whole_answer(self, turns: list[Any]) -> list[Any]:
        return turns[-1:]

    def finish(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        return tools

    def _parsed(self, calls: list[Call]) -> list[Call]:
        return calls

    def _ends_in_calls(self) -> bool:
        return False

    def _is_trained(self, turn: Message, parts: list[Mapping[str, Any]]) -> bool:
        flags = [key for key in turn if str(key).lower() in LOSS_FLAGS]
        return False not in [allows_training(turn.pop(key), LOSS_FLAGS[key.lower()]) for key in flags]

    def _check_empty(self, others: list[Mapping[str, Any]]) -> None:
        return None

    def _check_has_no_calls(self, unused: Message) -> None:
        return None


class _FormerLocator(MediaLocator):
    """Under `data.on_error=skip`, such a run goes on without the videos that it could not read."""

    def extract(self, *arguments: Any, **options: Any) -> Any:
        conversation, references = super().extract(*arguments, **options)
        if not conversation.notes.isdisjoint(("frame_list", "video_marker")):
            raise RecordError("its video is in a form that the release which began this run did not read.")
        return conversation, references


def _restore_media(transform: Any) -> None:
    transform.locator.__class__, transform.locator.ignored = _FormerLocator, sorted(OPTION_KEYS)
    if transform.processor.name != "Qwen2VLProcessor":
        transform.processor.tokens.pop("video", None)


def _restore_transform(transform: Any) -> None:
    transform.record_warnings.refused = ()
    if not hasattr(transform, "specials"):
        return
    transform.specials, transform.closes_last_answer = _FormerSpecialTokens(transform.tokenizer), False
    if (reader := getattr(transform, "chat_reader", None)) is not None:
        reader.layouts, reader.builder = (), _FormerMessages
        if transform.template is not None:
            transform.template.rearranges = False
    if hasattr(transform, "locator"):
        _restore_media(transform)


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


def refuse_shared_media(dataset: Any) -> None:
    """Raise for chats or pairs that are read with their media today. As text, they could share their prefixes."""
    if isinstance(dataset.corpus, RecordCorpus):
        error = ConfigError(
            "Samples with media cannot share their beginnings. Set packing.share_prefixes=false, or for their text "
            "alone +data.keys.images=false."
        )
        error.corpus = dataset.corpus
        dataset.close()
        raise error


def defer_refusal(error: UserError, is_former_run: bool) -> Any:
    """The dataset that an earlier release made of records that are bad today. If it made none, `error` is raised.

    A loader is built before it sees a state. So if the run is not yet known to be a former one, the dataset keeps the
    error as its refusal, which stops the first step unless `restore_readings` has lifted it.
    """
    corpus, error.corpus = error.corpus, None
    corpus._should_log = False
    _restore_transform(corpus.built_in)
    try:
        dataset = corpus.mapping()
    except DataError:
        raise error from None
    dataset.refusal = None if is_former_run else str(error)
    return dataset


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
    today = getattr(transform, "specials", None)
    _restore_transform(transform)
    if today is None:  # token ids are read as ever, and only a refusal is new
        if was_refused or notes is None:
            dataset.reading, dataset.refusal = FORMER_READING, None
        return
    splits = getattr(transform.tokenizer, "split_special_tokens", False)
    # Only a dataset that was measured ahead knows whether any of its records is read differently.
    may_differ = notes is None or today.identity or splits or any(kind_of(each) in _CHANGED for each in notes)
    if notes is not None and (may_differ or getattr(transform, "chat_reader", None) is not None):
        former = corpus.mapping()
        if may_differ := may_differ or not _has_same_samples(dataset, former):
            _replace(dataset, former)
        else:
            former.close()
    if may_differ or was_refused:
        dataset.reading, dataset.refusal = FORMER_READING, None
        logger.info("This run was begun by an earlier release, and goes on reading its records as that release did.")


def _has_same_samples(one: Any, other: Any) -> bool:
    if one.fingerprint() != other.fingerprint():
        return False
    return np.array_equal(*(each.metadata(np.arange(len(each))).tokens for each in (one, other)))


def _replace(dataset: Any, other: Any) -> None:
    """What the loader and the builder have told the dataset stays, and what it has worked out from its data goes."""
    told = {
        name: value
        for name, value in vars(dataset).items()
        if name in (*ATTRIBUTES, "source_limits", "fim", "attribute_files", "row_limits", "_fields")
    }
    dataset.__class__, dataset.__dict__ = type(other), vars(other) | told
