"""The loader's own collectives. They use separate Gloo groups, so they can run beside the model's.

Ranks form a grid, with one axis for each base-`GRID_WIDTH` digit of their numbers. A rank connects only to those on its
own lines of the grid, so the number of connections stays small in a large job.
"""

import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.serialization import decode, encode

# Up to this many ranks all talk to each other.
GRID_WIDTH = 16


class GridLine(NamedTuple):
    """The `ranks` whose numbers differ only in the digit worth `ranks.step`, and this rank's `place` among them."""

    ranks: range
    place: int

    def toward(self, rank: int) -> int:
        """The place on this line to which a message for `rank` goes next.

        It stays here if that place does not exist.
        """
        place = rank // self.ranks.step % GRID_WIDTH
        return place if place < len(self.ranks) else self.place


def lines_of(rank: int, size: int) -> list[GridLine]:
    """The grid lines that pass through `rank`, from the lowest digit up."""
    lines, step = [], 1
    while step < size:
        place = rank // step % GRID_WIDTH
        first = rank - place * step
        lines.append(GridLine(range(first, min(first + GRID_WIDTH * step, size), step), place))
        step *= GRID_WIDTH
    return lines


def count_sweeps(size: int) -> int:
    """How many passes over all lines a message needs to reach any rank.

    An incomplete grid lacks some ranks on the way. But lowering a digit always leads to an existing rank. So after one
    pass no digit is above the receiver's, and in the second every rank on the way exists.
    """
    return 2 if size % lines_of(0, size)[-1].ranks.step else 1


T = TypeVar("T")
_STORE_SECONDS = 10
_groups_made: Counter[tuple[int, ...]] = Counter()


class PeerError(DataError):
    """Another rank failed, died or fell behind."""


class Peers:
    """Collectives over nested values, among the global `ranks`. With fewer than two it needs no process group.

    A rank that fails leaves its reason in the job's store and closes its connections, which ends its neighbours' waits
    at once. They then fail in turn.
    """

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.size, self._timeout = 0, max(len(ranks), 1), timeout
        self._groups: dict[GridLine, Any] = {}
        if self.size > 1:
            ranks = tuple(ranks)
            self.rank = ranks.index(dist.get_rank())
            _groups_made[ranks] += 1
            name = f"hyper_parallel/{fingerprint(ranks)}/{_groups_made[ranks]}"
            self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
            try:
                self._groups = {line: self._connect(line) for line in self._lines if len(line.ranks) > 1}
            except RuntimeError as error:
                raise self._explain(str(error)) from None

    @property
    def _lines(self) -> list[GridLine]:
        return lines_of(self.rank, self.size)

    def _connect(self, line: GridLine) -> Any:
        # Not through new_group, which ranks outside a mesh would have to call too, and which keeps it alive.
        store = dist.PrefixStore(f"{line.ranks.start}+{line.ranks.step}", self._store)
        return dist.ProcessGroupGloo(store, line.place, len(line.ranks), timedelta(seconds=self._timeout))

    def combine(self, value: T, merge: Callable[[list[T]], T]) -> T:
        """Reduce all ranks' values to one, on every rank. `merge` joins the partial results of consecutive ranks."""
        if self.size == 1:
            return value
        # Values are merged up a tree, in which the first rank of each line represents it, and sent down again.
        *lower, top = self._lines
        climbed = [line for line in lower if self.rank % line.ranks.step == 0]
        for line in climbed:
            arrived = self._send(line, {0: encode(value)} if line.place else {})
            value = merge([value, *map(decode, arrived.values())])
        if self.rank in range(0, self.size, top.ranks.step):
            arrived = self._send(top, dict.fromkeys(range(len(top.ranks)), encode(value)))
            value = merge([decode(arrived[place]) if place in arrived else value for place in range(len(top.ranks))])
        for line in reversed(climbed):
            arrived = self._send(line, {} if line.place else dict.fromkeys(range(len(line.ranks)), encode(value)))
            value = decode(arrived[0]) if line.place else value
        return value

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order, on every rank."""
        own: list[Any] = [] if _is_nothing(value) else [[self.rank, value]]
        return self._by_rank(dict(self.combine(own, lambda parts: [*chain(*parts)])))

    def join(self, *tables: np.ndarray) -> list[np.ndarray]:
        """Concatenate each integer table over all ranks, in rank order, on every rank."""
        if self.size == 1:
            return list(tables)

        def merge(parts: list[list[Any]]) -> list[Any]:
            if len(parts) == 1:
                return parts[0]
            return [
                compress_table(np.concatenate(list(map(decompress_table, same)))) for same in zip(*parts, strict=True)
            ]

        return list(map(decompress_table, self.combine(list(map(compress_table, tables)), merge)))

    def swap(self, values: Sequence[Any]) -> list[Any]:
        """All-to-all: send `values[r]` to rank r, and return what each rank sent to this one."""
        if self.size == 1:
            return list(values)
        # Each message is [sender, receiver, bytes].
        messages: list[Any] = [
            [self.rank, rank, np.frombuffer(encode(value), np.uint8)]
            for rank, value in enumerate(values)
            if rank != self.rank and not _is_nothing(value)
        ]
        for line in self._lines * count_sweeps(self.size):
            by_place = defaultdict(list)
            for entry in messages:
                by_place[line.toward(entry[1])].append(entry)
            messages = by_place.pop(line.place, [])
            for message in self._send(line, {place: encode(own) for place, own in by_place.items()}).values():
                messages += decode(message)
        return self._by_rank({self.rank: values[self.rank]} | {sender: decode(data) for sender, _, data in messages})

    def _by_rank(self, values: dict[int, Any]) -> list[Any]:
        return [values.get(rank, []) for rank in range(self.size)]

    def _send(self, line: GridLine, messages: dict[int, bytes]) -> dict[int, np.ndarray]:
        """Send each message to its place on the line. Return the messages received, by the sender's place."""
        if len(line.ranks) == 1:
            return {}
        parts = [b"" if place == line.place else messages.get(place, b"") for place in range(len(line.ranks))]
        sizes, incoming_sizes = torch.tensor(list(map(len, parts))), torch.empty(len(parts), dtype=torch.int64)
        self._all_to_all(line, incoming_sizes, sizes, [], [])
        outgoing = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
        incoming = torch.empty(int(incoming_sizes.sum()), dtype=torch.uint8)
        self._all_to_all(line, incoming, outgoing, incoming_sizes.tolist(), sizes.tolist())
        arrived = np.split(incoming.numpy(), incoming_sizes.numpy().cumsum()[:-1])
        return {place: message for place, message in enumerate(arrived) if len(message)}

    def _all_to_all(self, line: GridLine, *arguments: Any) -> None:
        try:
            self._groups[line].alltoall_base(*arguments).wait()
        except RuntimeError as error:
            raise self._explain(str(error)) from None

    def _explain(self, detail: str) -> PeerError:
        if reason := self._ask(lambda store: store.check(["failure"]) and store.get("failure").decode()):
            return PeerError(reason)
        if "timed out" in detail.lower() or "timeout" in detail.lower():
            return PeerError(
                f"Another rank did not join the data exchange within dataloader.exchange_timeout={self._timeout:g} s. "
                "Every rank must iterate its loader in step; raise the timeout if reading a window takes that long."
            )
        return PeerError(f"Another rank died or left during the data exchange; see its log. Gloo said: {detail[:300]}")

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        """Run a request on the job's store, or return None if the store is gone or frozen.

        It runs in a thread because calls to the store have no timeout.
        """
        answers = []

        def ask() -> None:
            with suppress(RuntimeError):
                answers.append(request(self._store))

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(min(self._timeout, _STORE_SECONDS))
        return answers[0] if answers else None

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one stops. Only the first reason in a job is kept."""
        if self._groups:
            reason = f"Rank {dist.get_rank()} failed while loading data: {type(error).__name__}: {error}"
            self._ask(
                lambda store: store.compare_set("failure", "", str(error) if isinstance(error, PeerError) else reason)
            )
        self.close()

    @property
    def usable(self) -> bool:
        return self.size == 1 or bool(self._groups)

    def close(self) -> None:
        self._groups = {}


def _is_nothing(value: Any) -> bool:
    """Whether the value is an empty list, which is never sent."""
    return isinstance(value, list) and not value


def compress_table(table: np.ndarray) -> list[Any]:
    """Compress an integer table of [rows, columns].

    Each column takes only the bytes that its range needs, or the range of its differences if that is much smaller.
    """
    columns, planes = [], []
    for values in np.ascontiguousarray(table.T, np.int64) if len(table) else ():
        steps = np.diff(values, prepend=values[0])
        is_stepped = bool(np.abs(steps).mean() < (values - values.min()).mean() / 4)
        chosen = steps if is_stepped else values
        above = (chosen - (least := int(chosen.min()))).astype("<u8")
        width = -(-int(above.max()).bit_length() // 8)
        columns.append([int(values[0]) if is_stepped else None, least, width])
        planes.append(above.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
    return [*table.shape, columns, zlib.compress(b"".join(planes), 1)]


def decompress_table(compressed: list[Any]) -> np.ndarray:
    rows, count, columns, data = compressed
    planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(-1, max(rows, 1))
    table = np.empty((rows, count), np.int64)
    for number, (first, least, width) in enumerate(columns):
        above = np.zeros((rows, 8), np.uint8)
        above[:, :width], planes = planes[:width].T, planes[width:]
        values = above.view("<i8")[:, 0] + least
        table[:, number] = values if first is None else first + np.cumsum(values)
    return table
