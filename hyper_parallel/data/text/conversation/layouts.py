"""Reads the records whose conversations lie in no usual column. Each layout has one small reader.

A reader takes a record and `data.keys`. It returns None for a record of another layout, and else a `View` of each
conversation.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.event_log import EVENTS, is_event, names_thread
from hyper_parallel.data.online.record_values import column_names, dig, find_column, first_key, is_blank, structure_of
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.flags import flags_of
from hyper_parallel.data.text.conversation.form import View
from hyper_parallel.data.text.conversation.items import is_openhands, is_responses_item, unwrapped
from hyper_parallel.data.text.conversation.logs import read_log
from hyper_parallel.data.text.conversation.names import USUAL_KEYS

Record = Mapping[str, Any]
Layout = Callable[[Record, Mapping[str, Any]], list[View] | None]

# Where agents keep their messages or events. SWE-agent has the first two, and the messages are in the first.
_TRACES = ("history", "trajectory", "traj", EVENTS, "items", "trace", "transcript", "steps", "chat_history", "log")
_REQUESTS = ("request", "body", "responses_create_params")


def _has(record: Record, *slots: str) -> bool:
    """Whether a usual column of one of these slots holds something."""
    names = (name for slot in slots for name in USUAL_KEYS[slot] if "." not in name)
    return any(not is_blank(record.get(find_column(record, name) or "")) for name in names)


def _is_named(keys: Mapping[str, Any]) -> bool:
    return any(map(keys.get, ("messages", "prompt", "completion", "chosen")))


def _objects(value: Any) -> list[Any]:
    """A list of objects, also from its JSON. Any other value gives none."""
    value = structure_of(value)
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else []


def _atif(record: Record, keys: Mapping[str, Any]) -> list[View] | None:
    """The Agent Trajectory Interchange Format. A subagent's trajectory is a conversation of its own."""
    if _is_named(keys):
        return None
    if isinstance(inner := record.get("trajectory"), dict | str) and isinstance(inner := structure_of(inner), dict):
        record = {key: value for key, value in record.items() if key != "trajectory"} | inner
    steps = _objects(record.get("steps"))
    if not steps or "source" not in steps[0] or "message" not in steps[0]:
        return None
    turns = [turn for number, step in enumerate(steps, 1) for turn in _atif_step(step, number)]
    plain = {key: value for key, value in record.items() if key not in ("agent", "subagent_trajectories")}
    tools = dig(record.get("agent"), "tool_definitions") or record.get("tools")
    views = [View(plain | {"steps": turns, "tools": tools}, {"messages": "steps"})]
    for number, subagent in enumerate(_objects(record.get("subagent_trajectories")), 1):
        if not (own := _atif(subagent, keys)):
            raise RecordError(f"its subagent trajectory {number} has no steps.")
        views += own
    return views


def _atif_step(step: Any, number: int) -> list[Record]:
    source = step.get("source") if isinstance(step, dict) else None
    if source not in ("system", "user", "agent"):
        raise RecordError(f"step {number} has the source {source!r:.60}, and not system, user or agent.")
    turn = {"role": "assistant" if source == "agent" else source, "content": step.get("message")}
    turn |= {key: step[key] for key in ("reasoning_content", "tool_calls") if step.get(key)} | flags_of(step)
    if step.get("is_copied_context") or step.get("llm_call_count") == 0:  # no model wrote it in this run
        turn["train"] = False
    turns = [turn] if source != "system" or turn["content"] else []
    for result in _objects(dig(step.get("observation"), "results")):
        content = dig(result, "content")
        if "tool_calls" in turn:
            turns.append({"role": "tool", "content": content or "", "tool_call_id": dig(result, "source_call_id")})
        elif content:  # an agent that writes its commands as text is answered as by a user
            turns.append({"role": "user", "content": content})
    return list(turns)


def _api_log(record: Record, keys: Mapping[str, Any]) -> list[View] | None:
    """A request to an API beside its response, or the items of OpenAI's Responses."""
    is_bare = record.keys().isdisjoint((*_REQUESTS, "choices", "instructions", "response"))
    if _is_named(keys) or (is_bare and not _objects(record.get("input")) and not _objects(record.get("output"))):
        return None
    plain = dict(record)
    for name in _REQUESTS:
        if isinstance(request := structure_of(plain.get(name)), dict) and first_key(request, ("messages", "input")):
            del plain[name]
            plain |= request
    if isinstance(body := dig(plain.get("response"), "body"), dict):
        plain["response"] = body
    if not record.keys().isdisjoint(_REQUESTS) and (error := dig(plain.get("response"), "error")):
        raise RecordError(f"its response is an API's error, and no answer: {dig(error, 'message') or error!r:.80}.")
    if dig(plain.get("choices"), "0.message.role") and not _has(plain, "completion"):
        plain["response"] = {"choices": structure_of(plain.pop("choices"))}
    asked, output = _objects(plain.get("input")), _objects(plain.get("output"))
    has_items = any(map(is_responses_item, [*asked, *output])) or (asked and "role" in asked[0])
    is_responses = has_items or plain.get("instructions") or dig(plain.get("response"), "output.0.type")
    others = {key: value for key, value in plain.items() if key != "input"}
    if not is_responses or not plain.get("input") or _has(others, "messages", "prompt", "chosen"):
        return None if plain.keys() == record.keys() and body is None else [View(plain)]
    if plain.get("previous_response_id"):
        raise RecordError("it goes on from a previous_response_id, whose items it does not hold.")
    plain["input"] = asked or [{"role": "user", "content": plain["input"]}]
    if instructions := plain.pop("instructions", None):
        plain["input"] = [*(_objects(instructions) or [{"role": "system", "content": instructions}]), *plain["input"]]
    if any(map(is_responses_item, output)):
        plain["output"] = output
    is_answered = any(not is_blank(plain.get(name)) for name in ("output", "response", "completion"))
    return [View(plain, {} if is_answered else {"messages": "input"})]


def _is_log(items: list[Any]) -> bool:
    """Whether a list holds events, and not just the messages of one conversation."""
    if ("role" in items[0] and "content" in items[0]) or "from" in items[0]:
        return len(items[0]) > 2 and names_thread(items[0])
    return any(isinstance(each, dict) and (unwrapped(each) or is_openhands(each)) for each in items)


def _trace(record: Record, keys: Mapping[str, Any]) -> list[View] | None:
    """Messages or events under an agent's name for them, and SWE-agent's several attempts at one task."""
    if keys and (keys.get("messages") is False or (_is_named(keys) and not keys.get("messages"))):
        return None
    if type(usual := record.get("messages")) is list and _objects(usual) and not keys and not _is_log(usual):
        return None
    if (attempts := record.get("attempts")) and not keys.get("messages") and dig(attempts, "0.history"):
        return [view for each in _objects(attempts) for view in _trace(each, keys) or ()]
    for column in [keys["messages"]] if keys.get("messages") else filter(record.__contains__, ("messages", *_TRACES)):
        items = structure_of(record.get(column))
        if column in _TRACES and dig(items, "0.0.action"):
            return _threads(record, column, items)
        if not _objects(items):
            continue
        is_usual = column == "messages" or "messages" in keys
        is_log = column == EVENTS or _is_log(items)
        if is_usual or column_names(record) == [EVENTS]:
            return _threads(record, column, items) if is_log else None
        if _has(record, "messages", "chosen") or not any(isinstance(each, dict) and is_event(each) for each in items):
            continue
        is_history = column.endswith("history") and not record.keys().isdisjoint(USUAL_KEYS["completion"])
        if _has(record, "prompt") and (is_history or _has(record, "completion")):
            return None if is_history else [View(record, notes=(note("unread_turns", column),))]
        if is_log:
            return _threads(record, column, items)
        follows_prompt = items[0].get("role") == "assistant" and _has(record, "prompt")
        return [View({**record, column: items}, {"completion" if follows_prompt else "messages": column})]
    return None


def _threads(record: Record, column: str, events: list[Any]) -> list[View]:
    threads = read_log(events, column_names(record) == [EVENTS]) or [([], ())]
    return [View({**record, column: turns}, {"messages": column}, notes) for turns, notes in threads]


# Each reader, after the columns of which a record must have one to be shown to it. None stands for any record.
LAYOUTS: tuple[tuple[tuple[str, ...] | None, Layout], ...] = (
    (("steps", "trajectory"), _atif),
    ((*_REQUESTS, "input", "choices"), _api_log),
    (None, _trace),
)
