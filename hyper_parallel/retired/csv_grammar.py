"""The CSV grammar, by its released name."""

from hyper_parallel.data.online.formats.csv_dialect import Dialect


class Grammar(Dialect):
    def cells(self, row: bytes) -> list[bytes]:
        first, *more = row.splitlines(keepends=True) or [b""]
        return self.split_loosely(first, more)
