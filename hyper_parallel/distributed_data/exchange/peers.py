"""The loader's own Gloo group, which runs safely beside the model's collectives."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.wire import decode, encode

_STORE_SECONDS = 10
_groups_made: Counter[tuple[int, ...]] = Counter()


class PeerError(DataError):
    """Another rank failed, died or fell behind."""


class Peers:
    """Gathers and swaps nested values. With fewer than two `ranks` it needs no process group.

    A rank that fails leaves its reason in the job's store and closes its connections, which ends every wait at once.
    """

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.size, self._timeout = 0, max(len(ranks), 1), timeout
        self._group: Any = None
        if self.size > 1:
            ranks = tuple(ranks)
            self.rank = ranks.index(dist.get_rank())
            _groups_made[ranks] += 1
            name = f"hyper_parallel/{fingerprint(ranks)}/{_groups_made[ranks]}"
            self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
            # Not through new_group, which ranks outside a mesh would have to call too, and which keeps it alive.
            try:
                self._group = dist.ProcessGroupGloo(self._store, self.rank, self.size, timedelta(seconds=timeout))
            except RuntimeError as error:
                raise self._explain(str(error)) from None

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.size == 1 else self._send([encode(value)] * self.size, value)

    def swap(self, values: Sequence[Any]) -> list[Any]:
        messages = [b"" if rank == self.rank else encode(value) for rank, value in enumerate(values)]
        return list(values) if self.size == 1 else self._send(messages, values[self.rank])

    def _send(self, messages: list[bytes], own: Any) -> list[Any]:
        messages[self.rank] = b""
        sizes, incoming_sizes = torch.tensor(list(map(len, messages))), torch.empty(self.size, dtype=torch.int64)
        self._all_to_all(incoming_sizes, sizes, [], [])
        outgoing = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        incoming = torch.empty(int(incoming_sizes.sum()), dtype=torch.uint8)
        self._all_to_all(incoming, outgoing, incoming_sizes.tolist(), sizes.tolist())
        parts = np.split(incoming.numpy(), incoming_sizes.numpy().cumsum()[:-1])
        return [own if rank == self.rank else decode(part) for rank, part in enumerate(parts)]

    def _all_to_all(self, *arguments: Any) -> None:
        try:
            self._group.alltoall_base(*arguments).wait()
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
        if self._group is not None:
            reason = f"Rank {dist.get_rank()} failed while loading data: {type(error).__name__}: {error}"
            self._ask(
                lambda store: store.compare_set("failure", "", str(error) if isinstance(error, PeerError) else reason)
            )
        self.close()

    @property
    def usable(self) -> bool:
        return self.size == 1 or self._group is not None

    def close(self) -> None:
        self._group = None
