"""Reads a log of events as one conversation for each thread.

Where events name their parents, a log is a tree: a retry or an edit begins a branch, and a side chain or a summary of
the context begins a new root. What branches share is trained on in the first of them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.event_log import KINDS, ThreadSorter, lineage
from hyper_parallel.data.online.record_values import dig, first_key
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.items import Item, read_item, unwrapped
from hyper_parallel.data.text.conversation.names import ROLES, USUAL_KEYS
from hyper_parallel.data.text.conversation.parts import part_kind

_OF_A_TOOL = re.compile(r"(?i)tool.?(call|use|result|exec)|tool\.|function.?call")


def read_log(events: Sequence[Any]) -> list[tuple[list[Any], tuple[str, ...]]]:
    """Each conversation's messages, with notes of the kinds of event that were passed over."""
    sorter, threads = ThreadSorter(), dict[int, list[tuple[int, Any]]]()
    for number, entry in enumerate(events, 1):
        # Early OpenHands pairs each action with its observation.
        for event in entry if isinstance(entry, list) and dig(entry, "0.action") else [entry]:
            if not isinstance(event, Mapping):
                raise RecordError(f"event {number} is of type {type(event).__name__}, and must be an object.")
            threads.setdefault(sorter.thread_of(event), []).append((number, event))
    return [each for thread in threads.values() for each in _read_thread(thread)]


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
