"""One iteration's deliveries: staged for the device, perhaps made ahead by a thread, and ended in the right order."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch

from hyper_parallel.data.errors import ConfigError, check_bool, check_integer
from hyper_parallel.distributed_data.dataset_reader import Built
from hyper_parallel.distributed_data.delivery.device import Staged, parse_device, pin
from hyper_parallel.distributed_data.delivery.pipeline import Delivery, DirectPipeline, ExchangePipeline
from hyper_parallel.distributed_data.delivery.prefetch import Prefetcher
from hyper_parallel.distributed_data.share import Ticket

StagedDelivery = tuple[Built | None, Ticket, Staged | None]


def check_options(
    drop_last: bool, use_background_prefetcher: bool, prefetch_batches: int, exchange_timeout: float, device: Any
) -> None:
    """Apart from the loader, so that a config can be checked before its data is prepared."""
    check_bool("dataloader.drop_last", drop_last)
    check_bool("dataloader.use_background_prefetcher", use_background_prefetcher)
    check_integer("dataloader.prefetch_batches", prefetch_batches)
    if not isinstance(exchange_timeout, int | float) or not exchange_timeout > 0:
        raise ConfigError(f"dataloader.exchange_timeout={exchange_timeout} must be a positive number of seconds.")
    parse_device(device)


class Iteration:
    """`depth` micro-batches are made ahead, and copied ahead to a GPU; with 0 each is made when it is asked for."""

    def __init__(
        self, pipeline: DirectPipeline | ExchangePipeline, device: torch.device, depth: int = 0, pinned: bool = False
    ) -> None:
        self.pipeline, self._device, self._pinned = pipeline, device, pinned and torch.cuda.is_available()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and depth else None
        self._deliveries: Iterator[StagedDelivery] = map(self._next, repeat(iter(pipeline)))
        self._prefetcher = Prefetcher(self._deliveries, depth) if depth else None

    def _next(self, deliveries: Iterator[Delivery]) -> StagedDelivery:
        if not torch.is_inference_mode_enabled():
            return self._stage(next(deliveries))
        # What is made in that mode cannot be trained on, and does not tell whether it was changed after it was staged.
        with torch.inference_mode(False):
            return self._stage(next(deliveries))

    def _stage(self, delivery: Delivery) -> StagedDelivery:
        built, ticket = delivery
        if built is not None and self._pinned:
            pin(built.batch, self._device)
        return built, ticket, None if built is None or self._stream is None else Staged(built.batch, self._stream)

    def __iter__(self) -> Iterator[StagedDelivery]:
        return self._prefetcher or self._deliveries

    def stop(self, failure: BaseException | None) -> None:
        # The thread may be waiting for the pipeline, so it is joined only once that has closed.
        if self._prefetcher is not None:
            self._prefetcher.stop()
        self.pipeline.close(failure)
        if self._prefetcher is not None:
            self._prefetcher.join()
