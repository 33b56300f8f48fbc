"""Finds out, by rendering made-up conversations, what input a chat template reads and how it lays out turns.

Templates disagree on whether content is a string or a list of parts, and arguments an object or a JSON string. Given
the other form, many print nothing, or Python's spelling of it. Probe conversations show which forms work.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import Conversation, Message
from hyper_parallel.data.text.conversation.names import WRITTEN_CALLS, WRITTEN_TOOLS
from hyper_parallel.data.text.conversation.parts import parse_written_calls, read_tools
from hyper_parallel.data.text.template_marks import ARGUMENT, CALL, CONTENT, REASONING, TAG, MessageSpan

# The texts of probe messages. They are digits, because a template may change the case of letters.
SYSTEM, ASKED, ANSWERED, REASONED, NAME, VALUE, RESULT, AGAIN, TOOL = (f"73910{n}46285" for n in range(9))
# Mistral's templates insist on nine characters.
_CALL_ID = "probecall"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _SCHEMA}}]


# Texts are compared in these units, so that `<think>` and `</think>` share nothing.
_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_OF_CALLS = (CALL, ARGUMENT)
ADVICE = "Set data.model_assets.chat_template to another template, or data.train_on=all."


def _message(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _tool_call(arguments: Any = None) -> Message:
    function = {"name": NAME, "arguments": arguments or {"key": VALUE}}
    return _message("assistant", "", tool_calls=[{"id": _CALL_ID, "type": "function", "function": function}])


def _tool_result() -> Message:
    return _message("tool", RESULT, tool_call_id=_CALL_ID, name=NAME)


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
        self._learn_content("system", lambda content: [_message("system", content), _message("user", ASKED)])
        self._learn_calls()
        self._learn_content(
            "tool", lambda content: [_message("user", ASKED), _tool_call(), _tool_result() | {"content": content}]
        )
        questions = [_message("system", SYSTEM), _message("user", ASKED)], [_message("user", ASKED)]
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
        """Render made-up messages. The result is empty if the template refuses them."""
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
        """The conversation's tools, or else those that a message holds under a key which this template ignores."""
        for message in () if conversation.tools else conversation.messages:
            for key in WRITTEN_TOOLS:
                if message.get(key) and not self._prints(message["role"], key):
                    with suppress(RecordError):
                        return read_tools(message[key])
        return conversation.tools

    def _prints(self, role: str, key: str) -> bool:
        """Whether the template prints this key of a message with this role."""
        if (role, key) not in self._printed:
            messages = [
                *[_message("system", SYSTEM)] * (role == "system"),
                _message("user", ASKED),
                _message("assistant", ANSWERED),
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
        pair = [_message("user", ASKED), _message("assistant", ANSWERED)]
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
        self._learn_content("user", lambda content: [_message("user", content), pair[1]])
        self._learn_content("assistant", lambda content: [pair[0], _message("assistant", content)])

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
        question, arguments = _message("user", ASKED), {"key": VALUE}
        encoded = json.dumps(arguments)
        as_object, as_string = (self.probe([question, _tool_call(form)]) for form in (arguments, encoded))
        if NAME not in as_object + as_string:
            return
        if encoded in as_string and (VALUE not in as_object or str(arguments) in as_object):
            self._object_arguments = False
        else:
            self._object_arguments = VALUE in as_object
            self._string_arguments = VALUE in as_object and as_string == as_object
        with_content = self.probe([question, _tool_call()])
        self._needs_content = False
        without = self.probe([question, _tool_call()], contentless=frozenset([1]))
        self._needs_content = VALUE not in without or without.partition(VALUE)[2] != with_content.partition(VALUE)[2]


def _shared_start(*texts: str) -> str:
    columns = zip(*map(_UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in takewhile(lambda units: len(set(units)) == 1, columns))


def _between(text: str, first: str, *ends: str) -> str | None:
    """The text after `first`, up to the nearest of `ends` or, with no `ends`, to its end. None if not found."""
    _, found, rest = text.partition(first)
    places = [rest.index(end) for end in ends if end in rest]
    return rest[: min(places, default=len(rest))] if found and (places or not ends) else None


def _last_tag(text: str) -> str:
    match = re.search(rf"({TAG})\s*$", text)
    return match[1] if match else ""


def _first_tag(text: str) -> str:
    match = re.match(rf"\s*({TAG})", text)
    return match[1] if match else ""


class TurnLayout:
    """The assistant's `header`, and the `stops` that can end its turn. `last_stop` ends a last answer.

    Unless it `closes_last_turn`, the template writes no stop there, nor the `call_stop` that would follow a last call.

    A turn's target starts after the header, and after the rest of the generation prompt if that follows, since the
    model is given it. It runs through the first stop after the turn's data.
    """

    def __init__(self, template: ProbedTemplate) -> None:
        question, answer, again = _message("user", ASKED), _message("assistant", ANSWERED), _message("user", AGAIN)
        last, earlier = (
            template.probe([question, answer]),
            template.probe([question, answer, again, _message("assistant", ".")]),
        )
        called, returned = (
            template.probe([question, _tool_call()]),
            template.probe([question, _tool_call(), _tool_result(), answer]),
        )
        reasoned = template.probe([question, answer | {"reasoning_content": REASONED, "thinking": REASONED}])
        user_closing = _between(template.probe([question]), ASKED) or ""
        prompt = _between(template.probe([question], prompt=True), ASKED) or ""

        leads = [_between(text, ASKED, ANSWERED, REASONED, NAME, VALUE) for text in (last, earlier, reasoned, called)]
        if leads[0] is None:
            raise ConfigError(f"The chat template puts an answer before its question. {ADVICE}")
        opening = _shared_start(*(lead for lead in leads if lead is not None))
        if opening.startswith(prompt) and _shared_start(prompt, user_closing) != prompt:
            opening = prompt
        # A space before the answer belongs to its first token.
        self._opening = opening = opening.rstrip(" ")
        self._prefill = prompt[len(opening) :].rstrip(" ") if prompt.startswith(opening) else ""
        closing_last, closing_earlier = _between(last, ANSWERED) or "", _between(earlier, ANSWERED, AGAIN)
        self.header = opening[len(_shared_start(opening, user_closing)) :].lstrip()
        if not self.header:
            # The template always prompts, so the user's closing holds the header, perhaps after an end-of-turn tag.
            self.header = opening.lstrip().removeprefix(_first_tag(_shared_start(opening, closing_last))).lstrip()
        if not self.header:
            raise ConfigError(f"The chat template puts nothing but white space before an answer. {ADVICE}")

        # Some turns go on after a tool's result with no new header.
        after_result = _between(returned, RESULT, ANSWERED) or ""
        self._after_tool = "" if self.header in after_result else _last_tag(after_result)
        closing_last = self._without_prompt(closing_last)
        after_call = self._without_prompt(_between(called, VALUE) or "")
        self.closes_last_turn, self.call_stop = bool(closing_last), ""
        if self.closes_last_turn:
            stops = self._learn_stops(closing_last, closing_earlier, self._without_prompt(user_closing), after_call)
        else:
            # The model ends its turn by writing the token that opens the next.
            before_result = (_between(returned, VALUE, RESULT) or "").removeprefix(after_call)
            self.call_stop = _first_tag(before_result) if after_call else ""
            stops = [_first_tag(closing_earlier or ""), self.call_stop]
        self.last_stop = tag if (tag := _last_tag(closing_last)) and tag in stops else stops[0]
        self.stops = sorted(set(stops) - {""}, key=lambda stop: (-len(stop), stop))
        # In gpt-oss, the stop of earlier turns also stands between reasoning and answer, where generation must go on.
        self.final_stops = [stop for stop in self.stops if stop not in (_between(reasoned, REASONED, ANSWERED) or "")]
        self._stop = re.compile("|".join(map(re.escape, self.stops)) or "(?!)")

    def _without_prompt(self, closing: str) -> str:
        """Some templates end in a generation prompt whether or not one was asked for."""
        return closing.rstrip().removesuffix((self.header + self._prefill).rstrip()).rstrip()

    @staticmethod
    def _learn_stops(last: str, earlier: str | None, user_closing: str, after_call: str) -> list[str]:
        closings = [last]
        if earlier is not None:
            # Before a user's turn, the closing is what it shares with a last turn's, or else with a user's.
            shared = _shared_start(earlier, last).strip()
            closings = [shared] if shared else [last, _shared_start(earlier, user_closing).strip()]
        stops = [_last_tag(closing) or closing.strip() for closing in closings]
        if not any(stop and stop in after_call for stop in stops):
            stops.append(_last_tag(after_call))
        return stops

    def spans(
        self, text: str, pieces: Sequence[MessageSpan], messages: Sequence[Message]
    ) -> list[tuple[int, int, int]]:
        """The start, the stop and the message index of every span of text that the assistant wrote."""
        spans = []
        floor, before, at, count = 0, -1, 0, len(pieces)
        while at < count:
            first = last = pieces[at]
            index = first.message
            at += 1
            if messages[index]["role"] != "assistant":
                floor, before = first.stop, index
                continue
            while at < count and pieces[at].message == index and not self._pauses_for_tool(text, last, pieces[at]):
                last = pieces[at]
                at += 1
            start = self._find_start(text, floor, first, before, messages)
            floor, before = self._find_stop(text, last, pieces[at] if at < count else None, messages), index
            spans.append((start, floor, index))
        return spans

    def _pauses_for_tool(self, text: str, piece: MessageSpan, following: MessageSpan) -> bool:
        """Whether the turn stops for a tool's result between a call and the same message's content."""
        is_call = piece.kind in _OF_CALLS and following.kind == CONTENT
        return is_call and self._stop.search(text, piece.stop, following.start) is not None

    def _find_start(self, text: str, floor: int, first: MessageSpan, before: int, messages: Sequence[Message]) -> int:
        """Where an answer's target starts. The data of the previous message, `before`, ends at `floor`."""
        index, header = first.message, self.header
        # The content itself may supply the end of a header, such as `<think>`.
        if (place := text.rfind(header, floor, first.start + len(header) - 1)) >= 0:
            start = min(place + len(header), first.start)
        elif self._after_tool and (place := text.rfind(self._after_tool, floor, first.start)) >= 0:
            start = place + len(self._after_tool)
        elif before >= 0 and _follows_answer(text, floor, before, first, messages):
            start = floor
        else:
            start = None
        # Past a stop, what was found would be the header of an empty turn.
        if start is None or (start < first.start and self._stop.search(text, start, first.start)):
            raise RecordError(f"the chat template renders message {index + 1} without the assistant's header. {ADVICE}")
        if before == index - 1 >= 0 and (earliest := text.find(header, floor, max(place, 0))) >= 0:
            # A turn of several parts repeats its header, and the first part may be empty.
            opens = text[floor : earliest + len(header)].strip() == self._opening.strip()
            if opens and header.strip() not in str(messages[before].get("content")):
                start = earliest + len(header)
        return start + len(self._prefill) if text.startswith(self._prefill, start, first.start) else start

    def _find_stop(
        self, text: str, last: MessageSpan, following: MessageSpan | None, messages: Sequence[Message]
    ) -> int:
        ceiling = len(text) if following is None else following.start
        found = self._stop.search(text, last.stop, ceiling)
        header = text.find(self.header, last.stop, found.start() if found else ceiling)
        # Only reasoning is followed by another header inside its turn.
        if found and (header < 0 or last.kind == REASONING):
            return found.end()
        goes_on = (
            following is not None
            and messages[following.message]["role"] == "assistant"
            and _follows_answer(text, last.stop, last.message, following, messages)
        )
        if last.kind not in _OF_CALLS:
            if goes_on or not self.closes_last_turn or text.endswith(tuple(self.stops), 0, last.stop):
                return last.stop
        elif goes_on or (last.message == len(messages) - 1 and not self.closes_last_turn):
            return last.stop + len(text[last.stop : ceiling if header < 0 else header].rstrip())
        raise RecordError(f"the chat template renders message {last.message + 1} without an end of turn. {ADVICE}")


def _follows_answer(text: str, floor: int, before: int, piece: MessageSpan, messages: Sequence[Message]) -> bool:
    """Whether `piece` directly follows the answer `before`, which ends at `floor`, with no other turn between."""
    is_next = piece.message == before + 1 or not text[floor : piece.start].strip()
    return is_next and messages[before]["role"] == "assistant"
