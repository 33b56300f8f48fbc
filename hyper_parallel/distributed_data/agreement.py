"""Checks that ranks agree, through the job's store. No collective runs, so a rank that is alone cannot hang."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import fingerprint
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
        self.is_due = topology.dp_size > 1 or bool(topology.peers)

    def compare(self, plan: Mapping[str, Any]) -> None:
        """Publish the plan, wait briefly for the neighbours' plans, and raise a `ConfigError` if one differs."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_backend() == "fake":
            return
        ranks, rank = self._topology, dist.get_rank()
        prefix = f"hyper_parallel/plans/{self._topic}/{fingerprint(sorted(ranks.peers), ranks.dp_size)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        ours = json.dumps(dict(_flatten(plan)), sort_keys=True)
        begun = self._read(ranks.dp_rank).get(rank, {})
        if not begun.get(ours):
            self._write(ours, True)
        neighbours = {(ranks.dp_rank + side) % ranks.dp_size for side in (-1, 1)}
        deadline, pause, differing, is_answered = time.monotonic() + WAIT_SECONDS, 0.005, {}, False
        # The store goes with the rank that holds it, which may have seen the difference first.
        with suppress(RuntimeError):
            while True:
                others = [{at: each for at, each in self._read(near).items() if at != rank} for near in neighbours]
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
