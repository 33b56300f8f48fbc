"""Transforms: one record to zero or more samples."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, RecordError, check_choice, suggest
from hyper_parallel.data.fields import Sample, has_weights
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text.build_tokenizer import tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import TEMPLATE_DATE, Rendering, build_chat_template
from hyper_parallel.data.text.columns import check_record, column_names, find_column, list_columns
from hyper_parallel.data.text.conversation import (
    TRAIN_ON,
    Conversation,
    check_keys,
    read_conversation,
)
from hyper_parallel.data.text.encoder import Encoder, check_unicode

# Part of every fingerprint: raise it when a record would give other ids or labels, so that no old cache is served.
TRANSFORM_VERSION = 1
_TOKEN_COLUMNS = ["input_ids", "labels", "attention_mask", "loss_mask", "completion_mask", "assistant_masks"]

Outcome = list[Sample] | RecordError


class _Transform:
    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        """Each record's samples, or its error."""
        raise NotImplementedError

    def __call__(self, record: Any) -> list[Sample]:
        (outcome,) = self.batch([record])
        if isinstance(outcome, RecordError):
            raise outcome
        return outcome


def _in_two_stages(
    records: Sequence[Any], read: Callable[[Any], Any], encode: Callable[[list[Any]], list[list[Sample]]]
) -> list[Outcome]:
    """`read` each record to a list of samples or to something else; all the latter go through one `encode`."""
    outcomes: list[Any] = []
    for record in records:
        try:
            outcomes.append(read(record))
        except RecordError as error:
            outcomes.append(error)
    waiting = [index for index, outcome in enumerate(outcomes) if not isinstance(outcome, list | RecordError)]
    if waiting:
        for index, samples in zip(waiting, encode([outcomes[index] for index in waiting]), strict=True):
            outcomes[index] = samples
    return outcomes


def _masked_samples(ids: np.ndarray, mask: np.ndarray) -> list[Sample]:
    return [{"input_ids": ids, "labels": np.where(mask, ids, IGNORE_INDEX)}] if mask[1:].any() else []


class IdentityDataTransform(_Transform):
    """For records that hold `input_ids`, and perhaps `labels` or a mask. With a tokenizer, ids must be its own."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.columns: list[str] | None = _TOKEN_COLUMNS
        self._id_limit = 2**31 if tokenizer is None else len(tokenizer)

    def fingerprint(self) -> str:
        return fingerprint("identity", TRANSFORM_VERSION, self._id_limit)

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        return _in_two_stages(records, self.read, list)

    def read(self, record: Any) -> list[Sample]:
        check_record(record)
        fields = {name: values for name in _TOKEN_COLUMNS if (values := self._integers(record, name)) is not None}
        if "input_ids" not in fields:
            raise RecordError(f"it has no input_ids; {list_columns(record)}.")
        for name, values in fields.items():
            if len(values) != len(fields["input_ids"]):
                raise RecordError(f"it has {len(fields['input_ids'])} input_ids but {len(values)} {name}.")
        if (attended := fields.pop("attention_mask", None)) is not None:
            fields = {name: values[attended != 0] for name, values in fields.items()}
        ids = fields.pop("input_ids")
        if len(outside := ids[(ids < 0) | (ids >= self._id_limit)]):
            raise RecordError(
                f"its input_ids hold {outside[0]}, and the tokenizer's ids are 0 to {self._id_limit - 1}."
            )
        if not fields:
            return [{"input_ids": ids}] if len(ids) else []
        for name in fields.keys() - {"labels"}:
            if has_weights(fields[name]):
                raise RecordError(f"its {name} holds values other than 0 and 1, and a mask cannot weigh tokens.")
        masks = [values != (IGNORE_INDEX if name == "labels" else 0) for name, values in fields.items()]
        mask = np.logical_and.reduce(masks)
        if "labels" in fields and (fields["labels"] != ids)[mask].any():
            raise RecordError(
                f"its labels differ from its input_ids. Each must be the id at the same place, or {IGNORE_INDEX}; "
                "do not shift them."
            )
        return _masked_samples(ids, mask)

    @staticmethod
    def _integers(record: Mapping[str, Any], name: str) -> np.ndarray | None:
        column = find_column(record, name)
        if column is None or record[column] is None:
            return None
        try:
            values = np.asarray(record[column])
        except ValueError:
            values = np.asarray(None)
        is_flags = "mask" in name and values.dtype.kind in "bf" and np.isin(values, (0, 1)).all()
        if values.ndim != 1 or (values.size and values.dtype.kind not in "iu" and not is_flags):
            raise RecordError(f"its {name} must be a flat list of integers.")
        return values.astype(np.int64)


def _is_tokenised(record: Mapping[str, Any]) -> bool:
    return record.get("input_ids") is not None


def _frame(encoder: Encoder) -> tuple[list[int], int]:
    """The ids that open a document, and the one that ends it."""
    tokenizer = encoder.tokenizer
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ConfigError(
            "The tokenizer has no end-of-text token to end documents with. "
            "Name one with +data.model_assets.tokenizer.eos_token=."
        )
    return encoder.start_ids, end


class PlaintextTransform(_Transform):
    """One document a record: the tokenizer's start token if it adds one, the text, and end-of-text, each once."""

    def __init__(self, tokenizer: Any, text_key: str | None = None) -> None:
        if text_key is not None and (not isinstance(text_key, str) or not text_key):
            raise ConfigError(
                f"data.text_key={text_key!r} must be a column's name; quote one that looks like a number."
            )
        self._encoder = Encoder(tokenizer)
        self._identity = IdentityDataTransform(tokenizer)
        self._start, self._end = _frame(self._encoder)
        self.tokenizer, self.text_key = tokenizer, text_key
        self.columns: list[str] | None = ["text", *_TOKEN_COLUMNS] if text_key in (None, "input_ids") else [text_key]

    def fingerprint(self) -> str:
        return fingerprint("text", TRANSFORM_VERSION, tokenizer_fingerprint(self.tokenizer), self.text_key, self._start)

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        return _in_two_stages(records, self._read, self._encode)

    def _read(self, record: Any) -> str | list[Sample]:
        check_record(record)
        column = find_column(record, self.text_key or "text")
        if _is_tokenised(record) and (self.text_key is None or column in (None, "input_ids")):
            return self._identity.read(record)
        if column is None:
            names = column_names(record)
            # A reader that was given `columns` may hand over `labels` alone, from a file that has more.
            if self.text_key is not None or len(names) != 1 or names[0].lower() in _TOKEN_COLUMNS:
                wanted = self.text_key or "text"
                raise RecordError(
                    f"it has no column {wanted}; {list_columns(record)}. Set data.text_key.{suggest(wanted, names)}"
                )
            column = names[0]
        text = record.get(column)
        if not isinstance(text, str):
            found = "null" if text is None else f"of type {type(text).__name__}"
            hint = " For conversations, use data=chat." if isinstance(text, list) else ""
            raise RecordError(f"its column {column} is {found}, not text.{hint}")
        check_unicode(text)
        return text if text and not text.isspace() else []

    def _encode(self, texts: list[str]) -> list[list[Sample]]:
        start, end = self._start, self._end
        samples: list[list[Sample]] = []
        for ids in self._encoder.encode(texts):
            if not ids:
                samples.append([])
                continue
            if start and ids[: len(start)] != start:
                ids = start + ids
            if ids[-1] != end:
                ids.append(end)
            samples.append([{"input_ids": np.fromiter(ids, np.int64, len(ids))}])
        return samples


class TextConversationTransform(_Transform):
    """One sample a conversation, with `labels` on the turns that `train_on` picks.

    A record that is left with no target gives no sample. `unrendered` counts, by kind, the conversations in which
    the template left data out.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: Any = None,
        *,
        train_on: str = "assistant",
        keys: Mapping[str, str] | None = None,
        on_unrendered: str = "warn",
        template_date: str = TEMPLATE_DATE,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("data.train_on", train_on, TRAIN_ON)
        check_choice("data.on_unrendered", on_unrendered, ("warn", "error"))
        self.tokenizer, self.train_on, self.on_unrendered = tokenizer, train_on, on_unrendered
        self.keys = check_keys(keys)
        # All of them: chat files are narrow, and an error must be able to list what is there.
        self.columns: list[str] | None = None
        self.unrendered: Counter[str] = Counter()
        self._encoder = Encoder(tokenizer)
        self._identity = IdentityDataTransform(tokenizer)
        self.template = None
        # Without a template, bare pairs and tokenised records still work, so the error waits for a conversation.
        if chat_template is not None or getattr(tokenizer, "chat_template", None):
            self.template = build_chat_template(chat_template, tokenizer, date=template_date, options=template_options)
            self.template.check(train_on)

    def fingerprint(self) -> str:
        template = self.template and self.template.fingerprint()
        options = [self.train_on, self.keys, self.on_unrendered]
        return fingerprint("chat", TRANSFORM_VERSION, tokenizer_fingerprint(self.tokenizer), template, options)

    def batch(self, records: Sequence[Any]) -> list[Outcome]:
        return _in_two_stages(records, self._read, self._encode)

    def _read(self, record: Any) -> Rendering | list[Sample]:
        check_record(record)
        if _is_tokenised(record):
            return self._identity.read(record)
        conversation = read_conversation(record, self.keys)
        if not conversation.messages:
            return []
        for number, message in enumerate(conversation.messages, 1):
            if not isinstance(message["content"], str) and any(part["type"] != "text" for part in message["content"]):
                raise RecordError(f"message {number} holds an image, a video or audio. Use data=omni.")
        if self.template is None and conversation.is_pair:
            rendering = self._join_pair(conversation)
        else:
            rendering = (self.template or build_chat_template(None, self.tokenizer)).render(conversation, self.train_on)
        if rendering.unrendered:
            self._report(rendering.unrendered)
        return rendering if rendering.spans else []

    def _join_pair(self, conversation: Conversation) -> Rendering:
        prompt, completion = (message["content"] for message in conversation.messages)
        check_unicode(prompt + completion)
        start_ids, end_id = _frame(self._encoder)
        start, end = ("".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in (start_ids, [end_id]))
        prompt, completion = start + prompt.removeprefix(start), completion.removesuffix(end)
        text = prompt + completion + end
        if self.train_on == "all":
            return Rendering(text, [(0, len(text))])
        return Rendering(text, [(len(prompt), len(text))] if completion.strip() else [])

    def _report(self, kinds: frozenset[str]) -> None:
        advice = "To keep all of it, set data.model_assets.chat_template to another template, such as chatml"
        if self.on_unrendered == "error":
            raise RecordError(
                f"the chat template leaves out its {' and '.join(sorted(kinds))}. {advice}. "
                "To train on the rest, set data.on_unrendered=warn."
            )
        self.unrendered.update(kinds)
        # At 1, 10, 100 and so on: the scale shows, and the log stays short.
        if any(str(self.unrendered[kind]).rstrip("0") == "1" for kind in kinds):
            counts = ", ".join(f"{kind} in {count:,}" for kind, count in sorted(self.unrendered.items()))
            logger.warning(
                f"The chat template leaves out data, which is not trained on "
                f"(conversations so far in this process: {counts}). {advice}."
            )

    def _encode(self, renderings: list[Rendering]) -> list[list[Sample]]:
        texts, spans, _ = zip(*renderings, strict=True)
        return [_masked_samples(ids, mask) for ids, mask in self._encoder.encode_spans(texts, spans)]


def build_text_transform(
    kind: str = "text", *, tokenizer: Any = None, chat_template: Any = None, text_key: str | None = None, **options: Any
) -> IdentityDataTransform | PlaintextTransform | TextConversationTransform:
    """The transform for `kind`. `options` are those of TextConversationTransform; another kind's are not used."""
    check_choice("data.kind", kind, ("text", "chat", "identity"))
    for name in options:
        check_choice("An option", name, ("train_on", "keys", "on_unrendered", "template_date", "template_options"))
    if kind == "identity":
        return IdentityDataTransform(tokenizer)
    if kind == "text":
        return PlaintextTransform(tokenizer, text_key)
    return TextConversationTransform(tokenizer, chat_template, **options)
