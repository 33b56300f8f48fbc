"""Decides which column of a record fills each slot of a conversation, and notes the columns that are unused."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import (
    as_list,
    as_text,
    dig,
    find_column,
    is_blank,
    is_from_csv,
    is_missing,
    list_columns,
    structure_of,
)
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.names import LOOSE_MESSAGES, QUESTIONS, REFERENCE_ANSWERS, ROLES, USUAL_KEYS
from hyper_parallel.data.text.conversation.parts import ContentParts, part_kind
from hyper_parallel.data.text.conversation.turns import BareTurn, MessageBuilder, key_names

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")

# A final answer, such as a number or a formula, is no longer than this many characters.
_LONGEST_FINAL_ANSWER = 200


class ColumnValue(NamedTuple):
    """A column that was found: the `name` that was looked for, the record's spelling of it, and its value."""

    name: str
    column: str
    value: Any


def _texts(value: Any) -> list[str]:
    """What a column says, whatever its format: its texts in order, without the names of roles."""
    if isinstance(value, Mapping):
        value = [each for each in value.values() if not (isinstance(each, str) and each.lower() in ROLES)]
    if isinstance(value, list | tuple):
        return [text for each in value for text in _texts(each)]
    return [] if is_blank(value) else [str(value).strip()]


def _is_settled(slot: str, found: ColumnValue, other: ColumnValue) -> bool:
    """Whether `found` is the slot's column for certain, although `other` differs from it."""
    ours, theirs = ("\n".join(_texts(each.value)) for each in (found, other))
    if (found.name, other.name) == ("solution", "answer"):
        return len(theirs) <= max(len(ours), _LONGEST_FINAL_ANSWER)
    # A prompt may wrap its bare question, and a response may lead up to its final answer.
    return theirs in ours if slot == "prompt" or other.name == "answer" else theirs == ours


@lru_cache(maxsize=256)
def _candidates(columns: tuple[Any, ...], keys: tuple[tuple[str, Any], ...]) -> dict[str, list[str]]:
    """For each slot, the names that are worth looking for in a record with these columns."""
    folded = {str(column).strip().lower() for column in columns} | {str(column) for column in columns}
    return {
        slot: [
            name
            for name in key_names(dict(keys), slot)
            if folded & {name, name.lower(), name.partition(".")[0].lower()}
        ]
        for slot in USUAL_KEYS
    }


@lru_cache(maxsize=256)
def _column_note(column: str, slot: str) -> str:
    return note("column", f"{column} → {slot}")


class ColumnFinder:
    """Finds one record's columns by slot. It remembers which were taken, so that the rest can be reported."""

    def __init__(self, record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]) -> None:
        self.record, self.keys, self.notes = record, keys, notes
        self._names = _candidates(tuple(record), tuple(keys.items()))
        self._taken = {ONLINE_SOURCE_PATH_KEY}
        # The slots that came out empty, with their columns.
        self._empty: dict[str, str] = {}
        for slot in ("messages", "prompt", "completion", "chosen"):
            if keys.get(slot) and self._find(keys[slot]) is None:
                raise RecordError(f"it has no column {keys[slot]} (data.keys.{slot}); {list_columns(record)}.")

    def _find(self, name: str) -> ColumnValue | None:
        if (column := find_column(self.record, name)) is not None:
            return ColumnValue(name, column, self.record[column])
        head, _, path = name.partition(".")
        column = find_column(self.record, head) if path else None
        value = None if column is None else dig(self.record[column], path)
        return None if value is None else ColumnValue(name, f"{column}.{path}", value)

    def may_have(self, slot: str) -> bool:
        return bool(self._names[slot])

    def has(self, slot: str) -> bool:
        """Whether the record has a column for the slot, even an empty one."""
        return any(map(self._find, self._names[slot]))

    def empty_text(self, slot: str) -> ColumnValue | None:
        """The slot's column that holds an empty string, if any. `all` leaves such columns out."""
        found = filter(None, map(self._find, self._names[slot]))
        return next((each for each in found if isinstance(each.value, str) and not each.value), None)

    def all(self, slot: str) -> list[ColumnValue]:
        """The slot's columns that hold something and are not taken yet, best first."""
        if not (names := self._names[slot]):
            return []
        return [
            found
            for found in map(self._find, names)
            if found and not is_missing(found.value) and found.column not in self._taken
        ]

    def take(self, slot: str, found: ColumnValue, rivals: list[ColumnValue] | None = None) -> Any:
        """Use a column for the slot and return its value. Note any of `rivals` that could be meant instead."""
        self._taken.add(found.column)
        self.notes.add(_column_note(found.column, slot))
        for rival in rivals or ():
            if rival.column not in self._taken and not is_blank(rival.value):
                self._taken.add(rival.column)
                if rival.value == found.value:
                    continue
                if self.keys.get(slot) or _is_settled(slot, found, rival):
                    self.notes.add(note("other_column", rival.column))
                else:
                    self.notes.add(note("rival", found.column, rival.column, slot))
        return found.value

    def first(self, slot: str) -> Any:
        """Take the slot's best column and return its value, or None if there is none."""
        found = self.all(slot)
        return self.take(slot, found[0], found) if found else None

    def ignore(self, found: ColumnValue, kind: str | None = None) -> None:
        """Keep a column from being reported as unused, because it repeats another or gets a note of `kind`."""
        self._taken.add(found.column)
        if kind is not None:
            self.notes.add(note(kind, found.column))

    def structured(self, value: Any) -> Any:
        """Parse a list or an object in a CSV record, which can hold one only as text."""
        return structure_of(value) if isinstance(value, str) and is_from_csv(self.record) else value

    def note_empty(self, slot: str) -> None:
        """Unless the user has named the empty column, any unused one that holds words may then be meant."""
        if slot not in self.keys and (found := next(filter(None, map(self._find, self._names[slot])), None)):
            self._empty[slot] = found.column

    def note_unused(self) -> None:
        for column, value in self.record.items():
            if column not in self._taken:
                self._note_unused(str(column), value)

    def _note_unused(self, column: str, value: Any) -> None:
        if column in self._taken or is_blank(value):
            return
        if not any(taken.startswith(f"{column}.") for taken in self._taken):
            self.notes.add(note("unused", column))
            if self._empty and isinstance(value, str) and len(value.split()) > 1:
                self.notes.update(note("elsewhere", empty, column, slot) for slot, empty in self._empty.items())
        elif isinstance(value := structure_of(value), Mapping):
            for key, inner in value.items():
                self._note_unused(f"{column}.{key}", inner)


class RawConversation(NamedTuple):
    """A record's turns, still in its own format. `rejected` is the alternative to `answer` in a preference pair.

    is_context: the history is only a prompt, so the answers within it are not targets.
    is_pair: it is a bare prompt and completion.
    """

    history: Sequence[Any]
    answer: Sequence[Any] = ()
    rejected: Sequence[Any] = ()
    is_context: bool = False
    is_pair: bool = False


def _from_texts(chosen: str, rejected: str) -> RawConversation:
    """Split two whole texts into their common prompt and two answers, at the same character as TRL does."""
    last = min(len(chosen), len(rejected)) - 1
    at = next((at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), None)
    at = last if at is None else at - chosen.endswith(" ", 0, at)
    if not at and chosen != rejected:
        raise RecordError("it has no prompt, and its two answers do not begin alike. Name one with +data.keys.prompt=.")
    better, worse = ([BareTurn("assistant", text[at:])] for text in (chosen, rejected))
    return RawConversation([BareTurn("user", chosen[:at])], better, worse, True, True)


class TurnFinder:
    """Finds a record's history and answers. It uses `turns` only to recognise turns and their roles."""

    def __init__(self, finder: ColumnFinder, turns: MessageBuilder) -> None:
        self._finder, self._turns = finder, turns

    def conversation(self) -> RawConversation:
        finder, keys = self._finder, self._finder.keys
        listed = [each for each in finder.all("messages") if "messages" in keys or self._could_be_messages(each)]
        wants_pair = "messages" not in keys and (
            keys.get("prompt") or (keys.get("completion") and finder.all("prompt"))
        )
        if listed and not wants_pair:
            return self._from_messages(self._as_turns(finder.take("messages", listed[0], listed), "its messages"))
        return self._from_prompt()

    def pair(self, as_texts: bool) -> RawConversation:
        """The turns of a record that must have both answers. An empty text counts as an answer, and a null does not."""
        finder = self._finder
        answers, chosen, rejected = self._answer_columns()
        sides = [self._turns_in(each[0], "assistant", True) for each in (chosen, rejected) if each]
        if len(sides) == 2 and not finder.all("messages") and not finder.has("prompt"):
            texts = [finder.structured(each[0].value) for each in (chosen, rejected)]
            if all(isinstance(text, str) for text in texts) and (as_texts or len(sides[0]) == 1):
                finder.take("chosen", chosen[0])
                finder.take("rejected", rejected[0])
                return _from_texts(*texts)
        asked = [turn for each in finder.all("prompt")[:1] for turn in self._turns_in(each, "user")]
        raw = self.conversation()
        if len(sides) == 2 and all(map(self._is_whole, sides)):
            better, worse = sides
            if asked and not isinstance(asked[0], BareTurn) and asked[0] != better[0]:  # they go on from its messages
                return RawConversation(asked, better, worse, True)
            # The last turn of the shorter one is an answer even where the other goes on from it.
            last = min(len(better), len(worse)) - 1
            if not (shared := next((at for at in range(last) if better[at] != worse[at]), last)):
                raise RecordError("its chosen and rejected conversations differ from their first message on.")
            return RawConversation(better[:shared], better[shared:], worse[shared:], True)
        nothing = [BareTurn("assistant", "")]
        if not raw.rejected and finder.empty_text("rejected"):
            raw = raw._replace(rejected=nothing)
        is_null = raw.answer == nothing and not (answers or chosen or finder.empty_text("chosen"))
        if is_null or not raw.answer or not raw.rejected:
            raise RecordError(
                f"it has no chosen and rejected answer; {list_columns(finder.record)}. "
                "Name them with +data.keys.chosen= and +data.keys.rejected=."
            )
        is_bare = all(isinstance(turn, BareTurn) for turn in raw.rejected)
        return raw._replace(is_pair=raw.is_pair and is_bare)

    def _is_whole(self, turns: Sequence[Any]) -> bool:
        """Whether a column's turns are a conversation from its start, and not only an answer."""
        return len(turns) > 1 and self._turns.role_of(turns[0]) in ("system", "user")

    def _could_be_messages(self, found: ColumnValue) -> bool:
        if found.name not in LOOSE_MESSAGES:
            return True
        is_pair = self._finder.has("prompt") and self._finder.has("completion")
        return not is_pair and isinstance(structure_of(found.value), list)

    def _as_turns(self, value: Any, subject: str) -> list[Any]:
        turns = as_list(value, subject)
        if self._finder.keys.get("messages") and turns and all(isinstance(turn, str) for turn in turns):
            self._finder.notes.add(note("alternating"))
            return [BareTurn(("user", "assistant")[at % 2], turn) for at, turn in enumerate(turns)]
        return turns

    def _from_messages(self, turns: list[Any]) -> RawConversation:
        finder = self._finder
        last = turns[-1] if turns and isinstance(turns[-1], dict) else {}
        if isinstance(last.get("candidates"), list) and not last.get("content"):
            return self._from_candidates(turns[:-1], last["candidates"])
        candidates = finder.record.get("completions")
        if isinstance(candidates, list) and dig(candidates, "0.completion") and not self._is_answered(turns):
            finder.take("chosen", ColumnValue("completions", "completions", candidates))
            return self._from_candidates(turns, candidates)
        answers, chosen, rejected = self._answer_columns()
        if not (answers or chosen or rejected):
            return RawConversation(turns)
        if not self._is_answered(turns):
            is_reference = "completion" not in finder.keys and all(each.name in REFERENCE_ANSWERS for each in answers)
            if is_reference and any(self._turns.role_of(turn) == "assistant" for turn in turns):
                return self._with_answer(turns, True, chosen[0]) if chosen else RawConversation(turns)
            return self._with_answer(turns, True) if turns and (answers or chosen) else RawConversation(turns)
        # The messages end in an answer of their own, which only a named column or a preference overrules.
        other = answers[0] if answers and finder.keys.get("completion") else None
        other = other or (chosen[0] if chosen and (rejected or finder.keys.get("chosen")) else None)
        if other is not None:
            if not self._have_same_content(self._answer(other)[-1:], turns[-1:]):
                finder.notes.add(note("replaced", other.column))
                return self._with_answer(turns[:-1], True, other)
            finder.ignore(other)
        return RawConversation(turns[:-1], turns[-1:], self._other_answer())

    def _other_answer(self) -> list[Any]:
        """The rejected answer beside messages that end in the chosen one. Its column may repeat their history."""
        rejected = self._rejected()
        return rejected[-1:] if self._is_whole(rejected) else self._turns.whole_answer(rejected)

    def _is_answered(self, turns: Sequence[Any]) -> bool:
        return bool(turns) and self._turns.role_of(turns[-1]) == "assistant"

    def _from_candidates(self, history: list[Any], candidates: list[Any]) -> RawConversation:
        """Read two candidate answers that are labelled, as in Bedrock's format, or scored, as in Gemini's."""
        scores = [
            {"preferred": 1, "non-preferred": 0}.get(str(each.get("preferenceLabel")), each.get("score"))
            for each in candidates
            if isinstance(each, Mapping)
        ]
        if len(candidates) != 2 or scores not in ([0, 1], [1, 0]):
            raise RecordError(
                "its candidate answers must be two: one preferred or scored 1, and one non-preferred or scored 0."
            )
        worse, better = (
            [each.get("completion") or BareTurn("assistant", each.get("content"))]
            for each in (candidates[::-1] if scores[0] else candidates)
        )
        self._finder.notes.add(note("rejected_column", "the candidate that is not preferred"))
        return RawConversation(history, better, worse, True)

    def _answer_columns(self) -> tuple[list[ColumnValue], list[ColumnValue], list[ColumnValue]]:
        if not self._finder.may_have("chosen") and not self._finder.may_have("rejected"):
            return self._finder.all("completion"), [], []
        # A number or a flag under these names is a vote, and no answer; unless both are numbers.
        chosen, rejected = (
            [each for each in self._finder.all(slot) if not isinstance(each.value, bool)]
            for slot in ("chosen", "rejected")
        )
        if not rejected:
            chosen = [each for each in chosen if not isinstance(each.value, int | float)]
        return self._finder.all("completion"), chosen, rejected

    def _with_answer(self, history: list[Any], is_context: bool, picked: ColumnValue | None = None) -> RawConversation:
        finder = self._finder
        answers, chosen, rejected = self._answer_columns()
        is_worse = bool(answers and chosen and rejected) and answers[0].value == rejected[0].value
        prefers = bool(chosen) and (not answers or is_worse or bool(finder.keys.get("chosen")))
        picked = picked or (chosen[0] if prefers else next(iter(answers), None))
        if picked is None:
            finder.note_empty("completion")
            return RawConversation(history, [BareTurn("assistant", "")], self._rejected(), is_context)
        is_chosen = picked in chosen
        answer = self._answer(picked)
        if is_worse and is_chosen:
            finder.ignore(answers[0], "rejected_column")
        finder.take("chosen" if is_chosen else "completion", picked, [*answers, *chosen])
        worse = self._rejected()
        if is_chosen and self._is_whole(answer):
            # Each side holds the whole conversation, so the history is what they share.
            shared = next((at for at, pair in enumerate(zip(answer, worse, strict=False)) if pair[0] != pair[1]), 0)
            shared = shared or len(answer) - 1
            return RawConversation(answer[:shared], answer[shared:], worse[shared:] or worse[-1:], True)
        return RawConversation(history, answer, worse, is_context or is_chosen)

    def _rejected(self) -> list[Any]:
        rejected = self._answer_columns()[2]
        if not rejected:
            return []
        self._finder.ignore(rejected[0], "rejected_column")
        return self._turns_in(rejected[0], "assistant")

    def _answer(self, found: ColumnValue) -> list[Any]:
        value = found.value
        is_ranking = isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)
        if is_ranking and found.name == "output" and "completion" not in self._finder.keys:
            raise RecordError(
                f"its {found.column} holds two texts, which may be a chosen and a rejected answer. To train on the "
                f"first, set +data.keys.completion={found.column}.0; on the list, +data.keys.completion={found.column}."
            )
        return self._turns_in(found, "assistant", True)

    def _turns_in(self, found: ColumnValue, role: str, is_used: bool = False, slot: str = "prompt") -> list[Any]:
        """The messages that a column holds, or else its value as one turn of `role`. `slot` is that of a user's."""
        value, turns = self._finder.structured(found.value), self._turns
        if type(value) is str and found.name not in ("chosen", "rejected"):
            return [BareTurn(role, value)]
        if (turns.has_role(value) and turns.role_of(value) and len(value) > 1) or turns.is_item(value):
            return [value]
        if isinstance(value, list | tuple) and (value or not isinstance(found.value, str)):
            # Beside messages may stand the bare calls and reasoning of OpenAI's Responses.
            is_turns = all(
                turns.has_role(each) or turns.is_item(each) or (part_kind(each, typed=True) and turns.role_of(each))
                for each in value
            )
            if is_turns:
                return list(value)
            if all(part_kind(each, typed=True) or (part_kind(each) and len(each) == 1) for each in value):
                return [BareTurn(role, value)]
        if is_used and isinstance(found.value, list | tuple | Mapping):
            if role == "assistant":
                slot = next((each for each in ("chosen", "rejected") if found.name in USUAL_KEYS[each]), "completion")
            is_named = found.name in self._finder.keys.values()
            turns.check_json(value, f"its {found.column}", f"{slot}={found.column}", role == "assistant", is_named)
        text = as_text(found.value, f"its {found.column}")
        if found.name in ("chosen", "rejected") and (start := _SPEAKER.match(text)) and start[1] == "Human":
            pieces = _SPEAKER.split(text)[1:]
            return [
                BareTurn(ROLES[speaker.lower()], said) for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return [BareTurn(role, text)]

    def _have_same_content(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        def contents(turns: Sequence[Any]) -> list[Any]:
            read = type(self._turns)(self._finder.keys, self._turns.roles, set())
            for turn in turns:
                read.add(turn)
            return [(message["content"], message.get("tool_calls")) for message in read.messages[-1:]]

        return contents(first) == contents(second)

    def _from_prompt(self) -> RawConversation:
        finder, keys = self._finder, self._finder.keys
        chosen = self._answer_columns()[1]
        stands_alone = bool(chosen) and len(self._turns_in(chosen[0], "assistant")) > 1
        if not stands_alone and not (finder.has("prompt") and (finder.has("completion") or finder.has("chosen"))):
            hint = " For plain text, use data=text." * (find_column(finder.record, "text") is not None)
            raise RecordError(
                "it has neither messages nor both a prompt and a completion that are not null; "
                f"{list_columns(finder.record)}. "
                f"Name them with +data.keys.messages=, or +data.keys.prompt= and +data.keys.completion=.{hint}"
            )
        history = as_list(finder.first("history") or [], "its history")
        if not all(
            isinstance(turn, Mapping) or (isinstance(turn, list | tuple) and len(turn) == 2) for turn in history
        ):
            raise RecordError("its history must be a list of messages, or of [prompt, completion] pairs.")
        answer_columns = {each.column for each in finder.all("completion")} if keys.get("completion") else set()
        prompts = [each for each in finder.all("prompt") if each.column not in answer_columns]
        asked = self._question(prompts, answer_columns)
        is_bare_turn = len(asked) == 1 and isinstance(asked[0], BareTurn)
        raw = self._with_answer([*history, *asked], not is_bare_turn)
        if is_bare_turn and not asked[0].content and not stands_alone:
            finder.notes.add(note("no_prompt"))
            finder.note_empty("prompt")
        is_named = bool(keys.get("prompt")) or (
            find_column(finder.record, "prompt") is not None and (not prompts or prompts[0].name in ("prompt", "input"))
        )
        turns = [*raw.history, *raw.answer]
        is_bare = len(turns) == 2 and all(
            isinstance(turn, BareTurn) and isinstance(turn.content, str) for turn in turns
        )
        return raw._replace(is_pair=is_named and is_bare)

    def _question(self, prompts: list[ColumnValue], answer_columns: set[str]) -> list[Any]:
        """The prompt's own messages, or else one user turn that joins the prompt, its input and its question."""
        finder = self._finder
        joined = [each for each in prompts[1:] if prompts[0].name == "instruction" and each.name in QUESTIONS][:1]
        asked: list[Any] = [BareTurn("user", "")]
        if prompts:
            asked = self._turns_in(prompts[0], "user", True)
            is_bare_turn = len(asked) == 1 and isinstance(asked[0], BareTurn)
            finder.take("prompt", prompts[0], [each for each in prompts if each.name != "input" and each not in joined])
            if not is_bare_turn:
                return asked
        inputs = [each for each in finder.all("input") if each.column not in answer_columns]
        contents = [asked[0].content]
        for slot, found in [*(("input", each) for each in inputs[:1]), *(("prompt", each) for each in joined)]:
            (turn, *_) = self._turns_in(found, "user", True, slot) or [None]
            if not isinstance(turn, BareTurn):
                continue
            finder.take(slot, found, inputs if slot == "input" else None)
            is_repeat = isinstance(turn.content, str) and any(turn.content in str(each) for each in contents)
            if slot == "input" or not is_repeat:
                contents.append(turn.content)
        contents = [content for content in contents if content]
        if all(isinstance(content, str) for content in contents):
            return [BareTurn("user", "\n\n".join(contents))]
        parts = [
            part for content in contents for part in ("\n\n", *([content] if isinstance(content, str) else content))
        ]
        return [BareTurn("user", ContentParts(parts[1:], finder.notes).content)]
