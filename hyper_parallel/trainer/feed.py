"""A loader's micro-batches as one stream over its epochs."""

from collections.abc import Iterator
from typing import Any

from hyper_parallel.data.errors import ConfigError


def over_epochs(loader: Any, epochs: int | None = None) -> Iterator[Any]:
    """From the cursor on, until `epochs` have ended, or for ever."""
    idle = 0
    while epochs is None or loader.epoch < epochs:
        step = loader.step
        yield from loader
        # One empty pass is normal: a state may have been saved just before its epoch's end was known.
        idle = idle + 1 if loader.step == step else 0
        if idle == 2:
            raise ConfigError(
                "An epoch of this data gives no step. Lower dataloader.global_batch_size, "
                "set dataloader.drop_last=false, or check what packing.oversized drops."
            )


def check_ranks(loader: Any, world_size: int) -> None:
    if loader.dp_size != world_size:
        raise ConfigError(
            f"The loader was built for {loader.dp_size} data-parallel ranks, and the trainer runs {world_size}. "
            "Build it after the process group is made, and leave parallel.tp, cp and pp at 1."
        )
