"""The transform of `data=preference`: a record to one pair. Ids and targets are those of TRL's DPOTrainer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.groups import join_group
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.record_warnings import kind_of, note, subject_of
from hyper_parallel.data.text.chat_template import Rendering
from hyper_parallel.data.text.conversation import Conversation, read_preference
from hyper_parallel.data.text.text_transform import TextConversationTransform
from hyper_parallel.data.text.tokenised import masked_samples

# Raise it when a record would give another pair, so that no old cache is served.
PREFERENCE_VERSION = 1
# Unless data.keys names them: each speaks of one answer, and a pair has two.
_NOT_READ = {"label": False, "reasoning": False}


class PreferenceTransform(TextConversationTransform):
    """Turns a record into a pair. A side's targets begin where either side's tokens first differ from the prompt's.

    Bare texts are joined, and ended with end-of-text, unless a `chat_template` is given. That makes conversations of
    them, and of texts with `Human:` and `Assistant:` turns. Where the record flags an answer after the history as
    untrained, that side's targets are its other assistant turns alone.
    """

    has_pairs = True

    def __init__(self, tokenizer: Any, chat_template: Any = None, **options: Any) -> None:
        # With "all", a template need not show where an answer begins.
        super().__init__(tokenizer, chat_template, train_on="all", **options)
        self.train_on, self.keys, self.has_groups = "assistant", _NOT_READ | self.keys, True
        self._joins_bare = self._joins or chat_template is None

    def fingerprint(self) -> str:
        return fingerprint("preference", PREFERENCE_VERSION, super().fingerprint(), self._joins_bare)

    def _read(self, record: Mapping[str, Any], notes: set[str]) -> Any:
        chosen, rejected, shared = read_preference(record, self.keys, self.roles, self._joins_bare)
        for side in (chosen, rejected):
            notes.update(map(_as_read, self.template.notes(side) if self.template else side.notes))
            self._check_text(side)
            if any(message["role"] != "assistant" for message in side.messages[shared:]) and not _has_untrained_answer(
                side, shared
            ):
                notes.add(note("other_turns"))
        if chosen.is_rejected:
            return []
        joins = self._joins or (self._joins_bare and chosen.is_pair)
        ends = self._ends_if_templated(chosen, joins, notes)
        if joins and ends is None and self.template is not None:
            notes.add(note("joined"))

        def draw(*pair: Conversation) -> list[Rendering]:
            if joins or ends is not None:
                sides = [self._join(side, ends, even_empty=True) for side in pair]
                prompt = sides[0].text[: sides[0].spans[0][0]] if sides[0].spans else ""
                sides = [side._replace(spans=[(0, len(side.text))] if side.spans else []) for side in sides]
            else:
                template = self._needed_template()
                prompt = template.render_prompt(pair[0], shared)
                sides = [
                    template.render(side, "assistant" if _has_untrained_answer(side, shared) else "all")
                    for side in pair
                ]
            return [Rendering(prompt, []), *sides]

        prompt, better, worse = self._render(draw, [chosen, rejected], ends, notes)
        if better.text == worse.text:
            notes.add(note("equal"))
            return []
        return prompt, better, worse

    def _encode(self, waiting: list[Any]) -> list[list[Sample]]:
        pairs = []
        for (prompt, _), *sides in self._encode_each(waiting):
            start = min(_shared_length(prompt, ids) for ids, _ in sides)
            samples = [
                each for ids, mask in sides for each in masked_samples(ids, mask & (np.arange(len(ids)) >= start))
            ]
            is_pair = len(samples) == 2 and not np.array_equal(sides[0][0], sides[1][0])
            pairs.append([join_group(samples, is_pair=True)] if is_pair else [])
        return pairs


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
