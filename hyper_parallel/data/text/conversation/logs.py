"""Reads a log of events as one conversation for each thread.

Where events name their parents, a log is a tree: a retry or an edit begins a branch, and a side chain or a summary of
the context begins a new root. What branches share is trained on in the first of them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.event_log import KINDS, ThreadSorter, lineage, thread_name
from hyper_parallel.data.online.record_values import dig, first_key
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.items import Item, read_item, unwrapped
from hyper_parallel.data.text.conversation.names import ROLES, USUAL_KEYS
from hyper_parallel.data.text.conversation.parts import part_kind

_OF_A_TOOL = re.compile(r"(?i)tool.?(call|use|result|exec)|tool\.|function.?call")
# A stream reports a message as it begins and grows, and again when its turn is over. The finished one counts.
_REPEATS = re.compile(r"message_(start|update)|turn_end|.*item\.(added|started|updated)")
# The keys by which a table's rows give their place in a conversation, and then their time.
_PLACES = ("turn", "turn_index", "turn_idx", "turn_number", "message_index", "seq", "sequence", "position", "order")
_TIMES = ("timestamp", "created_at", "createdAt", "create_time")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
# A key with such a name may be the same in a question and its answer without naming a conversation.
_OF_AN_EXCHANGE = re.compile(r"(?i)turn|round|step|exchange|invocation|request|model|time|date|_at$|lang")
_NAME_THREADS = "Give the messages of each conversation a conversation_id of their own."


def read_log(events: Sequence[Any], is_whole_file: bool) -> list[tuple[list[Any], tuple[str, ...]]]:
    """Each conversation's messages, with notes of the kinds of event that were passed over.

    A whole file may be a table of many conversations, whereas a record's own column is one unless its events say more.
    """
    sorter, threads = ThreadSorter(), dict[int, list[tuple[int, Any]]]()
    for number, entry in enumerate(events, 1):
        # Early OpenHands pairs each action with its observation.
        for event in entry if isinstance(entry, list) and dig(entry, "0.action") else [entry]:
            if not isinstance(event, Mapping):
                raise RecordError(f"event {number} is of type {type(event).__name__}, and must be an object.")
            threads.setdefault(sorter.thread_of(event), []).append((number, event))
    for thread in threads.values():
        if is_whole_file and not any(lineage(event)[1] for _, event in thread):
            _sort_rows(thread)
            _check_is_one_conversation(thread)
    return [each for thread in threads.values() for each in _read_thread(thread)]


def _sort_rows(events: list[tuple[int, Item]]) -> None:
    """A table that was exported from a database has its messages in any order."""
    for key in (*_PLACES, *_TIMES) if all(_role(event) and not unwrapped(event) for _, event in events) else ():
        values = [event.get(key) for _, event in events]
        are_times = all(isinstance(each, str) and _ISO_TIME.match(each) for each in values)
        if not (are_times or all(type(each) in (int, float) for each in values)):
            continue
        if values != sorted(cast(list[Any], values)):
            if key in _PLACES and len(set(values)) < len(values):
                raise RecordError(f"its messages are out of order by {key}, which also repeats. {_NAME_THREADS}")
            events.sort(key=lambda each: each[1][key])
        return


def _check_is_one_conversation(events: list[tuple[int, Item]]) -> None:
    """Refuse events that name no thread, if they look like several conversations."""
    if any(thread_name(event) for _, event in events):
        return
    said = [(event, inner) for _, event in events if _role(inner := unwrapped(event) or event)]
    roles = [_role(inner) for _, inner in said]
    if "assistant" not in roles:
        return
    if roles[0] == "system" and any(inner == said[0][1] for _, inner in said[roles.index("assistant") :]):
        raise RecordError(f"its system prompt comes again, where another conversation may begin. {_NAME_THREADS}")
    for key in said[0][0]:
        values = [event.get(key) for event, _ in said]
        if _OF_AN_EXCHANGE.search(key) or key in USUAL_KEYS["content"] or not {*map(type, values)} <= {str, int}:
            continue
        asking, answering = (
            {value for value, own in zip(values, roles, strict=True) if own == role} for role in ("user", "assistant")
        )
        if len(answering) > 1 and answering <= asking:
            raise RecordError(f"its key {key!r:.60} may tell {len(asking):,} conversations apart. {_NAME_THREADS}")


def _read_thread(events: list[tuple[int, Item]]) -> list[tuple[list[Any], tuple[str, ...]]]:
    links = [lineage(event) for _, event in events]
    is_tree = not {own for own, _ in links}.isdisjoint({parent for _, parent in links} - {None})
    branches: list[list[Item]] = [[]]
    # For each event, its branch and that branch's length after it.
    ends: dict[Any, tuple[list[Item], int]] = {}
    passed: dict[str, int] = {}
    for (number, event), (own, parent) in zip(events, links, strict=True):
        if is_tree and own in ends:  # a session that is resumed repeats its events
            continue
        try:
            turns = _turns_of(event)
        except RecordError as error:
            raise RecordError(f"event {number} {error}") from None
        if not turns:
            passed.setdefault(str(event.get(first_key(event, KINDS) or "", "others")), number)
        if history := dig(event.get("payload"), "replacement_history"):  # Codex has summarised its context
            system = [turn for turn in branches[-1][:1] if turn.get("role") == "system"]
            branches.append([*system, *(_as_context(turn) for each in history for turn in _turns_of(each))])
        branch, length = ends.get(parent) or (branches[-1], len(branches[-1]))
        if is_tree and own is not None and parent is None:
            length = 0
        if turns and not _goes_on(branch, length, turns[0]):
            if not length and _role(turns[0]) == "assistant":
                raise RecordError(f"event {number} is an answer, and no question leads to it by the events' parents.")
            branches.append(branch := list(map(_as_context, branch[:length])))
        branch += turns
        if own is not None:
            ends[own] = branch, len(branch) if turns else length
    read = [_whole_messages(branch) for branch in branches if branch]
    if any({"assistant"} <= set(map(_role, branch)) <= {"assistant", "tool"} for branch in read):
        raise RecordError(f"the thread of event {events[0][0]} has answers and no question. Keep a thread in one file.")
    if not any(_role(turn) == "tool" or turn.get("tool_calls") for branch in read for turn in branch):
        for kind, number in passed.items():
            if _OF_A_TOOL.search(kind):
                raise RecordError(f"event {number} is of type {kind!r:.60}, which is no known form of call or result.")
    return [(branch, tuple(note("event", kind) for kind in passed)) for branch in read]


def _turns_of(event: Any) -> list[Item]:
    """The messages in an event. An agent's notices, such as of an API's error, are none."""
    if not isinstance(event, Mapping):
        raise RecordError("holds an item that is no object.")
    inner = unwrapped(event) or event
    if event.get("isApiErrorMessage") or inner.get("model") == "<synthetic>" or inner.get("type") == "ghost_snapshot":
        return []
    if inner.get("errorMessage") and inner.get("stopReason") in ("error", "aborted"):
        return []
    if event.get("partial") is True or _REPEATS.fullmatch(str(event.get("type"))):
        return []
    if event.get("type") == "session_meta" or ("instructions" in event and not first_key(event, (*KINDS, "role"))):
        about = event.get("payload") or event
        said = dig(about, "base_instructions.text") or dig(about, "base_instructions") or dig(about, "instructions")
        return [{"role": "system", "content": said}] if said else []
    if (turns := read_item(event)) is not None:
        return turns
    kind = event.get(first_key(event, KINDS) or "")
    if first_key(event, USUAL_KEYS["role"]) or part_kind(event, typed=True) in ("call", "result", "reasoning"):
        return [event]
    if kind is None or (str(kind).lower() in ROLES and "subtype" not in event and "level" not in event):
        return [event] if first_key(event, USUAL_KEYS["content"]) else []
    return []


def _role(turn: Item) -> str | None:
    content = turn.get("content")
    if isinstance(content, list) and content and part_kind(content[0]) == "result":
        return "tool"
    by_part = {"call": "assistant", "result": "tool"}.get(part_kind(turn, typed=True) or "")
    return ROLES.get(str(turn.get("role") or turn.get("type"))) or by_part


def _is_same_message(one: Item, other: Item) -> bool:
    is_answer = one.get("role") == other.get("role") == "assistant" and one.get("train") == other.get("train")
    are_blocks = isinstance(one.get("content"), list) and isinstance(other.get("content"), list)
    return is_answer and are_blocks and one.get("id") is not None and one.get("id") == other.get("id")


def _goes_on(branch: list[Item], length: int, turn: Item) -> bool:
    """Whether a turn continues the branch. Parallel calls and their results fork in the log, and yet are one branch."""
    if length == len(branch):
        return True
    if not length:
        return False
    answer = next((each for each in reversed(branch[:length]) if _role(each) != "tool"), {})
    is_one_round = all(_role(each) == "tool" or _is_same_message(answer, each) for each in branch[length:])
    return is_one_round and ("tool" in (_role(turn), _role(branch[length - 1])) or _is_same_message(answer, turn))


def _as_context(turn: Item) -> Item:
    return {**turn, "train": False} if _role(turn) == "assistant" else turn


def _whole_messages(turns: list[Item]) -> list[Item]:
    """Join the blocks of an answer, which a log may give an event each, with results between them."""
    joined: list[Item] = []
    last = None
    for turn in turns:
        if last is not None and _is_same_message(joined[last], turn):
            blocks = joined[last]["content"]
            joined[last] = {**turn, "content": [*blocks, *(each for each in turn["content"] if each not in blocks)]}
            continue
        last = last if _role(turn) == "tool" else len(joined)
        joined.append(turn)
    return joined
