"""Makes a conversation's calls exact: it parses their arguments, and ties each result to its call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import from_json
from hyper_parallel.data.text.conversation.form import Call, Turn

# The argument of a tool that takes free text, such as a patch.
FREE_TEXT = "input"


def parse_arguments(arguments: Any) -> Mapping[str, Any]:
    """Decode JSON once. A string inside it stays a string, whatever it holds."""
    try:
        parsed = from_json(arguments, "they")
    except RecordError as error:
        raise RecordError(f"has tool arguments that are not a JSON object: {error}") from None
    if not isinstance(parsed, dict | Mapping):
        raise RecordError(f"has tool arguments that are not a JSON object, but of type {type(parsed).__name__}.")
    return parsed


def tie_results(turns: list[Turn]) -> None:
    """Put each run of results in the order of their calls, and give each the name and the id of its call.

    Most templates print no ids, so a model knows a result's call only by its place.
    """
    waiting: list[Call] = []
    earlier: list[Call] = []
    at = 0
    while at < len(turns):
        stop = at + 1
        if calls := turns[at].get("tool_calls"):
            waiting = [*waiting, *calls] if at and "tool_calls" in turns[at - 1] else calls
            earlier += calls
        elif turns[at]["role"] == "tool":
            while stop < len(turns) and turns[stop]["role"] == "tool":
                stop += 1
            turns[at:stop], waiting = _tied(turns[at:stop], waiting, earlier)
        elif turns[at]["role"] == "assistant":
            waiting = []
        at = stop


def _tied(results: list[Turn], waiting: list[Call], earlier: list[Call]) -> tuple[list[Turn], list[Call]]:
    """The results in order, and the calls that still wait. A late result of an earlier turn's call comes first."""
    places = _places([each.get("tool_call_id") for each in results], [each.get("id") for each in waiting])
    if places.count(None) == len(places):
        places = _places([each.get("name") for each in results], [each["function"]["name"] for each in waiting])
        if None in places or sorted(cast(list[int], places)) != list(range(len(places))):
            places = [None] * len(places)
    late, placed, loose = [], [], []
    for result, place in zip(results, places, strict=True):
        if place is not None:
            placed.append((place, result))
        elif call := next((each for each in earlier if each.get("id", ()) == result.get("tool_call_id")), None):
            late.append(_answering(result, call))
        else:
            loose.append(result)
    taken = {place for place, _ in placed}
    free = [place for place in range(len(waiting)) if place not in taken]
    if len(loose) == len(free):
        placed, loose, free = [*placed, *zip(free, loose, strict=True)], [], []
    elif stray := next((each["tool_call_id"] for each in loose if "tool_call_id" in each and taken), None):
        raise RecordError(f"its tool result with the id {stray!r:.60} answers no call.")
    if free and free[0] < max(taken, default=0):
        call = waiting[free[0]]
        raise RecordError(
            f"its call {call.get('id', call['function']['name'])!r:.60} has no result, and a later call of that turn "
            "has one, which the model would take for the first."
        )
    placed.sort(key=lambda each: each[0])
    tied = [_answering(result, waiting[place]) for place, result in placed]
    return [*late, *tied, *loose], [waiting[place] for place in free[len(loose) :]]


def _places(labels: Sequence[Any], known: Sequence[Any]) -> list[int | None]:
    """Where each label stands in `known`. Equal labels take their places in turn, and then share the last."""
    places: list[int | None] = []
    for label in labels:
        found = [at for at, each in enumerate(known) if each == label and label is not None]
        places.append(next((at for at in found if at not in places), found[-1] if found else None))
    return places


def _answering(result: Turn, call: Call) -> Turn:
    tied = result.copy()
    tied["name"] = call["function"]["name"]
    if "id" in call:
        tied["tool_call_id"] = call["id"]
    return tied


def as_functions(tools: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    """Templates know only functions, so a vendor's other kinds of tool become the functions that their calls name."""
    for tool in tools:
        inner = tool.get("function") or tool.get("custom") or tool
        kind = isinstance(inner, Mapping) and (inner.get("type") or ("custom" if tool.get("custom") else None))
        if not isinstance(kind, str) or not (
            inner is not tool or re.fullmatch(r"[a-z]+(_\w+)+|shell|mcp|computer", kind)
        ):
            yield tool
        elif kind == "namespace" and isinstance(inner.get("tools"), list):
            yield from as_functions([{"function": each} for each in inner["tools"]])
        elif kind != "mcp":  # a server's tools come in an item of their own
            properties = {FREE_TEXT: {"type": "string", "description": ""}} if kind == "custom" else {}
            function = {
                "name": inner.get("name") or re.sub(r"(_use)?(_preview)?(_\d+)*$", "", kind),
                "description": inner.get("description") or "",
                "parameters": inner.get("parameters") or {"type": "object", "properties": properties},
            }
            yield {"type": "function", "function": function}
