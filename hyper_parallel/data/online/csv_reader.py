"""CSV and TSV files. Every cell is text, outer spaces included, and its line ends become LF.

Only where the header has a space after every delimiter is that space dropped. A title above the header is passed over,
a `sep=;` line is obeyed, and neither an empty row nor a repeated header is a record.
"""

import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from importlib.util import find_spec, module_from_spec
from itertools import chain, pairwise
from string import whitespace
from typing import Any, NamedTuple

from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.online.blocks import FAULT_KEY, Cuts, whole_file
from hyper_parallel.data.online.columns import has_wanted, select_columns
from hyper_parallel.data.online.text_reader import LINE_ENDS, Scanned, TextReader, decode, split_lines

BYTES_AS_TEXT = "latin-1"


def _own_csv_module() -> Any:
    """A private instance of the `_csv` module, so that raising its `field_size_limit` affects no other code."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_csv = _own_csv_module()


class CsvDialect:
    """RFC 4180 for one delimiter, with spaces allowed around a quoted cell."""

    def __init__(self, delimiter: bytes, quotes: bool) -> None:
        self.delimiter, self.quotes = delimiter, quotes
        self._mark = delimiter.decode()
        self._strict = _csv.reader((), delimiter=self._mark, strict=True).dialect
        mark = re.escape(delimiter)
        self._padded = re.compile(rb'(\A|%s) *+("[^"]*+(?:""[^"]*+)*+"?)(?: ++(?=%s|\n|\Z))?' % (mark, mark))

    def split(self, line: bytes, more: Iterable[bytes] = ()) -> list[str] | None:
        """The row that begins with `line`, taking from `more` while a cell is open; None for a stray or open quote."""
        if not self.quotes or b'"' not in line:
            return line.rstrip(b"\r\n").decode(BYTES_AS_TEXT).split(self._mark)
        try:
            return next(_csv.reader(self._texts(line, more), self._strict))
        except _csv.Error:
            return None

    def split_loosely(self, line: bytes, more: Iterable[bytes] = ()) -> list[bytes]:
        """Split a line without refusing bad quotes. It is for lines that may be a title or have another delimiter."""
        if not self.quotes or b'"' not in line:
            return line.rstrip(b"\r\n").split(self.delimiter)
        cells = next(_csv.reader(self._texts(line, more), delimiter=self._mark))
        if len(cells) > 1 and not more and cells[-1].endswith("\n"):
            cells.pop()  # still open, so it names no column
        return [cell.encode(BYTES_AS_TEXT) for cell in cells]

    def stays_open(self, line: bytes, is_open: bool) -> bool | None:
        """Whether a quoted cell is open after this line, given whether one was before it; None for a stray quote."""
        if not self.quotes or b'"' not in line:
            return is_open
        closing = iter([b'"'])
        return None if self.split(b'"' * is_open + line, closing) is None else not any(closing)

    def _texts(self, line: bytes, more: Iterable[bytes]) -> Iterator[str]:
        yield self._text(line)
        for line in more:
            yield self._text(b'"' + line)[1:]

    def _text(self, line: bytes) -> str:
        # A file saved with other line ends has them inside its cells too.
        if b"\r" in line:
            line = line.rstrip(b"\r\n") + b"\n"
        # The module refuses spaces after a quoted cell, and its skipinitialspace would strip plain cells too.
        if (b' "' in line or b'" ' in line) and self.delimiter != b" ":
            line = self._padded.sub(lambda found: found[1] + found[2], line)
        return line.decode(BYTES_AS_TEXT)


_DELIMITERS = ",;\t|"
# How many lines down a header is looked for, and how long it may be.
_HEADER_LINES = 20
_HEADER_BYTES = 1 << 20
_BOM = BOM_UTF8.decode(BYTES_AS_TEXT)
_QUOTE_ADVICE = 'Double the quotes inside a quoted cell, or set data.csv_quotes=false if " is ordinary text here'
_ROWS_OR_CELL = (
    'though each of those lines is a whole row by itself. If they are rows, and " is ordinary text, set '
    "data.csv_quotes=false; if they are one row, set data.csv_quotes=true"
)


class CsvHeader(NamedTuple):
    """A CSV file's header. `columns` has the position and name of each column to keep. Rows begin at byte `end`."""

    delimiter: bytes
    cells: list[bytes]
    columns: list[tuple[int, str]]
    line: int
    end: int
    # A space after each delimiter belongs to the layout, and not to the text.
    is_spaced: bool = False


_dialect = lru_cache(maxsize=None)(CsvDialect)


def _below_title(candidates: list[tuple[list[str], CsvHeader]]) -> tuple[list[str], CsvHeader]:
    """Find the header when no column is asked for: skip one-cell lines above two lines with the same delimiter."""
    for (names, header), (below, under) in pairwise(candidates):
        if any(names[1:]):
            if len(below) > 1 and under.delimiter == header.delimiter:
                return names, header
            break
    return candidates[0]


class CsvReader(TextReader):
    """Reads a CSV file as one block, because quoted cells may hold line ends, so rows cannot be found by seeking."""

    def check(self) -> None:
        _ = self.header

    def cuts(self) -> Cuts:
        return super().cuts() if self.form.compression else whole_file(self.file.size)

    @cached_property
    def header(self) -> CsvHeader | None:
        """The file's header, or None if the file is blank."""
        self.head()
        path, wanted, chosen = self.file.path, self.options.columns, self.options.csv_header_line
        marks = self.options.csv_delimiter or ("\t" if self.form.ending == ".tsv" else "") + _DELIMITERS
        candidates: list[tuple[list[str], CsvHeader]] = []
        end = 0
        with self.open() as stream:
            for number, line in enumerate(split_lines(stream, _HEADER_BYTES), 1):
                end += (size := len(line))
                if len(line) > _HEADER_BYTES and not candidates:
                    raise DataError(f"line {number} of {path} is too long for a header: over {_HEADER_BYTES} bytes.")
                if len(line) > _HEADER_BYTES or len(candidates) == (_HEADER_LINES if chosen is None else 1):
                    break
                line = line.removeprefix(BOM_UTF8)
                if told := re.fullmatch(rb'"?sep=([\t -~])"?\s*', line):
                    marks = self.options.csv_delimiter or told[1].decode()
                elif number >= (chosen or 1) and line.strip(b'" \r\n' + marks.encode()):
                    names, cells, delimiter = self._split_header(line, marks)
                    rows_start = end - size if chosen == 0 else end
                    candidates.append((names, CsvHeader(delimiter, cells, [], number, rows_start)))
        if not candidates:
            if chosen:
                raise ConfigError(f"data.csv_header_line={chosen} is past the last line of {path}.")
            return None
        if chosen == 0:
            return self._no_header(candidates[0][1])
        # What stands above the first line that names a wanted column is a title.
        names, header = next((x for x in candidates if has_wanted(x[0], wanted)), candidates[0])
        if wanted is None:
            names, header = _below_title(candidates)
        above = next((other for other, found in candidates if found.line == header.line - 1), [])
        if len(above) == len(names) > 1 and sum(map(bool, above)) >= max(sum(map(bool, names)), 2):
            # Under a full row, this is a row of data that happens to hold the word.
            names, header = candidates[0]
        try:
            columns = select_columns(names, wanted, path)
        except ConfigError as error:
            raise ConfigError(f"{error} Line {header.line} was read as the header (data.csv_header_line).") from None
        if header.line > candidates[0][1].line:
            warn_once(f"{path}: line {header.line} is read as the header, and what is above it is passed over.")
        spaces = [cell.startswith(b" ") for cell in header.cells]
        positions = [(names.index(name), new) for name, new in columns.items()]
        return header._replace(columns=positions, is_spaced=not spaces[0] and all(spaces[1:]))

    def _no_header(self, first: CsvHeader) -> CsvHeader:
        """Name the columns of a file without a header: column_1, column_2, ..., or `text` if there is only one."""
        count = len(first.cells)
        names = ["text"] if count == 1 else [f"column_{number + 1}" for number in range(count)]
        columns = select_columns(names, self.options.columns, self.file.path)
        positions = [(names.index(name), new) for name, new in columns.items()]
        return first._replace(cells=[name.encode() for name in names], columns=positions)

    def column_names(self) -> list[str]:
        cells = self.header.cells if self.header else []
        return [cell.decode(errors="backslashreplace").strip() for cell in cells]

    def _split_header(self, line: bytes, marks: str) -> tuple[list[str], list[bytes], bytes]:
        """Split a line by the delimiter that gives a wanted column, or else by the one that gives most columns."""
        wanted = self.options.columns
        splits = []
        for mark in marks:
            cells = _dialect(mark.encode(), self.options.reads_quotes).split_loosely(line)
            splits.append(([cell.decode(errors="backslashreplace").strip() for cell in cells], cells, mark.encode()))
        return max(splits, key=lambda split: (has_wanted(split[0], wanted), len(split[0])))

    def scan(self, start: int, stop: float, number: int) -> Iterator[Scanned]:
        header = self.header
        if header is None:
            return
        dialect, limit = _dialect(header.delimiter, self.options.reads_quotes), self.options.max_record_bytes
        names = [cell.decode(BYTES_AS_TEXT) for cell in header.cells]
        lines: list[bytes] = []
        size = 0

        def next_of_row() -> bytes:
            nonlocal size
            if line := next(again, b"") or next(source, b""):
                lines.append(line)
                size += len(line)
            return line if size <= limit else b""

        with self.open(start) as stream:
            source = split_lines(stream, max(limit, _HEADER_BYTES))
            again: Iterator[bytes] = iter(())
            while line := next(again, b"") or next(source, b""):
                if start < header.end:
                    start, number = start + len(line), number + 1
                    continue
                lines, size = [line], len(line)
                line = line if start else line.removeprefix(BOM_UTF8)
                cells = dialect.split(line, iter(next_of_row, b"")) if size <= limit else None
                count = len(lines)
                data: Any
                if size > limit:
                    self.stop_unless_skipping(start, number)
                    size, count = self._pass_oversized(chain(lines, again, source), dialect, number)
                    data = self.options.oversized(f"it runs to line {number + count - 1}, and" if count > 1 else "it")
                    if count < len(lines):
                        again = iter([*lines[count:], *again])
                elif cells is not None and count > 1 and self._may_be_rows(lines, header):
                    data = {FAULT_KEY: f"its quoted cell runs to line {number + count - 1}, {_ROWS_OR_CELL}"}
                elif cells is not None:
                    data = self._record(cells, header, names)
                else:
                    # Only the first line is given up. The rest are read again as rows, so that none is swallowed.
                    again, size, count = iter([*lines[1:], *again]), len(lines[0]), 1
                    data = {FAULT_KEY: f"a quoted cell is not closed, or has text after its end. {_QUOTE_ADVICE}"}
                if data is not None:
                    yield data, start, start + size, number
                start, number = start + size, number + count

    def oversized(self) -> dict[str, Any]:
        return self.options.oversized("its row, which may have a quote that is not closed,")

    def _may_be_rows(self, lines: list[bytes], header: CsvHeader) -> bool:
        """Whether the lines of one quoted row may be rows of a TSV file that does not quote, as many do not."""
        is_tsv = header.delimiter == b"\t" or (self.form.ending == ".tsv" and len(header.cells) == 1)
        if not is_tsv or self.options.csv_quotes is not None:
            return False
        return all(line.count(b"\t") == len(header.cells) - 1 for line in lines if line.strip())

    def _pass_oversized(self, pieces: Iterator[bytes], dialect: CsvDialect, number: int) -> tuple[int, int]:
        """Skip a row that is too large to hold, and return its number of bytes and of lines."""
        size, count, is_open = 0, 0, False
        whole = True
        for piece in pieces:
            size += len(piece)
            ends = piece.endswith(LINE_ENDS)
            if whole and ends and len(piece) <= _HEADER_BYTES:
                state = dialect.stays_open(piece, is_open)
            else:
                state = is_open != (dialect.quotes and piece.count(b'"') % 2 == 1)
            if state is None:
                is_open = count > 0
                count += 1
                break
            is_open, whole, count = state, ends, count + ends
            if ends and not is_open:
                break
        if is_open:
            raise DataError(
                f"line {number} of {self.file.path} opens a quoted cell that is not closed, and its row is over "
                f"data.max_record_bytes={self.options.max_record_bytes}. {_QUOTE_ADVICE}."
            )
        return size, max(count, 1)

    def _record(self, cells: list[str], header: CsvHeader, names: list[str]) -> dict[str, Any] | None:
        """The record of a row, or None for an empty row or a repeat of the header, whose cells are `names`."""
        width = len(names)
        if not cells[0].strip(whitespace) and not "".join(cells).strip(whitespace):
            return None
        if width > 1 and cells[-1] == names[-1] and [cells[0].removeprefix(_BOM), *cells[1:]] == names:
            return None
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip(whitespace)):
            return {
                FAULT_KEY: f"it has {len(cells)} cells, and the header on line {header.line} has {width}. Quote "
                f"cells that hold {header.delimiter.decode()!r}, or set data.csv_delimiter or data.csv_header_line"
            }
        if header.is_spaced:
            cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
        try:
            return {
                name: cell if (cell := cells[position]).isascii() else decode(cell.encode(BYTES_AS_TEXT))
                for position, name in header.columns
            }
        except RecordError as error:
            return {FAULT_KEY: str(error).removesuffix(".")}
