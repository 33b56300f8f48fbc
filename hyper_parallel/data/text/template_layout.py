"""Finds out how a chat template lays out turns, and so which characters of a rendering the assistant wrote."""

import re
from collections.abc import Sequence
from itertools import takewhile

from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.text.conversation import Message
from hyper_parallel.data.text.template_marks import ARGUMENT, CALL, CONTENT, REASONING, TAG, MessageSpan
from hyper_parallel.data.text.template_probing import (
    AGAIN,
    ANSWERED,
    ASKED,
    NAME,
    REASONED,
    RESULT,
    VALUE,
    ProbedTemplate,
    probe_call,
    probe_message,
    probe_result,
)

# Texts are compared in these units, so that `<think>` and `</think>` share nothing.
_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_OF_CALLS = (CALL, ARGUMENT)
ADVICE = "Set data.model_assets.chat_template to another template, or data.train_on=all."


def _shared_start(*texts: str) -> str:
    columns = zip(*map(_UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in takewhile(lambda units: len(set(units)) == 1, columns))


def _between(text: str, first: str, *ends: str) -> str | None:
    """The text after `first`, up to the nearest of `ends` or, with no `ends`, to its end. None if not found."""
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
    """The assistant's `header`, and the `stops` that can end its turn. `last_stop` ends a last answer.

    Unless it `closes_last_turn`, the template writes no stop there, nor the `call_stop` that would follow a last call.

    A turn's target starts after the header, and after the rest of the generation prompt if that follows, since the
    model is given it. It runs through the first stop after the turn's data.
    """

    def __init__(self, template: ProbedTemplate) -> None:
        question, answer, again = (
            probe_message("user", ASKED),
            probe_message("assistant", ANSWERED),
            probe_message("user", AGAIN),
        )
        last, earlier = (
            template.probe([question, answer]),
            template.probe([question, answer, again, probe_message("assistant", ".")]),
        )
        called, returned = (
            template.probe([question, probe_call()]),
            template.probe([question, probe_call(), probe_result(), answer]),
        )
        reasoned = template.probe([question, answer | {"reasoning_content": REASONED, "thinking": REASONED}])
        user_closing = _between(template.probe([question]), ASKED) or ""
        prompt = _between(template.probe([question], prompt=True), ASKED) or ""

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
        self.closes_last_turn, self.call_stop = bool(closing_last), ""
        if self.closes_last_turn:
            stops = self._learn_stops(closing_last, closing_earlier, self._without_prompt(user_closing), after_call)
        else:
            # The model ends its turn by writing the token that opens the next.
            before_result = (_between(returned, VALUE, RESULT) or "").removeprefix(after_call)
            self.call_stop = _first_tag(before_result) if after_call else ""
            stops = [_first_tag(closing_earlier or ""), self.call_stop]
        self.last_stop = tag if (tag := _last_tag(closing_last)) and tag in stops else stops[0]
        self.stops = sorted(set(stops) - {""}, key=lambda stop: (-len(stop), stop))
        # In gpt-oss, the stop of earlier turns also stands between reasoning and answer, where generation must go on.
        self.final_stops = [stop for stop in self.stops if stop not in (_between(reasoned, REASONED, ANSWERED) or "")]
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

    def spans(
        self, text: str, pieces: Sequence[MessageSpan], messages: Sequence[Message]
    ) -> list[tuple[int, int, int]]:
        """The start, the stop and the message index of every span of text that the assistant wrote."""
        spans = []
        floor, before, at, count = 0, -1, 0, len(pieces)
        while at < count:
            first = last = pieces[at]
            index = first.message
            at += 1
            if messages[index]["role"] != "assistant":
                floor, before = first.stop, index
                continue
            while at < count and pieces[at].message == index and not self._pauses_for_tool(text, last, pieces[at]):
                last = pieces[at]
                at += 1
            start = self._find_start(text, floor, first, before, messages)
            floor, before = self._find_stop(text, last, pieces[at] if at < count else None, messages), index
            spans.append((start, floor, index))
        return spans

    def after_prompt(self, text: str, span: tuple[int, int], prompt: str, reasons: bool) -> tuple[str, int] | None:
        """A rendering with `prompt` in place of all that precedes its last answer, and where that answer then starts.

        None if the answer `reasons`, and the prompt leaves no place for that.
        """
        start, stop = span
        if text.startswith(prompt) and len(prompt) < stop:
            return text, max(start, len(prompt.rstrip(" ")))
        ends = [prompt.rindex(each) + len(each) for each in (self.header, self._after_tool) if each and each in prompt]
        if not ends:  # the template has no generation prompt
            return text, start
        supplied = prompt[max(ends) :]
        answer = self._prefill * text.endswith(self._prefill, 0, start) + text[start:]
        for unit in filter(str.strip, _UNIT.findall(supplied)):
            if answer.lstrip().startswith(unit):
                answer = answer.lstrip().removeprefix(unit)
            elif reasons:
                return None
        if supplied.rstrip().endswith("<think>") and "</think>" not in answer:
            answer = "\n</think>\n\n" + answer.lstrip()
        elif supplied[-1:].isspace():
            answer = answer.lstrip()
        return prompt + answer, len(prompt)

    def _pauses_for_tool(self, text: str, piece: MessageSpan, following: MessageSpan) -> bool:
        """Whether the turn stops for a tool's result between a call and the same message's content."""
        is_call = piece.kind in _OF_CALLS and following.kind == CONTENT
        return is_call and self._stop.search(text, piece.stop, following.start) is not None

    def _find_start(self, text: str, floor: int, first: MessageSpan, before: int, messages: Sequence[Message]) -> int:
        """Where an answer's target starts. The data of the previous message, `before`, ends at `floor`."""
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

    def _find_stop(
        self, text: str, last: MessageSpan, following: MessageSpan | None, messages: Sequence[Message]
    ) -> int:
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


def _follows_answer(text: str, floor: int, before: int, piece: MessageSpan, messages: Sequence[Message]) -> bool:
    """Whether `piece` directly follows the answer `before`, which ends at `floor`, with no other turn between."""
    is_next = piece.message == before + 1 or not text[floor : piece.start].strip()
    return is_next and messages[before]["role"] == "assistant"
