"""Token ids to stretches of text that are targets or not."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.tasks.report import plural

_MEDIA = {
    index: modality if side == "input" else f"{modality} to generate"
    for side, indices in TYPE2INDEX.items()
    for modality, index in indices.items()
}
# A character has up to four bytes, so it lies in up to four tokens.
_TOKENS_A_CHARACTER = 4


class Stretch(NamedTuple):
    """A label is our own words for tokens that have no text, such as an image's."""

    text: str
    is_target: bool
    is_label: bool = False


def decode_stretches(ids: np.ndarray, targets: np.ndarray, tokenizer: Any) -> list[Stretch]:
    """A character that is split between tokens is a target if any of them is. With no tokenizer, the text is ids."""
    textless = (ids < 0) | (ids >= len(tokenizer)) if tokenizer is not None else ids < 0
    stretches = []
    for start, stop in _runs(np.where(textless, ids, 0)):
        own, marks = ids[start:stop].tolist(), targets[start:stop]
        if textless[start]:
            for low, high in _runs(marks):
                name, count = _MEDIA.get(own[0], f"unknown id {own[0]}"), high - low
                stretches.append(Stretch(f"{name}, {plural(count, 'token')}", bool(marks[low]), True))
        elif tokenizer is None:
            for low, high in _runs(marks):
                stretches.append(Stretch(" " * (low > 0) + " ".join(map(str, own[low:high])), bool(marks[low])))
        else:
            stretches += _decode(own, marks, tokenizer)
    return stretches


def _runs(values: np.ndarray) -> Iterator[tuple[int, int]]:
    return pairwise([0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)] if len(values) else [])


def _decode(ids: list[int], targets: np.ndarray, tokenizer: Any) -> list[Stretch]:
    def text(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def ends_character(place: int) -> bool:
        starts = range(place - 1, max(place - _TOKENS_A_CHARACTER, 0) - 1, -1)
        return place in (0, len(ids)) or any(not text(start, place).endswith("\ufffd") for start in starts)

    cuts = {0}
    for _, place in _runs(targets):
        # Tokens that straddle characters can chain, so a whole one may end further away than its own length.
        for way in (-1, 1):
            near = (place + way * distance for distance in range(4 * _TOKENS_A_CHARACTER))
            cuts.add(next(filter(ends_character, near), place))
    stretches: list[Stretch] = []
    context = 0
    for start, stop in pairwise(sorted(cuts)):
        # Decoded after what precedes it, since many tokenizers drop the space at the start of a text.
        own, is_target = text(context, stop)[len(text(context, start)) :], bool(targets[start:stop].any())
        if stretches and stretches[-1].is_target == is_target:
            own = stretches.pop().text + own
        stretches.append(Stretch(own, is_target))
        context = start
    return stretches
