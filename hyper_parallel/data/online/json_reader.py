"""JSON files: a record a line, one array of records, or indented objects one after another.

A record keeps its own keys, nulls included. Of a key that comes twice, the last value counts.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.online.blocks import Cuts, FileBlock, whole_file
from hyper_parallel.data.online.columns import SAMPLED_RECORDS, excerpt, has_wanted, lone_column, match_columns
from hyper_parallel.data.online.text_reader import CHUNK_BYTES, Scanned, TextReader, decode

# Far below Python's own limit, which depends on the caller's stack: every process must refuse the same records.
MAX_DEPTH = 100

_DECODER = json.JSONDecoder(strict=False)
_NESTING = frozenset({dict, list})
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "results", "train")
_CHAT_COLUMNS = (
    "messages",
    "conversations",
    "prompt",
    "instruction",
    "question",
    "history",
    "steps",
    "input",
    "attempts",
)

_GAP = re.compile(rb"[\s,]*+")
_STRING_BODY = rb'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
_IN_STRING = re.compile(_STRING_BODY)
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"%s")*+' % _STRING_BODY)
_IN_SCALAR = re.compile(rb'[^\s,"\[\]{}]*+')


def parse_json(
    data: bytes, columns: tuple[str, ...] | None, is_whole_file: bool, is_chat: bool = False
) -> dict[str, Any]:
    """One record. With `is_chat`, a list is a conversation's messages."""
    text = decode(data)
    try:
        record = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = excerpt(text[max(error.pos - 15, 0) : error.pos + 25].strip("\r\n"))
        raise RecordError(f"it is not valid JSON ({error.msg.removesuffix(' at')}, near {near}).") from None
    except RecursionError:
        raise RecordError(f"it is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError:
        raise RecordError("it holds a number with thousands of digits.") from None
    if is_chat and isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise RecordError(
            f'it is {excerpt(text.strip())}, and a record must be a JSON object such as {{"text": "..."}}.'
        )
    nested = not _NESTING.isdisjoint(map(type, record.values()))
    if nested and data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        _check_depth(record)
    if columns is None and is_whole_file:
        _check_wrapper(record, _CHAT_COLUMNS)
    if columns is not None and columns[0] not in record:
        if nested:
            _check_wrapper(record, columns)
        names = match_columns(tuple(record), columns)
        record = {names.get(key, key): value for key, value in record.items()}
    if _SURROGATE.search(data):
        used = record if columns is None or columns[0] not in record else [record.get(name) for name in columns]
        try:
            json.dumps(used, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = excerpt(error.object[error.start])
            raise RecordError(f"it holds {half}, half of a surrogate pair, which is not text. Remove it.") from None
    return record


def _check_depth(record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise RecordError(f"it is nested more than {MAX_DEPTH} levels deep.")


def _check_wrapper(record: dict[str, Any], columns: tuple[str, ...]) -> None:
    if has_wanted(tuple(record), columns):
        return
    for key, value in record.items():
        listed = isinstance(value, list) and value and isinstance(value[0], dict)
        if listed and "role" not in value[0] and (key in _WRAPPERS or has_wanted(tuple(value[0]), columns)):
            raise RecordError(
                f"it is one object that wraps a list of records under {excerpt(key)}. "
                "Save that list as the whole file, or as a record a line."
            )


class JsonReader(TextReader):
    """Detects the layout from the first bytes. An array's elements are found by brackets and quotes, not parsed."""

    @cached_property
    def layout(self) -> str:
        """`lines` for a record per line, `array`, or `objects` for records that each take several lines."""
        lines = [line.strip() for line in self.head().removeprefix(BOM_UTF8).splitlines() if line.strip()]
        first, second, *_ = (*lines, b"", b"")
        if re.match(rb'\[\s*([-\[\]{"\d]|$)', first):
            return "lines" if first.endswith(b"]") and second.startswith((b"[", b"{")) else "array"
        goes_on = first.endswith((b"{", b"[")) or (first.endswith(b",") and second.startswith(b'"'))
        return "objects" if first.startswith(b"{") and second and goes_on else "lines"

    @cached_property
    def lone_column(self) -> str | None:
        records = []
        with suppress(DataError):  # damage is reported where reading meets it
            for data, *_ in islice(self.scan(0, float("inf"), 1), SAMPLED_RECORDS):
                with suppress(RecordError):
                    records += [parse_json(data, None, False)] if isinstance(data, bytes) else []
        return lone_column(records)

    def unit(self) -> str:
        return "line" if self.layout == "lines" else "record"

    def cuts(self) -> Cuts:
        # Other endings promise lines, which spares opening every file of a corpus to list its blocks.
        large = self.file.size > self.options.block_bytes and not self.form.compression
        if large and self.form.ending == ".json" and self.layout != "lines":
            return whole_file(self.file.size)
        return super().cuts()

    def read(self, block: FileBlock, offset: int) -> Iterator[tuple[int, Any, int]]:
        if self.layout == "lines":
            yield from super().read(block, offset)
        elif block.start == 0:
            # One more than the size: a file that ends right after an element must still be found to be cut short.
            yield from super().read(block._replace(stop=self.file.size + 1), offset)

    def scan(self, start: int, stop: float, number: int) -> Iterator[Scanned]:
        return super().scan(start, stop, number) if self.layout == "lines" else self._scan_values(start, number)

    def _scan_values(self, start: int, number: int) -> Iterator[Scanned]:
        limit, is_array = self.options.max_record_bytes, self.layout == "array"
        opened = is_array and start > 0
        # `first` is where the value under way began, or None between values; `held` is its text in earlier chunks.
        first: int | None = None
        held: list[bytes] = []
        depth, in_string, base, carry = 0, False, start, b""
        with self.open(start) as stream:
            if start == 0 and self.head().startswith(BOM_UTF8):
                base = len(stream.read(len(BOM_UTF8)))
            while more := stream.read(CHUNK_BYTES):
                chunk, carry, at, size = carry + more, b"", 0, len(carry) + len(more)
                while at < size:
                    if first is None:
                        at = _skip(_GAP, chunk, at)
                        if at == size:
                            break
                        if is_array and chunk[at] == b"[]"[opened]:
                            opened, at = not opened, at + 1
                            continue
                        if opened != is_array:
                            raise self._broken(number, "text follows the end of the array")
                        first = base + at
                    pattern = _IN_STRING if in_string else _TO_BRACKET if depth else _IN_SCALAR
                    at = _skip(pattern, chunk, at)
                    if at == size:
                        break
                    mark = chunk[at : at + 1]
                    if in_string:
                        if mark == b"\\" and at == size - 1:
                            carry = mark
                            break
                        if mark != b'"':
                            raise self._broken(number, "a quote is not closed on its line")
                        in_string, at = False, at + 1
                    elif depth or base + at == first:
                        in_string, at = mark == b'"', at + 1
                        depth += (mark in b"[{") - (mark in b"]}")
                        if depth < 0:
                            raise self._broken(number, "a bracket closes that was never opened")
                    if not depth and not in_string:
                        if base + at - first > limit:
                            data: Any = self.oversized()
                        else:
                            data = b"".join([*held, chunk[max(first - base, 0) : at]])
                        yield data, first, base + at, number
                        first, held, number = None, [], number + 1
                used = size - len(carry)
                if first is not None:
                    held.append(chunk[max(first - base, 0) : used])
                    if base + used - first > limit:
                        self.stop_unless_skipping(first, number)
                        held.clear()
                base += used
        if first is not None or opened:
            raise self._broken(number, "the file ends before its brackets are closed, so it may be cut short")

    def oversized(self) -> dict[str, Any]:
        if self.layout == "array" or (self.layout == "lines" and self.form.ending != ".json"):
            return super().oversized()
        return self.options.oversized("it may wrap a list of records, which should be the whole file; as one record it")

    def _broken(self, number: int, cause: str) -> DataError:
        # Not a RecordError: once the brackets are in doubt, skipping could pass over any number of records.
        return DataError(f"{self.file.path} is not valid JSON at record {number}: {cause}.")


def _skip(pattern: re.Pattern[bytes], chunk: bytes, at: int) -> int:
    match = pattern.match(chunk, at)
    return match.end() if match else at
