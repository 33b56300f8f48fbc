"""Reads a record that ranks several answers as plain records, each with one chosen and one rejected answer.

The layouts are: several rejected answers; a list of answers, or numbered columns of them, with ranks, scores or a
column that names the winner, which `merits.py` reads; and a tree of ranked replies, which `reply_trees.py` walks.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import as_list, dig, first_key, is_blank, is_from_csv, structure_of
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.form import View
from hyper_parallel.data.text.conversation.merits import (
    LOOSE_WINNERS,
    Candidates,
    Merits,
    check_count,
    compare,
    find_merits,
    merits_of_sides,
)
from hyper_parallel.data.text.conversation.names import CALLS_KEYS, REASONING_KEYS, ROLES, USUAL_KEYS
from hyper_parallel.data.text.conversation.reply_trees import Turn, best_branches, root_of, tree_pairs

_LISTS = ("completions", "responses", "answers", "candidates", "generations", "outputs", "summaries")
_NUMBERED = re.compile(
    r"(response|answer|output|completion|generation|candidate|summary|conversation|messages|human_ref|rejected)"
    r"(?:[ _-]?(\d{1,2})|[ _-]([a-h]))"
)
_ANSWER_KEYS = ("completion", "response", "answer", "output", "generation", "text", "content", "message", "messages")
# Where the record has no usual column for its prompt, these hold it.
_CONTEXTS = ("context", "history")
# HelpSteer has a record for each answer, good or bad, with this rating.
_RATING = "helpfulness"
# A prompt that spells out its turns, as Nectar's and HelpSteer's do.
_SPEAKERS = re.compile(r"\A\s*(Human): ?|\n\n(Human|Assistant): ?"), re.compile(r"\n?<extra_id_1>(User|Assistant)\n")


class Ranking(NamedTuple):
    """Answers to one prompt.

    view: the record without them.
    columns: where a chosen and a rejected answer are put into it.
    pairs: the places of each better and worse answer, beginning with the best answer's.
    is_first_good: whether the first answer is to be trained on even if no other is worse.
    """

    view: View
    columns: tuple[str, str]
    answers: Sequence[Any]
    pairs: list[tuple[int, int]]
    is_first_good: bool = False

    def with_answers(self, *places: int) -> View:
        given = {column: self.answers[at] for column, at in zip(self.columns, places, strict=False)}
        return self.view._replace(record={**self.view.record, **given})


class _Columns(NamedTuple):
    """The columns that could hold ranked answers. `numbered` has each series of them by its stem, then its label."""

    by_name: dict[str, str]
    lists: list[str]
    numbered: dict[str, dict[str, str]]
    rejected: list[str]


@lru_cache(maxsize=256)
def _columns(columns: tuple[Any, ...], answers: Any, rejected: Any) -> _Columns:
    by_name = {column.strip().lower(): column for column in columns if isinstance(column, str)}
    numbered: dict[str, dict[str, str]] = {}
    for match in sorted(filter(None, map(_NUMBERED.fullmatch, by_name)), key=lambda each: (len(each[0]), each[0])):
        numbered.setdefault(match[1], {})[match[2] or match[3]] = by_name[match[0]]

    def present(named: Any, usual: Sequence[str]) -> list[str]:
        names = usual if named is None else [named.lower()] if named else []
        return [by_name[name] for name in names if name in by_name]

    more = list(numbered.pop("rejected", {}).values()) * (rejected is None)
    series = {stem: own for stem, own in numbered.items() if len(own) > 1 and answers is None}
    return _Columns(by_name, present(answers, _LISTS), series, present(rejected, USUAL_KEYS["rejected"])[:1] + more)


def ranked_pairs(record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]) -> list[View] | None:
    """A plain record for every better and worse answer, or None if the record is no ranking. Ties go into `notes`."""
    if (root := root_of(record)) is not None:
        pairs = tree_pairs(root, keys, notes)
        return [
            _of_turns(record, keys, prompt=history, chosen=[one], rejected=[other]) for history, one, other in pairs
        ]
    ranking = _ranking(record, keys, notes, wants_pairs=True)
    return None if ranking is None else [ranking.with_answers(*pair) for pair in ranking.pairs]


def best_answers(record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str]) -> list[View] | None:
    """Like `ranked_pairs`, with only the best answer as the chosen one. Where all answers tie, there is no best."""
    if (root := root_of(record)) is not None:
        return [_of_turns(record, keys, messages=turns) for turns in best_branches(root, keys, notes)]
    if (ranking := _ranking(record, keys, notes, wants_pairs=False)) is None:
        return None
    # A worse answer goes with it, since whole conversations have their answers where they differ.
    best: Sequence[tuple[int, ...]] = ranking.pairs[:1] or [(0,)] * ranking.is_first_good
    notes.update([] if best else [note("no_best")])
    return [ranking.with_answers(*places) for places in best]


def _of_turns(record: Mapping[str, Any], keys: Mapping[str, Any], **columns: Sequence[Turn]) -> View:
    tree = ("prompt", "replies", *USUAL_KEYS["role"], *USUAL_KEYS["content"])
    rest = {column: value for column, value in record.items() if column not in tree}
    for column, turns in columns.items():
        rest[column] = [_message(keys, role, content) | {"train": is_trained} for role, content, is_trained in turns]
    return View(rest)


def _ranking(record: Mapping[str, Any], keys: Mapping[str, Any], notes: set[str], wants_pairs: bool) -> Ranking | None:
    columns = _columns(tuple(record), keys.get("answers"), keys.get("rejected"))
    if keys.get("answers") and not columns.lists:
        raise RecordError(f"it has no column {keys['answers']} (data.keys.answers).")
    for candidates in _candidates(record, columns) if "chosen" in columns.by_name and "chosen" not in keys else ():
        if (merits := merits_of_sides(record, columns.by_name, candidates)) is not None:
            return _of_candidates(record, keys, columns, candidates, merits, notes, wants_pairs)
    if columns.rejected and not keys.get("answers") and any(not is_blank(record[each]) for each in columns.rejected):
        return _several_rejected(record, keys, columns)
    if not (columns.lists or columns.numbered):
        if _RATING in columns.by_name and "score" not in keys and not is_blank(record[columns.by_name[_RATING]]):
            if wants_pairs:
                raise RecordError(
                    "it holds one rated answer, and a pair needs two. Gather each prompt's answers in one record, as "
                    "lists under responses and scores."
                )
            notes.add(note("rated", columns.by_name[_RATING]))
        return None
    own = [] if keys.get("answers") else _own_answers(record, keys, columns)
    if not wants_pairs and own not in ([], ["answer"]):  # an `answer` alone may be what the others were graded by
        return None
    by_name = {name: column for name, column in columns.by_name.items() if not (own and name in LOOSE_WINNERS)}
    unranked = None
    for candidates in _candidates(record, columns):
        if (merits := find_merits(record, by_name, keys, candidates, notes)) is not None:
            return _of_candidates(record, keys, columns, candidates, merits, notes, wants_pairs)
        unranked = unranked or candidates
    if unranked and (wants_pairs or not own):
        raise RecordError(
            f"it has several answers in {', '.join(unranked.columns):.120}, and nothing says which is better. Name "
            "that with +data.keys.score= (higher is better), +data.keys.rank= (lower is better) or +data.keys.winner=."
        )
    return None


def _value(record: Mapping[str, Any], columns: _Columns, name: str) -> Any:
    head, _, path = name.partition(".")
    value = record.get(columns.by_name.get(head.lower(), head))
    return dig(value, path) if path else value


def _own_answers(record: Mapping[str, Any], keys: Mapping[str, Any], columns: _Columns) -> list[str]:
    """The names under which the record has an answer beside its ranked ones."""
    if named := [slot for slot in ("completion", "chosen") if keys.get(slot)]:
        return named
    names = (name for slot in ("completion", "chosen") if slot not in keys for name in USUAL_KEYS[slot])
    found = [name for name in names if not is_blank(_value(record, columns, name))]
    for name in [keys["messages"]] if keys.get("messages") else USUAL_KEYS["messages"]:
        if _role(dig(_value(record, columns, name), "-1"), keys) == "assistant":
            found.append(name)
    return found


def _role(message: Any, keys: Mapping[str, Any]) -> str | None:
    names = [keys["role"]] if "role" in keys else USUAL_KEYS["role"]
    key = first_key(message, names) if isinstance(message, Mapping) else None
    return ROLES.get(str(message[key]).strip().lower()) if key else None


def _message(keys: Mapping[str, Any], role: str, content: Any) -> dict[str, Any]:
    return {keys.get("role", "role"): role, keys.get("content", "content"): content}


def _several_rejected(record: Mapping[str, Any], keys: Mapping[str, Any], columns: _Columns) -> Ranking | None:
    names = [keys["chosen"]] if keys.get("chosen") else USUAL_KEYS["chosen"] * ("chosen" not in keys)
    column = next((columns.by_name[name.lower()] for name in names if name.lower() in columns.by_name), "")
    chosen, given = record.get(column), [record[each] for each in columns.rejected if not is_blank(record[each])]
    if isinstance(given[0], str) and is_from_csv(record) and not isinstance(structure_of(chosen), list):
        given = list(map(structure_of, given))
    # Where the chosen answer is several messages of the assistant too, they are turns and not alternatives.
    are_turns = isinstance(chosen, list) and len(chosen) > 1 and _role(chosen[0], keys) == "assistant"
    better = _alternatives(chosen, keys, True)
    worse = [each for value in given for each in _alternatives(value, keys, are_turns)]
    if (
        better[0] is chosen
        and len(worse) == 1
        and worse[0] is given[0]
        and not _NUMBERED.fullmatch(columns.rejected[0])
    ):
        return None
    check_count(len(better) + len(worse))
    rest = {name: value for name, value in record.items() if name not in columns.rejected}
    pairs = list(product(range(len(better)), range(len(better), len(better) + len(worse))))
    # With no column of its own, the chosen answer ends the messages, and an empty column leaves it there.
    sides = column or "chosen", columns.rejected[0]
    return Ranking(View(rest, {"rejected": sides[1]}), sides, [*better, *worse], pairs)


def _alternatives(value: Any, keys: Mapping[str, Any], are_turns: bool) -> list[Any]:
    """The answers that a column holds: texts, lists of messages, or messages that are each a whole answer."""
    if not isinstance(value, list) or not value:
        return [value]
    if all(isinstance(each, str | list) for each in value):
        return value
    is_plain = all(
        _role(each, keys) == "assistant"
        and any(map(each.get, (keys.get("content"), *USUAL_KEYS["content"])))
        and not any(map(each.get, (*CALLS_KEYS, "channel", "recipient")))
        for each in value
    )
    return [[each] for each in value] if is_plain and len(value) > 1 and not are_turns else [value]


def _candidates(record: Mapping[str, Any], columns: _Columns) -> Iterator[Candidates]:
    for column in columns.lists:
        value = structure_of(record[column])
        if isinstance(value, Mapping) and len(value) > 1 and all(isinstance(each, list) for each in value.values()):
            value = as_list(value, f"its {column}")
        if isinstance(value, list) and value:
            yield Candidates(column, [column], list(map(str, range(len(value)))), value)
    for stem, series in columns.numbered.items():
        if given := {label: record[column] for label, column in series.items() if record[column] is not None}:
            yield Candidates(stem, list(series.values()), list(given), list(given.values()))


def _of_candidates(
    record: Mapping[str, Any],
    keys: Mapping[str, Any],
    columns: _Columns,
    candidates: Candidates,
    merits: Merits,
    notes: set[str],
    wants_pairs: bool,
) -> Ranking:
    answers = [_answer(entry, keys, candidates.name, merits.key) for entry in candidates.entries]
    rest = {column: value for column, value in record.items() if column not in (*candidates.columns, *merits.columns)}
    slots = (name for slot in ("messages", "prompt") for name in ([keys[slot]] if keys.get(slot) else USUAL_KEYS[slot]))
    values = ((name, _value(rest, columns, name)) for name in (*slots, *_CONTEXTS))
    # Nectar's `turns` is their number.
    name = next((name for name, value in values if value and not isinstance(value, int)), None)
    if column := columns.by_name.get(str(name).lower()):
        prompt = rest[column]
        if (turns := _by_turns(prompt, answers, keys)) is not None:
            answers = turns
            del rest[column]
        elif name in _CONTEXTS:
            rest["prompt"] = _spelt_turns(rest.pop(column), keys)
        else:  # WebGPT's question is an object
            rest[column] = _spelt_turns(
                prompt.get("full_text", prompt) if isinstance(prompt, Mapping) else prompt, keys
            )
    compared = compare(
        [None if answer is None else merit for answer, merit in zip(answers, merits.values, strict=True)]
    )
    if wants_pairs:
        ties = compared.ties if merits.orders_all or not compared.pairs else 0
        notes.update(compared._replace(ties=ties, unranked=compared.unranked or len(answers) == 1).notes())
    notes.add(note("ranked"))
    # The log names each side by these.
    chosen, rejected = (f"the {side} of {' and '.join(candidates.columns[:3])}" for side in ("better", "worse"))
    is_first_good = bool(merits.values[0]) and answers[0] is not None if merits.are_verdicts else len(answers) == 1
    view = View(rest, {"chosen": chosen, "rejected": rejected})
    return Ranking(view, (chosen, rejected), answers, compared.pairs, is_first_good)


def _answer(entry: Any, keys: Mapping[str, Any], column: str, merit_key: str | None) -> Any:
    """The text or the messages of one ranked answer."""
    if not isinstance(entry, Mapping):
        return entry
    if _role(entry, keys):
        return [{key: value for key, value in entry.items() if key != merit_key}]
    if not any(key in entry for key in (*_ANSWER_KEYS, *CALLS_KEYS)):
        raise RecordError(f"an entry of its {column} has no answer under {', '.join(_ANSWER_KEYS)}.")
    answer = entry.get(first_key(entry, _ANSWER_KEYS))
    more = {key: entry[key] for key in (*REASONING_KEYS, *CALLS_KEYS) if not is_blank(entry.get(key))}
    return [_message(keys, "assistant", answer) | more] if more and isinstance(answer, str | None) else answer


def _by_turns(prompt: Any, answers: Sequence[Any], keys: Mapping[str, Any]) -> list[Any] | None:
    """Whole conversations, where the prompt lists the user's turns and each answer its replies, as in Chatbot Arena."""
    asked, *sides = map(structure_of, (prompt, *answers))
    if not (asked and isinstance(asked, list) and all(isinstance(turn, str) for turn in asked)):
        return None
    if not all(isinstance(side, list) and len(side) == len(asked) for side in sides):
        return None
    # A null is a reply that failed, so that side cannot be compared.
    return [
        None
        if None in side
        else [
            _message(keys, *turn)
            for pair in zip(asked, side, strict=True)
            for turn in zip(("user", "assistant"), pair, strict=True)
        ]
        for side in sides
    ]


def _spelt_turns(prompt: Any, keys: Mapping[str, Any]) -> Any:
    if not isinstance(prompt, str):
        return prompt
    human, extra_id = _SPEAKERS
    if human.match(prompt):
        pieces = [each for each in human.split(prompt)[1:] if each is not None]
    elif extra_id.search(prompt):
        pieces = ["User", *extra_id.split(prompt)]
    else:
        return prompt
    turns = [(ROLES[speaker.lower()], said) for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return [_message(keys, *turn) for turn in turns[: -1 if not turns[-1][1].strip() else None]]
