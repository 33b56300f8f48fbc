"""The transform of `data=preference`: a record to its pairs. Ids and targets are those of TRL's DPOTrainer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.groups import join_group
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.record_warnings import kind_of, note, subject_of
from hyper_parallel.data.text.chat_template import ChatTemplate, Rendering
from hyper_parallel.data.text.conversation import Conversation, Preference
from hyper_parallel.data.text.text_transform import TextConversationTransform
from hyper_parallel.data.text.tokenised import masked_samples

# Raise it when a record would give another pair, so that no old cache is served.
PREFERENCE_VERSION = 1
# Unless data.keys names them: each speaks of one answer, and a pair has two.
NOT_READ = {"label": False, "reasoning": False}


class PreferenceTransform(TextConversationTransform):
    """Turns a record into a pair, and a ranking into one for every better and worse answer.

    Bare texts are joined, and ended with end-of-text, unless a `chat_template` is given. That makes conversations of
    them, and of texts with `Human:` and `Assistant:` turns. A ranking's texts take the tokenizer's template too.
    """

    has_pairs = True

    def __init__(self, tokenizer: Any, chat_template: Any = None, **options: Any) -> None:
        # With "all", a template need not show where an answer begins.
        super().__init__(tokenizer, chat_template, train_on="all", **options)
        self.train_on, self.keys, self.has_groups = "assistant", NOT_READ | self.keys, True
        self.chat_reader.keys = self.keys
        self._joins_bare = self._joins or chat_template is None

    def fingerprint(self) -> str:
        return fingerprint("preference", PREFERENCE_VERSION, super().fingerprint(), self._joins_bare)

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> Any:
        pairs = self.chat_reader.preferences(record, self._joins_bare, notes)
        return tuple(filter(None, [self._draw_pair(pair, record, notes) for pair in pairs])) or []

    def _draw_pair(self, pair: Preference, record: Mapping[str, Any], notes: set[str]) -> list[Rendering]:
        """The prompt and both sides, or nothing if the pair is left out."""
        chosen, rejected, shared = pair
        notes.update(pair_notes(self.template, pair))
        for side in (chosen, rejected):
            self._check_text(side, record, notes)
        if chosen.is_rejected:
            return []
        joins_bare = self.template is None if note("ranked") in notes else self._joins_bare
        joins = self._joins or (joins_bare and chosen.is_pair)
        ends = self._ends_if_templated(chosen, joins, notes)
        if joins and ends is None and self.template is not None:
            notes.add(note("joined"))

        def draw(*both: Conversation) -> list[Rendering]:
            if not joins and ends is None:
                return render_pair(self._needed_template(), both, shared)
            sides = [self._join(side, ends, even_empty=True) for side in both]
            prompt = sides[0].text[: sides[0].spans[0][0]] if sides[0].spans else ""
            sides = [side._replace(spans=[(0, len(side.text))] if side.spans else []) for side in sides]
            return [Rendering(prompt, []), *sides]

        prompt, better, worse = self._render(draw, [chosen, rejected], ends, notes)
        if better.text == worse.text:
            notes.add(note("equal"))
            return []
        return [prompt, better, worse]

    def _encode(self, waiting: list[Any]) -> list[list[Sample]]:
        encoded = iter(self._encode_each([pair for own in waiting for pair in own]))

        def next_pair() -> list[Sample]:
            (prompt, _), *sides = next(encoded)
            return [] if np.array_equal(sides[0][0], sides[1][0]) else join_pair_sides([prompt, prompt], sides)

        return [[pair for _ in own for pair in next_pair()] for own in waiting]


def pair_notes(template: ChatTemplate | None, pair: Preference) -> Iterable[str]:
    for side in pair[:2]:
        yield from map(_as_read, template.notes(side) if template else side.notes)
        has_others = any(message["role"] != "assistant" for message in side.messages[pair.shared :])
        if has_others and not _has_untrained_answer(side, pair.shared):
            yield note("other_turns")


def render_pair(template: ChatTemplate, sides: Sequence[Conversation], shared: int) -> list[Rendering]:
    """The prompt and both sides. Where an answer after the history is untrained, only other answers are targets."""
    drawn = [template.render(side, "assistant" if _has_untrained_answer(side, shared) else "all") for side in sides]
    return [Rendering(template.render_prompt(sides[0], shared), []), *drawn]


def join_pair_sides(prompts: Sequence[np.ndarray], sides: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Sample]:
    """The pair, from the ids of each side's prompt and each side's ids and mask; or nothing if a side has no target.

    Targets begin where either side's ids first differ from its prompt's, counted from the prompt's end.
    """
    both = list(zip(prompts, sides, strict=True))
    early = max(len(prompt) - _shared_length(prompt, ids) for prompt, (ids, _) in both)
    samples = [
        each
        for prompt, (ids, mask) in both
        for each in masked_samples(ids, mask & (np.arange(len(ids)) >= len(prompt) - early))
    ]
    return [join_group(samples, is_pair=True)] if len(samples) == 2 else []


def _has_untrained_answer(side: Conversation, shared: int) -> bool:
    """Whether the record keeps an answer after the history out of the loss."""
    return any(at >= shared and side.messages[at]["role"] == "assistant" for at in side.untrained)


def _as_read(noted: str) -> str:
    return note("column", f"{subject_of(noted)} → rejected") if kind_of(noted) == "rejected_column" else noted


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def build_preference_transform(
    tokenizer: Any, chat_template: Any, *, train_on: str = "assistant", text_key: Any = None, **options: Any
) -> PreferenceTransform:
    """Build the transform from a builder's options. `data=stream` also passes those of its other kinds."""
    if train_on != "assistant":
        raise ConfigError(
            f"data.train_on={train_on} does not apply to pairs, whose targets are what follows their history. Unset it."
        )
    return PreferenceTransform(tokenizer, chat_template, **options)
