"""Running one Jinja template, with messages in the forms that it reads.

Templates disagree on whether content is a string or a list of parts, and arguments an object or a JSON string. Given
the other form, many print nothing, or Python's spelling of it. Probe conversations show which forms work.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import Conversation, Message
from hyper_parallel.data.text.conversation.names import WRITTEN_CALLS, WRITTEN_TOOLS
from hyper_parallel.data.text.conversation.tools import parse_written_calls, read_tools

# Digits, because a template may change the case of letters.
SYSTEM, ASKED, ANSWERED, REASONED, NAME, VALUE, RESULT, AGAIN, TOOL = (f"73910{n}46285" for n in range(9))
# Mistral's templates insist on nine characters.
_CALL_ID = "probecall"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _SCHEMA}}]


def says(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calls(arguments: Any = None) -> Message:
    function = {"name": NAME, "arguments": arguments or {"key": VALUE}}
    return says("assistant", "", tool_calls=[{"id": _CALL_ID, "type": "function", "function": function}])


def returns() -> Message:
    return says("tool", RESULT, tool_call_id=_CALL_ID, name=NAME)


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_parsed_calls(message: Message) -> Message:
    """Calls that cannot be parsed stay as they are, and are reported as left out."""
    parsed = message.get("tool_calls") or parse_written_calls(message[WRITTEN_CALLS])
    if not parsed:
        return message
    return {key: value for key, value in message.items() if key != WRITTEN_CALLS} | {"tool_calls": parsed}


class Dialect:
    """A template's source, its variables, and the forms that it was found to read."""

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._source, self._variables = tokenizer, source, dict(variables)
        self._no_strings: set[str] = set()
        self._no_lists: set[str] = set()
        self._object_arguments = self._string_arguments = True
        self._needs_content = True
        self._printed: dict[tuple[str, str], bool] = {}
        self._quoted = set(re.findall(r"['\"](\w+)(?=['\"])", source))
        self._learn_turns()
        self._learn_content("system", lambda content: [says("system", content), says("user", ASKED)])
        self._learn_calls()
        self._learn_content("tool", lambda content: [says("user", ASKED), calls(), returns() | {"content": content}])
        questions = [says("system", SYSTEM), says("user", ASKED)], [says("user", ASKED)]
        self.renders_tools = any(TOOL in self.probe(messages, _TOOLS) for messages in questions)

    def apply(
        self,
        messages: list[Message],
        tools: Any = None,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The tokenizer's own rendering."""
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **{**self._variables, **(variables or {})},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RecordError(f"the chat template fails on it ({str(error).strip()[:300]}).") from None

    def probe(self, messages: list[Message], tools: Any = None, prompt: bool = False, **fields: Any) -> str:
        """The rendering of made-up messages, or nothing where the template refuses them."""
        try:
            return self.apply(self.adapt(Conversation(messages, **fields)), tools, prompt)
        except RecordError:
            return ""

    def adapt(self, conversation: Conversation) -> list[Message]:
        """The messages, changed only where the template could not read them as they are."""
        messages = []
        for index, message in enumerate(conversation.messages):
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
        """Its own, or else those that a message holds where this template does not look."""
        for message in () if conversation.tools else conversation.messages:
            for key in WRITTEN_TOOLS:
                if message.get(key) and not self._prints(message["role"], key):
                    with suppress(RecordError):
                        return read_tools(message[key])
        return conversation.tools

    def _prints(self, role: str, key: str) -> bool:
        """Whether it prints that key of a message."""
        if (role, key) not in self._printed:
            messages = [
                *[says("system", SYSTEM)] * (role == "system"),
                says("user", ASKED),
                says("assistant", ANSWERED),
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
        pair = [says("user", ASKED), says("assistant", ANSWERED)]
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
        self._learn_content("user", lambda content: [says("user", content), pair[1]])
        self._learn_content("assistant", lambda content: [pair[0], says("assistant", content)])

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
        question, arguments = says("user", ASKED), {"key": VALUE}
        encoded = json.dumps(arguments)
        as_object, as_string = (self.probe([question, calls(form)]) for form in (arguments, encoded))
        if NAME not in as_object + as_string:
            return
        if encoded in as_string and (VALUE not in as_object or str(arguments) in as_object):
            self._object_arguments = False
        else:
            self._object_arguments = VALUE in as_object
            self._string_arguments = VALUE in as_object and as_string == as_object
        with_content = self.probe([question, calls()])
        self._needs_content = False
        without = self.probe([question, calls()], contentless=frozenset([1]))
        self._needs_content = VALUE not in without or without.partition(VALUE)[2] != with_content.partition(VALUE)[2]
