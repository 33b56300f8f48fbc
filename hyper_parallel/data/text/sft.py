"""Reads the records of TRL's `SFTTrainer` into the ids and targets that it would train on. TRL is not imported."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.errors import RecordError, UndecidedRecordError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.online.record_values import check_record, dig, list_columns, structure_of
from hyper_parallel.data.record_warnings import lost_data
from hyper_parallel.data.text.build_tokenizer import tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import TEMPLATE_DATE, ChatTemplate, with_date
from hyper_parallel.data.text.conversation import Message, read_conversation
from hyper_parallel.data.text.conversation.form import content_text
from hyper_parallel.data.text.tokenised import is_tokenised, masked_samples, read_tokenised
from hyper_parallel.data.vocabulary import is_processor

# Raise it when a record would give other ids or labels, so that no old cache is served.
SFT_VERSION = 1
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def is_prompt_completion(record: Mapping[str, Any]) -> bool:
    return "prompt" in record and "completion" in record


def _chat_columns(record: Mapping[str, Any]) -> tuple[str, ...]:
    if is_prompt_completion(record):
        return "prompt", "completion"
    return ("messages" if "messages" in record else "conversations",)


def is_conversational(record: Mapping[str, Any]) -> bool:
    return any(isinstance(record.get(name), list) for name in _chat_columns(record))


def has_media_parts(record: Mapping[str, Any]) -> bool:
    """Whether a message's content holds an image, a video or audio."""
    columns = (record[name] for name in _chat_columns(record) if isinstance(record.get(name), list))
    contents = (message.get("content") for column in columns for message in column if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, Mapping))
    return any(str(part.get("type")).startswith(("image", "video", "audio", "input_audio")) for part in parts)


class SftTransform:
    """One sample a record of `messages`, of a `prompt` and a `completion`, of text, or of `input_ids`.

    `processing_class` is a tokenizer or a processor. The other arguments are the options of `SFTConfig`, and:

    is_chat: whether the records are conversations, which need the chat template.
    training_template: a template with generation tags, which stands for the tokenizer's under `assistant_only_loss`.
        Where neither has those tags, the assistant's turns are found as under `data=chat`.

    Unlike TRL, it gives templates a fixed date, reads ShareGPT's `human` and `gpt` as the user and the assistant, and
    fits a trace to the template where that would misread it. It refuses a conversation of which the template leaves a
    part out, or that flags an answer as not to be trained on.
    """

    def __init__(
        self,
        processing_class: Any,
        *,
        is_chat: bool,
        dataset_text_field: str = "text",
        completion_only_loss: bool = False,
        assistant_only_loss: bool = False,
        training_template: str | None = None,
    ) -> None:
        self._processing_class, self._text_field = processing_class, dataset_text_field
        self._completion_only, self._assistant_only = completion_only_loss, assistant_only_loss
        self._tokenizer = processing_class.tokenizer if is_processor(processing_class) else processing_class
        self._id_limit = len(self._tokenizer)
        self.template = ChatTemplate(processing_class) if is_chat else None
        sources: Any = training_template or (self.template.source if self.template else {})
        day = datetime.date.fromisoformat(TEMPLATE_DATE)
        self._sources = {
            name: with_date(source, day)
            for name, source in (sources if isinstance(sources, Mapping) else {"default": sources}).items()
        }

    def fingerprint(self) -> str:
        options = self._text_field, self._completion_only, self._assistant_only, self._sources
        tokenizer = tokenizer_fingerprint(self._tokenizer), self._tokenizer.special_tokens_map
        return fingerprint("sft", SFT_VERSION, *tokenizer, is_processor(self._processing_class), *options)

    def __call__(self, record: Any) -> list[Sample]:
        check_record(record)
        if is_tokenised(record):
            masks = ["assistant_masks", *["completion_mask"] * self._completion_only]
            names = ["input_ids", "attention_mask", "seq_lengths", *(["labels"] if "labels" in record else masks)]
            return read_tokenised({name: record[name] for name in names if name in record}, self._id_limit, set())
        ids, prompt, mask = self._read_chat(record) if is_conversational(record) else self._read_text(record)
        if prompt is not None and self._completion_only:
            # The completion begins where the ids of the prompt alone end, or first differ.
            shared = min(len(prompt), len(ids))
            mask[: np.append(prompt[:shared] != ids[:shared], True).argmax()] = False
        return masked_samples(ids, mask)

    def _read_text(self, record: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """The ids, those of the prompt alone if there is one, and which ids may be targets."""
        names = ("prompt", "completion") if is_prompt_completion(record) else (self._text_field,)
        for name in names:
            if not isinstance(record.get(name), str):
                raise UndecidedRecordError(
                    f"it has no messages, and no text in {name}; {list_columns(record)}. Set dataset_text_field or "
                    "formatting_func, or pass a loader= of data=chat, which reads more formats."
                )
        *prompt, text = (record[name] for name in names)
        end = self._tokenizer.eos_token or ""
        ids = np.array(self._tokenizer("".join([*prompt, text.removesuffix(end), end]))["input_ids"], np.int64)
        return ids, np.array(self._tokenizer(prompt[0])["input_ids"]) if prompt else None, np.ones(len(ids), bool)

    def _read_chat(self, record: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """The same as `_read_text`, for a conversation."""
        names = _chat_columns(record)
        if self.template is None or not all(isinstance(record.get(name), list) for name in names):
            raise RecordError("it mixes texts and lists of messages, with the first record or within itself.")
        if has_media_parts(record):
            raise UndecidedRecordError(
                "it holds an image, a video or audio, and the first record has none. Give every record an images "
                "column, which may be empty, and pass the model's processor as processing_class."
            )
        messages = [message for name in names for message in record[name]]
        tools, options = structure_of(record.get("tools")) or None, record.get("chat_template_kwargs") or {}
        chat = {"messages": messages, "tools": tools, "chat_template_kwargs": options}
        prompt = messages[: len(record["prompt"])] if is_prompt_completion(record) and self._completion_only else []
        has_other_keys = any(isinstance(message, Mapping) and len(message) > 2 for message in messages)
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            messages = read_conversation(chat).messages
            prompt = messages[: len(prompt)]
        if tools or has_other_keys or not all(map(_is_plain, messages)):
            messages, prompt = _checked(self.template, chat, messages, prompt)
        source = self._sources.get("tool_use" if tools else "default", self._sources["default"])
        options = {"chat_template": source, "tools": tools, **options}
        if self._assistant_only and not _GENERATION_TAG.search(source):
            ids, mask = self.template.encode(read_conversation(chat))
        else:
            encoded = self._apply(messages, return_assistant_tokens_mask=self._assistant_only, **options)
            ids = encoded["input_ids"]
            mask = encoded["assistant_masks"] > 0 if self._assistant_only else np.ones(len(ids), bool)
        if not prompt:
            return ids, None, mask
        return ids, self._apply(prompt, add_generation_prompt=True, **options)["input_ids"], mask

    def _apply(self, messages: list[Any], **options: Any) -> dict[str, np.ndarray]:
        if is_processor(self._processing_class):  # its template reads a message's content as a list of parts
            messages = [
                {**each, "content": [{"type": "text", "text": text}]}
                if isinstance(text := each.get("content"), str)
                else each
                for each in messages
            ]
        try:
            encoded = self._processing_class.apply_chat_template(messages, tokenize=True, return_dict=True, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise RecordError(f"the chat template fails on it: {error}") from error
        return {name: np.ravel(encoded[name]) for name in ("input_ids", "assistant_masks") if name in encoded}


def _is_plain(message: Message) -> bool:
    return len(message) == 2 and message["role"] in ("user", "assistant") and isinstance(message.get("content"), str)


def _checked(
    template: ChatTemplate, chat: Mapping[str, Any], messages: list[Message], prompt: list[Message]
) -> tuple[list[Message], list[Message]]:
    """The messages, and those of their untrained prompt, in a form that the template renders rightly."""
    try:
        conversation = read_conversation(chat)
        lost = lost_data(template.render(conversation, "all").unrendered, "refuse", set())
        asked = read_conversation({**chat, "messages": prompt}) if prompt else None
    except RecordError:  # roles and parts that only the template knows cannot be checked
        return messages, prompt
    if lost:
        raise UndecidedRecordError(
            f"the chat template leaves out its {' and '.join(sorted(lost))}. Set chat_template_path to a template that "
            "prints them. To train on the rest, remove them, or pass a loader= with data.on_unrendered=warn."
        )
    start = len(asked.messages) if asked else 0
    if any(at >= start and conversation.messages[at]["role"] == "assistant" for at in conversation.untrained):
        raise UndecidedRecordError(
            "it flags an answer as not to be trained on, which SFTConfig cannot honour. Pass a loader= of data=chat, "
            "which does, or remove the flag."
        )
    fitted = template.fitted_messages(conversation)
    if len(fitted) == len(messages) and all(map(_says_the_same, messages, fitted)):
        return messages, prompt
    return fitted, template.fitted_messages(asked) if asked else []


def _says_the_same(given: Message, fitted: Message) -> bool:
    """Whether a message has the calls or the result that belong in its place, with its arguments decoded."""
    if fitted["role"] == "tool":
        return not isinstance(given.get("content"), str) or given["content"] == content_text(fitted)
    calls, right = (each.get("tool_calls") or [] for each in (given, fitted))
    return len(calls) == len(right) and not any(isinstance(dig(each, "function.arguments"), str) for each in calls)
