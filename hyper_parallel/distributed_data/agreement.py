"""Checks that ranks agree, through the job's store. No collective runs, so a rank that is alone cannot hang."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.topology import Topology

# A rank that comes later than this still finds the earlier one's plan, and compares.
WAIT_SECONDS = 5.0

# For each global rank: the plans that it has begun, as JSON, and whether it still follows each.
Plans = dict[int, dict[str, bool]]

_LOADER_ADVICE = (
    "Samples would be lost and repeated. Give every rank the same data, seed, settings and state. A loader that is "
    "one rank's alone takes dp_rank=0 and dp_size=1, and one for some of the ranks takes their mesh."
)


class Agreement:
    """Compares what this rank is about to do, its plan, with the plans of the two neighbouring replicas.

    A rank may have loaders that others lack. So two ranks disagree only if each follows a plan that the other has never
    begun, and a plan that no rank has answered is withdrawn when its iteration ends. Plans are compared only within one
    `topic`.
    """

    def __init__(self, topology: Topology, topic: str = "loaders", advice: str = _LOADER_ADVICE) -> None:
        self._topology, self._topic, self._advice = topology, topic, advice
        self._unanswered: str | None = None
        self._store: Any = None
        self._plan = ""
        self.is_due = topology.dp_size > 1 or bool(topology.peers)

    def compare(self, plan: Mapping[str, Any]) -> None:
        """Publish the plan, wait briefly for the neighbours' plans, and raise a `ConfigError` if one differs."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_backend() == "fake":
            return
        ranks, rank = self._topology, dist.get_rank()
        prefix = f"hyper_parallel/plans/{self._topic}/{fingerprint(sorted(ranks.peers), ranks.dp_size)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        ours = self._plan = json.dumps(dict(_flatten(plan)), sort_keys=True)
        begun = self._read(ranks.dp_rank).get(rank, {})
        if not begun.get(ours):
            self._write(ours, True)
        deadline, pause, differing, is_answered = time.monotonic() + WAIT_SECONDS, 0.005, {}, False
        # The store goes with the rank that holds it, which may have seen the difference first.
        with suppress(RuntimeError):
            while True:
                others = self._read_neighbours()
                lacking = {at: plans for replica in others for at, plans in replica.items() if ours not in plans}
                differing = {
                    at: theirs
                    for at, plans in lacking.items()
                    for theirs, is_followed in plans.items()
                    if is_followed and theirs not in begun
                }
                is_answered = all(others) and not lacking
                if is_answered or time.monotonic() > deadline or (ours in begun and not differing):
                    break
                time.sleep(pause := min(2 * pause, 0.5))
        if differing:
            raise ConfigError(
                f"The ranks disagree: {_differences(rank, ours, *min(differing.items()))}. {self._advice}"
            )
        self.is_due, self._unanswered = False, None if is_answered else ours

    @property
    def has_neighbours(self) -> bool:
        """Whether `compare` has published a plan in a job that is still running."""
        return self._store is not None and dist.is_initialized()

    def followers(self) -> list[int]:
        """The ranks of the neighbouring replicas that have begun the plan."""
        return [at for replica in self._read_neighbours() for at, plans in replica.items() if self._plan in plans]

    def store_of_plan(self) -> Any:
        """A part of the job's store that the ranks with this plan share."""
        return dist.PrefixStore(fingerprint(self._plan), self._store)

    def _read_neighbours(self) -> list[Plans]:
        ranks, rank = self._topology, dist.get_rank()
        neighbours = {(ranks.dp_rank + side) % ranks.dp_size for side in (-1, 1)}
        return [{at: each for at, each in self._read(near).items() if at != rank} for near in neighbours]

    def withdraw(self) -> None:
        """Take back the last plan if no other rank has followed it."""
        plan, self._unanswered = self._unanswered, None
        if plan is not None and dist.is_initialized():
            with suppress(RuntimeError):
                self._write(plan, False)

    def _write(self, plan: str, is_followed: bool) -> None:
        self._store.append(str(self._topology.dp_rank), json.dumps([dist.get_rank(), plan, is_followed]) + "\n")

    def _read(self, replica: int) -> Plans:
        plans: Plans = {}
        for line in self._store.get(str(replica)).splitlines() if self._store.check([str(replica)]) else ():
            rank, plan, is_followed = json.loads(line)
            plans.setdefault(rank, {})[plan] = is_followed
        return plans


class WeightAgreement:
    """Checks that the neighbouring replicas have made the same calls of `set_weights`.

    Each rank writes the step that it begins, and a digest of its weights, and waits for no answer. A rank that has just
    set its weights waits until its neighbours have reached that step, so it also finds one that has made no call.
    """

    def __init__(self, agreement: Agreement, timeout: float) -> None:
        self._agreement, self._timeout = agreement, timeout
        self._reweighing: Any = None
        # Those of today's weights, and of the ones before them. A neighbour may be one call ahead.
        self._digests = ["", ""]
        self._store: Any = None
        self._neighbours: list[int] = []

    def tell(self, cursor: Cursor) -> None:
        """Say that this rank begins the step after a cursor."""
        if cursor.reweighing != self._reweighing:
            self._reweighing = cursor.reweighing
            self._digests = [fingerprint(cursor.reweighing) if cursor.reweighing else "", self._digests[0]]
        self._store = self._store or self._agreement.store_of_plan()
        with suppress(RuntimeError):  # the store goes with the rank that holds it, which may have finished
            self._store.set(str(dist.get_rank()), json.dumps([cursor.step, *self._digests]))

    def check(self, cursor: Cursor) -> None:
        """If the weights were set at this cursor, raise a `ConfigError` unless the neighbours have set the same."""
        if cursor.reweighing is None or cursor.reweighing.tokens != cursor.total or cursor.micro_batch:
            return
        self.tell(cursor)
        start, pause, differing, differs_since = time.monotonic(), 0.0001, None, None
        with suppress(RuntimeError):
            waiting = self._neighbours = self._neighbours or self._agreement.followers()
            while told := self._unlike(waiting, cursor.step):
                waiting, now = list(told), time.monotonic()
                differing = next((rank for rank, step in told.items() if step >= cursor.step), None)
                # What a neighbour wrote before it was rewound, or before a second call, may yet be replaced.
                differs_since = None if differing is None else differs_since or now
                if now - (differs_since or now) > WAIT_SECONDS:
                    break
                if differing is None and now - start > self._timeout:
                    raise ConfigError(
                        f"set_weights was called before step {cursor.step + 1:,}, and rank {waiting[0]} did not reach "
                        f"that step within dataloader.exchange_timeout={self._timeout:g} s. Call it on every rank."
                    )
                time.sleep(pause := min(2 * pause, 0.05))
            else:
                return
        if differing is not None:
            raise ConfigError(
                f"The ranks disagree: rank {dist.get_rank()} called set_weights before step {cursor.step + 1:,}, and "
                f"rank {differing} gave other weights or made no call. Samples would be lost and repeated. Call it on "
                "every rank between the same two steps, with values that were reduced or broadcast."
            )

    def _unlike(self, ranks: list[int], step: int) -> dict[int, int]:
        """The ranks that have not confirmed this rank's weights for a step, each with the step that it stands at."""
        found = {}
        for rank in ranks:
            at, *digests = json.loads(self._store.get(str(rank))) if self._store.check([str(rank)]) else [-1]
            if at < step or self._digests[0] not in digests[: 1 + (at > step)]:
                found[rank] = at
        return found


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", repr(value)


def _differences(rank: int, plan: str, other: int, other_plan: str) -> str:
    ours, theirs = json.loads(plan), json.loads(other_plan)
    return "; ".join(
        f"{name} is {ours.get(name, 'unset')} on rank {rank} and {theirs.get(name, 'unset')} on rank {other}"
        for name in [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)][:3]
    )
