"""The loader's own Gloo groups, which run safely beside the model's collectives."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.serialization import decode, encode
from hyper_parallel.distributed_data.exchange.columns import expand, squeeze
from hyper_parallel.distributed_data.exchange.grid import Line, count_sweeps, lines_of

T = TypeVar("T")
_STORE_SECONDS = 10
_groups_made: Counter[tuple[int, ...]] = Counter()


class PeerError(DataError):
    """Another rank failed, died or fell behind."""


class Peers:
    """Gathers and swaps nested values along the lines of a grid. With fewer than two `ranks` it needs no process group.

    A rank that fails leaves its reason in the job's store and closes its connections, which ends its neighbours' waits
    at once. They then fail in turn.
    """

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.size, self._timeout = 0, max(len(ranks), 1), timeout
        self._groups: dict[Line, Any] = {}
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
    def _lines(self) -> list[Line]:
        return lines_of(self.rank, self.size)

    def _connect(self, line: Line) -> Any:
        # Not through new_group, which ranks outside a mesh would have to call too, and which keeps it alive.
        store = dist.PrefixStore(f"{line.ranks.start}+{line.ranks.step}", self._store)
        return dist.ProcessGroupGloo(store, line.place, len(line.ranks), timedelta(seconds=self._timeout))

    def combine(self, value: T, merge: Callable[[list[T]], T]) -> T:
        """All ranks' values as one. `merge` makes one of those of consecutive ranks, which may be merged already."""
        if self.size == 1:
            return value
        # Up a tree, in which the first rank of a line speaks for it, and down again.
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
        own: list[Any] = [] if _is_nothing(value) else [[self.rank, value]]
        return self._by_rank(dict(self.combine(own, lambda parts: [*chain(*parts)])))

    def join(self, *tables: np.ndarray) -> list[np.ndarray]:
        if self.size == 1:
            return list(tables)

        def merge(parts: list[list[Any]]) -> list[Any]:
            if len(parts) == 1:
                return parts[0]
            return [squeeze(np.concatenate(list(map(expand, same)))) for same in zip(*parts, strict=True)]

        return list(map(expand, self.combine(list(map(squeeze, tables)), merge)))

    def swap(self, values: Sequence[Any]) -> list[Any]:
        if self.size == 1:
            return list(values)
        # Each parcel is its sender, its receiver and its bytes.
        parcels: list[Any] = [
            [self.rank, rank, np.frombuffer(encode(value), np.uint8)]
            for rank, value in enumerate(values)
            if rank != self.rank and not _is_nothing(value)
        ]
        for line in self._lines * count_sweeps(self.size):
            by_place = defaultdict(list)
            for parcel in parcels:
                by_place[line.toward(parcel[1])].append(parcel)
            parcels = by_place.pop(line.place, [])
            for message in self._send(line, {place: encode(own) for place, own in by_place.items()}).values():
                parcels += decode(message)
        return self._by_rank({self.rank: values[self.rank]} | {sender: decode(data) for sender, _, data in parcels})

    def _by_rank(self, values: dict[int, Any]) -> list[Any]:
        return [values.get(rank, []) for rank in range(self.size)]

    def _send(self, line: Line, messages: dict[int, bytes]) -> dict[int, np.ndarray]:
        """To some of the line's other places. Returns what has come, in the order of their places."""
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

    def _all_to_all(self, line: Line, *arguments: Any) -> None:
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
        """None if the store has gone with the rank that failed, or is frozen with it: a call to it has no timeout."""
        answers = []

        def ask() -> None:
            with suppress(RuntimeError):
                answers.append(request(self._store))

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(min(self._timeout, _STORE_SECONDS))
        return answers[0] if answers else None

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one stops. The first reason stands."""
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
    """An empty list, which is never sent."""
    return isinstance(value, list) and not value
