"""The transformers `Trainer` over our loader."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.modeling.loss import loss_share
from hyper_parallel.modeling.prepare import ensure_prepared
from hyper_parallel.trainer.feed import check_ranks, over_epochs
from hyper_parallel.trainer.validation import validation_loss

STATE_KEY = "hyper_parallel_loader"
_LOSS_KEYS = ("shift_labels", "num_items_in_batch")


class PackedTrainer(Trainer):
    """A `Trainer` whose batches, batch sizes and place in the data come from `loader`.

    Build the loaders after `args`, which makes the process group. It sets `gradient_accumulation_steps` and
    `ignore_data_skip` on `args`, and an unset `max_steps` from `num_train_epochs` and the first epoch's length.
    """

    def __init__(
        self, model: Any, args: TrainingArguments, *, loader: Any, valid_loader: Any = None, **options: Any
    ) -> None:
        check_ranks(loader, args.world_size)
        if args.n_gpu > 1:
            raise ConfigError("One process sees several GPUs. Start it with torchrun, or set CUDA_VISIBLE_DEVICES.")
        if args.gradient_accumulation_steps not in (1, loader.micro_batches_per_step):
            raise ConfigError(
                f"gradient_accumulation_steps={args.gradient_accumulation_steps}, but a step of the loader has "
                f"{loader.micro_batches_per_step} micro-batches. Leave it out, and set dataloader.global_batch_size."
            )
        if args.max_steps <= 0:
            try:
                args.max_steps = math.ceil(args.num_train_epochs * len(loader) / loader.micro_batches_per_step)
            except TypeError:
                raise ConfigError("This data has no length that is known ahead. Set max_steps.") from None
        args.gradient_accumulation_steps, args.ignore_data_skip = loader.micro_batches_per_step, True
        self.loader = loader
        if model is not None:
            ensure_prepared(model)  # before the Trainer wraps it
        super().__init__(model, args, eval_dataset=None if valid_loader is None else _Inputs(valid_loader), **options)
        # With this, and a count from get_batch_samples, the Trainer takes the loss as already weighted.
        self.model_accepts_loss_kwargs = True
        self.add_callback(_KeepLoaderState(loader))

    def get_train_dataloader(self) -> Any:
        # Not a DataLoader, which Accelerate would shard again.
        return _Inputs(self.loader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        return batches, batches[0]["num_items_in_batch"]

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        model_inputs = {name: value for name, value in inputs.items() if name not in _LOSS_KEYS}
        return loss_share(model, model_inputs, inputs) * self.loader.dp_size

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The mean loss over `valid_loader`, or over another loader given as `eval_dataset`."""
        if eval_dataset is None and self.eval_dataset is None:
            raise ConfigError("There is nothing to evaluate on. Give PackedTrainer a valid_loader.")

        def share(model_inputs: Any, loss_inputs: Any) -> torch.Tensor:
            return loss_share(
                self.model, self._prepare_inputs(model_inputs), self._prepare_inputs(loss_inputs), auxiliary=False
            )

        self.model.eval()
        loss = validation_loss(self.eval_dataset.loader if eval_dataset is None else eval_dataset, share)
        metrics = {f"{metric_key_prefix}_loss": math.nan if loss is None else loss}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class _Inputs:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in over_epochs(self.loader):
            model_inputs, loss_inputs = self.loader.get_batch(batch)
            yield model_inputs | {name: loss_inputs[name] for name in _LOSS_KEYS}


class _KeepLoaderState(TrainerCallback):
    """Keeps the loader's state inside `trainer_state.json`, so that a checkpoint has both or neither."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if STATE_KEY in state.stateful_callbacks:
            self.loader.load_state_dict(state.stateful_callbacks[STATE_KEY])
        elif state.global_step:
            raise StateError("This checkpoint holds no loader state, as PackedTrainer did not write it.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[STATE_KEY] = self.loader.state_dict()
