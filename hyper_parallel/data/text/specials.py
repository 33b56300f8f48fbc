"""Finding the text of a tokenizer's special tokens in records."""

import re
from typing import Any

from hyper_parallel.data.notes import note
from hyper_parallel.data.text.templates.marks import tag_pattern


class SpecialTokens:
    """It finds none where the tokenizer is set to read their text as plain text."""

    def __init__(self, tokenizer: Any) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        tokens = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        if getattr(tokenizer, "split_special_tokens", False):
            tokens = set()
        tokens = {token for token in tokens if token.strip()}
        self._pattern: re.Pattern[str] = tag_pattern("", tokens)
        self._firsts = {token[0] for token in tokens}

    def notes(self, text: str) -> list[str]:
        # Looking for a character is many times faster than the pattern, and most texts have none.
        for first in self._firsts:
            if first in text:
                return [note("special", token) for token in set(self._pattern.findall(text))]
        return []
