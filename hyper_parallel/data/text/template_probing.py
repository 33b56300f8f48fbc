"""Finds out, by rendering made-up conversations, what input a chat template reads.

Templates disagree on whether content is a string or a list of parts, and arguments an object or a JSON string. Given
the other form, many print nothing, or Python's spelling of it. Probe conversations show which forms work.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import Conversation, Message
from hyper_parallel.data.text.conversation.names import WRITTEN_CALLS, WRITTEN_TOOLS
from hyper_parallel.data.text.conversation.parts import parse_written_calls, read_tools

# The texts of probe messages. They are digits, because a template may change the case of letters.
SYSTEM, ASKED, ANSWERED, REASONED, NAME, VALUE, RESULT, AGAIN, TOOL = (f"73910{n}46285" for n in range(9))
# Mistral's templates insist on nine characters.
_CALL_ID = "probecall"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _SCHEMA}}]
# What some models write around their reasoning, although their templates cut that out of an answer.
_FRAMES = (("<|channel>", "thought\n", "\n<channel|>"), ("<think>", "\n", "\n</think>\n\n"))
# These stand for such a frame in a message, and are replaced once the template has passed them on.
FRAME_MARKS = f"<{REASONED}>", f"</{REASONED}>"


def probe_message(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def probe_call(arguments: Any = None, identity: str | None = _CALL_ID, number: int = 0) -> Message:
    call = {"type": "function", "function": {"name": NAME + "x" * number, "arguments": arguments or {"key": VALUE}}}
    return probe_message("assistant", "", tool_calls=[{"id": identity, **call} if identity else call])


def probe_result(identity: str | None = _CALL_ID, number: int = 0) -> Message:
    return probe_message("tool", RESULT, **({"tool_call_id": identity} if identity else {}), name=NAME + "x" * number)


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_parsed_calls(message: Message) -> Message:
    """Calls that cannot be parsed stay as they are, and are reported as left out."""
    parsed = message.get("tool_calls") or parse_written_calls(message[WRITTEN_CALLS])
    if not parsed:
        return message
    return {key: value for key, value in message.items() if key != WRITTEN_CALLS} | {"tool_calls": parsed}


class ProbedTemplate:
    """A Jinja template with its variables, and the forms of content and arguments that it was found to read."""

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._source, self._variables = tokenizer, source, dict(variables)
        self._no_strings: set[str] = set()
        self._no_lists: set[str] = set()
        self._object_arguments = self._string_arguments = True
        self._needs_content = True
        self._printed: dict[tuple[str, str], bool] = {}
        self._quoted = set(re.findall(r"['\"](\w+)(?=['\"])", source))
        self._learn_turns()
        self._learn_content("system", lambda content: [probe_message("system", content), probe_message("user", ASKED)])
        self._learn_calls()
        self._learn_content(
            "tool", lambda content: [probe_message("user", ASKED), probe_call(), probe_result() | {"content": content}]
        )
        questions = [probe_message("system", SYSTEM), probe_message("user", ASKED)], [probe_message("user", ASKED)]
        self.renders_tools = any(TOOL in self.probe(messages, _TOOLS) for messages in questions)

    def apply(
        self,
        messages: list[Message],
        tools: Any = None,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render messages with the tokenizer's `apply_chat_template`. Any failure is a `RecordError`."""
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **{**self._variables, **(variables or {})},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RecordError(f"the chat template fails on it ({str(error).strip()[:300]}).") from None
        if FRAME_MARKS[0] in text and self.reasoning_frame:
            text = text.replace(FRAME_MARKS[0], self.reasoning_frame[0]).replace(
                FRAME_MARKS[1], self.reasoning_frame[1]
            )
        return text

    @cached_property
    def reasoning_frame(self) -> tuple[str, str] | None:
        """What the model writes before and after its reasoning, if the template shows that it reasons."""
        plain = self.probe([probe_message("user", ASKED), probe_message("assistant", ANSWERED)]).partition(ASKED)[2]
        frames = (each for each in _FRAMES if each[0] in self._source and each[2].strip() not in plain)
        return next((("" if tag in plain else tag + after, closing) for tag, after, closing in frames), None)

    def probe(self, messages: list[Message], tools: Any = None, prompt: bool = False, **fields: Any) -> str:
        """Render made-up messages. The result is empty if the template refuses them."""
        try:
            return self.apply(self.adapt(Conversation(messages, **fields)), tools, prompt)
        except RecordError:
            return ""

    def adapt(self, conversation: Conversation) -> list[Message]:
        """The messages, changed only where the template could not read them as they are."""
        messages: list[Message] = []
        takes_strings = not self._no_strings and not conversation.own_roles
        for index, message in enumerate(conversation.messages):
            if takes_strings and len(message) == 2 and type(message["content"]) is str:
                messages.append(message)
                continue
            content, role = message["content"], message["role"]
            if isinstance(content, str):
                if role in self._no_strings:
                    message = message | {"content": _parts(content)}
            elif role in self._no_lists:
                if any(part["type"] != "text" for part in content):
                    raise RecordError(f"message {index + 1} holds media, and the chat template takes only text there.")
                message = message | {"content": "".join(part["text"] for part in content)}
            if conversation.own_roles and conversation.own_roles.get(index) in self._quoted:
                message = message | {"role": conversation.own_roles[index]}
            if WRITTEN_CALLS in message and role == "assistant" and not self._prints(role, WRITTEN_CALLS):
                message = _with_parsed_calls(message)
            if "tool_calls" in message:
                message = message | {"tool_calls": [self._adapt_call(call, index) for call in message["tool_calls"]]}
                if index in conversation.contentless and not self._needs_content:
                    del message["content"]
            messages.append(message)
        return messages

    def tools_of(self, conversation: Conversation) -> list[dict[str, Any]] | None:
        """The conversation's tools, or else those that a message holds under a key which this template ignores."""
        for message in () if conversation.tools else [each for each in conversation.messages if len(each) > 2]:
            for key in WRITTEN_TOOLS:
                if message.get(key) and not self._prints(message["role"], key):
                    with suppress(RecordError):
                        return read_tools(message[key])
        return conversation.tools

    def _prints(self, role: str, key: str) -> bool:
        """Whether the template prints this key of a message with this role."""
        if (role, key) not in self._printed:
            messages = [
                *[probe_message("system", SYSTEM)] * (role == "system"),
                probe_message("user", ASKED),
                probe_message("assistant", ANSWERED),
            ]
            texts = []
            for value in (TOOL, _TOOLS):
                with suppress(RecordError):
                    texts.append(
                        self.apply([each | {key: value} if each["role"] == role else each for each in messages])
                    )
            self._printed[role, key] = TOOL in "".join(texts)
        return self._printed[role, key]

    def _adapt_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self._string_arguments if isinstance(arguments, str) else self._object_arguments:
            return call
        if not (self._string_arguments or self._object_arguments):
            raise RecordError(f"message {index + 1} has a tool call, and the chat template leaves out its arguments.")
        try:
            if self._string_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
            elif not isinstance(arguments := json.loads(arguments), dict):
                raise ValueError(f"they are of type {type(arguments).__name__}")
        except (TypeError, ValueError, RecursionError) as error:
            raise RecordError(f"message {index + 1} has tool arguments that are not a JSON object ({error}).") from None
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _learn_turns(self) -> None:
        pair = [probe_message("user", ASKED), probe_message("assistant", ANSWERED)]
        for no_strings in (set(), {"user"}, {"user", "assistant"}):
            self._no_strings = no_strings
            text = self.probe(pair)
            if ASKED in text and ANSWERED in text:
                break
        else:
            try:
                cause = f"it gives {self.apply(pair)[:200]!r}."
            except RecordError as error:
                cause = str(error).replace("the chat template fails on it", "it fails")
            raise ConfigError(
                f"The chat template cannot render a question and its answer: {cause} "
                "Set data.model_assets.chat_template to another."
            )
        self._learn_content("user", lambda content: [probe_message("user", content), pair[1]])
        self._learn_content("assistant", lambda content: [pair[0], probe_message("assistant", content)])

    def _learn_content(self, role: str, around: Callable[[Any], list[Message]]) -> None:
        self._no_strings.discard(role)
        strings_work = AGAIN in self.probe(around(AGAIN))
        text = self.probe(around(_parts(AGAIN, SYSTEM)))
        printed_as_data = "'text'" in text or '"text"' in text
        if not strings_work and AGAIN in text and not printed_as_data:
            self._no_strings.add(role)
        elif AGAIN not in text or SYSTEM not in text or printed_as_data:
            self._no_lists.add(role)

    def _learn_calls(self) -> None:
        question, arguments = probe_message("user", ASKED), {"key": VALUE}
        encoded = json.dumps(arguments)
        as_object, as_string = (self.probe([question, probe_call(form)]) for form in (arguments, encoded))
        if NAME not in as_object + as_string:
            return
        if encoded in as_string and (VALUE not in as_object or str(arguments) in as_object):
            self._object_arguments = False
        else:
            self._object_arguments = VALUE in as_object
            self._string_arguments = VALUE in as_object and as_string == as_object
        with_content = self.probe([question, probe_call()])
        self._needs_content = False
        without = self.probe([question, probe_call()], contentless=frozenset([1]))
        self._needs_content = VALUE not in without or without.partition(VALUE)[2] != with_content.partition(VALUE)[2]
