"""Rearranges a typed conversation for what one chat template can hold. Each habit is probed when it first matters."""

import re
from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import groupby

from hyper_parallel.data.text.conversation import REASONING_KEYS, Conversation, Message
from hyper_parallel.data.text.conversation.form import Content, content_text
from hyper_parallel.data.text.template_probing import (
    AGAIN,
    ANSWERED,
    ASKED,
    FRAME_MARKS,
    REASONED,
    SYSTEM,
    VALUE,
    ProbedTemplate,
    probe_call,
    probe_message,
    probe_result,
)

# Reasoning at the start of an answer, in the usual tags, after a prompt that supplied the first, or in Harmony's.
_INLINE = re.compile(
    r"\s*<think>(.*?)</think>\s*|((?:(?!<think>).)*?)\n</think>\n\s*"
    r"|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>(.*?)<\|end\|>"
    r"<\|start\|>assistant<\|channel\|>final<\|message\|>",
    re.DOTALL,
)
_QUESTION, _ANSWER = probe_message("user", ASKED), probe_message("assistant", ANSWERED)
_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")


def _joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return "\n\n".join(filter(None, (first, second)))
    pieces = [first, "\n\n", second] if first and second else [first or second]
    return [part for each in pieces for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


class TemplateHabits:
    """Where a template keeps reasoning, and whether it holds parallel calls, ids, and two turns of one role."""

    def __init__(self, probed: ProbedTemplate) -> None:
        self._probed, self._probe = probed, probed.probe

    def arrange(self, conversation: Conversation) -> tuple[Conversation, list[int] | None]:
        """The conversation to render, and where each message came from, or None if none has moved."""
        conversation, origins = self.in_order(conversation)
        return self.with_reasoning(conversation), origins

    def with_reasoning(self, conversation: Conversation) -> Conversation:
        """The conversation with its reasoning where the template keeps that."""
        messages = conversation.messages
        changed = {
            at: self._with_reasoning(message, at == len(messages) - 1)
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
            and ("reasoning_content" in message or not isinstance(text := message["content"], str) or "<" in text)
        }
        if not changed:
            return conversation
        return conversation._replace(messages=[changed.get(at, message) for at, message in enumerate(messages)])

    def in_order(self, conversation: Conversation) -> tuple[Conversation, list[int] | None]:
        """The conversation in turns that the template can hold, and the origins of its messages."""
        messages, role = conversation.messages, ""
        has_calls = has_parallel_calls = repeats_role = False
        for message in messages:
            previous, role = role, message["role"]
            if "tool_calls" in message:
                has_calls, has_parallel_calls = True, has_parallel_calls or len(message["tool_calls"]) > 1
            elif role == previous and role in ("system", "user") and role not in self._repeatable_roles:
                repeats_role = True
        if has_calls and self._needs_ids:
            messages = self._with_ids(messages)
        numbered = None
        if has_parallel_calls and not self._holds_parallel_calls:
            numbered = list(_in_turn(list(enumerate(messages))))
        if repeats_role:
            numbered = list(self._alternating(numbered or list(enumerate(messages))))
        if numbered is None:
            return conversation if messages is conversation.messages else conversation._replace(messages=messages), None
        origins, roles = [origin for origin, _ in numbered], conversation.own_roles or {}
        arranged = conversation._replace(
            messages=[message for _, message in numbered],
            untrained=frozenset(at for at, origin in enumerate(origins) if origin in conversation.untrained),
            contentless=frozenset(at for at, origin in enumerate(origins) if origin in conversation.contentless),
            own_roles={at: roles[origin] for at, origin in enumerate(origins) if origin in roles},
        )
        return arranged, origins

    def _with_reasoning(self, message: Message, is_last: bool) -> Message:
        text = content_text(message)
        if ("</think>" in text or "<|channel|>" in text) and self._moves_inline_reasoning:
            message = _take_out_reasoning(message)
        if not (reasoning := message.get("reasoning_content")):
            return message
        if "tool_calls" in message and message["content"] and self._has_one_place_beside_calls:
            return _without(message, *REASONING_KEYS) | {"content": _joined(reasoning, message["content"])}
        if key := self._key_beside_calls if "tool_calls" in message else self._key_of_answers:
            return message | {key: reasoning}
        if not is_last or "tool_calls" in message or self._probed.reasoning_frame is None:
            return message
        # The model was built to reason there, and its template only expects never to be given that back.
        framed, content = reasoning.strip().join(FRAME_MARKS), message["content"]
        content = (
            framed + content.lstrip() if isinstance(content, str) else [{"type": "text", "text": framed}, *content]
        )
        return _without(message, *REASONING_KEYS) | {"content": content}

    def _key_that_prints(self, answer: Message) -> str | None:
        return next(
            (key for key in REASONING_KEYS if REASONED in self._probe([_QUESTION, answer | {key: REASONED}])), None
        )

    @cached_property
    def _key_of_answers(self) -> str | None:
        return self._key_that_prints(_ANSWER)

    @cached_property
    def _key_beside_calls(self) -> str | None:
        return self._key_that_prints(probe_call())

    @cached_property
    def _moves_inline_reasoning(self) -> bool:
        """Inline reasoning stays where the template has no other place for it, or writes it just so."""
        inline = self._probe([_QUESTION, _ANSWER | {"content": f"<think>\n{REASONED}\n</think>\n\n{ANSWERED}"}])
        if key := self._key_of_answers:
            return inline != self._probe([_QUESTION, _ANSWER | {key: REASONED}])
        frame = self._probed.reasoning_frame
        return frame is not None and (REASONED not in inline or "</think>" not in frame[1])

    @cached_property
    def _has_one_place_beside_calls(self) -> bool:
        """Whether a call may have reasoning or text before it, and not both. In gpt-oss, either is its analysis."""
        if (key := self._key_beside_calls) is None:
            return False
        call = probe_call() | {"content": ANSWERED}
        both = self._probe([_QUESTION, call | {key: REASONED}])
        return ANSWERED in self._probe([_QUESTION, call]) and not (ANSWERED in both and REASONED in both)

    def _two_calls(self, ids: tuple[str | None, str | None] = ("probe0001", "probe0002")) -> str:
        first, second = (probe_call({"key": value}, ids[at], at) for at, value in enumerate((VALUE, AGAIN)))
        both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
        return self._probe([_QUESTION, both, probe_result(ids[0], 0), probe_result(ids[1], 1)])

    @cached_property
    def _holds_parallel_calls(self) -> bool:
        """It is true too of a template that holds no call at all."""
        return AGAIN in self._two_calls() or VALUE not in self._probe([_QUESTION, probe_call()])

    @cached_property
    def _needs_ids(self) -> bool:
        return self._two_calls() != self._two_calls((None, None))

    @cached_property
    def _needs_short_ids(self) -> bool:
        return not self._two_calls(("call_1", "call_2"))

    def _with_ids(self, messages: list[Message]) -> list[Message]:
        """Number the calls and their results, unless all have ids that the template takes."""
        ids = [call.get("id") for each in messages for call in each.get("tool_calls", ())]
        if all(ids) and (not self._needs_short_ids or all(_NINE_CHARACTERS.fullmatch(str(each)) for each in ids)):
            return messages
        numbered, count = [], 0
        waiting: list[tuple[str | None, str]] = []
        for message in messages:
            if calls := message.get("tool_calls"):
                waiting = [(call.get("id"), f"call{count + at:05}") for at, call in enumerate(calls)]
                count += len(calls)
                message = message | {"tool_calls": [x | {"id": y} for x, (_, y) in zip(calls, waiting, strict=True)]}
            elif message["role"] == "tool" and waiting:
                own = next((each for each in waiting if each[0] == message.get("tool_call_id")), waiting[0])
                waiting = [each for each in waiting if each != own] or [own]
                message = message | {"tool_call_id": own[1]}
            numbered.append(message)
        return numbered

    @cached_property
    def _repeatable_roles(self) -> set[str]:
        """The roles of which the template takes two messages in a row, or not even one."""
        roles = set()
        for role, rest in (("system", [_QUESTION, _ANSWER]), ("user", [_ANSWER])):
            first, second = probe_message(role, SYSTEM), probe_message(role, AGAIN)
            two = self._probe([first, second, *rest])
            if (SYSTEM in two and AGAIN in two) or SYSTEM not in self._probe([first, *rest]):
                roles.add(role)
        return roles

    def _alternating(self, numbered: list[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        for role, group in groupby(numbered, lambda each: each[1]["role"]):
            run = list(group)
            if role not in ("assistant", "tool", *self._repeatable_roles):
                run = [(run[0][0], run[0][1] | {"content": reduce(_joined, (each["content"] for _, each in run))})]
            yield from run


def _take_out_reasoning(message: Message) -> Message:
    content = message["content"]
    text = content if isinstance(content, str) else content[0].get("text", "") if content else ""
    if not (found := _INLINE.match(text)):
        return message
    rest = text[found.end() :]
    rest = rest.removesuffix("<|return|>").removesuffix("<|end|>") if found.lastindex == 3 else rest
    message = message | {"content": rest if isinstance(content, str) else [content[0] | {"text": rest}, *content[1:]]}
    texts = dict.fromkeys(filter(None, (message.get("reasoning_content"), found[found.lastindex or 0].strip())))
    return _without(message, *REASONING_KEYS) | ({"reasoning_content": "\n\n".join(texts)} if texts else {})


def _in_turn(numbered: list[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
    """Give each of several parallel calls a turn of its own, followed by its result."""
    at = 0
    while at < len(numbered):
        origin, message = numbered[at]
        at += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield origin, message
            continue
        for number, call in enumerate(calls):
            yield origin, (probe_message("assistant", "") if number else message) | {"tool_calls": [call]}
            result = numbered[at][1] if at < len(numbered) else {}
            is_named = result.get("role") == "tool" and result.get("name") == call["function"]["name"]
            if is_named and ("id" not in call or result.get("tool_call_id") == call["id"]):
                yield numbered[at]
                at += 1
