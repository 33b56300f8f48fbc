"""A record of any usual chat shape, as messages and tools."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.data.constants import MODALITY, ROLE_SUPPORTED
from hyper_parallel.data.errors import ConfigError, RecordError, check_choice, suggest
from hyper_parallel.data.text.columns import check_record, find_column, first_value, list_columns

Message = dict[str, Any]

TRAIN_ON = ("assistant", "last", "all")
# What `data.keys` can name, and the columns that are tried, in order, where it does not.
USUAL_KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "solution", "answer"),
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
}
_ROLES = {role: role for role in ROLE_SUPPORTED} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LOSS_KEYS = ("weight", "loss", "train", "loss_mask")
_PART_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "video_url": "video"} | {
    "audio_url": "audio",
    **{kind: kind for kind in ("text", *MODALITY)},
}


class Conversation(NamedTuple):
    """Messages in the form that chat templates read.

    A message has a `role` of ROLE_SUPPORTED and a `content`: a string, or a list of parts whose `type` is text,
    image, video or audio. It may have `reasoning_content`, `tool_calls`, and any other key of the record's.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    # Messages that the record keeps out of the loss: by a flag, or as part of a prompt.
    untrained: frozenset[int] = frozenset()
    # A bare prompt and completion, which mean something without a template too.
    is_pair: bool = False
    # Messages with tool calls whose content is "" because they had none. Some templates tell the two apart.
    contentless: frozenset[int] = frozenset()


def check_keys(keys: Mapping[str, str] | None) -> dict[str, str]:
    if keys is not None and not isinstance(keys, Mapping):
        raise ConfigError(f"data.keys={keys!r} must be a mapping, such as {{prompt: query, completion: reply}}.")
    given = {field: name for field, name in (keys or {}).items() if name is not None}
    for field, name in given.items():
        check_choice("A key of data.keys", field, USUAL_KEYS)
        if not isinstance(name, str) or not name:
            raise ConfigError(f"data.keys.{field}={name!r} must be a column's name.")
    return given


def read_conversation(record: Mapping[str, Any], keys: Mapping[str, str] | None = None) -> Conversation:
    """Read `messages`, ShareGPT, instruction/input/output or prompt/completion. The record is left as it was."""
    check_record(record)
    keys = keys or {}
    for field in ("messages", "prompt", "completion"):
        if field in keys and find_column(record, keys[field]) is None:
            raise RecordError(f"it has no column {keys[field]} (data.keys.{field}); {list_columns(record)}.")
    wants_pair = "messages" not in keys and ("prompt" in keys or "completion" in keys)
    turns = None if wants_pair else first_value(record, _names(keys, "messages"))
    prompt_turns, is_pair = 0, False
    if turns is None:
        turns, prompt_turns, is_pair = _read_pair(record, keys)
    messages, untrained, contentless = [], set(range(prompt_turns)), set()
    for index, turn in enumerate(_as_list(turns, "its messages")):
        try:
            message, trained = _read_message(turn, keys)
        except RecordError as error:
            raise RecordError(f"message {index + 1} {error}") from None
        messages.append(message)
        if not trained:
            untrained.add(index)
        if "tool_calls" in message and not message["content"] and turn.get("content") is None:
            contentless.add(index)
    system = first_value(record, _names(keys, "system"))
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _as_text(system, "its system prompt")})
        untrained, contentless = ({index + 1 for index in indices} for indices in (untrained, contentless))
        is_pair = False
    tools = _read_tools(first_value(record, _names(keys, "tools")))
    return Conversation(messages, tools, frozenset(untrained), is_pair and not tools, frozenset(contentless))


def _names(keys: Mapping[str, str], field: str) -> tuple[str, ...]:
    return (keys[field],) if field in keys else USUAL_KEYS[field]


def _read_pair(record: Mapping[str, Any], keys: Mapping[str, str]) -> tuple[list[Any], int, bool]:
    """The turns, how many of them a prompt's own list gave, and whether they are a bare pair."""
    prompt_key = next((name for name in _names(keys, "prompt") if first_value(record, [name]) is not None), None)
    completion = first_value(record, _names(keys, "completion"))
    if prompt_key is None or completion is None:
        raise RecordError(
            f"it has neither messages nor both a prompt and a completion that are not null; {list_columns(record)}. "
            "Name them with +data.keys.messages=, or +data.keys.prompt= and +data.keys.completion=."
        )
    prompt = first_value(record, [prompt_key])
    turns: list[Any] = []

    def add(role: str, content: Any) -> None:
        turns.append({_names(keys, "role")[0]: role, _names(keys, "content")[0]: content})

    for pair in _as_list(first_value(record, _names(keys, "history")) or [], "its history"):
        if isinstance(pair, Mapping):
            turns.append(pair)
        elif isinstance(pair, list | tuple) and len(pair) == 2:
            add("user", pair[0])
            add("assistant", pair[1])
        else:
            raise RecordError("its history must be a list of messages, or of [prompt, completion] pairs.")
    prompt_turns = 0
    if isinstance(prompt, list | tuple):
        turns += prompt
        prompt_turns = len(turns)
    else:
        taken = (prompt_key.lower(), keys.get("completion", "").lower())
        extra = first_value(record, [name for name in _names(keys, "input") if name.lower() not in taken])
        texts = _as_text(prompt, "its prompt"), _as_text("" if extra is None else extra, "its input")
        add("user", "\n\n".join(text for text in texts if text))
    if isinstance(completion, list | tuple):
        turns += completion
    else:
        add("assistant", _as_text(completion, "its completion"))
    named_pair = "prompt" in keys or prompt_key == "prompt"
    return turns, prompt_turns, named_pair and len(turns) == 2 and not prompt_turns and isinstance(completion, str)


def _read_message(turn: Any, keys: Mapping[str, str]) -> tuple[Message, bool]:
    if not isinstance(turn, dict | Mapping):
        raise RecordError(f"is of type {type(turn).__name__}, and must be an object with a role and a content.")
    if len(turn) == 2 and not keys and type(turn.get("content")) is str and turn.get("role") in ROLE_SUPPORTED:
        return dict(turn), True
    # Parquet and Arrow give every message every key, with nulls.
    message = {key: value for key, value in turn.items() if value is not None}
    given_role = _pop_first(message, _names(keys, "role"))
    if given_role is None:
        raise RecordError(f"has no role; {list_columns(turn)}. Name the key with +data.keys.role=.")
    role = _ROLES.get(str(given_role).lower())
    if role is None:
        known = ", ".join(ROLE_SUPPORTED)
        raise RecordError(f"has the unknown role {given_role!r:.60}; use {known}.{suggest(given_role, _ROLES)}")
    content = _pop_first(message, _names(keys, "content"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if str(given_role).lower() == "function_call" and not calls:
        calls, content = content, None
    reasoning = [_as_text(message[key], "has reasoning that") for key in REASONING_KEYS if key in message]
    if content is None and not (calls or reasoning or any(find_column(turn, key) for key in _names(keys, "content"))):
        raise RecordError(f"has no content; {list_columns(turn)}. Name the key with +data.keys.content=.")
    flags = [message.pop(key) for key in _LOSS_KEYS if key in message]
    if any(flag not in (0, 1) for flag in flags):
        raise RecordError(f"has the weight or loss flag {flags[0]!r:.60}; only 0, 1, true and false can be honoured.")
    message |= {"role": role, "content": _read_content(content, role)}
    if role != "assistant" and (calls or any(reasoning)):
        raise RecordError(f"has the role {role}, and only an assistant can have tool calls or reasoning.")
    if any(reasoning):
        message["reasoning_content"] = next(filter(None, reasoning))
    if calls:
        calls = _from_json(calls, "has a tool call that")
        if calls:
            message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message, all(flags)


def _pop_first(message: Message, names: tuple[str, ...]) -> Any:
    for name in names:
        if name in message:
            return message.pop(name)
    return next((message.pop(key) for name in names if (key := find_column(message, name))), None)


def _read_content(content: Any, role: str) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple) and (role != "tool" or all(map(_is_part, content))):
        return [_read_part(part) for part in content] or ""
    if role == "tool":
        try:
            return json.dumps(content, ensure_ascii=False)
        except TypeError as error:
            raise RecordError(f"has a tool result that is not JSON ({error}).") from None
    return _as_text(content, "has a content that")


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _PART_TYPES


def _read_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not _is_part(part):
        found = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise RecordError(f"has a content part of type {found!r:.60}; use text, image, video or audio.")
    kind = _PART_TYPES[part["type"]]
    if kind == "text":
        return {"type": "text", "text": _as_text(part.get("text"), "has a text part that")}
    part = {key: value for key, value in part.items() if value is not None} | {"type": kind}
    if (link := part.pop(f"{kind}_url", None)) is not None:
        part["url"] = link.get("url") if isinstance(link, Mapping) else link
    return part


def _read_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RecordError("has a tool call with no function name.")
    arguments = function.get("arguments", function.get("parameters"))
    if not isinstance(arguments or {}, str | Mapping):
        raise RecordError("has a tool call whose arguments are neither an object nor a JSON string.")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def _read_tools(tools: Any) -> list[dict[str, Any]] | None:
    schemas = [_from_json(tool, "a tool of its") for tool in _as_list(tools or [], "its tools")]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise RecordError("its tools must be a list of JSON schemas.")
    # Templates read the wrapped form; ShareGPT files hold the bare function.
    return [
        {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool
        for tool in schemas
    ] or None


def _from_json(value: Any, subject: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{subject} cannot be read as JSON ({error}).") from None


def _as_list(value: Any, subject: str) -> list[Any]:
    value = _from_json(value, subject)
    if not isinstance(value, list | tuple):
        raise RecordError(f"{subject} must be a list, not of type {type(value).__name__}.")
    return list(value)


def _as_text(value: Any, subject: str) -> str:
    if not isinstance(value, str):
        raise RecordError(f"{subject} must be text, not {'null' if value is None else type(value).__name__}.")
    return value
