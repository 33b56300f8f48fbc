"""How a template opens and closes the assistant's turns, learnt once from probe conversations."""

import re
from collections.abc import Sequence
from itertools import takewhile

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import Message
from hyper_parallel.data.text.templates.dialect import (
    AGAIN,
    ANSWERED,
    ASKED,
    NAME,
    REASONED,
    RESULT,
    VALUE,
    Dialect,
    calls,
    returns,
    says,
)
from hyper_parallel.data.text.templates.marks import ARGUMENT, CALL, CONTENT, REASONING, TAG, Piece

# Texts are compared in these units, so that `<think>` and `</think>` share nothing.
_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_OF_CALLS = (CALL, ARGUMENT)
ADVICE = "Set data.model_assets.chat_template to another template, or data.train_on=all."


def _shared_start(*texts: str) -> str:
    columns = zip(*map(_UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in takewhile(lambda units: len(set(units)) == 1, columns))


def _between(text: str, first: str, *ends: str) -> str | None:
    """From `first` to the nearest of `ends`, or to the end of the text if none is given."""
    _, found, rest = text.partition(first)
    places = [rest.index(end) for end in ends if end in rest]
    return rest[: min(places, default=len(rest))] if found and (places or not ends) else None


def _last_tag(text: str) -> str:
    match = re.search(rf"({TAG})\s*$", text)
    return match[1] if match else ""


def _first_tag(text: str) -> str:
    match = re.match(rf"\s*({TAG})", text)
    return match[1] if match else ""


class TurnLayout:
    """The assistant's `header`, and the `stops` that can end its turn.

    A turn's target starts after the header, and after the rest of the generation prompt if that follows, since the
    model is given it. It runs through the first stop after the turn's data.
    """

    def __init__(self, dialect: Dialect) -> None:
        question, answer, again = says("user", ASKED), says("assistant", ANSWERED), says("user", AGAIN)
        last, earlier = (
            dialect.probe([question, answer]),
            dialect.probe([question, answer, again, says("assistant", ".")]),
        )
        called, returned = dialect.probe([question, calls()]), dialect.probe([question, calls(), returns(), answer])
        reasoned = dialect.probe([question, answer | {"reasoning_content": REASONED, "thinking": REASONED}])
        user_closing = _between(dialect.probe([question]), ASKED) or ""
        prompt = _between(dialect.probe([question], prompt=True), ASKED) or ""

        leads = [_between(text, ASKED, ANSWERED, REASONED, NAME, VALUE) for text in (last, earlier, reasoned, called)]
        if leads[0] is None:
            raise ConfigError(f"The chat template puts an answer before its question. {ADVICE}")
        opening = _shared_start(*(lead for lead in leads if lead is not None))
        if opening.startswith(prompt) and _shared_start(prompt, user_closing) != prompt:
            opening = prompt
        # A space before the answer belongs to its first token.
        self._opening = opening = opening.rstrip(" ")
        self._prefill = prompt[len(opening) :].rstrip(" ") if prompt.startswith(opening) else ""
        closing_last, closing_earlier = _between(last, ANSWERED) or "", _between(earlier, ANSWERED, AGAIN)
        self.header = opening[len(_shared_start(opening, user_closing)) :].lstrip()
        if not self.header:
            # The template always prompts, so the user's closing holds the header, perhaps after an end-of-turn tag.
            self.header = opening.lstrip().removeprefix(_first_tag(_shared_start(opening, closing_last))).lstrip()
        if not self.header:
            raise ConfigError(f"The chat template puts nothing but white space before an answer. {ADVICE}")

        # Some turns go on after a tool's result with no new header.
        after_result = _between(returned, RESULT, ANSWERED) or ""
        self._after_tool = "" if self.header in after_result else _last_tag(after_result)
        closing_last = self._without_prompt(closing_last)
        after_call = self._without_prompt(_between(called, VALUE) or "")
        self.closes_last_turn = bool(closing_last)
        if self.closes_last_turn:
            stops = self._learn_stops(closing_last, closing_earlier, self._without_prompt(user_closing), after_call)
        else:
            # The model ends its turn by writing the token that opens the next.
            before_result = (_between(returned, VALUE, RESULT) or "").removeprefix(after_call)
            stops = [_first_tag(closing_earlier or ""), _first_tag(before_result) if after_call else ""]
        self.stops = sorted(set(stops) - {""}, key=lambda stop: (-len(stop), stop))
        self._stop = re.compile("|".join(map(re.escape, self.stops)) or "(?!)")

    def _without_prompt(self, closing: str) -> str:
        """Some templates end in a generation prompt whether or not one was asked for."""
        return closing.rstrip().removesuffix((self.header + self._prefill).rstrip()).rstrip()

    @staticmethod
    def _learn_stops(last: str, earlier: str | None, user_closing: str, after_call: str) -> list[str]:
        closings = [last]
        if earlier is not None:
            # Before a user's turn, the closing is what it shares with a last turn's, or else with a user's.
            shared = _shared_start(earlier, last).strip()
            closings = [shared] if shared else [last, _shared_start(earlier, user_closing).strip()]
        stops = [_last_tag(closing) or closing.strip() for closing in closings]
        if not any(stop and stop in after_call for stop in stops):
            stops.append(_last_tag(after_call))
        return stops

    def spans(self, text: str, pieces: Sequence[Piece], messages: Sequence[Message]) -> list[tuple[int, int, int]]:
        """Start, stop and message of every stretch that the assistant wrote."""
        spans = []
        floor, before, at, count = 0, -1, 0, len(pieces)
        while at < count:
            first = last = pieces[at]
            index = first.message
            at += 1
            if messages[index]["role"] != "assistant":
                floor, before = first.stop, index
                continue
            while at < count and pieces[at].message == index and not self._yields(text, last, pieces[at]):
                last = pieces[at]
                at += 1
            start = self._find_start(text, floor, first, before, messages)
            floor, before = self._find_stop(text, last, pieces[at] if at < count else None, messages), index
            spans.append((start, floor, index))
        return spans

    def _yields(self, text: str, piece: Piece, following: Piece) -> bool:
        """Whether the turn stops for a tool's result between a call and the same message's content."""
        is_call = piece.kind in _OF_CALLS and following.kind == CONTENT
        return is_call and self._stop.search(text, piece.stop, following.start) is not None

    def _find_start(self, text: str, floor: int, first: Piece, before: int, messages: Sequence[Message]) -> int:
        """`floor` is where the previous data ends, and `before` is the message that it came from."""
        index, header = first.message, self.header
        # The content itself may supply the end of a header, such as `<think>`.
        if (place := text.rfind(header, floor, first.start + len(header) - 1)) >= 0:
            start = min(place + len(header), first.start)
        elif self._after_tool and (place := text.rfind(self._after_tool, floor, first.start)) >= 0:
            start = place + len(self._after_tool)
        elif before >= 0 and _follows_answer(text, floor, before, first, messages):
            start = floor
        else:
            start = None
        # Past a stop, what was found would be the header of an empty turn.
        if start is None or (start < first.start and self._stop.search(text, start, first.start)):
            raise RecordError(f"the chat template renders message {index + 1} without the assistant's header. {ADVICE}")
        if before == index - 1 >= 0 and (earliest := text.find(header, floor, max(place, 0))) >= 0:
            # A turn of several parts repeats its header, and the first part may be empty.
            opens = text[floor : earliest + len(header)].strip() == self._opening.strip()
            if opens and header.strip() not in str(messages[before].get("content")):
                start = earliest + len(header)
        return start + len(self._prefill) if text.startswith(self._prefill, start, first.start) else start

    def _find_stop(self, text: str, last: Piece, following: Piece | None, messages: Sequence[Message]) -> int:
        ceiling = len(text) if following is None else following.start
        found = self._stop.search(text, last.stop, ceiling)
        header = text.find(self.header, last.stop, found.start() if found else ceiling)
        # Only reasoning is followed by another header inside its turn.
        if found and (header < 0 or last.kind == REASONING):
            return found.end()
        goes_on = (
            following is not None
            and messages[following.message]["role"] == "assistant"
            and _follows_answer(text, last.stop, last.message, following, messages)
        )
        if last.kind not in _OF_CALLS:
            if goes_on or not self.closes_last_turn or text.endswith(tuple(self.stops), 0, last.stop):
                return last.stop
        elif goes_on or (last.message == len(messages) - 1 and not self.closes_last_turn):
            return last.stop + len(text[last.stop : ceiling if header < 0 else header].rstrip())
        raise RecordError(f"the chat template renders message {last.message + 1} without an end of turn. {ADVICE}")


def _follows_answer(text: str, floor: int, before: int, piece: Piece, messages: Sequence[Message]) -> bool:
    """Whether no one else's turn can lie between message `before`, an answer that ends at `floor`, and the piece."""
    is_next = piece.message == before + 1 or not text[floor : piece.start].strip()
    return is_next and messages[before]["role"] == "assistant"
