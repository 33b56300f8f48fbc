"""The cells of a CSV row, by the csv module. Its text is Latin-1, a character a byte, so no row fails to decode."""

import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec, module_from_spec
from typing import Any

BYTES_AS_TEXT = "latin-1"


def _own_csv_module() -> Any:
    """Each instance of the module has its own `field_size_limit`, so lifting ours leaves the process's alone."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_csv = _own_csv_module()


class Dialect:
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
        """Whatever its quotes, for a line that may be a title or have another delimiter."""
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
