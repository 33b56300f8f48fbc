"""Builds a conversation's typed messages from a record's turns."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from hyper_parallel.data.constants import MODALITY, ROLE_SUPPORTED
from hyper_parallel.data.errors import RecordError, suggest
from hyper_parallel.data.online.record_values import dig, find_column, is_missing, list_columns
from hyper_parallel.data.record_warnings import kind_of, note, subject_of
from hyper_parallel.data.text.conversation.calls import as_functions, parse_arguments, tie_results
from hyper_parallel.data.text.conversation.flags import flags_of, parts_allow_training, pop_flags, unknown_flags
from hyper_parallel.data.text.conversation.form import Call, Message, Turn, content_text
from hyper_parallel.data.text.conversation.items import JOINS, OPTIONS, TOOLS, read_item
from hyper_parallel.data.text.conversation.names import (
    ABOUT_A_TURN,
    CALL_ROLES,
    CALLS_KEYS,
    JOINED_CALL_ROLES,
    MEDIA_KEYS,
    PAIR_KEYS,
    REASONING_KEYS,
    ROLES,
    TEMPLATE_ROLES,
    USUAL_KEYS,
    WRITTEN_CALLS,
    WRITTEN_TOOLS,
)
from hyper_parallel.data.text.conversation.parts import (
    ContentParts,
    held_turns,
    holds_call,
    holds_parts,
    is_structured_answer,
    is_usual_call,
    part_kind,
    read_calls,
    read_tools,
    reasoning_text,
    unused_keys,
)

_READ_KEYS = ("role", "content", "tool_calls", WRITTEN_CALLS, *REASONING_KEYS)
_NOT_CONTENT = (*MODALITY, *MEDIA_KEYS, *WRITTEN_TOOLS, *REASONING_KEYS)
_OF_A_RESULT, _OF_CALLS = {"role", "content", "tool_call_id", "name"}, {"role", "content", "tool_calls"}


class BareTurn(NamedTuple):
    """A turn that a column holds as content alone, so that the column decides its role."""

    role: str
    content: Any


def key_names(keys: Mapping[str, Any], slot: str) -> tuple[str, ...]:
    if slot not in keys:
        return USUAL_KEYS[slot]
    return (keys[slot],) if keys[slot] else ()


class MessageBuilder:
    """Builds `messages` from the turns given to `add`. Its other attributes are those of `Conversation`."""

    def __init__(self, keys: Mapping[str, Any], roles: Mapping[str, str], notes: set[str]) -> None:
        self._role_keys, self._content_keys = key_names(keys, "role"), key_names(keys, "content")
        self._is_usual = not roles and "role" not in keys and "content" not in keys
        self.keys, self.roles, self._notes = keys, roles, notes
        self.messages: list[Message] = []
        self.untrained: set[int] = set()
        self.contentless: set[int] = set()
        self.own_roles: dict[int, str] = {}
        self.tools: list[dict[str, Any]] = []
        self.options: dict[str, Any] = {}
        self._last_is_only_reasoning = self._has_calls = self._has_other_keys = False

    def usual_turns(self, item: Mapping[str, Any]) -> list[Any] | None:
        """The usual messages for a vendor's item, or None if it needs no reader, or the user says how to read it."""
        if "role" in self.keys or "content" in self.keys or str(item.get("role")).lower() in self.roles:
            return None
        return read_item(item)

    def check_json(self, value: Any, subject: str, option: str, is_answer: bool, is_named: bool) -> None:
        """Refuse to write a list or an object as JSON, unless it plainly is the answer, or `option` is set."""
        if held := held_turns(value):
            raise RecordError(
                f"{subject} holds {held} in a form that is not known, and would be trained on as JSON. Give "
                "data.keys a path to the text or the messages, such as +data.keys.completion=output.0.text."
            )
        if value and not is_named and not (is_answer and is_structured_answer(value)):
            self._notes.add(note("as_json", *option.split("=", 1)))

    def set_reasoning(self, message: Message, reasoning: str) -> None:
        message["reasoning_content"] = reasoning

    def whole_answer(self, turns: list[Any]) -> list[Any]:
        """An answer may be several turns, with calls and their results."""
        return turns

    def finish(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Call it after the last turn. It returns `tools` as functions."""
        if self._has_calls:
            tie_results(cast(list[Turn], self.messages))
        if self._has_other_keys and "train" not in self.keys and "masked" not in self.keys:
            unused = {subject_of(each) for each in self._notes if kind_of(each) == "message_key"}
            self._notes.update(unknown_flags(self.messages, unused))
        return (tools and list(as_functions(tools))) or None

    def role_of(self, turn: Any) -> str | None:
        """The role of the turn's last speaker, or None if the value is not a turn."""
        if isinstance(turn, BareTurn):
            return turn.role
        if isinstance(turn, list | tuple):
            return "assistant" if len(turn) == 2 and not is_missing(turn[1]) else "user"
        if not isinstance(turn, dict | Mapping):
            return None
        is_plain = len(turn) == 2 and turn.get("role") in ROLE_SUPPORTED and isinstance(turn.get("content"), str)
        if not is_plain and (turns := self._known_turns(turn)) is not None:
            return next(filter(None, map(self.role_of, reversed(turns))), None)
        if (key := self._role_key(turn)) is not None:
            return ROLES.get(self._alias(turn[key]))
        if sides := self._sides(turn):
            return "user" if is_missing(turn.get(sides.get("assistant"))) else "assistant"
        return {"call": "assistant", "reasoning": "assistant", "result": "tool"}.get(part_kind(turn, typed=True) or "")

    def has_role(self, turn: Any) -> bool:
        return isinstance(turn, Mapping) and self._role_key(turn) is not None

    def is_item(self, value: Any) -> bool:
        """Whether it is a vendor's item, which stands for messages although it may have no role."""
        return isinstance(value, Mapping) and self._known_turns(value) is not None

    def _known_turns(self, item: Mapping[str, Any]) -> list[Any] | None:
        try:
            return self.usual_turns(item)
        except RecordError:  # `add` raises it, with the item's number
            return []

    def add(self, turn: Any, trained: bool = True) -> None:
        if type(turn) is dict and self._is_usual and self._add_usual(turn, trained):
            return
        if isinstance(turn, BareTurn):
            if self.roles or not self._add_usual(turn._asdict(), trained):
                self._add(turn.role, turn.content, {}, trained)
        elif isinstance(turn, list | tuple) and len(turn) == 2:
            self._add("user", turn[0], {}, trained)
            if not is_missing(turn[1]):
                self._add("assistant", turn[1], {}, trained)
        elif not isinstance(turn, dict | Mapping):
            raise RecordError(f"is of type {type(turn).__name__}, and must be an object with a role and a content.")
        else:
            turns = self.usual_turns(turn)
            for each in [turn] if turns is None else turns:
                if not isinstance(each, Mapping):
                    raise RecordError(f"holds an item of type {type(each).__name__}, which must be an object.")
                self.tools += read_tools(each.get(TOOLS)) or []
                self.options |= each.get(OPTIONS, {})
                if TOOLS not in each and OPTIONS not in each:
                    self._add_object(each, trained)

    def _add_usual(self, turn: dict[str, Any], trained: bool) -> bool:
        """Add a message that is in OpenAI's plain form, as most are, and return whether it was."""
        role = turn.get("role")
        if type(turn.get("content")) is not str or role not in ROLE_SUPPORTED:
            return False
        if len(turn) == 2 and trained and not self._last_is_only_reasoning:
            self.messages.append(turn.copy())
            return True
        if len(turn) == 2 or (role == "tool" and turn.keys() <= _OF_A_RESULT and None not in turn.values()):
            self._append(dict(turn), trained)
            return True
        calls = turn.get("tool_calls")
        if role != "assistant" or turn.keys() != _OF_CALLS or not calls or type(calls) is not list:
            return False
        if self._ends_in_calls() or not all(map(is_usual_call, calls)):
            return False
        self._append(turn | {"tool_calls": self._parsed(read_calls(calls, self._notes))}, trained)
        return True

    def _parsed(self, calls: list[Call]) -> list[Call]:
        for call in calls:
            call["function"]["arguments"] = parse_arguments(call["function"]["arguments"])
            self._has_calls = True
        return calls

    def _ends_in_calls(self) -> bool:
        """Whether calls that come next are parallel to those of the last turn."""
        return bool(self.messages) and "tool_calls" in self.messages[-1]

    def _is_trained(self, turn: Message, parts: list[Mapping[str, Any]]) -> bool:
        """What the flags of a turn say, which are taken out of it, and those of an answer's parts."""
        return pop_flags(turn, self.keys) and parts_allow_training(parts)

    def _check_empty(self, others: list[Mapping[str, Any]]) -> None:
        """A turn has come out empty. `others` are its unused keys, and its text parts."""
        for key, value in (each for other in others for each in other.items()):
            value = dig(value, "0.text") if isinstance(value, list) else value
            is_text = isinstance(value, str) and value.strip() and key not in _NOT_CONTENT
            if is_text and not ABOUT_A_TURN.fullmatch(str(key)) and "content" not in self.keys:
                raise RecordError(
                    f"is empty, and its unused key {key!s:.60} holds text. If that is its content, set "
                    f"+data.keys.content={key!s:.60}; if not, +data.keys.content=content."
                )

    def _check_has_no_calls(self, unused: Message) -> None:
        """An answer has come out with no calls."""
        for key, value in unused.items():
            if holds_call(value):
                raise RecordError(f"has a tool call under its unused key {key!s:.60}. Move that to tool_calls.")

    def _alias(self, role: Any) -> str:
        name = str(role).strip().lower()
        return self.roles.get(name, name)

    def _role_key(self, turn: Mapping[str, Any]) -> str | None:
        key = _key_of(turn, self._role_keys)
        # LangChain's messages have a type in place of a role.
        if key is None and part_kind(turn, typed=True) is None and self._alias(turn.get("type")) in ROLES:
            return "type"
        return key

    def _sides(self, turn: Mapping[str, Any]) -> dict[str, str]:
        """For an object that holds a whole exchange, each role's key."""
        sides = {}
        for role, names in PAIR_KEYS.items():
            names += tuple(name for name, meant in self.roles.items() if meant == role)
            if key := _key_of(turn, names):
                sides[role] = key
        return {} if part_kind(turn, typed=True) else sides

    def _add_object(self, turn: Mapping[str, Any], trained: bool) -> None:
        # Parquet and Arrow give every message every key, with nulls.
        rest = {key: value for key, value in turn.items() if value is not None}
        continues = rest.pop(JOINS, False)
        if (key := self._role_key(rest)) is not None:
            role = rest.pop(key)
            if key == "type" and isinstance(rest.get("data"), Mapping):
                turn = rest["data"]
                rest = {key: value for key, value in turn.items() if value is not None}
            content = rest.pop(key) if (key := _key_of(rest, self._content_keys)) else None
            said = any(rest.get(name) for name in (*CALLS_KEYS, WRITTEN_CALLS)) or rest.keys() & set(REASONING_KEYS)
            if key is None and not said and not any(find_column(turn, name) for name in self._content_keys):
                self._checked_role(role)
                raise RecordError(f"has no content; {list_columns(turn)}. Name the key with +data.keys.content=.")
            self._add(role, content, rest, trained, key, continues)
        elif sides := self._sides(rest):
            contents = {role: rest.pop(key) for role, key in sides.items()}
            for role, content in contents.items():
                if role == "user" or not is_missing(content):
                    self._add(role, content, rest if role == list(contents)[-1] else {}, trained)
        elif isinstance(rest.get("parts"), list):
            # Gemini leaves out the role of what is sent to the model.
            self._add("user", rest.pop("parts"), rest, trained, "parts")
        elif role := self.role_of(rest):
            # An item of OpenAI's Responses: a part with no message around it.
            flags = {key: rest.pop(key) for key in flags_of(rest)}
            self._add(role, [rest], flags, trained, "parts", continues=role == "assistant")
        else:
            raise RecordError(f"has no role; {list_columns(turn)}. Name the key with +data.keys.role=.")

    def _checked_role(self, given: Any) -> str:
        if (alias := self._alias(given)) not in ROLES:
            raise RecordError(
                f"has the unknown role {given!r:.60}; use {', '.join(ROLE_SUPPORTED)}.{suggest(given, ROLES)} "
                "Say what it is with +data.roles.NAME=, such as +data.roles.customer=user."
            )
        return alias

    def _add(
        self, given: Any, content: Any, rest: Message, trained: bool, key: str | None = None, continues: bool = False
    ) -> None:
        """Add one turn. `key` is where its content was, and `rest` has its other keys, which the message keeps."""
        alias, notes = self._checked_role(given), self._notes
        role, given_parts = ROLES[alias], [each for each in _as_list(content) if part_kind(each)]
        trained = self._is_trained(rest, given_parts if role == "assistant" else []) and trained
        written = next(filter(None, (rest.pop(key, None) for key in CALLS_KEYS)), None)
        if not isinstance(rest.get(WRITTEN_CALLS, ""), str):
            written = written or rest.pop(WRITTEN_CALLS)
        if alias in (*CALL_ROLES, *JOINED_CALL_ROLES) and not written:
            written, content = content, None
        if role == "tool" and not (key == "parts" or isinstance(content, str | None) or holds_parts(content)):
            content = _result_json(content)
        parts = ContentParts(content, notes)
        if parts.json is not None:
            option = f"content={key or 'content'}"
            self.check_json(parts.json, "has a content that", option, role == "assistant", "content" in self.keys)
        calls = self._parsed(parts.calls + (read_calls(written, notes) if written else []))
        reasoning = next(filter(None, (reasoning_text(rest[key], notes) for key in REASONING_KEYS if key in rest)), "")
        if role != "assistant" and (calls or reasoning or parts.reasoning):
            raise RecordError(f"has the role {role}, and only an assistant can have tool calls or reasoning.")
        self.tools += parts.tools
        schemas = [name for name in WRITTEN_TOOLS if name in rest and self._is_tools(rest[name])]
        notes.update(unused_keys("message_key", rest, (*_READ_KEYS, *schemas, *["name"] * (role == "tool"))))
        if role != "assistant" and rest.get(WRITTEN_CALLS):
            notes.add(note("message_key", WRITTEN_CALLS))

        message = rest | {"role": role, "content": parts.content}
        self._has_other_keys |= bool(rest)
        if not (calls or parts.results or rest.get(WRITTEN_CALLS) or _shows(message)):
            self._check_empty(
                [rest, *(each for each in given_parts if part_kind(each) == "text" and not each.get("thought"))]
            )
        if calls:
            message["tool_calls"] = calls
        elif rest and role == "assistant" and not rest.get(WRITTEN_CALLS):
            self._check_has_no_calls(rest)
        message |= {key: reasoning for key in REASONING_KEYS if not isinstance(rest.get(key, ""), str)}
        if reasoning:
            message["reasoning_content"] = reasoning
        if any(parts.reasoning):
            self.set_reasoning(message, "\n\n".join(dict.fromkeys(filter(None, [reasoning, *parts.reasoning]))))
        # Results answer the calls before them, so they precede whatever else the user says.
        for result in parts.results if role != "assistant" else ():
            self._append(result, trained)
        if role == "assistant" or parts.content or not parts.results:
            is_parallel = bool(calls) and not parts.content and not reasoning and self._ends_in_calls()
            if not self._join(message, trained, continues or is_parallel or alias in JOINED_CALL_ROLES):
                if calls and not parts.content and (key != "content" or parts.calls or alias in JOINED_CALL_ROLES):
                    self.contentless.add(len(self.messages))
                if alias in TEMPLATE_ROLES:
                    self.own_roles[len(self.messages)] = alias
                self._append(message, trained)
            self._last_is_only_reasoning = continues and not calls and not parts.content
        if role == "assistant" and parts.results:
            raise RecordError("holds a tool's result in the assistant's own turn. Give it a turn of the role tool.")

    @staticmethod
    def _is_tools(value: Any) -> bool:
        try:
            return bool(read_tools(value))
        except RecordError:
            return False

    def _append(self, message: Message, trained: bool) -> None:
        if self._last_is_only_reasoning and self._join(message, trained, False):
            self._last_is_only_reasoning = False
            return
        if not trained:
            self.untrained.add(len(self.messages))
        self.messages.append(message)
        self._last_is_only_reasoning = False

    def _join(self, message: Message, trained: bool, continues: bool) -> bool:
        """Merge a message into the previous assistant turn, for formats that split turns. Return whether it was."""
        if not (continues or self._last_is_only_reasoning) or not self.messages:
            return False
        last, at = self.messages[-1], len(self.messages) - 1
        if not last["role"] == message["role"] == "assistant" or trained == (at in self.untrained):
            return False
        if last["content"] and (message["content"] or "reasoning_content" in message):
            return False
        joined = last | message | {"content": last["content"] or message["content"]}
        if calls := last.get("tool_calls", []) + message.get("tool_calls", []):
            joined["tool_calls"] = calls
        if reasoning := "\n\n".join(filter(None, (each.get("reasoning_content") for each in (last, message)))):
            self.set_reasoning(joined, reasoning)
        self.messages[at] = joined
        if joined["content"]:
            self.contentless.discard(at)
        return True


def _key_of(turn: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    for name in names:
        if turn.get(name) is not None:
            return name
    return next((key for name in names if (key := find_column(turn, name)) and turn[key] is not None), None)


def _shows(message: Message) -> bool:
    content = message["content"]
    return bool(content_text(message)) or (
        isinstance(content, list) and any(each["type"] != "text" for each in content)
    )


def _as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _result_json(content: Any) -> str:
    try:
        return json.dumps(content, ensure_ascii=False)
    except TypeError as error:
        raise RecordError(f"has a tool result that is not JSON ({error}).") from None
