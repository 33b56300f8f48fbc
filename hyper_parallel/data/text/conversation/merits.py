"""Reads what says which of a record's answers is better: their ranks or scores, or a column that names the winner."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import as_flag, dig, is_blank, structure_of
from hyper_parallel.data.record_warnings import note

# The keys of `data.keys` that name these, and the ranked answers themselves.
RANKING_KEYS = ("answers", "rank", "score", "winner")
# Pairs grow with the square of this.
MAX_ANSWERS = 64
# Each name of a merit, with its sign: a higher score is better, and so is a lower rank.
_MERITS = {"rank": -1} | dict.fromkeys(
    ("overall_score", "score", "rating", "reward", "pm_score", "fine-grained_score", "is_correct", "correct"), 1
)
_WINNERS = (
    *("better_response_id", "safer_response_id", "winner", "winner_index", "preferred", "preferred_index"),
    *("preferred_response", "preference", "chosen_index", "chosen_idx", "best", "best_index", "best_response"),
)
# These have other uses too, so they name the winner only where nothing else ranks the answers.
LOOSE_WINNERS = ("choice", "label", "labels")
# HelpSteer's. Below 0 the first of two answers is better, and above 0 the second.
_STRENGTHS = ("overall_preference", "preference_strength")
_TIE = re.compile(r"(tie|draw|both|neither|none|equal|same)(\b|_).*|\w+ ?= ?\w+")
# A winner's label, alone or as in model_a, "Response 2" and A>B.
_LABEL = re.compile(r"(?:[a-z]+[ _-]?(?=\d)|[a-z_]+[ _-])?(\d+|[a-z])(?:\.0)?(?: ?>+ ?\w+)?")


class Candidates(NamedTuple):
    """A record's answers, from a list in the column `name` or from numbered columns whose names begin with it.

    labels: what a winner's column calls each: its place in the list, or the end of its column's name.
    """

    name: str
    columns: list[str]
    labels: list[str]
    entries: Sequence[Any]


class Merits(NamedTuple):
    """A number for each answer, which is higher for a better one, or None. `columns` or each answer's `key` held them.

    orders_all: false where only a winner is known, so that the others do not tie.
    """

    values: list[float | None]
    columns: Sequence[str] = ()
    key: str | None = None
    orders_all: bool = True

    @property
    def are_verdicts(self) -> bool:
        """Whether they say of each answer that it is correct or wrong, and not only how it compares."""
        return "correct" in (self.key or "".join(self.columns[:1])).lower()


class Comparison(NamedTuple):
    """The places of each better and worse answer, best first, and how many pairs tie and answers have no merit."""

    pairs: list[tuple[int, int]]
    ties: int
    unranked: int

    def notes(self) -> list[str]:
        return [note("tied", self.ties)] * bool(self.ties) + [note("unranked")] * bool(self.unranked)


def check_count(answers: int) -> None:
    if answers > MAX_ANSWERS:
        raise RecordError(
            f"it has {answers:,} answers to one prompt, and a ranking may have {MAX_ANSWERS}. Keep fewer."
        )


def compare(merits: Sequence[float | None]) -> Comparison:
    known = {at: merit for at, merit in enumerate(merits) if merit is not None}
    compared = list(combinations(sorted(known, key=lambda at: -known[at]), 2))
    pairs = [(better, worse) for better, worse in compared if known[better] > known[worse]]
    return Comparison(pairs, len(compared) - len(pairs), len(merits) - len(known))


def find_merits(
    record: Mapping[str, Any], by_name: Mapping[str, str], keys: Mapping[str, Any], answers: Candidates, notes: set[str]
) -> Merits | None:
    """The answers' merits, or None if nothing gives any. `by_name` has the record's columns by their lower case."""
    check_count(len(answers.entries))
    if named := keys.get("winner"):
        if named.lower() not in by_name:
            raise RecordError(f"it has no column {named} (data.keys.winner).")
        merits = _of_winner(record, [by_name[named.lower()]], answers, notes, is_named=True)
    elif keys.get("rank") or keys.get("score"):
        merits = _of_numbers(record, by_name, keys, answers)
    else:
        strong, loose = (
            [by_name[name] for name in names if name in by_name and "winner" not in keys]
            for names in ((*_WINNERS, *_STRENGTHS), LOOSE_WINNERS)
        )
        merits = (
            _of_winner(record, strong, answers, notes)
            or _of_flags(record, by_name, answers)
            or _of_numbers(record, by_name, keys, answers)
            or _of_winner(record, loose[:1], answers, notes)
        )
    # Such a label is of the ranking, and must not be taken for one that rejects the whole record.
    labels = [by_name[name] for name in LOOSE_WINNERS if name in by_name]
    return merits._replace(columns=[*merits.columns, *labels]) if merits else None


def merits_of_sides(record: Mapping[str, Any], by_name: Mapping[str, str], answers: Candidates) -> Merits | None:
    """From `chosen` and `rejected`, where those name answers by their place or their column, and do not hold them."""
    if "chosen" not in by_name:
        return None
    columns, places = [by_name[side] for side in ("chosen", "rejected") if side in by_name], []
    for value in (record[column] for column in columns):
        word = str(value).strip().lower() if isinstance(value, str | int) else ""
        label = re.sub(rf"^({re.escape(answers.name)}|model)[ _-]?", "", word)
        if label not in answers.labels or value in answers.entries:
            return None
        places.append(answers.labels.index(label))
    losers = places[1:] or range(len(answers.labels))
    values = [1.0 if at == places[0] else 0.0 if at in losers else None for at in range(len(answers.labels))]
    return Merits(values, columns, orders_all=False)


def merits_of_entries(entries: Sequence[Any], keys: Mapping[str, Any]) -> Merits | None:
    """The merits that answers hold under a key of their own."""
    for name, sign in _names(keys).items():
        values = [dig(entry, name) if isinstance(entry, Mapping) else None for entry in entries]
        if any(value is not None for value in values):
            return Merits([_number(value, sign, name) for value in values], key=name)
    return None


def _names(keys: Mapping[str, Any]) -> dict[str, int]:
    named = {keys[slot]: sign for slot, sign in (("rank", -1), ("score", 1)) if keys.get(slot)}
    return named or {name: sign for name, sign in _MERITS.items() if ("rank" if sign < 0 else "score") not in keys}


def _number(value: Any, sign: int, name: str) -> float | None:
    if is_blank(value) or str(value).strip().lower() in ("n/a", "none", "null", "nan"):
        return None
    try:
        number = float(flag if (flag := as_flag(value)) is not None else value)
    except (TypeError, ValueError, OverflowError):
        raise RecordError(f"an answer's {name} is {value!r:.60}, and must be a number.") from None
    return None if math.isnan(number) else sign * number


def _of_numbers(
    record: Mapping[str, Any], by_name: Mapping[str, str], keys: Mapping[str, Any], answers: Candidates
) -> Merits | None:
    """From a key of each answer, from a list beside the answers, or from a column for each, such as score_a."""
    if merits := merits_of_entries(answers.entries, keys):
        return merits
    for name, sign in _names(keys).items():
        for column in filter(None, map(by_name.get, (f"{name}s".lower(), name.lower()))):
            if isinstance(values := structure_of(record[column]), list):
                if len(values) != len(answers.entries):
                    raise RecordError(f"it has {len(answers.entries)} answers, and {len(values)} values in {column}.")
                return Merits([_number(value, sign, column) for value in values], [column])
        for form in ("{name}_{label}", "{name}{label}", "{stem}_{label}_{name}", "{stem}{label}_{name}"):
            spelt = (form.format(name=name, label=label, stem=answers.name).lower() for label in answers.labels)
            if len(columns := [by_name[each] for each in spelt if each in by_name]) == len(answers.labels):
                return Merits([_number(record[column], sign, column) for column in columns], columns)
    return None


def _of_flags(record: Mapping[str, Any], by_name: Mapping[str, str], answers: Candidates) -> Merits | None:
    """From a flag for each answer, such as Chatbot Arena's winner_model_a."""
    for start in ("winner_model_", "winner_"):
        columns = [by_name[start + label] for label in answers.labels if start + label in by_name]
        if len(columns) == len(answers.labels):
            values = [_number(record[column], 1, column) for column in columns]
            return Merits(values, [*columns, by_name.get("winner_tie", "")], orders_all=False)
    return None


def _of_winner(
    record: Mapping[str, Any], columns: Sequence[str], answers: Candidates, notes: set[str], is_named: bool = False
) -> Merits | None:
    """From the first of `columns`. Any other that names another winner is noted as its rival."""
    if not (columns := [column for column in columns if is_named or not is_blank(record[column])]):
        return None
    winner, *others = (_winner(record, column, answers, is_named) for column in columns)
    for column, other in zip(columns[1:], others, strict=True):
        notes.update([note("rival", columns[0], column, "winner")] * (other != winner))
    notes.add(note("column", f"{columns[0]} → winner"))
    return Merits([float(at == winner) for at in range(len(answers.labels))], columns, orders_all=False)


def _winner(record: Mapping[str, Any], column: str, answers: Candidates, is_named: bool) -> int | None:
    """The place of the answer that the column names, or None for a tie."""
    value, labels = record[column], answers.labels
    word = str(value).strip().lower()
    if column.lower() in _STRENGTHS and len(labels) == 2 and (strength := _number(value, 1, column)) is not None:
        return int(strength > 0) if strength else None
    if answers.name == "human_ref" and (is_first := as_flag(value)) is not None:  # SHP's 1 is A, and its 0 is B
        return int(not is_first)
    label = match[1] if (match := _LABEL.fullmatch(word)) else ""
    if label in labels:
        return labels.index(label)
    # A winner may be given by its model's name, or as its very text.
    for names in ([record.get(f"model_{each}") for each in labels], answers.entries):
        if value is not None and list(names).count(value) == 1:
            return list(names).index(value)
    if _TIE.fullmatch(word):
        return None
    by_place = label.isdecimal() and labels[0].isalpha() and int(label) < len(labels)
    if by_place and is_named:
        return int(label)
    advice = f" If it counts them from 0, set +data.keys.winner={column}." * by_place
    raise RecordError(f"its {column} is {value!r:.60}, which is neither a tie nor one of {', '.join(labels)}.{advice}")
