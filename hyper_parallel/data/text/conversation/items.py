"""Reads one item of a trace as the usual messages. Each vendor's kind of item has one small reader.

A reader returns None for an item that is not of its kind, and no messages for one that says nothing. What it returns is
shown to the readers again, so an event may wrap any item.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.event_log import WRAPPERS
from hyper_parallel.data.online.record_values import dig, first_key, is_blank, structure_of
from hyper_parallel.data.text.conversation.calls import FREE_TEXT
from hyper_parallel.data.text.conversation.flags import flags_of
from hyper_parallel.data.text.conversation.names import (
    CALL_ARGUMENTS,
    CALL_IDS,
    CALL_NAMES,
    CALL_ROLES,
    CALLS_KEYS,
    JOINED_CALL_ROLES,
    REASONING_KEYS,
    RESULT_BODIES,
    ROLES,
    USUAL_KEYS,
)
from hyper_parallel.data.text.conversation.parts import part_kind

Item = Mapping[str, Any]
# Keys of a reader's messages: it continues the assistant's turn before it; it holds only tools, or only options.
JOINS, TOOLS, OPTIONS = "\0joins", "\0tools", "\0options"

# The keys of an item of OpenAI's Responses that are neither a call's arguments nor its result.
_ABOUT_A_CALL = (
    *("type", "id", "call_id", "name", "status", "caller", "namespace", "created_by", "execution", "environment"),
    *("server_label", "container_id", "approval_request_id", "pending_safety_checks", "acknowledged_safety_checks"),
    *("max_output_length", "fingerprint", "async", "extra"),
)
_OUTCOMES = ("output", "outputs", "result", "results", "tools", "error")
# The server runs these within a response, so no later item holds their results.
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
_SILENT = ("mcp_approval_request", "mcp_approval_response", "compaction_trigger")
_ARGUMENTS = re.compile(r"(?i)(args|arguments|params|parameters|input)(_json)?$")
_BODY = re.compile(r"(?i)(output|result|response|content|observation)s?$")
_OTHER_ROLES = {"toolresult": "tool", "gemini": "assistant"}
_OTHER_REASONING = ("thought", "thoughts", "reasoning_details", "thinking_blocks")
_OTHER_CALLS = ("tool_call", "toolCall", "tool_use", "tool_uses", "toolInvocations")


def read_item(item: Item) -> list[Item] | None:
    """The usual messages that an item stands for, or None if no reader is needed or knows it."""
    if None in item.values():  # Parquet and Arrow give every item every key, with nulls
        item = {key: value for key, value in item.items() if value is not None or key == "content"}
    for reader in _READERS:
        if (turns := reader(item)) is not None:
            return [each for turn in turns for each in _read_or_keep(turn)]
    return None


def _read_or_keep(turn: Any) -> list[Any]:
    turns = read_item(turn) if isinstance(turn, Mapping) else None
    return [turn] if turns is None else turns


def _without(item: Item, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key not in keys}


def _call(name: Any, arguments: Any, identity: Any, **more: Any) -> Item:
    call = {"id": identity, "name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [call], JOINS: True, **more}


def _result(body: Any, identity: Any) -> Item:
    return {"role": "tool", "content": "" if body is None else body, "tool_call_id": identity}


def _respelt(item: Item, usual: tuple[str, ...], pattern: re.Pattern[str]) -> Item:
    """The item with a key such as `tool_input` under the first of its `usual` names, if it has none of those."""
    key = next((key for key in item if pattern.search(str(key)) and not is_blank(item[key])), None)
    return item if key is None or first_key(item, usual) else _without(item, key) | {usual[0]: item[key]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def unwrapped(event: Item) -> Item | None:
    """The message or item inside an event, as Claude Code, Codex and the agent SDKs log them."""
    if "role" not in event and isinstance(content := event.get("content"), dict) and "parts" in content:
        return content if "role" in content else None
    key = next((key for key in WRAPPERS if isinstance(event.get(key), dict)), None)
    if key is None or event.get("content") is not None:
        return None
    inner = event[key]
    if inner.get("role") is not None or event.get("type") == "response_item" or is_responses_item(inner):
        return inner
    role = event.get("role") or event.get("type")
    return {**inner, "role": role} if "content" in inner and isinstance(role, str) and role in ROLES else None


def _event(item: Item) -> list[Item] | None:
    if (inner := unwrapped(item)) is None:
        return None
    more = _listed(item.get("extended_content"))
    content = {"content": [*_listed(inner.get("content")), *more]} if more else {}
    return [{**inner, **content, **flags_of(item)}]


def _response(item: Item) -> list[Item] | None:
    """An API's whole response: OpenAI's of either kind, or Gemini's."""
    if item.get("object") == "response" or is_responses_item(dig(item.get("output"), "0")):
        return _listed(item.get("output"))
    for key, inner in (("choices", "message"), ("candidates", "content")):
        if isinstance(item.get(key), list) and dig(item[key], f"0.{inner}.role"):
            if len(item[key]) > 1:
                raise RecordError(f"holds {len(item[key])} {key}, and nothing says which is the answer. Keep one.")
            return [dig(item[key], f"0.{inner}")]
    return None


def is_responses_item(item: Any) -> bool:
    """Whether it is an item of OpenAI's Responses, and not a structured answer that has a `type` too."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return False
    if kind in ("message", "reasoning"):
        return "role" in item if kind == "message" else "summary" in item or "encrypted_content" in item
    is_of_call = kind.endswith(("_call", "_output")) or kind in (*_SILENT, "program", "mcp_list_tools")
    return kind in _HOSTED or (is_of_call and first_key(item, ("call_id", "id")) is not None)


def _responses(item: Item) -> list[Item] | None:
    kind = item.get("type")
    if kind in ("item_reference", "compaction"):
        raise RecordError(f"is of type {kind}, and stands for earlier items that the record does not hold.")
    if kind in ("mcp_list_tools", "additional_tools"):
        return [{TOOLS: item.get("tools")}]
    if kind in ("message", "tool_call") or "role" in item or not is_responses_item(item):
        return None
    assert isinstance(kind, str)
    if kind == "reasoning":
        text = item.get("content") or item.get("summary")
        return [{"role": "assistant", "reasoning_content": text, JOINS: True, **flags_of(item)}] if text else []
    if kind in _SILENT:
        return []
    identity, flags = item.get("call_id") or item.get("id"), flags_of(item)
    outcome = next((item[key] for key in _OUTCOMES if not is_blank(item.get(key))), None)
    if kind.endswith("_output"):
        if dig(outcome, "type") == "computer_screenshot":
            outcome = [{"type": "image", "url": dig(outcome, "image_url")}]
        return [_result(item.get("status") if outcome is None and "output" not in item else outcome, identity)]
    arguments: Any = _without(item, *_ABOUT_A_CALL, *_OUTCOMES, *flags, "content")
    if "arguments" in arguments or (len(arguments) == 1 and isinstance(next(iter(arguments.values())), dict)):
        arguments = arguments.get("arguments", next(iter(arguments.values())))
    if kind == "web_search_call" and isinstance(arguments, dict):
        outcome, arguments = outcome or arguments.get("sources"), _without(arguments, "sources")
    elif kind == "image_generation_call" and item.get("result"):
        outcome = [{"type": "image", "base64": item["result"]}]
    call = _call(item.get("name") or kind.removesuffix("_call"), arguments, identity, **flags)
    if outcome is None and kind not in _HOSTED:
        return [call]
    return [call, _result(item.get("status") if outcome is None else outcome, identity)]


def _harmony(item: Item) -> list[Item] | None:
    if isinstance(author := item.get("author"), dict) and "role" in author:
        return [{**_without(item, "author"), "role": author["role"], "name": author.get("name")}]
    first = item["content"][0] if isinstance(item.get("content"), list) and item["content"] else None
    if isinstance(first, dict) and first.get("type") in ("system_content", "developer_content"):
        groups = first["tools"].values() if isinstance(first.get("tools"), dict) else ()
        options = {"model_identity": first.get("model_identity")}
        options["reasoning_effort"] = str(first.get("reasoning_effort") or "").lower()
        said = [*_listed(first.get("instructions")), *item["content"][1:]]
        return [
            {TOOLS: [tool for group in groups for tool in _listed(dig(group, "tools"))]},
            {OPTIONS: {name: value for name, value in options.items() if value}},
            *([{"role": "system", "content": said}] if said else []),
        ]
    channel, recipient = item.get("channel"), item.get("recipient")
    if channel not in ("analysis", "commentary", "final") and not str(recipient).startswith("functions."):
        return None
    rest = _without(item, "channel", "recipient", "content_type")
    if item.get("role") != "assistant":
        name = str(rest.pop("name", None) or item.get("role"))
        is_result = item.get("role") == "tool" or name.startswith("functions.")
        return [rest | {"role": "tool", "name": name.removeprefix("functions.")} if is_result else rest]
    if recipient not in (None, "", "all", "user"):
        text = dig(first, "text") if first else item.get("content")
        is_function = str(recipient).startswith("functions.") or isinstance(structure_of(text), dict)
        name = str(recipient).removeprefix("functions.")
        return [_call(name, text if is_function else {FREE_TEXT: text}, None, **flags_of(item))]
    if channel == "analysis":
        return [_without(rest, "content") | {"reasoning_content": item.get("content"), JOINS: True}]
    return [rest]


def _langchain(item: Item) -> list[Item] | None:
    if item.get("type") == "constructor" and isinstance(item.get("kwargs"), dict):
        return [{**item["kwargs"], "type": dig(item, "id.-1")}]
    if isinstance(kind := item.get("type"), str) and (found := re.fullmatch(r"([A-Z]\w+)Message(Chunk)?", kind)):
        return [{**item, "type": found[1].lower()}]
    if isinstance(item.get("data"), dict) and "content" in item["data"] and ROLES.get(str(kind)):
        return [{**item["data"], "type": kind}]
    if item.get("invalid_tool_calls"):
        raise RecordError("has invalid_tool_calls, whose arguments are not a JSON object.")
    if not isinstance(more := item.get("additional_kwargs"), dict):
        return None
    known = {key: more[key] for key in (*CALLS_KEYS, *REASONING_KEYS, "refusal") if more.get(key) and not item.get(key)}
    if item.get("tool_calls"):
        known.pop("function_call", None)
    return [_without(item, "additional_kwargs") | known]


def is_openhands(item: Item) -> bool:
    is_old = isinstance(item.get("args"), dict) if "action" in item else "observation" in item and "content" in item
    return item.get("source") in ("agent", "user", "environment") and (is_old or isinstance(item.get("kind"), str))


def _openhands(item: Item) -> list[Item] | None:
    if "source" not in item or not is_openhands(item):
        return None
    if "kind" not in item:
        return _openhands_action(item) if "action" in item else _openhands_observation(item)
    kind, identity = item["kind"], item.get("tool_call_id")
    if kind == "SystemPromptEvent":
        texts = [dig(item, f"{key}.text") for key in ("system_prompt", "dynamic_context")]
        # Its SDK stores a tool's class, and no schema, unless that is in OpenAI's form.
        tools = [each for each in _listed(item.get("tools")) if dig(each, "function") or dig(each, "parameters")]
        return [{TOOLS: tools}, {"role": "system", "content": "\n\n".join(map(str, filter(None, texts)))}]
    if kind == "ActionEvent":
        said = {key: item[key] for key in ("reasoning_content", "thinking_blocks") if item.get(key)}
        call = {"role": "assistant", "content": item.get("thought") or "", "tool_calls": [item.get("tool_call")]}
        return [call | said | {JOINS: True}]
    if kind in ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation"):
        body = item.get("observation") or item.get("error") or item.get("rejection_reason")
        return [_result(body.get("content", body) if isinstance(body, dict) else body, identity)]
    return None if "ToolCall" in str(kind) else []


def _openhands_action(item: Item) -> list[Item]:
    action, args, identity = item["action"], item["args"], dig(item, "tool_call_metadata.tool_call_id")
    written = dig(item, "tool_call_metadata.model_response.choices.0.message")
    for at, call in enumerate(_listed(dig(written, "tool_calls"))):
        if dig(call, "id") == identity:
            said = {} if at else {key: written.get(key) for key in ("content", "reasoning_content")}
            return [{"role": "assistant", **said, "tool_calls": [call], JOINS: True}]
    if action in ("message", "system"):
        role = "system" if action == "system" else "assistant" if item["source"] == "agent" else "user"
        images = [{"type": "image", "url": url} for url in _listed(args.get("image_urls"))]
        content = [args.get("content") or "", *images] if images else args.get("content")
        return [{TOOLS: args.get("tools")}, {"role": role, "content": content}]
    if item["source"] != "agent" or action in ("null", "recall", "change_agent_state", "condensation"):
        return []
    name = dig(item, "tool_call_metadata.function_name") or action
    return [_call(name, _without(args, "thought"), identity, content=args.get("thought") or "")]


def _openhands_observation(item: Item) -> list[Item]:
    if item["observation"] in ("null", "recall", "agent_state_changed", "condense"):
        return []
    identity = dig(item, "tool_call_metadata.tool_call_id")
    if identity is None and (item.get("cause") is None or item["source"] == "user"):
        return [{"role": "user", "content": item["content"]}]
    return [_result(item["content"], identity)]


def _swe_agent(item: Item) -> list[Item] | None:
    if item.get("role") == "exit":  # how mini-swe-agent's run ended, which no model saw
        return []
    if item.get("role") == "system" and item.get("system_prompt") and not first_key(item, USUAL_KEYS["content"]):
        return [_without(item, "system_prompt", "content") | {"content": item["system_prompt"]}]
    if "tool_call_ids" not in item and "is_demo" not in item:
        return None
    turn = _without(item, "tool_call_ids", "is_demo") | ({"train": False} if item.get("is_demo") else {})
    ids = _listed(item.get("tool_call_ids"))
    return [turn | {"tool_call_id": ids[0]} if len(ids) == 1 and item.get("role") == "tool" else turn]


def _flat_call(item: Item) -> list[Item] | None:
    """A call or a result that is a message of its own, with its fields beside its role."""
    role = item.get("role") or item.get("from")
    if not isinstance(role, str):
        return None
    if role in (*CALL_ROLES, *JOINED_CALL_ROLES, "tool_use", "tool-call") or (
        role == "assistant" and "arguments" in item
    ):
        if not first_key(item, CALL_NAMES) or first_key(item, CALLS_KEYS):
            return None
        item = _respelt(item, CALL_ARGUMENTS, _ARGUMENTS)
        call = {key: item[key] for key in (*CALL_NAMES, *CALL_ARGUMENTS, *CALL_IDS) if key in item}
        rest = _without(item, *call, "from", "type")
        if not first_key(call, CALL_ARGUMENTS) and (key := first_key(item, ("content", "value"))):
            inner = structure_of(rest.pop(key))
            call |= inner if isinstance(inner, dict) and inner.get("name") == call.get("name") else {"arguments": inner}
        return [rest | {"role": "assistant", "tool_calls": [call], JOINS: True}]
    turn = _respelt(item, USUAL_KEYS["content"], _BODY) if ROLES.get(role) == "tool" else item
    return None if turn is item else [turn]


def _spellings(item: Item) -> list[Item] | None:
    """Other names for a role, for a result's id, and for text, calls and reasoning."""
    key = "role" if "role" in item else "type"
    if (role := _OTHER_ROLES.get(str(item.get(key)).lower())) is not None:
        return [{**item, key: role}]
    if key == "type" and item.get(key) in ("info", "warning", "error") and {"timestamp", "content"} <= item.keys():
        return []  # Gemini CLI's notices, which no model saw
    if ROLES.get(str(item.get(key))) == "tool":
        other = None if "tool_call_id" in item else first_key(item, CALL_IDS[:-2])
        return None if other is None else [_without(item, other) | {"tool_call_id": item[other]}]
    if item.get("content") == "" and (other := next((x for x in ("text", "value", "refusal") if item.get(x)), None)):
        return [_without(item, other) | {"content": item[other]}]
    if ROLES.get(str(item.get(key) or item.get("from"))) != "assistant":
        return None
    other = first_key(item, _OTHER_CALLS)
    if other and isinstance(item[other], list | dict) and not any(map(item.get, CALLS_KEYS)):
        return [_without(item, other) | {"tool_calls": _listed(item[other])}]
    if not first_key(item, _OTHER_REASONING):
        return None
    turn = _without(item, *_OTHER_REASONING)
    texts = [
        each
        if isinstance(each, str)
        else dig(each, first_key(each, ("text", "thinking", "summary", "description")) or "")
        for name in _OTHER_REASONING
        for each in _listed(item.get(name))
        if isinstance(each, str | dict)
    ]
    # SWE-agent repeats as a thought what the content says.
    said = " ".join(str(turn.get(name) or "") for name in USUAL_KEYS["content"])
    texts = [each for each in texts if isinstance(each, str) and each.strip() not in said]
    if texts and not any(turn.get(name) for name in REASONING_KEYS):
        turn["reasoning_content"] = "\n\n".join(dict.fromkeys(texts))
    return [turn]


def _calls(item: Item) -> list[Item] | None:
    """Calls that take free text, that hold their own results, or that the content repeats."""
    key = first_key(item, CALLS_KEYS)
    if key is None or not isinstance(item[key], list) or not all(isinstance(each, dict) for each in item[key]):
        return None
    calls, results, content = [], [], item.get("content")
    for call in item[key]:
        if isinstance(custom := call.get("custom"), dict):
            call = {"id": call.get("id"), "name": custom.get("name"), "arguments": {FREE_TEXT: custom.get("input")}}
        elif call.get("function_name"):
            call = _without(call, "function_name", "extra") | {"name": call["function_name"]}
        if isinstance(function := call.get("function"), dict):
            call = call | {"function": _respelt(function, CALL_ARGUMENTS, _ARGUMENTS)}
        else:
            call = _respelt(call, CALL_ARGUMENTS, _ARGUMENTS)
        if outcome := first_key(call, ("result", "output")):
            results.append(_result(call[outcome], call.get(first_key(call, CALL_IDS) or "")))
            call = _without(call, "result", "output")
        calls.append(call)
    if calls and isinstance(content, list):
        content = [part for part in content if part_kind(part) != "call"]
    if calls == item[key] and content == item.get("content"):
        return None
    return [{**item, key: calls, "content": content}, *results]


def _block(part: Any) -> Any:
    """A content part under the type by which it is usually known."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("server_tool_use", "mcp_tool_use", "toolCall", "server_tool_call"):
        return _without(part, "server_name") | {"type": "tool_use"}
    if kind == "text" and isinstance(part.get("text"), dict) and part["text"].keys() == {"value", "annotations"}:
        return part | {"text": part["text"]["value"]}  # OpenAI's Assistants
    if kind == "tool_call_response":  # OpenTelemetry
        return part | {"type": "tool_response"}
    if kind == "tool-result" and isinstance(part.get("output"), dict) and part["output"].keys() == {"type", "value"}:
        return part | {"output": part["output"]["value"]}  # Vercel's AI SDK
    if isinstance(kind, str) and kind.endswith("_tool_result"):
        body = part.get("content", part.get("output"))
        body = [_without(each, "encrypted_content") if isinstance(each, dict) else each for each in _listed(body)]
        return {"type": "tool_result", "tool_use_id": part.get(first_key(part, CALL_IDS) or ""), "content": body}
    if not isinstance(kind, str) or isinstance(part.get(kind), dict):
        return part
    if part_kind(part) == "call":
        return _respelt(part, CALL_ARGUMENTS, _ARGUMENTS)
    return _respelt(part, RESULT_BODIES, _BODY) if part_kind(part) == "result" else part


def _blocks(item: Item) -> list[Item] | None:
    """An answer during which the server ran tools holds their results, and so is several turns."""
    if "role" not in item and (part := _block(item)) is not item:  # a block with no message around it
        return [part]
    if not isinstance(content := item.get("content"), list):
        return None
    parts = list(map(_block, content))
    is_answer = ROLES.get(str(item.get("role") or item.get("type"))) == "assistant"
    cut = next((at for at, part in enumerate(parts) if is_answer and part_kind(part) == "result"), None)
    if cut is None:
        return None if parts == content else [{**item, "content": parts}]
    after = {"role": "assistant", "content": parts[cut + 1 :], **flags_of(item)}
    turns = [{**item, "content": parts[:cut]}, {"role": "tool", "content": [parts[cut]]}, after]
    return [turn for turn in turns if turn["content"]]


_READERS: tuple[Callable[[Item], list[Item] | None], ...] = (
    *(_event, _response, _responses, _harmony, _langchain, _openhands, _swe_agent),
    *(_flat_call, _spellings, _calls, _blocks),
)
