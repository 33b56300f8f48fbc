"""Content as a list of parts: text and media, and the reasoning, calls and results that some vendors put there."""

import ast
import json
from collections.abc import Iterable, Mapping
from typing import Any, cast

from hyper_parallel.data.constants import MODALITY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import (
    UNREADABLE_LITERAL,
    as_list,
    as_text,
    dig,
    first_key,
    from_json,
    is_blank,
    structure_of,
)
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.form import Call, Content, Function, Part
from hyper_parallel.data.text.conversation.names import (
    ANSWER_KEYS,
    BOOKKEEPING,
    CALL_ARGUMENTS,
    CALL_IDS,
    CALL_NAMES,
    HOLDERS,
    MEDIA_SOURCES,
    MERITS,
    PART_KINDS,
    RESULT_BODIES,
    ROLES,
    TEXT_BODIES,
    TOOL_GROUPS,
    TOOL_SCHEMAS,
)

# What a vendor's part says of how its medium is stored.
_STORAGE = ("mimeType", "mime_type", "media_type", "format", "source_type")
_BESIDE_AN_ANSWER = (
    *("id", "model", "usage", "finish_reason", "stop_reason", "answer_start", "aliases", "normalized_aliases"),
    *("normalized_value", "reasoning", "reasoning_content", "thinking", *MERITS),
)
# An object with all the keys of one of these is an API's response, a message's content or an agent's step.
_ENVELOPES = (
    *(("object", "id"), ("model", "done"), ("model", "usage"), ("choices.0.delta",), ("choices.0.finish_reason",)),
    *(("generations.0",), ("content_type", "text"), ("action", "observation"), ("error.message",)),
)


def part_kind(part: Any, typed: bool = False) -> str | None:
    """The kind of a content part, or None if it is not a part. With `typed`, a part must have a `type` key."""
    if not isinstance(part, Mapping):
        return None
    name = part.get("type")
    if name is None and not typed:
        name = first_key(part, PART_KINDS)
    return PART_KINDS.get(name) if isinstance(name, str) else None


def holds_parts(value: Any) -> bool:
    """Whether a value is unmistakably a list of parts. It is used where any other JSON is allowed too."""

    def is_part(part: Any) -> bool:
        return part_kind(part, typed=True) in ("text", "result", *MODALITY) or part_kind(part) == "result"

    return isinstance(value, list | tuple) and all(map(is_part, value))


def _is_candidate(value: Any) -> bool:
    return isinstance(value, Mapping) and all(first_key(value, keys) for keys in (MERITS, (*ANSWER_KEYS, "answer")))


def held_turns(value: Any, depth: int = 3) -> str | None:
    """What a list or an object holds that must not become text: messages, items or candidates; or else None."""
    if isinstance(value, Mapping):
        if str(value.get("role") or value.get("from")).lower() in ROLES and len(value) > 1:
            return "messages"
        if part_kind(value, typed=True) in ("call", "result", "reasoning") or first_key(value, CALL_IDS[:-1]):
            return "calls or results"
        if any(isinstance(dig(value.get(key), "0"), Mapping) and key != "choices" for key in HOLDERS if key in value):
            return "messages or candidates"
    elif not isinstance(value, list | tuple):
        return None
    elif len(value) > 1 and all(map(_is_candidate, value)):
        return "candidates"
    inner = value.values() if isinstance(value, Mapping) else value
    return next(filter(None, (held_turns(each, depth - 1) for each in inner)), None) if depth else None


def holds_call(value: Any, depth: int = 3) -> bool:
    """Whether a list or an object has a tool's name with its arguments anywhere in it. A schema has parameters."""
    if isinstance(value, Mapping):
        if first_key(value, CALL_NAMES) and first_key(value, ("arguments", "args", "input")):
            return True
        value = list(value.values())
    return bool(depth) and isinstance(value, list) and any(holds_call(each, depth - 1) for each in value)


def is_structured_answer(value: Any) -> bool:
    """Whether a list or an object plainly is the answer. Texts in a list may be alternatives, and `text` may be it."""
    if isinstance(value, Mapping):
        if any(all(dig(value, path) is not None for path in paths) for paths in _ENVELOPES):
            return False
        return not first_key(value, ANSWER_KEYS) or not value.keys() <= {*ANSWER_KEYS, *_BESIDE_AN_ANSWER}
    return not any(
        isinstance(each, str) or (isinstance(each, Mapping) and ("model" in each or not is_structured_answer(each)))
        for each in value
    )


class ContentParts:
    """Splits a message's content into text and media, reasoning, calls, tools, and results as tool messages."""

    def __init__(self, content: Any, notes: set[str]) -> None:
        self._notes = notes
        self._shown: list[Part] = []
        self._text = ""
        self.reasoning: list[str] = []
        self.calls: list[Call] = []
        self.results: list[dict[str, Any]] = []
        self.tools: list[dict[str, Any]] = []
        # An object that is no part, and so has become its JSON.
        self.json: Mapping[str, Any] | None = None
        if isinstance(content, str):
            self._text = content
            return
        if isinstance(content, Mapping):
            if isinstance(content.get("parts"), list):
                content = content["parts"]
            elif part_kind(content, typed=True) or (part_kind(content) and len(content) == 1):
                content = [content]
        if isinstance(content, list | tuple):
            for part in content:
                self._add({"text": part} if isinstance(part, str) else part)
        else:
            self._text = as_text(content, "has a content that")
            if isinstance(content, Mapping):
                self.json = content

    @property
    def content(self) -> Content:
        return self._shown or self._text

    def _add(self, part: Any) -> None:
        kind = part_kind(part)
        if kind is None:
            found = part.get("type") or ", ".join(map(str, part)) if isinstance(part, Mapping) else type(part).__name__
            raise RecordError(
                f"has a content part of type {found!r:.60}; use text, image, video or audio, "
                "or reasoning, a tool call or a tool result."
            )
        # Parquet and Arrow give every part every key, with nulls.
        part = {key: value for key, value in part.items() if value is not None}
        name = str(part.get("type") or first_key(part, PART_KINDS))
        # The data lies beside the type, or in an object under the type's name.
        inner = part[name] if isinstance(part.get(name), Mapping) else part
        if inner is not part and kind in ("call", "result", "reasoning"):
            self._notes.update(unused_keys("part_key", part, [name]))
        if kind == "text" and not part.pop("thought", False):
            self._shown.append({"type": "text", "text": self._body(part, "text")})
        elif kind in ("text", "reasoning"):
            self.reasoning.append(self._body(inner, "reasoning"))
        elif kind == "call":
            written = None if first_key(inner, CALL_NAMES) else first_key(inner, (*TEXT_BODIES, name))
            self.calls += read_calls(inner[written] if written else inner, self._notes)
        elif kind == "result":
            self.results.append(self._result(inner))
        elif kind == "json":
            self._shown.append(
                {"type": "text", "text": as_text(part.get("json", part.get("value")), "has a part that")}
            )
        elif kind == "tools":
            self.tools += read_tools(part.get("value", part.get("tools"))) or []
        elif kind == "hidden":
            self._notes.add(note("part", name))
        else:
            self._shown.append(_medium(kind, name, part))

    def _body(self, part: Mapping[str, Any], kind: str) -> str:
        key = next((key for key in TEXT_BODIES if not is_blank(part.get(key))), None) or first_key(part, TEXT_BODIES)
        if key is None and kind == "text":
            raise RecordError("has a text part that must be text, not null.")
        self._notes.update(unused_keys("part_key", part, [key]))
        body = part[key] if key else ""
        if kind == "reasoning" and isinstance(body, list | Mapping):
            return reasoning_text(body, self._notes)
        return as_text(body, f"has a {kind} part that")

    def _result(self, part: Mapping[str, Any]) -> dict[str, Any]:
        keys = [first_key(part, names) for names in (RESULT_BODIES, CALL_IDS, CALL_NAMES)]
        body, identity, name = (key and part[key] for key in keys)
        succeeded = ["is_error"] * (part.get("is_error") is False)
        self._notes.update(unused_keys("part_key", part, [*keys, *succeeded]))
        if isinstance(body, list) and all(part_kind(each) and (len(each) == 1 or "type" in each) for each in body):
            content = ContentParts(body, self._notes).content
        else:
            content = as_text(body, "has a tool result that")
        message = {"role": "tool", "content": content, "tool_call_id": identity, "name": name}
        return {key: value for key, value in message.items() if value is not None}


def reasoning_text(value: Any, notes: set[str]) -> str:
    if not isinstance(value, list | tuple | Mapping):
        return as_text(value, "has reasoning that")
    parts = ContentParts([value] if isinstance(value, Mapping) else value, notes)
    if parts.calls or parts.results or any(part["type"] != "text" for part in parts.content if isinstance(part, dict)):
        raise RecordError("has reasoning that must be text.")
    return "\n\n".join([*parts.reasoning, *(part["text"] for part in parts.content if isinstance(part, dict))])


def _medium(kind: str, name: str, part: Part) -> Part:
    """A medium's part under the usual keys. `name` is its type as the record spells it. Its options stay."""
    inner = part[name] if isinstance(part.get(name), Mapping) else part
    if kind == "file":
        mime = str(inner.get("mimeType") or inner.get("mime_type"))
        if (kind := mime.partition("/")[0]) not in MODALITY:
            raise RecordError(f"has a file of type {mime!r:.60}; use text, image, video or audio.")
    for path, key in MEDIA_SOURCES.items():
        if isinstance(source := dig(inner, path), str | bytes) or (path == "content" and isinstance(source, list)):
            used = (name, path.partition(".")[0], *_STORAGE)
            options = {each: value for each, value in (part | dict(inner)).items() if each not in used}
            key = "bytes" if isinstance(source, bytes) else kind if isinstance(source, list) else key
            return {each: value for each, value in options.items() if value is not None} | {"type": kind, key: source}
    part = part | {"type": kind}
    if isinstance(link := part.pop(f"{kind}_url", None), Mapping):
        return {key: value for key, value in link.items() if value is not None} | part
    return part if link is None else part | {"url": link}


def unused_keys(kind: str, owner: Mapping[str, Any], used: Iterable[str | None]) -> list[str]:
    """A note for each key of `owner` that holds something and is not in `used`."""
    left = owner.keys() - used
    return [note(kind, key) for key in left if key not in BOOKKEEPING and not is_blank(owner[key])]


def read_calls(calls: Any, notes: set[str]) -> list[Call]:
    calls = from_json(calls, "has a tool call that")
    return [_read_call(call, notes) for call in (calls if isinstance(calls, list | tuple) else [calls]) if calls]


def is_usual_call(call: Any) -> bool:
    """Whether it is in OpenAI's form, with nothing missing and nothing more."""
    if type(call) is not dict or len(call) != 3 or call.get("type") != "function" or type(call.get("id")) is not str:
        return False
    if type(function := call.get("function")) is not dict or len(function) != 2:
        return False
    name, arguments = function.get("name"), function.get("arguments")
    return type(name) is str and bool(name.strip() and arguments) and type(arguments) in (str, dict)


def _read_call(call: Any, notes: set[str]) -> Call:
    """One call, whose arguments may still be JSON."""
    if is_usual_call(call):
        own: Function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
        return {"id": call["id"], "type": "function", "function": own}
    if not isinstance(call := structure_of(call), Mapping):
        raise RecordError("has a tool call with no function name.")
    fields = dict(call)
    if isinstance(inner := call.get("function"), Mapping):
        fields |= {key: each for key, each in inner.items() if each is not None}
    name_key, id_key = first_key(fields, CALL_NAMES), first_key(call, ("id", *CALL_IDS))
    if name_key is None or not isinstance(fields[name_key], str) or not fields[name_key].strip():
        raise RecordError("has a tool call with no function name.")
    arguments_key = next((key for key in CALL_ARGUMENTS if fields.get(key)), None)
    arguments = fields[arguments_key] if arguments_key else {}
    if not isinstance(arguments, str | Mapping):
        raise RecordError("has a tool call whose arguments are neither an object nor a JSON string.")
    notes.update(unused_keys("call_key", fields, (name_key, arguments_key, "function", *CALL_IDS)))
    # Where a call has both, its result names the call_id.
    read: Call = {"type": "function", "function": {"name": fields[name_key], "arguments": cast(Any, arguments)}}
    return {"id": call.get("call_id") or call[id_key], **read} if id_key else read


def parse_written_calls(text: str) -> list[Call] | None:
    """Parse tool calls from JSON, or from lines such as `tide(port="Leith")`. Any other text gives None."""
    try:
        if not isinstance(calls := structure_of(text), str):
            return read_calls(calls, set())
        calls = []
        for statement in ast.parse(text.strip()).body:
            if not isinstance(statement, ast.Expr):
                return None
            for call in statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]:
                if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                    return None
                arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in call.keywords}
                calls.append({"name": ast.unparse(call.func), "arguments": json.loads(json.dumps(arguments))})
        return read_calls(calls, set())
    except UNREADABLE_LITERAL:
        return None


class _JsonConstants(ast.NodeTransformer):
    """Reads true, false and null, which written calls spell as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    if not tools:
        return None
    tools = from_json(tools, "its tools")
    if isinstance(tools, Mapping) and (isinstance(tools.get("name"), str) or first_key(tools, TOOL_GROUPS)):
        tools = [tools]
    schemas = []
    for tool in as_list(tools or [], "its tools"):
        tool = from_json(tool, "a tool of its")
        if isinstance(tool, Mapping) and (group := first_key(tool, TOOL_GROUPS)):
            tool = tool[group]
            schemas += tool if isinstance(tool, list) else [tool]
        else:
            schemas.append(tool)
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise RecordError("its tools must be a list of JSON schemas.")
    return list(map(_in_openai_form, schemas)) or None


def _in_openai_form(tool: Any) -> dict[str, Any]:
    """Convert a tool's schema to OpenAI's form, which templates read. Other vendors give the bare function."""
    if "name" not in tool or "function" in tool:
        return tool
    if tool.get("parameters") is None and (key := first_key(tool, TOOL_SCHEMAS)):
        schema = tool[key]
        if isinstance(schema, Mapping) and list(schema) == ["json"]:
            schema = structure_of(schema["json"])
        tool = {name: value for name, value in tool.items() if name != key} | {"parameters": schema}
    return {"type": "function", "function": tool}
