"""Converts a record's turns to the messages that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ROLE_SUPPORTED
from hyper_parallel.data.errors import RecordError, suggest
from hyper_parallel.data.online.record_values import as_flag, find_column, is_missing, list_columns
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.names import (
    CALL_ROLES,
    CALLS_KEYS,
    JOINED_CALL_ROLES,
    LOSS_FLAGS,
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
    holds_parts,
    part_kind,
    read_calls,
    read_tools,
    reasoning_text,
    unused_keys,
)

Message = dict[str, Any]
_READ_KEYS = ("role", "content", "tool_calls", WRITTEN_CALLS, *REASONING_KEYS)


class BareTurn(NamedTuple):
    """A turn that a column holds as content alone, so that the column decides its role."""

    role: str
    content: Any


def key_names(keys: Mapping[str, Any], slot: str) -> tuple[str, ...]:
    if slot not in keys:
        return USUAL_KEYS[slot]
    return (keys[slot],) if keys[slot] else ()


def content_text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def set_reasoning(message: Message, reasoning: str) -> None:
    """Store reasoning under both keys that templates read.

    `thinking` is left out if the message has both content and a call, because templates that read it refuse that.
    """
    message["reasoning_content"] = reasoning
    if message["content"] and "tool_calls" in message:
        message.pop("thinking", None)
    else:
        message["thinking"] = reasoning


class MessageBuilder:
    """Builds `messages` from the turns given to `add`. Its other attributes are those of `Conversation`."""

    def __init__(self, keys: Mapping[str, Any], roles: Mapping[str, str], notes: set[str]) -> None:
        self._role_keys, self._content_keys = key_names(keys, "role"), key_names(keys, "content")
        self._is_usual = not roles and "role" not in keys and "content" not in keys
        self.roles, self._notes = roles, notes
        self.messages: list[Message] = []
        self.untrained: set[int] = set()
        self.contentless: set[int] = set()
        self.own_roles: dict[int, str] = {}
        self.tools: list[dict[str, Any]] = []
        self._last_is_only_reasoning = False

    def role_of(self, turn: Any) -> str | None:
        """The role of the turn's last speaker, or None if the value is not a turn."""
        if isinstance(turn, BareTurn):
            return turn.role
        if isinstance(turn, list | tuple):
            return "assistant" if len(turn) == 2 and not is_missing(turn[1]) else "user"
        if not isinstance(turn, dict | Mapping):
            return None
        if (key := self._role_key(turn)) is not None:
            return ROLES.get(self._alias(turn[key]))
        if sides := self._sides(turn):
            return "user" if is_missing(turn.get(sides.get("assistant"))) else "assistant"
        return {"call": "assistant", "reasoning": "assistant", "result": "tool"}.get(part_kind(turn, typed=True) or "")

    def has_role(self, turn: Any) -> bool:
        return isinstance(turn, Mapping) and self._role_key(turn) is not None

    def add(self, turn: Any, trained: bool = True) -> None:
        if isinstance(turn, BareTurn):
            self._add(turn.role, turn.content, {}, trained)
        elif isinstance(turn, list | tuple) and len(turn) == 2:
            self._add("user", turn[0], {}, trained)
            if not is_missing(turn[1]):
                self._add("assistant", turn[1], {}, trained)
        elif not isinstance(turn, dict | Mapping):
            raise RecordError(f"is of type {type(turn).__name__}, and must be an object with a role and a content.")
        elif (
            self._is_usual
            and len(turn) == 2
            and type(turn.get("content")) is str
            and turn.get("role") in ROLE_SUPPORTED
        ):
            self._append(dict(turn), trained)
        else:
            self._add_object(turn, trained)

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
            self._add(role, content, rest, trained, key)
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
            flags = {key: rest.pop(key) for key in LOSS_FLAGS if key in rest}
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
        role, trained = ROLES[alias], _pop_flags(rest) and trained
        written = next(filter(None, (rest.pop(key, None) for key in CALLS_KEYS)), None)
        if not isinstance(rest.get(WRITTEN_CALLS, ""), str):
            written = written or rest.pop(WRITTEN_CALLS)
        if alias in (*CALL_ROLES, *JOINED_CALL_ROLES) and not written:
            written, content = content, None
        if role == "tool" and not (key == "parts" or isinstance(content, str | None) or holds_parts(content)):
            content = _result_json(content)
        parts = ContentParts(content, notes)
        calls = parts.calls + (read_calls(written, notes) if written else [])
        reasoning = next(filter(None, (reasoning_text(rest[key], notes) for key in REASONING_KEYS if key in rest)), "")
        if role != "assistant" and (calls or reasoning or parts.reasoning):
            raise RecordError(f"has the role {role}, and only an assistant can have tool calls or reasoning.")
        self.tools += parts.tools
        schemas = [name for name in WRITTEN_TOOLS if name in rest and self._is_tools(rest[name])]
        notes.update(unused_keys("message_key", rest, (*_READ_KEYS, *schemas, *["name"] * (role == "tool"))))
        if role != "assistant" and rest.get(WRITTEN_CALLS):
            notes.add(note("message_key", WRITTEN_CALLS))

        message = rest | {"role": role, "content": parts.content}
        if calls:
            message["tool_calls"] = calls
        if reasoning:
            message |= {key: reasoning for key in REASONING_KEYS if not isinstance(rest.get(key, ""), str)}
            message["reasoning_content"] = reasoning
        if any(parts.reasoning):
            set_reasoning(message, "\n\n".join(dict.fromkeys(filter(None, [reasoning, *parts.reasoning]))))
        # Results answer the calls before them, so they precede whatever else the user says.
        for result in parts.results if role != "assistant" else ():
            self._append(result, trained)
        if role == "assistant" or parts.content or not parts.results:
            if not self._join(message, trained, continues or alias in JOINED_CALL_ROLES):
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
            set_reasoning(joined, reasoning)
        self.messages[at] = joined
        if joined["content"]:
            self.contentless.discard(at)
        return True


def _key_of(turn: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    for name in names:
        if turn.get(name) is not None:
            return name
    return next((key for name in names if (key := find_column(turn, name)) and turn[key] is not None), None)


def _pop_flags(message: Message) -> bool:
    """Remove a message's loss flags, and return whether they allow training on it."""
    trained = True
    for key in [key for key in message if isinstance(key, str) and key.lower() in LOSS_FLAGS]:
        if not is_missing(value := message.pop(key)):
            if (flag := as_flag(value)) is None:
                raise RecordError(
                    f"has the weight or loss flag {value!r:.60}; only 0, 1, true and false can be honoured."
                )
            trained &= flag != LOSS_FLAGS[key.lower()]
    return trained


def _result_json(content: Any) -> str:
    try:
        return json.dumps(content, ensure_ascii=False)
    except TypeError as error:
        raise RecordError(f"has a tool result that is not JSON ({error}).") from None
