"""A loader's micro-batches as one stream over its epochs, and what other trainers need of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from hyper_parallel.data.errors import ConfigError

_PLAIN = {"input_ids", "position_ids", "use_cache", "labels", "shift_labels", "loss_mask", "num_items_in_batch"}
_PROVENANCE = {"target_sample", "sample_source"}


def over_epochs(loader: Any, epochs: int | None = None, may_run_out: bool = False) -> Iterator[Any]:
    """From the cursor on, until `epochs` have ended, or for ever; with `may_run_out`, also until the data has."""
    idle = 0
    while (epochs is None or loader.epoch < epochs) and not (may_run_out and loader.has_run_out):
        step = loader.step
        yield from loader
        # One empty pass is normal: a state may have been saved just before its epoch's end was known.
        idle = idle + 1 if loader.step == step else 0
        if idle == 2:
            raise ConfigError(
                "An epoch of this data gives no step. Lower dataloader.global_batch_size, "
                "set dataloader.drop_last=false, or check what packing.oversized drops."
            )


def check_even_steps(loader: Any, trainer: str) -> None:
    if len({phase.global_batch_size for phase in loader.schedule.order.phases}) > 1:
        raise ConfigError(
            f"{trainer} keeps one batch size, so phases cannot change global_batch_size. Stop the run there, and "
            "resume it with the new size."
        )


def plain_inputs(model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any], trainer: str) -> tuple[Any, Any, Any]:
    """Ids, positions and shifted labels, for a trainer that would lose anything else."""
    if others := sorted({*model_inputs, *loss_inputs} - _PLAIN - _PROVENANCE):
        raise ConfigError(
            f"{trainer} takes only ids, positions and labels, and this batch also has {', '.join(others)}. Use text "
            "without fields, pairs, packing.share_prefixes or dataloader.get_batch.flatten"
            + (", and give data=gpt's two reset flags one value." if "attention_mask" in others else ".")
        )
    return model_inputs["input_ids"], model_inputs["position_ids"], loss_inputs["shift_labels"]


def check_ranks(loader: Any, world_size: int) -> None:
    if loader.dp_size != world_size:
        raise ConfigError(
            f"The loader was built for {loader.dp_size} data-parallel ranks, and the trainer runs {world_size}. "
            "Build it after the process group is made, and leave parallel.tp, cp and pp at 1."
        )
