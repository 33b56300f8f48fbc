"""Where each message's data lies in a rendered conversation.

Searching the text for a message would find an answer inside the question that it repeats. Instead the conversation is
rendered a second time with numbered marks around its data. If taking the marks out gives the true text, their places
are exact.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from hyper_parallel.data.record_warnings import EARLIER_REASONING
from hyper_parallel.data.text.conversation import REASONING_KEYS, Message
from hyper_parallel.data.text.conversation.names import ROLES, WRITTEN_CALLS

CONTENT, REASONING, CALL, ARGUMENT = range(4)
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"

EARLIER_PREAMBLES = "the text beside earlier calls (data.train_on=each_turn may keep it)"
_LOSSES = {"system": "system messages", "user": "user messages", "assistant": "answers", "tool": "tool results"}


class MessageSpan(NamedTuple):
    """The characters of a rendered text that came from one message. `kind` is CONTENT, REASONING, CALL or ARGUMENT."""

    start: int
    stop: int
    message: int
    kind: int


def tag_pattern(source: str, more: Iterable[str]) -> re.Pattern[str]:
    """The strings that a template may look for in content, such as `</think>` or `/no_think`, and `more`."""
    tags = {*re.findall(TAG, source), *re.findall(r"(?<=['\"])/\w+(?=['\"])", source), *more} - {""}
    return re.compile("(" + ("|".join(map(re.escape, sorted(tags, key=lambda tag: (-len(tag), tag)))) or "(?!)") + ")")


class MarkedMessages:
    """A copy of some messages with numbered marks around their data. `text` is their rendering without marks."""

    def __init__(self, messages: list[Message], text: str, tags: re.Pattern[str]) -> None:
        # Punctuation and digits pass through JSON, Python's repr and changes of case as they are.
        self._fence = "~^"
        if self._fence in text:
            taken = set(re.findall(r"~(\d+)\^", text))
            self._fence = next(f"~{number}^" for number in range(len(taken) + 1) if str(number) not in taken)
        self._text, self._tags = text, tags
        # For each marked stretch, its message and kind; and the tags that were left before and after it.
        self._owners: list[tuple[int, int]] = []
        self._edges: dict[int, tuple[str, str]] = {}
        self.messages = [self._mark_message(message, index) for index, message in enumerate(messages)]

    def locate(self, marked_text: str) -> tuple[list[MessageSpan] | None, frozenset[str]]:
        """Return the spans in text order (None if marking changed the text), and the kinds of data left out."""
        parts = marked_text.split(self._fence)
        plain, numbers = parts[::2], parts[1::2]
        missing = set(map(str, range(len(self._owners)))).symmetric_difference(numbers)
        if missing and not all(number.isdecimal() and int(number) < len(self._owners) for number in missing):
            return None, frozenset()
        lost = self._name_losses(map(int, missing)) if missing else frozenset()
        places = list(accumulate(map(len, plain)))
        if "".join(plain) != self._text or numbers[::2] != numbers[1::2]:
            return None, lost
        pieces, named = [], set()
        for number, start, stop in zip(map(int, numbers[::2]), places[::2], places[1::2], strict=False):
            message, kind = self._owners[number]
            if kind == CALL:
                # Some templates repeat a function's name in the header of its result.
                if number in named:
                    continue
                named.add(number)
            if number in self._edges:
                before, after = self._edges[number]
                start -= len(before) if self._text.endswith(before, 0, start) else 0
                stop += len(after) if self._text.startswith(after, stop) else 0
            pieces.append(tuple.__new__(MessageSpan, (start, stop, message, kind)))  # twice as fast as its constructor
        return pieces, lost

    def _name_losses(self, numbers: Iterable[int]) -> frozenset[str]:
        lost = set()
        for number in numbers:
            message, kind = self._owners[number]
            role = self.messages[message]["role"]
            if kind in (CALL, ARGUMENT):
                lost.add("tool calls")
            # What a template cuts out of an answer at one of its tags is reasoning that was written inline.
            elif kind == REASONING or (role == "assistant" and number in self._edges):
                lost.add("reasoning" if message == len(self.messages) - 1 else EARLIER_REASONING)
            elif "tool_calls" in self.messages[message] and message < len(self.messages) - 1:
                lost.add(EARLIER_PREAMBLES)
            else:
                lost.add(_LOSSES[ROLES[role]])
        return frozenset(lost)

    def _mark_message(self, message: Message, index: int) -> Message:
        content = message.get("content")
        if len(message) == 2 and type(content) is str:
            return {**message, "content": self._mark(content, index, CONTENT)}
        marked = dict(message)
        if isinstance(content, str):
            marked["content"] = self._mark(content, index, CONTENT)
        elif content:
            marked["content"] = [
                part | {"text": self._mark(part["text"], index, CONTENT)} if part["type"] == "text" else part
                for part in content
            ]
        if "reasoning_content" in message:
            reasoning = self._mark(message["reasoning_content"], index, REASONING)
            marked |= {key: reasoning for key in REASONING_KEYS if message.get(key) == message["reasoning_content"]}
        if "tool_calls" in message:
            marked["tool_calls"] = [self._mark_call(call, index) for call in message["tool_calls"]]
        if message["role"] == "assistant" and WRITTEN_CALLS in message:
            marked[WRITTEN_CALLS] = self._wrap(message[WRITTEN_CALLS], index, CALL)
        return marked

    def _mark_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        name, arguments = self._wrap(function["name"], index, CALL), self._mark_tagged(function["arguments"], index)
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def _mark_tagged(self, value: Any, index: int) -> Any:
        """Arguments need marks only where they could be taken for the end of the turn."""
        if isinstance(value, str):
            return self._wrap(value, index, ARGUMENT) if self._tags.search(value) else value
        if isinstance(value, list | tuple):
            return [self._mark_tagged(item, index) for item in value]
        if isinstance(value, Mapping):
            return {self._mark_tagged(key, index): self._mark_tagged(item, index) for key, item in value.items()}
        return value

    def _mark(self, text: str, index: int, kind: int) -> str:
        if not self._tags.search(text):
            return self._wrap(text, index, kind)
        # Tags stay outside the marks, so that a template that splits at them, or tests for them, acts the same.
        parts = self._tags.split(text)
        filled = [at for at in range(0, len(parts), 2) if parts[at].strip()]
        if not filled:
            return self._wrap(text, index, kind)
        head = len("".join(parts[: filled[0] + 1])) - len(parts[filled[0]].lstrip())
        tail = len("".join(parts[: filled[-1]])) + len(parts[filled[-1]].rstrip())
        for at in filled:
            before = text[:head].lstrip() if at == filled[0] else ""
            self._edges[len(self._owners)] = before, text[tail:].rstrip() if at == filled[-1] else ""
            parts[at] = self._wrap(parts[at], index, kind)
        return "".join(parts)

    def _wrap(self, text: str, index: int, kind: int) -> str:
        # White space stays outside too, where a template can trim it.
        core = text.strip()
        if not core:
            return text
        mark = f"{self._fence}{len(self._owners)}{self._fence}"
        self._owners.append((index, kind))
        return mark + text + mark if len(core) == len(text) else text.replace(core, mark + core + mark, 1)
