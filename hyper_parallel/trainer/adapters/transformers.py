"""The transformers `Trainer` over our loader."""

import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from transformers import PretrainedConfig, Trainer, TrainerCallback, TrainingArguments

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.fields import layout_of
from hyper_parallel.data.logger import logger
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.modeling.loss import loss_share, refuse_bad_answers, target_weights
from hyper_parallel.modeling.prepare import ensure_prepared, prepare_model
from hyper_parallel.trainer.feed import check_even_steps, check_ranks, over_epochs
from hyper_parallel.trainer.losses import validation_loss
from hyper_parallel.trainer.models import config_context
from hyper_parallel.trainer.serving import keep_chat_template, trained_template

STATE_KEY = "hyper_parallel_loader"
_LOSS_KEYS = ("shift_labels", "num_items_in_batch")
# What the loader decides in place of an option of TRL's SFTConfig. These only shape the rows.
_LOADERS_OWN = {"max_length": "packing.seq_len", "packing_strategy": "packing=", "truncation_mode": "packing.oversized"}
# Ignoring one of these would train on something else than the user asked for.
_REFUSED = {
    "auto_find_batch_size": "Set dataloader.micro_batch_size.",
    "loss_type": "Pass compute_loss_func for another loss.",
    "router_aux_loss_coef": "Set it, and output_router_logits, in the model's config.",
    "train_dataset": "Give it to build_dataloader as dataset.",
    "data_collator": "Set dataloader.collate_fn.",
    "assistant_only_loss": "Leave it out: data.train_on decides, and trains on answers alone by default.",
    "completion_only_loss": "Leave it out: data.train_on decides, and trains on answers alone by default.",
    "chat_template_path": "Set data.model_assets.chat_template.",
    "dataset_text_field": "Set data.text_key.",
    "eos_token": "Set the tokenizer's eos_token.",
}


class PackedTrainer(Trainer):
    """A `Trainer` whose batches, batch sizes, epochs and place in the data come from `loader`.

    Build the loaders after `args`, which makes the process group. It sets `gradient_accumulation_steps` and
    `ignore_data_skip` on `args`, and an unset `max_steps` from `num_train_epochs` and the first epoch's length;
    later epochs can differ by a few steps. With `max_steps` set, logs count whole epochs. The loader's state is kept in
    each checkpoint's `trainer_state.json`.

    `per_device_train_batch_size` has no effect, so the Trainer's samples per second mean nothing. Neither has
    `compute_metrics`, and `predict()` is refused. `label_smoothing_factor` and `compute_loss_func` make logits
    for every token, and the function must divide its sum by `num_items_in_batch`. A subclass's `compute_loss` finds all
    of `loss_inputs`, such as pairs and fields, in `inputs.loss_inputs`, and serves `evaluate()` too. Without one, pairs
    and answers that are labelled bad are refused. `use_liger_kernel` gives the model Liger's layers, and not its loss.

    `processing_class`, by default the data's tokenizer, is given the data's chat template, and the model's
    `generation_config` its end of turn. Both are saved with the model. Where sources have different templates,
    `chat_template` names the one to save.
    """

    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        *,
        loader: Any,
        valid_loader: Any = None,
        chat_template: Any = None,
        **options: Any,
    ) -> None:
        check_ranks(loader, args.world_size)
        check_even_steps(loader, "PackedTrainer")
        _check_options(args, options)
        if type(self).compute_loss is PackedTrainer.compute_loss:
            refuse_bad_answers([*loader.reader.fields.extras, *["pairs"] * loader.source.has_pairs])
        if args.gradient_accumulation_steps not in (1, loader.micro_batches_per_step):
            raise ConfigError(
                f"gradient_accumulation_steps={args.gradient_accumulation_steps}, but a step of the loader has "
                f"{loader.micro_batches_per_step} micro-batches. Leave it out, and set dataloader.global_batch_size."
            )
        if isinstance(getattr(model, "config", None), PretrainedConfig) and (context := config_context(model.config)):
            for each in filter(None, (loader, valid_loader)):
                each.limit_samples(context)
        epoch_steps = math.inf
        if args.max_steps <= 0:
            try:
                epoch_steps = len(loader) / loader.micro_batches_per_step
            except TypeError:
                raise ConfigError("This data has no length that is known ahead. Set max_steps.") from None
            args.max_steps = math.ceil(args.num_train_epochs * epoch_steps)
        args.gradient_accumulation_steps, args.ignore_data_skip = loader.micro_batches_per_step, True
        if args.use_liger_kernel:
            # Liger's loss would replace the prepared `forward`, and `loss_share` already does its job.
            args.liger_kernel_config = (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
        self.loader = loader
        self._chat_template = chat_template or trained_template(loader.source, "PackedTrainer's chat_template")
        if self._chat_template is not None and options.get("processing_class") is None:
            options["processing_class"] = _tokenizer_of(loader.source)
        if model is not None:
            _prepare(model, bool(args.label_smoothing_factor or options.get("compute_loss_func")))
        super().__init__(model, args, eval_dataset=None if valid_loader is None else _Inputs(valid_loader), **options)
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ConfigError(
                "PackedTrainer gives each rank its own rows, so it takes no tensor, context or sequence parallelism. "
                "Use the loader in a loop of your own, with mesh=accelerator.torch_device_mesh."
            )
        # With this, and a count from get_batch_samples, the Trainer takes the loss as already weighted.
        self.model_accepts_loss_kwargs = True
        self.add_callback(_FollowLoader(loader, epoch_steps))
        keep_chat_template(self.model, self.processing_class, loader.source, self._chat_template)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # `model_init` makes a new model for each run.
        keep_chat_template(self.model, self.processing_class, self.loader.source, self._chat_template)
        super()._save(output_dir, state_dict)
        config = getattr(self.model, "generation_config", None)
        if self._chat_template is not None and config is not None and self.args.should_save:
            config.save_pretrained(output_dir or self.args.output_dir)  # PEFT saves none with an adapter

    def get_train_dataloader(self) -> Any:
        # With no length, so that an epoch ends when the loader's does.
        return _Inputs(self.loader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # a finished run that was started again
            self.control.should_training_stop = True
            return [], None
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        return batches, batches[0]["num_items_in_batch"]

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if isinstance(inputs, _Batch):
            prepared.loss_inputs = self._prepare_input(inputs.loss_inputs)
        return prepared

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        model_inputs = {name: value for name, value in inputs.items() if name not in _LOSS_KEYS}
        loss_inputs = inputs.loss_inputs if isinstance(inputs, _Batch) else {}
        loss_inputs = loss_inputs | {name: inputs[name] for name in _LOSS_KEYS if name in inputs}
        return self._share(model, model_inputs, loss_inputs) * self.loader.dp_size

    def _share(self, model: Any, model_inputs: Any, loss_inputs: Any) -> torch.Tensor:
        if self.compute_loss_func is None and self.label_smoother is None:
            return loss_share(model, model_inputs, loss_inputs, auxiliary=self.model.training)
        option = "label_smoothing_factor" if self.compute_loss_func is None else "compute_loss_func"
        refuse_bad_answers(loss_inputs)
        if target_weights(loss_inputs) is not None:
            raise ConfigError(
                f"{option} would ignore the weights in stream_loss_mask. Unset it, or override compute_loss."
            )
        if "shift_labels" not in loss_inputs:
            raise ConfigError(f"{option} needs a label for each token. Set packing.share_prefixes=false.")
        _prepare(model, is_called=True)
        targets, count = loss_inputs["shift_labels"], loss_inputs["num_items_in_batch"]
        if self.compute_loss_func is None:
            logits = model(**model_inputs)["logits"][:, -targets.shape[1] :]
            return self.label_smoother({"logits": logits.float()}, targets, num_items_in_batch=count)
        if "labels" not in loss_inputs or (targets[:, -1] != IGNORE_INDEX).any():
            raise ConfigError(
                "compute_loss_func shifts the labels itself, and would lose the last target of each row of data=gpt. "
                "Use data=indexed, or override compute_loss and read inputs['shift_labels']."
            )
        return self.compute_loss_func(model(**model_inputs), loss_inputs["labels"], num_items_in_batch=count)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The mean loss over `valid_loader`, or over another loader given as `eval_dataset`."""
        if eval_dataset is None and self.eval_dataset is None:
            raise ConfigError("There is nothing to evaluate on. Give PackedTrainer a valid_loader.")

        def share(model_inputs: Any, loss_inputs: Any) -> torch.Tensor:
            inputs = self._prepare_inputs(_Batch.of(model_inputs, loss_inputs))
            count = inputs["num_items_in_batch"]
            return self.compute_loss(self.model, inputs, num_items_in_batch=count) / self.loader.dp_size

        self.model.eval()
        loss = validation_loss(self.eval_dataset.loader if eval_dataset is None else eval_dataset, share)
        metrics = {f"{metric_key_prefix}_loss": math.nan if loss is None else loss}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, *_: Any, **__: Any) -> Any:
        """Refused: a packed row has no logits for each sample."""
        raise ConfigError("PackedTrainer does not take predict(). Use hp.target_logprobs, or a plain Trainer.")


def _prepare(model: Any, is_called: bool) -> None:
    """With `is_called`, a loss calls the model directly, so the model must keep samples apart in every call."""
    if not ensure_prepared(model)[1].watches and is_called:
        prepare_model(model)


def _tokenizer_of(dataset: Any) -> Any:
    """The processor or tokenizer that made the dataset, to be saved with its chat template."""
    if (media := layout_of(dataset).processor) is not None:
        return media.processor
    tokenizer = dataset.tokenizer_name and build_tokenizer(dataset.tokenizer_name)
    if not tokenizer or len(tokenizer) != dataset.vocab_size:
        raise ConfigError("The data's chat template must be saved with its tokenizer. Pass that as processing_class.")
    return tokenizer


def _check_options(args: TrainingArguments, options: dict[str, Any]) -> None:
    if args.n_gpu > 1:
        raise ConfigError("One process sees several GPUs. Start it with torchrun, or set CUDA_VISIBLE_DEVICES.")
    named = [each for each in fields(args) if each.name in _LOADERS_OWN | _REFUSED]
    given = {each.name: getattr(args, each.name) for each in named if getattr(args, each.name) != each.default}
    given |= {name: value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() & _REFUSED):
        raise ConfigError(f"PackedTrainer does not take {name}. {_REFUSED[name]}")
    for name in sorted(given.keys() & _LOADERS_OWN):
        logger.warning("%s has no effect under PackedTrainer, where %s decides.", name, _LOADERS_OWN[name])
    if "compute_metrics" in given:
        logger.warning("compute_metrics has no effect under PackedTrainer, whose evaluate() gives the loss alone.")


class _Batch(dict[str, Any]):
    """The model's inputs and `_LOSS_KEYS`, with all `loss_inputs` beside them."""

    loss_inputs: dict[str, Any]

    @classmethod
    def of(cls, model_inputs: dict[str, Any], loss_inputs: dict[str, Any]) -> "_Batch":
        inputs = cls(model_inputs | {name: loss_inputs[name] for name in _LOSS_KEYS if name in loss_inputs})
        inputs.loss_inputs = loss_inputs
        return inputs


class _Inputs:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in over_epochs(self.loader):
            yield _Batch.of(*self.loader.get_batch(batch))


class _FollowLoader(TrainerCallback):
    """Ends epochs with the loader's, and keeps its state in `trainer_state.json`: a checkpoint has both or neither."""

    def __init__(self, loader: Any, epoch_steps: float) -> None:
        self.loader, self.epoch_steps, self.epoch = loader, epoch_steps, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if STATE_KEY in state.stateful_callbacks:
            self.loader.load_state_dict(state.stateful_callbacks[STATE_KEY])
        elif state.global_step:
            raise StateError("This checkpoint holds no loader state, as PackedTrainer did not write it.")
        self.epoch = self.loader.epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[STATE_KEY] = self.loader.state_dict()
        done = self.loader.cursor.epoch_step
        state.epoch = self.loader.epoch + done / max(self.epoch_steps, done + 1)
        control.should_epoch_stop |= self.loader.epoch != self.epoch
        self.epoch = self.loader.epoch
