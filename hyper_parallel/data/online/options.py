"""How files are read."""

from dataclasses import dataclass, fields
from typing import Any

from hyper_parallel.data.errors import ConfigError, check_bool, check_choice, check_integer
from hyper_parallel.data.online.block import FAULT_KEY

MAX_RECORD_BYTES = 64 << 20
BLOCK_BYTES = 4 << 20
DOCUMENTS = ("line", "paragraph", "file")


@dataclass(frozen=True)
class ReadOptions:
    """`RecordFiles` describes the fields. Give a new one a default that reads files as before: see `identity`."""

    columns: tuple[str, ...] | None
    max_record_bytes: int
    block_bytes: int
    csv_delimiter: str | None
    csv_header_line: int | None
    csv_quotes: bool
    document: str = "line"

    def __post_init__(self) -> None:
        check_integer("data.max_record_bytes", self.max_record_bytes)
        check_integer("block_bytes", self.block_bytes)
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
        """What fingerprints hold. A field at its default is left out, so that adding one changes no stored state."""
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return {name: getattr(self, name) for name in changed if name != "columns"}

    def oversized(self, subject: str = "it") -> dict[str, Any]:
        """What stands in for a record over the size limit."""
        return {FAULT_KEY: f"{subject} is over data.max_record_bytes={self.max_record_bytes}. Raise that limit"}
