"""Tool calls and tool schemas, in the form that chat templates read."""

import ast
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.notes import note
from hyper_parallel.data.text.conversation.names import (
    BOOKKEEPING,
    CALL_ARGUMENTS,
    CALL_IDS,
    CALL_NAMES,
    TOOL_GROUPS,
    TOOL_SCHEMAS,
)
from hyper_parallel.data.text.conversation.values import (
    UNREADABLE_LITERAL,
    as_list,
    first_key,
    from_json,
    is_blank,
    structure_of,
)


def unused_keys(kind: str, owner: Mapping[str, Any], used: Iterable[str | None]) -> list[str]:
    """A note for each other key that holds something."""
    left = owner.keys() - used
    return [note(kind, key) for key in left if key not in BOOKKEEPING and not is_blank(owner[key])]


def read_calls(calls: Any, notes: set[str]) -> list[dict[str, Any]]:
    calls = from_json(calls, "has a tool call that")
    return [_read_call(call, notes) for call in (calls if isinstance(calls, list | tuple) else [calls]) if calls]


def _read_call(call: Any, notes: set[str]) -> dict[str, Any]:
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
    identity = {"id": call.get("call_id") or call[id_key]} if id_key else {}
    return identity | {"type": "function", "function": {"name": fields[name_key], "arguments": arguments}}


def parse_written_calls(text: str) -> list[dict[str, Any]] | None:
    """From JSON, or from lines such as `tide(port="Leith")`; None for any other text."""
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
                arguments = {each.arg: ast.literal_eval(_JsonWords().visit(each.value)) for each in call.keywords}
                calls.append({"name": ast.unparse(call.func), "arguments": json.loads(json.dumps(arguments))})
        return read_calls(calls, set())
    except UNREADABLE_LITERAL:
        return None


class _JsonWords(ast.NodeTransformer):
    """Such lines spell their values as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = from_json(tools or [], "its tools")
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
    return list(map(_wrapped, schemas)) or None


def _wrapped(tool: Any) -> dict[str, Any]:
    """Templates read OpenAI's form; the others hold the bare function, and have their own word for its parameters."""
    if "name" not in tool or "function" in tool:
        return tool
    if tool.get("parameters") is None and (key := first_key(tool, TOOL_SCHEMAS)):
        schema = tool[key]
        if isinstance(schema, Mapping) and list(schema) == ["json"]:
            schema = structure_of(schema["json"])
        tool = {name: value for name, value in tool.items() if name != key} | {"parameters": schema}
    return {"type": "function", "function": tool}
