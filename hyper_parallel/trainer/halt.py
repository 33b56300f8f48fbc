"""Stopping all ranks at the last whole step, when one of them cannot load its data."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from hyper_parallel.data.errors import UserError
from hyper_parallel.distributed_data.exchange.peers import PeerError
from hyper_parallel.trainer.launch.ranks import world_size


class Halt:
    """Keeps a rank whose loader has failed in step with the others, until they hear of it at the end of the step.

    That rank repeats its last micro-batch, so the model's collectives are all met, and the step is thrown away.
    is_agreed: every rank has stopped before the optimizer's step, so all can take part in a checkpoint.
    """

    def __init__(self) -> None:
        self.fault: Exception | None = None
        self.is_agreed = False

    def guard(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch = None
        try:
            for batch in batches:
                yield batch
        except Exception as error:
            if batch is None:  # nothing was trained, so nothing is lost
                raise
            self.fault = error
        if self.fault is not None and world_size() == 1:
            self.stop()
        while self.fault is not None:
            yield batch

    def stop(self) -> None:
        """Raise the first rank's fault that is not just news of another's. Collective."""
        own = self.fault
        said = own and (str(own) if isinstance(own, UserError) else f"{type(own).__name__}: {own}")
        faults: list[Any] = [own and (isinstance(own, PeerError), said)] * world_size()
        if world_size() > 1:
            dist.all_gather_object(faults, faults[0])
        rank, (_, first) = min(((rank, fault) for rank, fault in enumerate(faults) if fault), key=lambda x: x[1][0])
        self.is_agreed = True
        if own is not None and said == first:
            raise own
        raise PeerError(f"Rank {rank} failed while loading data: {first}")
