"""Finds the documents in an MDS shard of token ids, as llm-foundry writes them for pre-training and fine-tuning."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.indexed.token_files import NO_EOD, TokenOptions
from hyper_parallel.data.mds.shard import Cell, MdsShard, decode_array

# These say which tokens are targets, or where packed samples begin, so to pass over them would change the loss.
_UNREAD = re.compile(r"(?!(attention|special_tokens)_mask$).*(mask|weights|position_ids|seq_|seqlens|document_ids)")
_LARGEST_ID = 2**31 - 1
_NO_ARRAY = np.zeros(())
# In a shard of so few samples, each response may happen to be as long as its prompt.
_EQUAL_BY_CHANCE = 3
T = TypeVar("T")


class SampleTokens(NamedTuple):
    """The tokens of one sample.

    start: the byte of the uncompressed shard at which `ids` lie, or None if they are not stored in one piece.
    targets: a flag for each token, or None if all are targets.
    ends: where each of its documents ends.
    """

    ids: np.ndarray
    start: int | None
    targets: np.ndarray | None
    ends: list[int]


class ShardDocuments(NamedTuple):
    """Each document's length and first byte. `masks` has the first byte and the flags of each masked sample."""

    dtype: np.dtype
    lengths: np.ndarray
    pointers: np.ndarray
    masks: list[tuple[int, np.ndarray]]

    def target_flags(self) -> np.ndarray:
        """A flag for each place from the first token to the last. A token's place is its byte over its size."""
        first, last = self.pointers[[0, -1]] // self.dtype.itemsize
        flags = np.ones(last + self.lengths[-1], np.uint8)
        for start, targets in self.masks:
            flags[start // self.dtype.itemsize :][: len(targets)] = targets
        return flags[first:]


class MdsTokens:
    """The samples of a shard that has one of these sets of columns.

    - `tokens`, or `input_ids` alone: documents end to end.
    - `turns`: a conversation, each of whose turns has a prompt as `input_ids` and a response as `labels`.
    - `input_ids` and `labels`: one such turn, or else labels that repeat the ids, with -100 where there is no target.

    After a pass, `eods` is how often `eod_id` occurred, or None if it was not searched for.
    """

    def __init__(self, shard: MdsShard, options: TokenOptions) -> None:
        self._shard, self._options, self._path = shard, options, shard.file.path
        self.eods: int | None = None
        names = list(shard.header.encodings)
        self._column = next((name for name in ("turns", "input_ids", "tokens") if name in names), "")
        if not self._column:
            raise ConfigError(
                f"{self._path} has no column tokens, input_ids or turns, only {names!r:.200}. "
                "For raw records use data=text or data=chat."
            )
        if unread := next(filter(_UNREAD.match, names), None):
            raise ConfigError(f"data=indexed would pass over the column {unread!r:.60} of {self._path}. Use data=text.")

    def __iter__(self) -> Iterator[SampleTokens]:
        has_labels = self._column == "input_ids" and "labels" in self._shard.header.encodings
        is_turn = self._column == "turns" or (has_labels and not all(self._each(self._is_aligned)))
        self.eods = None
        return self._each(self._turns if is_turn else self._documents)

    def in_place(self) -> ShardDocuments | None:
        """The documents where they lie in the shard, or None unless its file holds each in one piece."""
        return None if self._shard.codec else _gather(self)

    def copy_to(self, path: Path) -> ShardDocuments:
        """Write the tokens end to end, and return the documents in that copy."""
        with open(path, "wb") as file:

            def copied(sample: SampleTokens) -> SampleTokens:
                ids, start = sample.ids.astype("<i4"), file.tell()
                file.write(ids.data)
                return sample._replace(ids=ids, start=start)

            return cast(ShardDocuments, _gather(map(copied, self)))

    def _each(self, read: Callable[[dict[str, Cell]], T]) -> Iterator[T]:
        for number, sample in enumerate(self._shard.samples()):
            try:
                cells = self._shard.cells(number, sample or b"")
                if "attention_mask" in cells and (self._array(cells, "attention_mask") != 1).any():
                    raise RecordError("its attention_mask marks padding or packed samples. Read it with data=text.")
                yield read(cells)
            except RecordError as error:
                raise DataError(f"Sample {number + 1} of {self._path} cannot be read as tokens: {error}") from None

    def _is_aligned(self, cells: dict[str, Cell]) -> bool:
        """Whether the labels go with the ids place by place, as no response does. Wrong ones are refused later."""
        ids, labels = self._array(cells, self._column), self._array(cells, "labels")
        if len(ids) != len(labels):
            return False
        if len(self._shard) > _EQUAL_BY_CHANCE:
            return True
        is_shifted = len(ids) > 2 and np.array_equal(ids[1:], labels[:-1])
        return bool(is_shifted or (labels < 0).any() or np.array_equal(ids, labels))

    def _array(self, cells: dict[str, Cell], name: str) -> np.ndarray:
        cell, given = cells[name], self._options.dtype
        try:
            if cell.encoding == "bytes":
                values = np.frombuffer(cell.data, given or "<i8")
            elif cell.encoding == "json":
                values = _integers(json.loads(cell.data))
            else:
                values = decode_array(cell) if cell.encoding.startswith("ndarray") else _NO_ARRAY
        except RecordError:
            raise
        except (ValueError, RecursionError):
            values = _NO_ARRAY
        if values.dtype.kind not in "iu" or values.size != max(values.shape, default=0):
            raise RecordError(f"its {name} is not a flat array of integers.{self._width_advice}")
        # The upper half of an id that is read in two is zero.
        if cell.encoding == "bytes" and values.size >= 32 and values[::2].any() and not values[1::2].any():
            raise RecordError(f"every second id of its {name} is 0.{self._width_advice}")
        return values.ravel()

    @property
    def _width_advice(self) -> str:
        if self._shard.header.encodings[self._column] != "bytes":
            return ""
        return f" Its bytes were read as {self._options.dtype or 'int64'}; set data.token_dtype to their dtype."

    def _eod_id(self, use: str) -> int | None:
        if (eod_id := self._options.eod_id) is None:
            raise ConfigError(f"{self._path} {use}")
        return None if eod_id == NO_EOD else int(eod_id)

    def _documents(self, cells: dict[str, Cell]) -> SampleTokens:
        ids, targets = self._checked(self._array(cells, self._column)), None
        if "labels" in cells:
            targets = (labels := self._array(cells, "labels")) != IGNORE_INDEX
            if len(labels) != len(ids) or (labels != ids)[targets].any():
                raise RecordError(f"each label must be the id at the same place, or {IGNORE_INDEX}; do not shift them.")
            # Packers mask each document's first token, which is no target anyway.
            is_plain = all(before == self._options.eod_id for before in ids[:-1][~targets[1:]].tolist())
            targets = None if is_plain else targets
        ends = [len(ids)]
        use = (
            "may hold several documents in each sample. Set data.eod_id to the token that ends one, such as 50256 for "
            f"GPT-2, or to {NO_EOD} to read each sample as one document."
        )
        if targets is None and (eod_id := self._eod_id(use)) is not None:
            found = np.flatnonzero(ids == eod_id) + 1
            self.eods, ends = (self.eods or 0) + len(found), found[found < len(ids)].tolist() + ends
        return SampleTokens(ids, _start(cells[self._column], ids), targets, ends)

    def _turns(self, cells: dict[str, Cell]) -> SampleTokens:
        start = None
        if self._column == "turns":
            try:
                turns = json.loads(cells["turns"].data)
                parts = [_integers(turn[name]) for turn in turns for name in ("input_ids", "labels")]
            except (ValueError, KeyError, TypeError, RecursionError):
                parts = []
            if not parts:
                raise RecordError("its turns must each have input_ids and labels. For raw messages use data=chat.")
        else:
            parts = [self._array(cells, self._column), self._array(cells, "labels")]
            start, second = _start(cells[self._column], parts[0]), _start(cells["labels"], parts[1])
            if start is None or second != start + parts[0].nbytes or parts[0].dtype != parts[1].dtype:
                start = None
        eod_id = self._eod_id(
            "holds prompts and responses, whose end token llm-foundry adds only while it trains. Set data.eod_id to "
            f"the tokenizer's eos_token_id, or to {NO_EOD} to add none."
        )
        if eod_id is not None and parts[-1][-1:].tolist() != [eod_id]:
            parts[-1], start = np.append(parts[-1].astype(np.int64), eod_id), None
        ids = np.concatenate([self._checked(part).astype(parts[0].dtype if start else np.int64) for part in parts])
        targets = np.repeat([False, True] * (len(parts) // 2), list(map(len, parts)))
        return SampleTokens(ids, start, targets, [len(ids)])

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        for extreme in (int(ids.min(initial=0)), int(ids.max(initial=0))):
            if not 0 <= extreme <= _LARGEST_ID:
                raise RecordError(f"it holds {extreme}, which is no token id.{self._width_advice}")
        return ids


def _gather(samples: Iterable[SampleTokens]) -> ShardDocuments | None:
    """None if a sample has no start, or another dtype than those before it."""
    dtype, masks, lengths, pointers = None, [], array("i"), array("q")
    for ids, start, targets, ends in samples:
        if start is None or (dtype is not None and ids.dtype != dtype):
            return None
        dtype = ids.dtype
        for low, high in pairwise([0, *ends]):
            lengths.append(high - low)
            pointers.append(start + low * dtype.itemsize)
        if targets is not None:
            masks.append((start, targets))
    return ShardDocuments(
        np.dtype("<i4" if dtype is None else dtype), np.asarray(lengths, "<i4"), np.asarray(pointers, "<i8"), masks
    )


def _integers(value: object) -> np.ndarray:
    values = np.asarray(value, np.int64 if value == [] else None)
    if values.ndim != 1 or values.dtype.kind != "i":
        raise ValueError("not a list of integers")
    return values


def _start(cell: Cell, values: np.ndarray) -> int | None:
    return None if cell.encoding == "json" else cell.start + len(cell.data) - values.nbytes
