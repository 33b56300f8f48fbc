"""Text files in which a document is a paragraph, or the whole file. Either can be found only from the file's start."""

from codecs import BOM_UTF8
from collections.abc import Iterator

from hyper_parallel.data.online.block import Cuts, whole_file
from hyper_parallel.data.online.formats.text import LINE_ENDS, Scanned, TextReader, decode, split_lines


def document_text(data: bytes, document: str) -> str:
    """A file keeps its last line end, which source code has; a line or a paragraph does not."""
    text = decode(data)
    if document == "line":
        return text.rstrip("\r\n")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if document == "file" else text.removesuffix("\n")


class DocumentReader(TextReader):
    """Lines of nothing but white space part paragraphs. A document's number is that of its first line."""

    def cuts(self) -> Cuts:
        return super().cuts() if self.form.compression else whole_file(self.file.size)

    def scan(self, start: int, stop: float, number: int) -> Iterator[Scanned]:
        limit, is_whole = self.options.max_record_bytes, self.options.document == "file"
        held: list[bytes] = []
        first, position, first_number, inside = start, start, number, False
        with self.open(start) as stream:
            for line in split_lines(stream, limit):
                is_blank = not is_whole and not inside and not line.removeprefix(BOM_UTF8).strip()
                if is_blank and position > first:
                    yield self._data(held, position - first), first, position, first_number
                position, inside = position + len(line), not line.endswith(LINE_ENDS)
                number += not inside
                if is_blank:
                    held, first, first_number = [], position, number
                elif position - first <= limit:
                    held.append(line)
        if position > first:
            yield self._data(held, position - first), first, position, first_number

    def _data(self, lines: list[bytes], size: int) -> object:
        return b"".join(lines) if size <= self.options.max_record_bytes else self.oversized()
