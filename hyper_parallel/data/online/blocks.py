"""How raw files are addressed: the blocks of a file, the raw records in a block, and the options for reading."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, overload

import numpy as np

from hyper_parallel.data.errors import ConfigError, DataError, check_bool, check_choice, check_integer

# A reader that meets a bad record yields {FAULT_KEY: cause}, so that the record keeps its place and fails at parse.
FAULT_KEY = "__online_bad_record__"


class RecordTooLargeError(DataError):
    """Ends a scan at a record that has passed the size limit, whose rest could take minutes to pass over.

    start, number: the record's first byte, and its number as the scan counts.
    """

    def __init__(self, start: int, number: int) -> None:
        super().__init__(start, number)
        self.start, self.number = start, number


class FileBlock(NamedTuple):
    """A part of a file that can be read on its own.

    `start` and `stop` count bytes, row groups or record batches, by the format. `size` is about how many of the file's
    bytes it covers.
    """

    file: int
    start: int
    stop: int
    size: int


class RawRecord(NamedTuple):
    """A record before parsing. `place` identifies it in its file and rises with its position. `data` is plain data."""

    file: int
    place: int
    data: Any


def raw_size(data: Any) -> int:
    """The approximate bytes of a raw record's data. It decides where a window ends, so saved states depend on it."""
    if isinstance(data, bytes | str):
        return len(data)
    if isinstance(data, dict):
        return sum(map(raw_size, data.values()))
    if isinstance(data, list):
        return 8 * len(data) if data and isinstance(data[0], int | float) else sum(map(raw_size, data))
    return 8


class EvenCuts(NamedTuple):
    """Divides a file of `total` units and `size` bytes into blocks of `step` units."""

    total: int
    step: int
    size: int


# How a file is divided into blocks: evenly, or by a list of (start, stop, size).
Cuts = EvenCuts | list[tuple[int, int, int]]


def whole_file(size: int) -> EvenCuts:
    return EvenCuts(size, max(size, 1), size)


class BlockList(Sequence[FileBlock]):
    """The blocks of all files, computed on demand: memory grows with the files and not with their bytes."""

    def __init__(self, cuts: Sequence[Cuts]) -> None:
        self._cuts = cuts
        counts = [-(-part.total // part.step) if isinstance(part, EvenCuts) else len(part) for part in cuts]
        # The number of each file's first block, and then the number of all.
        self.firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @overload
    def __getitem__(self, index: int) -> FileBlock: ...

    @overload
    def __getitem__(self, index: slice) -> list[FileBlock]: ...

    def __getitem__(self, index: int | slice) -> FileBlock | list[FileBlock]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]
        file = int(self.firsts.searchsorted(index, side="right")) - 1
        cuts, number = self._cuts[file], index - int(self.firsts[file])
        if not isinstance(cuts, EvenCuts):
            return FileBlock(file, *cuts[number])
        start, stop = number * cuts.step, min((number + 1) * cuts.step, cuts.total)
        return FileBlock(file, start, stop, cuts.size * stop // cuts.total - cuts.size * start // cuts.total)


MAX_RECORD_BYTES = 64 << 20
BLOCK_BYTES = 4 << 20
DOCUMENTS = ("line", "paragraph", "file")


@dataclass(frozen=True)
class ReadOptions:
    """The options that `RecordFiles` describes. A new one needs a default that reads files as before."""

    columns: tuple[str, ...] | None
    max_record_bytes: int
    block_bytes: int
    csv_delimiter: str | None
    csv_header_line: int | None
    csv_quotes: bool | None
    document: str = "line"
    skips: bool = True
    reads_logs: bool = False

    def __post_init__(self) -> None:
        check_integer("data.max_record_bytes", self.max_record_bytes)
        check_integer("block_bytes", self.block_bytes)
        if self.csv_quotes is not None:
            check_bool("data.csv_quotes", self.csv_quotes)
        check_choice("data.document", self.document, DOCUMENTS)
        if self.csv_header_line is not None:
            check_integer("data.csv_header_line", self.csv_header_line, least=0)
        mark = self.csv_delimiter
        if mark is not None and not (
            isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in '"\r\n'
        ):
            raise ConfigError(f"data.csv_delimiter={mark!r} must be one ASCII character, or the word tab.")

    def identity(self) -> dict[str, Any]:
        """The options that go into fingerprints. Those at their default are left out, so a new one changes no state."""
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        options = {name: getattr(self, name) for name in changed if name not in ("columns", "skips", "reads_logs")}
        return options | {"csv_quotes": self.reads_quotes}

    @property
    def reads_quotes(self) -> bool:
        return self.csv_quotes is not False

    def oversized(self, subject: str = "it") -> dict[str, Any]:
        """The placeholder that a reader yields for a record over `max_record_bytes`."""
        return {FAULT_KEY: f"{subject} is over data.max_record_bytes={self.max_record_bytes}. Raise that limit"}
