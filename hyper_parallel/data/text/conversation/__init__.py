"""Reads a record in any common layout as typed conversations, which `form.py` describes.

`layouts.py` and `rankings.py` find a record's conversations, `columns.py` the turns of each, and `turns.py` builds
their messages, with `items.py` for each vendor's kinds of turn. What fits none of them is refused.

A slot is a key of `data.keys`, such as prompt or system. Each is filled from the first of its columns that holds
something. A null, an empty cell and NaN hold nothing. A number or a structured answer becomes its JSON, so that
JSON, CSV and Parquet give the same samples.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hyper_parallel.data.errors import ConfigError, RecordError, check_choice
from hyper_parallel.data.online.record_values import (
    as_flag,
    as_text,
    check_record,
    column_names,
    from_json,
    is_blank,
    structure_of,
)
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.columns import ColumnFinder, RawConversation, TurnFinder
from hyper_parallel.data.text.conversation.form import Conversation, Message, Preference, View, content_text
from hyper_parallel.data.text.conversation.layouts import LAYOUTS
from hyper_parallel.data.text.conversation.merits import RANKING_KEYS
from hyper_parallel.data.text.conversation.names import (
    MEDIA_KEYS,
    REASONING_KEYS,
    REASONING_SETTINGS,
    ROLES,
    USUAL_KEYS,
)
from hyper_parallel.data.text.conversation.parts import part_kind, read_tools, reasoning_text
from hyper_parallel.data.text.conversation.rankings import best_answers, ranked_pairs
from hyper_parallel.data.text.conversation.turns import BareTurn, MessageBuilder

__all__ = [
    "REASONING_KEYS",
    "TRAIN_ON",
    "USUAL_KEYS",
    "Conversation",
    "ConversationReader",
    "Message",
    "Preference",
    "check_keys",
    "check_roles",
    "read_conversation",
    "read_preference",
]

TRAIN_ON = ("assistant", "last", "all")
_Read = TypeVar("_Read")


def check_keys(keys: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check `data.keys`. Each value is a column, a dotted path into one, or false to leave that slot empty."""
    if keys is not None and not isinstance(keys, Mapping):
        raise ConfigError(f"data.keys={keys!r} must be a mapping, such as {{prompt: query, completion: reply}}.")
    given = {field: name for field, name in (keys or {}).items() if name is not None}
    for field, name in given.items():
        check_choice("A key of data.keys", field, (*USUAL_KEYS, *RANKING_KEYS, *MEDIA_KEYS))
        if (not isinstance(name, str) or not name) and (name is not False or field in ("role", "content")):
            raise ConfigError(f"data.keys.{field}={name!r} must be a column's name.")
    return given


def check_roles(roles: Mapping[Any, str] | None) -> dict[str, str]:
    if roles is not None and not isinstance(roles, Mapping):
        raise ConfigError(f"data.roles={roles!r} must be a mapping, such as {{customer: user, agent: assistant}}.")
    for name, role in (roles or {}).items():
        if not isinstance(role, str) or role not in ROLES:
            check_choice(f"data.roles.{name}", role, ("system", "user", "assistant", "tool", "tool_call"))
    return {str(name).strip().lower(): role for name, role in (roles or {}).items()}


class ConversationReader:
    """Reads records under `data.keys` and `data.roles`. It leaves them as they were, and a bad one is a RecordError."""

    def __init__(self, keys: Mapping[str, Any] | None = None, roles: Mapping[str, str] | None = None) -> None:
        self.keys, self.roles = keys or {}, roles or {}
        self.layouts, self.builder = LAYOUTS, MessageBuilder

    def conversations(self, record: Mapping[str, Any], notes: set[str] | None = None) -> list[Conversation]:
        """The record's conversation, or one for each thread of a trace. Of a pair or a ranking, the best side.

        `notes` is told what a ranking leaves out, which may be everything.
        """
        read = []
        for view in self._views(record, set() if notes is None else notes):
            finder, turns, turn_finder = self._open(view)
            read.append(_read(finder, turns, turn_finder.conversation())[0])
        return read

    def conversation(self, record: Mapping[str, Any]) -> Conversation:
        return _only(self.conversations(record))

    def preferences(
        self, record: Mapping[str, Any], as_texts: bool = False, notes: set[str] | None = None
    ) -> list[Preference]:
        """The record's pair, or each of a ranking's. With `as_texts`, two bare texts are not searched for turns."""
        check_record(record)
        views = ranked_pairs(record, self.keys, set() if notes is None else notes) if self.layouts else None
        return [self._pair(view, as_texts) for view in ([View(record)] if views is None else views)]

    def _pair(self, view: View, as_texts: bool) -> Preference:
        sides = []
        for is_chosen in (True, False):
            finder, turns, turn_finder = self._open(view)
            raw = turn_finder.pair(as_texts)
            answer = raw.answer if is_chosen else raw.rejected
            sides.append(_read(finder, turns, raw._replace(answer=answer, is_context=True), is_chosen))
        (chosen, shared), (rejected, _) = sides
        return Preference(chosen, rejected, shared)

    def _views(self, record: Any, notes: set[str]) -> list[View]:
        check_record(record)
        for columns, layout in self.layouts:
            if (columns is None or not record.keys().isdisjoint(columns)) and (views := layout(record, self.keys)):
                return views
        views = best_answers(record, self.keys, notes) if self.layouts else None
        return [View(record)] if views is None else views

    def _open(self, view: View) -> tuple[ColumnFinder, MessageBuilder, TurnFinder]:
        notes, keys = set(view.notes), {**self.keys, **view.keys} if view.keys else self.keys
        finder, turns = ColumnFinder(view.record, keys, notes), self.builder(keys, self.roles, notes)
        return finder, turns, TurnFinder(finder, turns)


def _only(read: list[_Read], kind: str = "conversations") -> _Read:
    if len(read) != 1:
        raise RecordError(f"it holds {len(read)} {kind}, and only one can be read here.")
    return read[0]


def read_conversation(
    record: Mapping[str, Any], keys: Mapping[str, Any] | None = None, roles: Mapping[str, str] | None = None
) -> Conversation:
    """A chat record in any known form as a `Conversation`; of a preference pair, the chosen side.

    `keys` and `roles` are those of `data=chat`. The record is left as it was. One that cannot be read is a RecordError.
    """
    return ConversationReader(keys, roles).conversation(record)


def read_preference(
    record: Mapping[str, Any],
    keys: Mapping[str, Any] | None = None,
    roles: Mapping[str, str] | None = None,
    as_texts: bool = False,
) -> Preference:
    return _only(ConversationReader(keys, roles).preferences(record, as_texts), "pairs")


def _read(
    finder: ColumnFinder, turns: MessageBuilder, raw: RawConversation, is_chosen: bool = True
) -> tuple[Conversation, int]:
    """The conversation, and how many of its messages are its history."""
    given = [*raw.history, *raw.answer]
    has_system = bool(given) and _add_system(finder, turns, given[0])
    shared, history = 0, len(raw.history)
    context = history if raw.is_context else 0
    for number, (turn, trained) in enumerate(zip(given, _mask(finder, turns, given, history), strict=True)):
        try:
            turns.add(turn, trained and number >= context)
        except RecordError as error:
            raise RecordError(f"message {number + 1} {error}") from None
        if number + 1 == history:
            shared = len(turns.messages)
    messages = turns.messages
    if is_chosen:
        _add_reasoning(finder, turns)
    options = turns.options | _options(finder)
    tools = turns.finish(read_tools(finder.first("tools")) or turns.tools or read_tools(options.pop("tools", None)))
    is_rejected = _is_rejected(finder)
    finder.note_unused()
    conversation = Conversation(
        messages,
        tools,
        frozenset(range(len(messages)) if is_rejected else turns.untrained),
        raw.is_pair and not has_system and not tools,
        frozenset(turns.contentless),
        is_rejected,
        options or None,
        turns.own_roles or None,
        frozenset(finder.notes),
    )
    return conversation, shared


def _add_system(finder: ColumnFinder, turns: MessageBuilder, first: Any) -> bool:
    """Add the system prompt from its column, unless the turns start with one. Return whether it was added."""
    if not (found := finder.all("system")) or not (found := [each for each in found if each.value]):
        return False
    if turns.role_of(first) == "system":
        if found[0].value in (first.values() if isinstance(first, Mapping) else first):
            finder.ignore(found[0])
        return False
    value = finder.take("system", found[0], found)
    inner = finder.structured(value)
    if (isinstance(inner, Mapping) and "parts" in inner) or (isinstance(inner, list) and all(map(part_kind, inner))):
        value = inner
    if isinstance(value, Mapping) and "parts" not in value:
        value = value.get("content", value)
    try:
        turns.add(BareTurn("system", value))
    except RecordError as error:
        raise RecordError(f"its system prompt {error}") from None
    return True


def _mask(finder: ColumnFinder, turns: MessageBuilder, given: Sequence[Any], history: int) -> list[bool]:
    """Whether to train on each turn, from a column with a flag for every turn or for every assistant turn.

    A column of any other length is left unused.
    """
    for found in finder.all("mask")[:1]:
        values = structure_of(found.value)
        flags = list(map(as_flag, values)) if isinstance(values, list | tuple) else []
        answers = [at for at, turn in enumerate(given) if turns.role_of(turn) == "assistant"]
        owners = next((each for each in (range(len(given)), range(history), answers) if len(each) == len(flags)), ())
        if owners and None in flags:
            raise RecordError(f"its {found.column} holds values other than 0 and 1, and a mask cannot weigh turns.")
        if owners:
            finder.take("mask", found)
            by_turn = dict(zip(owners, flags, strict=True))
            return [bool(by_turn.get(at, True)) for at in range(len(given))]
        if finder.keys.get("mask"):
            raise RecordError(f"its {found.column} must hold a 0 or a 1 for each of its {len(given)} messages.")
    return [True] * len(given)


def _add_reasoning(finder: ColumnFinder, turns: MessageBuilder) -> None:
    """A column of reasoning belongs to the last answer, unless that has its own."""
    if not (columns := finder.all("reasoning")):
        return
    messages = turns.messages
    found = [
        each
        for each in columns
        if isinstance(each.value, str | list) and str(each.value).strip().lower() not in (*REASONING_SETTINGS, "", "[]")
    ]
    if not found or not messages or messages[-1]["role"] != "assistant":
        return
    try:
        reasoning = reasoning_text(found[0].value, finder.notes)
    except RecordError:
        return
    last = messages[-1]
    written = content_text(last)
    if reasoning.strip() in written or reasoning == last.get("reasoning_content"):
        finder.ignore(found[0])
    elif "reasoning_content" not in last and "</think>" not in written:
        finder.take("reasoning", found[0], found)
        turns.set_reasoning(last, reasoning)


def _options(finder: ColumnFinder) -> dict[str, Any]:
    if (given := finder.first("template_options")) is None:
        return {}
    options = from_json(given, "its chat_template_kwargs")
    if not is_blank(options) and not isinstance(options, Mapping):
        raise RecordError(f"its chat_template_kwargs must be an object, not of type {type(options).__name__}.")
    return {str(name): value for name, value in (options or {}).items() if value is not None}


def _is_rejected(finder: ColumnFinder) -> bool:
    """Whether a label marks the answer as bad. False does, but 0 may be a class, and counts only in KTO's formats."""
    for found in finder.all("label")[:1]:
        flag, is_named = as_flag(found.value), bool(finder.keys.get("label"))
        if flag is None:
            if is_named:
                raise RecordError(f"its {found.column} (data.keys.label) is {found.value!r:.60}, not true or false.")
            return False
        is_word = as_text(found.value, "").strip().isalpha()
        columns = {name.strip().lower() for name in column_names(finder.record)}
        if is_named or is_word or found.name != "label" or columns == {"prompt", "completion", "label"}:
            finder.take("label", found)
            if not flag:
                finder.notes.add(note("rejected", found.column))
            return not flag
        if not flag:
            finder.ignore(found, "zero_label")
    return False
