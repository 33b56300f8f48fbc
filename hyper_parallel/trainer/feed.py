"""A loader's micro-batches as one stream over its epochs, and what other trainers need of them."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.iteration import Step

# Where a checkpoint of transformers keeps the loader's state, among the `stateful_callbacks` of `trainer_state.json`.
STATE_KEY = "hyper_parallel_loader"
_PLAIN = {"input_ids", "position_ids", "use_cache", "labels", "shift_labels", "loss_mask", "num_items_in_batch"}
_PROVENANCE = {"target_sample", "sample_source"}


def over_epochs(
    loader: Any, epochs: int | None = None, may_run_out: bool = False, steps: bool = False
) -> Iterator[Any]:
    """From the cursor on, until `epochs` have ended, or for ever; with `may_run_out`, also until the data has.

    It yields micro-batches, or with `steps` whole steps.
    """
    idle = 0
    while (epochs is None or loader.epoch < epochs) and not (may_run_out and loader.has_run_out):
        step = 0 if loader.restart else loader.step
        yield from loader.steps() if steps else loader
        # One empty pass is normal: a state may have been saved just before its epoch's end was known.
        idle = idle + 1 if loader.step == step else 0
        if idle == 2:
            raise ConfigError(
                "An epoch of this data gives no step. Lower dataloader.global_batch_size, "
                "set dataloader.drop_last=false, or check what packing.oversized drops."
            )


class StepFeed:
    """The micro-batches of `over_epochs`, for a trainer that must know a step's sizes before it begins the step.

    The loader's own `global_batch_size` and `seq_len` would not do: a phase may begin within steps that are skipped.
    """

    def __init__(self, loader: Any, epochs: int | None = None) -> None:
        self.loader, self._epochs = loader, epochs
        self.reset()

    def reset(self) -> None:
        """Begin anew at the loader's cursor, after that was moved."""
        self._steps, self._taken = over_epochs(self.loader, self._epochs, steps=True), 0
        self._step: Step | None = None

    @property
    def is_between_steps(self) -> bool:
        return not self._taken

    def coming_step(self) -> Step | None:
        """The step of the next micro-batch, or None after the last epoch. It delivers nothing."""
        if self._step is None:
            self._step = next(self._steps, None)
        return self._step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (step := self.coming_step()) is None:
            raise StopIteration
        batch = step[self._taken]
        self._taken = (self._taken + 1) % len(step)
        self._step = step if self._taken else None
        return batch


def micro_batch_counts(loader: Any) -> set[int]:
    """A rank's micro-batches in a step, under each of the phases."""
    return {loader.schedule.micro_batches_of(phase.global_batch_size) for phase in loader.schedule.order.phases}


def check_even_steps(loader: Any, trainer: str) -> None:
    if len(micro_batch_counts(loader)) > 1:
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
