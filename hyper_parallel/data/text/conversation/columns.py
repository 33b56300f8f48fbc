"""Which of a record's columns fills which place of a conversation, and which are left over."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.names import LOOSE_MESSAGES, QUESTIONS, REFERENCE_ANSWERS, ROLES, USUAL_KEYS
from hyper_parallel.data.text.conversation.parts import Parts, part_kind
from hyper_parallel.data.text.conversation.turns import Said, Turns, key_names
from hyper_parallel.data.text.records import (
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

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Found(NamedTuple):
    """`name` is what was looked for, and `column` how the record spells it."""

    name: str
    column: str
    value: Any


@lru_cache(maxsize=256)
def _candidates(columns: tuple[Any, ...], keys: tuple[tuple[str, Any], ...]) -> dict[str, list[str]]:
    """For each place, the names that are worth looking for in a record with these columns."""
    folded = {str(column).strip().lower() for column in columns} | {str(column) for column in columns}
    return {
        place: [
            name
            for name in key_names(dict(keys), place)
            if folded & {name, name.lower(), name.partition(".")[0].lower()}
        ]
        for place in USUAL_KEYS
    }


class Places:
    """One record. Each column that is read is `take`n, so that the rest can be named."""

    def __init__(self, record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]) -> None:
        self.record, self.keys, self.notes = record, keys, notes
        self._names = _candidates(tuple(record), tuple(keys.items()))
        self._taken = {ONLINE_SOURCE_PATH_KEY}
        for place in ("messages", "prompt", "completion", "chosen"):
            if keys.get(place) and self._find(keys[place]) is None:
                raise RecordError(f"it has no column {keys[place]} (data.keys.{place}); {list_columns(record)}.")

    def _find(self, name: str) -> Found | None:
        if (column := find_column(self.record, name)) is not None:
            return Found(name, column, self.record[column])
        head, _, path = name.partition(".")
        column = find_column(self.record, head) if path else None
        value = None if column is None else dig(self.record[column], path)
        return None if value is None else Found(name, f"{column}.{path}", value)

    def has(self, place: str) -> bool:
        """Whether a column for it is there, even an empty one."""
        return any(map(self._find, self._names[place]))

    def empty_text(self, place: str) -> Found | None:
        """A column for it that holds "", which `all` passes over as it does a null."""
        found = filter(None, map(self._find, self._names[place]))
        return next((each for each in found if isinstance(each.value, str) and not each.value), None)

    def all(self, place: str) -> list[Found]:
        """The columns that hold something for it and are not taken, the best first."""
        if not (names := self._names[place]):
            return []
        return [
            found
            for found in map(self._find, names)
            if found and not is_missing(found.value) and found.column not in self._taken
        ]

    def take(self, place: str, found: Found, rivals: list[Found] | None = None) -> Any:
        self._taken.add(found.column)
        self.notes.add(note("column", f"{found.column} → {place}"))
        for rival in rivals or ():
            if rival.column not in self._taken and not is_blank(rival.value):
                self._taken.add(rival.column)
                if rival.value != found.value:
                    self.notes.add(note("rival", found.column, rival.column, place))
        return found.value

    def first(self, place: str) -> Any:
        """Take the best column for it, if there is one."""
        found = self.all(place)
        return self.take(place, found[0], found) if found else None

    def pass_over(self, found: Found, kind: str | None = None) -> None:
        """A column that is not unused in the usual way: it repeats another, or has a note of its own."""
        self._taken.add(found.column)
        if kind is not None:
            self.notes.add(note(kind, found.column))

    def structured(self, value: Any) -> Any:
        """A CSV can hold a list or an object only as text."""
        return structure_of(value) if isinstance(value, str) and is_from_csv(self.record) else value

    def note_unused(self) -> None:
        for column, value in self.record.items():
            if column not in self._taken:
                self._note_unused(str(column), value)

    def _note_unused(self, column: str, value: Any) -> None:
        if column in self._taken or is_blank(value):
            return
        if not any(taken.startswith(f"{column}.") for taken in self._taken):
            self.notes.add(note("unused", column))
        elif isinstance(value := structure_of(value), Mapping):
            for key, inner in value.items():
                self._note_unused(f"{column}.{key}", inner)


class Outline(NamedTuple):
    """Turns as the record holds them. `rejected` would stand in the place of `answer`.

    is_context: the history is only a prompt, so that its own answers are no targets.
    """

    history: Sequence[Any]
    answer: Sequence[Any] = ()
    rejected: Sequence[Any] = ()
    is_context: bool = False
    is_pair: bool = False


def _of_texts(chosen: str, rejected: str) -> Outline:
    """The prompt is what they begin with. It is cut where TRL cuts it."""
    last = min(len(chosen), len(rejected)) - 1
    at = next((at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), None)
    at = last if at is None else at - chosen.endswith(" ", 0, at)
    if not at and chosen != rejected:
        raise RecordError("it has no prompt, and its two answers do not begin alike. Name one with +data.keys.prompt=.")
    better, worse = ([Said("assistant", text[at:])] for text in (chosen, rejected))
    return Outline([Said("user", chosen[:at])], better, worse, True, True)


class Outliner:
    """`turns` is only asked what is a turn, and whose."""

    def __init__(self, places: Places, turns: Turns) -> None:
        self._places, self._turns = places, turns

    def outline(self) -> Outline:
        places, keys = self._places, self._places.keys
        listed = [each for each in places.all("messages") if "messages" in keys or self._could_be_messages(each)]
        wants_pair = "messages" not in keys and (
            keys.get("prompt") or (keys.get("completion") and places.all("prompt"))
        )
        if listed and not wants_pair:
            return self._of_messages(self._as_turns(places.take("messages", listed[0], listed), "its messages"))
        return self._of_prompt()

    def pair(self, as_texts: bool) -> Outline:
        """The outline of a record that must have both answers. An empty text is one, and a null is not."""
        places = self._places
        answers, chosen, rejected = self._answer_columns()
        sides = [self._spoken(each[0], "assistant", set()) for each in (chosen, rejected) if each]
        if len(sides) == 2 and not places.all("messages") and not places.has("prompt"):
            texts = [places.structured(each[0].value) for each in (chosen, rejected)]
            if all(isinstance(text, str) for text in texts) and (as_texts or len(sides[0]) == 1):
                places.take("chosen", chosen[0])
                places.take("rejected", rejected[0])
                return _of_texts(*texts)
        asked = [turn for each in places.all("prompt")[:1] for turn in self._spoken(each, "user", set())]
        outline = self.outline()
        if len(sides) == 2 and all(map(self._is_whole, sides)):
            better, worse = sides
            if asked and not isinstance(asked[0], Said) and asked[0] != better[0]:  # they go on from its messages
                return Outline(asked, better, worse, True)
            # The last turn of the shorter one is an answer even where the other goes on from it.
            last = min(len(better), len(worse)) - 1
            if not (shared := next((at for at in range(last) if better[at] != worse[at]), last)):
                raise RecordError("its chosen and rejected conversations differ from their first message on.")
            return Outline(better[:shared], better[shared:], worse[shared:], True)
        nothing = [Said("assistant", "")]
        if not outline.rejected and places.empty_text("rejected"):
            outline = outline._replace(rejected=nothing)
        is_null = outline.answer == nothing and not (answers or chosen or places.empty_text("chosen"))
        if is_null or not outline.answer or not outline.rejected:
            raise RecordError(
                f"it has no chosen and rejected answer; {list_columns(places.record)}. "
                "Name them with +data.keys.chosen= and +data.keys.rejected=."
            )
        is_bare = all(isinstance(turn, Said) for turn in outline.rejected)
        return outline._replace(is_pair=outline.is_pair and is_bare)

    def _is_whole(self, turns: Sequence[Any]) -> bool:
        """Whether a column's turns are a conversation from its start, and not only an answer."""
        return len(turns) > 1 and self._turns.role_of(turns[0]) in ("system", "user")

    def _could_be_messages(self, found: Found) -> bool:
        if found.name not in LOOSE_MESSAGES:
            return True
        is_pair = self._places.has("prompt") and self._places.has("completion")
        return not is_pair and isinstance(structure_of(found.value), list)

    def _as_turns(self, value: Any, subject: str) -> list[Any]:
        turns = as_list(value, subject)
        if self._places.keys.get("messages") and turns and all(isinstance(turn, str) for turn in turns):
            self._places.notes.add(note("alternating"))
            return [Said(("user", "assistant")[at % 2], turn) for at, turn in enumerate(turns)]
        return turns

    def _of_messages(self, turns: list[Any]) -> Outline:
        places = self._places
        last = turns[-1] if turns and isinstance(turns[-1], dict) else {}
        if isinstance(last.get("candidates"), list) and not last.get("content"):
            return self._of_candidates(turns[:-1], last["candidates"])
        candidates = places.record.get("completions")
        if isinstance(candidates, list) and dig(candidates, "0.completion") and not self._is_answered(turns):
            places.take("chosen", Found("completions", "completions", candidates))
            return self._of_candidates(turns, candidates)
        answers, chosen, rejected = self._answer_columns()
        if not (answers or chosen or rejected):
            return Outline(turns)
        if not self._is_answered(turns):
            is_reference = "completion" not in places.keys and all(each.name in REFERENCE_ANSWERS for each in answers)
            if is_reference and any(self._turns.role_of(turn) == "assistant" for turn in turns):
                return self._with_answer(turns, True, chosen[0]) if chosen else Outline(turns)
            return self._with_answer(turns, True) if turns and (answers or chosen) else Outline(turns)
        # The messages end in an answer of their own, which only a named column or a preference overrules.
        other = answers[0] if answers and places.keys.get("completion") else None
        other = other or (chosen[0] if chosen and (rejected or places.keys.get("chosen")) else None)
        if other is not None:
            if not self._say_the_same(self._answer(other)[-1:], turns[-1:]):
                places.notes.add(note("replaced", other.column))
                return self._with_answer(turns[:-1], True, other)
            places.pass_over(other)
        return Outline(turns[:-1], turns[-1:], self._rejected()[-1:])

    def _is_answered(self, turns: Sequence[Any]) -> bool:
        return bool(turns) and self._turns.role_of(turns[-1]) == "assistant"

    def _of_candidates(self, history: list[Any], candidates: list[Any]) -> Outline:
        """Answers that are each labelled, as Bedrock has them, or scored, as Gemini does."""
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
            [each.get("completion") or Said("assistant", each.get("content"))]
            for each in (candidates[::-1] if scores[0] else candidates)
        )
        self._places.notes.add(note("rejected_column", "the candidate that is not preferred"))
        return Outline(history, better, worse, True)

    def _answer_columns(self) -> tuple[list[Found], list[Found], list[Found]]:
        # A number or a flag under these names is a vote, and no answer; unless both are numbers.
        chosen, rejected = (
            [each for each in self._places.all(place) if not isinstance(each.value, bool)]
            for place in ("chosen", "rejected")
        )
        if not rejected:
            chosen = [each for each in chosen if not isinstance(each.value, int | float)]
        return self._places.all("completion"), chosen, rejected

    def _with_answer(self, history: list[Any], is_context: bool, picked: Found | None = None) -> Outline:
        places = self._places
        answers, chosen, rejected = self._answer_columns()
        is_worse = bool(answers and chosen and rejected) and answers[0].value == rejected[0].value
        prefers = bool(chosen) and (not answers or is_worse or bool(places.keys.get("chosen")))
        picked = picked or (chosen[0] if prefers else next(iter(answers), None))
        if picked is None:
            return Outline(history, [Said("assistant", "")], self._rejected(), is_context)
        is_chosen = picked in chosen
        answer = self._answer(picked)
        places.take("chosen" if is_chosen else "completion", picked, [*answers, *chosen])
        worse = self._rejected()
        if is_chosen and self._is_whole(answer):
            # Each side holds the whole conversation, so the history is what they share.
            shared = next((at for at, pair in enumerate(zip(answer, worse, strict=False)) if pair[0] != pair[1]), 0)
            shared = shared or len(answer) - 1
            return Outline(answer[:shared], answer[shared:], worse[shared:] or worse[-1:], True)
        return Outline(history, answer, worse, is_context or is_chosen)

    def _rejected(self) -> list[Any]:
        rejected = self._answer_columns()[2]
        if not rejected:
            return []
        self._places.pass_over(rejected[0], "rejected_column")
        return self._spoken(rejected[0], "assistant", set())

    def _answer(self, found: Found) -> list[Any]:
        value = found.value
        is_ranking = isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)
        if is_ranking and found.name == "output" and "completion" not in self._places.keys:
            raise RecordError(
                f"its {found.column} holds two texts, which may be a chosen and a rejected answer. To train on the "
                f"first, set +data.keys.completion={found.column}.0; on the list, +data.keys.completion={found.column}."
            )
        return self._spoken(found, "assistant", self._places.notes)

    def _spoken(self, found: Found, role: str, notes: set[str]) -> list[Any]:
        """A column's turns: its own messages, or one of `role`."""
        value, turns = self._places.structured(found.value), self._turns
        if turns.has_role(value) and turns.role_of(value) and len(value) > 1:
            return [value]
        if isinstance(value, list | tuple) and (value or not isinstance(found.value, str)):
            # Beside messages may stand the bare calls and reasoning of OpenAI's Responses.
            is_turns = all(
                turns.has_role(each) or (part_kind(each, typed=True) and turns.role_of(each)) for each in value
            )
            if is_turns:
                return list(value)
            if all(part_kind(each, typed=True) or (part_kind(each) and len(each) == 1) for each in value):
                return [Said(role, value)]
        if isinstance(found.value, list | tuple | Mapping):
            notes.add(note("as_json", f"the column {found.column}"))
        text = as_text(found.value, f"its {found.column}")
        if found.name in ("chosen", "rejected") and (start := _SPEAKER.match(text)) and start[1] == "Human":
            pieces = _SPEAKER.split(text)[1:]
            return [Said(ROLES[speaker.lower()], said) for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)]
        return [Said(role, text)]

    def _say_the_same(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        def contents(turns: Sequence[Any]) -> list[Any]:
            read = Turns(self._places.keys, self._turns.roles, set())
            for turn in turns:
                read.add(turn)
            return [(message["content"], message.get("tool_calls")) for message in read.messages[-1:]]

        return contents(first) == contents(second)

    def _of_prompt(self) -> Outline:
        places, keys = self._places, self._places.keys
        chosen = self._answer_columns()[1]
        stands_alone = bool(chosen) and len(self._spoken(chosen[0], "assistant", set())) > 1
        if not stands_alone and not (places.has("prompt") and (places.has("completion") or places.has("chosen"))):
            hint = " For plain text, use data=text." * (find_column(places.record, "text") is not None)
            raise RecordError(
                "it has neither messages nor both a prompt and a completion that are not null; "
                f"{list_columns(places.record)}. "
                f"Name them with +data.keys.messages=, or +data.keys.prompt= and +data.keys.completion=.{hint}"
            )
        history = as_list(places.first("history") or [], "its history")
        if not all(
            isinstance(turn, Mapping) or (isinstance(turn, list | tuple) and len(turn) == 2) for turn in history
        ):
            raise RecordError("its history must be a list of messages, or of [prompt, completion] pairs.")
        answer_columns = {each.column for each in places.all("completion")} if keys.get("completion") else set()
        prompts = [each for each in places.all("prompt") if each.column not in answer_columns]
        asked = self._question(prompts, answer_columns)
        is_said = len(asked) == 1 and isinstance(asked[0], Said)
        outline = self._with_answer([*history, *asked], not is_said)
        if is_said and not asked[0].content and not stands_alone:
            places.notes.add(note("no_prompt"))
        is_named = bool(keys.get("prompt")) or (
            find_column(places.record, "prompt") is not None and (not prompts or prompts[0].name in ("prompt", "input"))
        )
        turns = [*outline.history, *outline.answer]
        is_bare = len(turns) == 2 and all(isinstance(turn, Said) and isinstance(turn.content, str) for turn in turns)
        return outline._replace(is_pair=is_named and is_bare)

    def _question(self, prompts: list[Found], answer_columns: set[str]) -> list[Any]:
        """The prompt's own messages; or one turn of the prompt, its input, and the question of an instruction."""
        places = self._places
        joined = [each for each in prompts[1:] if prompts[0].name == "instruction" and each.name in QUESTIONS][:1]
        asked: list[Any] = [Said("user", "")]
        if prompts:
            asked = self._spoken(prompts[0], "user", places.notes)
            is_said = len(asked) == 1 and isinstance(asked[0], Said)
            places.take("prompt", prompts[0], [each for each in prompts if each.name != "input" and each not in joined])
            if not is_said:
                return asked
        inputs = [each for each in places.all("input") if each.column not in answer_columns]
        contents = [asked[0].content]
        for place, found in [*(("input", each) for each in inputs[:1]), *(("prompt", each) for each in joined)]:
            (turn, *_) = self._spoken(found, "user", places.notes) or [None]
            if not isinstance(turn, Said):
                continue
            places.take(place, found, inputs if place == "input" else None)
            is_repeat = isinstance(turn.content, str) and any(turn.content in str(each) for each in contents)
            if place == "input" or not is_repeat:
                contents.append(turn.content)
        contents = [content for content in contents if content]
        if all(isinstance(content, str) for content in contents):
            return [Said("user", "\n\n".join(contents))]
        parts = [
            part for content in contents for part in ("\n\n", *([content] if isinstance(content, str) else content))
        ]
        return [Said("user", Parts(parts[1:], places.notes).content)]
