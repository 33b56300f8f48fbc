"""The units in which files are addressed: blocks, and the raw records in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

# A reader that meets a bad record yields {FAULT_KEY: cause}, so that the record keeps its place and fails at parse.
FAULT_KEY = "__online_bad_record__"


class Block(NamedTuple):
    """A part of a file that can be read alone. `start` and `stop` count bytes, row groups or record batches.

    size: about how many of the file's bytes it covers.
    """

    file: int
    start: int
    stop: int
    size: int


class RawRecord(NamedTuple):
    """A record before parsing. `place` is stable, unique and rising within the file; `data` can be sent anywhere."""

    file: int
    place: int
    data: Any


def raw_size(data: Any) -> int:
    """About the bytes of a raw record's data. It decides where a window ends, so it is part of the order."""
    if isinstance(data, bytes | str):
        return len(data)
    if isinstance(data, dict):
        return sum(map(raw_size, data.values()))
    if isinstance(data, list):
        return 8 * len(data) if data and isinstance(data[0], int | float) else sum(map(raw_size, data))
    return 8


class EvenCuts(NamedTuple):
    """`total` units, which take `size` bytes, in blocks of `step` units."""

    total: int
    step: int
    size: int


# A file's blocks: arithmetic, or each one's (start, stop, size).
Cuts = EvenCuts | list[tuple[int, int, int]]


def whole_file(size: int) -> EvenCuts:
    return EvenCuts(size, max(size, 1), size)


class BlockList(Sequence[Block]):
    """The blocks of all files, computed on demand: memory grows with the files and not with their bytes."""

    def __init__(self, cuts: Sequence[Cuts]) -> None:
        self._cuts = cuts
        counts = [-(-part.total // part.step) if isinstance(part, EvenCuts) else len(part) for part in cuts]
        self._firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @overload
    def __getitem__(self, index: int) -> Block: ...

    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...

    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]
        file = int(self._firsts.searchsorted(index, side="right")) - 1
        cuts, number = self._cuts[file], index - int(self._firsts[file])
        if not isinstance(cuts, EvenCuts):
            return Block(file, *cuts[number])
        start, stop = number * cuts.step, min((number + 1) * cuts.step, cuts.total)
        return Block(file, start, stop, cuts.size * stop // cuts.total - cuts.size * start // cuts.total)
