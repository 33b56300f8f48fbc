"""Decides where the text of a special token is ordinary text, and where it is that token.

A special token in a document or a message is *literal*: it is spelt with ordinary tokens, so that no data can end a
turn or a document. Only a record that is already templated means its special tokens as such.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from hyper_parallel.data.errors import RecordError, check_choice
from hyper_parallel.data.record_warnings import note
from hyper_parallel.data.text.chat_template import Rendering
from hyper_parallel.data.text.conversation import Conversation
from hyper_parallel.data.text.encoder import special_tokens_of
from hyper_parallel.data.text.template_marks import TAG, tag_pattern

MODES = ("auto", "text", "keep")
# How templated text begins, whichever model it was made for.
_TURN_OPENING = r"<[|\uff5c](?![^<>]*(?:end|eo[st]))[^<>\s]{1,60}[|\uff5c]>|\[INST\]|<start_of_turn>"
# An answer may hold its reasoning and its calls inline, between the tokens that the model writes around them.
_INLINE = re.compile(r"think|thought|tool.?call|function.?call", re.IGNORECASE)


class SpecialTokens:
    """The rule of `data.special_tokens` for one tokenizer. Tokens that match `markers` are never literal.

    identity: what the rule adds to a transform's fingerprint.
    cache_key: what it adds to cache keys beside that.
    """

    cache_key: Sequence[str] = ()

    def __init__(self, tokenizer: Any, mode: str = "auto", markers: str = "(?!)") -> None:
        check_choice("data.special_tokens", mode, MODES)
        self.mode, self.identity = mode, [mode] * (mode != "auto")
        tokens = {token for token in special_tokens_of(tokenizer) if not re.search(markers, token)}
        self._pattern = tag_pattern("", tokens)
        self._firsts = {token[0] for token in tokens if mode != "keep"}
        # Such a tokenizer would spell a template's own tokens too.
        self._splits_all = bool(getattr(tokenizer, "split_special_tokens", False))
        self._end = tokenizer.eos_token or tokenizer.sep_token or ""
        self._start = start = tokenizer.bos_token or tokenizer.cls_token or ""
        # A start token alone may begin any document, so it shows a template only where a role follows it.
        openers = tag_pattern("", tokens - {start, self._end, tokenizer.unk_token, tokenizer.pad_token}).pattern
        first = re.escape(start) or "(?!)"
        self._opening = re.compile(
            rf"\s*(?:{first}(?:system|user)\n|(?:{first}\s*)?(?!{first})(?:{_TURN_OPENING}|(?!<\W*end){openers}))"
        )

    def is_templated(self, text: str) -> bool:
        """Whether a text begins as a template's rendering does, and has more markup after that."""
        opening = None if self.mode == "text" else self._opening.match(text)
        return opening is not None and re.search(TAG, text[opening.end() :]) is not None

    def _holds_any(self, text: str) -> bool:
        # Looking for a character is many times faster than the pattern, and most texts have none.
        for first in self._firsts:
            if first in text:
                return self._pattern.search(text) is not None
        return False

    def _notes(self, text: str, literals: Sequence[int]) -> set[str]:
        return {note("special", found[0]) for at in literals if (found := self._pattern.match(text, at))}

    def up_to_own_end(self, text: str, notes: set[str]) -> str:
        """A document without the white space after its own end-of-text, after which it would get a second."""
        if not self._end or self._end not in text[-256:] or not text.rstrip().endswith(self._end):
            return text
        notes.add(note("own_end"))
        return text.rstrip()

    def in_document(self, text: str, start: str, notes: set[str]) -> tuple[int, ...] | None:
        """Where a document's literal tokens begin, or None if the tokenizer can read it as it is.

        The document's own start token (`start`, or else the tokenizer's) and end-of-text are not literal.
        """
        if not self._holds_any(text) or self._splits_all or self.is_templated(text):
            return None
        start, size = start or self._start * (self._start != self._end), len(text.rstrip())
        literals = tuple(
            found.start()
            for found in self._pattern.finditer(text)
            if (found[0], found.start()) != (start, 0) and (found[0], found.end()) != (self._end, size)
        )
        notes.update(self._notes(text, literals))
        return literals or None

    def render(
        self,
        draw: Callable[..., list[Rendering]],
        conversations: Sequence[Conversation],
        notes: set[str],
        is_templated: bool = False,
    ) -> list[Rendering]:
        """Return `draw(*conversations)`, with the tokens that came from the conversations' data as `literals`.

        They are found by drawing again with the first character of each token changed, and comparing the texts.
        """
        renderings = draw(*conversations)
        if is_templated or not any(map(self._holds_any, _texts(conversations))):
            return [each._replace(literals=()) for each in renderings] if self._splits_all else renderings
        literals: list[set[int]] = [set() for _ in renderings]

        def compare(changed: range) -> None:
            try:
                others = draw(*self._disguised(conversations, changed)[0])
            except RecordError:
                others = []
            if [len(each.text) for each in others] == [len(each.text) for each in renderings]:
                for own, (text, *_), (other, *_) in zip(literals, renderings, others, strict=True):
                    own.update(x.start() for x in self._pattern.finditer(text) if other[x.start()] != x[0][0])
            elif len(changed) > 1:  # The template acts on some token, as by removing it. That one is not literal.
                compare(changed[: len(changed) // 2])
                compare(changed[len(changed) // 2 :])

        if total := self._disguised(conversations, ())[1]:
            compare(range(total))
        found = [tuple(sorted(own)) for own in literals]
        notes.update(*(self._notes(each.text, own) for each, own in zip(renderings, found, strict=True)))
        return [
            each._replace(literals=own if own or self._splits_all else None)
            for each, own in zip(renderings, found, strict=True)
        ]

    def _disguised(
        self, conversations: Sequence[Conversation], changed: Collection[int]
    ) -> tuple[list[Conversation], int]:
        """Copies in which the tokens with these numbers begin with another character, and the number of tokens."""
        numbers = count()

        def disguise(value: Any, is_answer: bool = False) -> Any:
            def replace(found: re.Match[str]) -> str:
                token = found[0]
                if (is_answer and _INLINE.search(token)) or next(numbers) not in changed:
                    return token
                return ("^" if token[0] == "~" else "~") + token[1:]

            if isinstance(value, str):
                return self._pattern.sub(replace, value)
            if isinstance(value, list | tuple):
                return [disguise(item, is_answer) for item in value]
            if isinstance(value, Mapping):
                is_answer = is_answer or value.get("role") == "assistant"
                return {disguise(key, is_answer): disguise(item, is_answer) for key, item in value.items()}
            return value

        copies = [
            each._replace(messages=disguise(each.messages), tools=disguise(each.tools), options=disguise(each.options))
            for each in conversations
        ]
        return copies, next(numbers)


def _texts(conversations: Sequence[Conversation]) -> Iterator[str]:
    """Texts that between them hold all that a template could print of the conversations."""
    for each in conversations:
        for message in each.messages:
            content = message["content"]
            if isinstance(content, str):
                yield content
            else:
                yield from (part.get("text", "") for part in content)
            if len(message) > 2:
                yield from (str(value) for key, value in message.items() if key != "content")
        if each.tools or each.options:
            yield str((each.tools, each.options))
