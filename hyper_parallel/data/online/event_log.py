"""JSON files in which a conversation is not one object: a list of messages, or a log with an event on each line.

This only gathers a log's events into a record for each thread. `data/text/conversation/logs.py` reads them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.online.blocks import FAULT_KEY, FileBlock, RecordTooLargeError
from hyper_parallel.data.online.columns import SAMPLED_RECORDS, fold
from hyper_parallel.data.online.json_reader import JsonReader, parse_json
from hyper_parallel.data.online.record_values import dig, first_key
from hyper_parallel.data.transform import SkipLimit

# The column of a thread's record.
EVENTS = "events"
# The keys under which an event says what it is, and those under which it may hold a message.
KINDS = ("type", "kind", "event", "event_type", "record_type")
WRAPPERS = ("message", "payload", "item", "raw_item", "llm_message", "msg", "data")
# Threads may be interleaved, so all of a log is held in memory.
MAX_LOG_BYTES = 1 << 30

_SPEAKERS = ("user", "assistant", "human", "ai")
_OF_A_RECORD = {
    *("messages", "conversations", "conversation", "contents", "dialog", "dialogue", "turns", "chat", "replies"),
    *("prompt", "instruction", "question", "query", "problem", "input", "chosen", "steps", "trajectory", EVENTS),
}
_THREAD = re.compile(
    r"(session|conversation|conv|thread|chat|dialog|dialogue|trace|trajectory|episode|message_tree)_?id"
)
_ID = re.compile(r"(.*_)?id|.*Id")
_SIDE_CHAIN = ("agentId", "parent_tool_use_id", "isSidechain")
_LINKS = (("uuid", "parentUuid"), ("message_id", "parent_id"), ("id", "parentId"), ("id", "parent_id"))


def is_event(value: Mapping[str, Any]) -> bool:
    """Whether an object is one message, bare or wrapped, and not a whole record."""
    if not _OF_A_RECORD.isdisjoint(map(fold, map(str, value))):
        return False
    if first_key(value, ("role", "from", "author")) or value.get("type") in _SPEAKERS:
        return first_key(value, ("content", "value", "text", "parts", *WRAPPERS)) is not None
    is_openhands = value.get("source") in ("user", "agent") and "action" in value and "args" in value
    return is_openhands or "lc" in value or any(isinstance(value.get(x), dict) and "role" in value[x] for x in WRAPPERS)


def first_event(values: Iterable[Any]) -> Mapping[str, Any] | None:
    """The first of the first few objects that is a message, or None if a whole record comes before any."""
    for value in islice(values, SAMPLED_RECORDS):
        if not isinstance(value, Mapping):
            break
        if is_event(value):
            return value
        if not _OF_A_RECORD.isdisjoint(value) or not (first_key(value, KINDS) or "timestamp" in value):
            break
    return None


@lru_cache(maxsize=256)
def _thread_keys(keys: tuple[Any, ...]) -> list[str]:
    """A session may hold several conversations, so all count. Beside any other, a trace is one request of it."""
    found = sorted(key for key in keys if _THREAD.fullmatch(str(key).lower()))
    return [key for key in found if not key.lower().startswith("trace")] or found


def names_thread(event: Mapping[str, Any]) -> bool:
    return bool(_thread_keys(tuple(event)))


def thread_name(event: Mapping[str, Any]) -> str | None:
    if event.get("type") in ("session_meta", "session"):
        names = [dig(event, "payload.id") or event.get("id")]
    else:
        owner = event if names_thread(event) or not isinstance(event.get("metadata"), dict) else event["metadata"]
        names = [owner[key] for key in _thread_keys(tuple(owner))]
    return " ".join(dict.fromkeys(str(name) for name in names if name is not None)) or None


def lineage(event: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The event's id and its parent's, if the log links its events."""
    for own, parent in _LINKS:
        if parent in event and event.get(own) is not None:
            return str(event[own]), None if event[parent] is None else str(event[parent])
    return None, None


class ThreadSorter:
    """Numbers the threads of events that are given in order. One that names no session is of the latest."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._numbers: dict[tuple[str | None, str], int] = {}
        self._sessions: dict[str, str | None] = {}

    def thread_of(self, event: Mapping[str, Any]) -> int:
        (own, parent), named = lineage(event), thread_name(event)
        if parent in self._sessions and "uuid" in event:  # a session that is resumed goes on under a new id
            self._session = self._sessions[parent]
        elif named is not None:
            if self._session is None:  # the events so far led up to it
                self._numbers = {(named, side): number for (_, side), number in self._numbers.items()}
                self._sessions = dict.fromkeys(self._sessions, named)
            self._session = named
        if own is not None:
            self._sessions[own] = self._session
        side = str(next(filter(None, map(event.get, _SIDE_CHAIN)), ""))
        return self._numbers.setdefault((self._session, side), len(self._numbers))


class ChatJsonReader(JsonReader):
    """Reads JSON as `JsonReader` does, unless its values are single messages or events."""

    def _first_event(self, values: JsonReader) -> Mapping[str, Any] | None:
        def parsed(scanned: Iterable[Any]) -> Iterator[Any]:
            for data, *_ in islice(scanned, SAMPLED_RECORDS):
                with suppress(RecordError):
                    yield parse_json(data, None, False, True) if isinstance(data, bytes) else {}

        with suppress(DataError), closing(values.scan(0, float("inf"), 1)) as scanned:  # type: ignore[type-var]
            return first_event(parsed(scanned))
        return None

    @cached_property
    def layout(self) -> str:
        """An array of messages is one record, so it is read as an object is. With ids, they may be a table's rows."""
        plain = JsonReader(self.file, self.form, self.storage, self.options)
        if plain.layout != "array" or (event := self._first_event(plain)) is None:
            return plain.layout
        if len(self.head().strip().splitlines()) == 1 and self.form.ending != ".json":
            return "lines"
        return "array" if self.form.ending == ".json" and any(map(_ID.fullmatch, event)) else "objects"

    @cached_property
    def _is_log(self) -> bool:
        return self._first_event(self) is not None

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        """A thread's place is its number, by the order of first events."""
        if not self._is_log:
            yield from super().read(block, offset)
        elif block.start == 0:
            yield from ((number, data, number) for number, data in enumerate(self._threads(), 1) if number > offset)

    def number(self, place: int) -> int:
        return place if self._is_log else super().number(place)

    def where(self, place: int) -> str:
        return f"thread {place}" if self._is_log else super().where(place)

    def _threads(self) -> list[dict[str, Any]]:
        sorter, thread, total = ThreadSorter(), 0, 0
        sizes, events, faults = dict[int, int](), dict[int, list[Any]](), dict[int, str]()
        try:
            for data, first, after, number in self.scan(0, float("inf"), 1):
                if (total := total + after - first) > MAX_LOG_BYTES:
                    raise DataError(
                        f"{self.file.path} is a log of over {MAX_LOG_BYTES >> 30} GiB. Split it between its threads."
                    )
                try:
                    if not isinstance(data, bytes):
                        raise RecordError(data[FAULT_KEY])
                    thread = sorter.thread_of(event := parse_json(data, None, False))
                    events.setdefault(thread, []).append(event)
                except RecordError as error:  # it most likely belongs to the thread before it
                    faults.setdefault(thread, f"it has a bad event at {self.unit()} {number}: {error}")
                sizes[thread] = sizes.get(thread, 0) + after - first
        except RecordTooLargeError as error:
            where = f"{self.unit()} {error.number} of {self.file.path}"
            raise SkipLimit(0).refusal(f"{where}: {self.oversized()[FAULT_KEY]}") from None

        def record(thread: int) -> dict[str, Any]:
            if thread in faults:
                return {FAULT_KEY: faults[thread].rstrip(".")}
            if sizes[thread] > self.options.max_record_bytes:
                return self.options.oversized()
            return _reply_tree(events[thread]) or {EVENTS: events[thread]}

        return list(map(record, sizes))


def _reply_tree(events: list[Any]) -> dict[str, Any] | None:
    """Replies that are ranked are a tree of alternatives, as in OpenAssistant's table of messages."""
    if not any(each.get("rank") is not None and lineage(each)[1] for each in events):
        return None
    nodes = {lineage(each)[0]: each | {"replies": []} for each in events}
    roots: list[Any] = []
    for node in nodes.values():
        (nodes[parent]["replies"] if (parent := lineage(node)[1]) and parent in nodes else roots).append(node)
    return {"prompt": roots[0]} if len(roots) == 1 else {FAULT_KEY: f"its ranked replies have {len(roots)} roots"}
