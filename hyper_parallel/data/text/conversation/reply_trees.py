"""Walks a tree of ranked replies, as OpenAssistant writes them: the user and the assistant take turns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.record_values import as_list, first_key
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.conversation.merits import Comparison, check_count, compare, merits_of_entries
from hyper_parallel.data.text.conversation.names import ROLES, USUAL_KEYS

Node = Mapping[str, Any]


class Turn(NamedTuple):
    role: str
    content: Any
    is_trained: bool = True


def root_of(record: Mapping[str, Any]) -> Node | None:
    """The first message of the record's tree, which is the record itself or its prompt."""
    root = record if "replies" in record else record.get("prompt")
    return root if isinstance(root, dict) and "replies" in root and _turn(root).role == "user" else None


def _turn(node: Node) -> Turn:
    role, content = (node.get(first_key(node, USUAL_KEYS[slot]) or "") for slot in ("role", "content"))
    return Turn(ROLES.get(str(role).strip().lower(), ""), content)


def _replies(node: Node) -> list[Node]:
    """Those that were neither deleted nor turned down in review."""
    replies = as_list(node.get("replies") or [], "its replies")
    wanted = "user" if _turn(node).role == "assistant" else "assistant"
    if not all(isinstance(each, Mapping) and _turn(each).role == wanted for each in replies):
        raise RecordError(f"a reply in its tree must be a message of the {wanted}, since the two take turns.")
    return [each for each in replies if not each.get("deleted") and each.get("review_result") is not False]


def _merits(answers: Sequence[Node], keys: Mapping[str, Any]) -> list[float | None]:
    """An only answer needs no rank."""
    check_count(len(answers))
    if len(answers) == 1:
        return [0.0]
    return found.values if (found := merits_of_entries(answers, keys)) else [None] * len(answers)


def tree_pairs(root: Node, keys: Mapping[str, Any], notes: set[str]) -> Iterator[tuple[list[Turn], Turn, Turn]]:
    """The history, the better and the worse answer, for each of the user's messages in the whole tree."""
    waiting, ties, unranked = [([_turn(root)], root)], 0, 0
    while waiting:
        history, asked = waiting.pop()
        answers = _replies(asked)
        compared = compare(_merits(answers, keys))
        ties, unranked = ties + compared.ties, unranked + compared.unranked
        yield from ((history, _turn(answers[better]), _turn(answers[worse])) for better, worse in compared.pairs)
        waiting += [([*history, _turn(each), _turn(then)], then) for each in answers for then in _replies(each)][::-1]
    notes.update(Comparison([], ties, unranked).notes())


def best_branches(root: Node, keys: Mapping[str, Any], notes: set[str]) -> Iterator[list[Turn]]:
    """Each conversation in which the assistant always gives its best reply. One that several share is trained once."""

    def best(asked: Node) -> Node | None:
        answers = _replies(asked)
        merits = _merits(answers, keys)
        ranked, pairs = [at for at, merit in enumerate(merits) if merit is not None], compare(merits).pairs
        if pairs or len(ranked) == 1:
            return answers[pairs[0][0] if pairs else ranked[0]]
        notes.update([note("no_best")] * bool(answers))
        return None

    first = best(root)
    waiting = [([_turn(root), _turn(first)], first)] if first else []
    while waiting:
        turns, answer = waiting.pop()
        further = [(asked, reply) for asked in _replies(answer) if (reply := best(asked))]
        if not further:
            yield turns
        repeated = [turn._replace(is_trained=False) for turn in turns]
        for number, (asked, reply) in reversed(list(enumerate(further))):
            waiting.append(([*(repeated if number else turns), _turn(asked), _turn(reply)], reply))
