"""Our loader as a dataloader of torchtitan 0.3."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.components.dataloader import BaseDataLoader

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.vocabulary import Vocabulary
from hyper_parallel.trainer.build import build_dataloader, compose_config
from hyper_parallel.trainer.feed import check_even_steps, over_epochs, plain_inputs


class PackedDataLoader(BaseDataLoader):
    """Whole rows, whose `positions` restart at each sample: torchtitan makes its document masks and slices from them.

    Its state is the same on every rank, so a checkpoint resumes on any number of them.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The row length, the micro-batch size and the ranks come from torchtitan, and any other setting from here."""

        # Not a list, which torchtitan's command line would split at every comma.
        overrides: Sequence[str] = field(default_factory=list)
        """hyper_parallel's settings, such as data=indexed data.path=corpus/web."""

        config_dir: str | None = None
        """A folder of your own choices for them."""

        split: str = "train"

        global_batch_size: int = -1
        """Give training.global_batch_size again, as torchtitan does not pass it on. Unset: a micro-batch a rank."""

        infinite: bool = True
        """Go on after the end of an epoch. The validator sets it."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        seq_len: int,
        local_batch_size: int,
        tokenizer: Any = None,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        if config.dataset or config.dataset_path:
            raise ConfigError("PackedDataLoader does not read dataset or dataset_path. Put data.path in its overrides.")
        rows = config.global_batch_size if config.global_batch_size > 0 else local_batch_size * dp_world_size
        taken = {
            "packing.seq_len": (seq_len, "training.seq_len"),
            "dataloader.micro_batch_size": (local_batch_size, "training.local_batch_size"),
            "dataloader.global_batch_size": (rows, "its dataloader.global_batch_size, beside the overrides"),
            "parallel.cp": (1, "parallelism.context_parallel_degree"),
        }
        # torchtitan counts a step's targets on the CPU, and then moves each micro-batch itself.
        defaults = ["dataloader.device=cpu", *(f"{name}={value}" for name, (value, _) in taken.items())]
        cfg = compose_config([*defaults, *config.overrides], config.config_dir)
        for name, (value, source) in taken.items():
            section, key = name.split(".")
            if cfg[section][key] != value:
                raise ConfigError(f"Leave {name}={cfg[section][key]} out of the overrides. torchtitan takes {source}.")
        self.infinite, self.seq_len = config.infinite, seq_len
        self.loader = loader = build_dataloader(cfg, config.split, **_ranks(dp_rank, dp_world_size))
        check_even_steps(loader, "torchtitan")
        if snapshot_every_n_steps is not None and snapshot_every_n_steps % loader.micro_batches_per_step:
            raise ConfigError(
                f"dataloader.global_batch_size={rows} is not torchtitan's training.global_batch_size, so its "
                "checkpoints would fall inside a step. Give both the same value."
            )
        size = Vocabulary.declared_by(loader.source).size
        if tokenizer is not None and size and size > tokenizer.get_vocab_size():
            raise ConfigError(
                f"The data's vocabulary has {size:,} ids, and torchtitan's tokenizer {tokenizer.get_vocab_size():,}. "
                "Set hf_assets_path to the tokenizer that the data was made with."
            )

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        loader = self.loader
        batches = self._passes() if loader.restart else over_epochs(loader, None if self.infinite else 1)
        try:
            for batch in batches:
                model_inputs, loss_inputs = loader.get_batch(batch)
                ids, positions, targets = plain_inputs(model_inputs, loss_inputs, "torchtitan")
                if ids.shape != (loader.micro_batch_size, self.seq_len):
                    raise ConfigError(
                        f"torchtitan needs rows of training.seq_len={self.seq_len} tokens, and got {ids.shape[1]}. "
                        "Unset packing.pad=longest, packing.oversized=single and any phase's seq_len."
                    )
                yield {"input": ids, "positions": positions}, targets
        finally:
            # The validator builds a loader each time, and closes none.
            if loader.restart:
                loader.close()

    def _passes(self) -> Iterator[Any]:
        yield from self.loader
        while self.infinite:
            yield from self.loader

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)


def _ranks(dp_rank: int, dp_size: int) -> dict[str, Any]:
    """Replicas share the reading of a stream only if they know each other, and torchtitan passes no mesh."""
    groups = list(dist.distributed_c10d._world.pg_map) if dp_size > 1 and dist.is_initialized() else []
    for group in reversed(groups):
        is_batch = group.group_desc == "mesh_batch" or group is dist.group.WORLD
        if is_batch and (group.rank(), group.size()) == (dp_rank, dp_size):
            return {"mesh": DeviceMesh.from_group(group, "cpu")}
    return {"dp_rank": dp_rank, "dp_size": dp_size}
